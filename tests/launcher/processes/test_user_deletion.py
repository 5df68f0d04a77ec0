"""Deleting a user in one all-in-one process, while another works for them."""

import asyncio

import pytest

from pilothouse import AsyncClient, Refused, ToolContext, tool
from pilothouse_session.delivery import peers
from tests.launcher.processes.test_shared_store import until_true
from tests.support.model_server import Gate, call, say


async def test_the_other_process_stops_their_work_and_nothing_of_theirs_is_left(apps, monkeypatch):
    # So the sessions are gone before it hears that their turns were cancelled.
    monkeypatch.setattr(peers._Notifications, "_receive", lambda *_: None)
    started, stopped, workspaces = asyncio.Event(), asyncio.Event(), []

    @tool
    async def ship() -> str:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()
        return "Shipped."

    @tool
    def note(context: ToolContext) -> str:
        (context.workspace / "note").write_text("Hers.")
        workspaces.append(context.workspace)
        return "Noted."

    @tool
    def refund() -> str:
        return "Refunded."

    apps.cli.configure(
        {"allow": ["ship", "note"], "approvals": "background"},
        tools={"remote": ["ship"]},
        runtime={"lease": 3600, "grace": 0.1},
    )
    here, there = [await apps.embed(tools=[note, refund]) for _ in range(2)]
    token = await there.user_token("ann")
    async with there.serve_tools([ship], grace=0), AsyncClient(there.address, token) as ann:
        apps.model.script(say(call("note", {}), call("refund", {})))
        parked = (await ann.run("Refund order 4711.")).session_id
        assert len(await here.pending(parked)) == 1
        for answer in (call("ship", {}), gate := Gate()):
            apps.model.script(say(answer))
            await ann.submit(await ann.create_session(), "Go.")
            await started.wait()
        await gate.reached.wait()
        async for each in here.list_sessions(user="ann"):
            apps.cli.deleted_logs[each.session_id] = await here.events(each.session_id)

        assert await here.delete_user("ann") == 3

        await asyncio.gather(stopped.wait(), gate.abandoned.wait())
        with pytest.raises(Refused, match="revoked"):
            await ann.create_session()
    await until_true(lambda: not workspaces[0].exists())
    assert [each async for each in there.list_sessions(text="4711")] == []
    assert [row.key for row in await there.usage("user")] == [""]
    tables = ("sessions", "commits", "outbox", "search_texts", "search_queue", "search_cursors")
    assert not any(map(apps.count, tables))
