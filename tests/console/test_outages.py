"""Reloads, restarts, lost replies and hidden tabs."""

import re
import threading
from pathlib import Path

from playwright.async_api import expect

from pilothouse import tool
from tests.cli.harness import read_until
from tests.console import showcase
from tests.console.chat import Chat
from tests.console.harness import KEY
from tests.console.test_trace import fact
from tests.support.drill import held
from tests.support.model_server import Gate, call, say
from tests.support.outside import Outside
from tests.support.servers import free_port

OUTSIDE_TOOLS = Path(__file__).parents[1] / "support/outside_tools.py"


class Up:
    """A real `pilothouse up`, on the same ports each time."""

    def __init__(self, console):
        self.cli = console.cli
        self.port, self.http_port = free_port(), free_port()
        console.connect(f"127.0.0.1:{self.port}", f"127.0.0.1:{self.http_port}")

    async def start(self):
        """Returns the link that it prints."""
        ports = "--port", self.port, "--http-port", self.http_port
        self.process = await self.cli.spawn("up", *ports, PILOTHOUSE_API_KEY=KEY)
        printed = await read_until(self.process.stdout, "#code=") + await read_until(
            self.process.stdout, "\n"
        )
        return re.search(r"http://\S+#code=\S+", printed)[0]

    async def kill(self):
        self.process.kill()
        await self.process.wait()


async def test_a_reload_and_a_killed_server_in_mid_answer_lose_and_repeat_nothing(console, page):
    more, rest = Gate(), Gate()
    console.model.script(
        say("Earlier answer."),
        say("The tide ", more, "turns ", Gate()),
        say("High water ", rest, "is at noon."),
    )
    up = Up(console)
    await page.goto(await up.start())
    await page.get_by_role("button", name="New session").click()
    await page.get_by_role("button", name="Start session").click()
    chat = Chat(page, "")
    await chat.send("Hello.")
    await chat.until_turn("completed")
    await chat.send("When is high water?")
    await expect(chat.answers).to_have_text(["Earlier answer.", "The tide"])

    await page.reload()
    await expect(chat.answers).to_have_text(["Earlier answer.", "The tide"])
    more.open()
    await expect(chat.answers).to_have_text(["Earlier answer.", "The tide turns"])

    await up.kill()
    await expect(chat.connection).to_have_text("Reconnecting")
    await expect(chat.answers).to_have_text(["Earlier answer.", "The tide turns"])
    await chat.box.fill("Typed during the outage")
    await up.start()
    await expect(chat.answers).to_have_text(["Earlier answer.", "High water"])
    await expect(chat.connection).to_have_text("Live")
    rest.open()

    await chat.until_turn("completed")
    thread = page.get_by_role("region", name="Conversation")
    watched = await thread.text_content()
    await expect(chat.answers).to_have_text(["Earlier answer.", "High water is at noon."])
    await expect(chat.inputs.locator(".bubble")).to_have_text(["Hello.", "When is high water?"])
    await expect(chat.inputs.locator(".input-state")).to_have_text(["Applied", "Applied"])
    await page.reload()
    await expect(thread).to_have_text(watched)
    await expect(chat.box).to_have_value("Typed during the outage")


async def test_calls_that_a_crash_left_unknown_are_reconciled(console, page):
    console.cli.configure(agent={"allow": ["*"]}, tools={"python": [str(OUTSIDE_TOOLS)]})
    console.model.script(say(*(held("send_beside", label) for label in "abc")), say("Settled."))
    up = Up(console)
    async with Outside(console.folder) as outside:
        await up.start()
        chat = await Chat.open(console)
        await chat.send("Go.")
        for _ in "abc":
            await outside.next_held()
        await up.kill()
        outside.finish_all()
        await up.start()

        cards = chat.card("send_beside")
        await expect(cards).to_contain_text(["Outcome unknown"] * 3)
        await expect(cards.get_by_role("radio", checked=True)).to_have_count(0)
        await expect(chat.button("Record outcome").first).to_be_disabled()
        events = await console.client.events(chat.session_id)
        started = {e.tool_dispatch.call_id: e.time.ToJsonString() for e in events}
        for place, made in enumerate(console.cli.logged("tool/call")):
            await expect(fact(cards.nth(place), "Call id")).to_have_text(made.call_id)
            start = fact(cards.nth(place), "Started").locator("time")
            await expect(start).to_have_attribute("datetime", started[made.call_id])
        await expect(fact(cards, "Cause")).to_contain_text(["crashed"] * 3)
        await console.assert_accessible()
        for place, outcome in enumerate(["It worked", "It failed", "It never ran"]):
            card = cards.nth(place)
            await card.get_by_role("radio", name=outcome).check()
            if outcome != "It never ran":
                await card.get_by_role("textbox", name="Result").fill(f"{outcome}, I saw.")
            await card.get_by_label("How you know").fill("The bank's statement")
            await page.keyboard.press("Enter")
            await expect(card).not_to_contain_text("Outcome unknown")

        await chat.until_turn("completed")
        await expect(cards.locator(".badge")).to_have_text(["Done, reconciled", "Error, reconciled", "Done"])
        await expect(cards.locator("pre")).to_contain_text(
            ["It worked, I saw.", "It failed, I saw.", "did c"]
        )
        assert sorted(outside.labels) == ["a", "b", "c", "c"]
        await page.reload()
        stated = ["it worked", "it failed", "it never ran, and had it run again"]
        await expect(cards).to_contain_text([f"owner stated that {each}: The bank's" for each in stated])


async def test_a_call_that_reports_after_a_cancel_shows_what_it_did_and_who_cancelled(console, page):
    console.model.script(say(held("send_on_thread", "a")))
    await console.start(agent={"allow": ["*"]}, tools={"python": [str(OUTSIDE_TOOLS)]})
    async with Outside(console.folder) as outside:
        chat = await Chat.open(console)
        await chat.send("Go.")
        effect = await outside.next_held()
        await chat.button("Cancel turn").click()
        await page.get_by_label("Reason").fill("Wrong customer")
        await chat.confirm("Cancel turn")
        card = chat.card("send_on_thread")
        await expect(card.locator(".badge")).to_have_text("Unknown")

        effect.finish()

        for _ in ("live", "reloaded"):
            await expect(card.locator(".badge")).to_have_text("Done, reported late")
            await expect(card).to_contain_text("cancelled by owner (Wrong customer)")
            await page.reload()
        await card.get_by_role("button", name="reported late").click()
        await expect(card.locator("pre").last).to_have_text("did a")
        await console.assert_accessible()


async def test_the_delete_dialog_names_the_children_and_the_unreconciled_call_that_go_too(console, page):
    finish = threading.Event()

    @tool(timeout=0.05)
    def wire(cents: int) -> str:
        """Sends money."""
        finish.wait()
        return "Sent."

    console.stack.callback(finish.set)
    console.model.script(
        say(call("delegate", {"agent": "helper", "task": "Find the invoice."})),
        say("Found."),
        say(call("wire", {"cents": 700})),
    )
    await console.start(wire, **showcase.with_helper_and_fallback(console.model, allow=["*"]))
    turn = await console.client.run("Pay it.")
    await console.client.submit(turn.session_id, "Then this.")
    (action,) = await console.client.pending(turn.session_id)
    await console.open("/inbox")
    await expect(fact(page, "Cause")).to_contain_text("timeout")
    await expect(fact(page, "Call id")).to_have_text(action.call_id)

    await page.get_by_role("link", name="Sessions").click()
    await page.get_by_role("button", name="Delete Pay it.").click()

    dialog = page.get_by_role("dialog")
    await expect(dialog).to_contain_text(f"only record of wire (700; {action.call_id})")
    also = dialog.get_by_role("list", name="Also deleted")
    for going in ("1 child session", "helper: Find the invoice.", "1 queued turn", "temporary files"):
        await expect(also).to_contain_text(going)
    await console.assert_accessible_anywhere()
    console.cli.deleted_logs |= console.cli.logs
    await dialog.get_by_role("button", name="Delete").click()
    await expect(page.get_by_text("No sessions yet")).to_be_visible()
    assert console.cli.logs == {}
    finish.set()


async def test_a_steer_whose_reply_is_lost_is_stored_once_even_after_a_reload(console, page):
    gate = Gate()
    console.model.script(say("First", gate), say("Steered."))
    await console.start()
    chat = await Chat.open(console)
    await chat.send("Go.")
    await expect(chat.answers).to_have_text(["First"])
    keys = []

    async def lose_reply(route):
        keys.append(route.request.headers["idempotency-key"])
        await route.fetch()
        await route.abort()

    await page.route("**/steer", lose_reply)
    await chat.box.fill("Shorter.")
    await chat.box.press("Enter")
    await expect(chat.alert).to_contain_text("has not confirmed")
    await page.unroute("**/steer")
    gate.open()
    await chat.until_turn("completed")
    await page.reload()
    await expect(chat.alert).to_contain_text("has not confirmed")
    await chat.box.press("Enter")

    await expect(chat.box).to_have_value("")
    await expect(chat.alert).to_have_count(0)
    assert len(keys) > 1 and len(set(keys)) == 1
    assert [splice.accepted.text for splice in console.cli.logged("inbox/spliced")] == ["Go.", "Shorter."]


async def set_hidden(page, hidden):
    """A headless browser counts every tab as visible."""
    await page.evaluate(
        """hidden => {
            Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        hidden,
    )


async def test_hidden_tabs_hold_no_connection_and_catch_up_when_shown(console, page):
    console.model.script(say("Said while you were away."))
    await console.start()
    first = latest = await Chat.open(console)
    # With their streams open, the seventh tab would not even load.
    for _ in range(7):
        await set_hidden(latest.page, True)
        await expect(latest.connection).to_have_text("Paused")
        latest = Chat(await page.context.new_page(), first.session_id)
        await latest.page.goto(page.url)
        await expect(latest.connection).to_have_text("Live")

    await latest.send("Go.")
    await latest.until_turn("completed")
    await expect(first.inputs).to_have_count(0)
    await set_hidden(page, False)
    await expect(first.answers).to_have_text(["Said while you were away."])
