"""Applies events to a session's state. Folding a whole log gives the state that is stored beside it."""

import bisect
from typing import assert_never

from pilothouse._common.derived_ids import decision_id
from pilothouse._log.events import detached, unknown_event
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.session_pb2 import Goal, Turn
from pilothouse_session.core import fold_calls, queries
from pilothouse_session.core.queries import SUMMED_MEASURES, add_spending
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.state_pb2 import State, WaitingInput

_ANSWER_PARTS = 50
_SHADOW_IDS = 16

_PREVIEW_LENGTH = 120
_USER_MESSAGES = 4

_LAPSED = (ev.RUN_OUTCOME_CRASHED, ev.RUN_OUTCOME_OUTAGE)


def apply(state: State, event: ev.Event, time_ms: int | None = None) -> None:
    """Advances `state`, in place, by one event. `time_ms` is the event's time, if the caller has it."""
    if time_ms is None:
        time_ms = event.time.ToMilliseconds()
    state.seq = event.seq
    if 0 < state.clock_ms < time_ms:
        _count_time(state, event, time_ms)
    _apply_kind(state, event)
    _set_clock(state, time_ms)


def turn_ended_by(state: State, event: ev.Event) -> Turn | None:
    """`state` is the one after the event. The turn of a cancelled timer was never the session's latest."""
    kind = event.WhichOneof("body")
    if kind == "turn_end":
        return detached(state.ended_turn)
    if kind == "timer_end" and not (end := event.timer_end).fired:
        return Turn(turn_id=end.turn_id, status=ev.TURN_STATUS_CANCELLED, reason=end.reason)
    return None


def _apply_kind(state: State, event: ev.Event) -> None:
    turn = state.turn
    match kind := event.WhichOneof("body"):
        # A step's events come first, since cases are tried in order.
        case "step_start":
            turn.steps += 1
            queries.add_spending(turn.spent, "steps", 1)
            state.answered = False
            state.step_stage = st.STEP_STAGE_ASKING
        case "request_header":
            if not event.request_header.tools_seq:
                state.visible_tools[:] = [tool.name for tool in event.request_header.tools]
        case "assistant_chunk":
            state.step_stage = st.STEP_STAGE_STREAMING
        case "assistant_message":
            _answer(state, event)
        case "tool_call":
            state.answered = False
            fold_calls.open_call(state, event)
        case "tool_dispatch":
            dispatch = event.tool_dispatch
            stage = st.CALL_STAGE_EXTERNAL if dispatch.request_id else st.CALL_STAGE_RUNNING
            call = fold_calls.set_stage(state, dispatch.call_id, stage, dispatch.request_id)
            call.dispatch.CopyFrom(dispatch)
            call.epoch = state.epoch
            call.stopped_by = ev.STOP_SOURCE_UNSPECIFIED
            if call.awaited and dispatch.wait.HasField("expire_time"):
                call.expires_ms = dispatch.wait.expire_time.ToMilliseconds()
                call.stage = stage if dispatch.request_id else st.CALL_STAGE_TIMER
        case "tool_result":
            fold_calls.close_call(state, event.tool_result)
            if event.tool_result.HasField("usage"):
                _count_usage(state, event.tool_result.usage)
        case "step_end":
            state.step_stage = st.STEP_STAGE_UNSPECIFIED
        case "inbox_spliced":
            _splice_inbox(state, event)
            if state.goal_restored and event.inbox_spliced.accepted.goal_round:
                state.inbox[-1].restored = True
        case "user_message":
            _apply_input(state, event.user_message.input_seq)
        case "turn_start":
            turn.turn_id = event.turn_id
            turn.status = ev.TURN_STATUS_RUNNING
            request = next(item for item in state.inbox if item.turn_id == event.turn_id)
            turn.input_seq, turn.priority = request.seq, "batch" if request.batch else ""
            if request.HasField("trigger"):
                turn.trigger.CopyFrom(request.trigger)
        case "turn_hold":
            _hold(state, event.turn_hold)
            _count_failure(state, event.turn_hold.failure)
        case "turn_resume":
            _resume(state, event.turn_resume)
        case "turn_end":
            _end_turn(state, event)
        case "run_start":
            turn.run_id = event.run_id
            state.epoch = event.run_start.epoch
            state.worker_id = event.run_start.worker_id
            state.run_started_ms = event.time.ToMilliseconds()
            state.ClearField("run_usage")
            if turn.HasField("wait"):
                _end_wait(state)
        case "run_end":
            turn.run_id = ""
            state.compacting = False
            state.ClearField("attempt_usage")
            _begin_wait(state, event.run_end)
            if event.run_end.HasField("usage"):
                _count_usage(state, event.run_end.usage)
            state.stalled = event.run_end.outcome == ev.RUN_OUTCOME_WAITING and not event.run_end.wait.tools
            if state.unread_seq and event.run_end.outcome == ev.RUN_OUTCOME_WAITING:
                state.unread_seq *= event.run_end.is_behind
            state.lease_until_ms = state.appends = 0
            state.crashes += event.run_end.outcome == ev.RUN_OUTCOME_CRASHED
            if state.step_stage == st.STEP_STAGE_STREAMING:
                state.step_stage = st.STEP_STAGE_ASKING
        case "llm_retry":
            state.step_stage = st.STEP_STAGE_ASKING
            _count_failure(state, event.llm_retry.failure)
        case "llm_answer":
            _count_usage(state, event.llm_answer.usage)
            _count_failure(state, event.llm_answer.failure)
        case "compaction_start":
            state.compacting = True
        case "compaction_end":
            state.compacting = False
            _count_usage(state, event.compaction_end.usage)
            if event.compaction_end.summary:
                state.wait_start_ms = 0
                state.crashes = 0
            if event.compaction_end.input_seq:
                _take_input(state, event.compaction_end.input_seq)
        case "goal_set" | "goal_end":
            _apply_goal(state, event)
            state.goal_restored = False
        case "timer_set":
            _set_timer(state, event)
        case "timer_end":
            _end_timer(state, event.timer_end)
        case "session_restored":
            _restore(state, event)
        case "session_copied":
            state.copied.CopyFrom(event.session_copied)
            for field in ("parent", "children", "agenda", "parked_calls"):
                state.ClearField(field)
        case "budget_set":
            state.budget.CopyFrom(event.budget_set)
        case "parent_linked":
            state.parent.CopyFrom(event.parent_linked)
        case "child_start" | "child_report" | "child_end":
            _follow_child(state, event)
        case "child_late":
            _count_late(state, event)
        case "approval_asked":
            fold_calls.ask_approval(state, event)
        case "approval_decided":
            fold_calls.decide_approval(state, event)
        case "tool_lost":
            lost = event.tool_lost
            stage = st.CALL_STAGE_UNKNOWN if lost.request_id else st.CALL_STAGE_READY
            fold_calls.set_stage(state, lost.call_id, stage, lost.request_id)
        case "tool_reconciled":
            call = fold_calls.set_stage(state, event.tool_reconciled.call_id, st.CALL_STAGE_READY)
            # The old dispatch is void, or a tools process that learns of it late would run the tool too.
            call.ClearField("dispatch")
            call.was_reconciled = call.was_parked
        case "tool_late":
            del state.abandoned[[call.call_id for call in state.abandoned].index(event.tool_late.call_id)]
        case "judge_decision":
            _note_decision(state, event.judge_decision)
        case "judge_progress" | "llm_request":
            pass
        case None:
            unknown_event(event)
        case _:
            assert_never(kind)


def _restore(state: State, event: ev.Event) -> None:
    state.gaps.add(last_seq=event.session_restored.last_seq, next_seq=event.seq)
    state.goal_restored = state.goal.status == ev.GOAL_STATUS_ACTIVE
    for item in state.inbox:
        item.restored = item.kind == ev.INPUT_KIND_REQUEST
    for parked in state.parked_calls:
        parked.restored = True


def _set_timer(state: State, event: ev.Event) -> None:
    later = event.timer_set.input
    timer = st.WaitingTimer(
        timer_id=later.trigger.timer_id,
        turn_id=event.timer_set.turn_id,
        seq=event.seq,
        due_ms=later.trigger.due_time.ToMilliseconds(),
        by_agent=later.trigger.by_agent,
        from_user=later.from_user,
    )
    state.timers.insert(bisect.bisect(state.timers, timer.due_ms, key=lambda each: each.due_ms), timer)


def _end_timer(state: State, end: ev.TimerEnd) -> None:
    index = [timer.timer_id for timer in state.timers].index(end.timer_id)
    if end.fired:
        state.inbox[-1].timer.CopyFrom(state.timers[index])
        state.inbox[-1].restored = end.restored
    del state.timers[index]


def _follow_child(state: State, event: ev.Event) -> None:
    if event.HasField("child_start"):
        start = event.child_start
        fold_calls.set_stage(state, start.call_id, st.CALL_STAGE_CHILD)
        report = ev.ChildReport(
            call_id=start.call_id, session_id=start.session_id, status=ev.TURN_STATUS_RUNNING
        )
        state.children.add(report=report, start_seconds=state.turn.spent.seconds)
        return
    reported = event.child_end if event.HasField("child_end") else event.child_report
    index = [child.report.call_id for child in state.children].index(reported.call_id)
    _count_child(state, state.children[index], reported.spent)
    if isinstance(reported, ev.ChildEnd):
        del state.children[index]
    else:
        state.children[index].report.CopyFrom(reported)


def _note_decision(state: State, decision: ev.JudgeDecision) -> None:
    if decision.mode == ev.GATE_MODE_SHADOW:
        ids = [*state.shadow_ids, decision.decision_id]
        # An open call is judged again after a crash, however many decisions came in between.
        of_open_calls = {decision_id(call.call_id) for call in state.calls}
        state.shadow_ids[:] = [
            *(each for each in ids[:-_SHADOW_IDS] if each in of_open_calls),
            *ids[-_SHADOW_IDS:],
        ]
    elif decision.gate == ev.GATE_GUARD:
        next(
            call for call in state.calls if call.call_id == decision.call_id
        ).guard_verdict = decision.verdict


def _begin_wait(state: State, end: ev.RunEnd) -> None:
    if end.HasField("wait"):
        state.turn.wait.CopyFrom(end.wait)
        state.parked = True
        # Time in a queue that moves does not count toward the limit.
        state.wait_start_ms = end.wait.start_time.ToMilliseconds() if end.wait.HasField("failure") else 0


def _end_wait(state: State) -> None:
    state.turn.ClearField("wait")
    state.parked = False


def _hold(state: State, hold: ev.TurnHold) -> None:
    _end_wait(state)
    state.wait_start_ms = 0
    state.turn.status = hold.status
    state.turn.source = hold.source
    state.turn.reason = hold.reason
    if hold.HasField("failure"):
        state.turn.failure.CopyFrom(hold.failure)
    elif hold.source == ev.STOP_SOURCE_RESTORE:
        state.turn.ClearField("failure")
    if hold.status == ev.TURN_STATUS_INTERRUPTED or hold.failure.kind == ev.FAILURE_KIND_BUDGET:
        for call in state.calls:
            call.stopped_by = hold.source or ev.STOP_SOURCE_DISPOSE


def _resume(state: State, resume: ev.TurnResume) -> None:
    if state.turn.turn_id == state.round_turn_id:
        state.goal_restored = False
    state.turn.status = ev.TURN_STATUS_RUNNING
    for field in ("failure", "source", "reason"):
        state.turn.ClearField(field)
    if resume.renews_step_limit:
        state.crashes = 0


def _end_turn(state: State, event: ev.Event) -> None:
    if event.turn_id == state.turn.turn_id:
        state.spent_before.CopyFrom(queries.session_spending(state))
        state.answered = False
        _end_wait(state)
        state.wait_start_ms = 0
        state.ended_turn.CopyFrom(state.turn)
        state.ClearField("turn")
        state.crashes = state.unread_seq = 0
    ended = state.ended_turn
    ended.status = event.turn_end.status
    ended.source = event.turn_end.source
    ended.reason = event.turn_end.reason
    ended.answer_cut = event.turn_end.answer_cut
    ended.ClearField("failure")


def _answer(state: State, event: ev.Event) -> None:
    message = event.assistant_message
    state.step_stage = st.STEP_STAGE_ANSWERED
    state.crashes = 0
    state.wait_start_ms = 0
    state.answered = True
    state.turn.answer_seq = event.seq
    state.turn.answer_cut = message.cut
    if message.is_part and message.text:
        state.turn.answer_part_seqs[:] = [*state.turn.answer_part_seqs, event.seq][-_ANSWER_PARTS:]
    if message.text and not message.rejection:
        state.preview = message.text[:_PREVIEW_LENGTH]
    _count_usage(state, message.usage)


# The inbox, and the goal that feeds it.


def _splice_inbox(state: State, event: ev.Event) -> None:
    spliced = event.inbox_spliced
    if spliced.replaced_seq:
        _replace_input(state, spliced.replaced_seq, event)
    elif spliced.HasField("accepted"):
        _accept_input(state, event)
    for seq in spliced.discarded_seqs:
        if _is_queued(state, item := state.inbox[_inbox_index(state, seq)]):
            # A queued turn is being cancelled, and its request was all there was of it.
            state.ClearField("ended_turn")
            state.ended_turn.turn_id = event.turn_id
            state.ended_turn.input_seq = seq
            if item.HasField("trigger"):
                state.ended_turn.trigger.CopyFrom(item.trigger)
        _take_input(state, seq)
    for seq in spliced.released_seqs:
        state.inbox[_inbox_index(state, seq)].manual = False


def _apply_input(state: State, seq: int) -> None:
    item = state.inbox[_inbox_index(state, seq)]
    # The user stated the goal once. Later rounds must not crowd out what they have said since.
    if queries.is_users_message(item) or item.goal_round == 1:
        state.user_seqs[:] = [*state.user_seqs, seq][-_USER_MESSAGES:]
    if state.parked_calls:
        fold_calls.apply_input(state, item)
    _take_input(state, seq)


def _take_input(state: State, seq: int) -> None:
    del state.inbox[_inbox_index(state, seq)]


def _apply_goal(state: State, event: ev.Event) -> None:
    """For goal/set and goal/end."""
    state.round_turn_id = ""
    if event.HasField("goal_set"):
        given = event.goal_set
        state.goal.CopyFrom(
            Goal(objective=given.objective, max_rounds=given.max_rounds, status=ev.GOAL_STATUS_ACTIVE)
        )
        state.goal_seq = event.seq
        state.title = state.title or given.objective[:_PREVIEW_LENGTH]
    else:
        state.goal.status = event.goal_end.status
        state.goal.reason = event.goal_end.reason


def _accept_input(state: State, event: ev.Event) -> None:
    accepted = event.inbox_spliced.accepted
    if accepted.goal_round:
        state.goal.rounds = accepted.goal_round
        state.round_turn_id = event.turn_id
    elif accepted.trigger.schedule:
        state.title = state.title or accepted.trigger.schedule[:_PREVIEW_LENGTH]
    elif accepted.kind == ev.INPUT_KIND_REQUEST and (preview := _preview(accepted)):
        state.preview = preview
        state.title = state.title or preview
    state.inbox.add(
        seq=event.seq,
        kind=accepted.kind,
        turn_id=event.turn_id,
        manual=accepted.manual,
        from_plugin=bool(accepted.plugin),
        goal_round=accepted.goal_round,
        priority=event.seq if accepted.goes_first else 0,
        batch=bool(accepted.priority),
        trigger=accepted.trigger if accepted.HasField("trigger") else None,
    )
    if accepted.HasField("approval"):
        fold_calls.accept_outcome(state, state.inbox[-1], accepted.approval.call_id)


def _replace_input(state: State, seq: int, event: ev.Event) -> None:
    requests = [i.seq for i in state.inbox if i.kind == ev.INPUT_KIND_REQUEST and queries.is_users_message(i)]
    if seq in requests and (preview := _preview(event.inbox_spliced.accepted)):
        if seq == requests[0] and not state.user_seqs:
            state.title = preview
        if seq == requests[-1]:
            state.preview = preview
    if state.turn.input_seq == seq:
        state.turn.input_seq = event.seq
    state.inbox[_inbox_index(state, seq)].seq = event.seq


def _preview(request: ev.Input) -> str:
    if request.compacts or request.plugin or request.HasField("trigger"):
        return ""
    return (request.text or request.request.decode())[:_PREVIEW_LENGTH]


def _is_queued(state: State, item: WaitingInput) -> bool:
    return item.kind == ev.INPUT_KIND_REQUEST and item.turn_id != state.turn.turn_id


def _inbox_index(state: State, seq: int) -> int:
    return [item.seq for item in state.inbox].index(seq)


# What a turn spends, with what its children report.


def _count_usage(state: State, usage: ev.Usage) -> None:
    turn = state.turn
    totals, spent = (state.usage, turn.usage, state.run_usage), turn.spent
    for field, amount in usage.ListFields():
        name = field.name
        for total in totals:
            if name == "estimated":
                total.estimated = True
            else:
                add_spending(total, name, amount)
    add_spending(spent, "tokens", usage.input_tokens + usage.output_tokens)
    add_spending(spent, "cost", usage.cost)


def _count_child(state: State, child: st.Child, spent: ev.Spending) -> None:
    """`spent` is all that the child has spent so far."""
    total = state.turn.spent
    for field in SUMMED_MEASURES:
        add_spending(total, field, max(0, getattr(spent, field) - getattr(child.report.spent, field)))
    total.seconds = max(total.seconds, round(child.start_seconds + spent.seconds, 3))


def _count_late(state: State, event: ev.Event) -> None:
    in_turn = state.turn.turn_id and event.turn_id == state.turn.turn_id
    for field, amount in event.child_late.spent.ListFields():
        add_spending(state.turn.spent if in_turn else state.spent_before, field.name, max(0, amount))


def _count_failure(state: State, failure: ev.Failure) -> None:
    """An answer that could not be used is paid for all the same."""
    if failure.HasField("usage"):
        _count_usage(state, failure.usage)


def _count_time(state: State, event: ev.Event, time_ms: int) -> None:
    """Before an event. Nobody knows how much of the silence before a lapse was work, so none of it counts."""
    if event.run_end.outcome in _LAPSED or (not state.turn.run_id and event.HasField("tool_lost")):
        return
    if event.HasField("session_restored"):
        return
    spent = state.turn.spent
    spent.seconds = round(spent.seconds + (time_ms - state.clock_ms) / 1000, 3)


def _set_clock(state: State, time_ms: int) -> None:
    """After an event. While only children work, their own clocks count."""
    turn = state.turn
    at_work = turn.run_id or (
        turn.status == ev.TURN_STATUS_RUNNING
        and any(call.stage == st.CALL_STAGE_RUNNING for call in state.calls)
    )
    state.clock_ms = max(state.clock_ms, time_ms) if at_work else 0
