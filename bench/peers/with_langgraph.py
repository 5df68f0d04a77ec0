"""The reference turn as a LangGraph graph, saved to PostgreSQL before each next step."""

import asyncio
import itertools
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any, TypedDict

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    HumanMessage,
    ToolMessage,
    convert_to_openai_messages,
)
from langchain_core.runnables import RunnableConfig
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.graph.state import CompiledStateGraph
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from bench.callers.system import System, check_counts, to_read_back
from bench.peers.http_model import HttpModel
from bench.postgres import query
from bench.workload import MESSAGES_PER_TURN, check_stored, following, model_reply

State = dict[str, Any]


def _appended(messages: list[AnyMessage], writes: Sequence[list[AnyMessage]]) -> list[AnyMessage]:
    return [*messages, *itertools.chain.from_iterable(writes)]


class DeltaState(TypedDict):
    """A checkpoint then holds the new messages, not all of them. LangGraph marks this as beta."""

    messages: Annotated[list[AnyMessage], DeltaChannel(_appended)]


def _instant(messages: list[AnyMessage]) -> AIMessage:
    reply = model_reply(len(messages), messages[-1].content)
    if not reply.calls_tool:
        return AIMessage(reply.text)
    return AIMessage("", tool_calls=[{"name": "read", "args": {"text": reply.text}, "id": uuid.uuid4().hex}])


def _from_wire(reply: dict[str, Any]) -> AIMessage:
    return AIMessage(reply["content"] or "", additional_kwargs={"tool_calls": reply.get("tool_calls", [])})


def _text(message: AnyMessage) -> str:
    return message.content or message.tool_calls[0]["args"]["text"]


def _graph(http: HttpModel, threaded: bool, delta: bool) -> StateGraph:
    def model(state: State, config: RunnableConfig) -> State:
        kind, messages = config["configurable"]["kind"], state["messages"]
        if kind == "instant":
            return {"messages": [_instant(messages)]}
        return {"messages": [_from_wire(http.ask(kind, convert_to_openai_messages(messages)))]}

    async def model_async(state: State, config: RunnableConfig) -> State:
        kind, messages = config["configurable"]["kind"], state["messages"]
        if kind == "instant":
            return {"messages": [_instant(messages)]}
        return {"messages": [_from_wire(await http.ask_async(kind, convert_to_openai_messages(messages)))]}

    # A plain node, which costs less than the prebuilt ToolNode.
    def read(state: State) -> State:
        call = state["messages"][-1]
        return {"messages": [ToolMessage(following(_text(call)), tool_call_id=call.tool_calls[0]["id"])]}

    async def read_async(state: State) -> State:
        return read(state)

    def route(state: State) -> str:
        return "read" if state["messages"][-1].tool_calls else END

    async def route_async(state: State) -> str:
        return route(state)

    graph = StateGraph(DeltaState if delta else MessagesState)
    graph.add_node("model", model if threaded else model_async)
    graph.add_node("read", read if threaded else read_async)
    graph.add_edge(START, "model").add_edge("read", "model")
    return graph.add_conditional_edges("model", route if threaded else route_async)


class LangGraph(System):
    def __init__(self, graphs: Sequence[CompiledStateGraph], database_url: str, threaded: bool) -> None:
        self._graphs = itertools.cycle(graphs)
        self._database_url = database_url
        self.threaded = threaded

    def turn(self, kind: str, request: str) -> tuple[str, str]:
        config = {"configurable": {"thread_id": (session := str(uuid.uuid4())), "kind": kind}}
        state = next(self._graphs).invoke({"messages": [HumanMessage(request)]}, config, durability="sync")
        return session, state["messages"][-1].content

    async def turn_async(self, kind: str, request: str) -> tuple[str, str]:
        config = {"configurable": {"thread_id": (session := str(uuid.uuid4())), "kind": kind}}
        state = await next(self._graphs).ainvoke(
            {"messages": [HumanMessage(request)]}, config, durability="sync"
        )
        return session, state["messages"][-1].content

    async def check(self, requests: Mapping[str, str]) -> None:
        counts = query(
            self._database_url,
            "SELECT thread_id, count(*) FROM checkpoints WHERE thread_id = ANY(%s) GROUP BY 1",
            list(requests),
        )
        # One for the input, and one after each message.
        check_counts(requests, dict(counts), 1 + MESSAGES_PER_TURN, "checkpoints")
        for session, request in to_read_back(requests):
            state = await asyncio.to_thread(
                next(self._graphs).get_state, {"configurable": {"thread_id": session}}
            )
            check_stored(request, [_text(message) for message in state.values["messages"]])


@asynccontextmanager
async def started(
    database_url: str, model_url: str, threaded: bool, savers: int, delta: bool
) -> AsyncIterator[System]:
    """A saver runs one query at a time, whatever its pool, so the pool has a connection for each."""
    connection = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    options = {"min_size": savers, "kwargs": connection, "open": False}
    async with AsyncExitStack() as stack:
        if threaded:
            pool = stack.enter_context(ConnectionPool(database_url, **options))
            made = [PostgresSaver(pool) for _ in range(savers)]
            made[0].setup()
        else:
            pool = await stack.enter_async_context(AsyncConnectionPool(database_url, **options))
            made = [AsyncPostgresSaver(pool) for _ in range(savers)]
            await made[0].setup()
        graph = _graph(HttpModel(model_url), threaded, delta)
        yield LangGraph([graph.compile(saver) for saver in made], database_url, threaded)
