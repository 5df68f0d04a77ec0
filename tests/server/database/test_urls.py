"""database_url in the forms that people have, and a database that an application uses too."""

import asyncio
import secrets
from urllib.parse import urlsplit

import psycopg
import pytest

from pilothouse._launcher import services
from pilothouse._server.database.postgres import _MIGRATION_LOCK
from pilothouse._server.database.postgres_url import PostgresUrl
from pilothouse.errors import ConfigError, Refused, StartupError
from pilothouse_session.store import MIGRATIONS
from tests.support import audit, servers

TWO = {"host": "h1,h2", "port": "5432,5433", "dbname": "db", "target_session_attrs": "primary"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://u:hunter2@h1:5432,h2:5433/db", TWO | {"user": "u", "password": "hunter2"}),
        ("postgres://h1:5432,h2:5433/db?password=hunter2@x", TWO | {"password": "hunter2@x"}),
        ("postgresql:///db?host=h1,h2&port=5432,5433", TWO),
        ("postgresql+psycopg://u@/db?host=h1:5432&host=h2:5433", TWO),
        ("host=h1,h2 port=5432,5433 dbname=db password='hunter2 x'", TWO | {"password": "hunter2 x"}),
        ("postgresql://h1,h2:5433/?target_session_attrs=read-write", {"target_session_attrs": "read-write"}),
        ("postgresql://[::1]:5432,[2001:db8::1],%2Frun%2Fpg/db", {"host": "::1,2001:db8::1,/run/pg"}),
        ("postgresql:///db?host=/run/postgresql&connect_timeout=9", {"connect_timeout": "9"}),
        ("postgresql://u:hunter2%40%2F@h/db", {"password": "hunter2@/", "host": "h"}),
        ("postgresql://u:12/hunter2#%@h/db", {"password": "12/hunter2#%", "host": "h", "dbname": "db"}),
        ("postgresql://u@server:hunter2@h/db", {"user": "u@server", "password": "hunter2", "host": "h"}),
        ("postgresql+asyncpg://u@h/db?ssl=require&prepared_statement_cache_size=0", {"sslmode": "require"}),
        ("postgresql://h/db?options=endpoint%3De%20-csearch_path%3Dx", {"options": "endpoint=e"}),
    ],
)
def test_forms(text, expected):
    url = PostgresUrl.parse(text)

    assert expected.items() <= url.parameters.items()
    assert "hunter2" not in f"{url} {url!r}"


@pytest.mark.parametrize(
    ("options", "schemas"),
    [
        ("-c%20search_path%3DOne,%22T,wo%22,$user", ("one", "T,wo", "$user")),
        ("-c+search_path=one", ("one",)),
        ("--search-path%3Done,%5C%20two", ("one", "two")),
    ],
)
def test_a_search_path_is_taken_out_of_the_options(options, schemas):
    url = PostgresUrl.parse(f"postgresql://h/db?options={options}")

    assert url.schemas == schemas and "options" not in url.parameters


@pytest.mark.parametrize(
    "text",
    [
        "hunter2",
        "mysql://u:hunter2@h/db",
        "postgresql://u:x@hunter2@h/db",
        "postgresql://u:hunter2/db",
        "postgresql://u:hunter2@[::1/db",
        "postgresql://u:hunter2@h1:1,h2:port/db",
        "postgresql://u:hunter2@/db?host=a,b,c&port=1,2",
        "postgresql://u@h/db?passwd=hunter2",
        "postgresql://u:hunter2@h1,h2/db?target_session_attrs=standby",
    ],
)
def test_a_bad_one_is_refused_and_not_quoted(text):
    with pytest.raises(ConfigError, match="database_url") as refused:
        PostgresUrl.parse(text)

    assert "hunter2" not in str(refused.value) and refused.value.__context__ is None


def ask(connection, statement):
    return connection.exec_driver_sql(statement).all()


async def test_of_several_hosts_it_finds_the_primary_and_follows_a_failover(open_database, caplog):
    where = "SELECT inet_server_port()"
    with servers.local_postgres_server(standby=True) as standby:
        with servers.local_postgres_server() as primary:
            ports = [servers.free_port(), urlsplit(standby).port, urlsplit(primary).port]
            url = (
                f"postgresql://pilothouse:hunter2@{','.join(f'127.0.0.1:{port}' for port in ports)}/postgres"
            )
            database = open_database(url)
            assert await database.migrate(MIGRATIONS)
            assert await database.read(ask, where) == await database.write_on_loop(where, ()) == [(ports[2],)]

        with pytest.raises(Refused):
            await database.read(ask, where)
        assert not await open_database(url).migrate(MIGRATIONS)
        assert "hot standby" in caplog.text and "hunter2" not in caplog.text
        audit.query(standby, "SELECT pg_promote()")

        assert await database.read(ask, where) == await database.write_on_loop(where, ()) == [(ports[1],)]


def contents(url):
    """Of the application's schema."""
    names = audit.query(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    return {name: audit.query(url, f"TABLE public.{name}") for (name,) in names}


def with_tables(server, *names):
    url = servers.new_database(server)
    with psycopg.connect(url) as application:
        for name in names:
            application.execute(f"CREATE TABLE {name} AS SELECT 'theirs' AS id")
    return url


def as_role(url, *, may_create_schemas):
    """The tests' own role is called pilothouse, which an application's is not."""
    role = f"shop_{secrets.token_hex(4)}"
    with psycopg.connect(url) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'hunter2'; GRANT ALL ON SCHEMA public TO {role}")
        if may_create_schemas:
            admin.execute(f"GRANT CREATE ON DATABASE {admin.info.dbname} TO {role}")
    return f"{url}?user={role}&password=hunter2"


def schemas_of_stores(url):
    found = audit.query(url, "SELECT schemaname FROM pg_tables WHERE tablename = 'relay_lease'")
    return [name for (name,) in found]


THEIRS = ("sessions", "turns", "labels", "api_keys", "session_schema", "alembic_version")


@pytest.mark.parametrize(
    ("own_role", "more", "schema"),
    [
        (True, "", "pilothouse"),
        (True, "&options=-csearch_path%3Dpublic", "public_pilothouse"),
        # For this role, a schema called pilothouse would come before the application's.
        (False, "", "public_pilothouse"),
    ],
)
async def test_a_new_store_stays_out_of_an_applications_schema(
    postgres, open_database, own_role, more, schema
):
    url = with_tables(postgres, *THEIRS)
    before = contents(url)
    theirs = as_role(url, may_create_schemas=True) if own_role else url
    given = theirs + more

    assert all(await asyncio.gather(*(open_database(given).migrate(each) for each in services.migrations())))

    assert schemas_of_stores(url) == [schema]
    assert contents(url) == before
    assert audit.query(theirs, "SELECT current_schema()") == [("public",)]
    assert await open_database(given).write_on_loop("SELECT count(*) FROM sessions", ()) == [(0,)]


@pytest.mark.parametrize("store", ["postgres"])
async def test_a_turn_runs_beside_an_applications_tables_through_a_pooler(pooler, drill, postgres):
    rig, url = drill.rig, with_tables(postgres, *THEIRS)
    before = contents(url)
    rig.database_url, rig.database = pooler.url(url), f"{url}?options=-csearch_path%3Dpublic_pilothouse"
    await drill.start()

    assert await drill.status(await drill.begin()) == "completed"
    assert contents(url) == before


async def test_a_store_in_the_default_schema_stays_there(postgres, open_database):
    url = servers.new_database(postgres)
    assert await open_database(f"{url}?options=-csearch_path%3Dpublic").migrate(MIGRATIONS)
    with psycopg.connect(url) as application:
        application.execute("CREATE TABLE orders (id int)")

    for scripts in services.migrations():
        assert await open_database(url).migrate(scripts)

    assert audit.query(url, "SELECT nspname FROM pg_namespace WHERE nspname ~ 'pilothouse'") == []


async def test_tables_that_come_while_it_starts_do_not_split_the_store(postgres, open_database):
    url = servers.new_database(postgres)
    early = open_database(url)
    await early.read(ask, "SELECT 1")
    with psycopg.connect(url) as application:
        application.execute("CREATE TABLE sessions (id int)")

    assert [await early.migrate(MIGRATIONS) for _ in range(2)] == [False, True]

    assert schemas_of_stores(url) == ["public_pilothouse"]


@pytest.mark.parametrize("name", ["api_keys", "outbox", "session_schema", "sessions_name", "judge_labels"])
async def test_a_role_that_may_create_no_schema_is_told_of_a_taken_name(postgres, open_database, name):
    url = with_tables(postgres, name)
    session, judge, _ = services.migrations()
    database = open_database(as_role(url, may_create_schemas=False))

    with pytest.raises(StartupError, match=f'"{name}" already exists; .* a schema of its own'):
        await database.migrate(judge if name in ("outbox", "judge_labels") else session)

    assert contents(url) == {name: [("theirs",)]}


@pytest.mark.parametrize("store", ["postgres"])
@pytest.mark.cold_start
async def test_services_that_start_together_share_the_making_of_their_schema(rig, open_database):
    url = f"{rig.database_url}{'&' if '?' in rig.database_url else '?'}options=-csearch_path%3Dnew"
    blocked = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    with psycopg.connect(rig.database_url, autocommit=True) as holder:
        holder.execute("SELECT pg_advisory_lock(%s)", [_MIGRATION_LOCK])
        starts = asyncio.gather(*(open_database(url).migrate(each) for each in services.migrations()))
        while holder.execute(blocked).fetchone()[0] < 3:
            await asyncio.sleep(0.02)

    assert await starts == [True] * 3
