"""Gives the reader a state as text, and shortens a long one to the passages nearest to the question."""

import re
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from pilothouse_judge.engines.local.features import Array, option_text, to_text
from pilothouse_judge.questions import Content

# About 250 tokens of English. The reader's time grows with each one.
STATE_CHARACTERS = 1000
_PASSAGE = re.compile(r"\S(?:.{40,200}?[.!?](?=\s)|.{40,200}?(?=\n)|.{0,200}(?=\s|\Z)|.{200})", re.DOTALL)
_GAP = " ... "

# Gives each passage's similarity to the subject.
Similarities = Callable[[str, Sequence[str]], Awaitable[Array]]


async def shorten(state: str, subject: str, similarities: Similarities) -> str:
    """The first and last passages are always kept, since they tend to say what it is and how it ended."""
    if len(state) <= STATE_CHARACTERS:
        return state
    passages = _PASSAGE.findall(state)
    nearest = np.argsort(-await similarities(subject, passages), kind="stable").tolist()
    kept, room = set[int](), STATE_CHARACTERS
    for place in dict.fromkeys([0, len(passages) - 1, *nearest]):
        if (room := room - len(passages[place])) < 0:
            break
        kept.add(place)
    return "".join((" " if at - 1 in kept else _GAP) + passages[at] for at in sorted(kept)).removeprefix(_GAP)


def spelt_out(state: Content) -> str:
    """JSON keeps its punctuation in a form that the reader has tokens for. It has none for a line break."""
    if isinstance(state, dict):
        if state.keys() == {"role", "content"}:
            return f"{_inner(state['role'])}: {_inner(state['content'])}"
        return ",\n".join(f"{option_text(key, None)} = {_inner(value)}" for key, value in state.items())
    return ",\n".join(map(_inner, state)) if isinstance(state, list) else to_text(state)


def _inner(value: Content) -> str:
    text = spelt_out(value)
    return f"({text})" if isinstance(value, dict) and value and "role" not in value else text or "none"
