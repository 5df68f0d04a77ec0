import json

from playwright.async_api import expect

from pilothouse import tool
from pilothouse.replay import replay_async
from tests.support.model_server import call, say

MARKUP = "<img src=x onerror=alert(1)>"


@tool
def refund(order: str, euros: int) -> str:
    """Pays money back."""
    return f"Refunded {euros}."


def refunding(euros):
    return say(call("refund", {"order": "A-17", "euros": euros}))


async def test_a_replay_is_shown_beside_its_record(console, page):
    await console.start(refund, agent={"allow": ["refund"]})
    client, model = console.client, console.model
    model.script(refunding(20), say("I refunded 20 euros."), say("It takes three days."), say("Hi."))
    changed = (await client.run("My kettle broke.")).session_id
    await client.run(f"How long? {MARKUP}", session_id=changed)
    same = (await client.run("Hello.")).session_id
    recorded = len(model.requests)
    model.script(refunding(30), say(f"It takes five days. {MARKUP}"), say("Hi."))
    report = await replay_async(
        [changed, same], console.cli.config_file, client=client, tools=[refund], concurrency=1, name="Kinder"
    )
    # No log has a replay's requests.
    del model.requests[recorded:]
    sessions = page.get_by_role("list", name="Replayed sessions").get_by_role("listitem")
    first, second = (page.get_by_role("region", name=f"Turn {number}") for number in (1, 2))

    async def compare():
        await expect(sessions).to_contain_text(["My kettle broke.Changed", "Hello.Same"])
        await page.get_by_role("link", name="My kettle broke.").click()
        await expect(first.locator("td:first-child del")).to_have_text(["20"])
        await expect(first.locator("td:last-child ins")).to_have_text(["30"])
        await expect(first).to_contain_text("Other arguments, no recorded result")
        await expect(second.get_by_role("cell")).to_contain_text(["three days.", f"five days. {MARKUP}"])

    await console.open()
    await page.get_by_role("link", name="Replays").click()
    await page.get_by_role("link", name="Kinder").click()
    await expect(sessions).to_have_count(2)
    await console.assert_accessible_anywhere()
    await compare()
    old, new = [await cell.bounding_box() for cell in await second.get_by_role("cell").all()]
    assert old["y"] == new["y"] and old["x"] < new["x"]
    await console.assert_accessible_anywhere()

    await page.get_by_role("link", name="Back to the replay").click()
    await page.get_by_role("radio", name="Same (1)").check()
    await expect(sessions).to_have_count(1)
    await page.get_by_role("button", name="Delete this report").click()
    await page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    await expect(page.get_by_text("No replays yet")).to_be_visible()

    # As from CI, which keeps the output of --json.
    file = console.folder / "report.json"
    file.write_text("[]")
    await page.locator("input[type=file]").set_input_files(file)
    await expect(page.get_by_text("report.json is not the report of a replay.")).to_be_visible()
    file.write_text(json.dumps(report.to_json()))
    await page.locator("input[type=file]").set_input_files(file)
    await expect(page.get_by_text("1 of 2 sessions changed (50%)")).to_be_visible()
    await compare()
