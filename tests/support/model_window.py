"""The scripted model's context window: what a request counts for, and the refusal of one too long."""

import json

from tests.support.model_replies import Json, Reply, http_error

BYTES_PER_TOKEN = 4
IMAGE_TOKENS = 1000


def count_tokens(body: Json) -> int:
    """Of the system prompt, tools and messages as JSON. An image counts alike whatever its size."""
    images = 0

    def without_images(value: object) -> object:
        nonlocal images
        if isinstance(value, dict) and value.get("type") in ("image", "image_url", "input_image"):
            images += 1
            return None
        if isinstance(value, dict):
            return {key: without_images(item) for key, item in value.items() if key != "cache_control"}
        return [without_images(item) for item in value] if isinstance(value, list) else value

    prompt = without_images([body.get(part) for part in ("system", "tools", "messages")])
    if "input" in body:
        prompt = without_images([body.get(part) for part in ("instructions", "tools", "input")])
    size = len(json.dumps(prompt, ensure_ascii=False, separators=(",", ":")).encode())
    return size // BYTES_PER_TOKEN + images * IMAGE_TOKENS


def openai_overflow(tokens: int, window: int) -> Reply:
    message = (
        f"This model's maximum context length is {window} tokens. However, your messages resulted in "
        f"{tokens} tokens. Please reduce the length of the messages."
    )
    error = {"message": message, "type": "invalid_request_error", "code": "context_length_exceeded"}
    return http_error(400, {"error": {**error, "param": "messages"}})


def anthropic_overflow(tokens: int, window: int) -> Reply:
    error = {
        "type": "invalid_request_error",
        "message": f"prompt is too long: {tokens} tokens > {window} maximum",
    }
    return http_error(400, {"type": "error", "error": error})
