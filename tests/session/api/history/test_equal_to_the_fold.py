"""Each read that goes by the index gives what the plain fold of the whole log gives."""

import json
import random
from collections import Counter

import pytest

from pilothouse._cli.explain import explain
from pilothouse._log.requests import model_requests as all_requests
from pilothouse._log.requests import request_document
from pilothouse._log.transcript import PartialTranscript, transcript
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.api import history, model_requests
from pilothouse_session.core import index_rows
from pilothouse_session.core.fold import apply
from pilothouse_session.jobs.indexer import Indexer
from pilothouse_session.store import log_index
from pilothouse_session.store.reader import Reader
from pilothouse_session.v1.state_pb2 import State
from tests.session.api.history.logs import RandomLog, copied, store
from tests.support.audit import query

SEEDS = range(4)


@pytest.fixture(autouse=True)
def many_segments_and_pages(monkeypatch):
    monkeypatch.setattr(index_rows, "SEGMENT_EVENTS", 12)
    monkeypatch.setattr(history, "_RANGES_AT_ONCE", 3)
    for module in (history, model_requests):
        monkeypatch.setattr(module, "PAGE_BYTES", 3000)


async def pages(read):
    """Each page from a reader of its own, as from another replica."""
    replies = [await read("")]
    while replies[-1].next_page_token:
        replies.append(await read(replies[-1].next_page_token))
    return replies


class Subject:
    def __init__(self, database, session_id, log):
        self.database, self.log = database, log
        self.state = State(session_id=session_id)
        for event in log:
            apply(self.state, event)

    @property
    def reader(self):
        return Reader(self.database, None, None)

    @property
    def indexer(self):
        return Indexer(self.database)

    async def check_transcript(self):
        entries = transcript(self.log).entries
        forwards = await pages(lambda token: history.transcript_page(self.indexer, self.state, token))
        assert [entry for page in forwards for entry in page.entries] == entries
        backwards = await pages(lambda token: history.transcript_page(self.indexer, self.state, token, 20))
        waiting = [entry for entry in entries if entry.input.state == api.INPUT_STATE_ACCEPTED]
        waiting.sort(key=lambda entry: entry.seq)
        rest = [entry for entry in entries if entry not in waiting]
        assert [entry for page in reversed(backwards) for entry in page.entries] == rest + waiting
        assert max(len(page.entries) for page in backwards) <= 20

    async def check_turns(self):
        accepted = (e for e in self.log if e.inbox_spliced.accepted.kind == ev.INPUT_KIND_REQUEST)
        turns = ["", *dict.fromkeys(event.turn_id for event in accepted), ""]
        entries = transcript(self.log).entries
        for number, turn_id in enumerate(turns[1:-1], 1):
            replies = await self._pages(history.turn_events_page, api.GetTurnEventsRequest(turn_id=turn_id))
            events = [event for reply in replies for event in reply.events]
            seqs = {event.seq for event in events}
            assert events == [event for event in self.log if event.seq in seqs]
            assert {event.seq for event in self.log if event.turn_id == turn_id} <= seqs
            place = (replies[0].previous_turn_id, replies[0].number, replies[0].next_turn_id)
            assert place == (turns[number - 1], number, turns[number + 1])
            assert explain(events, turn_id) == explain(self.log, turn_id)
            part = PartialTranscript()
            for event in events:
                part.apply(event)
            assert [e for e in part.entries if e.turn_id == turn_id] == [
                e for e in entries if e.turn_id == turn_id
            ]

    async def check_requests(self, dice, count):
        steps = {}
        starts = {(e.turn_id, e.step): e.seq for e in self.log if e.HasField("step_start")}
        ends = {(e.turn_id, e.step): e.seq for e in self.log if e.HasField("step_end")}
        for each in all_requests(self.log):
            if starts.get(key := (each.turn_id, each.step), 1e10) <= each.seq < ends.get(key, 1e10):
                steps.setdefault(key, []).append(each)
        for (turn_id, step), attempts in dice.sample(list(steps.items()), min(count, len(steps))):
            before_seq = dice.choice([0, 0, dice.choice(attempts).seq + 1])
            attempts = [each for each in attempts if not 0 < before_seq <= each.seq]
            expected = ([each for each in attempts if not each.summarises] or attempts)[-1]
            request = api.GetModelRequestRequest(turn_id=turn_id, step=step, before_seq=before_seq)
            documents = [json.loads(page.request) for page in await self._pages(model_requests.page, request)]
            messages = [message for document in documents for message in document["messages"]]
            for document in documents:
                assert document | {"messages": messages} == request_document(expected)

    async def check_inputs(self):
        accepted = [event for event in self.log if event.inbox_spliced.HasField("accepted")]
        discarded = {seq for event in self.log for seq in event.inbox_spliced.discarded_seqs}
        said = {event.seq: event.inbox_spliced.accepted for event in accepted}
        notes = [seq for seq, each in said.items() if each.kind == ev.INPUT_KIND_INJECT and not each.plugin]
        named = {seq for seq, each in said.items() if each.message_id in ("m1", "m2")}
        request = api.FindInputsRequest(message_ids=["m1", "m2"], input_seqs=range(9), latest_injected=5)
        replies = await self._pages(lambda _, *rest: history.find_inputs(*rest), request)
        expected = named | (set(notes[-5:]) - discarded) | (said.keys() & range(9))
        found = [(each.input_seq, each.input) for reply in replies for each in reply.inputs]
        assert found == [(seq, said[seq]) for seq in sorted(expected)]

    async def _pages(self, page, request):
        def read(token):
            request.page_token = token
            return page(self.reader, self.indexer, self.state, request)

        return await pages(read)


@pytest.mark.parametrize(("seed", "restores"), [*((seed, 0) for seed in SEEDS), (4, 2), (5, 2)])
@pytest.mark.slow
async def test_a_random_log_reads_the_same_at_any_watermark_and_in_its_copies(database, seed, restores):
    dice, log = random.Random(seed), RandomLog(seed, restores).tell(700)
    assert (log[-1].seq > len(log)) == bool(restores)
    state = await store(database, log)
    # The index is behind the second of these, and ahead of the third.
    for watermark in (dice.randrange(100, 300), len(log), dice.randrange(300, len(log))):
        subject = Subject(database, state.session_id, log[:watermark])
        await subject.check_transcript()
        await subject.check_turns()
        await subject.check_requests(dice, 12)
        await subject.check_inputs()

    step_end = dice.choice([count for count, event in enumerate(log, 1) if event.HasField("step_end")])
    copy = copied(log[:step_end], imported=bool(seed % 2))
    subject = Subject(database, (await store(database, copy, 200)).session_id, copy)
    await subject.check_transcript()
    await subject.check_turns()
    await subject.check_requests(dice, 6)


def test_the_random_logs_have_what_reaches_across_segments():
    seen = Counter()
    for seed in SEEDS:
        log = RandomLog(seed).tell(700)
        seen.update(event.WhichOneof("body") for event in log)
        seen["edit of a far input"] += any(0 < e.inbox_spliced.replaced_seq < e.seq - 50 for e in log)
        seen["input applied far on"] += any(0 < e.user_message.input_seq < e.seq - 50 for e in log)
        seen["kept by a summary"] += any(e.compaction_end.kept_seqs for e in log)
        seen["released"] += any(e.inbox_spliced.released_seqs for e in log)
        seen["parked call made"] += any(e.tool_call.parked_call_id for e in log)
        seen["edited arguments"] += any(e.approval_decided.arguments and e.step for e in log)
    wanted = {"tool_late", "goal_end", "llm_retry", "turn_hold", "judge_decision", "compaction_end"}
    assert wanted <= seen.keys()
    assert min(seen.values()) > 0


async def test_the_index_is_the_same_whether_it_is_made_at_once_or_bit_by_bit(rig, database):
    log = RandomLog(1).tell(400)
    at_once, by_bits = await store(database, log), await store(database, log)
    indexer = Indexer(database)
    await indexer.open(at_once.session_id, len(log))
    for watermark in (*range(1, len(log), 17), len(log)):
        await indexer.open(by_bits.session_id, watermark)

    rows = query(rig.database, "SELECT session_id, key, number, value, data FROM log_index ORDER BY 2, 3")
    one, other = ([row[1:] for row in rows if row[0] == state.session_id] for state in (at_once, by_bits))
    assert one == other != []


async def test_a_store_that_takes_no_writes_is_still_read(rig, database, monkeypatch):
    def full(connection, *_):
        connection.exec_driver_sql("INSERT INTO no_such_table VALUES (1)")

    log = RandomLog(2).tell(200)
    subject = Subject(database, (await store(database, log)).session_id, log)
    monkeypatch.setattr(log_index, "add", full)

    await subject.check_transcript()

    assert query(rig.database, "SELECT key FROM log_index") == []


async def test_a_forged_page_token_is_refused_or_gives_a_page(database):
    log = RandomLog(0).tell(200)
    subject = Subject(database, (await store(database, log)).session_id, log)
    turn_id = next(event.turn_id for event in log if event.HasField("step_end"))
    reads = [
        lambda token: history.transcript_page(subject.indexer, subject.state, token),
        lambda token: history.turn_events_page(
            subject.reader,
            subject.indexer,
            subject.state,
            api.GetTurnEventsRequest(turn_id=turn_id, page_token=token),
        ),
        lambda token: model_requests.page(
            subject.reader,
            subject.indexer,
            subject.state,
            api.GetModelRequestRequest(turn_id=turn_id, step=1, page_token=token),
        ),
    ]
    dice, outcomes = random.Random(0), Counter()
    for _ in range(60):
        numbers = dice.choices([0, 1, 7, 33, 150, len(log), len(log) + 1, 10**10 - 1], k=dice.randint(2, 4))
        for read in reads:
            try:
                outcomes[type(await read(".".join(map(str, numbers))))] += 1
            except Refused as refused:
                outcomes[refused.way_out] += 1

    assert len(outcomes) >= 4 and outcomes["start again without it"]
