"""What the benchmark ran on."""

import os
import platform
import tomllib
from dataclasses import asdict
from typing import Any

import nats
import psutil

from bench.arena import Arena
from bench.deployment import ROOT
from bench.postgres import query
from tests.support.servers import nats_server


async def describe(arena: Arena) -> dict[str, Any]:
    shown = {
        name: query(arena.server_url, f"SHOW {name}")[0][0].split()[0]
        for name in ("server_version", "fsync", "synchronous_commit")
    }
    if (shown["fsync"], shown["synchronous_commit"]) != ("on", "on"):
        raise RuntimeError(f"PostgreSQL does not make its commits durable: {shown}")
    with nats_server() as url:
        async with await nats.connect(url) as client:
            version = client.connected_server_version
    locked = tomllib.loads((ROOT / "bench/peers/uv.lock").read_text())["package"]
    return {
        **asdict(arena.settings),
        **shown,
        **{each["name"]: each["version"] for each in locked if each["name"] in ("langgraph", "dbos")},
        "nats": f"{version.major}.{version.minor}.{version.patch}",
        "python": platform.python_version(),
        "load": os.getloadavg()[0],
        "cores": os.cpu_count(),
        "gigabytes": psutil.virtual_memory().total / 2**30,
    }
