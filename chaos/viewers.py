"""Those who follow the events as they come: a viewer for each session, and a JetStream consumer."""

import asyncio
import random
from collections import defaultdict
from contextlib import suppress

import grpc
import nats.errors
from nats.aio.client import Client
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy

from chaos.api import Api
from chaos.records import Records
from pilothouse.v1.events_pb2 import EventBatch

# After this share of replies a viewer leaves of its own accord.
_LEAVING_SHARE = 0.03


class Viewer:
    def __init__(self, api: Api, session_id: str, records: Records, draw: random.Random) -> None:
        self._api = api
        self._session_id = session_id
        self._records = records
        self._draw = draw
        self._seen = records.viewed[session_id] = []
        # By turn.
        self.started: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        # Set too when the turn ends without a child.
        self.delegated: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    @property
    def seq(self) -> int:
        return self._seen[-1].seq if self._seen else 0

    async def follow_forever(self) -> None:
        while True:
            watch = self._api.watch(self._session_id, self.seq)
            try:
                async for reply in watch:
                    self._seen.extend(reply.events)
                    for event in reply.events:
                        if event.HasField("turn_start"):
                            self.started[event.turn_id].set()
                        if event.HasField("child_start") or event.HasField("turn_end"):
                            self.delegated[event.turn_id].set()
                    if self._draw.random() < _LEAVING_SHARE:
                        break
            except grpc.aio.AioRpcError as error:
                self._api.note("Watch", error)
                await asyncio.sleep(0.2)
            finally:
                watch.cancel()
            self._records.viewer_reconnects += 1


class StreamReader:
    """Keeps its own place in the stream, and asks for the rest after every failure."""

    def __init__(self, url: str, records: Records) -> None:
        self._url = url
        self._records = records
        self._position = 0
        # The highest seq of each session.
        self.reached: defaultdict[str, int] = defaultdict(int)

    async def follow_forever(self) -> None:
        async def ignore(_: Exception) -> None:
            """Outages are the point of the run."""

        task = asyncio.current_task()
        assert task
        # Once its connection has closed, the client turns a cancellation into an error of its own.
        while not task.cancelling():
            client = Client()
            try:
                with suppress(nats.errors.Error, OSError):
                    await client.connect(self._url, allow_reconnect=False, error_cb=ignore)
                    await self._follow(client)
            finally:
                if client.is_connected:
                    with suppress(nats.errors.Error, OSError):
                        await client.close()
            await asyncio.sleep(0.3)

    async def _follow(self, client: Client) -> None:
        config = ConsumerConfig(
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=self._position + 1,
            ack_policy=AckPolicy.NONE,
        )
        subscription = await client.jetstream().subscribe(
            "pilothouse.events.*", stream="PILOTHOUSE_EVENTS", config=config, manual_ack=True
        )
        while True:
            message = await subscription.next_msg(timeout=3)
            self._position = message.metadata.sequence.stream
            batch = EventBatch.FromString(message.data)
            self._records.streamed.append((message.subject, batch))
            for event in batch.events:
                self.reached[event.session_id] = max(self.reached[event.session_id], event.seq)
