"""Agents and tools that live in the application's own code."""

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
