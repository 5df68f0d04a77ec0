"""Searching the conversations' text."""

import asyncio
import json
import random

import psycopg
import pytest

from pilothouse import Refused
from pilothouse._common.identity import Role
from pilothouse_session.core import search_terms
from pilothouse_session.jobs import search_indexer
from pilothouse_session.store import search_index
from tests.session.search.test_listing import listed
from tests.support import audit
from tests.support.model_server import Thought, call, say
from tests.support.public_api import interrupted, pay, restart_session_service, start_session_service

# Each text, the queries that find it, and some that find nothing.
CASES = {
    "Where is 1234567890? (And A-4821, or #17.)": (
        ["1234567890", "A-4821", "a4821", "4821", "#17", "where 1234567890", "\uff11234567890"],
        ["123456789", "B-4821", "4821-A", "#1", "where nowhere"],
    ),
    "我想申请退款\uff0c订单ORD555号。": (
        ["申请退款", "退款", "款", "555", "订单ORD555", "退款\uff0c申请"],
        ["退申", "申请款"],
    ),
    "返品をお願いします。ガイドはどこ": (["返品", "お願い", "ｶﾞｲﾄﾞ"], ["カイト"]),
    "주문을 취소해 주세요 ขอคืนเงิน मेरा पैसा": (["주문", "คืนเงิน", "पैसा"], ["पस"]),
    "CAFÉ crème on Straße in Łódź, İstanbul": (["cafe", "Crème", "STRASSE", "lodz", "istanbul"], ["caf"]),
    'x\0y "quoted" NOT o\'brien col:on 100% 🚢': (
        ['"quoted', "x\0y", "NOT", "o'brien", "col:on", "quoted* & !", "100%", "🚢"],
        ["quoted OR absent", "quo*", '"', "*", "\0", "'; --", "\\", "NEAR(a b)", "%"],
    ),
    "hay " * 3999 + "needle-in-it " + "z" * 3000 + " 字" * 9000 + " last": (
        ["needle-in-it", "last hay"],
        ["eedle"],
    ),
}


async def test_numbers_phrases_and_words_are_found_and_a_query_stays_text(rig):
    await start_session_service(rig)
    ids = {text: await rig.client.create_session() for text in CASES}
    for text, session in ids.items():
        await rig.client.submit(session, text)

    for text, (hits, misses) in CASES.items():
        for query in hits:
            assert await listed(rig.client, text=query) == [ids[text]], query
        for query in misses:
            assert await listed(rig.client, text=query) == [], query


@pytest.mark.parametrize("store", ["postgres"])
async def test_a_database_in_another_encoding_is_searched_too(rig, postgres):
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    rig.database = rig.database_url = f"{postgres.rpartition('/')[0]}/latin"
    session = await start_session_service(rig)
    await rig.client.submit(session, "我想申请退款")

    assert [await listed(rig.client, text=text) for text in ("申请", "退货")] == [[session], []]


def test_ascii_gives_the_same_terms_beside_other_scripts():
    chance = random.Random(3)
    for _ in range(500):
        text = "".join(chance.choices(["a", "Z", "1", "23", " ", "_", "-", "b" * 31, "7" * 31], k=8))
        assert search_terms.phrase_of(f"{text} 字") == f"{search_terms.phrase_of(text) or ' '}字 "


@pytest.mark.parametrize("filler", ["word ", "Maße ", "文字"])
@pytest.mark.parametrize(
    ("query", "written"), [("a4821", "A-4821"), ("cafe", "Café"), ("申请退款", "申请退款")]
)
def test_an_excerpt_is_from_around_the_match(filler, query, written):
    text = f"cafeteria {filler * 500}\n{written} {filler * 500}"

    shown = search_terms.excerpt(text, search_terms.phrase_of(query))

    assert written in shown[20:100] and shown[0] == shown[-1] == "…" and len(shown) < 170


async def test_what_is_searched_and_where_it_matched(rig):
    await rig.start(pay, agent={"allow": ["pay"], "instructions": "Be secretive."})
    session = await rig.client.create_session(name="harbour", user="ann")
    await rig.client.inject(session, "injected")
    rig.model.script(say(Thought("pondering"), call("pay", {"cents": 90210})), say("It was ", "refunded."))
    await rig.client.run("My parcel is late.", session_id=session, context={"fact": "contextual"})
    await interrupted(rig, session)
    entries = {entry.seq: entry.WhichOneof("item") for entry in await rig.client.transcript(session)}

    async def match(text):
        return [(entries.get(s.match.seq), s.match.text) async for s in rig.client.list_sessions(text=text)]

    assert await match("parcel") == [("input", "My parcel is late.")]
    assert await match("parcel refunded") == [("answer", "It was refunded.")]
    assert await match("90210") == [("call", "90210")]
    assert await match("far") == [("answer", "So far")]
    assert await match("harbour") == [(None, "harbour")]
    for hidden in ("secretive", "injected", "pondering", "contextual", "paid", "cents"):
        assert await match(hidden) == [], hidden
    ann = rig.connect(rig.ports["session"], await rig.client.user_token("ann"))
    assert [await listed(ann, text=text) for text in ("parcel refunded", "90210")] == [[session], []]
    await ann.close()


async def test_a_typed_answer_is_found_by_its_values(rig):
    await rig.start()
    rig.model.script(say(json.dumps({"route": "From:\nLisbon 上海", "seats": [14]})))
    await rig.client.run("Where to?", answer_schema={"type": "object"})

    for text in ("lisbon", "上海", "14"):
        found = [each.match.text async for each in rig.client.list_sessions(text=text)]
        assert found == ["From: Lisbon 上海 14"], text
    assert await listed(rig.client, text="route") == []


async def test_it_forgets_what_is_edited_removed_or_deleted_and_keeps_tenants_apart(rig):
    session = await start_session_service(rig, access={"multi_tenant": True})
    client, other = rig.client, rig.connect(rig.ports["session"], await rig.key("acme", Role.USER))
    edited, removed = [await client.submit(session, text) for text in ("xylophone", "quagmire")]
    await other.submit(theirs := await other.create_session(), "shared")
    assert await listed(client, text="xylophone quagmire") == [session]

    await client.edit_input(session, edited.input_seq, "zeppelin shared")
    await client.remove_input(session, removed.input_seq)
    found = [await listed(client, text=text) for text in ("xylophone", "quagmire", "zeppelin", "shared")]
    assert found == [[], [], [session], [session]]
    await client.submit(session, "unindexed")
    await client.delete_session(session)

    assert (await listed(client, text="shared"), await listed(other, text="shared")) == ([], [theirs])
    await other.close()
    left = "SELECT session_id FROM search_texts UNION SELECT session_id FROM search_cursors"
    assert audit.query(rig.database, f"{left} UNION SELECT session_id FROM search_queue") == [(theirs,)]
    if not rig.database_url:
        pages = b"".join(block for (block,) in audit.query(rig.database, "SELECT block FROM search_fts_data"))
        assert b"eppelin" not in pages
        match = f"SELECT rowid FROM search_fts('{search_index._checksums(['zeppelin'])}')"
        assert audit.query(rig.database, match) == []


async def test_the_index_follows_by_itself_and_after_a_stop(rig, monkeypatch):
    stored, store, loop = asyncio.Queue(), search_index.store, asyncio.get_running_loop()

    def noting(connection, passes):
        done = store(connection, passes)
        loop.call_soon_threadsafe(stored.put_nowait, [row.terms for each in done for row in each.rows])
        return done

    monkeypatch.setattr(search_index, "store", noting)
    monkeypatch.setattr(search_indexer, "DELAY_SECONDS", 1000)
    session = await start_session_service(rig)
    await rig.client.submit(session, "Before.")
    monkeypatch.setattr(search_indexer, "DELAY_SECONDS", 0)

    await restart_session_service(rig)
    assert await stored.get() == [" before "]
    await rig.client.submit(session, "After.")
    assert await stored.get() == [" after "]

    assert audit.query(rig.database, "SELECT * FROM search_queue") == []


@pytest.mark.parametrize("store", ["sqlite"])
async def test_a_long_backlog_is_refused_rather_than_left_out(rig, monkeypatch):
    monkeypatch.setattr(search_indexer, "DELAY_SECONDS", 1000)
    monkeypatch.setattr(search_indexer, "PATIENCE_MS", -1)
    session = await start_session_service(rig)
    await rig.client.submit(session, "Hello.")

    with pytest.raises(Refused, match="still being indexed") as raised:
        await rig.session.service._catalog.search_indexer.catch_up("default")

    assert raised.value.retryable
    assert await listed(rig.client, status="queued") == [session]
