"""Mints ids. They are safe in a URL, a NATS subject and a provider's tool call."""

import re
import secrets
import time

SESSION_PREFIX = "ses_"
_SESSION_ID = re.compile(SESSION_PREFIX + "[0-9a-f]{26}")


def mint(kind: str) -> str:
    return mint_session_id() if kind == "ses" else f"{kind}_{secrets.token_hex(10)}"


def mint_session_id() -> str:
    return _mint_sortable(SESSION_PREFIX)


def mint_replay_id() -> str:
    return _mint_sortable("rep_")


def _mint_sortable(prefix: str) -> str:
    """Starts with the time, so that ids sort by age and new rows share index pages."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"


def is_replay_id(text: str) -> bool:
    return re.fullmatch("rep_[0-9a-f]{26}", text) is not None


def is_session_id(text: str) -> bool:
    return _SESSION_ID.fullmatch(text) is not None


def new_runtime_key() -> str:
    """For a runtime or a data folder that is given none. Redaction knows it by its shape."""
    return f"phr_{secrets.token_hex(32)}"
