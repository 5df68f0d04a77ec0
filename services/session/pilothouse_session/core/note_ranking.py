"""Ranks one user's notes for a query, by the words that they share with it and by their vectors."""

import base64
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pilothouse_session.core.search_terms import STEM_LETTERS, lookup_terms, phrase_of, query_phrases

_MOST_PHRASES = 24
# Among a few dozen notes they are rare enough to pass for a match.
_STOP_WORDS = frozenset(
    """a about an and any anything are as at be been but by can could did do does for from had has have he her
    him his how i if in is it its know me my of on or our s she should so t that the their them there they
    this to user was we were what when where which who whom whose why will with would you your""".split()  # noqa: SIM905
)
_ENDING = re.compile(r"(?<=[a-z]{4})(ies|ing|ed|es|[esy])$")
# How far a long note's matches count for less, as in BM25.
_LENGTH_PENALTY = 0.3
# What a match of all the query's words adds to a note's cosine.
_WORDS_WEIGHT = 0.3
# A note that has no vector yet is taken to be this near, if it has all the query's words.
_ASSUMED_COSINE = 0.6
# Under it, a note that shares no word with the query is left out.
_LEAST_COSINE = 0.15
# About what a Table takes besides its vectors.
_BYTES_OF_A_TABLE, _BYTES_OF_A_NOTE = 2000, 200


def sought_phrases(query: str) -> list[str]:
    """What to look for in a note's terms. A word that has lost its ending matches any that starts with it."""
    terms = [term for term in lookup_terms(phrase_of(query)) if term not in _STOP_WORDS]
    stems = [_ENDING.sub("", term) for term in terms]
    single = [f" {stem}" if stem.isalpha() and len(stem) >= STEM_LETTERS else f" {stem} " for stem in stems]
    # Such as `A-4821`, whose parts also count one by one.
    codes = [each for each in query_phrases(query) if each.count(" ") > 2 and re.search("[0-9]", each)]
    return list(dict.fromkeys([*codes[: _MOST_PHRASES // 4], *single]))[:_MOST_PHRASES]


def pack(vector: Sequence[float]) -> str:
    """A signed byte for each value, in base64, so that a store can join many into one text."""
    values = np.array(vector, np.float32)
    scaled = np.round(values * 127 / (np.abs(values).max() or 1)).astype(np.int8)
    # To a multiple of three bytes, which needs no padding in base64.
    return base64.b64encode(np.pad(scaled, (0, -len(scaled) % 3)).tobytes()).decode()


def _unpack(vectors: Sequence[str], width: int) -> NDArray[np.int8]:
    """Zeros for one that is empty."""
    rows = np.zeros((len(vectors), width), np.int8)
    if joined := base64.b64decode("".join(vectors)):
        rows[[bool(each) for each in vectors]] = np.frombuffer(joined, np.int8).reshape(-1, width)
    return rows


def _norms(rows: NDArray[np.int8]) -> NDArray[np.float32]:
    """NaN for a row of zeros."""
    squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float32)
    return np.sqrt(np.where(squares > 0, squares, np.float32("nan")))


def _cosines(query: str, rows: NDArray[np.int8], norms: NDArray[np.float32]) -> NDArray[np.float64]:
    asked = _unpack([query], rows.shape[1])
    # Not `@`, whose library would start a thread for each core.
    products = np.einsum("ij,j->i", rows, asked[0].astype(np.float32))
    return np.asarray(products / norms / _norms(asked), np.float64)


@dataclass(frozen=True, slots=True)
class Table:
    """What ranking needs of all of one user's notes, the newest first. It has none of their words."""

    # The tag of the encoder whose vectors it has.
    encoder: str
    ids: list[str]
    positions: dict[str, int]
    # Of each note: when it was written, the length of its terms, and 1 if it is shared.
    facts: NDArray[np.int64]
    vectors: NDArray[np.int8]
    norms: NDArray[np.float32]

    @staticmethod
    def empty(encoder: str, packed: str) -> "Table":
        """For vectors as long as that one."""
        vectors = np.zeros((0, len(packed) * 3 // 4), np.int8)
        return Table(encoder, [], {}, np.zeros((0, 3), np.int64), vectors, _norms(vectors))

    @property
    def size(self) -> int:
        return _BYTES_OF_A_TABLE + _BYTES_OF_A_NOTE * len(self.ids) + self.vectors.nbytes

    def written_ms(self, position: int) -> int:
        return int(self.facts[position, 0])

    def without_vector(self) -> list[int]:
        return list(np.flatnonzero(np.isnan(self.norms)).tolist())

    def updated(self, rows: Sequence[Sequence[str]]) -> "Table":
        """With these rows of `notes.written_since`, which are newer than any note that is not among them."""
        if not rows:
            return self
        times, ids, lengths, shared, encoders, packed = zip(
            *sorted(rows, key=lambda row: -int(row[0])), strict=True
        )
        own = [each if tag == self.encoder else "" for tag, each in zip(encoders, packed, strict=True)]
        vectors = _unpack(own, self.vectors.shape[1])
        facts = np.array([list(map(int, column)) for column in (times, lengths, shared)], np.int64).T
        if (
            list(ids) == self.ids[: len(ids)]
            and np.array_equal(facts, self.facts[: len(ids)])
            and np.array_equal(vectors, self.vectors[: len(ids)])
        ):
            return self
        kept = np.ones(len(self.ids), bool)
        kept[[self.positions[each] for each in ids if each in self.positions]] = False
        all_ids = [*ids, *itertools.compress(self.ids, kept.tolist())]
        return Table(
            self.encoder,
            all_ids,
            dict(zip(all_ids, itertools.count())),
            np.concatenate([facts, self.facts[kept]]),
            np.concatenate([vectors, self.vectors[kept]]),
            np.concatenate([_norms(vectors), self.norms[kept]]),
        )

    def rank(
        self,
        matches: Mapping[str, str],
        query: str,
        late: Mapping[str, str],
        limit: int,
        *,
        only_shared: bool,
    ) -> list[str]:
        """`query` is a packed vector, or empty. `late` has vectors that the table lacks, by the note's id."""
        among = np.flatnonzero(self.facts[:, 2]) if only_shared else np.arange(len(self.ids))
        if not len(among):
            return []
        known = {self.positions[each]: has for each, has in matches.items() if each in self.positions}
        has = np.zeros((len(self.ids), len(next(iter(known.values()), ""))), bool)
        if known:
            marks = np.frombuffer("".join(known.values()).encode(), np.uint8)
            has[list(known)] = marks.reshape(len(known), -1) == ord("1")
        by_vector = None
        if query:
            near = _cosines(query, self.vectors, self.norms)
            rows = _unpack(list(late.values()), self.vectors.shape[1])
            near[[self.positions[each] for each in late]] = _cosines(query, rows, _norms(rows))
            by_vector = near[among]
        order = best(word_scores(has[among], self.facts[among, 1]), by_vector, limit)
        return [self.ids[among[each]] for each in order]


def word_scores(has: NDArray[np.bool_], lengths: NDArray[np.int64]) -> NDArray[np.float64]:
    """About 1 for a note with all of the query's phrases. The rarer a phrase, the more it counts."""
    counts, sizes = has.sum(axis=0), lengths + 1
    rarity = np.log1p((len(has) - counts + 0.5) / (np.maximum(counts, 1) + 0.5))
    shares = (has * rarity).sum(axis=1) / (rarity.sum() or 1)
    return np.asarray(shares / (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * sizes / sizes.mean()))


def best(by_words: NDArray[np.float64], by_vector: NDArray[np.float64] | None, limit: int) -> list[int]:
    """The positions of the notes that match, best first. Of equals, the earlier comes first."""
    scores, is_match = by_words, by_words > 0
    if by_vector is not None:
        near = np.where(np.isnan(by_vector), _ASSUMED_COSINE * by_words, by_vector)
        scores, is_match = near + _WORDS_WEIGHT * by_words, is_match | (near >= _LEAST_COSINE)
    found = np.flatnonzero(is_match)
    return [int(position) for position in found[np.argsort(-scores[found], kind="stable")[:limit]]]
