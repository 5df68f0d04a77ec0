"""The reference turn on Pilothouse's four processes, through the Python client."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from bench.callers.logs import check_log
from bench.callers.system import System, to_read_back
from bench.postgres import query
from bench.stream import relayed_logs, stream_state, until_consumed, until_relayed
from bench.workload import WrongResult
from pilothouse import AsyncClient


class Cluster(System):
    def __init__(self, client: AsyncClient, database_url: str, nats_url: str) -> None:
        self._client = client
        self._database_url = database_url
        self._nats_url = nats_url
        self._checked_until = 0

    async def turn_async(self, kind: str, request: str) -> tuple[str, str]:
        turn = await self._client.run(request, agent=kind)
        return turn.session_id, turn.answer

    async def settle(self) -> None:
        await until_relayed(self._database_url)
        await until_consumed(self._nats_url)

    async def check(self, requests: Mapping[str, str]) -> None:
        stored = dict(
            query(self._database_url, "SELECT id, seq FROM sessions WHERE id = ANY(%s)", list(requests))
        )
        until = (await stream_state(self._nats_url)).last_seq
        relayed = await relayed_logs(self._nats_url, self._checked_until, until)
        self._checked_until = until
        for session, request in requests.items():
            check_log(request, relayed.get(session, []), stored.get(session, 0))
        for session, _ in to_read_back(requests):
            if await self._client.events(session) != relayed[session]:
                raise WrongResult(f"the store and JetStream differ on {session}")


@asynccontextmanager
async def started(address: str, api_key: str, database_url: str, nats_url: str) -> AsyncIterator[System]:
    async with AsyncClient(address, api_key) as client:
        yield Cluster(client, database_url, nats_url)
