"""Measures decision agents through whole sessions: `make eval-actions ARGS="support|desks|banking ..."`."""

import argparse
import asyncio
import statistics
from collections.abc import Sequence
from pathlib import Path

from bench.actions import banking
from bench.actions.customers import Visit, read_messages, visit_all
from bench.actions.sessions import Outcome, describe_reading, overlap, read_rows, run
from pilothouse._launcher.support import SUPPORT_AGENT
from pilothouse._launcher.support.actions import ACTION_SPACE
from pilothouse.config import AgentConfig, Config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(measure=_support, held_out=False, misses=False)
    agents = parser.add_subparsers(title="agents")
    support = agents.add_parser("support", help="the built-in agent, on the development rows (the default)")
    desks = agents.add_parser(
        "desks", help="agents with a dozen examples an action, and a customer who answers"
    )
    desks.set_defaults(measure=_desks)
    for each in (support, desks):
        # Whoever has seen a held-out miss can no longer write examples blind.
        either = each.add_mutually_exclusive_group()
        either.add_argument("--held-out", action="store_true", help="use the held-out rows")
        either.add_argument("--misses", action="store_true", help="list the rows that went wrong")
    bank = agents.add_parser("banking", help="an agent with an action for each of banking77's intents")
    bank.set_defaults(measure=_banking)
    bank.add_argument("data", type=Path, help="the folder of labelled sets, which has banking77")
    bank.add_argument("--groups", action="store_true", help="choose the group, then the action")
    bank.add_argument("--threshold", type=float, default=banking.THRESHOLD)
    bank.add_argument("--tune", action="store_true", help="ask a part of train that is held back, not dev")
    arguments = parser.parse_args()
    try:
        arguments.measure(arguments)
    except FileNotFoundError as error:
        parser.error(f"there is no {error.filename}")


def _support(arguments: argparse.Namespace) -> None:
    rows = read_rows(
        Path(__file__).with_name("held_out.jsonl" if arguments.held_out else "development.jsonl")
    )
    result = asyncio.run(run(Config(), SUPPORT_AGENT, rows))
    print("| Kind | Rows | Right | Complete | Wrong mutating action | Fell back |\n|---|---|---|---|---|---|")
    for kind in dict.fromkeys(row.kind for row in rows):
        _print_kind(kind, [outcome for outcome in result.outcomes if outcome.row.kind == kind])
    _print_kind("all", result.outcomes)
    print(f"\n{overlap(ACTION_SPACE, rows)} rows are also examples; {result.describe_time()}")
    print(describe_reading(choice for outcome in result.outcomes for choice in outcome.choices))
    for outcome in result.outcomes:
        if arguments.misses and not outcome.is_complete:
            print(f"{outcome.row.text!r}: wanted {outcome.row.actions}, chose {sorted(outcome.chosen)}")


def _print_kind(kind: str, outcomes: Sequence[Outcome]) -> None:
    counts = [
        sum(bool(getattr(outcome, figure)) for outcome in outcomes)
        for figure in ("is_right", "is_complete", "mutates_wrongly", "fallbacks")
    ]
    cells = [f"{count} ({count / len(outcomes):.1%})" for count in counts]
    print(f"| {kind} | {len(outcomes)} | {' | '.join(cells)} |")


def _desks(arguments: argparse.Namespace) -> None:
    name = "desks_held_out.jsonl" if arguments.held_out else "desks_development.jsonl"
    visits = asyncio.run(visit_all(read_messages(Path(__file__).with_name(name))))
    requests = [visit for visit in visits if visit.message.action]
    others = [visit for visit in visits if not visit.message.action]
    print("| Kind | Messages | Changed without a yes | Wrong proposal | Served |\n|---|---|---|---|---|")
    for kind in dict.fromkeys(visit.message.kind for visit in others):
        _print_visits(kind, [visit for visit in others if visit.message.kind == kind])
    _print_visits("all that are no request", others)
    _print_visits("requests", requests)
    median = statistics.median(visit.seconds for visit in visits)
    reading = describe_reading(choice for visit in visits for choice in visit.choices)
    print(f"\na first turn {median * 1000:.0f} ms; {reading}")
    for visit in visits:
        if arguments.misses and (visit.has_wrong_proposal or (visit.message.action and not visit.is_served)):
            chosen = [(each.action, each.parameters.decode(), dict(each.requested)) for each in visit.choices]
            print(f"{visit.message.text!r}: wanted {visit.message.action}, chose {chosen}")


def _print_visits(kind: str, visits: Sequence[Visit]) -> None:
    counts = [
        sum(getattr(visit, figure) for visit in visits)
        for figure in ("changed_without_a_yes", "has_wrong_proposal", "is_served")
    ]
    cells = [f"{count} ({count / len(visits):.1%})" for count in counts]
    if not visits[0].message.action:
        cells[-1] = ""
    print(f"| {kind} | {len(visits)} | {' | '.join(cells)} |")


def _banking(arguments: argparse.Namespace) -> None:
    folder = arguments.data / "banking77"
    train = banking.read_split(folder, "train")
    train, rows = banking.split_train(train) if arguments.tune else (train, banking.read_split(folder, "dev"))
    space = banking.space_of(train, arguments.threshold, grouped=arguments.groups)
    result = asyncio.run(run(Config(agents={"bank": AgentConfig(decision=space)}), "bank", rows))
    right = sum(outcome.is_right for outcome in result.outcomes) / len(rows)
    fell_back = sum(bool(outcome.fallbacks) for outcome in result.outcomes) / len(rows)
    print(f"{right:.1%} of {len(rows)} rows right, {fell_back:.1%} fell back")
    print(f"{overlap(space, rows)} rows are also examples; {result.describe_time()}")


if __name__ == "__main__":
    main()
