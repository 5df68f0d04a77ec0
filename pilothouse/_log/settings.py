"""The model settings that a request brings for its own turn."""

from collections.abc import Iterator
from typing import Any

from pilothouse.v1.events_pb2 import ModelSettings

# The values at which providers do nothing. Many clients send them unasked.
NEUTRAL = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
_RANGES = {
    "max_tokens": (1, 2**31 - 1),
    "temperature": (0, 2),
    "top_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "seed": (-(2**63), 2**63 - 1),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MAX_STOPS, _MAX_STOP_LENGTH = 16, 200


def given(settings: ModelSettings) -> dict[str, Any]:
    return {
        field.name: list(value) if field.name == "stop" else value for field, value in settings.ListFields()
    }


def faults(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The name of each that is out of bounds, and what to send instead."""
    for name, value in values.items():
        if name in _RANGES and not _RANGES[name][0] <= value <= _RANGES[name][1]:
            yield name, "send a number from {} to {}".format(*_RANGES[name])
        elif name == "reasoning_effort" and value not in _EFFORTS:
            yield name, f"send one of {', '.join(_EFFORTS)}"
        elif name == "stop" and (
            len(value) > _MAX_STOPS or not all(0 < len(each) <= _MAX_STOP_LENGTH for each in value)
        ):
            yield name, f"send at most {_MAX_STOPS}, each of 1 to {_MAX_STOP_LENGTH} characters"
