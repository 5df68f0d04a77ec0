"""The real product for a benchmark: four processes on PostgreSQL and NATS, with keys and the relay on."""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import tomli_w

from tests.support.servers import free_port, nats_server, postgres_server

INSTANT = str(Path(__file__).with_name("instant.py"))


@dataclass(frozen=True)
class Deployment:
    api_key: str
    database_url: str
    addresses: dict[str, str]
    process_ids: dict[str, int]

    def cpu_seconds(self, peers: Mapping[str, int]) -> dict[str, float]:
        """By part. Servers in containers are not children of this process, and are left out."""
        me = psutil.Process()
        names = {process_id: name for name, process_id in {**self.process_ids, **peers}.items()}
        spent = {"callers": sum(me.cpu_times()[:2])}
        for child in me.children(recursive=True):
            # A PostgreSQL backend may end meanwhile. Its parent then has its time.
            with suppress(psutil.NoSuchProcess):
                name = names.get(child.pid) or child.name()
                if child.pid in names or name in ("postgres", "nats-server"):
                    spent[name] = spent.get(name, 0) + sum(child.cpu_times()[:4])
        return spent


@contextmanager
def four_processes() -> Iterator[Deployment]:
    ports = {name: free_port() for name in ("session", "tools", "judge", "runner")}
    addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
    keys = {"PILOTHOUSE_API_KEY": secrets.token_hex(), "PILOTHOUSE_SERVICE_KEY": secrets.token_hex()}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database_url = stack.enter_context(postgres_server())
        config = {
            "models": {"instant": {"protocol": f"{INSTANT}:InstantModel", "model": "instant"}},
            "agents": {"read": {"tools": ["read"]}, "write": {"tools": ["write"], "allow": ["write"]}},
            "tools": {"python": [INSTANT]},
            "cluster": {
                "database_url": database_url,
                "nats_url": stack.enter_context(nats_server()),
                **{name: [addresses[name]] for name in ("session", "tools", "judge")},
            },
        }
        (folder / "pilothouse.toml").write_text(tomli_w.dumps(config))
        # The deployment must be the one that was started here, whatever the shell points at.
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PILOTHOUSE_")
        }
        environment["PYTHONPATH"] = str(Path(__file__).parents[1])
        process_ids = {}
        for name, port in ports.items():
            command = [sys.executable, "-m", "pilothouse", "serve", name, "--port", str(port)]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = subprocess.Popen(command, cwd=folder, env=environment | keys, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.terminate)
            process_ids[name] = process.pid
        yield Deployment(keys["PILOTHOUSE_API_KEY"], database_url, addresses, process_ids)
