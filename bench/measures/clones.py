"""Fills a store with finished sessions, as copies of real ones under new ids."""

import asyncio
import itertools
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psycopg

from bench.callers.logs import check_log
from bench.deployment import Deployment
from bench.measures.conversation import Conversation
from bench.postgres import query
from bench.stream import until_consumed, until_relayed
from bench.workload import WrongResult, check_answer, following, opening
from pilothouse import AsyncClient
from pilothouse._common.ids import mint_session_id
from pilothouse_session.store.tables import batch_in, commit_row

# Around the rows of a binary COPY.
_HEADER_BYTES, _TRAILER = 19, b"\xff\xff"


@dataclass(frozen=True)
class Original:
    session_id: str
    request: str
    create_key: str


async def real_sessions(deployment: Deployment, client: AsyncClient, count: int = 50) -> list[Original]:
    async def one() -> Original:
        request, key = opening(), secrets.token_hex(16)
        turn = await client.run(request, agent="instant", idempotency_key=key)
        check_answer(request, turn.answer)
        [(stored_key,)] = query(
            deployment.database_url, "SELECT create_key FROM sessions WHERE id = %s", turn.session_id
        )
        return Original(turn.session_id, request, stored_key)

    originals = await asyncio.gather(*(one() for _ in range(count)))
    await until_relayed(deployment.database_url)
    await until_consumed(deployment.nats_url)
    return originals


async def clone(database_url: str, originals: Sequence[Original], count: int) -> dict[str, Original]:
    """Copies their rows in every table that has any. Returns each new id with its original."""
    clones = {mint_session_id(): original for original in itertools.islice(itertools.cycle(originals), count)}
    columns = query(
        database_url,
        "SELECT table_name, column_name FROM information_schema.columns"
        " WHERE table_schema = current_schema() AND column_name = 'session_id'",
    )
    tables = [("sessions", "id"), *(table for table in columns if table[0] != "commits")]
    await asyncio.gather(*(asyncio.to_thread(_copy, database_url, *table, clones) for table in tables))
    await asyncio.to_thread(_copy_commits, database_url, clones)
    return clones


def _copy_commits(database_url: str, clones: Mapping[str, Original]) -> None:
    """Their events are compressed, so the id in them cannot be replaced in the row's bytes."""
    logs = defaultdict(list)
    for session_id, *seqs, stored in query(
        database_url, "SELECT session_id, first_seq, last_seq, events FROM commits"
    ):
        logs[session_id].append((*seqs, batch_in(stored)))
    with (
        psycopg.connect(database_url) as connection,
        connection.cursor().copy("COPY commits FROM STDIN BINARY") as target,
    ):
        target.set_types(["text", "int8", "int8", "int4", "bytea"])
        for session_id, original in clones.items():
            for first_seq, last_seq, batch in logs[original.session_id]:
                copied = batch.replace(original.session_id.encode(), session_id.encode())
                target.write_row(commit_row(session_id, first_seq, last_seq, copied))


def _copy(database_url: str, table: str, column: str, clones: Mapping[str, Original]) -> None:
    with psycopg.connect(database_url) as connection, connection.cursor() as cursor:
        rows = {}
        for original in set(clones.values()):
            select = f"COPY (SELECT * FROM {table} WHERE {column} = %s) TO STDOUT BINARY"
            with cursor.copy(select, [original.session_id]) as source:
                whole = b"".join(source)
            header, rows[original] = whole[:_HEADER_BYTES], whole[_HEADER_BYTES : -len(_TRAILER)]
        if not any(rows.values()):
            return
        with cursor.copy(f"COPY {table} FROM STDIN BINARY") as target:
            target.write(header)
            for session_id, original in clones.items():
                # Each is replaced by one as long, so the lengths in the rows and their protobufs still hold.
                key = secrets.token_hex(len(original.create_key))[: len(original.create_key)]
                copied = rows[original].replace(original.session_id.encode(), session_id.encode())
                target.write(copied.replace(original.create_key.encode(), key.encode()))
            target.write(_TRAILER)


async def check_clone(client: AsyncClient, session_id: str, original: Original) -> None:
    """It must read as a session of its own, and take a second turn."""
    session, events = await client.get_session(session_id), await client.events(session_id)
    check_log(original.request, events, session.last_seq)
    if {event.session_id for event in events} != {session_id}:
        raise WrongResult(f"{session_id} has another session's events")
    answer = (await client.get_turn(session_id, session.turn_id)).answer
    await Conversation(client, session_id, following(answer)).take_turn()
