"""Turns the user's agents and config into ones that reach nothing outside the test."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pilothouse.config import AgentConfig, Config, ModelConfig, find_config
from pilothouse.config._declarations import declaration_of
from pilothouse.config._deployment import AccessConfig, ClusterConfig, TlsConfig
from pilothouse.config._hosted import HOSTED_PROTOCOL
from pilothouse.config._tools import SEPARATOR
from pilothouse.errors import ConfigError
from pilothouse.tools import Tool, ToolContext

# For agents that name no model.
SCRIPTED_MODEL = "scripted"
# The clock stands still, so a renewal would not change a lease. Only a crash ends one.
_LEASE_SECONDS = 30 * 86400
_GRACE_SECONDS = 0.01


def load(subject: object, config: Config | Path | str | None) -> Config:
    """As `Client.embedded` reads its arguments. Raises ConfigError."""
    if isinstance(subject, Config | Path | str):
        if config is not None:
            raise ConfigError("two configs are given; give agents first, and the config as config=")
        return find_config(subject)
    agents: Any = subject or ()
    if not isinstance(agents, Mapping | list | tuple):
        try:
            agents = {declaration_of(subject).name or "agent": subject}
        except ValueError as error:
            raise ConfigError(str(error)) from None
    return find_config(config, agents)


@dataclass(frozen=True)
class Isolated:
    config: Config
    tools: Sequence[Tool]
    # The names of the models that the script stands in for.
    scripted: Collection[str]


def isolate(config: Config, address: str, tools: Sequence[Tool], *, own_models: bool) -> Isolated:
    """A tool among `tools` stands in for a remote one of its name, or for its prefix's whole MCP server."""
    for each in tools:
        if not isinstance(each, Tool):
            raise ConfigError(
                f"tools has {each!r:.80}; give a list of @tool functions, or use replace={{...}}"
            )
    local = {tool.name: tool for agent in config.agents.values() for tool in agent.code.remote_tools}
    local |= {tool.name: tool for tool in tools}
    prefixes = {name.partition(SEPARATOR)[0] for name in local if SEPARATOR in name}
    remote = [name for name in config.tools.remote if name not in local]
    config, scripted = _with_scripted_models(config, own_models=own_models)
    changes = {
        "cluster": ClusterConfig().model_copy(
            update={name: [address] for name in ("session", "tools", "judge")}
        ),
        "runtime": config.runtime.model_copy(update={"lease": _LEASE_SECONDS, "grace": _GRACE_SECONDS}),
        "access": AccessConfig(multi_tenant=config.access.multi_tenant),
        "tls": TlsConfig(),
        "webhooks": {},
        "sandbox": config.sandbox.model_copy(update={"sessions_folder": None}),
        "tools": config.tools.model_copy(update={"remote": remote}),
        "mcp": {name: server for name, server in config.mcp.items() if name not in prefixes},
    }
    return Isolated(config.model_copy(update=changes), list(local.values()), scripted)


def _with_scripted_models(config: Config, *, own_models: bool) -> tuple[Config, list[str]]:
    added = {SCRIPTED_MODEL: ModelConfig(protocol="openai", model=SCRIPTED_MODEL)}
    scripted = [] if own_models else list(config.models)
    if not own_models:
        models = {
            name: model.model_copy(update={"protocol": "openai"})
            if model.protocol == HOSTED_PROTOCOL
            else model
            for name, model in config.models.items()
        }
        agents = {name: _without_own_models(agent) for name, agent in config.agents.items()}
        config = config.model_copy(update={"models": models, "agents": agents})
    if config.lacks_default_model:
        # A real start would look for one in the environment.
        config, scripted = config.with_models(added), [*scripted, SCRIPTED_MODEL]
    return config, scripted


def _without_own_models(agent: AgentConfig) -> AgentConfig:
    """A hosted agent then asks the config's model of each name, and never its framework's client."""
    if not agent.code.own_models:
        return agent
    copy = agent.model_copy()
    copy._code = vars(copy)["code"] = replace(agent.code, own_models={})
    return copy


async def run_replacement(
    given: object, tool: Tool, arguments: dict[str, Any], context: ToolContext
) -> object:
    """An exception is raised, and a value returned. A function gets the arguments, converted for a @tool."""
    if isinstance(given, BaseException) or (inspect.isclass(given) and issubclass(given, BaseException)):
        raise given
    if isinstance(given, Tool) and given.body:
        return await given.body(arguments, context)
    if not callable(given):
        return given
    values = tool.convert(arguments) if tool.convert else dict(arguments)
    if inspect.isfunction(given) and "context" in inspect.signature(given).parameters:
        values.setdefault("context", context)
    result = given(**values)
    return await result if inspect.isawaitable(result) else result
