"""What fires, and what is skipped."""

import asyncio

import pytest

from pilothouse.errors import unavailable
from pilothouse.types import TurnStatus
from pilothouse_session.jobs.schedules import Schedules
from tests.server.auth.deployment import refusal
from tests.session.schedules.conftest import HOURLY
from tests.session.transfer.restores.restorer import Restorer
from tests.support.model_server import http_error, say

on_sqlite = pytest.mark.parametrize("store", ["sqlite"])
ALL = {"overlap": "allow", "missed": "all"}
DECLARED = {"cron": HOURLY, "text": "Report.", "overlap": "allow"}


async def test_the_sweep_fires_a_schedule_into_its_standing_session(rig, model):
    model.fallback = lambda _: say("All is well.")
    await rig.start(limits={"cron_seconds": True})
    session = await rig.client.create_session(name="desk", user="ann")

    made = await rig.client.create_schedule("report", "* * * * * *", "Report.", session="desk")

    await rig.until(session, "turn/end")
    await rig.client.pause_schedule("report")
    event = await rig.until(session, "inbox/spliced")
    accepted = event.inbox_spliced.accepted
    assert (made.user, accepted.text, accepted.trigger.schedule) == ("ann", "Report.", "report")
    assert event.time.ToMilliseconds() >= accepted.trigger.due_time.ToMilliseconds()
    assert (await rig.client.get_turn(session, event.turn_id)).answer == "All is well."


async def test_each_due_time_gets_one_new_session_from_two_replicas(office):
    await office.start()
    await office.start()
    made = await office.client.create_schedule(
        "report", HOURLY, "Report.", overlap="allow", user="ann", metadata={"plan": "gold"}
    )
    await office.at(0.9)
    assert await office.fired() == []

    for hour in (1, 2, 1.5, 2, 3):
        office.set_clock(hour)
        await asyncio.gather(*(replica.service.sweep() for replica in office.replicas))

    assert [office.hour_of(each) for each in made.next_times] == [1, 2, 3, 4, 5]
    assert await office.hours() == [1, 2, 3]
    assert await office.history() == [("submitted", 1), ("submitted", 2), ("submitted", 3)]
    sessions = [each async for each in office.client.list_sessions(user="ann", metadata={"plan": "gold"})]
    assert len(sessions) == 3


@pytest.mark.parametrize("session", ["", "desk"])
@pytest.mark.parametrize("was_submitted", [False, True])
async def test_a_firing_that_is_cut_short_is_finished_once_as_it_was_decided(
    office, monkeypatch, session, was_submitted
):
    await office.start()
    await office.client.create_schedule("report", HOURLY, "Report.", session=session)
    submit = Schedules._submit

    async def cut_short(*arguments):
        if was_submitted:
            await submit(*arguments)
        raise unavailable("the process dies")

    with monkeypatch.context() as patch:
        patch.setattr(Schedules, "_submit", cut_short)
        await office.at(1)
        await office.client.update_schedule("report", text="Something else.")
        assert (await office.history(), len(await office.fired())) == ([], was_submitted)
        await office.stop()
    office.set_clock(1.1)
    await office.start()

    assert await office.fired() == [(1, "Report.")]
    assert await office.history() == [("submitted", 1)]


@on_sqlite
async def test_by_default_a_firing_is_skipped_while_the_last_turn_is_under_way(office):
    await office.start()
    await office.client.create_schedule("report", HOURLY, "Report.")
    await office.at(1)
    first = await office.last()

    await office.at(2, 3)
    await refusal(office.client.run_schedule("report"), "WRONG_STATUS", first.turn_id, first.session_id)
    assert (await office.last()).reason == f"turn {first.turn_id} is queued"
    await office.client.cancel(first.session_id, first.turn_id)
    await office.at(4)

    assert await office.history() == [("submitted", 1), ("overlapped", 2, 3), ("submitted", 4)]
    assert await office.hours() == [1, 4]


@on_sqlite
@pytest.mark.parametrize("session", ["", "desk"])
async def test_a_firing_can_replace_the_last_turn(office, session):
    await office.start()
    await office.client.create_schedule("report", HOURLY, "Report.", overlap="replace", session=session)

    await office.at(1, 2)

    firings = (await office.client.get_schedule("report")).firings
    assert [each.turn_status for each in firings] == [TurnStatus.QUEUED, TurnStatus.CANCELLED]


@on_sqlite
@pytest.mark.parametrize(("session", "left"), [("", TurnStatus.FAILED), ("desk", TurnStatus.CANCELLED)])
async def test_a_turn_that_failed_does_not_stop_the_schedule(office, rig, model, session, left):
    model.script(http_error(401, {"error": {"message": "No."}}), say("All is well."))
    await office.start()
    await rig.run("tools")
    await rig.run("runner")
    await office.client.create_schedule("report", HOURLY, "Report.", session=session)

    for hour in (1, 2):
        await office.at(hour)
        firing = await office.last()
        await office.client.wait(firing.session_id, firing.turn_id)

    firings = (await office.client.get_schedule("report")).firings
    assert [each.turn_status for each in firings] == [TurnStatus.COMPLETED, left]


@on_sqlite
async def test_nor_does_one_that_failed_with_later_firings_queued_behind_it(office, rig, model):
    model.script(http_error(401, {"error": {"message": "No."}}), say("Two."), say("Three."))
    await office.start()
    await office.client.create_schedule("report", HOURLY, "Report.", session="desk", **ALL)
    await office.at(2.5)
    await rig.run("tools")
    await rig.run("runner")
    await rig.until((await office.last()).session_id, "turn/hold")

    await office.at(3)

    *later, first = (await office.client.get_schedule("report")).firings
    assert first.turn_status == TurnStatus.CANCELLED
    await rig.until(first.session_id, "turn/end", count=3)
    turns = [await office.client.get_turn(each.session_id, each.turn_id) for each in later]
    assert [turn.answer for turn in turns] == ["Three.", "Two."]


@on_sqlite
@pytest.mark.parametrize(
    ("policies", "back_at", "history"),
    [
        ({}, 3.5, [("missed", 1, 2), ("submitted", 3)]),
        ({}, 1.5, [("submitted", 1)]),
        ({}, 87_600.5, [("missed", 1, 87_599), ("submitted", 87_600)]),
        ({"missed": "skip"}, 3.5, [("missed", 1, 3)]),
        (ALL, 3.5, [("submitted", 1), ("submitted", 2), ("submitted", 3)]),
    ],
)
async def test_what_fires_after_an_outage(office, policies, back_at, history):
    await office.start()
    await office.client.create_schedule("report", HOURLY, "Report.", **policies)
    await office.stop()

    office.set_clock(back_at)
    await office.start()

    assert await office.history() == history
    assert await office.hours() == [each[1] for each in history if each[0] == "submitted"]


@on_sqlite
async def test_at_most_100_are_made_up(office):
    await office.start()
    await office.client.create_schedule("report", HOURLY, "Report.", session="desk", **ALL)

    await office.at(500.5)

    assert await office.hours() == list(range(401, 501))


@on_sqlite
async def test_neither_a_pause_nor_new_times_are_made_up(office):
    await office.start()
    await office.client.create_schedule("report", office.daily(2), "Report.", **ALL)
    await office.at(1.5)
    await office.client.update_schedule("report", cron=HOURLY)
    await office.at(1.6, 2)
    paused = await office.client.pause_schedule("report")
    await office.at(3, 4.5)

    await office.client.resume_schedule("report")
    await office.at(4.6, 5)
    await office.client.delete_schedule("report")
    await office.at(6)

    assert (paused.paused, paused.pause_reason, paused.next_times) == (True, "paused by owner", [])
    assert await office.hours() == [2, 5]


@on_sqlite
async def test_a_deleted_standing_session_is_made_again_by_name_and_pauses_the_schedule_by_id(office):
    await office.start()
    client, session = office.client, await office.client.create_session(name="desk")
    await client.create_schedule("report", HOURLY, "By name.", session="desk")
    await client.create_schedule("other", HOURLY, "By id.", session=session)
    await office.at(1)

    await client.delete_session(session)
    await office.at(2, 3)

    assert await office.fired() == [(2, "By name.")]
    assert await office.history("other") == [("submitted", 1), ("failed", 2)]
    assert (await client.get_schedule("other")).pause_reason == "its session was deleted"


@on_sqlite
async def test_a_user_who_takes_the_standing_sessions_name_gets_nothing(office):
    await office.start()
    await office.client.create_schedule("report", HOURLY, "Report.", session="desk")
    await office.client.create_session(name="desk", user="mallory")

    await office.at(1)

    assert (await office.fired(), await office.history()) == ([], [("failed", 1)])
    assert "has the user 'mallory'" in (await office.last()).reason


async def test_deleting_a_user_ends_their_schedules(office):
    await office.start(schedules={"declared": DECLARED | {"user": "ann"}})
    await office.client.create_schedule("report", HOURLY, "Ann's.", user="ann")
    await office.client.create_schedule("other", HOURLY, "Bob's.", user="bob")

    await office.client.delete_user("ann")
    await office.at(1)

    assert await office.fired() == [(1, "Bob's.")]
    [left] = [each async for each in office.client.list_schedules(user="ann")]
    assert (left.name, left.pause_reason) == ("declared", "its user was deleted")


@on_sqlite
@pytest.mark.parametrize("session", ["", "desk"])
async def test_a_removed_agent_is_left_to_other_replicas_and_then_fails_until_it_is_back(office, session):
    with_agent = {"agents": {"clerk": {}}, "runtime": {"lease": 600}}
    await office.start(**with_agent)
    await office.client.create_schedule("report", HOURLY, "Report.", agent="clerk", session=session)
    await office.stop()
    await office.start(runtime={"lease": 600})
    await office.at(1)
    assert await office.history() == []

    await office.at(1.5)
    assert "there is no agent 'clerk'" in (await office.last()).reason
    await office.start(**with_agent)
    await office.at(2)

    assert await office.history() == [("failed", 1), ("submitted", 2)]


# The config's schedules.


async def test_a_schedule_in_the_config_keeps_its_place_and_its_pause_across_restarts(office):
    async def restart(hour, **schedules):
        await office.stop()
        office.set_clock(hour)
        await office.start(schedules=schedules)

    await restart(0.5, report=DECLARED)
    await restart(1.5, report=DECLARED | {"text": "Edited."})
    await restart(1.6)
    await office.at(2)
    assert [each async for each in office.client.list_schedules()] == []
    await restart(3.5, report=DECLARED)
    await office.at(4)
    await restart(5.5, report=DECLARED | {"cron": office.daily(5)})
    await office.client.pause_schedule("report")
    await restart(5.6)
    await restart(5.7, report=DECLARED)
    await office.at(6)

    assert await office.fired() == [(1, "Edited."), (4, "Report.")]
    assert (await office.client.get_schedule("report")).paused
    await refusal(office.client.delete_schedule("report"), "INVALID", "[schedules.report]")
    await refusal(office.client.update_schedule("report", text="No."), "INVALID", "from the config")


async def test_a_rolling_deploy_ends_with_the_new_config_though_an_old_replica_started_last(office):
    new = {
        "report": DECLARED | {"text": "New."},
        "added": DECLARED | {"cron": office.daily(3), "text": "Added."},
    }
    await office.start(schedules=new)
    await office.start(schedules={"report": DECLARED | {"cron": office.daily(1)}, "removed": DECLARED})
    await office.at(1)
    during = await office.fired()

    await office.replicas.pop().stop()
    await office.at(2, 3)

    # One is `removed`, and the other is `report` in either wording.
    assert [hour for hour, _ in during] == [1, 1]
    assert (await office.fired())[2:] == [(2, "New."), (3, "Added."), (3, "New.")]
    assert [each.name async for each in office.client.list_schedules()] == ["added", "report"]


@on_sqlite
async def test_the_config_does_not_overwrite_a_schedule_that_the_api_made(office, caplog):
    await office.start()
    await office.client.create_schedule("report", HOURLY, "Mine.")
    await office.stop()
    await office.start(schedules={"report": DECLARED})

    await office.at(1)
    await office.client.delete_schedule("report")
    await office.at(2)

    assert await office.fired() == [(1, "Mine."), (2, "Report.")]
    assert "schedules.report in the config does not run" in caplog.text


# Restores.


@pytest.mark.parametrize("declared", [False, True])
async def test_a_firing_after_the_backup_is_not_repeated_after_its_restore(office, drill, declared):
    """The backup has no session at all."""
    restorer, config = Restorer(drill), {"schedules": {"report": DECLARED | ALL} if declared else {}}
    await office.start(**config)
    if not declared:
        await office.client.create_schedule("report", HOURLY, "Report.", **ALL)
    await office.client.create_schedule("later", office.daily(4), "Later.")
    await restorer.back_up()
    await office.at(1, 2)
    assert await office.hours() == [1, 2]
    await office.stop()

    office.set_clock(2.5)
    await restorer.load()
    await office.start(**config)
    assert (await office.history(), await office.fired()) == ([("restored", 1, 2)], [])

    await office.at(3, 4)
    assert await office.fired() == [(3, "Report."), (4, "Later."), (4, "Report.")]


@on_sqlite
async def test_nor_is_one_that_was_under_way_in_the_backup(office, drill, monkeypatch):
    async def not_yet(*_):
        raise unavailable("it is slow")

    restorer = Restorer(drill)
    await office.start()
    await office.client.create_schedule("report", HOURLY, "Report.")
    with monkeypatch.context() as patch:
        patch.setattr(Schedules, "_submit", not_yet)
        await office.at(1)
        await restorer.back_up()
    await office.at(1.1)
    assert await office.hours() == [1]
    await office.stop()

    await restorer.load()
    await office.start()

    assert (await office.history(), await office.fired()) == ([("restored", 1)], [])
