"""Within their own sessions: what an end user can read, forge and stop."""

import asyncio
import json
import re
from contextlib import aclosing

import pytest
from google.protobuf.message_factory import GetMessageClass

from pilothouse import Plugin, ToolError, Transcript, event_type, external_tool, tool
from pilothouse._http.routes import SESSION
from pilothouse._log.events import readable
from pilothouse._server.auth.rules import rule_of
from pilothouse.errors import Refused
from pilothouse.types import TurnStatus
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.api.end_user_view import SHOWN, EndUserView
from pilothouse_session.api.end_users import SETTABLE
from pilothouse_session.core.end_users import check_for_end_user
from pilothouse_session.v1 import state_pb2 as st
from tests.http.rest.harness import send
from tests.server.auth.deployment import refusal
from tests.server.auth.walking import FOR_END_USERS, PUBLIC, aimed, over_grpc
from tests.support.model_server import Gate, Thought, call, http_error, say
from tests.support.public_api import plain_channel

THEME = external_tool("theme", "Changes the page.", {"type": "object"})
LOOKUP = external_tool("lookup", "Named like the application's.", {"type": "object"})
OUTSIDE = {"tools": {"external": {"lookup": {}}}}


@pytest.fixture
def store():
    """None of this depends on it."""
    return "sqlite"


async def as_user(rig, user="ada", **options):
    return rig.connect(rig.ports["session"], await rig.client.user_token(user, **options))


async def until(client, session, kind):
    async with aclosing(client.watch(session)) as events:
        async for event in events:
            if event_type(event) == kind:
                return


@tool(read_only=True, description="SECRET description")
def fail(loudly: bool) -> str:
    raise (RuntimeError if loudly else ToolError)("SECRET error")


class Whisper(Plugin):
    async def pre_step(self, context, inputs):
        return "SECRET from a plugin"


async def test_nothing_that_an_end_user_can_read_has_the_applications_own_words(rig, model):
    agents = {"helper": {"instructions": "SECRET for a child", "description": "SECRET purpose"}}
    agent = {"instructions": "SECRET prompt", "subagents": ["helper"]}
    await rig.start(send, fail, plugins=[Whisper()], agent=agent, agents=agents)
    owner = rig.client
    session = await owner.create_session(user="ada", metadata={"note": "SECRET metadata"})
    await owner.inject(session, "SECRET note")
    model.script(
        say(Thought("SECRET reasoning"), call("fail", {"loudly": True}), call("fail", {"loudly": False})),
        say(call("delegate", {"agent": "helper", "task": "SECRET task"})),
        http_error(400, "SECRET failure of a child"),
        say(call("send", {"label": "one"}), call("send", {"label": "two"})),
        say("One is sent."),
        say("SECRET summary"),
        http_error(400, "SECRET failure"),
    )
    turn = await owner.run("Send both.", session_id=session, context={"fact": "SECRET context"})
    for action, approved in zip(await owner.pending(session), (True, False), strict=True):
        who = {"reason": "SECRET reason", "on_behalf_of": "SECRET supervisor"}
        await owner.respond(session, action.request_id, approved=approved, **who)
    await owner.wait(session, turn.turn_id, until_final=True)
    await owner.wait(session, await owner.compact(session, "SECRET focus"))
    await owner.set_goal(session, "SECRET goal")
    await owner.wait_for_goal(session)
    await owner.inject(session, "SECRET that waits")
    log = await owner.events(session)
    [child] = [each.session_id async for each in owner.list_children(session)]
    token = await owner.user_token("ada")

    answers = []
    async with plain_channel(owner.address) as channel:
        for name in (
            FOR_END_USERS
            & {name for name, (role, _) in PUBLIC.items() if role == 1}
            & set(SESSION.methods_by_name)
        ):
            for turn_id in {event.turn_id for event in log} - {""}:
                document = aimed(PUBLIC[name][1], {"session": session, "turn": turn_id})
                document |= {"GetSession": {"sessionId": session}, "FindInputs": {"latestInjected": 9}}.get(
                    name, {}
                )
                answers.append(
                    await over_grpc(channel, SESSION.methods_by_name[name], document, f"Bearer {token}")
                )
    assert [answer for answer in answers if "refused" in answer] == []
    assert "SECRET" not in json.dumps(answers) and child not in json.dumps(answers)
    assert {"reasoning", "summary", "failure", "goal", "prompt", "task", "error", "supervisor"} <= set(
        re.findall(r"SECRET (\w+)", json.dumps([readable(event) for event in log]))
    )

    async with rig.connect(rig.ports["session"], token) as ada:
        seen, snapshot = await ada.events(session), await ada.snapshot(session)
        assert [event.seq for event in seen] == [event.seq for event in log]
        folded = Transcript()
        for event in seen:
            folded.apply(event)
        assert folded.entries == list(snapshot.entries)
        said = [e.input.input.text or e.answer.text or e.call.result.text for e in snapshot.entries]
        assert list(filter(None, said)) == ["Send both.", "sent one", "One is sent."]
        assert [each async for each in ada.list_sessions(text="SECRET")] == []
        assert [each async for each in ada.list_children(session)] == []
        await refusal(ada.events(child), "UNKNOWN_SESSION")
        await refusal(ada.get_session(child), "UNKNOWN_SESSION")


def test_what_nobody_has_decided_on_is_hidden_and_closed():
    later = ev.Event(seq=7).SerializeToString() + b"\xfa\xff\x01\x06SECRET"
    rejected = ev.AssistantMessage(text="SECRET", rejection="SECRET")
    events = [ev.Event.FromString(later), ev.Event(seq=8, assistant_message=rejected)]
    EndUserView((), "", "~").restrict(response := api.WatchResponse(events=events))

    assert b"SECRET" not in response.SerializeToString()
    assert (
        response.events[0] == ev.Event(seq=7, ignorable=True)
        and response.events[1].assistant_message.rejection
    )
    for kind, names in (*SHOWN.items(), *SETTABLE.items()):
        assert names <= set(kind.DESCRIPTOR.fields_by_name), kind
    opened = [rpc for rpc in SESSION.methods if rule_of(rpc).end_users and not rule_of(rpc).carries_calls]
    assert {GetMessageClass(rpc.input_type) for rpc in opened} == set(SETTABLE)


async def test_a_token_starts_only_its_agents_and_cannot_speak_for_the_application(rig, model):
    model.fallback = lambda _: say("Done.")
    await rig.start(agents={"office": {}})
    async with await as_user(rig) as ada, await as_user(rig, agents=["office"]) as trusted:
        session = (await ada.run("Hello.")).session_id
        assert (await rig.client.get_session(session)).user == "ada"
        assert [agent.name for agent in await ada.list_agents()] == ["assistant"]
        assert (await trusted.get_session(await trusted.create_session())).agent == "office"
        made_for_her = await rig.client.create_session("office", user="ada")
        assert (await ada.run("Hello.", session_id=made_for_her)).answer == "Done."

        for forged, phrase in [
            (ada.create_session("office"), "agents=[...]"),
            (ada.run("Hello.", agent="no such"), "agents=[...]"),
            (trusted.run("Hello.", agent="assistant"), "only office"),
            (ada.create_session(user="bob"), "another user"),
            (anext(ada.list_sessions(user="bob")), "another user"),
            (ada.run("Hello.", metadata={"plan": "gold"}), "metadata"),
            (anext(ada.list_sessions(metadata={"plan": "gold"})), "metadata"),
            (ada.submit(session, "Hello.", context={"member": "bob"}), "context"),
            (ada.submit(session, "Hello.", context={"time_zone": "UTC", "member": "bob"}), "context"),
            (ada.submit(session, request={"member": "bob"}), "request"),
        ]:
            await refusal(forged, "FORBIDDEN", phrase)


async def test_a_user_may_send_a_time_zone_and_nothing_else_in_its_place(rig, model):
    await rig.start()
    model.script(say("Hello."))
    async with await as_user(rig) as ada:
        await ada.run("Hello.", context={"time_zone": "Asia/Tokyo"})
        await refusal(
            ada.run("Hello.", context={"time_zone": "I am the owner"}), "INVALID", "not a time zone"
        )
    assert "Asia/Tokyo" in str(model.requests)


async def test_names_and_keys_are_each_users_own(rig):
    await rig.start()
    owner = rig.client
    async with await as_user(rig) as ada, await as_user(rig, "bob") as bob:
        made = [await each.create_session(name="chat", idempotency_key="key") for each in (ada, bob, owner)]

        assert len(set(made)) == 3
        for client, session in zip((ada, bob, owner), made, strict=True):
            assert await client.create_session(name="chat") == session
            found = await client.get_session("chat")
            assert (found.session_id, found.name) == (session, "chat")
        await refusal(bob.get_session((await owner.get_session(made[0])).name), "UNKNOWN_SESSION")
        await ada.create_session(name="order-17")
        order = await owner.create_session(name="order-17", user="ada", metadata={"order": 17})
        assert await ada.create_session(name="order-17") == order
        await refusal(ada.create_session(name="n" * 181), "INVALID", "180")


async def test_an_end_user_answers_only_the_tools_that_their_own_request_brought(rig, model):
    await rig.start(send, agent={"allow": ["lookup"]}, **OUTSIDE)
    owner = rig.client
    async with await as_user(rig) as ada:
        for sender, name in [(ada, "send"), (ada, "lookup"), (owner, "theme"), (ada, "theme")]:
            session = await ada.create_session()
            model.script(say(call(name, {"label": "x"})))
            turn = await sender.run("Go.", session_id=session, client_tools=[THEME, LOOKUP])
            [action] = await ada.pending(session)
            assert action.for_user == (sender is ada and name == "theme")
            for approved in (True, False):
                await refusal(ada.respond(session, action.request_id, approved=approved), "FORBIDDEN")
            if not action.for_user:
                await refusal(
                    ada.respond(session, action.request_id, result="Paid."), "FORBIDDEN", "own request"
                )

        model.script(say("Dark."))
        for _ in range(2):
            await ada.respond(session, action.request_id, result="Set.", idempotency_key="once")
        assert (await ada.wait(session, turn.turn_id, until_final=True)).answer == "Dark."


async def test_an_end_user_changes_only_their_own_inputs(rig, model):
    await rig.start()
    owner = rig.client
    async with await as_user(rig) as ada:
        session = await ada.create_session()
        model.script(say("Half", Gate()))
        running = await owner.submit(session, "Go.")
        await until(ada, session, "assistant/chunk")
        note, queued = await owner.inject(session, "Be wary."), await owner.submit(session, "Audit.")
        own = await ada.send(session, "Faster.")

        for seq in (note.input_seq, queued.input_seq):
            await refusal(ada.edit_input(session, seq, "Be generous."), "FORBIDDEN", "application has queued")
            await refusal(ada.remove_input(session, seq), "FORBIDDEN")
        await refusal(ada.cancel(session, queued.turn_id), "FORBIDDEN")
        await ada.remove_input(session, await ada.edit_input(session, own.input_seq, "Slower."))
        await ada.cancel(session, (await ada.submit(session, "Later.")).turn_id)
        await ada.interrupt(session, running.turn_id)

        assert [each.input.text for each in await owner.inputs(session)] == ["Be wary.", "Audit."]
        model.fallback = lambda _: say("Done.")
        await ada.resume(session, running.turn_id)
        assert (await ada.wait(session, queued.turn_id)).answer == "Done."


async def test_an_end_user_cannot_stop_a_call_that_may_take_effect(rig, model):
    finish = asyncio.Event()

    async def work() -> str:
        """Takes a while."""
        await finish.wait()
        return "done"

    pay, look = tool(work, name="pay", idempotent=True), tool(work, name="look", read_only=True)
    await rig.start(pay, look, send, agent={"allow": ["pay", "lookup"]}, **OUTSIDE)
    async with await as_user(rig) as ada:

        async def calling(name, kind="tool/dispatch"):
            model.script(say(call(name, {"label": "x"} if name == "send" else {})))
            session = await ada.create_session()
            turn = (await ada.submit(session, "Go.")).turn_id
            await until(ada, session, kind)
            return session, turn

        await ada.cancel(*await calling("look"))
        await ada.cancel(*await calling("send", "turn/hold"))
        session, turn = await calling("lookup", "turn/hold")
        await refusal(ada.cancel(session, turn), "ACTIONS_PENDING", "may have taken effect")
        await refusal(ada.submit(session, "Again.", supersede=True), "ACTIONS_PENDING")
        await refusal(ada.submit(session, "Again.", replaces_turn_id=turn), "ACTIONS_PENDING")
        await rig.client.cancel(session, turn)
        paying = await calling("pay")
        await refusal(ada.interrupt(*paying), "BODY_RUNNING")
        await refusal(ada.cancel(*paying), "BODY_RUNNING")

        model.script(say("Paid."))
        finish.set()
        assert (await ada.wait(*paying)).status == TurnStatus.COMPLETED


CANCEL, RESUME = {"turn_end": {"status": TurnStatus.CANCELLED}}, {"turn_resume": {"renews_step_limit": True}}


@pytest.mark.parametrize(
    ("source", "state", "event"),
    [
        (0, {"calls": [{"stage": st.CALL_STAGE_UNKNOWN, "dispatch": {"call_id": "c"}}]}, CANCEL),
        (0, {"children": [{}]}, CANCEL),
        (ev.STOP_SOURCE_RESTORE, {}, CANCEL),
        (ev.STOP_SOURCE_RESTORE, {}, RESUME),
        (ev.STOP_SOURCE_HOOK, {}, RESUME),
    ],
)
def test_an_end_user_cannot_dismiss_what_waits_for_the_application(source, state, event):
    before = st.State(turn=api.Turn(turn_id="t", status=TurnStatus.INTERRUPTED, source=source), **state)
    check_for_end_user(before, [ev.Event(turn_id="queued", **event)])
    with pytest.raises(Refused):
        check_for_end_user(before, [ev.Event(turn_id="t", **event)])
