"""The whole config: its tables, the checks between them, and reading it from a file."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, ValidationError, ValidationInfo, model_validator

from pilothouse._common.decoding import NotText, decode
from pilothouse._common.limits import MAX_SCHEMA_BYTES, TOOL_NAME
from pilothouse._log.events import SKILL_TOOL
from pilothouse.config._agents import CALL_PREFIX, AgentConfig, Delegation, descendants
from pilothouse.config._assembly import Agents, assemble, by_name
from pilothouse.config._deployment import (
    AccessConfig,
    ClusterConfig,
    HttpConfig,
    LimitsConfig,
    RetentionConfig,
    RuntimeConfig,
    TelemetryConfig,
    TlsConfig,
    WebhookConfig,
)
from pilothouse.config._imports import lasting_path
from pilothouse.config._judge import JudgeConfig
from pilothouse.config._memory import MEMORY_TOOLS
from pilothouse.config._models import ModelConfig
from pilothouse.config._problems import describe
from pilothouse.config._schedules import ScheduleConfig, check_schedules
from pilothouse.config._section import Section
from pilothouse.config._sources import Sources, digest
from pilothouse.config._tools import MAX_SERVER_NAME, SERVER_NAME, McpConfig, SandboxConfig, ToolsConfig
from pilothouse.errors import ConfigError

DEFAULT_AGENT = "assistant"
# Holds the program's own agents in the input of a `Config`. No file can have this key.
_PASSED: Any = object()


class Config(Section):
    """The whole of pilothouse.toml."""

    # With `"manual"`, a submitted turn stays queued until `start`.
    dispatch: Literal["auto", "manual"] = "auto"
    models: dict[str, ModelConfig] = {}
    agents: dict[str, AgentConfig] = Field(
        default={DEFAULT_AGENT: AgentConfig(instructions="You are a helpful assistant.", tools=["*"])},
        min_length=1,
    )
    tools: ToolsConfig = ToolsConfig()
    mcp: dict[str, McpConfig] = {}
    webhooks: dict[str, WebhookConfig] = {}
    schedules: dict[str, ScheduleConfig] = {}
    judge: JudgeConfig = JudgeConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    http: HttpConfig = HttpConfig()
    cluster: ClusterConfig = ClusterConfig()
    access: AccessConfig = AccessConfig()
    sandbox: SandboxConfig = SandboxConfig()
    tls: TlsConfig = TlsConfig()
    limits: LimitsConfig = LimitsConfig()
    retention: RetentionConfig = RetentionConfig()
    telemetry: TelemetryConfig = TelemetryConfig()

    _path: Path | None = PrivateAttr(None)
    # The file by the name that it was given, and the digest of what was read.
    _sources: Sources = PrivateAttr({})
    # The models that agents bring. They come last, and are no other agent's default while there is a choice.
    _agents_models: frozenset[str] = PrivateAttr(frozenset())

    @model_validator(mode="wrap")
    @classmethod
    def _add_python_agents(cls, given: Any, validate: Callable[[Any], Self], info: ValidationInfo) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        given = dict(given)
        passed = given.pop(_PASSED, {})
        given, models = assemble(given, passed, info.context or Path.cwd())
        config = validate(given)
        config._agents_models = frozenset(models)
        return config

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        """Each check raises ValueError for what only the whole config shows."""
        for check in (
            _check_delegation,
            _check_agents,
            _check_models,
            _check_mcp,
            _check_budgets,
            _check_webhooks,
        ):
            check(self)
        check_schedules(self.schedules, self.agents, self.limits, self.access)
        return self

    @property
    def needs_model(self) -> bool:
        return any(agent.needs_model for agent in self.agents.values())

    @property
    def lacks_default_model(self) -> bool:
        """An agent names no model, and the only ones here, if any, are those that other agents bring."""
        return self._agents_models.issuperset(self.models) and any(
            agent.needs_model and not agent.model for agent in self.agents.values()
        )

    def with_models(self, added: Mapping[str, ModelConfig]) -> Self:
        models = sorted({**self.models, **added}.items(), key=lambda each: each[0] in self._agents_models)
        return self.model_copy(update={"models": dict(models)})

    @property
    def path(self) -> Path | None:
        """The file that this was read from."""
        return self._path

    @property
    def folder(self) -> Path:
        """Where relative paths and module names are looked up."""
        return self._path.parent if self._path else Path.cwd()

    @property
    def default_agent(self) -> str:
        return next(iter(self.agents))


def _check_agents(config: Config) -> None:
    for name, agent in config.agents.items():
        kind = agent.kind
        for key in kind.unused_keys:
            field = AgentConfig.model_fields.get(key)
            if getattr(agent.code, key, None) or (field and getattr(agent, key) != field.default):
                raise ValueError(f"agents.{name}.{key} has no effect on a {kind.name} agent; remove it")
        kind.check(f"agents.{name}", config.models)
        built_in = (SKILL_TOOL,) * bool(agent.context.skills) + MEMORY_TOOLS * agent.memory.enabled
        for tool in agent.code.tool_names:
            if tool in (*agent.calling_tools, *built_in):
                raise ValueError(f"agents.{name} needs the name {tool} for itself; rename that tool")


def _check_budgets(config: Config) -> None:
    for name, agent in config.agents.items():
        for scope in ("turn", "session"):
            if getattr(agent.budget, scope).cost and (unpriced := unpriced_models(config, name)):
                raise ValueError(
                    f"agents.{name}.budget.{scope}.cost would not count the model {unpriced[0]}; "
                    f"give models.{unpriced[0]} a price, or limit tokens instead"
                )


def unpriced_models(config: Config, agent: str) -> list[str]:
    """Of those that the agent and its descendants may ask."""
    family = (agent, *descendants(config.agents, agent))
    asked = [model for name in family for model in config.agents[name].kind.models_asked(config.models)]
    found = [name for name in dict.fromkeys(asked) if name in config.models]
    for name in found:
        if (fallback := config.models[name].fallback) in config.models and fallback not in found:
            found.append(fallback)
    return [name for name in found if config.models[name].price is None]


def _check_delegation(config: Config) -> None:
    for name, agent in config.agents.items():
        key = f"agents.{name}"
        _check_schemas(key, agent)
        if agent.lends and not agent.callees:
            raise ValueError(f"{key}.lends has no effect without subagents or calls; add one, or remove it")
        for listed in ("subagents", "calls"):
            for callee in getattr(agent, listed):
                if callee not in config.agents:
                    close = difflib.get_close_matches(callee, config.agents, n=1)
                    fix = f"did you mean {close[0]}?" if close else f"add [agents.{callee}]"
                    raise ValueError(f"{key}.{listed} names {callee!r}, which is not an agent; {fix}")
                _check_handlers_pass(key, agent, callee, config.agents[callee])
        for callee in agent.calls:
            _check_callable(key, callee, config.agents[callee])


def _check_schemas(key: str, agent: Delegation) -> None:
    for which in ("request_schema", "answer_schema"):
        if (schema := getattr(agent, which)) is None:
            continue
        # Imported late, since it loads the validator.
        from pilothouse._common.schemas.checking import schema_of

        if len(json.dumps(schema, separators=(",", ":"))) > MAX_SCHEMA_BYTES:
            raise ValueError(f"{key}.{which} is over the limit of {MAX_SCHEMA_BYTES} bytes; shorten it")
        if fault := schema_of(schema).fault_blocking():
            raise ValueError(f"{key}.{which} cannot be used, as {fault.cause}; {fault.way_out}")
    if agent.request_schema is not None and agent.request_schema.get("type") != "object":
        raise ValueError(f'{key}.request_schema does not describe an object; set its type to "object"')


def _check_callable(key: str, name: str, callee: Delegation) -> None:
    if not TOOL_NAME.fullmatch(CALL_PREFIX + name):
        raise ValueError(
            f"{key}.calls names {name!r}, which cannot be part of a tool's name; "
            f"rename that agent with up to {64 - len(CALL_PREFIX)} letters, digits, _ and -"
        )
    for which in ("request_schema", "answer_schema"):
        if getattr(callee, which) is None:
            raise ValueError(
                f"{key}.calls names {name}, which has no {which}; add agents.{name}.{which}, "
                "or put it in subagents to give it tasks in words"
            )
    if (callee.answer_schema or {}).get("type") != "object":
        raise ValueError(
            f"agents.{name}.answer_schema does not describe an object, which {key}.calls needs; "
            'set its type to "object"'
        )


def _check_handlers_pass(key: str, caller: AgentConfig, name: str, callee: AgentConfig) -> None:
    handlers = callee.handlers
    passed = [*caller.tools_and_handlers, *caller.calling_tools, *caller.lends]
    passed += caller.code.tool_names
    if handlers and not any(fnmatchcase(handler, pattern) for handler in handlers for pattern in passed):
        raise ValueError(
            f"{key} calls {name}, which could use none of its handlers, since a child has only tools that "
            f"its parent has or lends; set {key}.lends = {json.dumps(handlers)}"
        )


def _check_mcp(config: Config) -> None:
    for name, server in config.mcp.items():
        if not SERVER_NAME.fullmatch(name) or len(name) > MAX_SERVER_NAME:
            raise ValueError(
                f"{name!r} cannot name an MCP server; use up to {MAX_SERVER_NAME} letters, digits and -, "
                "with single _ between them"
            )
        if server.shared:
            continue
        if config.access.multi_tenant:
            sharing = "every tenant would use this one server, and reach all that it can"
        elif server.command and config.sandbox.workspace_per_session:
            sharing = "every session would use this one server, which can reach each one's workspace"
        else:
            continue
        raise ValueError(f"mcp.{name}: {sharing}; set shared = true to accept that, or remove it")


def _check_models(config: Config) -> None:
    for name, model in config.models.items():
        if model.fallback and model.fallback not in config.models:
            known = ", ".join(other for other in config.models if other != name)
            fix = f"use one of {known}" if known else f"add [models.{model.fallback}]"
            raise ValueError(f"models.{name}.fallback is {model.fallback!r}, which is not a model; {fix}")
    for name in config.models:
        chain = [name]
        while following := config.models[chain[-1]].fallback:
            if following in chain:
                circle = " -> ".join([*chain[chain.index(following) :], following])
                raise ValueError(f"models.{chain[-1]}.fallback closes a circle ({circle}); remove it")
            chain.append(following)


def _check_webhooks(config: Config) -> None:
    for name, webhook in config.webhooks.items():
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise ValueError(f"the webhook {name!r} needs a name of 1 to 64 letters, digits, _ and -")
        for agent in webhook.agents or ():
            if agent not in config.agents:
                raise ValueError(
                    f"webhooks.{name}.agents names {agent!r}, which is not defined; "
                    f"use any of: {', '.join(config.agents)}"
                )


DEFAULT_FILE = Path("pilothouse.toml")


def find_config(source: Config | Path | str | None, agents: Agents = ()) -> Config:
    """The given config, else ./pilothouse.toml, else the defaults. The first of `agents` is its default."""
    if source is None and DEFAULT_FILE.exists():
        source = DEFAULT_FILE
    if not isinstance(source, Config | None):
        return load_config(source, agents)
    base = source or Config()
    if not (passed := by_name(agents)):
        return base
    given = {key: getattr(base, key) for key in base.model_fields_set}
    try:
        config = Config.model_validate(given | {_PASSED: passed}, context=base.folder)
    except ValidationError as error:
        raise ConfigError(describe(error, Config)) from None
    config._path, config._sources = base.path, base._sources
    config._agents_models |= base._agents_models
    return config


def load_config(path: Path | str, agents: Agents = ()) -> Config:
    path = Path(path).expanduser()
    try:
        text = decode(content := path.read_bytes())
        given = tomllib.loads(text) | {_PASSED: by_name(agents)}
        config = Config.model_validate(given, context=lasting_path(path).parent)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check the path given as --config") from None
    except NotText as error:
        raise ConfigError(f"{path} {error}; save the file as UTF-8, the encoding of TOML") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}; {_toml_fix(error, text)}") from None
    except ValidationError as error:
        raise ConfigError(f"{path}: {describe(error, Config)}") from None
    config._path, config._sources = lasting_path(path), {path.absolute(): digest(content)}
    return config


def _toml_fix(error: tomllib.TOMLDecodeError, text: str) -> str:
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        found = text.replace("\r\n", "\n").split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if found == "\r":
            return "save the file with LF or CRLF line ends"
        if not (found.isascii() or found.isprintable()):
            return f"replace the invisible character there, U+{ord(found):04X}, with a plain space"
    if "Unescaped" in str(error) or "hex value" in str(error):
        return "put text that has backslashes in 'single quotes'"
    if "Invalid value" in str(error):
        return 'put text in "straight quotes", and write true and false in lower case'
    return "correct that line"
