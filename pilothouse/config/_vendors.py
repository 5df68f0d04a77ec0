"""Models named as `"openai:gpt-6-luna"`, whose address and key come from the vendor's usual variables."""

import os

from pydantic import ValidationError

from pilothouse.config._models import ModelConfig
from pilothouse.errors import ConfigError

VENDORS = ("openai", "anthropic", "azure", "ollama")
_OLLAMA_PORT = 11434


def named_model(name: str) -> ModelConfig | None:
    """None unless the name is VENDOR:MODEL."""
    vendor, _, model = name.partition(":")
    return vendor_model(vendor, model.strip()) if vendor in VENDORS and model.strip() else None


def vendor_model(vendor: str, model: str) -> ModelConfig:
    """Raises ConfigError if the variable with the vendor's address does not hold one."""
    keys: dict[str, str] = {}
    match vendor:
        case "openai":
            variable = "OPENAI_BASE_URL"
            # Another server that speaks its protocol may need no key.
            if _read("OPENAI_API_KEY") or not _read(variable):
                keys = {"api_key_env": "OPENAI_API_KEY"}
        case "anthropic":
            variable = "ANTHROPIC_BASE_URL"
            keys = {"api_key_env": "ANTHROPIC_API_KEY", "protocol": "anthropic"}
        case "azure":
            variable = "AZURE_OPENAI_ENDPOINT"
            keys = {"api_key_env": "AZURE_OPENAI_API_KEY", "protocol": "openai-responses"}
            if not _read(variable):
                raise ConfigError(f"azure:{model} has no address; set {variable}")
        case _:
            variable = "OLLAMA_HOST"
    if base_url := _ollama_url() if vendor == "ollama" else _read(variable):
        keys["base_url"] = base_url
    try:
        return ModelConfig.model_validate({"model": model, **keys})
    except ValidationError:
        raise ConfigError(
            f"{variable} is not a URL; write one such as http://127.0.0.1:{_OLLAMA_PORT}"
        ) from None


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _ollama_url() -> str:
    host = _read("OLLAMA_HOST").rstrip("/") or "127.0.0.1"
    if "://" not in host:
        host = f"http://{host}" if ":" in host else f"http://{host}:{_OLLAMA_PORT}"
    return f"{host}/v1"
