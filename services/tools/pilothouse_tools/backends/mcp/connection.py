"""One connection to a server: its handshake, its list of tools, its calls and their results."""

import asyncio
import base64
import contextlib
import json
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, assert_never, cast

import anyio
import anyio.abc
import mcp_types as types
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp_types.methods import validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from pilothouse._common.limits import KIB
from pilothouse._common.redaction import loggable
from pilothouse.config._tools import McpConfig
from pilothouse.errors import one_line
from pilothouse.tools import Attachment, ToolContext, ToolError, ToolOutput
from pilothouse_tools.backends.base import OutcomeUnknown
from pilothouse_tools.backends.mcp.transports import NEVER_SENT, RequestRefused, child_process, http_endpoint

# Nothing else tells that a server at a URL has gone, or was replaced by one with other tools.
_POLL_SECONDS = 30
_PROBE_SECONDS = 3
_MAX_PAGES = 1000
_BETWEEN_LISTS_SECONDS = 0.1
_BETWEEN_SUBSCRIPTIONS_SECONDS = 1

_ANY_TYPE = "application/octet-stream"


@dataclass
class Listing:
    entries: list[types.Tool] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class NotSent(Exception):
    """The server did not carry out the request."""


class Connection:
    """The task that runs it opens and closes it."""

    def __init__(self, name: str, config: McpConfig, on_stale: Callable[[], None]) -> None:
        """`on_stale` is called when the server says that its tools have changed."""
        self._name = name
        self._config = config
        self._on_stale = on_stale
        self._scope = anyio.CancelScope()
        self._client: Client | None = None
        self._lister = _Lister()
        self._list_again = asyncio.Event()
        self._calls = 0
        # All who ask meanwhile share it, so a frozen server is sent only one.
        self._probe: asyncio.Task[str] | None = None
        self._probed_at = 0.0
        # Why it ended. Empty until then.
        self.end_reason = ""

    async def run(
        self,
        folder: Path,
        workspace: Path,
        read_tools: Callable[[Callable[[], Awaitable[Listing]]], Awaitable[None]],
    ) -> None:
        """Returns once it has ended and closed. It calls `read_tools` whenever they may have changed."""
        config = self._config
        transport = (
            http_endpoint(config)
            if config.url
            else child_process(self._name, config, folder, workspace, self.end)
        )
        client = Client(
            transport,
            mode="legacy" if config.legacy else "auto",
            message_handler=self._on_message,
            middleware=[self._lister.drop_malformed],
            cache=None,
            # The tool has run by then, so a result that misses its schema is still the result.
            validate_tool_results=False,
        )
        try:
            with self._scope:
                self._scope.deadline = anyio.current_time() + config.connect_timeout
                async with client, anyio.create_task_group() as group:
                    self._client = client
                    try:
                        await group.start(self._subscribe, client)
                        await self._keep_listing(lambda: read_tools(lambda: self._lister.read(client)))
                    except Exception as error:
                        # Now, so that no call starts while it closes.
                        self.end(_cause(error))
        except Exception as error:
            self.end(_cause(error))
        self.end("it closed")

    @property
    def is_open(self) -> bool:
        return self._client is not None and not self._scope.cancel_called

    def end(self, why: str) -> None:
        """The first reason stands. Only its deadline cancels the scope without one."""
        if self._scope.cancel_called:
            why = f"it did not answer within {self._config.connect_timeout:g} s"
        self.end_reason = self.end_reason or why
        if self._probe:
            self._probe.cancel()
        self._scope.cancel()

    async def probe(self) -> str:
        """Why the server does not answer, or nothing if it does. An open pipe or socket proves neither."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ping())
            self._probed_at = time.monotonic()
        probe = self._probe
        await asyncio.wait([probe], timeout=max(0, self._probed_at + _PROBE_SECONDS - time.monotonic()))
        if probe.done() and not probe.cancelled():
            trouble = probe.result()
        else:
            trouble = f"it has not answered for {time.monotonic() - self._probed_at:.0f} s"
        # One that is only busy with a call must be left to finish it.
        if trouble and not self._calls:
            self._list_again.set()
        return trouble

    async def _ping(self) -> str:
        assert self._client
        session, version = self._client.session, self._client.protocol_version
        try:
            async with asyncio.timeout(self._config.connect_timeout):
                # The newer protocol has no ping.
                await (
                    session.send_discover(version)
                    if version in MODERN_PROTOCOL_VERSIONS
                    else session.send_ping()
                )
        except TimeoutError:
            return f"it did not answer within {self._config.connect_timeout:g} s"
        except Exception as error:
            is_an_answer = isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND
            return "" if is_an_answer else _cause(error)
        return ""

    async def call(self, tool: str, arguments: dict[str, Any], context: ToolContext) -> object:
        """Raises NotSent, OutcomeUnknown, or ToolError for the server's refusal."""
        assert self._client
        meta = {"pilothouse/call_id": context.call_id, "pilothouse/tenant": context.tenant}
        if context.user:
            meta["pilothouse/user"] = context.user
        self._calls += 1
        try:
            result = await self._client.call_tool(tool, arguments, meta=cast(types.RequestParamsMeta, meta))
        except asyncio.CancelledError:
            # The SDK has told the server. If that hangs, it will not give its list either, and is restarted.
            self._list_again.set()
            raise
        except MCPError as error:
            raise self._failure(error) from None
        except ValidationError as error:
            raise ToolError(f"The tool ran, but its result cannot be read: {_cause(error)}") from None
        finally:
            self._calls -= 1
        return _output_of(result)

    def _failure(self, error: MCPError) -> Exception:
        cause = _cause(error)
        if isinstance(error.__cause__, RequestRefused):
            return ToolError(f"The MCP server {self._name} did not run it: {cause}.")
        if isinstance(error, SessionNotFoundError) or isinstance(error.__cause__, NEVER_SENT):
            self.end(cause)
            return NotSent(cause)
        # A server that is shutting down answers with this code itself.
        if isinstance(error, ConnectionClosedError) or (
            error.code == types.CONNECTION_CLOSED
            and error.message.startswith(("Connection closed", "SSE stream"))
        ):
            # Other calls may be doing well, so only a list that fails ends the connection.
            self._list_again.set()
            return OutcomeUnknown(self.end_reason or cause)
        if error.code == types.PARSE_ERROR:
            return ToolError(f"The tool may have run, but its result cannot be read: {cause}")
        return ToolError(cause)

    async def _keep_listing(self, read_tools: Callable[[], Awaitable[None]]) -> None:
        while True:
            self._list_again.clear()
            await read_tools()
            self._scope.deadline = math.inf
            await anyio.sleep(_BETWEEN_LISTS_SECONDS)
            while not self._list_again.is_set():
                with anyio.move_on_after(_POLL_SECONDS if self._config.url else None):
                    await self._list_again.wait()
                if not self._calls:
                    break
            self._scope.deadline = anyio.current_time() + self._config.connect_timeout

    async def _subscribe(self, client: Client, *, task_status: anyio.abc.TaskStatus[None]) -> None:
        """In the newer protocol a server announces changes only to those who ask. It is asked first."""
        offered = client.server_capabilities.tools
        started = False
        with contextlib.suppress(ListenNotSupportedError, MCPError, SubscriptionLost):
            while offered and offered.list_changed:
                async with client.listen(tools_list_changed=True) as changes:
                    if started:
                        self._list_again.set()
                    else:
                        task_status.started()
                        started = True
                    if not changes.honored.tools_list_changed:
                        return
                    with contextlib.suppress(SubscriptionLost):
                        async for _ in changes:
                            self._stale()
                await anyio.sleep(_BETWEEN_SUBSCRIPTIONS_SECONDS)
        if started:
            self.end("it stopped answering")
        else:
            task_status.started()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stale()

    def _stale(self) -> None:
        self._list_again.set()
        self._on_stale()


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return one_line(error.__cause__ or error if isinstance(error, MCPError) else error)


class _Lister:
    """Reads a server's whole list of tools. `drop_malformed` is middleware for the connection's client."""

    def __init__(self) -> None:
        self._listing = Listing()

    async def read(self, client: Client) -> Listing:
        listing = self._listing = Listing()
        if client.server_capabilities.tools is None:
            listing.problems.append("it offers no tools")
            return listing
        cursor, seen = None, set()
        for _ in range(_MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            listing.entries += page.tools
            if not (cursor := page.next_cursor):
                return listing
            if cursor in seen:
                break
            seen.add(cursor)
        listing.problems.append("its list of tools has no last page, so some may be missing")
        return listing

    async def drop_malformed(
        self, message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
    ) -> Any:
        """The SDK would refuse the whole page for one malformed entry."""
        result = await call_next(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        kept = []
        for entry in result["tools"]:
            try:
                validate_server_result("tools/list", "2025-11-25", {"tools": [_used_parts(entry)]})
                kept.append(_used_parts(entry))
            except ValidationError as error:
                first = error.errors()[0]
                name = entry.get("name") if isinstance(entry, dict) else entry
                where = ".".join(map(str, first["loc"][2:])) or "its entry"
                self._listing.problems.append(left_out(name, f"{where} is not valid ({first['msg']})"))
        return result | {"tools": kept}


def _used_parts(entry: Any) -> Any:
    """A fault in a part that nothing reads, such as an icon, is no reason to lose the tool."""
    if not isinstance(entry, dict):
        return entry
    used = ("name", "title", "description", "inputSchema", "annotations")
    return {key: entry[key] for key in used if entry.get(key) is not None}


def left_out(name: object, cause: str) -> str:
    return loggable(f"its tool {name!r} is left out: {cause}", KIB)


def _output_of(result: types.CallToolResult) -> ToolOutput:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    attachments = [part for part in parts if isinstance(part, Attachment)]
    structured = result.structured_content
    if structured is not None and not _is_repeated(structured, texts):
        texts.append(json.dumps(structured, ensure_ascii=False))
    text = "\n".join(texts) or ("" if attachments else "(no output)")
    return ToolOutput(text, attachments, structured, result.is_error)


def _part(block: types.ContentBlock) -> str | Attachment:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _decoded(block.mime_type, block.data)
        case types.ResourceLink():
            return Attachment(block.mime_type or _ANY_TYPE, uri=str(block.uri), name=block.name)
        case types.EmbeddedResource():
            resource = block.resource
            if isinstance(resource, types.TextResourceContents):
                return f"[{resource.uri}]\n{resource.text}"
            return _decoded(resource.mime_type or _ANY_TYPE, resource.blob, str(resource.uri))
        case _:
            assert_never(block)


def _decoded(media_type: str, data: str, uri: str = "") -> str | Attachment:
    try:
        return Attachment(media_type, base64.b64decode("".join(data.split()), validate=True), uri)
    except ValueError:
        return f"[A part of type {media_type} was not kept: it is not valid base64.]"


def _is_repeated(structured: object, texts: list[str]) -> bool:
    """Servers should repeat it as text. The SDK's wrap a plain value or a list as `result`, a block each."""
    parsed = [_parsed(text) for text in texts]
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        wrapped = structured["result"]
        if wrapped in (*texts, *parsed, texts, parsed):
            return True
    return structured in parsed


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
