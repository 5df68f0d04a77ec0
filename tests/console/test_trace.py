"""The trace of a turn, in a browser."""

import json
import re
from datetime import UTC, datetime, timedelta

from playwright.async_api import expect

from pilothouse import external_tool
from tests.console import showcase
from tests.console.browser import PHONE
from tests.console.decision_agent import desk, query_order
from tests.gates.shell import GUARDED, recording_shell
from tests.support.model_replies import USAGE, chunk, drop, raw
from tests.support.model_server import Gate, call, http_error, say

MARKUP = '<img src="x" onerror="throw 1"><b>bold</b>'
# The budget is not what is tested, and the machine may be busy.
PATIENT = {"budget": 60}


def row(page, name, part="Runs"):
    return page.get_by_role("region", name=part, exact=True).get_by_role(
        "button", name=re.compile(f"^{name}")
    )


async def details(page, name, part):
    await row(page, name, part).last.click()
    return page.get_by_role("region", name=part, exact=True).get_by_role("group", name=f"Details of {name}")


def fact(within, name):
    return within.locator(f"dt:text-is('{name}') + dd")


async def names(page, part):
    return (
        await page.get_by_role("region", name=part, exact=True)
        .locator(".waterfall-row strong")
        .all_inner_texts()
    )


async def test_a_turn_is_traced_live_through_a_retry_a_judgement_and_an_approval(console, page):
    shell, _ = recording_shell()
    # With these thresholds the guard asks, whatever its head says.
    guard = {**GUARDED, **PATIENT, "mode": "enforce", "allow_above": 1, "deny_below": 0}
    selection = {**PATIENT, "mode": "shadow", "top_k": 1, "threshold": 0}
    agent = {"tools": ["shell", "*_file"], "guard": guard, "tool_selection": selection}
    await console.start(shell, agent=agent | {"settings": {"temperature": 0.5}})
    gate = Gate()
    console.model.script(
        http_error(500, "The model is warming up"),
        say("I will look", gate, " at the repository.", call("shell", {"command": "git status"})),
        say("The tree is clean."),
    )
    client = console.client
    session = await client.create_session()
    await client.inject(session, "The repository is in ./app.")
    turn = (await client.submit(session, "Is there anything to commit?")).turn_id
    await console.open(f"/sessions/{session}/trace/{turn}")

    await expect(row(page, "Model main", "Step 1")).to_contain_text(["Retried", "I will look"])
    await expect(page.locator(".page-subtitle")).to_contain_text("Running")
    await client.steer(session, turn, "Be quick.")
    await expect(row(page, "Steer")).to_contain_text("Not applied yet")
    gate.open()
    await expect(row(page, "shell", "Step 1")).to_contain_text("Needs approval")
    await expect(page.get_by_text("This turn waits for an answer.")).to_be_visible()
    await console.assert_accessible()
    (action,) = await client.pending(session)
    await client.respond(session, action.request_id, approved=True, reason="It only reads")
    await expect(page.locator(".page-subtitle")).to_contain_text("Completed")
    await expect(row(page, "Tool selection", "Step 1")).to_contain_text("Shadow")

    assert await names(page, "Runs") == ["Run 1", "Waiting for an answer", "Run 2"]
    assert await names(page, "Step 1") == [
        "Note",
        "Request",
        "Tool selection",
        "Model main",
        "Model main",
        "shell",
        "Guard",
    ]
    assert (await names(page, "Step 2"))[0] == "Steer"
    usage = (await client.get_turn(session, turn)).usage
    await expect(fact(page, "Tokens")).to_contain_text(f"{usage.input_tokens} in, {usage.output_tokens} out")
    await expect(fact(page, "Steps")).to_have_text("2 in 2 runs")
    await expect(fact(page, "Retries")).to_have_text("1")
    first, second = [await row(page, name).locator("i").bounding_box() for name in ("Run 1", "Run 2")]
    assert first["x"] + first["width"] <= second["x"] + 3
    await console.assert_accessible()

    await expect((await details(page, "shell", "Step 1")).get_by_role("listitem")).to_contain_text(
        ["Called", "Approval asked", "Approval allowed by owner: It only reads", "Started", "Ended: ok"]
    )
    (logged,) = [e.judge_decision for e in await client.events(session) if e.judge_decision.call_id]
    judged = await details(page, "Guard", "Step 1")
    await expect(fact(judged, "Threshold")).to_have_text("allow from 100% safe, deny below 0%")
    await expect(fact(judged, "Head")).to_have_text("shipped")
    await expect(fact(judged, "Applied")).to_have_text("Yes" if logged.applied else "No")
    shown = await judged.get_by_role("listitem").first.inner_text()
    assert abs(float(re.search(r"[\d.]+", shown)[0]) / 100 - logged.probabilities["safe"]) < 0.001
    answered = await details(page, "Model main", "Step 2")
    await expect(answered).to_contain_text("The repository is in ./app.")
    await console.assert_accessible()

    await answered.get_by_role("radio", name="JSON").check()
    await answered.get_by_role("button", name="Show all").click()
    request = json.loads(await answered.locator("pre").last.inner_text())
    assert request == await client.model_request(session, turn, 2)
    assert [m["text"] for m in request["messages"]] == [
        m["content"] for m in console.model.requests[-1]["messages"][1:]
    ]


async def test_the_turn_of_a_decision_agent_on_a_dark_phone(console, page):
    await console.start(query_order, agents=desk())
    await page.set_viewport_size(PHONE)
    await page.emulate_media(color_scheme="dark")
    session = await console.client.create_session()
    first = await console.client.run("Where is order 1234567890?", session_id=session)
    await console.client.run("What is the capital of Peru?", session_id=session)
    await console.open(f"/sessions/{session}/trace/{first.turn_id}")

    await expect(row(page, "Action", "Step 1")).to_contain_text(re.compile("query_order · .*%.*Applied"))
    assert (await names(page, "Step 1"))[-2:] == ["Action", "query_order"]
    await expect(row(page, "Reply", "Step 2")).to_contain_text("Order 1234567890 is")
    judged = await details(page, "Action", "Step 1")
    await expect(fact(judged, "Agent version")).to_have_text("v1")
    await expect(judged).to_contain_text('"order": "1234567890"')
    await console.assert_accessible()

    await page.get_by_role("button", name="Next turn").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("Trace of turn 2")
    await expect(fact(await details(page, "Action", "Step 1"), "Applied")).to_have_text(
        "No, the fallback was taken"
    )


async def test_a_question_for_a_yes_and_the_yes_are_marked(console, page):
    agents = desk()
    agents["desk"]["decision"]["actions"]["query_order"]["confirm"] = True
    await console.start(query_order, agents=agents)
    first = await console.client.run("Where is order 1234567890?")
    await console.client.run("yes", session_id=first.session_id)
    await console.open(f"/sessions/{first.session_id}/trace/{first.turn_id}")

    await expect(row(page, "Action", "Step 1")).to_contain_text("Asks for a yes")
    await expect(fact(await details(page, "Action", "Step 1"), "Asked for")).to_contain_text("a yes")
    await page.get_by_role("button", name="Next turn").click()
    await expect(row(page, "Action", "Step 1")).to_contain_text("Confirmed")
    await expect(fact(await details(page, "Action", "Step 1"), "Confirmed")).to_have_text("by the user")


async def test_a_decision_agents_own_requests_to_a_model_are_shown(console, page):
    wording = {"model": "main", "prompt": "Word it warmly."}
    await console.start(query_order, agents=desk(wording=wording))
    console.model.script(http_error(500, "Busy"), say("A warm welcome!"))
    turn = await console.client.run("hello")
    await console.open(f"/sessions/{turn.session_id}/trace/{turn.turn_id}")

    await expect(row(page, "Model main, for wording", "Step 1")).to_contain_text(
        ["Retried", "A warm welcome!"]
    )
    await expect(fact(page, "Retries")).to_have_text("1")
    assert (await names(page, "Step 1"))[-4:] == ["Action", *["Model main, for wording"] * 2, "Reply"]
    seen = (await details(page, "Model main, for wording", "Step 1")).get_by_role(
        "group", name="What the model saw"
    )
    await expect(seen.locator("pre")).to_have_text(
        [m["content"] for m in console.model.requests[-1]["messages"]]
    )
    await console.assert_accessible()


async def test_stops_and_failures_are_traced_as_text_and_read_by_keyboard(console, page):
    await console.start(external_tool("ask_clerk", "Asks a clerk.", {"type": "object"}, read_only=True))
    client = console.client
    console.model.script(say(MARKUP, Gate()), http_error(401, MARKUP), say(call("ask_clerk", {"q": MARKUP})))
    session = await client.create_session()
    turn = (await client.submit(session, MARKUP)).turn_id
    queued = (await client.submit(session, "Later.")).turn_id
    await console.until(session, "assistant/chunk")
    await client.interrupt(session, turn, reason=MARKUP)
    await client.resume(session, turn)
    await console.open(f"/sessions/{session}/trace/{turn}")

    await expect(page.get_by_text("This turn failed.")).to_be_visible()
    await expect(row(page, "Model main", "Step 1")).to_contain_text("Unfinished")
    await client.resume(session, turn)
    await expect(page.get_by_text("Needs a result")).to_be_visible()
    assert await names(page, "Runs") == [
        "Run 1",
        "Stopped",
        "Run 2",
        "Failed",
        "Run 3",
        "Waiting for an answer",
    ]
    # After a day's wait the work is still wide enough to see.
    await page.clock.set_fixed_time(datetime.now(UTC) + timedelta(days=1))
    await expect(fact(page, "Duration")).to_contain_text("24.0 h")
    track = await row(page, "Waiting").locator(".waterfall-track").bounding_box()
    assert (await row(page, "Waiting").locator("i").bounding_box())["width"] < track["width"] / 4
    rows = page.locator(".waterfall-row")
    await rows.first.focus()
    for _ in range(await rows.count()):
        await page.keyboard.press("Enter")
        await page.keyboard.press("ArrowDown")
    await expect(page.locator(".waterfall-details")).to_have_count(await rows.count())
    await expect(page.locator(".model-request")).to_have_count(3)
    await expect(page.get_by_role("group", name="Details of Request")).to_contain_text(MARKUP)
    await expect(page.locator("main img, main b:text('bold')")).to_have_count(0)
    await console.assert_accessible()

    await console.open(f"/sessions/{session}/trace/{queued}")
    await expect(page.get_by_text("This turn has not started.")).to_be_visible()
    await client.cancel(session, queued)
    await expect(row(page, "Request")).to_contain_text("Discarded")
    await console.open(f"/sessions/{session}/trace/turn_none")
    await expect(page.get_by_role("alert")).to_contain_text("turn_none")


def breaks_after_using(prompt, completion):
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return raw(chunk({"content": "Half"}), {**chunk({}), "choices": [], "usage": usage}, drop())


async def test_every_attempt_counts_and_shows_its_own_request_and_error(console, page):
    config = showcase.with_helper_and_fallback(console.model)
    config["models"]["main"] |= {"model": "first-choice", "retries": 1}
    config["models"]["spare"] = config["models"]["spare"] | {"model": "second-choice", "retries": 0}
    console.model.script(
        breaks_after_using(5000, 700), http_error(503, "Main is down"), breaks_after_using(3000, 315)
    )
    await console.start(**config)
    turn = await console.client.run("Go.")
    await console.open(f"/sessions/{turn.session_id}/trace/{turn.turn_id}")

    assert (turn.usage.input_tokens, turn.usage.output_tokens) == (8000, 1015)
    await expect(fact(page, "Tokens")).to_have_text("9,015 8,000 in, 1,015 out")
    await expect(fact(page, "Cost")).to_contain_text(re.compile(r"^9\.0[12]"))
    attempts = row(page, "Model", "Step 1")
    await expect(attempts.locator(".badge")).to_have_text(["Retried", "Fell back", "Failed"])
    for place in range(3):
        await attempts.nth(place).click()
    opened = page.locator(".waterfall-details")
    asked = opened.locator("dt:has-text('Provider') + dd")
    await expect(asked).to_have_text(["first-choice", "first-choice", "second-choice"])
    await expect(fact(opened, "Tokens in")).to_have_text(["5,000", "3,000"])
    await expect(opened.nth(1)).to_contain_text("Main is down")
    await expect(opened.nth(2)).to_contain_text(turn.failure.message, ignore_case=True)
    await expect(opened.nth(2)).not_to_contain_text("Main is down")
    await console.assert_accessible()


async def test_what_a_stopped_attempt_used_is_counted_and_marked_as_an_estimate(console, page):
    console.model.script(say("Half of a long answer", Gate()), say("Whole."))
    await console.start(agent={"budget": {"turn": {"tokens": 100_000}}})
    client = console.client
    session = await client.create_session()
    turn_id = (await client.submit(session, "Go.")).turn_id
    await console.until(session, "assistant/chunk")
    await client.interrupt(session, turn_id)
    await client.resume(session, turn_id)
    usage = (await client.wait(session, turn_id)).usage
    total = usage.input_tokens + usage.output_tokens
    assert usage.estimated and total > USAGE["total_tokens"]

    await console.open(f"/sessions/{session}")
    await expect(page.locator(".turn-mark.ended")).to_contain_text(f"about {total:,} tokens")
    await expect(page.locator(".spending")).to_contain_text(f"about {total:,} of")
    await page.get_by_role("link", name="Trace").click()

    await expect(fact(page, "Tokens")).to_contain_text(re.compile(f"about {total:,} .*partly estimated"))
    await expect(fact(await details(page, "Model main", "Step 1"), "Usage")).to_contain_text("Estimated")
    await expect(fact(await details(page, "Model main", "Step 2"), "Usage")).to_have_count(0)
    await console.assert_accessible()


async def test_an_attempt_names_the_tools_that_were_left_out_of_it(console, page):
    tools = [external_tool(f"t{number}", "Does it.", {"type": "object"}) for number in range(129)]
    too_many = "Invalid 'tools': array too long. Expected an array with maximum length 128"
    refused = http_error(400, {"error": {"message": too_many}})
    console.model.refuse = lambda body: refused if len(body["tools"]) > 128 else None
    console.model.script(say("Hi."))
    await console.start(*tools, agent={"tools": ["t*"]})
    turn = await console.client.run("Go.")
    (omitted,) = console.cli.logged("request/header")[-1].omitted_tools
    await console.open(f"/sessions/{turn.session_id}/trace/{turn.turn_id}")

    attempts = row(page, "Model main", "Step 1")
    await expect(attempts.locator(".badge")).to_have_text(["Retried", "1 tool left out"])
    await attempts.first.click()
    second = (await details(page, "Model main", "Step 1")).last
    await expect(second).to_contain_text(f"The tool {omitted.name} was left out")
    await expect(second).to_contain_text(omitted.reason, ignore_case=True)
    await expect(page.locator(".model-request summary")).to_contain_text(["129 tools", "128 tools"])
    await console.assert_accessible()
