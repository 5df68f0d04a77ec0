"""The console's folds against the server's, on a recorded log."""

import json
import subprocess
import threading

from pilothouse import tool
from pilothouse._log.events import readable
from pilothouse._log.transcript import Transcript
from pilothouse.tools import external_tool
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import fold, queries, views
from pilothouse_session.v1.state_pb2 import CALL_STAGE_READY, State
from tests.console import showcase
from tests.console.harness import SOURCE
from tests.support.model_server import Gate, call, drop, http_error, say
from tests.tools.backends.mcp.harness import Awkward

# From the snapshot at each cut, gives what the console holds after later events: from the first cut after
# each of them, and from the others after the next few and the last.
REPLAY = """([snapshots, events]) => JSON.stringify(snapshots.map((snapshot, cut) => {
    const folded = new fold.Conversation(snapshot);
    return events.slice(cut).map((event, place) => {
        folded.apply(structuredClone(event));
        if (cut && place > 3 && event !== events.at(-1)) return null;
        const actions = [...folded.actions.values()];
        return structuredClone({entries: folded.transcript.entries, actions, turn: folded.turn ?? null});
    });
}))"""


async def record(console):
    cut = Gate()
    refunds = [call("refund", {"charge": charge, "cents": 1}) for charge in "ab"]
    console.model.script(
        say("Void", cut, drop()),
        say({"reasoning": "Hm."}, "Par", Gate()),
        say({"reasoning": "So."}, "Calling.", *refunds, call("ask", {}), call("missing", "{not json")),
        say("Done."),
        say(call("refund", {"charge": "c", "cents": 1})),
        http_error(401, "no key"),
        say("On time."),
        say(call("delegate", {"agent": "helper", "task": "Help."})),
        say("Helped. " * 200),
        say(call("finish_goal", {"status": "met", "reason": "All done."})),
        say("Finished."),
        say("Summary."),
        say(call("slow", {})),
        say(call("a__act", {"die": True})),
        say("Cut", finish_reason="length"),
    )
    finish = threading.Event()

    @tool(timeout=0.05)
    def slow() -> str:
        """Outlasts its timeout."""
        finish.wait(60)
        return "Late."

    await console.start(
        showcase.refund,
        slow,
        external_tool("ask", "Asks.", {"type": "object"}, read_only=True),
        **showcase.with_helper_and_fallback(console.model, allow=["delegate", "slow", "a__act"]),
        mcp={"a": {"command": Awkward(console.folder / "awkward").command}},
    )
    client = console.client
    session_id = await client.create_session()
    turn_id = (await client.submit(session_id, "Go.", context={"customer": 7})).turn_id
    await console.until(session_id, "assistant/chunk")
    await client.steer(session_id, turn_id, "Shorter.")
    note = await client.inject(session_id, "It is Sunday.")
    await client.cancel(session_id, (await client.submit(session_id, "Never mind.")).turn_id)
    last = await client.submit(session_id, "Next.")
    await client.edit_input(session_id, note.input_seq, "It is Monday.")
    cut.open()
    async for event in client.watch(session_id):
        if event.assistant_chunk.text == "Par":
            break
    await client.interrupt(session_id, turn_id)
    await client.resume(session_id, turn_id)
    approvals = iter([False, True])
    while not (await client.wait(session_id, turn_id)).answer:
        action = (await client.pending(session_id))[-1]
        answer = {"result": "Yes."} if action.tool == "ask" else {"approved": next(approvals)}
        await client.respond(session_id, action.request_id, **answer)
    await client.wait(session_id, last.turn_id)
    await client.cancel(session_id, last.turn_id)
    timer = await client.submit(session_id, "Tomorrow.", after=86_400)
    await client.cancel_timer(session_id, timer.timer_id)
    await client.wait(session_id, (await client.submit(session_id, "Now.", after=0)).turn_id)
    await client.set_budget(session_id, turn={"steps": 9})
    await client.set_goal(session_id, "Get help.")
    await client.wait_for_goal(session_id)
    await client.wait(session_id, await client.compact(session_id))
    await client.cancel(session_id, (await client.run("Slowly.", session_id=session_id)).turn_id)
    finish.set()
    await console.until(session_id, "tool/late")
    lost = await client.run("Act.", session_id=session_id)
    (action,) = await client.pending(session_id)
    await client.reconcile(session_id, action.request_id, result="It did.", reason="I looked.")
    await client.wait(session_id, lost.turn_id, until_final=True)
    # A fork has all of that log, and the event that marks it as a copy.
    return await client.events(await client.fork_session(session_id))


async def record_parking(console):
    def refund(charge):
        return call("refund", {"charge": charge, "cents": 9})

    console.model.script(say(*map(refund, "abcd")), say("Asked."))
    console.model.fallback = lambda _: say("Done.")
    await console.start(showcase.refund, agent={"approvals": "background"})
    client = console.client
    session_id = (await client.run("Go.")).session_id
    changed, denied, withdrawn, _ = [action.request_id for action in await client.pending(session_id)]
    console.model.script(say(call("withdraw_call", {"request_id": withdrawn})), say("Not JSON"), say("7"))
    await client.run("Not the third.", session_id=session_id, answer_schema={"type": "integer"})
    await client.respond(session_id, denied, approved=False)
    lower = {"charge": "a", "cents": 1}
    await client.respond(session_id, changed, approved=True, arguments=lower, on_behalf_of="Grace")
    await client.run("Thanks.", session_id=session_id)
    # The fork cancels the call that is still parked.
    return await client.events(await client.fork_session(session_id))


def snapshots_of(events):
    """Before the first event, and after each."""
    transcript, held = Transcript(), State(session_id=events[0].session_id)
    asked = {event.approval_asked.request_id: event.approval_asked for event in events}
    arguments = {event.tool_call.call_id: event.tool_call.arguments for event in events}
    yield readable(api.GetSnapshotResponse(session=views.session(held)))
    for event in events:
        transcript.apply(event)
        fold.apply(held, event)
        actions = [
            views.pending_action(made, arguments[made.call_id], held.session_id, asked.get(made.request_id))
            for made in queries.unanswered_calls(held)
            # An answer and the turn that it starts are one commit, which these cuts divide.
            if made.stage != CALL_STAGE_READY
        ]
        for action in actions:
            if action.kind == api.ACTION_KIND_RECONCILE:
                assert views.describe_loss(action, events)
        yield readable(
            api.GetSnapshotResponse(
                session=views.session(held), watermark=event.seq, entries=transcript.entries, actions=actions
            )
        )


def by_request(actions):
    return {action["requestId"]: action for action in actions}


async def test_from_any_cut_the_console_folds_a_log_as_the_server_does(console, page):
    events = await record(console)
    documents, snapshots = [readable(event) for event in events], list(snapshots_of(events))
    kinds = {document["type"] for document in documents}
    assert {"llm/retry", "turn/hold", "turn/resume", "approval/decided", "tool/dispatch"} <= kinds
    assert {"child/report", "tool/lost", "tool/reconciled", "tool/late"} <= kinds
    items = {field.json_name for field in api.Entry.DESCRIPTOR.oneofs_by_name["item"].fields}
    assert items <= {key for entry in snapshots[-1]["entries"] for key in entry}
    await assert_folded_alike(page, documents, snapshots)


async def test_it_folds_parked_calls_and_rejected_answers_as_the_server_does(console, page):
    events = await record_parking(console)
    documents = [readable(event) for event in events]
    outcomes = [each["approvalDecided"]["outcome"] for each in documents if "approvalDecided" in each]
    assert [outcome.split("_")[-1] for outcome in outcomes] == ["WITHDRAWN", "DENIED", "ALLOWED", "CANCELLED"]
    assert any(event.assistant_message.rejection for event in events)
    await assert_folded_alike(page, documents, list(snapshots_of(events)))


async def assert_folded_alike(page, documents, snapshots):
    esbuild = [SOURCE / "node_modules/.bin/esbuild", "--bundle", "--global-name=fold"]
    await page.add_script_tag(
        content=subprocess.check_output([*esbuild, SOURCE / "src/log/conversation.ts"], text=True)
    )

    # As one text: Playwright is slow to pass many small objects.
    replays = json.loads(
        await page.evaluate(f"text => ({REPLAY})(JSON.parse(text))", json.dumps([snapshots, documents]))
    )

    assert len(replays) == len(documents) + 1
    for cut, replay in enumerate(replays):
        for folded, expected in zip(replay, snapshots[cut + 1 :], strict=True):
            if cut and folded is None:
                continue
            session = expected["session"]
            is_live = session["turnStatus"].endswith(("RUNNING", "SUSPENDED", "INTERRUPTED", "FAILED"))
            assert folded["entries"] == expected["entries"]
            assert by_request(folded["actions"]) == by_request(expected["actions"])
            turn = {"turnId": session["turnId"], "status": session["turnStatus"]}
            if turn["status"].endswith("INTERRUPTED"):
                turn["source"] = [e["hold"] for e in expected["entries"] if "hold" in e][-1]["source"]
            assert folded["turn"] == (turn if is_live else None)
