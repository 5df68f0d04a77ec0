"""The servers that all systems share, and the starting of each system on a database of its own."""

import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from bench.contender import Contender, callers
from bench.deployment import ROOT, Deployment, configured_folder, four_processes
from bench.model_server import model_server
from bench.postgres import new_database
from tests.support.servers import postgres_server

OURS, EMBEDDED, LANGGRAPH, DBOS = "Pilothouse", "Pilothouse, embedded", "LangGraph", "DBOS"
PEERS_PYTHON = ROOT / "bench/peers/.venv/bin/python"
# The fastest that the part `forms` found.
FORMS: dict[str, dict[str, Any]] = {
    LANGGRAPH: {"threaded": True, "savers": 1, "delta": False},
    DBOS: {"threaded": True, "pool": 20, "pre_ping": True},
}


@dataclass(frozen=True)
class Settings:
    systems: tuple[str, ...] = (OURS, LANGGRAPH, DBOS)
    callers: int = 64
    rounds: int = 3
    seconds: float = 5
    stored_turns: int = 320
    idle_sessions: int = 100_000
    streams: int = 500

    @property
    def peers(self) -> list[str]:
        return [name for name in self.systems if name != OURS]


class Arena:
    def __init__(self, settings: Settings, stack: AsyncExitStack) -> None:
        self.settings = settings
        self.server_url = stack.enter_context(postgres_server())
        self.model_url, self.model_process_id = stack.enter_context(model_server())
        self._stack = stack
        self._standing: dict[str, Contender] = {}

    async def standing(self, name: str) -> Contender:
        """Started on first use, and kept for later parts. A peer has two processes."""
        if name not in self._standing:
            self._standing[name] = await self._stack.enter_async_context(self.fresh(name, processes=2))
        return self._standing[name]

    def deployment(self) -> AbstractAsyncContextManager[Deployment]:
        return four_processes(new_database(self.server_url), self.model_url)

    @asynccontextmanager
    async def fresh(
        self, name: str, processes: int = 1, form: Mapping[str, object] | None = None
    ) -> AsyncIterator[Contender]:
        """On an empty store. Only a peer has a form, or several processes of callers."""
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            if name == OURS:
                deployment = await enter(self.deployment())
                options = {key: value for key, value in vars(deployment).items() if key != "process_ids"}
                ours = await enter(callers(sys.executable, "bench.callers.with_cluster", options))
                yield Contender([ours], deployment.database_url, deployment)
            elif name == EMBEDDED:
                options = {"folder": str(stack.enter_context(configured_folder(self.model_url)))}
                yield Contender([await enter(callers(sys.executable, "bench.callers.with_embedded", options))])
            else:
                url, module = new_database(self.server_url), f"bench.peers.with_{name.lower()}"
                options = {"database_url": url, "model_url": self.model_url, **FORMS[name], **(form or {})}
                yield Contender([await enter(callers(PEERS_PYTHON, module, options)) for _ in range(processes)], url)
