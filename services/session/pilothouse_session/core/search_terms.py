"""Turns text into search terms. The stores see only these, so both find the same sessions.

A text becomes its terms in order, with a space around each. A word of a query becomes a phrase in the same
way, and matches wherever that phrase is a substring. So `A-4821` finds `a` followed by `4821`.
"""

import bisect
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

# A long text is indexed in pieces. They overlap by more than a query's length, so no phrase is cut in two.
MAX_QUERY_LENGTH = 500
_PIECE_LENGTH = 16_000
_OVERLAP = 2 * MAX_QUERY_LENGTH

_EXCERPT_BEFORE, _EXCERPT_LENGTH = 50, 160

# Latin, Greek and Cyrillic accents, Hebrew and Arabic vowel points, and characters that show nothing.
_IGNORED = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670"
    "\u00ad\u200c\u200d\u2060\ufe00-\ufe0f\ufeff]"
)
# Unicode does not take these apart.
_PLAIN_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"}
_STROKED = re.compile(f"[{''.join(_PLAIN_LETTERS)}]")
# Where no space marks the end of a word: Thai, Lao, Myanmar, Khmer, Chinese, Japanese, Korean and emoji.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17d3\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\uf900-\ufaff\U0001f300-\U0001faff\U00020000-\U000323af"
)
# `\w` leaves out the vowel signs of Indic scripts.
_INDIC = "\u0900-\u0963\u0966-\u0dff"
# So that `ORD4821` is found by its number.
_NUMBER = re.compile("[0-9]{3,}")
_LONGEST_TERM = 64
# ASCII is several times quicker to split with tables than with a pattern.
_ASCII = [chr(code) for code in range(256)]
_ONLY_TERMS = bytes(ord(each if each.isascii() and each.isalnum() else " ") for each in _ASCII)
_SHAPES = bytes(ord("0" if each.isdigit() else "a" if each.isalpha() else " ") for each in _ASCII)

# A note's word is indexed by so many letters, and so can be found by any start of it that is no shorter.
STEM_LETTERS = 4


def phrase_of(text: str) -> str:
    """Empty if the text has no terms."""
    folded = _fold(text)
    terms = _plain_terms(folded) if folded.isascii() else None
    joined = " ".join(_terms(_NUMBER.sub(r" \g<0> ", folded)) if terms is None else terms)
    return f" {joined} " if joined else ""


def _plain_terms(folded: str) -> list[str] | None:
    """None if a word has to be cut, before or after a number or for its length."""
    spaced = folded.encode().translate(_ONLY_TERMS)
    shape = spaced.translate(_SHAPES)
    if b"a000" in shape or b"000a" in shape or b"a" * _LONGEST_TERM in shape.replace(b"0", b"a"):
        return None
    return spaced.decode().split()


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    bare = _IGNORED.sub("", unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()))
    return unicodedata.normalize("NFC", _STROKED.sub(lambda letter: _PLAIN_LETTERS[letter[0]], bare))


def _terms(folded: str) -> Iterator[str]:
    """Unspaced text gives each character and each pair: `a ab b bc c`."""
    # Compiled at its first use, since its ranges take a while.
    letter = rf"[^\W_{_UNSPACED}]|[{_INDIC}]"
    for run, word in re.findall(rf"([{_UNSPACED}]+)|((?:{letter}){{1,{_LONGEST_TERM}}})", folded):
        yield word or run[0]
        for end in range(1, len(run)):
            yield run[end - 1 : end + 1]
            yield run[end]


def lookup_terms(phrase: str) -> list[str]:
    """What to ask an index for. A pair says more than its two characters, which are far more common."""
    terms = dict.fromkeys(phrase.split())
    paired = {character for term in terms if len(term) == 2 and not term.isascii() for character in term}
    return [term for term in terms if term not in paired]


def query_phrases(query: str) -> list[str]:
    """The longest first. Chinese and Japanese punctuation separates words as a space does."""
    phrases = dict.fromkeys(map(phrase_of, re.split("[\\s\u3001\u3002\uff0c]+", query)))
    return sorted(filter(None, phrases), key=len, reverse=True)


def piece_count(text: str) -> int:
    return -(-len(text) // _PIECE_LENGTH)


def piece_of(text: str, number: int) -> str:
    start = number * _PIECE_LENGTH
    return text[
        _space_near(text, start) if start else 0 : _space_near(text, start + _PIECE_LENGTH + _OVERLAP)
    ]


def _space_near(text: str, place: int) -> int:
    """So that no word is cut into two that were never written."""
    gap = re.search(r"\W", text[place : place + _OVERLAP // 4])
    return place + (gap.start() if gap else 0)


def excerpt(text: str, phrase: str) -> str:
    """One line from around the first match."""
    line, start = " ".join(text.split()), 0
    if len(line) > _EXCERPT_LENGTH:
        start = max(0, _place_of(line, phrase) - _EXCERPT_BEFORE)
        start += line[start : start + _EXCERPT_BEFORE // 2].find(" ") + 1 if start else 0
    end = start + _EXCERPT_LENGTH
    return f"{'…' * (start > 0)}{line[start:end]}{'…' * (end < len(line))}"


def _place_of(line: str, phrase: str) -> int:
    """Folding changes lengths, so a place in the folded line is traced back."""
    terms = phrase.split()
    paired = set(terms).difference(lookup_terms(phrase))
    written = [term for term in terms if not (len(term) == 2 and paired.issuperset(term))]
    before = r"(?<![a-z])" if terms[0].isascii() and not terms[0].isdigit() else ""
    after = r"(?![a-z])" if terms[-1].isascii() and not terms[-1].isdigit() else ""
    folded = _fold(line)
    found = re.search(before + r"[\W_]*".join(map(re.escape, written)) + after, folded)
    place = found.start() if found else 0
    if len(folded) == len(line):
        return place
    return bisect.bisect_left(range(len(line)), place, key=lambda end: len(_fold(line[:end])))


def metadata_digests(tenant: str, metadata: bytes) -> list[str]:
    """One for each key with its value. Equal JSON values give the same one, however they were written."""
    pairs = json.loads(metadata, parse_float=_number).items() if metadata else ()
    return [
        hashlib.sha256(json.dumps([tenant, key, value], sort_keys=True).encode()).hexdigest()[:32]
        for key, value in pairs
    ]


def _number(text: str) -> Any:
    number = float(text)
    return int(number) if number.is_integer() else number
