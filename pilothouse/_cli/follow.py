"""Follows a turn or a goal until it stops: prints its events, asks its questions, and reports the end."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence

from pilothouse._cli import next_steps, process
from pilothouse._cli.connection import OpenSession
from pilothouse._cli.exits import Exit
from pilothouse._cli.inputs import LineReader, Purpose, race
from pilothouse._cli.render import describe
from pilothouse._cli.render.events import EventPrinter
from pilothouse._cli.render.output import Output
from pilothouse._log.awaits import WAIT_FOR_INPUT
from pilothouse._log.events import FINAL, HELD
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

Show = Callable[[ev.Event], None]
# After one of these, the session's status may have changed.
STATUS_EVENTS = ("turn_start", "turn_hold", "turn_resume", "turn_end")
Read = Callable[[str], Awaitable[str]]
_Send = Callable[[], Awaitable[object]]
_YES, _NO = ("y", "yes"), ("n", "no")
_NOT_FATAL = (
    errors_pb2.REFUSAL_REASON_UNKNOWN_REQUEST,
    errors_pb2.REFUSAL_REASON_BODY_RUNNING,
    errors_pb2.REFUSAL_REASON_TOO_LARGE,
    errors_pb2.REFUSAL_REASON_CANNOT_RUN,
    # Someone else, who has the role, may still answer.
    errors_pb2.REFUSAL_REASON_FORBIDDEN,
)


class TurnFollower:
    def __init__(self, session: OpenSession, *, as_json: bool) -> None:
        self._session = session
        self._as_json = as_json
        self._out = Output()
        self._keyboard = LineReader(self._out)
        self._action_prompt = ActionPrompt(session, self._out, self._read_answer)
        self._at_a_question = False

    async def new_turn(self, turn_id: str) -> Exit:
        """Follows it from its first event, so that a repeated request shows the same answer."""
        if self._runs_a_goal:
            return await self.goal(turn_id)
        printer = EventPrinter(self._out, 0, as_json=self._as_json)
        printer.own_turn_id = turn_id
        return (await self._follow_and_report(turn_id, printer, first=True))[1]

    async def stored_turns(self, turn_ids: Sequence[str]) -> Exit:
        """Follows each from where the command found it, until one is held or waits for `start`."""
        if self._runs_a_goal:
            return await self.goal()
        code = Exit.OK
        for index, turn_id in enumerate(turn_ids):
            turn = await self._session.client.get_turn(self._session.id, turn_id)
            if index and await self._session.awaits_start(turn):
                break
            printer = EventPrinter(self._out, self._session.initial.last_seq, as_json=self._as_json)
            turn, latest = await self._follow_and_report(turn_id, printer, first=not index)
            code = latest or code
            if turn.status not in FINAL or process.is_stopping():
                break
        return code

    async def goal(self, own_turn_id: str = "") -> Exit:
        """Follows every turn, from where the command found the session, until it is idle or held."""
        session, found = self._session, self._session.initial
        printer = EventPrinter(self._out, found.last_seq, as_json=self._as_json)
        printer.seq, printer.own_turn_id, printer.max_rounds = (
            found.last_seq,
            own_turn_id,
            found.goal.max_rounds,
        )
        if found.turn_id and found.turn_status not in FINAL:
            printer.seq = (await session.client.get_turn(session.id, found.turn_id)).input_seq - 1
        try:
            await session.begin_turns()
            await self._follow_goal(printer)
        except EOFError:
            self._out.notice("")
        except asyncio.CancelledError:
            process.uncancel()
            if process.stopped_by_ctrl_c():
                self._out.after_ctrl_c()
                await self._interrupt((await session.state()).turn_id)
                await catch_up(session, printer.seq, printer.show)
        self._out.end_line()
        return await next_steps.report_goal(session, self._out, own_turn_id)

    @property
    def _runs_a_goal(self) -> bool:
        """A goal's rounds would start in this process, so leaving after one turn would cut them short."""
        return self._session.is_embedded and self._session.initial.goal.status == ev.GOAL_STATUS_ACTIVE

    async def _follow_goal(self, printer: EventPrinter) -> None:
        session = self._session
        while (
            state := await catch_up(session, printer.seq, printer.show)
        ).turn_id and state.turn_status not in FINAL:
            if state.turn_status == ev.TURN_STATUS_SUSPENDED and self._keyboard.is_live:
                await self._ask_next(printer.seq)
            elif state.turn_status in HELD:
                if not await self._wait_for_children(printer):
                    return
            elif await session.awaits_start(await session.client.get_turn(session.id, state.turn_id)):
                return
            else:
                await show_until(session, printer.seq, printer.show, *STATUS_EVENTS)

    async def _wait_for_children(self, printer: EventPrinter) -> bool:
        """Returns whether it waited. Exiting for one child's question would cut the others short."""
        session = self._session
        if not (session.is_embedded and (await session.state()).children):
            return False
        state = await catch_up(session, printer.seq, printer.show)
        if state.turn_status != ev.TURN_STATUS_SUSPENDED:
            return state.turn_status not in HELD
        if all(child.status in HELD for child in state.children):
            return False
        await show_until(session, printer.seq, printer.show, "child_report", "child_end", *STATUS_EVENTS)
        return True

    async def _follow_and_report(
        self, turn_id: str, printer: EventPrinter, *, first: bool
    ) -> tuple[api.Turn, Exit]:
        session = self._session
        try:
            if first:
                await session.begin_turns()
            await self._follow_turn(turn_id, printer)
        except asyncio.CancelledError:
            process.uncancel()
            if process.stopped_by_ctrl_c():
                self._out.after_ctrl_c()
                await self._interrupt(turn_id)
                for event in await session.client.events(session.id, printer.seq):
                    if event.turn_id == turn_id:
                        printer.show(event)
        self._out.end_line()
        turn = await session.client.get_turn(session.id, turn_id)
        if printer.awaits_yes and turn.status == ev.TURN_STATUS_COMPLETED:
            self._out.notice(f"To go ahead: {session.command('run', 'yes', '--session', session.label)}", "")
        return turn, await next_steps.report(session, self._out, turn)

    async def _follow_turn(self, turn_id: str, printer: EventPrinter) -> None:
        session, client = self._session, self._session.client
        turn = await client.get_turn(session.id, turn_id)
        if await session.awaits_start(turn):
            for event in await client.events(session.id, turn.input_seq - 1):
                if event.turn_id == turn_id:
                    printer.show(event)
            return
        if turn.status == ev.TURN_STATUS_QUEUED and not turn.held_turn_id:
            await self._say_why_queued(turn_id)
        while True:
            async with contextlib.aclosing(client.follow(session.id, turn_id, printer.seq or None)) as events:
                async for event in events:
                    printer.show(event)
            turn = await client.get_turn(session.id, turn_id)
            if turn.status == ev.TURN_STATUS_SUSPENDED and self._keyboard.is_live:
                try:
                    await self._ask_next(printer.seq)
                except EOFError:
                    self._out.notice("")
                    return
            elif turn.status == ev.TURN_STATUS_SUSPENDED and await self._wait_for_children(printer):
                continue
            elif turn.status in HELD | FINAL or turn.held_turn_id:
                return

    async def _say_why_queued(self, turn_id: str) -> None:
        ahead = (await self._session.state()).turn_id
        if ahead != turn_id:
            self._out.notice(f"Waiting for turn {ahead}, which came first.")
        elif not self._session.is_embedded:
            self._out.notice("Waiting for a runner.")

    async def _ask_next(self, seq: int) -> None:
        for action in await holding_action(self._session):
            self._keyboard.typed_ahead()
            self._at_a_question = True
            with contextlib.suppress(NotAnAnswer):
                await self._action_prompt.ask(action, seq)
            self._at_a_question = False

    async def _interrupt(self, turn_id: str) -> None:
        """Ctrl-C at a question leaves it open, so that an answer is all that the turn needs."""
        is_open = self._at_a_question and (await self._session.state()).turn_status in HELD
        if not is_open:
            await self._session.interrupt_if_running(turn_id)

    async def _read_answer(self, prompt: str) -> str:
        return await self._keyboard.read(prompt, Purpose.ANSWER)


async def holding_action(session: OpenSession) -> list[api.PendingAction]:
    """The first that the turn waits for, if there is one. It does not wait for a parked call."""
    return [action for action in await session.client.pending(session.id) if not action.background][:1]


async def catch_up(session: OpenSession, after: int, show: Show) -> api.Session:
    """The session as it stands, with its events shown up to that point and no further."""
    state = await session.state()
    for event in await session.client.events(session.id, after):
        if event.seq <= state.last_seq:
            show(event)
    return state


async def show_until(session: OpenSession, after: int, show: Show, *kinds: str) -> None:
    async with contextlib.aclosing(session.client.watch(session.id, after)) as events:
        async for event in events:
            show(event)
            if event.WhichOneof("body") in kinds:
                return


class NotAnAnswer(Exception):
    def __init__(self, line: str) -> None:
        self.line = line


class ActionPrompt:
    """Asks a person about a pending action, and sends the answer."""

    def __init__(self, session: OpenSession, out: Output, read: Read) -> None:
        self._session = session
        self._out = out
        self._read = read
        self._shown_request_id = ""

    async def ask(self, action: api.PendingAction, after: int) -> None:
        """Returns once it is answered, here or elsewhere. `after` is a seq at which it was still pending."""
        if action.request_id != self._shown_request_id:
            self._shown_request_id = action.request_id
            self._out.notice(describe.action(action, await self._session.child_agent(action)), "")
        send = await race(self._answer(action), self._session.until_settled(action, after))
        if send is None:
            self._out.notice(f"{action.request_id} was settled elsewhere.")
            return
        try:
            await send()
        except Refused as refused:
            if refused.reason not in _NOT_FATAL:
                raise
            self._out.error(str(refused))

    async def _answer(self, action: api.PendingAction) -> _Send:
        client, ids = self._session.client, (self._session.id, action.request_id)
        if action.kind == api.ACTION_KIND_APPROVAL:
            line = await self._read("Approve? [y, or n and a reason] ")
            approved, reason = _yes_or_no(line)
            # "Yes, but only…" is not consent to the call as it stands.
            if approved and reason:
                raise NotAnAnswer(line)
            if approved:
                await self._session.require_tool(action.request_id)
            return functools.partial(client.respond, *ids, approved=approved, reason=reason)
        if action.kind == api.ACTION_KIND_EXTERNAL:
            result = await self._some_text("Answer: " if action.tool == WAIT_FOR_INPUT else "Result: ")
            return functools.partial(client.respond, *ids, result=result)
        took_effect, result = _yes_or_no(await self._read("Did it take effect? [y, or n to run it again] "))
        if took_effect:
            result = result or await self._some_text("Its result: ")
        else:
            await self._session.require_tool(action.request_id)
        return functools.partial(
            client.reconcile,
            *ids,
            reason=await self._some_text("How do you know? "),
            result=result if took_effect else None,
            run_again=not took_effect,
        )

    async def _some_text(self, prompt: str) -> str:
        while not (line := await self._read(prompt)).strip():
            pass
        return line


def _yes_or_no(line: str) -> tuple[bool, str]:
    """Whether the first word is a yes, and the rest of the line."""
    first, _, rest = line.strip().partition(" ")
    word = first.lower().rstrip(",.:")
    if word not in (*_YES, *_NO):
        raise NotAnAnswer(line)
    return word in _YES, rest.strip()
