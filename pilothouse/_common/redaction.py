"""Keeps this process's secrets out of events, errors and log lines."""

import json
import logging
import re
import traceback
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

from pilothouse._common.identity import RUNTIME_KEY, STORED_KEY, USER_TOKEN
from pilothouse._common.text import clip
from pilothouse.v1.events_pb2 import RESULT_STATUS_ERROR, RESULT_STATUS_OK, ResultStatus, ToolResult

MARKER = "[redacted]"
_SECRET_NAME = re.compile(r"key|token|secret|passw|credential|auth(?!or(?!iz))|cookie", re.IGNORECASE)
# Not urlsplit: a URL that cannot be parsed is the one that an error quotes.
_CREDENTIALS = re.compile(r"(\w+)://([^:@/]*)(?::(.*?))?@(?=[^@]*(?:$|,\s*\w+://))")
_PASSWORD_PARAMETER = re.compile(r"password=([^&\s]+)")
# A signed JWT, as an OIDC token is. It also takes a start that leads to none, so that no text is read twice.
_TOKEN = re.compile(r"eyJ[\w-]*+(\.e[wy][\w-]++\.[\w-]++)?", re.ASCII)
_OWN_SHAPES = re.compile(f"{STORED_KEY.pattern}|{USER_TOKEN.pattern}|{RUNTIME_KEY.pattern}")

# Each with its replacement, the longest first. Replaced whole, since threads read it.
_secrets: dict[str, str] = {}


def redact(text: str) -> str:
    text = redact_keys(text)
    return _TOKEN.sub(lambda found: MARKER if found[1] else found[0], text) if "eyJ" in text else text


def redact_keys(text: str) -> str:
    """It leaves JWTs, for where one is an example or is meant to be passed on."""
    for secret, replacement in _secrets.items():
        text = text.replace(secret, replacement)
    # Their shape tells these, even in a process that was not given them.
    return _OWN_SHAPES.sub(MARKER, text)


def withheld(result: ToolResult, cause: str) -> ToolResult:
    """How a call ended, without the content that a plugin has not passed."""
    status = ResultStatus.Name(result.status).removeprefix("RESULT_STATUS_").lower().replace("_", " ")
    outcome = (
        "The tool ran and succeeded" if result.status == RESULT_STATUS_OK else f"The call ended as {status}"
    )
    return ToolResult(
        call_id=result.call_id,
        status=result.status,
        text=f"{outcome}, but its result is withheld: {cause}.",
        source=result.source,
        unexpected=result.status in (RESULT_STATUS_OK, RESULT_STATUS_ERROR),
        state_change=result.state_change,
        usage=result.usage if result.HasField("usage") else None,
    )


def loggable(text: str, limit: int) -> str:
    """Redacts before it cuts, as a cut could leave half a secret."""
    return clip(redact(text), limit)


def redact_record(record: logging.LogRecord) -> bool:
    """A filter for a logger or a handler."""
    message = record.getMessage()
    if record.exc_info and record.exc_info[1]:
        trace = "".join(traceback.format_exception(record.exc_info[1]))
        if redact(trace) != trace:
            message, record.exc_info, record.exc_text = f"{message}\n{trace.rstrip()}", None, None
    record.msg, record.args = redact(message), None
    return True


def keep_secret(*values: str | None) -> None:
    """Leaves alone what also occurs in ordinary text, such as the key `ollama`: hiding it spoils results."""
    for value in (each.strip() for each in values if each):
        # Each secret that is kept slows all redaction, and a process may start thousands of runtimes.
        if len(value) >= (16 if value.isalpha() else 8) and not _OWN_SHAPES.fullmatch(value):
            escaped = quote(value, safe="", errors="surrogateescape")
            _add(dict.fromkeys((value, escaped, json.dumps(value)[1:-1]), MARKER))


def keep_credentials(from_variables: Iterable[str], written: Mapping[str, str]) -> None:
    """Of headers or variables that are passed to a server. Of those in the config, the name must show it."""
    values = [*from_variables, *(value for name, value in written.items() if _SECRET_NAME.search(name))]
    # The last word is the key itself, in a value such as `Bearer KEY`.
    keep_secret(*values, *(value.split()[-1] for value in values if value.strip()))


def keep_url_secret(url: str | None) -> None:
    """Within a URL, even a short password is hidden."""
    for scheme, user, password in _CREDENTIALS.findall(url or ""):
        if password:
            _add({f":{password}@": f":{MARKER}@"})
            keep_secret(password, unquote(password))
        elif scheme in ("nats", "tls"):  # A token.
            _add({f"//{user}@": f"//{MARKER}@"})
            keep_secret(user, unquote(user))
    for password in _PASSWORD_PARAMETER.findall(url or ""):
        _add({f"password={password}": f"password={MARKER}"})
        keep_secret(password, unquote(password))


def _add(secrets: dict[str, str]) -> None:
    global _secrets
    _secrets = dict(sorted((_secrets | secrets).items(), key=lambda item: -len(item[0])))
