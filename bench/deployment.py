"""The real product for a benchmark: four processes on PostgreSQL and NATS, with keys and the relay on."""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from pilothouse import AsyncClient
from tests.support.rig import until_serving
from tests.support.servers import free_port, nats_server

ROOT = Path(__file__).parents[1]
SERVICES = ("session", "runner", "tools", "judge")


@dataclass(frozen=True)
class Deployment:
    address: str
    api_key: str
    database_url: str
    nats_url: str
    # Each service's process id, as a list, since other parts have several.
    process_ids: dict[str, list[int]]

    def client(self) -> AsyncClient:
        return AsyncClient(self.address, self.api_key, tls=False)


def clean_environment() -> dict[str, str]:
    """What runs must be what was started here, untraced and with cached bytecode, whatever the shell says."""
    foreign = ("PILOTHOUSE_", "DBOS_", "LANGSMITH_", "LANGCHAIN_", "OTEL_", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return kept | {"PYTHONPATH": str(ROOT)}


@contextmanager
def configured_folder(model_url: str, **more: Any) -> Iterator[Path]:
    """It has an agent for each kind of turn."""
    instant = str(ROOT / "bench/instant.py")
    config = {
        "models": {
            "instant": {"protocol": f"{instant}:InstantModel", "model": "instant"},
            "ticking": {"protocol": f"{ROOT / 'bench/ticking.py'}:TickingModel", "model": "ticking"},
            **{name: {"base_url": model_url, "model": name} for name in ("http", "paused")},
        },
        "agents": {
            **{name: {"model": name, "tools": ["read"]} for name in ("instant", "http", "paused")},
            "effects": {"model": "instant", "tools": ["write"], "allow": ["write"]},
            "ticking": {"model": "ticking"},
        },
        "tools": {"python": [instant]},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pilothouse.toml").write_text(tomli_w.dumps(config | more))
        yield Path(folder)


@asynccontextmanager
async def four_processes(database_url: str, model_url: str) -> AsyncIterator[Deployment]:
    ports = {name: free_port() for name in SERVICES}
    addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
    keys = {"PILOTHOUSE_API_KEY": secrets.token_hex(), "PILOTHOUSE_SERVICE_KEY": secrets.token_hex()}
    with ExitStack() as stack:
        nats_url = stack.enter_context(nats_server())
        cluster = {name: [addresses[name]] for name in ("session", "tools", "judge")}
        folder = stack.enter_context(
            configured_folder(
                model_url, cluster={"database_url": database_url, "nats_url": nats_url, **cluster}
            )
        )
        process_ids = {}
        for name, port in ports.items():
            command = [sys.executable, "-m", "pilothouse", "serve", name, "--port", str(port)]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = subprocess.Popen(
                command, cwd=folder, env=clean_environment() | keys, stdout=log, stderr=log
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            process_ids[name] = [process.pid]
        try:
            async with asyncio.timeout(120):
                for address in addresses.values():
                    await until_serving(address)
            yield Deployment(
                addresses["session"], keys["PILOTHOUSE_API_KEY"], database_url, nats_url, process_ids
            )
        except Exception as error:
            for name in SERVICES:
                error.add_note(f"{name} last said: {(folder / f'{name}.log').read_text()[-1000:]}")
            raise
