import asyncio
import os
import sys

import pytest

from tests.support import outside_tools
from tests.support.rig import KEYS


class Desk:
    """A drill whose tools are all remote."""

    def __init__(self, drill):
        self.drill = drill
        self.processes = []

    async def start(self, *names, **config):
        self.names = list(names)
        await self.drill.start(tools={"python": [], "remote": self.names} | config.pop("tools", {}), **config)

    def serve(self, client=None, **options):
        tools = [getattr(outside_tools, name) for name in self.names]
        return (client or self.drill.client).serve_tools(tools, **options)

    async def spawn(self):
        """`pilothouse worker`, once it is accepted."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "pilothouse", "worker", outside_tools.__file__),
            *("--server", self.drill.client.address, *(f"--tool={name}" for name in self.names)),
            env=os.environ | {"PILOTHOUSE_API_KEY": KEYS.user},
            stderr=asyncio.subprocess.PIPE,
        )
        self.processes.append(process)
        assert b"Serving" in await process.stderr.readline()
        return process

    async def until_waiting(self, turn, count=1):
        event = await self.drill.until(turn, "run/end", count=count, where=lambda e: e.run_end.wait.tools)
        return event.run_end.wait


@pytest.fixture
async def desk(drill, monkeypatch):
    # A worker's workspace is its working directory.
    monkeypatch.chdir(drill.rig.workspace)
    made = Desk(drill)
    yield made
    for process in made.processes:
        if process.returncode is None:
            process.kill()
        await process.communicate()
