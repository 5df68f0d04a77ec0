"""Checks the log of a Pilothouse session with one turn."""

import json
from collections.abc import Iterator, Sequence

from bench.workload import WrongResult, check_stored
from pilothouse.v1.events_pb2 import Event


def check_log(request: str, events: Sequence[Event], last_seq: int) -> None:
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
