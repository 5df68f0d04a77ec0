"""The reference turn as a DBOS workflow that is called directly, with a step for each call."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID

from bench.callers.system import System, check_counts, to_read_back
from bench.peers.http_model import HttpModel, Message
from bench.postgres import query
from bench.workload import MESSAGES_PER_TURN, check_stored, following, model_reply

# Steps are registered at import, and their arguments would be the only other way to reach it.
_http: HttpModel


def _instant(messages: list[Message]) -> Message:
    reply = model_reply(len(messages), messages[-1]["content"])
    if not reply.calls_tool:
        return {"role": "assistant", "content": reply.text}
    function = {"name": "read", "arguments": json.dumps({"text": reply.text})}
    return {"role": "assistant", "tool_calls": [{"id": uuid.uuid4().hex, "function": function}]}


def _text(message: Message) -> str:
    return message.get("content") or json.loads(message["tool_calls"][0]["function"]["arguments"])["text"]


def _result(call: Message) -> Message:
    return {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": following(_text(call))}


@DBOS.step()
def model(kind: str, messages: list[Message]) -> Message:
    return _instant(messages) if kind == "instant" else _http.ask(kind, messages)


@DBOS.step()
def read(call: Message) -> Message:
    return _result(call)


@DBOS.workflow()
def agent(kind: str, request: str) -> str:
    messages = [{"role": "user", "content": request}]
    while "tool_calls" in (reply := model(kind, messages)):
        messages += [reply, read(reply)]
    return reply["content"]


@DBOS.step()
async def model_async(kind: str, messages: list[Message]) -> Message:
    return _instant(messages) if kind == "instant" else await _http.ask_async(kind, messages)


@DBOS.step()
async def read_async(call: Message) -> Message:
    return _result(call)


@DBOS.workflow()
async def agent_async(kind: str, request: str) -> str:
    messages = [{"role": "user", "content": request}]
    while "tool_calls" in (reply := await model_async(kind, messages)):
        messages += [reply, await read_async(reply)]
    return reply["content"]


class Dbos(System):
    def __init__(self, database_url: str, threaded: bool) -> None:
        self._database_url = database_url
        self.threaded = threaded

    def turn(self, kind: str, request: str) -> tuple[str, str]:
        with SetWorkflowID(session := str(uuid.uuid4())):
            return session, agent(kind, request)

    async def turn_async(self, kind: str, request: str) -> tuple[str, str]:
        with SetWorkflowID(session := str(uuid.uuid4())):
            return session, await agent_async(kind, request)

    async def check(self, requests: Mapping[str, str]) -> None:
        counts = query(
            self._database_url,
            "SELECT workflow_uuid, count(*) FROM dbos.operation_outputs JOIN dbos.workflow_status"
            " USING (workflow_uuid) WHERE workflow_uuid = ANY(%s) AND status = 'SUCCESS' GROUP BY 1",
            list(requests),
        )
        check_counts(requests, dict(counts), MESSAGES_PER_TURN - 1, "steps")
        for session, request in to_read_back(requests):
            status = await DBOS.get_workflow_status_async(session)
            steps = await DBOS.list_workflow_steps_async(session)
            check_stored(request, [status.input["args"][1], *(_text(step["output"]) for step in steps)])


@asynccontextmanager
async def started(
    database_url: str, model_url: str, threaded: bool, pool: int, pre_ping: bool
) -> AsyncIterator[System]:
    global _http
    _http = HttpModel(model_url)
    DBOS(
        config={
            "name": "bench",
            "system_database_url": database_url,
            "sys_db_pool_size": pool,
            "db_engine_kwargs": {"pool_pre_ping": pre_ping},
            # Processes that share an id recover each other's workflows.
            "executor_id": uuid.uuid4().hex[:8],
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    try:
        yield Dbos(database_url, threaded)
    finally:
        await asyncio.to_thread(DBOS.destroy)
