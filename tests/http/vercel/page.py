"""Drives the AI SDK's chat class, which refuses a stream that breaks the protocol."""

import json
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import pytest

DRIVER = Path(__file__).parent / "driver.mjs"
BOTH = pytest.mark.parametrize("sdk", ["ai", "ai-7"])


class Page:
    version = "ai-7"

    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer
        self.messages = []

    def open(self, url, key, id="chat", query="", messages=(), outputs=None, only_last=False, **body):
        """`outputs` are those of the tools that the page runs by itself."""
        self.url, self.id, self.messages = url, id, list(messages)
        self.headers = {"Authorization": f"Bearer {key}"}
        self._options = {
            "version": self.version,
            "api": url + query,
            "id": id,
            "headers": self.headers,
            "body": body,
            "outputs": outputs or {},
            "onlyLast": only_last,
        }
        self.change()

    def change(self, messages=None):
        """Opens the page again, with these messages or those that it had."""
        self.messages = self.messages if messages is None else messages
        self._write(open=self._options | {"messages": self.messages})

    async def request(self, verb, path):
        async with httpx.AsyncClient(headers=self.headers, timeout=None) as http:
            return await http.request(verb, f"{self.url}/{quote(self.id, safe='')}/{path}")

    async def reload(self):
        """Starts again from the server's messages, which must pass the SDK's own validation."""
        self._write(validate=(await self.request("GET", "messages")).raise_for_status().json())
        await self.finish()
        self.change()

    async def send(self, text, **more):
        return await self.act("sendMessage", {"text": text, **more})

    async def answer(self, part, approved, **more):
        return await self.act(
            "addToolApprovalResponse", {"id": part["approval"]["id"], "approved": approved, **more}
        )

    async def poll(self):
        cursor = self.messages[-1]["metadata"]["cursor"]
        return await self.act("resumeStream", {"headers": {"Last-Event-ID": str(cursor)}})

    async def act(self, method, *args):
        """Returns when the chat is at rest. It must not be in error."""
        self.start(method, *args)
        done = await self.finish()
        assert done.error is None, done.error
        return done

    async def fail(self, method, *args):
        self.start(method, *args)
        done = await self.finish()
        assert done.status == "error"
        return done.error

    def start(self, method, *args):
        self._write(method=method, args=args)

    async def until(self, text):
        while ("assistant", text) not in self.said:
            assert await self._next() is None, "the stream ended first"

    async def finish(self):
        while (done := await self._next()) is None:
            pass
        assert "thrown" not in done, done["thrown"]
        return SimpleNamespace(**{"error": None, "finishReason": None, **done})

    async def disconnect(self):
        self._write(abort=True)
        await self.finish()

    @property
    def said(self):
        return [
            (each["role"], "".join(part["text"] for part in each["parts"] if part["type"] == "text"))
            for each in self.messages
        ]

    @property
    def texts(self):
        return [text for _, text in self.said]

    @property
    def metadata(self):
        return self.messages[-1]["metadata"]

    def parts(self, prefix, at=-1):
        return [part for part in self.messages[at]["parts"] if part["type"].startswith(prefix)]

    @property
    def states(self):
        return [part["state"] for part in self.parts("tool-")]

    @property
    def shown(self):
        """All that a page would draw."""
        drawn = ("type", "text", "state", "input", "output", "errorText", "data", "url")
        return [
            (each["id"], [{key: part[key] for key in drawn if key in part} for part in each["parts"]])
            for each in self.messages
        ]

    async def _next(self):
        line = json.loads(await self._reader.readline())
        self.messages = line["messages"]
        return line.get("done")

    def _write(self, **command):
        self._writer.write(json.dumps(command).encode() + b"\n")
