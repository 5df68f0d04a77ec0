"""The servers that all systems share, and the starting of each system on a database of its own."""

import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from bench.contender import Contender, callers
from bench.deployment import ROOT, Deployment, configured_folder, four_processes
from bench.model_server import model_server
from tests.support.servers import new_database, postgres_server

OURS, EMBEDDED, LANGGRAPH, DBOS = "Pilothouse", "Pilothouse, embedded", "LangGraph", "DBOS"
PEERS_PYTHON = ROOT / "bench/peers/.venv/bin/python"
# The fastest of those tried. The part `forms` compares them.
FORMS: dict[str, dict[str, Any]] = {
    LANGGRAPH: {"threaded": True, "savers": 1, "delta": True},
    DBOS: {"threaded": True, "pool": 4, "pre_ping": False},
}
# Threads answer one caller sooner, and asyncio gets more turns done.
BUSY_LANGGRAPH_FORM = {"threaded": False, "savers": 16}
# Its delta channel is faster and smaller, but in beta, so the default is reported too.
DEFAULT_CHANNEL, DEFAULT_CHANNEL_FORM = "LangGraph, default channel", {"delta": False}


@dataclass(frozen=True)
class Settings:
    systems: tuple[str, ...] = (OURS, LANGGRAPH, DBOS)
    callers: int = 64
    rounds: int = 5
    seconds: float = 4.0
    # Of the part `turns`. A round's start and end weigh less in a longer one.
    turns_seconds: float = 8.0
    stored_turns: int = 256
    idle_sessions: int = 100_000
    streams: int = 500

    @property
    def peers(self) -> list[str]:
        return [name for name in self.systems if name != OURS]


@dataclass(frozen=True)
class Arena:
    settings: Settings
    server_url: str
    model_url: str
    model_process_id: int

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
                yield Contender(
                    [await enter(callers(sys.executable, "bench.callers.with_embedded", options))]
                )
            else:
                url, module = new_database(self.server_url), f"bench.peers.with_{name.lower()}"
                options = {"database_url": url, "model_url": self.model_url, **FORMS[name], **(form or {})}
                yield Contender(
                    [await enter(callers(PEERS_PYTHON, module, options)) for _ in range(processes)], url
                )

    @asynccontextmanager
    async def everyone(self) -> AsyncIterator[dict[str, Contender]]:
        """Pilothouse uses several cores through its services, so each peer gets two processes."""
        async with AsyncExitStack() as stack:
            yield {
                name: await stack.enter_async_context(self.fresh(name, 2)) for name in self.settings.systems
            }


@contextmanager
def open_arena(settings: Settings) -> Iterator[Arena]:
    with postgres_server() as server_url, model_server() as (model_url, process_id):
        yield Arena(settings, server_url, model_url, process_id)
