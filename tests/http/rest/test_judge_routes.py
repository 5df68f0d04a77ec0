"""The judge's and the decision agents' routes, with the real encoder."""

import asyncio

import pytest

from pilothouse._common.limits import KIB
from tests.http.rest.harness import DESK_AGENT, DESK_SPACE, assert_error, messages_in, ok
from tests.judge.tickets import PARCEL, ROWS

pytestmark = pytest.mark.slow

QUESTION = {
    "instructions": {"text": "Which desk takes this?"},
    "choice": {"options": [{"name": "north"}, {"name": "south"}]},
}
LESSON = {"question": QUESTION, "rows": [{**row, "state": {"text": row["state"]}} for row in ROWS]}
ONLY_JSON = {"accept": "application/json"}


async def streamed(web, path, **body):
    """The messages of progress, and the result."""
    response = await web.http.post(path, json=body)
    assert response.status_code == 200, response.text
    *progress, result = (message.json() for message in messages_in(response))
    assert all(list(each) == ["progress"] for each in progress)
    return progress, result


async def test_a_question_is_taught_asked_measured_and_rolled_back(web):
    await web.start()

    progress, result = await streamed(web, "/api/v1/judge/teach", **LESSON)

    assert progress and (result["lesson"]["version"], result["lesson"]["labels"]) == ("v1", len(ROWS))
    by_key = {"key": result["lesson"]["questionKey"]}
    decided = await web.post(
        "/api/v1/judge/decide", state={"json": {"note": PARCEL}}, questions={"q": QUESTION}
    )
    assert (decided["answers"]["q"]["choice"]["choice"], decided["answers"]["q"]["headVersion"]) == (
        "south",
        "v1",
    )
    # More than one gRPC page of rows.
    padded = [row | {"origin": "x" * 10 * KIB} for row in LESSON["rows"]]
    measured = await web.http.post(
        "/api/v1/judge/evaluate", json=LESSON | {"rows": padded}, headers=ONLY_JSON
    )
    assert ok(measured)["evaluation"]["quality"]["rows"] == len(ROWS)
    await web.post(
        "/api/v1/judge/feedback", asked={"question": QUESTION, "state": {"text": PARCEL}}, label="south"
    )
    assert (await streamed(web, "/api/v1/judge/learn", question=by_key))[1]["lesson"]["labels"] == len(
        ROWS
    ) + 1
    await web.post("/api/v1/judge/promote", question=by_key, version="v2")
    await web.post("/api/v1/judge/rollback", question=by_key, fromVersion="v2")
    (heads,) = (await web.get("/api/v1/judge/heads", **{"question.key": by_key["key"]}))["questions"]
    assert (heads["serving"], len(heads["heads"])) == ("v1", 2)

    bad_row = LESSON | {"rows": [{"state": {"text": "a"}, "label": "west"}]}
    assert_error(await web.http.post("/api/v1/judge/teach", json=bad_row), 400, "INVALID", "west")
    both = {"state": {"text": "a", "json": 1}}
    assert_error(
        await web.http.post("/api/v1/judge/decide", json=both), 400, "INVALID", "state.text and state.json"
    )


async def test_teaching_goes_on_when_its_stream_is_closed(web):
    await web.start()

    async with web.http.stream("POST", "/api/v1/judge/teach", json=LESSON) as response:
        assert "progress" in await anext(response.aiter_lines())

    # A head is stored first, and promoted a moment later.
    while not (taught := [each for each in await web.client.heads() if each.serving != "untaught"]):
        await asyncio.sleep(0.05)
    assert [each.serving for each in taught] == ["v1"]


async def test_a_decision_agent_is_marked_retaught_compared_and_rolled_back(web):
    await web.start(agents=DESK_AGENT)
    agent = "/api/v1/agents/desk"

    assert (await streamed(web, f"{agent}/teach", space=DESK_SPACE))[1]["versions"]["taught"] == "v1"
    await web.post("/api/v1/runs", agent="desk", text="What time do you open?")

    report = await web.get(f"{agent}/report", **{"period.since": "2020-01-01T00:00:00Z"})
    assert report["versions"][0]["total"]["decisions"] == 1
    assert await web.get(f"{agent}/report", **{"period.until": "2020-01-01T00:00:00Z"}) == {"versions": []}
    (decision,) = (await web.get(f"{agent}/sample", size=5, seed=2**64 - 1))["decisions"]
    await web.post("/api/v1/judge/feedback", decisionId=decision["decisionId"], label="hours")
    assert (await streamed(web, f"{agent}/learn", share=0))[1]["versions"]["taught"] == "v2"
    compared = (await streamed(web, f"{agent}/compare", first="v1", second="v2"))[1]["comparison"]
    assert compared["second"]["trainedOn"] == 1
    shared = (await web.post(f"{agent}/share", version="v2", share=0.25))["versions"]
    assert [each["share"] for each in shared["versions"]] == [0.75, 0.25]
    await web.post(f"{agent}/rollback", fromRevision=shared["revision"])
    assert (await web.get(f"{agent}/versions"))["versions"]["versions"][0]["share"] == 1
    assert_error(await web.http.post("/api/v1/agents/nobody/learn"), 404, "UNKNOWN_AGENT")
