"""Rules with a number or an exact outcome in them, which the state machine leaves open."""

import pytest

from pilothouse._common.limits import MAX_WAITING_INPUTS
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2 as errors
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_session.core.recovery import Repair
from tests.session.core.fake_workers import APPROVAL_TTL_MS, FakeWorkers, result
from tests.session.core.world import LEASE_MS, World


@pytest.fixture
def world():
    world = World()
    world.submit()
    return world


@pytest.fixture
def workers(world):
    return FakeWorkers(world)


def start_tool(workers, *calls):
    workers.work_until(lambda: workers.world.model.tools_running, calls)
    return list(workers.running_tools)[-1]


def refusal(world, command):
    with pytest.raises(Refused) as refused:
        world.decide(command)
    return refused.value.reason


def test_the_third_crash_in_a_row_fails_the_turn_and_resume_gives_it_three_more(world):
    for _ in range(2):
        statuses = []
        for _ in range(3):
            world.isolate()
            world.lapse()
            statuses.append(world.status)
        assert statuses == ["running", "running", "failed"]
        assert world.state.turn.failure.kind == ev.FAILURE_KIND_CRASH_LOOP
        world.send(api.ResumeRequest(turn_id=world.model.turn_id))


def test_drains_and_outages_are_not_crashes(world, workers):
    for _ in range(5):
        workers.end_run(ev.RUN_OUTCOME_DRAINED)
        world.lapse(outage=True)

    assert (world.status, world.model.epoch) == ("running", 11)


def test_an_answer_or_a_result_is_progress_and_a_chunk_is_not(world, workers):
    for progress in ("assistant_message", "tool_result"):
        world.lapse()
        world.lapse()
        workers.work_until(lambda kind=progress: world.logged(kind), ["read"])
    for _ in range(3):
        assert world.status == "running"
        world.isolate()
        workers.work_until(lambda: world.log[-1].HasField("assistant_chunk"))
        world.lapse()

    assert world.status == "failed"


def test_a_call_that_kills_the_tools_service_three_times_fails_the_turn(world, workers):
    for _ in range(3):
        assert world.status == "running"
        workers.work_until(lambda: world.state.calls, ["read"])
        world.isolate(world.state.calls[0].call_id)
        start_tool(workers)
        workers.end_run(ev.RUN_OUTCOME_WAITING)
        world.lapse()

    assert world.status == "failed"
    assert [logged.status for logged in world.logged("tool_result")] == [ev.RESULT_STATUS_ABORTED]


def test_losses_from_a_suspension_do_not_fail_a_healthy_run_later(world, workers):
    for _ in range(2):
        start_tool(workers, "read", "pay")
        workers.end_run(ev.RUN_OUTCOME_WAITING)
        world.lapse()
    workers.work_until(lambda: world.model.pending)
    workers.end_run(ev.RUN_OUTCOME_WAITING)
    world.lapse()
    world.send(api.RespondRequest(request_id=next(iter(world.model.pending)), approved=True))
    start_tool(workers)

    world.send(Repair(world.now_ms))

    assert world.status == "running"


def test_a_quick_read_whose_result_is_late_lives_as_long_as_its_run(world, workers):
    start_tool(workers, "glance")
    world.now_ms += LEASE_MS + 1
    world.send(wk.RenewRun(epoch=1))
    world.send(Repair(world.now_ms))
    assert not world.logged("tool_lost")

    world.lapse()

    assert len(world.logged("tool_lost")) == 1
    assert (world.status, world.model.epoch) == ("running", 2)


def test_an_interrupt_does_not_wait_for_a_quick_read(world, workers):
    start_tool(workers, "glance")

    world.send(api.InterruptRequest(turn_id=world.model.turn_id))

    assert [logged.status for logged in world.logged("tool_result")] == [ev.RESULT_STATUS_ABORTED]
    assert world.send(api.ResumeRequest(turn_id=world.model.turn_id)).run_id


def test_reconcile_is_refused_while_the_tool_heartbeats(world, workers):
    attempt_id = start_tool(workers, "write")
    world.lapse()
    world.send(wk.RenewBody(attempt_id=attempt_id))
    reconcile = api.ReconcileRequest(request_id=next(iter(world.model.pending)), run_again=True, reason="?")
    assert refusal(world, reconcile) == errors.REFUSAL_REASON_BODY_RUNNING

    world.lapse()

    assert world.send(reconcile).status == ev.TURN_STATUS_RUNNING


def test_an_approval_expires_at_its_deadline_as_a_denial(world, workers):
    workers.work_until(lambda: world.status == "suspended", ["peek"])
    world.now_ms += APPROVAL_TTL_MS - 1
    world.sweep()
    assert world.status == "suspended"

    world.now_ms += 1
    world.sweep()

    assert world.status == "running"
    assert [logged.status for logged in world.logged("tool_result")] == [ev.RESULT_STATUS_DENIED]


@pytest.mark.parametrize("field", ["agent", "name", "arguments_hash"])
def test_a_dispatch_must_be_of_the_call_in_the_log(world, workers, field):
    workers.work_until(lambda: world.model.calls, ["write"])
    claim = workers.plan()
    setattr(claim, field, "read")

    assert refusal(world, claim) == errors.REFUSAL_REASON_INVALID


def test_an_empty_attempt_id_touches_no_call(world, workers):
    workers.work_until(lambda: world.model.calls, ["pay"])

    assert refusal(world, wk.FinishBody(result=result())) == errors.REFUSAL_REASON_INVALID
    assert refusal(world, wk.RenewBody()) == errors.REFUSAL_REASON_INVALID


@pytest.mark.parametrize(
    "forged",
    [
        lambda id: {"approval_decided": {"call_id": id, "outcome": ev.APPROVAL_OUTCOME_ALLOWED}},
        lambda id: {"approval_asked": {"call_id": id, "request_id": "req_1"}},
        lambda id: {"tool_dispatch": {"call_id": id}},
        lambda id: {"tool_dispatch": {"call_id": id, "repeatable": True, "request_id": "req_1"}},
        lambda _: {"tool_call": {"call_id": "call_late"}},
        lambda _: {"inbox_spliced": {"accepted": {"text": "x"}}},
        lambda _: {"step_end": {}},
        lambda _: {"turn_end": {}},
        lambda _: {},
    ],
)
def test_a_runner_writes_only_its_own_events_and_only_in_their_place(world, workers, forged):
    workers.work_until(lambda: world.model.calls, ["pay"])
    event = ev.Event(**forged(next(iter(world.model.calls))))

    assert refusal(world, workers.append(event)) == errors.REFUSAL_REASON_INVALID


def test_an_inbox_full_of_one_kind_still_takes_the_others(world):
    inject = api.InjectRequest(text="For reference.")
    for _ in range(MAX_WAITING_INPUTS):
        world.send(inject)

    assert refusal(world, inject) == errors.REFUSAL_REASON_INBOX_FULL
    assert world.send(api.SteerRequest(turn_id=world.model.turn_id, text="Still heard.")).input_seq
    assert world.submit() in world.model.queue


def test_absurd_usage_does_not_stop_later_answers(world, workers):
    absurd = ev.AssistantMessage(text="Hi.", usage=ev.Usage(input_tokens=2**64 - 1))
    workers.work_until(lambda: world.model.in_step)
    workers.send(workers.append(ev.Event(assistant_message=absurd)))
    second = world.submit()

    workers.work_until(lambda: second in world.model.ended)

    assert world.model.ended[second] == ev.TURN_STATUS_COMPLETED


def test_the_state_does_not_grow_with_the_log(world, workers):
    sizes = []
    for _ in range(120):
        start_tool(workers, "write")
        world.send(api.CancelRequest(turn_id=world.model.turn_id))
        world.submit()
        sizes.append(world.state.ByteSize())

    # Counters take a byte more as they pass 127.
    assert sizes[-1] - sizes[1] < 16


def test_every_field_of_a_submit_reaches_the_log_unless_it_only_directs_the_command():
    fields = {
        "text": "Go.",
        "context": b"{}",
        "client_tools": [ev.ToolSchema(name="ask")],
        "message_id": "m1",
        "client_data": b"{}",
        "images": [ev.Attachment()],
        "answer_schema": b"{}",
        "request": b"{}",
        "priority": "batch",
        "model_settings": ev.ModelSettings(seed=1),
        "trigger": ev.Trigger(schedule="daily"),
    }
    world = World()

    world.send(api.SubmitRequest(**fields))

    assert world.logged("inbox_spliced")[0].accepted == ev.Input(kind=ev.INPUT_KIND_REQUEST, **fields)
    # Fields are copied by name, so one that is named differently in the next message would be dropped.
    run, submit, logged = (
        set(each.DESCRIPTOR.fields_by_name) for each in (api.RunRequest, api.SubmitRequest, ev.Input)
    )
    assert run - submit == {"agent", "user", "metadata"}
    assert submit - logged == {
        "session_id",
        "supersede",
        "replaces_turn_id",
        "idempotency_key",
        "after",
        "at",
    }
