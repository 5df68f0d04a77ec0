"""Where a chat request goes."""

from pilothouse.model import ModelRequest
from pilothouse_runner.providers.openai.assembler import Assembler
from pilothouse_runner.providers.openai.request import encode_request
from pilothouse_runner.providers.transport.endpoint import Endpoint
from pilothouse_runner.providers.transport.provider import HttpProvider
from pilothouse_runner.providers.transport.wire import Json


class OpenAIProvider(HttpProvider):
    def _endpoint(self) -> Endpoint:
        return Endpoint(self.config, "/chat/completions")

    def _encode(self, request: ModelRequest) -> tuple[Json, dict[str, str]]:
        return encode_request(request), {}

    def _assembler(self, request: ModelRequest) -> Assembler:
        return Assembler()
