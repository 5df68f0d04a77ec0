"""Word and character n-grams, which see the spelling that an encoder blurs, such as `-f` against `-n`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from zlib import crc32

import numpy as np

from pilothouse_judge.local.arrays import Array, unit_rows

_TOKEN = re.compile(r"-*\w+|[^\w\s]+")
_CHARACTERS = (3, 4)
_LONGEST_COMMON_WORD = 16


def ngrams(text: str) -> Array:
    """The distinct hashes, sorted. Heads store them, so a change here needs a new head format."""
    # The case of a flag is its meaning.
    tokens = [token if token[0] == "-" else token.lower() for token in _TOKEN.findall(text)]
    pairs = [f"p {first} {second}" for first, second in pairwise(["", *tokens, ""])]
    # The first word of a command or a question colours each of the others.
    pairs += [f"f {tokens[0]} {token}" for token in tokens[1:]]
    hashes = set(_hashed(pairs))
    for token in set(tokens):
        hashes.update(_of_common_word(token) if len(token) <= _LONGEST_COMMON_WORD else _of_word(token))
    return np.sort(np.fromiter(hashes, np.uint32, len(hashes)))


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
    rarity: Array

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
        return places, unit_rows(self.rarity[places])
