"""Turns text into windows of tokens, and windows into unit vectors."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

from pilothouse.errors import one_line
from pilothouse_judge.local.arrays import unit_rows
from pilothouse_judge.local.files import EncoderFiles, cannot_load
from pilothouse_judge.local.per_token import quantise_per_token

# Without the special tokens around them. Longer windows cost more for each token, and blur more.
WINDOW_TOKENS = 126
# So that a phrase at the edge of one window is whole in the next.
OVERLAP_TOKENS = 16
_PROBE = "Does this text get the same vector alone as it gets in a padded batch, beside 4 shorter ones?"

Window: TypeAlias = tuple[int, ...]
Vector: TypeAlias = NDArray[np.float32]
Matrix: TypeAlias = NDArray[np.float32]


def split(tokens: Sequence[int]) -> list[Window]:
    """Overlapping windows that cover every token. They are equally long, so none is a mere scrap."""
    span = len(tokens) - OVERLAP_TOKENS
    count = math.ceil(span / (WINDOW_TOKENS - OVERLAP_TOKENS))
    if count <= 1:
        return [tuple(tokens)]
    starts = [span * index // count for index in range(count + 1)]
    return [tuple(tokens[start : next_start + OVERLAP_TOKENS]) for start, next_start in pairwise(starts)]


class Encoder:
    def __init__(self, files: EncoderFiles) -> None:
        opening = files.tokenizer
        try:
            self._tokenizer = Tokenizer.from_file(str(files.tokenizer))
            # A tokenizer.json often asks for truncation and padding.
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            self._tokenizer.encode_special_tokens = True
            self._prefix, self._suffix = self._special_tokens()
            opening = files.model
            self._session = _open_session(files)
            self._input_names = [model_input.name for model_input in self._session.get_inputs()]
            # A model of another kind, or with too short a context, fails here instead of in a call.
            self.embed(tuple(self.tokenize("a")[:1] * WINDOW_TOKENS))
        except Exception as error:  # Neither library has a narrower base class.
            raise cannot_load(
                files.name,
                f"{opening.name} is unusable ({one_line(error)})",
                f"replace or delete {opening}, or set judge.encoder to another ONNX sentence encoder",
            ) from None
        self.shares_runs = self._rows_are_independent()

    def tokenize(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens

    def embed(self, window: Window) -> Vector:
        vector: Vector = self._run([window])[0]
        return vector

    def embed_batch(self, windows: Sequence[Window]) -> Matrix:
        """Each row is exactly what `embed` gives for its window."""
        if self.shares_runs:
            return self._run(windows)
        return np.array([self.embed(window) for window in windows])

    def _run(self, windows: Sequence[Window]) -> Matrix:
        rows = [[*self._prefix, *window, *self._suffix] for window in windows]
        width = max(map(len, rows))
        ids = np.array([row + [0] * (width - len(row)) for row in rows], np.int64)
        mask = np.array([[1] * len(row) + [0] * (width - len(row)) for row in rows], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        output = self._session.run(None, {name: inputs[name] for name in self._input_names})[0]
        if output.shape[:-1] != ids.shape:
            raise ValueError("its first output is not a vector for each token")
        output[mask == 0] = 0
        return unit_rows(output.sum(axis=1))

    def _rows_are_independent(self) -> bool:
        """That depends on the model, and on the order in which this CPU's kernels add."""
        tokens = self.tokenize(_PROBE)
        windows = [tuple(tokens[:length]) for length in (1, 5, 14, 15, len(tokens))]
        try:
            together = self._run(windows)
        except Exception:  # Such as a model that takes one row only.
            return False
        return np.array_equal(together, [self.embed(window) for window in windows])

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text."""
        bare = self.tokenize("a")
        wrapped = self._tokenizer.encode("a").ids
        start = wrapped.index(bare[0])
        return wrapped[:start], wrapped[start + len(bare) :]


def _open_session(files: EncoderFiles) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # The judge may share its process with the other services, and idle ONNX threads spin.
    options.intra_op_num_threads = 1
    model = quantise_per_token(files.model)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
