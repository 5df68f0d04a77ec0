"""The scripted server takes only what Pilothouse's own providers send. The real ones take these too."""

import pytest

from tests.support import model_responses, model_server


@pytest.fixture(autouse=True)
def allow_what_the_framework_sends(monkeypatch):
    check_chat = model_server.assert_valid_request
    check_responses = model_responses.assert_valid_responses_request

    def as_users(items):
        return [each | {"role": "user"} if each.get("role") == "system" else each for each in items]

    def chat(body):
        check_chat(body | {"messages": as_users(body["messages"])})

    def responses(body):
        body = {key: value for key, value in body.items() if key != "prompt_cache_options"}
        items = [{"type": "message"} | each for each in as_users(body["input"])]
        for before, item in zip([{}, *items], items, strict=False):
            if "reasoning" not in (before.get("type"), item["type"]):
                item.pop("id", None)
        check_responses(body | {"input": items})

    monkeypatch.setattr(model_server, "assert_valid_request", chat)
    monkeypatch.setattr(model_responses, "assert_valid_responses_request", responses)


@pytest.fixture(autouse=True)
def give_a_reply_the_same_ids_each_time(monkeypatch):
    stream, made = model_responses.stream, {}

    def remembered(said, usage):
        return made.setdefault(id(said), (said, stream(said, usage)))[1]

    monkeypatch.setattr(model_responses, "stream", remembered)
