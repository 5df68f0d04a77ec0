"""The benchmark against the real four processes, at a tiny size. Nothing is timed."""

import nats
import pytest

from bench.arena import OURS, Arena, Settings
from bench.callers.loops import Load
from bench.measures.clones import check_clone, clone, real_sessions
from bench.model_server import model_server
from bench.postgres import query


async def test_turns_and_clones_pass_the_checks_until_jetstream_loses_a_session(postgres, capfd):
    with model_server() as model:
        async with Arena(Settings(), postgres, *model).fresh(OURS) as ours:
            deployment = ours.deployment
            for kind in ("instant", "effects", "http"):
                assert len(await ours.run(Load(kind, 2, turns=2))) == 2
            await ours.check()

            async with deployment.client() as client:
                originals = await real_sessions(deployment, client, 2)
                for session_id, original in (await clone(ours.database_url, originals, 3)).items():
                    await check_clone(client, session_id, original)

            await ours.run(Load("instant", 1, turns=1))
            [(newest,)] = query(ours.database_url, "SELECT max(id) FROM sessions")
            await ours.run(Load("instant", 1, turns=1))
            async with await nats.connect(deployment.nats_url) as bus:
                await bus.jetstream().purge_stream("PILOTHOUSE_EVENTS", subject=f"pilothouse.events.{newest}")
            with pytest.raises(RuntimeError, match="ended"):
                await ours.check()
    assert "events came back as []" in capfd.readouterr().err
