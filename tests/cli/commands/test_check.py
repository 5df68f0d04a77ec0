"""`pilothouse check`, beside a running deployment."""

import pytest

from pilothouse import tool
from pilothouse._common.identity import Role
from pilothouse.tools import external_tool
from tests.cli.harness import Cli
from tests.support import audit
from tests.support.model_server import Gate, call, say

SHOP = """
from pilothouse import tool

def never(context, arguments):
    raise SystemExit

@tool({options})
def {name}(amount: int{more}) -> str:
    return "Paid."
"""


@pytest.fixture
def check(rig, cli):
    """Checks the rig's store against another config and another shop.py."""

    async def check(*options, name="refund", more="", tool_options="", agents=None, **config):
        (cli.folder / "next").mkdir(exist_ok=True)
        (cli.folder / "next/shop.py").write_text(SHOP.format(name=name, more=more, options=tool_options))
        rig.config_file = cli.folder / "next/pilothouse.toml"
        rig.configure(tools={"python": ["shop.py"]} | config.pop("tools", {}), agents=agents or {}, **config)
        places = ("--config", rig.config_file, "--data-dir", rig.data.path, "--workspace", rig.workspace)
        variables = {"PILOTHOUSE_DATABASE_URL": rig.database_url or "", "PYTHONDONTWRITEBYTECODE": "1"}
        return await cli("check", *places, *options, **variables)

    return check


@pytest.fixture
def cli(tmp_path, model):
    return Cli(tmp_path, model)


@tool
def refund(amount: int) -> str:
    return "Paid."


async def waiting(rig, client, agent="", *more, **options):
    session = await client.create_session(agent)
    rig.model.script(say(call("refund", {"amount": 80})), *more)
    await client.run("Go.", session_id=session, **options)
    return session


def causes(ran):
    assert ran.code == bool(ran.documents[0]["broken"]), ran.err
    return {each["session_id"]: each["cause"] for each in ran.documents[0]["broken"]}


async def test_it_names_each_turn_and_parked_call_that_a_config_would_break(rig, check):
    later = {"later": {"tools": ["*"], "approvals": "background"}}
    same = {"agents": later, "access": {"multi_tenant": True}}
    await rig.start(refund, agents=dict(later), access=same["access"])
    async with rig.connect(rig.ports["session"], await rig.key("acme", Role.USER)) as acme:
        held, parked = await waiting(rig, rig.client), await waiting(rig, acme, "later", say("Asked."))
    logs = audit.stored_logs(rig.database)

    renamed = await check(name="pay", **same)
    assert renamed.code == 1 and "would break 2 of 2 unfinished turns" in renamed.out
    assert held in renamed.out and f"{parked} of tenant acme" in renamed.out
    assert renamed.out.count('aliases=["refund"]') == 2
    aliased = await check(name="pay", tool_options="aliases=['refund'], check=never", **same)
    assert (aliased.code, aliased.out) == (0, "The config is valid, and breaks none of 2 unfinished turns.\n")
    found = causes(await check("--json", more=", reason: str", access=same["access"]))
    assert "reason" in found[held] and "no agent later" in found[parked]
    found = causes(await check("--json", agent={"deny": ["refund"]}, agents=later))
    assert "policy forbids" in found[held] and "tenant acme" in found[parked]
    assert audit.stored_logs(rig.database) == logs


@pytest.mark.parametrize("store", ["sqlite"])
async def test_it_finds_a_lost_model_and_passes_over_what_needs_no_config(rig, check):
    old = {"old": {"base_url": rig.model.url, "model": "old"}}
    await rig.start(refund, models=old, agents={"aged": {"model": "old"}}, agent={"ask": ["sign*"]})
    signing, gate = await rig.client.create_session(), Gate()
    rig.model.script(say(call("sign", {})), say("Well", gate))
    await rig.client.run(
        "Go.", session_id=signing, client_tools=[external_tool("sign", "", {"type": "object"})]
    )
    asking = await rig.client.create_session("aged")
    await rig.client.submit(asking, "Go.")
    await gate.reached.wait()

    ran = await check("--json", agents={"aged": {}}, mcp={"git": {"command": ["never-started"]}})

    assert causes(ran) == {asking: "it is asking the model old, which the config lacks"}
    assert ran.documents[0]["checked"] == 2 and "git" in ran.documents[0]["not_checked"][0]
    gate.open()
    await rig.until(asking, "turn/end")


@pytest.mark.parametrize("store", ["sqlite"])
async def test_it_takes_a_programs_agents_and_a_workers_tools_from_their_module(rig, check, cli):
    await rig.start(refund, agents={"desk": {"tools": ["refund"]}})
    plain, of_program = await waiting(rig, rig.client), await waiting(rig, rig.client, "desk")

    async def with_module(remote, *flags, **shop):
        agent = f"from pilothouse import Agent\ndesk = Agent('desk', tools=[{remote}])\n"
        source = SHOP.format(**{"name": remote, "more": "", "options": ""} | shop)
        (cli.folder / "app.py").write_text(source + agent)
        return await check("--json", *flags, tools={"python": [], "remote": [remote]})

    unseen = await with_module("refund", more=", reason: str")
    assert causes(unseen) == {of_program: "the config has no agent desk"}
    assert "1 call to refund" in unseen.documents[0]["not_checked"][0]
    seen = causes(await with_module("refund", "--python", "app.py", more=", reason: str"))
    assert "reason" in seen[plain] and "reason" in seen[of_program]
    aliased = await with_module("pay", "--python", "app", options="aliases=['refund']")
    assert (causes(aliased), aliased.documents[0]["not_checked"]) == ({}, [])


@pytest.mark.parametrize("store", ["sqlite"])
async def test_it_knows_a_remote_tool_that_an_agent_in_the_config_has(rig, check, cli):
    await rig.start(refund, agents={"desk": {"tools": ["refund"]}})
    session = await waiting(rig, rig.client, "desk")

    async def with_agent(*remote, **shop):
        source = SHOP.format(**{"name": remote[0], "more": "", "options": ""} | shop)
        app = cli.folder / "app.py"
        app.write_text(f"{source}from pilothouse import Agent\ndesk = Agent('desk', tools=[{remote[0]}])\n")
        agents = {"desk": {"python": f"{app}:desk"}}
        return await check("--json", tools={"python": [], "remote": list(remote)}, agents=agents)

    assert "reason" in causes(await with_agent("refund", more=", reason: str"))[session]
    # A rolling deploy lists both names.
    for remote in (["pay"], ["pay", "refund"]):
        aliased = await with_agent(*remote, options="aliases=['refund']")
        assert (causes(aliased), aliased.documents[0]["not_checked"]) == ({}, [])


async def test_with_no_store_it_validates_the_config_and_creates_nothing(cli):
    cli.configure()
    valid = await cli("check")
    assert valid.code == 0 and "holds no sessions yet" in valid.out and not cli.data.path.exists()

    for mistake, shown in (
        ({"deny": ["bahs"]}, "did you mean bash"),
        ({"plugins": ["gone:It"]}, "cannot import"),
    ):
        cli.configure(agent=mistake)
        (await cli("check")).assert_refused(2, shown)
