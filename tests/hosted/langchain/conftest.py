"""LangChain sends forms that real providers take, and that the scripted server's rules leave out."""

import copy
import itertools

import pytest

from tests.support import model_responses, model_server
from tests.support.model_rules import assert_valid_request


@pytest.fixture(autouse=True)
def lenient_rules(monkeypatch):
    check_messages = model_server.assert_valid_messages_request
    check_responses = model_responses.assert_valid_responses_request

    def as_blocks(holder, key):
        if isinstance(holder.get(key), str):
            holder[key] = [{"type": "text", "text": holder[key]}]

    def check_anthropic(body, headers):
        """In place, since the reply's signature is made from the same body."""
        as_blocks(body, "system")
        for message in body["messages"]:
            as_blocks(message, "content")
            for part in message["content"]:
                as_blocks(part, "content")
        check_messages(body, headers)

    def check_chat(body):
        """The system prompt may be in parts, and results in any order."""
        body = copy.deepcopy(body)
        if body["messages"][0]["role"] == "system":
            body["messages"][0]["content"] = str(body["messages"][0]["content"])
        order = [call["id"] for each in body["messages"] for call in each.get("tool_calls", ())]
        body["messages"] = [
            message
            for is_result, run in itertools.groupby(body["messages"], lambda each: each["role"] == "tool")
            for message in (
                sorted(run, key=lambda each: order.index(each["tool_call_id"])) if is_result else run
            )
        ]
        assert_valid_request(body)

    def check_openai_responses(body):
        """With `store=False`, LangChain leaves out the id of a message that follows reasoning."""
        body = copy.deepcopy(body)
        for item, following in itertools.pairwise(body["input"]):
            if item["type"] == "reasoning":
                following.setdefault("id", "msg_0")
        check_responses(body)

    monkeypatch.setattr(model_server, "assert_valid_messages_request", check_anthropic)
    monkeypatch.setattr(model_server, "assert_valid_request", check_chat)
    monkeypatch.setattr(model_responses, "assert_valid_responses_request", check_openai_responses)
