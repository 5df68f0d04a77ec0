"""Odd and large input, seen by a client with gRPC's default limits."""

import asyncio

import pytest
from google.protobuf.message_factory import GetMessageClass

from pilothouse import Refused
from pilothouse._common.channels import MAX_MESSAGE_BYTES, bearer
from pilothouse._common.limits import MAX_INPUT_BYTES, MAX_REASON_BYTES, MAX_WAITING_INPUTS
from pilothouse.v1 import errors_pb2 as errors
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.session_pb2_grpc import SessionServiceStub
from tests.support.model_server import say
from tests.support.public_api import plain_channel, refused, send, start_session_service, user_texts
from tests.support.rig import KEYS

ODD_IDS = ("", "a\0b", "' OR 1=1 --", "🚢" * 100_000)
LARGEST = "é" * (MAX_INPUT_BYTES // 2)


def requests_with(field, **values):
    """An otherwise valid request for each RPC that has the field."""
    valid = {"text": "Go.", "result": "Done.", "reason": "Why.", "objective": "Win.", **values}
    for method in api.DESCRIPTOR.services_by_name["SessionService"].methods:
        fields = method.input_type.fields_by_name
        # An import's text is a piece of a file.
        if field in fields and not method.client_streaming:
            yield GetMessageClass(method.input_type)(
                **{name: valid[name] for name in valid if name in fields}
            )


async def test_odd_ids_are_unknown_on_every_rpc(rig):
    session = await start_session_service(rig)

    for odd in (*ODD_IDS, "ses_" + "0" * 26):
        for field, reason in (("session_id", "SESSION"), ("turn_id", "TURN"), ("request_id", "REQUEST")):
            for request in requests_with(field, **{"session_id": session, field: odd}):
                # To a fork, no turn means the latest.
                if isinstance(request, api.ForkSessionRequest) and field == "turn_id" and not odd:
                    continue
                # To a list of timers, no session means all.
                if isinstance(request, api.ListTimersRequest) and not odd:
                    continue
                await refused(rig, request, "NOT_FOUND", f"UNKNOWN_{reason}")
    for odd in ODD_IDS[1:]:
        await refused(rig, api.CreateSessionRequest(agent=odd), "NOT_FOUND", "UNKNOWN_AGENT")


async def test_a_refusal_that_quotes_a_long_id_keeps_its_cause_and_fits_the_trailers(rig):
    session = await start_session_service(rig)
    request = api.RespondRequest(session_id=session, request_id=ODD_IDS[-1], approved=True)

    refusal = await refused(rig, request, "NOT_FOUND", "UNKNOWN_REQUEST")

    assert "is not pending" in refusal.message
    # Once percent-encoded, and twice in the details.
    assert 5 * refusal.ByteSize() < 8192


async def test_bad_keys_tokens_and_texts_are_refused(rig):
    session = await start_session_service(rig)
    bad = {
        "idempotency_key": ("a\0b", "x" * 201),
        "page_token": ("a\0b", "-1.0", "1.0", "9" * 5000 + ".0"),
        "text": ("", " \n\t"),
    }

    for field, values in bad.items():
        for value in values:
            for request in requests_with(field, **{"session_id": session, field: value}):
                # A blank search is no filter.
                if not (field == "text" and isinstance(request, api.ListSessionsRequest)):
                    await refused(rig, request, "INVALID_ARGUMENT", "INVALID")
    for field, limit in (
        ("text", MAX_INPUT_BYTES),
        ("result", MAX_INPUT_BYTES),
        ("reason", MAX_REASON_BYTES),
    ):
        for request in requests_with(field, **{"session_id": session, field: "é" * (limit // 2) + "x"}):
            await refused(rig, request, "INVALID_ARGUMENT", "TOO_LARGE")
    with pytest.raises(Refused) as raised:
        await rig.client.submit(session, "x" * MAX_MESSAGE_BYTES)

    assert raised.value.reason == errors.REFUSAL_REASON_TOO_LARGE
    assert await rig.client.events(session) == []


async def test_the_largest_and_the_oddest_text_reach_the_model(rig):
    session = await rig.start()
    rig.model.script(say("Read."))

    await rig.client.inject(session, LARGEST)
    turn = await rig.client.run("nul \0, half a pair \ud83d", session_id=session)

    assert turn.answer == "Read."
    assert user_texts(rig.model.requests[0]) == [LARGEST, "nul \0, half a pair \ufffd"]


async def test_a_full_queue_is_refused_until_a_turn_leaves_it(rig):
    session = await start_session_service(rig)
    receipts = await asyncio.gather(*(rig.client.submit(session, "Go.") for _ in range(MAX_WAITING_INPUTS)))
    one_more = api.SubmitRequest(session_id=session, text="Go.")
    await refused(rig, one_more, "RESOURCE_EXHAUSTED", "INBOX_FULL")

    await rig.client.cancel(session, receipts[0].turn_id)

    assert (await send(rig, one_more)).turn_id


async def test_a_log_past_4_mib_comes_in_pages(rig):
    session = await start_session_service(rig)
    await rig.client.inject(session, "First.")
    async with plain_channel(rig.client.address) as channel:

        def watch():
            request = api.WatchRequest(session_id=session)
            return SessionServiceStub(channel).Watch(request, metadata=bearer(KEYS.user))

        live = watch()
        seen_live = list((await live.read()).events)
        await asyncio.gather(*(rig.client.inject(session, LARGEST) for _ in range(10)))
        log = await rig.client.events(session)
        assert [event.inbox_spliced.accepted.text for event in log] == ["First.", *[LARGEST] * 10]

        for stream, seen in ((live, seen_live), (watch(), [])):
            while len(seen) < len(log):
                seen += (await stream.read()).events
            assert seen == log

    read = []
    while len(read) < len(log):
        read += (await send(rig, api.ReadEventsRequest(session_id=session, after_seq=len(read)))).events
    assert read == log
    whole = await rig.client.transcript(session)
    page = await send(rig, api.GetSnapshotRequest(session_id=session))
    entries = list(page.entries)
    await rig.client.inject(session, "After the watermark.")
    while page.next_page_token:
        page = await send(rig, api.GetTranscriptRequest(session_id=session, page_token=page.next_page_token))
        entries += page.entries
    assert (entries, len(whole)) == (whole, len(log))
