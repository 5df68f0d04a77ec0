"""Checks Pilothouse's logs, and JetStream's copy of them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import nats
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, StreamState

from bench.workload import WrongResult, check_stored
from pilothouse.v1.events_pb2 import Event, EventBatch

_STREAM = "PILOTHOUSE_EVENTS"


def check_log(request: str, events: Sequence[Event], last_seq: int) -> None:
    """Of a session with one turn."""
    if (seqs := [event.seq for event in events]) != list(range(1, last_seq + 1)):
        raise WrongResult(f"a log of {last_seq} events came back as {seqs}")
    check_stored(request, [text for text in _texts(events) if text])
    if not any(event.HasField("turn_end") for event in events):
        raise WrongResult("a log lacks its turn's end")


def _texts(events: Sequence[Event]) -> Iterator[str]:
    for event in events:
        match event.WhichOneof("body"):
            case "inbox_spliced":
                yield event.inbox_spliced.accepted.text
            case "tool_call":
                yield json.loads(event.tool_call.arguments)["text"]
            case "tool_result":
                yield event.tool_result.text
            case "assistant_message":
                yield event.assistant_message.text


async def stream_state(nats_url: str) -> StreamState:
    async with await nats.connect(nats_url) as client:
        return (await client.jetstream().stream_info(_STREAM)).state


async def relayed_logs(nats_url: str, after: int, until: int) -> Mapping[str, list[Event]]:
    """By session, from these messages of the stream, ordered and deduplicated as a consumer would."""
    logs: dict[str, dict[int, Event]] = defaultdict(dict)
    config = ConsumerConfig(
        deliver_policy=DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=after + 1, ack_policy=AckPolicy.NONE
    )
    async with await nats.connect(nats_url) as client:
        consumer = await client.jetstream().pull_subscribe("pilothouse.events.*", stream=_STREAM, config=config)
        while after < until:
            for message in await consumer.fetch(min(500, until - after), timeout=30):
                after = message.metadata.sequence.stream
                for event in EventBatch.FromString(message.data).events:
                    logs[event.session_id][event.seq] = event
    return {session: [log[seq] for seq in sorted(log)] for session, log in logs.items()}
