"""What the session service reports: metrics, spans and log lines for commits, and the backlog at a scrape."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from pilothouse._common.clock import now_ms
from pilothouse._log.events import enum_word, usage_in
from pilothouse._server.database import Database
from pilothouse._server.telemetry import genai
from pilothouse._server.telemetry.ids import Ids, carrying, current_ids
from pilothouse._server.telemetry.observer import QUICK, Observer, among, word
from pilothouse._server.telemetry.spans import Tracer, Value
from pilothouse.config import Config
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.events_pb2 import Event, EventBatch
from pilothouse.v1.session_pb2 import InjectRequest, SubmitRequest
from pilothouse.v1.worker_pb2 import Append, RecordShadow, RenewBody, RenewRun
from pilothouse_session.core import queries
from pilothouse_session.core.queries import BATCH_RANK, FIRST_MODEL_QUEUE
from pilothouse_session.store import reads
from pilothouse_session.store.committer import Commit, Outcome
from pilothouse_session.store.tables import batch_in, commits, erasures, outbox, sessions
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.state_pb2 import OpenCall, State

log = logging.getLogger(__name__)
# A scrape still has its counters while the database is slow or away.
_READ_SECONDS = 3
_ACTION_KINDS = {
    st.CALL_STAGE_ASKED: "approval",
    st.CALL_STAGE_EXTERNAL: "external",
    st.CALL_STAGE_UNKNOWN: "reconcile",
}

# Rows that have to be opened are read only up to these numbers.
_WAITING_SESSIONS = 1000
_UNRELAYED_SESSIONS = 32
_RETRIED_WITHIN_MS = 10_000

_LAPSED = (ev.RUN_OUTCOME_CRASHED, ev.RUN_OUTCOME_OUTAGE)
_INVALID_CALLS = {ev.RESULT_STATUS_INVALID_ARGUMENTS: "arguments", ev.RESULT_STATUS_NOT_VISIBLE: "tool"}
_TURN_STATUSES = ("completed", "cancelled", "rejected", "suspended", "interrupted", "failed")
_FIXED_VERDICTS = ("allow", "ask", "deny", "some", "all")

_NS_PER_MS = 1_000_000
_FAULTS = (ev.RUN_OUTCOME_FAILED, ev.RUN_OUTCOME_CRASHED, ev.RUN_OUTCOME_OUTAGE)


@dataclass(frozen=True, slots=True)
class QueueSize:
    count: int
    oldest_ms: int | None


@dataclass(frozen=True, slots=True)
class Backlog:
    ready: QueueSize
    queued_for_models: int
    queued_for_workers: int
    waiting: QueueSize
    unrelayed: QueueSize
    # The OpenCall stage of each pending action.
    pending: list[int]
    erasures_due: int


class SessionObserver(Observer):
    def __init__(self, config: Config, database: Database, count_free_slots: Callable[[], int]) -> None:
        super().__init__("session")
        self._database = database
        self._counts = EventMetrics(self, config)
        self.commit_seconds = self.histogram(
            "commit_seconds", "Time to store one group of commands.", QUICK
        )()
        self.gauge("free_slots", "Further runs that the attached runners would take.", count_free_slots)
        self._reading: asyncio.Task[Backlog | None] | None = None
        # Until the tables exist.
        self.may_read = False

    def committed(self, before: st.State, events: Sequence[Event]) -> None:
        """It never raises: the commit stands, and its callers must get their answers."""
        try:
            self._counts.count(before, events)
            if self.tracer.enabled:
                _trace_ended_runs(self.tracer, before, events)
        except Exception:
            log.exception("a commit could not be counted")

    def follow(self, command: object, outcome: asyncio.Future[Outcome]) -> asyncio.Future[Outcome]:
        """Gives `outcome` back."""
        if self.tracer.enabled and not _only_streams(command):
            began, caller = time.time_ns(), current_ids().traceparent

            def trace(_: object) -> None:
                if not outcome.cancelled() and not outcome.exception():
                    commit = outcome.result().commit
                    _trace_command(self.tracer, command, caller, began, commit.before, commit.state)

            outcome.add_done_callback(trace)
        return outcome

    async def collect(self) -> Iterable[Metric]:
        # Scrapes need no key, so however many come at once, they share one read.
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        reading = self._reading
        await asyncio.wait([reading], timeout=_READ_SECONDS)
        found = reading.result() if reading.done() else None
        up = _gauge("database_up", "Whether this scrape could read the database.", found is not None)
        return [*self.registry.collect(), up, *(_gauges(found) if found else ())]

    async def _read(self) -> Backlog | None:
        try:
            return await self._database.read(_read_backlog, now_ms()) if self.may_read else None
        except Refused:
            return None


def _only_streams(command: object) -> bool:
    """A long answer commits its chunks twenty times a second, which would bury the rest of its trace."""
    if not isinstance(command, Append) or command.WhichOneof("then") or command.steers:
        return False
    return all(event.HasField("assistant_chunk") for event in command.events)


def _gauges(found: Backlog) -> Iterator[Metric]:
    now = now_ms()

    def age(queue: QueueSize) -> float:
        return max(0, now - (queue.oldest_ms or now)) / 1000

    yield _gauge("queue_depth", "Sessions whose next turn waits for a runner.", found.ready.count)
    yield _gauge("queue_oldest_seconds", "The longest wait for a runner.", age(found.ready))
    yield _gauge(
        "model_queue_depth", "Turns that queue for a busy or failing model.", found.queued_for_models
    )
    yield _gauge(
        "tool_worker_queue_depth", "Turns that wait for a worker of a remote tool.", found.queued_for_workers
    )
    yield _gauge(
        "sessions_waiting", "Sessions that wait for a person or an application.", found.waiting.count
    )
    yield _gauge("sessions_waiting_oldest_seconds", "The longest of those waits.", age(found.waiting))
    yield _gauge("relay_backlog", "Commits that JetStream has not acknowledged.", found.unrelayed.count)
    yield _gauge("relay_lag_seconds", "The age of the oldest of those commits.", age(found.unrelayed))
    yield _gauge("erasures_due", "Parts of deleted sessions that are yet to be erased.", found.erasures_due)
    pending = GaugeMetricFamily(
        "pilothouse_pending_actions", "Actions that await an answer.", labels=["kind"]
    )
    for stage, kind in _ACTION_KINDS.items():
        pending.add_metric([kind], found.pending.count(stage))
    yield pending


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"pilothouse_{name}", meaning, value)


# The backlog. Each figure comes from an index that holds only what waits.


def _read_backlog(connection: sa.Connection, now_ms: int) -> Backlog:
    def queue(since: sa.Column[int]) -> QueueSize:
        query = sa.select(sa.func.count(), sa.func.min(since % BATCH_RANK)).where(since.is_not(None))
        return QueueSize(*connection.execute(query).one())

    unrelayed = connection.execute(sa.select(sa.func.count()).select_from(outbox)).scalar_one()
    # An erasure that has just failed is due from a moment later than `now_ms`, and still counts.
    is_due = erasures.c.due_ms <= now_ms + _RETRIED_WITHIN_MS

    def count(condition: sa.ColumnElement[bool]) -> int:
        return connection.execute(sa.select(sa.func.count()).where(condition)).scalar_one()

    return Backlog(
        queue(sessions.c.ready_ms),
        count(sessions.c.model_queue >= FIRST_MODEL_QUEUE),
        count(sessions.c.model_queue < FIRST_MODEL_QUEUE),
        queue(sessions.c.waiting_ms),
        QueueSize(unrelayed, _oldest_unrelayed_ms(connection) if unrelayed else None),
        _pending_stages(connection),
        count(is_due),
    )


def _oldest_unrelayed_ms(connection: sa.Connection) -> int | None:
    """The outbox has no times, so this opens the first waiting commit of the sessions next in line."""
    firsts = (
        sa.select(outbox.c.session_id, sa.func.min(outbox.c.last_seq).label("last_seq"))
        .group_by(outbox.c.session_id)
        .order_by(outbox.c.session_id)
        .limit(_UNRELAYED_SESSIONS)
        .subquery()
    )
    same = (commits.c.session_id == firsts.c.session_id) & (commits.c.last_seq == firsts.c.last_seq)
    query = sa.select(sa.select(commits.c.events).where(same).scalar_subquery()).select_from(firsts)
    batches = (EventBatch.FromString(batch_in(stored)) for stored in connection.scalars(query) if stored)
    return min((batch.events[0].time.ToMilliseconds() for batch in batches), default=None)


def _pending_stages(connection: sa.Connection) -> list[int]:
    since = sessions.c.waiting_ms
    query = (
        sa.select(sessions.c.state).where(since.is_not(None)).order_by(since.desc()).limit(_WAITING_SESSIONS)
    )
    states = list(map(State.FromString, connection.scalars(query)))
    below = {a.session_id for state in states for child in state.children for a in child.report.actions}
    for ids in reads.in_groups(below):
        states += (stored.state for stored in reads.load(connection, ids)[0].values())
    return [call.stage for state in states for call in queries.unanswered_calls(state)]


def _ids_of(state: State, event: ev.Event, call_id: str = "") -> Ids:
    return Ids("session", queries.tenant(state), state.session_id, event.turn_id, event.run_id, call_id)


class EventMetrics:
    """Only the replica that committed an event counts it, so sums over replicas are true."""

    def __init__(self, observer: Observer, config: Config) -> None:
        self._agents = config.agents
        self._verdicts = {*_FIXED_VERDICTS, *config.models}
        counter = observer.counter
        self._inputs = counter("inputs", "Inputs that were accepted.", "agent", "kind")
        self._turns = counter("turns", "Turns that ended or were held.", "agent", "status")
        self._failures = counter("turn_failures", "Turns that failed.", "agent", "kind")
        self._runs = counter("runs", "Runs that ended.", "agent", "outcome")
        self._takeovers = counter("lease_takeovers", "Runs whose lease ran out and was taken back.", "cause")
        self._results = counter("tool_results", "Calls that got their result.", "agent", "status")
        self._lost = counter("calls_lost", "Calls whose body stopped reporting.", "then")
        self._approvals = counter(
            "approvals", "Approvals that were asked for or settled.", "agent", "outcome"
        )
        self._invalid = counter("validation_failures", "Calls and parameters found invalid.", "agent", "kind")
        self._verdict_count = counter("gate_verdicts", "Gates' verdicts.", "agent", "gate", "mode", "verdict")
        self._gate_failures = counter("gate_failures", "Verdicts given without the judge.", "gate", "mode")
        self._gate_seconds = observer.histogram("gate_seconds", "Time that a gate took.", QUICK, "gate")
        self._actions = counter("actions", "Decision agents' choices.", "agent", "action", "outcome")
        self._fallbacks = counter("action_fallbacks", "Choices that fell back.", "agent", "reason")
        self._children = counter("children", "Child sessions that started or ended.", "agent", "status")
        self._compactions = counter("compactions", "Attempts at a summary.", "agent", "outcome")
        self._goals = counter("goals", "Goals that ended.", "agent", "status")
        self._timers = counter("timers", "Timers that were set, fired or cancelled.", "agent", "outcome")
        self._start_at_zero()

    def _start_at_zero(self) -> None:
        """Prometheus sees no increase in a series that is born at 1, so an alert would miss the first."""
        for counter, values in (
            (self._takeovers, [("crashed", "outage")]),
            (self._lost, [("run_again", "reconcile")]),
            (self._turns, [self._agents, _TURN_STATUSES]),
            (self._invalid, [self._agents, ("arguments", "tool", "parameter")]),
            (self._gate_failures, [("router", "tool_selection", "guard", "action"), ("enforce",)]),
        ):
            for labels in itertools.product(*values):
                counter(*labels)

    def count(self, state: State, events: Sequence[ev.Event]) -> None:
        agent = among(self._agents, state.agent)
        for event in events:
            self._count(state, agent, event)

    def _count(self, state: State, agent: str, event: ev.Event) -> None:
        match event.WhichOneof("body"):
            case "inbox_spliced" if event.inbox_spliced.HasField("accepted"):
                self._inputs(agent, word(ev.InputKind, event.inbox_spliced.accepted.kind)).inc()
            case "turn_end":
                self._turns(agent, word(ev.TurnStatus, event.turn_end.status)).inc()
            case "turn_hold":
                self._turns(agent, word(ev.TurnStatus, event.turn_hold.status)).inc()
                if event.turn_hold.HasField("failure"):
                    self._failures(agent, kind := word(ev.FailureKind, event.turn_hold.failure.kind)).inc()
                    _log_event(logging.INFO, state, event, f"the turn failed: {kind}")
            case "run_start":
                _log_event(logging.DEBUG, state, event, f"the run started on {event.run_start.worker_id}")
            case "run_end":
                self._runs(agent, outcome := word(ev.RunOutcome, event.run_end.outcome)).inc()
                if lapsed := event.run_end.outcome in _LAPSED:
                    self._takeovers(outcome).inc()
                _log_event(
                    logging.INFO if lapsed else logging.DEBUG, state, event, f"the run ended: {outcome}"
                )
            case "tool_result":
                self._results(agent, word(ev.ResultStatus, event.tool_result.status)).inc()
                if invalid := _INVALID_CALLS.get(event.tool_result.status):
                    self._invalid(agent, invalid).inc()
            case "tool_lost":
                self._lost(then := "reconcile" if event.tool_lost.request_id else "run_again").inc()
                _log_event(
                    logging.INFO, state, event, f"a call stopped reporting: {then}", event.tool_lost.call_id
                )
            case "approval_asked":
                self._approvals(agent, "asked").inc()
            case "approval_decided":
                self._approvals(agent, word(ev.ApprovalOutcome, event.approval_decided.outcome)).inc()
            case "child_start":
                self._children(agent, "started").inc()
            case "child_end":
                self._children(agent, word(ev.TurnStatus, event.child_end.status)).inc()
            case "compaction_end":
                self._compactions(agent, "failed" if event.compaction_end.HasField("failure") else "ok").inc()
            case "timer_set":
                self._timers(agent, "set").inc()
            case "timer_end":
                self._timers(agent, "fired" if event.timer_end.fired else "cancelled").inc()
            case "goal_end":
                self._goals(agent, word(ev.GoalStatus, event.goal_end.status)).inc()
            case "judge_decision":
                self._count_decision(agent, event.judge_decision)

    def _count_decision(self, agent: str, decision: ev.JudgeDecision) -> None:
        gate, mode = word(ev.Gate, decision.gate), word(ev.GateMode, decision.mode)
        self._gate_seconds(gate).observe(decision.latency_ms / 1000)
        if decision.failed:
            self._gate_failures(gate, mode).inc()
        if decision.gate == ev.GATE_ACTION:
            self._count_choice(agent, decision.choice)
        # A parameter's verdict is its value, which is the user's.
        elif decision.gate != ev.GATE_PARAMETER:
            self._verdict_count(agent, gate, mode, among(self._verdicts, decision.verdict)).inc()

    def _count_choice(self, agent: str, choice: ev.ActionChoice) -> None:
        action = among(self._agents[agent].kind.actions if agent in self._agents else (), choice.action)
        self._actions(agent, action, word(ev.ActionOutcome, choice.outcome)).inc()
        if choice.outcome == ev.ACTION_OUTCOME_FALLBACK:
            self._fallbacks(agent, word(ev.FallbackReason, choice.fallback_reason)).inc()
        if choice.invalid:
            self._invalid(agent, "parameter").inc(len(choice.invalid))


def _log_event(level: int, state: State, event: ev.Event, message: str, call_id: str = "") -> None:
    if log.isEnabledFor(level):
        with carrying(_ids_of(state, event, call_id)):
            # The text format leaves out the ids that a line carries, so the message names them.
            log.log(level, "%s (session %s, turn %s)", message, state.session_id, event.turn_id)


# A run's root span is made from the log when the run ends. So any replica can make it, and a run whose
# runner was killed still has one.


def _trace_ended_runs(tracer: Tracer, before: State, events: Sequence[ev.Event]) -> None:
    """`events` are one commit's, and `before` the state that it was made on."""
    started_ms, usages = before.run_started_ms, [before.run_usage]
    for index, event in enumerate(events):
        if usage := usage_in(event):
            usages.append(usage)
        match event.WhichOneof("body"):
            case "run_start":
                started_ms, usages = event.time.ToMilliseconds(), []
            case "run_end":
                # What a run's last attempt used before it failed is logged with the hold that follows.
                failure = _first_failure(events[index + 1 :])
                usages.append(failure.usage)
                outcome = enum_word(ev.RunOutcome, event.run_end.outcome)
                attributes: dict[str, Value] = {
                    "gen_ai.operation.name": "invoke_agent",
                    "gen_ai.provider.name": "pilothouse",
                    "gen_ai.agent.name": before.agent,
                    "pilothouse.run.outcome": outcome,
                    **genai.of_usage(*usages),
                }
                if parent_id := before.parent.session_id:
                    attributes["pilothouse.parent.session_id"] = parent_id
                failed = event.run_end.outcome in _FAULTS
                cause = enum_word(ev.FailureKind, failure.kind) if failure.kind else outcome
                now = time.time_ns()
                tracer.record(
                    _ids_of(before, event),
                    f"invoke_agent {before.agent}",
                    # A run that began under an earlier version has no start.
                    (started_ms * _NS_PER_MS or now, now),
                    attributes,
                    root=True,
                    error_type=cause if failed else "",
                )


def _trace_command(
    tracer: Tracer, command: object, caller: str, began_ns: int, before: State, state: State
) -> None:
    """A span in the run that the command started, or else in the one that it acted on."""
    started = state.epoch != before.epoch
    if not _is_worth_a_span(command, started) or state.seq == before.seq:
        return
    # A run's last append may start the next turn's run, and belongs to its own.
    turn = before.turn if before.turn.run_id else state.turn
    if turn.run_id:
        name = type(command).__name__.removesuffix("Request")
        tracer.record(
            Ids("session", queries.tenant(state), state.session_id, turn.turn_id, turn.run_id),
            f"commit {name}",
            (began_ns, time.time_ns()),
            {"pilothouse.seq.first": before.seq + 1, "pilothouse.seq.last": state.seq},
            caller=caller,
        )


def _is_worth_a_span(command: object, started_a_run: bool) -> bool:
    if isinstance(command, SubmitRequest):
        # Otherwise it waits behind another turn, whose run it is no part of.
        return started_a_run
    return not isinstance(command, RenewRun | RenewBody | RecordShadow | InjectRequest)


def _first_failure(following: Sequence[ev.Event]) -> ev.Failure:
    failures = (event.turn_hold.failure for event in following if event.turn_hold.HasField("failure"))
    return next(failures, ev.Failure())


# Which calls were under way in each crash, and which one was its cause.


def log_crashes(commit: Commit) -> None:
    before, state = commit.before, commit.state
    if not (before.calls or before.HasField("suspect")):
        return
    for call in state.calls:
        if call.HasField("suspect") and (earlier := queries.find_call(before, call.call_id)):
            crashes = call.suspect.suspicion.crashes
            if crashes > earlier.suspect.suspicion.crashes:
                _warn_of_crash(state, call, f"that is crash {crashes} for this call")
    for event in commit.events:
        if event.tool_lost.crashed and event.tool_lost.request_id:
            if lost := queries.find_call(before, event.tool_lost.call_id):
                _warn_of_crash(state, lost, "its outcome is unknown")
        elif (failure := event.turn_hold.failure).kind == ev.FAILURE_KIND_CRASH_LOOP:
            with carrying(_ids_of(state, event, failure.call_id)):
                log.error("%s", failure.message)


def _warn_of_crash(state: State, call: OpenCall, consequence: str) -> None:
    with carrying(_ids_of(state, ev.Event(turn_id=call.turn_id), call.call_id)):
        log.warning(
            "a process died during call %s to the tool %s in session %s; %s",
            *(call.call_id, call.name, state.session_id, consequence),
        )
