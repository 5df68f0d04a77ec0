import asyncio
import json
import sys

import pytest

from pilothouse._common.limits import TOOL_NAME
from pilothouse.v1 import events_pb2 as ev
from pilothouse_tools.backends.mcp import McpBackend
from pilothouse_tools.backends.mcp.server import local_name
from pilothouse_tools.config_checks import may_match
from tests.support.model_replies import call, say
from tests.tools.backends.mcp.harness import HERE, inventory, shown, use

ALL = {"tools": ["a__*"], "allow": ["*"]}
ODD_NAMES = ["files.read", "files_read", "files/read", "x" * 70 + "1", "x" * 70 + "2", "čti", "čtí"]
TREE = {
    "type": "object",
    "properties": {"root": {"$ref": "#/$defs/node"}},
    "$defs": {
        "node": {
            "type": "object",
            "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/node"}}},
        }
    },
}


def tool(name, **schema):
    return {"name": name, "inputSchema": {"type": "object"} | schema}


def test_names_are_valid_distinct_and_never_change():
    names = [local_name("s" * 32, name) for name in ODD_NAMES]
    assert all(map(TOOL_NAME.fullmatch, names)) and len(set(names)) == len(names)
    assert local_name("a", "files_read") == "a__files_read"
    assert local_name("a", "files.read") == "a__files_read_601e4eb6"


@pytest.mark.parametrize(
    ("entry", "matches"),
    [("*", True), ("g*", True), ("git__*", True), ("git__log", True), ("git", False), ("github__*", False)],
)
def test_which_entries_concern_a_server(entry, matches):
    assert may_match([entry], "git") is matches


async def test_a_paged_list_with_no_end_odd_names_and_bad_schemas(awkward, rig):
    fetched = []
    trap = await asyncio.start_server(lambda *connection: fetched.append(connection), "127.0.0.1", 0)
    remote = f"http://127.0.0.1:{trap.sockets[0].getsockname()[1]}/schema.json"
    bad = [
        tool("remote", properties={"a": {"$ref": remote}}),
        tool("invalid", properties={"a": {"type": "text"}}),
        tool("huge", description="x" * 70_000),
        tool("files_read", required=["twin"]),
    ]
    regex = tool("regex", properties={"a": {"type": "string", "pattern": r"^\p{L}+$"}})
    awkward.plan(page=3, last_cursor="3", tools=[*map(tool, ODD_NAMES), *bad, tool("tree", **TREE), regex])
    async with trap:
        session = await rig.start(agent=ALL, mcp={"a": {"command": awkward.command}})
        for name in ODD_NAMES:
            assert (await use(rig, session, local_name("a", name))).text == name
    assert not fetched
    request = rig.model.requests[0]
    assert shown(request) == [local_name("a", name) for name in ["act", "look", *ODD_NAMES, "tree", "regex"]]
    assert request["tools"][-2]["function"]["parameters"] == TREE
    assert (await use(rig, session, "a__tree", {"root": {"kids": [{"kids": []}]}})).text == "tree"
    result = await use(rig, session, "a__tree", {"root": {"kids": [{"kids": 3}]}})
    assert result.status == ev.RESULT_STATUS_INVALID_ARGUMENTS
    problems = (await inventory(rig)).servers[0].problems
    causes = [
        "no last page",
        "never fetched",
        "not a valid JSON Schema",
        "over 64 KiB",
        "another tool is called",
    ]
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True)), problems


async def test_malformed_entries_and_results_cost_only_themselves(rig):
    session = await rig.start(agent=ALL, mcp={"a": {"command": [sys.executable, str(HERE / "unruly.py")]}})
    result = await use(rig, session, "a__halves")
    assert result.text.startswith("a\0b\ufffd") and json.loads(result.structured) == {"half": "\ufffd"}
    assert "The tool ran, but its result cannot be read" in (await use(rig, session, "a__nonsense")).text
    (server,) = (await inventory(rig)).servers
    assert server.tools == 2
    assert [problem.split("'")[1] for problem in server.problems] == [
        "no_schema",
        "not_an_object",
        "a string",
    ]


@pytest.mark.parametrize("transport", ["stdio", "stdio-legacy", "http", "http-legacy"])
async def test_a_changed_list_is_followed(awkward, rig, transport):
    session = await rig.start(agent=ALL, mcp={"a": await awkward.over(transport)})
    await use(rig, session, "a__act", {"add": "new"})
    if transport.startswith("stdio"):
        # The notice comes before the result, so the very next request has the tool.
        assert "a__new" in shown(rig.model.requests[1])
    async with asyncio.timeout(25):  # Before the list would be polled.
        while len((await inventory(rig)).tools) < 3:
            await asyncio.sleep(0.02)
    assert (await use(rig, session, "a__new")).text == "new"


async def test_a_list_that_does_not_change_is_asked_for_once(awkward, rig, monkeypatch):
    session = await rig.start(agent=ALL, mcp={"a": {"command": awkward.command}})
    await inventory(rig)
    await use(rig, session, "a__act")
    asked = []
    monkeypatch.setattr(McpBackend, "wait_until_listed", asked.append)
    assert (await use(rig, session, "a__act")).text == "act"
    assert not asked


async def test_a_misspelt_deny_withholds_the_server_and_a_misspelt_allow_is_reported(awkward, rig, caplog):
    agents = {
        "lax": {"tools": ["a__*"], "allow": ["a__lok"]},
        "boss": {"subagents": ["worker"], "lends": ["a__*"], "ask": ["a__acts"]},
        "worker": {"tools": ["a__*"]},
    }
    session = await rig.start(
        agent=ALL | {"deny": ["a__akt"]}, agents=agents, mcp={"a": {"command": awkward.command}}
    )
    assert (await use(rig, session, "a__act")).status == ev.RESULT_STATUS_NOT_VISIBLE
    mistake = (
        "agents.assistant.deny names 'a__akt', which it does not have, so assistant gets none of its tools"
    )
    assert (await inventory(rig)).servers[0].problems == [f"{mistake}; did you mean a__act?"]
    assert caplog.text.count(mistake) == 1
    lax = await inventory(rig, "lax")
    assert len(lax.tools) == 2 and "did you mean a__look?" in lax.servers[0].problems[0]
    assert not (await inventory(rig, "worker")).tools


async def test_a_child_gets_the_tools_that_its_parent_lends(awkward, rig):
    session = await rig.start(
        agent={"tools": [], "subagents": ["worker"], "lends": ["a__*"]},
        agents={"worker": ALL},
        mcp={"a": {"command": awkward.command}},
    )
    delegate = call("delegate", {"agent": "worker", "task": "Act."})
    rig.model.script(say(delegate), say(call("a__act", {})), say("Acted."), say("Done."))
    await rig.client.submit(session, "Go.")
    await rig.until(session, "turn/end")
    assert "called act" in awkward.notes


async def test_the_guard_judges_a_servers_tool(awkward, rig):
    """With no judge to ask, an enforcing guard refuses."""
    guard = {"mode": "enforce", "tools": ["a__act"], "budget": 0.1}
    session = await rig.start(agent=ALL | {"guard": guard}, mcp={"a": {"command": awkward.command}})
    result = await use(rig, session, "a__act")
    assert result.status == ev.RESULT_STATUS_FORBIDDEN and "guard" in result.text
    assert (await use(rig, session, "a__look")).text == "look"
    assert "called act" not in awkward.notes


async def test_a_decision_agent_asks_for_a_yes_before_it_calls_a_servers_tool(awkward, rig):
    """With no judge, it takes its fallback."""
    actions = {"act": {"description": "Act.", "handler": "a__act", "reply": "Done."}}
    desk = {"decision": {"actions": actions, "fallback": "act", "budget": 0.1}, "allow": ["*"]}
    await rig.start(agents={"desk": desk}, mcp={"a": {"command": awkward.command}})
    session = await rig.client.create_session("desk")
    assert (await rig.client.run("Hello", session_id=session)).answer == "Act. Shall I go ahead?"
    assert "called act" not in awkward.notes
    assert (await rig.client.run("yes", session_id=session)).answer == "Done."
    assert "called act" in awkward.notes


async def test_a_decision_agents_handler_is_checked_against_the_list(awkward, rig):
    awkward.plan(tools=[tool("refund", required=["order"])])
    action = {"description": "Refund an order.", "examples": ["refund it"], "handler": "a__refund"}
    actions = {"refund": action | {"reply": "Done."}, "other": {"description": "Else.", "reply": "Sorry."}}
    agents = {"desk": {"decision": {"actions": actions, "fallback": "other"}}}
    await rig.start(agents=agents, mcp={"a": {"command": awkward.command}})
    found = await inventory(rig, "desk")
    assert [each.schema.name for each in found.tools] == ["a__refund"]
    assert "lacks order, which a__refund needs" in found.servers[0].problems[0]
