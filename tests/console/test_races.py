"""The page changes between what a person saw and what they do."""

import asyncio
from contextlib import aclosing

import pytest
from playwright.async_api import expect

from pilothouse import AsyncClient
from pilothouse._common.identity import DEFAULT_TENANT, Role
from pilothouse._server.auth.key_store import KeyStore
from pilothouse.v1 import events_pb2 as ev
from tests.console import showcase
from tests.console.browser import PHONE
from tests.console.chat import Chat
from tests.support.model_server import Gate, call, http_error, say

# Clicks the button in the same task in which it appears, as no driver outside the page could.
CLICK_ON_ARRIVAL = """name => {
    const observer = new MutationObserver(() => {
        const button = [...document.querySelectorAll("button")].find(each => each.textContent === name);
        if (!button) return;
        observer.disconnect();
        button.dispatchEvent(new MouseEvent("click", {detail: 1, bubbles: true, cancelable: true}));
    });
    observer.observe(document.body, {subtree: true, childList: true, characterData: true});
}"""


def refund(cents):
    return say(call("refund", {"charge": "ch_1", "cents": cents}))


async def middle(button):
    await expect(button).to_be_enabled()
    box = await button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def approve_elsewhere(client, session_id):
    await client.respond(session_id, (await client.pending(session_id))[0].request_id, approved=True)


@pytest.mark.parametrize("pointer", ["a tap", "a moving mouse", "a resting mouse", "a much later tap"])
async def test_a_shift_of_the_inbox_never_approves_another_call(console, page, pointer):
    console.model.script(refund(1), refund(99_999), say("Done."), say("Done."))
    await console.start(showcase.refund)
    small = (await console.client.run("Pay.")).session_id
    large = (await console.client.run("Pay.")).session_id
    devtools = await page.context.new_cdp_session(page)
    if "tap" in pointer:
        await page.set_viewport_size(PHONE)
        await devtools.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    await console.open("/inbox")
    approve = page.get_by_role("button", name="Approve")
    await expect(approve).to_have_count(2)
    x, y = await middle(approve.first)
    if "mouse" in pointer:
        await page.mouse.move(x + (200 if "moving" in pointer else 0), y)

    await approve_elsewhere(console.client, small)
    await expect(approve).to_have_count(1)
    if "later" in pointer:
        await expect(approve).to_be_enabled()
    if "tap" in pointer:
        for kind, points in (("touchStart", [{"x": x, "y": y}]), ("touchEnd", [])):
            await devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    else:
        await page.mouse.click(x, y)

    await expect(page.get_by_role("alert")).to_contain_text("taken the place of another")
    assert len(await console.client.pending(large)) == 1
    await approve.click()
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()


async def test_a_shift_of_the_inbox_resumes_no_other_turn_and_a_dialog_names_its_session(console, page):
    console.model.fallback = lambda _: http_error(401, "Expired.")
    await console.start()
    first, second = [await console.client.run(text) for text in ("One.", "Two.")]
    await console.open("/inbox")
    resume = page.get_by_role("button", name="Resume", exact=True)
    await expect(resume).to_have_count(2)
    x, y = await middle(resume.first)

    await console.client.cancel(first.session_id, first.turn_id)
    await expect(resume).to_have_count(1)
    await page.mouse.click(x, y)

    await expect(page.get_by_role("alert")).to_contain_text("Nothing was done")
    assert console.cli.logged("turn/resume") == []
    await page.get_by_role("button", name="Cancel turn").click()
    await expect(page.get_by_role("dialog")).to_contain_text("In Two.")
    assert (await console.client.get_turn(second.session_id, second.turn_id)).status == ev.TURN_STATUS_FAILED


async def test_a_button_that_has_only_just_appeared_in_a_chat_takes_no_click(console, page):
    fails = Gate()
    console.model.script(refund(1), say(fails, "Half", Gate()))
    await console.start(showcase.refund)
    chat = await Chat.open(console)
    await page.evaluate(CLICK_ON_ARRIVAL, "Approve")

    await chat.send("Go.")

    await expect(chat.alert).to_contain_text("only just moved here")
    assert console.cli.logged("approval/decided") == []
    await chat.button("Approve").click()
    await fails.reached.wait()
    await expect(chat.button("Stop")).to_be_enabled()
    # Someone else stops it first, and Stop becomes Resume.
    await page.evaluate(CLICK_ON_ARRIVAL, "Resume")
    turn_id = (await console.client.get_session(chat.session_id)).turn_id
    await console.client.interrupt(chat.session_id, turn_id)
    await expect(chat.alert).to_contain_text("only just moved here")
    assert (await console.client.get_turn(chat.session_id, turn_id)).status == ev.TURN_STATUS_INTERRUPTED


async def waiting_chat(console):
    """Its turn waits for an approval."""
    console.model.script(refund(1))
    console.model.fallback = lambda _: say("Done.")
    await console.start(showcase.refund)
    chat = await Chat.open(console)
    await chat.send("Go.")
    await chat.until_turn("suspended")
    return chat


async def test_a_button_that_the_user_scrolls_to_as_it_comes_to_rest_takes_the_click(console, page):
    console.model.script(refund(1), say("Done."))
    await console.start(showcase.refund)
    await console.client.run("Pay.")
    await console.open("/inbox")
    approve = page.get_by_role("button", name="Approve")
    await expect(approve).to_be_enabled()

    # The page grows, which moves the button. As it comes to rest, the user scrolls and clicks.
    was_refused = await approve.evaluate(
        """async button => {
            const frame = () => new Promise(requestAnimationFrame);
            const untilDisabled = wanted => new Promise(resolve => new MutationObserver(() => {
                if (button.hasAttribute("aria-disabled") === wanted) resolve();
            }).observe(button, {attributes: true}));
            button.closest("article").style.paddingTop = "2000px";
            await untilDisabled(true);
            await untilDisabled(false);
            button.scrollIntoView();
            await frame();
            await frame();
            const click = new MouseEvent("click", {detail: 1, bubbles: true, cancelable: true});
            return !button.dispatchEvent(click);
        }"""
    )

    assert not was_refused
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()


async def test_the_harness_clicks_again_when_the_page_moves_under_its_click(console, page):
    chat = await waiting_chat(console)
    await chat.button("Approve").evaluate(
        """button => button.addEventListener("mouseup", () => {
            button.style.marginLeft = "20px";
            addEventListener("click", event => window.wasRefused = event.defaultPrevented, {once: true});
        }, {once: true})"""
    )

    await chat.button("Approve").click()

    await chat.until_turn("completed")
    assert await page.evaluate("window.wasRefused")


async def try_to_replace(chat, text):
    await chat.page.get_by_role("radio", name="Replace").check()
    await chat.box.fill(text)
    await chat.box.press("Enter")
    await chat.confirm("Replace")


async def test_a_message_that_failed_as_replace_is_queued_once_queue_is_chosen(console, page):
    chat = await waiting_chat(console)
    await page.route("**/turns", lambda route: route.abort())
    await try_to_replace(chat, "Later.")
    await expect(chat.alert).to_contain_text("has not confirmed")
    await page.unroute("**/turns")

    await page.get_by_role("radio", name="Queue").check()
    await chat.box.press("Enter")

    await expect(chat.input("Later.")).to_contain_text("Queued")
    assert console.cli.logged("turn/end") == []


async def test_a_replace_that_did_arrive_is_not_queued_as_well(console, page):
    chat = await waiting_chat(console)

    async def lose_reply(route):
        await route.fetch()
        await route.abort()

    await page.route("**/turns", lose_reply)
    await try_to_replace(chat, "Instead.")
    await expect(chat.alert).to_contain_text("has not confirmed")
    await page.unroute("**/turns")
    await chat.until_turn("completed")

    await page.get_by_role("radio", name="Message").check()
    await chat.box.press("Enter")

    await expect(chat.alert).to_contain_text("An earlier try had arrived")
    await expect(chat.box).to_have_value("")
    await expect(chat.input("Instead.")).to_have_count(1)


async def test_replace_asks_first_and_runs_ahead_of_the_queue(console, page):
    chat = await waiting_chat(console)
    await chat.send("Behind.")
    await page.get_by_role("radio", name="Replace").check()
    await chat.box.fill("Instead.")

    await chat.box.press("Enter")
    await expect(chat.dialog).to_contain_text("with the 1 call that it waits on")
    await expect(chat.dialog).to_contain_text("ahead of 1 queued turn")
    await console.assert_accessible()
    # A second Enter keeps the turn.
    await page.keyboard.press("Enter")
    await expect(chat.dialog).to_have_count(0)
    assert console.cli.logged("turn/end") == []
    await chat.box.press("Enter")
    await chat.confirm("Replace")

    await expect(chat.answers).to_have_count(2)
    assert console.cli.said_to_model()[-3:] == ["Instead.", "Done.", "Behind."]


async def test_replace_cancels_no_turn_but_the_one_that_it_was_meant_for(console, page):
    chat = await waiting_chat(console)
    console.model.script(say("Paid."), refund(2))
    await chat.send("Behind.")
    await page.get_by_role("radio", name="Replace").check()
    await chat.box.fill("Instead.")
    await chat.box.press("Enter")
    await expect(chat.dialog).to_be_visible()

    await approve_elsewhere(console.client, chat.session_id)

    await expect(chat.card("refund")).to_contain_text(["Done", "Needs approval"])
    await expect(chat.dialog).to_have_count(0)
    await expect(chat.alert).to_contain_text("The turn that this was to replace has ended.")
    await expect(chat.button("Send")).to_be_disabled()


@pytest.mark.parametrize("change", ["stops", "ends", "gives way to the next"])
async def test_a_steer_is_not_sent_another_way_when_its_turn_changes_meanwhile(console, page, change):
    gate = Gate()
    console.model.script(say("One", gate), say("Two", Gate()))
    await console.start()
    chat = await Chat.open(console)
    await chat.send("Go.")
    await expect(chat.answers).to_have_text(["One"])
    await chat.box.fill("Use")

    turn_id = (await console.client.get_session(chat.session_id)).turn_id
    if change == "stops":
        await console.client.interrupt(chat.session_id, turn_id)
        await chat.until_turn("interrupted")
    elif change == "ends":
        gate.open()
        await chat.until_turn("completed")
    else:
        await console.client.submit(chat.session_id, "Next.")
        gate.open()
        await expect(chat.answers).to_have_text(["One", "Two"])
    await chat.box.press_sequentially(" euros.\n")

    await expect(chat.alert).to_contain_text("The turn that this was to steer has")
    await expect(page.get_by_role("radio", checked=True)).to_have_count(0)
    await console.assert_accessible()
    await page.reload()
    await expect(chat.alert).to_contain_text("Choose how to send it.")
    await expect(chat.input("euros")).to_have_count(0)
    await page.get_by_role("radio", name="Message" if change == "ends" else "Queue").check()
    await chat.box.press("Enter")
    await expect(chat.input("Use euros.")).to_contain_text("Applied" if change == "ends" else "Queued")


async def test_a_message_does_not_become_a_steer_of_a_turn_that_starts_meanwhile(console):
    console.model.script(say("One", Gate()))
    await console.start()
    chat = await Chat.open(console)
    await chat.box.fill("My own question.")

    await console.client.submit(chat.session_id, "Someone else's.")
    await chat.until_turn("running")
    await chat.box.press("Enter")

    await expect(chat.input("My own question.")).to_contain_text("Queued")


@pytest.mark.parametrize("where", ["inbox", "chat"])
@pytest.mark.parametrize("when", ["typing the reason", "sending"])
async def test_a_denial_that_loses_to_an_approval_leaves_a_notice(console, page, where, when):
    console.model.script(refund(99_999), say("Done."))
    await console.start(showcase.refund)
    async with aclosing(KeyStore(console.cli.data.key_database)) as store:
        _, key = await store.create("Ada", DEFAULT_TENANT, Role.APPROVER)
    session_id = (await console.client.run("Pay.")).session_id
    sent, approved = asyncio.Event(), asyncio.Event()

    async def arrive_second(route):
        sent.set()
        await approved.wait()
        await route.continue_()

    await page.route("**/actions/*", arrive_second)
    await console.open("/inbox" if where == "inbox" else f"/sessions/{session_id}")
    await page.get_by_role("button", name="Deny…").click()
    await page.keyboard.type("Too much")
    if when == "sending":
        await page.keyboard.press("Enter")
        await sent.wait()
    async with AsyncClient(console.listening.address, key) as ada:
        await approve_elsewhere(ada, session_id)
    approved.set()

    notice = page.get_by_role("alert")
    told = "Your denial of refund (ch_1, 99999) came too late. Ada approved it. The call ran."
    await expect(notice).to_contain_text(told)
    await console.assert_accessible_anywhere()
    await page.get_by_role("link", name="Agents").click()
    await page.reload()
    await expect(notice).to_contain_text(told)
    await notice.get_by_role("button", name="Dismiss").click()
    await expect(notice).to_have_count(0)


async def test_an_answer_that_was_stored_or_only_left_behind_leaves_no_notice(console, page):
    chat = await waiting_chat(console)
    await chat.button("Deny…").click()
    async with page.expect_response("**/actions"):
        await page.get_by_role("link", name="Inbox").click()

    await chat.button("Deny…").click()
    await chat.button("Deny").click()

    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    await expect(chat.alert).to_have_count(0)
