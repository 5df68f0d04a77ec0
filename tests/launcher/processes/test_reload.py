"""A config that changes under a running server."""

import asyncio
import contextlib
import os
import re
import signal

import httpx
import pytest

from pilothouse._launcher import watching
from pilothouse.config import load_config
from pilothouse.config._sources import changed_names
from pilothouse.v1 import events_pb2 as ev
from tests.cli.harness import finish, read_until
from tests.support.drill import held, instant
from tests.support.model_server import Gate, call

GREETER = '''
from pilothouse import tool
from {module} import WORD

@tool
def {name}() -> str:
    """Greets."""
    return WORD
'''


def save_by_rename(file, text):
    (draft := file.with_suffix(".swp")).write_text(text)
    draft.replace(file)


def test_a_rename_and_a_swapped_link_are_changes_and_a_touch_is_not(tmp_path):
    def publish(version, text):
        """As Kubernetes updates a ConfigMap."""
        (tmp_path / version).mkdir()
        (tmp_path / version / "pilothouse.toml").write_text(text)
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").replace(tmp_path / "..data")

    publish("..1", 'dispatch = "auto"')
    (file := tmp_path / "pilothouse.toml").symlink_to("..data/pilothouse.toml")
    config = load_config(file)

    os.utime(file, (1, 1))
    publish("..2", 'dispatch = "auto"')
    assert changed_names(config) == []
    publish("..3", 'dispatch = "manual"')
    assert changed_names(config) == ["pilothouse.toml"]
    save_by_rename(file, 'dispatch = "auto"')
    assert changed_names(config) == []
    file.unlink()
    assert changed_names(config) == ["pilothouse.toml"]


async def test_a_programs_log_and_a_command_say_that_a_module_has_changed(apps, monkeypatch):
    warnings = asyncio.Queue()
    monkeypatch.setattr(watching.log, "warning", lambda text, *parts: warnings.put_nowait(text % parts))
    (words := apps.cli.folder / "reload_words.py").write_text('WORD = "Hello"')
    (apps.cli.folder / "reload_greeter.py").write_text(GREETER.format(module="reload_words", name="greet"))
    apps.configure(tools=["reload_greeter.py"])
    await apps.embed()

    save_by_rename(words, 'WORD = "Howdy"')

    assert re.match("reload_words.py changed, .* restart", await warnings.get())
    assert "reload_words.py changed, but the server still runs" in (await apps.cli("sessions")).err


@pytest.mark.parametrize("command", [["up"], ["serve", "session"]])
async def test_a_server_says_that_its_config_has_changed(cli, command):
    process = await cli.spawn(*command, "--port", 0)
    await read_until(process.stdout, "api-key\n")

    cli.configure(agent={"deny": ["bash"]})

    await read_until(process.stderr, "pilothouse.toml changed, but this process still runs the earlier")


async def test_reload_applies_what_is_valid_and_loses_nothing(apps):
    cli = apps.cli
    (words := cli.folder / "words.py").write_text('WORD = "Hello"')
    (greeter := cli.folder / "greeter.py").write_text(GREETER.format(module="words", name="greet"))
    apps.configure({"ask": ["upsert"]}, tools=["greeter.py"])
    server = await apps.up("--reload")
    client, link = server.client, httpx.URL(re.search(r"http://\S+", server.banner)[0])

    async def result_of(made):
        turn = await apps.begin(client, made)
        await client.wait(*turn)
        return next(each.tool_result for each in await client.events(turn[0]) if each.HasField("tool_result"))

    try:
        greeter.write_text(GREETER.format(module="missing", name="greet"))
        await read_until(
            server.stderr, "the earlier one goes on serving: tools.python: cannot import greeter.py"
        )
        assert (await result_of(call("greet", {}))).text == "Hello"

        paying = await apps.begin(client, held("send_on_thread"))
        effect = await apps.outside.next_held()
        talking = await apps.begin(client, gate := Gate())
        await gate.reached.wait()
        waiting = await apps.begin(client, instant("upsert"))
        await client.wait(*waiting)
        (cli.folder / "missing.py").write_text(words.read_text().replace("Hello", "Howdy"))
        apps.configure({"deny": ["send", "upsert"]}, tools=["greeter.py"])
        assert waiting[1] in await read_until(server.stderr, "draining")
        # The runner has left, so the grace period is over.
        while await apps.runs(client, paying) != ["drained"]:
            await asyncio.sleep(0.05)
        queued = await apps.begin(client, "Done.")
        effect.finish()
        served = asyncio.create_task(read_until(server.stderr, "the new config is being served"))
        async with httpx.AsyncClient(trust_env=False, timeout=None) as http:
            headers = {"authorization": f"Bearer {server.key}", "connection": "close"}
            while not served.done():
                # A connection that is accepted as the port is handed over may be closed unread.
                with contextlib.suppress(httpx.RemoteProtocolError, httpx.ReadError):
                    assert (await http.get(link.join("/api/v1/agents"), headers=headers)).status_code == 200
        await served

        for turn in (paying, talking, queued):
            assert (await client.wait(*turn)).answer == "Done."
        assert apps.outside.labels == ["x"]
        assert (await result_of(call("greet", {}))).text == "Howdy"
        assert (await result_of(instant("send"))).status == ev.RESULT_STATUS_FORBIDDEN
        async with httpx.AsyncClient(trust_env=False) as http:
            code = {"code": link.fragment.removeprefix("code=")}
            assert (await http.post(link.join("/api/v1/sign-in"), json=code)).status_code == 200
    finally:
        server.send_signal(signal.SIGTERM)
        ended = await finish(server)
    assert ended.code == 0 and "Traceback" not in ended.err
