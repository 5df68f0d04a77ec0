"""Whatever a tool returns commits, and later requests work."""

import asyncio

import pytest

from pilothouse import tool
from pilothouse._common.channels import MAX_MESSAGE_BYTES
from pilothouse._common.limits import KIB, MAX_RESULT_BYTES
from pilothouse.plugin import Plugin
from tests.support.model_server import call

LIMIT = 8 * KIB
VALUES = {
    "huge": lambda: "a" + "x" * 49_999_998 + "z",
    "binary": lambda: bytes(range(256)) * KIB,
    "nul": lambda: "a\0z",
    "surrogate": lambda: "a\ud83dz",
    "nested": lambda: {"a\0": ["\ud83d", b"\xff"]},
}


@tool
def produce(kind: str) -> object:
    """Returns something awkward."""
    return VALUES[kind]()


@tool(read_only=True)
async def complain(kind: str) -> str:
    """Raises something awkward."""
    raise ValueError(VALUES[kind]())


@pytest.mark.parametrize("name", ["produce", "complain"])
async def test_huge_binary_nul_and_half_surrogate_results_commit_within_the_limit(drill, name):
    await drill.start(extra_tools=[produce, complain], tools={"max_result_bytes": LIMIT})

    turn = await drill.begin(*(call(name, {"kind": kind}) for kind in VALUES))

    assert await drill.status(turn) == "completed"
    assert await drill.status(await drill.begin(session_id=turn.session_id)) == "completed"
    statuses = ["ok" if name == "produce" and kind != "binary" else "error" for kind in VALUES]
    assert await drill.results(turn) == statuses
    texts = [result.text for result in await drill.logged(turn, "tool/result")]
    assert drill.replies_seen() == texts
    assert max(len(text.encode()) for text in texts) <= LIMIT
    huge, binary, nul, surrogate, _ = texts
    assert "[... cut: 500000" in huge
    assert huge.endswith("xz")
    assert ("cannot be shown" if name == "produce" else f"over the limit of {LIMIT}") in binary
    assert nul.endswith("a\0z")
    assert surrogate.endswith("a\ufffdz")


@tool(read_only=True, parallel_safe=True)
async def fill() -> str:
    """Returns as much as a result can hold."""
    return "x" * MAX_RESULT_BYTES


async def test_results_that_pile_up_past_the_size_of_a_frame_all_commit(drill):
    count = MAX_MESSAGE_BYTES // MAX_RESULT_BYTES + 25
    returned = asyncio.Semaphore(0)

    class Stall(Plugin):
        async def post_execute(self, context, call, result):
            drill.link.hold_replies()
            returned.release()
            return result

    # The replies stay held for as long as the calls take. On a busy machine that outlasts the keepalive,
    # and no heartbeat gets through after that.
    await drill.start(
        proxied="runner",
        lease=600,
        plugins=[Stall()],
        extra_tools=[fill],
        tools={"max_result_bytes": MAX_RESULT_BYTES},
    )
    turn = await drill.begin(*(call("fill", {}) for _ in range(count)))
    for _ in range(count):
        await returned.acquire()

    await drill.link.open()

    assert await drill.status(turn) == "completed"
    assert await drill.runs(turn) == ["completed"]
    assert [len(each.text) for each in await drill.logged(turn, "tool/result")] == [MAX_RESULT_BYTES] * count
    assert len(drill.replies_seen()) == count
