"""Agents and tools that live in the application's own code."""

import asyncio
import re

import httpx
from playwright.async_api import expect

from pilothouse import tool
from tests.console.chat import Chat
from tests.support.model_server import call, say

APPLICATION = '''
from pilothouse import Agent, tool

@tool(ask_if=lambda context, arguments: True, check=lambda context, arguments: None, aliases=["pay_back"])
def refund(cents: int) -> str:
    """Refunds."""
    return "Refunded."

def is_polite(context, answer):
    if "Go away" in answer:
        raise ValueError("Be polite.")

desk = Agent(
    "desk",
    instructions=lambda context: f"Help {context.user}.",
    tools=[refund],
    validate=is_polite,
    approvals="background",
)
'''


async def test_an_agent_in_python_shows_its_hooks_its_rejected_answer_and_a_changed_config(console, page):
    (console.folder / "console_desk.py").write_text(APPLICATION)
    console.model.script(say("Go away."), say("Welcome."))
    await console.start(agents={"desk": {"python": "console_desk.py:desk"}})
    chat, main = await Chat.open(console), page.get_by_role("main")
    await chat.send("Hello.")
    await chat.until_turn("completed")
    await expect(chat.answers).to_have_text(["Welcome."])
    await page.get_by_role("link", name="Trace").click()
    await page.get_by_role("button", name="Rejected").click()
    await expect(main).to_contain_text("Be polite.")

    await console.open("/agents")
    await expect(main).to_contain_text("Declared in Python")
    for words in ("instructions are a function", "validate may send", "Approvals wait in the background"):
        await expect(main).to_contain_text(words)
    refund = page.get_by_role("list", name="Tools").get_by_role("listitem").filter(has_text="Refunds.")
    await expect(refund.locator(".badge")).to_have_text("Asks for some calls")
    await expect(refund.locator("p code")).to_have_text(["check", "ask_if", "pay_back"])
    await expect(main).not_to_contain_text("has changed")

    console.cli.configure(agents={"desk": {"python": "console_desk.py:desk", "deny": ["refund"]}})
    await page.reload()
    await expect(main).to_contain_text("pilothouse.toml has changed, but this server still runs the earlier")
    await console.assert_accessible_anywhere()


async def test_a_remote_tool_shows_its_workers_and_a_turn_says_that_it_waits_for_one(console, page):
    @tool(read_only=True)
    def stock() -> str:
        """Counts."""
        return "Three."

    console.model.script(say(call("stock", {})), say("Three left."))
    await console.start(tools={"remote": ["stock"]}, agent={"tools": ["stock"]})
    chat, main = await Chat.open(console), page.get_by_role("main")
    await chat.send("How many?")
    await expect(page.get_by_role("group", name="Current turn")).to_contain_text("a worker that serves stock")
    await console.open()
    await expect(main).to_contain_text("waits for a worker")
    await console.open("/agents")
    await expect(main).to_contain_text("No worker has connected yet")

    async with console.client.serve_tools([stock], name="<b>shop</b>"):
        await console.until(chat.session_id, "turn/end")
        await page.reload()
        await expect(page.get_by_role("list", name="Tool workers")).to_contain_text("<b>shop</b>")
        await expect(page.get_by_role("list", name="Tools")).to_contain_text("Remote, on 1 worker")
        await console.assert_accessible_anywhere()


async def test_an_agent_shows_its_memory_its_follow_ups_and_code_that_calls_it(console, page, capsys):
    console.model.fallback = lambda _: say("Good day.")
    desk = {"memory": {"opening_tokens": 300}, "follow_ups": {"max_delay": 7 * 86_400}}
    await console.start(agents={"plain": {}, "desk": desk})
    memory, follow_ups = (page.get_by_role("region", name=name) for name in ("Memory", "Follow-ups"))
    await console.open("/agents")
    await expect(page.get_by_text("Call it from")).to_have_count(2)
    await expect(memory.or_(follow_ups)).to_have_count(0)

    await page.get_by_role("combobox", name="Agent").select_option("desk")
    await expect(memory).to_contain_text("at most 300 tokens")
    await expect(follow_ups).to_contain_text("from 1 minute to 7 days ahead")
    for summary in await page.get_by_text("Call it from").all():
        await summary.click()
    await console.assert_accessible_anywhere()
    python, typescript = await page.locator("details[open] pre").all_inner_texts()

    assert f'base_url="{console.url}v1"' in python
    await asyncio.to_thread(exec, python, {})
    assert capsys.readouterr().out == "Good day.\n"
    (session,) = [each async for each in console.client.list_sessions(agent="desk")]
    await console.open(f"/sessions/{session.session_id}")
    await expect(Chat(page, "").standing).to_contain_text("Started through OpenAI's Chat Completions API")

    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hello"}]}
    async with httpx.AsyncClient() as http:
        reply = await http.post(
            re.search('api: "(.*)"', typescript)[1],
            json={"id": "chat", "trigger": "submit-message", "messages": [message]},
            headers={"Authorization": f"Bearer {await console.client.user_token('ann', agents=['desk'])}"},
        )
    assert "Good day." in reply.text
    assert [each.agent async for each in console.client.list_sessions(user="ann")] == ["desk"]
