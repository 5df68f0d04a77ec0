"""ScheduleService. schedules.proto says what each RPC promises."""

from collections.abc import Awaitable, Callable, Sequence

from google.protobuf.message import Message

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import current_principal
from pilothouse._common.ids import is_session_id, mint
from pilothouse._common.limits import PAGE_BYTES, page_size
from pilothouse._server.database import Database
from pilothouse._server.grpc_server import Context
from pilothouse._server.request_checks import check_fields
from pilothouse._server.user_isolation import check_serves_users
from pilothouse.config import Config
from pilothouse.config._schedules import MISSED_POLICIES, OVERLAP_POLICIES, SCHEDULE_NAME, check_schedule
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import schedules_pb2 as pb
from pilothouse.v1.schedules_pb2_grpc import ScheduleServiceServicer
from pilothouse_session.core import schedules as rules
from pilothouse_session.core.change import convert
from pilothouse_session.core.children import not_for_a_child
from pilothouse_session.core.refusals import bad_page_token, unknown_agent, unknown_session
from pilothouse_session.jobs.schedules import Schedules, check_standing_session, unknown_schedule
from pilothouse_session.store import deletion, reads
from pilothouse_session.store import schedules as store
from pilothouse_session.store.schedules import Key
from pilothouse_session.v1.schedules_pb2 import StoredSchedule


class ScheduleApi(ScheduleServiceServicer):
    def __init__(self, database: Database, config: Config, schedules: Schedules) -> None:
        self._database = database
        self._config = config
        self._schedules = schedules

    async def CreateSchedule(
        self, request: pb.CreateScheduleRequest, _: Context
    ) -> pb.CreateScheduleResponse:
        check_fields(request)
        caller, schedule = current_principal(), convert(request, pb.Schedule, paused=False)
        await self._complete(schedule, takes_sessions_user=True)
        if schedule.user:
            await deletion.admit_user(self._database, caller.tenant, schedule.user)
        key = (caller.tenant, schedule.name)
        while True:
            row = await self._database.read(store.load, key)
            if record := self._schedules.record_of(key, row):
                if rules.definition(record.schedule) == schedule:
                    break
                raise Refused(
                    errors_pb2.REFUSAL_REASON_NAME_TAKEN,
                    f"there is a different schedule named {schedule.name}",
                    "update that one, or use another name",
                )
            if await self._database.read(store.count, caller.tenant) >= (
                most := self._config.limits.schedules
            ):
                raise Refused(
                    errors_pb2.REFUSAL_REASON_TOO_LARGE,
                    f"this tenant already has {most} schedules",
                    "delete some, or raise [limits] schedules",
                )
            record = StoredSchedule(id=mint("sch"), schedule=schedule, settled_ms=now_ms())
            if request.paused:
                rules.pause(record, f"paused by {caller.name}")
            if await self._database.write(store.save, key, row, record):
                break
        return pb.CreateScheduleResponse(schedule=await self._show(record))

    async def _complete(self, schedule: pb.Schedule, *, takes_sessions_user: bool) -> None:
        """Fills in the defaults, and refuses a schedule that could not fire."""
        schedule.time_zone = schedule.time_zone or "UTC"
        schedule.overlap = schedule.overlap or OVERLAP_POLICIES[0]
        schedule.missed = schedule.missed or MISSED_POLICIES[0]
        check_schedule(schedule, self._config.limits)
        if session := schedule.session:
            column = "id" if is_session_id(session) else "name"
            if state := await self._database.read(reads.find, current_principal().tenant, column, session):
                if state.HasField("parent"):
                    raise not_for_a_child(state)
                schedule.agent = schedule.agent or state.agent
                if takes_sessions_user:
                    schedule.user = schedule.user or state.user
                check_standing_session(schedule, state)
            elif column == "id":
                raise unknown_session(session)
        schedule.agent = schedule.agent or self._config.default_agent
        if schedule.agent not in self._config.agents:
            raise unknown_agent(schedule.agent, self._config.agents)
        if schedule.user:
            check_serves_users(self._config, schedule.agent)

    async def ListSchedules(self, request: pb.ListSchedulesRequest, _: Context) -> pb.ListSchedulesResponse:
        check_fields(request)
        tenant, after, size = current_principal().tenant, request.page_token, page_size(request.page_size)
        if after and not SCHEDULE_NAME.fullmatch(after):
            raise bad_page_token()
        declared = [name for owner, name in self._schedules.declared if owner == tenant and name > after]
        rows = await self._database.read(store.page, tenant, request.user, after, size + 1, declared)
        response, used = pb.ListSchedulesResponse(), 0
        for name in sorted({*rows, *declared}):
            record = self._schedules.record_of((tenant, name), rows.get(name))
            if not record or request.user not in ("", record.schedule.user):
                continue
            if len(response.schedules) == size or used >= PAGE_BYTES:
                response.next_page_token = response.schedules[-1].name
                break
            del record.schedule.firings[1:]
            response.schedules.append(shown := rules.view(record, now_ms()))
            used += shown.ByteSize()
        await self._add_statuses([firing for each in response.schedules for firing in each.firings])
        return response

    async def GetSchedule(self, request: pb.GetScheduleRequest, _: Context) -> pb.GetScheduleResponse:
        _row, record = await self._schedules.load(_key(request, request.name))
        return pb.GetScheduleResponse(schedule=await self._show(record))

    async def UpdateSchedule(
        self, request: pb.UpdateScheduleRequest, _: Context
    ) -> pb.UpdateScheduleResponse:
        async def update(record: StoredSchedule) -> None:
            if record.schedule.from_config:
                raise _from_config(request.name)
            new = rules.definition(record.schedule)
            for field, value in request.ListFields():
                setattr(new, field.name, value)
            await self._complete(new, takes_sessions_user=False)
            rules.redefine(record, new, now_ms())

        return pb.UpdateScheduleResponse(schedule=await self._change(_key(request, request.name), update))

    async def PauseSchedule(self, request: pb.PauseScheduleRequest, _: Context) -> pb.PauseScheduleResponse:
        reason = f"paused by {current_principal().name}"
        paused = await self._change(_key(request, request.name), lambda record: rules.pause(record, reason))
        return pb.PauseScheduleResponse(schedule=paused)

    async def ResumeSchedule(
        self, request: pb.ResumeScheduleRequest, _: Context
    ) -> pb.ResumeScheduleResponse:
        resumed = await self._change(
            _key(request, request.name), lambda record: rules.resume(record, now_ms())
        )
        return pb.ResumeScheduleResponse(schedule=resumed)

    async def RunSchedule(self, request: pb.RunScheduleRequest, _: Context) -> pb.RunScheduleResponse:
        key, caller = _key(request, request.name), current_principal().name
        firing = await self._schedules.run_now(key, request.idempotency_key, caller)
        await self._add_statuses([firing])
        return pb.RunScheduleResponse(firing=firing)

    async def DeleteSchedule(
        self, request: pb.DeleteScheduleRequest, _: Context
    ) -> pb.DeleteScheduleResponse:
        key = _key(request, request.name)
        if not await self._database.free(store.delete, key, request.idempotency_key, now_ms()):
            raise _from_config(request.name) if key in self._schedules.declared else unknown_schedule(key[1])
        return pb.DeleteScheduleResponse()

    async def _change(
        self, key: Key, edit: Callable[[StoredSchedule], Awaitable[None] | None]
    ) -> pb.Schedule:
        return await self._show(await self._schedules.change(key, edit))

    async def _show(self, record: StoredSchedule) -> pb.Schedule:
        shown = rules.view(record, now_ms())
        await self._add_statuses(shown.firings)
        return shown

    async def _add_statuses(self, firings: Sequence[pb.Firing]) -> None:
        statuses = await self._database.read(store.turn_statuses, firings) if firings else []
        for firing, status in zip(firings, statuses, strict=True):
            firing.turn_status = status


def _key(request: Message, name: str) -> Key:
    check_fields(request)
    if not SCHEDULE_NAME.fullmatch(name):
        raise unknown_schedule(name)
    return current_principal().tenant, name


def _from_config(name: str) -> Refused:
    return invalid(f"the schedule {name} is from the config", f"change [schedules.{name}] there, or pause it")
