"""The product works as a user installs it: outside the checkout, with only its declared dependencies."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import httpx
import pytest

from pilothouse import AsyncClient, Config, ModelConfig
from tests.support import audit
from tests.support.model_server import call, say
from tests.support.servers import free_port

CHECKOUT = Path(__file__).parents[2]
CLIENT = CHECKOUT / "clients/python"
UV = os.environ.get("UV") or shutil.which("uv") or CHECKOUT / ".tools/bin/uv"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel(folder, project=CHECKOUT):
    # By way of the source distribution, which must then be complete too.
    run(UV, "build", "--out-dir", folder, project)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a fresh repository that holds the working tree, so that the test sees uncommitted work."""
    git = [
        "git",
        "--git-dir",
        folder / ".git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
    ]
    run("git", "init", "--quiet", folder)
    run(*git, "--work-tree", CHECKOUT, "add", "--all", cwd=CHECKOUT)
    run(*git, "--work-tree", CHECKOUT, "commit", "--quiet", "--no-gpg-sign", "--message", "Working tree")
    return f"git+{folder.as_uri()}"


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(tmp_path):
    packages = [CHECKOUT / "pilothouse", *CHECKOUT.glob("services/*/pilothouse_*")]
    expected = {
        f"{package.name}/{name}"
        for package in packages
        for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=package).split("\0")
        if (package / name).is_file()
    }

    with zipfile.ZipFile(wheel(tmp_path)) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert held == expected
    assert {f"{package.name}/py.typed" for package in packages} <= held


@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", [wheel, git_url])
async def test_an_installed_copy_completes_a_tool_turn_and_a_support_turn(source, tmp_path, model):
    environment, project = tmp_path / "environment", tmp_path / "project"
    run(UV, "venv", "--python", sys.executable, environment)
    run(UV, "pip", "install", "--python", environment, source(tmp_path / "source"), cwd=tmp_path)
    project.mkdir()
    (project / "note.txt").write_text("high tide at noon")
    model.script(say(call("read_file", {"path": "note.txt"})), say("At noon."))

    printed = await asyncio.to_thread(
        run,
        *(environment / "bin/pilothouse", "run", "When is high tide?"),
        cwd=project,
        env={"PATH": os.environ["PATH"], "OPENAI_BASE_URL": model.url},
        stdin=subprocess.DEVNULL,
    )

    assert printed == "At noon.\n"
    assert "high tide at noon" in model.requests[1]["messages"][-1]["content"]
    audit.assert_requests_come_from_the_log(model, audit.stored_logs(project / ".pilothouse/pilothouse.db"))

    # It needs the example files, the encoder's libraries and Jinja.
    hub = {name: value for name, value in os.environ.items() if name == "HOME" or name.startswith("HF_")}
    # Or the turn would open the reader, if other tests have left it in the cache.
    hub["PILOTHOUSE_READER"] = "false"
    answer = run(
        *(environment / "bin/pilothouse", "run", "Where is order 1234567890?"),
        cwd=project,
        env={"PATH": os.environ["PATH"], "OLLAMA_HOST": f"127.0.0.1:{free_port()}", **hub},
        stdin=subprocess.DEVNULL,
    )
    assert answer.startswith("Order 1234567890 is being packed.")

    await assert_serves_the_console(environment / "bin/pilothouse", project, model)


async def assert_serves_the_console(program, project, model):
    """With an empty PATH, and so with no Node."""
    server = await asyncio.create_subprocess_exec(
        *(program, "up", "--port", "0"),
        cwd=project,
        env={"PATH": "", "OPENAI_BASE_URL": model.url},
        stdout=subprocess.PIPE,
    )
    try:
        printed = (await server.stdout.readuntil(b"#code=")).decode()
        async with httpx.AsyncClient(base_url=re.search(r"(http://\S+)#code=", printed)[1]) as http:
            assert "console.js" in (await http.get("/")).text
            for file in (CHECKOUT / "pilothouse/_http/static").iterdir():
                assert (await http.get(file.name)).content == file.read_bytes()
            notices = (await http.get("licenses.txt")).text
        assert all(name in notices for name in ("preact", "markdown-it", "SIL Open Font License"))
    finally:
        server.kill()
        await server.wait()


THIN_PROGRAM = """
import importlib, pkgutil, sys

# What Windows lacks. `subprocess` and others have taken their own paths by now.
import asyncio, ssl, tempfile
for name in ("fcntl", "resource", "termios", "tty", "pty", "pwd", "grp", "syslog", "uvloop"):
    sys.modules[name] = None

import pilothouse
for module in pkgutil.walk_packages(pilothouse.__path__, "pilothouse."):
    importlib.import_module(module.name)

from pilothouse import *
from pilothouse.types import TurnStatus

@tool
def double(number: int) -> int:
    return 2 * number

locate = external_tool("locate", "Where the user is.", {"type": "object"})
with Client(*sys.argv[1:]) as client:
    session = client.create_session()
    turn = client.run("Where am I?", session_id=session, client_tools=[locate])
    client.respond(session, client.pending(session)[0].request_id, result={"pier": double(2)})
    turn = client.wait(session, turn.turn_id, until_final=True)
    snapshot = client.snapshot(session)
    *_, answer, _ = Transcript(snapshot.entries, snapshot.watermark).entries
    print(TurnStatus(turn.status).name, answer.answer.text)
    try:
        client.get_session("nobody")
    except Refused as refused:
        print(type(refused).__name__)
try:
    Client.embedded().__enter__()
except StartupError as error:
    print(error)
try:
    from pilothouse import Config
except ImportError as error:
    print(error)
"""


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(lambda folder: CLIENT, id="path"),
        pytest.param(lambda folder: f"{git_url(folder)}#subdirectory=clients/python", id="git"),
    ],
)
async def test_the_thin_client_is_small_needs_no_unix_and_completes_a_turn(source, tmp_path, model):
    environment = tmp_path / "environment"
    run(UV, "venv", "--python", sys.executable, environment)
    run(UV, "pip", "install", "--python", environment, source(tmp_path / "source"), cwd=tmp_path)
    model.script(say(call("locate", {})), say("At pier 4."))
    config = Config(models={"main": ModelConfig(model="scripted", base_url=model.url)})

    async with AsyncClient.embedded(config, data_dir=tmp_path / "data", workspace=tmp_path) as server:
        key = server._connection.api_key()
        command = (environment / "bin/python", "-c", THIN_PROGRAM, server.address, key)
        printed = await asyncio.to_thread(run, *command, cwd=tmp_path, env={})

    assert printed.splitlines() == [
        "COMPLETED At pier 4.",
        "Refused",
        "pilothouse-client only connects to a server; to embed one, install the full package instead",
        "pilothouse-client has no Config; install the full package instead",
    ]
    assert model.requests[1]["messages"][-1]["content"] == '{"pier": 4}'
    assert sum(file.lstat().st_size for file in environment.rglob("*")) < 50_000_000


def test_the_thin_client_installs_for_windows_without_a_compiler(tmp_path):
    built = wheel(tmp_path / "source", CLIENT)
    platform = ("--python", sys.executable, "--python-platform", "windows", "--only-binary", ":all:")

    run(UV, "pip", "install", *platform, "--target", tmp_path / "target", built, cwd=tmp_path)

    assert list((tmp_path / "target/grpc").rglob("*.pyd"))


def test_the_thin_client_has_the_version_and_the_bounds_of_the_full_package():
    thin, full = (tomllib.loads((at / "pyproject.toml").read_text())["project"] for at in (CLIENT, CHECKOUT))

    assert (thin["version"], thin["requires-python"]) == (full["version"], full["requires-python"])
    assert set(thin["dependencies"]) <= set(full["dependencies"])
