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
from pilothouse._launcher import services
from pilothouse._launcher.discovery import (
    NO_MODEL_NOTICE,
    ResolvedConfig,
    resolve_config,
    resolve_without_turns,
)
from pilothouse._launcher.hosting import Host, Listening, Ports
from pilothouse._launcher.stores import Store, find_store
from pilothouse._launcher.support import with_support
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
    # Starts the runner, for one session and its children, or with None for all sessions.
    begin_turns: Callable[[str | None], Awaitable[None]]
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
    warn_at_start: bool = False,
) -> AsyncIterator[Listening]:
    """Ready on entry, and drained on exit.

    Without `run_turns` there is no runner or tools service: commands are stored, and no model is needed.
    If no model is found and `support` becomes the default agent, its first use logs a warning.
    `warn_at_start` logs that at once.
    """
    config = find_config(config)
    store = find_store(config, DataFolder(data_dir), database_url, for_sessions=True, for_program=True)
    async with open_runtime(
        config,
        store,
        workspace=workspace,
        ports=ports,
        tools=tools,
        plugins=plugins,
        providers=providers,
        run_turns=run_turns,
    ) as runtime:
        if store.notice:
            log.warning("%s", store.notice)
        store.remember()
        _warn_of_missing_model(runtime, at_once=warn_at_start)
        await runtime.begin_turns(None)
        yield runtime.listening


@asynccontextmanager
async def open_runtime(
    config: Config,
    store: Store,
    *,
    workspace: Path | str | None = None,
    ports: Ports | None = None,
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
    folder, shared = store.folder, store.url is not None
    # Its config may not be the deployment's, so it must not expire, reclaim or send anything by it.
    is_guest = shared and not run_turns
    async with AsyncExitStack() as stack:
        if shared:
            config = _with_cluster(config, database_url=store.url)
            with suppress(StartupError):
                folder.create()
        else:
            stack.enter_context(folder.exclusively())
            if not folder.database.exists():
                store.remember()
        keys = Keys(user=folder.key(API_KEY_VARIABLE), service=secrets.token_urlsafe(32))
        # These services share a key that never leaves the process.
        config = config.model_copy(update={"access": config.access.model_copy(update={"services": {}})})
        # With no ports asked for, only this process is meant to use the loopback one.
        host_config = config if ports else config.model_copy(update={"tls": TlsConfig()})
        keep_secrets_of(config)
        code = secrets.token_urlsafe(24)
        host = Host(stack, keys, ports or Ports(), code, config=host_config, key_database=store.keys)
        here = [host.listening.address]
        if not shared:
            folder.announce(host.listening.address)
        config = _with_cluster(config, session=here, tools=here, judge=here)
        nats_url = services.nats_url(config) if shared else None
        if run_turns:
            # A program that brings tools means them for an agent that can use them.
            resolved = await resolve_config(config, providers or {}, may_fall_back=not tools)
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
            runs_turns=run_turns and not read_only,
            judge=None if nats_url or is_guest else judge,
            shared=shared,
            runs_jobs=not is_guest,
        )
        # The judge stops last, to store all that the session committed.
        stateful: list[Service] = [judge, session]
        workers: list[Service] = []
        if run_turns:
            tools_service = services.tools(config, keys.service, folder, workspace, tools)
            # A request for the inventory starts them, even if no turn begins.
            stack.push_async_callback(tools_service.close_backends)
            workers = [tools_service, services.runner(config, keys.service, plugins, providers)]
        await host.open([*stateful, *workers], gateway=config, judge_app=judge.http_app)

        async def start(group: Sequence[Service]) -> None:
            # They stop in reverse: the runner hands its turns on while the others still answer.
            for service in group:
                stack.push_async_callback(service.stop)
                await service.start()

        async def begin_turns(session_id: str | None) -> None:
            session.run_only(session_id)
            # A stored turn goes on at once, and its gates cannot wait for the encoder.
            await host.wait_until(lambda: judge.ready)
            await start(workers)
            if run_turns:
                stack.callback(tools_service.start_grace)
            await host.wait_until(lambda: host.is_ready() and (session.has_runner or not run_turns))
            if shared and run_turns and not host.listening.tls:
                stack.enter_context(store.served_at(host.listening.address))

        await start(stateful)
        yield Runtime(
            host.listening,
            resolved,
            begin_turns,
            lambda *named: run_turns and tools_service.offers(*named),
            session.on_default_agent,
            tools_service.on_trouble if run_turns else lambda _: None,
        )


def _with_cluster(config: Config, **keys: object) -> Config:
    return config.model_copy(update={"cluster": config.cluster.model_copy(update=keys)})


def _warn_of_missing_model(runtime: Runtime, *, at_once: bool) -> None:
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
        host = Host(stack, Keys(user=secrets.token_urlsafe(32), service=""), Ports())
        judge = services.judge(config, database_url or folder.judge_database, serves_gates=False)
        await host.open([judge])
        stack.push_async_callback(judge.stop)
        await judge.start()
        if not database_url:
            await services.catch_up(judge, folder)
        yield host.listening
