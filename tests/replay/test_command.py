"""`pilothouse replay`, in a process of its own."""

import asyncio
import json
import signal

import psycopg
import pytest

from pilothouse import AsyncClient
from tests.cli.harness import finish
from tests.support import audit
from tests.support.model_server import Gate, call, say

WRITE = {"tools": ["write_file"], "allow": ["write_file"]}
DONE = say("Done.")


def writing(content):
    return say(call("write_file", {"path": "a.txt", "content": content}))


@pytest.fixture
def cli(cli):
    """A replay's requests are in no log, so each test's own are taken out of the usual audit."""
    yield cli
    cli.every_answer_was_requested = False
    cli.model.requests.clear()


def embedded(cli, **options):
    return AsyncClient.embedded(cli.config_file, data_dir=cli.data.path, workspace=cli.folder, **options)


async def test_it_reports_and_exits_by_the_threshold_and_leaves_the_store_as_it_was(cli, model):
    cli.configure(WRITE)
    async with embedded(cli) as client:
        model.script(writing("One."), DONE, DONE)
        changed, same = await client.run("Write one."), await client.run("Hello.")
    (cli.folder / "a.txt").unlink()
    logs = cli.logs
    model.fallback = lambda body: writing("Two.") if "Write" in body["messages"][-1]["content"] else DONE

    ran = await cli("replay")

    assert (ran.code, ran.out.splitlines()[:4]) == (
        1,
        [
            f"{changed.session_id}  changed",
            "  Turn 1: Write one.",
            '    - write_file {"path": "a.txt", "content": "One."}',
            '    + write_file {"path": "a.txt", "content": "Two."}: other arguments, no recorded result',
        ],
    ), ran.err
    assert ran.out.endswith("Failed: 1 of 2 sessions changed (50%), and the threshold is 0%.\n")
    assert "2 of 2, 1 changed" in ran.err and "#/replays/rep_" in ran.err

    ran = await cli("replay", "--threshold", "50%", "--json", "--no-save")

    report = json.loads(ran.out)
    assert (ran.code, report["passed"], report["replay"]["changed"]) == (0, True, 1)
    assert [each["sessionId"] for each in report["comparisons"]] == [same.session_id, changed.session_id]
    assert "#/replays" not in ran.err
    assert (audit.stored_logs(cli.data.database), list(cli.folder.glob("*.txt"))) == (logs, [])


async def test_each_filter_chooses_sessions_of_a_running_server(cli, model, monkeypatch):
    cli.environment["PILOTHOUSE_API_KEY"] = "key"
    monkeypatch.setenv("PILOTHOUSE_API_KEY", "key")
    cli.configure(agents={"assistant": {"tools": ["write_file"]}, "other": {}})
    model.fallback = lambda body: writing("One.") if "Write" in body["messages"][-1]["content"] else DONE
    async with embedded(cli) as client:
        wanted = {"text": "Write about kettles.", "user": "ann", "metadata": {"plan": "gold"}}

        async def run(**other):
            given = wanted | other
            return await client.get_session((await client.run(given.pop("text"), **given)).session_id)

        # Each of the others fails one filter.
        await run()
        await run(text="Write about pans.")
        chosen = await run()
        await run(user="bob")
        await run(metadata={"plan": "free"})
        await run(text="Talk about kettles.")
        await run(agent="other")
        late = await run()
        since, until = (each.update_time.ToJsonString() for each in (chosen, late))
        filters = [
            *("--text", "kettles", "--user", "ann", "--metadata", '{"plan": "gold"}'),
            *("--status", "suspended", "--agent", "assistant", "--since", since, "--until", until),
        ]

        ran = await cli("replay", "--server", client.address, "--json", *filters)
        limited = await cli(
            "replay", "--server", client.address, "--json", "--agent", "assistant", "--limit", 1
        )

    assert [each["sessionId"] for each in json.loads(ran.out)["comparisons"]] == [chosen.session_id], ran.err
    assert [each["sessionId"] for each in json.loads(limited.out)["comparisons"]] == [late.session_id]
    assert "Replaying the newest 1; --limit 0 replays all." in limited.err


async def test_it_reads_postgresql_but_never_migrates_it(cli, model, database_url):
    model.script(DONE, DONE)

    refused = await cli("replay", "--database-url", database_url)

    assert refused.code and "a replay does not migrate them" in refused.err
    with psycopg.connect(database_url) as connection:
        assert connection.execute("SELECT to_regclass('sessions')").fetchone() == (None,)
    async with embedded(cli, database_url=database_url) as client:
        await client.run("Hello.")

        ran = await cli("replay", "--database-url", database_url)

    assert (ran.code, ran.out.splitlines()[0]) == (0, "Replayed 1 session: 1 same."), ran.err
    assert "#/replays/rep_" in ran.err


async def test_an_export_to_a_folder_has_every_subagent_to_replay(cli, model):
    cli.configure(
        agents={"assistant": {"subagents": ["clerk"]}, "clerk": {"subagents": ["temp"]}, "temp": {}}
    )
    replies = [
        *(say(call("delegate", {"agent": each, "task": "Go."})) for each in ("clerk", "temp")),
        *[DONE] * 3,
    ]
    model.script(*replies, *replies)
    async with embedded(cli) as client:
        await client.run("Go.", session_id=await client.create_session(name="kettle"))

    exported = await cli("export", "kettle", "golden/")
    ran = await cli("replay", "golden")

    assert (cli.folder / "golden" / "kettle.jsonl").exists(), exported.err
    assert (ran.code, ran.out.splitlines()[:2]) == (0, ["Replayed 1 session: 1 same.", "Steps    5 -> 5"])


async def test_it_fails_if_nothing_was_compared(cli):
    ran = await cli("replay", "--threshold", "100%")

    assert (ran.code, ran.out.splitlines()[-1]) == (1, "Failed: no session was chosen.")
    assert not cli.data.path.exists()


async def test_ctrl_c_reports_what_is_done_and_fails(cli, model):
    async with embedded(cli) as client:
        model.script(DONE, DONE, DONE, say(gate := Gate()))
        await client.run("One.")
        await client.run("Two.")
    process = await cli.spawn("replay", "--concurrency", 1, "--threshold", "100%")
    await gate.reached.wait()

    process.send_signal(signal.SIGINT)

    ran = await finish(process)
    assert (ran.code, ran.out.splitlines()[-1]) == (1, "Failed: it stopped after 1 of 2 sessions."), ran.err
    assert "#/replays/rep_" in ran.err


async def test_bad_input_is_refused_by_name(cli):
    (cli.folder / "notes.jsonl").write_text("{}\n")
    refusals = {
        ("--threshold", "0.05"): "write one such as 5%",
        ("--fail-on", "call"): "'call' is not a kind of change",
        ("notes.jsonl",): "notes.jsonl: line 1",
        ("notes.jsonl", "--user", "ann"): "choose them in one way",
    }

    results = await asyncio.gather(*(cli("replay", *arguments) for arguments in refusals))

    for ran, phrase in zip(results, refusals.values(), strict=True):
        assert (ran.code != 0, ran.out, phrase in ran.err) == (True, "", True), ran.err
