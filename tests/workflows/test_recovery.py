"""A workflow through crashes, changed code, exceptions, stops and copies."""

import asyncio
import threading

import pytest

from pilothouse import Agent, Refused, ToolContext, ToolError, tool, workflow
from pilothouse.testing import AsyncHarness, call, every_crash, failure
from pilothouse.types import ActionKind, FailureKind, TurnStatus
from pilothouse.v1.events_pb2 import LOSS_CAUSE_INTERRUPT
from tests.workflows.invoices import extractor, ingest, load, loaded


async def finish(h):
    """Answers whatever waits, truthfully."""
    while (turn := await h.advance(60)).status != TurnStatus.COMPLETED:
        for action in (await h.pending())[:1]:
            if action.kind == ActionKind.APPROVAL:
                await h.approve()
            elif action.kind == ActionKind.EXTERNAL:
                await h.respond("yes")
            else:
                await (h.reconcile("Loaded 30.") if loaded else h.reconcile(run_again=True))
        assert turn.status in (TurnStatus.RUNNING, TurnStatus.SUSPENDED), turn.failure
    return turn


@workflow(tools=[load], allow=[load])
async def branches(flow, text):
    async def later():
        await flow.sleep(30)
        return await flow.call(load, total=30)

    async with asyncio.timeout(86_400):
        return (await asyncio.gather(later(), flow.wait_for_input("Right?")))[0]


@pytest.mark.slow
@pytest.mark.parametrize("subject", [ingest, branches])
async def test_killed_at_every_commit_it_ends_the_same_and_has_its_effect_once(subject):
    script = {"replies": ['{"total": 30}'], "judge": {"odd": 0.9}} if subject is ingest else {}
    for crash in every_crash():
        loaded.clear()
        async with AsyncHarness([subject, extractor], crash=crash, **script) as h:
            await h.run("Invoice 7")
            assert ((await finish(h)).answer, loaded) == ("Loaded 30.", [30])


def paying(total):
    @workflow(name="pay", tools=[load])
    async def pay(flow):
        await flow.sleep(1)
        return await flow.call(load, total=total) if total else "Nothing to pay."

    return pay


@pytest.mark.parametrize(
    ("total", "instead"), [(6, 'asks for load({"total":6})'), (0, "asks for nothing more")]
)
async def test_changed_code_fails_the_turn_before_the_approved_call_runs_until_it_is_put_back(total, instead):
    async with AsyncHarness(paying(5)) as h:
        await h.run("Go.")
        await h.advance(2)
        await h.restart(paying(total))
        turn = await h.approve()

        assert turn.failure.kind == FailureKind.WORKFLOW_CHANGED
        assert (
            f'the log has load({{"total":5}}) as its call 2, but the function {instead};'
            in turn.failure.message
        )
        h.assert_not_called("load")
        await h.restart(paying(5))
        assert (await h.resume()).answer == "Loaded 5."


@pytest.mark.parametrize("was_workflow", [True, False])
async def test_another_kind_of_agent_fails_the_turn_until_the_first_is_put_back(was_workflow):
    kinds = [paying(5), Agent("pay", tools=[load])]
    old, new = kinds if was_workflow else reversed(kinds)
    async with AsyncHarness(old, [] if was_workflow else [call("load", total=5)]) as h:
        await h.run("Go.")
        await h.advance(2)
        await h.restart(new)
        turn = await h.approve()

        assert turn.failure.kind == FailureKind.WORKFLOW_CHANGED
        assert turn.failure.message.startswith(f"pay was {'a' if was_workflow else 'not a'} workflow when")
        h.assert_not_called("load")
        await h.restart(old)
        if not was_workflow:
            h.script("Loaded 5.")
        assert (await h.resume()).answer == "Loaded 5."


@pytest.mark.parametrize("approved", [True, False])
async def test_a_workflow_does_not_take_the_answer_to_a_models_parked_call_for_a_request(approved):
    parking = Agent("pay", tools=[load], approvals="background")
    async with AsyncHarness(parking, [call("load", total=5), "I have asked."]) as h:
        await h.run("Go.")
        await h.restart(paying(6))
        turn = await (h.approve() if approved else h.deny())
        assert turn.failure.message.startswith("pay was not a workflow when")
        assert [each.tool for each in h.calls] == ["load"]
        h.assert_not_called("load")


async def test_an_exception_fails_the_turn_and_fixed_code_goes_on_from_the_logged_results():
    def dividing(by):
        @workflow(name="divide", tools=[load], allow=[load])
        async def divide(flow):
            return len(await flow.call(load, total=5)) // by

        return divide

    async with AsyncHarness(dividing(0)) as h:
        failure = (await h.run("Go.")).failure
        assert failure.kind == FailureKind.WORKFLOW
        assert "raised ZeroDivisionError at line" in failure.message and "test_recovery.py" in failure.message
        await h.restart(dividing(3))
        assert (await h.resume()).answer == "3"
        h.assert_called_once("load")


async def test_a_resume_repeats_a_failed_call_only_if_it_had_no_effect():
    @tool
    async def pay() -> str:
        raise ToolError("the bank hung up")

    @workflow(tools=[pay])
    async def chain(flow):
        await asyncio.gather(flow.ask("clerk", "One."), flow.sleep(1))
        await flow.call(pay)

    async with AsyncHarness([chain, Agent("clerk")], [failure("auth"), "Hello."]) as h:
        assert "resume to make that call again" in (await h.run("Go.")).failure.message
        await h.resume()
        await h.advance(2)
        assert (await h.deny()).status == TurnStatus.FAILED
        await h.resume()
        assert "a resume does not repeat that call" in (await h.approve()).failure.message
        assert "the bank hung up" in (await h.resume()).failure.message
        h.assert_called_once("pay")


async def test_a_childs_failure_has_only_the_workflows_way_out():
    @workflow(tools=[load], allow=[load])
    async def inner(flow):
        return len(await flow.call(load, total=5)) // 0

    @workflow
    async def outer(flow):
        return await flow.ask("inner", "Go.")

    async with AsyncHarness([outer, inner]) as h:
        message = (await h.run("Go.")).failure.message
    assert "test_recovery.py: The agent inner failed (workflow): the workflow inner raised Zero" in message
    assert "by zero; fix it. Part of the work may be done; a resume does not repeat that call" in message


async def test_finally_awaits_run_once_and_not_when_the_function_is_put_aside():
    unwound = threading.Event()

    @workflow(tools=[load], allow=[load])
    async def careful(flow):
        try:
            await flow.sleep(60)
        finally:
            unwound.set()
            await flow.call(load, total=1)

    async with AsyncHarness(careful) as h:
        await h.run("Go.")
    assert await asyncio.to_thread(unwound.wait, 30)
    assert [each.tool for each in h.calls] == ["flow.sleep"]

    async with AsyncHarness(careful) as h:
        await h.run("Go.")
        await h.restart()
        assert (await h.advance(61)).status == TurnStatus.COMPLETED
        h.assert_called_once("load")


async def test_an_interrupt_holds_a_sleeping_workflow_and_a_cancel_ends_its_waits():
    async with AsyncHarness(branches) as h:
        await h.run("Go.")
        await h.interrupt()
        assert (await h.advance(60)).status == TurnStatus.INTERRUPTED
        h.assert_not_called("load")
        assert (await h.resume()).status == TurnStatus.SUSPENDED
        h.assert_called_once("load")

        assert (await h.cancel()).status == TurnStatus.CANCELLED
        assert not await h.pending()
        assert not (await h.client.get_session(h.session_id)).HasField("wake_time")


@pytest.mark.parametrize("idempotent", [True, False])
async def test_a_tool_that_an_interrupt_stops_runs_again_under_its_id_or_is_reconciled(idempotent):
    started, ids = asyncio.Event(), []

    @tool(idempotent=idempotent)
    async def pay(context: ToolContext) -> str:
        ids.append(context.call_id)
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()
        return "Paid."

    @workflow(tools=[pay], allow=[pay])
    async def once(flow):
        return await flow.call(pay)

    async with AsyncHarness(once) as h:
        receipt = await h.client.submit(await h.new_session(), "Go.")
        await started.wait()
        await h.client.interrupt(h.session_id, receipt.turn_id)
        await h.wait()
        turn = await h.resume()
        if not idempotent:
            assert [action.loss_cause for action in await h.pending()] == [LOSS_CAUSE_INTERRUPT]
            turn = await h.reconcile("Paid.")
        assert (turn.answer, ids) == ("Paid.", ids[:1] * (1 + idempotent))


async def test_a_steer_is_refused_so_that_a_chat_message_becomes_the_next_turn():
    @workflow
    async def echo(flow, text):
        await flow.sleep(60)
        return text

    async with AsyncHarness(echo) as h:
        await h.run("One.")
        with pytest.raises(Refused, match="reads no steers"):
            await h.steer("Faster.")
        with pytest.raises(Refused, match="reads no injected text"):
            await h.client.inject(h.session_id, "Note.")
        assert not (await h.client.send(h.session_id, "Two.")).steered
        assert (await h.advance(121)).answer == "Two."


async def test_a_fork_goes_on_from_its_step():
    async with AsyncHarness([ingest, extractor], ['{"total": 30}'], judge={"odd": 0.9}) as h:
        await h.run("Invoice 7")
        h.session_id = await h.client.fork_session(h.session_id)
        await h.resume()
        assert (await finish(h)).answer == "Loaded 30."
        assert len(h.requests) == 1


async def test_a_copy_made_in_mid_step_asks_its_question_again_and_repeats_no_effect(tmp_path):
    async with AsyncHarness(branches) as h:
        await h.run("Go.")
        await h.advance(31)
        await h.client.export_session(h.session_id, tmp_path / "copy")
        h.session_id = await h.client.import_session(tmp_path / "copy")
        await h.resume()
        assert (await h.respond("yes")).answer == "Loaded 30."
        assert sum(each.runs for each in h.calls if each.tool == "load") == 1
