"""The load that nobody attends to: timers, some of them cancelled, and schedules."""

import asyncio
import itertools
import random
from collections.abc import Sequence
from contextlib import suppress

from chaos.clients import Api
from chaos.processes import eventually
from chaos.records import TIMED, Schedule, now_ms
from chaos.scenario import Script
from chaos.users import Load
from pilothouse.v1 import schedules_pb2 as pb

# The name, the seconds between due times, the seconds that a turn takes, and the other settings.
_SCHEDULES: list[tuple[str, int, float, dict[str, str]]] = [
    ("fresh", 5, 0.1, {"overlap": "allow", "missed": "all"}),
    ("standing", 4, 0.1, {"overlap": "allow", "missed": "all", "session": "standing"}),
    ("slow", 2, 5, {}),
]
_SECONDS_BETWEEN_RUNS = 10
_LONGEST_DELAY_SECONDS = 4


class TimedLoad:
    def __init__(self, load: Load, admins: Sequence[Api]) -> None:
        self._load = load
        self._admins = admins
        self._draw = random.Random(f"timers {load.settings.seed}")
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._set_timers())
            for api, each in zip(itertools.cycle(self._admins), _SCHEDULES):
                tasks.create_task(self._keep_schedule(api, *each))

    def stop(self) -> None:
        self._stopping.set()

    async def _set_timers(self) -> None:
        """In each session one fires, one is cancelled about when it is due, and one long before."""
        for number in itertools.count():
            if self._stopping.is_set():
                return
            soon = [self._draw.uniform(0, _LONGEST_DELAY_SECONDS) for _ in range(2)]
            plans = [(soon[0], None), (soon[1], soon[1] + self._draw.uniform(-0.3, 0.1)), (3600, soon[0])]
            async with self._load.conversation(TIMED) as conversation, asyncio.TaskGroup() as tasks:
                for index, (seconds, cancels_after) in enumerate(plans):
                    script = Script(f"timer{number}_{index}", [], 0.05)
                    tasks.create_task(conversation.set_timer(script, seconds, cancels_after))

    async def _keep_schedule(
        self, api: Api, name: str, period: int, seconds: float, settings: dict[str, str]
    ) -> None:
        self._load.told[name] = Script(name, [], seconds)
        creation = pb.CreateScheduleRequest(name=name, cron=f"*/{period} * * * * *", agent=TIMED)
        creation.text = f"Please report <{name}>"
        for field, value in settings.items():
            setattr(creation, field, value)
        first_ms = (await api.read(creation)).schedule.next_times[0].ToMilliseconds()
        kept = self._load.records.schedules[name] = Schedule(
            api.tenant, 1000 * period, bool(settings), first_ms
        )

        async def run_now() -> None:
            key = f"run{len(kept.runs)}"
            if reply := await api.read(pb.RunScheduleRequest(name=name, idempotency_key=key)):
                kept.runs.append(reply.firing.turn_id)

        async def has_caught_up() -> bool:
            firings = (await api.read(pb.GetScheduleRequest(name=name))).schedule.firings
            dealt_with = (
                max(each.due_time.seconds, each.last_due_time.seconds) for each in firings if not each.run_by
            )
            return bool(1000 * max(dealt_with, default=0) + kept.period_ms > kept.until_ms)

        while not self._stopping.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _SECONDS_BETWEEN_RUNS)
            if kept.fires_all:
                await run_now()
        kept.until_ms = now_ms()
        await eventually(has_caught_up, self._load.settings.patience)
        await api.read(pb.PauseScheduleRequest(name=name))
        # This first finishes any firing that was under way at the pause.
        await run_now()
