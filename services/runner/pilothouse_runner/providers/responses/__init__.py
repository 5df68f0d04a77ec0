"""OpenAI's Responses protocol, streamed and stateless."""

from pilothouse.model import ModelRequest
from pilothouse_runner.providers.responses.assembler import Assembler
from pilothouse_runner.providers.responses.request import encode_body, encode_request
from pilothouse_runner.providers.transport.endpoint import Endpoint
from pilothouse_runner.providers.transport.provider import HttpProvider

__all__ = ["ResponsesProvider", "encode_request"]


class ResponsesProvider(HttpProvider):
    def _endpoint(self) -> Endpoint:
        return Endpoint(self.config, "/responses")

    def _encode(self, request: ModelRequest) -> tuple[bytes, dict[str, str]]:
        return encode_body(request), {}

    def _assembler(self, request: ModelRequest) -> Assembler:
        return Assembler()
