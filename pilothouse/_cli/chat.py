"""`chat` and its slash commands. What a typed line means depends on the session's current state."""

import asyncio
import re
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pilothouse._cli import next_steps, process
from pilothouse._cli.budget import Limits, raised_limits, write_budget
from pilothouse._cli.connection import OpenSession, ignoring
from pilothouse._cli.exits import Exit
from pilothouse._cli.follow import (
    STATUS_EVENTS,
    ActionPrompt,
    NotAnAnswer,
    catch_up,
    holding_action,
    show_until,
)
from pilothouse._cli.inputs import CtrlC, Keyboard, LineReader, Purpose, json_object, race
from pilothouse._cli.render import describe, listings
from pilothouse._cli.render.events import EventPrinter
from pilothouse._cli.render.output import Output
from pilothouse._log.events import FINAL, HELD
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

_FATAL = (
    errors_pb2.REFUSAL_REASON_UNAVAILABLE,
    errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION,
    errors_pb2.REFUSAL_REASON_BAD_KEY,
    errors_pb2.REFUSAL_REASON_INTERNAL,
)


@dataclass(frozen=True)
class ChatOptions:
    # `images` go with the first turn, `request` is sent as a turn at once, and the rest go with every turn.
    submit_arguments: dict[str, Any]
    goal: str | None
    max_rounds: int
    encoding: str


async def run_chat(session: OpenSession, options: ChatOptions) -> Exit:
    if not all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
        out = Output()
        return await Chat(session, out, LineReader(out, options.encoding), options).run()

    from pilothouse._cli.screen import Screen

    async with Screen().showing() as screen:
        return await Chat(session, screen, screen, options).run()


class Chat:
    def __init__(self, session: OpenSession, out: Output, keyboard: Keyboard, options: ChatOptions) -> None:
        self._options = options
        self._submit_arguments = dict(options.submit_arguments)
        self._images = self._submit_arguments.pop("images")
        self._first_request = self._submit_arguments.pop("request", None)
        self._run_command = SlashCommands(session, out, self._submit, self._images, options.max_rounds).run
        self._session = session
        self._client = session.client
        self._out = out
        self._keyboard = keyboard
        self._action_prompt = ActionPrompt(session, out, self._read_answer)
        self._printer = EventPrinter(out, 0)
        self._last_notice = ""
        self._shown_requests: set[str] = set()
        # The user replaced this turn with a new message, so its cancellation is not announced.
        self._replaced_turn_id = ""
        self._takes_steers = True

    async def run(self) -> Exit:
        try:
            await self._open()
            while True:
                await self._handle_next_line()
        except EOFError:
            # Left running, the turn would go on unseen inside whichever command next starts the runtime.
            stop_turn = self._session.is_embedded
        except asyncio.CancelledError:
            process.uncancel()
            stop_turn = process.stopped_by_ctrl_c()
        return await self._close(stop_turn=stop_turn)

    async def _open(self) -> None:
        session = self._session
        snapshot = await self._client.snapshot(session.id)
        self._printer = EventPrinter(self._out, snapshot.watermark)
        self._printer.seq, self._printer.max_rounds = snapshot.watermark, snapshot.session.goal.max_rounds
        if snapshot.session.turn_id and snapshot.session.turn_status not in FINAL:
            self._printer.seq = (
                await self._client.get_turn(session.id, snapshot.session.turn_id)
            ).input_seq - 1
        if self._keyboard.is_live:
            workflows = {agent.name for agent in await self._client.list_agents() if agent.is_workflow}
            self._takes_steers = session.initial.agent not in workflows
            self._out.notice(
                f"Session {session.label}, with {session.initial.agent}. /help lists the commands."
            )
        # In a pipe, stdout holds only the new answers.
        write = self._out.line if self._out.is_terminal else self._out.notice
        for entry in snapshot.entries:
            is_present_hold = entry.HasField("hold") and entry.seq == snapshot.watermark
            if entry.answer.state != api.ANSWER_STATE_STREAMING and not is_present_hold:
                listings.write_entry(write, entry)
        if self._first_request is not None:
            await self._submit(request=self._first_request)
        if goal := self._options.goal:
            await self._client.set_goal(session.id, goal, max_rounds=self._options.max_rounds)
        await session.begin_turns()

    async def _close(self, *, stop_turn: bool) -> Exit:
        session = self._session
        state = await session.state()
        if stop_turn and state.turn_status == ev.TURN_STATUS_RUNNING:
            await session.interrupt_if_running(state.turn_id)
        state = await self._catch_up()
        if not state.turn_id:
            if not (state.last_seq or state.name):
                await self._client.delete_session(session.id)
            return Exit.OK
        turn = await self._client.get_turn(session.id, state.turn_id)
        if not self._keyboard.is_live:
            return await next_steps.report(session, self._out, turn)
        left = "" if turn.status in FINAL else f"The turn is {describe.status(turn.status)}. "
        self._out.notice(f"{left}To come back: {session.command('chat', '--session', session.label)}")
        return Exit.OK

    async def _handle_next_line(self) -> None:
        """Waits for a line, or for a change in what a line would mean."""
        state = await self._catch_up()
        try:
            if await self._needs_an_answer(state):
                await self._ask(state)
            elif await self._is_running(state):
                await self._follow(state)
            else:
                await self._prompt(state)
        except CtrlC:
            if state.turn_status == ev.TURN_STATUS_RUNNING:
                await self._session.interrupt_if_running(state.turn_id)
            else:
                self._out.notice("No turn is running. Ctrl-D leaves, and /help lists the commands.")
        except Refused as refused:
            if refused.reason in _FATAL:
                raise
            self._out.error(str(refused))

    async def _needs_an_answer(self, state: api.Session) -> bool:
        """A workflow that has stopped needs a resume first, and its calls then wait again."""
        if state.turn_status not in HELD or not state.pending_actions:
            return False
        is_suspended = state.turn_status == ev.TURN_STATUS_SUSPENDED
        return any(is_suspended or not action.awaited for action in await holding_action(self._session))

    async def _is_running(self, state: api.Session) -> bool:
        if state.turn_status != ev.TURN_STATUS_QUEUED:
            return state.turn_status == ev.TURN_STATUS_RUNNING
        return not await self._session.awaits_start(
            await self._client.get_turn(self._session.id, state.turn_id)
        )

    async def _follow(self, state: api.Session) -> None:
        if state.turn_status == ev.TURN_STATUS_QUEUED and not self._session.is_embedded:
            self._notice_once(state, "Waiting for a runner.")
        if not self._keyboard.is_live:
            await self._show_until_status_changes()
        elif line := await race(
            self._keyboard.read("steer> " if self._takes_steers else "next> ", Purpose.STEER),
            self._show_until_status_changes(),
        ):
            await (self._run_command(line) if is_command(line) else self._steer(state.turn_id, line))

    async def _prompt(self, state: api.Session) -> None:
        held = state.turn_status in HELD
        if held:
            turn = await self._client.get_turn(self._session.id, state.turn_id)
            limits = "".join(f" {name}={n}" for name, n in (await raised_limits(self._session, turn)).items())
            ways = f"/resume{limits} continues it, and a new message replaces it."
            self._notice_once(state, f"{describe.sentence(describe.ending(turn))} {ways}")
        elif state.turn_status == ev.TURN_STATUS_QUEUED:
            self._notice_once(state, 'Your request is stored, and dispatch is "manual". /start runs it.')
        if state.pending_actions:
            await self._show_parked_calls()
        line = await race(self._keyboard.read("> ", Purpose.MESSAGE), self._show_until_status_changes())
        if line and is_command(line):
            await self._run_command(line)
        elif line and line.strip():
            await self._submit(line, supersede=held)
            self._replaced_turn_id = state.turn_id if held else ""

    async def _show_parked_calls(self) -> None:
        for action in await self._client.pending(self._session.id):
            if action.background and action.request_id not in self._shown_requests:
                self._shown_requests.add(action.request_id)
                self._out.notice(f"{describe.action(action)}\n/approve or /deny answers it, at any time.", "")

    async def _ask(self, state: api.Session) -> None:
        for line in self._keyboard.typed_ahead():
            await (self._run_command(line) if is_command(line) else self._submit(line))
        try:
            for action in await holding_action(self._session):
                await self._action_prompt.ask(action, state.last_seq)
        except _CommandTyped as typed:
            await self._run_command(typed.line)
        except NotAnAnswer as typed:
            if self._keyboard.is_live:
                self._out.notice(
                    "Answer y or n. /queue TEXT adds a turn, and /cancel ends this one.", "yellow"
                )
            elif typed.line.strip():
                await (self._run_command(typed.line) if is_command(typed.line) else self._submit(typed.line))

    async def _read_answer(self, prompt: str) -> str:
        line = await self._keyboard.read(prompt, Purpose.ANSWER)
        if line.partition(" ")[0] in COMMANDS:
            raise _CommandTyped(line)
        return line

    async def _steer(self, turn_id: str, text: str) -> None:
        if not text.strip():
            return
        with ignoring(errors_pb2.REFUSAL_REASON_WRONG_STATUS):
            await self._client.steer(self._session.id, turn_id, text)
            return
        # The turn has just stopped.
        await self._submit(text)

    async def _submit(
        self, text: str = "", *, request: dict[str, Any] | None = None, supersede: bool = False
    ) -> None:
        # The images are dropped even if they are refused, or no later message could be sent.
        images, self._images[:] = list(self._images), []
        receipt = await self._client.submit(
            self._session.id,
            text,
            request=request,
            images=images,
            supersede=supersede,
            **self._submit_arguments,
        )
        if (await self._session.state()).turn_id == receipt.turn_id:
            self._printer.own_turn_id = receipt.turn_id
        else:
            self._out.notice("Queued as a later turn.")

    async def _catch_up(self) -> api.Session:
        return await catch_up(self._session, self._printer.seq, self._show)

    async def _show_until_status_changes(self) -> None:
        await show_until(self._session, self._printer.seq, self._show, *STATUS_EVENTS)

    def _show(self, event: ev.Event) -> None:
        self._printer.show(event)
        if event.HasField("turn_resume"):
            self._last_notice = ""
        is_news = event.seq > self._session.initial.last_seq and event.turn_id != self._replaced_turn_id
        if event.HasField("turn_end") and is_news:
            if event.turn_end.status != ev.TURN_STATUS_COMPLETED:
                self._out.notice(describe.sentence(describe.ending(event.turn_end)), "yellow")
            if self._out.is_terminal:
                self._out.line()

    def _notice_once(self, state: api.Session, text: str) -> None:
        """Prints it only if it is not the last such notice about this turn."""
        if self._last_notice != state.turn_id + text:
            self._last_notice = state.turn_id + text
            self._out.notice(text, "yellow")


# Each command's arguments, and its help.
COMMANDS = {
    "/queue": ("[TEXT]", "Add a turn after this one, or list what waits"),
    "/edit": ("SEQ TEXT", "Change an input that waits"),
    "/remove": ("SEQ", "Remove an input that waits"),
    "/inject": ("TEXT", "Add reference material for the next step"),
    "/image": ("FILE", "Send an image with the next turn"),
    "/request": ("JSON|FILE", "Send a typed request"),
    "/approve": ("[ID] [JSON]", "Approve a call, with other arguments if you give them"),
    "/deny": ("[ID] [REASON]", "Deny a call"),
    "/resume": ("[LIMITS]", "Continue an interrupted or failed turn"),
    "/cancel": ("", "End the current turn for good"),
    "/start": ("", 'Release the queue, under dispatch = "manual"'),
    "/goal": ("[TEXT|clear]", "Set, clear or show the goal"),
    "/budget": ("[LIMITS|reset]", "Show the budget, or set limits such as turn-steps=20 session-cost=2"),
    "/compact": ("[FOCUS]", "Summarise the history"),
    "/fork": ("[NAME]", "Copy the session up to its last finished step"),
    "/export": ("FILE", "Save the session as JSONL"),
    "/children": ("", "List the sessions that this one started"),
    "/tools": ("", "List the agent's tools and MCP servers"),
    "/deliveries": ("", "List what went to webhooks for this session"),
    "/help": ("", "Show this"),
    "/quit": ("", "Leave; so does Ctrl-D"),
}
_KEYS_HELP = "Typing during a turn steers it. Ctrl-C interrupts it. Alt-Enter adds a line."


def is_command(line: str) -> bool:
    """A path such as /etc/hosts is text."""
    return re.match(r"/[a-z]+(\s|$)", line) is not None


class SlashCommands:
    def __init__(
        self,
        session: OpenSession,
        out: Output,
        submit: Callable[..., Awaitable[None]],
        images: list[Any],
        max_rounds: int,
    ) -> None:
        """`images` is where those for the next turn are kept."""
        self._session = session
        self._client = session.client
        self._out = out
        self._submit = submit
        self._images = images
        self._max_rounds = max_rounds

    async def run(self, line: str) -> None:
        name, text = _first_word(line)
        if name not in COMMANDS:
            self._out.error(f"there is no command {name}; see /help, or put a space first to send it as text")
        elif not text and COMMANDS[name][0][:1].isalpha():
            raise _misused(name)
        else:
            await getattr(self, f"_{name[1:]}")(text)

    async def _queue(self, text: str) -> None:
        if text:
            await self._submit(text)
        else:
            listings.write_inputs(self._out, await self._client.inputs(self._session.id))

    async def _edit(self, text: str) -> None:
        seq, text = _first_word(text)
        new_seq = await self._client.edit_input(self._session.id, _seq("/edit", seq), text)
        self._out.notice(f"Changed. It keeps its place, and is now {new_seq}.")

    async def _remove(self, text: str) -> None:
        await self._client.remove_input(self._session.id, _seq("/remove", text))
        self._out.notice("Removed.")

    async def _inject(self, text: str) -> None:
        await self._client.inject(self._session.id, text)
        self._out.notice("Stored for the next step.")

    async def _image(self, text: str) -> None:
        from pilothouse.client._encoding import attachments

        self._images[:] = attachments([*self._images, _path(text)])
        self._out.notice(f"{describe.count(len(self._images), 'image')} will go with the next turn.")

    async def _request(self, text: str) -> None:
        await self._submit(request=json_object("/request", _path(text)))

    async def _approve(self, text: str) -> None:
        request_id, text = await self._approval_named(text)
        arguments = json_object("/approve", text, inline=True) if text else None
        await self._session.require_tool(request_id)
        await self._client.respond(self._session.id, request_id, approved=True, arguments=arguments)

    async def _deny(self, text: str) -> None:
        request_id, reason = await self._approval_named(text)
        await self._client.respond(self._session.id, request_id, approved=False, reason=reason)

    async def _approval_named(self, text: str) -> tuple[str, str]:
        """The request that the text starts with, or else the only one, and the rest of the text."""
        if text.startswith("req_"):
            return _first_word(text)
        pending = await self._client.pending(self._session.id)
        ids = [action.request_id for action in pending if action.kind == api.ACTION_KIND_APPROVAL]
        if len(ids) != 1:
            way_out = f"name one of {', '.join(ids)}" if ids else "just go on"
            raise invalid(f"{len(ids) or 'no'} calls wait for approval", way_out)
        return ids[0], text

    async def _resume(self, text: str) -> None:
        if turn_id := await self._turn_id():
            await Limits.parse(text).apply(self._session)
            await self._client.resume(self._session.id, turn_id)

    async def _cancel(self, _: str) -> None:
        if turn_id := await self._turn_id():
            await self._client.cancel(self._session.id, turn_id)

    async def _start(self, _: str) -> None:
        if not await self._client.start(self._session.id):
            self._out.notice("No turn waits to be released.")

    async def _goal(self, text: str) -> None:
        if text == "clear":
            await self._client.clear_goal(self._session.id)
        elif text:
            await self._client.set_goal(self._session.id, text, max_rounds=self._max_rounds)
        else:
            self._out.notice(describe.goal((await self._session.state()).goal), "")

    async def _budget(self, text: str) -> None:
        await Limits.parse("" if text == "reset" else text).apply(self._session, reset=text == "reset")
        await write_budget(self._out, self._session)

    async def _compact(self, text: str) -> None:
        turn_id = await self._client.compact(self._session.id, text)
        if turn_id in (await self._session.state()).queued_turn_ids:
            self._out.notice("The compaction is queued.")

    async def _fork(self, text: str) -> None:
        copy = await self._session.other(await self._client.fork_session(self._session.id, name=text))
        self._out.notice(f"Forked. To go on in the copy: {copy.command('chat', '--session', copy.label)}")

    async def _export(self, text: str) -> None:
        try:
            await self._client.export_session(self._session.id, _path(text))
        except OSError as error:
            raise invalid(f"cannot write {text}: {error.strerror}", "name another file") from None
        self._out.notice(f"Exported to {text}.")

    async def _children(self, _: str) -> None:
        listings.write_children(self._out, await self._session.descendants())

    async def _tools(self, _: str) -> None:
        listings.write_tools(self._out, await self._client.agent_tools(self._session.initial.agent))

    async def _deliveries(self, _: str) -> None:
        listed = self._client.list_deliveries(session_id=self._session.id)
        listings.write_deliveries(self._out, [each async for each in listed])

    async def _help(self, _: str) -> None:
        rows = [f"  {f'{name} {takes}':<24}{effect}" for name, (takes, effect) in COMMANDS.items()]
        self._out.notice("\n".join([_KEYS_HELP, *rows]), "")

    async def _quit(self, _: str) -> None:
        raise EOFError

    async def _turn_id(self) -> str:
        if not (turn_id := (await self._session.state()).turn_id):
            self._out.notice("There is no turn yet.")
        return turn_id


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = [*text.strip().split(maxsplit=1), "", ""]
    return word, rest


def _seq(name: str, word: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", word):
        raise _misused(name)
    return int(word)


def _path(text: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return text if text.startswith("{") else text.replace("\\ ", " ")


def _misused(name: str) -> Exception:
    return invalid(f"{name} takes {COMMANDS[name][0]}", "see /help")


class _CommandTyped(Exception):
    """A slash command was typed in place of an answer."""

    def __init__(self, line: str) -> None:
        self.line = line
