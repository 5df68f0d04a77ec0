"""A `serve judge` process for a benchmark, with keys on and a data folder of its own."""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.deployment import clean_environment
from pilothouse._common.channels import bearer, open_channel
from pilothouse._common.system_one import to_content, to_question
from pilothouse.v1 import judge_pb2 as pb
from pilothouse.v1.judge_pb2_grpc import JudgeServiceStub
from pilothouse_judge.questions import Example
from tests.support.rig import until_serving
from tests.support.servers import free_port

ROWS_A_MESSAGE = 1000
START_SECONDS = 120


@dataclass(frozen=True)
class ServedJudge:
    stub: Any
    key: str
    process_id: int
    address: str

    async def decide(self, request: pb.DecideRequest) -> pb.DecideResponse:
        return await self.stub.Decide(request, metadata=bearer(self.key))

    async def teach(self, question: Mapping[str, Any], examples: Sequence[Example]) -> None:
        rows = [pb.Row(state=to_content(each.state, "state"), label=each.label) for each in examples]
        requests = [pb.TeachRequest(question=to_question(question), row_count=len(rows))]
        requests += [
            pb.TeachRequest(rows=rows[at : at + ROWS_A_MESSAGE]) for at in range(0, len(rows), ROWS_A_MESSAGE)
        ]
        async for _ in self.stub.Teach(iter(requests), metadata=bearer(self.key)):
            pass


@asynccontextmanager
async def served_judge(config: str = "") -> AsyncIterator[ServedJudge]:
    key, port = secrets.token_hex(), free_port()
    address = f"127.0.0.1:{port}"
    environment = clean_environment() | {
        "PILOTHOUSE_API_KEY": key,
        "PILOTHOUSE_SERVICE_KEY": secrets.token_hex(),
    }
    command = [sys.executable, "-m", "pilothouse", "serve", "judge", "--port", str(port)]
    environment["PILOTHOUSE_READER"] = os.environ.get("PILOTHOUSE_READER", "")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if config:
            Path(folder, "pilothouse.toml").write_text(config)
        process = stack.enter_context(
            subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        )
        try:
            await asyncio.wait_for(until_serving(address), START_SECONDS)
            async with open_channel(address) as channel:
                yield ServedJudge(JudgeServiceStub(channel), key, process.pid, address)
        finally:
            process.terminate()
