"""Reads a server's JSON, in which any field may be missing, null or of another type."""

import json
from typing import Any

from pydantic_core import from_json

from pilothouse.text import compact_json, storable

Json = dict[str, Any]


def parse(text: str | bytes) -> object:
    """None unless `text` is JSON. Half a surrogate pair passes: its partner may be in the next chunk."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def is_json_object(text: str | bytes) -> bool:
    """By the standard of a strict server, which refuses NaN and half a surrogate pair."""
    try:
        return isinstance(from_json(text, allow_inf_nan=False), dict)
    except ValueError:
        return False


def dump(value: object) -> bytes:
    return storable(compact_json(value)).encode()


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_count(value: object) -> int:
    # The ceiling keeps a turn's sum inside a uint64.
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**40 else 0
