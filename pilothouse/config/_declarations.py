"""`Agent`, and `declaration_of`: the one place where a Python object becomes an agent."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel, JsonValue, TypeAdapter, ValidationError

from pilothouse._common.answers import adapter_for
from pilothouse._common.limits import MAX_NAME_LENGTH
from pilothouse.config._agents import AgentConfig, PluginConfig
from pilothouse.config._code import AgentCode, Callback, ModelProvider
from pilothouse.config._hosted import adapter_of, as_context_manager, framework_of
from pilothouse.config._models import ModelConfig
from pilothouse.config._problems import describe, unknown_key
from pilothouse.config._vendors import VENDORS
from pilothouse.errors import ConfigError
from pilothouse.tools import Tool, tool

CALLEE_KEYS = ("subagents", "calls")
_TOOL_LISTS = ("allow", "ask", "deny", "lends", "read_only", "idempotent")
_KEYS = [*(key for key in AgentConfig.model_fields if key != "python"), "output_type", "validate"]
# What other libraries call them.
_OTHER_NAMES = {
    "system_prompt": "instructions",
    "system": "instructions",
    "result_type": "output_type",
    "response_format": "output_type",
    "model_settings": "settings",
    "max_turns": "max_steps",
}


@dataclass(frozen=True, eq=False)
class Declaration:
    """An agent, before it has a place in a config."""

    # Empty if the object has none, so that it must be given one.
    name: str
    # Those of `AgentConfig`, which also decide its kind.
    keys: Mapping[str, Any]
    code: AgentCode = field(default_factory=AgentCode)
    # A model that is not under [models].
    model: ModelConfig | None = None
    # Under `subagents` and `calls`: names, and agents that come with this one.
    callees: Mapping[str, Sequence["str | Declaration"]] = field(default_factory=dict)
    # A framework's agent that was given as it is. It is read anew each time, and is still the same agent.
    unwrapped: object = None

    def __hash__(self) -> int:
        return self._identity()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Declaration) and self._identity() == other._identity()

    def _identity(self) -> int:
        return id(self if self.unwrapped is None else self.unwrapped)


def declaration_of(given: object) -> Declaration:
    """For whatever `python =`, `agents=`, `subagents=` and `calls=` take. Raises ValueError."""
    if isinstance(given, Agent):
        return given._declaration
    if isinstance(given, Declaration):
        return given
    if framework_of(given):
        return replace(_declare_hosted(given, {}), unwrapped=given)
    raise ValueError(
        f"{given!r:.80} is not an agent; make one with pilothouse.Agent(name, ...), or give one of "
        "Pydantic AI, the OpenAI Agents SDK or LangChain's create_agent"
    )


class Agent:
    """An agent, declared in Python. Pass it to `Client.embedded(agents=[...])`, or name it in a config."""

    def __init__(
        self,
        name: str,
        *,
        model: str | ModelConfig | ModelProvider | None = None,
        instructions: str | Callable[..., str | Awaitable[str]] = "",
        tools: Sequence[Tool | Callable[..., Any] | str] = (),
        output_type: Any = None,
        validate: Callable[..., Any] | None = None,
        **keys: Any,
    ) -> None:
        """Raises ConfigError. `keys` are those of `[agents.NAME]`, such as `approvals` or `budget`.

        `model` is a name under `[models]`, one such as `"openai:gpt-6-luna"`, a `ModelConfig` or a
        `Provider`. `instructions` is text, or a function of the context. `tools` has functions, with or
        without `@tool`, and the names of built-in, MCP or remote tools. The answer must be a valid
        `output_type`, and `validate(context, answer)` may refuse it by raising ValueError.
        """
        if not (isinstance(name, str) and name.strip() and name.isprintable()) or len(name) > MAX_NAME_LENGTH:
            raise ConfigError(
                f'{name!r:.80} cannot name an agent; give a short name first, such as "support"'
            )
        if name.partition(":")[0] in VENDORS and ":" in name:
            raise ConfigError(f'an agent\'s name comes first; write Agent("support", model={name!r})')
        self._given = keys | {
            "model": model,
            "instructions": instructions,
            "tools": tools,
            "output_type": output_type,
            "validate": validate,
        }
        try:
            self._declaration = _declare(name, dict(self._given))
        except ValidationError as error:
            raise ConfigError(f"agent {name}: {describe(error, AgentConfig, is_toml=False)}") from None
        except (ValueError, ConfigError) as error:
            raise ConfigError(f"agent {name}: {error}") from error.__cause__

    @property
    def name(self) -> str:
        return self._declaration.name

    def replace(self, **changes: Any) -> "Agent":
        """A copy with these arguments changed, such as another `model` for a test."""
        return Agent(**{"name": self.name, **self._given, **changes})

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"


def hosted(agent: object, *, deps: Callable[..., Any] | None = None, **keys: Any) -> object:
    """Another framework's agent, with what its `[agents.NAME]` would set. Raises ConfigError.

    `deps` makes its dependencies from a `SessionContext`. It may be async, and may yield them.
    `keys` are such as `read_only`, `ask` or `budget`.
    """
    try:
        return _declare_hosted(agent, keys, deps)
    except ValidationError as error:
        raise ConfigError(f"hosted: {describe(error, AgentConfig, is_toml=False)}") from None
    except ValueError as error:
        raise ConfigError(f"hosted: {error}") from error.__cause__


def _declare_hosted(agent: object, keys: dict[str, Any], deps: object = None) -> Declaration:
    if (framework := framework_of(agent)) is None:
        raise ValueError(
            f"{agent!r:.80} is not an agent of Pydantic AI, the OpenAI Agents SDK or LangChain; give one"
        )
    if own := next((key for key in ("output_type", "validate") if key in keys), None):
        raise ValueError(f"{own} belongs on the agent itself; set it in its framework's way")
    if callable(keys.get("instructions")):
        raise ValueError(
            "instructions here is text that follows the agent's own; put a function on the agent"
        )
    adapter = adapter_of(agent, framework)
    given: dict[str, Any] = dict.fromkeys(("model", "output_type", "validate"))
    given.update(
        instructions="", tools=(), description=adapter.description, answer_schema=adapter.answer_schema
    )
    declared = _declare(adapter.name, given | keys)
    return replace(
        declared, code=replace(declared.code, hosted=adapter, sources=(agent,), deps=deps_callback(deps))
    )


def deps_callback(given: object) -> Callback | None:
    """Raises ValueError."""
    usage = "give a function of (context) that returns or yields them"
    return _callback(as_context_manager(given)[0], "deps", 0, usage)


def _declare(name: str, keys: dict[str, Any]) -> Declaration:
    """Takes the Python objects out of `keys`, and checks what is left."""
    for key in keys:
        if key in _OTHER_NAMES:
            raise ValueError(f"unknown key {key}; did you mean {_OTHER_NAMES[key]}?")
        if key not in _KEYS:
            raise ValueError(unknown_key(key, _KEYS))
    model, provider = _take_model(keys)
    code = AgentCode(
        tools=_take_tools(keys),
        instructions=_take_instructions(keys),
        output_type=_take_types(keys),
        validate=_callback(keys.pop("validate"), "validate", 1, "give a function of (context, answer)"),
        plugins=_take_plugins(keys),
        provider=provider,
    )
    callees = {
        key: [each if isinstance(each, str) else _callee(key, each) for each in _listed(key, keys.pop(key))]
        for key in CALLEE_KEYS
        if key in keys
    }
    AgentConfig.model_validate(keys)
    return Declaration(name, keys, code, model, callees)


def _listed(key: str, given: object) -> list[Any]:
    if isinstance(given, str | Mapping | BaseModel) or not isinstance(given, Iterable):
        raise ValueError(f"{key} is not a list; write {key}=[...], even for one")
    return list(given)


def _take_model(keys: dict[str, Any]) -> tuple[ModelConfig | None, ModelProvider | None]:
    given = keys.pop("model")
    if isinstance(given, str):
        keys["model"] = given
    elif isinstance(given, ModelConfig):
        return given, None
    elif hasattr(given, "server_limits"):
        if not isinstance(getattr(given, "config", None), ModelConfig):
            raise ValueError(
                'its provider has no config; pass an instance, made as MyProvider(ModelConfig(model="name"))'
            )
        return given.config, given
    elif given is not None:
        raise ValueError(
            f'model is of the type {type(given).__name__}; give a name such as "openai:gpt-6-luna", '
            "a ModelConfig or a Provider"
        )
    return None, None


def _take_tools(keys: dict[str, Any]) -> list[Tool]:
    """Leaves the names. A list such as `allow` may have the functions too, and gets their names."""
    listed = _listed("tools", keys["tools"])
    keys["tools"] = [each for each in listed if isinstance(each, str)]
    own: dict[str, Tool] = {}
    sources: dict[str, object] = {}
    for each in listed:
        if isinstance(each, str):
            continue
        if not (isinstance(each, Tool) or inspect.isroutine(each)):
            fix = "put it in subagents" if isinstance(each, Agent) else "give a function, or a tool's name"
            raise ValueError(f"tools has {each!r:.80}, which is not a tool; {fix}")
        made = each if isinstance(each, Tool) else tool(each)
        if sources.setdefault(made.name, each) != each:
            raise ValueError(f"two of its tools are called {made.name}; rename one")
        own[made.name] = made
    keys["tools"] = [name for name in keys["tools"] if name not in own]
    for key in _TOOL_LISTS:
        if key in keys:
            keys[key] = [
                getattr(each, "name", None) or getattr(each, "__name__", each)
                for each in _listed(key, keys[key])
            ]
    return list(own.values())


def _take_instructions(keys: dict[str, Any]) -> Callback | None:
    if isinstance(keys["instructions"], str):
        return None
    return _callback(keys.pop("instructions"), "instructions", 0, "give text, or a function of (context)")


def _callback(given: object, key: str, values: int, usage: str) -> Callback | None:
    try:
        return None if given is None else Callback.of(given, values, usage)
    except ValueError as error:
        raise ValueError(f"{key} {error}") from None


def _take_types(keys: dict[str, Any]) -> TypeAdapter[Any] | None:
    """Leaves their schemas."""
    if not isinstance(keys.get("request_schema"), Mapping | None):
        keys["request_schema"] = schema_of_type("request_schema", keys["request_schema"])[1]
    if not isinstance(keys.get("answer_schema"), Mapping | None):
        raise ValueError("answer_schema takes a JSON Schema; give a type as output_type")
    given = keys.pop("output_type")
    if given is None or given is str:
        return None
    if isinstance(given, Mapping):
        raise ValueError("output_type takes a type; give a JSON Schema as answer_schema")
    if keys.get("answer_schema") is not None:
        raise ValueError("it has both output_type and answer_schema; remove one")
    adapter, keys["answer_schema"] = schema_of_type("output_type", given)
    return adapter


def schema_of_type(key: str, given: object) -> tuple[TypeAdapter[Any], dict[str, JsonValue]]:
    """Raises ValueError, which starts with `key`."""
    usage = "use a pydantic model, a dataclass, a TypedDict, or a type such as int or list[Order]"
    if isinstance(given, str | list | tuple | BaseModel) or inspect.isroutine(given):
        raise ValueError(f"{key} is {given!r:.80}, not a type; {usage}")
    try:
        adapter = adapter_for(given)
        return adapter, adapter.json_schema()
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(f"{key} cannot be read from JSON: {cause}; {usage}") from error


def _take_plugins(keys: dict[str, Any]) -> list[object]:
    """Leaves those that are named as in a config."""
    named, instances = [], []
    for each in _listed("plugins", keys.get("plugins", ())):
        if isinstance(each, str | Mapping | PluginConfig):
            named.append(each)
        elif hasattr(each, "redacts_results") and not inspect.isclass(each):
            instances.append(each)
        else:
            raise ValueError(f"plugins has {each!r:.80}; give an instance of a subclass of Plugin")
    keys["plugins"] = named
    return instances


def _callee(key: str, given: object) -> Declaration:
    try:
        declared = declaration_of(given)
    except ValueError as error:
        raise ValueError(f"in {key}, {error}") from None
    if not declared.name:
        raise ValueError(f"an agent in {key} has no name; give it one, or list its name in the config")
    return declared
