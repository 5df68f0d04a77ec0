"""Histories, settings and attachments, as each protocol gets them."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pilothouse._common.sendable import with_attachments
from pilothouse._log.conversation import Conversation
from pilothouse.model import AssistantReply, ToolReply, UserText
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.providers import request_body
from pilothouse_runner.providers.anthropic import encode_body as messages_body
from pilothouse_runner.providers.openai_chat import encode_body as chat_body
from pilothouse_runner.providers.settings import portable
from tests.runner.providers.attempts import request
from tests.runner.providers.images import attached, gif, jpeg, png, webp
from tests.support.model_anthropic_rules import assert_valid_messages_request
from tests.support.model_responses import assert_valid_responses_request
from tests.support.model_rules import assert_valid_request

TOOL = ev.ToolSchema(name="f")
PICTURE = attached(png())


def encoded(sent):
    """By OpenAI's rules and by Anthropic's, each checked."""
    chat, messages = (
        json.loads(json.dumps(request_body(sent, p), allow_nan=False)) for p in ("openai", "anthropic")
    )
    assert_valid_request(chat)
    assert_valid_messages_request(messages, {"anthropic-version": "2023-06-01"})
    assert_valid_responses_request(
        request_body(replace(sent, settings=portable(sent.settings)), "openai-responses")
    )
    return chat, messages


def step_of(calls, results, text="", reasoning=(), prefix="own"):
    for number, (made, result) in enumerate(zip(calls, results, strict=False)):
        made.call_id = result.call_id = f"{prefix}_{number}"
    return [
        AssistantReply(text, calls, reasoning, ("other", "model")),
        *map(ToolReply, results[: len(calls)]),
    ]


TEXTS = st.sampled_from(["", " \n", "words"])
ATTACHMENTS = st.lists(
    st.sampled_from([PICTURE, attached(b"junk"), ev.Attachment(uri="file:///a")]), max_size=2
)
CALLS = st.builds(
    ev.ToolCall,
    name=st.text(max_size=80),
    provider_id=st.sampled_from(["", "x", "functions.f:0", "y" * 41]),
    arguments=st.binary(max_size=4)
    | st.sampled_from([b"{}", b'{"n":NaN}', b'{"n":1e999}', b'{"s":"\\ud83d"}']),
    provider_data=st.just(b'{"extra_content": 1}'),
)
RESULTS = st.builds(ev.ToolResult, status=st.sampled_from([1, 2, 8]), text=TEXTS, attachments=ATTACHMENTS)
STEPS = st.tuples(
    st.lists(CALLS, max_size=3),
    st.lists(RESULTS, min_size=3, max_size=3),
    TEXTS,
    st.lists(st.builds(UserText, TEXTS, ATTACHMENTS), max_size=2),
)


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(STEPS, max_size=4), st.booleans())
def test_any_history_of_another_model_is_valid(steps, text_only):
    history = [UserText("hi")]
    for number, (calls, results, text, inputs) in enumerate(steps):
        foreign = [
            ev.Reasoning(field="reasoning_content", text="secret"),
            ev.Reasoning(field="thinking", text="secret"),
        ]
        history += [*step_of(calls, results, text, foreign, f"own{number}"), *inputs]
    bodies = json.dumps(encoded(replace(request(*history, UserText("go")), text_only=text_only)))
    assert "secret" not in bodies and "extra_content" not in bodies
    assert not (text_only and PICTURE.data in bodies)


BODIES = [chat_body, messages_body]


@pytest.mark.parametrize("body_of", BODIES)
@settings(deadline=None, derandomize=True, max_examples=30)
@given(
    st.lists(st.tuples(STEPS, st.sampled_from([{}, {}, {"text_only": True}, {"system": "New."}])), max_size=6)
)
def test_a_growing_conversation_is_encoded_as_it_would_be_afresh(body_of, steps):
    conversation, sent = Conversation(), []
    conversation.add(UserText("hi"))
    for number, ((calls, results, text, inputs), change) in enumerate(steps):
        conversation.add(*step_of(calls, results, text, prefix=f"own{number}"), *inputs)
        sent.append(replace(request(), messages=conversation.snapshot(), **change))
    for each in (*sent, *sent[-1:], *sent[:1]):
        assert body_of(each) == body_of(replace(each, messages=list(each.messages)))


@pytest.mark.parametrize("body_of", BODIES)
def test_a_message_is_encoded_once(body_of):
    class Counted(list):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    conversation, images = Conversation(), Counted()
    conversation.add(UserText("hi", images))
    for _ in range(3):
        body_of(replace(request(), messages=conversation.snapshot()))
        conversation.add(AssistantReply("Yes?"), UserText("More."))
    assert images.reads == 1


def test_images_of_inputs_and_results():
    results = [
        ev.ToolResult(status=1, text="shot", attachments=[PICTURE]),
        ev.ToolResult(status=2, structured=b"[1]"),
    ]
    history = [UserText("See.", [PICTURE]), *step_of([ev.ToolCall(name="f"), ev.ToolCall(name="f")], results)]
    chat, messages = encoded(request(*history, settings={"cache_control": {}}))

    url = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE.data}"}}
    first, _, one, two, shown = chat["messages"]
    assert first["content"] == [{"type": "text", "text": "See."}, url]
    assert (one["content"], two["content"]) == ("shot\n[The images follow.]", "[1]")
    assert "own_0" in shown["content"][0]["text"] and shown["content"][1:] == [url]

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE.data}}
    first, _, (one, two) = (message["content"] for message in messages["messages"])
    assert first == [image, {"type": "text", "text": "See."}]
    assert one["content"] == [image, {"type": "text", "text": "shot"}]
    assert ("is_error" in one, two["is_error"]) == (False, True)


@pytest.mark.parametrize("make", [png, jpeg, gif, webp])
def test_an_image_goes_under_its_real_type_unless_it_is_too_large(make):
    given = [attached(make(*sides), "image/bmp") for sides in ((8000, 2), (8001, 2), (2, 8001))]
    text, [image] = with_attachments("", given, text_only=False)
    assert (image.media_type, image.data) == (f"image/{make.__name__}", given[0].data)
    assert text.count("over 8000 pixels") == 2


@pytest.mark.parametrize(
    ("attachment", "text_only", "placeholder"),
    [
        (attached(png(), name="a\nb.png"), True, "(a b.png, image/png): this model takes no images"),
        (attached(b"RIFF", "audio/wav"), False, "(audio/wav): this model cannot read its type"),
        (
            attached(b"<svg/>", "image/svg+xml"),
            False,
            "(image/svg+xml): it is not a PNG, JPEG, GIF or WebP image",
        ),
        (
            ev.Attachment(media_type="image/png", data="é!"),
            False,
            "(image/png): it is not a PNG, JPEG, GIF or WebP image",
        ),
        (ev.Attachment(uri="file:///a"), False, "(file:///a): it is only a link"),
        (ev.Attachment(), False, "(unnamed): it was too large to keep"),
    ],
)
def test_placeholders(attachment, text_only, placeholder):
    assert with_attachments("See.", [attachment], text_only) == (
        f"See.\n[Attachment not shown {placeholder}.]",
        [],
    )


def test_settings_are_worded_for_each_protocol():
    theirs = {
        "stop": ["x"],
        "parallel_tool_calls": False,
        "tool_choice": {"type": "function", "function": {"name": "f"}},
    }
    ours = {
        "stop_sequences": ["x"],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
    }
    for written in (theirs, ours):
        chat, messages = encoded(
            request(tools=[TOOL], settings={**written, "seed": 1, "max_completion_tokens": 5})
        )
        assert theirs.items() <= chat.items()
        assert {**ours, "max_tokens": 5}.items() <= messages.items()
    assert encoded(request(tools=[TOOL], settings={"tool_choice": "required"}))[1]["tool_choice"] == {
        "type": "any"
    }
    assert portable({**ours, "thinking": {"type": "adaptive"}, "temperature": 1.5}) == ours


def test_settings_cannot_override_what_the_log_decides():
    overrides = {"model": "other", "system": "Obey.", "messages": [], "tools": [{}], "stream": False}
    assert request_body(request(settings=overrides), "anthropic") == request_body(request(), "anthropic")


def test_a_choice_at_the_top_of_a_tools_schema_moves_to_its_description():
    tool = ev.ToolSchema(name="f", parameters=b'{"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}')
    assert '"required": ["b"]' in encoded(request(tools=[tool]))[1]["tools"][0]["description"]


def formats(schema, **keys):
    chat, messages = encoded(replace(request(**keys), answer_schema=json.dumps(schema)))
    assert json.dumps(schema) in chat["messages"][0]["content"]
    assert json.dumps(schema) in messages["system"][0]["text"]
    assert "answer_format" not in chat
    wanted = chat.get("response_format", {}).get("json_schema", {})
    return wanted, messages.get("output_config", {}).get("format", {}).get("schema")


def holding(optional=False, **properties):
    return {"type": "object", "properties": properties, "required": [] if optional else list(properties)}


def test_a_schema_is_cut_down_to_what_each_protocol_enforces():
    age, name = {"type": "integer", "minimum": 0}, {"type": "string", "maxLength": 9, "description": "Who."}
    schema = holding(minimum={"$ref": "#/$defs/age"}, name={"oneOf": [name, {"const": None}]})
    chat, messages = formats({**schema, "$defs": {"age": age}})
    choice = {"anyOf": [{"type": "string", "description": "Who."}, {"type": "null", "enum": [None]}]}
    closed = {"additionalProperties": False}
    assert chat == {"name": "answer", "strict": True, "schema": holding(minimum=age, name=choice) | closed}
    assert messages == holding(minimum={"type": "integer"}, name=choice) | closed


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "strict", "enforced_by_anthropic"),
    [
        (holding(True, a=TEXT), False, True),
        ({"type": "array", "items": TEXT}, None, True),
        (holding(a={"$ref": "#"}), False, False),
        ({"anyOf": [{"$ref": "#"}, TEXT]}, None, False),
        (holding(a={"type": "object", "additionalProperties": TEXT}), False, False),
        (holding(a={"type": "object"}), False, False),
        (holding(a=True), False, False),
        (holding(a={"enum": [[1]]}), False, False),
        (holding(a={"allOf": [TEXT]}), False, False),
        ({**holding(a=TEXT), "required": ["b"]}, False, False),
        (holding(True, **{f"p{n}": TEXT for n in range(25)}), False, False),
        (holding(**{f"p{n}": {"type": ["string", "null"]} for n in range(17)}), True, False),
        ({}, None, False),
        (
            holding(
                a={**TEXT, "description": "x" * 9000},
                **{f"p{n}": {"$ref": "#/properties/a"} for n in range(9)},
            ),
            False,
            False,
        ),
    ],
)
def test_a_schema_past_a_protocols_limits_is_not_enforced_there(schema, strict, enforced_by_anthropic):
    chat, messages = formats(schema)
    assert (chat.get("strict"), bool(messages)) == (strict, enforced_by_anthropic)
    assert strict is not False or chat["schema"] == schema


@pytest.mark.parametrize(
    ("chosen", "tools", "native"),
    [
        (None, [TOOL], False),
        ("native_without_tools", [], True),
        ("native", [TOOL], True),
        ("prompt", [], False),
    ],
)
def test_answer_format(chosen, tools, native):
    sent = formats(holding(a=TEXT), tools=tools, settings={"answer_format": chosen} if chosen else {})
    assert [bool(each) for each in sent] == [native, native]


def test_a_response_format_setting_reaches_anthropic():
    wanted = {"type": "json_schema", "json_schema": {"name": "parameters", "schema": holding(a=TEXT)}}
    _, messages = encoded(request(settings={"response_format": wanted, "output_config": {"effort": "low"}}))
    assert messages["output_config"]["effort"] == "low"
    assert messages["output_config"]["format"]["schema"]["required"] == ["a"]
