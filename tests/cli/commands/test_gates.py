"""Teaching a gate's question, and `judge report` and `judge feedback`."""

import json

from tests.judge.feedback.harness import APPROVED, DENIED, Turn, replica
from tests.support.model_server import say

PLACES = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Hanoi", "Accra", "Turin", "Dakar", "Kyoto")


async def test_a_taught_router_routes_the_next_run(cli, model):
    models = {
        name: {"base_url": model.url, "model": f"{name}-1", "description": f"Model {name}."} for name in "ab"
    }
    router = {"mode": "enforce", "budget": 60}
    cli.configure(agent={"router": router}, models=models)
    rows = [{"state": f"{ask} {place}.", "label": "a"} for place in PLACES for ask in ("Greet", "Say hi to")]
    rows += [{"state": f"{ask} {place}.", "label": "b"} for place in PLACES for ask in ("Audit", "Do tax in")]
    (cli.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (cli.folder / "q.json").write_text((await cli("judge", "question", "router")).out)
    model.script(say("Audited."))

    taught = await cli("judge", "teach", "--question", "q.json", "rows.jsonl")
    ran = await cli("run", "Audit Paris.")

    assert (taught.code, ran.code, model.requests[0]["model"]) == (0, 0, "b-1")
    assert "Model: b\n" in ran.err
    assert [decision.head_version for decision in cli.logged("judge/decision")] == ["v1"]


async def test_a_report_names_decisions_and_shows_the_feedback_on_them(cli):
    turn = Turn()
    cli.data.create()
    async with replica(cli.data.judge_database) as judge:
        judge.observe(
            [
                *turn.answered("git status", APPROVED, 0.97, "allow"),
                *turn.answered("git push", DENIED, 0.92, "allow", decision_id="dec_push"),
                turn.guard("make", verdict="deny", failed=True, reason="too \x1b[2Jslow", probabilities={}),
                turn.route("Hello.", "small", small=0.75, large=0.25),
                turn.select(1, ["mail"], mail=0.6, maps=0.3, math=0.1),
                turn.call(1, "maps"),
            ]
        )

    stored = await cli("judge", "feedback", "dec_push", "unsafe")
    assert (stored.code, stored.out.endswith("has 1 label.\n")) == (0, True)
    shown = await cli("judge", "report", "--since", "1h")
    lines = [" ".join(line.split()) for line in shown.out.splitlines()]
    assert {
        "router of assistant, in shadow mode",
        "3 decisions, 0 applied, 1 failed; median 0 ms",
        "Would have been Decisions People approved People denied Feedback agrees Disagrees",
        "allow 2 1 1 0 1",
        "0.95 1 1 1 0 0 0",
        "too \\x1b[2Jslow 1",
        'dec_push allow denied, feedback: unsafe "git push"',
        "threshold, top 1 Changes Would narrow Tool calls Not selected",
        "0.5 (now) 0 1 1 1",
    } <= set(lines)

    (document,) = (await cli("judge", "report", "--gate", "guard", "--json")).documents
    (guard,) = document["gates"]
    assert (guard["decisions"], guard["recent"][1]["decision"]["state"]) == (3, "git push")

    listed = await cli("judge", "decisions", "GIT", "--only", "corrected", "--gate", "guard")
    assert [" ".join(line.split()) for line in listed.out.strip().splitlines()] == [
        "Decision Verdict Then State",
        'dec_push allow denied, feedback: unsafe "git push"',
    ]
    some = await cli("judge", "decisions", "-n", "2", "--json")
    assert (len(some.documents[0]["decisions"]), "There are more" in some.err) == (2, True)


async def test_a_bad_time_is_refused(cli):
    (await cli("judge", "report", "--since", "lately")).assert_refused(2, "--since", "12h")
