"""The scripted model's side of the Messages protocol: streams, signatures and the prompt cache."""

import hashlib
import json
from collections.abc import Iterator, Sequence

from tests.support.model_replies import USAGE, Call, Json, Reply, Said, Thought, WirePart, http_error, raw
from tests.support.model_window import count_tokens

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
_LOOKBACK_BLOCKS = 20


def sse(kind: str, **data: object) -> bytes:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n".encode()


def start(**usage: object) -> bytes:
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "scripted", "content": []}
    counts = {"input_tokens": USAGE["prompt_tokens"], "output_tokens": 1, **usage}
    return sse("message_start", message={**message, "stop_reason": None, "usage": counts})


def block(index: int | None, kind: str, **fields: object) -> bytes:
    return sse("content_block_start", index=index, content_block={"type": kind, **fields})


def delta(index: int | None, kind: str, **fields: object) -> bytes:
    return sse("content_block_delta", index=index, delta={"type": f"{kind}_delta", **fields})


def stop(reason: str, output_tokens: int = USAGE["completion_tokens"], **details: object) -> bytes:
    ending = {"stop_reason": reason, "stop_sequence": None, **details}
    return sse("message_delta", delta=ending, usage={"output_tokens": output_tokens})


def error(status: int, kind: str, message: str, **more: object) -> Reply:
    return http_error(status, {"type": "error", "error": {"type": kind, "message": message, **more}})


def stream(said: Said, body: Json, cache: Json) -> Reply:
    """What `say` was given, as the answer to this request. Strings in a row are one text block."""
    usage = said.usage or USAGE
    sent: list[WirePart] = [start(**{"input_tokens": usage["prompt_tokens"], **cache}), sse("ping")]
    blocks: list[Json] = []

    def begin(whole: Json, **emptied: object) -> int:
        if blocks:
            sent.append(sse("content_block_stop", index=len(blocks) - 1))
        sent.append(sse("content_block_start", index=len(blocks), content_block=whole | emptied))
        blocks.append(whole)
        return len(blocks) - 1

    for part in said.parts:
        assert not isinstance(part, dict), "a raw delta belongs to the OpenAI protocol"
        if isinstance(part, str):
            if not blocks or blocks[-1]["type"] != "text":
                begin({"type": "text", "text": ""})
            blocks[-1]["text"] += part
            sent.append(delta(len(blocks) - 1, "text", text=part))
        elif isinstance(part, Call):
            index = begin(
                {"type": "tool_use", "id": part.id, "name": part.name, "input": _parsed(part)}, input={}
            )
            sent += [delta(index, "input_json", partial_json=piece) for piece in _halves(part.arguments)]
        elif isinstance(part, Thought):
            signature = sign(body, body["messages"], blocks, part.text)
            if part.redacted:
                begin({"type": "redacted_thinking", "data": sign(body, body["messages"], blocks, "")})
                continue
            whole = {"type": "thinking", "thinking": part.text, "signature": signature}
            index = begin(whole, thinking="", signature="")
            sent += [delta(index, "thinking", thinking=piece) for piece in _halves(part.text)]
            sent.append(delta(index, "signature", signature=signature))
        else:
            sent.append(part)
    if blocks:
        sent.append(sse("content_block_stop", index=len(blocks) - 1))
    reason = said.finish_reason or (
        "tool_use" if any(isinstance(p, Call) for p in said.parts) else "end_turn"
    )
    return raw(
        *sent, stop(_STOP_REASONS.get(reason, reason), usage["completion_tokens"]), sse("message_stop")
    )


def sign(body: Json, earlier: Sequence[Json], blocks_before: Sequence[Json], thought: str) -> str:
    """Two digests: of the thought and its model, and of everything before it."""
    prefix = [body.get("system"), body.get("tools"), earlier, blocks_before]
    return f"{_digest([body['model'], thought])}.{_digest(prefix)}"


class PromptCache:
    """Writes at each mark, and reads the longest prefix that ends at one or shortly before it."""

    def __init__(self) -> None:
        self._written: set[str] = set()

    def usage(self, body: Json) -> Json:
        blocks = [*body.get("tools", ()), *body.get("system", ())]
        blocks += [part for message in body["messages"] for part in message["content"]]
        marks = [number + 1 for number, part in enumerate(blocks) if "cache_control" in part]
        tried = {end for mark in marks for end in range(max(1, mark - _LOOKBACK_BLOCKS), mark + 1)}
        read = max((end for end in tried if _digest(blocks[:end]) in self._written), default=0)
        self._written |= {_digest(blocks[:end]) for end in marks}
        total = count_tokens(body)
        read_tokens, marked_tokens = (total * end // len(blocks) for end in (read, max(marks, default=0)))
        return {
            "input_tokens": total - marked_tokens,
            "cache_read_input_tokens": read_tokens,
            "cache_creation_input_tokens": marked_tokens - read_tokens,
        }


def _digest(value: object) -> str:
    def unmarked(part: Json) -> Json:
        return {key: item for key, item in part.items() if key != "cache_control"}

    plain = json.loads(json.dumps(value), object_hook=unmarked)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


def _parsed(call: Call) -> object:
    try:
        return json.loads(call.arguments or "{}")
    except ValueError:
        return None


def _halves(text: str) -> Iterator[str]:
    yield from (text[: len(text) // 2], text[len(text) // 2 :])
