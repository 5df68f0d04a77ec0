"""What waiting timers cost at rest and at a start, and how late one fires among them."""

import asyncio
import random
import statistics
import time
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

from bench.report.markdown import Cell, table
from bench.workload import WrongResult
from pilothouse import AsyncClient, Config, Flow, workflow
from pilothouse.types import TurnStatus
from pilothouse.v1.session_pb2 import SubmitResponse

SIZES = (0, 100_000)
_AT_ONCE = 200
_REST_SECONDS = 20
_TIMED, _BURST = 40, 1000
_CONFIG = Config.model_validate({"limits": {"requests_per_second": 1e6}})


@workflow
async def remind(flow: Flow, text: str) -> str:
    return text


async def _set(client: AsyncClient, count: int, at: datetime) -> list[tuple[str, SubmitResponse]]:
    """Each in a session of its own."""

    async def one() -> tuple[str, SubmitResponse]:
        session = await client.create_session()
        return session, await client.submit(session, "Check the parcel.", at=at)

    timers = []
    for start in range(0, count, _AT_ONCE):
        timers += await asyncio.gather(*(one() for _ in range(min(_AT_ONCE, count - start))))
    return timers


async def _lateness_ms(client: AsyncClient, session: str, receipt: SubmitResponse) -> int:
    """From its due time to the event that queued its turn."""
    if (await client.wait(session, receipt.turn_id)).status != TurnStatus.COMPLETED:
        raise WrongResult(f"the turn of {receipt.timer_id} did not complete")
    [fired] = [event for event in await client.events(session) if event.timer_end.fired]
    return fired.time.ToMilliseconds() - receipt.due_time.ToMilliseconds()


def _in(seconds: float) -> datetime:
    return datetime.now(UTC) + timedelta(seconds=seconds)


async def _row(size: int) -> list[Cell]:
    folder = f"data-{size}"
    async with AsyncClient.embedded(_CONFIG, agents=[remind], data_dir=folder) as client:
        await _set(client, size, _in(30 * 86_400))
        # A search waits for the index, whose backlog is no part of the rest.
        while size and not await anext(client.list_sessions(text="parcel"), None):
            await asyncio.sleep(1)
        await _until_quiet()
    started = time.perf_counter()
    async with AsyncClient.embedded(_CONFIG, agents=[remind], data_dir=folder) as client:
        await client.run("Hello.")
        start_ms = 1000 * (time.perf_counter() - started)
        await _until_quiet()
        rest = await _cpu_percent(_REST_SECONDS)
        started = time.perf_counter()
        async with aclosing(client.list_timers()) as listed:
            await anext(listed, None)
        list_ms = 1000 * (time.perf_counter() - started)
        late = []
        for _ in range(_TIMED):
            [timer] = await _set(client, 1, _in(random.uniform(0.1, 2)))
            late.append(await _lateness_ms(client, *timer))
        burst = await _set(client, _BURST, due := _in(20))
        if datetime.now(UTC) > due:
            raise WrongResult("the burst was due before all of it was set")
        last = max([await _lateness_ms(client, *timer) for timer in burst])
    return [f"{size:,}", rest, start_ms, list_ms, statistics.median(late), max(late), last]


async def _cpu_percent(seconds: float) -> float:
    before = time.process_time()
    await asyncio.sleep(seconds)
    return 100 * (time.process_time() - before) / seconds


async def _until_quiet() -> None:
    for _ in range(300):
        if await _cpu_percent(2) < 10:
            return


async def measure(sizes: tuple[int, ...] = SIZES) -> str:
    headings = [
        *("Timers waiting", "CPU at rest, %", "Start and first turn, ms", "First page of the list, ms"),
        *("Late, p50 ms", "Late, max ms", f"Last of {_BURST:,} due together, ms"),
    ]
    return table(headings, [await _row(size) for size in sizes])
