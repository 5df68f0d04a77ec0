"""One session's queue and goal, through the gRPC API."""

import asyncio

from pilothouse import Plugin, Reject
from pilothouse.v1 import session_pb2 as api
from tests.support.public_api import send


class Desk:
    """`await desk.Submit(text="Hi")` sends that RPC for the session."""

    def __init__(self, rig, session):
        self.rig, self.session = rig, session

    def __getattr__(self, name):
        kind = getattr(api, f"{name}Request")
        return lambda **fields: send(self.rig, kind(session_id=self.session, **fields))

    async def waiting(self):
        return [item.input.text for item in (await self.ListInputs()).inputs]

    async def goal(self):
        return (await self.GetSession()).session.goal

    async def stopped(self, turn_id):
        return (await self.Await(turn_id=turn_id)).turn


class Censor(Plugin):
    """Rejects the word "forbidden", and holds its verdict on the word "slow" until it is let go."""

    def __init__(self):
        self.seen, self.reached, self.go = [], asyncio.Event(), asyncio.Event()

    async def pre_step(self, context, inputs):
        texts = [item.text for item in inputs]
        self.seen += texts
        if "slow" in str(texts):
            self.reached.set()
            await self.go.wait()
        return Reject("not that") if "forbidden" in str(texts) else None


def said(request):
    return [message["content"] for message in request["messages"] if message["role"] == "user"]
