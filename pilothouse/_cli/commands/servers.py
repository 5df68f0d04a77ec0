"""The commands that run servers, and those that look after their store."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from pilothouse._cli.connection import store_of
from pilothouse._cli.exits import Exit
from pilothouse._cli.options import Setup
from pilothouse._cli.render.output import Output
from pilothouse._common.data_folder import API_KEY_VARIABLE, SERVICE_KEY_VARIABLE, DataFolder
from pilothouse.errors import ConfigError, PilothouseError, invalid

if TYPE_CHECKING:
    from pilothouse._cli.reloading import Supervised
    from pilothouse._launcher.embedded import Runtime
    from pilothouse._launcher.hosting import Listening, Ports
    from pilothouse._launcher.stores import Store
    from pilothouse.config import Config

log = logging.getLogger(__name__)


def _port(text: str, default: str | bool = True) -> Any:
    return Option(metavar="N", min=0, max=65535, help=text, show_default=default)


Host = Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")]
Port = Annotated[int | None, _port("The gRPC port; 0 takes any free one.", "7400")]
ServicePort = Annotated[
    int | None,
    _port("The gRPC port; 0 takes any free one.", "session 7400, runner 7410, tools 7420, judge 7430"),
]
HttpPort = Annotated[
    int | None,
    _port(
        "Open an HTTP port for health checks and /metrics. The session service also serves the HTTP API "
        "and the console there, and the judge /v1/systemone."
    ),
]
ConsolePort = Annotated[
    int | None,
    _port(
        "The port of the HTTP API, the console, health checks and /metrics; 0 takes any free one.",
        "7480, or any free one with --port",
    ),
]
JudgeHttpPort = Annotated[int | None, _port("Open the judge's HTTP port, with /v1/systemone.")]
_KEYS = {
    "session": [API_KEY_VARIABLE, SERVICE_KEY_VARIABLE],
    "judge": [API_KEY_VARIABLE, SERVICE_KEY_VARIABLE],
    "runner": [SERVICE_KEY_VARIABLE],
    "tools": [SERVICE_KEY_VARIABLE],
}
_KEY_LABELS = {API_KEY_VARIABLE: "API key", SERVICE_KEY_VARIABLE: "Service key"}
_AFTER_RESTORE = """\
Start Pilothouse as usual. It holds every unfinished turn, since each may have gone on after the backup.
  pilothouse waiting                   lists them; check what their tools have done
  pilothouse resume --all --restored   lets them go on, as `resume SESSION` does for one
  pilothouse cancel --all --restored   ends them, as `cancel SESSION` does for one
Revoke again any key, and delete again any session, that had gone since the backup.
Timers and schedules are as they were then: cancel, pause or set them again, or a cancelled one will fire."""


async def up(
    setup: Setup,
    port: Port = None,
    http_port: ConsolePort = None,
    judge_http_port: JudgeHttpPort = None,
    host: Host = "127.0.0.1",
    reload: Annotated[
        bool, Option("--reload", help="Apply each change to the config file or the Python modules it names.")
    ] = False,
) -> Exit:
    """Run all four services in one process: alone on SQLite, or with any number of others on PostgreSQL.

    It prints its addresses, where its API key is kept, and a link to the console. Ctrl-C or SIGTERM stops
    it gracefully, and a second one stops it at once.
    """
    from pilothouse._cli import reloading
    from pilothouse._launcher.hosting import Ports
    from pilothouse._launcher.watching import warning_of_changes
    from pilothouse.config._deployment import DEFAULT_HTTP_PORT, DEFAULT_PORTS

    if http_port is None:
        # Whoever moves the gRPC port may be running a second server.
        http_port = DEFAULT_HTTP_PORT if port is None else 0
    ports = Ports(host, DEFAULT_PORTS["session"] if port is None else port, http_port, judge_http_port)
    if reload and not reloading.is_supervised():
        return await reloading.supervise(setup.config, ports)
    # A signal cancels this, and it is the way that a server is meant to end.
    with contextlib.suppress(asyncio.CancelledError):
        if reload:
            async with contextlib.aclosing(await reloading.Supervised.connect()) as supervisor:
                return await _up_until_replaced(setup, host, supervisor)
        config = _read_config(setup.config, "server")
        async with _all_services(setup, config, store := _served_store(setup, config), ports) as runtime:
            _print_banner("Pilothouse", runtime.listening, host, store.folder, [API_KEY_VARIABLE], store)
            async with warning_of_changes(config, "restart it, or run `pilothouse up --reload`"):
                await _serve_until(asyncio.Event().wait())
    return Exit.OK


def _served_store(setup: Setup, config: "Config") -> "Store":
    from pilothouse._launcher.stores import find_store

    return find_store(config, DataFolder(setup.data_dir), setup.database_url, for_sessions=True)


@contextlib.asynccontextmanager
async def _all_services(
    setup: Setup, config: "Config", store: "Store", ports: "Ports", sign_in_code: str = ""
) -> AsyncIterator["Runtime"]:
    from pilothouse._launcher.embedded import open_runtime, warn_of_missing_model

    async with open_runtime(
        config, store, role="server", workspace=setup.workspace, ports=ports, sign_in_code=sign_in_code
    ) as runtime:
        warn_of_missing_model(runtime, at_once=True)
        await runtime.begin_turns(None)
        yield runtime


async def _up_until_replaced(setup: Setup, host: str, supervisor: "Supervised") -> Exit:
    """One of the processes of `up --reload`."""
    from pilothouse._launcher.watching import watched_for
    from pilothouse.config._sources import all_imported

    handover = supervisor.handover
    is_first = not handover.store
    try:
        config = _read_config(handover.config, "server")
        store = _served_store(setup, config)
        if not is_first:
            await _rehearse(setup, config, store, handover.store)
        supervisor.report("loaded", watched_for(config))
        await supervisor.until_told("start")
        ports = supervisor.ports(host)
        async with _all_services(setup, config, store, ports, handover.sign_in_code) as runtime:
            listening, file = runtime.listening, next(map(str, config._sources), None)
            port = int(listening.address.rpartition(":")[2])
            facts = {"port": port, "store": store.id, "config": file, "logs": config.telemetry.model_dump()}
            supervisor.report("serving", watched_for(config), **facts)
            if is_first:
                _print_banner("Pilothouse", listening, host, store.folder, [API_KEY_VARIABLE], store)
            await _serve_until(supervisor.until_told("hand over"))
            await runtime.hand_over()
    except PilothouseError as error:
        if is_first:
            raise
        supervisor.report_failure(error, all_imported())
        return Exit.FAILED
    return Exit.OK


async def _rehearse(setup: Setup, config: "Config", store: "Store", served_store: str) -> None:
    """Raises whatever would stop this config from starting, while the earlier one can still go on."""
    from pilothouse._cli.commands.check import broken_in, heading
    from pilothouse._launcher.deploy_check import check_deploy
    from pilothouse._launcher.embedded import rehearse

    if store.id != served_store:
        raise ConfigError(f"it names another database, {store.name}; restart `up` to move there")
    report = await check_deploy(config, store, setup.workspace)
    await rehearse(config, store)
    for each in broken_in(report):
        log.warning(
            "the new config breaks a turn or a schedule. %s %s; %s", heading(each), each.cause, each.way_out
        )


async def serve(
    setup: Setup,
    service: Annotated[Literal["session", "runner", "judge", "tools"], Argument(help="The service to run.")],
    port: ServicePort = None,
    http_port: HttpPort = None,
    host: Host = "127.0.0.1",
) -> None:
    """Run one service of a cluster.

    Ctrl-C or SIGTERM stops it gracefully, and a second one stops it at once.
    """
    from pilothouse._launcher.hosting import Ports
    from pilothouse._launcher.serve import serve
    from pilothouse.config._deployment import DEFAULT_PORTS

    ports = Ports(host, DEFAULT_PORTS[service] if port is None else port, http_port)
    config, folder = _read_config(setup.config, service), DataFolder(setup.data_dir)
    with contextlib.suppress(asyncio.CancelledError):
        async with serve(
            service,
            config,
            database_url=setup.database_url,
            data_dir=setup.data_dir,
            workspace=setup.workspace,
            ports=ports,
        ) as listening:
            _print_banner(f"The {service} service", listening, host, folder, _KEYS[service])
            await _serve_until(asyncio.Event().wait())


def _read_config(file: Path | str | None, service: str) -> "Config":
    """Reads the config first, since it says how all that follows is logged."""
    from pilothouse._server.telemetry.logs import configure_logs
    from pilothouse.config import find_config

    config = find_config(file)
    configure_logs(config, service)
    return config


def _print_banner(
    name: str,
    listening: "Listening",
    host: str,
    folder: DataFolder,
    keys: list[str],
    store: "Store | None" = None,
) -> None:
    facts = {
        "gRPC": listening.address,
        "HTTP": listening.http_address,
        "Judge HTTP": listening.judge_http_address,
        "Database": store and store.url and store.name,
        **{
            _KEY_LABELS[variable]: f"in {folder.key_source(variable)}"
            for variable in keys
            if folder.find_key(variable)
        },
        "TLS": listening.tls and f"with {listening.tls.cert}",
        "Console": listening.console_link,
    }
    lines = [f"  {label:<12} {fact}" for label, fact in facts.items() if fact]
    Output().line("\n".join([f"{name} is listening on {host}.", *lines]))


async def _serve_until(end: Awaitable[object]) -> None:
    # Nothing that start-up made is garbage, and little that a request makes is in a cycle.
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        await end
    finally:
        log.info("draining; a second signal exits at once")


async def migrate(
    setup: Setup,
    forget_application: Annotated[
        bool,
        Option(
            "--forget-application",
            help="Let a process run the turns in PostgreSQL without the code or config of the last one.",
        ),
    ] = False,
) -> None:
    """Bring all tables up to date, and exit.

    It waits for a database that is still starting. Services also migrate when they start.
    """
    from pilothouse._launcher.services import migrate_all

    url = store_of(setup).url
    for name in await migrate_all(setup.config, setup.data_dir, url or "sqlite://"):
        Output().line(f"{name} is up to date.")
    if forget_application and url:
        from pilothouse._launcher.deployment import forget

        await forget(url)


async def backup(
    setup: Setup, folder: Annotated[Path, Argument(metavar="FOLDER", help="A new or empty folder.")]
) -> None:
    """Copy the sessions, keys and all that the judge has learned to a folder.

    Pilothouse may be running.
    """
    from pilothouse._launcher import backups

    name = await backups.back_up(*_store(setup), folder.expanduser())
    Output().line(f"Backed up {name} to {folder}.")


async def restore(
    setup: Setup,
    folder: Annotated[Path | None, Argument(metavar="FOLDER", help="A folder that `backup` wrote.")] = None,
    mark: Annotated[
        bool,
        Option("--mark", help="Load nothing, but pause the turns of a store that you restored another way."),
    ] = False,
) -> None:
    """Load a backup into an empty store. Its unfinished turns are paused until you resume them."""
    from pilothouse._launcher import backups

    if mark == (folder is not None):
        raise invalid("restore needs a backup or --mark", "give exactly one of them")
    if folder:
        Output().line(f"Restored {folder} to {await backups.restore(*_store(setup), folder.expanduser())}.")
    else:
        Output().line(f"Marked {await backups.mark_restored(*_store(setup))} as restored.")
    Output().notice(_AFTER_RESTORE, "")


def _store(setup: Setup) -> tuple[str | None, DataFolder]:
    store = store_of(setup)
    return store.url, store.folder
