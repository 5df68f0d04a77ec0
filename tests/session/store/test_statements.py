"""The database does no more for a statement when it has ten times the sessions, or ten times the log."""

from pilothouse._server.database import transaction
from pilothouse_session.store import log_index, reads, tables
from pilothouse_session.store.listing import Filters, Place, find
from pilothouse_session.store.log_index import Search

STATEMENTS = {
    "newest": (find, Filters("acme"), [], None, 10),
    "older": (find, Filters("acme"), [], Place(50, "ses_000050"), 10),
    "children": (find, Filters("acme", "ses_000001"), [], None, 10),
    "waiting": (reads.longest_waiting, "acme", (20, "ses_000020"), 10),
    "by name": (reads.find, "acme", "name", "name 7"),
    "by id": (reads.find, "acme", "id", "ses_000007"),
    "descendants": (reads.oldest_descendants, "ses_000001", 10),
    "deliveries": (reads.pending_deliveries, "ses_000001"),
    "an event": (reads._page, "ses_000001", 50, 1),
    "a range": (log_index.commits_between, "ses_000001", 50, 60),
    "the index": (log_index.search, "ses_000001", [Search("key", 0, 10**6, 1, backwards=True)]),
}


def fill(connection, numbers):
    """Past the first hundred, the sessions are children, which are newer and which a listing leaves out."""

    def session(number):
        parent = f"ses_of_{number // 5}" if number >= 100 else "ses_000001" if number >= 80 else None
        named = {"id": f"ses_{number:06}", "name": f"name {number}", "tenant": "acme", "parent": parent}
        return named | dict.fromkeys(("version", "seq", "activity", "active_ms", "waiting_ms"), number)

    commit = {"session_id": "ses_000001", "size": 9, "events": b""}
    row = {"session_id": "ses_000001", "key": "key", "value": 0, "data": b""}
    with transaction(connection):
        connection.execute(tables.sessions.insert(), [session(n) | {"state": b""} for n in numbers])
        connection.execute(
            tables.commits.insert(), [commit | {"first_seq": n, "last_seq": n} for n in numbers]
        )
        connection.execute(tables.log_index.insert(), [row | {"number": n} for n in numbers])
    if connection.dialect.name == "postgresql":
        # As autovacuum would have.
        connection.exec_driver_sql("ANALYZE sessions, commits, log_index")


def work_of(connection, read, *arguments):
    """Rows that PostgreSQL fetches, or instructions that SQLite runs."""
    if connection.dialect.name == "postgresql":
        fetched = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
        with transaction(connection):
            before = connection.exec_driver_sql(fetched).scalar()
            read(connection, *arguments)
            return int(connection.exec_driver_sql(fetched).scalar() - before)
    instructions = []
    connection.connection.set_progress_handler(lambda: instructions.append(1), 1)
    read(connection, *arguments)
    connection.connection.set_progress_handler(None, 1)
    return len(instructions)


async def test_ten_times_the_rows_are_no_more_work(database):
    costs = []
    for numbers in (range(300), range(300, 3000)):
        await database.write(fill, numbers)
        costs.append({name: await database.write(work_of, *given) for name, given in STATEMENTS.items()})

    small, large = costs
    assert small["newest"] > 0
    assert [(name, cost) for name, cost in large.items() if cost > 1.5 * small[name] + 20] == []
