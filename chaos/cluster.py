"""Two replicas of each service and two tool workers for each tenant, with a proxy in every connection."""

import asyncio
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import tomli_w
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from chaos import servers
from chaos.outside import FOLDER_VARIABLE, MODEL_URL_VARIABLE, Outside
from chaos.processes import Link, Process, Stalled, eventually, free_port
from chaos.provider import WINDOW
from chaos.records import (
    CRASHING_TOOL,
    FRAGILE,
    HOSTED,
    PARKING,
    PATIENT,
    REMOTE_TOOLS,
    TENANTS,
    TIMED,
    TYPED,
    WORKFLOW,
)
from chaos.scenario import Settings

SERVICES = ("session", "runner", "tools", "judge")
_REPLICAS = 2
# Few enough that calls sometimes queue.
_CALLS_PER_WORKER = 3
ROOT = Path(__file__).resolve().parent.parent


class Cluster:
    def __init__(self, settings: Settings, folder: Path, model_urls: Mapping[str, str]) -> None:
        self._settings = settings
        self._folder = folder
        self._model_urls = model_urls
        self._config = folder / "pilothouse.toml"
        self._service_key = secrets.token_urlsafe()
        self._owner_key = secrets.token_urlsafe()
        # By tenant, once the workers have started.
        self.admin_keys: dict[str, str] = {}
        self.outside = Outside(folder / "outside")
        self._ports = {name: [free_port() for _ in range(_REPLICAS)] for name in SERVICES}
        self._ports |= {name: [free_port()] * _REPLICAS for name in ("database", "bus")}
        self._postgres_port = free_port() if settings.pooler else self._ports["database"][0]
        # As the services reach it, less their links.
        self.database_url = _database_url(f"127.0.0.1:{self._ports['database'][0]}")
        # By what they lead to. Each session replica, and the judge beside it, has its own to the two servers.
        self.links = {name: [*map(Link, ports)] for name, ports in self._ports.items() if name != "runner"}
        self.processes = {name: [self._replica(name, n) for n in range(_REPLICAS)] for name in SERVICES}

    async def start(self, stack: AsyncExitStack) -> None:
        """All replicas start at the same moment, on an empty database."""
        self.outside.folder.mkdir()
        (self._folder / "workspace").mkdir()
        self._config.write_text(tomli_w.dumps(self._document()))
        for links in self.links.values():
            for link in links:
                stack.callback((await link.listen()).close)
                stack.callback(link.cut)
        makers: dict[str, Callable[..., Process]] = {
            "database": partial(servers.postgres, port=self._postgres_port),
            "bus": partial(servers.nats, port=self._ports["bus"][0]),
        }
        if self._settings.pooler:
            makers["pooler"] = partial(
                servers.pgbouncer, port=self._ports["database"][0], database_port=self._postgres_port
            )
        for name, make in makers.items():
            data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=f"chaos-{name}-")))
            log = self._folder / f"{name}.log"
            self.processes[name] = [make(data, log=log, patience=self._settings.patience)]
        async with asyncio.TaskGroup() as starts:
            for process in reversed(self.all_processes):
                stack.callback(process.close)
                starts.create_task(process.start())
        for process, port in self.service_ports.items():
            if not await eventually(partial(is_ready, port), self._settings.patience):
                raise Stalled(f"{process.name} did not become ready; see {process.log}")

    async def start_workers(self, stack: AsyncExitStack) -> None:
        """A tenant's two dial different session replicas."""
        workers = []
        for tenant in TENANTS:
            key = self.admin_keys[tenant] = await self.create_key(tenant, "admin")
            for number, link in enumerate(self.links["session"]):
                command = [sys.executable, "-m", "pilothouse", "worker", "chaos.inside.remote_tools"]
                command += ["--server", link.address, "--max-calls", str(_CALLS_PER_WORKER), "--grace", "1"]
                name, environment = f"worker-{tenant}-{number + 1}", self._environment(number)
                log = self._folder / f"{name}.log"
                environment["PILOTHOUSE_API_KEY"] = key
                workers.append(Process(name, command, "Serving", log, self._settings.patience, environment))
        async with asyncio.TaskGroup() as starts:
            for process in workers:
                stack.callback(process.close)
                starts.create_task(process.start())
        self.processes["worker"] = workers

    async def create_key(self, tenant: str, role: str = "approver") -> str:
        """As an operator would."""
        command = [
            "-m",
            "pilothouse",
            "keys",
            "create",
            f"{tenant}-{role}",
            "--tenant",
            tenant,
            "--role",
            role,
        ]
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            *command,
            *("--config", self._config, "--data-dir", self._folder / "data"),
            env=self._environment(0),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        key, said = await process.communicate()
        if process.returncode:
            raise Stalled(f"no key could be made for {tenant}: {said.decode().strip()}")
        return key.decode().strip()

    @property
    def service_ports(self) -> dict[Process, int]:
        return {
            process: port
            for service in SERVICES
            for process, port in zip(self.processes[service], self._ports[service], strict=True)
        }

    @property
    def all_processes(self) -> list[Process]:
        return [process for replicas in self.processes.values() for process in replicas]

    def _replica(self, service: str, number: int) -> Process:
        program = [str(ROOT / "chaos/inside/session.py")] if service == "session" else ["-m", "pilothouse"]
        command = [sys.executable, *program, "serve", service, "--port", str(self._ports[service][number])]
        command += ["--config", str(self._config), "--data-dir", str(self._folder / "data")]
        if service == "tools":
            command += ["--workspace", str(self._folder / "workspace")]
        if service == "session" and not self._settings.fencing:
            command.append("--no-fencing")
        name = f"{service}-{number + 1}"
        log = self._folder / f"{name}.log"
        return Process(
            name, command, "is listening on", log, self._settings.patience, self._environment(number)
        )

    def _environment(self, number: int) -> dict[str, str]:
        database, bus = self.links["database"][number], self.links["bus"][number]
        paths = [str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        return os.environ | {
            "PILOTHOUSE_API_KEY": self._owner_key,
            "PILOTHOUSE_SERVICE_KEY": self._service_key,
            "PILOTHOUSE_DATABASE_URL": _database_url(database.address),
            "PILOTHOUSE_NATS_URL": f"nats://{bus.address}",
            "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
            # Compiling the libraries anew would double the cost of each restart.
            "PYTHONDONTWRITEBYTECODE": "",
            FOLDER_VARIABLE: str(self.outside.folder),
            MODEL_URL_VARIABLE: self._model_urls["flaky"],
        }

    def _document(self) -> dict[str, object]:
        model = {"base_url": self._model_urls["flaky"], "retries": 3, "first_retry_delay": 0.1}
        # The provider's real window lies between these, so compaction has both of its causes.
        small, large = ({"context_window": round(WINDOW * share)} for share in (0.9, 2))
        tools = ["charge", "notify", "lookup", *REMOTE_TOOLS]
        agent = {
            "tools": tools,
            "allow": ["charge", "notify", "upsert", "ship"],
            "subagents": ["helper"],
            "plugins": ["chaos.inside.plugin:Signer"],
            "guard": {"mode": "enforce", "tools": ["notify"], "allow_above": 0.5},
        }
        return {
            "models": {
                "billing": model | small | {"model": "billing", "description": "Charges and refunds."},
                "general": model
                | large
                | {"model": "general", "description": "Orders, addresses and messages."},
                # These leave `retries` at its default.
                PATIENT: large | {"base_url": self._model_urls[PATIENT], "model": PATIENT},
                "steady": large | {"base_url": self._model_urls["steady"], "model": "steady"},
                TYPED: {"base_url": self._model_urls["steady"], "model": TYPED},
                HOSTED: small | {"retries": 3, "first_retry_delay": 0.1},
            },
            "agents": {
                "desk": agent | {"router": {"mode": "enforce", "threshold": 0}},
                "helper": agent | {"model": "general"},
                PATIENT: agent | {"model": PATIENT},
                FRAGILE: agent | {"model": "steady", "tools": [*tools, CRASHING_TOOL]},
                TYPED: {"model": TYPED},
                TIMED: {"model": "steady", "tools": ["lookup"], "plugins": agent["plugins"]},
                HOSTED: agent
                | {
                    "python": "chaos.inside.hosted:agent",
                    "deps": "chaos.inside.hosted:deps",
                    "read_only": ["lookup"],
                    "tools": ["notify", "ship", "upsert"],
                },
                WORKFLOW: agent | {"python": "chaos.inside.workflow:fulfil"},
                PARKING: {
                    "model": "general",
                    "tools": ["refund"],
                    "plugins": agent["plugins"],
                    "approvals": "background",
                },
            },
            "access": {"multi_tenant": True},
            "limits": {"cron_seconds": True},
            "tools": {"python": ["chaos.inside.tools"], "remote": list(REMOTE_TOOLS)},
            "runtime": {"lease": self._settings.lease, "grace": 1},
            "cluster": {
                name: [link.address for link in self.links[name]] for name in ("session", "tools", "judge")
            },
        }


def _database_url(address: str) -> str:
    return f"postgresql://pilothouse@{address}/postgres"


async def is_ready(port: int) -> bool:
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        stub: Any = HealthStub(channel)
        health = await stub.Check(HealthCheckRequest(), wait_for_ready=True)
    return bool(health.status == HealthCheckResponse.SERVING)
