"""What the config's tables are built from."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from pilothouse._common.dates import ZONE_ADVICE, zone_named


def checked_url(url: str, example: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"write a URL such as {example}")
    return url.strip()


def _http_url(url: str) -> str:
    return checked_url(url, "http://127.0.0.1:11434/v1").rstrip("/")


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("give the name of an environment variable, not its value")
    return name


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name):
        raise ValueError("write a header's name, such as X-Api-Key")
    return name


def checked_header_value(value: str) -> str:
    if not (value.strip().isascii() and value.strip().isprintable()):
        raise ValueError("a header takes one line of plain ASCII")
    return value.strip()


def _time_zone(name: str) -> str:
    if zone_named(name) is None:
        raise ValueError(ZONE_ADVICE)
    return name


HeaderName = Annotated[str, AfterValidator(_header_name)]
HeaderValue = Annotated[str, AfterValidator(checked_header_value)]
Seconds = Annotated[float, Field(gt=0, le=30 * 86400)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
TimeZone = Annotated[str, AfterValidator(_time_zone)]
Probability = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True)
