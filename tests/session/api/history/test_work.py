"""A read takes from the store what its page or turn needs, however long the log is."""

import asyncio
import itertools
import json
from types import SimpleNamespace

import httpx
import pytest

from pilothouse._http.conversation.view import View
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.api import history, model_requests
from pilothouse_session.core import index_rows
from pilothouse_session.jobs import indexer
from pilothouse_session.store import log_index, tables
from tests.http.agui.conftest import url as url
from tests.session.api.history import logs
from tests.support.audit import query
from tests.support.counting import counter, tally
from tests.support.public_api import refused, send
from tests.support.rig import KEYS

pytestmark = pytest.mark.slow


@pytest.fixture
def work(monkeypatch):
    """Counts the bytes of the log that are unpacked, and the rows of the index that are read."""
    counted = SimpleNamespace(bytes=0, rows=0)
    decompress, search = tables.zstd.decompress, log_index.search

    def unpack(data):
        counted.bytes += len(data := decompress(data))
        return data

    def count_rows(*arguments):
        found = search(*arguments)
        counted.rows += sum(map(len, found))
        return found

    monkeypatch.setattr(tables, "zstd", SimpleNamespace(decompress=unpack))
    monkeypatch.setattr(log_index, "search", count_rows)
    return counted


async def run_ag_ui(url, thread_id, *messages):
    async with httpx.AsyncClient(headers={"authorization": f"Bearer {KEYS.user}"}, timeout=None) as http:
        response = await http.post(url, json={"threadId": thread_id, "runId": "run", "messages": messages})
    events = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: ")]
    assert events[-1]["type"] == "RUN_FINISHED"
    return events


async def late_page(rig, request):
    """The request for the last full page."""
    tokens = [""]
    while token := (await send(rig, request)).next_page_token:
        tokens.append(token)
        request.page_token = token
    request.page_token = tokens[-2]
    return request


async def reads_of(rig, url, database, steps, steps_a_turn):
    session = (await logs.store(database, logs.steady(steps, steps_a_turn))).session_id
    last = f"turn_{steps // steps_a_turn - 1}"

    def of_step(turn_id, step):
        return api.GetModelRequestRequest(session_id=session, turn_id=turn_id, step=step)

    requests = {
        "snapshot": api.GetSnapshotRequest(session_id=session),
        "late transcript page": await late_page(rig, api.GetTranscriptRequest(session_id=session)),
        "latest entries": api.GetSnapshotRequest(session_id=session, latest=100),
        "turn's events": api.GetTurnEventsRequest(session_id=session, turn_id="turn_last"),
        "first request": of_step("turn_0", 1),
        "request after a summary": of_step("turn_last", 1),
        "first request page": of_step(last, steps_a_turn),
        "late request page": await late_page(rig, of_step(last, steps_a_turn)),
        "inputs": api.FindInputsRequest(session_id=session, message_ids=["turn_0"], latest_injected=9),
        "turn": api.GetTurnRequest(session_id=session, turn_id="turn_0"),
    }
    reads = {name: lambda request=request: send(rig, request) for name, request in requests.items()}
    again = {"id": "turn_last", "role": "user", "content": "Go."}
    return reads | {"AG-UI reconnect": lambda: run_ag_ui(url, session, again)}


@pytest.mark.parametrize("one_turn", [False, True], ids=["short turns", "one turn"])
async def test_ten_times_the_log_is_no_more_to_read(rig, url, database, work, monkeypatch, one_turn):
    # So that the smaller log too is many segments and pages.
    monkeypatch.setattr(index_rows, "SEGMENT_EVENTS", 32)
    for module in (history, model_requests):
        monkeypatch.setattr(module, "PAGE_BYTES", 8000)
    rig.configure()
    rig.every_answer_was_requested = False
    await rig.run("session")
    costs = []
    for steps in (120, 1200):
        costs.append({})
        for name, read in (await reads_of(rig, url, database, steps, steps if one_turn else 3)).items():
            work.bytes = work.rows = 0
            await read()
            costs[-1][name] = (work.bytes, work.rows)

    small, large = costs
    assert min(size for size, _ in small.values()) > 0
    # A segment is about 3,000 bytes, and where in one the log ends differs.
    over = {
        name: (small[name], (size, rows))
        for name, (size, rows) in large.items()
        if size > 2 * small[name][0] + 10_000 or rows > 2 * small[name][1] + 16
    }
    assert over == {}


async def test_the_index_follows_a_turn_and_a_fork_unasked_and_goes_with_its_session(rig, monkeypatch):
    monkeypatch.setattr(index_rows, "SEGMENT_EVENTS", 16)
    monkeypatch.setattr(indexer, "LAG_EVENTS", 32)
    rig.model.fallback = counter()
    session = await rig.start(tally)

    async def until_indexed(session_id):
        last_seq = (await rig.client.get_session(session_id)).last_seq
        indexed = (
            f"SELECT max(number) FROM log_index WHERE key = 'checkpoint' AND session_id = '{session_id}'"
        )
        while (query(rig.database, indexed)[0][0] or 0) < last_seq - 64:
            await asyncio.sleep(0.01)

    await rig.client.run("Count to 20.", session_id=session)
    await until_indexed(session)
    await until_indexed(fork := await rig.client.fork_session(session))
    await rig.client.delete_session(fork)

    assert query(rig.database, "SELECT DISTINCT session_id FROM log_index") == [(session,)]


async def test_an_ag_ui_stream_goes_over_only_the_latest_steps_of_a_long_turn(rig, url, monkeypatch):
    shown, show = [], View.show

    def counted(view, entries, *rest):
        shown.append({entry.seq for entry in entries})
        return show(view, entries, *rest)

    monkeypatch.setattr(View, "show", counted)
    rig.model.fallback = counter()
    await rig.start(tally)

    events = await run_ag_ui(url, "chat", {"id": "m", "role": "user", "content": "Count to 20."})

    assert sum(event["type"] == "TOOL_CALL_RESULT" for event in events) == 20
    assert "MESSAGES_SNAPSHOT" not in {event["type"] for event in events}
    assert max(len(one & other) for one, other in itertools.pairwise(shown)) <= 4


async def test_too_many_inputs_cannot_be_sought_at_once(rig):
    request = api.FindInputsRequest(session_id=await rig.start(), input_seqs=range(201))
    await refused(rig, request, "INVALID_ARGUMENT", "INVALID")
