"""The reports that a deployment keeps: who reads them, and when they go."""

import pytest

from pilothouse import Agent, Config
from pilothouse._common.identity import Role
from pilothouse.replay import replay_async
from pilothouse.v1 import replays_pb2 as pb
from pilothouse.v1.replays_pb2_grpc import ReplayServiceStub
from tests.server.auth.deployment import TENANTS, refusal
from tests.support import audit
from tests.support.model_server import call, say


def ask(client, rpc, **fields):
    method = getattr(ReplayServiceStub(client._connection.channel), rpc)
    return client._call(method, getattr(pb, f"{rpc}Request")(**fields))


async def kept(client, report):
    listed = await ask(client, "ListComparisons", replay_id=report.totals.replay_id)
    return {each.session_id for each in listed.comparisons}


async def test_a_session_takes_its_part_of_a_report_with_it(rig):
    await rig.start(agents={"assistant": {"subagents": ["clerk"]}, "clerk": {}})
    client, delegating = rig.client, say(call("delegate", {"agent": "clerk", "task": "Look."}))
    rig.model.fallback = lambda body: delegating if body["messages"][-1]["content"] == "Ask." else say("Hi.")
    asked = [("Hello.", "ann"), ("Hello.", "bob"), ("Ask.", "cy"), ("Hello.", "di")]
    ann, bob, cy, di = [(await client.run(text, user=user)).session_id for text, user in asked]
    recorded, rig.deleted_logs = len(rig.model.requests), audit.stored_logs(rig.database)
    report = await replay_async([ann, bob, cy, di], rig.config_file, client=client)
    del rig.model.requests[recorded:]
    replay_id = report.totals.replay_id
    stored = await ask(client, "GetComparison", replay_id=replay_id, session_id=cy)
    assert (stored.comparison, await kept(client, report)) == (report.sessions[2], {ann, bob, cy, di})
    first = await ask(client, "ListComparisons", replay_id=replay_id, page_size=3)
    rest = await ask(client, "ListComparisons", replay_id=replay_id, page_token=first.next_page_token)
    assert [each.session_id for each in (*first.comparisons, *rest.comparisons)] == sorted([ann, bob, cy, di])

    await client.delete_session(ann)
    await client.delete_user("bob")
    await client.delete_session(stored.comparison.child_session_ids[0])

    assert await kept(client, report) == {di}
    await refusal(ask(client, "GetComparison", replay_id=replay_id, session_id=bob), "UNKNOWN_SESSION")
    (replay,) = (await ask(client, "ListReplays")).replays
    assert (replay.sessions, replay.same, replay.old_spent.steps) == (4, 1, 1)
    # A replay that was under way cannot bring them back.
    assert (await ask(client, "SaveComparisons", replay_id=replay_id, comparisons=report.sessions)).saved == 1
    assert await kept(client, report) == {di}
    await ask(client, "DeleteReplay", replay_id=replay_id)
    assert not (await ask(client, "ListReplays")).replays
    assert (await client.get_session(di)).user == "di"


async def test_a_report_is_its_tenants_and_closed_to_user_tokens(deployment, model):
    await deployment.start(**TENANTS)
    acme, viewer, rival = [
        deployment.client(await deployment.key(*who))
        for who in (("acme", Role.ADMIN), ("acme", Role.VIEWER), ("rival", Role.ADMIN))
    ]
    session = (await acme.run("Hello.", user="ada")).session_id
    config = Config.model_validate({"models": {"main": {"base_url": model.url, "model": "m"}}, **TENANTS})
    agent = Agent("assistant", instructions=lambda context: f"You serve {context.tenant}.")

    report = await replay_async(session, config, client=acme, agents=[agent])

    assert "You serve acme." in str(model.requests[-1])
    assert (await kept(viewer, report), await kept(rival, report)) == ({session}, set())
    ids = {"replay_id": report.totals.replay_id, "session_id": session}
    await refusal(ask(rival, "GetComparison", **ids), "UNKNOWN_SESSION")
    await refusal(ask(deployment.client(await acme.user_token("ada")), "GetComparison", **ids), "FORBIDDEN")
    await refusal(replay_async(session, config, client=rival, agents=[agent]), "UNKNOWN_SESSION")

    unsaved = await replay_async(session, config, client=viewer, agents=[agent])
    assert unsaved.passed and "was not saved for the console" in unsaved.notices[0]


@pytest.mark.parametrize("store", ["sqlite"])
async def test_a_malformed_report_is_refused(rig):
    await rig.start()
    good = {"session_id": await rig.client.create_session(), "verdict": pb.REPLAY_VERDICT_SAME}
    replay_id = f"rep_{'0' * 26}"
    for fault, reason in [
        ({"session_id": "ledger"}, "INVALID"),
        ({"verdict": 0}, "INVALID"),
        ({"new_spent": {"cost": float("nan")}}, "INVALID"),
        ({"title": "x" * 20_000}, "TOO_LARGE"),
    ]:
        await refusal(
            ask(rig.client, "SaveComparisons", replay_id=replay_id, comparisons=[good | fault]), reason
        )
    await refusal(ask(rig.client, "SaveComparisons", replay_id="mine", comparisons=[good]), "INVALID")
    assert not (await ask(rig.client, "ListReplays")).replays
