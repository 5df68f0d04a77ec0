"""How a harness fails a test."""

import difflib
from collections.abc import Collection


class HarnessError(AssertionError):
    """The test and the run disagree. The message says how, and lists what happened."""


def suggestion(name: str, known: Collection[str]) -> str:
    if close := difflib.get_close_matches(name, known, n=1):
        return f"did you mean {close[0]}?"
    return f"use one of: {', '.join(known)}" if known else "there is none"
