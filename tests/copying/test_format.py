"""The files beside this one are in version 1. Every release must open them, so never rewrite them."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pilothouse.errors import Refused
from pilothouse.log.events import event_type
from pilothouse.log.transcript import transcript
from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.copying.copy import Copy
from pilothouse_session.copying.intake import Intake
from pilothouse_session.copying.lines import BadLine, event_line, read_event
from pilothouse_session.v1.state_pb2 import State
from tests.copying.calls import documents, written

SESSION = (Path(__file__).parent / "v1_session.jsonl").read_text("utf-8")
EVERY_FIELD = (Path(__file__).parent / "v1_every_field.jsonl").read_text("utf-8")
BODIES = ev.Event.DESCRIPTOR.oneofs_by_name["body"].fields
seeded = settings(derandomize=True, deadline=None, database=None)


def filled(message):
    """Sets every field, to an awkward value."""
    for field in message.DESCRIPTOR.fields:
        values = {
            field.TYPE_STRING: "é\0\u2028",
            field.TYPE_BYTES: b'{ "a":1.0 ',
            field.TYPE_DOUBLE: 0.1 + 0.2,
        }
        value, held = values.get(field.type, 1), getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            held.update({"b": 0.25, "a": 1e-300})
        elif field.message_type:
            filled(held.add() if field.is_repeated else held)
        elif field.is_repeated:
            held.append(value)
        else:
            setattr(message, field.name, value)
    message.SetInParent()


def one_of_each():
    for seq, field in enumerate(BODIES, 1):
        event = ev.Event(seq=seq, session_id="s", turn_id="t", run_id="r", step=1, ignorable=True)
        event.time.FromNanoseconds(1_800_000_000_123_456_789)
        filled(getattr(event, field.name))
        yield event


def imported(text):
    intake = Intake(lambda header: Copy(State(session_id="copy", agent=header.agent, created_ms=1)))
    intake.feed(text)
    return intake.finish(2)


def test_every_field_of_every_event_comes_back():
    for event in one_of_each():
        [line] = event_line(event).splitlines()
        assert read_event(line) == event


@seeded
@given(st.binary(), st.text())
def test_any_bytes_and_any_text_come_back(data, text):
    for payload in (data, text.encode(), b'{"base64": "AA=="}'):
        event = ev.Event(seq=1, tool_call=ev.ToolCall(name=text, arguments=payload))
        [line] = event_line(event).splitlines()
        assert read_event(line) == event


def test_the_names_of_version_1_still_read():
    for line in EVERY_FIELD.splitlines():
        assert json.loads(event_line(read_event(line))) == json.loads(line)


def test_a_session_of_version_1_still_imports():
    copy = imported(SESSION)

    log = [event for row in copy.history for event in ev.EventBatch.FromString(row[-1]).events]
    entries = transcript(log).entries
    assert [entry.call.result.text for entry in entries if entry.HasField("call")] == ["paid 5"]
    assert (copy.state.title, copy.state.preview) == ("Pay the café.", "Paid.")


def test_an_event_of_a_later_release_is_skipped_only_if_it_says_so():
    later = {"seq": 7, "type": "later/kind", "laterKind": {"x": 1}}

    kept = read_event(json.dumps(later | {"ignorable": True}))

    assert (kept, event_type(kept)) == (ev.Event(seq=7, ignorable=True), "unknown")
    assert read_event(event_line(kept)) == kept
    with pytest.raises(BadLine, match="unknown"):
        read_event(json.dumps(later))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(seeded, max_examples=300)
@given(st.data())
def test_a_damaged_file_is_refused_or_gives_a_session_at_rest(data):
    lines = documents(SESSION)
    if data.draw(st.booleans()):
        lines.insert(data.draw(st.integers(1, len(lines))), dict(data.draw(st.sampled_from(lines[1:]))))
        del lines[data.draw(st.integers(1, len(lines) - 1))]
        lines[1:] = [line | {"seq": seq} for seq, line in enumerate(lines[1:], 1)]
        lines = lines[: data.draw(st.integers(1, len(lines)))]
        lines[0]["events"] = len(lines) - 1
    else:
        part = data.draw(st.sampled_from(lines))
        key = data.draw(st.sampled_from(list(part)))
        while isinstance(part[key], dict) and part[key] and data.draw(st.booleans()):
            part, key = part[key], data.draw(st.sampled_from(list(part[key])))
        part[key] = data.draw(JSON)

    try:
        copy = imported(written(lines))
    except Refused as refused:
        assert "line " in refused.to_proto().message
    else:
        assert not (copy.state.calls or copy.state.turn.run_id or copy.state.step_stage)
        transcript(event for row in copy.history for event in ev.EventBatch.FromString(row[-1]).events)
