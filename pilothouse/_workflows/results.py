"""Turns a logged result back into the value that a workflow awaits, or into an exception."""

import base64
import contextlib
import functools
import inspect
import json
import typing
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from pydantic import TypeAdapter

from pilothouse._common.answers import problem_in
from pilothouse._common.text import clip, was_clipped
from pilothouse._log.awaits import WAIT_FOR_INPUT
from pilothouse._log.events import NO_ANSWER, cut_note
from pilothouse.errors import PilothouseError
from pilothouse.tools import Attachment, ToolOutput
from pilothouse.types import ResultStatus
from pilothouse.v1 import events_pb2 as ev

_QUOTED_BYTES = 1024
_CUT_NOTES = (cut_note(ev.CUT_REASON_LENGTH), cut_note(ev.CUT_REASON_CONTENT_FILTER))


class CallFailed(PilothouseError):
    """What a workflow awaited gave no value, as when a tool failed, was denied, or an agent failed."""

    def __init__(self, name: str, result: ev.ToolResult, problem: str = "") -> None:
        super().__init__(f"{name}: {problem or clip(result.text, _QUOTED_BYTES)}")
        # The tool's or the agent's.
        self.name = name
        self.call_id = result.call_id
        # Such as ERROR or DENIED. OK if the call succeeded, but its result cannot be used.
        self.status = ResultStatus(result.status)
        # The result, as the log has it.
        self.text = result.text


class _InputTimedOut(CallFailed, TimeoutError):
    pass


def text_of(name: str, result: ev.ToolResult) -> str:
    """Raises CallFailed unless the call succeeded, and the log has all of its result."""
    if result.status == ev.RESULT_STATUS_TIMED_OUT and name == WAIT_FOR_INPUT:
        raise _InputTimedOut(name, result)
    if result.status != ev.RESULT_STATUS_OK or result.unexpected:
        raise CallFailed(name, result)
    if was_clipped(result.text):
        raise CallFailed(name, result, "it succeeded, but its result is too long for the log, and was cut")
    if result.redacted:
        raise CallFailed(name, result, "it succeeded, but its result held a secret, which the log leaves out")
    return result.text


def answer_of(agent: str, result: ev.ToolResult, output_type: TypeAdapter[Any] | None) -> Any:
    text = text_of(agent, result)
    if text.endswith(_CUT_NOTES):
        raise CallFailed(agent, result, "its model was cut short, so its answer is incomplete")
    if not result.structured and output_type is None:
        return "" if text == NO_ANSWER else text
    with _reading(agent, result):
        return _from_json(output_type, text)


def value_of(name: str, result: ev.ToolResult, function: Callable[..., Any] | None) -> Any:
    """What the tool returned: of the type that `function` is annotated with, or else as plain JSON."""
    text = text_of(name, result)
    annotation, adapter = _return_type(function) if function else (Any, None)
    if annotation is type(None):
        return None
    with _reading(name, result):
        if annotation is ToolOutput or result.attachments:
            parts = [
                Attachment(a.media_type, base64.b64decode(a.data), a.uri, a.name) for a in result.attachments
            ]
            return ToolOutput(text, parts, json.loads(result.structured or b"null"))
        if not (result.structured or result.is_json):
            return from_text(adapter, text) if adapter else text
        return _from_json(adapter, result.structured.decode() or text)


def _from_json(adapter: TypeAdapter[Any] | None, document: str) -> Any:
    """Raises ValueError, also where a field would silently get its default."""
    if adapter is None:
        return json.loads(document)
    for alias in _unread_aliases(adapter):
        if f"{json.dumps(alias, ensure_ascii=False)}:" in document:
            raise ValueError(f"its model writes {alias}, and does not read it; make that the field's alias")
    return adapter.validate_json(document, by_name=True)


@functools.lru_cache(maxsize=1024)
def _unread_aliases(adapter: TypeAdapter[Any]) -> list[str]:
    """The names that its fields are written under, and are not read from."""
    unread = []
    parts: list[tuple[object, Any]] = [("", adapter.core_schema)]
    for key, part in parts:
        if isinstance(part, list):
            parts.extend(enumerate(part))
        elif isinstance(part, dict):
            parts.extend(part.items())
            alias, read = part.get("serialization_alias"), part.get("validation_alias")
            is_read = [alias] in read if isinstance(read, list) else alias == read
            if isinstance(alias, str) and not is_read and alias != part.get("name", key):
                unread.append(alias)
    return unread


def from_text(adapter: TypeAdapter[Any], text: str) -> Any:
    """For text that may be JSON, as when a person wrote it. Raises ValueError."""
    with contextlib.suppress(ValueError):
        return adapter.validate_python(text, strict=True)
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        # Such as a date, or a member of an enum.
        return adapter.validate_python(text)
    return adapter.validate_json(text)


@contextlib.contextmanager
def _reading(name: str, result: ev.ToolResult) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        problem = f"it succeeded, but its result is not of its type: {problem_in(error)}"
        raise CallFailed(name, result, problem) from error


def annotation_of(function: Callable[..., Any], name: str) -> Any:
    """Any if it has none. It resolves no other, since those may be imported only for type checkers."""
    function = inspect.unwrap(function)
    holder = SimpleNamespace(__annotations__={name: inspect.get_annotations(function).get(name, Any)})
    return typing.get_type_hints(holder, getattr(function, "__globals__", {}), include_extras=True)[name]


@functools.lru_cache(maxsize=1024)
def _return_type(function: Callable[..., Any]) -> tuple[Any, TypeAdapter[Any] | None]:
    try:
        annotation = annotation_of(function, "return")
        if annotation in (Any, object, ToolOutput):
            return annotation, None
        return annotation, TypeAdapter(annotation)
    except Exception:
        # Such as a data frame, which cannot be rebuilt from its JSON.
        return Any, None
