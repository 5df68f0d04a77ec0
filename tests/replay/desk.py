"""A deployment that records sessions, and replays them against a changed config."""

import json
import re

from pilothouse import AsyncClient, Config, tool
from pilothouse._log.events import enum_word
from pilothouse.replay import replay_async
from pilothouse.v1 import replays_pb2 as pb
from tests.support import audit
from tests.support.model_server import call, say

LOOKUP = say(call("lookup", {"order": "17"}))


def refunding(euros, **more):
    return say(call("refund", {"euros": euros, **more}))


class Desk:
    def __init__(self, folder, model, stack):
        self.folder, self.model, self._stack = folder, model, stack
        # Every run of any of its tools' code.
        self.ran = ran = []

        @tool(read_only=True)
        async def lookup(order: str) -> str:
            """Finds an order."""
            ran.append(("lookup", order))
            return f"Order {order} cost 30."

        @tool
        async def refund(euros: int, note: str = "") -> str:
            """Pays money back."""
            ran.append(("refund", euros))
            return f"Refunded {euros}."

        self.tools = [lookup, refund]

    def config(self, agent=None, model=None, agents=None, **sections):
        main = {"base_url": self.model.url, "model": "scripted", "first_retry_delay": 0.01, **(model or {})}
        assistant = {"instructions": "Be brief.", "tools": ["lookup", "refund"], "allow": ["refund"]}
        agents = {"assistant": assistant | (agent or {})} | (agents or {})
        return Config.model_validate({"models": {"main": main}, "agents": agents, **sections})

    async def start(self, config=None, **code):
        """`code` is as for `embedded`, and is also what a replay gets unless it is given another."""
        self._config, self._code = config or self.config(), {"tools": self.tools} | code
        runtime = AsyncClient.embedded(
            self._config, data_dir=self.folder / "data", workspace=self.folder, **self._code
        )
        self.client = await self._stack.enter_async_context(runtime)
        return self.client

    async def run(self, text, *replies, **options):
        self.model.script(*replies)
        return await self.client.run(text, **options)

    async def answer(self, turn, *replies, **answer):
        """Responds to the turn's first pending action, and waits."""
        self.model.script(*replies)
        action, *_ = await self.client.pending(turn.session_id)
        going_on = await self.client.respond(turn.session_id, action.request_id, **answer)
        return await self.client.wait(turn.session_id, going_on.turn_id)

    async def replay(self, *replies, config=None, sessions=None, **options):
        """The oldest session first. It checks that no tool ran, and that no session was made or changed."""
        self.recorded = list(self.model.requests)
        self.model.requests.clear()
        self.model.script(*replies)
        ran, logs = list(self.ran), self._logs()
        if sessions is None:
            listed = [each async for each in self.client.list_sessions()]
            sessions = sorted(listed, key=lambda each: (each.create_time.ToNanoseconds(), each.session_id))
        options = {"concurrency": 1, "timeout": 60, "workspace": self.folder} | self._code | options
        report = await replay_async(
            sessions, config or self._config, client=self.client, data_dir=self.folder / "data", **options
        )
        assert (self.ran, self._logs()) == (ran, logs)
        return report

    async def assert_replays_exactly(self, *replies, **options):
        """The model gets the very requests that it got the first time."""
        report = await self.replay(*replies, **options)
        assert set(verdicts(report)) == {"same"}, report.text(everything=True)
        assert _without_ids(self.model.requests) == _without_ids(self.recorded)
        return report

    def _logs(self):
        return audit.stored_logs(self.folder / "data" / "pilothouse.db")


def _without_ids(requests):
    return json.loads(re.sub(r"call_\d+", "call", json.dumps(requests)))


def verdicts(report):
    return [enum_word(pb.ReplayVerdict, each.verdict) for each in report.sessions]


def changes(compared):
    return {enum_word(pb.ChangeKind, kind) for kind in compared.changes}


def notes(report):
    """Of the calls that changed."""
    calls = (call for session in report.sessions for turn in session.turns for call in turn.calls)
    return [(each.new.tool or each.old.tool, each.note) for each in calls if each.changes]
