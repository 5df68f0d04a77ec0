"""Passes many rows to one statement, and back, as one value.

A database thread gives up the GIL at each row of a cursor, and a busy event loop is slow to return it.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

_TYPES = {str: "text", int: "int8", float: "float8"}


def is_postgres(connection: sa.Connection) -> bool:
    return connection.dialect.name == "postgresql"


def given(connection: sa.Connection, **columns: type) -> str:
    """For a FROM clause: the table `given`, whose rows `run` passes. Their text must have no NUL."""
    if is_postgres(connection):
        fields = (f"CAST(value ->> {n} AS {_TYPES[kind]})" for n, kind in enumerate(columns.values()))
        source = "jsonb_array_elements(CAST(:given AS jsonb))"
    else:
        fields = (f"json_extract(value, '$[{n}]')" for n in range(len(columns)))
        source = "json_each(:given)"
    named = ", ".join(f"{field} AS {name}" for field, name in zip(fields, columns, strict=True))
    return f"(SELECT {named} FROM {source}) AS given"


_statement = functools.lru_cache(256)(sa.text)


def run(
    connection: sa.Connection, statement: str, rows: Iterable[Sequence[object]] = (), /, **values: object
) -> sa.CursorResult[*tuple[Any, ...]]:
    values["given"] = json.dumps(list(rows), ensure_ascii=False, separators=(",", ":"))
    driver: Any = connection.connection.driver_connection
    if is_postgres(connection) and (encoding := driver.info.encoding) != "utf-8":
        # A database in LATIN1 would refuse a Chinese term, and so stop the indexer.
        for name, value in values.items():
            if isinstance(value, str):
                values[name] = value.encode(encoding, "xmlcharrefreplace").decode(encoding)
    return connection.execute(_statement(statement), values)


def words(
    connection: sa.Connection, query: str, rows: Iterable[Sequence[object]] = (), /, **values: object
) -> list[str]:
    """The query's column `word`, which has no spaces, in no order and less any NULL."""
    join = "string_agg" if is_postgres(connection) else "group_concat"
    joined = run(connection, f"SELECT {join}(word, ' ') FROM ({query}) AS found", rows, **values).scalar()
    return str(joined or "").split()
