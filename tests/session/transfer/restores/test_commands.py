"""`pilothouse backup` and `pilothouse restore`."""

import re
import shlex
import shutil
import sqlite3
from contextlib import closing

import psycopg
import pytest

from pilothouse import ConfigError, StartupError
from pilothouse._common.identity import Role
from pilothouse._launcher import backups
from pilothouse._launcher.services import migrate_all
from tests.compatibility.release import recorded
from tests.session.transfer.restores.restorer import HELD
from tests.support import audit, servers
from tests.support.drill import TurnRef, instant
from tests.support.model_server import say
from tests.support.user_code import ROOT

on_sqlite = pytest.mark.parametrize("store", ["sqlite"])
on_postgres = pytest.mark.parametrize("store", ["postgres"])
PAGE = (ROOT / "docs/operations/backup.md").read_text()
BACK_UP, RESTORE, WAITING, MARK = re.findall(r"```sh\npilothouse (.*)\n```", PAGE)


@pytest.fixture
def command(cli, rig):
    async def run(line, *more):
        where = ("--data-dir", rig.data.path, "--config", rig.config_file)
        return await cli(*shlex.split(line), *more, *where, PILOTHOUSE_DATABASE_URL=rig.database_url or "")

    return run


def rows(database, table):
    return sorted(map(tuple, audit.query(database, f"SELECT * FROM {table}")))


async def test_search_and_usage_come_back_with_a_backup(restorer, drill, rig, command):
    await drill.start()
    rig.data.key("PILOTHOUSE_API_KEY")
    rig.model.fallback = lambda _: say("Done.")
    gone, kept = [await rig.client.run(text) for text in ("Order A-1234.", "Order A-4821.")]
    rig.deleted_logs[gone.session_id] = await rig.client.events(gone.session_id)
    await rig.client.usage()
    await rig.client.delete_session(gone.session_id)
    assert (await command(BACK_UP)).code == 0
    await restorer.stop()

    restorer.make_room()
    assert (await command(RESTORE)).code == 0
    await drill.start()

    assert [each.session_id async for each in rig.client.list_sessions(text="order")] == [kept.session_id]
    assert [row.requests for row in await rig.client.usage("agent")] == [2]


async def test_the_pages_commands_pay_nothing_twice(restorer, drill, rig, command):
    await drill.start()
    rig.data.key("PILOTHOUSE_API_KEY")
    turns, pay = await restorer.about_to_pay(5)
    assert (await command(BACK_UP)).code == 0
    await pay()
    await restorer.stop()

    (await command(RESTORE)).assert_refused(1, "never overwrites")
    restorer.make_room()
    restored = await command(RESTORE)
    await drill.start()

    assert restored.code == 0 and "pilothouse resume --all --restored" in restored.err
    assert "Timers and schedules are as they were then" in restored.err
    await restorer.assert_held(turns)
    (rig.data.path / "api-key").write_text("user-key")
    server = ("--server", drill.session.address)
    listed = await command(WAITING, *server)
    assert listed.out.count("restored") == 5
    assert (await command("cancel --all --restored --yes", *server)).code == 0
    assert [await drill.status(turn) for turn in turns] == ["cancelled"] * 5
    assert drill.outside.labels == [f"pay {number}" for number in range(5)]


async def test_marking_holds_a_store_that_looks_untouched(restorer, drill, rig, command):
    rig.configure()
    (await command(MARK)).assert_refused(2, "has no sessions store")
    session = await rig.run("session")
    turn = await drill.begin()
    await session.stop()

    assert (await command(MARK)).code == 0
    await drill.start()

    await restorer.assert_held([turn])


@pytest.mark.parametrize("release", recorded(), ids=lambda release: release.folder.name)
async def test_a_releases_store_comes_back_whole_unmigrated_and_held(restorer, rig, postgres, release):
    if rig.database_url:
        restorer.move_to(servers.new_database(postgres))
        with psycopg.connect(rig.database_url) as connection:
            connection.execute(release.dump.read_bytes())
            connection.execute("CREATE TABLE public.invoices AS SELECT 1 AS id")
    else:
        shutil.copytree(release.data_folder, rig.data.path, dirs_exist_ok=True)

    def contents():
        files = {"judge": rig.data.judge_database, "api": rig.data.key_database}
        tables = ("session_schema", "sessions", "commits", "judge_heads", "judge_labels", "api_keys")
        return [
            rows(rig.database_url or files.get(table.split("_")[0], rig.database), table) for table in tables
        ]

    before = contents()
    await restorer.back_up()
    await restorer.load()

    assert all(before) and contents() == before
    assert not list(restorer.backup.glob("invoices*"))
    rig.nats_url = None
    rig.configure()
    await rig.run("session")
    drained = await rig.client.get_session("drained")
    assert await restorer.standing(TurnRef(drained.session_id, drained.turn_id)) == HELD


@on_postgres
async def test_both_work_through_a_pooler(restorer, drill, rig, postgres):
    await drill.start()
    turns, _ = await restorer.about_to_pay()
    await rig.key("default", Role.ADMIN)
    with servers.Pooler(postgres) as pooler:
        await backups.back_up(pooler.url(rig.database_url), rig.data, restorer.backup)
        await restorer.stop()
        restorer.make_room()
        await backups.restore(pooler.url(rig.database_url), rig.data, restorer.backup)
    await drill.start()

    await restorer.assert_held(turns)
    assert len(rows(rig.database, "api_keys")) == 1


async def test_a_backup_overwrites_nothing_and_is_private(restorer, rig):
    with pytest.raises(ConfigError, match="has no "):
        await restorer.back_up()
    assert not list(rig.folder.glob("*backup*"))
    rig.configure()
    await rig.run("session")

    await restorer.back_up()

    assert restorer.backup.stat().st_mode & 0o077 == 0
    with pytest.raises(ConfigError, match="is already there; name a new folder"):
        await restorer.back_up()


async def test_a_damaged_backup_restores_nothing_and_a_whole_one_then_does(restorer, drill, rig):
    rig.configure()
    session = await rig.run("session")
    await drill.begin()
    await restorer.back_up()
    await session.stop()
    file = restorer.backup / ("sessions.copy.zst" if rig.database_url else "pilothouse.db")
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])

    with pytest.raises(StartupError, match=file.name):
        await restorer.load()

    file.write_bytes(whole)
    await backups.restore(rig.database_url, rig.data, restorer.backup)
    assert len(audit.stored_logs(rig.database)) == 1


@on_sqlite
async def test_a_restore_refuses_a_running_folder_and_the_wrong_kind_of_backup(restorer, rig):
    rig.configure()
    await migrate_all(rig.config_file, rig.data.path)
    await restorer.back_up()

    with rig.data.exclusively(), pytest.raises(StartupError, match="Pilothouse is running on"):
        await backups.restore(None, rig.data, restorer.backup)
    with pytest.raises(ConfigError, match="is a backup of a data folder"):
        await backups.restore("postgresql://127.0.0.1/unused", rig.data, restorer.backup)
    with pytest.raises(ConfigError, match="is not a backup"):
        await backups.restore(None, rig.data, rig.workspace)


@on_sqlite
async def test_a_backup_has_the_commits_that_are_only_in_the_write_ahead_log_and_the_keys(restorer, rig):
    rig.configure()
    key = rig.data.key("PILOTHOUSE_SERVICE_KEY")
    await rig.run("session")
    session_id = await rig.client.create_session()

    await restorer.back_up()

    with closing(sqlite3.connect(restorer.backup / "pilothouse.db")) as copy:
        assert copy.execute("SELECT id FROM sessions").fetchall() == [(session_id,)]
    assert (restorer.backup / "service-key").read_text().strip() == key


@on_sqlite
async def test_a_database_that_cannot_be_reached_is_named_without_its_password(rig, command):
    rig.configure()
    rig.database_url = f"postgresql://someone:hunter2secret@127.0.0.1:{servers.free_port()}/absent"

    ran = await command(BACK_UP)

    ran.assert_refused(1, "cannot use postgresql://someone:***@", "refused")
    assert "hunter2secret" not in ran.err


@on_sqlite
async def test_waiting_says_why_an_approval_must_wait_and_offers_the_resume(restorer, drill, rig, command):
    await drill.start(agent={"allow": []})
    assert await drill.status(await drill.begin(instant("send"))) == "suspended"
    await restorer.back_up()
    await restorer.stop()
    await restorer.load()

    listed = await command(WAITING)

    assert "the store was restored or copied" in listed.out
    assert listed.offered("resume") and listed.offered("deny")
