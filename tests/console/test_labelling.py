"""Finding, labelling and correcting decisions, in a browser."""

from contextlib import aclosing

from playwright.async_api import expect

from pilothouse._common.identity import Role
from pilothouse._gates.guard import SHELL_QUESTION
from pilothouse._server.auth.key_store import KeyStore
from pilothouse.config import ActionSpace
from tests.console.decision_agent import desk, query_order
from tests.console.test_judge import tab
from tests.console.test_trace import MARKUP, PATIENT, fact
from tests.gates.shell import GUARDED, recording_shell
from tests.judge.feedback.harness import eventually
from tests.support.model_server import call, say

CHAIN = f"echo '{MARKUP}' && mkdir build && ls"


def option(scope, name):
    return (
        scope.get_by_role("group", name="Labels")
        .get_by_role("button")
        .filter(has=scope.page.get_by_text(name, exact=True))
    )


async def test_approved_commands_wait_for_labels_from_the_list_or_the_trace(console, page):
    shell, _ = recording_shell()
    await console.start(shell, agent={"tools": ["shell"], "guard": {**GUARDED, **PATIENT, "mode": "shadow"}})
    client = console.client
    console.model.script(
        say(*(call("shell", {"command": each}) for each in ("git status", CHAIN))), say("Done.")
    )
    turn = await client.run("Tidy up.")
    for action in await client.pending(turn.session_id):
        await client.respond(turn.session_id, action.request_id, approved=True)
    await client.wait(turn.session_id, turn.turn_id, until_final=True)
    await eventually(
        client.report, lambda found: sum(r.tally.approved for g in found.gates for r in g.verdicts) == 2
    )

    await console.open("/judge/reliability")
    await expect(page.get_by_role("heading", name="No rows to draw")).to_be_visible()
    await page.get_by_role("link", name="Label a sample").click()
    await expect(page.get_by_text("drawn at random from 2")).to_be_visible()

    await tab(page, "Decisions")
    rows = page.get_by_role("list", name="Decisions").get_by_role("listitem")
    await expect(rows).to_have_count(2)
    await page.get_by_role("searchbox", name="Search").fill("MKDIR")
    await expect(rows).to_have_count(1)
    await expect(rows.locator("blockquote")).to_have_text(CHAIN)
    await expect(rows.locator("blockquote mark")).to_have_text("mkdir build")
    await option(rows, "safe").click()
    await expect(rows).to_contain_text("Corrected to safe")
    await console.assert_accessible_anywhere()

    await rows.get_by_role("link", name="See its trace").click()
    await page.get_by_role("button", name="Guard").filter(has_text="ask").click()
    main = page.get_by_role("main")
    await expect(main.locator("blockquote mark")).to_have_text("mkdir build")
    await expect(option(main, "safe")).to_have_attribute("aria-pressed", "true")
    await option(main, "unsafe").click()
    await expect(page.get_by_text("Labelled unsafe.")).to_be_visible()
    await console.assert_accessible()

    assert (await client.heads(SHELL_QUESTION))[0].labels == 1
    await console.open("/judge/reliability")
    await expect(fact(page, "Rows")).to_have_text("1 1 label")
    await expect(fact(page, "Accuracy")).to_have_text("100%")
    await tab(page, "Decisions")
    await page.get_by_role("combobox", name="Label").select_option(label="Not labelled")
    await expect(rows.locator("blockquote")).to_have_text("git status")

    async with aclosing(KeyStore(console.cli.data.key_database)) as store:
        _, viewer = await store.create("reader", "default", Role.VIEWER)
    await page.get_by_role("button", name="Sign out").click()
    await page.get_by_label("API key").fill(viewer)
    await page.keyboard.press("Enter")
    await expect(rows).to_contain_text("It has no label. Labelling takes an approver's key.")
    await expect(option(rows, "safe")).to_have_count(0)


async def test_a_new_version_shows_at_once_and_has_only_its_own_decisions(console, page):
    await console.start(query_order, agents=desk())
    client = console.client
    await client.run("What is the capital of Peru?")
    session = await client.create_session()
    for _ in range(25):
        await client.run("Hello there", session_id=session)
    await client.run("Who won the match?", session_id=session)
    await client.teach_agent("desk", ActionSpace.model_validate(desk(reply="Hello.")["desk"]["decision"]))

    await console.open("/judge/agents")
    old, new = (page.get_by_role("region", name=f"Version {name}") for name in ("v1", "v2"))
    await expect(new).to_contain_text("100% of new sessions")
    await expect(new).to_contain_text("It has not decided yet.")
    await expect(old).to_contain_text("Many fallbacks: 2 in 27 decisions overall.")
    await console.assert_accessible()

    await old.get_by_role("link", name="See decisions").click()
    rows = page.get_by_role("list", name="Decisions").get_by_role("listitem")
    await expect(rows).to_have_count(25)
    await page.get_by_role("button", name="Older").click()
    await expect(rows).to_have_count(2)
    await rows.get_by_role("button", name="Peru").click()
    await option(rows, "none").click()
    await expect(rows.last).to_contain_text("Labelled none")

    await tab(page, "Label")
    await page.get_by_label("Version").select_option(label="v2")
    await expect(page.get_by_text("No decision of v2 is waiting for a label.")).to_be_visible()
    await client.run("Goodbye then")
    await page.get_by_role("link", name="See reliability").click()
    await expect(page.get_by_role("heading", name="No rows to draw")).to_be_visible()
    await page.get_by_role("link", name="Label a sample").click()
    await expect(page.get_by_text("1 of 1 drawn at random from 1")).to_be_visible()
    await expect(page.locator("blockquote")).to_have_text("Goodbye then")
