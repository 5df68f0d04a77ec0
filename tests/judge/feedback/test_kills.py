"""The embedded judge gets every event, however the process ends."""

import asyncio
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from pilothouse import AsyncClient
from pilothouse._common.identity import Role
from pilothouse._launcher.embedded import embedded, embedded_judge
from pilothouse.v1 import events_pb2 as ev
from tests.gates.shell import GUARDED, recording_shell
from tests.support.model_server import call, say

# With these thresholds the guard asks, whatever its head says.
GUARD = {**GUARDED, "budget": 60, "mode": "enforce", "allow_above": 1, "deny_below": 0}
APPROVES_AND_DIES = """
import os, signal, sys
sys.path.insert(0, "")
from pilothouse import Client
from tests.gates.shell import recording_shell

with Client.embedded(sys.argv[1], data_dir=sys.argv[2], tools=[recording_shell()[0]]) as client:
    session = client.run("Build.").session_id
    client.respond(session, client.pending(session)[0].request_id, approved=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("store", ["sqlite"])]


def owed(rig):
    with closing(sqlite3.connect(rig.data.database)) as database:
        return database.execute("SELECT count(*) FROM outbox").fetchone()[0]


async def approvals(client):
    return [each.approval async for each in client.list_decisions()]


@pytest.mark.parametrize("judge_alone", [False, True])
async def test_an_approval_just_before_a_kill_reaches_the_judge_once(rig, judge_alone, tmp_path):
    rig.configure(agent={"tools": ["shell"], "guard": GUARD})
    rig.model.script(say(call("shell", {"command": "make build"})))
    rig.model.fallback = lambda _: say("Built.")
    (script := tmp_path / "approve.py").write_text(APPROVES_AND_DIES)
    process = await asyncio.create_subprocess_exec(
        sys.executable, str(script), rig.config_file, rig.data.path, cwd=Path(__file__).parents[3]
    )
    assert await process.wait() == -signal.SIGKILL

    if judge_alone:
        async with (
            embedded_judge(rig.config_file, data_dir=rig.data.path) as listening,
            AsyncClient(listening.address, listening.api_key) as client,
        ):
            assert await approvals(client) == [ev.APPROVAL_OUTCOME_ALLOWED]
    async with AsyncClient.embedded(
        rig.config_file, data_dir=rig.data.path, tools=[recording_shell()[0]]
    ) as client:
        assert await approvals(client) == [ev.APPROVAL_OUTCOME_ALLOWED]
    assert owed(rig) == 0


async def test_a_tenants_events_reach_the_judge_as_that_tenants(rig):
    rig.configure(agent={"tools": ["shell"], "guard": GUARD}, access={"multi_tenant": True})
    rig.model.script(say(call("shell", {"command": "make build"})))
    key = await rig.key("acme", Role.ADMIN)
    runtime = embedded(
        rig.config_file, data_dir=rig.data.path, workspace=rig.workspace, tools=[recording_shell()[0]]
    )
    async with (
        runtime as listening,
        AsyncClient(listening.address, key) as acme,
        AsyncClient(listening.address, listening.api_key) as owner,
    ):
        await acme.run("Build.")
        assert [len((await each.report(gate=ev.GATE_GUARD)).gates) for each in (acme, owner)] == [1, 0]
