"""Model providers, chosen by each model's `protocol`.

An agent gets a permit from retries.py, and then makes one attempt with attempt.py. Each built-in protocol has
one file, built on http.py.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from pilothouse._common.redaction import redact
from pilothouse.config import Config, ModelConfig
from pilothouse.config._hosted import HOSTED_PROTOCOL
from pilothouse.config._imports import import_class
from pilothouse.errors import ConfigError, one_line
from pilothouse.model import ModelRequest
from pilothouse.provider import Provider
from pilothouse_runner.providers.anthropic import AnthropicProvider
from pilothouse_runner.providers.hosted import HostedModel
from pilothouse_runner.providers.http import HttpProvider
from pilothouse_runner.providers.openai_chat import OpenAIProvider
from pilothouse_runner.providers.openai_responses import ResponsesProvider
from pilothouse_runner.providers.wire import Json

_PROTOCOLS: dict[str, type[HttpProvider]] = {
    "openai": OpenAIProvider,
    "openai-responses": ResponsesProvider,
    "anthropic": AnthropicProvider,
}


def make_providers(config: Config, given: Mapping[str, Provider]) -> dict[str, Provider]:
    """By model name. A program's own providers take the place of those in the config."""
    own = [(agent.model, agent.code.provider) for agent in config.agents.values()]
    given = {name: each for name, each in own if isinstance(each, Provider)} | dict(given)
    providers: dict[str, Provider] = {}
    streams = {
        name: cast(Provider, agent.code.hosted.models[model]).stream
        for agent in reversed(config.agents.values())
        if agent.code.hosted
        for model, name in agent.code.own_models.items()
    }
    for name, model in config.models.items():
        key = f"models.{name}.protocol"
        if name in given:
            providers[name] = given[name]
        elif model.protocol == HOSTED_PROTOCOL:
            providers[name] = HostedModel(model, streams.get(name))
        elif model.protocol in _PROTOCOLS:
            providers[name] = _PROTOCOLS[model.protocol](model)
        elif ":" in model.protocol:
            providers[name] = _create(import_class(model.protocol, Provider, config.folder, key), model, key)
        else:
            known = ", ".join(f'"{protocol}"' for protocol in _PROTOCOLS)
            raise ConfigError(f'{key} is {model.protocol!r}; use {known}, or a Provider as "module:Class"')
    return providers


def _create(provider_class: type[Provider], model: ModelConfig, key: str) -> Provider:
    try:
        provider = provider_class(model)
    except Exception as error:
        raise ConfigError(
            f"{key}: cannot create {model.protocol}: {redact(one_line(error))}; "
            "check its __init__(self, config)"
        ) from error
    if not hasattr(provider, "config"):
        raise ConfigError(
            f"{key}: {model.protocol} has no config; call super().__init__(config) in its __init__"
        )
    return provider


def request_body(request: ModelRequest, protocol: str = "openai") -> Json:
    """The body as a server reads it, encoded without the cache: to check what was sent against the log."""
    encoded, _ = _PROTOCOLS[protocol].encode(replace(request, messages=list(request.messages)))
    body: Json = json.loads(encoded)
    return body
