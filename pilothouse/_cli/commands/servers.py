"""The commands that run servers, and those that look after their store."""

import asyncio
import contextlib
import gc
import logging
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from pilothouse._cli.connection import store_of
from pilothouse._cli.options import Setup
from pilothouse._cli.render.output import Output
from pilothouse._common.data_folder import API_KEY_VARIABLE, SERVICE_KEY_VARIABLE, DataFolder
from pilothouse.errors import invalid

if TYPE_CHECKING:
    from pilothouse._launcher.hosting import Listening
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
Revoke again any key, and delete again any session, that had gone since the backup."""


async def up(
    setup: Setup,
    port: Port = None,
    http_port: ConsolePort = None,
    judge_http_port: JudgeHttpPort = None,
    host: Host = "127.0.0.1",
) -> None:
    """Run all four services in one process, on SQLite.

    It prints its addresses, where its API key is kept, and a link to the console. Ctrl-C or SIGTERM stops
    it gracefully, and a second one stops it at once.
    """
    from pilothouse._launcher.embedded import embedded
    from pilothouse._launcher.hosting import Ports
    from pilothouse.config._deployment import DEFAULT_HTTP_PORT, DEFAULT_PORTS

    if http_port is None:
        # Whoever moves the gRPC port may be running a second server.
        http_port = DEFAULT_HTTP_PORT if port is None else 0
    ports = Ports(host, DEFAULT_PORTS["session"] if port is None else port, http_port, judge_http_port)
    server = embedded(
        _read_config(setup, "server"),
        database_url=setup.database_url,
        data_dir=setup.data_dir,
        workspace=setup.workspace,
        ports=ports,
        warn_at_start=True,
    )
    await _serve_until_stopped("Pilothouse", server, host, DataFolder(setup.data_dir), [API_KEY_VARIABLE])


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
    server = serve(
        service,
        _read_config(setup, service),
        database_url=setup.database_url,
        data_dir=setup.data_dir,
        workspace=setup.workspace,
        ports=ports,
    )
    await _serve_until_stopped(
        f"The {service} service", server, host, DataFolder(setup.data_dir), _KEYS[service]
    )


def _read_config(setup: Setup, service: str) -> "Config":
    """Reads the config first, since it says how all that follows is logged."""
    from pilothouse._server.telemetry.logs import configure_logs
    from pilothouse.config import find_config

    config = find_config(setup.config)
    configure_logs(config, service)
    return config


async def _serve_until_stopped(
    name: str,
    server: "AbstractAsyncContextManager[Listening]",
    host: str,
    folder: DataFolder,
    keys: list[str],
) -> None:
    # A signal cancels this, and it is the way that a server is meant to end.
    with contextlib.suppress(asyncio.CancelledError):
        async with server as listening:
            facts = {
                "gRPC": listening.address,
                "HTTP": listening.http_address,
                "Judge HTTP": listening.judge_http_address,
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
            # Nothing that start-up made is garbage, and little that a request makes is in a cycle.
            gc.freeze()
            gc.set_threshold(20_000)
            try:
                await asyncio.Event().wait()
            finally:
                log.info("draining; a second signal exits at once")


async def migrate(setup: Setup) -> None:
    """Bring all tables up to date, and exit.

    It waits for a database that is still starting. Services also migrate when they start.
    """
    from pilothouse._launcher.services import migrate_all

    for name in await migrate_all(setup.config, setup.data_dir, store_of(setup).url or "sqlite://"):
        Output().line(f"{name} is up to date.")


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
