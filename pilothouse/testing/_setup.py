"""Turns the user's agents and config into ones that reach nothing outside the test."""

import copy
import inspect
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from pilothouse._hosted.base import Ask, HostedAgent, Request, Send
from pilothouse.config import AgentConfig, Config, ModelConfig, find_config
from pilothouse.config._declarations import declaration_of
from pilothouse.config._deployment import AccessConfig, ClusterConfig, TlsConfig
from pilothouse.config._tools import SEPARATOR
from pilothouse.errors import ConfigError
from pilothouse.provider import Completion, Provider
from pilothouse.testing._process import entered_outside
from pilothouse.testing._script import Script, ScriptedModel
from pilothouse.tools import Tool, ToolContext

# For agents that name no model.
SCRIPTED_MODEL = "scripted"
_ANY_MODEL = ModelConfig(protocol="openai", model=SCRIPTED_MODEL)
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
    # By name, the models that the script stands in for.
    providers: Mapping[str, Provider]


def isolate(
    config: Config, address: str, tools: Sequence[Tool], script: Script, *, own_models: bool
) -> Isolated:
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
    config, providers = _with_scripted_models(config, script, own_models=own_models)
    changes = {
        "agents": {
            name: _hosted_in_test(agent, None if own_models else script)
            for name, agent in config.agents.items()
        },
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
    return Isolated(config.model_copy(update=changes), list(local.values()), providers)


def _with_scripted_models(
    config: Config, script: Script, *, own_models: bool
) -> tuple[Config, dict[str, Provider]]:
    scripted = [] if own_models else list(config.models)
    if config.lacks_default_model:
        # A real start would look for one in the environment.
        config, scripted = config.with_models({SCRIPTED_MODEL: _ANY_MODEL}), [*scripted, SCRIPTED_MODEL]
    return config, {name: ScriptedModel(config.models[name], script) for name in scripted}


def _hosted_in_test(agent: AgentConfig, script: Script | None) -> AgentConfig:
    """It still picks each request's model and fallbacks. The script replaces only their clients."""
    if agent.code.hosted is None:
        return agent
    own = cast(HostedAgent, agent.code.hosted)
    adapter: Any = copy.copy(own)
    # The user's objects outlive a crash, and would otherwise take their killed connections to be open.
    adapter.connect = lambda: entered_outside(own.connect())
    if script:
        adapter.models = {name: ScriptedModel(model.config, script) for name, model in own.models.items()}
        adapter.step = lambda session, ask: own.step(session, _asking(script, ask))
    return agent.with_code(replace(agent.code, hosted=adapter))


def _asking(script: Script, ask: Ask) -> Ask:
    stream = ScriptedModel(_ANY_MODEL, script).stream

    def ask_the_script(request: Request, _: Send) -> Awaitable[Completion]:
        changed = request.messages
        return ask(request, lambda sent: stream(replace(sent, messages=changed()) if changed else sent))

    return ask_the_script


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
