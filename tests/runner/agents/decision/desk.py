"""A small decision agent on the rig, with the real judge."""

import copy

from pilothouse import ToolError, tool
from pilothouse.v1 import events_pb2 as ev

ORDER = {"pattern": r"\d{10}", "description": "the order number"}
SPACE = {
    "fallback": "person",
    "off_topic": [
        "Tell me a joke",
        "What's the weather like?",
        "Who won the match?",
        "How do I boil an egg?",
    ],
    "actions": {
        "track": {
            "description": "Track an order",
            "examples": [
                "Where is my order?",
                "Where is order 1111111111?",
                "Track my parcel",
                "Has it shipped?",
            ],
            "parameters": {"order": ORDER},
            "handler": "track",
            "reply": "{{ order }} has {{ result.items | length }} items.",
        },
        "refund": {
            "description": "Refund an order",
            "examples": ["Refund my order", "Refund order 1111111111", "I want my money back", "Refund it"],
            "parameters": {"order": ORDER},
            "handler": "refund",
            "confirm": False,
            "reply": "Refunded {{ order }}.",
        },
        "hours": {
            "description": "Give the opening hours",
            "examples": ["When are you open?", "What time do you close?", "Opening hours", "Open on Sunday?"],
            "reply": "From 9 to 6.",
        },
        "person": {
            "description": "Talk to a person",
            "examples": ["Get me a person", "I want a human", "Let me speak to someone", "Call a manager"],
            "parameters": {"message": {"source": "message"}},
            "handler": "hand_over",
            "confirm": False,
            "reply": "Passed on ({{ fallback_reason }}).",
        },
    },
}
TRACK, REFUND = "Where is order 1234567890?", "Refund order 1234567890"


def space(actions=None, **keys):
    """SPACE with these keys, and with those in `actions` set on each named action. None unsets one."""
    changed = copy.deepcopy(SPACE) | keys
    for name, more in (actions or {}).items():
        action = changed["actions"].get(name, {}) | more
        changed["actions"][name] = {key: value for key, value in action.items() if value is not None}
    return changed


class Desk:
    def __init__(self, rig):
        self.rig, self.client = rig, rig.client
        # Each run of a handler's body, and the names of those that are to fail.
        self.done, self.broken = [], set()
        self.judge = None

    def tools(self):
        def note(name, value):
            if name in self.broken:
                raise ToolError(f"{name} is down.")
            self.done.append((name, value))

        @tool(read_only=True)
        async def track(order: str) -> dict:
            """Looks an order up."""
            note("track", order)
            return {"items": ["compass", "chart"]}

        @tool
        async def refund(order: str) -> None:
            """Refunds an order."""
            note("refund", order)

        @tool
        async def hand_over(message: str) -> None:
            """Opens a ticket."""
            note("hand_over", message)

        return track, refund, hand_over

    def configure(self, actions=None, agent=None, **keys):
        desk = {"decision": space(actions, **keys), "allow": ["*"], **(agent or {})}
        self.rig.configure(agents={"desk": desk})

    async def start(self, actions=None, *, plugins=(), judge=True, **keys):
        self.configure(actions, **keys)
        await self.rig.run("session")
        await self.rig.run("tools", tools=self.tools())
        if judge:
            self.judge = await self.rig.run("judge")
        self.runner = await self.rig.run("runner", plugins=plugins)
        self.session = await self.client.create_session("desk")

    async def restart_runner(self):
        await self.runner.stop()
        self.runner = await self.rig.run("runner")

    async def say(self, text, **options):
        turn = await self.client.run(text, session_id=self.session, **options)
        assert turn.status == ev.TURN_STATUS_COMPLETED, turn
        return turn.answer

    async def submit(self, text):
        self.turn = (await self.client.submit(self.session, text)).turn_id

    async def wait(self):
        return await self.client.wait(self.session, self.turn)

    async def answer_approval(self, *, reason=""):
        (pending,) = await self.client.pending(self.session)
        await self.client.respond(self.session, pending.request_id, approved=not reason, reason=reason)
        return await self.wait()

    async def decisions(self, gate=ev.GATE_ACTION):
        return [each for each in await self.rig.logged(self.session, "judge/decision") if each.gate == gate]
