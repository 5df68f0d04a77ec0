"""An application that passes its database and its tool in code, and the commands that are run beside it."""

import re
import sys

import httpx
import pytest

from pilothouse import Agent
from pilothouse.errors import ConfigError, StartupError
from tests.cli.harness import finish, read_until
from tests.server.database.test_urls import THEIRS, as_role, contents, with_tables
from tests.support.model_server import call, say
from tests.support.servers import free_port
from tests.support.user_code import documented

SHOP = '''
import contextlib, os
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from pilothouse import AsyncClient, tool

@tool
def refund(order: str) -> str:
    """Refunds an order."""
    with open("paid", "a") as paid:
        paid.write(order)
    return "Paid."

@contextlib.asynccontextmanager
async def lifespan(app):
    async with AsyncClient.embedded(database_url=os.environ["SHOP_DATABASE"], tools=[refund]) as client:
        yield {"client": client}

async def ask(request):
    session = await request.state.client.create_session(name=request.query_params["name"])
    await request.state.client.run("Refund it.", session_id=session)
    return PlainTextResponse(session)

app = Starlette(routes=[Route("/ask", ask)], lifespan=lifespan)
'''


async def test_two_uvicorn_workers_share_the_applications_database_and_commands_find_it(apps, postgres):
    cli, database = apps.cli, with_tables(postgres, *THEIRS)
    before, url = contents(database), as_role(database, may_create_schemas=True)
    apps.url = f"{database}?options=-csearch_path%3Dpilothouse"
    cli.configure()
    (cli.folder / "shop.py").write_text(SHOP)
    server = await cli.spawn(
        *("shop:app", "--workers", 2, "--port", port := free_port(), "--timeout-worker-healthcheck", 120),
        program=(sys.executable, "-m", "uvicorn"),
        SHOP_DATABASE=url.replace("postgresql:", "postgresql+psycopg:"),
    )
    try:
        for _ in range(2):
            assert "Traceback" not in await read_until(server.stderr, "startup complete")
        async with httpx.AsyncClient(trust_env=False, timeout=None) as http:
            for name in ("first", "second"):
                apps.model.script(say(call("refund", {"order": name})))
                (await http.get(f"http://127.0.0.1:{port}/ask", params={"name": name})).raise_for_status()

        approved = await cli("approve", "first")
        assert (approved.code, approved.out) == (0, "Done.\n"), approved.err
        stray = await cli("up", "--port", 0, "--database-url", url)
        stray.assert_refused(2, "without the tool refund", "--forget-application")
    finally:
        server.terminate()
        stopped = await finish(server)
    assert "Traceback" not in stopped.err and "WARNING" not in stopped.err

    for command in (["sessions"], ["keys", "list"], ["backup", "copy"]):
        (await cli(*command)).assert_refused(2, "are in postgresql://", "PILOTHOUSE_DATABASE_URL")
    assert "second" in (await cli("sessions", PILOTHOUSE_DATABASE_URL=url)).out
    (await cli("approve", "second", "--database-url", url)).assert_refused(2, "lacks the tool refund")
    assert (cli.folder / "paid").read_text() == "first"
    assert contents(database) == before
    kept = [file for file in cli.data.path.rglob("*") if file.is_file()]
    assert not any(file.suffix == ".db" or b"hunter2" in file.read_bytes() for file in kept)


async def test_the_manuals_application_starts(apps, monkeypatch):
    monkeypatch.chdir(apps.cli.folder)
    monkeypatch.setenv("DATABASE_URL", apps.url)
    exec(documented("operations/operations.md", "python", "lifespan"), shop := {})

    async with shop["lifespan"](shop["app"]) as state:
        assert (await state["pilothouse"].run("Go.")).answer == "Done."

    assert apps.count("sessions") == 1


async def test_a_script_without_the_applications_code_is_refused_until_that_is_forgotten(apps):
    async with apps.runtime(agents=[Agent("desk", instructions="Help.")]):
        pass
    with pytest.raises(ConfigError, match="without the agent desk"):
        await apps.embed()

    assert (await apps.cli("migrate", "--forget-application")).code == 0

    assert (await (await apps.embed()).run("Go.")).answer == "Done."


async def test_a_command_runs_turns_only_with_the_config_that_was_served(apps):
    cli = apps.cli
    async with apps.runtime():
        pass

    assert (await cli("run", "Go.")).out == "Done.\n"
    apps.configure({"instructions": "Other."})
    (await cli("run", "Go.")).assert_refused(2, "another config", "pilothouse up")

    assert apps.count("sessions") == 1 and not cli.data.database.exists()


async def test_sessions_in_sqlite_are_not_left_behind_unasked(apps, monkeypatch, caplog):
    cli = apps.cli
    async with apps.runtime(database_url=None) as client:
        await client.create_session(name="earlier")
        with pytest.raises(StartupError, match=r"is in use .* PostgreSQL URL as database_url="):
            await apps.embed(database_url=None)
    # As 0.1.0 left it, which used the variable only for `serve`.
    cli.data.store_record.unlink()
    monkeypatch.setenv("PILOTHOUSE_DATABASE_URL", apps.url)

    async with apps.runtime(database_url=None) as client:
        assert (await client.get_session("earlier")).name == "earlier"
    assert re.search("Using SQLite, .* --database-url", caplog.text)

    await apps.embed()
    assert f"The sessions in {cli.data.database} are not in it" in caplog.text
    assert "earlier" in (await cli("sessions", "--database-url", "sqlite://")).out


async def test_a_command_does_not_wait_for_a_database_that_is_down(cli):
    ran = await cli("sessions", "--database-url", f"postgresql://ada:hunter2@127.0.0.1:{free_port()}/shop")

    ran.assert_refused(1, "cannot reach postgresql://ada:***@", "refused")
