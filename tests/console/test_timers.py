from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from tests.console.browser import chromium
from tests.console.chat import Chat
from tests.support.model_server import call, say


@pytest.fixture
async def page():
    """Nine hours ahead of UTC all year."""
    async with chromium(reduced_motion="reduce", timezone_id="Asia/Tokyo") as context:
        yield await context.new_page()


async def test_a_message_is_sent_later_in_the_readers_time_zone_and_cancelled(console, page):
    console.model.script(say("Now."))
    await console.start()
    chat = await Chat.open(console)
    bar, year = page.get_by_role("group", name="Waiting timers"), datetime.now(UTC).year + 2
    timers = page.get_by_role("list", name="Timers").get_by_role("listitem")

    await page.get_by_role("radio", name="Later").check()
    await chat.box.fill("Ask about the <b>parcel</b>.")
    await page.get_by_label("Send at").fill("2020-01-01T09:00")
    await chat.box.press("Enter")
    await expect(chat.alert).to_contain_text("has passed")
    await page.get_by_label("Send at").fill(f"{year}-03-04T09:30")
    await page.reload()
    await expect(page.get_by_label("Send at")).to_have_value(f"{year}-03-04T09:30")
    await console.assert_accessible_anywhere()
    await chat.box.press("Enter")
    await expect(chat.mark("Timer set")).to_contain_text("Ask about the <b>parcel</b>.")
    (timer,) = [each async for each in console.client.list_timers()]
    assert timer.due_time.ToDatetime(UTC) == datetime(year, 3, 4, 0, 30, tzinfo=UTC)

    # The next message is an ordinary one, and does not wait.
    await chat.send("Hello.")
    await expect(chat.answers).to_have_text(["Now."])
    await console.client.submit(chat.session_id, "Sooner.", after=timedelta(days=3))
    await console.client.submit(await console.client.create_session(user="ann"), "Ann's.", after=3600)
    await expect(bar).to_contain_text("2 timers")
    await expect(bar).to_contain_text("in 3 days")
    await chat.button("Show timers").press("Enter")
    await expect(timers).to_contain_text(["Sooner.", "parcel"])
    await console.assert_accessible_anywhere()
    await timers.last.get_by_role("button", name="Cancel").press("Enter")
    await chat.confirm("Cancel timer")
    await expect(chat.mark("Timer cancelled")).to_contain_text(f"{year}")
    await expect(bar).to_contain_text("1 timer")

    await page.get_by_role("link", name="Schedules").click()
    await page.get_by_role("link", name="Timers").click()
    await expect(timers).to_contain_text(["Ann's.", "Sooner."])
    await console.assert_accessible_anywhere()
    await timers.get_by_role("link", name="ann").click()
    await page.get_by_role("navigation", name="This user's").get_by_role("link", name="Timers").click()
    await timers.get_by_role("button", name="Cancel").click()
    await chat.confirm("Cancel timer")
    await expect(page.get_by_text("No timer is waiting")).to_be_visible()
    assert [each.text async for each in console.client.list_timers()] == ["Sooner."]


async def test_a_follow_up_is_shown_as_the_agents_own_and_never_as_the_users_words(console, page):
    console.model.script(
        say(call("set_follow_up", {"note": "Check the parcel.", "in_minutes": 0.001})),
        say("I will check."),
        say("It has arrived."),
    )
    await console.start(agent={"follow_ups": {"min_delay": 0}})
    chat = await Chat.open(console)
    await chat.send("Where is it?")

    for _ in ("live", "reloaded"):
        await expect(chat.answers).to_have_text(["I will check.", "It has arrived."])
        await expect(chat.mark("Follow-up set")).to_contain_text("Check the parcel.")
        await expect(page.get_by_role("article", name="Follow-up")).to_contain_text("Set by the agent")
        await expect(page.locator(".bubble")).to_have_text(["Where is it?"])
        await expect(page.get_by_role("group", name="Waiting timers")).to_have_count(0)
        await page.reload()
    await expect(page.get_by_role("link", name="Trace")).to_have_count(2)
    await console.assert_accessible_anywhere()
    await page.get_by_role("link", name="Trace").last.click()
    await page.get_by_role("button", name="Follow-up Check the parcel.").click()
    await expect(page.get_by_role("main")).to_contain_text("Set by the agent")
    await expect(page.get_by_role("button", name="Request")).to_have_count(0)
    await console.assert_accessible()
    await chat.button("Previous turn").click()
    await expect(page.get_by_role("button", name="Follow-up set")).to_be_visible()
