"""Chooses the schema for Pilothouse's tables, in a database that an application may be using too.

A store that exists stays where it is. A new one gets the schema `pilothouse`, or the one that database_url
names. It never joins another program's tables: in that case it gets a schema beside theirs.
"""

from typing import Any

VERSION_TABLES = ["session_schema", "judge_schema", "access_schema"]
RESERVE_TABLE = "pilothouse_reserve"

# `path` is where an unqualified name is looked up. A role named `pilothouse` has that schema at the head of
# its path, so there the schema would hide the role's other tables, and get its new ones.
_CHOICE = """
WITH given AS (SELECT %(schemas)s::text[] AS named),
place AS (
    SELECT named,
        CASE WHEN named = '{}' THEN current_schemas(false)::text[] ELSE named END AS path,
        coalesce(named[1], 'pilothouse') AS own,
        left(coalesce(named[1], 'public'), 52) || '_pilothouse' AS beside
    FROM (SELECT array_replace(named, '$user', current_user::text) AS named FROM given) AS replaced
),
stores AS (
    SELECT nspname::text AS name FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relname = ANY(%(versions)s::name[])
        AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = pg_class.oid AND attname = 'version_num')
)
SELECT pg_backend_pid(), CASE
    WHEN EXISTS (SELECT FROM stores WHERE name = ANY(path)) THEN NULL
    WHEN own IN (SELECT name FROM stores) THEN own
    WHEN beside IN (SELECT name FROM stores) THEN beside
    ELSE (
        SELECT name FROM (
            SELECT CASE WHEN EXISTS (
                SELECT FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
                WHERE relkind IN ('r', 'p') AND relname <> %(reserve)s
                    AND (nspname = own OR named = '{}' AND own = current_user AND nspname = ANY(path))
            ) THEN beside ELSE nullif(own, named[1]) END AS name
        ) AS wanted
        WHERE has_database_privilege(current_database(), 'CREATE')
            OR EXISTS (SELECT FROM pg_namespace WHERE nspname = name)
    )
END FROM place
"""


def choice(schemas: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
    """A query for the server's process id, and the schema to use. NULL leaves the search path as it is."""
    return _CHOICE, {"schemas": list(schemas), "versions": VERSION_TABLES, "reserve": RESERVE_TABLE}
