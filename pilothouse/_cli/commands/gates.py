"""The `pilothouse judge` commands for the gates: the router, tool selection and the guard."""

import enum
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from pilothouse._cli.connection import judge_client
from pilothouse._cli.inputs import LineReader, Purpose, file_text
from pilothouse._cli.options import AsJson, Encoding, Setup, Since, Target, parse_time
from pilothouse._cli.render.output import Output, brief
from pilothouse._common.data_folder import DataFolder
from pilothouse._common.decoding import UTF8
from pilothouse._common.limits import page_size
from pilothouse._log.events import readable
from pilothouse.errors import ConfigError
from pilothouse.types import Gate, LabelFilter
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import feedback_pb2 as pb

if TYPE_CHECKING:
    from pilothouse.config import Config


class GateName(enum.StrEnum):
    ROUTER = "router"
    TOOL_SELECTION = "tool_selection"
    TOOL_SEARCH = "tool_search"
    GUARD = "guard"
    ACTION = "action"
    PARAMETER = "parameter"


OneGate = Annotated[GateName | None, Option(help="Only this gate.", show_default=False)]
OneAgent = Annotated[str, Option(metavar="NAME", help="Only this agent.", show_default=False)]

# Headings, by field of Tally.
_OUTCOME_COLUMNS = {
    ev.GATE_GUARD: {"approved": "People approved", "denied": "People denied"},
    ev.GATE_TOOL_SELECTION: {"calls": "Tool calls", "calls_not_selected": "Not selected"},
}
_FEEDBACK_COLUMNS = {"confirmed": "Feedback agrees", "corrected": "Disagrees"}
_THRESHOLD_HEADINGS = {
    (ev.GATE_GUARD, "allow_above"): "Would allow",
    (ev.GATE_GUARD, "deny_below"): "Would deny",
    (ev.GATE_ROUTER, "threshold"): "Would route",
    (ev.GATE_TOOL_SELECTION, "threshold"): "Would narrow",
}
_ANSWERS = {
    ev.APPROVAL_OUTCOME_ALLOWED: "approved",
    ev.APPROVAL_OUTCOME_DENIED: "denied",
    ev.APPROVAL_OUTCOME_CANCELLED: "cancelled",
    ev.APPROVAL_OUTCOME_EXPIRED: "expired",
    ev.APPROVAL_OUTCOME_WITHDRAWN: "withdrawn",
}


async def question(
    setup: Setup,
    gate: Annotated[
        Literal["router", "tool_selection", "guard"],
        Argument(metavar="GATE", help="router, tool_selection or guard."),
    ],
    agent: Annotated[
        str,
        Option(metavar="NAME", help="The agent that has the gate.", show_default="the first in the config"),
    ] = "",
) -> None:
    """Print the question that a gate asks the judge. Save it to a file to use with --question."""
    from pilothouse._gates import guard, router, selection
    from pilothouse._launcher import services
    from pilothouse.config import find_config

    config = find_config(setup.config)
    agent = agent or config.default_agent
    _require_agent(config, agent)
    asked: dict[str, Any]
    if gate == "router":
        asked = router.question(config, agent)
    elif gate == "guard":
        asked = guard.QUESTIONS[0]
    else:
        service = services.tools(config, "", DataFolder(setup.data_dir), setup.workspace)
        if not (tools := await service.listed_descriptions(agent)):
            raise ConfigError(f"{agent} has no tools to select from; list some under agents.{agent}.tools")
        asked = selection.question(tools)
    Output().json(asked)


async def guard(
    target: Target,
    file: Annotated[str, Argument(metavar="[FILE]", help="One command a line.", show_default="stdin")] = "-",
    agent: Annotated[
        str,
        Option(
            metavar="NAME", help="The agent whose thresholds to use.", show_default="the first in the config"
        ),
    ] = "",
    encoding: Encoding = UTF8,
) -> None:
    """Ask the guard about shell commands without running them, and print a JSON line for each."""
    from pilothouse._gates.guard import judge_call
    from pilothouse.config import find_config
    from pilothouse.config._agents import GuardConfig

    config = find_config(target.config)
    if agent:
        _require_agent(config, agent)
    settings = config.agents[agent or config.default_agent].guard if config.agents else GuardConfig()
    settings = settings.model_copy(update={"shell_tools": ["bash"]})
    workspace = Path(target.workspace or ".").expanduser()
    out = Output()
    async with judge_client(target) as client:
        async for command in (
            _stdin_lines(out, encoding) if file == "-" else _file_lines(Path(file), encoding)
        ):
            if command.strip():
                decision = await judge_call(
                    client.decide_raw,
                    settings,
                    "bash",
                    "",
                    {"command": command},
                    [],
                    workspace,
                    config.tools.not_credentials,
                )
                safe = decision.probabilities["safe"]
                out.json({"command": command, "p_safe": safe, "verdict": decision.verdict})


async def _stdin_lines(out: Output, encoding: str) -> AsyncIterator[str]:
    lines = LineReader(out, encoding)
    with suppress(EOFError):
        while True:
            yield await lines.read("command> ", Purpose.MESSAGE)


async def _file_lines(path: Path, encoding: str) -> AsyncIterator[str]:
    for line in file_text(path, encoding).split("\n"):
        yield line


def _require_agent(config: "Config", agent: str) -> None:
    if agent not in config.agents:
        raise ConfigError(f"there is no agent {agent!r}; use one of: {', '.join(config.agents)}")


async def feedback(
    target: Target,
    decision: Annotated[str, Argument(metavar="DECISION", help="Its id, from `judge decisions` or the log.")],
    label: Annotated[
        str,
        Argument(
            metavar="LABEL", help="The right model, tool, action or value, or for the guard safe or unsafe."
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Give the right answer for one of a gate's decisions. It becomes a label to learn from."""
    out = Output()
    async with judge_client(target) as client:
        stored = await client.feedback(decision, label)
    if as_json:
        out.json(readable(stored))
    elif not stored.question_key:
        learnable = f" The agent has {_counted(stored.labels, 'label')} for `pilothouse agent learn`."
        out.line(f"Marked.{learnable if stored.labels else ''}")
    else:
        out.line(f"Stored. Question {stored.question_key} has {_counted(stored.labels, 'label')}.")


async def decisions(
    target: Target,
    text: Annotated[
        str, Argument(metavar="[TEXT]", help="Words to find in what was judged.", show_default=False)
    ] = "",
    gate: OneGate = None,
    agent: OneAgent = "",
    since: Since = "",
    version: Annotated[
        str,
        Option("--version", metavar="VERSION", help="Only this version's decisions.", show_default=False),
    ] = "",
    verdict: Annotated[
        str, Option("--verdict", metavar="VERDICT", help="Only this verdict.", show_default=False)
    ] = "",
    only: Annotated[
        Literal["unlabelled", "labelled", "corrected"] | None,
        Option(help="By their label. A corrected one's is not the judge's pick.", show_default=False),
    ] = None,
    limit: Annotated[int, Option("--limit", "-n", metavar="N", min=1, help="How many to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List the decisions of the gates and decision agents, newest first, with their labels."""
    out, start = Output(), parse_time(since)
    found: list[pb.UnlabelledDecision] = []
    async with judge_client(target) as client:
        listing = client.list_decisions(
            gate=Gate[gate.name] if gate else Gate.UNSPECIFIED,
            agent=agent,
            since=start,
            version=version,
            verdict=verdict,
            label=LabelFilter[only.upper()] if only else LabelFilter.UNSPECIFIED,
            text=text,
            page_size=page_size(limit + 1),
        )
        async with aclosing(listing):
            async for each in listing:
                found.append(each)
                if len(found) > limit:
                    break
    if as_json:
        out.json(readable(pb.ListDecisionsResponse(decisions=found[:limit])))
    else:
        _write_table(out, ["Decision", "Verdict", "Then", "State"], list(map(_decision_row, found[:limit])))
    if len(found) > limit:
        out.notice("There are more; raise --limit, or narrow the list.")
    elif not found:
        out.notice("No decision matches.")


async def report(
    target: Target,
    gate: OneGate = None,
    agent: OneAgent = "",
    since: Since = "",
    top_k: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=100,
            help="Replay tool selection with this top_k.",
            show_default="as logged",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the gates did or would have done, and what other thresholds would change."""
    out = Output()
    start = parse_time(since)
    async with judge_client(target) as client:
        found = await client.report(
            gate=Gate[gate.name] if gate else Gate.UNSPECIFIED, agent=agent, since=start, top_k=top_k or 0
        )
    if as_json:
        out.json(readable(found))
        return
    for section in found.gates:
        _write_gate(out, section)
    if any(section.gate == ev.GATE_ACTION for section in found.gates):
        out.notice("`pilothouse agent report AGENT` shows a decision agent by version and action.")
    if found.truncated:
        out.notice("Older decisions were left out; narrow the report with --gate, --agent or --since.")
    if found.gates:
        out.notice("`pilothouse judge feedback DECISION LABEL` gives the right answer to one of these.")
    elif gate or agent or since:
        out.notice("No decision matches.")
    else:
        out.notice('There are no decisions yet. Set a gate\'s mode to "shadow", and run some turns.')


def _write_gate(out: Output, section: pb.GateReport) -> None:
    in_shadow = section.mode == ev.GATE_MODE_SHADOW
    name = ev.Gate.Name(section.gate).removeprefix("GATE_").lower()
    failed = sum(row.decisions for row in section.failures)
    out.line(f"{name} of {section.agent}, in {'shadow' if in_shadow else 'enforce'} mode", "bold")
    out.line(
        f"{_counted(section.decisions, 'decision')}, {section.applied} applied, {failed} failed; "
        f"median {section.median_latency_ms} ms\n"
    )
    columns = _OUTCOME_COLUMNS.get(section.gate, {})
    if any(row.tally.confirmed or row.tally.corrected for row in section.verdicts) or any(
        row.acted.confirmed or row.acted.corrected for row in section.thresholds
    ):
        columns = columns | _FEEDBACK_COLUMNS
    _write_table(
        out,
        ["Would have been" if in_shadow else "Verdict", "Decisions", *columns.values()],
        [[row.verdict, *_counts(row.tally, columns)] for row in section.verdicts],
    )
    _write_table(out, ["Failure", "Decisions"], [[row.reason, row.decisions] for row in section.failures])
    if section.verdicts:
        _write_thresholds(out, section, columns)
    _write_table(
        out,
        ["Recent decision", "Verdict", "Then", "State"],
        [_decision_row(recent) for recent in section.recent],
    )


def _write_thresholds(out: Output, section: pb.GateReport, columns: dict[str, str]) -> None:
    for setting in dict.fromkeys(row.setting for row in section.thresholds):
        heading = f"{setting}, top {section.top_k}" if section.top_k else setting
        _write_table(
            out,
            [heading, "Changes", _THRESHOLD_HEADINGS[section.gate, setting], *columns.values()],
            [
                [f"{row.value:g}{' (now)' if row.current else ''}", row.changed, *_counts(row.acted, columns)]
                for row in section.thresholds
                if row.setting == setting
            ],
        )


def _counts(tally: pb.Tally, fields: Iterable[str]) -> list[int]:
    return [tally.decisions, *(getattr(tally, field) for field in fields)]


def _decision_row(recent: pb.RecentDecision | pb.UnlabelledDecision) -> list[str]:
    decision = recent.decision
    verdict = "failed" if decision.failed else brief(", ".join(decision.selected), 30) or decision.verdict
    then = [_ANSWERS.get(recent.approval), recent.feedback and f"feedback: {recent.feedback}"]
    command = decision.command.before + decision.command.worst + decision.command.after
    state = brief(command or decision.choice.text or decision.state.decode(errors="replace"), 60)
    return [decision.decision_id, verdict, ", ".join(filter(None, then)), state]


def _write_table(out: Output, headings: Sequence[str], rows: Sequence[Sequence[str | int]]) -> None:
    if rows:
        cells = ([brief(cell, 200) if isinstance(cell, str) else cell for cell in row] for row in rows)
        # The first column may hold an id to copy, so it must stay whole.
        out.table(headings, cells, unwrapped=0 if headings[0] == "Failure" else 1)
        out.line()


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
