"""An OpenAI-style model server that follows the scripts, and fails when it is told to."""

import asyncio
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from chaos.records import TYPED, Outage, Records, digest, now_ms
from chaos.scenario import Script
from tests.support.model_rules import assert_valid_request

Failing = Literal["500", "429", "truncated"]

# In tokens. A longer request is refused. Half of it must hold the tools' schemas and a turn's request.
WINDOW = 1800
_BYTES_PER_TOKEN = 3
_INTERVENTION_SECONDS = 10
_SUMMARY_SECONDS = 0.2
_CALL_LABEL = re.compile(r"(\w+)\.(\d+)\.\d+")


class Provider:
    def __init__(self, scripts: Mapping[str, Script], records: Records) -> None:
        """`scripts` is by label, and grows as turns are submitted."""
        self._scripts = scripts
        self._records = records
        self.failing: Failing | None = None
        self.failures = 0
        self.answers = 0
        # While it is set, every request is refused and noted there.
        self.outage: Outage | None = None
        self.lock = asyncio.Lock()

    async def listen(self) -> asyncio.Server:
        return await asyncio.start_server(self._serve, "127.0.0.1", 0)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"POST "):
                [length] = re.findall(rb"(?i)content-length: (\d+)", head)
                await self._answer(json.loads(await reader.readexactly(int(length))), reader, writer)
            else:
                writer.write(_error("404 Not Found", "no such path"))
            await writer.drain()
        writer.close()

    async def _answer(
        self, request: dict[str, Any], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        def send(delta: dict[str, object], finish_reason: str | None = None) -> None:
            chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
            writer.write(f"data: {json.dumps(chunk)}\n\n".encode())

        if refusal := self._refusal(request):
            writer.write(refusal)
            return
        writer.write(_head("200", "text/event-stream"))
        if request["model"] == TYPED:
            send({"role": "assistant", "content": self._place(request["messages"])[0].answer}, "stop")
            return
        if not request.get("tools"):
            await asyncio.sleep(_SUMMARY_SECONDS)
            send({"role": "assistant", "content": _summary(request["messages"][-1]["content"])}, "stop")
            return
        script, step, heard = self._place(request["messages"])
        send({"role": "assistant", "content": f"On {script.label}. "})
        await asyncio.sleep(script.seconds)
        if script.intervention and script.intervenes_after is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(script.intervened.wait(), _INTERVENTION_SECONDS)
        if step >= len(script.steps) and not script.finishes:
            await reader.read()
            return
        if self.failing or self.outage:
            self.failures += 1
            return
        send({"content": f"Heard {' '.join(heard)}"})
        tools = script.steps[step] if step < len(script.steps) else []
        for index, name in enumerate(tools):
            function = {"name": name, "arguments": json.dumps(script.arguments(step, index))}
            send(
                {
                    "tool_calls": [
                        {"index": index, "id": f"c{index}", "type": "function", "function": function}
                    ]
                }
            )
        send({}, "tool_calls" if tools else "stop")
        writer.write(b"data: [DONE]\n\n")
        self.answers += 1

    def _refusal(self, request: dict[str, Any]) -> bytes | None:
        self._records.requests[digest(request)] += 1
        try:
            assert_valid_request(request)
        except AssertionError as fault:
            self._records.invalid_requests.append(str(fault))
            return _error("400", str(fault))
        if self.failing in ("500", "429"):
            self.failures += 1
            return _error(self.failing, "Not now.")
        if self.outage:
            status = ("429", "503")[len(self.outage.refused) % 2]
            self.outage.refused.append((now_ms(), status))
            return _error(status, "Not now.")
        if request["model"] != TYPED and (tokens := len(json.dumps(request)) // _BYTES_PER_TOKEN) > WINDOW:
            limit = f"This model's maximum context length is {WINDOW} tokens."
            return _error("400", f"{limit} You sent {tokens} tokens.", "context_length_exceeded")
        return None

    def _place(self, messages: list[dict[str, Any]]) -> tuple[Script, int, list[str]]:
        """The latest request's script, how many of its steps the history has, and the inputs since."""
        heard: list[str] = []
        for message in reversed(messages):
            if message["role"] == "user":
                for label in reversed(re.findall(r"<([\w.]+)>", str(message["content"]))):
                    heard.insert(0, f"<{label}>")
                    if label in self._scripts:
                        # Not counted from the messages, since a summary may stand for some steps.
                        made = _CALL_LABEL.findall(json.dumps(messages))
                        steps = max((int(step) + 1 for owner, step in made if owner == label), default=0)
                        return self._scripts[label], steps, heard
        raise ValueError(f"the model was sent no request: {messages}")


def _summary(record: str) -> str:
    """All that a script needs is its last call. A child's task names a call of its parent too."""
    latest = {found[1]: found[0] for found in _CALL_LABEL.finditer(record)}
    return f"Got as far as {' and '.join(list(latest.values())[-2:]) or 'the start'}"


def _error(status: str, message: str, code: str | None = None) -> bytes:
    return (
        _head(status, "application/json") + json.dumps({"error": {"message": message, "code": code}}).encode()
    )


def _head(status: str, content_type: str) -> bytes:
    return f"HTTP/1.1 {status} -\r\nContent-Type: {content_type}\r\nConnection: close\r\n\r\n".encode()
