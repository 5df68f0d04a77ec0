"""What the config knows of an agent of another framework. `pilothouse._hosted` runs it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol

from pydantic import JsonValue

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse.config._models import ModelConfig
from pilothouse.errors import one_line
from pilothouse.v1.events_pb2 import ToolSchema

# The `protocol` of a model that a hosted agent's framework asks.
HOSTED_PROTOCOL = "hosted"
# Among the names of a hosted agent's tools, it stands for those that are known only as it runs.
UNLISTED_TOOLS = "*"


class Framework(NamedTuple):
    # The subclass of `HostedAgent`, which is imported only if an agent needs it.
    adapter: str
    extra: str


# By the package that defines the agent's class.
FRAMEWORKS = {
    "pydantic_ai": Framework("pilothouse._hosted.pydantic_ai:PydanticAIAgent", "pydantic-ai"),
    "agents": Framework("pilothouse._hosted.openai_agents:OpenAIAgent", "openai-agents"),
    "langgraph": Framework("pilothouse._hosted.langchain:LangChainAgent", "langchain"),
}


@dataclass(frozen=True)
class SessionContext:
    """What a hosted agent's `deps` function gets."""

    session_id: str
    agent: str
    tenant: str = DEFAULT_TENANT
    # As the application gave them when it created the session.
    user: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)
    # Set for a tool call. It is the same on every attempt at that call, so it serves as an idempotency key.
    call_id: str = ""


class _HasSchema(Protocol):
    @property
    def schema(self) -> ToolSchema: ...


class _HasConfig(Protocol):
    config: ModelConfig


class Adapter(Protocol):
    """What the config reads of a `HostedAgent`, whose module imports this package."""

    framework: str
    name: str
    description: str
    has_unlisted_tools: bool
    answer_schema: Mapping[str, JsonValue] | None
    checks_answers: bool
    needs_deps: str

    @property
    def models(self) -> Mapping[str, _HasConfig]: ...

    @property
    def tools(self) -> Sequence[_HasSchema]: ...


def framework_of(given: object) -> Framework | None:
    """By its class alone, so that no framework is imported to find out."""
    packages = (each.__module__.partition(".")[0] for each in type(given).__mro__)
    return next((FRAMEWORKS[package] for package in packages if package in FRAMEWORKS), None)


def extra_with(module: str) -> str:
    """The extra that installs it, if any does."""
    framework = FRAMEWORKS.get("langgraph" if module in ("langchain", "langchain_core") else module)
    return framework.extra if framework else ""


def adapter_of(given: object, framework: Framework) -> Adapter:
    """Raises ValueError."""
    try:
        adapter: Callable[[object], Adapter] = resolve_name(framework.adapter)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"its framework cannot be hosted as it is installed: {one_line(error)}; "
            f"install Pilothouse with the extra {framework.extra}, which brings a version that can"
        ) from error
    return adapter(given)


def as_context_manager(function: Any) -> tuple[Any, bool]:
    """A generator function as one that gives a context manager, and whether the function now gives one."""
    if inspect.isasyncgenfunction(function):
        return asynccontextmanager(function), True
    if inspect.isgeneratorfunction(function):
        return contextmanager(function), True
    inner = inspect.unwrap(function) if callable(function) else None
    return function, inspect.isasyncgenfunction(inner) or inspect.isgeneratorfunction(inner)
