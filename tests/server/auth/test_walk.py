"""Every RPC and every route: none is open, none gives a role too much, and none crosses tenants or users."""

import asyncio
import hashlib
import io
import json
import re

import grpc
import pytest
from google.protobuf import descriptor_pool, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.empty_pb2 import Empty
from starlette.routing import Router

from pilothouse._common.channels import bearer
from pilothouse._common.identity import TENANT_HEADER, Role, digest_of
from pilothouse._common.ids import mint
from pilothouse._http.decoding import fill
from pilothouse._http.routes import API
from pilothouse._server.grpc_server import Keys, RpcServer
from pilothouse.v1.remote_tools_pb2 import ServeToolsRequest
from pilothouse.v1.remote_tools_pb2_grpc import RemoteToolServiceStub
from pilothouse.v1.webhooks_pb2 import DELIVERY_STATUS_DELIVERED
from tests.http.rest.harness import DESK_AGENT
from tests.judge.tickets import PARCEL
from tests.server.auth.deployment import TENANTS
from tests.server.auth.walking import (
    ACTION,
    FILTERS,
    FOR_END_USERS,
    OF_SERVICES,
    OF_USERS,
    PUBLIC,
    ROUTE_OF,
    aimed,
    every_rpc,
    fetch,
    is_packable,
    over_grpc,
    over_http,
    over_packed,
    reflected,
    verdict,
)
from tests.support.model_server import call, say
from tests.support.public_api import plain_channel
from tests.support.rig import KEYS

SYSTEM_ONE = {
    "state": PARCEL,
    "questions": {
        "q": {
            "type": "choice",
            "instructions": "Which desk takes this?",
            "criteria": {"north": None, "south": None},
        }
    },
}
# These hold nobody's data. A sign-in code is itself a credential.
OPEN_ROUTES = {("GET", f"{API}/openapi.json"), ("POST", f"{API}/sign-in")}
OTHER_ROUTES = {("POST", f"{API}/ag-ui"), ("POST", "/v1/systemone"), ("GET", "/v1/models")}
AI_SDK = f"{API}/ai-sdk"
CHAT_ROUTES = {"stream": "GET", "messages": "GET", "stop": "POST"}
OTHER_ROUTES |= {
    ("POST", AI_SDK),
    *((verb, f"{AI_SDK}/{{chatId}}/{end}") for end, verb in CHAT_ROUTES.items()),
}
OPENAI_ROUTES = {
    (verb, f"/v1/{path}")
    for path, verbs in {
        "models": "GET",
        "models/{model}": "GET",
        "chat/completions": "POST",
        "responses": "POST",
        "responses/compact": "POST",
        "responses/input_tokens": "POST",
        "responses/{id}": "GET DELETE",
        "responses/{id}/cancel": "POST",
        "responses/{id}/input_items": "GET",
        "conversations": "POST",
        "conversations/{id}": "GET POST DELETE",
        "conversations/{id}/items": "GET POST",
        "conversations/{id}/items/{item}": "GET DELETE",
    }.items()
    for verb in verbs.split()
}
OTHER_ROUTES |= OPENAI_ROUTES
OPENAI_REQUESTS = {
    "/v1/chat/completions": {"model": "assistant", "messages": [{"role": "user", "content": "Hello."}]},
    "/v1/responses": {"model": "assistant", "input": "Hello."},
}
UNKNOWN_STORED_KEY = f"phk_{'0' * 12}_{'0' * 64}"
UNKNOWN_USER_TOKEN = f"phu_{'0' * 64}"


def ag_ui(thread, *texts, **more):
    messages = [{"id": text, "role": "user", "content": text} for text in texts]
    return {"threadId": thread, "runId": "run", "messages": messages, **more}


def use_chat(chat, text):
    return {"id": chat, "message": {"id": text, "role": "user", "parts": [{"type": "text", "text": text}]}}


async def channel_to(deployment):
    return await deployment.stack.enter_async_context(plain_channel(deployment.listening.address))


async def test_each_rpc_admits_the_roles_that_it_should_and_nobody_else(deployment):
    await deployment.start(**TENANTS)
    keys = {role: await deployment.key("acme", role) for role in Role}
    admin, owner = keys[Role.ADMIN], deployment.listening.api_key
    wrong = [None, "", "Bearer", "Bearer ", "Bearer wrong", admin, f"Basic {admin}", f"Bearer {owner}x"]
    token = await deployment.client(admin).user_token("grace")
    wrong += [f"Bearer {UNKNOWN_USER_TOKEN}", f"Bearer {digest_of(token)}"]
    channel = await channel_to(deployment)
    rpcs = await reflected(channel)

    async def check(name, rpc):
        for header in [*wrong, f"Bearer {UNKNOWN_STORED_KEY}", f"Bearer {digest_of(admin)}"]:
            assert verdict(await over_grpc(channel, rpc, {}, header)) == "BAD_KEY", (name, header)
        for role, key in [*keys.items(), (Role.ADMIN, owner)]:
            due = (
                "BAD_KEY"
                if name not in OF_USERS
                else "admitted"
                if role >= OF_USERS[name][0]
                else "FORBIDDEN"
            )
            assert verdict(await over_grpc(channel, rpc, {}, f"Bearer {key}")) == due, (name, role)
        due = "admitted" if name in FOR_END_USERS else "FORBIDDEN" if name in OF_USERS else "BAD_KEY"
        assert verdict(await over_grpc(channel, rpc, {}, f"Bearer {token}")) == due, name

    await asyncio.gather(*(check(name, rpc) for name, rpc in rpcs.items()))
    assert rpcs.keys() == OF_USERS.keys() | OF_SERVICES.keys() == {rpc.name for rpc in every_rpc()}


async def test_each_route_admits_the_roles_that_it_should_and_nobody_else(deployment, monkeypatch):
    routers, build = [], Router.__init__
    monkeypatch.setattr(
        Router, "__init__", lambda self, *a, **k: routers.append(self) or build(self, *a, **k)
    )
    await deployment.start(**TENANTS)
    served = {(verb, r.path) for router in routers for r in router.routes for verb in r.methods - {"HEAD"}}
    assert (
        served == {(ROUTE_OF[name].verb, ROUTE_OF[name].path) for name in PUBLIC} | OTHER_ROUTES | OPEN_ROUTES
    )

    keys = [(role, await deployment.key("acme", role)) for role in Role]
    token = await deployment.client().user_token("grace")
    for_end_users = FOR_END_USERS | {"AG-UI, reading", "AG-UI, talking"}
    for_end_users |= {"useChat, reading", "useChat, talking"}
    wrong = [(None, key) for key in (None, "wrong", UNKNOWN_STORED_KEY, UNKNOWN_USER_TOKEN)]
    for role, key in [*wrong, *keys, (Role.USER, token)]:
        http, judge = deployment.http(key), deployment.http(key, judge=True)
        calls = {name: (needed, over_http(http, name, {})) for name, (needed, _) in PUBLIC.items()} | {
            "AG-UI, reading": (Role.VIEWER, fetch(http, "POST", f"{API}/ag-ui", json=ag_ui("unread"))),
            "AG-UI, talking": (Role.USER, fetch(http, "POST", f"{API}/ag-ui", json=ag_ui("t", "Hello."))),
            "useChat, reading": (Role.VIEWER, fetch(http, "GET", f"{AI_SDK}/unread/messages")),
            "useChat, talking": (Role.USER, fetch(http, "POST", AI_SDK, json=use_chat("u", "Hello."))),
            "System One": (Role.USER, fetch(judge, "POST", "/v1/systemone", json={})),
            "its models": (Role.USER, fetch(judge, "GET", "/v1/models")),
        }
        answers = await asyncio.gather(*(pending for _, pending in calls.values()))
        assert dict(zip(calls, map(verdict, answers), strict=True)) == {
            name: "BAD_KEY"
            if not role
            else "admitted"
            if role >= needed and (key != token or name in for_end_users)
            else "FORBIDDEN"
            for name, (needed, _) in calls.items()
        }, role
        for path, body in OPENAI_REQUESTS.items() if role else ():
            is_forbidden = (await http.post(path, json=body)).status_code == 403
            assert is_forbidden == (role < Role.USER), (path, role)
        for verb, path in () if role else OPENAI_ROUTES:
            assert (await http.request(verb, path, json={})).status_code == 401, (verb, path)


@pytest.mark.parametrize("store", ["sqlite"])
@pytest.mark.parametrize("is_shared", [True, False])
async def test_a_services_key_opens_only_what_that_service_calls(rig, is_shared):
    own = {name: KEYS.service if is_shared else f"key-of-{name}" for name in ("session", "runner", "tools")}
    rig.configure(
        access={} if is_shared else {"services": {name: [digest_of(key)] for name, key in own.items()}}
    )
    hosts = [
        await rig.run(name, keys=Keys(KEYS.user, own.get(name, own["tools"])))
        for name in ("session", "tools", "runner", "judge")
    ]
    rig.model.script(say(call("list_files", {})), say("Done."))
    assert (await rig.client.run("Go.")).answer == "Done."

    walked = set()
    for host in hosts:
        async with plain_channel(host.address) as channel:
            for name, rpc in (await reflected(channel)).items():
                walked.add(name)
                allowed = {own[service] for service in OF_SERVICES.get(name, ())}
                for key in {*own.values(), KEYS.service}:
                    found = verdict(await over_grpc(channel, rpc, {}, f"Bearer {key}"))
                    assert (found == "admitted") == (key in allowed), (name, key)
    assert walked == OF_USERS.keys() | OF_SERVICES.keys()


class Unlisted:
    """A service whose one RPC has no `(access)` option."""

    PROTO = """
        name: "unlisted.proto" package: "tests" dependency: "google/protobuf/empty.proto"
        service {
          name: "Unlisted"
          method { name: "Call" input_type: ".google.protobuf.Empty" output_type: ".google.protobuf.Empty" }
        }
    """

    def __init__(self):
        self.calls = 0
        pool = descriptor_pool.Default()
        pool.Add(text_format.Parse(self.PROTO, FileDescriptorProto()))
        self.rpc = pool.FindMethodByName("tests.Unlisted.Call")

    def register(self, server):
        handlers = {"Call": grpc.unary_unary_rpc_method_handler(self.call)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("tests.Unlisted", handlers)])
        return ["tests.Unlisted"]

    async def call(self, request, context):
        self.calls += 1
        return Empty().SerializeToString()


async def test_an_rpc_with_no_access_option_is_refused_to_everybody():
    server, service = RpcServer(KEYS, "127.0.0.1", 0), Unlisted()
    await server.start([service])
    try:
        async with plain_channel(f"127.0.0.1:{server.port}") as channel:
            for header in (f"Bearer {KEYS.user}", f"Bearer {KEYS.service}", None):
                assert verdict(await over_grpc(channel, service.rpc, {}, header)) == "BAD_KEY"
    finally:
        await server.stop()

    assert service.calls == 0


def comparable(answer):
    """Without what differs between two runs of the same thing: ids, times and the noise of floats."""
    text = re.sub(r"\b([a-z]{3,4})_[0-9a-f]{20,}", r"\1", json.dumps(answer))
    timed = re.compile("time(?!r)|ms$|seconds|latency", re.IGNORECASE)
    return json.loads(
        text,
        parse_float=lambda number: round(float(number), 1),
        object_hook=lambda members: {name: v for name, v in members.items() if not timed.search(name)},
    )


@pytest.mark.timeout(300)
@pytest.mark.parametrize("transport", ["grpc", "http"])
async def test_a_tenant_gets_the_answers_that_it_would_get_if_no_other_existed(
    deployment, model, receiver, transport
):
    always_asks = {"mode": "enforce", "tools": ["send"], "allow_above": 1, "deny_below": 0, "budget": 60}
    guarded = {"tools": ["send"], "guard": always_asks, "subagents": ["desk"]}
    await deployment.start(
        agents={"assistant": guarded} | DESK_AGENT,
        webhooks={"all": receiver.config(events=["action.pending"])},
        **TENANTS,
    )
    channel = await channel_to(deployment)
    rpcs = await reflected(channel)
    keys = {tenant: await deployment.key(tenant, Role.ADMIN, "boss") for tenant in ("first", "acme", "rival")}
    http_of = {tenant: deployment.http(key) for tenant, key in keys.items()}
    reads = [name for name, (role, _) in PUBLIC.items() if role is Role.VIEWER]

    async def ask(tenant, name, ids, given=None):
        document = aimed(given or PUBLIC[name][1], ids)
        if transport == "http":
            return await over_http(http_of[tenant], name, document)
        # From a user, the header by which services name a tenant means nothing.
        return await over_grpc(
            channel, rpcs[name], document, f"Bearer {keys[tenant]}", (TENANT_HEADER, "acme")
        )

    async def walk(tenant, ids):
        answers = {}
        if transport == "http":
            http, path = http_of[tenant], f"{API}/ag-ui"
            resume = [{"interruptId": ids["request"], "status": "resolved", "payload": True}]
            answers["AG-UI"] = await fetch(http, "POST", path, json=ag_ui(ids["session"], "Mine now."))
            answers["AG-UI by name"] = (await http.post(path, json=ag_ui("ledger"))).text
            answers["AG-UI resuming"] = (await http.post(path, json=ag_ui("ledger", resume=resume))).text
            answers["useChat"] = await fetch(http, "POST", AI_SDK, json=use_chat(ids["session"], "Mine now."))
            for end, verb in CHAT_ROUTES.items():
                for by, chat in (("id", ids["session"]), ("name", "ledger")):
                    reply = await http.request(verb, f"{AI_SDK}/{chat}/{end}")
                    answers[f"useChat {end} by {by}"] = reply.status_code, reply.text
            judge = deployment.http(keys[tenant], judge=True)
            answers["System One"] = await fetch(judge, "POST", "/v1/systemone", json=SYSTEM_ONE)
        answers |= {f"{name}, filtered": await ask(tenant, name, ids, by) for name, by in FILTERS.items()}
        answers |= {name: await ask(tenant, name, ids) for name in PUBLIC}
        assert answers["WhoAmI"].pop("tenant") == tenant
        assert answers["CreateUserToken"].pop("token")
        return comparable(answers)

    # A question's key comes from its text, so all tenants have the same one.
    question = (await ask("acme", "Decide", {}))["answers"]["q"]["questionKey"]
    kinds = {"session": "ses", "turn": "turn", "request": "req", "decision": "dec", "timer": "timer"}
    kinds["note"] = "note"
    unknown = {name: mint(kind) for name, kind in kinds.items()} | {"question": question, "input": "1"}
    stranger = deployment.client(await deployment.key("stranger", Role.USER))
    await stranger.export_session((await stranger.run("Hello.")).session_id, export := io.BytesIO())
    alone = await walk("first", unknown | {"delivery": mint("msg"), "export": export.getvalue().decode()})

    acme = deployment.client(keys["acme"])
    session = await acme.create_session(name="ledger", user="ada", idempotency_key="same")
    ada = deployment.client(await acme.user_token("ada"))
    await acme.run("Something else.", idempotency_key="same-run")
    model.script(say(call("delegate", {"agent": "desk", "task": "Where are you?"})))
    await acme.run("Ask the desk.", session_id=session)
    model.script(say(call("send", {"label": "private"})))
    turn = await acme.run("Send it.", session_id=session)
    await acme.run("What time do you open?", agent="desk")
    queued = await acme.submit(session, "And then this.")
    await acme.export_session(session, export := io.BytesIO())
    await acme.import_session(io.BytesIO(export.getvalue()), name="copy", idempotency_key="same-import")
    while not (delivered := [d async for d in acme.list_deliveries(status=DELIVERY_STATUS_DELIVERED)]):
        await asyncio.sleep(0.02)
    await acme.create_schedule("digest", "@yearly", "Sum up.", paused=True)
    ids = {
        "input": str(queued.input_seq),
        "timer": (await acme.submit(session, "And later this.", after=86_400)).timer_id,
        "note": (await acme.add_note("grace", "Likes coffee.", idempotency_key="same-note")).note_id,
        "delivery": delivered[0].delivery_id,
        "export": export.getvalue().decode(),
        "session": session,
        "turn": turn.turn_id,
        "request": (await acme.pending(session))[0].request_id,
        "decision": (await acme.sample_decisions("desk")).decisions[0].decision_id,
        "question": (await ask("acme", "Teach", {}))["lesson"]["questionKey"],
    }
    assert (await ask("acme", "SaveComparisons", ids))["saved"] == 1
    before = {name: await ask("acme", name, ids) for name in reads}
    # Each read does find something for its owner, or the comparison below would show nothing.
    assert [name for name in reads if "refused" in before[name]] == []
    assert [name for name in reads if comparable(before[name]) == alone[name]] == [
        "ListAgents",
        "ListAgentTools",
    ]
    for name, by in FILTERS.items():
        assert comparable(await ask("acme", name, ids, by)) != alone[f"{name}, filtered"]

    beside_acme = await walk("rival", ids)

    assert beside_acme == alone
    assert {name: await ask("acme", name, ids) for name in reads} == before
    assert (await ada.get_session("ledger")).session_id == session


@pytest.mark.parametrize("transport", ["grpc", "packed", "http"])
async def test_a_user_token_gets_the_answers_that_it_would_get_if_no_other_user_existed(
    deployment, model, transport
):
    assistant = {"tools": ["send"], "subagents": ["helper"]}
    await deployment.start(agents={"assistant": assistant, "helper": {}})
    owner, channel = deployment.client(), await channel_to(deployment)
    rpcs = await reflected(channel)
    tokens = {user: await owner.user_token(user) for user in ("first", "ada", "rival")}
    http_of = {user: deployment.http(token) for user, token in tokens.items()}
    requests = [(name, document) for name, (_, document) in PUBLIC.items()]
    requests[:0] = [
        ("ListSessions", {"parentSessionId": "$session"}),
        ("ListSessions", {"text": "ledger private"}),
        ("ListSessions", {"user": "ada"}),
        ("ListNotes", {"user": "ada"}),
        ("ListNotes", {"query": "private"}),
        ("AddNote", {"text": "Private.", "idempotencyKey": "same-note"}),
        *(("GetSession", {"sessionId": name}) for name in ("$session", "$child", "$fork", "$stored", "mine")),
        *(("GetSnapshot", {"sessionId": name}) for name in ("$child", "$fork", "$nobodys")),
        ("Respond", ACTION | {"result": "Paid."}),
    ]
    requests.append(("CreateSession", {"name": "mine", "idempotencyKey": "her-key"}))

    async def ask(user, name, document, ids):
        if transport == "http":
            return await over_http(http_of[user], name, aimed(document, ids))
        send = over_packed if transport == "packed" and is_packable(rpcs[name]) else over_grpc
        return await send(channel, rpcs[name], aimed(document, ids), f"Bearer {tokens[user]}")

    async def walk(user, ids):
        answers = [await ask(user, name, document, ids) for name, document in requests]
        if transport == "http":
            resume = [{"interruptId": ids["request"], "status": "cancelled"}]
            for body in (
                ag_ui(ids["session"], "Mine now."),
                ag_ui(ids["session"], resume=resume),
                ag_ui("hers"),
            ):
                answers.append((await http_of[user].post(f"{API}/ag-ui", json=body)).text)
        return json.dumps(comparable(answers)).replace(user, "USER")

    kinds = {"turn": "turn", "request": "req", "decision": "dec", "delivery": "msg", "timer": "timer"}
    kinds["note"] = "note"
    kinds |= dict.fromkeys(("session", "child", "fork", "nobodys"), "ses")
    stored = "mine~" + hashlib.sha256(b'["ada"]').hexdigest()[:16]
    unknown = {name: mint(kind) for name, kind in kinds.items()}
    unknown |= {"question": "q", "input": "1", "export": "", "stored": stored}
    alone = await walk("first", unknown)

    ada = deployment.client(tokens["ada"])
    session = await owner.create_session(name="ledger", user="ada", idempotency_key="same")
    for name in ("mine", "hers"):
        await ada.run(
            "Private.", session_id=await ada.create_session(name=name, idempotency_key=f"her-{name}")
        )
    await ada.create_session(idempotency_key="her-key")
    await ada.run("Something else.", idempotency_key="same-run")
    model.script(say(call("delegate", {"agent": "helper", "task": "Look."})))
    await ada.run("Ask the helper.", session_id=session)
    fork = await owner.fork_session(session)
    model.script(say(call("send", {"label": "private"})))
    turn = await ada.run("Send the private ledger.", session_id=session)
    ids = unknown | {
        "session": session,
        "fork": fork,
        "note": (await ada.add_note("ada", "Private.", idempotency_key="same-note")).note_id,
        "child": (await anext(owner.list_children(session))).session_id,
        "nobodys": await owner.create_session(),
        "turn": turn.turn_id,
        "request": (await ada.pending(session))[0].request_id,
        "input": str((await ada.submit(session, "And then this.")).input_seq),
        "timer": (await ada.submit(session, "And later this.", after=86_400)).timer_id,
    }
    assert (await owner.get_session(stored)).user == "ada"
    reads = [
        (n, document) for n, (role, document) in PUBLIC.items() if n in FOR_END_USERS and role is Role.VIEWER
    ]
    before = [await ask("ada", *read, ids) for read in reads]
    assert [answer for answer in before if "refused" in answer] == []

    assert await walk("rival", ids) == alone
    assert [await ask("ada", *read, ids) for read in reads] == before


@pytest.mark.parametrize("transport", ["grpc", "http"])
async def test_another_tenants_worker_can_do_nothing_with_a_calls_ticket(deployment, model, transport):
    assistant = {"tools": ["refund"], "allow": ["refund"]}
    await deployment.start(agents={"assistant": assistant}, tools={"remote": ["refund"]}, **TENANTS)
    keys = {tenant: await deployment.key(tenant, Role.ADMIN) for tenant in ("acme", "rival")}
    acme, channel = deployment.client(keys["acme"]), await channel_to(deployment)
    rpcs, http_of = await reflected(channel), {tenant: deployment.http(key) for tenant, key in keys.items()}
    fill(declaration := ServeToolsRequest(), PUBLIC["ServeTools"][1])
    offers = RemoteToolServiceStub(channel).ServeTools(declaration, metadata=bearer(keys["acme"]))
    await offers.read()
    model.script(say(call("refund", {})))
    session = await acme.create_session()
    turn = await acme.submit(session, "Refund it.")
    ticket = {"ticket": (await offers.read()).call.ticket}

    async def ask(tenant, name, **more):
        document = PUBLIC[name][1] | ticket | more
        if transport == "http":
            return await over_http(http_of[tenant], name, document)
        return await over_grpc(channel, rpcs[name], document, f"Bearer {keys[tenant]}")

    assert not (await ask("rival", "ClaimToolCall")).get("granted")
    assert (await ask("acme", "ClaimToolCall"))["granted"]
    await ask("rival", "FinishToolCall")
    await ask("acme", "FinishToolCall", result={"text": "Refunded."})

    await acme.wait(session, turn.turn_id)
    offers.cancel()
    assert [e.call.result.text for e in await acme.transcript(session) if e.HasField("call")] == ["Refunded."]
