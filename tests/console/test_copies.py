"""Forks, exports and imports."""

from playwright.async_api import expect

from tests.console import showcase
from tests.console.chat import Chat
from tests.support.model_server import call, say


async def test_a_session_is_forked_at_a_turn_and_at_a_step_and_exported_and_imported(console, page, tmp_path):
    console.model.script(say("Looking.", call("find_charges", {"order": "1"})), say("One."), say("Two."))
    await console.start(*showcase.TOOLS)
    chat = await Chat.open(console)
    for text, answer in (("First.", "One."), ("Second.", "Two.")):
        await chat.send(text)
        await expect(chat.progress).to_have_text(f"Turn completed. {answer}")

    await chat.button("Fork after this turn").first.click()
    await chat.dialog.get_by_label("Name").fill("Branch")
    await chat.confirm("Fork")
    await expect(page).to_have_title("Branch · Pilothouse")
    await expect(chat.answers).to_have_text(["Looking.", "One."])
    await chat.standing.get_by_role("link", name="another session").click()
    await expect(chat.answers).to_have_count(3)
    await page.get_by_role("link", name="Trace").first.click()
    await chat.button("Fork after step 1").click()
    await chat.confirm("Fork")
    await chat.until_turn("interrupted")
    await expect(chat.answers).to_have_text(["Looking."])
    await chat.button("Session menu").click()
    await console.assert_accessible_anywhere()
    await page.keyboard.press("Escape")

    await console.open(f"/sessions/{chat.session_id}")
    await expect(chat.answers).to_have_count(3)
    await chat.choose("Export…")
    async with page.expect_download() as download:
        await chat.confirm("Download")
    whole, cut = tmp_path / "whole.jsonl", tmp_path / "cut.jsonl"
    await (await download.value).save_as(whole)
    cut.write_text("".join(whole.read_text().splitlines(keepends=True)[:3]))
    await console.open()
    await chat.button("Import a session").click()
    await chat.dialog.locator("[type=file]").set_input_files(cut)
    await chat.button("Import").click()
    await expect(chat.dialog.get_by_role("alert")).to_contain_text("events")
    await console.assert_accessible_anywhere()
    await chat.dialog.locator("[type=file]").set_input_files(whole)
    await chat.confirm("Import")

    await expect(chat.answers).to_have_text(["Looking.", "One.", "Two."])
    await expect(chat.mark("Copy")).to_contain_text(f"Imported from an export of {chat.session_id}")
    await console.open()
    await expect(page.locator(".session-text .badge")).to_have_text(["Import", "Fork", "Fork"])
    await console.assert_accessible_anywhere()
