"""Runs the commands of docs/operations/backup.md."""

import asyncio
import os
import re
import secrets
import sys
import textwrap
from pathlib import Path

import psycopg
import pytest

from chaos.servers import program
from pilothouse import Refused
from tests.support import audit
from tests.support.drill import instant
from tests.support.model_server import say
from tests.support.rig import KEYS

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```sh\n(.*?) *```", (ROOT / "docs/operations/backup.md").read_text(), re.DOTALL)
DUMP, LOAD, COPY, PUT_BACK, DELETE_STREAM, CANCEL = map(textwrap.dedent, BLOCKS)


def new_database(server):
    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server.rpartition('/')[0]}/{name}"


@pytest.fixture
def database_url(local_postgres):
    return new_database(local_postgres)


async def shell(rig, commands, folder=None):
    programs = [Path(sys.executable).parent, program("initdb").parent, os.environ["PATH"]]
    environment = os.environ | {
        "PATH": os.pathsep.join(map(str, programs)),
        "DATA": str(rig.data.path),
        "SERVER": f"127.0.0.1:{rig.ports['session']}",
        "PILOTHOUSE_API_KEY": KEYS.user,
        "PILOTHOUSE_DATABASE_URL": rig.database_url or "",
        "PILOTHOUSE_NATS_URL": rig.nats_url or "",
    }
    process = await asyncio.create_subprocess_exec(
        "sh", "-ec", commands, cwd=folder or rig.folder, env=environment, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output.decode()


@pytest.fixture
async def restored(drill, request):
    """Backed up while a turn is in mid-answer, and restored after that turn's effect. Nothing is running."""
    rig = drill.rig
    await drill.start(lease=4)
    (rig.data.path / "api-key").write_text(KEYS.user)
    finished = await drill.begin("Hello.")
    assert await drill.status(finished) == "completed"
    turn, gate = await drill.mid_answer(instant("send"))
    queued = await drill.begin(session_id=turn.session_id)
    logs = audit.stored_logs(rig.database)

    await shell(rig, DUMP if rig.database_url else COPY)
    gate.open()
    assert await drill.status(queued) == "completed"
    assert drill.outside.labels == ["x"]
    cursor = len(await drill.client.events(turn.session_id))
    if rig.nats_url:
        await audit.relayed_events(rig.nats_url, turn.session_id, cursor)
    for service in (drill.runner, drill.tools, drill.session):
        await service.stop()
    rig.check()
    # The restored log rightly lacks the requests that were made since the backup.
    rig.check = lambda: audit.stored_logs(rig.database)

    if rig.database_url:
        rig.database = rig.database_url = new_database(request.getfixturevalue("local_postgres"))
        await shell(rig, LOAD + DELETE_STREAM)
    else:
        await shell(rig, PUT_BACK)
    after = audit.stored_logs(rig.database)
    assert {session_id: after[session_id][: len(log)] for session_id, log in logs.items()} == logs
    assert (rig.data.path / "api-key").read_text() == KEYS.user
    return turn, queued, cursor


async def test_the_safe_restore_repeats_no_effect_and_the_session_goes_on(drill, restored):
    rig, (turn, queued, cursor) = drill.rig, restored
    await rig.run("session")
    with pytest.raises(Refused, match="the log ends at"):
        await anext(drill.client.watch(turn.session_id, cursor))

    printed = await shell(rig, CANCEL, ROOT)
    await rig.run("tools")
    await rig.run("runner")

    assert [tuple(line.split()) for line in printed.splitlines()] == [queued, turn]
    assert [await drill.status(each) for each in (turn, queued)] == ["cancelled"] * 2
    assert await drill.status(await drill.begin("Again.", session_id=turn.session_id)) == "completed"
    assert drill.outside.labels == ["x"]


@pytest.mark.parametrize("store", ["sqlite"])
async def test_a_restore_with_no_review_repeats_an_effect_as_the_page_warns(drill, restored):
    turn, _, _ = restored
    drill.model.script(say(instant("send")))

    await drill.start(lease=4)

    assert await drill.status(turn) == "completed"
    assert drill.outside.labels == ["x", "x"]
