"""Events reach the judge's replicas through JetStream."""

from urllib.parse import urlsplit

import nats
import pytest

from pilothouse._server.nats_client import STREAM, SUBJECT_PREFIX, SUBJECTS
from pilothouse.config import Config
from pilothouse.v1.events_pb2 import EventBatch
from pilothouse_judge.feedback import consumer
from pilothouse_judge.store.tables import calls
from tests.judge.feedback.harness import APPROVED, DENIED, SELECTING, Turn, eventually, replica
from tests.support.proxy import Proxy


class Stream:
    def __init__(self, url, jetstream):
        self.url, self.jetstream = url, jetstream

    async def create(self):
        await self.jetstream.add_stream(name=STREAM, subjects=[SUBJECTS])

    async def publish(self, *events):
        for event in events:
            batch = EventBatch(events=[event]).SerializeToString()
            await self.jetstream.publish(SUBJECT_PREFIX + event.session_id, batch)

    async def until(self, holds):
        return await eventually(lambda: self.jetstream.consumer_info(STREAM, consumer.DURABLE), holds)


@pytest.fixture
async def stream(nats_url, monkeypatch):
    monkeypatch.setattr(consumer, "_RETRY_SECONDS", 0.1)
    async with await nats.connect(nats_url) as client:
        yield Stream(nats_url, client.jetstream())


async def answered(judge, count):
    return await eventually(judge.answers, lambda answers: len(answers) >= count)


def all_acknowledged(info):
    return not info.num_pending and not info.num_ack_pending


async def test_replicas_share_one_consumer_and_wait_for_the_stream(stream, database_url):
    async with replica(database_url, stream.url) as first, replica(database_url, stream.url) as second:
        await stream.create()
        await stream.jetstream.publish(SUBJECT_PREFIX + "stray", b"\xff not a batch")
        for number in range(15):
            guarded, approval = Turn().answered(f"make {number}", APPROVED)
            await stream.publish(approval, guarded, approval)
        assert set((await answered(first, 15)).values()) == {APPROVED}
        await stream.until(all_acknowledged)
        (report,) = await second.report()
    assert report.verdicts[0].tally.approved == report.decisions == 15
    assert len(await stream.jetstream.consumers_info(STREAM)) == 1


@pytest.mark.parametrize(("config", "stored"), [(Config(), 0), (SELECTING, 1)])
async def test_calls_are_stored_only_where_an_agent_selects_tools(stream, tmp_path, config, stored):
    await stream.create()
    turn = Turn()
    await stream.publish(turn.call(1, "maps"), *turn.answered("make", APPROVED))
    async with replica(tmp_path / "judge.db", stream.url, config) as judge:
        await answered(judge, 1)
        assert await judge.rows(calls) == stored


async def test_it_goes_on_after_nats_was_away_and_after_the_stream_was_replaced(stream, tmp_path):
    await stream.create()
    target = urlsplit(stream.url)
    line = Proxy(target.hostname, target.port)
    async with replica(tmp_path / "judge.db", f"nats://{line.address}") as judge:
        await stream.publish(*Turn().answered("before it connected", APPROVED))
        assert await judge.answers() == {}
        await line.open()
        await answered(judge, 1)

        await line.cut()
        await line.open()
        await stream.publish(*Turn().answered("after a cut", DENIED))
        await answered(judge, 2)

        await stream.jetstream.delete_stream(STREAM)
        await stream.create()
        await stream.publish(*Turn().answered("in a new stream", APPROVED))
        assert await answered(judge, 3) == {
            "before it connected": APPROVED,
            "after a cut": DENIED,
            "in a new stream": APPROVED,
        }
    await line.cut()


async def test_nothing_is_acknowledged_while_the_database_is_away(stream, database_url):
    await stream.create()
    target = urlsplit(database_url)
    line = await Proxy(target.hostname, target.port).open()
    proxied = database_url.replace(f"{target.hostname}:{target.port}", line.address)
    async with replica(proxied, stream.url) as judge:
        await stream.publish(*Turn().answered("before", APPROVED))
        await answered(judge, 1)
        await stream.until(all_acknowledged)

        await line.cut()
        await stream.publish(*Turn().answered("during", DENIED))
        redelivering = await stream.until(lambda info: info.num_redelivered)
        assert redelivering.ack_floor.stream_seq == 2

        await line.open()
        await stream.until(all_acknowledged)
        assert await judge.answers() == {"before": APPROVED, "during": DENIED}
    await line.cut()
