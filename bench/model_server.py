"""The reference turn's model behind OpenAI's chat protocol: `http` answers at once, `paused` slowly."""

import asyncio
import json
import secrets
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from bench.workload import MESSAGE_BYTES, Reply, model_reply

FIRST_TOKEN_SECONDS = 0.5
WRITING_SECONDS = 1.0
_PIECES = 20
_USAGE = {"prompt_tokens": 750, "completion_tokens": 250, "total_tokens": 1000}
_HEAD = {"id": "chatcmpl-1", "created": 1, "model": "bench"}

Json = dict[str, Any]


async def complete(request: Request) -> Response:
    body = await request.json()
    reply = model_reply(len(body["messages"]), body["messages"][-1]["content"])
    message = _message(reply, body["tools"][0]["function"]["name"])
    finish = "tool_calls" if reply.calls_tool else "stop"
    paused = body["model"] == "paused"
    if not body.get("stream"):
        if paused:
            await asyncio.sleep(FIRST_TOKEN_SECONDS + WRITING_SECONDS)
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        return JSONResponse(_HEAD | {"object": "chat.completion", "choices": choices, "usage": _USAGE})
    ending = _event({}, finish) + "data: [DONE]\n\n"
    if paused:
        return StreamingResponse(_in_pieces(message, ending), media_type="text/event-stream")
    return Response(_event(message) + ending, media_type="text/event-stream")


def _message(reply: Reply, tool: str) -> Json:
    if not reply.calls_tool:
        return {"role": "assistant", "content": reply.text}
    function = {"name": tool, "arguments": json.dumps({"text": reply.text})}
    call = {"index": 0, "id": f"call_{secrets.token_hex(8)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _event(delta: Json, finish: str | None = None) -> str:
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    chunk = _HEAD | {"object": "chat.completion.chunk", "choices": choices}
    return f"data: {json.dumps(chunk | {'usage': _USAGE} if finish else chunk)}\n\n"


async def _in_pieces(message: Json, ending: str) -> AsyncIterator[str]:
    """Text comes bit by bit, and a tool call whole at the end."""
    now = asyncio.get_running_loop().time
    writes_at = now() + FIRST_TOKEN_SECONDS
    if text := message["content"]:
        size = MESSAGE_BYTES // _PIECES
        for index in range(_PIECES):
            await asyncio.sleep(writes_at + WRITING_SECONDS * index / _PIECES - now())
            yield _event({"content": text[index * size : (index + 1) * size]})
    await asyncio.sleep(writes_at + WRITING_SECONDS - now())
    yield ending if text else _event(message) + ending


@contextmanager
def model_server() -> Iterator[tuple[str, int]]:
    """Yields its base URL and process id. Requests wait in the socket's backlog until it is up."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [sys.executable, "-m", "bench.model_server", str(listener.fileno())]
        with subprocess.Popen(
            command, cwd=Path(__file__).parents[1], pass_fds=[listener.fileno()]
        ) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1", process.pid
            finally:
                process.kill()


if __name__ == "__main__":
    app = Starlette(routes=[Route("/v1/chat/completions", complete, methods=["POST"])])
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=3600)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
