"""Runs past sessions against a new config, and reports what changed. No tool runs."""

import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Concatenate, ParamSpec

from pilothouse._common.data_folder import DataFolder
from pilothouse.client import AsyncClient, Client
from pilothouse.client._sync import _block_on
from pilothouse.config import Config, find_config
from pilothouse.plugin import Plugin
from pilothouse.provider import Provider
from pilothouse.replay._checks import Checks, read_checks
from pilothouse.replay._replayer import Options, Replayer
from pilothouse.replay._report import DEFAULT_FAIL_ON, Limits, Report
from pilothouse.replay._runtime import Setup
from pilothouse.replay._sources import Chosen, find_sources
from pilothouse.tools import Tool
from pilothouse.v1.session_pb2 import Session

__all__ = ["Report", "replay", "replay_async"]

P = ParamSpec("P")
Sessions = Chosen | Iterable[Chosen]


async def replay_async(
    sessions: Sessions,
    config: Config | Path | str | None = None,
    *,
    client: AsyncClient | Client | None = None,
    agents: Sequence[object] | Mapping[str, object] = (),
    tools: Sequence[Tool] = (),
    plugins: Sequence[Plugin] = (),
    providers: Mapping[str, Provider] | None = None,
    workspace: Path | str | None = None,
    data_dir: Path | str | None = None,
    database_url: str | None = None,
    checks: Checks | Sequence[Checks] = (),
    ignore: Sequence[str] = (),
    fail_on: Iterable[str] = DEFAULT_FAIL_ON,
    threshold: float = 0,
    max_cost_increase: float | None = None,
    with_agent: str = "",
    concurrency: int = 8,
    timeout: float = 600,
    run_ask_if: bool = False,
    mcp: bool = True,
    save: bool = True,
    name: str = "",
) -> Report:
    """Replays the sessions, and returns the report. Assert its `passed`.

    `sessions` are export files and folders of them, or with a `client` also ids, names and what
    `list_sessions` gave. `config`, `agents`, `tools`, `plugins`, `providers` and `workspace` are what is
    under test, as in `Client.embedded`. The judge's heads are read from `database_url`, or else `data_dir`.
    The rest are the options of `pilothouse replay`, but `threshold` and `max_cost_increase` are shares of 1.
    """
    if isinstance(client, Client):
        client = client._client
    options = Options(
        limits=Limits.of(fail_on, threshold, max_cost_increase),
        checks=read_checks([checks] if isinstance(checks, str | os.PathLike | Mapping) else checks),
        ignore=[ignore] if isinstance(ignore, str) else ignore,
        with_agent=with_agent,
        concurrency=concurrency,
        timeout=timeout,
        run_ask_if=run_ask_if,
        mcp=mcp,
        save=save,
        name=name,
    )
    heads = database_url or DataFolder(data_dir).judge_database
    setup = Setup(find_config(config, agents), workspace, tools, plugins, providers, heads)
    replayer = Replayer(setup, options, await find_sources(_listed(sessions), client), client)
    await replayer.run(lambda _: None)
    return replayer.report()


def _listed(sessions: Sessions) -> list[Chosen]:
    return [sessions] if isinstance(sessions, str | os.PathLike | Session) else list(sessions)


def _blocking(
    function: Callable[Concatenate[Sessions, P], Awaitable[Report]],
) -> Callable[Concatenate[Sessions, P], Report]:
    @functools.wraps(function, assigned=("__doc__", "__module__"))
    def replay(sessions: Sessions, /, *args: P.args, **kwargs: P.kwargs) -> Report:
        # Here, since iterating `Client.list_sessions` blocks.
        listed = _listed(sessions)
        return _block_on(lambda: function(listed, *args, **kwargs))

    return replay


replay = _blocking(replay_async)
