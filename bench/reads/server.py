"""The real product to read from: `up` on SQLite, or three processes on PostgreSQL and NATS."""

import asyncio
import secrets
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import tomli_w

from bench.deployment import ROOT, clean_environment
from pilothouse import AsyncClient
from pilothouse._common.data_folder import DEFAULT_DATA_DIR, DataFolder
from tests.support.rig import until_serving
from tests.support.servers import free_port, nats_server, new_database

STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}


@dataclass(frozen=True)
class Server:
    client: AsyncClient
    http: httpx.AsyncClient
    database: str | Path


@asynccontextmanager
async def serving(postgres: str | None) -> AsyncIterator[Server]:
    """On an empty store. `postgres` is a server's URL."""
    model = str(ROOT / "bench/reads/model.py")
    key, http_port = secrets.token_hex(), free_port()
    names = ("session", "tools", "runner") if postgres else ("session",)
    ports = {name: free_port() for name in names}
    config: dict[str, object] = {
        "models": {"main": {"protocol": f"{model}:SteppingModel", "model": "main", "context_window": 10**8}},
        "agents": {"assistant": {"tools": ["read", "pay"], "max_steps": 10_000}},
        "tools": {"python": [model]},
    }
    environment = clean_environment() | {
        "PILOTHOUSE_API_KEY": key,
        "PILOTHOUSE_SERVICE_KEY": secrets.token_hex(),
    }
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database = new_database(postgres) if postgres else DataFolder(folder / DEFAULT_DATA_DIR).database
        if postgres:
            config["cluster"] = {
                "database_url": database,
                "nats_url": stack.enter_context(nats_server()),
                **{name: [f"127.0.0.1:{ports[name]}"] for name in ("session", "tools")},
            }
        (folder / "pilothouse.toml").write_text(tomli_w.dumps(config))
        log = stack.enter_context((folder / "log").open("w"))
        for name, port in ports.items():
            command = [sys.executable, "-m", "pilothouse", *(["serve", name] if postgres else ["up"])]
            command += ["--port", str(port), *(["--http-port", str(http_port)] if name == "session" else [])]
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        try:
            async with asyncio.timeout(120):
                for port in ports.values():
                    await until_serving(f"127.0.0.1:{port}")
            client = AsyncClient(f"127.0.0.1:{ports['session']}", key, tls=False)
            stack.push_async_callback(client.close)
            http = httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{http_port}/api/v1",
                headers={"authorization": f"Bearer {key}"},
                timeout=None,
                trust_env=False,
            )
            yield Server(client, await stack.enter_async_context(http), database)
        except Exception as error:
            error.add_note(f"the server last said: {(folder / 'log').read_text()[-1000:]}")
            raise
