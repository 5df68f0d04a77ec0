"""How a decision agent is doing: figures, alarms, samples to review, and two versions side by side."""

import asyncio
import contextlib
import heapq
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._log.events import enum_word
from pilothouse._server.database import Database
from pilothouse.config._actions import NO_ACTION
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import agents_pb2 as pb
from pilothouse.v1 import events_pb2 as ev
from pilothouse_judge.engines.base import run_all
from pilothouse_judge.progress import Progress
from pilothouse_judge.questions import digest
from pilothouse_judge.store.decisions import newest_rows
from pilothouse_judge.store.tables import decisions
from pilothouse_judge.tenancy import current_tenant
from pilothouse_judge.versions import store
from pilothouse_judge.versions.catalog import Version, VersionCatalog
from pilothouse_judge.versions.chooser import Chooser
from pilothouse_judge.versions.declaration import TrainingSet, normalised_text, text_digest

log = logging.getLogger(__name__)

MAX_DECISIONS = 100_000
SHOWN_CHARACTERS = 2000

WARN_PAST = 0.05
_WATCHED = ("retries", "fallbacks", "validation_failures")
# For a warning. In fewer, a single fallback would be past 5%.
LEAST_DECISIONS = 20

_ALARM_DECISIONS = 1000
_ALARM_WINDOW_MS = 86_400_000
_PAUSE_SECONDS = 60

# What a comparison replays, and shows.
MAX_MARKED = 1000
MAX_RECENT = 200
MAX_DISAGREEMENTS = 50
# Few, since live sessions wait for the same engine.
_REPLAYED_AT_ONCE = 4


@dataclass(frozen=True, slots=True)
class _Logged:
    decision_id: str
    session_id: str
    choice: ev.ActionChoice
    # The right action, if it was marked.
    label: str


class _History:
    """An agent's logged choices, newest first, up to `limit`. It reads pages on a database thread."""

    def __init__(
        self,
        connection: sa.Connection,
        tenant: str,
        agent: str,
        period: pb.Period,
        limit: int = MAX_DECISIONS,
    ) -> None:
        self._connection = connection
        self._limit = limit
        self._query = (
            sa.select(*decisions.c["id", "session_id", "time_ms", "body", "feedback"])
            .where(
                decisions.c.tenant == tenant, decisions.c.agent == agent, decisions.c.gate == ev.GATE_ACTION
            )
            .where(decisions.c.time_ms >= period.since.ToMilliseconds())
        )
        if period.HasField("until"):
            self._query = self._query.where(decisions.c.time_ms < period.until.ToMilliseconds())
        self.truncated = False

    def __iter__(self) -> Iterator[_Logged]:
        for place, row in enumerate(newest_rows(self._connection, self._query)):
            if place == self._limit:
                self.truncated = True
                return
            yield _Logged(
                row.id, row.session_id, ev.JudgeDecision.FromString(row.body).choice, row.feedback or ""
            )


def report(
    connection: sa.Connection, tenant: str, agent: str, period: pb.Period, limit: int = MAX_DECISIONS
) -> pb.ReportAgentResponse:
    """Counts the choices by version and action."""
    history = _History(connection, tenant, agent, period, limit)
    totals: defaultdict[str, _Tally] = defaultdict(_Tally)
    by_action: defaultdict[str, defaultdict[str, _Tally]] = defaultdict(lambda: defaultdict(_Tally))
    for logged in history:
        choice = logged.choice
        totals[choice.version].add(logged)
        by_action[choice.version][choice.picked or choice.action].add(logged)
    response = pb.ReportAgentResponse(truncated=history.truncated)
    for version in sorted(totals, key=lambda name: (len(name), name)):
        total = totals[version].figures()
        actions = [tally.figures(action) for action, tally in by_action[version].items()]
        actions.sort(key=lambda row: (-row.decisions, row.action))
        # Every pick of `none` is a fallback, so it counts only in the total.
        watched = [total, *(row for row in actions if row.action != NO_ACTION)]
        warnings = [warning for row in watched for warning in _warnings(row)]
        response.versions.add(version=version, total=total, actions=actions, warnings=warnings)
    return response


class _Tally:
    def __init__(self) -> None:
        self._figures = pb.ActionFigures()
        self._picks = 0
        self._confidence = 0.0

    def add(self, logged: _Logged) -> None:
        choice, figures = logged.choice, self._figures
        # It follows a decision that is counted. Otherwise a handler that always fails would show as 50%.
        figures.decisions += not choice.after_failure
        match choice.outcome:
            case ev.ACTION_OUTCOME_ACT:
                figures.acted += 1
            case ev.ACTION_OUTCOME_ASK | ev.ACTION_OUTCOME_CONFIRM:
                figures.asked += 1
                figures.asked_again += choice.asked_before > 0
            case ev.ACTION_OUTCOME_DECLINED:
                figures.declined += 1
            case ev.ACTION_OUTCOME_FALLBACK:
                figures.fallbacks += 1
                figures.fallback_reasons[enum_word(ev.FallbackReason, choice.fallback_reason)] += 1
        figures.requests_resent += choice.retries
        if choice.invalid or choice.fallback_reason == ev.FALLBACK_REASON_INVALID_PARAMETERS:
            figures.validation_failures += 1
        if store.has_pick(choice):
            self._picks += 1
            self._confidence += choice.confidence
        if logged.label:
            figures.marked += 1
            figures.right += logged.label == choice.picked

    def figures(self, action: str = "") -> pb.ActionFigures:
        figures = self._figures
        figures.action = action
        # The period may begin between a decision and its failure.
        figures.decisions = max(figures.decisions, figures.fallbacks)
        figures.retries = figures.asked_again + figures.requests_resent
        if self._picks:
            figures.confidence = self._confidence / self._picks
        return figures


def _warnings(row: pb.ActionFigures) -> list[pb.RateWarning]:
    return [
        pb.RateWarning(action=row.action, figure=figure, count=count, decisions=row.decisions)
        for figure in _WATCHED
        if row.decisions >= LEAST_DECISIONS and (count := getattr(row, figure)) / row.decisions > WARN_PAST
    ]


# A version, an action or nothing for all of them, and a figure.
_Rate = tuple[str, str, str]
# A tenant, and the name of the agent.
_Agent = tuple[str, str]


class Alarms:
    """Logs when a rate of an agent passes 5%, and when it no longer does.

    It counts in the database, since a replica receives only some of the decisions.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._due: set[_Agent] = set()
        self._any_due = asyncio.Event()
        self._raised: dict[_Agent, set[_Rate]] = {}

    def notice(self, tenant: str, stored: Iterable[ev.Event]) -> None:
        decisions = (event.judge_decision for event in stored)
        self._due.update(
            (tenant, decision.agent) for decision in decisions if decision.gate == ev.GATE_ACTION
        )
        if self._due:
            self._any_due.set()

    async def watch_forever(self) -> None:
        while True:
            await self._any_due.wait()
            self._any_due.clear()
            due, self._due = self._due, set()
            for tenant, agent in sorted(due):
                with contextlib.suppress(Refused):
                    await self._check(tenant, agent)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _check(self, tenant: str, agent: str) -> None:
        period = pb.Period()
        period.since.FromMilliseconds(now_ms() - _ALARM_WINDOW_MS)
        found = await self._database.read(report, tenant, agent, period, _ALARM_DECISIONS)
        past = {
            (each.version, warning.action, warning.figure): warning
            for each in found.versions
            for warning in each.warnings
        }
        before = self._raised.get((tenant, agent), set())
        for rate in sorted(past.keys() - before):
            log.warning(
                "%s are past 5%%: %d in %d recent decisions; see `pilothouse agent report %s --since 1d`",
                _named(tenant, agent, rate),
                past[rate].count,
                past[rate].decisions,
                agent,
            )
        for rate in sorted(before - past.keys()):
            log.info("%s are no longer past 5%%", _named(tenant, agent, rate))
        self._raised[tenant, agent] = set(past)


def _named(tenant: str, agent: str, rate: _Rate) -> str:
    version, action, figure = rate
    whose = "" if tenant == DEFAULT_TENANT else f"{tenant}'s "
    return (
        f"{whose}{agent} {version or '(no version)'}: {figure.replace('_', ' ')} of {action or 'all actions'}"
    )


def sample(
    connection: sa.Connection, tenant: str, request: pb.SampleDecisionsRequest
) -> pb.SampleDecisionsResponse:
    history = _History(connection, tenant, request.agent, request.period)
    response = pb.SampleDecisionsResponse(
        actions=store.action_names(connection, tenant, request.agent, request.version),
        labels=store.count_marks(connection, tenant, request.agent),
    )

    def unmarked() -> Iterator[_Logged]:
        for logged in history:
            if (
                store.has_pick(logged.choice)
                and not logged.label
                and request.version in ("", logged.choice.version)
            ):
                response.unmarked += 1
                yield logged

    drawn = heapq.nsmallest(
        request.size, unmarked(), key=lambda each: digest(f"{request.seed} {each.decision_id}")
    )
    for logged in drawn:
        made = logged.choice
        shown = ev.ActionChoice(
            version=made.version,
            text=made.text[:SHOWN_CHARACTERS],
            picked=made.picked,
            confidence=made.confidence,
            outcome=made.outcome,
            action=made.action,
            fallback_reason=made.fallback_reason,
        )
        response.decisions.add(decision_id=logged.decision_id, session_id=logged.session_id, choice=shown)
    response.truncated = history.truncated
    return response


@dataclass(frozen=True)
class _Side:
    version: Version
    chooser: Chooser
    # The digests of the texts.
    trained_on: set[str]
    result: pb.ComparedVersion

    async def pick(self, text: str) -> pb.ReplayedPick:
        answer = (await self.chooser.choose(text, {})).choice
        confidence, space = answer.probabilities[answer.choice], self.version.space
        falls_back = answer.choice == NO_ACTION
        if not falls_back:
            own = space.actions[answer.choice].threshold
            falls_back = confidence < (space.threshold if own is None else own)
        return pb.ReplayedPick(action=answer.choice, confidence=confidence, falls_back=falls_back)


async def compare(
    catalog: VersionCatalog, database: Database, request: pb.CompareVersionsRequest, progress: Progress
) -> pb.Comparison:
    """Both as they did in live sessions, and replayed on the same texts."""
    tenant, agent, comparison = current_tenant(), request.agent, pb.Comparison()
    versions = [await catalog.version(agent, name) for name in (request.first, request.second)]
    if request.first == request.second:
        raise invalid(f"{request.first} is named twice", "name two versions")
    live = await database.read(report, tenant, agent, request.period)
    comparison.truncated = live.truncated
    totals = {each.version: each.total for each in live.versions}
    sides = []
    for version, result in zip(versions, (comparison.first, comparison.second), strict=True):
        result.version = version.name
        result.live.CopyFrom(totals.get(version.name, pb.ActionFigures()))
        training_set = await database.read(
            store.training_set_of, version.stored.training_owner, version.stored.training_key
        )
        trained_on = _digests_in(training_set) if training_set.encoder else set()
        sides.append(_Side(version, await catalog.chooser(version), trained_on, result))
    labels = await database.read(store.newest_marks, tenant, agent, MAX_MARKED)
    texts = [
        *labels,
        *await database.read(_recent_texts, tenant, agent, request.period, labels, MAX_RECENT),
    ]
    for start in range(0, len(texts), _REPLAYED_AT_ONCE):
        progress("replaying", start, len(texts))
        batch = texts[start : start + _REPLAYED_AT_ONCE]
        answers = await run_all(_picks(sides, text) for text in batch)
        for text, picks in zip(batch, answers, strict=True):
            _count(comparison, sides, text, labels.get(text, ""), picks)
    return comparison


def _digests_in(stored: TrainingSet) -> set[str]:
    return {text_digest(text) for text, _ in stored.examples} | {digest for digest, _ in stored.marks}


async def _picks(sides: list[_Side], text: str) -> list[pb.ReplayedPick]:
    return await run_all(side.pick(text) for side in sides)


def _count(
    comparison: pb.Comparison, sides: list[_Side], text: str, label: str, picks: list[pb.ReplayedPick]
) -> None:
    is_seen = any(text_digest(text) in side.trained_on for side in sides)
    if not label:
        comparison.recent += 1
    elif is_seen:
        comparison.seen += 1
    else:
        comparison.unseen += 1
    for side, pick in zip(sides, picks, strict=True):
        side.result.would_fall_back += pick.falls_back
        side.result.trained_on += bool(label) and text_digest(text) in side.trained_on
        side.result.right_of_seen += pick.action == label and is_seen
        side.result.right_of_unseen += pick.action == label and not is_seen
    first, second = picks
    if (first.action, first.falls_back) != (second.action, second.falls_back):
        comparison.disagreed += 1
        if comparison.disagreed <= MAX_DISAGREEMENTS:
            shown = text[:SHOWN_CHARACTERS]
            comparison.disagreements.add(text=shown, label=label, first=first, second=second)


def _recent_texts(
    connection: sa.Connection,
    tenant: str,
    agent: str,
    period: pb.Period,
    besides: Collection[str],
    limit: int,
) -> list[str]:
    """Unmarked ones, each once."""
    seen, texts = set(map(normalised_text, besides)), []
    for logged in _History(connection, tenant, agent, period):
        text = logged.choice.text
        if text and not logged.label and normalised_text(text) not in seen:
            seen.add(normalised_text(text))
            texts.append(text)
            if len(texts) == limit:
                break
    return texts
