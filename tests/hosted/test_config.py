"""Naming a hosted agent in a config, and what is refused at the start."""

import subprocess
import sys

import pytest

from pilothouse import Agent, ConfigError, hosted
from pilothouse.config import load_config
from pilothouse.config._hosted import FRAMEWORKS
from pilothouse.testing import AsyncHarness, call
from tests.hosted import shops

APP = """
from tests.hosted.shops import Shop, make_deps, pydantic_ai

shop = Shop()
agent = pydantic_ai(shop, "http://127.0.0.1:1/v1")
"""
TABLE = '[agents.support]\npython = "hosted_app.py:agent"\ndeps = "hosted_app.py:make_deps"\n'


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "hosted_app.py").write_text(APP)

    def write(text):
        (path := tmp_path / "pilothouse.toml").write_text(text)
        return path

    yield write
    sys.modules.pop("hosted_app", None)


async def test_one_table_hosts_it_and_a_test_replaces_its_model(write):
    async with AsyncHarness(write(TABLE), [call("refund", euros=20), "Done."]) as harness:
        assert (await harness.run("Refund me.", user="ann")).answer == "Done."

    assert sys.modules["hosted_app"].shop.refunds == [("ann", 20)]


def test_a_table_with_no_model_adds_to_its_own_and_a_whole_one_stays_apart(write):
    priced = load_config(write(TABLE + "[models.desk-model]\nprice = { input = 1, output = 2 }"))
    apart = load_config(write(TABLE + '[models.desk-model]\nmodel = "desk-model"'))

    assert (priced.models["desk-model"].protocol, priced.models["desk-model"].price.output) == ("hosted", 2)
    assert apart.agents["support"].model == "support/desk-model"
    assert apart.models["desk-model"].protocol == "openai-responses"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (TABLE.partition("deps")[0], "support needs dependencies of the type Deps"),
        (TABLE.replace("make_deps", "shop"), r"agents.support.deps is <.*not a function"),
        (TABLE + 'read_only = ["lokup"]', "read_only names 'lokup'.*use any of: lookup, refund"),
        (TABLE + 'ask = ["refnd"]', "did you mean refund"),
        (TABLE + "[models.desk-modl]\ncontext_window = 9000", "models.desk-modl .*one of: desk-model"),
        (TABLE + "budget.turn.cost = 1", "give models.desk-model a price"),
        (
            TABLE + '[models.desk-model]\nbase_url = "http://a.test"',
            "base_url has no effect on a hosted agent's",
        ),
        ('[agents.support]\nread_only = ["a"]', "read_only has no effect on a model agent"),
        (TABLE.replace(":agent", ":shop"), "is not an agent"),
    ],
)
async def test_a_mistake_stops_the_start_and_is_named(write, text, said):
    with pytest.raises(ConfigError, match=said):
        async with AsyncHarness(write(text), own_models=True):
            pass


async def test_one_agent_may_be_listed_and_called_by_several_others():
    from pydantic_ai import Agent as Theirs

    desk, namesake = (Theirs("test", name="desk") for _ in range(2))
    callers = [Agent(name, subagents=[desk]) for name in ("sales", "billing")]

    replies = [call("delegate", agent="desk", task="Help."), "Helped.", "Done."]
    async with AsyncHarness([*callers, desk], replies) as harness:
        assert (await harness.run("Go.", agent="billing")).answer == "Done."
    with pytest.raises(ConfigError, match="two agents are called desk"):
        async with AsyncHarness([*callers, namesake]):
            pass


@pytest.mark.parametrize(("module", "extra"), [("agents", "openai-agents"), ("langchain", "langchain")])
def test_a_framework_that_is_not_installed_names_its_extra(write, tmp_path, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "hosted_app.py").write_text(f"import {module}")

    with pytest.raises(ConfigError, match=f"with the extra {extra}$"):
        load_config(write(TABLE))


def test_a_framework_that_cannot_be_hosted_as_installed_names_its_extra(monkeypatch):
    agent = shops.pydantic_ai(shops.Shop(), "http://127.0.0.1:1/v1")
    monkeypatch.setitem(
        FRAMEWORKS, "pydantic_ai", FRAMEWORKS["pydantic_ai"]._replace(adapter="no_such:Agent")
    )

    with pytest.raises(ConfigError, match="with the extra pydantic-ai"):
        hosted(agent)


@pytest.mark.slow
def test_no_framework_is_imported_unless_an_agent_uses_it():
    program = """
import sys
from pilothouse import Agent
from pilothouse.testing import Harness
with Harness(Agent("plain"), ["Hello."]) as harness:
    harness.run("Hi.")
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert "pilothouse_runner" in loaded
    assert not {"pydantic_ai", "agents", "openai", "langchain", "langchain_core", "langgraph"} & set(loaded)


async def test_its_module_may_run_a_coroutine_as_it_is_imported(write, tmp_path):
    (tmp_path / "hosted_app.py").write_text(
        f"import asyncio\n{APP}\nlisted = asyncio.run(asyncio.sleep(0, 'tools'))"
    )
    load_config(write(TABLE))
    assert sys.modules["hosted_app"].listed == "tools"
