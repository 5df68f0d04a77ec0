"""Times pages of ListSessions and GetUsage over gRPC, in a store that is filled with many sessions.

The rows are written in bulk, as a finished turn and the indexer would leave them. Each session has a request
of 20 words and an answer of 40, and one model request. They span 90 days, with five sessions for each user.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import sqlalchemy as sa
import uvloop
from google.protobuf.timestamp_pb2 import Timestamp

from bench.reads.server import STORES, serving
from bench.report.markdown import Cell, table
from bench.workload import WrongResult
from pilothouse import AsyncClient
from pilothouse._common.clock import now_ms
from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._server.database import Database, transaction
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core.change import timestamp
from pilothouse_session.core.search_fold import ModelUse, SearchFold
from pilothouse_session.core.search_terms import metadata_digests, phrase_of
from pilothouse_session.store import search_index, usage
from pilothouse_session.store.search_index import TextRow
from pilothouse_session.store.tables import commit_row
from pilothouse_session.store.usage import DAY_MS
from pilothouse_session.v1.state_pb2 import State
from tests.support.servers import postgres_server

_DAYS = 90
_AT_ONCE = 10_000
_ROUNDS = 9
_USAGE = ev.Usage(input_tokens=900, output_tokens=60, cost=0.004)
# With the frequencies of a language: the first is in every session, and the hundredth in about one in 20.
_WORDS = ["".join(letters) for letters in itertools.product("bcdfghjklmnpqrstvwxz", "aeiou", repeat=2)]
_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))
_SESSION_COLUMNS = "id, version, seq, state, tenant, activity, active_ms, user_id, agent, status"

Request = api.ListSessionsRequest | api.GetUsageRequest


def fill(connection: sa.Connection, count: int, end_ms: int) -> None:
    chance = random.Random(0)
    for start in range(0, count, _AT_ONCE):
        made = [_session(n, count, end_ms, chance) for n in range(start, min(count, start + _AT_ONCE))]
        with transaction(connection):
            if connection.dialect.name == "postgresql":
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            _store(connection, made)
    if connection.dialect.name == "postgresql":
        # As autovacuum would have.
        connection.exec_driver_sql("VACUUM ANALYZE")


def _session(n: int, count: int, end_ms: int, chance: random.Random) -> tuple[State, str, str]:
    """With its request and its answer."""
    words = chance.choices(_WORDS, cum_weights=_WEIGHTS, k=60)
    extras = [f"A-{1_000_000 + n}", "odd" if n % 2 else "even"]
    extras += ["discontinued"] * (n < count // 2) + ["我想申请退款"] * (n % 100 == 0)
    request, answer = " ".join(words[:18] + extras), " ".join(words[20:])
    time_ms = end_ms - (count - n) * _DAYS * DAY_MS // count
    state = State(
        session_id=f"ses_{time_ms * 1000:014x}{n:012x}",
        tenant=DEFAULT_TENANT,
        agent="rare" if n < 10 else "assistant" if n % 4 else "clerk",
        user=f"customer-{chance.randrange(count // 5)}",
        metadata=json.dumps({"plan": "free" if n % 10 else "gold", "ticket": n}).encode(),
        created_ms=time_ms,
        updated_ms=time_ms,
        seq=2,
        title=request[:120],
        preview=answer[:120],
        usage=_USAGE,
    )
    state.ended_turn.status = ev.TURN_STATUS_CANCELLED if n < 20 else ev.TURN_STATUS_COMPLETED
    return state, request, answer


def _store(connection: sa.Connection, made: Sequence[tuple[State, str, str]]) -> None:
    sessions, commits, digests, texts, folds = [], [], [], [], []
    for state, request, answer in made:
        session_id, batch = state.session_id, ev.EventBatch()
        listed = (state.updated_ms, state.user, state.agent, state.ended_turn.status)
        sessions.append((session_id, 0, 2, state.SerializeToString(), state.tenant, 0, *listed))
        batch.events.add(seq=1).inbox_spliced.accepted.text = request
        batch.events.add(seq=2).assistant_message.text = answer
        commits.append(commit_row(session_id, 1, 2, batch.SerializeToString()))
        digests += [(session_id, digest) for digest in metadata_digests(state.tenant, state.metadata)]
        texts += [
            TextRow(session_id, seq, 0, seq, 0, phrase_of(text)) for seq, text in ((1, request), (2, answer))
        ]
        folds.append(SearchFold(state))
        folds[-1].uses.append(ModelUse(state.updated_ms, "small" if len(answer) % 3 else "large", _USAGE))
    _insert(connection, f"sessions ({_SESSION_COLUMNS})", sessions)
    _insert(connection, "commits", commits)
    _insert(connection, "session_metadata", digests)
    search_index.add_texts(connection, texts)
    usage.add(connection, folds)


def _insert(connection: sa.Connection, target: str, rows: Sequence[tuple[Any, ...]]) -> None:
    cursor: Any = connection.connection.cursor()
    if connection.dialect.name == "sqlite":
        cursor.executemany(f"INSERT INTO {target} VALUES ({', '.join('?' * len(rows[0]))})", rows)
        return
    with cursor.copy(f"COPY {target} FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)


def cases(count: int, end_ms: int) -> Iterator[tuple[str, Request, bool]]:
    """Each with whether it finds anything."""

    def ago(days: float) -> Timestamp:
        return timestamp(end_ms - int(days * DAY_MS))

    common, uncommon, rare, order = _WORDS[0], _WORDS[150], _WORDS[3000], f"A-{1_000_000 + count // 3}"
    gold = b'{"plan": "gold"}'
    listings: dict[str, dict[str, Any]] = {
        "No filter": {},
        "A user": {"user": "customer-1"},
        "A common agent": {"agent": "clerk"},
        "An agent of the 10 oldest": {"agent": "rare"},
        "A status of the 20 oldest": {"status": ev.TURN_STATUS_CANCELLED},
        "A day, two months ago": {"since": ago(61), "until": ago(60)},
        "Metadata of 1 in 10": {"metadata": gold},
        "Metadata of one session": {"metadata": b'{"plan": "free", "ticket": 7}'},
        "An order number": {"text": order},
        "A Chinese phrase of 1 in 100": {"text": "申请退款"},
        "A word in every session": {"text": common},
        "A word of 1 in 25": {"text": uncommon},
        "A word of 1 in 500": {"text": rare},
        "Five common words and an order number": {"text": " ".join([*_WORDS[:5], order])},
        "A word of the older half": {"text": "discontinued"},
        "A common word and a rare agent": {"text": common, "agent": "rare"},
        "A common word and a user": {"text": common, "user": "customer-1"},
        "A word, metadata, an agent, a status and a time": {
            "text": uncommon,
            "metadata": gold,
            "agent": "assistant",
            "status": ev.TURN_STATUS_COMPLETED,
            "until": ago(10),
        },
    }
    for name, fields in listings.items():
        yield name, api.ListSessionsRequest(**fields), True
    yield "A word of no session", api.ListSessionsRequest(text="nowhere"), False
    yield "Two words, each of one half", api.ListSessionsRequest(text="odd even"), False
    for group_by in usage.GROUPS:
        yield f"Usage by {group_by}", api.GetUsageRequest(group_by=group_by), True
        yield f"Usage by {group_by}, 30 days", api.GetUsageRequest(group_by=group_by, since=ago(30.3)), True
    yield "Usage by user, 89 days", api.GetUsageRequest(group_by="user", since=ago(89)), True
    yield "A user's usage by day", api.GetUsageRequest(user="customer-1"), True


async def time_cases(client: AsyncClient, count: int, end_ms: int) -> dict[str, float]:
    """The median milliseconds of each."""
    figures = {}
    for name, request, finds in cases(count, end_ms):
        method = getattr(client._sessions, type(request).__name__.removesuffix("Request"))
        times = []
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            reply: Any = await client._call(method, request)
            times.append(1000 * (time.perf_counter() - started))
        if bool(reply.rows if isinstance(reply, api.GetUsageResponse) else reply.sessions) != finds:
            raise WrongResult(f"{name}: {reply}")
        figures[name] = statistics.median(times)
    return figures


async def measure(postgres: str | None, count: int) -> dict[str, float]:
    async with serving(postgres) as server:
        database, end_ms = Database(server.database), now_ms()
        await database.write(fill, count, end_ms)
        await database.close()
        return await time_cases(server.client, count, end_ms)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.reads.search", description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=list(STORES))
    parser.add_argument("--sessions", type=int, default=100_000)
    options = parser.parse_args()
    if options.sessions < 2000:
        parser.error("give at least 2,000 sessions, so that each case finds some")
    rows: dict[str, list[Cell]] = {}
    for store in options.stores:
        started = time.perf_counter()
        with ExitStack() as stack:
            postgres = stack.enter_context(postgres_server()) if store == "postgres" else None
            for name, milliseconds in uvloop.run(measure(postgres, options.sessions)).items():
                rows.setdefault(name, [name]).append(milliseconds)
        print(f"{store} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    headings = [
        f"A page, of {options.sessions:,} sessions",
        *(f"{STORES[each]}, ms" for each in options.stores),
    ]
    print(table(headings, rows.values()))


if __name__ == "__main__":
    main()
