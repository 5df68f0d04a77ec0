"""Starts a peer in the peers' own environment, and has it run rounds."""

import asyncio
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = ("langgraph", "dbos")


@dataclass(frozen=True)
class Rival:
    name: str
    process: subprocess.Popen[str]

    async def closed_loop(self, callers: int, seconds: float) -> list[float]:
        assert self.process.stdin and self.process.stdout
        print(callers, seconds, file=self.process.stdin, flush=True)
        if not (line := await asyncio.to_thread(self.process.stdout.readline)):
            raise RuntimeError(f"{self.name} ended; its error is above")
        return json.loads(line)


@contextmanager
def rival(name: str, database_url: str) -> Iterator[Rival]:
    command = [ROOT / "bench/peers/.venv/bin/python", "-m", "bench.peers", name, database_url]
    # Closing its input ends it.
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield Rival(name, process)
