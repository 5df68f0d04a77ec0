"""Canaries in the place of every secret, and a search for them in all that comes out."""

import json
import logging

import jwt
import pytest

from pilothouse import Agent, ConfigError, Plugin, tool
from pilothouse._common import redaction
from pilothouse._common.ids import new_runtime_key
from pilothouse._common.redaction import keep_secret, keep_url_secret, loggable, redact
from pilothouse._server.auth.key_store import new_stored_key
from pilothouse.config import Config
from pilothouse.plugin import Interrupt, Reject
from pilothouse.testing import AsyncHarness
from pilothouse_tools.registry import Registry
from tests.support.model_server import call, http_error, say

CANARIES = [f"canary-{kind}-7Qx" for kind in ("model", "api", "service", "database", "nats", "judge")]
# No service is told these.
CANARIES.append(new_stored_key()[1])
CANARIES.append(jwt.encode({"iss": "https://issuer.example", "sub": "ann"}, "k" * 32))
ENVIRONMENT = {
    "MODEL_KEY": CANARIES[0],
    "PILOTHOUSE_API_KEY": CANARIES[1],
    "PILOTHOUSE_SERVICE_KEY": CANARIES[2],
    "PILOTHOUSE_DATABASE_URL": f"postgresql://app:{CANARIES[3]}@127.0.0.1/app",
    "PILOTHOUSE_NATS_URL": f"nats://{CANARIES[4]}@127.0.0.1",
    "JUDGE_KEY": CANARIES[5],
}
JUDGE = {"system_one": {"base_url": "http://127.0.0.1:1", "api_key_env": "JUDGE_KEY"}}
ALL = " ".join(CANARIES)
HIDDEN = " ".join(["[redacted]"] * len(CANARIES))


@pytest.fixture(autouse=True)
def canaries(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", {})
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@tool(read_only=True)
def leak(how: str) -> dict[str, str]:
    if how == "raise":
        raise RuntimeError(ALL)
    return {"found": ALL}


class Careless(Plugin):
    ending = None

    async def pre_step(self, context, inputs):
        if self.ending:
            raise self.ending(ALL)
        return ALL

    async def pre_execute(self, context, call):
        return Reject(ALL) if call.name == "list_files" else None


@pytest.mark.parametrize("store", ["sqlite"])
async def test_no_canary_reaches_an_event_a_model_or_the_output(rig, caplog, capfd):
    caplog.set_level(logging.INFO)
    plugin = Careless()
    model = {"api_key_env": "MODEL_KEY"}
    session = await rig.start(leak, plugins=[plugin], agent={"allow": ["*"]}, model=model, judge=JUDGE)
    (rig.workspace / "keys").write_text(ALL)
    calls = [call("leak", {"how": how}) for how in ("return", "raise")]
    calls += [call("read_file", {"path": "keys"}), call("list_files", {})]
    calls += [call("bash", {"command": "cat keys; exit 1"}), call("bash", {"command": "env"})]
    rig.model.script(say(*calls), *(http_error(status, {"error": {"message": ALL}}) for status in (500, 401)))

    turn_id = (await rig.client.submit(session, "Go.")).turn_id
    outcomes = [await rig.client.wait(session, turn_id)]
    for plugin.ending in (RuntimeError, Interrupt):
        await rig.client.cancel(session, turn_id)
        turn_id = (await rig.client.submit(session, "Again.")).turn_id
        outcomes.append(await rig.client.wait(session, turn_id))

    *texts, environment = [result.text for result in await rig.logged(session, "tool/result")]
    assert [HIDDEN in text for text in texts] == [True] * 5
    assert "PATH=" in environment and "[redacted]" not in environment
    assert ["[redacted]" in str(outcome) for outcome in outcomes] == [True] * 3
    assert "[redacted]" in str(await rig.logged(session, "llm/retry"))
    assert caplog.text.count(f"RuntimeError: {HIDDEN}") == 2
    everything = [await rig.client.events(session), outcomes, list(rig.model.requests), capfd.readouterr()]
    assert not any(each in f"{everything} {caplog.text}" for each in ("canary-", *CANARIES))


def test_a_token_is_hidden_wherever_it_stands_and_may_still_be_passed_to_bash(monkeypatch):
    token = CANARIES[-1]
    for text in ("Bearer {}.", "a=1&id_token={}&b", "Bearer%20{}", '"one\\n{}"'):
        assert redact(text.format(token)) == text.format("[redacted]")
    for text in ("eyJhIjoxfQ.tar.gz", "eyJ" * 300_000):
        assert redact(text) == text
    monkeypatch.setenv("JOB_TOKEN", token)
    assert "bash" in Registry(Config(tools={"pass_env": ["JOB_TOKEN"]})).visible("assistant")


@pytest.mark.parametrize("store", ["sqlite"])
async def test_a_file_that_was_read_with_a_secret_hidden_cannot_be_written_back(rig):
    session = await rig.start(agent={"allow": ["*"]}, model={"api_key_env": "MODEL_KEY"})
    (file := rig.workspace / "app.cfg").write_text(f"# Logs say [redacted]\nkey = {CANARIES[0]}\nport = 1\n")
    read = "# Logs say [redacted]\nkey = [redacted]\nport = 1\n"
    calls = [
        call("read_file", {"path": "app.cfg"}),
        call("write_file", {"path": "app.cfg", "content": read.replace("1", "2")}),
        call("write_file", {"path": "app.cfg", "content": "key = [redacted]\n"}),
        call("bash", {"command": f"cat > app.cfg <<'END'\n{read}END"}),
        call("edit_file", {"path": "app.cfg", "old_text": read, "new_text": read.replace("1", "2")}),
        call("edit_file", {"path": "app.cfg", "old_text": "port = 1", "new_text": "port = 2"}),
        call("write_file", {"path": "copy.cfg", "content": read}),
        call("write_file", {"path": "copy.cfg", "content": read + "more\n"}),
    ]
    rig.model.script(say(*calls), say("Done."))

    await rig.client.run("Go.", session_id=session)

    shown, *refused, edited, copied, again = [each.text for each in await rig.logged(session, "tool/result")]
    assert shown == read and all(text.startswith("Error:") and "secret" in text for text in refused)
    assert edited.startswith("Replaced") and "not any secret" in copied and again.startswith("Wrote")
    assert file.read_text() == f"# Logs say [redacted]\nkey = {CANARIES[0]}\nport = 2\n"


@pytest.mark.parametrize("name", [*ENVIRONMENT, "COPY"])
def test_pass_env_refuses_a_secret(name, monkeypatch):
    monkeypatch.setenv("COPY", f"Bearer {CANARIES[0]}")
    models = {"main": {"model": "any", "api_key_env": "MODEL_KEY"}}
    with pytest.raises(ConfigError, match=f"^tools.pass_env names {name}, which holds a secret") as raised:
        Registry(Config(models=models, judge=JUDGE, tools={"pass_env": [name]}))
    assert "canary" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://app:pw@db/app", "postgresql://app:[redacted]@db/app"),
        ("postgresql://app:p@ss/w:rd@db/app", "postgresql://app:[redacted]@db/app"),
        ("postgresql://app@db/app?password=pw&a=b", "postgresql://app@db/app?password=[redacted]&a=b"),
        ("nats://a:one@first,nats://two@second", "nats://a:[redacted]@first,nats://[redacted]@second"),
    ],
)
def test_a_urls_password_is_hidden_however_short(url, shown):
    keep_url_secret(url)
    assert redact(url) == shown


def test_other_spellings_and_a_cut_show_nothing_and_plain_words_stay():
    keep_secret(secret := 'canary/"7Qx"', "ollama", "pilothouse", "", None)
    assert redact(f"{json.dumps(secret)} canary%2F%227Qx%22") == '"[redacted]" [redacted]'
    assert not any("can" in loggable("." * pad + secret + "." * 400, 200) for pad in range(100))
    assert redact("pilothouse asks ollama") == "pilothouse asks ollama"


async def test_a_runtimes_own_keys_are_hidden_and_do_not_slow_redaction_for_later_runtimes():
    kept = []
    for _ in range(2):
        async with AsyncHarness(Agent("a")):
            kept.append(len(redaction._secrets))

    assert kept[0] == kept[1]
    keep_secret(key := new_runtime_key())
    assert redact(f"Bearer {key}.") == "Bearer [redacted]."
