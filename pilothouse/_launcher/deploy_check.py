"""`pilothouse check`: loads a config as a start would, and finds the unfinished turns that it would break.

It builds the services and starts none, takes no lock, and only reads the store.
"""

import itertools
import json
import re
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._launcher import services
from pilothouse._launcher.stores import Store
from pilothouse._launcher.support import with_support
from pilothouse._log.approvals import WITHDRAW_TOOL
from pilothouse._log.awaits import DECIDE, SLEEP, WAIT_FOR_INPUT, changed_kind
from pilothouse._log.conversation import READ_TOOL
from pilothouse._log.events import SEARCH_TOOL, enum_word
from pilothouse._log.timers import FOLLOW_UP_TOOLS
from pilothouse._server.database import Database
from pilothouse.config import Config, find_config
from pilothouse.config._declarations import Agent, Declaration, declaration_of
from pilothouse.config._hosted import framework_of
from pilothouse.config._imports import import_module, import_object
from pilothouse.config._models import FOUND_MODEL
from pilothouse.config._secrets import keep_secrets_of
from pilothouse.errors import ConfigError, Refused, StartupError
from pilothouse.plugin import StepContext
from pilothouse.tools import Tool
from pilothouse.v1.events_pb2 import TurnStatus
from pilothouse_runner.agents.workflow.function import WorkflowFunction
from pilothouse_runner.plugins.builtin import FINISH_TOOL
from pilothouse_session.delivery.webhooks import require_secrets
from pilothouse_session.store.schedules import agents_needed
from pilothouse_session.store.unfinished import (
    UnfinishedTurn,
    has_sessions_table,
    history_of,
    unfinished_turns,
)
from pilothouse_tools.service import ToolsService

# The runner answers calls to these itself.
_RUNNERS_TOOLS = (
    FINISH_TOOL,
    READ_TOOL,
    SEARCH_TOOL,
    WITHDRAW_TOOL,
    SLEEP,
    WAIT_FOR_INPUT,
    DECIDE,
    *FOLLOW_UP_TOOLS,
)
_NAMED_AGENT = re.compile(r"[^=]+=.+:\w+")


@dataclass(frozen=True, kw_only=True)
class Breakage:
    tenant: str
    session_id: str
    session_name: str
    agent: str
    turn_id: str
    # The turn's, or `parked` for a parked call.
    status: str
    # These three are set if the trouble is with a call.
    tool: str = ""
    call_id: str = ""
    request_id: str = ""
    cause: str
    way_out: str


@dataclass(frozen=True, kw_only=True)
class BrokenSchedule:
    tenant: str
    name: str
    cause: str
    way_out: str


@dataclass
class Report:
    # With no password.
    store: str
    # Unfinished turns and parked calls.
    checked: int = 0
    broken: list[Breakage] = field(default_factory=list)
    broken_schedules: list[BrokenSchedule] = field(default_factory=list)
    # A sentence for each thing that it could not check.
    not_checked: list[str] = field(default_factory=list)


def load_program(source: Path | None, modules: Sequence[str]) -> tuple[Config, list[Tool]]:
    """The config and the tools of a program that passes on what these modules have at their top level.

    In place of a module, `NAME=module:variable` gives one agent, and the name that the program gives it.
    """
    named = dict(_named_agent(each) for each in modules if _NAMED_AGENT.fullmatch(each))
    values: list[tuple[str, object]] = []
    for module in itertools.filterfalse(_NAMED_AGENT.fullmatch, modules):
        found = vars(import_module(module, Path.cwd(), "--python")).items()
        if not any(
            isinstance(value, Agent | Declaration | Tool) or framework_of(value) for _, value in found
        ):
            raise ConfigError(f"--python: {module} has no agent or @tool at its top level; name one that has")
        values += found
    config = find_config(source, _with_agents_among(values, named))
    # One that an agent lists is that agent's alone.
    own = {tool for agent in config.agents.values() for tool in agent.code.tools}
    return config, [value for _, value in values if isinstance(value, Tool) and value not in own]


def _named_agent(given: str) -> tuple[str, Declaration]:
    name, _, target = given.partition("=")
    try:
        return name, declaration_of(import_object(target, Path.cwd(), f"--python {name}"))
    except ValueError as error:
        raise ConfigError(str(error)) from error


def _with_agents_among(
    values: Sequence[tuple[str, object]], named: Mapping[str, Declaration]
) -> dict[str, Declaration]:
    """Adds each under its own name, or else its variable's."""
    agents: dict[str, Declaration] = {}
    for variable, value in values:
        if isinstance(value, Agent | Declaration) and (each := declaration_of(value)) not in named.values():
            name = each.name or variable
            if agents.setdefault(name, each) is not each:
                raise ConfigError(f"--python: two agents are called {name}; rename one")
    agents |= named
    reached = list(agents.values())
    for caller in reached:
        listed = itertools.chain(*caller.callees.values())
        reached += [each for each in listed if isinstance(each, Declaration) and each not in reached]
    hosted = {id(source) for each in reached for source in each.code.sources}
    for variable, value in values:
        # A framework's object need not be an agent, or one that the program hosts as it is.
        with suppress(ValueError):
            if framework_of(value) and id(value) not in hosted:
                each = declaration_of(value)
                if each.code.hosted and not each.code.hosted.needs_deps:
                    agents.setdefault(each.name or variable, each)
    return agents


async def check_deploy(
    config: Config, store: Store, workspace: Path | str | None, tools: Sequence[Tool] = ()
) -> Report:
    """Raises ConfigError or StartupError, as a start would. `tools` replace remote ones of their name."""
    of_agents = {tool.name: tool for agent in config.agents.values() for tool in agent.code.remote_tools}
    tools = [*tools, *(of_agents[name] for name in of_agents if all(tool.name != name for tool in tools))]
    # During a rolling deploy, `remote` also lists a renamed tool's old name.
    known = {name for tool in tools if tool.name in config.tools.remote for name in tool.names}
    unknown = [name for name in config.tools.remote if name not in known]
    config = config.model_copy(update={"tools": config.tools.model_copy(update={"remote": unknown})})
    config, folder = with_support(config), store.folder
    keep_secrets_of(config)
    require_secrets(config)
    key = secrets.token_urlsafe(32)
    tools_service = services.tools(config, key, folder, workspace, tools)
    services.runner(config, key)
    database, report = Database(store.sessions), Report(store.name)
    rehearsal = _Rehearsal(config, tools_service, database)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(database.close)
        try:
            # Opening a SQLite file would create it.
            if (store.url or folder.database.exists()) and await has_sessions_table(database):
                async for turn in unfinished_turns(database):
                    report.checked += 1
                    report.broken += [each async for each in rehearsal.breakages(turn)]
                report.broken_schedules = [
                    BrokenSchedule(tenant=tenant, name=name, cause=fault[0], way_out=fault[1])
                    for (tenant, name), agent in await database.read(agents_needed)
                    if (fault := _missing_owner(config, tenant, [agent]))
                ]
            else:
                report.not_checked.append(f"any turn, since {report.store} holds no sessions yet")
        except Refused:
            raise StartupError(
                f"cannot read the database at {report.store}; check that it is up, and its URL"
            ) from None
    report.not_checked += rehearsal.gaps()
    return report


class _Rehearsal:
    def __init__(self, config: Config, tools: ToolsService, database: Database) -> None:
        self._config = config
        self._tools = tools
        self._database = database
        # By tool, the calls whose arguments only another process could judge.
        self._unjudged = Counter[str]()

    async def breakages(self, turn: UnfinishedTurn) -> AsyncIterator[Breakage]:
        if fault := self._fault(turn) or await self._workflow_fault(turn):
            yield _breakage(turn, *fault)
            return
        for each in turn.calls:
            call, agent = each.call, turn.owner.agent
            is_brought = call.name in turn.client_tools and self._config.agents[agent].takes_client_tools
            if (is_brought or call.name in _RUNNERS_TOOLS) and not self._tools.offers(agent, call.name):
                continue
            try:
                self._unjudged[call.name] += not await self._tools.rehearse(turn.owner, call)
            except Refused as refused:
                names = {"tool": call.name, "call_id": call.call_id, "request_id": each.request_id}
                yield _breakage(turn, refused.message, refused.way_out, **names)

    def _fault(self, turn: UnfinishedTurn) -> tuple[str, str] | None:
        """The cause and the way out, if the turn could not go on whatever its calls."""
        config, owner = self._config, turn.owner
        if fault := _missing_owner(config, owner.tenant, [owner.agent, *owner.parent.lineage]):
            return fault
        is_workflow = config.agents[owner.agent].code.workflow is not None
        if turn.by_workflow not in (None, is_workflow):
            cause = changed_kind(owner.agent, was_workflow=not is_workflow)
            return cause, "keep it until the turn has ended, and give the new agent another name"
        models = [*config.models, *([FOUND_MODEL] if config.lacks_default_model else [])]
        if turn.model and turn.model not in models:
            cause = f"it is asking the model {turn.model}, which the config lacks"
            return cause, "keep that model until the turn has ended"
        return None

    async def _workflow_fault(self, turn: UnfinishedTurn) -> tuple[str, str] | None:
        """Runs the function against the logged results, as a restart would. It makes none of its calls."""
        owner, name = turn.owner, turn.owner.agent
        if not turn.by_workflow:
            return None
        history = await history_of(self._database, turn.session_id)
        if history.turn_id != turn.turn_id:
            return None
        context = StepContext(
            session_id=turn.session_id,
            agent=name,
            turn_id=turn.turn_id,
            run_id="",
            step=history.steps,
            _messages=list,
            tenant=owner.tenant,
            user=owner.user,
            metadata=json.loads(turn.metadata or b"{}"),
        )
        if cause := await WorkflowFunction(self._config, name).divergence(context, history):
            return cause, "keep its code until the turn has ended, and give the new version another name"
        return None

    def gaps(self) -> list[str]:
        config = self._config
        gaps = [
            f"the arguments of {count} {'call' if count == 1 else 'calls'} to {tool}, which runs elsewhere"
            for tool, count in sorted(self._unjudged.items())
            if count
        ]
        if config.mcp:
            gaps.append(f"which tools these MCP servers have: {', '.join(config.mcp)}")
        if config.tools.remote:
            names = ", ".join(config.tools.remote)
            gaps.append(f"the parameters and aliases of {names}; name their worker's module with --python")
        if config.lacks_default_model:
            gaps.append("whether a start would find a model, since the config names none")
        return gaps


def _missing_owner(config: Config, tenant: str, agents: Sequence[str]) -> tuple[str, str] | None:
    for agent in agents:
        if agent not in config.agents:
            return f"the config has no agent {agent}", "keep it, or pass --python if a program declares it"
    if tenant != DEFAULT_TENANT and not config.access.multi_tenant:
        return f"it belongs to the tenant {tenant}", "keep [access] multi_tenant = true"
    return None


def _breakage(turn: UnfinishedTurn, cause: str, way_out: str, **call: str) -> Breakage:
    return Breakage(
        tenant=turn.owner.tenant,
        session_id=turn.session_id,
        session_name=turn.session_name,
        agent=turn.owner.agent,
        turn_id=turn.turn_id,
        status=enum_word(TurnStatus, turn.status) if turn.status else "parked",
        cause=cause,
        way_out=way_out,
        **call,
    )
