"""`pilothouse up --reload`: a supervisor that replaces the server's process when its config's files change.

Only a new process can load changed Python code. It does so while the old one still serves, and starts once
that has drained. The supervisor keeps the HTTP ports open meanwhile, so that requests wait and do not fail.
The two talk in lines of JSON, over a pair of sockets.
"""

import asyncio
import contextlib
import dataclasses
import importlib.util
import json
import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pilothouse._cli.exits import Exit
from pilothouse._common.redaction import redact
from pilothouse._launcher.hosting import Ports
from pilothouse._launcher.watching import differing, next_change, read_all
from pilothouse._server.grpc_server import listen
from pilothouse._server.telemetry.logs import configure_logs
from pilothouse.config._root import DEFAULT_FILE, Config
from pilothouse.config._sources import Sources

log = logging.getLogger(__name__)

_LINK_VARIABLE = "PILOTHOUSE_SUPERVISOR_FD"
_MAX_LINE_BYTES = 2**24


@dataclass
class Handover:
    """What stays the same from one process to the next."""

    sign_in_code: str = field(repr=False)
    grpc_port: int
    # The HTTP ports' descriptors, by flag.
    listeners: dict[str, int]
    # Once there is a file, its loss is an error, and never a return to the default config.
    config: str | None
    # Empty for the first process.
    store: str = ""


class _Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end, limit=_MAX_LINE_BYTES))

    def send(self, kind: str, **details: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps({"kind": kind, **details}).encode() + b"\n")

    async def receive(self) -> dict[str, Any]:
        with contextlib.suppress(ConnectionError):
            if line := await self._reader.readline():
                return dict(json.loads(line))
        return {"kind": "gone"}

    async def close(self) -> None:
        self._writer.close()
        with contextlib.suppress(ConnectionError):
            await self._writer.wait_closed()


# The supervisor


async def supervise(config: Path | None, ports: Ports) -> Exit:
    with contextlib.ExitStack() as stack:
        listeners = {
            flag: stack.enter_context(listen(ports.host, port, flag)).fileno()
            for flag, port in ports.http_by_flag.items()
        }
        assert ports.grpc is not None
        handover = Handover(secrets.token_urlsafe(24), ports.grpc, listeners, str(config) if config else None)
        supervisor = _Supervisor(handover)
        try:
            return await supervisor.run()
        except asyncio.CancelledError:
            # A signal cancels this, and it is the way that a server is meant to end.
            return Exit.OK
        finally:
            await supervisor.stop()


class _Server:
    """The supervisor's end of one process."""

    def __init__(self, process: asyncio.subprocess.Process, link: _Link) -> None:
        self.process = process
        self.link = link
        self.sources: Sources = {}
        self.error = ""
        self.has_started = False

    @classmethod
    async def spawn(cls, handover: Handover) -> Self:
        ours, theirs = socket.socketpair()
        # It must find the same modules as this process would.
        safe_path = [] if str(Path.cwd()) in sys.path else ["-P"]
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, *safe_path, "-m", "pilothouse", *sys.argv[1:]),
                env=os.environ | {_LINK_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno(), *handover.listeners.values()],
                start_new_session=True,
            )
        server = cls(process, await _Link.over(ours))
        server.link.send("load", **dataclasses.asdict(handover))
        return server

    async def reports(self, kind: str) -> dict[str, Any] | None:
        """None if it failed instead."""
        message = await self.link.receive()
        self.sources |= {Path(file): digest for file, digest in message.get("sources", {}).items()}
        if message["kind"] == kind:
            return message
        self.error = message.get("error") or f"its process ended with the code {await self.process.wait()}"
        return None

    async def end(self) -> None:
        if self.has_started:
            self.link.send("stop")
        elif self.process.returncode is None:
            # It has run nothing yet, and may be stuck in an import.
            self.process.kill()
        await self.process.wait()
        await self.link.close()


class _Supervisor:
    def __init__(self, handover: Handover) -> None:
        self._handover = handover
        self._serving: _Server | None = None
        self._next: _Server | None = None
        # The files as they were at the latest attempt.
        self._seen: Sources = {}
        self._has_failed = False

    async def run(self) -> Exit:
        first = self._next = await _Server.spawn(self._handover)
        if not (await first.reports("loaded") and await self._start(first)):
            # It has printed why.
            return _exit_code(await first.process.wait())
        found = None
        while True:
            found = found or await self._until_changed()
            if found is None:
                assert self._serving
                return _exit_code(await self._serving.process.wait())
            found = await self._reload(found)

    async def stop(self) -> None:
        for server in (self._next, self._serving):
            if server:
                await server.end()

    async def _until_changed(self) -> Sources | None:
        """None if the server has ended by itself, and so should the supervisor."""
        change = next_change(self._seen, self._files_nearby)
        ended = [self._serving.process.wait()] if self._serving else []
        return found if isinstance(found := await _first(change, *ended), dict) else None

    def _files_nearby(self) -> list[Path]:
        """The fix for a config that failed may be a module that was missing."""
        return list(Path(self._handover.config or ".").absolute().parent.glob("*.py")) * self._has_failed

    async def _reload(self, found: Sources) -> Sources | None:
        """Returns what the files hold if they have changed again before it could load them."""
        old, names = self._serving, differing(found, self._seen)
        _drop_bytecode([file for file in found if found[file] != self._seen.get(file)])
        if old and old.sources.items() <= found.items():
            log.info("the config's files are as the server loaded them again")
            self._seen, self._has_failed = old.sources, False
            return None
        log.info("%s changed, so it is loading the new version", names)
        if self._handover.config is None and DEFAULT_FILE.exists():
            self._handover.config = str(DEFAULT_FILE)
        self._seen = read_all(self._files_nearby()) | found
        new = self._next = await _Server.spawn(self._handover)
        loading = asyncio.ensure_future(new.reports("loaded"))
        outcome = await _first(loading, next_change(self._seen, self._files_nearby))
        if loading.cancelled():
            await new.end()
            return dict(outcome)
        if outcome:
            if old:
                old.link.send("hand over")
                await old.process.wait()
                await old.end()
                self._serving = None
            if await self._start(new):
                log.info("the new config is being served")
                return None
        standing = (
            "the earlier one goes on serving" if self._serving else "nothing is served until it is fixed"
        )
        log.error("the new config is not applied, and %s: %s", standing, new.error)
        await new.end()
        self._has_failed = True
        self._seen = read_all(self._files_nearby()) | self._seen | new.sources
        return None

    async def _start(self, server: _Server) -> bool:
        server.has_started = True
        server.link.send("start")
        if started := await server.reports("serving"):
            configure_logs(Config(telemetry=started["logs"]), "server")
            handover = self._handover
            handover.grpc_port, handover.store = started["port"], started["store"]
            handover.config = handover.config or started["config"]
            self._serving, self._next, self._seen, self._has_failed = server, None, server.sources, False
        return bool(started)


async def _first(*waits: Awaitable[Any]) -> Any:
    """The result of the first to end. It cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _drop_bytecode(files: list[Path]) -> None:
    """Python trusts it if the source has the same size, and the same time to the second."""
    for file in files:
        if file.suffix == ".py":
            with contextlib.suppress(OSError):
                Path(importlib.util.cache_from_source(str(file))).unlink()


def _exit_code(code: int) -> Exit:
    return Exit.BAD_USAGE if code == Exit.BAD_USAGE else Exit.FAILED


# The server's process


def is_supervised() -> bool:
    return _LINK_VARIABLE in os.environ


class Supervised:
    """A server's end of the link to its supervisor."""

    def __init__(self, link: _Link, handover: Handover) -> None:
        self._link = link
        self.handover = handover
        self._told = {"start": asyncio.Event(), "hand over": asyncio.Event()}
        task = asyncio.current_task()
        assert task
        self._obeying = asyncio.create_task(self._obey(task))

    @classmethod
    async def connect(cls) -> Self:
        # A service manager signals every process, and the supervisor passes that on. It must count once.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        end = socket.socket(fileno=int(os.environ.pop(_LINK_VARIABLE)))
        link = await _Link.over(end)
        message = await link.receive()
        if message.pop("kind") != "load":
            raise asyncio.CancelledError
        handover = Handover(**message)
        for descriptor in (end.fileno(), *handover.listeners.values()):
            os.set_inheritable(descriptor, False)
        return cls(link, handover)

    def ports(self, host: str) -> Ports:
        return Ports(host, self.handover.grpc_port, inherited=self.handover.listeners)

    def report(self, kind: str, sources: Sources, **details: object) -> None:
        self._link.send(kind, sources={str(file): digest for file, digest in sources.items()}, **details)

    def report_failure(self, error: Exception, sources: Sources) -> None:
        self.report("failed", sources, error=redact(str(error)))

    async def until_told(self, order: str) -> None:
        await self._told[order].wait()

    async def aclose(self) -> None:
        self._obeying.cancel()
        await self._link.close()

    async def _obey(self, server: "asyncio.Task[Any]") -> None:
        while (order := (await self._link.receive())["kind"]) in self._told:
            self._told[order].set()
        server.cancel()
        if order == "stop":
            # The supervisor leaves first only at a second signal.
            while (await self._link.receive())["kind"] != "gone":
                pass
            os._exit(Exit.FAILED)
