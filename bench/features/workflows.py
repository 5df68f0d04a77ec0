"""What an await costs in workflows of growing length."""

import asyncio
import time

from bench.report.markdown import Cell, table
from bench.workload import WrongResult
from pilothouse import AsyncClient, Flow, tool, workflow
from pilothouse.types import Turn, TurnStatus

SIZES = (100, 1000, 4000)
_SLEEP_SECONDS = 0.001


@tool
async def count(number: int) -> int:
    """Gives the next number."""
    return number + 1


async def _count_to(flow: Flow, size: int) -> int:
    number = 0
    while number < size:
        number = await flow.call(count, number)
    return number


@workflow(tools=[count], allow=[count])
async def calls(flow: Flow, size: str) -> int:
    return await _count_to(flow, int(size))


@workflow(tools=[count], allow=[count])
async def gathered(flow: Flow, size: str) -> int:
    return len(set(await asyncio.gather(*(flow.call(count, number) for number in range(int(size))))))


@workflow
async def sleeps(flow: Flow, size: str) -> int:
    return len([await flow.sleep(_SLEEP_SECONDS) for _ in range(int(size))])


@workflow(tools=[count])
async def approved(flow: Flow, size: str) -> int:
    return await _count_to(flow, int(size))


@workflow(tools=[count], allow=[count])
async def restarted(flow: Flow, size: str) -> int:
    number = await _count_to(flow, int(size))
    await flow.wait_for_input("Go on?")
    return number


_SHAPES = {
    "calls": "Calls with effects",
    "gathered": "In one `gather`",
    "sleeps": "Sleeps of 1 ms",
    "approved": "Calls that are approved",
}
_AGENTS = [calls, gathered, sleeps, approved, restarted]


async def _finish(client: AsyncClient, turn: Turn, size: int, **response: object) -> None:
    while turn.status == TurnStatus.SUSPENDED:
        [action] = await client.pending(turn.session_id)
        await client.respond(turn.session_id, action.request_id, **response)
        turn = await client.wait(turn.session_id, turn.turn_id)
    if turn.answer != str(size):
        raise WrongResult(f"a workflow of {size} awaits gave {turn}")


async def measure() -> str:
    rows: dict[int, list[Cell]] = {size: [f"{size:,}"] for size in SIZES}
    async with AsyncClient.embedded(agents=_AGENTS) as client:
        waiting = {size: await client.run(str(size), agent="restarted") for size in SIZES}
        for shape in _SHAPES:
            for size in SIZES:
                started = time.perf_counter()
                await _finish(client, await client.run(str(size), agent=shape), size, approved=True)
                rows[size].append(1000 * (time.perf_counter() - started) / size)
    async with AsyncClient.embedded(agents=_AGENTS) as client:
        await _finish(client, await client.run("1", agent="calls"), 1)
        for size, turn in waiting.items():
            started = time.perf_counter()
            await _finish(client, turn, size, result="Yes.")
            rows[size].append(1000 * (time.perf_counter() - started) / size)
    return table(["Awaits", *_SHAPES.values(), "Running again after a restart"], rows.values())
