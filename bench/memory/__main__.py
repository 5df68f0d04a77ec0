"""Measures how well and how fast notes are recalled, on the real services with the default encoder.

docs/performance.md has the results.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import sqlalchemy as sa
import uvloop

from bench.report.markdown import Cell, table
from bench.workload import WrongResult
from pilothouse import AsyncClient, Config
from pilothouse._common.data_folder import DataFolder
from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._common.ids import mint
from pilothouse._common.limits import MAX_NOTES
from pilothouse._server.database import Database, transaction
from pilothouse_session.core import note_ranking
from pilothouse_session.jobs.note_search import NoteSearch
from pilothouse_session.store import notes, tables
from tests.support.servers import new_database, postgres_server

# Of the notes whose latency is measured, so many are written through the API.
_WRITTEN = 100
# What each way of searching goes without.
WAYS: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
    "Words": lambda: mock.patch.object(NoteSearch, "_embed", return_value=None),
    "Encoder": lambda: mock.patch.object(note_ranking, "word_scores", lambda each, _: np.zeros(len(each))),
    "Both": contextlib.nullcontext,
}


@dataclass
class LabelledSet:
    # By user.
    notes: dict[str, list[str]] = field(default_factory=dict)
    # The user, the kind, the query and the note that answers it.
    queries: list[tuple[str, str, str, str]] = field(default_factory=list)


def read_set(name: str) -> LabelledSet:
    found, user = LabelledSet(), ""
    for line in Path(__file__).with_name(f"{name}.txt").read_text().splitlines():
        if line.startswith("== "):
            found.notes[user := line.removeprefix("== ")] = []
        elif not line.startswith("#"):
            note, *queries = line.split(" | ")
            found.notes[user].append(note)
            found.queries += [(user, *each.partition(": ")[::2], note) for each in queries]
    return found


@contextlib.asynccontextmanager
async def deployment(url: str | None) -> AsyncIterator[tuple[AsyncClient, Database]]:
    """No turn runs, so its model is never asked."""
    config = Config.model_validate(
        {
            "models": {"unused": {"base_url": "http://127.0.0.1:1", "model": "unused"}},
            "agents": {"assistant": {"memory": True}},
            "limits": {"requests_per_second": 10**6},
        }
    )
    with tempfile.TemporaryDirectory() as folder:
        async with AsyncClient.embedded(config, data_dir=folder, database_url=url) as client:
            database = Database(url or DataFolder(folder).database)
            try:
                yield client, database
            finally:
                await database.close()


async def until_embedded(database: Database) -> None:
    while await database.read(notes.unembedded, 1):
        await asyncio.sleep(0.1)


async def recall(name: str) -> str:
    labelled = read_set(name)
    hits: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    async with deployment(None) as (client, database):
        for user, texts in labelled.notes.items():
            for text in texts:
                await client.add_note(user, text)
        await until_embedded(database)
        for way, without in WAYS.items():
            with without():
                for user, kind, query, answer in labelled.queries:
                    found = await client._search_notes(user, query, 5)
                    if found.words_only != (way == "Words"):
                        raise WrongResult("the encoder did not answer in time")
                    for row in (kind, "all"):
                        hits[row][way].append(answer in [note.text for note in found.notes])
    rows: list[list[Cell]] = [
        [kind, str(len(hits[kind]["Both"])), *(f"{statistics.mean(hits[kind][way]):.0%}" for way in WAYS)]
        for kind in sorted(hits, key=lambda kind: (kind == "all", kind))
    ]
    return table(["Recall@5, by kind of query", "Queries", *WAYS], rows)


async def milliseconds(calls: Sequence[Callable[[], Awaitable[object]]]) -> list[float]:
    taken = []
    for call in calls:
        started = time.perf_counter()
        await call()
        taken.append(1000 * (time.perf_counter() - started))
    return taken


def copy_notes(connection: sa.Connection, total: int) -> None:
    """With their vectors, which would take minutes to make one by one."""
    stored = [row._asdict() for row in connection.execute(sa.select(tables.notes))]
    first_row, first_ms = notes.next_fts_row(connection), min(row["written_ms"] for row in stored)
    copies = [
        row | {"id": mint("note"), "fts_row": first_row and first_row + n, "written_ms": first_ms - 1 - n}
        for n, row in enumerate(itertools.islice(itertools.cycle(stored), total - len(stored)))
    ]
    with transaction(connection):
        connection.execute(tables.notes.insert(), copies)


async def latency(store: str, url: str | None, size: int) -> list[Cell]:
    """All the notes are one user's. The first search reads their vectors, and later ones check them."""
    labelled = read_set("development")
    [texts] = labelled.notes.values()
    async with deployment(url) as (client, database):
        adds = [functools.partial(client.add_note, "ada", text) for text in texts[:_WRITTEN]]

        async def search(query: str) -> None:
            if (await client._search_notes("ada", query, 5)).words_only:
                raise WrongResult("the encoder did not answer in time")

        await milliseconds(adds[: _WRITTEN // 2])
        await until_embedded(database)
        if size > _WRITTEN:
            await database.write(copy_notes, size - _WRITTEN // 2)
        writes = await milliseconds(adds[_WRITTEN // 2 :])
        await until_embedded(database)
        [first] = await milliseconds([functools.partial(search, labelled.queries[0][2])])
        started = time.process_time()
        searches = await milliseconds([functools.partial(search, each[2]) for each in labelled.queries])
        cpu = 1000 * (time.process_time() - started) / len(searches)
        count = await database.read(notes.count, DEFAULT_TENANT, "ada")
    slow = statistics.quantiles(searches, n=20)[-1]
    return [store, f"{count:,}", statistics.median(searches), slow, cpu, first, statistics.median(writes)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("recall").add_argument("set", choices=("development", "held_out"))
    parts.add_parser("latency").add_argument("--notes", type=int, nargs="+", default=[100, 1000, MAX_NOTES])
    options = parser.parse_args()
    if options.part == "recall":
        print(uvloop.run(recall(options.set)))
        return
    rows = [uvloop.run(latency("SQLite", None, size)) for size in options.notes]
    with postgres_server() as server:
        rows += [uvloop.run(latency("PostgreSQL", new_database(server), size)) for size in options.notes]
    print(
        table(
            [
                "Store",
                "Notes",
                "Search, p50 ms",
                "p95 ms",
                "CPU ms, without PostgreSQL's",
                "First search, ms",
                "Write, p50 ms",
            ],
            rows,
        )
    )


if __name__ == "__main__":
    main()
