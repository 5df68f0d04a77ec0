"""A system that skips work must fail the benchmark's checks."""

import json
import zlib

import pytest

from bench.callers.logs import check_log
from bench.callers.loops import Load, closed_loop
from bench.callers.system import System, check_counts
from bench.measures.streaming import Seen, check_every_chunk_came, delays_while_all_stream
from bench.workload import WrongResult, check_stored, following, model_reply, opening
from pilothouse.v1 import events_pb2 as ev


def conversation(length=6):
    texts = [opening()]
    while len(texts) < length:
        texts.append(following(texts[-1]))
    return texts


def log_of(texts):
    events = [ev.Event(inbox_spliced=ev.InboxSpliced(accepted=ev.Input(text=texts[0])))]
    for call, result in (texts[1:3], texts[3:5]):
        events += [
            ev.Event(assistant_message=ev.AssistantMessage()),
            ev.Event(tool_call=ev.ToolCall(arguments=json.dumps({"text": call}).encode())),
            ev.Event(tool_result=ev.ToolResult(text=result)),
        ]
    events += [
        ev.Event(assistant_message=ev.AssistantMessage(text=texts[5])),
        ev.Event(turn_end=ev.TurnEnd()),
    ]
    for seq, event in enumerate(events, 1):
        event.seq = seq
    return events


def test_messages_have_a_kilobyte_and_compress_no_better_than_english():
    texts = conversation(600)
    assert {len(text.encode()) for text in texts} == {1000}
    assert len(set(texts)) == 600
    assert len(zlib.compress("".join(texts).encode())) > 600_000 / 4


def test_the_model_calls_twice_in_each_turn_and_then_answers():
    texts = conversation(12)
    replies = [model_reply(sent, texts[sent - 1]) for sent in range(1, 12, 2)]
    assert [reply.text for reply in replies] == texts[1::2]
    assert [reply.calls_tool for reply in replies] == [True, True, False] * 2


def test_the_model_refuses_a_shortened_history_or_message():
    texts = conversation(7)
    with pytest.raises(WrongResult, match="1 messages of 7"):
        model_reply(1, texts[6])
    with pytest.raises(WrongResult, match="changed"):
        model_reply(7, texts[6][:-1])


@pytest.mark.parametrize("threaded", [True, False])
async def test_callers_refuse_an_answer_that_skipped_a_tool_call(threaded):
    class Answering(System):
        messages = 5

        def turn(self, kind, request):
            for _ in range(self.messages):
                request = following(request)
            return "session", request

        async def turn_async(self, kind, request):
            return self.turn(kind, request)

    system, load = Answering(), Load("instant", 2, turns=3)
    system.threaded = threaded
    assert len(await closed_loop(system, load)) == 3
    system.messages = 3
    with pytest.raises(WrongResult, match="answered"):
        await closed_loop(system, load)


@pytest.mark.parametrize("lost", range(6))
def test_a_stored_turn_needs_every_message_whole(lost):
    texts = conversation()
    check_stored(texts[0], texts)
    for stand_in in ([], [texts[lost][:500]]):
        with pytest.raises(WrongResult):
            check_stored(texts[0], texts[:lost] + stand_in + texts[lost + 1 :])


@pytest.mark.parametrize("counts", [{"a": 5}, {"a": 5, "b": 4}])
def test_every_session_needs_every_step(counts):
    requests = {"a": "", "b": ""}
    check_counts(requests, {"a": 5, "b": 5}, 5, "steps")
    with pytest.raises(WrongResult, match="session b"):
        check_counts(requests, counts, 5, "steps")


def test_a_log_needs_every_event():
    texts = conversation()
    events = log_of(texts)
    check_log(texts[0], events, len(events))
    for lost in range(len(events)):
        with pytest.raises(WrongResult, match="came back"):
            check_log(texts[0], events[:lost] + events[lost + 1 :], len(events))
    with pytest.raises(WrongResult, match="end"):
        check_log(texts[0], events[:-1], len(events) - 1)
    with pytest.raises(WrongResult, match="stored as"):
        check_log(opening(), events, len(events))


@pytest.mark.parametrize("dues", [[1, 2], [1, 2, 2], [1, 3, 2]])
def test_a_viewer_needs_every_chunk_once_and_in_order(dues):
    check_every_chunk_came([Seen(due, 9) for due in (1, 2, 3)], 3)
    with pytest.raises(WrongResult):
        check_every_chunk_came([Seen(due, 9) for due in dues], 3)


def test_delays_count_only_while_every_session_streams():
    early, late = [Seen(1, 2), Seen(2, 4), Seen(3, 5)], [Seen(2, 3), Seen(3, 6), Seen(4, 9)]
    assert delays_while_all_stream([early, late]) == [2, 3]
    with pytest.raises(WrongResult, match="all at once"):
        delays_while_all_stream([early[:1], late])
