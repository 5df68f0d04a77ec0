"""The reference turn on Pilothouse in the callers' own process, on SQLite."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from bench.callers.logs import check_log
from bench.callers.system import System, check_counts, to_read_back
from pilothouse import AsyncClient


class Embedded(System):
    def __init__(self, client: AsyncClient) -> None:
        self._client = client

    async def turn_async(self, kind: str, request: str) -> tuple[str, str]:
        turn = await self._client.run(request, agent=kind)
        return turn.session_id, turn.answer

    async def check(self, requests: Mapping[str, str]) -> None:
        last_seqs = {
            each.session_id: each.last_seq async for each in self._client.list_sessions(page_size=500)
        }
        for session, request in to_read_back(requests):
            events = await self._client.events(session)
            check_log(request, events, last_seqs[session])
            check_counts(requests, last_seqs, len(events), "events")


@asynccontextmanager
async def started(folder: str) -> AsyncIterator[System]:
    config = Path(folder, "pilothouse.toml")
    async with AsyncClient.embedded(config, data_dir=Path(folder, "data"), workspace=folder) as client:
        yield Embedded(client)
