"""Sessions of reference turns are recorded, and then replayed on the same agent."""

import asyncio
import time

from bench.features.hosted import conversation, milliseconds_of_turns, own_agent
from bench.model_server import model_server
from bench.report.markdown import Cell, table
from bench.workload import WrongResult
from pilothouse import AsyncClient
from pilothouse.replay import replay_async

# Sessions, and the turns of each.
SIZES = ((10, 1), (1000, 1), (1, 200))
# As many as a replay runs at once by default.
_CALLERS = 8


async def _record(client: AsyncClient, sessions: int, turns: int) -> None:
    left = iter(range(sessions))

    async def caller() -> None:
        for _ in left:
            await milliseconds_of_turns(conversation(client), turns)

    await asyncio.gather(*(caller() for _ in range(_CALLERS)))


async def measure() -> str:
    rows: list[list[Cell]] = []
    with model_server() as (url, _):
        agents = [own_agent(url)[0]]
        for sessions, turns in SIZES:
            async with AsyncClient.embedded(agents=agents, data_dir=f"{sessions}x{turns}") as client:
                started = time.perf_counter()
                await _record(client, sessions, turns)
                recorded = time.perf_counter()
                chosen = [each async for each in client.list_sessions()]
                report = await replay_async(chosen, client=client, agents=agents)
                if not report.passed or len(chosen) != sessions:
                    raise WrongResult(f"a replay of {len(chosen)} sessions found changes: {report}")
                rows.append([f"{sessions:,}", str(turns), recorded - started, time.perf_counter() - recorded])
    return table(["Sessions", "Turns in each", "Seconds to run them", "Seconds to replay them"], rows)
