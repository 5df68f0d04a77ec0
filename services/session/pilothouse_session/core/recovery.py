"""What happens when time runs out: leases lapse, approvals and timers expire, and a turn's seconds are spent.

A lapsed lease may mean a crash. That takes down everything in the process, so it only makes suspects. After
one crash they all go on at once. After a second, their workers retry them apart (see `crash_suspects`) and
report here how each one runs. A turn fails only when its process keeps dying with no other suspect in it.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from pilothouse._common.limits import ISOLATED_FROM_LEVEL
from pilothouse.v1 import crashes_pb2 as cr
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_session.core import approvals, budgets, lifecycle, queries, waits
from pilothouse_session.core.change import StateChange
from pilothouse_session.core.lifecycle import require_lease
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.crashes_pb2 import Suspect

# What a crash counts for, by how the suspect was running. Other work may crash a process once by chance.
_STRIKES = {cr.ISOLATION_STAGE_GROUP: 0, cr.ISOLATION_STAGE_APART: 1, cr.ISOLATION_STAGE_ALONE: 2}
_STRIKES_TO_FAIL = 2
# Far past what finding one culprit among a runner's turns takes, so that no loop is endless.
_LEVEL_TO_FAIL = 16
_LONGEST_LIFE_MS = 2**32 - 1


@dataclass(frozen=True, slots=True)
class Repair:
    # Leases that end before this time have lapsed.
    lapsed_before_ms: int = 0
    # So have those that a sweep has watched run out. They go by their exact ends, since clocks may differ.
    lapsed_ms: Set[int] = frozenset()
    # Those that lapsed in an outage, which is no fault of their holder.
    excused_ms: Set[int] = frozenset()

    def has_lapsed(self, until_ms: int) -> bool:
        return until_ms < self.lapsed_before_ms or until_ms in self.lapsed_ms


def repair(change: StateChange, command: Repair) -> None:
    state = change.state
    crashed = _end_lapsed_leases(change, command)
    approvals.expire(change)
    waits.expire(change)
    if crashed:
        _fail_culprit(change)
    if state.turn.status == ev.TURN_STATUS_RUNNING and budgets.time_is_up(change):
        lifecycle.stop_if_spent(change, ["seconds"])


def _end_lapsed_leases(change: StateChange, command: Repair) -> bool:
    """Whether any of them lapsed in a crash."""
    state = change.state
    run_lapsed = bool(state.turn.run_id) and command.has_lapsed(state.lease_until_ms)
    lapsed = [call for call in queries.leased_calls(state) if command.has_lapsed(call.lease_until_ms)]
    run_crashed = run_lapsed and state.lease_until_ms not in command.excused_ms
    crashed = [call for call in lapsed if call.lease_until_ms not in command.excused_ms]
    if run_crashed or crashed:
        _count_crash(change, crashed, run_crashed=run_crashed)
    if run_lapsed:
        lifecycle.end_run(change, ev.RUN_OUTCOME_CRASHED if run_crashed else ev.RUN_OUTCOME_OUTAGE)
    for call in lapsed:
        if call.suspect.stage:
            call.suspect.ClearField("stage")
        lifecycle.lose_call(change, call, ev.LOSS_CAUSE_CRASH if call in crashed else ev.LOSS_CAUSE_OUTAGE)
    return run_crashed or bool(crashed)


# Tracing a crash to its cause.


def isolate(change: StateChange, request: cr.Isolate) -> wk.WorkerReply:
    state, now_ms = change.state, change.context.now_ms
    call = queries.find_call(state, request.call_id)
    if request.stage >= cr.ISOLATION_STAGE_JOINED:
        if call or not request.call_id:
            _end_isolation((call or state).suspect, request, now_ms)
        return wk.WorkerReply()
    require_lease(change, request.epoch)
    if request.call_id and (call is None or call.stage != st.CALL_STAGE_READY):
        # The tool that was dispatched has a lease of its own, and is counted when that lapses.
        return wk.WorkerReply(verdict=wk.VERDICT_WAIT)
    suspect = (call or state).suspect
    if suspect.epoch != request.epoch:
        suspect.epoch, suspect.breaks = request.epoch, 0
        suspect.ClearField("stage")
    if call and request.breaks > suspect.breaks:
        suspect.breaks = request.breaks
        _count_crash(change, [call], run_crashed=False)
        if _fail_culprit(change):
            return wk.WorkerReply(verdict=wk.VERDICT_WAIT)
    if request.stage:
        suspect.stage, suspect.started_ms = request.stage, now_ms
    return wk.WorkerReply(suspicion=suspect.suspicion)


def _end_isolation(suspect: Suspect, request: cr.Isolate, now_ms: int) -> None:
    if suspect.stage and suspect.epoch == request.epoch:
        suspect.ClearField("stage")
        if request.stage == cr.ISOLATION_STAGE_JOINED:
            suspect.stage = cr.ISOLATION_STAGE_GROUP
        elif request.stage == cr.ISOLATION_STAGE_OUTLIVED:
            _note_life(suspect, now_ms - suspect.started_ms)
            suspect.suspicion.level, suspect.strikes = ISOLATED_FROM_LEVEL - 1, 0


def note_dispatch(change: StateChange, call: st.OpenCall, dispatch: ev.ToolDispatch) -> None:
    dispatch.crashes = call.suspect.suspicion.crashes
    if dispatch.crashes:
        call.suspect.started_ms = change.context.now_ms


def _count_crash(change: StateChange, lost: Sequence[st.OpenCall], *, run_crashed: bool) -> None:
    """Counts one crash, before its run is ended or its calls are logged as lost."""
    state = change.state
    run = state.suspect
    if run.stage and run.epoch != state.epoch:
        run.ClearField("stage")
    # A tool with effects is never retried unasked, so it needs no count.
    calls = [call for call in lost if call.stage == st.CALL_STAGE_READY or call.dispatch.repeatable]
    run_counts = run_crashed and _was_running(run)
    if run_counts:
        # Checks and quick reads run before their dispatch is logged.
        calls += [call for call in state.calls if call.stage == st.CALL_STAGE_READY]
    calls = [call for call in calls if _was_running(call.suspect)]
    # A run that died with its calls may have shared their process, and so may any suspect beside it.
    most = _STRIKES.get(run.stage, 0) if run_crashed else _STRIKES_TO_FAIL
    for call in calls:
        strikes = min(most, _STRIKES.get(call.suspect.stage, 0))
        _count_against(call.suspect, strikes, _lived_ms(change, call.lease_until_ms, call.suspect.started_ms))
    if run_counts:
        lived_ms = _lived_ms(change, state.lease_until_ms, max(run.started_ms, state.run_started_ms))
        in_a_tool = calls or not all(call.dispatch.repeatable for call in lost)
        _count_against(run, 0 if in_a_tool else most, lived_ms)


def _was_running(suspect: Suspect) -> bool:
    return suspect.suspicion.level < ISOLATED_FROM_LEVEL or bool(suspect.stage)


def _lived_ms(change: StateChange, lease_until_ms: int, started_ms: int) -> int:
    """Up to its last heartbeat, or the session's last event."""
    last_sign_ms = max(lease_until_ms - change.context.lease_ms, change.state.updated_ms)
    return last_sign_ms - started_ms if started_ms else 0


def _count_against(suspect: Suspect, strikes: int, lived_ms: int) -> None:
    suspicion = suspect.suspicion
    if suspicion.crashes:
        # A first attempt may have made progress for hours.
        _note_life(suspect, lived_ms)
    suspicion.crashes += 1
    suspicion.level += 1
    suspect.strikes = suspect.strikes + strikes if strikes else 0
    suspect.started_ms = 0
    suspect.ClearField("stage")


def _note_life(suspect: Suspect, lived_ms: int) -> None:
    suspect.suspicion.lived_ms = min(max(suspect.suspicion.lived_ms, lived_ms), _LONGEST_LIFE_MS)


def _fail_culprit(change: StateChange) -> bool:
    state = change.state
    if state.turn.status != ev.TURN_STATUS_RUNNING:
        return False
    failure = ev.Failure(kind=ev.FAILURE_KIND_CRASH_LOOP)
    stopped = (call for call in state.calls if call.stage == st.CALL_STAGE_READY)
    if call := next((call for call in stopped if _is_culprit(call.suspect)), None):
        crashes = call.suspect.suspicion.crashes
        failure.call_id = call.call_id
        failure.message = (
            f"the tool {call.name} crashed its process {crashes} times in a row, in call {call.call_id} "
            f"of session {state.session_id}; fix the tool, then resume"
        )
        text = f"Aborted: this call crashed the process that ran it {crashes} times. Do not make it again."
        result = ev.ToolResult(status=ev.RESULT_STATUS_ABORTED, text=text, source=ev.STOP_SOURCE_DISPOSE)
        lifecycle.close_call(change, call, result)
    elif _is_culprit(state.suspect):
        failure.message = (
            f"session {state.session_id} crashed its runner {state.suspect.suspicion.crashes} times in a "
            f"row, {_crash_location(state)}; see the runner's log, fix the cause, then resume"
        )
    else:
        return False
    lifecycle.fail(change, failure)
    state.ClearField("suspect")
    return True


def _is_culprit(suspect: Suspect) -> bool:
    return suspect.strikes >= _STRIKES_TO_FAIL or suspect.suspicion.level >= _LEVEL_TO_FAIL


def _crash_location(state: st.State) -> str:
    if state.calls:
        calls = ", ".join(f"{call.name} ({call.call_id})" for call in state.calls[:3])
        return f"in a plugin's hook for {calls}"
    if state.step_stage in (st.STEP_STAGE_ASKING, st.STEP_STAGE_STREAMING):
        return "in a provider or a plugin during the model request"
    return "between steps, as in a plugin's hook"


def note_progress(change: StateChange) -> None:
    """Progress clears a turn, unless it was only the result of a call beside one that is a suspect."""
    state = change.state
    if state.HasField("suspect") and not state.crashes and not suspected_calls(state):
        state.ClearField("suspect")


def suspected_calls(state: st.State) -> dict[str, cr.Suspicion]:
    return {call.call_id: call.suspect.suspicion for call in state.calls if call.suspect.suspicion.crashes}
