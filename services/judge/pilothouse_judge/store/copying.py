"""Copies what a judge has learnt into another judge's store, for a replay. No label or decision is copied."""

from typing import Any

import sqlalchemy as sa

from pilothouse_judge.store import tables
from pilothouse_judge.tenancy import SHARED

_TABLES = (
    *(tables.questions, tables.heads),
    *(tables.agents, tables.versions, tables.training_sets, tables.agent_heads),
)
# By table.
Rows = dict[sa.Table, list[dict[str, Any]]]


def read_heads(connection: sa.Connection, tenant: str) -> Rows:
    if not all(sa.inspect(connection).has_table(table.name) for table in _TABLES):
        return {}
    queries = {table: sa.select(table).where(table.c.tenant.in_((tenant, SHARED))) for table in _TABLES}
    serving = sa.select(*tables.questions.c["tenant", "key", "serving"])
    queries[tables.heads] = queries[tables.heads].where(
        sa.tuple_(*tables.heads.c["tenant", "key", "version"]).in_(serving)
    )
    return {table: list(map(dict, connection.execute(query).mappings())) for table, query in queries.items()}


def write_heads(connection: sa.Connection, rows: Rows) -> None:
    for table, of_table in rows.items():
        if of_table:
            connection.execute(table.insert(), of_table)
