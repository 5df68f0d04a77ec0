"""Where a Messages request goes, and with which headers."""

import os
from collections.abc import Mapping
from urllib.parse import urlsplit

from pydantic import JsonValue

from pilothouse.model import ModelRequest
from pilothouse_runner.providers.anthropic.assembler import Assembler
from pilothouse_runner.providers.anthropic.request import DEFAULT_MAX_TOKENS, encode_body
from pilothouse_runner.providers.limits import window_of
from pilothouse_runner.providers.transport.endpoint import Endpoint, header_value
from pilothouse_runner.providers.transport.provider import HttpProvider
from pilothouse_runner.providers.transport.wire import as_count, as_object

# Anthropic still serves it. The newer one refuses `temperature`, and not every host offers it.
_VERSION = "2023-06-01"


class AnthropicProvider(HttpProvider):
    def defaults(self) -> Mapping[str, JsonValue]:
        """The protocol demands `max_tokens`, and counts thinking toward it."""
        window = window_of(self)
        answer = min(DEFAULT_MAX_TOKENS, max(1, window // 4)) if window else DEFAULT_MAX_TOKENS
        thinking = as_count(as_object(self.config.settings.get("thinking")).get("budget_tokens"))
        return {"max_tokens": answer + thinking, **super().defaults()}

    def _endpoint(self) -> Endpoint:
        # Anthropic's own clients take a base without the version, and OpenAI's one with it.
        versioned = urlsplit(self.config.base_url).path.rstrip("/").endswith("/v1")
        return Endpoint(self.config, "/messages" if versioned else "/v1/messages", key_header="x-api-key")

    def _encode(self, request: ModelRequest) -> tuple[bytes, dict[str, str]]:
        body, betas = encode_body(request)
        headers = {"anthropic-version": _VERSION}
        if workspace := os.environ.get("ANTHROPIC_WORKSPACE_ID", "").strip():
            headers["anthropic-workspace-id"] = header_value(workspace, "ANTHROPIC_WORKSPACE_ID")
        if betas:
            headers["anthropic-beta"] = ",".join(betas)
        return body, headers

    def _has_plain_names(self, request: ModelRequest) -> bool:
        return True

    def _assembler(self, request: ModelRequest) -> Assembler:
        return Assembler(request)
