"""Turns a prompt into the model's inputs, and its logits into a probability for each answer."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from pilothouse_judge.engines.local.features import Array
from pilothouse_judge.engines.local.reader.prompts import Prompt

# Of one option with its description. The rest of it is left to the encoder.
OPTION_TOKENS = 48

Prefix = tuple[int, ...]


@dataclass(frozen=True)
class Inputs:
    """With prefixes, the result has a row of logits for each. Without, each span's mean vector."""

    tokens: list[int]
    # The starts of answers, after each of which the model is to score the candidates.
    prefixes: list[Prefix]
    candidates: list[int]
    spans: Sequence[tuple[int, int]] = ()


class Tokens:
    def __init__(self, path: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(path))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        # A state that spells out a special token is still text.
        self._tokenizer.encode_special_tokens = True
        self._end: int = self._tokenizer.encode("").ids[-1]
        self._unknown = self._tokenizer.token_to_id("<unk>")

    def of(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        # The model's own vocabulary may still match the spelling.
        return [token for token in ids if token != self._end]

    def unknown_share(self, text: str) -> float:
        """Of the text's letters, those that the model has no token for. Without any, of its signs."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        unknown = "".join(text[start:end] for token, (start, end) in spans if token == self._unknown)
        counts = str.isalpha if any(map(str.isalnum, text)) else lambda character: not character.isspace()
        return sum(map(counts, unknown)) / max(1, sum(map(counts, text)))

    def can_spell(self, prompt: Prompt) -> bool:
        """Whether each answer has a token that the model knows, and differs from the others in its tokens."""
        spelt = [tuple(self._clipped(texts[0])) for texts in prompt.answers]
        blank = {self._unknown, self._tokenizer.token_to_id("▁")}
        return len(set(spelt)) == len(spelt) and not any(blank.issuperset(each) for each in spelt)

    def inputs(self, prompt: Prompt) -> tuple[Inputs, "Answers"]:
        tokens = self.of(prompt.text)
        for option in prompt.options:
            tokens += self._clipped(f"- {option}")
        answers = Answers([[(*self._clipped(text), self._end) for text in texts] for texts in prompt.answers])
        return Inputs([*tokens, self._end], answers.prefixes, answers.candidates), answers

    def for_pooling(self, text: str, spans: Sequence[tuple[int, int]]) -> Inputs:
        """`spans` are of characters. A token belongs to the one that it ends in."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        placed = zip(encoding.ids, encoding.offsets, strict=True)
        ids, ends = zip(*((token, end) for token, (_, end) in placed if token != self._end), strict=True)
        ends += (len(text),)
        found = [(bisect(ends, start), bisect(ends, end)) for start, end in spans]
        return Inputs([*ids, self._end], [], [], [(first, max(last, first + 1)) for first, last in found])

    def _clipped(self, option: str) -> list[int]:
        return self.of(option)[:OPTION_TOKENS]


class Answers:
    """The answers as a tree of tokens. Only its branches are scored, so length costs no probability."""

    def __init__(self, spellings: Sequence[Sequence[Prefix]]) -> None:
        self._spellings = spellings
        following = defaultdict[Prefix, set[int]](set)
        for answer in (answer for each in spellings for answer in each):
            for length, token in enumerate(answer):
                following[answer[:length]].add(token)
        self._branches = {
            prefix: sorted(tokens) for prefix, tokens in following.items() if len(tokens) > 1 or not prefix
        }
        self.prefixes = sorted({each[:length] for each in self._branches for length in range(len(each) + 1)})
        self.candidates = sorted({token for tokens in self._branches.values() for token in tokens})

    def log_probabilities(self, logits: Sequence[Sequence[float]]) -> Array:
        """For each outcome, over all of its spellings."""
        steps: dict[Prefix, float] = {}
        for prefix, tokens in self._branches.items():
            row = logits[self.prefixes.index(prefix)]
            scores = np.array([row[self.candidates.index(token)] for token in tokens], np.float64)
            scores -= np.logaddexp.reduce(scores)
            steps |= {(*prefix, token): score for token, score in zip(tokens, scores, strict=True)}

        def total(answer: Prefix) -> float:
            return sum(steps.get(answer[: length + 1], 0.0) for length in range(len(answer)))

        return np.array([np.logaddexp.reduce([total(answer) for answer in each]) for each in self._spellings])
