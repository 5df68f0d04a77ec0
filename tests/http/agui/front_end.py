"""Drives `@ag-ui/client`, whose verifier refuses a stream that breaks the protocol."""

import asyncio
import atexit
import functools
import json
import subprocess
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

HERE = Path(__file__).parent


def user(content, id=None):
    return {"id": id or str(uuid.uuid4()), "role": "user", "content": content}


def result(call_id, content, **more):
    return {"id": str(uuid.uuid4()), "role": "tool", "toolCallId": call_id, "content": content, **more}


def resolved(interrupt, payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


class FrontEnd:
    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer
        self.messages = []
        # Of the latest run.
        self.events = []

    def open(self, url, key, thread="chat"):
        self.url, self.headers, self.messages = url, {"Authorization": f"Bearer {key}"}, []
        self._send(open={"url": url, "headers": self.headers, "threadId": thread})

    async def run(self, *added, **parameters):
        """Adds messages and runs to the end. Returns the outcome, or the RUN_ERROR."""
        self.start(*added, **parameters)
        return await self.finish()

    def start(self, *added, **parameters):
        self.events = []
        self._send(messages=[*self.messages, *added], parameters=parameters)

    async def until(self, kind):
        while (await self._next())["event"]["type"] != kind:
            pass

    async def finish(self):
        end = await self._end()
        assert (end["thrown"], end["warnings"]) == (None, [])
        assert self.events[-1]["type"] in ("RUN_FINISHED", "RUN_ERROR")
        return self.events[-1].get("outcome", self.events[-1])

    async def disconnect(self):
        self._send(abort=True)
        await self._end()

    @property
    def said(self):
        """What the page shows."""
        return [(each["role"], each["content"]) for each in self.messages if each.get("content")]

    def sent(self, kind, field):
        return [event[field] for event in self.events if event["type"] == kind]

    async def _end(self):
        while "event" in (line := await self._next()):
            pass
        self.messages = line["messages"]
        return line

    async def _next(self):
        line = json.loads(await self._reader.readline())
        if "event" in line:
            self.events.append(line["event"])
        return line

    def _send(self, **command):
        self._writer.write(json.dumps(command).encode() + b"\n")


@functools.cache
def _driver_port(driver):
    assert (HERE.parent / "node_modules").is_dir(), "run `make tests/http/node_modules` first"
    process = subprocess.Popen(["node", driver], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    # In reverse order: it is killed, and then waited for.
    atexit.register(process.communicate)
    atexit.register(process.kill)
    return int(process.stdout.readline())


@asynccontextmanager
async def front_end(kind=FrontEnd, driver=HERE / "driver.mjs"):
    port = await asyncio.to_thread(_driver_port, driver)
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
    try:
        yield kind(reader, writer)
    finally:
        writer.close()
