"""Reads a server's JSON, in which any field may be missing, null or of another type."""

import json
from typing import Any

from pilothouse._common.text import compact_json, storable
from pilothouse.v1.events_pb2 import (
    Usage,
)

Json = dict[str, Any]


def parse(text: str | bytes) -> object:
    """None unless `text` is JSON. Half a surrogate pair passes: its partner may be in the next chunk."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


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


def openai_usage(usage: Json, input_key: str, output_key: str) -> Usage | None:
    """Gemini and xAI leave reasoning out of the output, and show it only in the total."""
    given, written = as_count(usage.get(input_key)), as_count(usage.get(output_key))
    if not (given or written):
        return None
    unlisted = max(0, as_count(usage.get("total_tokens")) - given - written) if given else 0
    cache = as_object(usage.get(f"{input_key}_details"))
    reasoning = as_object(usage.get(f"{output_key}_details")).get("reasoning_tokens")
    return Usage(
        input_tokens=given,
        output_tokens=written + unlisted,
        cached_tokens=as_count(cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")),
        cache_write_tokens=as_count(cache.get("cache_write_tokens")),
        reasoning_tokens=as_count(reasoning) or unlisted,
    )
