"""Timers and questions on the command line and in AG-UI."""

import asyncio
import datetime

import pytest

from tests.cli.conftest import cli, deploy  # noqa: F401
from tests.cli.harness import until
from tests.http.agui.conftest import page, store, url  # noqa: F401
from tests.http.agui.front_end import cancelled, resolved, user
from tests.support.rig import KEYS
from tests.workflows.shipping import AGENTS


@pytest.fixture
def shell(cli):  # noqa: F811
    cli.configure(agents=AGENTS)
    return cli


async def test_run_leaves_a_question_that_explain_and_check_describe_and_respond_answers(shell):
    waiting = await shell("run", "Go.", "--session", "s")
    explained, checked = await asyncio.gather(shell("explain", "s"), shell("check"))

    assert waiting.code == 3 and "A timer runs until" in waiting.err
    assert "The workflow asks (req_" in waiting.err and waiting.err.count("Who carries <b>it</b>?") == 1
    for text in (
        "Who carries <b>it</b>?",
        "When does its time end?",
        "flow.wait_for_input waits for an answer",
    ):
        assert text in explained.out
    assert (checked.code, checked.out) == (0, "The config is valid, and breaks none of 1 unfinished turn.\n")
    answered = await shell(*waiting.offered("respond")[:-1], "the post")
    assert (answered.code, answered.out) == (0, "It goes with the post.\n")


async def test_chat_asks_in_place_and_shows_a_timer_and_a_failure(shell, deploy):  # noqa: F811
    client = await deploy()
    server = "--server", client.address
    terminal = await shell.in_terminal("chat", "--session", "s", *server)
    await terminal.expect("/help")
    for keys, *shown in (
        ("Go.\r", "Who carries <b>it</b>?", "Answer:"),
        ("the post\r", "It goes with the post."),
        ("Fail.\r", "The turn failed: the workflow ship raised CallFailed", "/resume continues it"),
    ):
        terminal.type(keys)
        for text in shown:
            await terminal.expect(text)
    explained = await shell("explain", "s", *server)
    terminal.type("Sleep.\r")
    await terminal.expect("A timer runs until")
    await client.submit(other := await client.create_session(), "Sleep.")
    await until(client, other, "run/end")
    asleep, listed = await asyncio.gather(shell("explain", other, *server), shell("sessions", *server))

    assert "crash" not in explained.out and "steer>" not in terminal.seen
    assert "It sleeps at step 1 until" in asleep.out and "running, wakes" in listed.out


@pytest.mark.parametrize(("agent", "with_token"), [("ship", False), ("relay", False), ("relay", True)])
async def test_in_ag_ui_a_question_is_an_interrupt(rig, page, url, agent, with_token):  # noqa: F811
    await rig.start(agents=AGENTS)
    key = await rig.client.user_token("ada", agents=[agent]) if with_token else KEYS.user
    page.open(f"{url}?agent={agent}", key)

    [question] = (await page.run(user("ship Go.")))["interrupts"]
    assert (question["reason"], question["message"]) == ("input_required", "Who carries <b>it</b>?")
    assert "send a string" in (await page.run(resume=[resolved(question, {"a": 1})]))["message"]
    assert await page.run(resume=[resolved(question, "the post")]) == {"type": "success"}
    assert page.said[-1] == ("assistant", "It goes with the post.")

    if agent == "ship":
        [question] = (await page.run(user("Again.")))["interrupts"]
        [timer] = page.sent("CUSTOM", "value")
        assert datetime.datetime.fromisoformat(timer["wakeTime"]) > datetime.datetime.now(datetime.UTC)
        assert await page.run(resume=[cancelled(question)]) == {"type": "cancelled"}
