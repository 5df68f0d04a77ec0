"""The gateway's ASGI app: the API's routes, the console, the headers for browsers, and the connections."""

import asyncio
import contextlib
import functools
import hmac
import logging
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from starlette import routing
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from pilothouse._http.agui import run as agui
from pilothouse._http.decoding import parse_object
from pilothouse._http.errors import error_response, internal
from pilothouse._http.grpc_client import GrpcClient
from pilothouse._http.openai import errors as openai_errors
from pilothouse._http.openai import models
from pilothouse._http.openai.chat import route as chat
from pilothouse._http.openai.responses import routes as responses
from pilothouse._http.openapi import document
from pilothouse._http.rest import answer
from pilothouse._http.routes import API, ROUTES, Handler, Handlers, Route
from pilothouse._http.vercel import routes as vercel
from pilothouse._server.auth.rules import rule_of
from pilothouse._server.http_bodies import (
    UNCHECKED_BYTES,
    HttpRefused,
    read_body,
)
from pilothouse.config import Config
from pilothouse.errors import Refused, invalid
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_BAD_KEY

log = logging.getLogger(__name__)

# How long the rest of a refused request's body is read and discarded.
_DISCARD_SECONDS = 5

# The chat protocols. Each gives its handlers by path and verb, and is open to end users.
_FRONT_DOORS = (
    models.routes,
    chat.routes,
    responses.routes,
    agui.routes,
    vercel.routes,
)

CONSOLE_FOLDER = Path(__file__).parent / "static"

_CONTENT_POLICY = (
    "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'"
)
_BROWSER_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": _CONTENT_POLICY,
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}


@dataclass(frozen=True)
class SignIn:
    """The code in the link that `pilothouse up` prints, and the API key that the console gets for it."""

    code: str
    key: str = field(repr=False)


def make_app(client: GrpcClient, config: Config, sign_in: SignIn | None = None) -> ASGIApp:
    console = GZipMiddleware(
        _ConsoleFiles(directory=CONSOLE_FOLDER, html=True, check_dir=False), compresslevel=6
    )
    routes = [
        _route(f"{API}/openapi.json", {"GET": _openapi}),
        _route(f"{API}/sign-in", {"POST": functools.partial(_exchange_code, sign_in)}),
        *_api_routes(client, config, ROUTES),
    ]
    router = routing.Router(routes, redirect_slashes=False, default=console)
    return _with_browser_headers(functools.partial(_serve, router), config.http.allowed_origins)


def make_end_user_app(client: GrpcClient) -> ASGIApp:
    """For an application's public port, so it has only the routes that are open to end users."""
    served = [route for route in ROUTES if rule_of(route.rpc).end_users]
    router = routing.Router(_api_routes(client, Config(), served), redirect_slashes=False)
    return _with_browser_headers(functools.partial(_serve, router), ())


def _api_routes(client: GrpcClient, config: Config, served: Sequence[Route]) -> list[routing.Route]:
    settings = (client, config.http, config.limits.json_depth)
    handlers: Handlers = {}
    for routes in _FRONT_DOORS:
        handlers |= routes(client, config)
    # The first match wins, so /inputs/inject must come before /inputs/{inputSeq}.
    for route in sorted(served, key=lambda route: len(route.path_fields)):
        handler = functools.partial(answer, *settings, route)
        handlers.setdefault(route.path, {})[route.verb] = handler
    return [_route(path, by_verb) for path, by_verb in handlers.items()]


def _route(path: str, by_verb: Mapping[str, Handler]) -> routing.Route:
    """One route for all the verbs of a path, so that a 405 lists them all."""

    async def handle(request: Request) -> Response:
        return await by_verb["GET" if request.method == "HEAD" else request.method](request)

    return routing.Route(path, handle, methods=list(by_verb))


async def _openapi(_: Request) -> Response:
    return JSONResponse(await asyncio.to_thread(document))


async def _exchange_code(sign_in: SignIn | None, request: Request) -> Response:
    body = parse_object(await read_body(request, UNCHECKED_BYTES), max_depth=2)
    code = body.get("code")
    if not isinstance(code, str) or len(body) > 1:
        raise invalid("the body is not a sign-in code", 'send {"code": "..."}, from the end of the link')
    if sign_in is None or not hmac.compare_digest(code.encode(), sign_in.code.encode()):
        raise Refused(
            REFUSAL_REASON_BAD_KEY,
            "the sign-in link is not this server's, or is from before it restarted",
            "open the link that `pilothouse up` printed last, or enter the API key",
        )
    return JSONResponse({"key": sign_in.key})


async def _serve(router: routing.Router, scope: Scope, receive: Receive, send: Send) -> None:
    # With `app` set, the router raises its 404 and 405 and does not write them.
    scope = {**scope, "app": router, "path": _routed_path(scope), "root_path": ""}
    # Those of an application that mounts this one would give our errors another shape.
    scope.pop("starlette.exception_handlers", None)
    has_more = True

    async def receive_and_note() -> Message:
        nonlocal has_more
        message = await receive()
        has_more = message.get("more_body", False)
        return message

    try:
        await router(scope, receive_and_note, send)
    except ClientDisconnect:
        pass
    except Exception as error:
        respond = openai_errors.error_response if scope["path"].startswith("/v1/") else error_response
        response = respond(_refusal(error, scope))
        await send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        # A client that reads only once it has sent everything would get a reset, and not the refusal.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while has_more:
                    await receive_and_note()
        await send({"type": "http.response.body"})


def _routed_path(scope: Scope) -> str:
    """Keeps an escaped slash, as in a session's name, escaped, so that the router does not split there."""
    raw = scope.get("raw_path") or quote(scope["path"]).encode()
    parts = (unquote(part).replace("%", "%25").replace("/", "%2F") for part in raw.split(b"/"))
    path, root = "/".join(parts), scope.get("root_path", "")
    if not path.startswith(root):
        # A proxy has stripped the application's own prefix, which leaves that of the mount.
        root = root.removeprefix(scope.get("app_root_path", ""))
    return path.removeprefix(root).rstrip("/") or "/"


def _refusal(error: Exception, scope: Scope) -> Refused:
    match error:
        case Refused():
            return error
        case HTTPException(status_code=405, headers={"Allow": str(allowed)}):
            verbs = ", ".join(sorted(allowed.split(", ")))
            message = f"{scope['path']} does not take {scope['method']}"
            return HttpRefused(405, message, f"use one of: {verbs}", {"allow": verbs})
        case HTTPException():
            return HttpRefused(
                404, f"there is no route {scope['path']}", f"see the server's {API}/openapi.json"
            )
    log.error("%s %r failed", scope["method"], scope["path"], exc_info=error)
    return internal()


class _ConsoleFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        # The files are small, and a bad range would be refused in another shape than ours.
        scope["headers"] = [header for header in scope["headers"] if header[0] != b"range"]
        response = await super().get_response(path, {**scope, "method": "GET"})
        if scope["method"] not in ("GET", "HEAD"):
            raise HTTPException(405, headers={"Allow": "GET, HEAD"})
        # Their names stay the same across versions, so a browser asks each time, by ETag.
        response.headers["cache-control"] = "no-cache"
        return response


def _with_browser_headers(app: ASGIApp, allowed_origins: Sequence[str]) -> ASGIApp:
    if allowed_origins:
        app = _Cors(
            app,
            allow_origins=allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[
                "Retry-After",
                "Content-Disposition",
                "X-Should-Retry",
                "X-Pilothouse-Session",
                "X-Pilothouse-Turn",
            ],
        )

    async def with_headers(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _BROWSER_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await app(scope, receive, send_with_headers)

    return with_headers


class _Cors(CORSMiddleware):
    def preflight_response(self, request_headers: Headers) -> Response:
        response = super().preflight_response(request_headers)
        if response.status_code < 400:
            return response
        return error_response(
            HttpRefused(
                403,
                f"{request_headers['origin']} may not send this request",
                "add the origin to [http] allowed_origins, and use GET, POST or DELETE",
            )
        )


class Connection(H11Protocol):
    """Does to a connection what an ASGI app cannot.

    Above all, it cuts off a peer that does not read. A close or a shutdown would wait for that one for ever.
    """

    # Longer than any [http] stall_timeout, so that a dropped viewer can still collect its cursor.
    unread_seconds: float = 120
    _cutoff: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # asyncio leaves this off for a listener that it did not make, and each reply would wait 40 ms.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._cutoff = self.loop.call_later(self.unread_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_cutoff()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_cutoff()

    def shutdown(self) -> None:
        super().shutdown()
        # Nothing has been done for a request that has not all arrived.
        if self.transport.get_write_buffer_size() or (self.cycle and self.cycle.more_body):
            self.transport.abort()

    def send_400_response(self, msg: str) -> None:
        refused = invalid(
            "the request is not valid HTTP/1.1", "use http://, escape the URL, and keep headers under 64 KiB"
        )
        body = bytes(error_response(refused).body)
        head = "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        if self.cycle is None or self.cycle.response_complete or not self.cycle.response_started:
            self.transport.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        self.transport.close()

    def _cancel_cutoff(self) -> None:
        if self._cutoff:
            self._cutoff.cancel()
