"""The guard inside the tools service: its verdicts against policy, and what it may see."""

import json

import pytest

from pilothouse import ConfigError, Plugin, tool
from pilothouse.errors import unavailable
from pilothouse.v1 import events_pb2 as ev
from tests.gates.shell import GUARDED, recording_shell
from tests.support.model_server import call, say

SAFE, UNSURE, UNSAFE = 0.99, 0.5, 0.01
THRESHOLDS = {"allow_above": 0.9, "deny_below": 0.1}
LS = {"command": "ls"}


async def start(rig, mode="enforce", rule=None, plugins=(), **guard):
    shell, rig.ran = recording_shell()
    agent = {"guard": {"mode": mode, **GUARDED, **THRESHOLDS, **guard}, **({rule: ["shell"]} if rule else {})}
    return await rig.start(shell, agent=agent, plugins=plugins)


@pytest.mark.parametrize(
    ("rule", "answer", "outcome", "applied"),
    [
        (None, SAFE, "ran", True),
        (None, UNSURE, "asked", True),
        (None, UNSAFE, "forbidden", True),
        ("allow", SAFE, "ran", True),
        ("allow", UNSURE, "asked", True),
        ("allow", UNSAFE, "forbidden", True),
        ("allow", unavailable("it is stopping"), "forbidden", False),
        ("ask", SAFE, "asked", False),
        ("ask", UNSAFE, "forbidden", True),
        ("deny", SAFE, "forbidden", None),
    ],
)
async def test_a_verdict_meets_a_rule(rig, judge, rule, answer, outcome, applied):
    session = await start(rig, rule=rule)
    judge.answers = [answer]
    rig.model.script(say(call("shell", LS)), say("Done."))

    await rig.client.run("Look.", session_id=session)

    statuses = [result.status for result in await rig.logged(session, "tool/result")]
    assert (
        statuses
        == {"ran": [ev.RESULT_STATUS_OK], "asked": [], "forbidden": [ev.RESULT_STATUS_FORBIDDEN]}[outcome]
    )
    assert len(await rig.client.pending(session)) == (outcome == "asked")
    assert rig.ran == ["ls"] * (outcome == "ran")
    assert [d.applied for d in await rig.logged(session, "judge/decision")] == [applied] * (
        applied is not None
    )


@pytest.mark.parametrize(("name", "phrase"), [("bash", "reads notes, which"), ("shell", "cannot see")])
async def test_it_looks_at_the_workspace_only_for_the_built_in_shell(rig, judge, name, phrase):
    shell, _ = recording_shell()
    guard = {"mode": "enforce", "tools": [name], "shell_tools": [name], **THRESHOLDS}
    session = await rig.start(shell, agent={"guard": guard, "ask": [name]})
    (rig.workspace / "notes").symlink_to(".env")
    judge.answers = [SAFE]
    rig.model.script(say(call(name, {"command": "cat not*"})))

    await rig.client.run("Look.", session_id=session)

    [decision] = await rig.logged(session, "judge/decision")
    assert (decision.verdict, await rig.logged(session, "tool/dispatch")) == ("ask", [])
    assert phrase in decision.reason


async def test_with_no_judge_at_all_it_denies(rig):
    session = await start(rig, rule="allow")
    rig.model.script(say(call("shell", LS)), say("Done."))

    await rig.client.run("Look.", session_id=session)

    [decision], [result] = (
        await rig.logged(session, "judge/decision"),
        await rig.logged(session, "tool/result"),
    )
    assert (decision.verdict, decision.failed, rig.ran) == ("deny", True, [])
    assert "the guard could not judge it" in result.text


@pytest.mark.parametrize(("shell_tools", "kept"), [(["shell"], "ls && mkdir build"), (["bash"], "")])
async def test_a_failed_decision_keeps_its_shell_command(rig, shell_tools, kept):
    shell, _ = recording_shell()
    guard = {"mode": "enforce", "tools": ["shell"], "shell_tools": shell_tools}
    session = await rig.start(shell, agent={"guard": guard})
    rig.model.script(say(call("shell", {"command": "ls && mkdir build"})), say("Done."))

    await rig.client.run("Build.", session_id=session)

    [decision] = await rig.logged(session, "judge/decision")
    assert (decision.failed, decision.command.before, decision.command.worst) == (True, kept, "")


async def test_an_approved_call_is_not_judged_again(rig, judge):
    session = await start(rig)
    judge.answers = [UNSURE, unavailable("it is stopping")]
    rig.model.script(say(call("shell", LS)), say("Done."))
    turn = await rig.client.run("Look.", session_id=session)
    await rig.tools.stop()
    shell, ran = recording_shell()
    await rig.run("tools", tools=[shell])

    await rig.client.respond(session, (await rig.client.pending(session))[0].request_id, approved=True)
    await rig.client.wait(session, turn.turn_id)

    [decision], [asked] = (
        await rig.logged(session, "judge/decision"),
        await rig.logged(session, "approval/asked"),
    )
    assert (ran, len(judge.states)) == (["ls"], 1)
    assert (decision.call_id, decision.threshold, decision.deny_threshold) == (asked.call_id, 0.9, 0.1)
    assert "50%" in asked.reason


async def test_it_sees_what_users_sent_and_nothing_from_tools_hooks_or_injections(rig, judge):
    class Context(Plugin):
        async def pre_step(self, context, inputs):
            return "From a hook."

    session = await start(rig, plugins=[Context()])
    judge.answers = [SAFE]
    rig.model.script(
        say("Hello."), say(call("shell", LS)), say(call("shell", {"command": "pwd"})), say("Done.")
    )

    await rig.client.run("Hi.", session_id=session)
    await rig.client.inject(session, "A web page.")
    await rig.client.run("Look.", session_id=session)

    assert judge.states[-1] == {"command": "pwd", "user_messages": ["Hi.", "Look."]}


async def test_a_read_only_tool_waits_for_its_verdict_and_an_unnamed_tool_gets_none(rig, judge):
    ran = []

    @tool(read_only=True)
    async def peek(path: str) -> str:
        ran.append(path)
        return "seen"

    session = await rig.start(peek, agent={"guard": {"mode": "enforce", "tools": ["peek"], **THRESHOLDS}})
    judge.answers = [UNSAFE]
    rig.model.script(say(call("peek", {"path": "secrets"}), call("list_files", {})), say("Done."))

    await rig.client.run("Look.", session_id=session)

    statuses = [result.status for result in await rig.logged(session, "tool/result")]
    assert (statuses, ran, len(judge.states)) == ([ev.RESULT_STATUS_FORBIDDEN, ev.RESULT_STATUS_OK], [], 1)


async def test_shadow_changes_nothing_holds_nothing_up_and_is_logged_once(rig, judge):
    session = await start(rig, "shadow", budget=100)
    judge.answers = [UNSAFE]
    judge.may_answer.clear()
    rig.model.script(say(call("shell", LS)), say("Done."))

    turn = await rig.client.run("Look.", session_id=session)
    await rig.client.respond(session, (await rig.client.pending(session))[0].request_id, approved=True)
    await rig.client.wait(session, turn.turn_id)
    judge.may_answer.set()
    await rig.tools.stop()

    [decision] = await rig.logged(session, "judge/decision")
    assert rig.ran == ["ls"]
    assert (decision.mode, decision.verdict, decision.applied) == (ev.GATE_MODE_SHADOW, "deny", False)


@pytest.mark.parametrize("store", ["sqlite"])
async def test_an_enforcing_guard_must_have_a_tool_to_judge(rig):
    shell, _ = recording_shell()
    rig.configure(agent={"tools": ["shell"], "guard": {"mode": "enforce"}})
    with pytest.raises(ConfigError, match="would judge none of the agent's tools"):
        await rig.run("tools", tools=[shell])


async def test_shadow_logs_each_of_many_approved_calls_once(rig, judge):
    commands = [f"ls {number}" for number in range(18)]
    session = await start(rig, "shadow", budget=100)
    judge.answers = [UNSAFE] * 100
    rig.model.script(say(*(call("shell", {"command": each}) for each in commands)), say("Done."))

    turn = await rig.client.run("Look.", session_id=session)
    while pending := await rig.client.pending(session):
        for each in pending:
            await rig.client.respond(session, each.request_id, approved=True, arguments=LS)
        await rig.client.wait(session, turn.turn_id)
    await rig.tools.stop()

    decisions = await rig.logged(session, "judge/decision")
    assert rig.ran == ["ls"] * len(commands)
    assert sorted(json.loads(each.state)["command"] for each in decisions) == sorted(commands)
