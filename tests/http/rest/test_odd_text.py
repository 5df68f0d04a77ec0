"""PostgreSQL refuses text that SQLite takes. That is never to be the server's failure."""

from contextlib import AsyncExitStack

import httpx
import pytest

from pilothouse._http.app import make_app
from pilothouse._http.decoding import query_fields
from pilothouse._http.grpc_client import GrpcClient
from pilothouse._http.routes import API, ROUTES
from pilothouse.config import Config
from tests.http.rest.harness import DESK_AGENT, DESK_SPACE, SESSIONS, ok
from tests.support.rig import KEYS

ODD = "a\0b"


def bodies(message, depth=2):
    """One for each text field, with only that field set."""
    for field in message.fields:
        if field.is_repeated:
            continue
        if field.type == field.TYPE_STRING:
            yield {field.json_name: ODD}
        elif field.message_type and depth > 1:
            yield from ({field.json_name: inner} for inner in bodies(field.message_type, depth - 1))


def variants(route, known):
    """Paths, each with the rest of its request."""
    for field in route.path_fields:
        yield route.path.format_map(known | {field.json_name: "a%00b"}), {}
    path = route.path.format_map(known)
    for name, fields in query_fields(route).items():
        if fields[-1].type == fields[-1].TYPE_STRING:
            yield path, {"params": {name: ODD}}
    if route.has_body:
        needed = {"text": "Go.", "label": "hours", "reason": "Seen.", "version": "v1", "first": "v1"}
        if route.rpc.containing_service.name in ("NoteService", "ScheduleService"):
            needed |= {"user": "u", "name": "daily", "cron": "@daily"}
        fields = route.rpc.input_type.fields_by_name
        for body in bodies(route.rpc.input_type):
            yield path, {"json": {name: value for name, value in needed.items() if name in fields} | body}


@pytest.mark.parametrize("store", ["postgres"])
async def test_a_nul_in_any_text_field_is_stored_or_refused(rig):
    rig.configure(agent={"tools": []}, agents=DESK_AGENT)
    session, judge = await rig.run("session"), await rig.run("judge")
    await rig.run("tools")
    grpc_client = GrpcClient(session.address, [judge.address])
    transport = httpx.ASGITransport(make_app(grpc_client, Config()))
    headers = {"authorization": f"Bearer {KEYS.user}", "accept": "application/json"}
    http = httpx.AsyncClient(transport=transport, base_url="http://test", headers=headers)
    failures = []
    async with AsyncExitStack() as stack, http:
        stack.push_async_callback(grpc_client.close)
        ok(await http.post(f"{API}/agents/desk/teach", json={"space": DESK_SPACE}))
        created = ok(await http.post(SESSIONS))
        receipt = ok(await http.post(f"{SESSIONS}/{created['sessionId']}/turns", json={"text": "Go."}))
        known = (
            created
            | receipt
            | {"agent": "desk", "requestId": "r", "step": 1, "inputSeq": 1, "deliveryId": "d", "user": "u"}
            | {"replayId": f"rep_{'0' * 26}", "timerId": "t", "noteId": f"note_{'0' * 26}", "name": "daily"}
        )
        # With no runner, a run would not end.
        for route in (each for each in ROUTES if each.rpc.name != "Run"):
            for path, rest in variants(route, known):
                response = await http.request(route.verb, path, **rest)
                if response.status_code >= 500:
                    failures.append((path, rest, response.text))
    assert failures == []
