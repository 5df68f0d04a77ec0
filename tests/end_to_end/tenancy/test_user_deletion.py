"""Deleting one of the application's users."""

import contextlib

import grpc
import pytest

from pilothouse import AsyncClient, Refused
from pilothouse._common.derived_ids import direct_calls_id
from pilothouse.v1 import erasure_pb2 as pb
from pilothouse.v1 import erasure_pb2_grpc as rpc
from pilothouse_session.jobs import retention
from pilothouse_session.store import deletion
from tests.end_to_end.calls.family import agents, children, delegate, script
from tests.end_to_end.tenancy.test_deletion import MANY, settled  # noqa: F401
from tests.session.search.test_listing import listed
from tests.session.search.test_usage_totals import used
from tests.support import audit
from tests.support.model_server import Gate, say
from tests.support.public_api import restart_session_service, start_session_service
from tests.support.rig import KEYS

BY_SESSION = ("commits", "turns", "session_metadata", "search_texts", "search_cursors")


class Peers(rpc.JudgeErasureServiceServicer, rpc.ToolsErasureServiceServicer):
    def __init__(self):
        self.labels, self.files = [], []

    async def EraseLabels(self, request, _):
        self.labels.append("retrain" if request.retrain else request.session_id)
        return pb.EraseLabelsResponse()

    async def EraseFiles(self, request, _):
        self.files.append(request.user or request.session_id)
        return pb.EraseFilesResponse()


@contextlib.asynccontextmanager
async def serving_peers(rig):
    server, peers = grpc.aio.server(), Peers()
    rpc.add_JudgeErasureServiceServicer_to_server(peers, server)
    rpc.add_ToolsErasureServiceServicer_to_server(peers, server)
    for name in ("judge", "tools"):
        server.add_insecure_port(f"127.0.0.1:{rig.ports[name]}")
    await server.start()
    yield peers
    await server.stop(None)


async def test_all_that_is_theirs_goes_and_nothing_else(rig, client_of, monkeypatch):
    monkeypatch.setattr(retention, "_DELETED_AT_ONCE", 2)
    team = agents(assistant={"tools": ["delegate"], "subagents": ["helper"]}, helper={})
    empty = await rig.start(**team, access=MANY)
    client, acme, gate = rig.client, await client_of("acme"), Gate()
    script(rig, helper=[say("So far", gate)])
    kept = [
        (await each.run("Hello.", user=user)).session_id for each, user in ((client, "bo"), (acme, "ann"))
    ]
    done = (await client.run("Hello.", user="ann", metadata={"plan": "gold"})).session_id
    forked = await client.fork_session(done)
    script(rig, assistant=[say(delegate("helper"))], helper=[say("So far", gate)])
    busy = await client.create_session(user="ann")
    for text in ("Hello.", "And this."):
        await client.submit(busy, text)
    await gate.reached.wait()
    [child] = await children(rig, busy)
    await rig.until(child, "assistant/chunk")
    rig.deleted_logs = {each: await client.events(each) for each in (done, forked, busy, child)}

    assert await client.delete_user("ann") == 3
    assert await client.delete_user("ann") == 0

    assert (await listed(client, text="hello"), await listed(acme, user="ann")) == ([kept[0]], [kept[1]])
    assert {row[0] for row in audit.query(rig.database, "SELECT id FROM sessions")} == {empty, *kept}
    for table in BY_SESSION:
        assert {row[0] for row in audit.query(rig.database, f"SELECT session_id FROM {table}")} <= {*kept}
    # The child's request that was cut short is among them.
    assert {user: requests for user, (requests, _) in (await used(client, "user")).items()} == {
        "": 3,
        "bo": 1,
    }
    # A query for usage waits until that tenant's is stored.
    assert set(await used(acme, "user")) == {"ann"}
    assert audit.query(rig.database, "SELECT DISTINCT tenant FROM usage_totals WHERE user_id = 'ann'") == [
        ("acme",)
    ]


async def test_it_goes_on_after_a_crash_and_a_namesake_waits_for_the_files(rig, settled, monkeypatch):  # noqa: F811
    monkeypatch.setattr(deletion, "_ADMISSION_TRIES", 1)
    await start_session_service(rig)
    sessions = [await rig.client.create_session(user="ann") for _ in range(2)]
    await rig.session.service._database.write(deletion.begin_user, "default", "ann", 0)

    await restart_session_service(rig)
    await settled("workspace", done=False)
    assert await listed(rig.client, user="ann") == []
    async with AsyncClient(rig.client.address, KEYS.user, retry_for=0) as impatient:
        with pytest.raises(Refused, match="this user is being deleted"):
            await impatient.create_session(user="ann")
        await impatient.create_session(user="bo")

    async with serving_peers(rig) as peers:
        await restart_session_service(rig)
        await settled("workspace", "heads")
        namesake = await rig.client.create_session(user="ann")

    theirs = {*sessions, direct_calls_id("default", "ann")}
    assert ({*peers.labels[:-1]}, peers.labels[-1], peers.files.count("ann")) == (theirs, "retrain", 1)
    # The second erasure would take the namesake's files.
    assert audit.query(rig.database, "SELECT * FROM erasures WHERE part IN ('user', 'workspace')") == []
    assert await listed(rig.client, user="ann") == [namesake]
