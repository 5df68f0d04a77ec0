from contextlib import aclosing

from playwright.async_api import expect

from pilothouse._common.identity import Role
from pilothouse._server.auth.key_store import KeyStore
from tests.console.chat import Chat
from tests.console.test_callers import sign_in
from tests.console.test_users import ANN
from tests.support.model_server import call, say


async def test_a_users_notes_are_found_corrected_given_to_a_session_and_deleted(console, page):
    console.model.script(say(call("remember", {"text": "Lives in <b>Leeds</b>."})), say("Noted."), say("Hi."))
    await console.start(agent={"memory": True})
    client, chat, main = console.client, Chat(page, ""), page.get_by_role("main")
    notes = page.get_by_role("list", name="Notes").get_by_role("listitem")
    first = await client.run("I live in Leeds.", user=ANN)
    await client.add_note("bob", "Bob has a kettle.")
    await console.open(f"/sessions/{first.session_id}")
    await chat.standing.get_by_role("link", name=ANN).click()
    await page.get_by_role("link", name="Notes").click()
    await expect(notes.locator(".written")).to_have_text(["Lives in <b>Leeds</b>."])

    await chat.button("Add a note…").click()
    await chat.dialog.get_by_role("textbox").fill("x" * 3000)
    await chat.button("Save").click()
    await expect(chat.dialog.get_by_role("alert")).to_be_visible()
    await chat.dialog.get_by_role("textbox").fill("Owns a kettle.")
    await chat.dialog.get_by_role("checkbox", name="Share it with the user").check()
    await chat.confirm("Save")
    await expect(notes).to_have_count(2)
    await expect(main).not_to_contain_text("Not shared")
    await notes.filter(has_text="Leeds").get_by_role("button", name="Correct…").press("Enter")
    await chat.dialog.get_by_role("textbox").fill("Lives in York.")
    await chat.confirm("Save")
    await expect(notes.locator(".written")).to_have_text(["Lives in York.", "Owns a kettle."])
    await console.assert_accessible_anywhere()
    await page.get_by_role("searchbox").fill("kettle")
    await expect(notes.first).to_contain_text("Owns a kettle.")
    await expect(main).not_to_contain_text("Bob")
    await page.get_by_role("searchbox").fill("")
    await expect(notes.first).to_contain_text("York")

    await chat.button("Versions").click()
    await expect(chat.dialog.locator(".written")).to_have_text(["Lives in York.", "Lives in <b>Leeds</b>."])
    await console.assert_accessible_anywhere()
    await chat.dialog.get_by_role("link", name="in this session").click()
    await expect(chat.inputs).to_contain_text(["I live in Leeds."])

    await console.open(f"/sessions/{(await client.run('Hello.', user=ANN)).session_id}")
    await page.get_by_text("Notes about the user").click()
    await expect(chat.input("Notes about the user").locator("pre")).to_contain_text("Lives in York.")
    await expect(page.locator(".bubble")).to_have_text(["Hello."])
    await console.assert_accessible()

    await chat.standing.get_by_role("link", name=ANN).click()
    await page.get_by_role("link", name="Notes").click()
    for left in (1, 0):
        await notes.first.get_by_role("button", name="Delete…").click()
        await chat.confirm("Delete")
        await expect(notes).to_have_count(left)
    await expect(main).to_contain_text("No notes yet")
    assert [note.user async for note in client.list_notes()] == ["bob"]


async def test_a_viewer_reads_notes_and_timers_and_is_told_when_they_cannot_be_read(console, page):
    await console.start(access={"multi_tenant": True})
    async with aclosing(KeyStore(console.cli.data.key_database)) as store:
        _, viewer = await store.create("reader", "default", Role.VIEWER)
    await console.client.add_note("ann", "Likes tea.")
    await console.client.submit(await console.client.create_session(user="ann"), "Ask about it.", after=3600)
    await page.goto(f"{console.url}#/users/ann")
    await sign_in(page, viewer, "viewer")

    for view, text in (("Notes", "Likes tea."), ("Timers", "Ask about it.")):
        await page.route(f"**/api/v1/{view.lower()}?*", lambda route: route.abort())
        await page.get_by_role("link", name=view).click()
        await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        await page.unroute(f"**/api/v1/{view.lower()}?*")
        await expect(page.get_by_role("list", name=view)).to_contain_text(text)
        await expect(page.get_by_text("Not shared with the user")).to_have_count(int(view == "Notes"))
        await expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
