"""Takes a workflow's steps. A step begins with what the function awaits, and ends when no call is open.

The function goes on as each call ends, so what it awaits next joins the step if other calls are still open.
"""

import asyncio
import functools
from collections.abc import Sequence

from pilothouse._common.clock import now_ms
from pilothouse._common.ids import mint
from pilothouse._common.limits import KIB, MAX_ANSWER_BYTES
from pilothouse._common.redaction import redact
from pilothouse._common.text import byte_length, compact_json
from pilothouse._log.awaits import DECIDE, SLEEP, WAIT_FOR_INPUT, Awaits
from pilothouse.plugin import StepContext
from pilothouse.provider import Completion
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.base import (
    MAX_PARALLEL_CALLS,
    Agent,
    AgentFactory,
    CallRunner,
    Resources,
    RunContext,
    header_if_changed,
)
from pilothouse_runner.agents.workflow import builtin_calls
from pilothouse_runner.agents.workflow.execution import Execution
from pilothouse_runner.agents.workflow.failures import failure_of, workflow_failed
from pilothouse_runner.agents.workflow.function import WorkflowFunction
from pilothouse_runner.plugins.builtin import answer_schema
from pilothouse_runner.stopping import RunStopped, failed, kind_changed, stopped

# While a tool runs, how often the run looks for a timer, an answer or a child that has ended meanwhile.
_POLL_SECONDS = 0.2


class WorkflowAgent(Agent):
    def __init__(self, run: RunContext, function: WorkflowFunction) -> None:
        super().__init__(run)
        self._function = function
        self._name = run.assignment.agent
        self._history = run.history
        self._journal = run.journal
        self._execution: Execution | None = None
        # What this run has started, each call with the seq that made it ready, and what it has withdrawn.
        self._started: set[tuple[str, int]] = set()
        self._withdrawn: set[str] = set()

    @classmethod
    def prepare(cls, resources: Resources, name: str) -> AgentFactory:
        function = WorkflowFunction(resources.config, name)
        resources.on_stop.callback(function.close)
        return functools.partial(cls, function=function)

    async def plan(self, context: StepContext, inputs: Sequence[ev.Input]) -> ev.RequestHeader | None:
        run = self.run
        request = next((item for item in inputs if item.kind == ev.INPUT_KIND_REQUEST), None)
        if request and request.HasField("approval"):
            # Its text is a note for a model about a parked call, and no request for the function.
            raise kind_changed(self._name, was_workflow=False)
        if request and (problem := await self._function.input_problem(context, request)):
            raise stopped(
                ev.RUN_OUTCOME_REJECTED,
                f"the request is not what the workflow {self._name} takes: {problem}; "
                "send JSON that fits its input",
            )
        tools = [*(tool.schema for tool in (await run.own_tools()).values()), *builtin_calls.SCHEMAS]
        schema = answer_schema(run.config, [*self._history.asked, *inputs])
        return header_if_changed(
            self._history, ev.RequestHeader(answer_schema=schema, is_workflow=True), "", tools
        )

    async def step(self, context: StepContext) -> Completion:
        execution = await self._advance(context)
        if execution.mismatch or execution.error:
            raise self._failure(execution)
        if calls := self._new_calls(execution):
            return Completion(ev.AssistantMessage(), calls)
        answer, names = execution.answer, execution.never_awaited
        self._function.forget(self._awaits)
        if answer is None:
            raise workflow_failed(self._name, "waits for something that none of the flow's calls will bring")
        if names:
            raise workflow_failed(
                self._name, f"never awaited its call to {names[0]}", "add await, then resume"
            )
        return Completion(ev.AssistantMessage(text=await self._checked(redact(answer), context)))

    async def run_calls(self, context: StepContext, runner: CallRunner) -> bool:
        """It starts each call as soon as it is ready, but only after the function has asked for it again."""
        awaits, running = self._awaits, set[asyncio.Task[bool]]()
        if not self._history.header_in_run and (header := await self.plan(context, ())) and header.tools:
            # A deploy has changed the tools since the step began.
            self._journal.add(request_header=header)
            await self._journal.commit()
        try:
            while True:
                execution = await self._advance(context)
                is_failed = bool(execution.mismatch or execution.error)
                if awaits.open and not (is_failed or runner.is_draining):
                    if await self._update_calls(execution):
                        continue
                    ready = self._take_ready(MAX_PARALLEL_CALLS - len(running))
                    if len(ready) == len(awaits.open) == 1 and not running and not self._new_calls(execution):
                        # Its result then shares a commit with the start of the next step.
                        return await runner.run_one(ready[0])
                    running.update(asyncio.create_task(runner.run_one(call)) for call in ready)
                if not running:
                    break
                await self._wait_for_one(running)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        if is_failed:
            raise self._failure(execution)
        if awaits.open and self._is_at_step_limit and self._new_calls(execution):
            raise self.run.step_limit_failure()
        return not awaits.open

    async def answer_call(
        self, context: StepContext, call: ev.ToolCall
    ) -> ev.ToolResult | ev.ToolDispatch | None:
        if call.name == DECIDE:
            decide = self.run.resources.judge.decider(context.tenant, context.session_id)
            return await builtin_calls.judge(decide, call, self.run.config.hook_timeout)
        if call.name in (SLEEP, WAIT_FOR_INPUT):
            return builtin_calls.wait_for(call, self._waited_ms(call.call_id))
        return None

    def _waited_ms(self, call_id: str) -> int:
        """Since the function first asked for the call, which may have been on another runner."""
        request = self._execution.logged.get(call_id) if self._execution else None
        if request is None or call_id not in self._awaits.open:
            return 0
        return max(now_ms() - request.made_ms, self._awaits.queued_ms(call_id, request.position))

    @property
    def _awaits(self) -> Awaits:
        assert self._history.awaits is not None
        return self._history.awaits

    async def _advance(self, context: StepContext) -> Execution:
        self._execution = await self._function.advance(context, self._history.asked[0], self._awaits)
        return self._execution

    def _failure(self, execution: Execution) -> RunStopped:
        failure = failure_of(self._name, self._function.source_file, execution, self._awaits)
        self._function.forget(self._awaits)
        return failure

    @property
    def _is_at_step_limit(self) -> bool:
        return self._history.steps_toward_limit >= self.run.config.max_steps

    def _new_calls(self, execution: Execution) -> list[ev.ToolCall]:
        """For the function's requests that are not in the log, as many as fit the step and one commit."""
        calls, size = list[ev.ToolCall](), 0
        for request in execution.unlogged(len(self._awaits.open), self.run.config.max_children):
            if (size := size + len(request.arguments)) > MAX_ANSWER_BYTES:
                break
            calls.append(
                ev.ToolCall(
                    call_id=mint("call"),
                    name=request.name,
                    arguments=request.arguments,
                    await_number=request.number,
                )
            )
        return calls

    async def _update_calls(self, execution: Execution) -> bool:
        """Withdraws the calls that the function cancelled, and adds its new ones. True if the log grew."""
        seq = self._history.seq
        for call_id, request in execution.logged.items():
            if request.result.cancelled() and call_id not in self._withdrawn:
                self._withdrawn.add(call_id)
                self._journal.add(tool_result=ev.ToolResult(call_id=call_id, source=ev.STOP_SOURCE_WORKFLOW))
        # If those were all that was open, the new calls begin a step of their own.
        await self._journal.commit()
        if self._history.seq == seq:
            steps_left = max(0, self.run.config.max_steps - self._history.steps_toward_limit)
            for call in self._new_calls(execution)[:steps_left]:
                call.joins_step = True
                self._journal.add(tool_call=call)
            await self._journal.commit()
        return self._history.seq > seq

    def _take_ready(self, most: int) -> list[ev.ToolCall]:
        """A wait starts at once, however many tools are running."""
        step, taken = self._history.step, []
        assert step is not None
        for call_id, awaited in self._awaits.open.items():
            is_wait = awaited.call.name in (SLEEP, WAIT_FOR_INPUT)
            if (
                awaited.ready_seq
                and (call_id, awaited.ready_seq) not in self._started
                and (is_wait or most > 0)
            ):
                self._started.add((call_id, awaited.ready_seq))
                taken.append(step.as_run(awaited.call))
                most -= not is_wait
        return taken

    async def _wait_for_one(self, running: set[asyncio.Task[bool]]) -> None:
        others_wait = len(self._awaits.open) > len(running)
        done, _ = await asyncio.wait(
            running, timeout=_POLL_SECONDS if others_wait else None, return_when=asyncio.FIRST_COMPLETED
        )
        for task in done:
            running.remove(task)
            task.result()
        await self._journal.commit()
        if not done:
            await self._journal.refresh()

    async def _checked(self, answer: str, context: StepContext) -> str:
        if byte_length(answer) > MAX_ANSWER_BYTES:
            limit = MAX_ANSWER_BYTES // KIB
            raise workflow_failed(self._name, f"returned over {limit} KiB", "return less, then resume")
        if not self._history.header.answer_schema:
            return answer
        # Imported late, so that other runs never load the validator.
        from pilothouse._common.schemas.checking import schema_of

        schema = schema_of(self._history.header.answer_schema)
        if not (problem := await schema.misfit(answer.encode(), context.tenant)):
            return answer
        # Text is its own answer, unless a JSON string is asked for.
        if not await schema.misfit((quoted := compact_json(answer)).encode(), context.tenant):
            return quoted
        raise failed(
            ev.FAILURE_KIND_INVALID_ANSWER,
            f"what the workflow {self._name} returned does not fit the answer's schema: {problem}; "
            "fix it and resume, or cancel the turn",
        )
