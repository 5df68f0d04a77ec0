"""One customer's session with an agent that can refund."""

import pytest

from pilothouse import ToolContext, tool
from pilothouse._log.events import enum_word
from pilothouse.v1 import events_pb2 as ev
from tests.support.model_server import call, say

on_sqlite = pytest.mark.parametrize("store", ["sqlite"])


def refund(amount=120, order="A1"):
    return call("refund", {"order": order, "amount": amount})


def status_of(turn):
    return enum_word(ev.TurnStatus, turn.status)


class Shop:
    def __init__(self, rig):
        self.rig, self.client, self.model = rig, rig.client, rig.model
        self.paid = []
        self.model.fallback = lambda _: say("Done.")

    def tool(self, **options):
        @tool(
            **{"name": "refund", "summary": lambda context, given: f"Refund {given['amount']}", **options},
        )
        async def pay_back(order: str, amount: int, context: ToolContext) -> str:
            """Refunds an order."""
            self.paid.append((order, amount))
            return f"Refunded {amount}."

        return pay_back

    async def start(self, *tools, approvals="hold", agent=None, **config):
        agent = {"approvals": approvals, **(agent or {})}
        self.session = await self.rig.start(*tools or [self.tool()], agent=agent, **config)

    async def deploy(self, *tools):
        await self.rig.tools.stop()
        self.rig.tools = await self.rig.run("tools", tools=tools)

    async def say(self, text, *calls):
        """The model makes these calls, and then says that it is done."""
        if calls:
            self.model.script(say(*calls))
        return await self.client.run(text, session_id=self.session)

    async def ask(self, *calls):
        """The pending action of a new call."""
        await self.say("Refund me.", *calls or [refund()])
        return (await self.pending())[-1]

    async def pending(self):
        return await self.client.pending(self.session)

    async def answer(self, action, approved=True, **options):
        """The turn that acts on the answer, once it has ended or is held."""
        reply = await self.client.respond(self.session, action.request_id, approved=approved, **options)
        return await self.wait(reply)

    async def wait(self, receipt):
        return await self.client.wait(self.session, receipt.turn_id)

    async def logged(self, kind):
        return await self.rig.logged(self.session, kind)

    async def outcomes(self):
        return [enum_word(ev.ApprovalOutcome, each.outcome) for each in await self.logged("approval/decided")]

    async def calls(self):
        snapshot = await self.client.snapshot(self.session)
        return [entry.call for entry in snapshot.entries if entry.HasField("call")]

    def read(self, role):
        """The messages of one role in the model's latest request."""
        return [each["content"] for each in self.model.requests[-1]["messages"] if each["role"] == role]
