"""GetUsage counts each model request once."""

import asyncio
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core.search_fold import ModelUse, SearchFold
from pilothouse_session.jobs import search_indexer
from pilothouse_session.jobs.search_indexer import SearchIndexer
from pilothouse_session.store import search_index, usage
from pilothouse_session.store.usage import DAY_MS
from pilothouse_session.v1.state_pb2 import State
from tests.end_to_end.calls.family import agents, children, delegate, script
from tests.session.transfer.copies.calls import export, fork, take_in
from tests.support.model_server import say
from tests.support.public_api import completed, interrupted, send
from tests.support.servers import free_port


async def used(client, group_by, **filters):
    return {
        row.key: (row.requests, row.usage.input_tokens) for row in await client.usage(group_by, **filters)
    }


async def test_children_count_copies_do_not_and_it_outlives_the_sessions(rig):
    config = agents(assistant={"tools": ["delegate"], "subagents": ["helper"]}, helper={"model": "small"})
    config["agent"]["model"] = "main"
    small = {"base_url": rig.model.url, "model": "tiny", "price": {"input": 1e6, "output": 0}}
    await rig.start(**config, models={"small": small})
    client = rig.client
    script(rig, assistant=[say(delegate("helper"))])
    session = (await client.run("Go.", user="ann")).session_id
    assert await used(client, "agent") == {"assistant": (2, 20), "helper": (1, 10)}

    forked = await fork(rig, session)
    await take_in(rig, await export(rig, await fork(rig, forked)))
    await client.run("More.", session_id=forked)
    last = (await client.run("Go.")).session_id
    for gone in (last, session, *await children(rig, session)):
        rig.deleted_logs[gone] = await client.events(gone)
    await client.delete_session(last)
    await client.delete_session(session)

    assert await used(client, "user") == {"ann": (4, 40), "": (1, 10)}
    assert await used(client, "model", user="ann") == {"main": (3, 30), "small": (1, 10)}
    assert await used(client, "model", since=datetime.now(UTC) + timedelta(seconds=1)) == {}
    days = await used(client, "day", agent="helper")
    assert [*days.values()] == [(1, 10)] and rig.deleted_logs[session][0].time.ToJsonString()[:10] <= min(
        days
    )
    first = await send(rig, api.GetUsageRequest(group_by="user", page_size=1))
    second = await send(rig, api.GetUsageRequest(group_by="user", page_token=first.next_page_token))
    assert ([row.key for row in (*first.rows, *second.rows)], second.next_page_token) == (["ann", ""], "")
    assert first.total == api.UsageRow(requests=5, usage=ev.Usage(input_tokens=50, output_tokens=25, cost=10))


@pytest.mark.parametrize("store", ["postgres"])
async def test_replicas_that_index_together_agree_with_the_sessions_own_totals(rig, database, monkeypatch):
    monkeypatch.setattr(search_indexer, "DELAY_SECONDS", 1000)
    monkeypatch.setattr(search_index, "_COMMITS", 2)
    session = await rig.start()
    await rig.run("session", port=free_port())
    for _ in range(3):
        await completed(rig, session)
    await interrupted(rig, session)

    await asyncio.gather(*(SearchIndexer(database).catch_up("default") for _ in range(4)))

    [row] = await rig.client.usage("agent")
    assert (row.requests, row.usage) == (4, (await rig.client.get_session(session)).usage)
    assert row.usage.estimated


def test_each_kind_of_request_goes_to_its_own_model():
    spent = {"usage": ev.Usage(input_tokens=1)}
    failed = {"failure": ev.Failure(**spent)}
    bodies = [
        {"request_header": {"model": "first"}},
        {"llm_retry": {**failed, "fallback": "second"}},
        {"request_header": {"model": "second"}},
        {"compaction_start": {"model": "summariser"}},
        {"compaction_end": spent},
        {"assistant_message": spent},
        {"llm_request": {"model": "helper"}},
        {"llm_answer": failed},
        {"llm_request": {"model": "helper"}},
        {"run_end": spent},
        {"turn_hold": failed},
        {"assistant_message": {"text": "A decision agent's, which no model wrote."}},
        {"turn_end": spent},
    ]
    models, saved = [], None
    for seq, body in enumerate(bodies):
        fold = SearchFold(State(), seq, saved)
        fold.apply(ev.Event(seq=seq + 1, **body))
        models, saved = models + [use.model for use in fold.uses], fold.save()

    assert models == ["first", "summariser", "second", "helper", "helper", "second"]


async def test_any_range_is_exact(database):
    chance, folds = random.Random(2), []

    def moment():
        return chance.randrange(80) * DAY_MS + chance.choice([0, 1, 60_000, 60_001, DAY_MS - 1, 12_345_678])

    for _ in range(300):
        folds.append(
            SearchFold(State(tenant="acme", user=chance.choice(["", "a", "b"]), agent=chance.choice("xy")))
        )
        folds[-1].uses.append(
            ModelUse(moment(), chance.choice("mn"), ev.Usage(input_tokens=chance.randrange(99)))
        )
    for start in (0, 150):
        await database.write(usage.add, folds[start : start + 150])

    for _ in range(80):
        since, until = chance.choice([0, moment()]), chance.choice([usage.END_OF_TIME, moment()])
        group_by, user, agent = (
            chance.choice(usage.GROUPS),
            chance.choice(["", "a"]),
            chance.choice(["", "x"]),
        )
        expected = Counter()
        for fold in folds:
            [(time_ms, model, spent)], state = fold.uses, fold.state
            if since <= time_ms < until and user in ("", state.user) and agent in ("", state.agent):
                keys = {"user": state.user, "agent": state.agent, "model": model, "day": time_ms // DAY_MS}
                expected[keys[group_by]] += spent.input_tokens
        query = usage.Query("acme", group_by, since, until, user, agent)
        groups = await database.read(usage.groups, query, None, 100)
        groups[2:] = await database.read(usage.groups, query, groups[1], 100) if groups[1:] else []
        in_order = sorted(expected.items(), key=lambda each: (group_by != "day" and -each[1], each[0]))
        assert [(group.key, group.sums[1]) for group in groups] == in_order, query
        assert (await database.read(usage.total, query))[1] == expected.total()
