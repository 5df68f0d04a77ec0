"""One response at a time: its body, its stream, and what is refused."""

import asyncio

import httpx
import openai
import pytest
from pydantic import BaseModel

from tests.http.responses.helpers import PAINT, ask, events, kinds, replayed, seen, session, sessions, user
from tests.http.rest.harness import peek
from tests.support.model_server import Gate, Thought, call, chunk, drop, http_error, raw, say
from tests.support.user_code import ROOT, blocks

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


class City(BaseModel):
    name: str


async def test_a_response_has_the_turn_and_reads_back_the_same(rig, ai, model):
    await rig.start(peek)
    model.script(say(Thought("Hm."), call("peek", {"label": "a"})), say("It is ", "a."))
    image = {"type": "input_image", "detail": "auto", "image_url": f"data:image/png;base64,{PNG}"}
    said = user([{"type": "input_text", "text": "Look."}, image])

    made = await ask(
        ai, [said], instructions="Be kind.", metadata={"job": "JOB-7"}, tools=[PAINT], user="ada"
    )

    assert (made.status, made.output_text, made.model) == ("completed", "It is a.", "assistant")
    assert kinds(made) == ["reasoning", "mcp_call", "message"]
    assert (made.output[0].content[0].text, made.output[1].output) == ("Hm.", "saw a")
    assert (made.usage.input_tokens, made.usage.output_tokens, made.usage.total_tokens) == (20, 10, 30)
    assert (made.instructions, made.metadata, made.tools[0].name) == ("Be kind.", {"job": "JOB-7"}, "paint")
    assert "Be kind." in seen(model)[0]
    assert PNG in str(seen(model))
    assert "JOB-7" not in str(model.requests)
    assert (await rig.client.get_session(session(made))).user == "ada"
    assert await ai.responses.retrieve(made.id) == made
    note, message = [each async for each in ai.responses.input_items.list(made.id, order="asc", limit=1)]
    assert (note.role, note.content[0].text) == ("developer", "Be kind.")
    assert [part.to_dict() for part in message.content] == said["content"]


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_another_replica_resumes_a_stream_at_any_event(rig, ai, replica, model):
    await rig.start(peek)
    gate = Gate()
    model.script(say("One ", gate, "moment.", call("peek", {"label": "a"})), say("Done."))
    first = []
    async with replica() as gone, await ask(gone, "Go.", stream=True, background=True) as stream:
        async for event in stream:
            first.append(event.to_dict())
            if event.type == "response.output_text.delta":
                break
    name = first[0]["response"]["id"]
    so_far = await ai.responses.retrieve(name)
    assert (so_far.status, so_far.output_text, so_far.background) == ("in_progress", "One ", True)

    rest = await ai.responses.retrieve(name, stream=True, starting_after=first[-1]["sequence_number"])
    gate.open()
    whole = first + [event.to_dict() async for event in rest]

    assert [each["sequence_number"] for each in whole] == list(range(len(whole)))
    assert whole[-1]["type"] == "response.completed"
    await rig.session.stop()
    rig.session = await rig.run("session")
    async with replica() as new:
        for last in range(len(whole)):
            assert await replayed(new, name, starting_after=last) == whole[last + 1 :]
        async with new.responses.stream(response_id=name, starting_after=3) as stream:
            assert (await stream.get_final_response()).output_text == "One moment.Done."


async def test_the_text_of_a_failed_attempt_is_not_in_the_response(rig, ai, model):
    await rig.start()
    gate = Gate()
    model.script(raw(chunk({"content": "Wro"}), gate, drop()), say("Right."))

    async with ai.responses.stream(model="assistant", input="Go.") as stream:
        async for event in stream:
            if event.type == "response.output_text.delta":
                gate.open()
        final = await stream.get_final_response()

    assert (final.output_text, [each.status for each in final.output]) == (
        "Right.",
        ["incomplete", "completed"],
    )


async def test_a_typed_answer_is_the_only_text(rig, ai, model):
    await rig.start(peek)
    replies = [say("Looking.", call("peek", {"label": "a"})), say('{"nam": 1}'), say('{"name": ', '"Oslo"}')]
    model.script(*replies, *replies)

    parsed = await ai.responses.parse(model="assistant", input="Where?", text_format=City)
    async with ai.responses.stream(model="assistant", input="Where?", text_format=City) as stream:
        streamed = await stream.get_final_response()

    for each in (parsed, streamed):
        assert each.output_parsed == City.model_validate_json(each.output_text) == City(name="Oslo")
        assert (each.text.format.name, each.text.format.schema_["required"]) == ("City", ["name"])


async def test_a_cut_answer_is_incomplete_and_a_failure_can_be_resumed(rig, ai, model):
    await rig.start()
    model.script(say("Half", finish_reason="length"), http_error(400, "No such thing."), say("Whole."))

    cut = await ask(ai, "Go.")
    *_, last = await events(ask(ai, "More.", cut, stream=True))
    failed = await ai.responses.retrieve(last["response"]["id"])
    resumed = await ask(ai, [], failed)

    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (last["type"], failed.status, failed.error.code) == ("response.failed", "failed", "server_error")
    assert "No such thing" in failed.error.message
    assert (resumed.output_text, resumed.previous_response_id) == ("Whole.", failed.id)
    assert await ask(ai, [], failed) == resumed
    assert await ai.responses.retrieve(failed.id) == failed


async def test_cancel_keeps_the_text_so_far(rig, ai, model):
    await rig.start()
    model.script(say("So far", Gate()), say("Next."))
    made = await ask(ai, "Go.", background=True)
    await rig.until(session(made), "assistant/chunk")
    with pytest.raises(openai.BadRequestError, match="still in progress"):
        await ask(ai, "More.", made)

    cancelled = await ai.responses.cancel(made.id)

    assert (made.status, cancelled.status, cancelled.output_text) == ("in_progress", "cancelled", "So far")
    assert (await replayed(ai, made.id))[-1]["response"]["status"] == "cancelled"
    later = await ask(ai, "More.", cancelled)
    assert await ai.responses.cancel(made.id) == cancelled
    assert await ai.responses.cancel(later.id) == later


async def test_only_a_response_that_is_its_whole_session_is_deleted(rig, ai, model):
    await rig.start()
    model.script(say("A."), say("B."), say("C."))
    first, alone = await ask(ai, "1"), await ask(ai, "2")
    await ask(ai, "3", first)
    rig.deleted_logs[session(alone)] = await rig.client.events(session(alone))

    with pytest.raises(openai.ConflictError, match="delete the conversation conv_"):
        await ai.responses.delete(first.id)
    await ai.responses.delete(alone.id)

    with pytest.raises(openai.NotFoundError):
        await ai.responses.retrieve(alone.id)


async def test_a_response_that_is_not_stored_can_be_erased_from_the_log(rig, ai, model):
    await rig.start()
    model.script(say("A."))
    made = await ask(ai, "1", store=False)
    rig.deleted_logs[session(made)] = await rig.client.events(session(made))

    await ai.responses.delete(made.id)

    assert await sessions(rig) == []


async def test_a_stream_whose_session_service_stops_raises(rig, ai, model):
    await rig.start()
    model.script(say("So far", Gate()))

    with pytest.raises(openai.APIError) as raised:
        async for event in await ask(ai, "Go.", stream=True):
            if event.type == "response.output_text.delta":
                await rig.runner.stop()
                await rig.session.stop()

    assert raised.value.code == "unavailable"


REFUSED = {
    "temperature": {"temperature": 2.5},
    "max_output_tokens": {"max_output_tokens": 0},
    "reasoning.effort": {"reasoning": {"effort": "frantic"}},
    "prompt": {"prompt": {"id": "p"}},
    "surprise": {"extra_body": {"surprise": 1}},
    "text.verbosity": {"text": {"verbosity": "low"}},
    "text.format": {"text": {"format": {"type": "grammar"}}},
    "include": {"include": ["message.output_text.logprobs"]},
    "tools[0].type": {"tools": [{"type": "web_search"}]},
    "store": {"store": False, "background": True},
    "conversation": {"conversation": 5},
    "previous_response_id": {"conversation": "conv_1", "previous_response_id": "resp_1"},
    "metadata": {"metadata": {str(n): "" for n in range(17)}},
    "input": {"input": " "},
    "input[0]": {"input": [user([{"type": "input_image", "image_url": "http://127.0.0.1:1/a.png"}])]},
    "input[0].type": {"input": [{"type": ["computer_call"]}]},
    "input[0].role": {"input": [{"role": "boss", "content": "Hi."}]},
    "input[0].id": {"input": [{"type": "item_reference", "id": "msg_1"}]},
    "input[0].call_id": {"input": [{"type": "function_call_output", "output": ""}]},
    "input[0].approve": {"input": [{"type": "mcp_approval_response", "approval_request_id": "a"}]},
}


async def test_what_cannot_be_honoured_is_refused_by_name_and_leaves_nothing(rig, ai):
    only = await rig.start()
    for param, given in REFUSED.items():
        with pytest.raises(openai.BadRequestError) as raised:
            await ask(ai, **{"input": "Hi.", **given})
        assert raised.value.param == param
    with pytest.raises(openai.BadRequestError, match="answer_schema cannot be used"):
        await ask(ai, "Hi.", text={"format": {"type": "json_schema", "name": "a", "schema": {"type": 5}}})
    with pytest.raises(openai.NotFoundError, match="gpt-0"):
        await ask(ai, "Hi.", model="gpt-0")
    with pytest.raises(openai.AuthenticationError):
        await ai.with_options(api_key="wrong").responses.retrieve("resp_1")
    with pytest.raises(openai.NotFoundError, match="not served"):
        await ai.responses.compact(model="assistant", input="Hi.")
    assert [each.session_id async for each in rig.client.list_sessions()] == [only]


async def test_an_id_that_names_no_stored_response_is_not_found(rig, ai, model):
    await rig.start()
    model.script(say("A."), say("B."))
    made, unstored = await ask(ai, "1"), await ask(ai, "2", store=False)
    start, last = made.id[:31], (await sessions(rig))[-1].last_seq
    wrong = [
        f"{start}{a:08x}{b:08x}2" for a, b in [(0, 0), (2, 0), (1, 3), (1, last), (1, 2**32 - 1), (999, 0)]
    ]

    assert (unstored.output_text, unstored.store) == ("B.", False)
    for name in [unstored.id, "resp_1", made.id.replace("resp_0", "resp_1"), *wrong]:
        with pytest.raises(openai.NotFoundError, match="no response"):
            await ai.responses.retrieve(name, stream=True)
        with pytest.raises(openai.NotFoundError, match="no response") as raised:
            await ask(ai, "Hi.", previous_response_id=name)
        assert raised.value.param == "previous_response_id"
    for query in ({"starting_after": "x", "stream": "true"}, {"stream": "maybe"}):
        with pytest.raises(openai.BadRequestError):
            await ai.get(f"/responses/{made.id}", cast_to=httpx.Response, options={"params": query})


async def test_the_guides_example(rig, ai, model, monkeypatch, capsys):
    await rig.start()
    model.script(
        say("Noted."), say(call("write_file", {"path": "order.txt", "content": "7"})), say("Written.")
    )
    [example] = blocks(ROOT / "docs/guides/responses-api.md")
    monkeypatch.setenv("PILOTHOUSE_API_KEY", ai.api_key)
    names = {}

    await asyncio.to_thread(exec, example.text.replace("http://127.0.0.1:7480/v1", str(ai.base_url)), names)

    names["client"].close()
    assert (capsys.readouterr().out, (rig.workspace / "order.txt").read_text()) == ("Written.\n", "7")
