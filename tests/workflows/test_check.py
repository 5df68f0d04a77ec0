"""`pilothouse check` with workflows and hosted agents, as a program passes them to `embedded`."""

import sys

import pytest

from pilothouse import AsyncClient, ConfigError
from pilothouse._common.data_folder import DataFolder
from pilothouse._launcher.deploy_check import check_deploy, load_program
from pilothouse._launcher.stores import find_store
from pilothouse.types import TurnStatus
from tests.support.model_server import call, say

PAY = """
from pilothouse import tool, workflow

paid = []

@tool
def transfer(total: int, to: str) -> None:
    paid.append(total)

@workflow(tools=[transfer], allow=[transfer])
async def pay(flow, text):
    await flow.call(transfer, {total}, repr([flow.user, flow.metadata["bank"], flow.uuid(), flow.now()]))
    await flow.wait_for_input("Arrived?")
    return {answer!r}
"""

AS_MODEL = """
from pilothouse import Agent, ModelConfig

model = ModelConfig(base_url="{url}", model="scripted")
pay = Agent("pay", model=model, tools=[transfer], approvals="{approvals}")
"""

DESK = """
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import pilothouse

model = OpenAIChatModel("desk-model", provider=OpenAIProvider(base_url="{url}", api_key="unused"))
agent = Agent(model, {arguments})

@agent.tool_plain(requires_approval=True)
def {tool}(euros: int) -> str:
    return "Paid."

{more}
"""


@pytest.fixture
def app(tmp_path, monkeypatch):
    """Writes the program, and loads it as `check --python` does."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(source, *options):
        sys.modules.pop("checked_app", None)
        (tmp_path / "checked_app.py").write_text(source)
        return load_program(None, options or ["checked_app.py"])

    yield load
    sys.modules.pop("checked_app", None)


async def causes(folder, config, tools):
    store = find_store(config, DataFolder(folder / "data"), None, for_sessions=True)
    report = await check_deploy(config, store, folder, tools)
    assert report.checked == 1
    return [each.cause for each in report.broken]


async def test_it_names_the_turn_that_a_changed_workflow_would_fail_and_makes_no_call(app, tmp_path):
    app(PAY.format(total=5, answer="Old."))
    pay = sys.modules["checked_app"].pay
    async with AsyncClient.embedded(agents=[pay], data_dir=tmp_path / "data") as client:
        session_id = await client.create_session(user="ann", metadata={"bank": "N1"})
        assert (await client.run("Go.", session_id=session_id)).status == TurnStatus.SUSPENDED

    assert await causes(tmp_path, *app(PAY.format(total=5, answer="New."))) == []
    assert sys.modules["checked_app"].paid == []
    [cause] = await causes(tmp_path, *app(PAY.format(total=6, answer="Old.")))
    assert 'the log has transfer({"total":5,' in cause and 'asks for transfer({"total":6,' in cause


@pytest.mark.parametrize("first", ["workflow", "model", "model that parks"])
async def test_it_names_the_turn_that_another_kind_of_agent_would_take_over(app, tmp_path, model, first):
    as_workflow = PAY.format(total=5, answer="Old.")
    as_model = as_workflow + AS_MODEL.format(
        url=model.url, approvals="background" if "parks" in first else "hold"
    )
    old, new = (as_workflow, as_model) if first == "workflow" else (as_model, as_workflow)
    app(old)
    model.script(say(call("transfer", {"total": 5, "to": "Ann"})), say("I have asked."))
    async with AsyncClient.embedded(
        agents=[sys.modules["checked_app"].pay], data_dir=tmp_path / "data"
    ) as client:
        session_id = await client.create_session(metadata={"bank": "N1"})
        await client.run("Go.", session_id=session_id)

    assert await causes(tmp_path, *app(old)) == []
    [cause] = await causes(tmp_path, *app(new))
    assert cause.startswith(f"pay was {'a' if first == 'workflow' else 'not a'} workflow when the turn began")


async def test_it_finds_a_hosted_agent_by_its_own_name_its_variables_or_a_given_one(app, tmp_path, model):
    def desk(*options, arguments="", tool="refund", more=""):
        return app(DESK.format(url=model.url, arguments=arguments, tool=tool, more=more), *options)

    desk()
    model.script(say(call("refund", {"euros": 20})))
    agents = {"billing": sys.modules["checked_app"].agent}
    async with AsyncClient.embedded(agents=agents, data_dir=tmp_path / "data") as client:
        assert (await client.run("Go.")).status == TurnStatus.SUSPENDED

    with_deps = {"arguments": "deps_type=int", "more": "billing = pilothouse.hosted(agent, deps=lambda _: 1)"}
    as_callee = {"arguments": "name='billing'", "more": "lead = pilothouse.Agent('lead', subagents=[agent])"}
    for program in (desk(**with_deps), desk(**as_callee), desk("billing=checked_app.py:agent")):
        assert await causes(tmp_path, *program) == []
    assert await causes(tmp_path, *desk()) == ["the config has no agent billing"]
    [cause] = await causes(tmp_path, *desk(arguments="name='billing'", tool="repay"))
    assert "refund" in cause
    with pytest.raises(ConfigError, match="is not an agent"):
        desk("billing=checked_app.py:pilothouse")
