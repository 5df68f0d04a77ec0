import re
from contextlib import aclosing

from playwright.async_api import expect

from pilothouse import AsyncClient
from pilothouse._common.identity import Role
from pilothouse._server.auth.key_store import KeyStore
from pilothouse._server.auth.rules import rule_of
from pilothouse.v1 import schedules_pb2
from tests.console.chat import Chat
from tests.console.test_callers import sign_in
from tests.support.model_server import Gate, say

# It is due on a leap day, so that no test sees it fire by itself.
RARELY = "0 9 29 2 *"


async def test_a_schedule_is_made_run_edited_paused_and_deleted(console, page):
    gate = Gate()
    console.model.script(say(gate, "All is well."))
    await console.start()
    await console.open()
    chat, main = Chat(page, ""), page.get_by_role("main")
    firings = page.get_by_role("list", name="Firings").get_by_role("listitem")
    await page.get_by_role("link", name="Schedules").click()
    await expect(main).to_contain_text("No schedules yet")

    await chat.button("New schedule").click()
    fields = {"Name": "digest", "Cron": "0 25 * * *", "Time zone": "Asia/Tokyo", "Text": "<b>Report</b>."}
    for label, value in (fields | {"User": "ann", "Metadata": "kind=digest"}).items():
        await (
            chat.dialog.locator(".field", has_text=re.compile(f"^{label}"))
            .locator("input, textarea")
            .fill(value)
        )
    await chat.button("Create schedule").click()
    await expect(chat.dialog.get_by_role("alert")).to_contain_text("hour")
    await console.assert_accessible_anywhere()
    await chat.dialog.get_by_label("Cron").fill(RARELY)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("heading", level=1)).to_have_text("digest")
    await expect(page.get_by_role("list", name="Next times").get_by_role("listitem")).to_have_count(5)
    made = await console.client.get_schedule("digest")
    assert (made.time_zone, made.text, made.user) == ("Asia/Tokyo", "<b>Report</b>.", "ann")

    await chat.button("Run now").press("Enter")
    await expect(page.get_by_role("link", name="Open its session")).to_be_visible()
    await expect(firings).to_contain_text(["Running"])
    await chat.button("Run now").press("Enter")
    await expect(chat.alert).to_contain_text("does not overlap")
    gate.open()
    await expect(firings).to_contain_text(["Completed"])
    await console.assert_accessible_anywhere()
    await firings.get_by_role("link", name="Session").click()
    sent = page.get_by_role("article", name="Schedule")
    await expect(sent).to_contain_text("<b>Report</b>.")
    await expect(chat.answers).to_have_text(["All is well."])
    await expect(page.locator(".bubble")).to_have_count(0)
    await expect(chat.standing).to_contain_text("kind=digest")
    await console.assert_accessible_anywhere()
    await page.get_by_role("link", name="Trace").click()
    await page.get_by_role("button", name="Schedule digest").click()
    await main.get_by_role("link", name="digest").click()

    await chat.button("Edit…").click()
    await console.client.update_schedule("digest", text="Someone else's text.")
    await chat.dialog.get_by_label("While its last turn").select_option("allow")
    await chat.confirm("Save")
    settings = page.get_by_role("region", name="Settings")
    await expect(settings).to_contain_text("Fire anyway")
    await expect(settings).to_contain_text("Someone else's text.")

    await page.get_by_role("link", name="All schedules").click()
    listed = page.get_by_role("list", name="Schedules")
    await expect(listed).to_contain_text("Completed")
    await chat.button("Pause").click()
    await expect(listed).to_contain_text("Paused")
    await expect(listed).not_to_contain_text("Next:")
    await chat.button("Resume").click()
    await expect(listed).to_contain_text("Next:")
    await console.assert_accessible_anywhere()

    await listed.get_by_role("link", name="digest").click()
    await chat.button("Delete…").click()
    await chat.confirm("Delete")
    await expect(main).to_contain_text("No schedules yet")
    await page.go_back()
    await expect(main).to_contain_text("There is no such schedule")


async def test_each_role_is_offered_what_it_may_do_and_nobody_edits_the_configs_schedule(console, page):
    declared = {"cron": RARELY, "text": "Tidy up.", "tenant": "acme"}
    await console.start(access={"multi_tenant": True}, schedules={"declared": declared})
    async with aclosing(KeyStore(console.cli.data.key_database)) as store:
        keys = {role: (await store.create(role.label, "acme", role))[1] for role in Role}
    async with AsyncClient(console.listening.address, keys[Role.ADMIN]) as client:
        await client.create_schedule("made", RARELY, "Report.")
    rpcs = schedules_pb2.DESCRIPTOR.services_by_name["ScheduleService"].methods_by_name
    controls = {"Run now": "Run", "Pause": "Pause", "Edit…": "Update", "Delete…": "Delete"}
    chat = Chat(page, "")

    async def assert_offered(name, verb, role):
        await expect(chat.button(name)).to_have_count(int(role >= rule_of(rpcs[f"{verb}Schedule"]).role))

    for role, key in keys.items():
        await page.goto(f"{console.url}#/schedules")
        await sign_in(page, key, role.label)
        listed = page.get_by_role("list", name="Schedules")
        await expect(listed.locator(".badge")).to_have_text(["From the config"])
        await assert_offered("New schedule", "Create", role)
        await listed.get_by_role("link", name="made").click()
        await expect(page.get_by_role("region", name="Settings")).to_be_visible()
        for name, verb in controls.items():
            await assert_offered(name, verb, role)
        if role == Role.ADMIN:
            await page.goto(f"{console.url}#/schedules/declared")
            await expect(page.get_by_role("main")).to_contain_text("edit [schedules.declared] in the config")
            await expect(page.locator(".schedule-controls button")).to_have_text(["Run now", "Pause"])
            await console.assert_accessible()
        await chat.button("Sign out").click()
