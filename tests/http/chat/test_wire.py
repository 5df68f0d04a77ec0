"""Requests, replies and errors, through OpenAI's own client."""

import asyncio
import json

import openai
import pytest
from pydantic import BaseModel

from tests.http.chat.conftest import Chat, assistant, user
from tests.http.rest.harness import peek, send
from tests.support.model_server import Gate, Thought, call, drop, http_error, say
from tests.support.rig import KEYS
from tests.support.user_code import documented

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
THEME = {"type": "function", "function": {"name": "theme", "parameters": {"type": "object"}}}
TOKENS = {"prompt_tokens": 30, "completion_tokens": 4}


class Order(BaseModel):
    number: int


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def result(made, text):
    return {"role": "tool", "tool_call_id": made.id, "content": text}


async def test_the_sync_client_lists_agents_and_gets_a_whole_turn_as_one_message(rig, model, client):
    await rig.start(peek, agents={"billing": {}})
    model.script(say("Looking.", call("peek", {"label": "x"}), usage=TOKENS), say("Found.", usage=TOKENS))
    defaults = {"temperature": 1.0, "top_p": 1, "n": 1, "presence_penalty": 0, "stop": None, "store": False}
    messages = [
        {"role": "developer", "content": "Speak plainly."},
        user([{"type": "text", "text": "What is it?"}, image(f"data:image/png;base64,{PIXEL}")]),
    ]

    def use():
        with openai.OpenAI(
            base_url=client.base_url, api_key=KEYS.user, _strict_response_validation=True
        ) as sync:
            assert [each.id for each in sync.models.list()] == ["assistant", "billing"]
            assert sync.models.retrieve("billing").object == "model"
            return sync.chat.completions.create(
                model="assistant", messages=messages, user="ada", metadata={"plan": "pro"}, **defaults
            )

    completion = await asyncio.to_thread(use)

    [choice] = completion.choices
    assert (choice.message.content, choice.message.tool_calls) == ("Looking.\n\nFound.", None)
    assert (choice.finish_reason, completion.usage.prompt_tokens, completion.usage.total_tokens) == (
        "stop",
        60,
        68,
    )
    assert PIXEL in str(model.requests[0]) and "Speak plainly." in str(model.requests[0])
    assert len([each async for each in rig.client.list_sessions(user="ada", metadata={"plan": "pro"})]) == 1


async def test_a_stream_sends_words_as_they_come_and_says_when_it_takes_any_back(rig, model, client):
    await rig.start()
    gate = Gate()
    model.script(
        say("Wrong", gate, drop()), say(Thought("Hm."), "Right", finish_reason="length", usage=TOKENS)
    )
    chat = Chat(client, stream_options={"include_usage": True})

    chunks = []
    async for chunk in await chat.stream("Hi"):
        chunks.append(chunk)
        if chunk.choices and chunk.choices[0].delta.content == "Wrong":
            gate.open()

    *parts, counted = chunks
    text = "".join(each.choices[0].delta.content or "" for each in parts)
    assert text == "Wrong\n\n[Disregard the text above: that attempt failed.]\n\nRight"
    assert "".join(getattr(each.choices[0].delta, "reasoning_content", "") for each in parts) == "Hm."
    assert (parts[0].choices[0].delta.role, parts[-1].choices[0].finish_reason) == ("assistant", "length")
    assert counted.choices == [] and counted.usage.prompt_tokens >= 30
    assert len({each.id for each in chunks}) == 1

    model.script(say("Bad", drop()), say("Good."))
    assert await chat.send(assistant(text), "More.", stream_options=None) == "Good."
    assert "Earlier in this conversation" not in str(model.requests[-1])


async def test_parse_gets_only_the_accepted_json_or_a_refusal(rig, model, client):
    await rig.start(peek, send)
    ask = {"model": "assistant", "messages": [user("Which order?")], "response_format": Order}
    for _ in range(2):
        model.script(
            say("Looking.", call("peek", {"label": "x"})), say('{"number": "?"}'), say('{"number": 7}')
        )
    model.script(say(call("send", {"label": "x"})))

    whole = await client.chat.completions.parse(**ask)
    async with client.chat.completions.stream(**ask) as stream:
        streamed = await stream.get_final_completion()
    waits = (await client.chat.completions.parse(**ask)).choices[0].message

    assert whole.choices[0].message.parsed == streamed.choices[0].message.parsed == Order(number=7)
    assert waits.parsed is None and "send is waiting for approval" in waits.refusal


@pytest.mark.parametrize("with_token", [False, True])
async def test_a_tool_loop_stays_in_one_turn(rig, model, client, with_token):
    await rig.start()
    if with_token:
        client.api_key = await rig.client.user_token("ada")
    model.script(say("Both.", call("theme", {"n": 1}), call("theme", {"n": 2})), say("Done."), say("Bye."))
    chat = Chat(client, tools=[THEME], parallel_tool_calls=False)

    chat.messages.append(user("Go."))
    async with client.chat.completions.stream(messages=chat.messages, **chat.options) as stream:
        [choice] = (await stream.get_final_completion()).choices
    [first] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Both.")
    assert await chat.send(choice.message, result(first, "one")) is None
    [second] = chat.messages[-1].tool_calls
    assert await chat.send(result(second, "two")) == "Done."
    assert await chat.regenerate() == "Done."
    session = chat.session
    assert await chat.send("Bye.") == "Bye."

    assert [json.loads(each.function.arguments) for each in (first, second)] == [{"n": 1}, {"n": 2}]
    sent = model.requests[-1]["messages"]
    assert [each["content"] for each in sent if each["role"] == "tool"] == ["one", "two"]
    assert chat.session == session and (chat.completion.usage is None) == with_token


async def test_a_message_may_follow_results_or_abandon_the_calls(rig, model, client):
    await rig.start()
    model.script(say(call("theme", {})), say("Set."), say(call("theme", {})), say("Dropped."))
    chat = Chat(client, tools=[THEME])

    await chat.send("Dark.")
    assert await chat.send(result(chat.messages[-1].tool_calls[0], "is dark"), "Now light.") == "Set."
    assert await chat.regenerate(headers={"x-stainless-retry-count": "1"}) == "Set."
    assert await chat.send("Never mind.") == "Dropped."
    assert "is dark" in str(model.requests[-1])


async def test_a_history_from_elsewhere_is_quoted_once_even_if_it_ends_in_results(rig, model, client):
    await rig.start()
    model.script(say(call("theme", {})), say("Dark."), say("Welcome."))
    made = {"id": "call_x", "type": "function", "function": {"name": "theme", "arguments": "{}"}}
    chat = Chat(client, tools=[THEME])

    await chat.send(
        "Go.",
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "call_x", "content": "FOREIGN"},
    )
    session = chat.session
    assert await chat.send(result(chat.messages[-1].tool_calls[0], "ok")) == "Dark."
    assert await chat.send("Thanks.") == "Welcome."
    assert str(model.requests[-1]).count("FOREIGN") == 1 and chat.session == session


async def test_what_cannot_be_honoured_is_refused_by_name_and_stores_nothing(rig, client):
    only = await rig.start()
    for param, given in {
        "temperature": {"temperature": 2.5},
        "max_tokens": {"max_tokens": 0},
        "seed": {"seed": 2**64},
        "stop": {"stop": [""]},
        "logprobs": {"logprobs": True},
        "n": {"n": 2},
        "colour": {"extra_body": {"colour": "red"}},
        "tool_choice": {"tools": [THEME], "tool_choice": {"type": "allowed_tools"}},
        "tools[0].type": {"tools": [{"type": "custom", "custom": {"name": "x"}}]},
        "response_format": {"response_format": {"type": "yaml"}},
        "messages": {"messages": [assistant("Hello.")]},
        "messages[0].role": {"messages": [{"role": "boss", "content": "Hi"}]},
        "messages[0].content": {"messages": [user(3)]},
    }.items():
        with pytest.raises(openai.BadRequestError) as refused:
            await client.chat.completions.create(**{"model": "assistant", "messages": [user("Hi")], **given})
        assert refused.value.param == param and f"`{param}`" in refused.value.body["message"]
    for content, cause in (([image("file:photo.png")], "fetch no URL"), (" ", "text")):
        with pytest.raises(openai.BadRequestError, match=cause):
            await Chat(client).send(user(content))
    with pytest.raises(openai.NotFoundError, match="assistant") as unknown:
        await Chat(client, model="gpt-5").send("Hi")
    with pytest.raises(openai.AuthenticationError) as wrong:
        await client.with_options(api_key="wrong").models.list()

    assert (unknown.value.code, wrong.value.code) == ("model_not_found", "invalid_api_key")
    assert [each.session_id async for each in rig.client.list_sessions()] == [only]


async def test_a_failed_turn_is_an_error_and_the_same_request_resumes_it(rig, model, client, pay, paid):
    await rig.start(pay, agent={"allow": ["pay"]})
    refusal = http_error(400, "no such thing")
    model.script(say("Paying.", call("pay", {"amount": 5})), refusal, refusal, say("Paid."))
    chat = Chat(client)

    with pytest.raises(openai.APIError, match="no such thing"):
        async for _ in await chat.stream("Pay 5."):
            pass
    with pytest.raises(openai.InternalServerError, match="no such thing"):
        await chat.send()
    assert len(model.requests) == 3
    assert await chat.send() == "Paying.\n\nPaid."
    assert paid == [5]

    model.script(refusal, say("Better."))
    with pytest.raises(openai.InternalServerError):
        await chat.send("Fail.")
    session = chat.session
    assert await chat.send("Something else.") == "Better." and chat.session == session


async def test_a_front_ends_own_tasks_reach_no_agent(rig, model, client):
    only = await rig.start()
    history = "<chat_history>\nUSER: Refund order 7\nASSISTANT: Done.\n</chat_history>"
    librechat = (
        "Provide a concise, 5-word-or-less title for the conversation.\n\nUser: Refund order 7\nAI: Done."
    )

    title = await Chat(client, "c").send(f'### Task:\nName it.\n{{ "title": "" }}\n{history}')
    stream = await Chat(client, "c").stream(librechat)
    assert json.loads(title) == {"title": "Refund order 7"}
    assert "".join([each.choices[0].delta.content or "" async for each in stream]) == "Refund order 7"
    for text, headers in (
        (f"### Task:\nTag it.\n{history}", {}),
        ("Tags, please.", {"X-Task": "tags_generation"}),
    ):
        with pytest.raises(openai.BadRequestError, match="background task"):
            await Chat(client, "c").send(text, headers=headers)
    assert [each.session_id async for each in rig.client.list_sessions()] == [only] and not model.requests


async def test_the_example_in_the_docs(rig, model, client, monkeypatch, capsys):
    await rig.start()
    model.script(say("Noted."), say("Number 7."))
    monkeypatch.setenv("PILOTHOUSE_API_KEY", KEYS.user)
    source = documented("guides/openai-api.md", "python", "OpenAI(base_url")
    local = source.replace("http://127.0.0.1:7480/v1", str(client.base_url))
    assert local != source

    await asyncio.to_thread(exec, local + "\nclient.close()", {})

    assert capsys.readouterr().out == "Noted.\nNumber 7.\n"
    assert len([each async for each in rig.client.list_sessions(user="ada")]) == 1
