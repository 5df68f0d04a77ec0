"""Read-only questions about a session's state."""

import enum

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._log.events import HELD
from pilothouse.config._hosted import UNLISTED_TOOLS
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.state_pb2 import OpenCall, State, WaitingInput

# The replica that committed a message to a parent or child gets this long before any other delivers it.
DELIVERY_MS = 500
MODEL_SEPARATOR = "\x1f"
# Before a remote tool's name: the queue of calls for its workers, and that of turns for its declaration.
# Both sort before the queue of any model.
CALL_QUEUE, DECLARATION_QUEUE, FIRST_MODEL_QUEUE = "\x01", "\x02", "\x03"
# Added to the time by which a queue is ordered.
BATCH_RANK = 2**50
# A request that the model has refused goes back a little, so that the same one is not always the probe.
_REFUSED_RANK = 30_000

# How many of the user's messages a pending approval shows.
SAID_SINCE = 20

_HOLD_KINDS = {
    ev.TURN_STATUS_FAILED: api.HOLD_KIND_FAILED,
    ev.TURN_STATUS_INTERRUPTED: api.HOLD_KIND_INTERRUPTED,
    ev.TURN_STATUS_SUSPENDED: api.HOLD_KIND_SUSPENDED,
}

# One absurd count from a provider must not make every later answer overflow.
_MOST_SPENT = 2**64 - 1

# Children that run side by side add to these, but share their seconds.
SUMMED_MEASURES = ("steps", "tokens", "cost")


class Activity(enum.IntEnum):
    """Stored beside the state, for retention and for counting a tenant's runs."""

    IDLE = 0
    # Nothing moves until a client acts.
    HELD = 1
    # It wants a runner, or a tool, a child or a timer is running.
    BUSY = 2
    LEASED = 3


def tenant(state: State) -> str:
    return state.tenant or DEFAULT_TENANT


def queue(state: State) -> list[WaitingInput]:
    """The requests of the turns that have not started: clients' oldest first, then any round of the goal."""
    current = state.turn.turn_id
    waiting = (i for i in state.inbox if i.kind == ev.INPUT_KIND_REQUEST and i.turn_id != current)
    return sorted(waiting, key=queue_order)


def queue_order(item: WaitingInput) -> tuple[int, int]:
    """A request that replaced a turn goes first, and a goal's round yields to every request."""
    return item.goal_round, -item.priority


def held_turn_id(state: State) -> str:
    return state.turn.turn_id if state.turn.status in HELD else ""


def unapplied_inputs(state: State) -> list[int]:
    """The current turn's unapplied request and steers."""
    return [item.seq for item in state.inbox if item.turn_id == state.turn.turn_id]


def is_steered(state: State) -> bool:
    """Whether a client's steer waits for the next step."""
    return any(item.kind == ev.INPUT_KIND_STEER and not item.from_plugin for item in state.inbox)


def next_step_inputs(state: State) -> list[int]:
    return [item.seq for item in state.inbox if item.turn_id in ("", state.turn.turn_id)]


def is_users_message(item: WaitingInput) -> bool:
    """Or a request to compact, which only its event tells apart."""
    return item.kind != ev.INPUT_KIND_INJECT and not (
        item.from_plugin or item.goal_round or item.HasField("trigger")
    )


def unstarted_timers(state: State) -> list[st.WaitingTimer]:
    """Those that have fired and whose turns are queued, and then those that wait."""
    return [*(item.timer for item in queue(state) if item.HasField("timer")), *state.timers]


def pending_calls(state: State) -> list[OpenCall]:
    """Those that keep the turn waiting."""
    return [call for call in state.calls if call.request_id]


def unanswered_parked(state: State) -> list[st.ParkedCall]:
    return [parked for parked in state.parked_calls if not parked.later_turn_id]


def unanswered_calls(state: State) -> list[OpenCall]:
    """All of its own that wait for a client, the parked ones first."""
    return [*(parked.call for parked in unanswered_parked(state)), *pending_calls(state)]


def find_parked(state: State, call_id: str) -> st.ParkedCall | None:
    return next((parked for parked in state.parked_calls if parked.call.call_id == call_id), None)


def pending_actions(state: State) -> list[ev.ChildAction]:
    """Those that keep the turn waiting: its own and its descendants', in call order."""
    below = {child.report.call_id: child.report.actions for child in state.children}
    actions: list[ev.ChildAction] = []
    for call in state.calls:
        if call.request_id:
            actions.append(
                ev.ChildAction(
                    session_id=state.session_id,
                    request_id=call.request_id,
                    tool=call.name,
                    for_user=call.dispatch.wait.for_user,
                )
            )
        actions += below.get(call.call_id, ())
    return actions


def waiting_since_ms(state: State) -> int | None:
    """Since when it waits for a person or an application, if it does. A child waits through its root.

    Later messages do not put a session with a parked call at the end of the list again.
    """
    if state.HasField("parent"):
        return None
    if state.turn.status in HELD or pending_calls(state):
        return state.updated_ms
    return next((parked.asked_ms for parked in state.parked_calls if not parked.later_turn_id), None)


def waiting_turn_id(state: State) -> str:
    """The turn that is held or whose calls wait, or else the one that made the first parked call."""
    parked = [] if state.turn.status in HELD or pending_calls(state) else unanswered_parked(state)
    return parked[0].call.turn_id if parked else state.turn.turn_id


def bounds(state: State) -> ev.ParentLinked | None:
    """What a child's ancestors allow it. A copy of a child is no wider than the child."""
    if state.HasField("parent"):
        return state.parent
    return state.copied.bounds if state.copied.HasField("bounds") else None


def may_call(state: State, tool: str) -> bool:
    limits = bounds(state)
    # Only the tools service knows which names stand for a framework's unlisted tools, and it has checked.
    is_lent = limits is None or tool in limits.tools or UNLISTED_TOOLS in limits.tools
    return is_lent and tool in state.visible_tools


def root_id(state: State) -> str:
    return state.parent.root_session_id or state.session_id


def is_held_by_parent(state: State) -> bool:
    """A child that a restore holds goes on with its parent too."""
    if is_held_by_restore(state):
        return state.HasField("parent")
    return (state.turn.status, state.turn.source) == (ev.TURN_STATUS_INTERRUPTED, ev.STOP_SOURCE_PARENT)


def is_held_by_restore(state: State) -> bool:
    return (state.turn.status, state.turn.source) == (ev.TURN_STATUS_INTERRUPTED, ev.STOP_SOURCE_RESTORE)


def event_count(state: State) -> int:
    return state.seq - sum(gap.next_seq - gap.last_seq - 1 for gap in state.gaps)


def has_undelivered_messages(state: State) -> bool:
    if not state.HasField("agenda"):
        return False
    agenda = state.agenda
    return bool(agenda.unreported_seq) or any(not order.delivered for order in agenda.orders)


def running_calls(state: State) -> list[OpenCall]:
    return [call for call in state.calls if call.stage == st.CALL_STAGE_RUNNING]


def leased_calls(state: State) -> list[OpenCall]:
    """Those whose tool renews a lease. Any other running call is a quick read whose result the run holds."""
    return [call for call in running_calls(state) if call.lease_until_ms]


def find_call(state: State, call_id: str) -> OpenCall | None:
    return next((call for call in state.calls if call.call_id == call_id), None)


def holds_lease(state: State, epoch: int) -> bool:
    return bool(state.turn.run_id) and state.epoch == epoch


def is_awaiting(state: State) -> bool:
    """Whether the open calls are a workflow's, which goes on as each ends and not only when all have."""
    return bool(state.calls) and state.calls[0].awaited


def workflow_has_work(state: State) -> bool:
    """Whether it has anything to do before a person answers."""
    return is_awaiting(state) and (bool(state.unread_seq) or _has_ready_call(state))


def _has_ready_call(state: State) -> bool:
    return any(call.stage == st.CALL_STAGE_READY for call in state.calls)


def next_timer_ms(state: State) -> int:
    """When the first of its workflow's sleeps ends, or 0."""
    return min((call.expires_ms for call in state.calls if call.stage == st.CALL_STAGE_TIMER), default=0)


def wants_runner(state: State) -> bool:
    if state.turn.turn_id:
        if state.turn.status != ev.TURN_STATUS_RUNNING or state.turn.run_id or running_calls(state):
            return False
        if state.parked:
            return bool(state.unread_seq)
        if is_awaiting(state):
            return workflow_has_work(state)
        # Beside its children, a run is of use only for a call that no run has tried.
        return not state.children or (not state.stalled and _has_ready_call(state))
    waiting = queue(state)
    return bool(waiting) and not waiting[0].manual


def is_batch(state: State) -> bool:
    """The current turn, or else the next."""
    if state.turn.turn_id:
        return bool(state.turn.priority)
    return any(item.batch for item in state.inbox) and queue(state)[0].batch


def queue_rank(since_ms: int, *, batch: bool) -> int:
    return since_ms + BATCH_RANK * batch


def is_batch_rank(rank: int) -> bool:
    return rank >= BATCH_RANK


def model_queue(state: State) -> tuple[str, int] | None:
    """The queue that the turn is in, and its place there."""
    if not state.parked or (wait := state.turn.wait).HasField("retry_time"):
        return None
    since_ms = state.run_started_ms + _REFUSED_RANK * bool(wait.failed_attempts)
    name = MODEL_SEPARATOR.join(wait.models)
    if wait.tools:
        name = (DECLARATION_QUEUE if wait.undeclared else CALL_QUEUE) + wait.tools[0]
    return name, queue_rank(since_ms, batch=is_batch(state))


def model_wait(state: State) -> ev.ModelWait | None:
    """The turn's own, or else one that a child has reported."""
    if state.turn.HasField("wait"):
        return state.turn.wait
    return next((child.report.wait for child in state.children if child.report.HasField("wait")), None)


def wake_ms(state: State) -> int:
    wait = state.turn.wait
    return (wait.retry_time if wait.HasField("retry_time") else wait.deadline).ToMilliseconds()


def activity(state: State) -> Activity:
    if state.turn.run_id:
        return Activity.LEASED
    at_work = any(child.report.status == ev.TURN_STATUS_RUNNING for child in state.children)
    if at_work or state.parked or wants_runner(state) or running_calls(state):
        return Activity.BUSY
    if state.turn.status == ev.TURN_STATUS_RUNNING and next_timer_ms(state):
        return Activity.BUSY
    return Activity.HELD if state.turn.turn_id or state.parked_calls or queue(state) else Activity.IDLE


def last_active_ms(state: State) -> int:
    return state.updated_ms or state.created_ms


def next_deadline_ms(state: State) -> int | None:
    """When a lease, an approval, a timer, a wait or the turn's time next ends, or a delivery is overdue."""
    deadlines = [call.lease_until_ms for call in leased_calls(state)]
    deadlines += [call.expires_ms for call in state.calls if call.expires_ms]
    if state.parked_calls:
        deadlines += [parked.call.expires_ms for parked in state.parked_calls if parked.call.expires_ms]
    if state.timers:
        deadlines.append(state.timers[0].due_ms)
    if state.turn.run_id:
        deadlines.append(state.lease_until_ms)
    if state.parked and not state.turn.wait.tools:
        deadlines.append(wake_ms(state))
    if state.HasField("agenda"):
        if state.agenda.time_up_ms:
            deadlines.append(state.agenda.time_up_ms)
        if has_undelivered_messages(state):
            deadlines.append(state.updated_ms + DELIVERY_MS)
    return min(deadlines, default=None)


def body_order(state: State, attempt_id: str) -> wk.BodyOrder:
    """What the tools service should do about a tool that it started."""
    call = next((c for c in (*state.calls, *state.abandoned) if c.dispatch.attempt_id == attempt_id), None)
    if call is None:
        return wk.BodyOrder(attempt_id=attempt_id, kind=wk.BODY_ORDER_KIND_FORGET)
    if call.stopped_by:
        return wk.BodyOrder(attempt_id=attempt_id, kind=wk.BODY_ORDER_KIND_ABORT, source=call.stopped_by)
    kind = wk.BODY_ORDER_KIND_CONTINUE if holds_lease(state, call.epoch) else wk.BODY_ORDER_KIND_REPORT
    return wk.BodyOrder(attempt_id=attempt_id, kind=kind)


def hold_kind(state: State) -> api.HoldKind.ValueType:
    """Why the current turn is held, as ResumeAll and CancelAll tell the reasons apart."""
    if is_held_by_restore(state):
        return api.HOLD_KIND_RESTORED
    return _HOLD_KINDS.get(state.turn.status, api.HOLD_KIND_UNSPECIFIED)


def session_spending(state: State) -> ev.Spending:
    total = ev.Spending()
    total.CopyFrom(state.spent_before)
    for field, amount in state.turn.spent.ListFields():
        add_spending(total, field.name, amount)
    total.seconds = round(total.seconds, 3)
    return total


def add_spending(total: ev.Spending | ev.Usage, field: str, amount: float) -> None:
    setattr(total, field, min(getattr(total, field) + amount, _MOST_SPENT))
