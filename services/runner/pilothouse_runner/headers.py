"""Turns a step's plan into the request/header to log, if one is needed."""

import json
from collections.abc import Iterable, Mapping

from pilothouse.config import AgentConfig
from pilothouse.limits import KIB, MAX_EVENT_BYTES
from pilothouse.log.history import History
from pilothouse.plugin import RequestPlan
from pilothouse.provider import Provider
from pilothouse.text import storable
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.tools_pb2 import VisibleTool
from pilothouse_runner.endings import blaming, failed


def header_for(
    plan: RequestPlan,
    provider: Provider,
    visible: Mapping[str, VisibleTool],
    history: History,
    answer_schema: bytes,
) -> ev.RequestHeader | None:
    """None when this run has already logged the same one."""
    with blaming(provider, "defaults"):
        defaults = _json(
            {key: value for key, value in provider.defaults().items() if key not in plan.settings}
        )
    header = ev.RequestHeader(
        model=plan.model,
        provider_model=provider.config.model,
        settings=_json(plan.settings),
        defaults=defaults,
        answer_schema=answer_schema,
        text_only=not provider.config.images,
    )
    shown = set(plan.tools)
    tools = [tool.schema for name, tool in visible.items() if name in shown]
    return _if_new(header, storable(plan.system), tools, history)


def answer_schema(agent: AgentConfig, inputs: Iterable[ev.Input]) -> bytes:
    """That of the turn's request, which is among these inputs, or else the agent's."""
    asked = next((item.answer_schema for item in inputs if item.answer_schema), b"")
    if asked or agent.answer_schema is None:
        return asked
    return json.dumps(agent.answer_schema, separators=(",", ":")).encode()


def decision_header(
    handlers: Mapping[str, VisibleTool], history: History, answer_schema: bytes
) -> ev.RequestHeader | None:
    header = ev.RequestHeader(answer_schema=answer_schema)
    return _if_new(header, "", [tool.schema for tool in handlers.values()], history)


def _if_new(
    header: ev.RequestHeader, system: str, tools: list[ev.ToolSchema], history: History
) -> ev.RequestHeader | None:
    last = history.header
    if last.system_seq and system == last.system:
        header.system_seq = last.system_seq
    else:
        header.system = system
    if last.tools_seq and tools == list(last.tools):
        header.tools_seq = last.tools_seq
    else:
        header.tools.extend(tools)
    if header.ByteSize() > MAX_EVENT_BYTES:
        message = (
            f"the instructions and tool schemas pass {MAX_EVENT_BYTES // KIB} KiB; shorten them, then resume"
        )
        raise failed(ev.FAILURE_KIND_CONFIG, message)
    return None if history.header_in_run and header == same_again(history) else header


def same_again(history: History) -> ev.RequestHeader:
    """The last header, referring to its system prompt and tools where they are stored."""
    last = history.header
    return ev.RequestHeader(
        model=last.model,
        provider_model=last.provider_model,
        system_seq=last.system_seq,
        tools_seq=last.tools_seq,
        settings=last.settings,
        defaults=last.defaults,
        answer_schema=last.answer_schema,
        text_only=last.text_only,
    )


def _json(settings: Mapping[str, object]) -> bytes:
    return json.dumps(dict(settings), separators=(",", ":"), allow_nan=False).encode() if settings else b""
