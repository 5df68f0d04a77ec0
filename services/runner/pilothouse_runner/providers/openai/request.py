"""Turns a ModelRequest into the body of a chat request. The same request always gives the same body."""

import json
from dataclasses import replace

from pilothouse.model import ModelRequest
from pilothouse_runner.providers import answer_format, replay
from pilothouse_runner.providers.adaptations import Adaptation, adaptations_in
from pilothouse_runner.providers.openai.conversation import Conversation
from pilothouse_runner.providers.settings import for_openai, sendable
from pilothouse_runner.providers.transport.wire import Json


def encode_body(request: ModelRequest) -> bytes:
    adaptations = adaptations_in(request.settings)
    body: Json = {
        "model": request.provider_model,
        "stream": True,
        "stream_options": {"include_usage": True},
        **sendable(for_openai(request.settings), request, ("messages",)),
    }
    # TOML has no null, so an empty table turns it off.
    if not body["stream_options"] or Adaptation.NO_STREAM_OPTIONS in adaptations:
        del body["stream_options"]
    if Adaptation.MAX_TOKENS in adaptations and "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if Adaptation.MAX_COMPLETION_TOKENS in adaptations and "max_tokens" in body:
        body.setdefault("max_completion_tokens", body.pop("max_tokens"))
    if request.tools:
        body["tools"] = [
            {"type": "function", "function": replay.function_of(tool, request)} for tool in request.tools
        ]
    if wanted := answer_format.for_openai(request):
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
    return Conversation.of(request).body(body)


def encode_request(request: ModelRequest) -> Json:
    """The body as a server reads it, encoded afresh: for checking what was sent against the log."""
    body: Json = json.loads(encode_body(replace(request, messages=list(request.messages))))
    return body
