"""What reaches the model, and what comes back."""

import base64
import json
from dataclasses import replace

import agents
import pytest
from agents import Agent, ModelSettings, function_tool
from agents.models import _openai_shared
from pydantic import BaseModel

from pilothouse import Plugin, external_tool, hosted, parse_answer
from pilothouse.provider import Completion
from pilothouse.v1 import events_pb2 as ev
from tests.hosted.openai_agents.support import approve, both_ways, logged, natively, shown_tools
from tests.support import model_responses
from tests.support.model_server import Gate, Thought, call, chunk, http_error, raw, say

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
PNG_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


@function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"Sunny in {city}"


def whole(*output):
    """A Responses stream with just these items."""
    return raw(model_responses.event("completed", response=model_responses.response("completed", output)))


@pytest.mark.parametrize("protocol", ["chat", "responses"])
async def test_text_and_reasoning_stream_and_go_back_intact(model, host, request, protocol, chat, responses):
    # The SDK gives reasoning back to DeepSeek's chat models only.
    chat.model = "deepseek"
    agent = Agent("a", instructions="Be brief.", model=request.getfixturevalue(protocol), tools=[weather])
    client = await host(agent)
    first = say(Thought("I should look."), "Let me ", "see.", call("weather", {"city": "Oslo"}))
    _, turn = await both_ways(model, client, agent, "Weather?", first, say("It is ", "sunny."))
    assert "I should look." in json.dumps(model.requests[-1])
    assert (turn.answer, turn.usage.input_tokens, turn.usage.output_tokens) == ("It is sunny.", 20, 10)
    chunks = await logged(client, turn, "assistant_chunk")
    assert "".join(each.text for each in chunks) == "Let me see.It is sunny."
    assert "".join(each.reasoning for each in chunks) == "I should look."
    header = (await logged(client, turn, "request_header"))[-1]
    assert (header.system, [tool.name for tool in header.tools]) == ("Be brief.", ["weather"])


async def test_text_is_readable_before_the_answer_ends_and_an_interrupt_hangs_up(model, host, chat):
    client = await host(Agent("a", model=chat))
    model.script(say("Once", gate := Gate(), " more"))
    session = await client.create_session()
    turn = await client.submit(session, "A story")
    async for event in client.watch(session):
        if event.assistant_chunk.text == "Once":
            break
    await client.interrupt(session, turn.turn_id)
    await gate.abandoned.wait()
    await client.wait(session, turn.turn_id)
    model.script(say("upon a time"))
    await client.resume(session, turn.turn_id)
    assert (await client.wait(session, turn.turn_id)).answer == "upon a time"
    assert model.requests[-1]["messages"][1] == {"role": "assistant", "content": "Once"}


async def test_a_model_given_by_name_gets_the_sdks_own_defaults(model, host, responses, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    agent = Agent("a", model="openai/gpt-5.6")
    await both_ways(model, await host(agent), agent, "Hello", say("Hi"))
    assert (model.requests[-1]["model"], model.requests[-1]["text"]) == ("gpt-5.6", {"verbosity": "low"})


async def test_defaults_that_are_set_after_hosting_apply(model, host, openai_client, monkeypatch):
    subject = hosted(Agent("a", model="scripted"))
    monkeypatch.setattr(_openai_shared, "_default_openai_client", openai_client)
    monkeypatch.setattr(_openai_shared, "_use_responses_by_default", False)
    model.script(say("Hi"))
    assert (await (await host(subject)).run("Hello")).answer == "Hi"
    assert model.targets == ["/v1/chat/completions"]


async def test_with_no_key_the_turn_says_so_and_another_model_needs_none(model, host, tmp_path):
    agent = Agent("a", instructions="Be brief.", tools=[weather])
    turn = await (await host(agent)).run("Hello")
    assert turn.failure.kind == ev.FAILURE_KIND_AUTH and "OPENAI_API_KEY" in turn.failure.message
    config = tmp_path / "other.toml"
    config.write_text(
        f'[models.other]\nmodel = "x"\nbase_url = "{model.url}"\n[agents.support]\nmodel = "other"'
    )
    model.script(say(call("weather", {"city": "Oslo"})), say("Sunny."))
    assert (await (await host(agent, config)).run("Weather?")).answer == "Sunny."
    assert [each["content"] for each in model.requests[-1]["messages"][::3]] == ["Be brief.", "Sunny in Oslo"]


async def test_settings_are_sent_and_logged_without_their_secrets(model, host, chat):
    settings = ModelSettings(temperature=0.2, extra_headers={"x-key": "hunter2"}, extra_body={"seed": 7})
    agent = Agent("a", model=chat, model_settings=settings)
    client = await host(agent)
    _, turn = await both_ways(model, client, agent, "Hello", say("Hi"))
    assert (model.requests[-1]["seed"], model.headers[-1]["x-key"]) == (7, "hunter2")
    header = (await logged(client, turn, "request_header"))[-1]
    assert json.loads(header.settings) == {"temperature": 0.2}


@pytest.mark.parametrize(("reset", "second"), [(True, None), (False, "required")])
async def test_tool_choice_is_reset_for_the_rest_of_the_turn(model, host, chat, reset, second):
    settings = ModelSettings(tool_choice="required")
    agent = Agent("a", model=chat, tools=[weather], model_settings=settings, reset_tool_choice=reset)
    client = await host(agent)
    _, turn = await both_ways(
        model, client, agent, "Go", say(call("weather", {"city": "Oslo"})), say("Sunny")
    )
    model.script(say("Yes"))
    await client.run("Sure?", session_id=turn.session_id)
    assert [each.get("tool_choice") for each in model.requests[2:]] == ["required", second, "required"]


async def test_images_reach_the_model_from_the_user_and_from_a_tool(model, host, responses):
    @function_tool
    def photo():
        return [agents.ToolOutputText(text="A dot"), agents.ToolOutputImage(image_url=PNG_URL, detail="low")]

    agent = Agent("a", model=responses, tools=[photo])
    client = await host(agent)
    _, turn = await both_ways(model, client, agent, "Look", say(call("photo", {})), say("A dot"))
    [result] = await logged(client, turn, "tool_result")
    assert (result.text, result.attachments[0].media_type) == ("A dot", "image/png")
    model.script(say("The same"))
    await client.run("And this?", images=[PNG])
    assert model.requests[-1]["input"][0]["content"] == [
        {"type": "input_text", "text": "And this?"},
        {"type": "input_image", "image_url": PNG_URL, "detail": "auto"},
    ]


@pytest.mark.parametrize("with_message", [True, False])
async def test_a_providers_own_tool_and_its_citations_go_back_intact(model, host, responses, with_message):
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    found = model_responses.message("Rain.")
    found["content"][0]["annotations"] = [
        {"type": "url_citation", "url": "https://a.test", "title": "A", "start_index": 0, "end_index": 4}
    ]
    look = model_responses.function_call(call("weather", {"city": "Oslo"}))
    agent = Agent("a", model=responses, tools=[agents.WebSearchTool(), weather])
    client = await host(agent)
    first = whole(search, found, look) if with_message else whole(search)
    _, turn = await both_ways(model, client, agent, "News?", first, say("Mixed."))
    assert search in model.requests[-1]["input"] and turn.answer == "Mixed."
    header = (await logged(client, turn, "request_header"))[-1]
    assert json.loads(header.settings) == {"provider_tools": ["web_search"]}


async def test_tools_in_a_namespace_keep_it(model, host, responses):
    tools = agents.tool_namespace(name="met", description="Forecasts", tools=[weather])
    agent = Agent("a", model=responses, tools=[*tools, agents.ToolSearchTool()])
    client = await host(agent)
    look = model_responses.function_call(call("weather", {"city": "Oslo"})) | {"namespace": "met"}
    _, turn = await both_ways(model, client, agent, "Weather?", whole(look), say("Sunny."))
    assert [each.name for each in await logged(client, turn, "tool_call")] == ["met-weather"]


class Forecast(BaseModel):
    degrees: int


@pytest.mark.parametrize(
    ("output_type", "text"), [(Forecast, '{"degrees": 20}'), (list[int], '{"response": [20, 21]}')]
)
async def test_a_typed_answer_parses_to_the_native_output(model, host, chat, output_type, text):
    agent = Agent("a", model=chat, output_type=output_type)
    client = await host(agent)
    run, turn = await both_ways(model, client, agent, "Forecast?", say(text))
    assert parse_answer(turn, output_type) == run.final_output
    model.script(say('{"wrong": 1}'), say(text))
    turn = await client.run("Again", session_id=turn.session_id)
    assert model.requests[-1]["messages"][1]["content"] == text
    assert turn.failure.kind == ev.FAILURE_KIND_INVALID_ANSWER
    await client.resume(turn.session_id, turn.turn_id)
    assert parse_answer(await client.wait(turn.session_id, turn.turn_id), output_type) == run.final_output


async def test_the_clients_hidden_retries_are_off_and_ours_are_logged(model, host, responses):
    client = await host(Agent("a", model=responses))
    overloaded = model_responses.response("failed", error={"code": "server_error", "message": "Oops"})
    model.script(
        http_error(429, {"error": {"message": "Slow down"}}, {"retry-after-ms": "1"}),
        raw(model_responses.event("failed", response=overloaded)),
        say("Hi"),
    )
    turn = await client.run("Hello")
    kinds = [each.failure.kind for each in await logged(client, turn, "llm_retry")]
    assert (turn.answer, kinds) == ("Hi", [ev.FAILURE_KIND_RATE_LIMIT, ev.FAILURE_KIND_SERVER])


async def test_a_refusal_and_an_unfinished_answer_fail_the_turn_by_name(model, host, responses):
    client = await host(Agent("a", model=responses))
    declined = model_responses.message("") | {"content": [{"type": "refusal", "refusal": "I cannot."}]}
    model.script(whole(declined), say("Once upon", finish_reason="length"))
    refused, cut = await client.run("One"), await client.run("Two")
    assert refused.failure.kind == ev.FAILURE_KIND_REFUSAL and "I cannot." in refused.failure.message
    assert "max_tokens" in cut.failure.message and cut.usage.output_tokens == 5


async def test_a_chat_answer_that_just_stops_is_asked_again_and_one_that_is_cut_says_so(model, host, chat):
    client = await host(Agent("a", model=chat))
    model.script(raw(chunk({"content": "Do not"})), say("Once upon", finish_reason="length"))
    turn = await client.run("A story")
    [retry] = await logged(client, turn, "llm_retry")
    assert retry.failure.kind == ev.FAILURE_KIND_TRUNCATED
    assert (turn.answer, turn.answer_cut) == ("Once upon", ev.CUT_REASON_LENGTH)


async def test_a_hook_gets_the_responses_id_and_its_raw_usage(model, host, responses):
    class Billing(agents.AgentHooks):
        async def on_llm_end(self, context, agent, response):
            seen.append((response.response_id, response.raw_usage))

    settings, seen = ModelSettings(preserve_raw_usage=True), []
    agent = Agent("a", model=responses, model_settings=settings, hooks=Billing())
    await both_ways(model, await host(agent), agent, "Hello", say("Hi"))
    native, ours = seen
    assert all(native) and native == ours


async def test_a_wrapped_client_may_give_any_iterator(model, host, chat, openai_client, monkeypatch):
    create = openai_client.chat.completions.create

    async def wrapped(**request):
        return (each async for each in await create(**request))

    monkeypatch.setattr(openai_client.chat.completions, "create", wrapped)
    monkeypatch.setattr(openai_client, "with_options", lambda **_: openai_client)
    model.script(say("Hi"))
    assert (await (await host(Agent("a", model=chat))).run("Hello")).answer == "Hi"


async def test_a_plugins_changes_reach_the_model(model, host, responses):
    class Edits(Plugin):
        async def request(self, context, plan):
            return replace(
                plan, system="Edited.", tools=["weather"], settings={"temperature": 0.5, "seed": 1}
            )

        async def llm_stream(self, context, request, proceed):
            async for item in proceed():
                if isinstance(item, Completion):
                    item.message.text = item.message.text.replace("hunter2", "***")
                yield item

        async def post_execute(self, context, call, result):
            result.text = "Cloudy"
            return result

    hidden = function_tool(lambda: "", name_override="hidden")
    agent = Agent("a", instructions="Own.", model=responses, tools=[hidden, weather])
    client = await host(agent, plugins=[Edits()])
    model.script(say(Thought("Hm."), "It is hunter2.", call("weather", {"city": "Oslo"})), say("Cloudy."))
    await client.run("Weather?")
    sent = model.requests[-1]
    _, thought, said, _, result = sent["input"]
    assert (sent["instructions"], sent["temperature"], sent["seed"]) == ("Edited.", 0.5, 1)
    assert shown_tools(sent) == ["weather"] and thought["encrypted_content"]
    assert (said["content"][0]["text"], result["output"]) == ("It is ***.", "Cloudy")


async def test_a_tool_that_the_request_adds_is_offered_and_its_call_goes_back(model, host, chat):
    locate = external_tool("locate", "Where the user is.", {"type": "object", "properties": {}})
    client = await host(Agent("a", model=chat, tools=[weather]))
    model.script(say(call("locate", {})), say("Sunny."))
    turn = await client.run("Weather?", client_tools=[locate])
    turn = await approve(client, turn, approved=None, result="Oslo")
    assert (turn.answer, shown_tools(model.requests[-1])) == ("Sunny.", ["weather", "locate"])
    assert model.requests[-1]["messages"][-1]["content"] == "Oslo"


async def test_a_model_that_cannot_stream_is_asked_whole(host):
    class Plain(agents.Model):
        async def get_response(self, *args, **kwargs):
            item = agents.items.ResponseOutputMessage(**model_responses.message("Hi"))
            return agents.ModelResponse([item], agents.Usage(), None)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    assert (await (await host(Agent("a", model=Plain()))).run("Hello")).answer == "Hi"


async def test_a_server_that_repeats_its_call_ids_loses_no_call(model, host, chat):
    client = await host(Agent("a", model=chat, tools=[weather]))
    model.script(*(say(call("weather", {"city": city}, id="0")) for city in "AB"), say("Sunny"))
    assert (await client.run("Weather?")).answer == "Sunny"
    results = [each["content"] for each in model.requests[-1]["messages"] if each["role"] == "tool"]
    assert results == ["Sunny in A", "Sunny in B"]


async def test_nothing_is_traced_even_by_a_run_inside_a_tool(model, host, chat):
    class Recorder(agents.TracingProcessor):
        on_trace_start = on_span_start = lambda self, item: traced.append(item)
        on_trace_end = on_span_end = shutdown = force_flush = lambda *_: None

    @function_tool
    async def ask_another() -> str:
        return (await natively(Agent("inner", model=chat), "Hello")).final_output

    agent, traced = Agent("a", model=chat, tools=[ask_another]), []
    script = (say(call("ask_another", {})), say("Inner"), say("Done"))
    agents.set_trace_processors([Recorder()])
    try:
        model.script(*script, *script)
        assert (await (await host(agent)).run("Go")).answer == "Done"
        assert not traced
        await natively(agent, "Go")
        assert traced
    finally:
        agents.set_trace_processors([])
