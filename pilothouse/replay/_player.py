"""Plays one recorded session into the scratch runtime, as its client and its approvers once did.

A turn that cannot be replayed to its end leaves a history that never was. The next one then starts from a
fork of the recorded log, so that every turn gets a comparison.
"""

import asyncio
import contextlib
import io
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from pilothouse._log.awaits import SLEEP
from pilothouse._log.events import FINAL, HELD
from pilothouse.client import AsyncClient
from pilothouse.errors import PilothouseError, Refused
from pilothouse.replay import _matching
from pilothouse.replay._comparing import Played, Stop
from pilothouse.replay._matching import Keys, Matcher
from pilothouse.replay._sources import Recording, read_descendants
from pilothouse.replay._turns import Addition, Call, Turn, child_ids, read_turns
from pilothouse.replay._workflows import RecordedFlow
from pilothouse.tools import Tool
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core.change import convert
from pilothouse_session.transfer.export_format import export_text
from pilothouse_tools.recorded import RecordedAnswer

NO_RESULT = ev.ToolResult(
    status=ev.RESULT_STATUS_ERROR, text="Not run: the record has no result for this call."
)
_BAD_REQUEST = (errors_pb2.REFUSAL_REASON_INVALID, errors_pb2.REFUSAL_REASON_TOO_LARGE)


class NotCompared(PilothouseError):
    """The session cannot be replayed any further, for a reason that says nothing of the config's answers."""


@dataclass(eq=False, kw_only=True)
class RecordedTool(Tool):
    """Known only by its schema in the record. Its code, which is elsewhere, may have had hooks."""

    @property
    def hooks(self) -> tuple[str, ...]:
        return ("check", "ask_if")


class Player:
    def __init__(
        self,
        client: AsyncClient,
        players: dict[str, "Player"],
        discard: Callable[[api.Session], Awaitable[None]],
        recording: Recording,
        agent: str,
        keys: Keys,
        *,
        runs_ask_if: bool,
    ) -> None:
        """It keeps itself in `players`, under the id of each scratch session that it has a hand in."""
        self._client = client
        self._players = players
        self._delete = discard
        self._recording = recording
        self._agent = agent
        self._runs_ask_if = runs_ask_if
        self._turns = read_turns(recording.events, recording.children)
        self._matcher = Matcher(self._turns, keys)
        self.played: list[Played] = []
        # The tools whose `ask_if` was taken from the record.
        self.assumed_hooks: set[str] = set()
        # By the id of a replayed turn of a workflow.
        self.flows: dict[str, RecordedFlow] = {}
        self.session_id = ""
        self._imported_id = ""
        self._read_seq = 0
        self._goal_seq = 0
        self._budget: ev.Budget | None = None
        # By the recorded call's id, the replayed calls that are parked.
        self._parked: dict[str, api.PendingAction] = {}
        self._position = 0
        self._additions: deque[Addition] = deque()

    async def play(self, timeout: float) -> None:
        """Fills `played`. Raises NotCompared or Refused."""
        self._require_children()
        is_in_step = False
        for position, turn in enumerate(self._turns):
            self._position = position
            self.played.append(played := Played(turn, position + 1, self._matcher.pairs))
            if turn.is_unfinished and not turn.steps:
                played.note = "It was stopped before its first step was answered."
                is_in_step = is_in_step and not turn.has_ended_step
                continue
            try:
                async with asyncio.timeout(timeout):
                    if not is_in_step:
                        await self._start_from_record()
                    is_in_step = await self._play_turn(turn, played)
            except TimeoutError:
                raise NotCompared(
                    f"turn {played.number} took over {timeout:g} s; raise the timeout"
                ) from None

    def _require_children(self) -> None:
        """With its recorded answer in its place, a subagent would pass whatever had become of it."""
        events, logs = self._recording.events, self._recording.children
        missing = {each for log in (events, *logs.values()) for each in child_ids(log)} - logs.keys()
        for call in (call for turn in self._turns for call in turn.calls if call.child_id in missing):
            # One that was stopped may never have been made.
            if call.result is not None and not call.result.source:
                raise NotCompared(
                    f"its subagent's session {call.child_id} is deleted, or not among the exports; "
                    "`pilothouse export SESSION FOLDER/` writes a session with those of its subagents"
                )

    async def close(self) -> None:
        await self._discard(self.session_id)
        await self._discard(self._imported_id)

    async def _start_from_record(self) -> None:
        """Makes a session whose history is that of the recorded turns so far."""
        client, header, done = self._client, self._recording.header, self._turns[: self._position]
        await self._discard(self.session_id)
        if last := next((turn for turn in reversed(done) if turn.has_ended_step), None):
            if not self._imported_id:
                export = io.BytesIO(export_text(header, self._recording.events).encode())
                self._imported_id = await client.import_session(export, agent=self._agent)
            self.session_id = await client.fork_session(self._imported_id, turn_id=last.turn_id)
            fork = await client.get_session(self.session_id)
            if fork.turn_status in HELD:
                await client.cancel(self.session_id, fork.turn_id)
            self._read_seq = fork.last_seq
        else:
            creation = api.CreateSessionRequest(agent=self._agent, user=header.user, metadata=header.metadata)
            self.session_id = (await client._call(client._sessions.CreateSession, creation)).session_id
            self._read_seq = 0
        self._players[self.session_id] = self
        self._goal_seq, self._budget, self._parked = 0, None, {}
        self._matcher.start_over(done)

    async def _discard(self, session_id: str) -> None:
        """So that memory does not grow with the number of sessions."""
        if session_id:
            self._players.pop(session_id, None)
            with contextlib.suppress(Refused):
                session = await self._client.get_session(session_id)
                if session.turn_id and session.turn_status not in FINAL:
                    await self._client.cancel(session_id, session.turn_id)
                await self._delete(session)

    async def _play_turn(self, turn: Turn, played: Played) -> bool:
        """Whether the next turn can follow in the same session."""
        self._additions = deque(turn.additions)
        self.flows.clear()
        await self._add(-1, "")
        try:
            turn_id = await self._begin(turn, played)
        except Refused as refused:
            if refused.reason not in _BAD_REQUEST:
                raise
            played.new = Turn("", status=ev.TURN_STATUS_REJECTED, reason=refused.message)
            return False
        if turn_id:
            await self._finish(turn_id, played)
        while played.is_whole and (action := await self._next_parked_answer(played)):
            self.played.append(played := Played(None, played.number, self._matcher.pairs))
            await self._finish(await self._answer(action), played)
        if not played.is_whole or turn.is_unfinished:
            return False
        # Text that no step was left to read waits for the next turn.
        for addition in self._additions:
            if addition.input.kind == ev.INPUT_KIND_INJECT:
                await self._client.inject(self.session_id, addition.input.text)
        return True

    async def _begin(self, turn: Turn, played: Played) -> str:
        """Returns the replayed turn's id. Empty, with a note, if there is to be none."""
        client, session_id, request = self._client, self.session_id, turn.request
        if turn.budget is not None and turn.budget != self._budget:
            self._budget = turn.budget
            limits = api.SetBudgetRequest(session_id=session_id, budget=turn.budget, reset=True)
            await client._call(client._sessions.SetBudget, limits)
        if request.HasField("approval"):
            if action := self._parked.pop(request.approval.call_id, None):
                return await self._answer(action)
            played.note = "It followed the answer to a parked call, which the replay has not parked."
            return ""
        if request.goal_round:
            await self._set_goal(turn)
        else:
            # Or the goal's next round would stand ahead of this turn.
            if self._goal_seq:
                await client.clear_goal(session_id)
                self._goal_seq = 0
            if request.compacts:
                await client.compact(session_id, request.text)
            else:
                if request.trigger.by_agent:
                    await self._end_follow_up()
                submission = convert(request, api.SubmitRequest, session_id=session_id, priority="")
                await client._call(client._sessions.Submit, submission)
            await self._set_goal(turn)
        if request.compacts:
            return (await client.get_session(session_id)).turn_id
        if not (started := await client.start(session_id)):
            played.note = "It was a round toward a goal, which the replay had ended."
        return next(iter(started), "")

    async def _end_follow_up(self) -> None:
        """No timer fires in a replay. The recorded request stands for the first that would."""
        async with aclosing(self._client.list_timers(self.session_id)) as timers:
            if first := await anext(timers, None):
                await self._client.cancel_timer(self.session_id, first.timer_id)

    async def _set_goal(self, turn: Turn) -> None:
        if turn.goal and turn.goal[0] != self._goal_seq:
            self._goal_seq, goal = turn.goal
            await self._client.set_goal(self.session_id, goal.objective, max_rounds=goal.max_rounds)

    async def _finish(self, turn_id: str, played: Played) -> None:
        client, session_id = self._client, self.session_id
        # A hook's interrupt has no kind of failure.
        resumed = [hold.failure.kind for hold in played.old.resumed] if played.old else []
        while (turn := await client.wait(session_id, turn_id)).status not in FINAL:
            if turn.status == ev.TURN_STATUS_SUSPENDED:
                await self._answer_pending()
            elif not played.stop and turn.failure.kind in resumed:
                resumed.remove(turn.failure.kind)
                try:
                    await client.resume(session_id, turn_id)
                except Refused as refused:
                    if refused.reason != errors_pb2.REFUSAL_REASON_OVER_BUDGET:
                        raise
            else:
                break
        events = await client.events(session_id, self._read_seq)
        # A goal's next round may be queued already, and its request is needed with its turn.
        ends = (event.seq for event in events if event.turn_id == turn_id and event.HasField("turn_end"))
        self._read_seq = next(ends, self._read_seq)
        turns = read_turns(events, await read_descendants(client, events))
        new = next(each for each in turns if each.turn_id == turn_id)
        if new.outage:
            raise NotCompared(f"turn {played.number} failed with {new.outage}")
        played.new = new

    async def _answer_pending(self) -> None:
        """Returns once something has changed."""
        client, session_id = self._client, self.session_id
        session = await client.get_session(session_id)
        has_answered = session.turn_status != ev.TURN_STATUS_SUSPENDED
        for action in await client.pending(session_id):
            if not action.background:
                has_answered |= bool(await self._answer(action))
        if not has_answered:
            # A child's report is on its way.
            async with aclosing(client.watch(session_id, session.last_seq)) as events:
                await anext(events)

    async def _next_parked_answer(self, played: Played) -> api.PendingAction | None:
        """A call that the replay parked and the record did not is answered as soon as its turn has ended."""
        if not (played.new and any(call.is_parked for call in played.new.calls)) and played.old:
            return None
        due = []
        for action in await self._client.pending(self.session_id):
            if (recorded := self._matcher.pairs.get(action.call_id)) is None:
                self._diverge(action.call_id)
            elif recorded.is_parked:
                self._parked[recorded.call.call_id] = action
            else:
                due.append(action)
        return due[0] if due and not played.stop else None

    async def _answer(self, action: api.PendingAction) -> str:
        """As the approver did. Nothing runs, so any other call is approved. Returns the turn that goes on."""
        request = api.RespondRequest(session_id=self.session_id, request_id=action.request_id, approved=True)
        recorded = self._matcher.pairs.get(action.call_id)
        if action.kind != api.ACTION_KIND_APPROVAL:
            # A workflow's question, which had been withdrawn in the record.
            request.result, request.is_error = self._diverge(action.call_id).text, True
        elif recorded and (approval := recorded.approval):
            request.approved, request.reason = not _matching.was_denied(recorded), approval.reason
            request.arguments = approval.arguments if request.approved else b""
        try:
            return (await self._client._call(self._client._sessions.Respond, request)).turn_id
        except Refused as refused:
            if refused.reason == errors_pb2.REFUSAL_REASON_UNKNOWN_REQUEST:
                return ""
            if refused.reason != errors_pb2.REFUSAL_REASON_CANNOT_RUN:
                raise
            # The approver's arguments no longer fit, or the guard denies them.
            self._diverge(action.call_id)
            denial = await self._client.respond(self.session_id, action.request_id, approved=False)
            return denial.turn_id

    # What the runner asks, through the replay's plugins.

    @property
    def start_ms(self) -> int:
        """When the recorded turn began."""
        return self._turns[self._position].start_ms

    @property
    def said_ms(self) -> int:
        """When the recorded turn's request was accepted."""
        return self._turns[self._position].said_ms

    def wait_ms(self, step: int) -> int | None:
        """How long after the last reply the user sent what the recorded step read."""
        return self._turns[self._position].waits_ms.get(step - 1)

    async def before_step(self, turn_id: str, step: int, *, is_root: bool) -> bool:
        """Whether the step may go ahead. It first gets what the recorded one read."""
        played = self.played[-1]
        if is_root and played.old and played.old.is_unfinished and step > played.old.steps:
            played.stop = played.stop or Stop.END_OF_RECORD
        if is_root and not played.stop:
            await self._add(step - 1, turn_id)
        return not played.stop

    async def before_completing(self, turn_id: str) -> None:
        """A steer still counts if the replayed turn needs fewer steps than the recorded one."""
        steers = (each for each in self._additions if each.input.kind == ev.INPUT_KIND_STEER)
        if not self.played[-1].stop and (steer := next(steers, None)):
            await self._add(steer.after_steps, turn_id)

    async def _add(self, after_steps: int, turn_id: str) -> None:
        while self._additions and self._additions[0].after_steps <= after_steps:
            added = self._additions.popleft().input
            if added.kind == ev.INPUT_KIND_STEER:
                await self._client.steer(self.session_id, turn_id, added.text)
            else:
                await self._client.inject(self.session_id, added.text)

    def recorded_turn(self, parent_call_id: str) -> Turn | None:
        """Of the root, or else of the child that a replayed call started."""
        if not parent_call_id:
            return self.played[-1].old
        recorded = self._matcher.pairs.get(parent_call_id)
        return recorded.child if recorded else None

    def end_wait(self, agent: str, call: ev.ToolCall, *, is_timeout: bool) -> ev.ToolResult | None:
        """For a workflow's timer or question. None leaves it waiting, for the function to withdraw."""
        recorded = self._matcher.pair(self._position, agent, call, [call.name], {})
        if recorded and not recorded.is_withdrawn and (recorded.result is None or recorded.result.source):
            return self._end_of_record(call.call_id)
        if call.name == SLEEP:
            return None if is_timeout else ev.ToolResult(status=ev.RESULT_STATUS_OK)
        if recorded is None:
            return self._diverge(call.call_id)
        return None if recorded.is_withdrawn else recorded.result

    # What the tools service asks.

    def answer(self, agent: str, call: ev.ToolCall, tool: Tool, *, is_hosted: bool) -> RecordedAnswer:
        recorded = self._matcher.pair(self._position, agent, call, tool.names, tool.parameters)
        has_code = not isinstance(tool, RecordedTool)
        # A framework's schemas and approval flags are all the policy that its agent has.
        runs_ask_if = is_hosted or (has_code and self._runs_ask_if)
        if "ask_if" in tool.hooks and has_code and not runs_ask_if:
            self.assumed_hooks.add(tool.name)
        early = None
        if recorded and not call.parked_call_id:
            early = _matching.early_result(recorded, checks="check" in tool.hooks, is_hosted=is_hosted)
        return RecordedAnswer(
            lambda: self._result(agent, call, tool, recorded),
            early,
            _matching.hook_verdict(recorded),
            runs_ask_if,
            starts_child=not (recorded and recorded.child_id and not recorded.child),
        )

    async def _result(
        self, agent: str, call: ev.ToolCall, tool: Tool, recorded: Call | None
    ) -> ev.ToolResult:
        for flow in list(self.flows.values()):
            await flow.while_running(call)
        if recorded is None:
            old = self.played[-1].old
            is_beyond = agent and old and any(each.child and each.result is None for each in old.calls)
            return self._end_of_record(call.call_id) if is_beyond else self._diverge(call.call_id)
        if recorded.result is None:
            return self._end_of_record(call.call_id)
        result = _matching.final_result(recorded)
        if result is None or not self._matcher.were_edited_to(recorded, call, tool.parameters):
            return self._diverge(call.call_id)
        return result

    def _diverge(self, call_id: str) -> ev.ToolResult:
        self.played[-1].stop = self.played[-1].unanswered[call_id] = Stop.DIVERGENCE
        return NO_RESULT

    def _end_of_record(self, call_id: str) -> ev.ToolResult:
        played = self.played[-1]
        played.stop, played.unanswered[call_id] = played.stop or Stop.END_OF_RECORD, Stop.END_OF_RECORD
        return NO_RESULT
