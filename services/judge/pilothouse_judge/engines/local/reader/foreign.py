"""Who answers about a state that is clearly not English, and how surely. The default models are English."""

import asyncio
import re
from collections.abc import Sequence

from pilothouse.config._judge import DEFAULT_ENCODER
from pilothouse_judge.engines.local.reader.tokens import Tokens
from pilothouse_judge.identifier import ENGLISH, WIDESPREAD, language_identifier
from pilothouse_judge.questions import Choice, Question

# Halves the log odds.
_POWER = 0.5
# In a script that the reader lacks, the default encoder is little better than chance.
_POWER_OF_ENCODER = 0.25
_LEAST_WORDS = 3
# The reader spells English in fewer tokens a word, so English hardly ever waits for the identifier.
_TOKENS_A_WORD = 1.6
_CLEAR = 0.9
# Codes, paths and addresses are no words.
_WORD = re.compile(r"(?<![\w/@.-])[^\W\d_]+(?![\w/@-])")


def is_for_encoder(question: Question, encoder: str) -> bool:
    """Whether the encoder does better than the reader outside English.

    It only matches a state with the options' texts. Where the instructions decide, it is at chance.
    """
    return (
        encoder != DEFAULT_ENCODER
        and isinstance(question, Choice)
        and (not question.instructions or any(question.options.values()))
    )


async def is_foreign(state: str, tokens: Tokens) -> bool:
    words = _WORD.findall(state.lower())
    prose = " ".join(words)
    if len(words) < _LEAST_WORDS or len(tokens.of(prose)) < _TOKENS_A_WORD * len(words):
        return False
    return await asyncio.to_thread(_is_foreign, prose)


async def tempered_if_foreign(answer: list[float], state: str, tokens: Tokens) -> list[float]:
    return _flattened(answer, _POWER) if await is_foreign(state, tokens) else answer


def tempered_for_script(answer: Sequence[float], encoder: str) -> Sequence[float]:
    """The encoder's answer about a state in a script that the reader lacks."""
    return _flattened(answer, _POWER_OF_ENCODER) if encoder == DEFAULT_ENCODER else answer


def _flattened(answer: Sequence[float], power: float) -> list[float]:
    flattened = [probability**power for probability in answer]
    total = sum(flattened)
    return [each / total for each in flattened]


def _is_foreign(prose: str) -> bool:
    chances: dict[str, float] = dict(language_identifier().rank(prose))
    names = WIDESPREAD if prose.isascii() else chances.keys()
    return sum(chances[name] for name in names if name != ENGLISH) >= _CLEAR
