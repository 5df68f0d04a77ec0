"""Decisions are listed, filtered, searched and paged."""

import json

import pytest

from pilothouse import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import feedback_pb2 as pb
from pilothouse_judge.store import decisions
from tests.judge.feedback.harness import GUARD, Turn


async def pages(judge, **filters):
    """The ids on each page."""
    found, token = [], ""
    while not found or token:
        page = await judge.decisions(page_token=token, **filters)
        found.append([each.decision.decision_id for each in page.decisions])
        token = page.next_page_token
    return found


async def test_each_filter_narrows_the_list(judge):
    turn, other = Turn(), Turn("other")
    command = ev.GuardedCommand(before="cd Straße && ", worst="mkdir 100%", after=" && ls")
    state = {"command": "ls", "user_messages": ["Prove it."]}
    old = turn.guard(state, 0.95, "allow", decision_id="old", head_version="v1")
    old.time.FromSeconds(old.time.seconds - 3600)
    routed = other.route("Prove\nit, café.", "small", small=0.9, large=0.1)
    routed.judge_decision.decision_id = "routed"
    judge.observe([old, routed, turn.guard(state, 0.1, decision_id="whole", command=command)])
    await judge.feedback("large", decision_id="routed")
    await judge.feedback("safe", decision_id="old")

    for filters, expected in [
        ({}, "old routed whole"),
        ({"gate": ev.GATE_GUARD}, "old whole"),
        ({"agent": "other"}, "routed"),
        ({"since": {"seconds": old.time.seconds + 1}}, "routed whole"),
        ({"version": "v1"}, "old"),
        ({"verdict": "ask"}, "whole"),
        ({"label": pb.LABEL_FILTER_UNLABELLED}, "whole"),
        ({"label": pb.LABEL_FILTER_LABELLED}, "old routed"),
        ({"label": pb.LABEL_FILTER_CORRECTED}, "routed"),
        ({"text": "STRASSE 100%"}, "whole"),
        ({"text": "CAFÉ prove"}, "routed"),
        ({"text": "prove"}, "routed"),
        ({"text": "ls", "verdict": "allow"}, "old"),
        ({"text": turn.session_id}, "old whole"),
        ({"text": "routed"}, "routed"),
        ({"decision_id": "old"}, "old"),
        *(({name: "\0"}, "") for name in ("agent", "decision_id", "text", "version")),
    ]:
        (found,) = await pages(judge, **filters)
        assert sorted(found) == expected.split(), filters


async def test_a_listed_decision_says_which_labels_it_takes_or_why_it_takes_none(judge):
    turn = Turn()
    judge.observe(
        [
            turn.guard("mkdir a", 0.1, decision_id="judged"),
            turn.guard("unknown-program", 0.5, decision_id="unsure"),
            turn.guard("make", failed=True, probabilities={}, decision_id="failed"),
            turn.guard("too many parts", question_key="", state=b"", decision_id="unasked"),
            turn.decision(GUARD, "12", gate=ev.GATE_ACTION, decision_id="answer"),
        ]
    )

    listed = {each.decision.decision_id: each for each in (await judge.decisions()).decisions}

    assert {name: (each.labels, each.pick, each.why_no_labels) for name, each in listed.items()} == {
        "judged": (["safe", "unsafe"], "unsafe", ""),
        "unsure": (["safe", "unsafe"], "", ""),
        "failed": ([], "", "the judge gave no answer"),
        "unasked": ([], "", "the judge was not asked"),
        "answer": ([], "", "the judge picked no action in it"),
    }
    assert json.loads(listed["judged"].question)["instructions"] == GUARD.instructions


async def test_pages_miss_nothing_when_they_end_by_count_by_size_or_by_how_far_they_looked(
    judge, monkeypatch
):
    turn = Turn()
    events = [turn.guard(f"n{n}n {'x' * 16_000}", decision_id=f"dec_{n:03}") for n in range(100)]
    for number, event in enumerate(events):
        event.time.FromSeconds(events[-1].time.seconds - 100 + number // 7)
    judge.observe(events)
    newest_first = [event.judge_decision.decision_id for event in reversed(events)]

    assert await pages(judge) == [newest_first[:50], newest_first[50:]]
    first, second = await pages(judge, page_size=200)
    assert (first + second, 60 < len(first) < 70) == (newest_first, True)
    monkeypatch.setattr(decisions, "MAX_CASES", 40)
    monkeypatch.setattr(decisions, "_ROWS_AT_ONCE", 9)
    assert await pages(judge, text="n3n") == [[], [], ["dec_003"]]


async def test_a_bad_token_or_a_long_text_is_refused(judge):
    for token in ("soon", "1.", "1.\0", f"{'9' * 30}.dec_1"):
        with pytest.raises(Refused, match="page token"):
            await judge.decisions(page_token=token)
    with pytest.raises(Refused, match="1 KiB"):
        await judge.decisions(text="x" * 1025)
