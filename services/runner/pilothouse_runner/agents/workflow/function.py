"""A workflow's function: its input and its answer, and the executions of it that a runner keeps."""

import inspect
import json
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pilothouse._common.answers import problem_in
from pilothouse._common.clock import now_ms
from pilothouse._common.text import compact_json, storable
from pilothouse._log.awaits import Awaits, Outcome
from pilothouse._log.history import History
from pilothouse._workflows import Flow
from pilothouse._workflows.results import from_text
from pilothouse.config import Config
from pilothouse.config._code import Callback
from pilothouse.plugin import StepContext
from pilothouse.tools._json import to_json_data
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.workflow.execution import Execution
from pilothouse_runner.agents.workflow.failures import both_paths
from pilothouse_runner.stopping import RunStopped
from pilothouse_runner.user_code import UserFunction, own_copy


@dataclass(frozen=True, slots=True)
class _Kept:
    execution: Execution
    revision: int
    # Abandons the execution, at the latest when the runner forgets the turn's history.
    abandon: Callable[[], object]


class WorkflowFunction:
    """One agent's, which all its runs share.

    An execution is kept for as long as the runner caches its session's history. A run after a wait then
    reads only the new records, where it would otherwise run the function from its start.
    """

    def __init__(self, config: Config, name: str) -> None:
        agent = config.agents[name]
        assert agent.code.workflow is not None
        self._config = config
        self._code = agent.code.workflow
        self._output_type = agent.code.output_type
        self._child_tools = frozenset(agent.calling_tools)
        # Code that blocks or never awaits then holds up no other turn.
        self._thread = UserFunction(f"agents.{name}", "workflow", Callback(_call, None), agent.hook_timeout)
        # The time limit is for the code between two awaits, and not for all of it after a restart.
        self._read_seconds = agent.hook_timeout / 100
        self._kept: weakref.WeakKeyDictionary[Awaits, _Kept] = weakref.WeakKeyDictionary()
        self.source_file = getattr(
            inspect.unwrap(self._code.function), "__code__", _call.__code__
        ).co_filename

    async def input_problem(self, context: StepContext, request: ev.Input) -> str:
        """Why the function cannot take this request, if it cannot."""
        try:
            if self._code.input_type:
                await self._thread.call(context, lambda: self._input(request), passing=(ValueError,))
        except ValueError as error:
            return problem_in(error)
        return ""

    async def advance(self, context: StepContext, request: ev.Input, awaits: Awaits) -> Execution:
        """Its execution for the turn, which has read every record unless it has a mismatch."""
        if (kept := self._kept.get(awaits)) and kept.revision != awaits.revision:
            self.forget(awaits)
        try:
            execution = self._kept[awaits].execution if awaits in self._kept else None
            execution = execution or await self._start(context, request, awaits)
            while not execution.mismatch and (records := awaits.records[execution.position :]):
                await self._read(context, execution, records)
        except BaseException:
            # Its thread may still be running.
            self.forget(awaits)
            raise
        return execution

    async def _start(self, context: StepContext, request: ev.Input, awaits: Awaits) -> Execution:
        execution = Execution(awaits.start_ms, self._child_tools)
        self._kept[awaits] = _Kept(execution, awaits.revision, weakref.finalize(awaits, execution.abandon))
        flow, wall_ms = Flow(execution, self._config, own_copy(context), request), now_ms()

        async def run() -> str:
            given = [self._input(request)] if self._code.takes_input else []
            return self._answer(await self._code.function(flow, *given))

        await self._thread.call(context, lambda: execution.start(run, wall_ms))
        return execution

    async def _read(
        self, context: StepContext, execution: Execution, records: Sequence[ev.ToolCall | Outcome]
    ) -> None:
        wall_ms = now_ms()
        if any(isinstance(record, Outcome) for record in records):
            await self._thread.call(context, lambda: execution.read(records, wall_ms, self._read_seconds))
        else:
            execution.read(records, wall_ms)

    async def divergence(self, context: StepContext, history: History) -> str:
        """For a deploy's check: why the function could not take up the history's turn, if it could not."""
        if not (history.awaits and history.awaits.records):
            return ""
        try:
            execution = await self.advance(context, history.asked[0], history.awaits)
            if not execution.mismatch:
                return ""
            paths = both_paths(execution.mismatch, execution.error, self.source_file)
            return f"the workflow {context.agent} would take another path: {paths}"
        except RunStopped as stop:
            return stop.end.failure.message or stop.end.reason
        finally:
            self.forget(history.awaits)

    def forget(self, awaits: Awaits) -> None:
        if kept := self._kept.pop(awaits, None):
            kept.abandon()

    def close(self) -> None:
        for awaits in list(self._kept):
            self.forget(awaits)

    def _input(self, request: ev.Input) -> object:
        adapter = self._code.input_type
        if not request.request:
            return from_text(adapter, request.text) if adapter else request.text
        if adapter:
            return adapter.validate_json(request.request)
        return request.request.decode() if self._code.wants_text else json.loads(request.request)

    def _answer(self, value: object) -> str:
        if adapter := self._output_type:
            return adapter.dump_json(adapter.validate_python(value), by_alias=True, round_trip=True).decode()
        if value is None or isinstance(value, str):
            return storable(value or "")
        return storable(compact_json(to_json_data(value)))


def _call(function: Callable[[], Any]) -> Any:
    return function()
