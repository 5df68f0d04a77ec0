"""The part of `AsyncClient` that manages schedules."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal

from pilothouse._common.text import storable
from pilothouse.client._connection import Connection
from pilothouse.client._encoding import checked_user, owner_fields
from pilothouse.client._sessions import SessionsClient
from pilothouse.errors import invalid
from pilothouse.v1 import schedules_pb2 as pb
from pilothouse.v1.schedules_pb2_grpc import ScheduleServiceStub

Overlap = Literal["skip", "allow", "replace"]
Missed = Literal["once", "skip", "all"]


class SchedulesClient(SessionsClient):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._schedules = ScheduleServiceStub(connection.channel)

    # Schedules

    async def create_schedule(
        self,
        name: str,
        cron: str,
        text: str,
        *,
        time_zone: str = "UTC",
        agent: str = "",
        session: str = "",
        user: str | None = None,
        metadata: Mapping[str, object] | None = None,
        overlap: Overlap = "skip",
        missed: Missed = "once",
        paused: bool = False,
    ) -> pb.Schedule:
        """Submits `text` at the times of `cron`. If the same schedule is there already, returns that one.

        Each firing gets a new session, unless `session` has the name or id of a standing one.
        """
        request = pb.CreateScheduleRequest(
            **_texts(name=name, cron=cron, text=text, time_zone=time_zone, agent=agent, session=session),
            **_texts(overlap=overlap, missed=missed),
            **owner_fields(user, metadata),
            paused=paused,
        )
        return (await self._call(self._schedules.CreateSchedule, request)).schedule

    def list_schedules(
        self, *, user: str | None = None, page_size: int = 0
    ) -> AsyncGenerator[pb.Schedule, None]:
        """Iterates over the schedules by name, each with its `next_times` and its last firing."""
        request = pb.ListSchedulesRequest(
            user="" if user is None else checked_user(user), page_size=page_size
        )
        return self._each(self._schedules.ListSchedules, request, "schedules")

    async def get_schedule(self, name: str) -> pb.Schedule:
        """With its last 20 `firings`, newest first."""
        request = pb.GetScheduleRequest(**_texts(name=name))
        return (await self._call(self._schedules.GetSchedule, request)).schedule

    async def update_schedule(
        self,
        name: str,
        *,
        cron: str | None = None,
        text: str | None = None,
        time_zone: str | None = None,
        agent: str | None = None,
        session: str | None = None,
        overlap: Overlap | None = None,
        missed: Missed | None = None,
    ) -> pb.Schedule:
        """Changes what you give. New times count from now."""
        request = pb.UpdateScheduleRequest(
            **_texts(name=name, cron=cron, text=text, time_zone=time_zone, agent=agent, session=session),
            **_texts(overlap=overlap, missed=missed),
        )
        return (await self._call(self._schedules.UpdateSchedule, request)).schedule

    async def pause_schedule(self, name: str) -> pb.Schedule:
        """Stops its firings. Turns that it has started go on."""
        request = pb.PauseScheduleRequest(**_texts(name=name))
        return (await self._call(self._schedules.PauseSchedule, request)).schedule

    async def resume_schedule(self, name: str) -> pb.Schedule:
        """It fires again at its next due time. Those in the pause are not made up."""
        request = pb.ResumeScheduleRequest(**_texts(name=name))
        return (await self._call(self._schedules.ResumeSchedule, request)).schedule

    async def run_schedule(self, name: str, *, idempotency_key: str = "") -> pb.Firing:
        """Fires it now, even if it is paused. The firing has the `session_id` and `turn_id` to wait for."""
        request = pb.RunScheduleRequest(**_texts(name=name), idempotency_key=idempotency_key)
        return (await self._call(self._schedules.RunSchedule, request)).firing

    async def delete_schedule(self, name: str, *, idempotency_key: str = "") -> None:
        """Its sessions stay, and their turns go on."""
        request = pb.DeleteScheduleRequest(**_texts(name=name), idempotency_key=idempotency_key)
        await self._call(self._schedules.DeleteSchedule, request)


def _texts(**given: object) -> dict[str, Any]:
    for name, value in given.items():
        if not isinstance(value, str | None):
            raise invalid(f"{name} is {value!r:.80}", "give it as text")
    return {name: storable(value) for name, value in given.items() if isinstance(value, str)}
