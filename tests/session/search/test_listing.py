"""Listing sessions by their user, agent, status, activity and metadata."""

import itertools
import random
from datetime import UTC, datetime

import pytest

from pilothouse import Refused
from pilothouse._server.database import transaction
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core.search_terms import phrase_of
from pilothouse_session.store import listing, search_index, tables
from pilothouse_session.store.search_index import HasPhrase, TextRow
from tests.session.transfer.copies.calls import documents, export, fork, refusal, take_in, written
from tests.support.public_api import completed, pay, refused, running, start_session_service, suspended


async def listed(client, **filters):
    return [session.session_id async for session in client.list_sessions(**filters)]


async def test_each_filter_and_the_order_of_latest_activity(rig):
    empty = await rig.start(pay, agents={"clerk": {}})
    client, gold = rig.client, {"plan": "gold", "seats": 1, "tags": {"a": 1, "b": [True]}}
    busy = await client.create_session(user="bo")
    waiting = await client.create_session(user="ann", metadata={"plan": "free", "seats": True})
    done = await client.create_session("clerk", user="ann", metadata=gold)
    await completed(rig, done)
    await suspended(rig, waiting)
    await running(rig, busy)
    now = datetime.now(UTC)
    waited_at = (await client.get_session(waiting)).update_time.ToDatetime(UTC)

    for filters, expected in [
        ({"page_size": 1}, [busy, waiting, done, empty]),
        ({"user": "ann"}, [waiting, done]),
        ({"user": "Ann"}, []),
        ({"agent": "clerk"}, [done]),
        ({"status": "running"}, [busy]),
        ({"status": "suspended", "user": "ann", "agent": "assistant"}, [waiting]),
        ({"status": "completed"}, [done]),
        ({"since": waited_at}, [busy, waiting]),
        ({"since": now}, [busy]),
        ({"until": waited_at}, [done, empty]),
        ({"metadata": {"plan": "gold"}}, [done]),
        ({"metadata": {"seats": 1.0, "tags": {"b": [True], "a": 1}}}, [done]),
        ({"metadata": {"seats": True}}, [waiting]),
        ({"metadata": {"seats": "1"}}, []),
        ({"metadata": {"plan": "gold", "seats": 2}}, []),
        ({"metadata": {"plan": "gold"}, "text": "done", "user": "ann"}, [done]),
    ]:
        assert await listed(client, **filters) == expected, filters


async def test_bad_filters_are_refused(rig):
    await start_session_service(rig)
    many_keys = ("{" + ",".join(f'"{n}":1' for n in range(21)) + "}").encode()

    for request in (
        *(api.ListSessionsRequest(page_token=token) for token in ("1.x", "-1.ses_" + "0" * 26, "\0")),
        *(api.ListSessionsRequest(metadata=document) for document in (b"[]", b"{", many_keys)),
        api.ListSessionsRequest(status=99),
        api.ListSessionsRequest(agent="\0"),
        api.ListSessionsRequest(user="\0"),
        api.ListSessionsRequest(text="x" * 501),
        api.GetUsageRequest(group_by="week"),
        *(api.GetUsageRequest(page_token=token) for token in ("1", "1.zz", "nan.31", "1.61", "1.00")),
    ):
        await refused(rig, request, "INVALID_ARGUMENT", "INVALID")


@pytest.mark.parametrize("store", ["sqlite"])
async def test_a_name_or_a_key_never_gives_another_users_session(rig):
    await start_session_service(rig, agents={"clerk": {}})
    anns = await rig.client.create_session("clerk", user="ann", name="desk", idempotency_key="key")

    for asked in ({"name": "desk"}, {"name": "desk", "idempotency_key": "key"}):
        for agent in ("clerk", "assistant"):
            with pytest.raises(Refused) as raised:
                await rig.client.create_session(agent, user="bo", **asked)
            assert "clerk" not in str(raised.value)

    assert await rig.client.create_session(user="ann", name="desk") == anns


async def test_forks_and_imports_keep_the_user_and_the_metadata(rig):
    await rig.start()
    source = await rig.client.create_session(user="ann", metadata={"plan": "gold"})
    await completed(rig, source)
    text = await export(rig, source)

    copies = [await fork(rig, source), await take_in(rig, text)]

    found = await listed(rig.client, user="ann", metadata={"plan": "gold"}, text="done", status="completed")
    assert set(found) == {source, *copies}
    header, *events = documents(text)
    for bad in ({"user": 7}, {"user": "a\nb"}, {"user": "\ud800"}, {"metadata": "[1]"}, {"metadata": {}}):
        assert (await refusal(take_in(rig, written([header | bad, *events])), "INVALID")).startswith("line 1")


async def test_every_way_through_the_indexes_gives_the_same_pages(database, monkeypatch):
    """Words that are common, rare, only in old sessions, and never together, among many equal times."""
    for name, value in (("_CHECKED_AT_ONCE", 8), ("_FEW", 20), ("_WALKED_AT_MOST", 50)):
        monkeypatch.setattr(listing, name, value)
    chance, sessions = random.Random(1), {}
    for n in range(300):
        words = {"all", "old" if n < 60 else "new", "odd" if n % 2 else "even"}
        words |= {word for word, share in (("some", 0.1), ("rare", 0.02)) if chance.random() < share}
        sessions[listing.Place(n // 7, f"ses_{n:026x}")] = (chance.choice("aab"), words)

    def fill(connection):
        row = {"tenant": "acme", "version": 0, "seq": 0, "activity": 0, "state": b""}
        rows = [
            row | {"id": at[1], "active_ms": at[0], "agent": agent} for at, (agent, _) in sessions.items()
        ]
        texts = [
            TextRow(at.session_id, seq, 0, seq, 0, phrase_of(word))
            for at, (_, words) in sessions.items()
            for seq, word in enumerate(sorted(words))
        ]
        with transaction(connection):
            connection.execute(tables.sessions.insert(), rows)
            search_index.add_texts(connection, texts)

    def all_pages(connection, agent, words):
        found, conditions = [], [HasPhrase(phrase_of(word), True) for word in words]
        filters = listing.Filters("acme", agent=agent)
        while page := listing.find(connection, filters, conditions, found[-1] if found else None, 25):
            found += [place for place, _ in page]
        return found

    await database.write(fill)
    vocabulary = ("all", "old", "odd", "even", "some", "rare", "none")
    for agent, words in itertools.product(("", "b"), itertools.combinations_with_replacement(vocabulary, 2)):
        expected = [at for at, (its, has) in sessions.items() if agent in ("", its) and has >= set(words)]
        assert await database.read(all_pages, agent, words) == expected[::-1], (agent, words)
