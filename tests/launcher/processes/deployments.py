"""All-in-one runtimes that share a folder and a PostgreSQL database: on the test's loop, or as `up`."""

import re
from contextlib import AsyncExitStack
from pathlib import Path

from pilothouse import AsyncClient
from pilothouse._log.events import enum_word
from pilothouse.v1 import events_pb2 as ev
from tests.cli.harness import read_until
from tests.support import audit
from tests.support.model_server import say

OUTSIDE_TOOLS = str(Path(audit.__file__).with_name("outside_tools.py"))


class Deployments:
    def __init__(self, cli, url, outside):
        self.cli, self.url, self.outside, self.model = cli, url, outside, cli.model
        self.model.fallback = lambda _: say("Done.")
        self._stack = AsyncExitStack()

    def configure(self, agent=None, tools=(), **sections):
        """No heartbeat comes within a test, unless it shortens the lease."""
        sections = {"runtime": {"lease": 3600, "grace": 0.1}} | sections
        self.cli.configure(
            {"allow": ["*"]} | (agent or {}), tools={"python": [OUTSIDE_TOOLS, *tools]}, **sections
        )

    def runtime(self, **options):
        options = {"database_url": self.url, "data_dir": self.cli.data.path} | options
        return AsyncClient.embedded(self.cli.config_file, workspace=self.cli.folder, **options)

    async def embed(self, **options):
        return await self._stack.enter_async_context(self.runtime(**options))

    async def up(self, *arguments, **variables):
        """The process, with its `banner`, its `key` and a `client`."""
        process = await self.cli.spawn("up", "--port", 0, *arguments, **variables)
        process.banner = await read_until(process.stdout, "#code=") + await read_until(process.stdout, "\n")
        address = re.search(r"127\.0\.0\.1:\d+", process.banner)[0]
        process.key = (self.cli.data.path / "api-key").read_text().strip()
        process.client = await self._stack.enter_async_context(AsyncClient(address, process.key))
        return process

    async def begin(self, client, *answer):
        """Submits a turn in a new session, and returns both ids."""
        self.model.script(say(*answer))
        session_id = await client.create_session()
        return session_id, (await client.submit(session_id, "Go.")).turn_id

    async def runs(self, client, turn):
        """How each run of its session ended."""
        events = await client.events(turn[0])
        return [enum_word(ev.RunOutcome, each.run_end.outcome) for each in events if each.HasField("run_end")]

    def count(self, table):
        return audit.query(self.url, f"SELECT count(*) FROM {table}")[0][0]

    async def close(self):
        await self._stack.aclose()
        if audit.query(self.url, "SELECT to_regclass('commits')") != [(None,)]:
            self.cli.deleted_logs |= audit.stored_logs(self.url)
