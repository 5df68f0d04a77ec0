"""A runner holds nothing for a session that stays idle."""

import asyncio

import pytest
from cachetools import TLRUCache

from pilothouse._log.history import History
from pilothouse._server import histories
from tests.support.model_server import say


async def test_an_idle_sessions_history_is_dropped_and_read_again_for_its_next_turn(rig, monkeypatch):
    dropped = asyncio.Event()

    class Watched(TLRUCache):
        def expire(self, time=None):
            if expired := super().expire(time):
                dropped.set()
            return expired

    monkeypatch.setattr(histories, "_CACHE_SECONDS", 0.1)
    monkeypatch.setattr(histories, "TLRUCache", Watched)
    rig.model.script(say("One."), say("Two."))
    session = await rig.start()
    await rig.client.run("First.", session_id=session)

    await dropped.wait()

    assert not rig.runner.service._histories._cache
    assert (await rig.client.run("Second.", session_id=session)).answer == "Two."
    assert "First." in str(rig.model.requests[-1])


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [([1, 1, 1, 1, 1], [1, 2, 3, 4]), ([600, 300, 300], [1, 2]), ([1, 5000], [1])],
    ids=["sessions", "bytes", "one over the limit"],
)
def test_the_oldest_histories_make_room_for_the_newest(monkeypatch, sizes, kept):
    monkeypatch.setattr(histories, "_CACHED_SESSIONS", 4)
    monkeypatch.setattr(histories, "_CACHED_BYTES", 1000)
    monkeypatch.setattr(histories, "bytes_held", lambda history: history.seq)
    cache = histories.HistoryCache()
    for number, size in enumerate(sizes):
        history = History()
        history.seq = size
        cache.put_back(str(number), history)

    assert [number for number in range(len(sizes)) if cache.take(str(number)).seq] == kept
