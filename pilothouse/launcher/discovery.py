"""Finds a model when the config names none."""

import os

import httpx
from pydantic import ValidationError

from pilothouse.config import Config, ModelConfig
from pilothouse.errors import ConfigError, one_line
from pilothouse.trust import ssl_context_for

OPENAI_DEFAULT_MODEL = "gpt-5-mini"
ANTHROPIC_DEFAULT_MODEL = "claude-sonnet-5-5"
_OLLAMA_PORT = 11434


class NoModel(ConfigError):
    """None is named, and none is running. It states only the cause."""


async def with_a_model(config: Config) -> Config:
    """OPENAI_BASE_URL, else OpenAI or Anthropic if there is a key for it, else a local Ollama."""
    if config.models:
        return config
    base_url, key, name = _variables("OPENAI")
    anthropic_url, anthropic_key, anthropic_name = _variables("ANTHROPIC")
    if base_url:
        model = _model("OPENAI_BASE_URL", base_url, "OPENAI_API_KEY" if key else None)
        try:
            name = name or await _first_model(model, key)
        except NoModel as error:
            raise ConfigError(f"{error}; check OPENAI_BASE_URL, or set OPENAI_MODEL") from None
    elif key:
        name = name or OPENAI_DEFAULT_MODEL
        model = ModelConfig(model=name, api_key_env="OPENAI_API_KEY")
    elif anthropic_key:
        name = anthropic_name or ANTHROPIC_DEFAULT_MODEL
        model = _model("ANTHROPIC_BASE_URL", anthropic_url, "ANTHROPIC_API_KEY", protocol="anthropic")
    else:
        model = _model("OLLAMA_HOST", _ollama_url(), None)
        listed = await _first_model(model, key)
        name = name or listed
    return config.model_copy(update={"models": {"main": model.model_copy(update={"model": name})}})


def _variables(maker: str) -> list[str]:
    return [os.environ.get(f"{maker}_{part}", "").strip() for part in ("BASE_URL", "API_KEY", "MODEL")]


def _ollama_url() -> str:
    host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/") or "127.0.0.1"
    if "://" not in host:
        host = f"http://{host}" if ":" in host else f"http://{host}:{_OLLAMA_PORT}"
    return f"{host}/v1"


def _model(variable: str, base_url: str, api_key_env: str | None, protocol: str = "openai") -> ModelConfig:
    address = {"base_url": base_url} if base_url else {}
    try:
        return ModelConfig.model_validate(
            {"protocol": protocol, "model": "unknown", "api_key_env": api_key_env, **address}
        )
    except ValidationError:
        raise ConfigError(
            f"{variable} is not a URL; write one such as http://127.0.0.1:{_OLLAMA_PORT}"
        ) from None


async def _first_model(model: ModelConfig, key: str) -> str:
    """The first model that the server lists, passing over those that only embed."""
    url = httpx.URL(f"{model.base_url}/models")
    try:
        async with httpx.AsyncClient(timeout=5, verify=ssl_context_for(model.base_url)) as client:
            response = await client.get(url, headers={"Authorization": f"Bearer {key}"} if key else {})
        if response.is_success:
            names = [str(entry["id"]) for entry in response.json()["data"] or ()]
            if chat_models := [name for name in names if "embed" not in name.lower()]:
                return chat_models[0]
        cause = "lists none" if response.is_success else f"answers HTTP {response.status_code}"
    except httpx.TransportError as error:
        cause = f"does not answer ({one_line(error)})"
    except (ValueError, LookupError, TypeError):
        cause = "is not a list of models"
    raise NoModel(f"no model is configured, and {url.copy_with(userinfo=b'')} {cause}")
