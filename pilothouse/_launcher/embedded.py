"""Runs the services in this process. They talk gRPC over loopback.

On SQLite it has the data folder to itself. On PostgreSQL any number of such processes share the store,
and each runs the turns that it starts or takes over.
"""

import functools
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pilothouse._common.data_folder import API_KEY_VARIABLE, DataFolder
from pilothouse._common.ids import new_runtime_key
from pilothouse._common.redaction import keep_url_secret
from pilothouse._launcher import services
from pilothouse._launcher.discovery import (
    NO_MODEL_NOTICE,
    ResolvedConfig,
    resolve_config,
    resolve_without_turns,
)
from pilothouse._launcher.hosting import Host, Listening, Ports
from pilothouse._launcher.stores import Role, Store, find_store
from pilothouse._launcher.support import with_support
from pilothouse._launcher.watching import warning_of_changes
from pilothouse._server.crash_suspects import Suspects
from pilothouse._server.grpc_server import Keys, Service
from pilothouse.config import Config, find_config
from pilothouse.config._deployment import TlsConfig
from pilothouse.config._secrets import keep_secrets_of
from pilothouse.errors import StartupError
from pilothouse.plugin import Plugin
from pilothouse.provider import Provider
from pilothouse.tools import Tool

if TYPE_CHECKING:
    from sqlalchemy import URL

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    """An embedded runtime that answers requests, but runs no turn until `begin_turns` is called."""

    listening: Listening
    resolved: ResolvedConfig
    # For a command that changes something, if its config is not the deployment's.
    notice: str
    # Starts the runner, for one session and its children, or with None for all sessions.
    begin_turns: Callable[[str | None], Awaitable[None]]
    # For a reload. It waits past the grace period for each call whose outcome an exit would lose.
    hand_over: Callable[[], Awaitable[None]]
    # Takes an agent and a tool, and says whether this process could run that tool.
    offers_tool: Callable[[str, str], bool]
    # Adds a listener for sessions that are created with no agent named.
    on_default_agent: Callable[[Callable[[], None]], None]
    # Adds a listener for problems with MCP servers, a line for each.
    on_mcp_problem: Callable[[Callable[[str], None]], None]


@asynccontextmanager
async def embedded(
    config: Config | Path | str | None = None,
    *,
    database_url: "str | URL | None" = None,
    data_dir: Path | str | None = None,
    workspace: Path | str | None = None,
    ports: Ports | None = None,
    tools: Sequence[Tool] = (),
    plugins: Sequence[Plugin] = (),
    providers: Mapping[str, Provider] | None = None,
    run_turns: bool = True,
) -> AsyncIterator[Listening]:
    """For a program. Ready on entry, and drained on exit.

    Without `run_turns` there is no runner or tools service: commands are stored, and no model is needed.
    If no model is found and `support` becomes the default agent, its first use logs a warning.
    """
    config = find_config(config)
    store = find_store(config, DataFolder(data_dir), database_url, for_sessions=True, for_program=True)
    async with open_runtime(
        config,
        store,
        role="program",
        workspace=workspace,
        ports=ports,
        tools=tools,
        plugins=plugins,
        providers=providers,
        run_turns=run_turns,
    ) as runtime:
        warn_of_missing_model(runtime, at_once=False)
        await runtime.begin_turns(None)
        async with warning_of_changes(config, "restart the program to apply it"):
            yield runtime.listening


@asynccontextmanager
async def open_runtime(
    config: Config,
    store: Store,
    *,
    role: Role = "command",
    workspace: Path | str | None = None,
    ports: Ports | None = None,
    sign_in_code: str = "",
    tools: Sequence[Tool] = (),
    plugins: Sequence[Plugin] = (),
    providers: Mapping[str, Provider] | None = None,
    run_turns: bool = True,
    needs_default: bool = False,
    read_only: bool = False,
) -> AsyncIterator[Runtime]:
    """Like `embedded`, for a caller that must see the stored turns before they go on.

    With `needs_default`, the default agent is the one that it would be with `run_turns`.
    With `read_only`, the caller will begin no turn, so the webhooks' secrets need not be set.
    """
    given, shared, providers = config, store.url is not None, providers or {}
    will_run = run_turns and not read_only
    # Its config may not be the deployment's, so it must not expire, take over or send anything by it.
    is_guest = shared and not will_run
    async with AsyncExitStack() as stack:
        _open_folder(stack, store)
        keys = Keys(user=store.folder.key(API_KEY_VARIABLE), service=new_runtime_key())
        # These services share a key that never leaves the process.
        config = config.model_copy(update={"access": config.access.model_copy(update={"services": {}})})
        # With no ports asked for, only this process is meant to use the loopback one.
        host_config = config if ports else config.model_copy(update={"tls": TlsConfig()})
        keep_secrets_of(config)
        keep_url_secret(store.url)
        code = sign_in_code or secrets.token_urlsafe(24)
        host = Host(stack, keys, ports or Ports(), code, config=host_config, key_database=store.keys)
        here = [host.listening.address]
        if not shared:
            store.folder.announce(host.listening.address)
        config = _with_cluster(config, session=here, tools=here, judge=here)
        nats_url = services.nats_url(config) if shared else None
        if run_turns:
            # A program that brings tools means them for an agent that can use them.
            resolved = await resolve_config(config, providers, may_fall_back=not tools)
        else:
            resolved = (
                await resolve_without_turns(config) if needs_default else ResolvedConfig(with_support(config))
            )
        config = resolved.config
        judge = services.judge(config, store.judge, None if is_guest else nats_url, serves_gates=run_turns)
        session = services.session(
            config,
            store.sessions,
            nats_url,
            reclaim=not shared,
            key=keys.service,
            runs_turns=will_run,
            judge=None if nats_url or is_guest else judge,
            shared=shared,
            runs_jobs=not is_guest,
            fires_schedules=will_run and role != "command",
        )
        workers: list[Service] = []
        if run_turns:
            tools_service = services.tools(config, keys.service, store.folder, workspace, tools)
            # A request for the inventory starts them, even if no turn begins.
            stack.push_async_callback(tools_service.close_backends)
            workers = [tools_service, services.runner(config, keys.service, plugins, providers)]

        def offers(agent: str, tool: str) -> bool:
            return run_turns and tools_service.offers(agent, tool)

        notice = ""
        if store.url:
            from pilothouse._launcher.deployment import join

            code_given = (tools, plugins, providers)
            notice = await join(store.url, role, given, code_given, offers, runs_turns=will_run)
        if role != "command":
            store.remember()
            if store.notice:
                log.warning("%s", store.notice)
        await host.open([judge, session, *workers], gateway=config, judge_app=judge.http_app)
        taking_turns = AsyncExitStack()

        async def start(service: Service, until: AsyncExitStack = stack) -> None:
            # They stop in reverse: the runner hands its turns on while the others still answer.
            until.push_async_callback(service.stop)
            await service.start()

        async def begin_turns(session_id: str | None) -> None:
            session.run_only(session_id)
            # A stored turn goes on at once, and its gates cannot wait for the encoder.
            await host.wait_until(lambda: judge.ready)
            if run_turns:
                await start(tools_service)
                await start(workers[-1], await stack.enter_async_context(taking_turns))
                taking_turns.callback(tools_service.start_grace)
            await host.wait_until(lambda: host.is_ready() and (session.has_runner or not run_turns))
            if shared and will_run and role != "command" and not host.listening.tls:
                taking_turns.enter_context(store.served_at(host.listening.address))

        async def hand_over() -> None:
            await taking_turns.aclose()
            await Suspects.of_process().until_no_effects()
            await host.stop_accepting_http()

        # The judge stops last, to store all that the session committed.
        await start(judge)
        await start(session)
        yield Runtime(
            host.listening,
            resolved,
            notice,
            begin_turns,
            hand_over,
            offers,
            session.on_default_agent,
            tools_service.on_trouble if run_turns else lambda _: None,
        )


async def rehearse(config: Config, store: Store) -> None:
    """Raises what a start would, beyond what `pilothouse check` does. It opens no port and no database."""
    if config.tls.cert:
        from pilothouse._server.server_tls import ServerTls

        ServerTls(config.tls, config.folder)
    config = (await resolve_config(config, {}, may_fall_back=True)).config
    nats_url = services.nats_url(config) if store.url else None
    services.judge(config, store.judge, nats_url)
    services.session(config, store.sessions, nats_url, reclaim=False)


def _open_folder(stack: AsyncExitStack, store: Store) -> None:
    if store.url:
        # With its key in the environment, it can do without one.
        with suppress(StartupError):
            store.folder.create()
    else:
        stack.enter_context(store.folder.exclusively())
        # This tells a new folder from one that has sessions and was never asked which store it uses.
        if not (store.folder.database.exists() or store.folder.store_record.exists()):
            store.remember()


def _with_cluster(config: Config, **keys: object) -> Config:
    return config.model_copy(update={"cluster": config.cluster.model_copy(update=keys)})


def warn_of_missing_model(runtime: Runtime, *, at_once: bool) -> None:
    resolved = runtime.resolved
    if resolved.fell_back_to_support:
        warn_once = functools.cache(lambda: log.warning("%s", NO_MODEL_NOTICE.replace("\n", " ")))
        runtime.on_default_agent(warn_once)
        if at_once:
            warn_once()
    elif without_model := [agent for agent in resolved.config.agents if resolved.why_cannot_run(agent)]:
        log.warning("%s cannot run: %s", ", ".join(without_model), resolved.why_cannot_run(without_model[0]))


@asynccontextmanager
async def embedded_judge(
    config: Config | Path | str | None = None,
    *,
    data_dir: Path | str | None = None,
    database_url: str | None = None,
) -> AsyncIterator[Listening]:
    """The judge alone, on the data folder or that database. It takes no lock, so a server may be running."""
    config = find_config(config)
    folder = DataFolder(data_dir)
    folder.create()
    async with AsyncExitStack() as stack:
        host = Host(stack, Keys(user=new_runtime_key(), service=""), Ports())
        judge = services.judge(config, database_url or folder.judge_database, serves_gates=False)
        await host.open([judge])
        stack.push_async_callback(judge.stop)
        await judge.start()
        if not database_url:
            await services.catch_up(judge, folder)
        yield host.listening
