"""What the local engine sees of a state: its text as prose, the vectors of that, and its n-grams.

Stored heads were fitted to these features, so a change here needs a new head format.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from pilothouse._common.text import storable
from pilothouse_judge.questions import Content

_WORD_BREAK = re.compile(r"_+|(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])[./-](?=[A-Za-z])")

_TOKEN = re.compile(r"-*\w+|[^\w\s]+")
_CHARACTERS = (3, 4)
# Thai, Lao, Burmese, Khmer, Japanese and Chinese, whose words have no spaces between them.
_UNSPACED = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]+"
)
_LONGEST_COMMON_WORD = 16

_FLAG = re.compile(r"\s--?[A-Za-z]")
_LETTERS = re.compile(r"[a-z]+")
# About half of all commands have a flag, and hardly any prose does.
_LEAST_SHARE_WITH_FLAGS = 0.2
# A command's own n-grams are found on the event loop, so only in this much of it.
_COMMAND_CHARACTERS = 1000
_PLACED_TOKENS = 5
_MOST_COUNTED_WORDS = 6


Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Features:
    # A unit vector for each window.
    windows: Array
    grams: Array
    text: str


def state_text(state: Content, fields: Sequence[str] = ()) -> str:
    """A state that has none of the fields is read whole, and a lone field reads like a plain state."""
    if isinstance(state, dict) and (chosen := {field: state[field] for field in fields if field in state}):
        return to_text(chosen[fields[0]] if len(fields) == 1 else chosen)
    return to_text(state)


def to_text(content: Content) -> str:
    """Plain prose for the encoder. JSON keeps its keys and values, without the punctuation."""
    match content:
        case None:
            return ""
        case str():
            # An escape in JSON can name half a surrogate pair.
            return storable(content).strip()
        case list():
            return "\n".join(map(_value_text, content))
        case dict():
            return "\n".join(f"{_words(key)}: {_value_text(value)}" for key, value in content.items())
    return json.dumps(content)


def option_text(name: str, description: Content) -> str:
    described = to_text(description)
    return f"{_words(name)}: {described}" if described else _words(name)


def _value_text(value: Content) -> str:
    return "null" if value is None else to_text(value)


def _words(identifier: str) -> str:
    return _WORD_BREAK.sub(" ", storable(identifier))


def ngrams(text: str) -> Array:
    """Sorted hashes of word and character n-grams. They tell `-f` from `-n`, which an encoder blurs."""
    tokens = _tokens(text)
    pairs = [f"p {first} {second}" for first, second in pairwise(["", *tokens, ""])]
    # The first word of a command or a question colours each of the others.
    pairs += [f"f {tokens[0]} {token}" for token in tokens[1:]]
    hashes = set(_hashed(pairs))
    for token in set(tokens):
        hashes.update(_of_common_word(token) if len(token) <= _LONGEST_COMMON_WORD else _of_word(token))
    if not text.isascii():
        # Most of their words are one or two characters long.
        runs = _UNSPACED.findall(text)
        hashes.update(
            _hashed([run[at : at + size] for run in runs for size in (1, 2) for at in range(len(run))])
        )
    return np.sort(np.fromiter(hashes, np.uint32, len(hashes)))


def are_commands(texts: Sequence[str]) -> bool:
    return sum(bool(_FLAG.search(text)) for text in texts) >= _LEAST_SHARE_WITH_FLAGS * len(texts)


def with_command_grams(grams: Array, command: str) -> Array:
    """Adds what matters in a command line and not in prose."""
    start = command[:_COMMAND_CHARACTERS]
    words = start.split()
    # `git tag` lists, and `git tag v1` writes.
    count = min(len(words), _MOST_COUNTED_WORDS)
    added = [f"n {' '.join(words[:leading])} {count}" for leading in range(3)]
    # `delete` is a subcommand in one place, and a name in another.
    added += [f"a {at} {token.lstrip('-')}" for at, token in enumerate(_tokens(start)[:_PLACED_TOKENS])]
    # `--delete`, `batch-delete` and `delete` are one verb.
    added += [f"v {word}" for word in _LETTERS.findall(start.lower())]
    return np.union1d(grams, np.fromiter(_hashed(added), np.uint32))


def _tokens(text: str) -> list[str]:
    # The case of a flag is its meaning.
    return [token if token[0] == "-" else token.lower() for token in _TOKEN.findall(text)]


def _of_word(token: str) -> tuple[int, ...]:
    word = f" {token} "
    pieces = [word[at : at + size] for size in _CHARACTERS for at in range(len(word) - size + 1)]
    return tuple(_hashed([f"w {token}", *pieces]))


_of_common_word = lru_cache(maxsize=4096)(_of_word)


def _hashed(grams: Sequence[str]) -> Iterator[int]:
    return map(crc32, map(str.encode, grams))


@dataclass(frozen=True)
class Vocabulary:
    # Sorted.
    hashes: Array
    # Inverse document frequencies.
    idf: Array

    @staticmethod
    def of(documents: Sequence[Array], most: int) -> "Vocabulary":
        """Keeps the commonest n-grams."""
        hashes, counts = np.unique(np.concatenate(documents), return_counts=True)
        kept = np.sort(np.argsort(-counts, kind="stable")[:most])
        return Vocabulary(hashes[kept], np.log((len(documents) + 1) / counts[kept]).astype(np.float32))

    def find(self, grams: Array) -> tuple[Array, Array]:
        """The places of those that it knows, and their weights as a unit vector."""
        places = self.hashes.searchsorted(grams)
        places = places[self.hashes.take(places, mode="clip") == grams]
        return places, unit_rows(self.idf[places])


# SciPy has the next two, but serving does not import it.
def softmax(logits: Array) -> Array:
    weights: Array = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def unit_rows(rows: Array) -> Array:
    """A row of zeros stays so."""
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12))
