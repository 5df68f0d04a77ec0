"""ScheduleService, and who may call it."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from pilothouse._common.identity import Role
from pilothouse.config import Config
from pilothouse.types import FiringOutcome, TurnStatus
from tests.server.auth.deployment import refusal
from tests.session.schedules.conftest import HOURLY
from tests.support.scripted import AuditedHarness

on_sqlite = pytest.mark.parametrize("store", ["sqlite"])


async def test_create_run_and_delete_can_be_repeated(office):
    await office.start()
    client = office.client
    made = await asyncio.gather(*(client.create_schedule("report", HOURLY, "Go.", paused=True) for _ in "ab"))
    assert made[0] == made[1]
    await refusal(client.create_schedule("report", HOURLY, "Other."), "NAME_TAKEN", "update that one")

    runs = await asyncio.gather(*(client.run_schedule("report", idempotency_key="k") for _ in "abc"))
    await client.update_schedule("report", text="Edited.", overlap="replace")
    runs.append(await client.run_schedule("report", idempotency_key="k"))

    assert runs == [runs[0]] * 4 == [await office.last()] * 4
    assert (runs[0].run_by, runs[0].turn_status) == ("owner", TurnStatus.QUEUED)
    assert [text for _, text in await office.fired()] == ["Go."]
    await client.delete_schedule("report", idempotency_key="d")
    await client.delete_schedule("report", idempotency_key="d")
    await refusal(client.delete_schedule("report"), "UNKNOWN_SCHEDULE")
    await client.create_schedule("report", HOURLY, "Again.")
    await client.delete_schedule("report", idempotency_key="d")
    assert (await client.run_schedule("report", idempotency_key="k")).turn_id != runs[0].turn_id


async def test_the_list_has_those_of_the_config_and_the_api_in_pages(office):
    declared = {"cron": "@daily", "text": "Go."}
    await office.start(schedules={"b": declared, "z": declared | {"user": "ann"}})
    for name in "edca":
        await office.client.create_schedule(name, HOURLY, "Go.", user="ann" if name < "d" else None)
    await office.at(1, 2)

    listed = [each async for each in office.client.list_schedules(page_size=2)]

    assert [each.name for each in listed] == list("abcdez")
    assert [each.name for each in listed if each.from_config] == ["b", "z"]
    assert [each.outcome for each in listed[0].firings] == [FiringOutcome.OVERLAPPED]
    assert listed[1].description == "At 00:00 every day"
    assert [each.name async for each in office.client.list_schedules(user="ann", page_size=1)] == list("acz")


@on_sqlite
async def test_bad_input_is_refused_and_changes_nothing(office):
    await office.start(limits={"schedules": 1})
    client = office.client
    await client.create_session(name="anns", user="ann")
    made = await client.create_schedule("report", HOURLY, "Go.")

    for fields, reason, said in [
        ({"cron": "61 * * * *"}, "INVALID", "the minute"),
        ({"cron": "* * * * * *"}, "INVALID", "cron_seconds"),
        ({"time_zone": "../etc"}, "INVALID", "not a time zone"),
        ({"text": " "}, "INVALID", "blank"),
        ({"text": "x" * 70_000}, "TOO_LARGE", "64 KiB"),
        ({"text": 5}, "INVALID", "give it as text"),
        ({"agent": "nobody"}, "UNKNOWN_AGENT", "assistant"),
        ({"session": "ses_" + "0" * 26}, "UNKNOWN_SESSION", ""),
        ({"session": "a\0"}, "INVALID", "printable"),
        ({"overlap": "queue"}, "INVALID", "skip, allow, replace"),
        ({"missed": "all"}, "INVALID", "set overlap to allow"),
    ]:
        await refusal(client.update_schedule("report", **fields), reason, said)
        await refusal(client.create_schedule("new", **{"cron": HOURLY, "text": "Go."} | fields), reason, said)
    await refusal(client.update_schedule("report", session="anns"), "NAME_TAKEN", "the user 'ann'")
    await refusal(client.create_schedule("a/b", HOURLY, "Go."), "INVALID", "cannot name a schedule")
    await refusal(client.create_schedule("new", HOURLY, "Go."), "TOO_LARGE", "[limits] schedules")
    await refusal(client.get_schedule("\0"), "INVALID")

    assert [each async for each in client.list_schedules()] == [made]


async def test_tenants_roles_and_end_users(office, rig):
    declared = {"cron": HOURLY, "text": "Acme's.", "tenant": "acme"}
    await office.start(access={"multi_tenant": True}, schedules={"declared": declared})
    port = rig.ports["session"]
    keys = {role: await rig.key("acme", role) for role in Role}
    async with rig.connect(port, keys[Role.ADMIN]) as admin:
        await admin.create_schedule("report", HOURLY, "Acme's.", user="ann", overlap="allow")
        await office.at(1)
        token = await admin.user_token("ann")
        assert len([each async for each in admin.list_sessions()]) == 2
    calls = [
        (Role.VIEWER, lambda client: client.get_schedule("report")),
        (Role.USER, lambda client: client.run_schedule("report")),
        (Role.APPROVER, lambda client: client.pause_schedule("report")),
        (Role.APPROVER, lambda client: client.resume_schedule("report")),
        (Role.ADMIN, lambda client: client.update_schedule("report", text="Edited.")),
        (Role.ADMIN, lambda client: client.delete_schedule("report")),
    ]

    assert [each async for each in office.client.list_schedules()] == await office.fired() == []
    await refusal(office.client.pause_schedule("declared"), "UNKNOWN_SCHEDULE")
    for role, call in calls:
        await refusal(call(office.client), "UNKNOWN_SCHEDULE")
        for key in (token, *(keys[lower] for lower in Role if lower < role)):
            async with rig.connect(port, key) as client:
                await refusal(call(client), "FORBIDDEN")
        async with rig.connect(port, keys[role]) as client:
            await call(client)


async def test_the_test_harness_fires_at_each_due_time_and_once_on_the_night_of_a_clock_change():
    nightly = {"cron": "30 2 * * *", "time_zone": "Europe/Berlin", "text": "Report.", "session": "desk"}
    config = Config.model_validate({"agents": {"clerk": {}}, "schedules": {"report": nightly}})
    start = datetime(2027, 10, 29, 12, tzinfo=UTC)

    async with AuditedHarness(config, now=start) as harness:
        await harness.advance(timedelta(days=3))
        assert not (await harness.client.get_schedule("report")).firings
    async with AuditedHarness(config, ["Done."] * 3, now=start, schedules=True) as harness:
        await harness.advance(timedelta(days=3))
        firings = (await harness.client.get_schedule("report")).firings

    assert [(f"{each.time.ToDatetime():%d %H:%M}", each.turn_status) for each in reversed(firings)] == [
        (time, TurnStatus.COMPLETED) for time in ("30 00:30", "31 00:30", "01 01:30")
    ]
