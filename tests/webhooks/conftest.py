import pytest

from tests.webhooks.receiver import SECRET, Receiver


@pytest.fixture
async def receiver(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    async with Receiver() as server:
        yield server
