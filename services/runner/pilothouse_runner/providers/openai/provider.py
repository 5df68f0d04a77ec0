"""Where a chat request goes."""

from pilothouse.config import ModelConfig
from pilothouse.model import ModelRequest
from pilothouse_runner.providers.adaptations import OPENAI_MAX_TOOLS, Adaptation, known_for
from pilothouse_runner.providers.openai.assembler import Assembler
from pilothouse_runner.providers.openai.request import encode_body
from pilothouse_runner.providers.transport.endpoint import Endpoint
from pilothouse_runner.providers.transport.provider import HttpProvider


class OpenAIProvider(HttpProvider):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._adaptations |= known_for(config.model)
        if config.is_at_its_maker:
            self._adaptations.add(Adaptation.MAX_COMPLETION_TOKENS)
        if config.is_at_its_maker or config.is_at_azure:
            self._max_tools = OPENAI_MAX_TOOLS

    def _endpoint(self) -> Endpoint:
        return Endpoint(self.config, "/chat/completions")

    def _encode(self, request: ModelRequest) -> tuple[bytes, dict[str, str]]:
        return encode_body(request), {}

    def _assembler(self, request: ModelRequest) -> Assembler:
        return Assembler()
