"""What one tenant does is nothing to another."""

import asyncio
import functools
from contextlib import AsyncExitStack

import httpx
import nats
import pytest

from pilothouse._server.auth.rules import rule_of
from pilothouse._server.nats_client import STREAM, SUBJECT_PREFIX, SUBJECTS
from pilothouse.errors import Refused
from pilothouse.v1 import judge_pb2
from pilothouse.v1.events_pb2 import EventBatch
from tests.judge.feedback.harness import APPROVED, Turn, eventually
from tests.judge.tenants.harness import tenants
from tests.judge.tickets import DESK, FEW, PARCEL, ROWS, SWAPPED
from tests.judge.versions.harness import AGENT, SLANG, decided, shares, space


async def refusal(call):
    with pytest.raises(Refused) as raised:
        await call
    return str(raised.value)


async def test_each_has_its_own_heads_even_when_memory_holds_only_one(location):
    async with tenants(location, max_head_bytes=1) as (acme, globex):
        key = (await acme.client.teach(DESK, ROWS)).question_key
        assert await globex.client.heads() == []
        assert "knows no question" in await refusal(globex.client.heads(key))
        assert "has no version" in await refusal(globex.client.promote(DESK, "v1"))
        assert "has no labels" in await refusal(globex.client.learn(DESK))

        lesson = await globex.client.teach(DESK, SWAPPED)
        assert (lesson.version, lesson.previous_version) == ("v1", "untaught")
        assert [await each.desk() for each in (acme, globex, acme)] == ["south", "north", "south"]
        assert len(acme.service.registry._serving._data._values) == 1

        app = acme.service.http_app(
            functools.partial(
                acme.authenticator.admit,
                rule_of(judge_pb2.DESCRIPTOR.services_by_name["JudgeService"].methods_by_name["Decide"]),
                "Decide",
            )
        )
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as http:
            for tenant, desk in ((acme, "south"), (globex, "north")):
                body = {"state": PARCEL, "questions": {"q": DESK}}
                headers = {"authorization": f"Bearer {tenant.key}"}
                response = await http.post("/v1/systemone", json=body, headers=headers)
                assert response.json()["answers"]["q"]["choice"] == desk

        assert (await globex.client.rollback(DESK)).serving == "untaught"
        assert (await acme.client.heads(key))[0].serving == "v1"


async def test_they_share_the_configs_heads_and_nothing_else_of_an_agent(location):
    async with tenants(location) as (acme, globex):
        assert await acme.declare(space())
        assert AGENT not in await refusal(globex.client.agent_versions("other"))
        assert await globex.declare(space()) == []
        before = await globex.choose("v1", SLANG)

        event = decided("hours", SLANG)
        acme.observe([event])
        decision_id = event.judge_decision.decision_id
        assert "has no decision" in await refusal(globex.client.feedback(decision_id, "book"))
        assert not (await globex.client.report()).gates
        assert not (await globex.client.report_agent(AGENT)).versions
        assert not (await globex.client.sample_decisions(AGENT)).decisions
        assert [[True async for _ in each.client.list_decisions()] for each in (acme, globex)] == [[True], []]
        assert len((await acme.client.sample_decisions(AGENT)).decisions) == 1

        await acme.client.feedback(decision_id, "book")
        assert "no marks" in await refusal(globex.client.learn_agent(AGENT))
        assert shares(await acme.client.learn_agent(AGENT)) == {"v2": 1}
        assert await acme.picks("v2", SLANG) == ["book"]
        assert shares(await globex.versions()) == {"v1": 1}
        assert "has no version" in await refusal(globex.client.set_share(AGENT, "v2", 1))
        assert await globex.choose("v1", SLANG) == before

        assert [await each.settle_for("ses_a", "f00", each.name) for each in (acme, globex)] == [
            "acme",
            "globex",
        ]


async def test_replicas_start_consume_and_teach_together(database_url, nats_url):
    async with AsyncExitStack() as stack, await nats.connect(nats_url) as bus:
        await bus.jetstream().add_stream(name=STREAM, subjects=[SUBJECTS])
        starting = (stack.enter_async_context(tenants(database_url, nats_url)) for _ in range(3))
        replicas = await asyncio.gather(*starting)
        for number in range(12):
            turn = Turn()
            batch = EventBatch(
                events=turn.answered("make", APPROVED), tenant="acme" if number % 3 else "globex"
            )
            await bus.jetstream().publish(SUBJECT_PREFIX + turn.session_id, batch.SerializeToString())
        for tenant, count in zip(replicas[0], (8, 4), strict=True):
            await eventually(
                tenant.client.report, lambda found, n=count: [g.decisions for g in found.gates] == [n]
            )

        lessons = await asyncio.gather(*(acme.client.teach(DESK, FEW) for acme, _ in replicas))
        assert sorted(lesson.version for lesson in lessons) == ["v1", "v2", "v3"]
        (serving,) = {(await acme.client.heads(DESK))[0].serving for acme, _ in replicas}
        assert serving in {lesson.version for lesson in lessons if lesson.promoted}

        await asyncio.gather(*(each.declare(space()) for pair in replicas[:2] for each in pair))
        assert [len((await each.versions()).versions) for each in replicas[2]] == [1, 1]
