"""Commits many sessions at once. A session whose version has moved on loses, and only that one."""

from collections.abc import Sequence

import sqlalchemy as sa

from pilothouse.database import Database, transaction
from pilothouse_session.store import on_postgres, on_sqlite, tables
from pilothouse_session.store.changes import Row, Write


async def commit(database: Database, writes: Sequence[Write], outbox: bool) -> set[str]:
    """Returns the sessions that won. One also loses if its receipt, name or creation key is taken."""
    if database.is_postgres:
        won = await database.write_on_loop(*on_postgres.statement(writes, outbox))
        return {session_id for (session_id,) in won}
    return await database.write(_commit_on_sqlite, writes, outbox)


def _commit_on_sqlite(connection: sa.Connection, writes: Sequence[Write], outbox: bool) -> set[str]:
    with transaction(connection):
        return on_sqlite.commit(connection, writes, outbox)


def commit_copy(connection: sa.Connection, write: Write, history: Sequence[Row], outbox: bool) -> bool:
    """Creates a session with earlier commits, which stay out of the outbox. False if it lost."""
    columns = tables.commits.columns.keys()
    with transaction(connection):
        for row in history:
            connection.execute(tables.commits.insert(), dict(zip(columns, row, strict=True)))
        # Last, so that nobody waits long for the lock on its name.
        if connection.dialect.name == "postgresql":
            won = bool(connection.exec_driver_sql(*on_postgres.statement([write], outbox)).all())
        else:
            won = bool(on_sqlite.commit(connection, [write], outbox))
        if not won:
            connection.execute(tables.commits.delete().filter_by(session_id=write.session_id))
    return won
