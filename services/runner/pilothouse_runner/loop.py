"""The step loop, in the order that things happen: claim input, plan, answer, run the calls, repeat.

It is the same for every kind of agent. It keeps no state of its own, so a run carries on from wherever the
log says that the turn is.
"""

import asyncio
import base64
import functools
import itertools
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pilothouse._common.ids import mint
from pilothouse._common.limits import MAX_REASON_BYTES, MAX_RESULT_BYTES
from pilothouse._common.redaction import loggable, redact, withheld
from pilothouse.errors import Refused
from pilothouse.model import AssistantReply
from pilothouse.plugin import Reject, StepContext
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_CANNOT_RUN
from pilothouse.v1.tools_pb2 import Execute, ToolsReply
from pilothouse_runner.agents.base import MAX_PARALLEL_CALLS, Agent, Answered, RunContext, repeat_header
from pilothouse_runner.stopping import RunDrain, RunStopped, kind_changed, stopped
from pilothouse_runner.telemetry import step_ended
from pilothouse_runner.tools_client import Tools, waiting_for_worker


class Loop:
    def __init__(self, run: RunContext, agent: Agent, drain: RunDrain) -> None:
        self._run = run
        self._agent = agent
        self._hooks = agent.hooks
        self._drain = drain
        self._journal = run.journal
        self._history = run.history

    async def run(self) -> None:
        """Returns when the turn is complete. Any other ending is raised as RunStopped."""
        run, history = self._run, self._history
        was_workflow = history.awaits is not None
        if history.steps and was_workflow != (run.config.code.workflow is not None):
            raise kind_changed(run.assignment.agent, was_workflow=was_workflow)
        if history.step:
            needs_step = await self._finish_step(run.step_context(history.steps))
        else:
            answered = not history.steps or isinstance(history.messages[-1], AssistantReply)
            needs_step = not answered or await self._agent.has_work_left()
        while history.run_id == run.assignment.run_id:
            inputs = history.next_step_inputs()
            if seq := next((seq for seq, item in inputs.items() if item.compacts), 0):
                with self._drain.interruptible():
                    await self._agent.compact(seq, inputs[seq].text)
            elif needs_step or any(item.kind != ev.INPUT_KIND_INJECT for item in inputs.values()):
                context = run.step_context(history.steps + 1)
                if await self._begin_step(context, inputs):
                    needs_step = await self._finish_step(context)
            else:
                await self._try_to_complete()

    async def _begin_step(self, context: StepContext, claimed: Mapping[int, ev.Input]) -> bool:
        """False when more input arrived first. The step is then planned again, with that input."""
        history = self._history
        if history.steps_toward_limit >= self._run.config.max_steps:
            raise self._run.step_limit_failure()
        with self._drain.interruptible():
            added = await self._hooks.pre_step(context, list(claimed.values()))
            if isinstance(added, Reject):
                rejection = stopped(ev.RUN_OUTCOME_REJECTED, added.reason)
                rejection.end.rejected_seqs.extend(claimed)
                raise rejection
            header = await self._agent.plan(context, [*claimed.values(), *added])
        begin = wk.BeginStep(claimed_seqs=claimed, context=added, header=header)
        if history.parked and (parked := history.parked_call_in(claimed.values())) and parked.may_run:
            begin.approved_arguments = parked.call.arguments
        await self._journal.commit(begin_step=begin)
        return history.step is not None

    async def _finish_step(self, context: StepContext) -> bool:
        """Takes the open step to its end, from wherever the log says it is. True if another must follow."""
        step = self._history.step
        assert step is not None
        if step.answer is None:
            await self._get_answer(context)
        if len(step.results) < len(step.calls):
            await self._run_calls(context)
        needs_step = bool(step.calls) or await self._agent.has_work_left()
        self._journal.add(step_end=ev.StepEnd())
        step_ended()
        return needs_step

    async def _get_answer(self, context: StepContext) -> None:
        journal = self._journal
        if not self._history.header_in_run:
            # An earlier run began this step, and this one sends the same request.
            journal.add(request_header=repeat_header(self._history))
            await journal.commit()
        with self._drain.interruptible():
            completion = await self._agent.step(context)
        journal.add(assistant_message=completion.message)
        for call in completion.calls:
            call.call_id = call.call_id or mint("call")
            journal.add(tool_call=call)
        for result in completion.results if isinstance(completion, Answered) else ():
            journal.add(tool_result=result)
        if completion.calls:
            await journal.commit()

    async def _run_calls(self, context: StepContext) -> None:
        with self._drain.interruptible(after_grace=True):
            step_calls = _StepCalls(self._run, self._agent, context, self._drain)
            all_answered = await self._agent.run_calls(context, step_calls)
        if not all_answered:
            self._drain.check()
            stop = waiting_for_worker(step_calls.wait) if step_calls.wait else stopped(ev.RUN_OUTCOME_WAITING)
            stop.end.read_seq = self._history.seq
            raise stop

    async def _try_to_complete(self) -> None:
        """The session service completes the turn only if no steer is waiting."""
        steers = []
        # With no hook to wait for, even a runner that is draining completes the turn.
        if self._hooks.has("turn_stopping") and self._history.steps:
            with self._drain.interruptible():
                steers = await self._hooks.turn_stopping(self._run.step_context(self._history.steps))
        if steers:
            await self._journal.commit(steers=steers)
        else:
            await self._journal.commit(end_run=wk.EndRun(outcome=ev.RUN_OUTCOME_COMPLETED))


@dataclass(slots=True)
class _ServiceOutcome:
    """What really came of a call, whatever the hooks around it make of that."""

    result: ev.ToolResult | None = None
    dispatch: ev.ToolDispatch | None = None
    refusal: Refused | None = None


class _StepCalls:
    """The `CallRunner` of one step."""

    def __init__(self, run: RunContext, agent: Agent, context: StepContext, drain: RunDrain) -> None:
        self._run = run
        self._agent = agent
        self._hooks = agent.hooks
        self._context = context
        self._drain = drain
        # Set once a call has found no worker for its remote tool.
        self.wait: ev.ModelWait | None = None

    @functools.cached_property
    def _shown(self) -> set[str]:
        return {tool.name for tool in self._run.history.header.tools}

    @property
    def is_draining(self) -> bool:
        return self._drain.began

    async def run_one(self, call: ev.ToolCall) -> bool:
        return await self._run_one(call, call.name in await self._served(), check_only=False)

    async def _served(self) -> Tools:
        own = await self._run.own_tools()
        return {**own, **self._run.client_tools(own)}

    async def run_in_order(self) -> bool:
        """Adjacent parallel-safe calls run together, and any other alone.

        Once a call has to wait, as for an approval, the later groups are only checked. A person is then
        asked about all of them at once, and they still run in the agent's order.
        """
        step = self._run.history.step
        assert step is not None
        calls, served = step.open_calls, await self._served()
        all_answered = True
        for index, group in enumerate(_groups(calls, served)):
            if index:
                # A group's effects follow the commit of the results before it.
                await self._run.journal.commit()
            each = [self._run_one(call, call.name in served, check_only=not all_answered) for call in group]
            answered = [await each[0]] if len(each) == 1 else await _in_parallel(each)
            all_answered = all_answered and all(answered)
            if self.wait:
                break
        return all_answered

    async def _run_one(self, call: ev.ToolCall, is_served: bool, *, check_only: bool) -> bool:
        if self._drain.began:
            return False
        hooks, context, outcome = self._hooks, self._context, _ServiceOutcome()
        execute = functools.partial(self._execute, self._request(call, check_only), is_served, outcome)
        result: ev.ToolResult | None
        try:
            if rejection := await hooks.pre_execute(context, call):
                text = loggable(f"Not run: {rejection.reason}", MAX_REASON_BYTES)
                result = ev.ToolResult(call_id=call.call_id, status=ev.RESULT_STATUS_FORBIDDEN, text=text)
            else:
                result = await (execute() if check_only else hooks.execute(context, call, execute))
            if result is not None:
                result = await hooks.post_execute(context, call, result)
        except RunStopped:
            # The tool may have run, so its result is logged even though a hook stops the run here.
            result = outcome.result
            if result and hooks.check_results:
                result = withheld(result, "a plugin stopped the turn before it had passed it")
            self._log(outcome, result)
            # A refusal that came up through a hook is not that hook's fault.
            if outcome.refusal:
                raise outcome.refusal from None
            raise
        self._log(outcome, result)
        return result is not None

    def _request(self, call: ev.ToolCall, check_only: bool) -> Execute:
        context, assignment, step = self._context, self._run.assignment, self._run.history.step
        return Execute(
            session_id=context.session_id,
            epoch=assignment.epoch,
            call=call,
            hidden=call.name not in self._shown and not call.parked_call_id,
            approved=step is not None and step.is_approved(call),
            anonymous=not (assignment.user or assignment.metadata),
            check_only=check_only,
            turn_id=context.turn_id,
            step=context.step,
            tenant=context.tenant,
            run_id=context.run_id,
            has_parent=self._run.history.parent is not None,
            has_result_hooks=self._hooks.check_results,
            suspicion=assignment.suspected_calls.get(call.call_id),
        )

    async def _execute(
        self, request: Execute, is_served: bool, outcome: _ServiceOutcome
    ) -> ev.ToolResult | None:
        """None while the call waits."""
        try:
            reply = await self._send(request, is_served)
        except Refused as refused:
            if refused.reason == REFUSAL_REASON_CANNOT_RUN:
                # It stays pending, as if the approval had been refused.
                cause = loggable(refused.message, MAX_REASON_BYTES)
                self._run.journal.add(
                    approval_asked=ev.ApprovalAsked(call_id=request.call.call_id, reason=cause)
                )
                return None
            outcome.refusal = refused
            raise
        if reply.HasField("wait") and not request.check_only:
            self.wait = self.wait or reply.wait
        if reply.HasField("result"):
            outcome.result = reply.result
            _redact_result(outcome.result)
        outcome.dispatch = reply.dispatch if reply.HasField("dispatch") else None
        return outcome.result

    async def _send(self, request: Execute, is_served: bool) -> ToolsReply:
        """To the agent, for a tool that only it knows, and otherwise to the tools service."""
        call = request.call
        is_agents = not is_served or call.name in self._agent.reserved_tools
        if is_agents and not (request.hidden or request.approved):
            if request.check_only:
                return ToolsReply()
            match await self._agent.answer_call(self._context, call):
                case ev.ToolResult() as result:
                    result.call_id = call.call_id
                    return ToolsReply(result=result)
                case ev.ToolDispatch() as wait:
                    self._run.journal.add(tool_dispatch=wait)
                    return ToolsReply()
            # The tool has gone since the request showed it. The tools service says so in the result.
        return await self._run.resources.tools.execute(self._context.agent, request)

    def _log(self, outcome: _ServiceOutcome, result: ev.ToolResult | None) -> None:
        if result is None:
            return
        # Never ahead of its result: alone in the log, a dispatch stands for a tool that stopped reporting.
        if outcome.dispatch:
            self._run.journal.add(tool_dispatch=outcome.dispatch)
        self._run.journal.add(tool_result=result)


def _groups(calls: Sequence[ev.ToolCall], tools: Tools) -> Iterator[list[ev.ToolCall]]:
    for parallel, group in itertools.groupby(
        calls, lambda c: c.name in tools and tools[c.name].parallel_safe
    ):
        if parallel:
            yield list(group)
        else:
            yield from ([call] for call in group)


async def _in_parallel(calls: Sequence[Coroutine[Any, Any, bool]]) -> list[bool]:
    slots = asyncio.Semaphore(MAX_PARALLEL_CALLS)

    async def in_a_slot(call: Coroutine[Any, Any, bool]) -> bool:
        async with slots:
            return await call

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(in_a_slot(call)) for call in calls]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        for call in calls:
            call.close()
    return [task.result() for task in tasks]


def _redact_result(result: ev.ToolResult) -> None:
    """The tools service may not know the models' keys, so it cannot hide them."""
    if (text := redact(result.text)) != result.text:
        result.text, result.redacted = loggable(text, MAX_RESULT_BYTES), True
    if redact(structured := result.structured.decode()) != structured:
        # The text repeats it.
        result.structured, result.redacted = b"", True
    for attachment in result.attachments:
        attachment.uri, attachment.name = redact(attachment.uri), redact(attachment.name)
        if redact(content := base64.b64decode(attachment.data).decode(errors="replace")) != content:
            attachment.data = ""
