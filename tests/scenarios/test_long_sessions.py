"""A session of 1,000 steps is stored in linear space, and commands cost what they did at step 10."""

from collections import Counter
from itertools import takewhile

import pytest

from pilothouse import tool
from pilothouse.database import Database
from pilothouse.model import UserText
from pilothouse.provider import Completion, Provider
from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.store import deletion, outbox, reads
from tests.support import audit

STEPS_PER_TURN = 10
# They run by the clock, whatever the commands.
BACKGROUND = (reads.due, reads.ready, reads.last_seqs)


@tool(read_only=True)
async def count() -> str:
    """Counts."""
    return "1"


class QuickModel(Provider):
    """Sends nothing, since a thousand ever longer requests would take most of the test's time."""

    async def stream(self, request):
        of_turn = list(takewhile(lambda item: not isinstance(item, UserText), reversed(request.messages)))
        # Each step before this one left an answer and a result.
        if len(of_turn) // 2 + 1 < STEPS_PER_TURN:
            yield Completion(ev.AssistantMessage(), [ev.ToolCall(name="count", arguments=b"{}")])
        else:
            yield Completion(ev.AssistantMessage(text="Done."))


@pytest.fixture
def traffic(monkeypatch):
    """Counts the trips to the database, and the size of what goes each way, written out."""
    counted = Counter()

    def counting(method):
        async def wrapper(self, work, *args):
            result = await method(self, work, *args)
            if work not in BACKGROUND and work.__module__ not in (outbox.__name__, deletion.__name__):
                counted.update(trips=1, size=len(repr((args, result))))
            return result

        return wrapper

    for name in ("read", "write"):
        monkeypatch.setattr(Database, name, counting(getattr(Database, name)))
    return counted


def stored_bytes(database):
    sizes = [("commits", "events"), ("turns", "turn"), ("receipts", "reply"), ("sessions", "state")]
    return {
        table: audit.query(database, f"SELECT sum(length({column})) FROM {table}")[0][0]
        for table, column in sizes
    }


async def test_storage_is_linear_and_commands_cost_the_same_at_step_1000_as_at_step_10(rig, traffic):
    rig.every_answer_was_requested = False
    agent, model = {"repeats": {"ignore": ["count"]}}, {"protocol": f"{__file__}:QuickModel"}
    session = await rig.start(count, agent=agent, model=model, runtime={"lease": 600})
    client = rig.client

    async def run_turns(turns):
        for _ in range(turns):
            assert (await client.run("Go.", session_id=session)).steps == STEPS_PER_TURN
        return stored_bytes(rig.database)

    async def cost():
        """Of a whole turn, which includes what the runner reads, and of the commands around one."""
        traffic.clear()
        receipt = await client.submit(session, "Go.")
        await rig.until(session, "turn/end", after=receipt.input_seq)
        of_turn = dict(traffic)
        traffic.clear()
        await client.get_turn(session, receipt.turn_id)
        await client.get_session(session)
        await client.pending(session)
        injected = await client.inject(session, "A note.")
        await client.events(session, after=injected.input_seq - 1)
        return of_turn, dict(traffic)

    at_10 = await run_turns(1)
    early_turn, early_commands = await cost()
    at_510 = await run_turns(49)
    at_1010 = await run_turns(50)
    late_turn, late_commands = await cost()

    # Numbers that grow take a few more bytes.
    for table in ("commits", "turns", "receipts"):
        assert at_1010[table] - at_510[table] < 1.05 * (at_510[table] - at_10[table])
    assert at_1010["sessions"] < 1.1 * at_10["sessions"]
    assert late_commands["trips"] == early_commands["trips"]
    assert late_commands["size"] < 1.1 * early_commands["size"]
    # How a turn's events fall into commits depends on timing. Reading the log would cost 100 times more.
    assert late_turn["size"] < 2 * early_turn["size"]
