"""The application's users, and what they used."""

from playwright.async_api import expect

from pilothouse import AsyncClient
from tests.console import showcase
from tests.console.chat import Chat
from tests.support.model_server import say

# It has all that means something in an address or a page.
ANN = "<b>ann</b>/50%?#&"


async def test_a_user_gets_a_session_and_a_token_and_is_deleted(console, page):
    console.model.fallback = lambda _: say("Hi.")
    await console.start()
    await console.client.run("Bob's.", user="bob")
    await console.open()
    chat = Chat(page, "")
    await chat.button("New session").click()
    await chat.dialog.get_by_label("User").fill(ANN)
    await chat.dialog.get_by_label("Metadata").fill("city=Paris, France, seats=3")
    await chat.confirm("Start session")
    await chat.send("Ann's.")
    await chat.until_turn("completed")
    await chat.standing.get_by_text("Metadata").click()
    await expect(chat.standing.locator("pre")).to_have_text('{ "city": "Paris, France", "seats": 3 }')
    await console.assert_accessible_anywhere()

    await chat.standing.get_by_role("link", name=ANN).click()
    await expect(page.get_by_role("heading", level=1)).to_have_text(ANN)
    await expect(page.locator(".session-title")).to_have_text(["Ann's."])
    await console.assert_accessible_anywhere()
    await chat.button("Make a token…").click()
    await chat.button("Make token").click()
    token = await chat.dialog.locator("pre").inner_text()
    async with AsyncClient(console.listening.address, token) as ann:
        (session,) = [session async for session in ann.list_sessions()]
    assert session.user == ANN
    await page.keyboard.press("Escape")

    console.cli.deleted_logs[session.session_id] = await console.client.events(session.session_id)
    await chat.button("Delete user…").click()
    await chat.dialog.get_by_role("textbox").fill("bob")
    await expect(chat.button("Delete user")).to_be_disabled()
    await chat.dialog.get_by_role("textbox").fill(ANN)
    await chat.confirm("Delete user")
    await expect(chat.alert).to_contain_text("deleted, with 1 session")
    await expect(page.get_by_text("No sessions yet")).to_be_visible()
    assert [session.user async for session in console.client.list_sessions()] == ["bob"]


async def test_a_user_token_is_told_that_the_console_is_not_for_it(console, page):
    await console.start()
    await page.goto(console.url)

    await page.get_by_label("API key").fill(await console.client.user_token("ann"))
    await page.keyboard.press("Enter")

    await expect(page.get_by_role("alert")).to_contain_text(
        "That token is for ann, a user of your application"
    )
    assert await page.evaluate("localStorage.getItem('pilothouse.key')") is None


async def test_usage_is_added_up_by_each_group_and_leads_to_its_sessions(console, page):
    console.model.fallback = lambda _: say("Hi.")
    await console.start(**showcase.with_helper_and_fallback(console.model))
    asked = [("assistant", ANN), ("helper", ANN), ("helper", ANN), ("helper", "bob"), ("helper", None)]
    turns = [await console.client.run(f"To {agent}", agent=agent, user=user) for agent, user in asked]
    tokens = [turn.usage.input_tokens + turn.usage.output_tokens for turn in turns]
    await console.open()
    await page.get_by_role("link", name="Usage").click()
    rows, totals = page.locator("tbody tr"), page.locator(".tiles strong")

    await expect(totals).to_have_text([f"{sum(tokens):,}", f"{sum(tokens) / 1000:.3g}", "5"])
    await expect(page.get_by_role("img", name="Tokens a day").locator("span")).to_have_count(30)
    await console.assert_accessible_anywhere()
    await page.get_by_role("radio", name="By model").check()
    await expect(rows.get_by_role("rowheader")).to_have_text(["main, of assistant, helper"])
    await page.get_by_role("radio", name="By user").check()
    await expect(rows).to_have_count(3)
    await expect(rows.first.get_by_role("cell").first).to_have_text(f"{sum(tokens[:3]):,}")
    await page.get_by_role("combobox", name="Agent").select_option("helper")
    await expect(totals.last).to_have_text("4")
    await page.get_by_role("link", name=ANN).click()
    await expect(page.locator(".session-title")).to_have_text(["To helper"] * 2)

    await page.go_back()
    await expect(page.get_by_role("link", name=ANN)).to_be_focused()
    await page.get_by_role("radio", name="Dates").check()
    await page.get_by_label("From").fill("2020-01-01")
    await page.get_by_label("To", exact=True).fill("2020-01-31")
    await expect(page.get_by_text("No usage")).to_be_visible()
    assert "until=2020-02-01T00" in page.url
