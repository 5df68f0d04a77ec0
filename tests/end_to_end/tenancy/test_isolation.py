"""A tenant sees its own sessions and nothing of the others'."""

import asyncio
from contextlib import aclosing

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from pilothouse import Refused
from pilothouse._cli.explain import explain
from pilothouse._common.channels import bearer
from pilothouse._common.identity import Principal, Role, acting_as
from pilothouse._common.ids import mint_session_id
from pilothouse._server.links import WORKER_HEADER
from pilothouse.v1 import errors_pb2 as errors
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.session_pb2_grpc import SessionServiceStub
from tests.support.model_server import call, say
from tests.support.public_api import outcome_unknown, pay, plain_channel, refusal_in, start_session_service

MANY = {"multi_tenant": True}


async def answers(rig, key, session, **values):
    """By RPC, the refusal of a valid request that names the session, with the id taken out."""
    valid = {"session_id": session, "text": "Go.", "result": "Done.", "reason": "Why.", **values}
    valid |= {"objective": "Win.", "input_seq": 1, "budget": {"turn": {"steps": 1}}}
    found = {}
    async with plain_channel(rig.client.address) as channel:
        for method in api.DESCRIPTOR.services_by_name["SessionService"].methods:
            fields = method.input_type.fields_by_name
            if "session_id" in fields:
                request = GetMessageClass(method.input_type)(**{n: valid[n] for n in valid if n in fields})
                sent = getattr(SessionServiceStub(channel), method.name)(request, metadata=bearer(key))
                with pytest.raises(grpc.aio.AioRpcError) as raised:
                    await (sent.read() if method.server_streaming else sent)
                assert refusal_in(raised.value).reason == errors.REFUSAL_REASON_UNKNOWN_SESSION
                found[method.name] = raised.value.details().replace(session, "ID")
    return found


async def test_another_tenants_session_is_an_unknown_one_on_every_rpc(rig, client_of):
    await start_session_service(rig, access=MANY)
    acme, stranger = await client_of("acme"), await rig.key("globex", Role.ADMIN)
    session = await acme.create_session()
    # The session is now cached, and has a receipt for the very request that the stranger sends.
    turn_id = (await acme.submit(session, "Go.", idempotency_key="k")).turn_id
    log = await acme.events(session)
    values = {"turn_id": turn_id, "idempotency_key": "k"}
    unknown = await answers(rig, stranger, mint_session_id(), **values)

    assert {"Submit", "Await", "Watch", "DeleteSession"} <= unknown.keys()
    assert await answers(rig, stranger, session, **values) == unknown
    assert await acme.events(session) == log

    await acme.delete_session(session, idempotency_key="gone")
    await acme.delete_session(session, idempotency_key="gone")
    assert await answers(rig, stranger, session, turn_id=turn_id, idempotency_key="gone") == unknown


async def test_names_creation_keys_and_lists_are_each_tenants_own(rig, client_of):
    await start_session_service(rig, access=MANY)
    clients = [await client_of("acme"), await client_of("globex")]

    made = [await client.create_session(name="inbox", idempotency_key="k") for client in clients]

    assert made[0] != made[1]
    for client, session in zip(clients, made, strict=True):
        assert await client.create_session(name="inbox", idempotency_key="k") == session
        assert (await client.get_session("inbox")).session_id == session
        assert [each.session_id async for each in client.list_sessions()] == [session]
    with pytest.raises(Refused, match="there is no session 'inbox'"):
        await rig.client.get_session("inbox")


async def test_an_approval_waits_for_its_own_tenant_and_the_log_says_who_gave_it(rig, client_of):
    await rig.start(pay, access=MANY)
    acme = await client_of("acme")
    rig.model.script(say(call("pay", {"cents": 5})), say("Paid."))
    turn = await acme.run("Pay.")

    assert [each async for each in rig.client.list_waiting()] == []
    [waiting] = [each async for each in acme.list_waiting()]
    await acme.respond(turn.session_id, waiting.actions[0].request_id, approved=True)

    assert (await acme.wait(turn.session_id, turn.turn_id)).answer == "Paid."
    findings = explain(await acme.events(turn.session_id), turn.turn_id).steps[0].calls[0].findings
    assert "yes, by acme-admin" in [finding.answer for finding in findings]


@pytest.mark.parametrize("store", ["sqlite"])
async def test_the_log_says_who_reconciled(rig):
    session, action = await outcome_unknown(rig)
    rig.model.script(say("Shipped."))

    await rig.client.reconcile(session, action.request_id, result="shipped", reason="I checked")

    await rig.client.wait(session, action.turn_id)
    findings = explain(await rig.client.events(session), action.turn_id).steps[0].calls[0].findings
    assert any("reconciled by owner (I checked)" in finding.answer for finding in findings)


class Attached:
    def invocation_metadata(self):
        return [(WORKER_HEADER, "worker")]


async def ask_as(rig, service, session, **request):
    """The reply to one request from a worker that has that service's own key."""

    async def frames():
        yield wk.AttachRequest(items=[wk.WorkerRequest(id=1, session_id=session, **request)])
        await asyncio.Future()

    with acting_as(Principal("default", Role.ADMIN, service, frozenset({service}))):
        async with aclosing(rig.session.service._worker_api.Attach(frames(), Attached())) as replies:
            async for frame in replies:
                if frame.items:
                    return frame.items[0]
    raise AssertionError("the stream ended without a reply")


@pytest.mark.parametrize("store", ["sqlite"])
async def test_each_worker_may_send_only_its_own_requests(rig):
    session = await start_session_service(rig)
    allowed = {"runner": set(), "tools": set()}
    kinds = {field.name for field in wk.WorkerRequest.DESCRIPTOR.oneofs_by_name["request"].fields}

    for service, accepted in allowed.items():
        for kind in kinds:
            reply = await ask_as(rig, service, session, **{kind: {}})
            if reply.refusal.reason != errors.REFUSAL_REASON_FORBIDDEN:
                accepted.add(kind)

    of_runs = {"append", "renew_run", "read_tail", "record_shadow", "read_owner", "isolate"}
    assert allowed["runner"] == of_runs | {"acquire_model", "model_report"}
    # A hosted agent's tools are given the conversation.
    assert allowed["tools"] == kinds - allowed["runner"] | {"read_owner", "read_tail"}
    verdict = wk.RecordShadow(decision=ev.JudgeDecision(gate=ev.GATE_GUARD, mode=ev.GATE_MODE_SHADOW))
    reply = await ask_as(rig, "runner", session, record_shadow=verdict)
    assert reply.refusal.reason == errors.REFUSAL_REASON_FORBIDDEN
    dispatch = wk.Dispatch(tenant="acme", dispatch=ev.ToolDispatch(attempt_id="attempt"))
    assert "not of the tenant" in (await ask_as(rig, "tools", session, dispatch=dispatch)).refusal.message
