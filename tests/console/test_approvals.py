"""Approvals that are changed, refused, overtaken by the user's words, or parked."""

import asyncio
import json
from typing import Literal

from playwright.async_api import expect

from pilothouse import ToolError, tool
from tests.console.chat import Chat
from tests.support.model_server import call, say

# As the model wrote it. Neither JavaScript's numbers nor a browser's fields keep all of this.
ASKED = (
    '{"order":12345678901234567891,"amount":129.5,"rate":1.0,"note":"a\\r\\nb","lines":[{"share":2.0}],'
    '"method":"card"}'
)


def at_most_200(context, arguments):
    if arguments["amount"] > 200:
        raise ToolError("The order was for 200.")


@tool(check=at_most_200, summary="Refund {amount} <b>euros</b>")
def refund(
    order: int,
    amount: float,
    rate: float = 1,
    note: str = "",
    lines: list[dict] | None = None,
    method: Literal["card", "voucher"] = "card",
    notify: bool = True,
) -> str:
    """Refunds an order."""
    return f"Refunded {amount} by {method}."


def small_refund(amount):
    return say(call("refund", {"order": 7, "amount": amount}))


async def test_a_changed_approval_keeps_what_was_not_touched_and_outlasts_a_refusal(console, page):
    console.model.script(say(call("refund", ASKED)), say("Done."))
    await console.start(refund)
    turn = await console.client.run("Refund it.", user="ann")
    await console.open("/inbox")
    chat = Chat(page, turn.session_id)
    card = chat.card("refund")
    amount = card.get_by_label("amount")
    await expect(card.get_by_role("paragraph").first).to_have_text("Refund 129.5 <b>euros</b>")

    await chat.button("Change…").click()
    await expect(card.get_by_role("textbox", name="order")).to_be_focused()
    await amount.fill("1,5")
    await chat.button("Approve with changes").click()
    await expect(chat.alert).to_contain_text("The value of amount cannot be read.")
    await amount.fill("500")
    await amount.press("Enter")
    await expect(chat.button("Approve with changes")).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(chat.alert).to_contain_text("The order was for 200.")
    await console.client.submit(turn.session_id, "A <i>voucher</i> will do.")
    await expect(card.get_by_role("listitem")).to_have_text(["A <i>voucher</i> will do."])
    await expect(amount).to_have_value("500")
    await console.assert_accessible_anywhere()

    await page.get_by_role("link", name="Refund it.").click()
    await expect(chat.connection).to_have_text("Live")
    await expect(amount).to_have_value("500")
    await card.get_by_role("radio", name="JSON").check()
    whole = card.get_by_role("textbox", name="Arguments")
    await whole.fill((await whole.input_value()).replace("500", "50"))
    await card.get_by_role("radio", name="Fields").check()
    await card.get_by_label("method").select_option("voucher")
    await card.get_by_label("On behalf of").fill("Grace")
    changes = ["129.5 → 50", '"card" → "voucher"']
    await expect(card.get_by_role("group", name="Your changes").get_by_role("definition")).to_have_text(
        changes
    )
    await chat.button("Approve with changes").click()

    await expect(card).to_contain_text("Refunded 50.0 by voucher.")
    await expect(card).to_contain_text("Approved with changes by owner on behalf of Grace")
    await expect(card.get_by_role("group", name="Changed from").get_by_role("definition")).to_have_text(
        changes
    )
    (decided,) = console.cli.logged("approval/decided")
    expected = ASKED.replace("129.5", "50").replace("card", "voucher")
    assert json.loads(decided.arguments, parse_float=str) == json.loads(expected, parse_float=str)
    await console.open(f"/sessions/{turn.session_id}/trace/{turn.turn_id}")
    await page.get_by_role("button", name="refund {").click()
    await expect(page.get_by_role("list", name="History")).to_contain_text("owner on behalf of Grace")
    await expect(page.locator(".code", has_text="The model's arguments")).to_contain_text("129.5")
    await expect(page.locator(".code", has_text="Approved arguments")).to_contain_text("voucher")


async def test_what_the_user_says_since_is_live_and_holds_back_a_click(console, page):
    console.model.script(small_refund(5))
    console.model.fallback = lambda _: say("Done.")
    await console.start(refund)
    chat = await Chat.open(console)
    await chat.send("Refund it.")
    await expect(chat.button("Approve")).to_be_enabled()
    said = chat.card("refund").get_by_role("listitem")
    await chat.button("Approve").evaluate(
        """button => new MutationObserver((_, observer) => {
            if (!document.querySelector(".said-since")) return;
            observer.disconnect();
            button.click();
        }).observe(document.body, {subtree: true, childList: true})"""
    )

    receipt = await console.client.submit(chat.session_id, "Never mind.")

    await expect(said).to_have_text(["Never mind."])
    await expect(chat.alert).to_contain_text("Nothing was done")
    await console.client.edit_input(chat.session_id, receipt.input_seq, "Go on.")
    await expect(said).to_have_text(["Go on."])
    # An editor that is opened and left as it was changes nothing.
    await chat.button("Change…").click()
    await chat.card("refund").get_by_label("amount").fill("5")
    await chat.button("Approve").click()
    await expect(chat.card("refund")).to_contain_text("Approved by owner")
    assert [decided.arguments for decided in console.cli.logged("approval/decided")] == [b""]


async def test_an_inbox_that_is_behind_approves_nothing_over_the_users_latest_words(console, page):
    console.model.script(small_refund(5))
    await console.start(refund)
    session_id = (await console.client.run("Refund it.")).session_id
    await console.open("/inbox")
    approve = page.get_by_role("button", name="Approve")
    await expect(approve).to_be_enabled()
    held = asyncio.Queue()
    await page.route("**/waiting", held.put_nowait)
    # Until then, an earlier request may be under way, and bring the news.
    await held.get()
    await console.client.submit(session_id, "Never mind.")

    await approve.press("Enter")

    await expect(page.get_by_role("alert")).to_contain_text("The user has said something new")
    assert console.cli.logged("approval/decided") == []
    await page.unroute("**/waiting")
    await expect(page.get_by_role("listitem")).to_have_text(["Never mind."])


async def test_parked_calls_are_answered_or_withdrawn_while_the_chat_goes_on(console, page):
    console.model.script(small_refund(5), say("Asked."), small_refund(6), say("Asked again."))
    await console.start(refund, agent={"approvals": "background"})
    chat = await Chat.open(console)
    cards, parked = chat.card("refund"), page.get_by_role("group", name="Parked calls")
    await chat.send("Refund five.")
    await chat.until_turn("completed")
    await chat.send("And six.")
    await expect(chat.answers).to_have_text(["Asked.", "Asked again."])
    await expect(parked).to_contain_text("2 calls need approval")
    await expect(cards.first.get_by_role("listitem")).to_have_text(["And six."])
    await console.assert_accessible_anywhere()

    second = (await console.client.pending(chat.session_id))[1]
    console.model.script(say(call("withdraw_call", {"request_id": second.request_id})), say("Withdrawn."))
    await chat.send("Not the six.")
    await expect(cards.last).to_contain_text("Withdrawn by the agent")
    await chat.until_turn("completed")
    await chat.button("Show a parked call").click()
    await expect(cards.first).to_be_focused()
    await page.get_by_role("link", name="Inbox, 1 waiting").click()
    await expect(page.get_by_role("article", name="Refund five.")).to_contain_text("It is parked")
    await expect(chat.button("Cancel turn")).to_have_count(0)
    await chat.button("Change…").click()
    await expect(page.get_by_text("The agent may repeat it to the user")).to_be_visible()
    await chat.button("Discard changes").click()
    console.model.script(say("Paid."))
    await chat.button("Approve").click()
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    await page.go_back()

    await expect(chat.answers.last).to_have_text("Paid.")
    await expect(cards.locator(".badge")).to_have_text(["Approved", "Withdrawn", "Done"])
    await expect(parked).to_have_count(0)
    await expect(chat.inputs.locator(".bubble")).to_have_text(["Refund five.", "And six.", "Not the six."])
    await expect(chat.inputs.last).to_contain_text("Pilothouse tells the agent of a parked call: approved")
    await page.get_by_role("link", name="Trace").last.click()
    await expect(page.get_by_role("main")).to_contain_text("News of a parked call")
    await expect(page.get_by_role("button", name="Model main")).to_have_count(1)
    await page.go_back()
    await page.get_by_role("link", name="Trace").first.click()
    await page.get_by_role("button", name="refund {").click()
    await expect(page.get_by_role("list", name="History")).to_contain_text("Approval allowed by owner")


async def test_a_parked_call_from_before_the_messages_shown_can_be_answered(console, page):
    console.model.script(small_refund(5))
    console.model.fallback = lambda _: say("Noted.")
    await console.start(refund, agent={"approvals": "background"})
    session_id = (await console.client.run("Refund it.")).session_id
    await console.client.run("Anything new?", session_id=session_id)
    await page.route(
        "**/snapshot?*",
        lambda route: route.continue_(url=route.request.url.replace("latest=300", "latest=3")),
    )
    await console.open(f"/sessions/{session_id}")
    chat = Chat(page, session_id)
    await expect(chat.card("refund").get_by_role("listitem")).to_have_text(["Anything new?"])
    await expect(chat.inputs).to_have_count(1)

    await chat.button("Approve").click()

    await expect(chat.card("refund").locator(".badge")).to_have_text(["Done"])
    await chat.button("Show earlier messages").click()
    await expect(chat.card("refund").first.locator(".badge")).to_have_text("Approved")
