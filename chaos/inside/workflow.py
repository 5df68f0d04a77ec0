"""A workflow that makes the calls in its request's context, and answers with what each gave it."""

import asyncio
import json
from collections.abc import Awaitable
from typing import Any

from pilothouse import CallFailed, Flow, workflow

_URGENT = {"type": "noul", "instructions": "Is this urgent?"}


@workflow
async def fulfil(flow: Flow, text: str) -> str:
    results: list[str | None] = []
    for calls in flow.context["steps"]:
        timer = flow.sleep(flow.context["seconds"])
        _, *given = await asyncio.gather(timer, *(_outcome(_make(flow, *call)) for call in calls))
        results += given
    # The question holds the judgement, so the turn fails if a later run reads another.
    urgent = (await flow.decide(text, {"urgent": _URGENT}))["urgent"]["noul"]
    results.append(await flow.wait_for_input(f"Is this done? It is {urgent} urgent."))
    return json.dumps({"heard": text, "results": results})


def _make(flow: Flow, tool: str, arguments: dict[str, Any]) -> Awaitable[str]:
    if tool == "delegate":
        return flow.ask(arguments["agent"], arguments["task"])
    return flow.call(tool, **arguments)


async def _outcome(call: Awaitable[str]) -> str | None:
    try:
        return await call
    except CallFailed:
        return None
