"""The routes over plain HTTP, and the guide's programs."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import replace

import httpx
import pytest

from pilothouse import Config
from pilothouse._launcher.hosting import Host, Ports
from tests.http.rest.harness import send
from tests.http.vercel.page import DRIVER
from tests.support.model_server import Gate, call, say
from tests.support.rig import KEYS
from tests.support.user_code import documented


@pytest.fixture
async def http():
    async with httpx.AsyncClient(headers=bearer(KEYS.user), timeout=None) as client:
        yield client


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def message(text="Hi.", role="user", **changes):
    return {"id": "m", "role": role, "parts": [{"type": "text", "text": text}], **changes}


def body(**changes):
    return {"id": "chat", "messages": [message()], **changes}


def text_in(response):
    *lines, last = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    assert last == "[DONE]"
    return "".join(json.loads(line).get("delta", "") for line in lines)


async def test_a_bad_request_is_an_http_error_that_names_its_cause(rig, api, http):
    session = await rig.start()
    answer = message(role="assistant", metadata={"sessionId": session, "turnId": "x", "inputSeq": "²"})
    for changes, status, cause in [
        ({"id": ""}, 400, "(id:"),
        ({"id": "x" * 201}, 400, "at most 200"),
        ({"messages": []}, 400, "(messages:"),
        ({"messages": [{"id": "m", "role": "user", "content": "Hi."}]}, 400, "messages.0.parts"),
        ({"messages": [message(" ")]}, 400, "blank"),
        ({"trigger": "other"}, 400, "(trigger:"),
        ({"tools": [{"description": "No name."}]}, 400, "(tools:"),
        ({"tools": {"a b": {}}}, 400, "cannot name a tool"),
        ({"id": "new", "messages": [answer]}, 404, "there is no chat"),
        ({"messages": [answer]}, 400, "neither the user's nor an answer"),
        ({"id": session, "messages": [answer]}, 404, "UNKNOWN_TURN"),
    ]:
        response = await http.post(api, json=body(**changes))
        assert (response.status_code, cause in response.text) == (status, True), response.text
    assert "UNKNOWN_AGENT" in (await http.post(f"{api}?agent=nobody", json=body(id="new"))).text
    assert "resetStep is neither" in (await http.post(f"{api}?resetStep=1", json=body())).text
    for cursor in ("x", "-1", str(2**32)):
        response = await http.get(f"{api}/chat/stream", headers={"last-event-id": cursor})
        assert "not a cursor" in response.text
    assert rig.model.requests == []


async def test_requests_at_once_make_one_turn_and_all_get_its_answer(rig, api, http):
    await rig.start()
    gate = Gate()
    rig.model.script(say("Hello."), say("Edited."), say(gate, "Again."))

    for text, answer in (("Hi.", "Hello."), ("Ho.", "Edited.")):
        sent = body(messages=[message(text)], system="Be kind.")
        responses = await asyncio.gather(*(http.post(api, json=sent) for _ in range(4)))
        assert [text_in(each) for each in responses] == [answer] * 4
    again = http.build_request("POST", api, json=sent | {"trigger": "regenerate-message"})
    responses = await asyncio.gather(*(http.send(again, stream=True) for _ in range(4)))
    gate.open()
    await asyncio.gather(*(each.aread() for each in responses))

    assert [text_in(each) for each in responses] == ["Again."] * 4
    assert responses[0].headers["x-vercel-ai-ui-message-stream"] == "v1"
    assert len(rig.model.requests) == 3


async def test_a_user_cannot_reach_another_users_chat(rig, api, http):
    await rig.start(send)
    rig.model.script(say("Private.", call("send", {"label": "x"})))
    ada, bob = [bearer(await rig.client.user_token(name)) for name in ("ada", "bob")]
    await http.post(api, json=body(), headers=ada)
    hers = (await http.get(f"{api}/chat/messages", headers=ada)).json()
    session = hers[-1]["metadata"]["sessionId"]

    for chat in ("chat", session):
        assert (await http.get(f"{api}/{chat}/messages", headers=bob)).json() == []
        assert (await http.get(f"{api}/{chat}/stream", headers=bob)).status_code == 204
        assert (await http.post(f"{api}/{chat}/stop", headers=bob)).status_code == 204
        assert (await http.post(api, json=body(id=chat, messages=hers), headers=bob)).status_code == 404
    assert (await http.post(api, json=body(id=session), headers=bob)).status_code == 404

    assert (await http.get(f"{api}/chat/messages", headers=ada)).json() == hers
    assert "Private." in str(hers)


async def test_a_page_on_an_allowed_origin_may_call_each_route(rig, http):
    await rig.start()
    rig.model.script(say("Hello."))
    origin = {"origin": "https://shop.example"}
    async with AsyncExitStack() as stack:
        host = Host(stack, KEYS, Ports(http=0))
        host.listening = replace(host.listening, address=f"127.0.0.1:{rig.ports['session']}")
        await host.open([], gateway=Config(http={"allowed_origins": [origin["origin"]]}))
        api = f"http://{host.listening.http_address}/api/v1/ai-sdk"

        for verb, path in [
            ("POST", ""),
            ("GET", "/chat/stream"),
            ("GET", "/chat/messages"),
            ("POST", "/chat/stop"),
        ]:
            asked = {
                "access-control-request-method": verb,
                "access-control-request-headers": "authorization,last-event-id",
            }
            for response in (
                await http.options(api + path, headers=origin | asked),
                await http.request(verb, api + path, json=None if path else body(), headers=origin),
            ):
                assert response.raise_for_status().headers["access-control-allow-origin"] == origin["origin"]


# What `useChat` does with the options, and a user who stops the second answer.
USE_CHAT = """
import { AbstractChat } from "ai";
const agent = await connect(API, "first", () => process.env.PILOTHOUSE_API_KEY, {});
let isStopping;
const state = {
  messages: agent.options.messages,
  status: "ready",
  snapshot: (value) => structuredClone(value),
  pushMessage: (message) => state.messages.push(message),
  replaceMessage(at, message) {
    state.messages[at] = message;
    if (message.parts.at(-1)?.text === "Once upon") isStopping ??= agent.stop(chat);
  },
};
const chat = new (class extends AbstractChat {})({ ...agent.options, state });
await chat.resumeStream();
await chat.sendMessage({ text: "A story." });
// As if the connection had been lost before the stop.
state.status = "error";
const { metadata } = state.messages.at(-1);
Object.assign(metadata, { status: "running", cursor: metadata.inputSeq - 1 });
await agent.poll(chat);
console.log(chat.status, chat.messages.map((each) => each.metadata?.status ?? each.role).join());
"""


async def test_the_programs_in_the_guide(rig, api):
    await rig.start()
    rig.model.script(say("Hello."), say("Once upon", Gate()))

    async def printed_by(source):
        head = f"process.env.PILOTHOUSE_API_KEY = {KEYS.user!r}; const API = {api!r};\n"
        node = await asyncio.create_subprocess_exec(
            "node",
            "--input-type=module",
            "-e",
            head + source,
            cwd=DRIVER.parent,
            stdout=asyncio.subprocess.PIPE,
        )
        return (await node.communicate())[0].decode()

    ask = documented("guides/vercel.md", "js", "ask.mjs").replace(
        '"http://127.0.0.1:7480/api/v1/ai-sdk"', "API"
    )
    assert await printed_by(ask) == "Hello.\n"
    page = documented("guides/vercel.md", "js", "agent.js") + USE_CHAT
    assert await printed_by(page) == "ready user,completed,user,stopped\n"
