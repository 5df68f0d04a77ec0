"""A runner and a tools service for a World. Like the real ones, they know only the log and their replies."""

import hashlib

from pilothouse._log.approvals import arguments_key
from pilothouse.model import AssistantReply
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_runner.providers import request_body
from tests.session.core.log_model import NEEDS_APPROVAL
from tests.support.model_rules import assert_valid_request

# `glance` is a quick read, `ask` is external, and `hidden` is in no request.
SHOWN = ("glance", "read", "peek", "write", "pay", "ask")
# It starts a child.
SPAWN = "spawn"
REPEATABLE = {"glance", "read", "peek"}
# As a decision agent's calls do.
YIELDING = {"peek", "write"}
APPROVAL_TTL_MS = 25_000
_CHILD = ev.ChildStart(
    agent="assistant",
    input=ev.Input(text="Help."),
    tools=[SPAWN, *(name for name in SHOWN if name != "read")],
)


class FakeWorkers:
    def __init__(self, world):
        self.world = world
        # Every write so far, for sending again.
        self.sent = []
        # The dispatches whose tools have started and not reported, by attempt.
        self.running_tools = {}
        self._epoch = 0
        self._appends = 0
        self._tried = set()

    def work(self, calls=()):
        """Sends the run's next write. The model would answer with `calls`."""
        if self.world.history.run_id:
            self.send(self.plan(calls))

    def work_until(self, reached, calls=()):
        for _ in range(50):
            if reached():
                return
            self.work(calls)
        raise AssertionError("the run does not get there")

    def send(self, command):
        self.sent.append(command)
        reply = self.world.send(command)
        if isinstance(command, wk.Dispatch) and getattr(reply, "verdict", None) == wk.VERDICT_RUN:
            self.running_tools[command.dispatch.attempt_id] = command
        return reply

    def append(self, *events, **then):
        self._join_run()
        self._appends += 1
        return wk.Append(epoch=self._epoch, number=self._appends, events=events, **then)

    def end_run(self, outcome, **details):
        return self.send(self.append(end_run=wk.EndRun(outcome=outcome, **details)))

    def withdraw(self, call_id):
        withdrawn = ev.ApprovalDecided(call_id=call_id, outcome=ev.APPROVAL_OUTCOME_WITHDRAWN)
        return self.send(self.append(ev.Event(approval_decided=withdrawn)))

    def cannot_run(self, call_id):
        """The tools service has refused an approved call."""
        command = self.append(
            ev.Event(approval_asked=ev.ApprovalAsked(call_id=call_id, reason="It is gone."))
        )
        self._tried.add(call_id)
        return self.send(command)

    def plan(self, calls=()):
        self._join_run()
        history = self.world.history
        step = history.step
        if step is None:
            return self._between_steps()
        if step.answer is None:
            return self._answer(calls)
        if not step.open_calls:
            return self.append(ev.Event(step_end=ev.StepEnd()))
        if call := next((call for call in step.open_calls if call.call_id not in self._tried), None):
            self._tried.add(call.call_id)
            return self._execute(call)
        for attempt_id, claim in self.running_tools.items():
            if claim.epoch == self._epoch:
                del self.running_tools[attempt_id]
                return self.append(ev.Event(tool_result=result(claim.dispatch.call_id)))
        return self.append(end_run=wk.EndRun(outcome=ev.RUN_OUTCOME_WAITING))

    def _join_run(self):
        if self._epoch != self.world.model.epoch:
            self._epoch, self._appends, self._tried = self.world.model.epoch, 0, set()

    def _between_steps(self):
        history = self.world.history
        inputs = history.next_step_inputs()
        answered = history.messages and isinstance(history.messages[-1], AssistantReply)
        if answered and all(item.kind == ev.INPUT_KIND_INJECT for item in inputs.values()):
            return self.append(end_run=wk.EndRun(outcome=ev.RUN_OUTCOME_COMPLETED))
        header = None if history.header_in_run else self._header()
        begin = wk.BeginStep(claimed_seqs=inputs, header=header)
        if parked := history.parked_call_in(inputs.values()):
            begin.approved_arguments = parked.call.arguments
        return self.append(begin_step=begin)

    def _header(self):
        header = ev.RequestHeader(model="main", provider_model="scripted")
        header.tools_seq = self.world.history.header.tools_seq
        if not header.tools_seq:
            header.tools.extend(
                ev.ToolSchema(name=name, parameters=b'{"type":"object"}') for name in (*SHOWN, SPAWN)
            )
        return header

    def _answer(self, calls):
        history = self.world.history
        if not history.header_in_run:
            return self.append(ev.Event(request_header=self._header()))
        if not history.step.chunks:
            assert_valid_request(request_body(history.request()))
            apart = [ev.Event(judge_progress={}), ev.Event(llm_request={}), ev.Event(llm_answer={})]
            return self.append(
                *apart, ev.Event(assistant_chunk=ev.AssistantChunk(text="Let me ", reasoning="Hm."))
            )
        made = [
            ev.ToolCall(
                call_id=self.world.mint("call"),
                name=name,
                arguments=b'{"n":%d}' % (history.seq % 3) if self.world.background else b"{}",
                provider_id="reused",
                yields_to_steers=name in YIELDING,
            )
            for name in calls
        ]
        message = ev.AssistantMessage(text="Let me see.", usage=ev.Usage(input_tokens=3))
        return self.append(ev.Event(assistant_message=message), *(ev.Event(tool_call=call) for call in made))

    def _execute(self, call):
        claim = self.claim(call)
        if call.name == "hidden" or not self.world.model.may_call(call.name):
            assert self.send(claim).verdict == wk.VERDICT_NOT_VISIBLE
            return self.append(ev.Event(tool_result=result(call.call_id, ev.RESULT_STATUS_NOT_VISIBLE)))
        if call.name == "glance":
            # The result may come in a later append than the dispatch.
            self.running_tools[claim.dispatch.attempt_id] = claim
            return self.append(ev.Event(tool_dispatch=claim.dispatch))
        return claim

    def claim(self, call):
        return wk.Dispatch(
            epoch=self._epoch,
            agent="assistant",
            name=call.name,
            arguments_hash=hashlib.sha256(call.arguments).hexdigest(),
            dispatch=ev.ToolDispatch(
                call_id=call.call_id,
                attempt_id=self.world.mint("att"),
                worker_id="tools-1",
                repeatable=call.name in REPEATABLE,
            ),
            approval_reason="policy" if call.name in NEEDS_APPROVAL else "",
            approval_ttl_ms=APPROVAL_TTL_MS if call.name == "peek" else 0,
            background=self.world.background,
            arguments_key=arguments_key(call.arguments) if call.name in NEEDS_APPROVAL else "",
            external=call.name == "ask",
            child=_CHILD if call.name == SPAWN else None,
        )


def result(call_id="", status=ev.RESULT_STATUS_OK):
    return ev.ToolResult(call_id=call_id, status=status, text="Done.")
