"""Signing in, the list of sessions, the keyboard, themes and small screens."""

import re

from playwright.async_api import expect

from tests.console import showcase
from tests.console.browser import DESKTOP, PHONE
from tests.console.chat import Chat
from tests.console.harness import KEY
from tests.support.model_server import Gate, call, say


async def test_signing_in_by_link_or_key_and_out(console, page):
    await console.start()
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    heading, alert = page.get_by_role("heading", level=1), page.get_by_role("alert")

    await page.goto(f"{console.url}#code=stale")
    await expect(alert).to_contain_text("That link has expired")
    await console.assert_accessible()
    for wrong in ("wrong", "“quoted”"):
        await page.get_by_label("API key").fill(wrong)
        await page.keyboard.press("Enter")
        await expect(alert).to_contain_text("does not accept that key")
    await page.get_by_label("API key").fill(f" {KEY} ")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("No sessions yet")).to_be_visible()
    await page.get_by_role("button", name="Sign out").click()
    await page.reload()
    await expect(heading).to_have_text("Sign in to Pilothouse")

    await page.goto(console.listening.console_link)
    await expect(heading).to_have_text("Sessions")
    await expect(page).to_have_url(f"{console.url}#/sessions")
    await page.evaluate("localStorage.setItem('pilothouse.key', 'an old key')")
    await page.reload()
    await expect(alert).to_contain_text("no longer accepts your key")
    assert [url for url in requested if not url.startswith(console.url) or KEY in url] == []


async def test_sessions_are_listed_paged_and_deleted(console, page):
    console.model.script(say("High tide is at **noon**."), say(Gate()))
    await console.start()
    for number in range(26):
        await console.client.create_session(name=f"Old {number}")
    done = await console.client.run("When is high tide?")
    console.cli.deleted_logs[done.session_id] = await console.client.events(done.session_id)
    await console.open()
    rows = page.get_by_role("listitem")
    await expect(rows).to_have_count(25)
    await expect(rows.first).to_contain_text("When is high tide?High tide is at noon.assistantCompleted")
    await page.get_by_role("button", name="Older").click()
    await expect(rows).to_have_count(2)
    await page.get_by_role("button", name="Newer").click()

    await console.client.submit(await console.client.create_session(), "Busy")
    await expect(rows.first).to_contain_text("Running")
    dialog = page.get_by_role("dialog")
    await page.get_by_role("button", name="Delete Busy").click()
    await expect(dialog.get_by_role("alert")).to_contain_text("running")
    await expect(dialog.get_by_role("button", name="Delete")).to_be_disabled()
    await page.keyboard.press("Escape")
    await page.get_by_role("button", name="Delete When is high tide?").click()
    await dialog.get_by_role("button", name="Delete").click()
    await expect(rows.filter(has_text="high tide")).to_have_count(0)
    assert done.session_id not in [session.session_id async for session in console.client.list_sessions()]

    chat = await Chat.open(console)
    await console.client.delete_session(chat.session_id)
    await expect(page.get_by_text("There is no such session")).to_be_visible()
    await console.open("/nowhere")
    await expect(page.get_by_text("There is no such page")).to_be_visible()


async def tab_to(page, target, key="Tab"):
    for _ in range(20):
        await page.keyboard.press(key)
        if await target.evaluate("element => element === document.activeElement"):
            await expect(target).to_have_css("outline-style", "solid")
            return
    raise AssertionError(f"{key} does not reach {target}")


async def test_a_whole_turn_by_keyboard(console, page):
    console.model.script(say(call("refund", {"charge": "c", "cents": 1})), say("Refunded."))
    await console.start(showcase.refund)
    await console.open()
    chat, keyboard = Chat(page, ""), page.keyboard
    await expect(page.get_by_text("No sessions yet")).to_be_visible()

    await keyboard.press("Tab")
    await expect(chat.button("Skip to content")).to_be_in_viewport()
    await keyboard.press("Enter")
    await keyboard.press("Tab")
    await expect(chat.button("New session")).to_be_focused()
    await keyboard.press("Enter")
    await expect(page.get_by_label("Name")).to_be_focused()
    await keyboard.press("Escape")
    await expect(chat.button("New session")).to_be_focused()
    await expect(page.locator("dialog")).to_have_count(0)
    await keyboard.press("Enter")
    await expect(page.get_by_label("Name")).to_be_focused()
    await keyboard.type("Desk")
    await keyboard.press("Enter")
    await expect(chat.box).to_be_focused()
    await expect(page).to_have_title("Desk · Pilothouse")
    await keyboard.type("Refund it.")
    await keyboard.press("Enter")
    await expect(chat.progress).to_have_text("Turn suspended. 1 call needs you")
    await tab_to(page, chat.button("Approve"), "Shift+Tab")
    await keyboard.press("Enter")

    await expect(chat.progress).to_have_text("Turn completed. Refunded.")
    await tab_to(page, page.get_by_role("link", name="Trace"))


async def test_a_turns_commands_fit_on_one_line_of_a_phone(console, page):
    console.model.script(say("Half", Gate()), say("Done."))
    await console.start()
    await page.set_viewport_size(PHONE)
    chat = await Chat.open(console)
    await chat.send("Go.")
    await expect(chat.answers).to_have_text(["Half"])
    bar = page.get_by_role("group", name="Current turn")

    for name in ("Stop", "Resume"):
        await expect(chat.button(name)).to_be_visible()
        await expect(bar.get_by_role("link", name="Trace")).to_be_visible()
        assert (await bar.bounding_box())["height"] < 2 * (await chat.button(name).bounding_box())["height"]
        await chat.button(name).click()
    await chat.until_turn("completed")


async def test_every_page_is_accessible_in_light_and_dark_and_on_a_phone(console, page):
    await console.start(*showcase.TOOLS)
    finished, waiting = await showcase.stage(console.client, console.model)
    wide = "w" * 300
    console.model.script(
        say(f"{wide}\n\n|{wide}|b|\n|-|-|\n|1|2|", call("refund", {"charge": wide, "cents": 1}))
    )
    sprawling = (await console.client.run(wide)).session_id
    pages = {
        "/sessions": "Completed",
        "/inbox": "Auth failure",
        f"/sessions/{finished}": "Refunds this week",
        f"/sessions/{waiting}": "Withdraw",
        f"/sessions/{sprawling}": "1 call needs you",
    }

    for scheme, size in (("light", DESKTOP), ("dark", PHONE)):
        await page.emulate_media(color_scheme=scheme)
        await page.set_viewport_size(size)
        for route, sign in pages.items():
            await console.open(route)
            await expect(page.get_by_role("main")).to_contain_text(sign)
            await console.assert_accessible()
        await expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
        await console.open()
        await page.get_by_role("button", name="New session").click()
        await expect(page.get_by_role("radio")).to_have_count(2)
        await console.assert_accessible()
        await page.keyboard.press("Escape")

    body = page.locator("body")
    dark = await body.evaluate("body => getComputedStyle(body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", dark))) < 40
    await page.get_by_role("button", name="Theme: system").click()
    await page.reload()
    await expect(page.get_by_role("button", name="Theme: light")).to_be_visible()
    await expect(body).not_to_have_css("background-color", dark)
