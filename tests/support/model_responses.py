"""The scripted model's side of the Responses protocol: its streams, and what OpenAI demands of a request."""

import hashlib
import itertools
import json

from tests.support.model_anthropic import sse
from tests.support.model_replies import USAGE, Call, Thought, raw
from tests.support.model_rules import assert_closed_schema, assert_valid_call, assert_valid_function

_PARAMETERS = {
    *("model", "input", "instructions", "stream", "store", "include", "tools", "tool_choice", "text"),
    *("parallel_tool_calls", "max_output_tokens", "reasoning", "temperature", "top_p", "metadata", "user"),
}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_numbers = itertools.count(1)


def event(kind, **data):
    return sse(f"response.{kind}", sequence_number=next(_numbers), **data)


def response(status, output=(), usage=None, **fields):
    counts = usage or USAGE
    return {
        **{"id": "resp_1", "object": "response", "created_at": 1, "model": "scripted", "status": status},
        **{"output": list(output), "tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
        "error": None,
        "usage": {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": counts["total_tokens"],
        },
        **fields,
    }


def message(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "id": f"msg_{next(_numbers)}", "role": "assistant", "status": "completed"}
    return {**item, "content": content, **fields}


def function_call(call):
    item = {"type": "function_call", "id": f"fc_{next(_numbers)}", "status": "completed"}
    return {**item, "call_id": call.id, "name": call.name, "arguments": call.arguments}


def reasoning(text):
    name = f"rs_{next(_numbers)}"
    summary = [{"type": "summary_text", "text": text}] if text else []
    return {"type": "reasoning", "id": name, "summary": summary, "encrypted_content": _encrypted(name)}


def stream(said, usage=None):
    """What `say` was given. Strings in a row are one message."""
    sent, output = [event("created", response=response("in_progress") | {"usage": None})], []

    def place():
        return {"output_index": len(output) - 1, "item_id": output[-1]["id"]}

    def close():
        if output:
            sent.append(event("output_item.done", output_index=len(output) - 1, item=output[-1]))

    def begin(item, **emptied):
        close()
        output.append(item)
        sent.append(event("output_item.added", output_index=len(output) - 1, item=item | emptied))

    for part in said.parts:
        if isinstance(part, str):
            if not output or output[-1]["type"] != "message":
                begin(message(""), content=[], status="in_progress")
                sent.append(
                    event("content_part.added", **place(), content_index=0, part=output[-1]["content"][0])
                )
            output[-1]["content"][0]["text"] += part
            sent.append(event("output_text.delta", **place(), content_index=0, delta=part, logprobs=[]))
        elif isinstance(part, Thought):
            begin(reasoning(part.text), summary=[], encrypted_content="unfinished")
            sent.append(event("reasoning_summary_text.delta", **place(), summary_index=0, delta=part.text))
        elif isinstance(part, Call):
            begin(function_call(part), arguments="", status="in_progress")
            for piece in (part.arguments[:3], part.arguments[3:]):
                sent.append(event("function_call_arguments.delta", **place(), delta=piece))
        else:
            assert not isinstance(part, dict), "a raw delta belongs to the chat protocol"
            sent.append(part)
    close()
    if reason := _INCOMPLETE.get(said.finish_reason):
        ended = response("incomplete", output, said.usage or usage, incomplete_details={"reason": reason})
    else:
        ended = response("completed", output, said.usage or usage)
    return raw(*sent, event(ended["status"], response=ended))


def assert_valid_responses_request(body):
    assert body.get("model") and body.get("input"), "no model or input is named"
    assert not set(body) - _PARAMETERS, f"Unknown parameter: {set(body) - _PARAMETERS}"
    assert body.get("store") is False, "the response would be stored"
    for tool in body.get("tools", ()):
        assert (tool["type"], tool["strict"]) == ("function", False), "a tool would be made strict"
        assert_valid_function(tool)
    if (wanted := body.get("text", {}).get("format", {})).get("strict"):
        assert_closed_schema(wanted["schema"], {"oneOf", "allOf", "not", "if"}, all_required=True)
    owed, seen, after_reasoning = set(), set(), False
    for position, (item, following) in enumerate(itertools.zip_longest(body["input"], body["input"][1:])):
        where = f"item {position}"
        if item["type"] == "reasoning":
            assert item.get("encrypted_content") == _encrypted(item["id"]), f"{where} cannot be decrypted"
            is_followed = following and following.get("id")
            assert is_followed, f"{where} was provided without its required following item"
            after_reasoning = True
        elif item["type"] == "function_call_output":
            assert item["call_id"] in owed, f"{where} answers no call"
            owed.remove(item["call_id"])
            after_reasoning = False
        elif item.get("role") == "user":
            assert not owed, f"No tool output found for {owed}"
            after_reasoning = False
        else:
            assert after_reasoning or "id" not in item, f"{where} was provided without its required reasoning"
        if item["type"] == "function_call":
            assert_valid_call({"id": item["call_id"], "type": "function", "function": item}, where)
            assert item["call_id"] not in seen, f"{where} repeats an id"
            seen.add(item["call_id"])
            owed.add(item["call_id"])
    assert not owed, f"No tool output found for {owed}"


def _encrypted(item_id):
    return hashlib.sha256(json.dumps(item_id).encode()).hexdigest()
