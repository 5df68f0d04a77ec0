"""Calls that share a stream get what each would get alone."""

import asyncio
import types
from collections import Counter
from contextlib import aclosing

import grpc
import pytest

from pilothouse import AsyncClient, Refused
from pilothouse._common.channels import bearer, dial, from_rpc_error
from pilothouse._common.identity import Role
from pilothouse._common.limits import MAX_PACKED_CALLS
from pilothouse._server.auth import authenticator
from pilothouse._server.auth.key_store import KeyStore
from pilothouse._server.grpc_server import AuthInterceptor
from pilothouse._server.telemetry.process import ProcessObserver
from pilothouse.client import _connection
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.calls_pb2 import PackedCall
from pilothouse.v1.session_pb2_grpc import SessionServiceStub
from pilothouse_session.api.public import PublicApi, WatcherLimit
from tests.judge.tickets import DESK, ROWS
from tests.server.auth.deployment import TENANTS, reason_of, refusal
from tests.server.auth.test_stored_keys import clock  # noqa: F401
from tests.support.model_server import say
from tests.support.proxy import Proxy

CROWD = 20


@pytest.fixture
def rpcs(monkeypatch):
    """How many of each RPC the servers have been sent."""
    counted, intercept = Counter(), AuthInterceptor.intercept_service

    async def counting(self, continuation, details):
        counted[details.method.rpartition("/")[2]] += 1
        return await intercept(self, continuation, details)

    monkeypatch.setattr(AuthInterceptor, "intercept_service", counting)
    return counted


def packed(method, request, number=1):
    return PackedCall(id=number, method=method, request=request.SerializeToString())


def open_stream(stack, address, key):
    channel = dial(address, None)
    stack.push_async_callback(channel.close)
    return SessionServiceStub(channel).SessionCalls(metadata=bearer(key))


async def exchange(deployment, key, *calls):
    """Each reply by its id: a reason for refusal, or the response's bytes."""
    stream = open_stream(deployment.stack, deployment.listening.address, key)
    await stream.write(api.SessionCallsRequest(calls=calls))
    await stream.done_writing()
    return {reply.id: outcome(reply) async for frame in stream for reply in frame.replies}


def outcome(reply):
    return reason_of(reply.refusal) if reply.HasField("refusal") else reply.response


def echo(body):
    return say(body["messages"][-1]["content"])


@pytest.mark.parametrize(("pack_calls", "alone", "streams"), [(True, 4, 1), (False, CROWD, 0)])
async def test_each_of_a_crowd_of_runs_gets_its_own_answer(deployment, rpcs, pack_calls, alone, streams):
    await deployment.start()
    deployment.model.fallback = echo
    client, texts = deployment.client(pack_calls=pack_calls), [f"Say {number}." for number in range(CROWD)]

    turns = await asyncio.gather(*map(client.run, texts))

    assert [turn.answer for turn in turns] == texts
    assert (rpcs["Run"], rpcs["SessionCalls"]) == (alone, streams)


async def test_the_judge_answers_a_crowd_exactly_as_it_answers_each_alone(deployment, rpcs):
    await deployment.start()
    client, states = deployment.client(), [row["state"] for row in ROWS[:60]]

    together = await asyncio.gather(*(client.decide(state, {"desk": DESK}) for state in states))

    assert (rpcs["Decide"], rpcs["JudgeCalls"]) == (4, 1)
    assert together == [await client.decide(state, {"desk": DESK}) for state in states]


async def test_a_refused_or_large_call_spoils_no_other(deployment):
    await deployment.start()
    client = deployment.client()
    texts = ["Hello."] * 6 + [" ", "x" * 100_000, "x" * 17_000_000, "Hello."]

    answers = await asyncio.gather(*map(client.run, texts), return_exceptions=True)

    found = [reason_of(each) if isinstance(each, Refused) else each.answer for each in answers]
    assert found == ["Done."] * 6 + ["INVALID", "Done.", "TOO_LARGE", "Done."]


async def test_each_call_needs_its_own_role_and_reaches_only_its_tenant(deployment):
    await deployment.start(**TENANTS)
    keys = {role: await deployment.key("acme", role) for role in (Role.VIEWER, Role.USER)}
    session = await deployment.client(keys[Role.USER]).create_session()
    calls = [
        packed("GetSession", api.GetSessionRequest(session_id=session), 1),
        packed("Inject", api.InjectRequest(session_id=session, text="Note."), 2),
        packed("Respond", api.RespondRequest(session_id=session, request_id="req_1", approved=True), 3),
        packed("DeleteSession", api.DeleteSessionRequest(session_id=session), 4),
    ]

    async def refusals(key):
        replies = await exchange(deployment, key, *calls)
        return [None if isinstance(replies[call.id], bytes) else replies[call.id] for call in calls]

    assert await refusals(keys[Role.VIEWER]) == [None, "FORBIDDEN", "FORBIDDEN", "FORBIDDEN"]
    assert await refusals(keys[Role.USER]) == [None, None, "FORBIDDEN", "FORBIDDEN"]
    assert await refusals(await deployment.key("rival", Role.ADMIN)) == ["UNKNOWN_SESSION"] * 4


async def test_each_call_counts_against_the_rate_and_the_stream_does_not(deployment, monkeypatch):
    monkeypatch.setattr(authenticator, "time", types.SimpleNamespace(monotonic=lambda: 0.0))
    await deployment.start(limits={"requests_per_second": 4})
    calls = [packed("ListAgents", api.ListAgentsRequest(), number) for number in range(10)]

    replies = await exchange(deployment, deployment.listening.api_key, *calls)

    assert list(replies.values()).count("RATE_LIMITED") == 6


async def test_a_key_that_is_revoked_under_a_stream_makes_no_further_call(rig, clock):  # noqa: F811
    rig.configure(**TENANTS)
    host = await rig.run("session")
    async with aclosing(KeyStore(rig.key_database)) as store, dial(host.address, None) as channel:
        stored, key = await store.create("ada", "acme", Role.USER)
        stream = SessionServiceStub(channel).SessionCalls(metadata=bearer(key))

        async def ask(number):
            call = packed("ListAgents", api.ListAgentsRequest(), number)
            await stream.write(api.SessionCallsRequest(calls=[call]))
            return outcome((await stream.read()).replies[0])

        assert api.ListAgentsResponse.FromString(await ask(1)).agents
        await store.revoke(stored.id)
        clock.now += 5
        assert await ask(2) == "BAD_KEY"


async def test_a_crowd_with_a_wrong_key_is_told_so(deployment):
    await deployment.start()
    client = deployment.client("wrong")

    await asyncio.gather(*(refusal(client.run("Hello."), "BAD_KEY") for _ in range(CROWD)))


async def test_a_call_that_is_no_unary_rpc_or_fails_is_refused_alone(deployment, monkeypatch):
    async def broken(self, request, context):
        raise RuntimeError("a secret")

    monkeypatch.setattr(PublicApi, "ListSessions", broken)
    await deployment.start()
    names = ["Watch", "SessionCalls", "Decide", "_run", "", "ListSessions"]
    calls = [PackedCall(id=number, method=name) for number, name in enumerate(names)]
    calls += [PackedCall(id=6, method="Run", request=b"\xff"), PackedCall(id=7, method="ListAgents")]

    replies = await exchange(deployment, deployment.listening.api_key, *calls, PackedCall(id=9, cancel=True))

    assert api.ListAgentsResponse.FromString(replies.pop(7)).agents
    assert replies == dict.fromkeys(range(7), "INVALID") | {5: "INTERNAL"}


@pytest.mark.parametrize(
    ("ids", "reason"),
    [([1, 1], "INVALID"), (range(MAX_PACKED_CALLS + 1), "TOO_LARGE")],
    ids=["twice", "many"],
)
async def test_a_stream_ends_for_a_repeated_id_or_too_many_calls(deployment, ids, reason):
    await deployment.start()
    stream = open_stream(deployment.stack, deployment.listening.address, deployment.listening.api_key)
    await stream.write(
        api.SessionCallsRequest(calls=[PackedCall(id=each, method="ListAgents") for each in ids])
    )

    with pytest.raises(grpc.aio.AioRpcError) as raised:
        [frame async for frame in stream]

    assert reason_of(from_rpc_error(raised.value, "")) == reason


async def test_the_client_opens_another_stream_when_one_is_full(deployment, rpcs, monkeypatch):
    monkeypatch.setattr(_connection, "MAX_PACKED_CALLS", 8)
    await deployment.start()
    client = deployment.client()

    assert len(set(await asyncio.gather(*(client.create_session() for _ in range(CROWD))))) == CROWD
    assert rpcs["SessionCalls"] == 2


@pytest.mark.parametrize("leaves_by", ["cancelling", "closing"])
async def test_a_caller_that_stops_waiting_gives_up_its_seat(rig, monkeypatch, leaves_by):
    seats, seat = asyncio.Queue(), WatcherLimit.slot

    class Counted:
        def __init__(self, *arguments):
            self.seat = seat(*arguments)

        def __enter__(self):
            seats.put_nowait("taken")
            return self.seat.__enter__()

        def __exit__(self, *error):
            seats.put_nowait("left")
            return self.seat.__exit__(*error)

    monkeypatch.setattr(WatcherLimit, "slot", lambda *arguments: Counted(*arguments))
    rig.configure()
    await rig.run("session")
    client = rig.connect(rig.ports["session"])
    # With no runner they all wait.
    runs = [asyncio.create_task(client.run("Hello.")) for _ in range(CROWD)]
    assert [await seats.get() for _ in runs] == ["taken"] * CROWD

    if leaves_by == "cancelling":
        runs[-1].cancel()
        assert await seats.get() == "left"
        assert not any(run.done() for run in runs[:-1])
    await client.close()

    assert {await seats.get() for _ in runs[leaves_by == "cancelling" :]} == {"left"}
    await asyncio.wait(runs)
    assert all(run.cancelled() for run in runs)


@pytest.mark.parametrize("loop_turns", range(4))
async def test_no_call_outlasts_a_client_that_is_closed_as_they_begin(deployment, caplog, loop_turns):
    await deployment.start()
    client = deployment.client()
    runs = [asyncio.create_task(client.run("Hello.")) for _ in range(CROWD)]
    for _ in range(loop_turns):
        await asyncio.sleep(0)

    await client.close()

    ended = await asyncio.gather(*runs, return_exceptions=True)
    assert {type(each) for each in ended} <= {asyncio.CancelledError, grpc.aio.UsageError}
    assert "background task failed" not in caplog.text


async def test_a_stream_that_is_left_unread_is_ended(deployment, monkeypatch):
    dropped, refused = asyncio.Event(), ProcessObserver.refused
    monkeypatch.setattr("pilothouse._server.grpc_server.UNREAD_SECONDS", 0.5)
    monkeypatch.setattr(ProcessObserver, "refused", lambda *arguments: dropped.set() or refused(*arguments))
    await deployment.start()
    client = deployment.client()
    await client.inject(session := await client.create_session(), "x" * 500_000)
    calls = [packed("ReadEvents", api.ReadEventsRequest(session_id=session), number) for number in range(80)]
    stream = open_stream(deployment.stack, deployment.listening.address, deployment.listening.api_key)

    await stream.write(api.SessionCallsRequest(calls=calls))
    await dropped.wait()

    with pytest.raises(grpc.aio.AioRpcError, match="was not read"):
        [frame async for frame in stream]


async def test_a_stream_whose_first_write_is_cut_off_still_gets_its_status(deployment, monkeypatch):
    monkeypatch.setattr("pilothouse._server.grpc_server.UNREAD_SECONDS", 0)
    await deployment.start()
    stream = open_stream(deployment.stack, deployment.listening.address, deployment.listening.api_key)

    await stream.write(api.SessionCallsRequest(calls=[packed("ListAgents", api.ListAgentsRequest())]))

    with pytest.raises(grpc.aio.AioRpcError, match="was not read"):
        async with asyncio.timeout(30):
            [frame async for frame in stream]


async def test_a_crowd_whose_connection_breaks_runs_each_turn_once(rig):
    await rig.start()
    all_asked, asked = asyncio.Event(), []

    def answer(body):
        asked.append(body)
        if len(asked) == CROWD:
            all_asked.set()
        return echo(body)

    rig.model.fallback = answer
    proxy = await Proxy("127.0.0.1", rig.ports["session"]).open()
    texts = [f"Say {number}." for number in range(CROWD)]
    async with AsyncClient(proxy.address, "user-key") as client:
        await client.who_am_i()
        proxy.hold_replies()
        runs = asyncio.gather(*map(client.run, texts))
        await all_asked.wait()
        await proxy.cut()
        await proxy.open()

        assert [turn.answer for turn in await runs] == texts
    await proxy.cut()
    assert len(asked) == CROWD


async def test_calls_are_made_alone_where_the_stream_is_not_served(deployment, rpcs, monkeypatch):
    intercept = AuthInterceptor.intercept_service

    async def without_it(self, continuation, details):
        return None if details.method.endswith("Calls") else await intercept(self, continuation, details)

    monkeypatch.setattr(AuthInterceptor, "intercept_service", without_it)
    await deployment.start()
    client = deployment.client()

    turns = await asyncio.gather(*(client.run("Hello.") for _ in range(CROWD)))

    assert [turn.answer for turn in turns] == ["Done."] * CROWD
    assert rpcs["Run"] == CROWD
