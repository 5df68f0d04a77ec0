"""Rate limits and outages of a provider, `max_concurrency`, and batch turns.

Those that run only on PostgreSQL wait in real time. test_outages_by_the_clock.py has them for SQLite.
"""

import asyncio
import time
from dataclasses import replace

import pytest

from pilothouse import Refused
from pilothouse._cli.explain import explain
from pilothouse.types import FailureKind, TurnStatus
from tests.support import audit
from tests.support.model_server import Gate, ModelServer, call, http_error, say
from tests.support.servers import free_port

QUICK = {"max_retry_delay": 0.2}


def error(status, **headers):
    return http_error(status, {"error": {"message": "not now"}}, headers)


def last_text(body):
    return body["messages"][-1]["content"]


async def submit(rig, text="hi", **options):
    session_id = await rig.client.create_session()
    return session_id, (await rig.client.submit(session_id, text, **options)).turn_id


async def submit_many(rig, count, text="hi", **options):
    return await asyncio.gather(*(submit(rig, text, **options) for _ in range(count)))


async def statuses(rig, turns):
    return {turn.status for turn in await asyncio.gather(*(rig.client.wait(*each) for each in turns))}


async def until_waiting(rig, session_id, count=1):
    event = await rig.until(session_id, "run/end", count=count, where=lambda e: e.run_end.HasField("wait"))
    return event.run_end.wait


class Crowd(Gate):
    """Counts the requests that are paused in it. Each goes on after `seconds`, as a model would."""

    def __init__(self, seconds, held=False):
        super().__init__()
        if not held:
            self.open()
        self.seconds = seconds
        self.present = self.most = 0

    def reply(self):
        self.present += 1
        self.most = max(self.most, self.present)
        return replace(say("done"), before_headers=self)

    async def pause(self):
        try:
            await super().pause()
            await asyncio.sleep(self.seconds)
        finally:
            self.present -= 1


@pytest.mark.parametrize("status", [429, 503])
async def test_turns_wait_out_an_outage_behind_one_probe(rig, status):
    await rig.start(model=QUICK, runtime={"max_runs": 8})
    rig.model.fallback = lambda body: error(status)
    turns = await submit_many(rig, 24)
    await asyncio.gather(*(until_waiting(rig, session_id) for session_id, _ in turns))
    follow_up = (await rig.client.submit(turns[0][0], "and this")).turn_id

    probe = Gate()
    rig.model.script(replace(say("back"), before_headers=probe))
    await probe.reached.wait()
    sent = len(rig.model.requests)
    described = [await rig.client.get_turn(*turn) for turn in turns]
    assert {turn.status for turn in described} == {TurnStatus.RUNNING}
    assert sum(bool(turn.run_id) for turn in described) == 1
    wait = next(turn.wait for turn in described if not turn.run_id)
    assert (list(wait.models), f"HTTP {status}" in wait.failure.message) == (["main"], True)
    assert (wait.deadline.seconds - wait.start_time.seconds) == 3600
    assert len(rig.model.requests) == sent

    crowd = Crowd(0.05)
    rig.model.fallback = lambda body: crowd.reply()
    probe.open()
    assert await statuses(rig, [*turns, (turns[0][0], follow_up)]) == {TurnStatus.COMPLETED}
    assert crowd.most < 8


@pytest.mark.parametrize("store", ["postgres"])
async def test_a_lone_turn_waits_past_its_retries_and_across_a_restart(rig):
    session_id = await rig.start(model=QUICK)
    rig.model.fallback = lambda body: error(503)
    turn_id = (await rig.client.submit(session_id, "hi")).turn_id
    wait = await until_waiting(rig, session_id, 2)
    assert (wait.failed_attempts, wait.HasField("retry_time")) == ({"main": 7}, True)
    events = await rig.client.events(session_id)
    parked = max(index for index, event in enumerate(events) if event.run_end.HasField("wait"))
    assert "waits for the model main" in explain(events[: parked + 1], turn_id).stopped

    await rig.runner.stop()
    await rig.session.stop()
    rig.model.fallback = lambda body: say("back")
    await rig.run("session")
    await rig.run("runner")
    turn = await rig.client.wait(session_id, turn_id)
    assert (turn.answer, turn.steps, turn.HasField("wait")) == ("back", 1, False)


async def test_a_long_retry_after_is_waited_without_a_runner_and_the_turn_stays_steerable(rig):
    session_id = await rig.start()
    rig.model.script(error(429, **{"retry-after": "900"}), say("one"), say("two"))
    turn_id = (await rig.client.submit(session_id, "hi")).turn_id
    wait = await until_waiting(rig, session_id)
    assert wait.retry_time.seconds - wait.start_time.seconds == 900
    assert (await rig.client.get_session(session_id)).wait == wait
    await rig.client.steer(session_id, turn_id, "in French")

    await rig.client.interrupt(session_id, turn_id)
    assert not (await rig.client.get_turn(session_id, turn_id)).HasField("wait")
    await rig.client.resume(session_id, turn_id)
    assert (await rig.client.wait(session_id, turn_id)).answer == "one"
    assert last_text(rig.model.requests[-1]).endswith("in French")


@pytest.mark.parametrize("store", ["postgres"])
@pytest.mark.parametrize("count", [1, 6])
async def test_turns_fail_after_max_wait_and_can_be_resumed(rig, count):
    await rig.start(model={"max_wait": 1, **QUICK})
    rig.model.fallback = lambda body: error(503)
    turns = await submit_many(rig, count)
    for turn in await asyncio.gather(*(rig.client.wait(*each) for each in turns)):
        assert (turn.status, turn.failure.kind) == (TurnStatus.FAILED, FailureKind.SERVER)
        assert "max_wait of 1 s" in turn.failure.message

    rig.model.fallback = lambda body: say("back")
    for turn in turns:
        await rig.client.resume(*turn)
    assert await statuses(rig, turns) == {TurnStatus.COMPLETED}


@pytest.mark.parametrize("status", [429, 503])
async def test_an_explicit_number_of_retries_binds(rig, status):
    await rig.start(model={"retries": 2})
    rig.model.fallback = lambda body: error(status)
    assert await statuses(rig, await submit_many(rig, 6)) == {TurnStatus.FAILED}
    assert len(rig.model.requests) == 6 * 3


async def test_a_model_that_cannot_be_reached_is_waited_for_only_if_it_has_answered(rig):
    rig.every_answer_was_requested = False
    await rig.start(model={"base_url": f"http://127.0.0.1:{free_port()}/v1", **QUICK})
    turns = await submit_many(rig, 5)
    assert await statuses(rig, turns) == {TurnStatus.FAILED}
    await rig.runner.stop()

    async with ModelServer() as short_lived:
        rig.configure(model={"base_url": short_lived.url, **QUICK})
        runner = await rig.run("runner")
        crowd = Crowd(0.3)
        short_lived.fallback = lambda body: crowd.reply()
        await rig.client.resume_all()
        assert await statuses(rig, turns) == {TurnStatus.COMPLETED}
        await runner.stop()
    await rig.run("runner")
    session_id, _ = await submit(rig)
    assert (await until_waiting(rig, session_id)).failure.kind == FailureKind.TRANSPORT


async def test_a_request_that_always_fails_ends_while_the_others_are_answered(rig):
    await rig.start(model={"first_retry_delay": 0.05, **QUICK})
    rig.model.fallback = lambda body: error(500) if last_text(body) == "poison" else say("fine")
    poisoned = asyncio.ensure_future(statuses(rig, await submit_many(rig, 4, "poison")))
    while not poisoned.done():
        assert (await rig.client.run("hi")).answer == "fine"
    assert poisoned.result() == {TurnStatus.FAILED}


async def test_an_answer_that_goes_wrong_is_not_paid_for_all_hour(rig):
    await rig.start(model=QUICK)
    rig.model.fallback = lambda body: http_error(500, {"error": "error parsing tool call"})
    assert (await rig.client.run("hi")).status == TurnStatus.FAILED
    assert len(rig.model.requests) == 6


@pytest.mark.parametrize("store", ["postgres"])
async def test_a_fallback_takes_over_and_a_chain_that_is_down_waits_for_either(rig):
    spare = {"base_url": rig.model.url, "model": "spare", "first_retry_delay": 0.01, **QUICK}
    await rig.start(model={"fallback": "spare", **QUICK}, models={"spare": spare})
    up = {"spare"}
    rig.model.fallback = lambda body: say(body["model"]) if body["model"] in up else error(503)
    for turn in await submit_many(rig, 6):
        assert (await rig.client.wait(*turn)).answer == "spare"
        assert len(await rig.logged(turn[0], "run/start")) == 1

    for back in ("spare", "scripted"):
        up.clear()
        turns = await submit_many(rig, 6)
        waits = await asyncio.gather(*(until_waiting(rig, session_id) for session_id, _ in turns))
        assert all(set(wait.models) == {"main", "spare"} for wait in waits)
        up.add(back)
        assert {(await rig.client.wait(*turn)).answer for turn in turns} == {back}


@pytest.mark.parametrize("store", ["sqlite"])
@pytest.mark.parametrize("count", [1, 6])
async def test_a_clock_that_is_set_back_lengthens_no_wait(rig, monkeypatch, count):
    await rig.start(model=QUICK)
    rig.model.fallback = lambda body: error(503, **{"retry-after": "1"})
    turns = await submit_many(rig, count)
    await asyncio.gather(*(until_waiting(rig, session_id) for session_id, _ in turns))
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() - 1800 * 10**9)
    rig.model.fallback = lambda body: say("back")
    assert await statuses(rig, turns) == {TurnStatus.COMPLETED}


async def test_a_turn_outlasts_max_wait_in_a_queue_that_moves(rig):
    await rig.start(model={"max_wait": 2, **QUICK})
    crowd = Crowd(0.25)
    busy = error(429, **{"retry-after-ms": "250"})
    rig.model.fallback = lambda body: busy if crowd.present else crowd.reply()
    assert await statuses(rig, await submit_many(rig, 14)) == {TurnStatus.COMPLETED}


async def test_a_parent_shows_its_childs_wait(rig):
    agents = {"helper": {"instructions": "Help."}}
    session_id = await rig.start(agent={"subagents": ["helper"]}, agents=agents)
    delegation = say(call("delegate", {"agent": "helper", "task": "dig"}))
    rig.model.script(delegation, error(429, **{"retry-after": "900"}))
    await rig.client.submit(session_id, "hi")
    await rig.until(session_id, "child/report", where=lambda event: event.child_report.HasField("wait"))
    assert (await rig.client.get_session(session_id)).wait.failure.kind == FailureKind.RATE_LIMIT


async def test_a_compaction_waits_too(rig):
    session_id = await rig.start(model=QUICK)
    rig.model.script(say("word " * 2000))
    await rig.client.run("hi", session_id=session_id)
    rig.model.fallback = lambda body: error(503)
    turn_id = await rig.client.compact(session_id)
    await until_waiting(rig, session_id)
    rig.model.fallback = lambda body: say("a summary")
    assert (await rig.client.wait(session_id, turn_id)).status == TurnStatus.COMPLETED
    assert (await rig.logged(session_id, "compaction/end"))[-1].summary == "a summary"


async def test_max_concurrency_holds_across_runners_and_replicas(rig):
    rig.configure(model={"max_concurrency": 3}, runtime={"max_runs": 10})
    ports = [rig.ports["session"], *([free_port()] if rig.database_url else [])]
    peers = {"session": [f"127.0.0.1:{port}" for port in ports]}
    for port in ports:
        await rig.run("session", port=port)
    await rig.run("tools", peers=peers)
    for _ in range(2):
        await rig.run("runner", peers=peers)
    crowd = Crowd(0.1)
    rig.model.fallback = lambda body: crowd.reply()
    turns = await submit_many(rig, 30)
    assert await statuses(rig, turns) == {TurnStatus.COMPLETED}
    assert crowd.most == 3
    starts = [start for session_id, _ in turns for start in await rig.logged(session_id, "run/start")]
    assert len({start.worker_id for start in starts}) == 2


async def test_the_permit_of_a_stopped_turn_is_freed(rig):
    await rig.start(model={"max_concurrency": 1})
    stuck = Gate()
    rig.model.script(say(stuck), say("next"))
    first = await submit(rig)
    await stuck.reached.wait()
    second = await submit(rig)
    assert not (await until_waiting(rig, second[0])).HasField("failure")
    await rig.client.cancel(*first)
    assert (await rig.client.wait(*second)).answer == "next"


async def test_batch_turns_complete_under_a_limit_that_only_429s_show_and_a_chat_goes_first(rig):
    await rig.start(model={"first_retry_delay": 0.5})
    crowd, served = Crowd(0.1, held=True), []

    def answer(body):
        if crowd.present == 5:
            return error(429)
        served.append(last_text(body))
        return crowd.reply()

    rig.model.fallback = answer
    turns = await submit_many(rig, 100, priority="batch")
    while audit.query(rig.database, "SELECT count(model_queue) FROM sessions")[0][0] < 90:
        await asyncio.sleep(0.02)
    turns.append(live := await submit(rig, "live"))
    await until_waiting(rig, live[0])
    crowd.open()

    assert await statuses(rig, turns) == {TurnStatus.COMPLETED}
    assert served.index("live") < 50
    assert len(rig.model.requests) < 300


async def test_a_batch_turn_gets_a_runner_last_and_its_child_inherits_that(rig):
    agents = {"helper": {"instructions": "Help.", "description": "Helps."}}
    await rig.start(agent={"subagents": ["helper"]}, agents=agents, runtime={"max_runs": 1})
    busy = Gate()
    rig.model.script(say(busy, "first"))
    rig.model.fallback = lambda body: say("done")
    turns = [await submit(rig, "first")]
    await busy.reached.wait()
    turns += [await submit(rig, "batch", priority="batch"), await submit(rig, "live")]
    assert (await rig.client.get_turn(*turns[1])).priority == "batch"
    busy.open()
    assert await statuses(rig, turns) == {TurnStatus.COMPLETED}
    assert [last_text(body) for body in rig.model.requests] == ["first", "live", "batch"]

    rig.model.script(say(call("delegate", {"agent": "helper", "task": "dig"})))
    parent = await rig.client.run("delegate", priority="batch")
    [start] = await rig.logged(parent.session_id, "child/start")
    child = await rig.client.get_session(start.session_id)
    assert (await rig.client.get_turn(child.session_id, child.turn_id)).priority == "batch"

    with pytest.raises(Refused, match="use normal or batch"):
        await rig.client.run("hi", priority="urgent")
