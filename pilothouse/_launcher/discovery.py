"""Completes a config: adds the built-in agent, and finds a model if the config names none."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pilothouse._launcher.support import SUPPORT_AGENT, with_support
from pilothouse.config import Config, ModelConfig
from pilothouse.config._models import FOUND_MODEL
from pilothouse.config._vendors import vendor_model
from pilothouse.errors import ConfigError, one_line
from pilothouse.provider import Provider

OPENAI_DEFAULT_MODEL = "gpt-6-luna"
ANTHROPIC_DEFAULT_MODEL = "claude-sonnet-5-5"
# The first that the account lists as live is chosen. Small, current models come first.
OPENAI_MODELS = (
    OPENAI_DEFAULT_MODEL,
    "gpt-6.1-terra",
    "gpt-5.6-luna",
    "gpt-5.6-terra",
    "gpt-5.4-mini",
    "gpt-6.2-sol",
)
ANTHROPIC_MODELS = (ANTHROPIC_DEFAULT_MODEL, "claude-sonnet-5-6", "claude-haiku-5-5", "claude-opus-5-6")
# For an account that has none of them: a general model, with no date or speciality in its name.
_GENERAL = re.compile(r"gpt-[\d.]+(-(luna|terra|sol|astra|mini))?|claude-(sonnet|haiku|opus)-\d+(-\d)?")
_LIST_SECONDS = 5
_ADD_A_MODEL = (
    "set OPENAI_API_KEY, ANTHROPIC_API_KEY or OPENAI_BASE_URL, start Ollama and pull a model, "
    "or name one in pilothouse.toml"
)
NO_MODEL_NOTICE = (
    "No model is configured, so the built-in support agent answers. It needs none.\n"
    "To add a model, set OPENAI_API_KEY, ANTHROPIC_API_KEY or OPENAI_BASE_URL,\n"
    "start Ollama and pull one, or name one in pilothouse.toml.\n"
    'Until then, try "Where is order 1234567890?"'
)


@dataclass(frozen=True)
class ResolvedConfig:
    config: Config
    # Why no model was found. Empty if one was, or if none was looked for.
    no_model: str = ""
    # Whether `support` is the default agent only because no model was found.
    fell_back_to_support: bool = False

    def why_cannot_run(self, agent: str) -> str:
        """Empty if it can run. An empty `agent` means the default one."""
        found = self.config.agents.get(agent or self.config.default_agent)
        return f"{self.no_model}; {_ADD_A_MODEL}" if self.no_model and found and found.needs_model else ""

    def require_model(self, agent: str) -> None:
        if reason := self.why_cannot_run(agent):
            hint = "" if self.config.agents[SUPPORT_AGENT].needs_model else " (--agent support needs none)"
            raise ConfigError(reason + hint)


async def resolve_config(
    config: Config, providers: Mapping[str, Provider], *, may_fall_back: bool
) -> ResolvedConfig:
    """With `may_fall_back`, `support` is the default if no model is found and no agent is declared."""
    may_fall_back = may_fall_back and "agents" not in config.model_fields_set
    given = {name: provider.config for name, provider in providers.items()}
    config = with_support(config.with_models(given))
    if not config.lacks_default_model:
        return ResolvedConfig(config)
    try:
        return ResolvedConfig(await _with_discovered_model(config))
    except _NoModel as error:
        if config.models:
            # Those that other agents bring.
            return ResolvedConfig(config)
        if may_fall_back:
            agents = {SUPPORT_AGENT: config.agents[SUPPORT_AGENT]} | config.agents
            config = config.model_copy(update={"agents": agents})
        return ResolvedConfig(config, str(error), fell_back_to_support=may_fall_back)


async def resolve_without_turns(config: Config) -> ResolvedConfig:
    """For a process that runs no turn: it has the same default agent, but a bad model setting is no error."""
    if "agents" not in config.model_fields_set:
        with suppress(ConfigError):
            return await resolve_config(config, {}, may_fall_back=True)
    return ResolvedConfig(with_support(config))


class _NoModel(ConfigError):
    """No model is named, and none is running. The message gives the cause, and the caller adds the fix."""


async def _with_discovered_model(config: Config) -> Config:
    """OPENAI_BASE_URL, else OpenAI, Anthropic or Azure if there is a key for it, else a local Ollama."""
    base_url, key, name = _variables("OPENAI")
    _, anthropic_key, anthropic_name = _variables("ANTHROPIC")
    azure_url, azure_key, deployment = _variables("AZURE_OPENAI", "ENDPOINT", "DEPLOYMENT")
    bearer = {"authorization": f"Bearer {key}"} if key else {}
    if base_url or key:
        model = vendor_model("openai", "unknown")
        if model.is_at_its_maker:
            name = name or await _preferred_model(model, bearer, OPENAI_MODELS, "OPENAI_MODEL")
        try:
            name = name or await _first_model(model, bearer)
        except _NoModel as error:
            raise ConfigError(f"{error}; check OPENAI_BASE_URL, or set OPENAI_MODEL") from None
    elif anthropic_key:
        model = vendor_model("anthropic", "unknown")
        if model.is_at_its_maker and not anthropic_name:
            from pilothouse._common.http_client import anthropic_headers

            headers = anthropic_headers() | {"x-api-key": anthropic_key}
            anthropic_name = await _preferred_model(model, headers, ANTHROPIC_MODELS, "ANTHROPIC_MODEL")
        name = anthropic_name or ANTHROPIC_DEFAULT_MODEL
    elif azure_url and azure_key and deployment:
        model = vendor_model("azure", deployment)
        name = deployment
    else:
        model = vendor_model("ollama", "unknown")
        listed = await _first_model(model, {})
        name = name or listed
    return config.with_models({FOUND_MODEL: model.model_copy(update={"model": name})})


def _variables(vendor: str, address: str = "BASE_URL", model: str = "MODEL") -> list[str]:
    return [os.environ.get(f"{vendor}_{part}", "").strip() for part in (address, "API_KEY", model)]


async def _preferred_model(
    model: ModelConfig, headers: dict[str, str], preferred: Sequence[str], variable: str
) -> str:
    query = "?limit=1000" if model.protocol == "anthropic" else ""
    try:
        listed = await _list_models(f"{model.base_url.removesuffix('/v1')}/v1/models{query}", headers)
    except _NoModel:
        # A restricted key may not list models. Any other trouble is the first turn's to report.
        return preferred[0]
    today = datetime.now(UTC).date().isoformat()
    live = {
        str(entry["id"]): entry
        for entry in listed
        if entry.get("lifecycle") != "retired" and str(entry.get("shutdown_date") or "9999") > today
    }
    general = sorted(filter(_GENERAL.fullmatch, live), reverse=True)
    if not (names := [name for name in (*preferred, *general) if name in live]):
        raise ConfigError(
            f"the account of {model.api_key_env} lists no chat model that is live; set {variable}"
        )
    # One whose end is announced comes last.
    return min(names, key=lambda name: bool(live[name].get("shutdown_date") or live[name].get("retires_at")))


async def _first_model(model: ModelConfig, headers: dict[str, str]) -> str:
    """The first model that the server lists, passing over those that only embed."""
    url = f"{model.base_url}/models"
    names = (str(entry["id"]) for entry in await _list_models(url, headers))
    if name := next((name for name in names if "embed" not in name.lower()), ""):
        return name
    raise _no_model(url, "lists none")


async def _list_models(url: str, headers: dict[str, str]) -> list[dict[str, Any]]:
    # Here, since most configs name their model.
    import httpx
    from socksio import SOCKSError

    from pilothouse._common.http_client import naming_a_bad_proxy, proxy_variables, ssl_context_for

    verify = ssl_context_for(url)
    with naming_a_bad_proxy():
        client = httpx.AsyncClient(timeout=None, verify=verify)
    try:
        # The library has no time limit for a SOCKS handshake.
        async with asyncio.timeout(_LIST_SECONDS), client:
            response = await client.get(url, headers=headers)
        if response.is_success:
            return [{**entry, "id": entry["id"]} for entry in response.json()["data"] or ()]
        cause = f"answers HTTP {response.status_code}"
    except (httpx.TransportError, SOCKSError, TimeoutError) as error:
        through = "".join(f", with the proxy in {name}" for name in proxy_variables())
        cause = f"does not answer ({one_line(error)}{through})"
    except (ValueError, LookupError, TypeError):
        cause = "is not a list of models"
    raise _no_model(url, cause)


def _no_model(url: str, cause: str) -> _NoModel:
    import httpx

    return _NoModel(f"no model is configured, and {httpx.URL(url).copy_with(userinfo=b'')} {cause}")
