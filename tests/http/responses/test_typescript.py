"""Both OpenAI APIs, through the official TypeScript client."""

import asyncio
import json
from pathlib import Path

from tests.http.responses.helpers import seen, sessions
from tests.http.rest.harness import send
from tests.support.model_server import Gate, call, say

HERE = Path(__file__).parent
RED, TYPED = call("paint", {"colour": "red"}), say('{"colour": "red"}')


async def run(name, ai):
    assert (HERE.parent / "node_modules").is_dir(), "run `make tests/http/node_modules` first"
    arguments = (HERE / "official.mjs", name, str(ai.base_url), ai.api_key)
    process = await asyncio.create_subprocess_exec("node", *arguments, stdout=asyncio.subprocess.PIPE)
    printed, _ = await process.communicate()
    assert process.returncode == 0
    return json.loads(printed)


async def test_responses(rig, ai, model):
    await rig.start(send)
    model.script(say("One ", "moment.", RED), say(call("send", {"label": "x"})), say("Done."))
    model.script(TYPED, say("So far", Gate()))

    assert await run("responses", ai) == {
        "text": "One moment.",
        "arguments": {"colour": "red"},
        "done": ["sent x", "Done.", 15],
        "typed": {"colour": "red"},
        "items": ["assistant", "user"],
        "cancelled": ["cancelled", "So far"],
        "rest": [[1, "response.output_text.done"], "response.incomplete"],
        "again": ["message", "function_call"],
        "refused": ["BadRequestError", "unsupported_parameter", "top_logprobs"],
        "missing": ["NotFoundError", "response_not_found", None],
    }


async def test_chat_completions(rig, ai, model):
    await rig.start()
    model.script(say(RED), say("It is ", "done."), TYPED)

    assert await run("chat", ai) == {
        "models": ["assistant"],
        "painted": ["red"],
        "text": "It is done.",
        "tokens": 30,
        "typed": {"colour": "red"},
        "refused": ["BadRequestError", "unsupported_parameter", "n"],
        "missing": ["NotFoundError", "model_not_found", "model"],
    }
    assert (seen(model)[:3], len(await sessions(rig))) == (["Go.", "Painted.", "It is done."], 1)
