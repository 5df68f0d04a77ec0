"""Opens a process's gRPC and HTTP ports, and reports its services' health on them."""

import asyncio
import functools
import resource
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pilothouse._common.channels import hosting
from pilothouse._common.tasks import Tasks
from pilothouse._common.tls import Tls
from pilothouse._server.auth.authenticator import Authenticator
from pilothouse._server.grpc_server import Keys, RpcServer, Service, join_address, listen
from pilothouse._server.local_transport import new_address
from pilothouse.config import Config

if TYPE_CHECKING:
    from pilothouse._launcher.http_server import MakeJudgeApp
    from pilothouse._server.server_tls import ServerTls

LOOPBACK = "127.0.0.1"
# Not the hard limit, which may be a billion: some programs that tools start close every possible file.
_OPEN_FILES = 65_536
_LAST_REQUESTS_SECONDS = 1
_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True)
class Ports:
    """0 takes any free port, and None opens none."""

    host: str = LOOPBACK
    # With None, only this event loop can call the services, and they call each other directly.
    grpc: int | None = 0
    http: int | None = None
    judge_http: int | None = None
    # The descriptors of HTTP ports that another process opened, by flag.
    inherited: Mapping[str, int] = field(default_factory=dict)

    @property
    def http_by_flag(self) -> dict[str, int]:
        ports = {"--http-port": self.http, "--judge-http-port": self.judge_http}
        return {flag: port for flag, port in ports.items() if port is not None}


@dataclass(frozen=True)
class Listening:
    # Each is host:port.
    address: str
    http_address: str | None
    judge_http_address: str | None
    api_key: str = field(repr=False)
    # The console trades this code for the API key. Empty if the console must be given a key.
    sign_in_code: str = field(default="", repr=False)
    # What a client in this process needs, if the ports have TLS.
    tls: Tls | None = None

    @property
    def console_link(self) -> str | None:
        """Opens the console, signed in."""
        if not (self.http_address and self.sign_in_code):
            return None
        return f"{'https' if self.tls else 'http'}://{self.http_address}/#code={self.sign_in_code}"


class Host:
    """Binds every port before anything starts, so that a taken one is reported with nothing begun."""

    def __init__(
        self,
        stack: AsyncExitStack,
        keys: Keys,
        ports: Ports,
        sign_in_code: str = "",
        *,
        config: Config | None = None,
        key_database: str | Path | None = None,
        is_scaled: bool = False,
    ) -> None:
        """With `key_database`, it admits users by stored keys and tokens too."""
        _raise_the_open_file_limit()
        self._stack = stack
        self._services: Sequence[Service] = ()
        self._http_closers: list[Callable[[], asyncio.Future[bool | None]]] = []
        self._tls: ServerTls | None = None
        if config and config.tls.cert:
            from pilothouse._server import server_tls

            self._tls = server_tls.ServerTls(config.tls, config.folder)
        tls = self._tls
        self.authenticator = Authenticator(keys, config, key_database)
        stack.push_async_callback(self.authenticator.close)
        local = new_address() if ports.grpc is None else ""
        self._server = RpcServer(
            self.authenticator,
            local or ports.host,
            ports.grpc,
            tls.credentials if tls else None,
            is_scaled=is_scaled,
        )
        stack.push_async_callback(self._server.stop)
        self._listeners = {
            flag: stack.enter_context(listen(ports.host, port, flag))
            for flag, port in ports.http_by_flag.items()
        } | {flag: stack.enter_context(socket.socket(fileno=each)) for flag, each in ports.inherited.items()}
        reachable = _WILDCARDS.get(ports.host, ports.host)
        http = {
            flag: join_address(reachable, each.getsockname()[1]) for flag, each in self._listeners.items()
        }
        self.listening = Listening(
            local or join_address(reachable, self._server.port),
            http.get("--http-port"),
            http.get("--judge-http-port"),
            keys.user,
            sign_in_code,
            tls.to_itself if tls else None,
        )
        stack.enter_context(
            hosting(self.listening.address, self.listening.tls, tls.to_peers if tls else None)
        )

    def is_ready(self) -> bool:
        return all(service.ready for service in self._services)

    async def open(
        self,
        services: Sequence[Service],
        *,
        gateway: Config | None = None,
        judge_app: "MakeJudgeApp | None" = None,
    ) -> None:
        """With `gateway`, the HTTP port serves the HTTP API and the console.

        Any other HTTP port serves `judge_app` if there is one, and otherwise only health and metrics.
        """
        self._services = services
        await self._server.start(services)
        for flag, listener in self._listeners.items():
            # Here, since the web stack is slow to import and most commands open no HTTP port.
            from pilothouse._launcher import http_server

            streams, app, at = AsyncExitStack(), None, self.listening
            if gateway and flag == "--http-port":
                app = http_server.gateway(gateway, at.address, at.sign_in_code, at.api_key, streams)
            elif judge_app:
                app = http_server.judge(judge_app, self.authenticator)
            await self._keep_serving(
                http_server.serve_http(listener, self.is_ready, self._server.observer.scrape, app, self._tls)
            )
            # Open streams end before the port closes.
            self._stack.push_async_exit(streams)
        tasks = Tasks()
        tasks.spawn(self._report_health())
        self._stack.push_async_callback(tasks.cancel)

    async def _keep_serving(self, port: AbstractAsyncContextManager[None]) -> None:
        await port.__aenter__()
        close = functools.cache(lambda: asyncio.ensure_future(port.__aexit__(None, None, None)))
        self._http_closers.append(close)
        self._stack.push_async_callback(close)

    async def stop_accepting_http(self) -> None:
        """Leaves new requests to the next process on these ports. Those under way get a moment to end."""
        if self._http_closers:
            await asyncio.wait([close() for close in self._http_closers], timeout=_LAST_REQUESTS_SECONDS)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """For start-up only."""
        while not condition():
            await asyncio.sleep(0.002)
        await self._server.set_serving(self.is_ready())

    async def _report_health(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            await self._server.set_serving(self.is_ready())


def _raise_the_open_file_limit() -> None:
    """Each run and each viewer holds a connection, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
