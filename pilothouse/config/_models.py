"""[models.NAME]"""

import re
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, JsonValue, model_validator

from pilothouse.config._section import HeaderName, HeaderValue, HttpUrl, Seconds, Section, VariableName

if TYPE_CHECKING:
    from pilothouse.v1.events_pb2 import Usage

# The name of the model that is found in the environment.
FOUND_MODEL = "main"
_HOUR = 3600
_WEEK = 7 * 24 * _HOUR
_OPENAI_URL = "https://api.openai.com/v1"
_ANTHROPIC_URL = "https://api.anthropic.com/v1"
# With its regions, such as eu.api.openai.com.
_AT_OPENAI = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/|$)", re.IGNORECASE)
# By the host, or behind a gateway by the path or the query.
_AT_AZURE = re.compile(
    r"^https?://[^/?]+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)([:/?]|$)"
    r"|/openai/deployments/|[?&]api-version=",
    re.IGNORECASE,
)


class Price(Section):
    """For a million tokens, in any one currency."""

    # Of what the model reads.
    input: float = Field(ge=0)
    # Of what it writes.
    output: float = Field(ge=0)
    # By default as `input`.
    cached_input: float | None = Field(default=None, ge=0)
    # By default as `input`.
    cache_write: float | None = Field(default=None, ge=0)

    def of(self, usage: "Usage") -> float:
        read, written = usage.cached_tokens, usage.cache_write_tokens
        return (
            max(0, usage.input_tokens - read - written) * self.input
            + read * (self.input if self.cached_input is None else self.cached_input)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1_000_000


class ModelConfig(Section):
    """The first model is the default one."""

    # `"openai"` (chat), `"openai-responses"` (the default at OpenAI's own address), `"anthropic"`, a
    # provider of your own as `"module:Class"`, or `"hosted"` for one that a hosted agent's framework asks.
    protocol: str = "openai"
    # With `"anthropic"`, the default is Anthropic's.
    base_url: HttpUrl = _OPENAI_URL
    # Its name at the provider.
    model: str = Field(min_length=1)
    # The environment variable that holds the key.
    api_key_env: VariableName | None = None
    # Sent with each request.
    headers: dict[HeaderName, HeaderValue] = {}
    # Secret headers, each with the variable that holds its whole value.
    headers_env: dict[HeaderName, VariableName] = {}
    # What it is good for. The router chooses by this.
    description: str = ""
    # Tools beyond this many are left out. The router and fallbacks pass over such a model.
    max_tools: int | None = Field(default=None, ge=0)
    # In tokens, for compaction. Ollama's is found out.
    context_window: int | None = Field(default=None, gt=0)
    # Merged into each request, unless the agent or a plugin sets them.
    settings: dict[str, JsonValue] = {}
    # The longest silence. Raise it for a local model that reads slowly.
    idle_timeout: Seconds = 120
    # The longest wait for more of the answer, keep-alives aside.
    progress_timeout: Seconds = 600
    # After a failure that may pass.
    retries: int = Field(default=5, ge=0, le=100)
    # It doubles with each retry.
    first_retry_delay: Seconds = 0.5
    # The longest delay between retries.
    max_retry_delay: Seconds = 10
    # How long a turn waits out a rate limit or an outage: an hour, or 0 if `retries` is set.
    max_wait: float | None = Field(default=None, ge=0, le=_WEEK)
    # Requests at once, from all runners together.
    max_concurrency: int | None = Field(default=None, gt=0, le=100_000)
    # The model that takes over when this one fails.
    fallback: str = ""
    # With `false`, it gets a placeholder for each image.
    images: bool = True
    price: Price | None = None
    # When the server is asked to enforce an answer's schema: always (`"native"`, the default at OpenAI and
    # Anthropic), in requests with no tools (`"native_without_tools"`, elsewhere), or never (`"prompt"`).
    answer_format: Literal["native", "native_without_tools", "prompt"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_protocol_and_address(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("protocol") == "anthropic":
            return {"base_url": _ANTHROPIC_URL, **given}
        url = given.get("base_url", _OPENAI_URL)
        if isinstance(url, str) and _AT_OPENAI.match(url.strip()):
            return {"protocol": "openai-responses", **given}
        return given

    @property
    def wait_limit(self) -> float:
        """An hour, unless `retries` is given: whoever counts the attempts wants them to be the last."""
        if self.max_wait is not None:
            return self.max_wait
        return 0 if "retries" in self.model_fields_set else _HOUR

    @property
    def is_at_its_maker(self) -> bool:
        """It is served by the company whose protocol it speaks."""
        if self.protocol == "anthropic":
            return self.base_url.removesuffix("/v1") == _ANTHROPIC_URL.removesuffix("/v1")
        return self.speaks_openai and bool(_AT_OPENAI.match(self.base_url))

    @property
    def is_at_azure(self) -> bool:
        return bool(_AT_AZURE.search(self.base_url))

    @property
    def speaks_openai(self) -> bool:
        return self.protocol in ("openai", "openai-responses")
