"""Several all-in-one runtimes on one PostgreSQL database, with no NATS."""

import asyncio
import signal

import pytest

from pilothouse import tool
from pilothouse._launcher import services
from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.delivery import local_relay, peers
from pilothouse_session.jobs.sweeper import Sweeper
from tests.cli.harness import until
from tests.gates.shell import recording_shell
from tests.judge.feedback.test_kills import GUARD, approvals
from tests.support import audit
from tests.support.drill import LAPSED, LEASE, held, instant
from tests.support.model_server import Gate, call
from tests.support.servers import Pooler

LISTENERS = "FROM pg_stat_activity WHERE query = 'LISTEN \"pilothouse_' || 'sessions'::regclass::oid || '\"'"


async def until_true(condition):
    """For what only the database shows."""
    while not condition():
        await asyncio.sleep(0.02)


@pytest.fixture(params=["notified", "pooled"])
async def pair(request, apps, postgres, monkeypatch):
    """Two runtimes that start together. Each learns of the other's commits in only one way."""

    async def nothing(*_):
        pass

    monkeypatch.setattr(Sweeper, "_sweep_watched", nothing)
    if request.param == "notified":
        monkeypatch.setattr(peers.Peers, "_poll", nothing)
        clients = await asyncio.gather(apps.embed(), apps.embed())
        await until_true(lambda: audit.query(apps.url, f"SELECT count(*) {LISTENERS}") == [(2,)])
        yield clients
        return
    with Pooler(postgres, default_pool_size=3) as pooler:
        yield await asyncio.gather(*(apps.embed(database_url=pooler.url(apps.url)) for _ in range(2)))
        assert audit.query(pooler.url(postgres), "SELECT pg_listening_channels()") == []
        await apps.close()


async def test_one_process_watches_steers_and_stops_what_another_runs(apps, pair):
    here, there = pair
    first, second = Gate(), Gate()
    turn = await apps.begin(there, first, "Half", second)
    watching = asyncio.create_task(until(here, turn[0], "assistant/chunk"))
    waiting = asyncio.create_task(here.wait(*turn))
    await first.reached.wait()
    await here.steer(*turn, "In French.")
    first.open()
    await watching
    second.open()
    assert (await waiting).answer == "Done."
    assert "In French." in apps.cli.said_to_model()[-1]

    turn = await apps.begin(there, gate := Gate())
    await gate.reached.wait()
    await here.interrupt(*turn)
    await gate.abandoned.wait()

    turn = await apps.begin(there, held("send"))
    effect = await apps.outside.next_held()
    # The process that runs the tool commits too, and must still learn of the cancel.
    await here.inject(turn[0], "A note.")
    await there.inject(turn[0], "Another.")
    await here.cancel(*turn)
    await effect.ended.wait()
    assert (await here.wait(*turn)).status == ev.TURN_STATUS_CANCELLED


async def test_a_lost_notification_only_delays_an_interrupt(apps, monkeypatch):
    monkeypatch.setattr(peers._Notifications, "_receive", lambda *_: None)
    here, there = await apps.embed(), await apps.embed()
    turn = await apps.begin(there, gate := Gate())
    await gate.reached.wait()

    await here.interrupt(*turn)

    await gate.abandoned.wait()


async def test_an_approval_elsewhere_runs_once_reaches_the_judge_and_is_reported_once(apps, receiver):
    hook = receiver.config(events=["turn.completed"])
    apps.configure({"tools": ["shell"], "allow": [], "guard": GUARD}, webhooks={"hook": hook})
    shell, ran = recording_shell()
    here, there = await asyncio.gather(*(apps.embed(tools=[shell]) for _ in range(2)))
    turn = await apps.begin(there, call("shell", {"command": "make build"}))
    await there.wait(*turn)

    await here.respond(turn[0], (await here.pending(turn[0]))[0].request_id, approved=True)

    assert (await there.wait(*turn)).answer == "Done." and len(ran) == 1
    await until_true(
        lambda: not apps.count("outbox") and not apps.count("deliveries WHERE due_ms IS NOT NULL")
    )
    assert [await approvals(each) for each in (here, there)] == [[ev.APPROVAL_OUTCOME_ALLOWED]] * 2
    assert receiver.received["/hook/"].qsize() == 1


async def test_the_judge_gets_what_another_process_left_in_the_outbox(apps, monkeypatch):
    monkeypatch.setattr(local_relay, "_ABANDONED_SECONDS", 0.05)
    observed, make_judge = [], services.judge

    def judge(*arguments, **options):
        made = make_judge(*arguments, **options)
        made.observe = lambda batch: observed.extend(event.seq for event in batch.events)
        return made

    monkeypatch.setattr(services, "judge", judge)
    apps.configure(dispatch="manual")
    client = await apps.embed()
    session_id = await client.create_session()
    await client.submit(session_id, "First.")
    # A command on another machine, which has no judge.
    ran = await apps.cli("submit", session_id, "Second.", "--data-dir", "far", "--database-url", apps.url)
    assert ran.code == 0, ran.err
    await client.submit(session_id, "Third.")

    await until_true(lambda: not apps.count("outbox"))
    assert set(observed) == {event.seq for event in await client.events(session_id)}


async def test_a_start_leaves_a_live_turn_alone_and_a_kill_hands_it_on(apps):
    apps.configure(runtime={"lease": LEASE})
    first = await apps.up("--database-url", apps.url)
    kept = await apps.begin(first.client, held("send", "kept"))
    effect = await apps.outside.next_held()
    lost = await apps.begin(first.client, gate := Gate())
    await gate.reached.wait()

    second = await apps.embed()
    effect.finish()
    await second.wait(*kept)
    assert await apps.runs(second, kept) == ["completed"]

    first.send_signal(signal.SIGKILL)
    assert (await second.wait(*lost)).answer == "Done."
    assert (await apps.runs(second, lost))[0] in LAPSED


async def test_a_process_that_stops_hands_its_turn_on_at_once(apps, monkeypatch):
    made = Sweeper.__init__

    def without_polls(self, *arguments, **options):
        made(self, *arguments, **options)
        self._interval = 3600

    monkeypatch.setattr(Sweeper, "__init__", without_polls)
    staying = await apps.embed()
    async with apps.runtime() as leaving:
        turn = await apps.begin(leaving, gate := Gate())
        await gate.reached.wait()

    assert (await staying.wait(*turn)).answer == "Done."
    assert await apps.runs(staying, turn) == ["drained", "completed"]


async def test_a_worker_that_is_connected_to_one_process_gets_the_calls_of_another(apps):
    @tool
    def look_up(order: str) -> str:
        """Finds an order."""
        return f"{order} has shipped."

    apps.cli.configure({"allow": ["*"]}, tools={"remote": ["look_up"]})
    here, there = await apps.embed(), await apps.embed()

    async with here.serve_tools([look_up]):
        turn = await apps.begin(there, call("look_up", {"order": "A1"}))
        assert (await there.wait(*turn)).answer == "Done."

    assert apps.cli.said_to_model()[-1] == "A1 has shipped."


async def test_with_nats_the_events_are_published(apps, nats_url, monkeypatch):
    monkeypatch.setenv("PILOTHOUSE_NATS_URL", nats_url)
    here, there = await apps.embed(), await apps.embed()
    turn = await apps.begin(there, instant("send"))
    await here.wait(*turn)

    await until_true(lambda: not apps.count("outbox"))
    events = await here.events(turn[0])
    assert await audit.relayed_events(nats_url, turn[0], events[-1].seq) == events
