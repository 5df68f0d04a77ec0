"""Refuses a field that is past its limit."""

from pilothouse.errors import Refused
from pilothouse.limits import KIB
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE


def check_size(name: str, value: str | bytes, limit: int) -> None:
    if len(value) * 4 > limit and (size := len(value.encode() if isinstance(value, str) else value)) > limit:
        raise Refused(
            REFUSAL_REASON_TOO_LARGE, f"the {name} has {size} bytes", f"keep it within {limit // KIB} KiB"
        )
