"""What counts as a change, checks, cost, and the sessions that exports hold."""

import json

import pytest

from pilothouse import Refused, tool
from pilothouse.replay import _runtime, replay_async
from pilothouse_session.store import deletion
from tests.judge.tickets import DESK, PARCEL, ROWS
from tests.replay.desk import LOOKUP, changes, notes, refunding, verdicts
from tests.support.model_server import call, say

DONE = say("Done.")


async def test_a_rewording_is_only_similar_unless_it_is_to_fail(desk):
    await desk.start()
    await desk.run("Refund me.", refunding(20, note="Broken."), DONE)
    replies = [refunding(20, note="It broke."), say("All done.")]

    lenient = await desk.replay(*replies, ignore="refund.note")
    strict = await desk.replay(*replies, ignore="note", fail_on="answer")

    assert (verdicts(lenient), lenient.passed) == (["similar"], True)
    assert "    - Done.\n    + All done." in lenient.text(everything=True)
    assert (verdicts(strict), strict.passed) == (["changed"], False)


async def test_calls_that_are_dropped_moved_or_only_spelt_differently(desk):
    await desk.start()
    await desk.run("Refund me.", LOOKUP, refunding(20), DONE)

    dropped = await desk.replay(refunding(20), DONE)
    moved = await desk.replay(refunding(20), LOOKUP, DONE)
    spelt = await desk.replay(LOOKUP, say(call("refund", '{ "note": "", "euros": 20 }')), DONE)

    assert (notes(dropped), changes(dropped.sessions[0])) == (
        [("lookup", "no longer made")],
        {"calls", "steps"},
    )
    assert notes(moved) == [("lookup", "made later than before")]
    assert verdicts(spelt) == ["same"]


async def test_cost_is_compared_at_each_configs_prices(desk):
    def priced(dollars):
        return desk.config(model={"price": {"input": dollars, "output": dollars}})

    await desk.start(priced(1000))
    await desk.run("Hello.", DONE)

    within = await desk.replay(DONE, config=priced(1500), max_cost_increase=0.5)
    over = await desk.replay(DONE, config=priced(1500), max_cost_increase=0.2)

    assert within.passed and "Cost     0.0150 -> 0.0225 (+50%)" in within.text()
    assert over.failures == ["the cost rose by 50.0%, and the limit is 20%"]


async def test_a_check_is_answered_by_the_deployments_taught_head(desk):
    client = await desk.start()
    await client.teach(DESK, ROWS)
    await desk.run("What is wrong?", say("Help with the invoice."))
    (desk.folder / "desk.json").write_text(json.dumps(DESK | {"expect": "north"}))

    kept = await desk.replay(say("Trouble with this bill."), checks="desk.json")
    broken = await desk.replay(say(PARCEL), checks="desk.json")

    assert (verdicts(kept), changes(broken.sessions[0])) == (["similar"], {"answer", "checks"})
    assert "~ check desk: north -> south" in broken.text()
    assert "Check    desk: passed by 1 -> 0 of 1 turn" in broken.text()


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("{", "cannot use"),
        ("[]", "has no check"),
        (json.dumps({"desk": DESK | {"expect": "east"}}), "cannot expect 'east'"),
        (json.dumps({"desk": DESK | {"expected": "north"}}), "unknown key 'expected'"),
    ],
)
async def test_a_bad_check_is_refused_before_anything_runs(tmp_path, content, phrase):
    (tmp_path / "checks.json").write_text(content)

    with pytest.raises(Refused, match=phrase):
        await replay_async([], checks=tmp_path / "checks.json")


async def test_ask_if_runs_only_on_request(desk):
    def paying(limit):
        @tool(ask_if=lambda context, arguments: arguments["euros"] > limit)
        def refund(euros: int) -> str:
            """Pays money back."""
            desk.ran.append("refund")
            return "Paid."

        return [desk.tools[0], refund]

    await desk.start(tools=paying(50))
    await desk.run("Refund me.", refunding(20), DONE)

    report = await desk.replay(refunding(20), DONE, tools=paying(10), run_ask_if=True)

    assert notes(report) == [("refund", "now needs an approval")]


async def test_a_folder_of_exports_needs_no_deployment(desk):
    replies = [say(call("delegate", {"agent": "clerk", "task": "Look."})), LOOKUP, say("Found."), DONE]
    config = desk.config({"subagents": ["clerk"]}, agents={"clerk": {"tools": ["lookup"]}})
    client = await desk.start(config)
    root = (await desk.run("Find it.", *replies)).session_id
    (desk.folder / "golden").mkdir()
    for name, session in (
        ("root.jsonl", root),
        ("child.JSONL", (await anext(client.list_children(root))).session_id),
    ):
        with (desk.folder / "golden" / name).open("wb") as file:
            await client.export_session(session, file)
    desk.model.script(*replies)

    whole = await replay_async("golden", config, tools=desk.tools)
    alone = await replay_async("golden/root.jsonl", config, tools=desk.tools)

    assert (verdicts(whole), whole.totals.new_spent.steps, whole.notices) == (["same"], 4, [])
    assert (verdicts(alone), alone.passed) == (["error"], False)
    assert alone.text().startswith(f"{root}  not compared  golden/root.jsonl\n  Its subagent's session ses_")
    assert desk.ran == [("lookup", "17")]
    with pytest.raises(Refused, match=f"give the export of {root} too"):
        await replay_async("golden/child.JSONL", config, tools=desk.tools)


async def test_a_session_whose_agent_is_gone_fails_the_replay(desk):
    await desk.start(desk.config(agents={"other": {}}))
    await desk.run("Hello.", DONE)
    await desk.run("Hello.", DONE, agent="other")

    report = await desk.replay(DONE, config=desk.config())

    assert (verdicts(report), report.passed) == (["same", "error"], False)
    assert "The config has no agent 'other'" in report.text()


async def test_a_turn_gets_back_the_call_that_an_earlier_one_took_before_it_diverged(desk):
    await desk.start()
    turn = await desk.run("Hello.", DONE)
    await desk.run("Refund me.", refunding(20), DONE, session_id=turn.session_id)

    report = await desk.replay(refunding(20), refunding(30), refunding(20), DONE)

    assert [changes(each) for each in report.sessions[0].turns] == [{"calls", "divergence"}, set()]


async def test_names_are_shown_and_misspellings_are_pointed_out(desk):
    session = await (await desk.start()).create_session(name="kettle")
    await desk.run("Refund me.", refunding(20), DONE, session_id=session)

    report = await desk.replay(refunding(30), ignore=["refnd.euros", "ref*.note", "note", "answer.why"])

    assert report.text().startswith(f"{session}  changed  kettle\n")
    assert [each.split(",")[0] for each in report.notices] == ["--ignore refnd.euros had no effect"]
    with pytest.raises(Refused, match="no session, file or folder goldne"):
        await desk.replay(sessions=["goldne"])


async def test_the_replays_own_sessions_are_deleted_as_it_goes(desk, monkeypatch):
    removed, delete = [], deletion.delete
    monkeypatch.setattr(deletion, "delete", lambda *given: removed.append(delete(*given)) or removed[-1])
    monkeypatch.setattr(_runtime, "_EVENTS_DELETED_AT_ONCE", 15)
    await desk.start()
    for _ in range(4):
        await desk.run("Hello.", DONE)

    await desk.assert_replays_exactly(*[DONE] * 4)

    assert list(map(len, removed)) == [2, 2]
