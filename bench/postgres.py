"""Reads the counters of the one server that all systems share."""

from typing import Any

import psycopg


def query(url: str, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else []


def written(url: str) -> dict[str, float]:
    """By the whole server, so far."""
    [(transactions, wal)] = query(
        url, "SELECT pg_snapshot_xmax(pg_current_snapshot())::text, pg_current_wal_insert_lsn() - '0/0'"
    )
    return {"transactions": int(transactions), "wal_bytes": int(wal)}


def table_bytes(url: str) -> dict[str, int]:
    """Each with its indexes and TOAST."""
    return dict(query(url, "SELECT relname, pg_total_relation_size(relid) FROM pg_stat_user_tables"))


def compact(url: str) -> None:
    tables = query(url, "SELECT relid::regclass::text FROM pg_stat_user_tables")
    query(url, f"VACUUM FULL {', '.join(name for (name,) in tables)}")


def rows_read(url: str) -> int:
    """Table rows and index entries, so far. A busy connection reports its share about once a second."""
    [(rows,)] = query(
        url,
        "SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)"
        " + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)",
    )
    return int(rows)
