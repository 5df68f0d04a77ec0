"""`pilothouse schedules`."""

import asyncio
import time
from contextlib import aclosing

from pilothouse import AsyncClient
from tests.support.model_server import say


async def test_a_schedule_from_its_creation_to_its_deletion(cli):
    options = ("--time-zone", "Asia/Tokyo", "--session", "desk", "--user", "ann", "--paused")

    made = await cli("schedules", "create", "digest", "0 9 * * 1-5", "-", *options, stdin="Sum \x1b up.")
    ran = await cli("schedules", "run", "digest")
    updated = await cli("schedules", "update", "digest", "--cron", "0 7 * * *", "--json")
    resumed = await cli("schedules", "resume", "digest")
    listed = await cli("schedules", "list")

    assert "At 09:00 on Monday through Friday" in made.out
    assert "Sum \\x1b up." in made.out
    [schedule] = updated.documents
    assert (schedule["cron"], schedule["user"], schedule["paused"]) == ("0 7 * * *", "ann", True)
    assert schedule["firings"][0]["sessionId"] == ran.out.strip()
    assert "07:00, Asia/Tokyo time" in resumed.err
    assert "turn queued (run by owner)" in listed.out
    assert (await cli("schedules", "delete", "digest")).code == 0
    assert "there is no schedule 'digest'" in (await cli("schedules", "show", "digest")).err


async def test_a_deploy_that_drops_the_agent_of_a_schedule_is_caught(cli):
    await cli("schedules", "create", "digest", "@yearly", "Sum up.")
    await cli("schedules", "create", "old", "@yearly", "Sum up.", "--paused")
    assert (await cli("check")).code == 0
    config = cli.folder / "pilothouse.toml"
    config.write_text(config.read_text().replace("agents.assistant", "agents.renamed"))

    checked = await cli("check")

    assert checked.code == 1 and "would break 1 schedule." in checked.out
    assert "Schedule digest:\n  the config has no agent assistant" in checked.out


async def test_a_command_fires_nothing_and_a_program_does(cli, model):
    model.fallback = lambda _: say("Done.")
    declared = {"cron": "* * * * * *", "text": "Report.", "session": "desk"}
    cli.configure(limits={"cron_seconds": True}, schedules={"often": declared})
    await cli("schedules", "resume", "often")
    # Until it is overdue.
    await asyncio.sleep(1 - time.time() % 1)

    await cli("run", "--session", "desk", "Hello.")
    assert [splice.accepted.text for splice in cli.logged("inbox/spliced")] == ["Hello."]

    async with AsyncClient.embedded(cli.config_file, data_dir=cli.data.path) as client:
        session = await client.get_session("desk")
        async with aclosing(client.watch(session.session_id)) as events:
            fired = await anext(each async for each in events if each.inbox_spliced.accepted.trigger.schedule)
    assert fired.inbox_spliced.accepted.text == "Report."
