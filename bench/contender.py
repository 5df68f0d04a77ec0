"""A running system as the benchmark sees it: processes of callers that take orders, and its services."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bench.callers.loops import Load
from bench.deployment import ROOT, Deployment, clean_environment


@dataclass(frozen=True)
class Callers:
    module: str
    process: asyncio.subprocess.Process

    async def order(self, order: object) -> Any:
        self.process.stdin.write(json.dumps(order).encode() + b"\n")
        return await self.reply()

    async def reply(self) -> Any:
        if not (line := await self.process.stdout.readline()):
            raise RuntimeError(f"{self.module} ended; its error is above")
        return json.loads(line)


@asynccontextmanager
async def callers(python: Path | str, module: str, options: Mapping[str, object]) -> AsyncIterator[Callers]:
    process = await asyncio.create_subprocess_exec(
        *(python, "-m", "bench.callers", module, json.dumps(options)),
        cwd=ROOT,
        env=clean_environment(),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=2**26,
    )
    try:
        started = Callers(module, process)
        await started.reply()
        yield started
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@dataclass(frozen=True)
class Contender:
    callers: Sequence[Callers]
    database_url: str = ""
    deployment: Deployment | None = None

    def in_one_process(self) -> "Contender":
        return replace(self, callers=self.callers[:1])

    @property
    def process_ids(self) -> dict[str, list[int]]:
        """By part. A peer, and Pilothouse embedded, run inside their callers."""
        services = self.deployment.process_ids if self.deployment else {}
        return {"callers": [each.process.pid for each in self.callers], **services}

    async def run(self, load: Load) -> list[float]:
        """Returns each turn's seconds. Its processes share the load."""
        used = self.callers[: load.callers]
        share = replace(load, callers=load.callers // len(used), turns=load.turns / len(used))
        replies = await asyncio.gather(*(each.order({"run": asdict(share)}) for each in used))
        return [seconds for reply in replies for seconds in reply]

    async def check(self) -> None:
        """Of the turns since the last check."""
        await asyncio.gather(*(each.order("check") for each in self.callers))
