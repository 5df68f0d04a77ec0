"""Finding a session, and coming back to the list."""

import asyncio
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from tests.console import showcase
from tests.console.browser import chromium
from tests.console.chat import Chat
from tests.support.model_server import call, http_error, say

ZONE = "Pacific/Kiritimati"


@pytest.fixture
async def page():
    async with chromium(reduced_motion="reduce", timezone_id=ZONE, locale="en-GB") as context:
        yield await context.new_page()


def titles(page):
    return page.locator(".session-title")


async def test_one_search_finds_the_conversation_and_opens_it_at_the_match(console, page):
    console.model.script(say(call("find_charges", {"order": "A-88213"})), say("它被收了两次 for A-88213."))
    console.model.fallback = lambda _: say("Noted.")
    await console.start(*showcase.TOOLS)
    client = console.client
    session_id = (await client.run("Was I charged twice?", user="ann")).session_id
    # More entries than a chat opens with.
    for _ in range(2):
        await asyncio.gather(*(client.inject(session_id, f"Note 188213{number}") for number in range(155)))
        await client.run("Thanks.", session_id=session_id)
    await client.run("Something else")
    await console.open()
    chat, bar = Chat(page, session_id), page.get_by_role("group", name="Search in this session")

    await page.get_by_role("searchbox", name="Search").press_sequentially("88213")
    await expect(titles(page)).to_have_text(["Was I charged twice?"])
    await expect(page.locator("mark")).to_have_text(["88213"])
    await console.assert_accessible_anywhere()
    await titles(page).click()

    await expect(bar).to_contain_text("Match 1 of 2 for 88213")
    await expect(chat.card("find_charges").get_by_role("definition")).to_be_in_viewport()
    assert await page.evaluate("[...CSS.highlights.get('sought')].map(String)") == ["88213"]
    await chat.button("Next match").click()
    await expect(page.locator(".entry[aria-current]")).to_contain_text("两次")
    await chat.button("Latest").click()
    await expect(chat.answers.last).to_be_in_viewport()
    await page.get_by_role("link", name="Back to the sessions").click()
    await expect(page.get_by_role("searchbox", name="Search")).to_have_value("88213")
    await expect(titles(page)).to_be_focused()
    await page.get_by_role("searchbox", name="Search").fill("收了两次")
    await expect(page.locator("mark")).to_have_text(["收了两次"])


async def test_each_filter_narrows_the_list_and_outlasts_a_reload(console, page):
    console.model.script(say("Hi."), http_error(401, "Expired."), say("Hi."))
    await console.start()
    await console.client.run("Done one", user="a/b & c", metadata={"plan": "pro", "id": 2**63 + 1})
    await console.client.run("Failed one", user="a/b & c", metadata={"plan": "free"})
    await console.client.run("Another's", user="bob", metadata={"plan": "pro", "id": 2**63})
    await console.client.create_session("support", name="Support")
    await console.open()
    today = datetime.now(ZoneInfo(ZONE)).date()

    async def narrow(label, value, expected):
        field = page.get_by_role("search").get_by_label(label)
        if label in ("Agent", "Status"):
            await field.select_option(value)
        else:
            await field.fill(str(value))
            await field.press("Enter")
        await expect(titles(page)).to_have_text(expected)

    await page.get_by_role("button", name="Filters", exact=True).click()
    await narrow("Agent", "support", ["Support"])
    await narrow("Agent", "assistant", ["Another's", "Failed one", "Done one"])
    await narrow("Metadata", f"plan=pro, id={2**63}", ["Another's"])
    await narrow("Metadata", "pro", [])
    await expect(page.get_by_role("alert")).to_contain_text("needs a key and a value")
    await narrow("Metadata", "", ["Another's", "Failed one", "Done one"])
    await narrow("User", "a/b & c", ["Failed one", "Done one"])
    await narrow("Status", "Failed", ["Failed one"])
    await narrow("Last active from", today + timedelta(days=2), [])
    await expect(page.get_by_text("No session matches")).to_be_visible()
    await narrow("Last active from", today - timedelta(days=1), ["Failed one"])
    await narrow("Last active to", today + timedelta(days=1), ["Failed one"])

    await page.reload()
    await expect(titles(page)).to_have_text(["Failed one"])
    await expect(page.get_by_role("searchbox", name="User")).to_have_value("a/b & c")
    await expect(page.get_by_label("Last active to")).to_have_value(str(today + timedelta(days=1)))
    assert f"since={today - timedelta(days=2)}T10%3A00%3A00Z" in page.url
    await console.assert_accessible_anywhere()
    await page.get_by_role("button", name="Clear").click()
    await expect(titles(page)).to_have_count(4)
    await page.go_back()
    await expect(titles(page)).to_have_text(["Failed one"])


async def test_a_slow_answer_never_replaces_a_newer_one(console, page):
    console.model.fallback = lambda _: say("Hi.")
    await console.start()
    for text in ("apples", "pears"):
        await console.client.run(text)
    await console.open("/sessions?text=apples")
    await expect(titles(page)).to_have_text(["apples"])
    held = asyncio.Queue()
    await page.route("**/agent-sessions?text=apples*", held.put_nowait)
    slow = await held.get()

    await page.get_by_role("searchbox", name="Search").fill("pears")
    await expect(titles(page)).to_have_text(["pears"])
    await page.evaluate(
        """() => new MutationObserver(() => (window.stale ||= document.body.innerText.includes("apples")))
            .observe(document.body, {subtree: true, childList: true, characterData: true})"""
    )
    async with page.expect_response("**/agent-sessions?text=pears*"):
        await slow.continue_()

    assert not await page.evaluate("window.stale")


async def test_back_and_a_reload_return_to_the_same_page_scroll_and_focus(console, page):
    await console.start()
    for number in range(50):
        await console.client.create_session(name=f"Chat {number}", user="ann")
    await console.open("/sessions?user=ann")
    await page.get_by_role("button", name="Older").click()
    link = page.get_by_role("link", name="Chat 3", exact=True)
    await link.scroll_into_view_if_needed()
    place = await link.bounding_box()
    assert await page.get_by_role("main").evaluate("main => main.scrollTop") > 0

    await link.click()
    await expect(Chat(page, "").box).to_be_focused()

    for come_back in (page.go_back, page.reload):
        await come_back()
        await expect(link).to_be_focused()
        assert await link.bounding_box() == pytest.approx(place, abs=1)
        await expect(page.get_by_text("Page 2")).to_be_attached()
    await page.go_back()
    await expect(titles(page).first).to_have_text("Chat 49")
    await expect(titles(page).last).to_be_in_viewport()


async def test_the_inbox_keeps_its_length_and_place(console, page):
    console.model.fallback = lambda _: http_error(401, "Expired.")
    await console.start()
    await asyncio.gather(*(console.client.run(f"Job {number}") for number in range(52)))
    await console.open("/inbox")
    items = page.get_by_role("article")
    await page.get_by_role("button", name="Show more").click()
    await expect(items).to_have_count(52)

    await items.last.get_by_role("link").click()
    await expect(page.get_by_role("link", name="Back to the inbox")).to_be_visible()
    await page.reload()
    await page.go_back()

    await expect(items).to_have_count(52)
    await expect(items.last.get_by_role("link")).to_be_focused()
    await expect(items.last).to_be_in_viewport()


async def test_messages_have_times_in_the_readers_zone_and_a_date_where_the_day_changes(console, page):
    console.model.fallback = lambda _: say("Hi.")
    await console.start()
    session_id = (await console.client.run("One.")).session_id
    await console.client.run("Two.", session_id=session_id)

    async def over_midnight(route):
        snapshot = await (await route.fetch()).json()
        for place, entry in enumerate(snapshot["entries"]):
            assert entry["time"]
            entry["time"] = "2020-01-01T09:59:00Z" if place < 3 else "2020-01-01T10:01:00Z"
        await route.fulfill(json=snapshot)

    await page.route("**/snapshot?*", over_midnight)
    await console.open(f"/sessions/{session_id}")
    times = page.get_by_role("region", name="Conversation").locator("time")

    await expect(times).to_contain_text(
        ["1 January 2020", "23:59", "23:59", "2 January 2020", "0:01", "0:01"]
    )
    await Chat(page, session_id).send("Three.")
    await expect(times).to_have_count(9)
