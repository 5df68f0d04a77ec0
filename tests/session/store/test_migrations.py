"""The session service brings its own tables up to date."""

import asyncio
import shutil

import pytest
import sqlalchemy as sa
from alembic.script import ScriptDirectory

from pilothouse._server.database import Database
from pilothouse.errors import StartupError
from pilothouse_session.store import MIGRATIONS, tables
from tests.support import audit

pytestmark = pytest.mark.cold_start


@pytest.fixture
async def open_database(rig):
    opened = []

    def open_one(location=rig.database):
        opened.append(Database(location))
        return opened[-1]

    yield open_one
    for database in opened:
        await database.close()


def with_next_migration(folder, statement):
    """The scripts as a later version would have them."""
    scripts = shutil.copytree(MIGRATIONS, folder / "later")
    head = ScriptDirectory(str(scripts)).get_current_head()
    (scripts / "versions" / "later.py").write_text(
        f"from alembic import op\nrevision = 'later'\ndown_revision = {head!r}\n"
        f"def upgrade():\n    op.execute('CREATE TABLE later (id INTEGER)')\n    op.execute({statement!r})\n"
    )
    return scripts


def describe(connection):
    """All that the database knows of the tables, with the conditions of indexes and the collations."""
    inspector = sa.inspect(connection)
    return {
        name: (
            [
                (c["name"], c["type"].compile(connection.dialect), c["nullable"], c["default"])
                for c in inspector.get_columns(name)
            ],
            inspector.get_pk_constraint(name)["constrained_columns"],
            sorted(
                (i["name"], i["column_names"], i["unique"], [str(v) for v in i["dialect_options"].values()])
                for i in inspector.get_indexes(name)
                if not i["name"].startswith(tables.FULL_TEXT_INDEX)
            ),
        )
        for name in inspector.get_table_names()
        if name != "session_schema" and not name.startswith(tables.FULL_TEXT_INDEX)
    }


async def test_the_migrations_make_exactly_the_declared_tables(open_database):
    database = open_database()
    await database.write(tables.metadata.create_all)
    declared = await database.read(describe)
    await database.write(tables.metadata.drop_all)

    assert await database.migrate(MIGRATIONS)

    assert declared.keys() == tables.metadata.tables.keys()
    assert await database.read(describe) == declared


async def test_migrations_that_start_together_take_turns(rig, open_database):
    assert all(await asyncio.gather(*(open_database().migrate(MIGRATIONS) for _ in range(6))))

    assert audit.query(rig.database, "SELECT count(*) FROM relay_lease") == [(1,)]


@pytest.mark.parametrize("store", ["sqlite"])
async def test_one_process_migrates_several_databases_at_once(tmp_path, open_database):
    paths = [tmp_path / f"{number}.db" for number in range(8)]

    await asyncio.gather(*(open_database(path).migrate(MIGRATIONS) for path in paths))

    for path in paths:
        assert audit.query(path, "SELECT count(*) FROM relay_lease") == [(1,)]


async def test_a_migration_that_fails_leaves_nothing_behind(tmp_path, open_database):
    database = open_database()

    with pytest.raises(StartupError):
        await database.migrate(with_next_migration(tmp_path, "NOT SQL"))

    assert await database.read(describe) == {}


async def test_a_later_versions_database_is_refused_in_one_line(rig, tmp_path, open_database):
    await open_database().migrate(with_next_migration(tmp_path, "SELECT 1"))
    rig.configure()

    with pytest.raises(StartupError, match=r"\A[^\n]* was written by a later version; upgrade Pilothouse\Z"):
        await rig.run("session")

    assert audit.query(rig.database, "SELECT version_num FROM session_schema") == [("later",)]
