"""Turns a request into commands for a session, and says which stretch of its log answers it.

A request goes on from the response that it names, from its conversation, or from the last of our items in
its input. It answers what that response asked, brings a new message, or both.
"""

import asyncio
import secrets
from collections.abc import Mapping, Sequence

from pilothouse._common.limits import KIB, MAX_INPUT_BYTES
from pilothouse._common.text import clip
from pilothouse._http.conversation.effects import effects_after, note_of
from pilothouse._http.conversation.messages import ChatRequest, Message, Part
from pilothouse._http.conversation.stored import USERS_HISTORY, StoredMessages, quoted_lines, shown_text
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.openai.errors import ApiError, bad_value, unsupported
from pilothouse._http.openai.models import find_agent
from pilothouse._http.openai.responses import conversations
from pilothouse._http.openai.responses.answers import Answers, answered_otherwise
from pilothouse._http.openai.responses.ids import ResponseId, place_of
from pilothouse._http.openai.responses.reader import Reader, is_from_client, look_back
from pilothouse._http.openai.responses.request import Kept, Params, check_parts
from pilothouse._http.openai.responses.retries import Attempt
from pilothouse._http.openai.settings import check_schema, model_settings
from pilothouse._log.events import FINAL, HELD
from pilothouse._server.request_checks import check_documents, check_fields
from pilothouse.errors import Refused, unavailable
from pilothouse.v1 import errors_pb2 as reasons
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import ROLE_APPROVER, WhoAmIResponse

_GO_ON = "[Go on from the results above.]"
_NO_INSTRUCTIONS = "Those that came with the last request no longer apply."
_KEPT_INSTRUCTIONS_BYTES = 16 * KIB

Commands = list[api.InjectRequest | api.SubmitRequest]


class Creation:
    def __init__(
        self, thread: Thread, caller: WhoAmIResponse, params: Params, headers: Mapping[str, str]
    ) -> None:
        self._thread = thread
        self._caller = caller
        self._params = params
        self._attempt = Attempt(thread, caller, params, headers, self._response)
        self._approves = caller.role >= ROLE_APPROVER and not caller.user
        # What the session lacks: the user's messages at the end, which are the request, and those before.
        self._earlier, self._said = _split(params.messages[params.last_own + 1 :])
        # For a branch, what the agent has done since the point at which it begins.
        self._effects = ""
        # The new message takes the place of calls that wait for this client.
        self._replaces_calls = False
        self._settings = ev.ModelSettings()

    async def run(self) -> Reader:
        params = self._params
        agent = await find_agent(self._thread, params.model)
        check_schema("text.format", params.answer_schema, agent)
        self._settings = model_settings(params.settings, agent, self._caller)
        await self._check_instructions()
        if params.conversation:
            return await self._in_conversation()
        if params.previous_response_id:
            previous = await Reader.stored(self._thread, params.previous_response_id, "previous_response_id")
            return await self._after(await previous.caught_up())
        if resent := await self._resent():
            return await self._after(resent)
        self._earlier, self._said = _split(params.messages)
        if params.approvals and not self._said:
            raise _not_asked("approval request", params.approvals[-1].approval_request_id)
        earlier, unused = await self._attempt.in_new_session()
        return earlier or await (self._begin(unused, Kept()) if unused else self._in_new_session())

    async def _check_instructions(self) -> None:
        params, way_out = self._params, "put it in the agent's config"
        given = [f"{each.id}.role" for each in params.messages if each.role == "system" and each.text]
        if param := "instructions" if params.instructions else next(iter(given), ""):
            if self._caller.user:
                raise unsupported(param, "a user token cannot speak for the application", way_out)
            if not await self._reads_notes():
                raise unsupported(param, "a decision agent or a workflow reads no instructions")

    async def _reads_notes(self) -> bool:
        agent = await find_agent(self._thread, self._params.model)
        return not (agent.decides or agent.is_workflow)

    # Where it goes on from.

    async def _resent(self) -> Reader | None:
        """The response at the end of a resent history, unless the client has changed that history."""
        params = self._params
        item = params.messages[params.last_own].id if params.last_own >= 0 else self._answered_item()
        if not item or any(each.role == "assistant" for each in self._earlier):
            return None
        previous = await Reader.of_item(self._thread, item, approves=self._approves)
        if not previous or previous.session.agent != params.model:
            return None
        is_same = previous.output.kept.history in ("", params.history_before)
        return previous if is_same or previous.output.asked or not self._said else None

    def _answered_item(self) -> str:
        answered = [each.call_id for each in self._earlier if each.role == "tool"]
        answered += [each.approval_request_id for each in self._params.approvals]
        return next(filter(place_of, answered), "")

    async def _in_conversation(self) -> Reader:
        params = self._params
        session = await conversations.session_for(
            self._thread, params.conversation, params.model, params.user
        )
        thread = self._thread.beside(session.session_id)
        self._check_fits(session)
        if earlier := await self._attempt.in_session(session.session_id):
            return earlier
        events = await look_back(thread, session.last_seq, is_from_client)
        last = events[0] if events and is_from_client(events[0]) else ev.Event()
        if replied := await self._replied_before(thread, events):
            return replied
        previous = None
        if item := self._answered_item():
            previous = await Reader.of_item(thread, item, approves=self._approves)
            if not previous or previous.session.session_id != session.session_id:
                raise _not_asked("call", item)
        elif session.turn_status in HELD:
            hold, *_ = await look_back(thread, session.last_seq, lambda each: each.HasField("turn_hold"))
            previous = await Reader.around(thread, session.session_id, hold.seq, approves=self._approves)
        elif last.turn_id and last.turn_id == session.turn_id and session.turn_status not in FINAL:
            raise _busy()
        if previous and (answered := await self._answer(previous)):
            return answered
        commands = await self._commands(thread, session.last_seq, Kept.of(last.inbox_spliced.accepted))
        # Of two requests at once, only one can follow the last.
        commands[-1].idempotency_key = f"responses:after:{last.seq}"
        if reader := await self._send(thread, commands):
            return reader
        raise _busy()

    async def _replied_before(self, thread: Thread, events: Sequence[ev.Event]) -> Reader | None:
        """If an earlier attempt answered a workflow's question, which leaves no request in the log."""
        if not (self._attempt.may_repeat and self._said):
            return None
        questions = {each.tool_dispatch.call_id for each in events if each.tool_dispatch.wait.for_input}
        reply = next((each for each in reversed(events) if each.tool_result.call_id in questions), None)
        holds = [each.seq for each in events if reply and each.HasField("turn_hold") and each.seq < reply.seq]
        if not (holds and reply and reply.tool_result.text == "\n\n".join(each.text for each in self._said)):
            return None
        asked = await Reader.around(thread, thread.session_id, holds[-1], approves=self._approves)
        if not asked:
            return None
        response = await self._response(thread, asked.output.ref.input_seq, asked.output.end_seq)
        if not await self._attempt.may_have_begun(response, reply.time.ToMilliseconds()):
            return None
        if await Answers(asked, self._params).send_reply(self._said, self._attempt.key):
            return await self._continued(asked, has_answered=True)
        return None

    async def _after(self, previous: Reader) -> Reader:
        output, session, thread = previous.output, previous.session, previous.thread
        self._check_fits(session)
        if not output.end_seq:
            way_out = "wait until it has ended, or cancel it"
            raise bad_value("previous_response_id", "that response is still in progress", way_out)
        if answered := await self._attempt.in_branch_of(session) or await self._answer(previous):
            return answered
        # Only its own requests add to a conversation.
        if not output.kept.conversation and await previous.is_latest():
            commands = await self._commands(thread, output.end_seq, output.kept)
            # Two requests may go on from one response at once. The first to differ from the other branches.
            for place, command in enumerate(commands):
                command.idempotency_key = f"responses:after:{output.ref.input_seq}:{place}"
            if reader := await self._send(thread, commands):
                return reader
        if not self._said:
            raise answered_otherwise()
        return await self._branch(previous)

    def _check_fits(self, session: api.Session) -> None:
        way_out = "start a new conversation for another"
        if session.agent != self._params.model:
            raise bad_value("model", f"the conversation is with the agent {session.agent!r}", way_out)
        if self._params.user not in ("", session.user) and not self._caller.user:
            raise bad_value("user", "the conversation is not this user's", way_out)

    async def _branch(self, previous: Reader) -> Reader:
        output = previous.output
        effects = await effects_after(previous.thread, output.end_seq, [output.turn_id])
        if (standing := [each for each in effects if each.stands]) and await self._reads_notes():
            self._effects = note_of(standing)
        await self._submission(0)
        if not self._caller.user:
            fork = api.ForkSessionRequest(
                session_id=output.ref.session_id, turn_id=output.turn_id, idempotency_key=self._attempt.key
            )
            try:
                branch = await self._thread.call(fork)
            except Refused as refused:
                if refused.reason != reasons.REFUSAL_REASON_WRONG_STATUS:
                    raise
            else:
                return await self._begin(branch.session_id, output.kept)
        # A user token may not fork, and nobody can at a turn with no finished step.
        self._earlier = [*await _history(previous), *self._earlier]
        return await self._in_new_session(previous.session)

    async def _in_new_session(self, source: api.Session | None = None) -> Reader:
        # A request that is refused must leave no session behind.
        await self._submission(0)
        creation = api.CreateSessionRequest(agent=self._params.model, idempotency_key=self._attempt.key)
        if not self._caller.user:
            creation.user = source.user if source else self._params.user
            creation.metadata = source.metadata if source else self._attempt.metadata
        return await self._begin((await self._thread.call(creation)).session_id, Kept())

    async def _begin(self, session_id: str, before: Kept) -> Reader:
        """Sends the first request of a new session or a branch."""
        thread = self._thread.beside(session_id)
        if self._attempt.key and (earlier := await self._attempt.in_session(session_id)):
            return earlier
        commands = await self._commands(thread, (await thread.status()).watermark, before)
        commands[-1].idempotency_key = self._attempt.message_id
        if reader := await self._send(thread, commands):
            return reader
        raise _busy()

    # Answers to what a response asked.

    async def _answer(self, previous: Reader) -> Reader | None:
        """Sends the request's answers. Returns the response, unless a new turn is still to be started."""
        output, params = previous.output, self._params
        for each in self._earlier:
            if each.role == "tool" and each.call_id not in output.asked:
                raise _not_asked("call", each.call_id)
        answers = Answers(previous, params)
        if answers.missing and not (self._said or params.approvals):
            raise answers.incomplete()
        if answers.missing and self._said:
            waiting = {each.request_id for each in (await previous.thread.status()).actions}
            self._replaces_calls = not waiting.isdisjoint(answers.missing.values())
            # It may not cancel a call that may have taken effect.
            if self._replaces_calls and self._caller.user:
                raise answers.incomplete()
        if self._said:
            await self._submission(0)
        elif answers.commands and answers.changed:
            self._earlier = await answers.as_messages(from_user=bool(self._caller.user))
            self._replaces_calls = True
            return None
        elif answers.commands:
            if params.metadata not in ({}, output.kept.metadata):
                why = "a response that only answers calls has that of the response that made them"
                raise unsupported("metadata", why, "send the same, or none")
            for note in await self._notes(previous.thread, output.end_seq, [], Kept()):
                await previous.thread.send(note)
        await answers.send()
        later_turns = await answers.send_to_parked()
        self._earlier = [each for each in self._earlier if each.role != "tool"]
        if self._said and not await answers.send_reply(self._said, self._attempt.key):
            return None
        if later_turns and not (answers.commands or self._said):
            return await self._response(previous.thread, later_turns[-1], later_turns[0] - 1)
        return await self._continued(previous, has_answered=bool(answers.commands or self._said))

    async def _continued(self, previous: Reader, *, has_answered: bool) -> Reader:
        """A request with no input at all resumes a turn that has stopped, or asks how a wait came out."""
        output, thread = previous.output, previous.thread
        if not output.open.hold or (output.asked and not has_answered):
            raise _no_input()
        if output.open.hold.status != ev.TURN_STATUS_SUSPENDED and await previous.still_holds():
            turn_id, key = output.open.held_turn_id, f"responses:resume:{output.end_seq}"
            await thread.call(
                api.ResumeRequest(session_id=thread.session_id, turn_id=turn_id, idempotency_key=key)
            )
        follows = output.ref.start if self._params.previous_response_id else ""
        reader = await self._response(thread, output.ref.input_seq, output.end_seq, follows)
        if has_answered:
            return reader
        seen = (await reader.caught_up()).output
        # If it still waits for somebody else, the last response is the latest news.
        return await _opened(thread, seen.ref if seen.end_seq or not seen.open.hold else output.ref)

    # A new turn.

    async def _commands(self, thread: Thread, after: int, before: Kept) -> Commands:
        """`before` is of the request that it follows."""
        submission = await self._submission(after)
        # A message replaces a turn that has stopped, but queues behind one that waits for somebody else.
        status = (await thread.status()).session.turn_status
        submission.supersede = self._replaces_calls or status in HELD - {ev.TURN_STATUS_SUSPENDED}
        notes = await self._notes(thread, after, self._earlier, before)
        if self._effects and not self._caller.user:
            notes.append(api.InjectRequest(text=self._effects, idempotency_key="responses:effects"))
        return [*notes, submission]

    async def _notes(
        self, thread: Thread, after: int, earlier: Sequence[Message], before: Kept
    ) -> list[api.InjectRequest]:
        """`instructions` hold for one request, where a message with the role `system` stays."""
        instructions = self._params.instructions or (_NO_INSTRUCTIONS if before.instructions else "")
        system = (each for each in self._params.messages if each.role == "system")
        messages = [*system, Message("", "system", [instructions]), *earlier]
        if self._caller.user or not any(each.text or each.calls for each in messages):
            return []
        if earlier and not await self._reads_notes():
            return []
        # This stands for the request, which may be only answers, in the keys of the notes.
        request = Message(f"{self._attempt.message_id}.{after}", "user", [_GO_ON])
        stored = await StoredMessages.look_up(thread, [*messages[: len(messages) - len(earlier)], request])
        commands = await asyncio.to_thread(
            stored.commands, ChatRequest([*messages, request]), request, from_user=False
        )
        return [each for each in commands if isinstance(each, api.InjectRequest)]

    async def _submission(self, after: int) -> api.SubmitRequest:
        """It is checked at once, so that a request that is refused leaves no notes or answers behind."""
        params = self._params
        check_parts(self._said)
        parts: list[Part] = [part for each in self._said for part in each.parts]
        if not self._said and self._earlier and self._earlier[-1].role == "tool":
            parts = [_GO_ON]
        text, images = Message("", "user", parts).as_request()
        if not text.strip():
            raise _no_input()
        kept = Kept(
            instructions=clip(params.instructions, _KEPT_INSTRUCTIONS_BYTES) or None,
            metadata=params.metadata,
            previous_response_id=params.previous_response_id or None,
            conversation=params.conversation or None,
            format=params.format,
            after=after,
            body=params.digest,
            history=params.history,
            nonce=secrets.token_hex(8),
        )
        submission = api.SubmitRequest(
            text=await self._with_notes(text) if self._caller.user else text,
            images=images,
            client_tools=params.tools,
            answer_schema=params.answer_schema,
            model_settings=self._settings if self._settings.ListFields() else None,
            message_id=self._attempt.message_id,
            client_data=kept.model_dump_json(exclude_defaults=True).encode(),
        )
        await asyncio.to_thread(check_fields, submission)
        await check_documents(submission, self._caller.tenant)
        return submission

    async def _with_notes(self, text: str) -> str:
        """A user token can add no notes, so they go with the user's own words."""
        lines = "\n".join(line for each in self._earlier for line in quoted_lines(each))
        if not (lines or self._effects) or not await self._reads_notes():
            return text
        room = max(1, (MAX_INPUT_BYTES - len(text.encode())) // 3)
        latest = lines.encode()[-room:].decode(errors="ignore")
        notes = [latest and USERS_HISTORY.format(latest), self._effects[:room]]
        return "\n\n".join(filter(None, [*notes, text]))

    async def _send(self, thread: Thread, commands: Commands) -> Reader | None:
        """None if a request other than an earlier attempt at this one has used one of their keys."""
        for command in commands:
            command.session_id = thread.session_id
            try:
                receipt = await thread.call(command)
            except Refused as refused:
                if refused.reason != reasons.REFUSAL_REASON_KEY_CONFLICT:
                    raise
                return await self._attempt.in_session(thread.session_id)
        assert isinstance(command, api.SubmitRequest)
        return await self._response(
            thread, receipt.input_seq, Kept.model_validate_json(command.client_data).after
        )

    async def _response(self, thread: Thread, input_seq: int, after: int, follows: str = "") -> Reader:
        flags = self._params.background, self._params.store, self._approves
        return await _opened(thread, ResponseId(thread.session_id, input_seq, after, *flags, follows))


def _split(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """Before the user's messages at the end. Instructions are left out."""
    said = [each for each in messages if each.role != "system"]
    start = max((index + 1 for index, each in enumerate(said) if each.role != "user"), default=0)
    return said[:start], said[start:]


async def _opened(thread: Thread, ref: ResponseId) -> Reader:
    if not (reader := await Reader.open(thread, ref)):
        raise unavailable("the session was deleted or restored while the request was stored")
    return reader


async def _history(previous: Reader) -> list[Message]:
    """What was said up to the end of a response."""
    found = []
    for entry in (await previous.thread.snapshot()).entries:
        if entry.seq <= previous.output.end_seq:
            if entry.input.input.kind in (ev.INPUT_KIND_REQUEST, ev.INPUT_KIND_STEER):
                found.append(Message("", "user", [shown_text(entry.input.input)]))
            elif entry.HasField("answer"):
                found.append(Message("", "assistant", [entry.answer.text]))
    return found


def _no_input() -> ApiError:
    return bad_value("input", "it does not end in a user's message or an answer to a call", "send one")


def _not_asked(kind: str, name: str) -> ApiError:
    why = f"the response that it goes on from has no {kind} {name[:80]!r}"
    return bad_value("input", why, "send the id of the response that has it as previous_response_id")


def _busy() -> ApiError:
    message = "the conversation has another response in progress"
    way_out = "wait until that has ended, or cancel it"
    return ApiError(409, message, way_out, code="conversation_locked", param="conversation")
