"""Forks, exports and imports."""

from collections.abc import AsyncIterator, Callable

from pilothouse.config import Config
from pilothouse.database import Database
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.committer import Commit
from pilothouse_session.reader import Reader


class Copier:
    def __init__(
        self,
        database: Database,
        config: Config,
        reader: Reader,
        *,
        outbox: bool,
        on_commit: Callable[[Commit], None],
    ) -> None:
        self._database = database

    async def fork(self, request: api.ForkSessionRequest) -> str:
        raise NotImplementedError

    def export(self, request: api.ExportSessionRequest) -> AsyncIterator[str]:
        raise NotImplementedError

    async def take_in(self, pieces: AsyncIterator[api.ImportSessionRequest]) -> str:
        raise NotImplementedError
