"""Turns text into windows of tokens and windows into unit vectors, in batches that requests share."""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

from pilothouse.errors import one_line
from pilothouse_judge.engines.local.features import unit_rows
from pilothouse_judge.engines.local.files import EncoderFiles, cannot_load
from pilothouse_judge.engines.local.quantisation import quantise_per_token
from pilothouse_judge.tenancy import current_tenant

# Without the special tokens around them. Longer windows cost more for each token, and blur more.
WINDOW_TOKENS = 126
# So that a phrase at the edge of one window is whole in the next.
OVERLAP_TOKENS = 16
_PROBE = "Does this text get the same vector alone as it gets in a padded batch, beside 4 shorter ones?"

# A batch stops growing here, which bounds how long a new request waits for the one in progress.
BATCH_TOKENS = 240
# Padding costs as much as text, so a batch takes only windows this near in length to its first.
_LENGTH_DIFFERENCES = (0, -1, 1, -2, -3)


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
                f"replace or delete {opening}, or set judge.encoder to another sentence encoder",
            ) from None
        self.can_batch = self._rows_are_independent()

    def tokenize(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens

    def embed(self, window: Window) -> Vector:
        vector: Vector = self._run([window])[0]
        return vector

    def embed_batch(self, windows: Sequence[Window]) -> Matrix:
        """Each row is exactly what `embed` gives for its window."""
        if self.can_batch:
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
            batched = self._run(windows)
        except Exception:  # Such as a model that takes one row only.
            return False
        return np.array_equal(batched, [self.embed(window) for window in windows])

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


@dataclass(eq=False, slots=True)
class _Job:
    window: Window
    vector: asyncio.Future[Vector]


_Lanes = dict[object, deque[_Job]]
_Batch = dict[Window, list[asyncio.Future[Vector]]]


class Batcher:
    """Packs the windows of all waiting requests into batches for the encoder's threads.

    There is no timer: a batch is made of what arrived while the last one ran.
    """

    def __init__(self, embed: Callable[[Sequence[Window]], Matrix], threads: int = 1) -> None:
        self._embed = embed
        self._width = threads
        # It may also hold jobs that have left with another's batch.
        self._tenants: dict[str, _Lanes] = {}
        # By length, oldest first.
        self._waiting: defaultdict[int, dict[_Job, None]] = defaultdict(dict)
        self._threads = ThreadPoolExecutor(threads, "judge-encoder")
        self._drains: list[asyncio.Task[None]] = []

    async def embed(self, windows: Sequence[Window], lane: object) -> Matrix:
        """A row for each window. Tenants take turns to start a batch, and so do a tenant's lanes."""
        jobs = [_Job(window, asyncio.Future()) for window in windows]
        self._tenants.setdefault(current_tenant(), {}).setdefault(lane, deque()).extend(jobs)
        for job in jobs:
            self._waiting[len(job.window)][job] = None
        self._drains = [drain for drain in self._drains if not drain.done()]
        for _ in range(min(len(windows), self._width - len(self._drains))):
            self._drains.append(asyncio.create_task(self._drain()))
        if len(jobs) == 1:
            return (await jobs[0].vector)[None]
        return np.array(await asyncio.gather(*(job.vector for job in jobs)))

    async def close(self) -> None:
        """Call it once the callers of `embed` are cancelled. It waits for the batches in progress."""
        await asyncio.gather(*self._drains)
        self._threads.shutdown()

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while first := self._next_in_turn():
            batch = self._batch_with(first)
            outcomes = await loop.run_in_executor(self._threads, self._run, list(batch))
            for waiters, outcome in zip(batch.values(), outcomes, strict=True):
                for waiter in waiters:
                    if waiter.cancelled():
                        continue
                    if isinstance(outcome, Exception):
                        waiter.set_exception(outcome)
                    else:
                        waiter.set_result(outcome)

    def _next_in_turn(self) -> _Job | None:
        while self._tenants:
            tenant = next(iter(self._tenants))
            lanes = self._tenants.pop(tenant)
            job = self._next_of(lanes)
            if lanes:
                self._tenants[tenant] = lanes
            if job:
                return job
        return None

    def _next_of(self, lanes: _Lanes) -> _Job | None:
        while lanes:
            lane = next(iter(lanes))
            jobs = lanes.pop(lane)
            while jobs:
                if self._take(job := jobs.popleft()):
                    if jobs:
                        lanes[lane] = jobs
                    return job
        return None

    def _take(self, job: _Job) -> bool:
        """Whether it was still wanted."""
        waiting = self._waiting[len(job.window)]
        if job not in waiting:
            return False
        del waiting[job]
        return not job.vector.cancelled()

    def _batch_with(self, first: _Job) -> _Batch:
        batch: _Batch = {first.window: [first.vector]}
        length = len(first.window)
        most = BATCH_TOKENS // max(length, 1)
        for difference in _LENGTH_DIFFERENCES:
            waiting = self._waiting[length + difference]
            while waiting and len(batch) < most:
                if self._take(job := next(iter(waiting))):
                    batch.setdefault(job.window, []).append(job.vector)
        return batch

    def _run(self, windows: Sequence[Window]) -> list[Vector | Exception]:
        try:
            return list(self._embed(windows))
        except Exception as error:  # It belongs to the request of the window that caused it.
            if len(windows) == 1:
                return [error]
            return [outcome for window in windows for outcome in self._run([window])]
