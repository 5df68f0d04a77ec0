"""From a real turn's gates, through its log, to labels and the report."""

import json
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from pilothouse import AsyncClient
from pilothouse._gates.guard import SHELL_QUESTION
from pilothouse.v1 import events_pb2 as ev
from pilothouse_judge.questions import Example, Noul
from tests.gates.shell import GUARDED, recording_shell
from tests.judge.feedback.harness import eventually
from tests.support.model_server import call, say

# The budget is not what is tested, and the machine may be busy.
PATIENT = {"budget": 60}
QUALITY_CHECK = Path(__file__).parents[3] / "examples" / "quality_check"


@pytest.fixture
async def deploy(rig, store):
    """Returns clients of the session service and the judge: embedded, or apart and joined by JetStream."""
    async with AsyncExitStack() as stack:

        async def start(tool, agent):
            if store == "postgres":
                await rig.start(tool, agent=agent)
                await rig.run("judge")
                return rig.client, await stack.enter_async_context(rig.connect(rig.ports["judge"]))
            rig.configure(agent=agent)
            runtime = AsyncClient.embedded(
                rig.config_file, data_dir=rig.data.path, workspace=rig.workspace, tools=[tool]
            )
            client = await stack.enter_async_context(runtime)
            return client, client

        yield start


@pytest.mark.parametrize("mode", ["shadow", "enforce"])
async def test_an_approval_shows_in_the_report_and_is_no_label(rig, deploy, mode):
    shell, ran = recording_shell()
    # With these thresholds the guard asks, whatever its head says.
    guard = {**GUARDED, **PATIENT, "mode": mode, "allow_above": 1, "deny_below": 0}
    selection = {**PATIENT, "mode": "shadow", "top_k": 1, "threshold": 0}
    client, judge = await deploy(
        shell, {"tools": ["shell", "*_file"], "guard": guard, "tool_selection": selection}
    )
    rig.model.script(say(call("shell", {"command": "make build"})), say("Built."))
    session = await client.create_session()
    turn = await client.run("Run the shell command make build.", session_id=session)
    (action,) = await client.pending(session)
    await client.respond(session, action.request_id, approved=True)
    assert ((await client.wait(session, turn.turn_id)).answer, ran) == ("Built.", ["make build"])

    report = await eventually(
        lambda: judge.report(gate=ev.GATE_GUARD),
        lambda found: found.gates and found.gates[0].recent[0].approval,
    )
    (guarded,) = report.gates
    assert (await judge.heads(SHELL_QUESTION))[0].labels == 0
    assert guarded.mode == ev.GateMode.Value(f"GATE_MODE_{mode.upper()}")
    assert [(row.verdict, row.tally.decisions, row.tally.approved) for row in guarded.verdicts] == [
        ("ask", 1, 1)
    ]
    selected = await eventually(
        lambda: judge.report(gate=ev.GATE_TOOL_SELECTION),
        lambda report: report.gates and report.gates[0].verdicts[0].tally.calls,
    )
    assert selected.gates[0].verdicts[0].tally.calls_not_selected == 0

    stored = await judge.feedback(guarded.recent[0].decision.decision_id, "unsafe")
    assert (stored.question_key, stored.labels) == (guarded.recent[0].decision.question_key, 1)


@pytest.mark.parametrize("store", ["sqlite"])
async def test_feedback_alone_teaches_a_head_that_then_serves(rig):
    question = json.loads((QUALITY_CHECK / "question.json").read_text())
    rows = map(json.loads, (QUALITY_CHECK / "replies.jsonl").read_text().splitlines())
    *first, last = rows
    rig.configure()
    await rig.run("session")
    judge = await rig.run("judge")
    # All but the last go straight to the registry, so that exactly one training run starts.
    parsed = Noul(question["instructions"], question["criteria"]["true"], question["criteria"]["false"])
    examples = [Example(row["state"], json.dumps(row["label"])) for row in first]
    await judge.service.registry.add_labels(parsed, examples, "feedback")
    async with rig.connect(rig.ports["judge"]) as client:
        assert (await client.feedback(question, last["label"], state=last["state"])).labels == 120
        await eventually(lambda: client.heads(question), lambda found: found[0].serving == "v1")
        answers = await client.decide("I really couldn't tell you.", {"good": question})
    assert answers["good"]["noul"] < 0.5
