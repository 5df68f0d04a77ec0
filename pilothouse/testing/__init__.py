"""Tests for agents and workflows: the real runtime, with a scripted model and no server or network."""

from pilothouse.testing._calls import Call
from pilothouse.testing._crashes import Crash, every_crash
from pilothouse.testing._failures import HarnessError
from pilothouse.testing._harness import AsyncHarness, Harness
from pilothouse.testing._script import always, call, failure, hold, outage, reply

__all__ = [
    "AsyncHarness",
    "Call",
    "Crash",
    "Harness",
    "HarnessError",
    "always",
    "call",
    "every_crash",
    "failure",
    "hold",
    "outage",
    "reply",
]
