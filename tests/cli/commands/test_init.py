"""`pilothouse init`, and the project that it writes."""

import sys

from tests.support.model_server import call, say
from tests.support.user_code import ROOT, blocks

FILES = {"agent.py", "test_agent.py", "pilothouse.toml", "README.md", ".gitignore"}


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


async def test_the_project_passes_its_test_with_no_model_and_no_encoder_and_runs(
    cli, model, tmp_path_factory
):
    cli.config_file.unlink(missing_ok=True)
    assert (await cli("init")).code == 0
    assert set(contents(cli.folder)) == FILES
    cache = tmp_path_factory.mktemp("cache")

    tested = await cli("-m", "unittest", program=(sys.executable,), HF_HOME=str(cache), HF_HUB_OFFLINE="1")

    assert tested.code == 0 and "Ran 3 tests" in tested.err, tested.err
    assert (list(cache.iterdir()), cli.data.path.exists()) == ([], False)
    model.script(say(call("refund", {"order": "1002", "amount": 100})), say("Refunded."))
    waiting = await cli("run", "Refund my bicycle.", "--session", "desk", OPENAI_BASE_URL=model.url)
    assert waiting.code == 3 and "refund needs approval" in waiting.out + waiting.err
    assert (await cli("check", OPENAI_BASE_URL=model.url)).code == 0
    assert (await cli("approve", "desk", OPENAI_BASE_URL=model.url)).out == "Refunded.\n"
    assert cli.said_to_model()[-1] == "Refunded 100 of order 1002."
    model.script(say("Goodbye."))
    assert (
        "Goodbye."
        in (await cli("chat", "--session", "desk", stdin="Thanks.\n", OPENAI_BASE_URL=model.url)).out
    )


async def test_it_overwrites_nothing(cli):
    folder = cli.folder / "my shop"
    folder.mkdir()
    (folder / "README.md").write_text("Mine.")

    first = await cli("init", "my shop")

    assert "Kept your README.md." in first.out and "cd 'my shop'" in first.out
    assert (set(contents(folder)), contents(folder)["README.md"]) == (FILES, "Mine.")
    (folder / "agent.py").write_text("Changed.")
    (folder / "test_agent.py").unlink()
    before = contents(folder)
    (await cli("init", "my shop")).assert_refused(2, "already has agent.py, pilothouse.toml", "nothing was")
    (await cli("init", "my shop/agent.py")).assert_refused(2, "is not a folder")
    assert contents(folder) == before


def test_the_quick_start_shows_lines_of_the_project():
    [shown] = [block.text for block in blocks(ROOT / "docs/quick-start.md") if "@tool" in block.text]
    written = (ROOT / "pilothouse/_cli/project/agent.py.template").read_text()

    for part in shown.split("    ...\n"):
        assert part.strip() in written


async def test_a_program_that_the_config_names_is_not_run_twice(cli, model):
    (cli.folder / "program.py").write_text(
        "from pilothouse import Agent, Client\n"
        "agent = Agent('desk', model='openai:scripted')\n"
        "with Client.embedded() as client:\n"
        "    print(client.run('Hi.').answer)\n"
    )
    cli.config_file.write_text('[agents.desk]\npython = "program.py:agent"')

    for arguments in (["program.py"], ["-c", "import program"]):
        model.script(say("Hello."))
        ran = await cli(*arguments, program=(sys.executable,), OPENAI_BASE_URL=model.url)
        assert ran.out == "Hello.\n", ran.err
