"""Ranks one user's notes for a query, by the words that they share with it and by their vectors."""

import base64
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pilothouse_session.core.search_terms import lookup_terms, phrase_of, query_phrases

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


def sought_phrases(query: str) -> list[str]:
    """What to look for in a note's terms. A word that has lost its ending matches any that starts with it."""
    terms = [term for term in lookup_terms(phrase_of(query)) if term not in _STOP_WORDS]
    stems = [_ENDING.sub("", term) for term in terms]
    single = [f" {stem}" if stem.isalpha() and len(stem) >= 4 else f" {stem} " for stem in stems]
    # Such as `A-4821`, whose parts also count one by one.
    codes = [each for each in query_phrases(query) if each.count(" ") > 2 and re.search("[0-9]", each)]
    return list(dict.fromkeys([*codes[: _MOST_PHRASES // 4], *single]))[:_MOST_PHRASES]


def pack(vector: Sequence[float]) -> str:
    """A signed byte for each value, in base64, so that a store can join many into one text."""
    values = np.array(vector, np.float32)
    scaled = np.round(values * 127 / (np.abs(values).max() or 1)).astype(np.int8)
    # To a multiple of three bytes, which needs no padding in base64.
    return base64.b64encode(np.pad(scaled, (0, -len(scaled) % 3)).tobytes()).decode()


def cosines(query: str, vectors: Sequence[str]) -> NDArray[np.float64]:
    """Of packed vectors. NaN for one that is empty."""
    joined = base64.b64decode("".join([query, *vectors]))
    rows = np.frombuffer(joined, np.int8).reshape(-1, len(query) * 3 // 4).astype(np.float32)
    lengths = np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1)
    found = np.full(len(vectors), np.nan)
    # Not `@`, whose library would start a thread for each core.
    found[[bool(each) for each in vectors]] = (
        np.einsum("ij,j->i", rows[1:], rows[0]) / lengths[1:] / lengths[0]
    )
    return found


def word_scores(matches: Sequence[str], lengths: Sequence[int]) -> NDArray[np.float64]:
    """About 1 for a note with all of the query's phrases. The rarer a phrase, the more it counts."""
    has = np.frombuffer("".join(matches).encode(), np.uint8).reshape(len(matches), len(matches[0])) == ord(
        "1"
    )
    counts, sizes = has.sum(axis=0), np.array(lengths) + 1
    rarity = np.log1p((len(matches) - counts + 0.5) / (np.maximum(counts, 1) + 0.5))
    shares = (has * rarity).sum(axis=1) / (rarity.sum() or 1)
    return np.asarray(shares / (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * sizes / sizes.mean()))


def best(by_words: NDArray[np.float64], by_vector: NDArray[np.float64] | None, limit: int) -> list[int]:
    """The positions of the notes that match, best first. Of equals, the earlier comes first."""
    scores, is_match = by_words, by_words > 0
    if by_vector is not None:
        near = np.where(np.isnan(by_vector), _ASSUMED_COSINE * by_words, by_vector)
        scores, is_match = near + _WORDS_WEIGHT * by_words, is_match | (near >= _LEAST_COSINE)
    order = np.argsort(-scores, kind="stable")
    return [int(position) for position in order[is_match[order]][:limit]]
