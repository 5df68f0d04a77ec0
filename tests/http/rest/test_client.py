"""The Python client's methods for images, schemas, goals, budgets, the queue and copies."""

import asyncio
import base64
import datetime
import inspect
import io

import pytest
from pydantic import BaseModel, Field

from pilothouse import AsyncClient, Client, Refused, parse_answer
from pilothouse._cli.explain import explain
from pilothouse._common import uploads
from pilothouse._common.limits import MAX_ATTACHMENT_BYTES
from pilothouse._log.transcript import Transcript, transcript
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from tests.support.model_server import Gate, call, http_error, say

PNG, JPEG = b"\x89PNG\r\n\x1a\n...", b"\xff\xd8\xff\xe0..."
MET = call("finish_goal", {"status": "met", "reason": "All counted."})
on_shared_loop = pytest.mark.asyncio(loop_scope="module")


class Visit(BaseModel):
    guest: str = Field(alias="guestName")
    day: datetime.date


def test_the_blocking_client_has_every_method():
    public = {name for name, _ in inspect.getmembers(AsyncClient, callable) if not name.startswith("_")}
    assert public - set(vars(Client)) == set()


@on_shared_loop
async def test_an_image_is_bytes_or_a_path_and_its_type_comes_from_its_content(shared, tmp_path):
    (misnamed := tmp_path / "photo.png").write_bytes(JPEG)

    turn = await shared.client.run("Compare.", images=[PNG, misnamed, str(misnamed)])

    images = (await shared.client.transcript(turn.session_id))[0].input.input.images
    assert [(each.media_type, each.name, base64.b64decode(each.data)) for each in images] == [
        ("image/png", "", PNG),
        *[("image/jpeg", "photo.png", JPEG)] * 2,
    ]


@on_shared_loop
@pytest.mark.parametrize(
    ("given", "phrase"),
    [
        ({"images": PNG}, "not a list"),
        ({"images": [b"%PDF"]}, "image 1 is not a PNG"),
        ({"images": [PNG.ljust(MAX_ATTACHMENT_BYTES + 1)]}, "2 MiB"),
        ({"images": ["absent.png"]}, "cannot read the image absent.png"),
        ({"answer_schema": 5}, "answer schema is not a JSON object"),
        ({"request": Visit}, "request is not a JSON object"),
    ],
)
async def test_what_cannot_be_sent_is_named(shared, given, phrase):
    with pytest.raises(Refused, match=phrase):
        await shared.client.run("Go.", **given)


@on_shared_loop
async def test_an_answer_is_parsed_only_when_there_is_one(shared):
    shared.model.script(
        say('{"guestName": "Ada", "day": "2027-01-02"}'), say("Prose."), http_error(401, "no key")
    )

    typed = await shared.client.run("Who?", answer_schema=Visit)

    assert parse_answer(typed, Visit) == Visit(guestName="Ada", day=datetime.date(2027, 1, 2))
    assert parse_answer(typed) == {"guestName": "Ada", "day": "2027-01-02"}
    for phrase in ("is not JSON", "is failed"):
        with pytest.raises(Refused, match=phrase):
            parse_answer(await shared.client.run("Who?"))


@on_shared_loop
async def test_waiting_for_a_goal_ends_at_a_timeout_a_held_turn_or_its_last_answer(shared):
    client, gate = shared.client, Gate()
    session = await client.create_session()
    with pytest.raises(Refused, match="has no goal"):
        await client.wait_for_goal(session)
    shared.model.script(say("One", gate), say(call("send", {"label": "a"})), say(MET), say("Last words."))
    await client.set_goal(session, "Count.")

    assert (await client.wait_for_goal(session, timeout=0.01)).rounds == 1
    gate.open()
    held = await client.wait_for_goal(session)
    assert (held.status, held.rounds) == (ev.GOAL_STATUS_ACTIVE, 2)
    waiting = asyncio.create_task(client.wait_for_goal(session, until_final=True))
    await client.respond(session, (await client.pending(session))[0].request_id, approved=True)

    assert ((await waiting).status, (await waiting).reason) == (ev.GOAL_STATUS_MET, "All counted.")
    assert (await client.get_session(session)).preview == "Last words."


@on_shared_loop
async def test_limits_add_up_and_a_wrong_one_is_named(shared):
    session = await shared.client.create_session()
    await shared.client.set_budget(session, turn={"steps": 3})

    budget = await shared.client.set_budget(session, session={"tokens": 900})

    assert budget == ev.Budget(turn={"steps": 3}, session={"tokens": 900})
    for wrong in ({"step": 1}, {"steps": -1}, {"tokens": "many"}):
        with pytest.raises(Refused, match="limits are not valid"):
            await shared.client.set_budget(session, turn=wrong)


@on_shared_loop
async def test_a_failed_export_keeps_the_old_file_and_an_import_stops_at_the_limit(
    shared, tmp_path, monkeypatch
):
    (file := tmp_path / "kept.jsonl").write_text("Old.")
    with pytest.raises(Refused, match="ses_none"):
        await shared.client.export_session("ses_none", file)
    assert file.read_text() == "Old."

    monkeypatch.setattr(uploads, "MAX_IMPORT_BYTES", 3)
    with pytest.raises(Refused, match="over the limit"):
        await shared.client.import_session(file)


async def test_a_long_days_log_folds_alike_from_any_cut_and_explains_itself(web):
    schemas = {"request_schema": Visit.model_json_schema(), "answer_schema": {"type": "object"}}
    agents = {
        "assistant": {"tools": ["send"], "subagents": ["clerk"]},
        "clerk": {"tools": ["send"]},
        "desk": schemas,
    }
    client = (await web.start(agents=agents)).client
    session = await client.create_session()

    async def explained(turn_id):
        return explain(await client.events(session), turn_id)

    web.model.script(
        say(call("delegate", {"agent": "clerk", "task": "Send."})), say(call("send", {"label": "a"}))
    )
    first = await client.run("Begin. " * 300, session_id=session)
    (action,), (child,) = (
        await client.pending(session),
        [each async for each in client.list_children(session)],
    )
    assert (action.session_id, child.agent) == (child.session_id, "clerk")
    assert (await explained(first.turn_id)).way_out == f"answer {action.request_id}; or cancel it"

    second, third, fourth = [await client.submit(session, text) for text in ("2nd", "3rd", "4th")]
    await client.edit_input(session, await client.edit_input(session, second.input_seq, "2nd!"), "2nd!!")
    await client.remove_input(session, fourth.input_seq)
    assert [each.input.text for each in await client.inputs(session)] == ["2nd!!", "3rd"]
    assert [
        (e.input.input.text, e.input.state) for e in await client.transcript(session) if e.HasField("input")
    ][1:] == [
        ("2nd", api.INPUT_STATE_REPLACED),
        ("2nd!", api.INPUT_STATE_REPLACED),
        ("2nd!!", api.INPUT_STATE_ACCEPTED),
        ("3rd", api.INPUT_STATE_ACCEPTED),
        ("4th", api.INPUT_STATE_DISCARDED),
    ]
    await client.respond(session, action.request_id, approved=True)
    await client.wait(session, third.turn_id, until_final=True)
    await client.wait(session, compaction := await client.compact(session))
    await client.set_budget(session, turn={"steps": 1})
    web.model.script(say(MET))
    await client.set_goal(session, "Finish.")
    await client.wait_for_goal(session)
    last = (await client.wait(session, (await client.get_session(session)).turn_id)).turn_id
    assert (await explained(last)).way_out == "raise the turn's limit on steps, then resume it; or cancel it"

    await client.export_session(session, file := io.BytesIO())
    session = await client.import_session(io.BytesIO(file.getvalue()))
    log, whole = await client.events(session), await client.transcript(session)
    assert {"compaction", "goal_set", "goal_end", "budget", "copied"} < {e.WhichOneof("item") for e in whole}
    for cut in range(len(log)):
        viewer = Transcript(transcript(log[:cut]).entries, cut)
        for event in log[cut:]:
            viewer.apply(event)
        assert viewer.entries == whole
    told = {
        first.turn_id: [
            f"yes: clerk, as {child.session_id}",
            "yes: completed, steps 2",
            "it was imported from",
        ],
        second.turn_id: ["an edit took its place"],
        compaction: ["yes: from about", "a client asked", "it completed in a compaction"],
        last: ["round 1 of its goal", "yes: met (All counted.)"],
    }
    for turn_id, phrases in told.items():
        account = str(await explained(turn_id))
        assert [phrase for phrase in phrases if phrase not in account] == []

    web.model.script(say("{}"))
    typed = await client.run(agent="desk", request=Visit(guestName="Ada", day=datetime.date(2027, 1, 2)))
    assert (await client.transcript(typed.session_id))[
        0
    ].input.input.request == b'{"guestName":"Ada","day":"2027-01-02"}'
