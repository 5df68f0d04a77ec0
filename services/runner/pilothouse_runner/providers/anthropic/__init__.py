"""Anthropic's Messages protocol, streamed."""

from pilothouse_runner.providers.anthropic.provider import AnthropicProvider
from pilothouse_runner.providers.anthropic.request import encode_request

__all__ = ["AnthropicProvider", "encode_request"]
