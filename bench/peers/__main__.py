"""Runs one peer. For each line `CALLERS SECONDS` it prints the turns' latencies as a line of JSON."""

import importlib
import json
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Protocol

from bench.workload import CALLS, MESSAGE


class Peer(Protocol):
    def turn(self, session: str) -> str: ...

    def stored_messages(self, session: str) -> int: ...


def call_repeatedly(peer: Peer, ends_at: float) -> list[tuple[str, float]]:
    turns = []
    while (started := time.perf_counter()) < ends_at:
        session = str(uuid.uuid4())
        answer = peer.turn(session)
        turns.append((session, time.perf_counter() - started))
        if answer != MESSAGE[::-1]:
            raise RuntimeError(f"a turn answered {answer!r}")
    return turns


def closed_loop(peer: Peer, callers: int, seconds: float) -> list[float]:
    with ThreadPoolExecutor(callers) as threads:
        ends_at = time.perf_counter() + seconds
        loops = [threads.submit(call_repeatedly, peer, ends_at) for _ in range(callers)]
    turns = [turn for loop in loops for turn in loop.result()]
    if peer.stored_messages(turns[-1][0]) != 2 * CALLS + 2:
        raise RuntimeError("a turn was not stored whole")
    return [latency for _, latency in turns]


if __name__ == "__main__":
    name, database_url = sys.argv[1:]
    with closing(importlib.import_module(f"bench.peers.with_{name}").Peer(database_url)) as peer:
        for line in sys.stdin:
            callers, seconds = line.split()
            print(json.dumps(closed_loop(peer, int(callers), float(seconds))), flush=True)
