"""Tells which languages an agent was taught, from its examples, and whether a message is in another."""

from collections import Counter
from collections.abc import Sequence

import regex

from pilothouse_judge.identifier import WIDESPREAD, language_identifier

_LONGEST_TEXT = 1000
_MOST_EXAMPLES = 600
# One word could be a name, or belong to many languages.
_LEAST_WORDS = 2
# How much likelier than every taught language another must be. Less will do if there are several words, and
# no example has any of them.
_LIKELIER, _LIKELIER_IF_UNFAMILIAR = 30, 4
# In plain letters, a language that is not widespread must be this much likelier still.
_RARITY = 30
# The least probability of the examples' language.
_CLEAR = 0.8
# One example that looks foreign may be an accident.
_LEAST_EXAMPLES = 2

# Codes, numbers and addresses, and names: words with a capital inside a sentence.
_NOT_PROSE = regex.compile(r"(?<![!-~])[!-~]*[\d@/_][!-~]*|(?<=[\p{L}\d,] +)\p{Lu}[\p{L}'-]*")
# In a script without spaces, each letter counts.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{M}}]--[{_UNSPACED}]]+", regex.V1)


class Languages:
    def __init__(self, examples: Sequence[str]) -> None:
        """It blocks."""
        self._identifier = language_identifier()
        self._words = {word for text in examples for word in _WORD.findall(text[:_LONGEST_TEXT].casefold())}
        sample = [_prose(text) for text in examples[:: len(examples) // _MOST_EXAMPLES + 1]]
        chances = self._chances("\n".join(sample))
        main = max(chances, key=chances.__getitem__)
        # A few words of examples show no language, and then every one counts as taught.
        self.taught = {main} if chances[main] >= _CLEAR else set(chances)
        others = Counter(self._other(text, _LIKELIER) for text in sample)
        self.taught |= {name for name, count in others.items() if name and count >= _LEAST_EXAMPLES}

    def untaught(self, text: str) -> str:
        """The text's language as its ISO 639-1 code, if it is clearly none of the taught ones."""
        prose = _prose(text)
        words = _WORD.findall(prose)
        familiar = sum(word in self._words for word in words)
        if 2 * familiar > len(words):
            return ""
        is_unfamiliar = not familiar and len(words) > _LEAST_WORDS
        return self._other(prose, _LIKELIER_IF_UNFAMILIAR if is_unfamiliar else _LIKELIER)

    def likeliest(self, text: str) -> str:
        """Of the taught ones."""
        return max(sorted(self.taught), key=self._chances(_prose(text)).__getitem__)

    def _other(self, prose: str, likelier: float) -> str:
        if len(_WORD.findall(prose)) < _LEAST_WORDS:
            return ""
        chances = self._chances(prose)
        taught = max(chances[name] for name in self.taught)
        if prose.isascii():
            chances = {
                name: chance / (1 if name in WIDESPREAD else _RARITY) for name, chance in chances.items()
            }
        best = max(chances, key=chances.__getitem__)
        return best if chances[best] > likelier * taught else ""

    def _chances(self, prose: str) -> dict[str, float]:
        # Those with longer codes are mostly dialects, for which a careless message is easily taken.
        return {name: chance for name, chance in self._identifier.rank(prose) if len(name) == 2}


def _prose(text: str) -> str:
    text = text[:_LONGEST_TEXT]
    return _NOT_PROSE.sub(" ", text.lower() if text.isupper() else text).lower()
