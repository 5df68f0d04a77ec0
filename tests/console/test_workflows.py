"""A workflow's timers and questions in the console."""

import re

from playwright.async_api import expect

from pilothouse._log.events import readable
from tests.console.chat import Chat
from tests.console.test_fold import assert_folded_alike, snapshots_of
from tests.workflows.shipping import AGENTS


async def test_a_question_is_answered_in_the_inbox(console, page):
    await console.start(agents=AGENTS)
    turn = await console.client.run("Go.")
    await console.open("/inbox")
    await page.get_by_role("textbox", name="Answer").fill("the post")
    await Chat(page, turn.session_id).button("Send answer").click()
    await console.until(turn.session_id, "turn/end")
    assert (await console.client.wait(turn.session_id, turn.turn_id)).answer == "It goes with the post."


async def test_a_question_is_answered_and_a_timer_is_shown(console, page):
    await console.start(agents=AGENTS)
    chat = await Chat.open(console)
    await chat.send("Tomorrow.")
    await chat.until_turn("suspended")
    question = chat.card("flow.wait_for_input")
    await expect(question).to_contain_text("Who carries <b>it</b>?")
    await console.assert_accessible()

    await chat.button("Stop").click()
    await chat.until_turn("interrupted")
    await chat.button("Resume").click()
    await chat.until_turn("suspended")
    await question.get_by_label("Answer").fill("The post.")
    await chat.button("Send answer").click()

    await expect(chat.progress).to_contain_text("Sleeping until")
    await expect(chat.card("flow.sleep")).to_contain_text(["Withdrawn", "Waiting"])
    await expect(page.get_by_role("radio", name="Steer")).to_have_count(0)
    events = await console.client.events(chat.session_id)
    await page.get_by_role("group", name="Current turn").get_by_role("link").click()
    await expect(page.get_by_role("main")).to_contain_text("Sleeping")
    await expect(page.get_by_role("main")).not_to_contain_text("Reply")
    await expect(page.get_by_role("main")).to_contain_text(re.compile(r"Steps\s*2"))
    async with await page.context.browser.new_page() as blank:
        await assert_folded_alike(blank, list(map(readable, events)), list(snapshots_of(events)))
