"""Builds a new session in memory from another's events, and closes whatever was open in them."""

from dataclasses import dataclass

from pilothouse._common.ids import mint
from pilothouse._common.limits import KIB
from pilothouse._log.events import detached, seq_before
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.events_pb2 import Event, EventBatch
from pilothouse.v1.session_pb2 import Turn
from pilothouse_session.core import lifecycle, parking, queries, timers
from pilothouse_session.core.change import DecisionContext, StateChange
from pilothouse_session.core.fold import apply, turn_ended_by
from pilothouse_session.store.tables import Row, commit_row
from pilothouse_session.v1.state_pb2 import State

# A read of any event takes its whole row.
_ROW_BYTES = 64 * KIB

_SOURCE = ev.STOP_SOURCE_DISPOSE
_UNKNOWN = "Outcome unknown: the session was copied during this call. It may have taken effect."
_NOT_STARTED = "Not run: the session was copied before this call started."


@dataclass(frozen=True, slots=True)
class FinishedCopy:
    # The state before `mark`, which is the copy's session/copied, and after it.
    before: State
    mark: Event
    state: State
    # The rows of the commits before `mark`, and of the ended turns.
    history: list[Row]
    turns: list[Row]


class CopyBuilder:
    def __init__(self, state: State) -> None:
        self.state = state
        self.size = 0
        self._history: list[Row] = []
        self._turns: list[Row] = []
        self._page = bytearray()
        self._first_seq = 1
        self._last_ms = state.created_ms

    def add(self, event: Event) -> None:
        """It takes the event over."""
        event.session_id = self.state.session_id
        apply(self.state, event)
        self._last_ms = event.time.ToMilliseconds()
        self._keep(event)
        if (ended := turn_ended_by(self.state, event)) is not None:
            self._keep_turn(ended)

    def finish(self, source_id: str, now_ms: int, *, imported: bool) -> FinishedCopy:
        # Dated like the last event, or a run that was open would count as running ever since.
        closed = StateChange(self.state, DecisionContext(self._last_ms, 0, mint))
        _close_open_work(closed, imported=imported)
        for event in closed.batch.events:
            self._keep(event)
        for turn in closed.ended_turns:
            self._keep_turn(turn)
        self._end_page(closed.state.seq)
        marked = StateChange(closed.state, DecisionContext(now_ms, 0, mint))
        mark = marked.emit_outside(
            "", session_copied=_copied_marker(closed.state, source_id, imported=imported)
        )
        return FinishedCopy(closed.state, mark, marked.state, self._history, self._turns)

    def _keep(self, event: Event) -> None:
        # Serialized messages, joined, parse as their merge.
        serialized = EventBatch(events=[event]).SerializeToString()
        if len(self._page) + len(serialized) > _ROW_BYTES:
            self._end_page(seq_before(event))
        self._page += serialized
        self.size += len(serialized)

    def _end_page(self, last_seq: int) -> None:
        if self._page:
            self._history.append(
                commit_row(self.state.session_id, self._first_seq, last_seq, bytes(self._page))
            )
            self._page.clear()
            self._first_seq = last_seq + 1

    def _keep_turn(self, turn: Turn) -> None:
        self._turns.append((self.state.session_id, turn.turn_id, turn.SerializeToString()))


def _close_open_work(change: StateChange, *, imported: bool) -> None:
    """Ends a copied log so that nothing in it is open, approved, timed or about to start.

    An import keeps the waiting inputs that start nothing by themselves. A fork keeps none. In both, the
    model is told that the parked calls will not run.
    """
    state = change.state
    reason = f"the session was {'imported' if imported else 'forked'}"
    if state.goal.status == ev.GOAL_STATUS_ACTIVE:
        change.emit_outside("", goal_end=ev.GoalEnd(status=ev.GOAL_STATUS_CLEARED, reason=reason))
    for timer_id in [timer.timer_id for timer in state.timers]:
        timers.cancel(change, timer_id, reason, _SOURCE)
    for turn_id, seq in [(item.turn_id, item.seq) for item in queries.queue(state)]:
        change.emit_outside(turn_id, inbox_spliced=ev.InboxSpliced(discarded_seqs=[seq], reason=reason))
        end = ev.TurnEnd(status=ev.TURN_STATUS_CANCELLED, source=_SOURCE, reason=reason)
        change.emit_outside(turn_id, turn_end=end)
    if not imported:
        lifecycle.discard(change, [item.seq for item in state.inbox], reason)
    for parked in list(map(detached, state.parked_calls)):
        parking.drop(change, parked, reason)
    for call in list(state.calls):
        if call.HasField("dispatch"):
            result = ev.ToolResult(status=ev.RESULT_STATUS_UNKNOWN, text=_UNKNOWN, source=_SOURCE)
        else:
            result = ev.ToolResult(status=ev.RESULT_STATUS_NOT_STARTED, text=_NOT_STARTED, source=_SOURCE)
        lifecycle.close_call(change, call, result)
    # A turn that had stopped already keeps its own account of why.
    if state.step_stage or state.turn.status in (ev.TURN_STATUS_RUNNING, ev.TURN_STATUS_SUSPENDED):
        lifecycle.interrupt(change, _SOURCE, reason)


def _copied_marker(state: State, source_id: str, *, imported: bool) -> ev.SessionCopied:
    copied = ev.SessionCopied(source_session_id=source_id, imported=imported)
    if was := queries.bounds(state):
        bounds = ev.ParentLinked(root_session_id=state.session_id, lineage=was.lineage, tools=was.tools)
        copied.bounds.CopyFrom(bounds)
    return copied
