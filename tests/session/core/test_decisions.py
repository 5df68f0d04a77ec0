"""Who may log a judge's decision."""

import pytest

from pilothouse._common.derived_ids import decision_id
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from tests.session.core.fake_workers import FakeWorkers
from tests.session.core.world import World


@pytest.fixture
def workers():
    world = World()
    world.submit()
    workers = FakeWorkers(world)
    workers.work_until(lambda: world.model.calls, ["read"])
    return workers


def guard_says(workers, verdict):
    call_id = workers.world.state.calls[0].call_id
    return ev.JudgeDecision(gate=ev.GATE_GUARD, mode=ev.GATE_MODE_ENFORCE, verdict=verdict, call_id=call_id)


def claim(workers, verdict):
    dispatch = workers.claim(workers.world.history.step.open_calls[0])
    dispatch.guard.CopyFrom(guard_says(workers, verdict))
    return dispatch


def test_a_runner_cannot_speak_for_the_guard(workers):
    with pytest.raises(Refused, match="a guard's decision"):
        workers.world.decide(workers.append(ev.Event(judge_decision=guard_says(workers, "allow"))))


def test_an_enforced_decision_needs_the_lease(workers):
    with pytest.raises(Refused, match="only a shadow decision"):
        workers.world.decide(wk.RecordShadow(decision=guard_says(workers, "allow")))


def test_a_denial_stands_against_a_later_judgement_of_the_same_call(workers):
    world = workers.world
    denied = world.decide(claim(workers, "deny"))
    world.state = denied.state

    allowed = world.decide(claim(workers, "allow"))

    assert [event.WhichOneof("body") for event in denied.batch.events] == ["judge_decision"]
    assert (allowed.reply.verdict, list(allowed.batch.events)) == (wk.VERDICT_WAIT, [])


def test_an_open_calls_shadow_decision_is_logged_once_however_many_follow(workers):
    world = workers.world
    of_call = decision_id(world.state.calls[0].call_id)

    def is_logged(name):
        decision = ev.JudgeDecision(decision_id=name, gate=ev.GATE_GUARD, mode=ev.GATE_MODE_SHADOW)
        decided = world.decide(wk.RecordShadow(turn_id=world.state.turn.turn_id, decision=decision))
        world.state = decided.state
        return bool(decided.batch.events)

    assert all(is_logged(name) for name in (of_call, *(f"dec_{number}" for number in range(40))))
    assert (is_logged(of_call), len(world.state.shadow_ids)) == (False, 17)
