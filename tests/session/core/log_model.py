"""What a log promises, checked from its events alone. It shares no code with the core."""

import copy
import json
from dataclasses import dataclass, field

from pilothouse.v1 import errors_pb2 as errors
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.v1.commands_pb2 import EditInputRequest

NEEDS_APPROVAL = {"pay", "peek"}
MAX_TIMERS = 4
HELD = (ev.TURN_STATUS_SUSPENDED, ev.TURN_STATUS_INTERRUPTED, ev.TURN_STATUS_FAILED)
OF_A_RUN = {
    *("step_start", "user_message", "request_header", "assistant_chunk", "assistant_message", "llm_retry"),
    *("tool_call", "tool_dispatch", "approval_asked", "run_end"),
    *("judge_progress", "llm_request", "llm_answer", "child_start"),
}


def due_ms(timer):
    return timer.input.trigger.due_time.ToMilliseconds()


@dataclass
class Call:
    name: str
    yields: bool = False
    # The approver's, once they have changed them.
    arguments: bytes = b""
    turn_id: str = ""
    # For a parked call: the id under which it will run, and the turn that its answer has queued.
    later_call_id: str = ""
    later_turn_id: str = ""
    approved: bool = False
    may_run: bool = True
    dispatch: ev.ToolDispatch | None = None
    # A person has said that this dispatch had no effect.
    void: ev.ToolDispatch | None = None
    running: bool = False
    request_id: str = ""
    needs: int = api.ACTION_KIND_UNSPECIFIED
    expires_ms: int = 0

    def waits(self, request_id="", needs=api.ACTION_KIND_UNSPECIFIED, expires_ms=0):
        self.request_id, self.needs, self.expires_ms = request_id, needs, expires_ms


@dataclass
class LogModel:
    seq: int = 0
    # By seq: the turn that each is bound to, if any.
    waiting: dict[int, str] = field(default_factory=dict)
    # The seqs of the steers that clients have sent.
    steers: set[int] = field(default_factory=set)
    queue: list[str] = field(default_factory=list)
    # Requests that wait for Start, by seq.
    unreleased: dict[int, str] = field(default_factory=dict)
    turn_id: str = ""
    status: int = ev.TURN_STATUS_UNSPECIFIED
    run_id: str = ""
    epoch: int = 0
    in_step: bool = False
    shown: set[str] = field(default_factory=set)
    # Those that have no result.
    calls: dict[str, Call] = field(default_factory=dict)
    # Those whose outcome the model has not been given.
    parked: dict[str, Call] = field(default_factory=dict)
    closed: dict[str, int] = field(default_factory=dict)
    ended: dict[str, int] = field(default_factory=dict)
    parent: ev.ParentLinked | None = None
    # By call: the steps that each open child has reported.
    children: dict[str, int] = field(default_factory=dict)
    # The current turn's, with its children's.
    steps: int = 0
    budget: ev.Budget = field(default_factory=ev.Budget)
    # Unless the goal has ended: how many more rounds it may have.
    rounds_left: int | None = None
    rounds: set[str] = field(default_factory=set)
    # By id: every timer that was set, and those of them that wait.
    all_timers: dict[str, ev.TimerSet] = field(default_factory=dict)
    timers: dict[str, ev.TimerSet] = field(default_factory=dict)

    def copy(self):
        twin = LogModel(**{name: copy.copy(value) for name, value in vars(self).items()})
        twin.calls = {call_id: copy.copy(call) for call_id, call in self.calls.items()}
        twin.parked = {call_id: copy.copy(call) for call_id, call in self.parked.items()}
        return twin

    @property
    def unanswered(self):
        return {call.request_id: call for call in self.parked.values() if call.request_id} | self.pending

    @property
    def pending(self):
        return {call.request_id: call for call in self.calls.values() if call.request_id}

    @property
    def timers_in_order(self):
        return sorted(self.timers.values(), key=due_ms)

    @property
    def unstarted_timers(self):
        return {
            i: each for i, each in self.all_timers.items() if i in self.timers or each.turn_id in self.queue
        }

    @property
    def tools_running(self):
        return any(call.running for call in self.calls.values())

    @property
    def is_out_of_steps(self):
        return self.budget.turn.HasField("steps") and self.steps >= self.budget.turn.steps

    def may_call(self, tool):
        return self.parent is None or tool in self.parent.tools

    def record(self, event):
        assert event.seq == self.seq + 1
        self.seq = event.seq
        kind = event.WhichOneof("body")
        if kind in OF_A_RUN:
            assert self.run_id and (event.turn_id, event.run_id) == (self.turn_id, self.run_id), kind
        getattr(self, f"_{kind}")(getattr(event, kind), event)

    def refusal_for(self, command, now_ms):
        """The rules for commands: the reason that a client must be given, or None."""
        match command:
            case api.SubmitRequest() | api.ResumeRequest() | api.SetGoalRequest() if self.parent:
                return errors.REFUSAL_REASON_WRONG_STATUS
            case api.SubmitRequest() if command.HasField("after") or command.HasField("at"):
                count = sum(not each.input.trigger.by_agent for each in self.unstarted_timers.values())
                return errors.REFUSAL_REASON_INBOX_FULL if count >= MAX_TIMERS else None
            case api.CancelTimerRequest():
                return (
                    None if command.timer_id in self.unstarted_timers else errors.REFUSAL_REASON_UNKNOWN_INPUT
                )
            case api.RemoveInputRequest():
                return None if command.input_seq in self.waiting else errors.REFUSAL_REASON_UNKNOWN_INPUT
            case EditInputRequest():
                theirs = command.input_seq in self.waiting and not command.original.plugin
                theirs = theirs and not command.original.HasField("trigger")
                return None if theirs else errors.REFUSAL_REASON_UNKNOWN_INPUT
            case api.SteerRequest():
                return self._unless_status(command.turn_id, ev.TURN_STATUS_RUNNING)
            case api.InterruptRequest():
                stale = errors.REFUSAL_REASON_STALE_RUN if command.run_id not in ("", self.run_id) else None
                also = [ev.TURN_STATUS_SUSPENDED] if self.children and not self.parent else []
                return self._unless_status(command.turn_id, ev.TURN_STATUS_RUNNING, *also) or stale
            case api.ResumeRequest():
                pending = errors.REFUSAL_REASON_ACTIONS_PENDING if self.pending else None
                return self._unless_status(command.turn_id, *HELD[1:]) or pending
            case api.CancelRequest():
                live = (ev.TURN_STATUS_QUEUED, ev.TURN_STATUS_RUNNING, *HELD)
                return self._unless_status(command.turn_id, *live)
            case api.RespondRequest():
                kind = api.ACTION_KIND_APPROVAL if command.HasField("approved") else api.ACTION_KIND_EXTERNAL
                return self._unless_pending(command.request_id, kind, now_ms)
            case api.ReconcileRequest():
                return self._unless_pending(command.request_id, api.ACTION_KIND_RECONCILE, now_ms)
        return None

    def _unless_status(self, turn_id, *allowed):
        to_come = [*self.queue, *(timer.turn_id for timer in self.timers.values())]
        if turn_id not in to_come and not (turn_id and turn_id == self.turn_id):
            return errors.REFUSAL_REASON_UNKNOWN_TURN
        status = ev.TURN_STATUS_QUEUED if turn_id in to_come else self.status
        return None if status in allowed else errors.REFUSAL_REASON_WRONG_STATUS

    def _unless_pending(self, request_id, kind, now_ms):
        call = self.unanswered.get(request_id)
        if call is None or 0 < call.expires_ms <= now_ms:
            return errors.REFUSAL_REASON_UNKNOWN_REQUEST
        return None if call.needs == kind else errors.REFUSAL_REASON_WRONG_ANSWER

    def _inbox_spliced(self, splice, event):
        if old := splice.replaced_seq:
            assert self.waiting.pop(old) == event.turn_id, "an edit moved an input to another turn"
            self.waiting[event.seq] = event.turn_id
            if old in self.steers:
                self.steers.add(event.seq)
            if old in self.unreleased:
                self.unreleased[event.seq] = self.unreleased.pop(old)
        elif splice.HasField("accepted"):
            if splice.accepted.goal_round:
                assert self.rounds_left and not (self.turn_id or self.queue), "a round that was not due"
                assert not self.parked, "a round while a call is parked"
                self.rounds_left -= 1
                self.rounds.add(event.turn_id)
            if splice.accepted.trigger.timer_id:
                self._check_firing(splice.accepted, event)
            self.waiting[event.seq] = event.turn_id
            if splice.accepted.kind == ev.INPUT_KIND_REQUEST:
                self.queue.append(event.turn_id)
                self.queue.sort(key=self.rounds.__contains__)
            if splice.accepted.kind == ev.INPUT_KIND_STEER and not splice.accepted.plugin:
                self.steers.add(event.seq)
            if splice.accepted.approval.call_id in self.parked:
                assert splice.accepted.plugin, "it would pass for the user's words"
                self.parked[splice.accepted.approval.call_id].later_turn_id = event.turn_id
                if not event.turn_id:
                    assert not self.parked.pop(splice.accepted.approval.call_id).may_run
            if splice.accepted.manual:
                self.unreleased[event.seq] = event.turn_id
        for seq in splice.discarded_seqs:
            assert splice.reason
            del self.waiting[seq]
            self.unreleased.pop(seq, None)
        for seq in splice.released_seqs:
            del self.unreleased[seq]

    def _timer_set(self, timer, event):
        timer_id = timer.input.trigger.timer_id
        assert timer_id not in self.all_timers, "a timer was set twice"
        assert due_ms(timer) >= event.time.ToMilliseconds()
        self.all_timers[timer_id] = self.timers[timer_id] = timer

    def _check_firing(self, request, event):
        assert request.trigger.timer_id in self.timers, "it has fired already, or was cancelled"
        first = self.timers_in_order[0]
        assert event.turn_id == first.turn_id, "a timer overtook an earlier one"
        assert event.time.ToMilliseconds() >= due_ms(first), "a timer fired early"
        assert (request.text, request.trigger) == (first.input.text, first.input.trigger)

    def _timer_end(self, end, _):
        assert self.timers.pop(end.timer_id).turn_id == end.turn_id
        assert self.queue.count(end.turn_id) == end.fired
        if not end.fired:
            self.ended[end.turn_id] = ev.TURN_STATUS_CANCELLED

    def _user_message(self, message, _):
        assert self.in_step
        assert self.waiting.pop(message.input_seq) in ("", self.turn_id)
        self.parked = {
            call_id: call
            for call_id, call in self.parked.items()
            if call.approved or call.later_turn_id != self.turn_id
        }

    def _turn_start(self, _, event):
        assert not self.turn_id, "two turns at once"
        assert event.turn_id == self.queue.pop(0), "a turn jumped the queue"
        assert event.turn_id not in self.unreleased.values()
        self.turn_id, self.status, self.steps = event.turn_id, ev.TURN_STATUS_RUNNING, 0

    def _turn_hold(self, hold, _):
        stops_children = self.children and hold.source == ev.STOP_SOURCE_USER
        assert self.status == ev.TURN_STATUS_RUNNING or (self.status == HELD[0] and stops_children)
        assert not self.run_id
        assert hold.status in HELD
        self.status = hold.status

    def _turn_resume(self, *_):
        assert self.status in HELD and not self.pending
        self.status = ev.TURN_STATUS_RUNNING

    def _turn_end(self, end, event):
        assert event.turn_id not in self.waiting.values(), "the turn ended and left its input behind"
        self.ended[event.turn_id] = end.status
        if event.turn_id == self.turn_id:
            assert not (self.run_id or self.in_step or self.calls)
            self.turn_id, self.status = "", ev.TURN_STATUS_UNSPECIFIED
        else:
            assert end.status == ev.TURN_STATUS_CANCELLED
            self.queue.remove(event.turn_id)

    def _run_start(self, start, event):
        assert self.status == ev.TURN_STATUS_RUNNING and event.turn_id == self.turn_id
        assert not (self.run_id or self.pending or self.tools_running)
        assert start.epoch > self.epoch
        self.run_id, self.epoch = event.run_id, start.epoch

    def _run_end(self, *_):
        self.run_id = ""

    def _step_start(self, *_):
        assert not self.in_step and not self.calls
        assert not self.is_out_of_steps, "a step past the budget"
        self.steps += 1
        self.in_step = True

    def _step_end(self, *_):
        assert self.in_step and not self.calls, "a step ended with a call that has no result"
        self.in_step = False

    def _request_header(self, header, _):
        if not header.tools_seq:
            self.shown = {tool.name for tool in header.tools}

    def _assistant_chunk(self, *_):
        assert self.in_step and not self.calls
        assert all(call.later_turn_id != self.turn_id for call in self.parked.values()), (
            "an approval is unused"
        )

    _assistant_message = _llm_retry = _judge_progress = _llm_request = _llm_answer = _assistant_chunk

    def _judge_decision(self, decision, event):
        assert event.ignorable
        if decision.gate in (ev.GATE_ACTION, ev.GATE_PARAMETER):
            assert self.in_step and not self.calls

    def _tool_call(self, call, event):
        assert self.in_step and call.call_id not in self.calls and call.call_id not in self.closed
        self.calls[call.call_id] = Call(call.name, call.yields_to_steers, call.arguments, event.turn_id)
        if call.parked_call_id:
            parked = self.parked.pop(call.parked_call_id)
            assert parked.approved and parked.later_turn_id == self.turn_id
            assert (call.call_id, call.name, call.arguments) == (
                parked.later_call_id,
                parked.name,
                parked.arguments,
            )
            self.calls[call.call_id].approved = True

    def _approval_asked(self, asked, _):
        call = self.calls[asked.call_id]
        assert not call.request_id and call.may_run
        assert call.approved == ("cannot run" in asked.reason), "asked again"
        if asked.background:
            twins = [
                each
                for each in self.parked.values()
                if (each.name, each.arguments) == (call.name, call.arguments)
            ]
            assert call.approved or not twins, "one wish is parked twice"
            assert not self.parent and not call.dispatch
            self.parked[asked.call_id] = copy.copy(call)
            call.may_run = False
            call = self.parked[asked.call_id]
            call.later_call_id = asked.later_call_id
        call.approved = False
        call.waits(asked.request_id, api.ACTION_KIND_APPROVAL, asked.expire_time.ToMilliseconds())

    def _approval_decided(self, decided, event):
        call = self.parked.get(decided.call_id) or self.calls[decided.call_id]
        assert event.turn_id == call.turn_id
        taken_back = decided.outcome in (ev.APPROVAL_OUTCOME_WITHDRAWN, ev.APPROVAL_OUTCOME_CANCELLED)
        if taken_back and decided.call_id in self.parked:
            assert self.parked.pop(decided.call_id).may_run, "a denial was overwritten"
            return
        assert (call.request_id, call.needs) == (decided.request_id, api.ACTION_KIND_APPROVAL)
        call.approved = call.may_run = decided.outcome == ev.APPROVAL_OUTCOME_ALLOWED
        if decided.arguments:
            assert call.approved and json.loads(decided.arguments) != json.loads(call.arguments), "no edit"
            call.arguments = decided.arguments
        call.waits()

    def _tool_dispatch(self, dispatch, _):
        call = self.calls[dispatch.call_id]
        assert call.name in self.shown, "dispatched a tool that the request did not show"
        assert self.may_call(call.name), "dispatched a tool outside the mask"
        assert call.approved or call.name not in NEEDS_APPROVAL, "dispatched without its approval"
        assert call.may_run and not call.request_id, "dispatched again"
        if call.yields and not call.dispatch:
            assert self.steers.isdisjoint(self.waiting), "dispatched ahead of a steer"
        call.may_run, call.dispatch, call.running = False, dispatch, not dispatch.request_id
        if dispatch.request_id:
            call.waits(dispatch.request_id, api.ACTION_KIND_EXTERNAL)

    def _tool_lost(self, lost, _):
        call = self.calls[lost.call_id]
        assert call.running
        assert bool(lost.request_id) != call.dispatch.repeatable
        call.running, call.may_run = False, call.dispatch.repeatable
        if lost.request_id:
            call.waits(lost.request_id, api.ACTION_KIND_RECONCILE)

    def _tool_reconciled(self, reconciled, _):
        call = self.calls[reconciled.call_id]
        assert (call.request_id, call.needs) == (reconciled.request_id, api.ACTION_KIND_RECONCILE)
        call.may_run, call.void = reconciled.run_again, call.dispatch if reconciled.run_again else None
        call.waits()

    def _tool_result(self, result, _):
        assert result.call_id in self.calls, "a second result"
        assert result.call_id not in self.children, "its child was left open"
        call = self.calls.pop(result.call_id)
        assert call.needs != api.ACTION_KIND_APPROVAL, "its approval was left open"
        if result.status == ev.RESULT_STATUS_NOT_STARTED:
            assert call.may_run or call.dispatch in (None, call.void), "a body that may have run is denied"
        self.closed[result.call_id] = result.status

    def _parent_linked(self, link, event):
        assert event.seq == 1
        self.parent = link

    def _child_start(self, start, _):
        call = self.calls[start.call_id]
        assert call.running and start.call_id not in self.children, "a second child"
        call.running, self.children[start.call_id] = False, 0

    def _child_report(self, report, _):
        assert report.spent.steps >= self.children[report.call_id], "an older report took a newer one's place"
        self.steps += report.spent.steps - self.children[report.call_id]
        self.children[report.call_id] = report.spent.steps

    def _child_end(self, end, event):
        self._child_report(end, event)
        del self.children[end.call_id]

    def _child_late(self, late, event):
        assert event.ignorable
        if event.turn_id == self.turn_id:
            self.steps += late.spent.steps

    def _budget_set(self, budget, _):
        self.budget = budget

    def _goal_set(self, goal, _):
        self.rounds_left = goal.max_rounds

    def _goal_end(self, *_):
        assert self.rounds_left is not None
        self.rounds_left = None

    def _tool_late(self, result, _):
        assert self.closed[result.call_id] == ev.RESULT_STATUS_UNKNOWN
        self.closed[result.call_id] = result.status
