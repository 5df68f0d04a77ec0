"""Builds the services, and migrates their tables. Outside them, only the launcher imports them.

Each is imported only when it is built, so that `serve` loads just one.
"""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from pilothouse._common.data_folder import DataFolder
from pilothouse._launcher.stores import find_store
from pilothouse._launcher.support import support_tools
from pilothouse.config import Config, find_config
from pilothouse.config._root import DEFAULT_FILE
from pilothouse.errors import ConfigError
from pilothouse.plugin import Plugin
from pilothouse.provider import Provider
from pilothouse.tools import Tool

if TYPE_CHECKING:
    import sqlalchemy as sa

    from pilothouse_judge.service import JudgeService
    from pilothouse_runner.service import RunnerService
    from pilothouse_session.service import SessionService
    from pilothouse_tools.recorded import Record
    from pilothouse_tools.service import ToolsService


def session(
    config: Config,
    database: str | Path,
    nats_url: str | None,
    *,
    reclaim: bool,
    key: str = "",
    runs_turns: bool = True,
    judge: "JudgeService | None" = None,
    shared: bool = False,
    runs_jobs: bool = True,
    fires_schedules: bool = True,
) -> "SessionService":
    from pilothouse_session.delivery.webhooks import require_secrets
    from pilothouse_session.service import SessionService

    if runs_turns:
        require_secrets(config)
    return SessionService(
        config,
        database,
        nats_url,
        reclaim=reclaim,
        service_key=key,
        subscriber=judge,
        shared=shared,
        runs_jobs=runs_jobs,
        fires_schedules=fires_schedules,
    )


def runner(
    config: Config, key: str, plugins: Sequence[Plugin] = (), providers: Mapping[str, Provider] | None = None
) -> "RunnerService":
    from pilothouse_runner.service import RunnerService

    return RunnerService(config, key, plugins, providers)


def tools(
    config: Config,
    key: str,
    folder: DataFolder,
    workspace: Path | str | None,
    extra: Sequence[Tool] = (),
    record: "Record | None" = None,
) -> "ToolsService":
    from pilothouse_tools.service import ToolsService

    root = Path(workspace or ".").expanduser().resolve()
    if not root.is_dir():
        raise ConfigError(f"the workspace {root} is not a folder; create it, or pass another --workspace")
    # A model that could write the config could give itself any tool at the next start.
    protected = [folder.path, DEFAULT_FILE.resolve(), *([config.path] if config.path else [])]
    if config.tls.cert:
        tls_files = (config.tls.key, config.tls.cert, config.tls.ca)
        protected += [(config.folder / file.expanduser()).resolve() for file in tls_files if file]
    protected += config.cluster.nats_files(config.folder).values()
    return ToolsService(config, key, root, protected, extra, support_tools(config, folder), record)


def judge(
    config: Config, database: str | Path, nats_url: str | None = None, *, serves_gates: bool = True
) -> "JudgeService":
    from pilothouse_judge.service import JudgeService

    return JudgeService(config, database, nats_url, serves_gates=serves_gates, serves_notes=serves_gates)


async def catch_up(judge: "JudgeService", folder: DataFolder) -> None:
    """Gives a judge that runs alone the events that a killed runtime had not handed over."""
    if folder.is_left_open and folder.database.exists():
        from pilothouse_session.delivery.local_relay import replay_outbox

        await replay_outbox(folder.database, judge)


def nats_url(config: Config) -> str | None:
    return os.environ.get("PILOTHOUSE_NATS_URL") or config.cluster.nats_url


async def migrate_all(
    config: Config | Path | str | None, data_dir: Path | str | None, url: str | None = None
) -> list[str]:
    """Returns the names of the databases, with no password."""
    from pilothouse._server.database import Database

    store, names = find_store(find_config(config), DataFolder(data_dir), url), []
    with ExitStack() as stack:
        if not store.url:
            stack.enter_context(store.folder.exclusively())
        for scripts, location in zip(migrations(), (store.sessions, store.judge, store.keys), strict=True):
            database = Database(location)
            try:
                while not await database.migrate(scripts):
                    await asyncio.sleep(0.5)
            finally:
                await database.close()
            names.append(str(database.name))
    return list(dict.fromkeys(names))


def migrations() -> list[Path]:
    """The Alembic histories of all tables."""
    from pilothouse._server.auth.key_store import MIGRATIONS as of_keys
    from pilothouse_judge.store import MIGRATIONS as of_judge
    from pilothouse_session.store import MIGRATIONS as of_sessions

    return [of_sessions, of_judge, of_keys]


def declare_restored(connection: "sa.Connection") -> None:
    """Has the session service hold every unfinished turn of this store."""
    from pilothouse_session.store.identity import declare_restored

    declare_restored(connection)
