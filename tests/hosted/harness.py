"""Runs an agent with its own framework, then hosted, then hosted and killed at every commit."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from pydantic_core import to_jsonable_python

from pilothouse.testing import AsyncHarness, every_crash
from pilothouse.types import ActionKind, ResultStatus, TurnStatus
from tests.support.model_server import http_error

# What only says how the answer is to be delivered.
_DELIVERY = ("stream", "stream_options")


@dataclass
class Pattern:
    # What `agents=` takes, such as the agent itself or `hosted(agent, deps=...)`.
    subject: object
    # Runs the prompts in one conversation with the framework alone, approves each call, and gives the answer.
    native: Callable[[Sequence[str]], Awaitable[object]]
    prompts: Sequence[str]
    # The scripted model's, in order.
    replies: Sequence[object]
    # The tools append to it. Each effect of a run must differ from the others.
    effects: list = field(default_factory=list)
    # Takes out of a request what differs between two native runs too, such as a random id.
    normal: Callable[[dict], dict] = lambda body: body


async def assert_agrees_and_survives(model, pattern):
    """`model` is the ModelServer that the agent's own client is pointed at."""
    model.script(*pattern.replies)
    answer = to_jsonable_python(await pattern.native(pattern.prompts))
    requests, effects = _requests(model, pattern), list(pattern.effects)
    assert len(requests) == len(pattern.replies), "the native run did not use each reply once"
    assert len(set(map(repr, effects))) == len(effects)

    pattern.effects.clear()
    model.script(*pattern.replies)
    async with AsyncHarness({"agent": pattern.subject}, own_models=True) as harness:
        assert _read(await _see_through(harness, pattern, []), answer) == answer
        results = _results(harness.events)
    assert _requests(model, pattern) == requests
    assert pattern.effects == effects

    # A request may be sent again after a crash, and a person may have given a call's result.
    by_shape = {_shape(request): reply for request, reply in zip(requests, pattern.replies, strict=True)}
    unknown = http_error(400, {"error": {"message": "the native run made no such request"}})
    model.fallback = lambda body: by_shape.get(_shape(pattern.normal(_said(body))), unknown)
    crashes = 0
    for crashes, crash in enumerate(every_crash()):  # noqa: B007
        pattern.effects.clear()
        async with AsyncHarness({"agent": pattern.subject}, own_models=True, crash=crash) as harness:
            assert _read(await _see_through(harness, pattern, results), answer) == answer
            assert Counter(map(repr, pattern.effects)) == Counter(map(repr, effects))
    assert crashes >= 2 * len(requests)
    model.fallback = None
    model.requests.clear()


def _results(events):
    """In the order of their calls."""
    results = {event.tool_result.call_id: event.tool_result for event in events}
    return [results[event.tool_call.call_id] for event in events if event.HasField("tool_call")]


async def _see_through(harness, pattern, results):
    """Where a crash hid a call's outcome, it says what really happened, as a person would."""
    for prompt in pattern.prompts:
        turn = await harness.run(prompt)
        while actions := await harness.pending():
            if actions[0].kind == ActionKind.APPROVAL:
                turn = await harness.approve()
                continue
            at = [call.call_id for call in harness.calls].index(actions[0].call_id)
            # A tool may start only to say that it needs an approval.
            if harness.calls[at].runs and results[at].status != ResultStatus.NOT_STARTED:
                turn = await harness.reconcile(results[at].text)
            else:
                turn = await harness.reconcile(run_again=True)
        assert turn.status == TurnStatus.COMPLETED, turn.failure
    return turn.answer


def _read(text, like):
    return text if isinstance(like, str) else json.loads(text)


def _requests(model, pattern):
    requests = [pattern.normal(_said(body)) for body in model.requests]
    model.requests.clear()
    return requests


def _said(body):
    return {key: value for key, value in body.items() if key not in _DELIVERY}


def _shape(body):
    """Without the tools' results."""

    def blanked(value):
        if isinstance(value, list):
            return [blanked(each) for each in value]
        if not isinstance(value, dict):
            return value
        if value.get("role") == "tool" or value.get("type") in ("function_call_output", "tool_result"):
            return "result"
        return {key: blanked(each) for key, each in value.items()}

    return json.dumps(blanked(body), sort_keys=True)
