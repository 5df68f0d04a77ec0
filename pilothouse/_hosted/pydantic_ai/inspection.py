"""Reads an agent before it runs: its tools, its output, and what of it cannot be hosted."""

import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic import JsonValue, PydanticUserError
from pydantic_ai import Agent, BinaryImage, DeferredToolRequests, Tool
from pydantic_ai.capabilities import (
    AbstractCapability,
    BatchModelRequests,
    CapabilityState,
    CompactionThreshold,
    DynamicCapability,
    HandleDeferredToolCalls,
    Hooks,
    LocalWorkspace,
    NativeCompaction,
    ProcessHistory,
    WrapperCapability,
)
from pydantic_ai.native_tools import ImageGenerationTool, MCPServerTool
from pydantic_ai.output import NativeOutput, PendingModelResponse, PromptedOutput, TextOutput, ToolOutput
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import (
    AbstractToolset,
    ApprovalRequiredToolset,
    CombinedToolset,
    ExternalToolset,
    FilteredToolset,
    FunctionToolset,
    WrapperToolset,
)
from pydantic_core import to_json

from pilothouse._hosted.base import HostedTool, reserved_fields_in
from pilothouse.v1 import events_pb2 as ev

AnyAgent = Agent[Any, Any]
Capability = AbstractCapability[Any]

# What a capability function returns may have any hook.
_ANY_HOOK = frozenset(name for name in vars(AbstractCapability) if not name.startswith("_"))
_ANSWER_HOOKS = {name for name in _ANY_HOOK if "_output_" in name and name != "prepare_output_tools"} | {
    "after_model_request",
    "wrap_model_request",
    "after_node_run",
    "wrap_node_run",
    "after_run",
    "wrap_run",
}
_REQUEST_HOOKS = {"process_history", "before_model_request", "prepare_model_request", "wrap_model_request"}
_COMPACTS = "remove it, since Pilothouse compacts the history itself"
_BATCHES = 'remove it, and submit with priority="batch" to let other turns go first'
_HAS_HISTORY = "remove it, since each request is built from the session's log"
_KEEPS_STATE = "keep that state in a field of the deps, whose changes are logged"
EXTERNAL_TOOLS = "give such a tool as one of a request's client_tools, or add HandleDeferredToolCalls"
_REFUSED_CAPABILITIES: dict[type, str] = {
    BatchModelRequests: _BATCHES,
    CompactionThreshold: _COMPACTS,
    NativeCompaction: _COMPACTS,
}
_REFUSED_SETTINGS = {
    "openai_background": _BATCHES,
    "openai_previous_response_id": _HAS_HISTORY,
    "openai_conversation_id": _HAS_HISTORY,
}


def schema_of(tool: ToolDefinition) -> ev.ToolSchema:
    return ev.ToolSchema(
        name=tool.name, description=tool.description or "", parameters=to_json(tool.parameters_json_schema)
    )


# Capabilities


def capabilities_in(root: Capability) -> list[Capability]:
    found: list[Capability] = []
    root.apply(found.append)
    for each in found:
        if isinstance(each, WrapperCapability):
            found += (inner for inner in capabilities_in(each.wrapped) if not any(inner is c for c in found))
    return found


def _is_the_frameworks(kind: type) -> bool:
    """Or one that Pilothouse adds to a run."""
    return kind.__module__.partition(".")[0] in ("pydantic_ai", "pilothouse")


def _users_attributes(part: object) -> dict[str, object]:
    kinds = (kind for kind in type(part).__mro__ if not _is_the_frameworks(kind))
    return {name: value for kind in kinds for name, value in vars(kind).items()}


def users_hooks(root: Capability) -> set[str]:
    """The names of the hooks that run code which is not the framework's own."""
    hooks: set[str] = set()
    for each in capabilities_in(root):
        hooks |= _ANY_HOOK & _users_attributes(each).keys()
        if isinstance(each, Hooks):
            # Nothing else that is public says which are registered.
            hooks.update(re.findall(r"'(\w+)':", Hooks.__repr__(each)))
        elif isinstance(each, HandleDeferredToolCalls):
            hooks.add("handle_deferred_tool_calls")
        elif isinstance(each, DynamicCapability):
            hooks |= _ANY_HOOK
    return hooks


def _capability_problem(capability: Capability) -> str:
    if way_out := next((v for kind, v in _REFUSED_CAPABILITIES.items() if isinstance(capability, kind)), ""):
        return way_out
    if any(kind.__module__.startswith("pydantic_ai.durable_exec") for kind in type(capability).__mro__):
        return "remove it, since Pilothouse makes the run durable itself"
    if isinstance(capability, DynamicCapability):
        return ""
    own = _users_attributes(capability)
    if "compact_history" in own or (isinstance(capability, Hooks) and "compact_history" in repr(capability)):
        return _COMPACTS
    if "for_run" in own or any(isinstance(value, CapabilityState) for value in own.values()):
        return f"its for_run copy or CapabilityState would last for only one step, so {_KEEPS_STATE}"
    if "get_workspace" in own and not isinstance(capability, LocalWorkspace):
        return "its workspace would last for only one call, so use LocalWorkspace, or open it in `deps`"
    return ""


def check_capabilities(root: Capability) -> None:
    for each in capabilities_in(root):
        if problem := _capability_problem(each):
            raise ValueError(f"its capability {type(each).__name__} cannot be hosted; {problem}")


def check_native_tools(tools: Iterable[object]) -> None:
    for tool in tools:
        if isinstance(tool, MCPServerTool):
            raise ValueError(
                f"its MCPServerTool {tool.id} cannot be hosted, since the provider would call it again when "
                "a request is retried; use an MCPToolset, or MCP(native=False)"
            )
        if isinstance(tool, ImageGenerationTool):
            raise ValueError(
                "its ImageGenerationTool cannot be hosted, since a reply holds no images; "
                "make the image in a tool, as ImageGeneration(native=False) does"
            )


def check_settings(settings: Mapping[str, object]) -> None:
    for name, way_out in _REFUSED_SETTINGS.items():
        if settings.get(name):
            raise ValueError(f"its setting {name} cannot be hosted; {way_out}")
    if refusal := next(reserved_fields_in("extra_body", settings.get("extra_body")), None):
        raise ValueError(refusal)


# Tools


def _check_toolset(toolset: AbstractToolset[Any], *, has_handler: bool) -> None:
    if isinstance(toolset, ExternalToolset) and not has_handler:
        names = ", ".join(tool.name for tool in toolset.tool_defs)
        raise ValueError(f"its ExternalToolset ({names}) cannot be hosted; {EXTERNAL_TOOLS}")
    if copies := sorted(_users_attributes(toolset).keys() & {"for_run", "for_run_step"}):
        raise ValueError(
            f"its toolset {type(toolset).__name__} cannot be hosted; what its {copies[0]} gives "
            f"would last for only one step, so {_KEEPS_STATE}"
        )
    inner = [toolset.wrapped] if isinstance(toolset, WrapperToolset) else []
    for each in toolset.toolsets if isinstance(toolset, CombinedToolset) else inner:
        _check_toolset(each, has_handler=has_handler)


def _tools_in(toolset: AbstractToolset[Any]) -> Iterator[HostedTool | None]:
    """None stands for tools whose names are known only as the agent runs."""
    if type(toolset) in (ApprovalRequiredToolset, FilteredToolset):
        for own in _tools_in(typing.cast(FilteredToolset[Any], toolset).wrapped):
            yield replace(own, may_ask=True) if own and type(toolset) is ApprovalRequiredToolset else own
    elif type(toolset) is CombinedToolset:
        for each in toolset.toolsets:
            yield from _tools_in(each)
    elif isinstance(toolset, FunctionToolset) and _is_the_frameworks(type(toolset)):
        for tool in toolset.tools.values():
            hints = tool.annotations
            yield HostedTool(
                schema_of(tool.tool_def),
                stoppable=tool.function_schema.is_async,
                timeout=tool.timeout or toolset.timeout,
                idempotent=bool(hints and (hints.read_only or hints.idempotent)),
                may_ask=tool.tool_def.kind == "unapproved" or bool(tool.args_validator),
                sequential=tool.sequential,
            )
            # One may be renamed, and the other is found with a tool of the framework's.
            if tool.prepare or tool.defer_loading:
                yield None
    else:
        yield None


def tools_of(agent: AnyAgent) -> tuple[list[HostedTool], bool]:
    """Those that are known before it runs, and whether there are others."""
    found = [tool for toolset in agent.toolsets for tool in _tools_in(toolset)]
    root = agent.root_capability
    adds_tools = users_hooks(root) & {"prepare_tools", "get_wrapper_toolset"} or any(
        each.defer_loading for each in capabilities_in(root)
    )
    has_others = (
        None in found or bool(adds_tools) or has_output_functions(agent) or _has_text_functions(agent)
    )
    # The limit is that of one run, and each call has a run of its own. Nothing public tells it.
    is_limited = agent._max_tool_concurrency is not None
    return [replace(tool, sequential=tool.sequential or is_limited) for tool in found if tool], has_others


def plain_tools(agent: AnyAgent) -> dict[str, Tool[Any]]:
    """Those for which only the arguments' schema decides whether a call may run."""
    usual = {type(each) for each in capabilities_in(Agent().root_capability)}
    toolsets = [each for each in agent.toolsets if isinstance(each, FunctionToolset)]
    if not usual.issuperset(map(type, capabilities_in(agent.root_capability))):
        return {}
    tools = (tool for toolset in toolsets for tool in toolset.tools.values())
    return {tool.name: tool for tool in tools if tool.tool_def.kind == "function" and not tool.args_validator}


# Output


def _outputs(spec: object) -> Iterator[object]:
    if isinstance(spec, list | tuple):
        for each in spec:
            yield from _outputs(each)
    elif typing.get_origin(spec) in (typing.Union, types.UnionType):
        yield from _outputs(typing.get_args(spec))
    else:
        yield spec.output if isinstance(spec, ToolOutput) else spec


def has_output_functions(agent: AnyAgent) -> bool:
    """Whether a call of an output tool may run a function, which may have effects."""
    return any(map(_is_function, _outputs(agent.output_type)))


def _has_text_functions(agent: AnyAgent) -> bool:
    return any(
        isinstance(each, TextOutput)
        or (
            isinstance(each, NativeOutput | PromptedOutput) and any(map(_is_function, _outputs(each.outputs)))
        )
        for each in _outputs(agent.output_type)
    )


def _is_function(output: object) -> bool:
    return callable(output) and not isinstance(output, type) and typing.get_origin(output) is None


def answer_schema_of(agent: AnyAgent) -> dict[str, JsonValue] | None:
    """None if the answer is text, or if an output function does not say what it returns."""
    outputs = [each for each in _outputs(agent.output_type) if each is not DeferredToolRequests]
    for refused in (BinaryImage, PendingModelResponse):
        if refused in outputs:
            raise ValueError(
                f"its output type {refused.__name__} cannot be hosted, since an answer is text or JSON; "
                "take it out of output_type"
            )
    try:
        schema = agent.output_json_schema(typing.cast(Any, outputs))
    except PydanticUserError as error:
        cause = error.message.partition(". ")[0]
        raise ValueError(f"its output cannot be given as JSON ({cause}); return a Pydantic model") from error
    return None if schema in ({}, {"type": "string"}) else schema


def checks_answers(agent: AnyAgent) -> bool:
    # Nothing public lists the validators.
    validators = agent._output_validators
    is_text = all(each in (str, DeferredToolRequests) for each in _outputs(agent.output_type))
    return bool(validators or not is_text or users_hooks(agent.root_capability) & _ANSWER_HOOKS)


def may_rewrite_messages(agent: AnyAgent) -> bool:
    root = agent.root_capability
    has_processor = any(isinstance(each, ProcessHistory) for each in capabilities_in(root))
    return has_processor or bool(users_hooks(root) & _REQUEST_HOOKS)


def needed_deps(agent: AnyAgent) -> str:
    kind = agent.deps_type
    is_optional = any(each in (object, Any, None, type(None)) for each in _outputs(kind))
    return "" if is_optional else getattr(kind, "__name__", str(kind))


def check_agent(agent: object) -> AnyAgent:
    """Raises ValueError."""
    if not isinstance(agent, Agent):
        way_out = "give the Agent that it wraps" if hasattr(agent, "wrapped") else "give an Agent"
        raise ValueError(f"{type(agent).__name__} cannot be hosted; {way_out}")
    kind, entries = type(agent), ("run", "run_sync", "event_stream_handler")
    if replaced := [name for name in entries if getattr(kind, name) is not getattr(Agent, name)]:
        raise ValueError(
            f"{kind.__name__}.{replaced[0]} would never be called; move its work to a capability's hooks"
        )
    root = agent.root_capability
    check_capabilities(root)
    check_native_tools(root.get_native_tools())
    for toolset in agent.toolsets:
        _check_toolset(toolset, has_handler="handle_deferred_tool_calls" in users_hooks(root))
    for settings in (agent.model_settings, root.get_model_settings(), getattr(agent.model, "settings", None)):
        check_settings(settings if isinstance(settings, dict) else {})
    return agent
