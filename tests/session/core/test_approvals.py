"""What a worker cannot do with an approval, and what the folds make of a parked call."""

import pytest

from pilothouse._log.transcript import Transcript
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_session.core import queries
from tests.session.core.fake_workers import FakeWorkers
from tests.session.core.world import World


def parked():
    """A world whose only turn has parked a call, and completed."""
    world = World(background=True)
    workers = FakeWorkers(world)
    world.submit()
    workers.work_until(lambda: world.model.parked, ["pay"])
    workers.work_until(lambda: not world.model.turn_id)
    return world, workers, world.logged("approval_asked")[0]


def test_a_runner_cannot_swap_the_arguments_of_an_approved_call():
    world, workers, asked = parked()
    world.send(api.RespondRequest(request_id=asked.request_id, approved=True, arguments=b'{"n": 7}'))
    begin = workers.plan()
    begin.begin_step.approved_arguments = world.logged("tool_call")[0].arguments

    with pytest.raises(Refused, match="not those approved"):
        world.decide(begin)


def test_a_runner_can_neither_approve_a_parked_call_nor_make_it():
    world, workers, asked = parked()
    world.submit()
    workers.work()
    allowed = ev.ApprovalDecided(call_id=asked.call_id, outcome=ev.APPROVAL_OUTCOME_ALLOWED)
    made = ev.ToolCall(call_id=asked.later_call_id, name="pay", parked_call_id=asked.call_id)

    for events in (
        [ev.Event(approval_decided=allowed)],
        [ev.Event(assistant_message={}), ev.Event(tool_call=made)],
    ):
        with pytest.raises(Refused, match="a runner cannot write"):
            world.decide(workers.append(*events))


def test_a_call_that_was_checked_without_the_sessions_user_is_not_dispatched():
    world = World()
    world.state.user = "ann"
    workers = FakeWorkers(world)
    world.submit()
    workers.work_until(lambda: world.model.calls, ["write"])
    claim = workers.plan()
    assert world.decide(claim).reply.verdict == wk.VERDICT_RUN

    claim.anonymous = True
    with pytest.raises(Refused, match="without the session's user"):
        world.decide(claim)


def test_later_messages_keep_a_sessions_place_among_the_waiting_and_the_note_is_no_preview():
    world, _, asked = parked()
    asked_ms = world.now_ms
    world.now_ms += 1000
    world.submit("Any news?")
    assert queries.waiting_since_ms(world.state) == asked_ms
    viewer = Transcript(watermark=world.state.seq)

    world.send(api.RespondRequest(request_id=asked.request_id, approved=False))

    assert (queries.waiting_since_ms(world.state), world.state.preview) == (None, "Any news?")
    # This viewer's snapshot lacks the call.
    for event in world.log[viewer.watermark :]:
        viewer.apply(event)
    assert [entry.input.input.approval.outcome for entry in viewer.entries] == [ev.APPROVAL_OUTCOME_DENIED]


def test_a_reconciliation_says_for_whom_it_was_made():
    world = World()
    world.submit()
    FakeWorkers(world).work_until(lambda: world.model.tools_running, ["write"])
    world.lapse()
    [request_id] = world.model.pending

    world.send(
        api.ReconcileRequest(request_id=request_id, result="It ran.", reason="Seen.", on_behalf_of="dana")
    )

    assert world.logged("tool_reconciled")[0].on_behalf_of == "dana"
