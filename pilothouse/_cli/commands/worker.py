"""The command that serves a module's tools to a running server."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pilothouse._cli.connection import server_client
from pilothouse._cli.options import Target
from pilothouse._cli.render.output import Output
from pilothouse.errors import ConfigError, Refused


@dataclass(frozen=True)
class Server:
    """A worker needs no config and no store, only a server and its key."""

    server: Annotated[str, Option(metavar="HOST:PORT", help="The server to work for.")] = "127.0.0.1:7400"
    data_dir: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Where the server's key is, unless PILOTHOUSE_API_KEY has one.",
            show_default="./.pilothouse",
        ),
    ] = None
    verbose: Annotated[bool, Option("--verbose", "-v", help="Log in detail, to stderr.")] = False


async def worker(
    where: Server,
    module: Annotated[str, Argument(metavar="MODULE", help="A module or a .py file with @tool functions.")],
    only: Annotated[
        list[str] | None,
        Option(
            "--tool", metavar="NAME", help="Serve only this tool. Repeat it for more.", show_default="all"
        ),
    ] = None,
    max_calls: Annotated[int, Option(metavar="N", min=1, help="The most calls to run at once.")] = 32,
    grace: Annotated[
        float, Option(metavar="SECONDS", min=0, help="How long running calls get to finish at shutdown.")
    ] = 20,
) -> None:
    """Run a module's tools in this process, for a server whose config lists them as remote.

    It needs an admin key, waits for the server, and connects again if that restarts. Ctrl-C or SIGTERM lets
    running calls finish, and a second one stops it at once.
    """
    from pilothouse.config._imports import import_module
    from pilothouse.tools import Tool

    values = vars(import_module(module, Path.cwd(), "worker")).values()
    tools = {value.name: value for value in values if isinstance(value, Tool) and value.body}
    if missing := [name for name in only or () if name not in tools]:
        raise ConfigError(f"{module} has no tool {missing[0]}; use one of: {', '.join(tools) or 'none'}")
    if not tools:
        raise ConfigError(f"{module} has no tools; put @tool on a function at its top level")
    names = list(dict.fromkeys(only or tools))
    async with (
        server_client(Target(data_dir=where.data_dir), where.server) as client,
        contextlib.AsyncExitStack() as stack,
    ):
        serving = client.serve_tools([tools[name] for name in names], max_calls=max_calls, grace=grace)
        while True:
            try:
                await stack.enter_async_context(serving)
                break
            except Refused as refused:
                if not refused.retryable:
                    raise
                Output().notice(f"Waiting for the server: {refused}", "yellow")
        Output().notice(f"Serving {', '.join(names)} for {where.server}. Ctrl-C stops it.")
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
