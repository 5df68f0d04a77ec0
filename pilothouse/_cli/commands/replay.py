"""`pilothouse replay`: runs past sessions against a new config, and reports what changed."""

import asyncio
import contextlib
import math
import sys
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from pilothouse._cli import process
from pilothouse._cli.commands.check import Modules
from pilothouse._cli.commands.inspect import SessionFilters, newest
from pilothouse._cli.connection import is_empty, running_client, store_of
from pilothouse._cli.exits import Exit
from pilothouse._cli.options import AsJson, Target
from pilothouse._cli.render.output import Output, progress_bar
from pilothouse._common.data_folder import DataFolder
from pilothouse.errors import invalid

if TYPE_CHECKING:
    from pilothouse.client import AsyncClient
    from pilothouse.v1.replays_pb2 import SessionComparison

_JUDGING, _RUNNING = "What counts as a change", "How it runs"
# Between two lines of progress, where there is no terminal to draw a bar on.
_PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class Judging:
    checks: Annotated[
        list[Path] | None,
        Option(
            "--check",
            metavar="FILE",
            help="A JSON file of questions for the judge, about each old and new answer. Repeat it for more.",
            rich_help_panel=_JUDGING,
        ),
    ] = None
    ignore: Annotated[
        list[str] | None,
        Option(
            metavar="TOOL.KEY",
            help="An argument that may differ, such as refund.reason. Either part may be a pattern, and "
            "answer.KEY is a typed answer's. Repeat it for more.",
            rich_help_panel=_JUDGING,
        ),
    ] = None
    fail_on: Annotated[
        str,
        Option(
            metavar="KINDS",
            help="The kinds of change that make a session count as changed, with commas. The others are "
            "answer and steps, and all means every kind.",
            rich_help_panel=_JUDGING,
        ),
    ] = "divergence,calls,approvals,status,output,checks"
    threshold: Annotated[
        str,
        Option(
            metavar="PERCENT",
            help="Exit 1 if more than this share of the sessions changed or could not be compared.",
            rich_help_panel=_JUDGING,
        ),
    ] = "0%"
    max_cost_increase: Annotated[
        str | None,
        Option(
            metavar="PERCENT",
            help="Exit 1 if the cost rose by more than this. Without prices, tokens count instead.",
            rich_help_panel=_JUDGING,
        ),
    ] = None


@dataclass(frozen=True)
class Running:
    with_agent: Annotated[
        str,
        Option(
            metavar="NAME",
            help="Replay every session on this agent of the config.",
            show_default="each session's own",
            rich_help_panel=_RUNNING,
        ),
    ] = ""
    concurrency: Annotated[
        int, Option(metavar="N", min=1, max=1000, help="Sessions at once.", rich_help_panel=_RUNNING)
    ] = 8
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="The longest that one turn may take.", rich_help_panel=_RUNNING)
    ] = 600
    run_ask_if: Annotated[
        bool,
        Option(
            "--run-ask-if",
            help="Run each tool's ask_if, in place of taking its verdict from the record.",
            rich_help_panel=_RUNNING,
        ),
    ] = False
    no_mcp: Annotated[
        bool,
        Option(
            "--no-mcp",
            help="Connect to no server under [mcp], and show the model their tools as the record has them.",
            rich_help_panel=_RUNNING,
        ),
    ] = False
    no_save: Annotated[
        bool, Option("--no-save", help="Do not keep the report for the console.", rich_help_panel=_RUNNING)
    ] = False
    name: Annotated[
        str,
        Option(
            "--name",
            metavar="NAME",
            help="What the console calls this replay.",
            show_default="the config file's name",
            rich_help_panel=_RUNNING,
        ),
    ] = ""


async def replay(
    target: Target,
    filters: SessionFilters,
    judging: Judging,
    running: Running,
    chosen: Annotated[
        list[str] | None,
        Argument(
            metavar="[SESSION|FILE...]",
            help="Sessions by name or id, export files, or folders of exports.",
            show_default="the newest that match the filters",
        ),
    ] = None,
    limit: Annotated[
        int, Option(metavar="N", min=0, help="Take at most this many that match the filters; 0 takes all.")
    ] = 50,
    modules: Modules = None,
    everything: Annotated[
        bool, Option("--all", help="Print every change, with those that do not count, such as rewordings.")
    ] = False,
    as_json: AsJson = False,
) -> Exit:
    """Run past sessions against the config, and report what changed.

    Models are asked for real. Tools answer from the record and never run, and no session is changed or made.
    It exits 1 past the threshold, if nothing could be compared, or if it was stopped. Ctrl-C reports and
    keeps what is done.
    """
    from pilothouse._launcher.deploy_check import load_program
    from pilothouse.replay._checks import read_checks
    from pilothouse.replay._replayer import Options, Replayer
    from pilothouse.replay._report import KINDS, Limits
    from pilothouse.replay._runtime import Setup
    from pilothouse.replay._sources import Chosen, find_sources, is_file

    out, wanted = Output(), filters.read()
    if chosen and any(wanted.values()):
        raise invalid("sessions are named, and filters are given too", "choose them in one way")
    kinds = [word.strip() for word in judging.fail_on.lower().split(",") if word.strip()]
    increase = judging.max_cost_increase
    options = Options(
        limits=Limits.of(
            KINDS if "all" in kinds else kinds,
            _share(judging.threshold, "--threshold", most=100),
            None if increase is None else _share(increase, "--max-cost-increase"),
        ),
        checks=read_checks(judging.checks or ()),
        ignore=judging.ignore or (),
        with_agent=running.with_agent,
        concurrency=running.concurrency,
        timeout=running.timeout,
        run_ask_if=running.run_ask_if,
        mcp=not running.no_mcp,
        save=not running.no_save,
        name=running.name,
    )
    config, tools = load_program(target.config, modules or ())
    sessions: Sequence[Chosen] = chosen or []
    async with _deployment(target, is_needed=not (chosen and all(map(is_file, chosen)))) as (client, heads):
        if not chosen and client:
            sessions = await newest(out, client.list_sessions(**wanted), limit, "Replaying", "replays")
        sources = await find_sources(sessions, client)
        replayer = Replayer(Setup(config, target.workspace, tools, heads=heads), options, sources, client)
        try:
            await replayer.run(_Progress(out, len(sources)))
        except asyncio.CancelledError:
            process.uncancel()
            out.after_ctrl_c()
    report = replayer.report()
    if as_json:
        out.json(report.to_json())
    else:
        out.line(report.text(everything=everything))
    if replayer.saver.saved:
        out.notice(f"The console shows old and new side by side, at #/replays/{replayer.replay.replay_id}")
    return Exit.OK if report.passed else Exit.FAILED


def _share(given: str, option: str, most: float = math.inf) -> float:
    """A bare 0.05 could mean 5% or 0.05%, so the sign is needed."""
    text = given.strip()
    with contextlib.suppress(ValueError):
        number = float(text.removesuffix("%"))
        if (text.endswith("%") or not number) and 0 <= number <= most and math.isfinite(number):
            return number / 100
    bound = "" if most == math.inf else f" of at most {most:g}%"
    raise BadParameter(f"{given!r} is not a percentage{bound}; write one such as 5%", param_hint=option)


@contextlib.asynccontextmanager
async def _deployment(
    target: Target, *, is_needed: bool
) -> AsyncIterator[tuple["AsyncClient | None", str | Path]]:
    """A client of the sessions, and the store of the judge's heads. Exports alone need no database."""
    from pilothouse.replay._runtime import open_sessions

    local = DataFolder(target.data_dir).judge_database
    named = target.database_url or ""
    heads = named if named and not named.startswith("sqlite") else local
    if not is_needed or is_empty(target):
        yield None, heads
    elif target.server is not None and (server := running_client(target)):
        async with server:
            yield server, heads
    else:
        store = store_of(target, for_sessions=True)
        async with open_sessions(store) as client:
            yield client, store.judge


class _Progress:
    def __init__(self, out: Output, total: int) -> None:
        self._out = out
        self._total = total
        self._done = self._changed = 0
        self._printed_at = time.monotonic()
        if total:
            out.notice(f"Replaying {total:,} session{'s' * (total != 1)}...")
            out.status(progress_bar(0, total))

    def __call__(self, comparison: "SessionComparison") -> None:
        from pilothouse.v1.replays_pb2 import REPLAY_VERDICT_CHANGED, REPLAY_VERDICT_ERROR

        self._done += 1
        self._changed += comparison.verdict in (REPLAY_VERDICT_CHANGED, REPLAY_VERDICT_ERROR)
        line = f"{progress_bar(self._done, self._total)}, {self._changed:,} changed or not compared"
        now = time.monotonic()
        if sys.stderr.isatty():
            self._out.status(line)
        elif now - self._printed_at >= _PROGRESS_SECONDS or self._done == self._total:
            self._printed_at = now
            self._out.notice(line)
