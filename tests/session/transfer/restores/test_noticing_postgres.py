"""Every way of putting PostgreSQL back is noticed, also under running replicas, and nothing else."""

import asyncio

import psycopg
import pytest

from pilothouse import Refused
from pilothouse_session.transfer import restore_detection, stream_positions
from tests.session.transfer.restores.restorer import shell
from tests.support import audit, servers
from tests.support.drill import instant

pytestmark = pytest.mark.parametrize("store", ["postgres"])

DUMP = 'pg_dump --format=custom --file=dump "$URL"'
BASE_BACKUP = 'rm -rf copy; pg_basebackup -d "$URL" -D copy --checkpoint=fast --no-sync'
# What a snapshot of the disk gives: the same files, with no sign of a backup.
SNAPSHOT = "rm -rf copy; cp -a data copy"


@pytest.fixture
def database_url(cluster):
    return servers.new_database(cluster.url)


@pytest.fixture
def without_nats(rig):
    """So that the stream is not what gives it away."""
    rig.nats_url = None


def execute(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


async def test_a_dump_in_a_new_database(restorer, drill, rig, cluster, without_nats):
    await drill.start()
    turns, pay = await restorer.about_to_pay()
    await shell(DUMP, rig.folder, URL=rig.database)
    await pay()
    await restorer.stop()

    restorer.move_to(servers.new_database(cluster.url))
    await shell('pg_restore --dbname="$URL" dump', rig.folder, URL=rig.database)
    await asyncio.gather(*(rig.run("session", port=servers.free_port()) for _ in range(3)))
    await drill.start()

    await restorer.assert_held(turns)
    assert len(await drill.logged(turns[0], "session/restored")) == 1
    assert drill.outside.labels == ["pay 0"]


async def test_a_database_made_from_a_template(restorer, drill, rig, cluster, without_nats):
    rig.configure()
    session = await rig.run("session")
    turn = await drill.begin()
    await session.stop()
    name = rig.database.rpartition("/")[2]

    execute(
        cluster.url,
        f"CREATE DATABASE copy TEMPLATE {name}",
        f"DROP DATABASE {name}",
        f"ALTER DATABASE copy RENAME TO {name}",
    )
    await drill.start()

    await restorer.assert_held([turn])


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
@pytest.mark.parametrize("way", ["clean", "rows"])
async def test_a_dump_loaded_under_running_replicas(restorer, drill, rig, cluster, without_nats, way, pooled):
    """The approval comes before any periodic check can, on connections that never broke."""
    with servers.Pooler(cluster.url) as pooler:
        if pooled:
            rig.database_url = pooler.url(rig.database)
        await drill.start(agent={"allow": []})
        turn = await drill.begin(instant("send"))
        assert await drill.status(turn) == "suspended"
        [action] = await drill.client.pending(turn.session_id)
        await shell(DUMP, rig.folder, URL=rig.database)
        await drill.client.respond(turn.session_id, action.request_id, approved=True)
        assert await drill.status(turn) == "completed"
        tables = audit.query(rig.database, "SELECT schemaname || '.' || relname FROM pg_stat_user_tables")
        assert tables
        # A deadlock with a replica's read makes the restore fail, and it is then repeated.
        loads = {
            "clean": 'until pg_restore --clean --single-transaction --dbname="$URL" dump; do :; done',
            "rows": "pg_restore --data-only --file=rows dump; "
            'until psql -1q -v ON_ERROR_STOP=1 -o /dev/null -c "TRUNCATE $TABLES" -f rows "$URL"; do :; done',
        }
        await shell(loads[way], rig.folder, URL=rig.database, TABLES=", ".join(name for (name,) in tables))

        with pytest.raises(Refused, match="the store was restored"):
            await drill.client.respond(turn.session_id, action.request_id, approved=True)

        await restorer.assert_held([turn])
        assert drill.outside.labels == ["x"]
        await restorer.stop()


@pytest.mark.parametrize("then", ["started", "promoted"])
async def test_a_base_backup(restorer, drill, rig, cluster, without_nats, caplog, then):
    await drill.start()
    turns, pay = await restorer.about_to_pay()
    await asyncio.to_thread(cluster.run, BASE_BACKUP)
    await pay()
    await restorer.stop()

    if then == "promoted":
        cluster.run("touch copy/standby.signal")
    cluster.go_back_to("copy")
    if then == "promoted":
        cluster.run("pg_ctl -D data promote")
    await drill.start()

    await restorer.assert_held(turns)
    assert f"its {'timeline' if then == 'promoted' else 'base backup'} has changed" in caplog.text
    assert drill.outside.labels == ["pay 0"]


async def snapshot(cluster):
    def take():
        cluster.stop()
        cluster.run(SNAPSHOT)
        cluster.start()

    await asyncio.to_thread(take)


async def test_a_disk_snapshot_is_given_away_by_the_stream(restorer, drill, rig, cluster, caplog):
    await drill.start()
    turns, pay = await restorer.about_to_pay()
    await snapshot(cluster)
    await pay()
    log = await drill.client.events(turns[0].session_id)
    await audit.relayed_events(rig.nats_url, turns[0].session_id, len(log))
    await restorer.stop()

    cluster.go_back_to("copy")
    await drill.start()

    await restorer.assert_held(turns)
    assert "the event stream has events that the log" in caplog.text
    assert drill.outside.labels == ["pay 0"]


async def test_sessions_past_the_first_are_compared_with_the_stream_later(
    restorer, drill, rig, cluster, monkeypatch
):
    await drill.start(agent={"allow": []})
    turn = await drill.begin(instant("send"))
    assert await drill.status(turn) == "suspended"
    await snapshot(cluster)
    await drill.client.cancel(*turn)
    # The stream's latest message is then about a session that the snapshot lacks.
    for session_id in (turn.session_id, (later := await drill.begin()).session_id):
        await audit.relayed_events(rig.nats_url, session_id, len(await drill.client.events(session_id)))
    await drill.status(later)
    await restorer.stop()
    monkeypatch.setattr(stream_positions, "_FIRST_SESSIONS", 0)
    monkeypatch.setattr(stream_positions, "_AT_ONCE", 1)

    cluster.go_back_to("copy")
    await rig.run("session")

    await drill.until(turn, "turn/hold", where=lambda event: event.turn_hold.source)
    await restorer.assert_held([turn])


@pytest.mark.parametrize("first", ["the check", "a command"])
async def test_a_disk_snapshot_is_given_away_by_a_running_replica(
    restorer, drill, cluster, without_nats, caplog, monkeypatch, first
):
    if first == "a command":
        monkeypatch.setattr(restore_detection, "_CHECK_SECONDS", 3600)
    await drill.start()
    turns, pay = await restorer.about_to_pay()
    await snapshot(cluster)
    await pay()

    await asyncio.to_thread(cluster.go_back_to, "copy")
    if first == "a command":
        # It is refused, so it reads the session afresh and meets no fence.
        with pytest.raises(Refused, match="has no turn"):
            await drill.client.cancel(turns[0].session_id, "turn_unknown")

    await restorer.assert_held(turns)
    assert "this replica has events that the log" in caplog.text
    assert drill.outside.labels == ["pay 0"]


async def test_a_crash_a_vacuum_a_rename_and_replicas_that_start_together_hold_nothing(
    restorer, drill, rig, cluster
):
    rig.configure()
    sessions = await asyncio.gather(rig.run("session"), rig.run("session", port=servers.free_port()))
    turn = await drill.begin()
    await audit.relayed_events(rig.nats_url, turn.session_id, 1)

    await asyncio.to_thread(
        execute, rig.database, "VACUUM (FULL, FREEZE)", "CLUSTER sessions USING sessions_pkey"
    )
    await asyncio.to_thread(cluster.stop, "immediate")
    await asyncio.to_thread(cluster.start)
    await drill.client.inject(turn.session_id, "Still here.")
    for session in sessions:
        await session.stop()
    name = rig.database.rpartition("/")[2]
    execute(cluster.url, f"ALTER DATABASE {name} RENAME TO {name}_renamed")
    restorer.move_to(f"{rig.database}_renamed")
    await asyncio.gather(*(rig.run("session", port=servers.free_port()) for _ in range(2)))
    await drill.start()

    assert await drill.status(turn) == "completed"
    assert audit.query(rig.database, "SELECT generation FROM store_identity") == [(0,)]


async def test_a_user_with_no_privileges_holds_nothing_until_a_promotion(
    restorer, drill, rig, cluster, without_nats
):
    execute(rig.database, "CREATE ROLE plain LOGIN", "GRANT ALL ON SCHEMA public TO plain")
    restorer.move_to(rig.database.replace("pilothouse@", "plain@"))
    rig.configure()
    session = await rig.run("session")
    turn = await drill.begin()
    await session.stop()
    await (await rig.run("session")).stop()
    assert audit.query(rig.database, "SELECT generation FROM store_identity") == [(0,)]

    cluster.run(f"{BASE_BACKUP}; touch copy/standby.signal")
    cluster.go_back_to("copy")
    cluster.run("pg_ctl -D data promote")
    await drill.start()

    await restorer.assert_held([turn])
