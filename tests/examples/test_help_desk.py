"""examples/help_desk under two uvicorn workers on PostgreSQL, used from a browser."""

import asyncio
import os
import re
import signal
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa
from playwright.async_api import expect

from tests.console.browser import chromium
from tests.support import audit
from tests.support.model_server import Gate, call, http_error, say
from tests.support.servers import free_port, new_database

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

EXAMPLE = Path(__file__).parents[2] / "examples/help_desk"
HELD = "A supervisor will look at this."
# The worst moment: the money has gone, and the log does not say so.
DYING_APP = """
import os, pathlib, signal, shop, sqlalchemy
from app import app

@sqlalchemy.event.listens_for(shop.Session, "after_commit")
def die(_):
    if (order := pathlib.Path("die")).exists():
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
"""


class Shop:
    def __init__(self, stack, database_url):
        self.stack, self.database_url, self.url = stack, database_url, f"http://127.0.0.1:{free_port()}"

    async def page(self, account, path=""):
        browser = chromium(http_credentials={"username": account, "password": "secret"})
        page = await (await self.stack.enter_async_context(browser)).new_page()
        await page.goto(f"{self.url}/{path}")
        return page

    def logs(self):
        [(schema,)] = audit.query(
            self.database_url, "SELECT schemaname FROM pg_tables WHERE tablename = 'commits'"
        )
        assert schema != "public"
        return audit.stored_logs(f"{self.database_url}?options=-csearch_path%3D{schema}")

    def refunds(self):
        statement = 'SELECT "order", cents FROM public.refunds ORDER BY cents'
        return [tuple(row) for row in audit.query(self.database_url, statement)]


@pytest.fixture
async def shop(tmp_path, model, postgres):
    database_url = new_database(postgres)
    (tmp_path / "dying.py").write_text(DYING_APP)
    (tmp_path / "pilothouse.toml").write_text("[runtime]\nlease = 3\n")
    variables = {
        "DATABASE_URL": sa.make_url(database_url)
        .set(drivername="postgresql+psycopg")
        .render_as_string(hide_password=False),
        "SHOP_PASSWORD": "secret",
        "OPENAI_BASE_URL": model.url,
        "PYTHONPATH": str(EXAMPLE),
    }
    async with AsyncExitStack() as stack:
        made = Shop(stack, database_url)
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "uvicorn", "dying:app", "--workers", "2", "--no-access-log"),
            *("--port", made.url.rpartition(":")[2]),
            cwd=tmp_path,
            env=os.environ | variables,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        try:
            for _ in range(2):
                await server.stderr.readuntil(b"Application startup complete")
            yield made
            # With the browsers' streams still open.
            server.terminate()
            assert (await server.stderr.read()).count(b"Application shutdown complete") == 2
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            await server.wait()
    audit.assert_requests_come_from_the_log(model, made.logs())


async def write(page, text):
    await expect(page.get_by_role("button", name="Send")).to_be_enabled()
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


def last_result(model):
    return [each for each in model.requests[-1]["messages"] if each["role"] == "tool"][-1]["content"]


async def test_a_small_refund_is_paid_at_once_and_a_large_one_is_lowered_and_paid_once(shop, model, tmp_path):
    customer, supervisor = await shop.page("customer-1"), await shop.page("supervisor-1", "desk/")
    chat, gate = customer.get_by_role("log"), Gate()

    model.script(
        say("Let me see", gate, " your orders.", call("my_orders", {})),
        say(call("refund", {"order": "17", "cents": 500})),
        say("Five euros are on their way."),
    )
    await write(customer, "The lid of my <b>kettle</b> is cracked.")
    await expect(chat.locator("p")).to_have_text(["The lid of my <b>kettle</b> is cracked.", "Let me see"])
    gate.open()
    await expect(chat).to_contain_text("Five euros are on their way.")
    assert "toaster" not in str(model.requests[1]) and "espresso" in str(model.requests[1])
    assert shop.refunds() == [("17", 500)]

    model.script(http_error(401, "no key"))
    await write(customer, "Hello?")
    await expect(customer.get_by_role("status")).to_contain_text("Please write again.")

    model.script(say(call("refund", {"order": "19", "cents": 4000})), say("That is not yours."))
    await write(customer, "Refund order 19.")
    await expect(chat).to_contain_text("That is not yours.")
    assert "no such order" in last_result(model)

    model.script(say(call("refund", {"order": "18", "cents": 24000})), say("I have asked."), say("Noted."))
    await write(customer, "Refund the espresso machine.")
    await expect(chat).to_contain_text("I have asked.")
    await expect(customer.get_by_role("status")).to_have_text(HELD)
    await write(customer, "It half works, so half will do.")
    await expect(chat).to_contain_text("Noted.")
    await expect(supervisor.get_by_role("heading", level=2)).to_have_text("Order 18 of customer-1")
    await expect(supervisor.locator("blockquote")).to_contain_text("half will do")

    await supervisor.get_by_label("Cents").fill("24001")
    await supervisor.get_by_role("button", name="Approve").click()
    await expect(supervisor.get_by_role("alert")).to_contain_text("only 24000 cents are left")
    assert shop.refunds() == [("17", 500)]

    model.script(say("Half has been refunded."))
    (tmp_path / "die").touch()
    await supervisor.get_by_label("Cents").fill("12000")
    await supervisor.get_by_role("button", name="Approve").click()
    await expect(chat).to_contain_text("Half has been refunded.")
    await expect(customer.get_by_role("status")).to_be_empty()
    assert not (tmp_path / "die").exists()
    assert "refunded 12000 cents" in last_result(model)
    assert shop.refunds() == [("17", 500), ("18", 12000)]
    (log,) = shop.logs().values()
    assert [each.approval_decided.on_behalf_of for each in log if each.HasField("approval_decided")] == [
        "supervisor-1"
    ]

    await supervisor.goto(f"{shop.url}/console")
    await supervisor.get_by_label("API key").fill((tmp_path / ".pilothouse/api-key").read_text().strip())
    await supervisor.keyboard.press("Enter")
    await expect(supervisor.get_by_role("main")).to_contain_text("customer-1")

    async with httpx.AsyncClient(base_url=shop.url, auth=("customer-2", "secret")) as other:
        assert (await other.get("/desk/waiting")).status_code == 401
        assert (await other.post("/token", auth=("customer-1", "wrong"))).status_code == 401
        bearer = {"Authorization": f"Bearer {(await other.post('/token')).json()['token']}"}
        theirs = f"/agent/api/v1/agent-sessions/{log[0].session_id}/snapshot"
        assert (await other.get(theirs, headers=bearer, auth=None)).status_code == 404


async def test_it_follows_up_and_remembers_a_customer_and_shows_another_none_of_it(shop, model):
    customer, gate = await shop.page("customer-1"), Gate()
    chat = customer.get_by_role("log").locator("p")
    model.script(
        say(
            call("remember", {"text": "Is at home only on Fridays."}),
            call("set_follow_up", {"note": "Ask whether the kettle boils.", "in_minutes": 0.02}),
            call("set_follow_up", {"note": "Offer descaler.", "in_minutes": 1440}),
        ),
        say("I will ask again."),
        say(gate, "Does it boil now?"),
    )
    await write(customer, "My kettle is slow. I am at home only on Fridays.")
    await expect(chat).to_contain_text(["kettle is slow", "I will ask again.", "Follow-up"])
    gate.open()
    for _ in ("live", "reloaded"):
        await expect(chat).to_have_text(
            [re.compile("^My kettle"), "I will ask again.", re.compile("^Follow-up, "), "Does it boil now?"]
        )
        await expect(customer.get_by_role("status")).to_contain_text("We will write again on")
        await customer.reload()
    assert "Ask whether the kettle boils." in model.requests[-1]["messages"][-1]["content"]

    model.script(say("On Friday."))
    async with customer.expect_event("load"):
        await customer.get_by_role("link", name="New conversation").click()
    await write(customer, "When can the courier come?")
    await expect(chat).to_have_text(["When can the courier come?", "On Friday."])
    assert "Is at home only on Fridays." in str(model.requests[-1])
    assert "kettle" not in str(model.requests[-1])
    await customer.get_by_role("link", name="My kettle is slow").click()
    await expect(chat.last).to_have_text("Does it boil now?")

    # At the same address, which names the first customer's conversation.
    other, earlier = await shop.page("customer-2", "#help"), len(model.requests)
    model.script(say(call("recall", {"query": "at home"}), call("list_follow_ups", {})), say("Which day?"))
    await write(other, "When can the courier come?")
    await expect(other.get_by_role("log").locator("p")).to_have_text(
        ["When can the courier come?", "Which day?"]
    )
    await expect(other.get_by_role("status")).to_be_empty()
    await expect(other.get_by_role("link")).to_have_text(["New conversation"])
    assert not re.search("Fridays|kettle|descaler", str(model.requests[earlier:]))

    for account, count in (("customer-1", 1), ("customer-2", 0)):
        async with httpx.AsyncClient(base_url=shop.url) as http:
            token = (await http.post("/token", auth=(account, "secret"))).json()["token"]
            http.headers["Authorization"] = f"Bearer {token}"
            for kind in ("notes", "timers"):
                assert len((await http.get(f"/agent/api/v1/{kind}")).json()[kind]) == count
