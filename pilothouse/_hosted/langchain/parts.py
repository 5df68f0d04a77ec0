"""Finds what `create_agent` was given, and refuses what cannot be kept."""

import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langchain.agents import middleware as built_in
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ShellToolMiddleware,
    ToolSearchMiddleware,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from langchain_core.tools import BaseTool
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import interrupt

from pilothouse._hosted.base import reserved_fields_in, unknown_release

Graph = CompiledStateGraph[Any, Any, Any, Any]
Middleware = AgentMiddleware[Any, Any, Any]

RELEASE = ("langchain", "1.7")
HOOKS = ("before_agent", "before_model", "after_model", "after_agent")
USE_APPROVALS = "ask with HumanInTheLoopMiddleware, or with the agent's `ask` list"
# Tools that a provider runs within a request, and that change nothing of the user's if it is sent again.
_PROVIDER_TOOLS = (
    *("web_search", "web_fetch", "file_search", "tool_search", "google_search", "url_context"),
    *("code_interpreter", "code_execution", "image_generation"),
)
# Tools that Anthropic describes to its model, and that the application runs.
_PREDEFINED_FUNCTIONS = ("text_editor_", "memory_", "bash_", "computer_")
# Their work is done by Pilothouse, so a subclass's own code would not run.
_REPLACED = (HumanInTheLoopMiddleware, ModelFallbackMiddleware)


@dataclass(frozen=True)
class Parts:
    graph: Graph
    name: str | None
    model: BaseChatModel
    # With those of its middleware.
    tools: Sequence[BaseTool | dict[str, Any]]
    system_message: SystemMessage | None
    response_format: Any
    # By the name of its node, which ends in the name of the hook.
    hooks: dict[str, Middleware]
    # The outermost first.
    model_wrappers: Sequence[Middleware]
    tool_wrappers: Sequence[Middleware]

    @functools.cached_property
    def middleware(self) -> list[Middleware]:
        every = (*self.hooks.values(), *self.model_wrappers, *self.tool_wrappers)
        return list({each.name: each for each in every}.values())

    @functools.cached_property
    def own_tools(self) -> dict[str, BaseTool]:
        return {tool.name: tool for tool in self.tools if isinstance(tool, BaseTool)}

    @functools.cached_property
    def fallbacks(self) -> dict[str, BaseChatModel]:
        """By name. One that has the name of an earlier model, as at another provider, gets a number."""
        models = {name_of(self.model): self.model}
        for middleware in self.model_wrappers:
            for model in middleware.models if isinstance(middleware, ModelFallbackMiddleware) else ():
                name = name_of(model)
                models[f"{name}-{len(models) + 1}" if name in models else name] = model
        return dict(list(models.items())[1:])


def name_of(model: object) -> str:
    names = (getattr(model, key, None) for key in ("model_name", "model", "model_id", "deployment_name"))
    return next((name for name in names if name and isinstance(name, str)), type(model).__name__)


def parts_of(graph: object) -> Parts:
    """Raises ValueError."""
    nodes = graph.builder.nodes if isinstance(graph, CompiledStateGraph) else getattr(graph, "nodes", ())
    others = [name for name in nodes if name not in ("model", "tools") and not _is_hook(name)]
    metadata = (getattr(graph, "config", None) or {}).get("metadata", {})
    if others or not isinstance(graph, CompiledStateGraph) or "ls_integration" not in metadata:
        raise ValueError(
            f"its graph has nodes that create_agent did not make ({', '.join(others or nodes) or 'none'}), "
            "and such code cannot be kept from running twice; host what create_agent returns, and move the "
            "rest into its tools or middleware, or into a workflow"
        )
    try:
        parts = _introspect(graph, metadata.get("lc_agent_name"))
    except (AttributeError, LookupError, TypeError) as error:
        changed = f"where a graph has its model and middleware ({error!r})"
        raise unknown_release(*RELEASE, changed) from error
    if refusal := next(_refusals(parts), None):
        raise ValueError(refusal)
    return parts


def _is_hook(node: str) -> bool:
    return "." in node and node.rpartition(".")[2] in HOOKS


def _introspect(graph: Graph, name: str | None) -> Parts:
    """The only use of what LangChain keeps private: a graph has no accessor for its model or middleware.

    It changes nothing. Each name is looked up strictly, so another layout stops the start.
    """

    def wrappers(chain: Any) -> list[Middleware]:
        if chain is None:
            return []
        if isinstance(owner := getattr(inspect.unwrap(chain), "__self__", None), AgentMiddleware):
            return [owner]
        links = inspect.getclosurevars(chain).nonlocals
        if "single_handler" in links:
            return wrappers(links["single_handler"])
        return wrappers(links["outer"]) + wrappers(links["inner"])

    nodes: dict[str, Any] = {key: spec.runnable for key, spec in graph.builder.nodes.items()}
    given = inspect.getclosurevars(nodes["model"].afunc).nonlocals
    return Parts(
        graph=graph,
        name=name,
        model=given["model"],
        tools=given["default_tools"],
        system_message=given["system_message"],
        response_format=given["initial_response_format"],
        hooks={key: (node.func or node.afunc).__self__ for key, node in nodes.items() if _is_hook(key)},
        model_wrappers=wrappers(given["awrap_model_call_handler"]),
        tool_wrappers=wrappers(nodes["tools"]._awrap_tool_call) if "tools" in nodes else [],
    )


def overrides(middleware: Middleware, method: str) -> bool:
    return getattr(type(middleware), method) is not getattr(AgentMiddleware, method)


def is_custom(middleware: Middleware) -> bool:
    """A decorator's class has no module of its own, and is not among those that LangChain exports."""
    return getattr(built_in, type(middleware).__name__, None) is not type(middleware)


def _is_built_in(code: object) -> bool:
    return (getattr(code, "__module__", None) or "").startswith(("langchain.", "langgraph."))


def _refusals(parts: Parts) -> Iterator[str]:
    graph = parts.graph
    if graph.interrupt_after_nodes:
        yield f"interrupt_after={graph.interrupt_after_nodes!r} cannot be kept; {USE_APPROVALS}"
    if set(graph.interrupt_before_nodes) - {"tools"}:
        yield f"interrupt_before={graph.interrupt_before_nodes!r} is kept only for 'tools'; {USE_APPROVALS}"
    for factory in graph.stream_transformers:
        if not _is_built_in(factory := getattr(factory, "func", factory)):
            yield (
                f"the stream transformer {getattr(factory, '__name__', factory)} would never run; remove it "
                "from `transformers`, and change the stream with a plugin's llm_stream hook"
            )
    yield from request_refusals(parts.model, parts.tools)
    for name, tool in parts.own_tools.items():
        functions = (getattr(tool, key, None) for key in ("func", "coroutine", "_run", "_arun"))
        if any(map(_calls_interrupt, functions)):
            yield f"the tool {name} calls interrupt(), and resuming would run it twice; {USE_APPROVALS}"
    for middleware in parts.middleware:
        yield from _middleware_refusals(middleware)


def request_refusals(model: object, tools: Iterable[BaseTool | dict[str, Any]]) -> Iterator[str]:
    """Middleware may choose others for a request, so that is checked too."""
    if getattr(model, "use_previous_response_id", False):
        yield "use_previous_response_id keeps the history at the provider, and not in the log; turn it off"
    if getattr(model, "mcp_servers", None):
        yield "mcp_servers has the provider run tools that a retry would run again; use langchain.mcp"
    yield from reserved_fields_in("extra_body", getattr(model, "extra_body", None))
    for tool in tools:
        if isinstance(tool, dict) and not is_function(tool):
            kind = str(tool.get("type") or next(iter(tool), ""))
            if not kind.startswith(_PROVIDER_TOOLS):
                yield (
                    f"the provider's tool {kind} would act outside the log, where it could run twice; "
                    "give the agent a function tool instead, or use langchain.mcp"
                )


def is_function(tool: dict[str, Any]) -> bool:
    """It describes a function for the application to run, and is not one of a provider's own tools."""
    kind = str(tool.get("type", "function"))
    is_named = bool({"function", "name", "title"} & {*tool})
    return is_named and (kind in ("function", "object") or kind.startswith(_PREDEFINED_FUNCTIONS))


def _middleware_refusals(middleware: Middleware) -> Iterator[str]:
    name = middleware.name
    for base in (each for each in _REPLACED if isinstance(middleware, each)):
        for key, method in inspect.getmembers(base, inspect.isfunction):
            if key != "__init__" and getattr(type(middleware), key) is not method:
                yield (
                    f"{name}.{key} would be passed over, as Pilothouse does the work of {base.__name__}; "
                    "use that class with its options, and put other code in a middleware of its own"
                )
    if isinstance(middleware, ShellToolMiddleware):
        yield f"{name} keeps a process that a restart would lose; use the built-in tool `bash` instead"
    elif isinstance(middleware, ToolSearchMiddleware) and middleware.loading == "dispatch":
        yield f'{name} with loading="dispatch" calls tools that the request did not show; use "bind"'
    elif isinstance(middleware, ModelFallbackMiddleware) and middleware.fallback_on != (Exception,):
        yield f"{name} cannot keep its fallback_on, as Pilothouse decides when to fall back; leave that out"
    elif isinstance(middleware, HumanInTheLoopMiddleware):
        for tool, config in middleware.interrupt_on.items():
            if "approve" not in config["allowed_decisions"]:
                yield (
                    f'{name} does not allow "approve" for {tool}, and an approval runs the tool; allow it, '
                    "or declare an external tool, whose result a person supplies"
                )
    else:
        for hook in (*HOOKS, "wrap_model_call", "wrap_tool_call"):
            if any(_calls_interrupt(getattr(middleware, prefix + hook)) for prefix in ("", "a")):
                yield f"{name}.{hook} calls interrupt(), which cannot be resumed here; {USE_APPROVALS}"


def _calls_interrupt(function: object) -> bool:
    """In its own body, or in that of the function which it decorates. Any other call fails as it is made."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return False
    try:
        names = inspect.getclosurevars(function)
    except ValueError:  # It refers to a variable that has no value yet.
        return False
    if any(value is interrupt for value in (*names.globals.values(), *names.nonlocals.values())):
        return True
    return _is_built_in(function) and _calls_interrupt(names.nonlocals.get("func"))
