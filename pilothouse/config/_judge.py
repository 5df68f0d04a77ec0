"""[judge]."""

import os
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue, model_validator

from pilothouse._common.limits import KIB
from pilothouse.config._section import HttpUrl, Probability, Seconds, Section, VariableName

DEFAULT_ENCODER = "Xenova/all-MiniLM-L6-v2"
DEFAULT_READER = "google/flan-t5-large"


def _plain_url(url: str) -> str:
    """Errors quote the URL, so it must hold no secret."""
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("leave out credentials and any query, and name the key's variable in api_key_env")
    return url


class RemoteConfig(Section):
    # The server.
    base_url: Annotated[HttpUrl, AfterValidator(_plain_url)] = ""
    # Its name there.
    model: str = ""
    # The variable that holds the key.
    api_key_env: VariableName | None = None
    # For one request, with its retries.
    timeout: Seconds = 30
    # After a failure that may pass.
    retries: int = Field(default=2, ge=0, le=10)
    # It doubles with each retry.
    first_retry_delay: Seconds = 0.25
    # Requests at once.
    concurrency: int = Field(default=8, gt=0)

    @model_validator(mode="after")
    def _names_a_server(self) -> Self:
        missing = [key for key in ("base_url", "model") if not getattr(self, key)]
        if self.model_fields_set and missing:
            raise ValueError(f"add {' and '.join(missing)}")
        return self


class SystemOneConfig(RemoteConfig):
    """A server that speaks the System One format."""

    # Its name there.
    model: str = "jev-latest"
    # The server's limit. A larger choice is split.
    max_options: int = Field(default=26, ge=2)
    # Likewise for one request.
    max_questions: int = Field(default=64, gt=0)


class LogprobsConfig(RemoteConfig):
    """A chat model. Its log probabilities are used if it gives them."""

    # How many the server gives, and so how many options one prompt lists.
    top_logprobs: int = Field(default=20, ge=2, le=20)
    # Ask again with the options reversed, and take the mean.
    both_orders: bool = True
    # Added to each request.
    settings: dict[str, JsonValue] = {}


class CascadeConfig(Section):
    """Answers locally when it is sure, and otherwise asks the one remote engine."""

    # A local answer is sure when its likeliest outcome has this probability.
    threshold: Probability = 0.75
    # Sure answers are used only while this share of the checked ones agree with the remote engine.
    min_agreement: Probability = 0.9
    # One sure answer in this many is checked.
    check_every: int = Field(default=20, gt=0)
    # A remote answer is kept as a label when its likeliest outcome has this probability.
    label_threshold: Probability = 0.5
    # What to do when the remote engine fails.
    on_failure: Literal["local", "refuse"] = "local"
    # How long it is left alone after that.
    pause: Seconds = 5


class JudgeConfig(Section):
    # What answers questions.
    engine: Literal["local", "system_one", "logprobs", "cascade"] = "local"
    # A Hugging Face name, or a folder.
    encoder: str = DEFAULT_ENCODER
    # The model that reads questions with no head: a Hugging Face name or a folder, or false for none. True
    # means what `PILOTHOUSE_READER` names, or else `google/flan-t5-large`.
    reader: bool | Annotated[str, Field(min_length=1)] = True
    # For one answer. By default, one for each core, up to 4.
    reader_threads: int | None = Field(default=None, gt=0, le=256)
    # An NLI cross-encoder that answers untaught scores and described nouls instead. It needs the `nli` extra.
    nli: str | None = None
    # Requests that are accepted and not yet answered.
    max_waiting: int = Field(default=256, gt=0)
    # Of the long states among them.
    max_waiting_bytes: int = Field(default=1024 * KIB, ge=128 * KIB)
    # Of all tenants' taught heads in memory: once as they are stored, and once opened.
    max_head_bytes: int = Field(default=128 * KIB * KIB, gt=0)
    # Keep the reader's answers to a repeated question, with their states, and teach a fast head from them.
    learn_from_reader: bool = True
    # Of the reader's or a remote engine's answers to one question. A tenant keeps ten times as many in all.
    max_kept_answers: int = Field(default=5000, ge=100)
    # How long they are kept.
    keep_answers_days: float = Field(default=30, gt=0, le=36_500)
    system_one: SystemOneConfig = SystemOneConfig()
    logprobs: LogprobsConfig = LogprobsConfig()
    cascade: CascadeConfig = CascadeConfig()

    @property
    def reader_name(self) -> str:
        """Empty when there is no reader."""
        if self.reader is not True:
            return self.reader or ""
        named = os.environ.get("PILOTHOUSE_READER", "").strip() or "true"
        return {"true": DEFAULT_READER, "false": ""}.get(named.lower(), named)

    @model_validator(mode="after")
    def _engine_has_its_server(self) -> Self:
        if self.engine == "system_one" and not self.system_one.base_url:
            raise ValueError('engine = "system_one" needs a server; add [judge.system_one] with base_url')
        if self.engine == "logprobs" and not self.logprobs.base_url:
            raise ValueError(
                'engine = "logprobs" needs a model; add [judge.logprobs] with base_url and model'
            )
        if self.engine == "cascade" and bool(self.system_one.base_url) == bool(self.logprobs.base_url):
            raise ValueError(
                'engine = "cascade" needs one upstream; write either [judge.system_one] or [judge.logprobs]'
            )
        return self
