"""Where a chat request goes."""

from pilothouse.model import ModelRequest
from pilothouse_runner.providers.openai.assembler import Assembler
from pilothouse_runner.providers.openai.request import encode_body
from pilothouse_runner.providers.transport.endpoint import Endpoint
from pilothouse_runner.providers.transport.provider import HttpProvider


class OpenAIProvider(HttpProvider):
    def _endpoint(self) -> Endpoint:
        return Endpoint(self.config, "/chat/completions")

    def _encode(self, request: ModelRequest) -> tuple[bytes, dict[str, str]]:
        return encode_body(request), {}

    def _assembler(self, request: ModelRequest) -> Assembler:
        return Assembler()
