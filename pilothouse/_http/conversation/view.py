"""Makes the changes that bring a client's messages up to date with the transcript.

A first run, a retry and a reconnect all work this way.
"""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import assert_never

from pilothouse._http.conversation.changes import (
    Call,
    Change,
    Result,
    Retracted,
    Rewritten,
    Sleep,
    TextDelta,
    TextEnd,
    TextStart,
    Triggered,
    Writer,
)
from pilothouse._http.conversation.messages import Message
from pilothouse._http.conversation.stored import StoredMessages, logged_id, seq_in_id, shown_text
from pilothouse._log.approvals import with_arguments
from pilothouse._log.events import enum_word
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.events_pb2 import ToolCall

REASONING = ".reasoning"
_UNEXPECTED = "The tool failed unexpectedly."

Changes = Iterator[Change]


class View:
    def __init__(
        self,
        messages: Sequence[Message],
        snapshot: api.GetSnapshotResponse,
        turns: Collection[str],
        since: int,
        covered: Container[int],
        *,
        hides_unchecked: bool = False,
    ) -> None:
        """Shows these turns. Of their entries up to `since`, it only completes those that the client has.

        `covered` has the seqs of the events that the snapshot was folded from. With `hides_unchecked`, no
        call is shown while it may wait for an approval: a client takes an unanswered call for one of its own.
        """
        self._hides_unchecked = hides_unchecked
        self.turns = turns
        self._timers: set[str] = set()
        self.client = ClientMessages(messages)
        self._session_id = snapshot.session.session_id
        others = {entry.seq for entry in snapshot.entries if entry.turn_id not in turns}
        held = {seq_in_id(self._session_id, each.id.removesuffix(REASONING)) for each in messages}
        seqs = {seq for seq in held - others if seq and seq in covered}
        self._shown = {logged_id(self._session_id, seq) for seq in seqs}
        # A client that was cut off in mid-turn is owed all that followed, however long ago that was.
        first = min((entry.seq for entry in self._own(snapshot.entries)), default=0)
        self._since = since = min([since, *(seq for seq in seqs if seq >= first)])
        stored = StoredMessages.among(snapshot)
        found = (stored.find(each) for each in messages if each.role == "user")
        self._inputs = {each.input_seq for each in found if each}
        # A client may rename our messages, but not calls. So one that has a call has the text before it.
        calls = (
            entry.seq for entry in self._own(snapshot.entries) if entry.call.call.call_id in self.client.calls
        )
        self._text_since = max([since, *calls])

    def show(self, entries: Sequence[api.Entry], pending_calls: Collection[str] = ()) -> Changes:
        """The `pending_calls` are sent even if the client has them, since a run names only its own."""
        entries = _without_queued(self._own(entries))
        # The text of an attempt that failed has left the transcript.
        retracted = self._shown - {self._id(entry) for entry in entries}
        self._shown -= retracted
        yield from self.client.retract(
            name + suffix for name in sorted(retracted) for suffix in (REASONING, "")
        )
        parent_id = ""
        client_tools: set[tuple[str, str]] = set()
        for entry in entries:
            match kind := entry.WhichOneof("item"):
                case "input":
                    client_tools.update((entry.turn_id, tool.name) for tool in entry.input.input.client_tools)
                    yield from self._input(entry)
                case "answer":
                    parent_id = self._id(entry)
                    yield from self._answer(entry)
                case "call":
                    if entry.call.call.parked_call_id:
                        # Its step has no answer.
                        parent_id = self._id(entry)
                    is_client_tool = (entry.turn_id, entry.call.call.name) in client_tools
                    if entry.call.call.call_id in pending_calls:
                        yield from self.client.call(_as_run(entry.call), parent_id, is_client_tool)
                    yield from self._call(entry, parent_id, is_client_tool)
                case "hold" | "end":
                    # The run reports these as its outcome.
                    pass
                case "compaction" | "goal_set" | "goal_end" | "budget" | "copied" | "fallback" | None:
                    pass
                case "timer_set" | "timer_end":
                    pass
                case _:
                    assert_never(kind)
        if not any(entry.answer.state == api.ANSWER_STATE_STREAMING for entry in entries):
            yield from self.client.close()

    def release(self, entries: Sequence[api.Entry]) -> list[int]:
        """The seqs of shown entries that no later `show` needs, so that each costs no more than a step."""
        answers = [index for index, entry in enumerate(entries) if entry.HasField("answer")]
        ended = {entry.turn_id for entry in entries if entry.HasField("end")}
        done = [
            entry
            for entry in entries[: max(answers, default=0)]
            if entry.input.state != api.INPUT_STATE_ACCEPTED
            and (entry.input.input.kind != ev.INPUT_KIND_REQUEST or entry.turn_id in ended)
            and (entry.call.HasField("result") or not entry.HasField("call"))
        ]
        # A workflow's step may have any number of calls.
        last_step = entries[max(answers, default=0) :]
        done += [each for each in last_step if each.call.call.await_number and each.call.HasField("result")]
        self._shown -= {self._id(entry) for entry in done}
        return [entry.seq for entry in done]

    def show_calls_of_children(self, waiting: Sequence[api.PendingAction]) -> Changes:
        """Of a child the client sees only the external calls, which it must answer."""
        for action in waiting:
            call = ev.ToolCall(call_id=action.call_id, name=action.tool, arguments=action.arguments)
            yield from self.client.call(call, f"{action.call_id}.message")

    def _input(self, entry: api.Entry) -> Changes:
        """Shows an input that the client did not send, such as a steer from the console."""
        sent = entry.input.input
        waits = sent.kind == ev.INPUT_KIND_STEER and entry.input.state != api.INPUT_STATE_APPLIED
        is_current = not waits and entry.input.state != api.INPUT_STATE_REPLACED
        if not is_current or entry.seq <= self._since or entry.seq in self._inputs:
            return
        if sent.HasField("trigger"):
            self._inputs.add(entry.seq)
            yield from self.client.close()
            yield Triggered(self._id(entry), sent.trigger)
        elif is_by_a_person(sent):
            self._inputs.add(entry.seq)
            is_free = sent.message_id and sent.message_id not in self.client.texts
            yield from self.client.write(
                "user", sent.message_id if is_free else self._id(entry), shown_text(sent)
            )

    def _answer(self, entry: api.Entry) -> Changes:
        name = self._id(entry)
        if entry.seq > self._text_since or name in self._shown:
            self._shown.add(name)
            yield from self.client.write("reasoning", name + REASONING, entry.answer.reasoning)
            yield from self.client.write("assistant", name, entry.answer.text)

    def _call(self, entry: api.Entry, parent_id: str, is_client_tool: bool) -> Changes:
        call, result = _as_run(entry.call), entry.call.result
        # A front end runs its tool as soon as it sees the call, so the checks and any approval come first.
        is_checked = entry.call.dispatched or entry.call.HasField("result")
        if (
            call.call_id not in self.client.calls
            and entry.seq > self._since
            and (is_checked or not (is_client_tool or self._hides_unchecked))
        ):
            yield from self.client.call(call, parent_id, is_client_tool)
        if call.call_id in self.client.calls and entry.call.HasField("result"):
            status = enum_word(ev.ResultStatus, result.status)
            yield from self.client.result(call.call_id, result_text(result), status)
        is_timer = entry.call.HasField("wait") and not entry.call.wait.for_input
        if is_timer and not entry.call.HasField("result") and call.call_id not in self._timers:
            self._timers.add(call.call_id)
            yield Sleep(call.call_id, entry.call.wait.expire_time.ToJsonString())

    def _own(self, entries: Sequence[api.Entry]) -> list[api.Entry]:
        return [entry for entry in entries if entry.turn_id in self.turns]

    def _id(self, entry: api.Entry) -> str:
        return logged_id(self._session_id, entry.seq)


def is_by_a_person(sent: ev.Input) -> bool:
    return sent.kind != ev.INPUT_KIND_INJECT and not (
        sent.plugin or sent.goal_round or sent.compacts or sent.HasField("trigger")
    )


def result_text(result: ev.ToolResult) -> str:
    if result.unexpected:
        return _UNEXPECTED
    if result.text or result.status == ev.RESULT_STATUS_OK:
        return result.text
    return enum_word(ev.ResultStatus, result.status).replace("_", " ")


def _as_run(entry: api.CallEntry) -> ToolCall:
    """A front end runs its own tool with what it is sent, so that must be what was approved."""
    return with_arguments(entry.call, entry.approval.arguments)


def _without_queued(entries: Sequence[api.Entry]) -> list[api.Entry]:
    """A client's last user message is its request, so a queued one would displace the turn that waits."""
    ended = {entry.turn_id for entry in entries if entry.HasField("end")}
    requests = sorted((e.seq, e.turn_id) for e in entries if e.input.input.kind == ev.INPUT_KIND_REQUEST)
    # An edited request has several entries.
    first = next((turn_id for _, turn_id in requests if turn_id not in ended), "")
    queued = {seq for seq, turn_id in requests if turn_id not in ended and turn_id != first}
    return [entry for entry in entries if entry.seq not in queued]


class ClientMessages:
    """What the client has. Each method yields the changes that it lacks."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.texts: dict[str, tuple[str, str]] = {each.id: (each.role, each.text) for each in messages}
        self.answered = {each.call_id for each in messages if each.role == "tool"}
        self.calls = self.answered | {call.id for each in messages for call in each.calls}
        self._announced: set[str] = set()
        self._open: TextStart | None = None

    def write(self, role: Writer, message_id: str, text: str) -> Changes:
        held_role, sent = self.texts.get(message_id, (role, ""))
        sent = sent if held_role == role else ""
        if text == sent:
            return
        self.texts[message_id] = role, text
        if not text.startswith(sent):
            yield from self.close()
            yield Rewritten(message_id, role, text)
            return
        if self._open != (start := TextStart(message_id, role)):
            yield from self.close()
            self._open = start
            yield start
        yield TextDelta(message_id, role, text[len(sent) :])

    def close(self) -> Changes:
        start, self._open = self._open, None
        if start:
            yield TextEnd(start.id, start.role)

    def retract(self, message_ids: Iterable[str]) -> Changes:
        ids = list(message_ids)
        if [each for each in ids if self.texts.pop(each, ("", ""))[1]]:
            yield from self.close()
            yield Retracted(ids)

    def call(self, call: ToolCall, parent_id: str, is_client_tool: bool = False) -> Changes:
        """At most once in a run."""
        if call.call_id in self._announced:
            return
        self._announced.add(call.call_id)
        self.calls.add(call.call_id)
        yield from self.close()
        arguments = call.arguments.decode(errors="replace").strip() or "{}"
        yield Call(call.call_id, call.name, arguments, parent_id, is_client_tool)

    def result(self, call_id: str, text: str, status: str) -> Changes:
        if call_id not in self.answered:
            self.answered.add(call_id)
            yield from self.close()
            yield Result(call_id, text, status)
