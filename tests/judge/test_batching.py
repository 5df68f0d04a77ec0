import asyncio
import threading

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pilothouse_judge.local.batcher import Batcher
from pilothouse_judge.local.cache import TextCache
from pilothouse_judge.local.encoder import OVERLAP_TOKENS, WINDOW_TOKENS, split

LONG = [(number,) * WINDOW_TOKENS for number in range(100, 120)]
BROKEN = (-1,)


class Recorder:
    """Stands for the encoder: a window's vector is its first token."""

    def __init__(self):
        self.seen = []
        self.entered, self.may_return = threading.Event(), threading.Event()
        self.may_return.set()

    def embed(self, window):
        self.entered.set()
        self.may_return.wait()
        if window == BROKEN:
            raise ValueError("broken window")
        self.seen.append(window)
        return np.array(window[:1])


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
async def batcher(recorder):
    batcher = Batcher(recorder.embed)
    yield batcher
    await batcher.close()


@settings(deadline=None)
@given(st.integers(0, 3000))
@example(WINDOW_TOKENS)
@example(WINDOW_TOKENS + 1)
def test_windows_fit_overlap_and_cover_every_token(count):
    first, *rest = windows = split(range(count))
    assert all(len(window) <= WINDOW_TOKENS for window in windows)
    assert [*first, *(token for window in rest for token in window[OVERLAP_TOKENS:])] == list(range(count))


async def test_waiting_requests_share_a_batch_and_its_equal_windows(batcher, recorder):
    first, second = await asyncio.gather(batcher.embed([(1,), (2,)], "a"), batcher.embed([(2,), (3,)], "b"))
    assert (first.tolist(), second.tolist()) == ([[1], [2]], [[2], [3]])
    assert recorder.seen == [(1,), (2,), (3,)]


async def test_a_short_request_overtakes_a_long_one(batcher, recorder):
    await asyncio.gather(batcher.embed(LONG, "long"), batcher.embed([(1,)], "short"))
    assert recorder.seen == [LONG[0], (1,), *LONG[1:]]


async def test_a_cancelled_request_costs_only_the_batch_in_progress(batcher, recorder):
    recorder.may_return.clear()
    abandoned = asyncio.create_task(batcher.embed(LONG, "long"))
    await asyncio.to_thread(recorder.entered.wait)
    abandoned.cancel()
    recorder.may_return.set()
    await batcher.embed([(1,)], "short")
    assert recorder.seen == [*LONG[:2], (1,)]


async def test_batches_run_side_by_side_on_its_threads():
    both_running = threading.Barrier(2)

    def embed(window):
        both_running.wait(timeout=30)
        return np.array(window[:1])

    batcher = Batcher(embed, threads=2)
    vectors = await batcher.embed(LONG[:4], "long")
    await batcher.close()
    assert vectors.tolist() == [[100], [101], [102], [103]]


async def test_a_failure_stays_with_its_request(batcher):
    failed, served = await asyncio.gather(
        batcher.embed([BROKEN], "a"), batcher.embed([(1,)], "b"), return_exceptions=True
    )
    assert str(failed) == "broken window"
    assert served.tolist() == [[1]]


async def test_the_cache_drops_the_least_recently_used():
    computed = []

    async def upper(text):
        computed.append(text)
        return text.upper()

    cache = TextCache(2)
    for text in "abacab":
        assert await cache.get([text], upper) == [text.upper()]
    assert computed == list("abcb")
    assert await cache.get("wxyz", upper) == list("WXYZ")


async def test_the_cache_forgets_a_failure(batcher):
    cache = TextCache(2)
    with pytest.raises(ValueError, match="broken window"):
        await cache.get(["a"], lambda _: batcher.embed([BROKEN], "a"))
    (vectors,) = await cache.get(["a"], lambda _: batcher.embed([(1,)], "a"))
    assert vectors.tolist() == [[1]]


async def test_the_cache_finishes_what_a_caller_gave_up_on(batcher, recorder):
    cache = TextCache(2)
    recorder.may_return.clear()
    abandoned = asyncio.create_task(cache.get(["a"], lambda _: batcher.embed([(1,)], "a")))
    await asyncio.to_thread(recorder.entered.wait)
    abandoned.cancel()
    recorder.may_return.set()
    await cache.get(["a"], lambda _: batcher.embed([(2,)], "a"))
    assert recorder.seen == [(1,)]
