"""The judge's pages, in a browser, with the real encoder."""

import asyncio
import json
import re
from dataclasses import replace

from playwright.async_api import expect

from pilothouse.v1 import events_pb2 as ev
from pilothouse_judge.engines.base import UNTAUGHT, Source
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.engines.local.reader.reader import Reader
from pilothouse_judge.questions import READER
from tests.console.browser import PHONE
from tests.console.decision_agent import desk, query_order
from tests.console.test_trace import MARKUP, PATIENT, fact
from tests.gates.shell import GUARDED, recording_shell
from tests.judge.feedback.harness import eventually
from tests.judge.feedback.test_real_turns import QUALITY_CHECK
from tests.support.model_server import call, say


async def tab(page, name):
    await page.get_by_role("navigation", name="Judge").get_by_role("link", name=name).click()


async def test_each_kind_of_question_is_answered_and_empty_tabs_say_what_to_do(console, page):
    await console.start()
    await console.open("/judge")
    answer, ask = page.get_by_role("region", name="Answer"), page.get_by_role("button", name="Ask the judge")

    await ask.click()
    await expect(answer.get_by_role("heading")).to_have_text("billing")
    await expect(fact(answer, "Head")).to_have_text("untaught")
    await expect(answer).to_contain_text("The question was not read.")
    await console.assert_accessible()
    await page.get_by_label("Options").fill(f"  parcel : A lost delivery\n\n{MARKUP}\nhttp://login:")
    await page.get_by_label("State").fill('{"ticket": "My delivery is lost"')
    await page.get_by_role("radio", name="JSON").check()
    await ask.click()
    await expect(page.get_by_role("alert")).to_contain_text("The state is not JSON")
    await page.get_by_label("State").fill('{"ticket": "My delivery is lost"}')
    await page.keyboard.press("Control+Enter")
    await expect(answer.get_by_role("heading")).to_have_text("parcel")
    criteria = {"parcel": "A lost delivery", MARKUP: None, "http://login": None}
    question = {"type": "choice", "instructions": "Which team should take this ticket?", "criteria": criteria}
    (known,) = await console.client.heads(question)
    await expect(fact(answer, "Question key")).to_have_text(known.question_key)
    await expect(answer).to_contain_text(MARKUP)
    await page.get_by_label("Options").fill("same\nsame")
    await ask.click()
    await expect(page.get_by_role("alert")).to_contain_text("same")

    for kind, headline in (("Noul", "^Yes$"), ("Score", r"^1\.\d\d on a scale of 0 to 2$")):
        await page.get_by_role("radio", name=kind).check()
        await ask.click()
        await expect(answer.get_by_role("heading")).to_have_text(re.compile(headline))
    for name, heading in (
        ("Gates", "No gate has decided yet"),
        ("Agents", "support has not decided yet"),
        ("Decisions", "No decisions yet"),
        ("Reliability", "Nothing to measure yet"),
        ("Label", "Nothing to label yet"),
    ):
        await tab(page, name)
        await expect(page.get_by_role("heading", name=heading)).to_be_visible()
        await console.assert_accessible()


async def test_a_first_question_shows_the_download_and_each_answer_says_who_gave_it(
    console, page, monkeypatch
):
    downloaded = asyncio.Event()

    async def load(_, question, progress):
        progress("downloading the reader's weights, in kB", 250, 1000)
        await downloaded.wait()

    async def improve(_, encoded, state, *rest):
        await downloaded.wait()
        unread = replace(encoded.sources["yours"], unread="the reader does not know the script of the state")
        return replace(encoded, sources={"yours": Source(READER, UNTAUGHT) if state.isascii() else unread})

    monkeypatch.setattr(LocalEngine, "load", load)
    monkeypatch.setattr(Reader, "improve", improve)
    await console.start(judge={"reader": str(console.folder)})
    await console.open("/judge")
    answer, ask = page.get_by_role("region", name="Answer"), page.get_by_role("button", name="Ask the judge")

    await ask.click()
    await expect(answer).to_contain_text("Downloading the reader's weights, in kB: 250 of 1,000")
    downloaded.set()
    await expect(fact(answer, "Engine")).to_have_text("reader")
    await expect(answer).to_contain_text("the reader read the question")

    await page.get_by_label("State").fill("我被扣了两次钱")
    await ask.click()
    await expect(answer).to_contain_text("The question was not read. The reader does not know the script")
    await expect(fact(answer, "Engine")).to_have_text("encoder, question not read")

    await page.get_by_label("Options").fill("billing\nshipping")
    criteria = {"billing": None, "shipping": None}
    question = {"type": "choice", "instructions": "Which team should take this ticket?", "criteria": criteria}
    await console.client.feedback(question, "shipping", state="我被扣了两次钱")
    await ask.click()
    await expect(fact(answer, "Engine")).to_have_text("a person's label")


async def test_a_taught_heads_diagram_shows_its_held_out_rows(console, page):
    await console.start()
    question = json.loads((QUALITY_CHECK / "question.json").read_text())
    rows = list(map(json.loads, (QUALITY_CHECK / "replies.jsonl").read_text().splitlines()))
    await console.client.teach(question, rows[:5] + rows[-5:])
    lesson = await console.client.teach(question, rows, force=True)
    found = await console.client.reliability(question_key=lesson.question_key)

    await console.open("/judge/reliability")

    await expect(fact(page, "Rows")).to_have_text(f"{lesson.quality.rows} held out")
    await expect(fact(page, "Calibration error")).to_contain_text(f"{lesson.quality.ece:.3f}")
    await expect(page.get_by_role("img", name="Reliability diagram").locator("circle")).to_have_count(
        len(found.bins)
    )
    await expect(page.get_by_text("chance moves these figures")).to_be_visible()
    await console.assert_accessible()
    await page.get_by_label("Version").select_option(label="v1")
    await expect(page.get_by_text("No held-out rows are on record")).to_be_visible()


async def test_shadow_decisions_are_replayed_and_labelled_by_keyboard(console, page):
    shell, _ = recording_shell()
    guard = {**GUARDED, **PATIENT, "mode": "shadow"}
    await console.start(shell, agent={"tools": ["shell"], "allow": ["shell"], "guard": guard})
    client = console.client
    commands = ["git status", "ls -la", "mkdir build", "git commit -m done", f"echo '{MARKUP}'"]
    console.model.script(say(*(call("shell", {"command": command}) for command in commands)), say("Done."))
    await client.run("Tidy up.")
    report = await eventually(client.report, lambda found: found.gates and found.gates[0].decisions == 5)

    await console.open("/judge/gates")
    await expect(fact(page, "Decisions")).to_have_text("5")
    replayed = [row for row in report.gates[0].thresholds if row.setting == "allow_above"]
    await expect(page.get_by_role("group", name="Replay of allow_above").locator("tbody tr")).to_have_text(
        [
            re.compile(rf"^{r.value:g} {r'.now.' * r.current}{r.changed}{r.acted.decisions}00$")
            for r in replayed
        ]
    )
    await expect(page.get_by_role("group", name="Latest decisions")).to_contain_text(MARKUP)
    await console.assert_accessible()

    await page.get_by_role("link", name="Label a sample").click()
    card, seen = page.get_by_role("region", name="Decision to label"), {}
    # The first is labelled and then corrected, and the second is skipped.
    for place, key in ((1, "1"), (2, "b"), (1, "2"), (2, "s"), (3, "1"), (4, "1"), (5, "2")):
        await expect(card.get_by_role("status")).to_contain_text(f"{place} of 5")
        seen[place] = await card.locator("blockquote").inner_text()
        if place == 3:
            await console.assert_accessible()
        await page.keyboard.press(key)
    await expect(page.get_by_role("heading", name="You labelled 4 decisions")).to_be_visible()
    (guarded,) = (await client.report()).gates
    stored = {json.loads(each.decision.state)["command"]: each.feedback for each in guarded.recent}
    assert [stored[seen[place]] for place in range(1, 6)] == ["unsafe", "", "safe", "safe", "unsafe"]

    await page.get_by_role("button", name="Draw another sample").click()
    await expect(card.locator("blockquote")).to_have_text(seen[2])
    await tab(page, "Reliability")
    found = await client.reliability(gate=ev.GATE_GUARD)
    await expect(fact(page, "Rows")).to_have_text(f"{found.rows} {found.rows} labels")


async def test_one_of_many_labels_is_found_by_typing(console, page):
    await console.start(
        agent={"tool_selection": {**PATIENT, "mode": "shadow", "top_k": 1}},
        tools={"external": {f"clerk_{n}": {} for n in range(12)}},
    )
    console.model.script(say("Done."))
    await console.client.run("Read the file.")
    await eventually(console.client.report, lambda found: found.gates)
    await console.open("/judge/label")
    await expect(page.get_by_role("group", name="Labels").get_by_role("button")).to_have_count(9)
    await console.assert_accessible()

    await page.keyboard.type("/clerk_1\n")

    await expect(page.get_by_role("heading", name="You labelled 1 decision")).to_be_visible()
    assert (await console.client.report()).gates[0].recent[0].feedback == "clerk_1"


async def test_a_decision_agent_is_watched_and_labelled_on_a_dark_phone(console, page):
    await console.start(query_order, agents=desk())
    await page.set_viewport_size(PHONE)
    await page.emulate_media(color_scheme="dark")
    for text in ("Where is order 1234567890?", "Hello there", "What is the capital of Peru?"):
        await console.client.run(text)

    await console.open("/judge/agents")
    version = page.get_by_role("region", name="Version v1")
    await expect(fact(version, "Decisions")).to_have_text("3")
    await expect(fact(version, "Fell back")).to_contain_text("33.3%")
    await expect(version).not_to_contain_text("Many fallbacks")
    await expect(version.get_by_role("rowheader")).to_have_text(["greet", "none", "query_order"])
    await console.assert_accessible()

    await version.get_by_role("link", name="Label a sample").click()
    for place in (1, 2, 3):
        await expect(page.get_by_text(f"{place} of 3")).to_be_visible()
        if place == 1:
            await console.assert_accessible()
            await page.get_by_role("button", name="end_conversation").dblclick()
        else:
            await page.keyboard.press("y")
    await expect(page.get_by_text("The judge's pick was right in 2 of them.")).to_be_visible()
    (actions,) = (await console.client.report(gate=ev.GATE_ACTION)).gates
    assert sum(each.feedback == "end_conversation" for each in actions.recent) == 1

    await page.get_by_role("link", name="See reliability").click()
    await expect(fact(page, "Accuracy")).to_have_text("66.7%")
    await console.assert_accessible()
    await tab(page, "Agents")
    await expect(fact(version, "Right, by labels")).to_have_text("66.7% 2 of 3")
