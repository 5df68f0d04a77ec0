"""The queue, goals, budgets, compaction, fallbacks and children, in the chat and the trace."""

from playwright.async_api import expect

from tests.console import showcase
from tests.console.chat import Chat
from tests.console.test_trace import MARKUP, details, fact, names, row
from tests.support.model_server import Gate, call, http_error, say

USAGE = {"prompt_tokens": 200, "completion_tokens": 50}


async def start(console, **agent):
    await console.start(*showcase.TOOLS, **showcase.with_helper_and_fallback(console.model, **agent))
    return await Chat.open(console)


async def test_waiting_inputs_are_edited_and_removed_and_a_late_edit_is_not_lost(console, page):
    gate = Gate()
    console.model.script(say("First", gate), say("Second."), say("Third."))
    chat = await start(console)
    await chat.send("Go.")
    await expect(chat.answers).to_have_text(["First"])
    for text, mode in (("Early.", "Queue"), ("Late.", "Queue"), ("Wrong note.", "Inject")):
        await chat.send(text, mode)

    await chat.input("Wrong note.").get_by_role("button", name="Remove").click()
    await chat.confirm("Remove")
    await expect(chat.input("Wrong note.")).to_contain_text("Discarded")
    await chat.input("Early.").get_by_role("button", name="Edit").click()
    await chat.dialog.get_by_label("Text").fill(MARKUP)
    await chat.confirm("Save")
    await expect(chat.input("Early.")).to_contain_text("Replaced by an edit")
    await expect(chat.inputs.locator(".bubble")).to_contain_text([MARKUP, "Late."])
    await console.assert_accessible_anywhere()
    await chat.input("Late.").get_by_role("button", name="Edit").click()
    await chat.dialog.get_by_label("Text").fill("Too late.")
    gate.open()
    await expect(page.locator(".answer")).to_have_text(["First", "Second.", "Third."])
    await chat.button("Save").click()

    await expect(chat.dialog.get_by_role("alert")).to_be_visible()
    await expect(chat.dialog.get_by_label("Text")).to_have_value("Too late.")
    said = [item["content"] for item in console.model.requests[-1]["messages"] if item["role"] == "user"]
    assert said == ["Go.", MARKUP, "Late."]
    await page.keyboard.press("Escape")
    await page.get_by_role("link", name="Trace").nth(1).click()
    await expect(row(page, "Request")).to_contain_text("Replaced")
    await chat.button("Next turn").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("Trace of turn 3")


async def test_a_goal_runs_into_its_budget_which_is_raised(console, page):
    finish = call("finish_goal", {"status": "met", "reason": MARKUP})
    console.model.script(say("Half done.", usage=USAGE), say(finish, usage=USAGE), say("Done.", usage=USAGE))
    chat = await start(console, budget={"turn": {"steps": 5}})
    await chat.choose("Budget…")
    await expect(chat.dialog.get_by_label("Steps").first).to_have_attribute("placeholder", "5")
    await chat.dialog.get_by_role("group", name="The session").get_by_label("Cost").fill("0.4")
    await console.assert_accessible_anywhere()
    await chat.confirm("Set budget")
    await chat.choose("Set a goal…")
    await chat.dialog.get_by_label("Objective").fill(f"Tidy {MARKUP}")
    await chat.dialog.get_by_label("Rounds").fill("3")
    await chat.confirm("Set goal")

    await chat.until_turn("failed")
    await expect(chat.standing).to_contain_text("Session cost 0.5 of 0.4")
    await expect(chat.standing).to_contain_text("Turn steps 1 of 5")
    await expect(chat.input("Round 2 of the goal, sent by the session itself")).to_be_visible()
    await expect(chat.input("Context from the plugin GoalKeeper")).to_have_count(2)
    await console.assert_accessible_anywhere()
    await chat.button("Raise budget…").click()
    await chat.confirm("Raise and resume")

    await chat.until_turn("completed")
    await expect(chat.mark("Goal met")).to_contain_text(MARKUP)
    await expect(chat.standing).to_contain_text(f"Goal metTidy {MARKUP}2 of 3 rounds")
    await expect(chat.standing).to_contain_text("Session cost 0.75 of 1")
    await page.get_by_role("link", name="Trace").last.click()
    await expect(fact(page, "Cost")).to_have_text("0.5")
    assert {"Budget set", "Goal met"} <= set(await names(page, "Runs"))
    assert "Goal round 2" in await names(page, "Step 1")
    await console.assert_accessible_anywhere()

    await page.go_back()
    await chat.choose("Budget…")
    await chat.dialog.get_by_role("group", name="The session").get_by_label("Cost").fill("")
    await chat.confirm("Set budget")
    await expect(chat.standing).not_to_contain_text("Session cost")
    console.model.script(say("More", Gate()))
    await chat.choose("Set a goal…")
    await chat.confirm("Set goal")
    await chat.button("Clear goal").click()
    await expect(chat.standing).to_contain_text("Goal cleared")


async def test_a_fallback_and_a_compaction_are_marked_and_traced(console, page):
    gate = Gate()
    console.model.script(http_error(401, "No key."), say("Long. " * 200), say(gate, MARKUP, usage=USAGE))
    chat = await start(console)
    await chat.send("Go.")
    await chat.until_turn("completed")
    await chat.choose("Compact…")
    await chat.dialog.get_by_role("textbox").fill("The order numbers.")
    await chat.confirm("Compact")
    await expect(chat.progress).to_contain_text("Compacting the history")
    gate.open()
    await chat.until_turn("completed")
    await page.reload()

    await chat.mark("Compacted").get_by_text("The summary").click()
    await expect(chat.mark("Compacted").locator("pre")).to_have_text(MARKUP)
    await expect(chat.mark("Fallback")).to_contain_text("The model spare took over. Auth failure")
    assert "The order numbers." in str(console.model.requests[-1])
    await console.assert_accessible_anywhere()
    await page.get_by_role("link", name="Trace").last.click()
    compaction = await details(page, "Compaction", "Runs")
    await expect(fact(compaction, "Cause")).to_have_text("A client asked")
    await expect(fact(compaction, "Cost")).to_have_text("0.25")
    await console.assert_accessible_anywhere()
    await chat.button("Previous turn").click()
    await expect(row(page, "Model main", "Step 1")).to_contain_text("Fell back")
    await expect(row(page, "Model spare", "Step 1")).to_contain_text("Long.")


async def test_a_childs_approvals_are_answered_on_its_parent_and_in_the_inbox(console, page):
    refunds = [
        say(call("refund", {"charge": charge, "cents": 5}), usage=USAGE)
        for charge in ("first", "second", "third")
    ]
    delegate = call("delegate", {"agent": "helper", "task": MARKUP})
    console.model.script(say(delegate), *refunds, say("Refunded.", usage=USAGE), say("All done."))
    chat = await start(console)
    await chat.send("Go.")
    asked = chat.card("delegate").get_by_role("group", name="Call to refund")

    await expect(asked).to_contain_text(f"Asked by the child session of helper, for: {MARKUP}")
    await expect(chat.progress).to_have_text("Turn suspended. 1 call needs you")
    await console.assert_accessible_anywhere()
    await chat.button("Stop").click()
    await chat.until_turn("interrupted")
    await asked.get_by_role("button", name="Approve").press("Enter")
    await chat.button("Resume").press("Enter")
    await expect(asked).to_contain_text("second")
    await page.reload()
    await asked.get_by_role("button", name="Approve").press("Enter")
    await expect(asked).to_contain_text("third")
    await page.get_by_role("link", name="Inbox").click()
    waiting = page.get_by_role("article", name="Go.")
    await expect(waiting).to_contain_text("third")
    await expect(waiting).to_contain_text("Asked by the child session of helper")
    await expect(waiting).to_contain_text("Why it asks")
    await chat.button("Approve").press("Enter")
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    await page.go_back()

    await chat.until_turn("completed")
    await chat.card("delegate").get_by_role("link", name="Child session").click()
    await expect(chat.answers).to_have_text(["Refunded."])
    await expect(page.get_by_role("radiogroup", name="Send as")).to_have_text("Inject")
    await chat.standing.get_by_role("link", name="a session of assistant").click()
    await expect(chat.answers).to_have_text(["All done."])
    await chat.choose("Child sessions")
    await expect(page.get_by_role("list", name="Sessions").get_by_role("link")).to_have_text([MARKUP])
    await page.go_back()
    await page.get_by_role("link", name="Trace").click()
    await expect(fact(page, "Cost")).to_contain_text("1 by children")
    traced = await details(page, "delegate", "Step 1")
    await expect(traced).to_contain_text("The child ended as completed")
    await expect(fact(traced, "It spent")).to_contain_text("4 steps, 1,000 tokens, cost 1")
    await console.assert_accessible_anywhere()
