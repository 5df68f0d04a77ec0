"""Runs a tool's `check`, `ask_if` and `summary`, in whichever process has the tool's code.

Whatever goes wrong in a hook errs on the safe side: a faulty `check` refuses, and a faulty `ask_if` asks.
"""

import copy
import inspect
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pilothouse._common.redaction import redact_record
from pilothouse._common.tasks import on_daemon_thread
from pilothouse.errors import one_line
from pilothouse.tools._tool import Hook, InvalidArguments, Tool, ToolContext, ToolError
from pilothouse.v1.events_pb2 import ToolResult

log = logging.getLogger(__name__)
log.addFilter(redact_record)

_NO_REASON = "the tool does not accept this call"


@dataclass(frozen=True, kw_only=True)
class Review:
    """What the hooks made of a call. If any of the first four is set, the call must not run."""

    # How the arguments do not fit the function's types.
    invalid: str = ""
    # Why `check` refused the call.
    refusal: str = ""
    # Why `check` gave no answer, as when it raised an unexpected error.
    failure: str = ""
    # The result with which a hosted agent's framework refuses the call.
    result: ToolResult | None = None
    # None leaves it to the agent's policy.
    ask: bool | None = None
    # Why it asks, if `ask_if` said.
    reason: str = ""
    summary: str = ""


async def review(
    tool: Tool, arguments: dict[str, Any], context: ToolContext, hooks: Collection[str]
) -> Review:
    """Checks the arguments' types, then runs those of `hooks` that it has. The caller bounds the time."""
    if isinstance(values := values_of(tool, arguments), Review):
        return values
    if tool.check and "check" in hooks and (refused := await _check(tool, tool.check, context, values)):
        return refused
    ask, reason, summary = None, "", ""
    if tool.ask_if and "ask_if" in hooks:
        ask, reason = await _ask_if(tool, tool.ask_if, context, values)
    if tool.summary and "summary" in hooks:
        summary = await _summary(tool, tool.summary, context, values)
    return Review(ask=ask, reason=reason, summary=summary)


def values_of(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any] | Review:
    """The values that the function would get, or else why it would get none."""
    try:
        return tool.convert(arguments) if tool.convert else _with_defaults(tool, arguments)
    except InvalidArguments as error:
        return Review(invalid=error.problem)
    except Exception as error:
        return Review(failure=_fault(tool, "validation", error))


async def _check(
    tool: Tool, hook: Hook[object], context: ToolContext, values: dict[str, Any]
) -> Review | None:
    try:
        answer = await _call(hook, context, values)
        if answer is None or answer is True:
            return None
        # An empty text refuses too: it is what `context.user and ...` gives without a user.
        if answer is False or isinstance(answer, str):
            return Review(refusal=answer or _NO_REASON)
        raise _wrong_type(answer, "None, True, False or a message")
    except ToolError as error:
        return Review(refusal=str(error) or _NO_REASON)
    except Exception as error:
        return Review(failure=_fault(tool, "check", error))


async def _ask_if(
    tool: Tool, hook: Hook[object], context: ToolContext, values: dict[str, Any]
) -> tuple[bool | None, str]:
    try:
        answer = await _call(hook, context, values)
        if isinstance(answer, str):
            return (True, answer) if answer else (None, "")
        if answer is None or isinstance(answer, bool):
            return answer, ""
        raise _wrong_type(answer, "True, False, None or a reason")
    except Exception as error:
        return True, _fault(tool, "ask_if", error)


async def _summary(tool: Tool, hook: Hook[object] | str, context: ToolContext, values: dict[str, Any]) -> str:
    """Without one, the approver still sees the call itself."""
    try:
        answer = hook.format_map(values) if isinstance(hook, str) else await _call(hook, context, values)
        if isinstance(answer, str):
            return answer
        raise _wrong_type(answer, "text")
    except Exception as error:
        _fault(tool, "summary", error)
        return ""


async def _call(hook: Hook[object], context: ToolContext, values: dict[str, Any]) -> object:
    answer: object
    if inspect.iscoroutinefunction(hook):
        answer = hook(context, values)
    else:
        answer = await on_daemon_thread(lambda: hook(context, values), "tool-hook")
    try:
        # A lambda around an async function also gives an awaitable.
        return await answer if inspect.isawaitable(answer) else answer
    except SystemExit as error:  # It would stop the loop that every session shares.
        raise RuntimeError(f"the function raised {error!r}") from error


def _with_defaults(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """For a tool that has only a schema. It is a copy, so that a hook cannot change the call."""
    return copy.deepcopy(defaults_in(tool.parameters) | arguments)


def defaults_in(schema: Mapping[str, object]) -> dict[str, Any]:
    properties = schema.get("properties")
    return {
        name: each["default"]
        for name, each in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(each, dict) and "default" in each
    }


def _wrong_type(answer: object, expected: str) -> TypeError:
    return TypeError(f"it returned a value of the type {type(answer).__name__}, not {expected}")


def _fault(tool: Tool, part: str, error: Exception) -> str:
    log.warning("the %s of the tool %s failed", part, tool.name, exc_info=error)
    return f"the {part} of {tool.name} failed with {type(error).__name__}: {one_line(error)}"
