"""Images and typed values in a chat, and the tools of MCP servers."""

import base64
import json
import os
import signal

from playwright.async_api import expect

from tests.console.chat import Chat
from tests.console.test_trace import MARKUP
from tests.support.model_server import call, say
from tests.tools.backends.mcp.harness import Awkward

SVG = b'<svg xmlns="http://www.w3.org/2000/svg" onload="throw 1"/>'
HAND_OVER = """(box, [way, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${way}.png`));
    const Kind = way === "paste" ? ClipboardEvent : DragEvent;
    box.dispatchEvent(new Kind(way, {clipboardData: data, dataTransfer: data, bubbles: true}));
}"""


async def picture(page):
    return await page.screenshot(clip={"x": 0, "y": 0, "width": 200, "height": 120})


def upload(name, content):
    return {"name": name, "mimeType": "image/jpeg", "buffer": content}


async def test_images_typed_requests_and_schemas_are_sent_and_shown(console, page):
    console.model.script(say("A logo."), say('{"total":12345678901234567891,"note":"*a* <b>"}'))
    await console.start(agent={"request_schema": {"type": "object", "required": ["order"]}})
    chat = await Chat.open(console)
    png, picker = await picture(page), page.locator("input[type=file]")

    await picker.set_input_files(upload("drawing.jpg", SVG))
    await expect(chat.alert).to_contain_text("drawing.jpg is not a PNG, JPEG, GIF or WebP image")
    await picker.set_input_files(upload("huge.png", png.ljust(2 * 1024 * 1024 + 1)))
    await expect(chat.alert).to_contain_text("within 2 MiB")
    await picker.set_input_files(upload("misnamed.jpg", png))
    await expect(chat.button("Remove misnamed.jpg")).to_be_visible()
    for way in ("paste", "drop"):
        await chat.box.evaluate(HAND_OVER, [way, list(png)])
        await chat.button(f"Remove {way}.png").click()
    await page.reload()
    await expect(page.get_by_role("radiogroup", name="Send as").locator("label")).to_have_text(
        ["Message", "Later"]
    )
    await console.assert_accessible_anywhere()
    await chat.button("Send").click()
    await expect(chat.answers).to_have_text(["A logo."])
    await expect(chat.inputs.get_by_role("img", name="misnamed.jpg")).to_have_js_property("naturalWidth", 200)
    sent = json.dumps(console.model.requests[0])
    assert sent.count(f"data:image/png;base64,{base64.b64encode(png).decode()}") == 1

    await chat.button("Typed request or answer").click()
    await page.get_by_label("as a typed request").check()
    await page.get_by_label("Answer schema").fill('{"type": "object", "required": ["total"]}')
    for text, fault in (("{order: 1}", "The request is not JSON"), ('{"other": 1}', "order")):
        await chat.box.fill(text)
        await chat.box.press("Enter")
        await expect(chat.alert).to_contain_text(fault)
    await chat.send('{"order": 98765432109876543211}')

    await expect(chat.input("Typed request")).to_contain_text('"order": 98765432109876543211')
    await expect(chat.answers.last).to_contain_text('"total": 12345678901234567891, "note": "*a* <b>"')
    typed = console.cli.logged("inbox/spliced")[-1].accepted
    assert (json.loads(typed.answer_schema)["required"], list(typed.images)) == (["total"], [])
    await console.assert_accessible_anywhere()


async def test_an_agents_servers_are_listed_and_only_plain_images_of_theirs_are_shown(
    console, page, tmp_path
):
    awkward, broken = Awkward(tmp_path / "awkward"), Awkward(tmp_path / "broken")
    broken.plan(exit=3)
    servers = {"a": {"command": awkward.command, "trusted": True}, "b": {"command": broken.command}}
    await console.start(mcp=servers, agent={"tools": ["a__look", "a__gone", "b__*", "write_file"]})
    chat = await Chat.open(console)
    images = {"image/png": await picture(page), "image/svg+xml": SVG}
    content = [
        *(
            {"type": "image", "mimeType": kind, "data": base64.b64encode(data).decode()}
            for kind, data in images.items()
        ),
        {"type": "resource_link", "name": MARKUP, "mimeType": "image/png", "uri": f"{console.url}far.png"},
    ]
    result = {"content": content, "structuredContent": {"found": 3}}
    console.model.script(say(call("a__look", {"result": result})), say("Seen."))
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))

    await chat.send("Look.")
    await chat.until_turn("completed")
    card = chat.card("a__look")
    await card.get_by_role("button").click()

    await expect(card.locator("img")).to_have_js_property("naturalWidth", 200)
    await expect(card.get_by_role("listitem")).to_contain_text(["", "image/svg+xml · not shown", MARKUP])
    await expect(card).to_contain_text('"found": 3')
    await console.assert_accessible_anywhere()
    assert not [url for url in fetched if "far.png" in url]

    await chat.choose("The agent's tools")
    listed = page.get_by_role("list", name="MCP servers").get_by_role("listitem")
    await expect(listed).to_contain_text(["a__gone", "Not connected"])
    tools = page.get_by_role("list", name="Tools").get_by_role("listitem")
    await expect(tools.filter(has_text="a__look")).to_contain_text("MCP server a · read-onlyAllowed")
    await expect(tools.filter(has_text="write_file")).to_contain_text("Built inAsks first")
    await console.assert_accessible_anywhere()


async def test_a_frozen_mcp_server_is_not_shown_as_connected(console, page, tmp_path):
    awkward = Awkward(tmp_path / "awkward")
    await console.start(mcp={"a": {"command": awkward.command}})
    await console.open("/agents")
    status = page.get_by_role("list", name="MCP servers").locator(".badge")
    await expect(status).to_have_text("Connected")
    (pid,) = awkward.pids

    os.kill(pid, signal.SIGSTOP)
    try:
        await page.reload()
        await expect(status).to_have_text("Not answering")
    finally:
        os.kill(pid, signal.SIGCONT)

    await expect(status).to_have_text("Connected")


async def test_an_agents_guard_and_what_it_lends_are_shown(console, page):
    guard = {"tools": ["bash", "write_file"], "allow_above": 0.95}
    boss = {"tools": ["bash", "write_file", "read_file"], "ask": ["write_file"], "lends": ["edit_*"]}
    await console.start(
        agents={
            "boss": boss | {"subagents": ["helper"], "guard": guard | {"mode": "enforce"}},
            "helper": {"tools": ["bash", "edit_file", "list_files"], "guard": guard | {"mode": "shadow"}},
            "plain": {"tools": ["bash"]},
        }
    )
    await console.open("/agents?agent=boss")
    guarding, lending = (page.get_by_role("region", name=name) for name in ("Guard", "Lent tools"))

    def policy(name):
        tools = page.get_by_role("list", name="Tools").get_by_role("listitem")
        return tools.filter(has=page.locator(f"strong code:text-is('{name}')")).locator(".badge")

    await expect(guarding).to_contain_text("EnforcingIt judges calls to bash, write_file")
    await expect(guarding).to_contain_text("at least 95%")
    await expect(lending.locator("code")).to_have_text(["edit_*", "edit_file"])
    await expect(policy("bash")).to_have_text("The guard decides")
    await expect(policy("write_file")).to_have_text("Asks first, unless the guard denies")
    await expect(policy("read_file")).to_have_text("Allowed")
    await console.assert_accessible_anywhere()

    await page.get_by_role("combobox").select_option("helper")
    await expect(guarding).to_contain_text("Shadow")
    await expect(policy("bash")).to_have_text("Asks first")
    await page.get_by_role("combobox").select_option("plain")
    await expect(page.get_by_role("list", name="Tools").get_by_role("listitem")).to_have_count(1)
    await expect(guarding.or_(lending)).to_have_count(0)
