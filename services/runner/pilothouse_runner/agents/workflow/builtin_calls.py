"""The calls of a workflow that need no tool: a timer, a question for a person, and a judgement."""

import asyncio
import itertools
import json

from pilothouse._common import system_one
from pilothouse._common.clock import pause
from pilothouse._common.limits import MAX_RESULT_BYTES
from pilothouse._common.redaction import loggable
from pilothouse._common.retry import backoff
from pilothouse._common.text import compact_json
from pilothouse._gates.judge_client import Decide
from pilothouse._log.awaits import DECIDE, SLEEP, WAIT_FOR_INPUT
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.stopping import failed

SCHEMAS = [
    ev.ToolSchema(name=name, description=description, parameters=b'{"type":"object"}')
    for name, description in (
        (SLEEP, "Waits for some seconds."),
        (WAIT_FOR_INPUT, "Waits for the answer to a question."),
        (DECIDE, "Asks the judge."),
    )
]

_JUDGE_RETRIES = 6
_FIRST_RETRY_SECONDS = 0.25
_TRANSIENT = (
    errors_pb2.REFUSAL_REASON_UNAVAILABLE,
    errors_pb2.REFUSAL_REASON_OVERLOADED,
    errors_pb2.REFUSAL_REASON_RATE_LIMITED,
)


def wait_for(call: ev.ToolCall, waited_ms: int) -> ev.ToolDispatch:
    """For SLEEP and WAIT_FOR_INPUT. A question's time counts only once somebody can see it."""
    given = json.loads(call.arguments)
    if call.name == SLEEP:
        wait = ev.Wait(duration_ms=max(0, round(given["seconds"] * 1000) - max(0, waited_ms)))
    else:
        duration_ms = round(given.get("timeout", 0) * 1000)
        wait = ev.Wait(for_input=True, for_user=given.get("for_user", False), duration_ms=duration_ms)
    return ev.ToolDispatch(call_id=call.call_id, wait=wait)


async def judge(decide: Decide, call: ev.ToolCall, seconds: float) -> ev.ToolResult:
    """An outage fails the turn and leaves the call open, so the function never takes it for an answer."""
    given = json.loads(call.arguments)
    request = system_one.to_request(given["state"], given["questions"])
    for retry in itertools.count():
        try:
            async with asyncio.timeout(seconds):
                answers = system_one.to_answers(request, await decide(request))
            break
        except TimeoutError:
            message = f"the judge took over {seconds:g} s; resume the turn, or raise hook_timeout"
            raise failed(ev.FAILURE_KIND_TIMEOUT, message) from None
        except Refused as refused:
            if refused.reason not in _TRANSIENT:
                return ev.ToolResult(
                    status=ev.RESULT_STATUS_ERROR, text=loggable(f"Error: {refused}", MAX_RESULT_BYTES)
                )
            if retry == _JUDGE_RETRIES:
                message = f"the judge does not answer: {refused.message}; resume the turn when it is back"
                raise failed(ev.FAILURE_KIND_SERVER, message) from None
        await pause(backoff(retry, _FIRST_RETRY_SECONDS))
    text = loggable(compact_json(answers), MAX_RESULT_BYTES)
    return ev.ToolResult(status=ev.RESULT_STATUS_OK, text=text, is_json=True)
