"""`pilothouse agent`: makes a decision agent's versions, rolls them out, and measures how they do."""

import asyncio
import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from pilothouse._cli import process
from pilothouse._cli.connection import judge_client
from pilothouse._cli.inputs import LineReader, Purpose
from pilothouse._cli.options import AsJson, Since, Target, parse_time
from pilothouse._cli.render.listings import local_time
from pilothouse._cli.render.output import Output, ProgressLine, brief
from pilothouse._log.events import enum_word
from pilothouse.errors import ConfigError, invalid
from pilothouse.v1 import agents_pb2 as pb
from pilothouse.v1 import events_pb2 as ev

if TYPE_CHECKING:
    from pilothouse.client import AsyncClient
    from pilothouse.config import ActionSpace

AgentName = Annotated[str, Argument(metavar="AGENT", help="A decision agent's name.")]
_SHARE_HELP = "The share of new sessions, such as 0.1 or 10%."
_REVIEW_KEYS = "y if it is right, the better action's name or number if it is wrong, s to skip, or q to stop"
# For 95%.
_Z = 1.96


async def teach(target: Target, agent: AgentName, as_json: AsJson = False) -> None:
    """Train an agent on the actions in its config now, so that its first turn need not wait.

    If the actions have changed, this makes a new version.
    """
    space, out = _declared_space(target, agent), Output()
    async with judge_client(target) as client:
        found = await client.teach_agent(agent, space, on_progress=ProgressLine(out))
    _write_versions(out, found, as_json)


def _declared_space(target: Target, agent: str) -> "ActionSpace":
    from pilothouse._launcher.support import with_support
    from pilothouse.config import find_config

    agents = with_support(find_config(target.config)).agents
    spaces = {name: space for name, each in agents.items() if (space := each.kind.action_space)}
    if agent not in spaces:
        raise ConfigError(f"the config has no decision agent {agent!r}; name one of {', '.join(spaces)}")
    return spaces[agent]


async def learn(
    target: Target,
    agent: AgentName,
    share: Annotated[
        str, Option("--share", metavar="SHARE", help=_SHARE_HELP, show_default="the action space's rollout")
    ] = "",
    base: Annotated[
        str,
        Option(
            "--from",
            metavar="VERSION",
            help="The version to build on.",
            show_default="the one with the largest share",
        ),
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Make a new version from the examples and the decisions that you marked in `agent review`."""
    wanted, out = _parse_share(share) if share else None, Output()
    async with judge_client(target) as client:
        before = await client.agent_versions(agent)
        found = await client.learn_agent(
            agent, share=wanted, from_version=base, on_progress=ProgressLine(out)
        )
    if len(found.versions) == len(before.versions):
        out.notice(f"{found.taught} has learned these marks already, so there is no new version.")
    _write_versions(out, found, as_json)


async def versions(target: Target, agent: AgentName, as_json: AsJson = False) -> None:
    """List the versions, and the share of new sessions that each takes."""
    async with judge_client(target) as client:
        _write_versions(Output(), await client.agent_versions(agent), as_json)


async def share(
    target: Target,
    agent: AgentName,
    version: Annotated[str, Argument(metavar="VERSION", help="A version, such as v2.")],
    share: Annotated[str, Argument(metavar="SHARE", help=_SHARE_HELP)],
    as_json: AsJson = False,
) -> None:
    """Give a version a share of new sessions. The others divide the rest."""
    wanted = _parse_share(share)
    async with judge_client(target) as client:
        _write_versions(Output(), await client.set_share(agent, version, wanted), as_json)


async def rollback(target: Target, agent: AgentName, as_json: AsJson = False) -> None:
    """Stop giving new sessions to the version that was rolled out last."""
    out = Output()
    async with judge_client(target) as client:
        _write_versions(out, await client.rollback_agent(agent), as_json)
    out.notice("Sessions that have begun stay on their versions.")


def _parse_share(text: str) -> float:
    bad = BadParameter(f"{text!r} is not a share from 0 to 1, or from 0% to 100%", param_hint="SHARE")
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise bad from None
    if not 0 <= share <= 1:
        raise bad
    return share


def _write_versions(out: Output, found: pb.AgentVersions, as_json: bool) -> None:
    if as_json:
        out.proto_json(found)
        return
    rows = [
        (
            version.version,
            _percent(version.share),
            f"{local_time(version.create_time):%Y-%m-%d %H:%M}",
            version.learned_from or ("config" if version.declared else "earlier config"),
            version.head or "-",
            f"{version.examples:,}",
            f"{version.marks:,}",
            brief(version.engine),
        )
        for version in found.versions
    ]
    out.table(("VERSION", "SHARE", "MADE", "FROM", "HEAD", "EXAMPLES", "MARKS", "ENGINE"), rows)
    for version in found.versions:
        if version.version == found.taught:
            out.line(f"{version.version} is ready, and takes {_percent(version.share)} of new sessions.")


def _percent(share: float) -> str:
    return f"{share * 100:.4g}%"


async def report(target: Target, agent: AgentName, since: Since = "", as_json: AsJson = False) -> None:
    """Show each version's decisions, confidence, fallbacks and accuracy, by action."""
    start, out = parse_time(since), Output()
    async with judge_client(target) as client:
        found = await client.report_agent(agent, since=start)
    if as_json:
        out.proto_json(found)
        return
    for version in found.versions:
        _write_version_report(out, agent, version)
    if found.truncated:
        out.notice("Older decisions were left out; narrow the report with --since.")
    if not found.versions:
        out.notice(f"{agent} has made no decision {'since then' if since else 'yet'}.")
    elif not any(version.total.marked for version in found.versions):
        out.notice(f"`pilothouse agent review {agent}` measures its accuracy.")


def _write_version_report(out: Output, agent: str, version: pb.VersionReport) -> None:
    total = version.total
    out.line(f"{agent} {version.version or 'before a version could be assigned'}", "bold")
    headings = ("ACTION", "COUNT", "CONFIDENCE", "RETRIES", "FALLBACKS", "INVALID", "RIGHT")
    out.table(headings, map(_action_cells, [*version.actions, total]))
    out.line(
        f"Acted {total.acted:,}, asked {total.asked:,}, declined {total.declined:,}, "
        f"fell back {total.fallbacks:,}."
    )
    if total.retries:
        out.line(
            f"Retries: asked again {total.asked_again:,}, requests sent again {total.requests_resent:,}."
        )
    for row in version.actions:
        if reasons := sorted(row.fallback_reasons.items(), key=lambda item: (-item[1], item[0])):
            listed = ", ".join(f"{reason.replace('_', ' ')} {count:,}" for reason, count in reasons)
            out.line(f"Fallbacks from {row.action}: {listed}.")
    out.line(f"Accuracy: {_accuracy(total.right, total.marked)}.")
    for warning in version.warnings:
        out.line(
            f"Warning: {warning.figure.replace('_', ' ')} of {warning.action or 'all actions'} are past 5%: "
            f"{_rate(warning.count, warning.decisions)} in {warning.decisions:,}.",
            "yellow",
        )
    out.line()


def _action_cells(row: pb.ActionFigures) -> list[str]:
    return [
        brief(row.action) or "(all)",
        f"{row.decisions:,}",
        _confidence(row),
        *(_rate(count, row.decisions) for count in (row.retries, row.fallbacks, row.validation_failures)),
        f"{row.right:,} of {row.marked:,}" if row.marked else "-",
    ]


@dataclass
class _ReviewCounts:
    labels: int
    right: int = 0
    wrong: int = 0
    skipped: int = 0


async def review(
    target: Target,
    agent: AgentName,
    day: Annotated[
        str, Option("--day", metavar="DAY", help="today, yesterday or a date, in local time.")
    ] = "today",
    size: Annotated[
        int, Option("--size", "-n", metavar="N", min=1, max=200, help="How many decisions to review.")
    ] = 20,
    seed: Annotated[
        int, Option(metavar="N", min=0, max=2**63, help="A different seed gives a different sample.")
    ] = 0,
    version: Annotated[
        str, Option("--version", metavar="VERSION", help="Only this version's decisions.", show_default=False)
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Mark a random sample of a day's decisions right or wrong.

    The marks measure the agent's accuracy, and `agent learn` trains on them.
    """
    (since, until), out = _day_bounds(day), Output()
    async with judge_client(target) as client:
        sample = await client.sample_decisions(
            agent, size=size, since=since, until=until, seed=seed, version=version
        )
        outcome = _ReviewCounts(sample.labels)
        if not sample.decisions:
            whose = f"{agent} {version}".strip()
            out.notice(f"{whose} has no unmarked decision on {since:%Y-%m-%d}; --day chooses another day.")
        else:
            try:
                await _mark_each(client, out, sample, outcome)
            except EOFError:
                pass
            except asyncio.CancelledError:
                process.uncancel()
                out.after_ctrl_c()
    marked, new_labels = outcome.right + outcome.wrong, outcome.labels - sample.labels
    if as_json:
        measured = (
            {"accuracy": outcome.right / marked, "interval": wilson_interval(outcome.right, marked)}
            if marked
            else {}
        )
        out.json({"sampled": len(sample.decisions), **vars(outcome), "new_labels": new_labels, **measured})
    elif sample.decisions:
        out.line(f"Accuracy: {_accuracy(outcome.right, marked)}.")
        out.line(f"New labels: {new_labels:,}, of {outcome.labels:,} in all.")
        if marked:
            out.notice(f"`pilothouse agent learn {agent}` makes a version that has learned them.")


async def _mark_each(
    client: "AsyncClient", out: Output, sample: pb.SampleDecisionsResponse, outcome: _ReviewCounts
) -> None:
    """Each mark is stored as it is given."""
    keyboard = LineReader(out)
    drawn_from = f"{'the newest ' if sample.truncated else ''}{sample.unmarked:,} unmarked"
    out.notice(
        f"A sample of {len(sample.decisions)} from {drawn_from}. For each pick, type {_REVIEW_KEYS}.", ""
    )
    out.notice("  ".join(f"{number} {action}" for number, action in enumerate(sample.actions, 1)))
    for place, decision in enumerate(sample.decisions, 1):
        choice = decision.choice
        out.notice(f"\n[{place}/{len(sample.decisions)}] {brief(choice.text, 2000)}", "bold")
        out.notice(
            f"{choice.version} picked {choice.picked} ({choice.confidence:.2f}){_what_followed(choice)}", ""
        )
        label = await _ask(keyboard, out, choice.picked, sample.actions)
        if label is None:
            outcome.skipped += 1
            continue
        outcome.labels = (await client.feedback(decision.decision_id, label)).labels
        outcome.right += label == choice.picked
        outcome.wrong += label != choice.picked


async def _ask(keyboard: LineReader, out: Output, picked: str, actions: Sequence[str]) -> str | None:
    """The right action, or None to skip. It raises EOFError to stop."""
    named = {str(number): action for number, action in enumerate(actions, 1)}
    named |= {action.casefold(): action for action in actions}
    prompt = "Right? "
    while True:
        typed = (await keyboard.read(prompt, Purpose.ANSWER)).strip()
        match typed.casefold():
            case _ if typed in actions:
                return typed
            case "y" | "yes":
                return picked
            case "s" | "skip" | "":
                return None
            case "q" | "quit":
                raise EOFError
            case "n" | "no":
                prompt = "The better action? "
            case word if word in named:
                return named[word]
            case _ if keyboard.is_live:
                out.notice(f"Type {_REVIEW_KEYS}.", "")
            case _:
                # Reading on would give each later line to the wrong decision.
                raise invalid(
                    f"{typed[:80]!r} is no answer, and only the marks before it are kept",
                    f"write {_REVIEW_KEYS}",
                )


def _what_followed(choice: ev.ActionChoice) -> str:
    if choice.outcome == ev.ACTION_OUTCOME_FALLBACK:
        return f", and fell back: {enum_word(ev.FallbackReason, choice.fallback_reason).replace('_', ' ')}"
    return ", and took it as declined" if choice.outcome == ev.ACTION_OUTCOME_DECLINED else ""


def _day_bounds(name: str) -> tuple[datetime.datetime, datetime.datetime]:
    one_day, today = datetime.timedelta(days=1), datetime.date.today()
    try:
        day = {"today": today, "yesterday": today - one_day}.get(name) or datetime.date.fromisoformat(name)
        midnight = datetime.datetime.combine(day, datetime.time())
        return midnight.astimezone(), (midnight + one_day).astimezone()
    except (ValueError, OverflowError):
        raise BadParameter(
            f"{name!r} is not today, yesterday or a date such as 2026-01-31", param_hint="--day"
        ) from None


async def compare(
    target: Target,
    agent: AgentName,
    first: Annotated[str, Argument(metavar="A", help="A version, such as v1.")],
    second: Annotated[str, Argument(metavar="B", help="The version to compare it with.")],
    since: Since = "",
    as_json: AsJson = False,
) -> None:
    """Compare two versions: how each did in use, and how each does on the same texts."""
    start, out = parse_time(since), Output()
    async with judge_client(target) as client:
        found = await client.compare_versions(
            agent, first, second, since=start, on_progress=ProgressLine(out)
        )
    if as_json:
        out.proto_json(found)
        return
    _write_sides(out, "LIVE", found, _live(found.first.live), _live(found.second.live))
    if found.truncated:
        out.notice("Older decisions were left out; narrow the comparison with --since.")
    if not (texts := found.unseen + found.seen + found.recent):
        out.notice("There are no texts to replay yet.")
        return
    _write_sides(out, "REPLAYED", found, _replayed(found, found.first), _replayed(found, found.second))
    for side in (found.first, found.second):
        if side.trained_on:
            out.line(
                f"{side.version} was trained on {side.trained_on:,} of the marked texts, which flatters it."
            )
    if not found.unseen:
        out.line(f"No marked text is new to both. `pilothouse agent review {agent}` marks more.")
    out.line(f"They disagree on {found.disagreed:,} of {texts:,} texts.")
    if found.disagreements:
        rows = (
            [brief(each.text, 70), _pick(each.first), _pick(each.second), brief(each.label)]
            for each in found.disagreements
        )
        out.table(["TEXT", first, second, "MARKED"], rows)


def _write_sides(
    out: Output, title: str, found: pb.Comparison, first: dict[str, str], second: dict[str, str]
) -> None:
    headings = [title, found.first.version, found.second.version]
    out.table(headings, ([name, first[name], second[name]] for name in first))
    out.line()


def _live(live: pb.ActionFigures) -> dict[str, str]:
    return {
        "Decisions": f"{live.decisions:,}",
        "Confidence": _confidence(live),
        "Retries": _rate(live.retries, live.decisions),
        "Fallbacks": _rate(live.fallbacks, live.decisions),
        "Validation failures": _rate(live.validation_failures, live.decisions),
        "Accuracy": _accuracy(live.right, live.marked),
    }


def _replayed(found: pb.Comparison, side: pb.ComparedVersion) -> dict[str, str]:
    rows = {"Marked, new to both": _accuracy(side.right_of_unseen, found.unseen)}
    if found.seen:
        rows["Marked, trained on"] = f"{side.right_of_seen:,} of {found.seen:,} right"
    return rows | {"Would fall back": _rate(side.would_fall_back, found.unseen + found.seen + found.recent)}


def _pick(pick: pb.ReplayedPick) -> str:
    return f"{brief(pick.action)} {pick.confidence:.2f}{', falls back' if pick.falls_back else ''}"


def _accuracy(right: int, marked: int) -> str:
    if not marked:
        return "not measured"
    low, high = wilson_interval(right, marked)
    return f"{right / marked:.1%} ({right:,} of {marked:,}; 95% interval {low:.0%} to {high:.0%})"


def wilson_interval(right: int, marked: int) -> tuple[float, float]:
    """The 95% interval of a rate. Wilson's holds for small samples and for rates near 100%."""
    middle = right + _Z**2 / 2
    margin = _Z * math.sqrt(right * (marked - right) / marked + _Z**2 / 4)
    return max(0, (middle - margin) / (marked + _Z**2)), min(1, (middle + margin) / (marked + _Z**2))


def _rate(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})" if count else "0"


def _confidence(row: pb.ActionFigures) -> str:
    return f"{row.confidence:.2f}" if row.HasField("confidence") else "-"
