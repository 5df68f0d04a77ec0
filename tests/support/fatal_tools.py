"""Tools that end their own process."""

import ctypes
import os
import resource
import signal
import time

from pilothouse.tools import Tool, tool


@tool(read_only=True, parallel_safe=True)
async def exit_now() -> str:
    """Only looks, and exits."""
    os._exit(1)


@tool(read_only=True)
def segfault() -> str:
    """Only looks, at address 0."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return ctypes.string_at(0).decode()


@tool(idempotent=True)
def die_later(seconds: float) -> str:
    """Is safe to repeat, and is killed after a while, as when memory runs out."""
    time.sleep(seconds)
    signal.raise_signal(signal.SIGKILL)


@tool(read_only=True, parallel_safe=True)
def survive(seconds: float) -> str:
    """Only looks, for a while."""
    time.sleep(seconds)
    return "Alive."


die_in_check = Tool(
    name="die_in_check",
    description="Exits while its need for an approval is checked.",
    parameters={"type": "object"},
    body=survive.body,
    ask_if=lambda context, arguments: os._exit(1),
)
