"""Who is signed in, and who approved."""

import asyncio
import re
from contextlib import aclosing

import pytest
from playwright.async_api import expect

from pilothouse import AsyncClient
from pilothouse._common.identity import Role
from pilothouse._http.routes import SESSION
from pilothouse._server.auth.key_store import KeyStore
from pilothouse._server.auth.rules import rule_of
from tests.console import showcase
from tests.console.browser import PHONE
from tests.console.chat import Chat
from tests.support.model_server import call, say


async def test_it_shows_who_is_signed_in_and_who_approved(console, page):
    console.model.script(say(call("refund", {"charge": "first", "cents": 5})), say("Done."))
    await console.start(showcase.refund, access={"multi_tenant": True})
    async with aclosing(KeyStore(console.cli.data.key_database)) as store:
        _, user = await store.create("shop", "acme", Role.USER)
        _, approver = await store.create("<b>Ada</b>", "acme", Role.APPROVER)
    async with AsyncClient(console.listening.address, user) as client:
        turn = await client.run("Refund it.")
    caller = page.get_by_role("group", name="Signed in as")
    card = page.get_by_role("group", name="Call to refund")
    await page.goto(f"{console.url}#/sessions/{turn.session_id}")

    await page.get_by_label("API key").fill(user)
    await page.keyboard.press("Enter")
    await expect(caller).to_have_text("shop user in acme")
    await expect(card).to_contain_text("This waits for someone with the role approver.")
    await expect(card.get_by_role("button", name="Approve")).to_have_count(0)
    await console.assert_accessible()

    await page.get_by_role("button", name="Sign out").click()
    await page.get_by_label("API key").fill(approver)
    await page.keyboard.press("Enter")
    await expect(caller).to_have_text("<b>Ada</b> approver in acme")
    await card.get_by_role("button", name="Approve").click()
    await expect(card).to_contain_text("Approved by <b>Ada</b>")
    await page.set_viewport_size(PHONE)
    await expect(caller).to_be_in_viewport(ratio=1)
    await console.assert_accessible()


async def test_each_role_is_offered_what_it_may_do(console, page):
    console.model.script(say(call("find_charges", {"order": "1"})))
    await console.start(
        *showcase.TOOLS, access={"multi_tenant": True}, agent={"budget": {"turn": {"steps": 1}}}
    )
    async with aclosing(KeyStore(console.cli.data.key_database)) as store:
        keys = {role: (await store.create(role.label, "acme", role))[1] for role in Role}
    async with AsyncClient(console.listening.address, keys[Role.USER]) as client:
        session_id = (await client.run("Go.")).session_id
        await client.submit(session_id, "Next.")
        await client.set_goal(session_id, "Finish.")
    in_chat = {
        "Export…": "ExportSession",
        "Send": "Submit",
        "Resume": "Resume",
        "Edit": "EditInput",
        "Clear goal": "ClearGoal",
        "Set a goal…": "SetGoal",
        "Compact…": "Compact",
        "Fork…": "ForkSession",
        "Raise budget…": "SetBudget",
        "Delete session…": "DeleteSession",
    }
    in_list = {"New session": "CreateSession", "Import a session": "ImportSession"}
    chat = Chat(page, session_id)

    async def assert_offered(controls, role):
        for name, rpc in controls.items():
            may = role >= rule_of(SESSION.methods_by_name[rpc]).role
            await expect(chat.button(name)).to_have_count(int(may))

    for role, key in keys.items():
        await page.goto(f"{console.url}#/sessions")
        await page.get_by_label("API key").fill(key)
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("group", name="Signed in as")).to_contain_text(role.label)
        await assert_offered(in_list, role)
        await page.get_by_role("link", name="Go.").click()
        await chat.button("Session menu").click()
        await assert_offered(in_chat, role)
        await chat.button("Sign out").click()


async def sign_in(page, key, name):
    await page.get_by_label("API key").fill(key)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("group", name="Signed in as")).to_contain_text(name)


@pytest.mark.parametrize("way", ["in another tab", "while the tab is away", "after a revocation"])
async def test_nothing_that_one_user_typed_is_shown_to_the_next(console, page, way):
    await console.start(access={"multi_tenant": True})
    async with aclosing(KeyStore(console.cli.data.key_database)) as store:
        # Two people, whose keys have the same name.
        _, first = await store.create("desk", "acme", Role.USER)
        _, second = await store.create("desk", "acme", Role.APPROVER)
    async with AsyncClient(console.listening.address, first) as client:
        chat = Chat(page, await client.create_session())
    await page.goto(f"{console.url}#/judge")
    await sign_in(page, first, "user")
    await page.get_by_role("textbox", name="State").fill("A private complaint")
    await page.goto(address := f"{console.url}#/sessions/{chat.session_id}")
    await chat.button("Typed request or answer").click()
    await page.get_by_label("Answer schema").fill('{"title": "private"}')
    await chat.box.fill("A private draft")

    if way == "after a revocation":
        refusal = {"error": {"reason": "REFUSAL_REASON_BAD_KEY", "message": "the key was revoked"}}
        await page.route("**/waiting", lambda route: route.fulfill(status=401, json=refusal), times=1)
        await sign_in(page, second, "approver")
    else:
        if way == "while the tab is away":
            await page.goto(f"{console.url}healthz")
        other = await page.context.new_page()
        await other.goto(console.url)
        await other.get_by_role("button", name="Sign out").click()
        await sign_in(other, second, "approver")
        await page.goto(address)

    await expect(page.get_by_role("group", name="Signed in as")).to_contain_text("approver")
    await expect(chat.box).to_have_value("")
    assert "private" not in await page.evaluate("JSON.stringify({...sessionStorage})")
    await page.get_by_role("link", name="Judge").click()
    await expect(page.get_by_role("textbox", name="State")).to_have_value(re.compile("charged twice"))


async def test_a_viewer_is_never_offered_a_control_that_would_be_refused(console, page):
    console.model.script(say(call("refund", {"charge": "first", "cents": 5})))
    await console.start(showcase.refund, access={"multi_tenant": True})
    async with aclosing(KeyStore(console.cli.data.key_database)) as store:
        keys = {role: (await store.create(role.label, "acme", role))[1] for role in Role}
    async with AsyncClient(console.listening.address, keys[Role.USER]) as client:
        turn = await client.run("Refund it.")
        await client.submit(turn.session_id, "Next.")
    await page.goto(f"{console.url}#/inbox")
    known = asyncio.Event()

    async def answer_late(route):
        await known.wait()
        await route.continue_()

    await sign_in(page, keys[Role.VIEWER], "viewer")
    await page.route("**/whoami", answer_late)
    await page.reload()
    await expect(page.get_by_role("link", name="Inbox, 1 waiting")).to_be_visible()
    controls = page.get_by_role("main").locator("button:visible, textarea, input:visible")
    await expect(controls).to_have_count(0)
    known.set()

    await expect(page.get_by_text("This waits for someone")).to_be_visible()
    await expect(controls).to_have_count(0)
    await page.get_by_role("link", name="Refund it.").click()
    await expect(page.get_by_text("Queued")).to_be_visible()
    assert await controls.evaluate_all("all => all.map(each => each.ariaLabel)") == ["Session menu"]
    tabs = page.get_by_role("navigation", name="Judge").get_by_role("link")
    await page.goto(f"{console.url}#/judge/label")
    await expect(tabs).to_have_text(["Gates", "Agents", "Decisions", "Reliability"])
    await page.get_by_role("button", name="Sign out").click()
    await sign_in(page, keys[Role.USER], "user")
    await expect(tabs).to_have_text(["Try", "Gates", "Agents", "Decisions", "Reliability"])
