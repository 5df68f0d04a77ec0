"""Gets a new turn to complete from any state, after every worker has died, by the API and the sweeps."""

from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import queries, views
from tests.session.core.fake_workers import FakeWorkers

ANSWERS = {
    api.ACTION_KIND_APPROVAL: lambda id: api.RespondRequest(request_id=id, approved=True),
    api.ACTION_KIND_EXTERNAL: lambda id: api.RespondRequest(request_id=id, result="Here."),
    api.ACTION_KIND_RECONCILE: lambda id: api.ReconcileRequest(request_id=id, run_again=True, reason="Seen."),
}


def by_cancelling(world):
    session = views.session(world.state)
    for turn_id in dict.fromkeys([*session.queued_turn_ids, session.turn_id]):
        world.send(api.CancelRequest(turn_id=turn_id))
    _complete_a_new_turn(world, on_hold=None)


def by_answering(world):
    """Nothing is given up on the way: every earlier turn completes too."""
    for parked in queries.unanswered_parked(world.state):
        world.send(api.RespondRequest(request_id=parked.call.request_id, approved=True))
    live = [turn_id for turn_id in (world.model.turn_id, *world.model.queue) if turn_id]
    _complete_a_new_turn(world, on_hold=_answer_or_resume)
    assert {world.model.ended[turn_id] for turn_id in live} <= {ev.TURN_STATUS_COMPLETED}
    assert not any(call.later_turn_id in live for call in world.model.parked.values())


def _answer_or_resume(world, turn_id):
    actions = [views.pending_action(call, b"") for call in queries.pending_calls(world.state)]
    world.send(
        ANSWERS[actions[0].kind](actions[0].request_id) if actions else api.ResumeRequest(turn_id=turn_id)
    )


def _complete_a_new_turn(world, on_hold):
    dead_epoch = world.model.epoch if on_hold else None
    world.runner = "runner-new"
    turn_id = world.submit()
    world.send(api.StartRequest())
    workers = FakeWorkers(world)
    for _ in range(100 + 10 * len(world.model.queue)):
        if turn_id in world.model.ended:
            assert world.model.ended[turn_id] == ev.TURN_STATUS_COMPLETED
            # A parked call that expires on the way queues a turn behind this one, and so does a timer.
            later = {call.later_turn_id for call in world.model.parked.values()}
            later |= {timer.turn_id for timer in world.model.all_timers.values()}
            assert set(world.model.waiting.values()) <= later
            return
        session = views.session(world.state)
        if session.phase == api.PHASE_RUNNING and world.model.epoch != dead_epoch:
            workers.work()
            continue
        assert on_hold, "after the cancels, the new turn must run at once"
        world.lapse()
        if views.phase(world.state) == api.PHASE_IDLE:
            on_hold(world, session.turn_id)
    raise AssertionError(f"no way out of {world.state}")
