"""How agents that are declared in Python become part of a config."""

import sys

import pytest
from pydantic import BaseModel

from pilothouse import Agent, AgentConfig, Config, ConfigError, ModelConfig, Plugin, Provider, tool
from pilothouse._launcher.discovery import resolve_config
from pilothouse._launcher.support.actions import ACTION_SPACE
from pilothouse.config import find_config, load_config
from tests.support.servers import free_port


class Reply(BaseModel):
    text: str


def refund(cents: int) -> str:
    """Refunds."""
    return "refunded"


def look_up() -> str:
    """Looks up."""
    return "found"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for vendor in ("OPENAI", "ANTHROPIC", "AZURE_OPENAI"):
        for part in ("API_KEY", "BASE_URL", "ENDPOINT", "MODEL"):
            monkeypatch.delenv(f"{vendor}_{part}", raising=False)
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{free_port()}")
    yield tmp_path
    sys.modules.pop("declared_app", None)


def configured(folder, text, *agents):
    (folder / "pilothouse.toml").write_text(text)
    return find_config(None, agents)


def own_tools(agent):
    return [each.name for each in agent.code.tools]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"aprovals": "background"}, "unknown key aprovals; did you mean approvals?"),
        ({"system_prompt": "x"}, "did you mean instructions?"),
        ({"approvals": "later"}, "approvals is not valid; it should be 'hold' or 'background'"),
        ({"budget": {"turn": {"token": 5}}}, "unknown key budget.turn.token; did you mean tokens?"),
        ({"budget": 5}, "budget must be a dict"),
        ({"tools": refund}, "write tools=[...]"),
        ({"tools": "bash"}, "write tools=[...]"),
        ({"tools": [5]}, "tools has 5, which is not a tool"),
        ({"tools": [Agent("b")]}, "put it in subagents"),
        ({"tools": [refund, tool(look_up, name="refund")]}, "two of its tools are called refund"),
        ({"tools": [lambda x: x]}, "parameter x has no type"),
        ({"model": 5}, "model is of the type int"),
        ({"model": Provider}, "pass an instance"),
        ({"instructions": None, "validate": 5}, "validate is 5, not a function"),
        ({"instructions": lambda a, b: ""}, "instructions takes (a, b)"),
        ({"validate": lambda: None}, "validate takes ()"),
        ({"validate": lambda context: None}, "validate takes (context)"),
        ({"output_type": {"type": "object"}}, "give a JSON Schema as answer_schema"),
        ({"output_type": [Reply]}, "list[Order]"),
        ({"output_type": Plugin}, "output_type cannot be read from JSON"),
        ({"output_type": Reply, "answer_schema": {}}, "both output_type and answer_schema"),
        ({"answer_schema": Reply}, "give a type as output_type"),
        ({"plugins": [Plugin]}, "give an instance"),
        ({"subagents": [5]}, "in subagents, 5 is not an agent"),
    ],
)
def test_a_mistake_is_named_where_the_agent_is_made(keys, said):
    with pytest.raises(ConfigError) as raised:
        Agent("desk", **keys)

    assert str(raised.value).startswith("agent desk: ") and said in str(raised.value)


@pytest.mark.parametrize(
    ("agents", "said"),
    [
        (Agent("a"), "write agents=[...]"),
        ([refund], "is not an agent"),
        ([Agent("a"), Agent("a")], "two agents are called a"),
        ([Agent("a", subagents=[Agent("b")]), Agent("b")], "two agents are called b, and a calls one"),
        ([Agent("a", subagents=["b"])], "names 'b', which is not an agent"),
        ([Agent("a", model="gpt-6-luna")], "put its vendor first (openai:"),
        ([Agent("a", model="azure:mine")], "set AZURE_OPENAI_ENDPOINT"),
        ([Agent("a", tools=[tool(refund, name="delegate")], subagents=["a"])], "needs the name delegate"),
        ([Agent("a", decision=ACTION_SPACE, validate=len)], "validate has no effect"),
        ([Agent("a", decision=ACTION_SPACE, instructions=lambda: "")], "instructions has no effect"),
    ],
)
def test_a_mistake_between_agents_is_named_at_the_start(agents, said):
    with pytest.raises(ConfigError) as raised:
        find_config(None, agents)

    assert said in str(raised.value)


def test_the_first_agent_passed_is_the_default_and_a_mapping_names_it(folder):
    helper = Agent("helper")
    boss = Agent("boss", subagents=[helper])

    assert list(find_config(None, [boss]).agents) == ["boss", "helper"]
    renamed = find_config(None, {"support": boss, "clerk": helper})
    assert (list(renamed.agents), renamed.agents["support"].subagents) == (["support", "clerk"], ["clerk"])
    beside = configured(folder, '[agents.old]\nsubagents = ["helper"]\n', boss)
    assert (list(beside.agents), beside.path) == (["boss", "old", "helper"], folder / "pilothouse.toml")


def test_keys_of_the_config_replace_the_agents_but_add_to_its_safeguards(folder):
    agent = Agent(
        "desk",
        instructions=lambda: "From code.",
        tools=[refund, look_up, "bash"],
        allow=[refund],
        deny=["bash"],
        max_steps=7,
        budget={"turn": {"steps": 5, "tokens": 100}, "session": {"steps": 50}},
    )
    table = 'instructions = "From the file."\nallow = []\ndeny = ["refund"]\ntools = ["refund", "read_file"]'

    desk = configured(folder, f"[agents.desk]\n{table}\nbudget.turn.steps = 9", agent).agents["desk"]

    assert (desk.instructions, desk.code.instructions) == ("From the file.", None)
    assert (desk.allow, desk.deny, desk.max_steps) == ([], ["bash", "refund"], 7)
    assert (own_tools(desk), desk.tools) == (["refund"], ["read_file"])
    assert (desk.budget.turn.steps, desk.budget.turn.tokens, desk.budget.session.steps) == (9, 100, 50)


def test_a_config_names_an_agent_and_one_that_is_passed_stands_in_for_it(folder):
    (folder / "declared_app.py").write_text(
        "from pilothouse import Agent\nagent = Agent('mine', max_steps=3, deny=['bash'])\nother = 5\n"
    )
    text = '[agents.support]\npython = "declared_app.py:agent"\ndeny = ["write_file"]\n'

    passed = configured(folder, text, Agent("support", max_steps=4)).agents["support"]
    assert (passed.max_steps, passed.deny, "declared_app" in sys.modules) == (4, ["write_file"], False)

    loaded = load_config("pilothouse.toml")
    [(name, named)] = loaded.agents.items()
    assert (name, named.max_steps, named.deny) == ("support", 3, ["bash", "write_file"])
    assert named.imports == ["declared_app.py:agent"]
    assert find_config(loaded, [Agent("support")]).agents["support"].deny == ["write_file"]
    assert find_config(loaded, [Agent("new")]).agents["support"].deny == ["bash", "write_file"]
    assert Config(agents={"a": AgentConfig(python="declared_app:agent")}).agents["a"].max_steps == 3
    for target, said in {
        "declared_app.py": "name a module and a variable",
        "declared_app.py:agnt": "has no agnt",
        "declared_app.py:other": "5 is not an agent",
        "absent.py:agent": "there is no file",
    }.items():
        with pytest.raises(ConfigError, match=f"agents.a.python.*{said}"):
            configured(folder, f'[agents.a]\npython = "{target}"')


def test_a_schema_in_the_config_cannot_replace_an_output_type(folder):
    with pytest.raises(ConfigError, match="answer_schema clashes with the agent's output_type"):
        configured(folder, "[agents.a]\nanswer_schema = {}", Agent("a", output_type=Reply))


def test_a_tool_that_the_config_lists_as_remote_is_left_to_a_worker(folder):
    config = configured(folder, '[tools]\nremote = ["refund"]', Agent("a", tools=[refund, look_up]))

    assert (own_tools(config.agents["a"]), config.agents["a"].tools) == (["look_up"], ["refund"])


@pytest.mark.parametrize(
    ("name", "variables", "expected"),
    [
        ("openai:gpt-6", {}, ("openai-responses", "https://api.openai.com/v1", "gpt-6", "OPENAI_API_KEY")),
        ("openai:q", {"OPENAI_BASE_URL": "http://gateway/v1"}, ("openai", "http://gateway/v1", "q", None)),
        ("anthropic:c", {}, ("anthropic", "https://api.anthropic.com/v1", "c", "ANTHROPIC_API_KEY")),
        ("ollama:qwen3:8b", {"OLLAMA_HOST": "box"}, ("openai", "http://box:11434/v1", "qwen3:8b", None)),
    ],
)
def test_a_model_is_named_with_its_vendor(name, variables, expected, monkeypatch, folder):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)

    model = find_config(None, [Agent("a", model=name)]).models[name]

    assert (model.protocol, model.base_url, model.model, model.api_key_env) == expected
    assert configured(folder, f'[agents.a]\nmodel = "{name}"').models == {name: model}


def test_two_models_with_one_name_stay_apart(folder):
    here, there = (ModelConfig(model="q", base_url=f"http://{host}") for host in ("here", "there"))
    agents = [Agent("a", model=here), Agent("b", model=there), Agent("c", model=here)]

    config = configured(folder, '[models.q]\nmodel = "configured"', *agents)

    assert [config.models[agent.model] for agent in config.agents.values()] == [here, there, here]
    assert config.models["q"].model == "configured"


async def test_an_agent_with_no_model_takes_another_agents_only_when_none_is_found(model, monkeypatch):
    config = find_config(None, [Agent("a", model="anthropic:c"), Agent("b")])

    async def default(providers):
        return next(iter((await resolve_config(config, providers, may_fall_back=False)).config.models))

    assert await default({}) == "anthropic:c"
    assert await default({"given": Provider(ModelConfig(model="x"))}) == "given"
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    assert await default({}) == "main"


def test_a_model_is_not_taken_for_the_name():
    with pytest.raises(ConfigError, match="model='openai:gpt-6-luna'"):
        Agent("openai:gpt-6-luna")
