"""Hosts services on one gRPC port, with health and reflection, and authenticates every call to them."""

import asyncio
import functools
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, Protocol, cast

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pilothouse._common.channels import COMMON_OPTIONS, to_status
from pilothouse._common.identity import (
    MAX_HEADER_BYTES,
    TENANT_HEADER,
    Principal,
    Role,
    acting_as,
    current_principal,
)
from pilothouse._server.auth.authenticator import Authenticator, Keys
from pilothouse._server.auth.key_cache import ended_token
from pilothouse._server.auth.rules import Rule, require_role, rule_of
from pilothouse._server.local_transport import LocalServer
from pilothouse._server.telemetry.process import ProcessObserver
from pilothouse.errors import Refused, StartupError, unavailable
from pilothouse.v1 import access_pb2, access_pb2_grpc

__all__ = ["Context", "Keys", "RpcServer", "Service", "current_interceptor", "join_address", "listen"]

Context = grpc.aio.ServicerContext[Any, Any]
# A client that leaves its stream unread for this long is dropped. Links between services never are.
UNREAD_SECONDS: float = 90
_NEED_NO_KEY = (health.SERVICE_NAME, reflection.SERVICE_NAME)
_WHO_AM_I = "/pilothouse.v1.AccessService/WhoAmI"
_RESPOND = "/pilothouse.v1.SessionService/Respond"


class Service(Protocol):
    """The session, runner, judge or tools service. Its handlers refuse a request by raising Refused."""

    def register(self, server: grpc.aio.Server) -> list[str]:
        """Adds its servicers, and returns their full names."""

    async def start(self) -> None:
        """Starts its background work. It does not wait for peers."""

    async def stop(self) -> None:
        """Drains, and ends its open streams."""

    @property
    def ready(self) -> bool:
        """Whether it can reach all that it needs."""


class EndUserGuard(Protocol):
    """Stands between an end user and a servicer, which has it as `end_users` if any RPC is open to them."""

    async def answer(self, handler: Callable[[Any], Awaitable[Any]], request: Any) -> Any: ...

    def stream(self, handler: Callable[[Any], Any], request: Any) -> AsyncGenerator[Any, None]: ...


class RpcServer:
    def __init__(
        self,
        auth: Authenticator | Keys,
        host: str,
        port: int | None,
        credentials: grpc.ServerCredentials | None = None,
        *,
        is_scaled: bool = False,
    ) -> None:
        """Binds at once, so that services can be told the port before they are made.

        With no `port`, only this event loop can call it, and `host` is from `local_transport.new_address`.
        With `is_scaled`, callers are made to reconnect each minute, which is when they find new replicas.
        """
        self._names: list[str] = []
        self.observer = ProcessObserver()
        self._health = health.aio.HealthServicer()
        self._started = False
        interceptor = AuthInterceptor(Authenticator(auth) if isinstance(auth, Keys) else auth, self.observer)
        self.local: LocalServer | None = None
        if port is None:
            self.local = LocalServer(host, interceptor)
            self._server, self.port = cast(grpc.aio.Server, self.local), 0
            return
        options = [
            *COMMON_OPTIONS,
            # Otherwise a second server binds the same port, silently.
            ("grpc.so_reuseport", 0),
            ("grpc.max_metadata_size", MAX_HEADER_BYTES),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
            *([("grpc.max_connection_age_ms", 60_000)] if is_scaled else []),
        ]
        # gRPC would log its own lines about a failed bind, and not say why it failed.
        listen(host, port, "--port").close()
        self._server = grpc.aio.server(interceptors=[interceptor], options=options)
        address = join_address(host, port)
        self.port = (
            self._server.add_secure_port(address, credentials)
            if credentials
            else self._server.add_insecure_port(address)
        )

    async def start(self, services: Sequence[Service]) -> None:
        for service in services:
            names = service.register(self._server)
            self._names += names
            self.observer.host(service, names)
        if any(map(_serves_users, self._names)):
            access_pb2_grpc.add_AccessServiceServicer_to_server(_AccessApi(), self._server)
            self._names.append("pilothouse.v1.AccessService")
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([*self._names, *_NEED_NO_KEY], self._server)
        await self.set_serving(False)
        await self._server.start()
        self._started = True

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self) -> None:
        if not self._started:
            # gRPC frees the port only of a server that has run.
            await self._server.start()
        await self._server.stop(grace=1)
        await self.observer.flush()


def _serves_users(service: str) -> bool:
    return any(rule_of(rpc).role for rpc in descriptor_pool.Default().FindServiceByName(service).methods)


class _AccessApi(access_pb2_grpc.AccessServiceServicer):
    async def WhoAmI(self, request: access_pb2.WhoAmIRequest, context: Context) -> access_pb2.WhoAmIResponse:
        caller = current_principal()
        role = access_pb2.Role.Value(f"ROLE_{caller.role.name}")
        return access_pb2.WhoAmIResponse(name=caller.name, tenant=caller.tenant, role=role, user=caller.user)


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Wraps every handler: checks the caller, sets the current principal, and turns Refused into a status.

    Here a `method` is an RPC's path, such as `/pilothouse.v1.SessionService/Submit`.
    """

    def __init__(self, authenticator: Authenticator, observer: ProcessObserver) -> None:
        self.authenticator = authenticator
        self._observer = observer
        self._handlers: dict[str, Any] = {}

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if wrapped := self._handlers.get(details.method):
            return wrapped
        handler = await continuation(details)
        if handler is None or details.method.rpartition("/")[0].lstrip("/") in _NEED_NO_KEY:
            return handler
        wrapped = self._handlers[details.method] = self._wrap(handler, details.method)
        return wrapped

    def _wrap(self, handler: Any, method: str) -> Any:
        behaviour = (
            handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        )
        rule, observer = _rule_at(method), self._observer
        must_be_read = handler.unary_stream or rule.carries_calls

        async def respond(request: Any, context: Context) -> Any:
            current_interceptor.set(self)
            try:
                return await self.answer(method, behaviour, request, context)
            except Refused as refused:
                await context.abort(*to_status(refused))

        async def stream(request: Any, context: Context) -> None:
            current_interceptor.set(self)
            # If the headers went with a write that was then cut off, gRPC would fail to send the status.
            headers: asyncio.Future[None] | None = None
            try:
                principal, authorization = await self._admit(method, request, context)
                with acting_as(principal), observer.serving(method, request, context, principal):
                    if principal.user and not rule.carries_calls:
                        source = _guard_of(behaviour).stream(lambda given: behaviour(given, context), request)
                    else:
                        source = behaviour(request, context)
                    async with _until_expiry(principal), aclosing(source) as responses:
                        async for response in responses:
                            if rule.endless:
                                await self.authenticator.identify_user(authorization)
                            if headers is None:
                                await asyncio.shield(headers := asyncio.ensure_future(_send_headers(context)))
                            await _write(context, response, UNREAD_SECONDS if must_be_read else None)
            except Refused as refused:
                observer.refused(method, refused)
                if headers:
                    await headers
                await context.abort(*to_status(refused))

        codecs = (handler.request_deserializer, handler.response_serializer)
        if handler.unary_unary:
            return grpc.unary_unary_rpc_method_handler(respond, *codecs)
        if handler.stream_unary:
            return grpc.stream_unary_rpc_method_handler(respond, *codecs)
        if handler.unary_stream:
            return grpc.unary_stream_rpc_method_handler(stream, *codecs)
        return grpc.stream_stream_rpc_method_handler(stream, *codecs)

    async def answer(
        self, method: str, behaviour: Callable[[Any, Context], Awaitable[Any]], request: Any, context: Context
    ) -> Any:
        """Checks the caller of an RPC that has one response, and calls its handler. Raises Refused."""
        try:
            principal, authorization = await self._admit(method, request, context)
            with (
                acting_as(principal),
                self._observer.serving(method, request, context, principal),
                self._observer.timing(method),
            ):
                if principal.user and method != _WHO_AM_I:
                    answer = _guard_of(behaviour).answer(lambda given: behaviour(given, context), request)
                    if not _rule_at(method).waits:
                        return await answer
                    async with _until_expiry(principal):
                        response = await answer
                    await self.authenticator.identify_user(authorization)
                    return response
                return await behaviour(request, context)
        except Refused as refused:
            self._observer.refused(method, refused)
            raise

    async def _admit(self, method: str, request: Any, context: Context) -> tuple[Principal, str]:
        """The caller, and the Authorization header that it sent."""
        metadata = dict(context.invocation_metadata() or ())
        authorization = str(metadata.get("authorization", ""))
        principal = await self.authenticator.admit(
            _rule_at(method), method.rpartition("/")[2], authorization, str(metadata.get(TENANT_HEADER, ""))
        )
        # The one rule that depends on the request: a user may supply a tool's result, but not approve.
        if method == _RESPOND and request.HasField("approved"):
            require_role(principal, Role.APPROVER, "approving or denying a call")
        return principal, authorization


# The one that admitted the call that is being served. It also checks each call that a stream carries.
current_interceptor = ContextVar[AuthInterceptor]("interceptor")


def _guard_of(handler: Any) -> EndUserGuard:
    """It fails for a servicer that has none, so that no option in a proto can open an unguarded RPC."""
    guard: EndUserGuard = handler.__self__.end_users
    return guard


@asynccontextmanager
async def _until_expiry(principal: Principal) -> AsyncIterator[None]:
    """Ends an end user's call when their credential does, even if it has nothing to send."""
    try:
        async with asyncio.timeout(principal.expiry - time.time() if principal.user else None) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise ended_token() from None


@functools.cache
def _rule_at(method: str) -> Rule:
    return rule_of(descriptor_pool.Default().FindMethodByName(method.lstrip("/").replace("/", ".")))


async def _send_headers(context: Context) -> None:
    # The write that follows deals with a caller who has left.
    with suppress(grpc.aio.InternalError):
        await context.send_initial_metadata(())


async def _write(context: Context, response: Any, seconds: float | None) -> None:
    try:
        if seconds is None:
            await context.write(response)
        else:
            async with asyncio.timeout(seconds):
                await context.write(response)
    except TimeoutError:
        raise unavailable(
            f"the stream was not read for {seconds:g} s", "ask again, from the last seq received if any"
        ) from None
    except grpc.aio.InternalError:
        # The caller left with this unread. gRPC would log that as the server's fault.
        raise asyncio.CancelledError from None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Binds a port, or says which flag chooses another."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0].lower()
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {cause}; stop what uses the port, "
            f"or choose another with {flag} and --host"
        ) from None
