"""Decides what a request is, and stores it: a retry, a new message, results, an edit or a regenerate."""

import asyncio
import dataclasses
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from pilothouse._common.limits import MAX_INPUT_BYTES
from pilothouse._common.text import clip, compact_json
from pilothouse._http.conversation.effects import Effect, effects_after, note_of
from pilothouse._http.conversation.messages import ChatRequest, Message, is_question
from pilothouse._http.conversation.run import Run
from pilothouse._http.conversation.stored import USERS_HISTORY, StoredMessages, quoted_lines
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.openai.chat.history import (
    ASKING,
    METADATA_KEY,
    WAITING,
    Branch,
    Family,
    Fit,
    History,
    Said,
)
from pilothouse._http.openai.chat.request import Completion
from pilothouse._http.openai.errors import bad_value, unsupported
from pilothouse._http.openai.settings import check_schema, model_settings
from pilothouse._log.awaits import is_for_user
from pilothouse._log.events import HELD
from pilothouse._server.request_checks import check_documents, check_fields
from pilothouse.errors import Refused, unavailable
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import WhoAmIResponse

# A message that quotes the one it replaces, and adds this much, is a front end's task and not an edit.
_TASK_LENGTH = 100
_MOST_ATTEMPTS = 32
# For this long, the same request resumes a turn that has failed.
_RESUME_SECONDS = 600
_MOST_QUOTED_IDS = 200


@dataclass
class Placed:
    run: Run
    # The ids of texts that the client has from its last request.
    seen: set[str] = field(default_factory=set)
    # The tools that had acted in the part of the conversation that the request left behind.
    stands: Sequence[str] = ()


class OpenRequests:
    """The messages whose answers clients of this process are waiting for."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def __contains__(self, message_id: str) -> bool:
        return message_id in self._counts

    @contextmanager
    def holding(self, message_id: str) -> Iterator[None]:
        self._counts[message_id] += 1
        try:
            yield
        finally:
            self._counts[message_id] -= 1
            if not self._counts[message_id]:
                del self._counts[message_id]


async def place(
    thread: Thread, completion: Completion, agent: api.AgentSummary, others: OpenRequests, stack: ExitStack
) -> Placed:
    """The request is among the open ones until `stack` is closed."""
    caller = await thread.caller()
    if caller.user and completion.body.metadata:
        raise unsupported("metadata", "a user token cannot set it", "leave it out, or use an API key")
    for each in completion.chat.messages if caller.user else ():
        if each.role == "system" and each.text.strip():
            why = "a user token cannot speak for the application"
            raise unsupported(f"{each.id}.role", why, "put it in the agent's config")
    check_schema("response_format", completion.chat.answer_schema, agent)
    settings = model_settings(completion.body.settings, agent, caller)
    completion = dataclasses.replace(
        completion, chat=dataclasses.replace(completion.chat, model_settings=settings)
    )
    history = await asyncio.to_thread(History, completion, caller)
    for message in (history.last_user, history.message):
        stack.enter_context(others.holding(message.id))
    placer = _Placer(thread, completion, agent, history, caller, others)
    for _ in range(_MOST_ATTEMPTS):
        try:
            return await placer.place()
        except Refused as refused:
            # Another request has gone on from the same answer, so this one belongs elsewhere.
            if refused.reason != errors_pb2.REFUSAL_REASON_KEY_CONFLICT:
                raise
    raise unavailable("too many requests are going on from the same messages at once")


class _Placer:
    def __init__(
        self,
        thread: Thread,
        completion: Completion,
        agent: api.AgentSummary,
        history: History,
        caller: WhoAmIResponse,
        others: OpenRequests,
    ) -> None:
        self._open = others
        self._thread = thread
        self._completion = completion
        self._agent = agent
        self._history = history
        self._caller = caller
        self._family = Family(thread, history, agent.name, for_end_user=bool(caller.user))
        # Of any session that it makes. With a key, requests that race make the same one.
        self._name = self._family.prefix + (completion.idempotency_key or secrets.token_hex(16))
        self._reads_notes = not (agent.decides or agent.is_workflow)

    async def place(self) -> Placed:
        history, completion = self._history, self._completion
        may_repeat = bool(completion.idempotency_key or completion.retry)
        is_opening = not (history.is_named or history.earlier or may_repeat)
        branches: list[Branch] = []
        async for branch in self._family.branches(only_failed=is_opening):
            if (call := self._answered_call(branch)) and not self._needs_a_new_turn(branch, call):
                return await self._send_results(branch, call)
            if branch.own and self._repeats(branch, branch.own):
                return await self._follow(branch, branch.own)
            branches.append(branch)
            if branch.goes_on and branch.rank == (True, Fit.WHOLE) and not (may_repeat or history.results):
                break
        # Nothing is cancelled or made for a message that will be refused.
        await self._check()
        best = max((each.rank for each in branches), default=None)
        fitting = [each for each in branches if each.anchor and each.rank == best]
        if head := next((each for each in fitting if each.goes_on), None):
            return await self._go_on(head)
        # The first attempt may have got no further than making its session.
        empty = (each for each in branches if not each.said)
        if completion.retry and not fitting and (begun := next(empty, None)):
            self._name = begun.session.name
        related = branches if history.is_named else []
        if fitting:
            related = [each for each in branches if each in fitting or each.quotes]
        again = [(each, each.own) for each in related if each.own]
        # Forks keep the ids of turns, so several ids mean several conversations with the same history.
        origins = {each.anchor and each.anchor.turn_id for each in [b for b, _ in again] or fitting}
        is_sure = history.is_attributed or len(origins) <= 1
        if again and is_sure and (placed := await self._regenerate(*again[0])):
            return placed
        return await self._branch([b for b, _ in again] + [b for b in related if not b.own], is_sure=is_sure)

    def _answered_call(self, branch: Branch) -> api.Entry | None:
        """The last of the session's calls whose results the request brings. A call's id is unique."""
        ids = {each.call_id for each in self._history.results}
        return next((each for each in reversed(branch.entries) if each.call.call.call_id in ids), None)

    def _needs_a_new_turn(self, branch: Branch, call: api.Entry) -> bool:
        """The results come with more than the waiting turn was asked for. A new one gets them quoted."""
        asks_more = self._completion.chat.asks_more_than(branch.request_of(call.turn_id))
        return bool(branch.own) or (asks_more and branch.waits_for_client(call.turn_id))

    def _repeats(self, branch: Branch, own: Said) -> bool:
        if key := self._completion.idempotency_key:
            return key == own.idempotency_key or branch.session.name == self._name
        if own != branch.said[-1] or not self._completion.chat.asks_as(branch.request_of(own.turn_id)):
            return False
        # The error told the client to send the same request again.
        if branch.has_failed(own.turn_id) and branch.idle_seconds < _RESUME_SECONDS:
            return True
        retry = self._completion.retry
        return bool(retry and retry.may_follow(*branch.times_of(own)))

    async def _check(self) -> None:
        message = self._history.message
        request = self._completion.chat
        [submit] = StoredMessages("").commands(request, message, from_user=True)
        await asyncio.to_thread(check_fields, submit)
        await check_documents(submit, self._caller.tenant)

    async def _send_results(self, branch: Branch, call: api.Entry) -> Placed:
        self._thread.session_id = branch.session.session_id
        await self._answer_calls()
        # The call may be of a turn that held up the request's own.
        own = next((each for each in branch.said if each.id == self._history.last_user.id), None)
        turn_id = own.turn_id if own else call.turn_id
        await self._resume_if_failed(branch, turn_id)
        run = Run(self._thread, ChatRequest(()))
        await run.join(turn_id, call.seq, also={call.turn_id})
        return Placed(run)

    async def _answer_calls(self) -> None:
        snapshot = await self._thread.status()
        for command in list(self._completion.chat.answers(snapshot, from_user=bool(self._caller.user))):
            await self._thread.send(command)

    async def _go_on(self, branch: Branch, notes: Sequence[str] = ()) -> Placed:
        self._thread.session_id = branch.session.session_id
        message = self._history.message
        if branch.anchor and (placed := await self._answer_question(branch, branch.anchor)):
            return placed
        if self._history.follows_results:
            await self._answer_calls()
        own = await self._store([*branch.unseen, message], notes, branch.anchor)
        if self._history.follows_results:
            branch = await self._family.read(branch.session.session_id)
        return await self._follow(branch, own)

    async def _answer_question(self, branch: Branch, anchor: Said) -> Placed | None:
        """None if the message follows no question, or one whose time ran out."""
        history = self._history
        asked = history.question_before(len(history.said) - 1)
        waits = [each.call for each in branch.entries if each.call.wait.for_user]
        if not asked or (waits and waits[-1].result.status not in (0, ev.RESULT_STATUS_OK)):
            return None
        for action in branch.holding:
            if asks_the_user(action) and action.summary.strip() in asked:
                # With the key, a retry cannot answer the next question too.
                answer = api.RespondRequest(
                    request_id=action.request_id,
                    result=history.message.text,
                    idempotency_key=history.message.id,
                )
                await self._thread.send(answer)
                break
        await self._resume_if_failed(branch, anchor.turn_id)
        run = Run(self._thread, ChatRequest(()))
        await run.join(anchor.turn_id, anchor.seq, counted_after=branch.session.last_seq)
        return Placed(run, branch.seen())

    async def _regenerate(self, branch: Branch, own: Said) -> Placed | None:
        """Answers without repeating what the turn did. None if it did nothing, and can simply run again."""
        first = branch.request_of(own.turn_id)
        # A setting may be what made it fail, and a resumed turn would keep that.
        is_corrected = branch.has_failed(own.turn_id) and not self._completion.chat.asks_as(first)
        if not (branch.has_ended(own.turn_id) or is_corrected):
            self._check_same_form(first)
            return await self._follow(branch, own)
        thread = self._thread.beside(branch.session.session_id)
        effects = await effects_after(thread, own.seq)
        if not (of_turn := [each for each in effects if each.turn_id == own.turn_id]):
            return None
        self._check_same_form(first)
        # Whoever repeats a request that waited for an approval is asking for its outcome.
        if self._caller.user or is_corrected or not self._reads_notes or any(each.asked for each in of_turn):
            return await self._follow(branch, own)
        if not await self._fork(branch, own.turn_id, of_turn[-1].step):
            return await self._follow(branch, own)
        later = [each for each in effects if each.turn_id != own.turn_id and each.stands]
        await self._inject([note_of(later)] if later else [])
        fork = await self._family.read(self._thread.session_id)
        await self._thread.send(api.ResumeRequest(turn_id=own.turn_id, idempotency_key=self._name))
        placed = await self._follow(fork, own, counted_after=fork.session.last_seq)
        placed.stands = [each.call.name for each in later]
        return placed

    def _check_same_form(self, first: ev.Input) -> None:
        """The turn of the `first` request is to answer this one, so it must give what this one asks for."""
        why = "the agent has already acted on this message, or is still at work on it"
        chat, way_out = self._completion.chat, "send what the first request had, or a new message"
        if chat.answer_schema != first.answer_schema:
            raise bad_value("response_format", why, way_out)
        if any(each.forced for each in chat.tools) and not any(each.forced for each in first.client_tools):
            raise bad_value("tool_choice", why, way_out)

    async def _branch(self, related: Sequence[Branch], *, is_sure: bool) -> Placed:
        """Goes on in a new session. Unless it `is_sure`, the related ones may be other people's."""
        effects: dict[str, Effect] = {}
        for branch in reversed(related):
            effects |= {each.call.call_id: each for each in await self._leave(branch, cancels=is_sure)}
        standing = [each for each in effects.values() if each.stands]
        notes = [note_of(standing, names_only=not is_sure)] if standing and self._reads_notes else []
        source = next((each for each in related if each.anchor), None)
        if (
            source
            and source.anchor
            and not self._caller.user
            and await self._fork(source, _last_kept(source, source.anchor))
        ):
            placed = await self._go_on(await self._family.read(self._thread.session_id), notes)
        else:
            await self._create()
            placed = await self._follow(None, await self._store(self._history.said, notes))
        placed.stands = [each.call.name for each in standing]
        return placed

    async def _leave(self, branch: Branch, *, cancels: bool) -> list[Effect]:
        """Stops the turns that the request replaces, lest both branches act. Returns what they did."""
        if not branch.later:
            return []
        thread, first = self._thread.beside(branch.session.session_id), branch.later[0]
        last, text = branch.later[-1].text, self._history.message.text
        is_task = last in text and len(text) > len(last) + _TASK_LENGTH
        # Without an anchor, only a history that starts again, or that it quotes, is known to replace it.
        if cancels and not is_task and (branch.anchor or branch.quotes or not self._history.earlier):
            for said in reversed(branch.later):
                # A program may go on from one answer in several ways at once.
                is_wanted = said.id in self._open or branch.waits_for_client(said.turn_id)
                if not (is_wanted or branch.has_ended(said.turn_id)):
                    await thread.send(api.CancelRequest(turn_id=said.turn_id, reason="the user went back"))
        return await effects_after(thread, first.seq)

    async def _fork(self, branch: Branch, turn_id: str, step: int = 0) -> bool:
        """False if there is no finished step to copy."""
        request = api.ForkSessionRequest(
            session_id=branch.session.session_id, turn_id=turn_id, step=step, name=self._name
        )
        try:
            self._thread.session_id = (await self._thread.call(request)).session_id
        except Refused as refused:
            if refused.reason == errors_pb2.REFUSAL_REASON_WRONG_STATUS:
                return False
            if refused.reason != errors_pb2.REFUSAL_REASON_NAME_TAKEN:
                raise
            await self._thread.open(self._name, self._agent.name, create=False)
        return True

    async def _create(self) -> None:
        request = api.CreateSessionRequest(agent=self._agent.name, name=self._name)
        if not self._caller.user:
            request.user = self._completion.user
            metadata = self._completion.body.metadata | {METADATA_KEY: self._history.family}
            request.metadata = compact_json(metadata).encode()
        self._thread.session_id = (await self._thread.call(request)).session_id

    async def _inject(self, notes: Sequence[str]) -> None:
        for note in notes:
            await self._thread.send(api.InjectRequest(text=note, idempotency_key=f"note:{self._name}"))

    async def _store(self, said: Sequence[Message], notes: Sequence[str], after: Said | None = None) -> Said:
        """The last is the new message, and the session lacks the others."""
        *earlier, message = said
        if not self._caller.user:
            await self._inject(notes)
        elif self._reads_notes:
            # A user token can add no notes, so they go with the user's own words.
            room = (MAX_INPUT_BYTES - len(message.text.encode())) // 3
            lines = "\n".join(line for each in earlier for line in quoted_lines(each))
            before = [USERS_HISTORY.format(lines)] if lines else []
            parts = [clip(each, room) for each in (*before, *notes) if room > _TASK_LENGTH]
            message = dataclasses.replace(message, parts=[*parts, *message.parts])
        messages = [*self._history.instructions, *earlier, message]
        stored = await StoredMessages.look_up(self._thread, messages)
        request = dataclasses.replace(self._completion.chat, messages=messages)
        *injections, submit = stored.commands(request, message, from_user=bool(self._caller.user))
        for injection in injections:
            await self._thread.send(injection)
        assert isinstance(submit, api.SubmitRequest)
        submit.session_id, submit.supersede = self._thread.session_id, False
        # Only one message can follow each, so two conversations that race for a session are never joined.
        submit.idempotency_key = f"chat:after:{after.seq if after else 0}"
        quoted = [] if after else [each.id for each in earlier[-_MOST_QUOTED_IDS:]]
        kept = {"idempotency_key": self._completion.idempotency_key, "quoted": quoted}
        if any(kept.values()):
            submit.client_data = compact_json(kept).encode()
        receipt: api.SubmitResponse = await self._thread.call(submit)
        return Said(receipt.input_seq, receipt.turn_id, message.id, message.text)

    async def _follow(self, branch: Branch | None, own: Said, counted_after: int = 0) -> Placed:
        """The reply also has what was said since the client's last one, as by a timer's turn."""
        run = Run(self._thread, ChatRequest(()))
        if branch:
            self._thread.session_id = branch.session.session_id
            await self._resume_if_failed(branch, own.turn_id)
            await self._clear_the_way(branch, own)
        if not (branch and branch.anchor):
            await run.join(own.turn_id, own.seq, counted_after=counted_after)
            return Placed(run)
        anchor = branch.anchor
        since = [each for each in branch.entries if each.seq > anchor.seq]
        turns = {each.turn_id for each in since if each.seq < own.seq} | {branch.session.turn_id}
        turns |= set(branch.session.queued_turn_ids)
        turns -= {each.turn_id for each in branch.later if each.seq > own.seq}
        # A client that left in mid-answer does not want the rest.
        is_owed = WAITING in branch.answer or ASKING in branch.answer or self._history.follows_results
        turns -= {""} if is_owed else {"", anchor.turn_id}
        await run.join(own.turn_id, anchor.seq, also=turns, counted_after=counted_after or own.seq)
        return Placed(run, branch.seen(but=own.turn_id))

    async def _resume_if_failed(self, branch: Branch, turn_id: str) -> None:
        if branch.has_failed(turn_id) and not branch.holding:
            await self._thread.send(api.ResumeRequest(turn_id=turn_id, if_held=api.HOLD_KIND_FAILED))

    async def _clear_the_way(self, branch: Branch, own: Said) -> None:
        """Cancels an earlier turn that is held, unless it waits for anybody but this client."""
        session = branch.session
        if session.turn_status not in HELD or session.turn_id == own.turn_id or branch.has_ended(own.turn_id):
            return
        # A child that was answered has yet to tell its parent, so a suspended turn may have no actions.
        is_stuck = session.turn_status != ev.TURN_STATUS_SUSPENDED and not branch.holding
        if is_stuck or branch.waits_for_client(session.turn_id):
            reason = f"superseded by {own.turn_id}"
            await self._thread.send(api.CancelRequest(turn_id=session.turn_id, reason=reason))


def asks_the_user(action: api.PendingAction) -> bool:
    """A workflow's other questions are for staff. Only a user token is told `for_user`."""
    call = ev.ToolCall(name=action.tool, arguments=action.arguments)
    return is_question(action) and (action.for_user or is_for_user(call))


def _last_kept(branch: Branch, anchor: Said) -> str:
    """The last turn to answer before the message that is replaced."""
    before = (each for each in reversed(branch.entries) if each.seq < branch.later[0].seq)
    answered = (each.turn_id for each in before if each.HasField("answer") and branch.has_ended(each.turn_id))
    latest = next(answered, "")
    # The anchor's own turn may have made only calls, or have ended after the next message came.
    is_after = any(each.turn_id == latest and each.seq > anchor.seq for each in branch.entries)
    return latest if latest and is_after else anchor.turn_id
