"""The reference turn as a LangGraph graph, saved to PostgreSQL before each next step."""

import uuid

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from bench.workload import CALLS, MESSAGE


@tool
def read(text: str) -> str:
    """Returns the text, reversed."""
    return text[::-1]


def model(state: MessagesState) -> dict[str, list[AnyMessage]]:
    results = [message for message in state["messages"] if isinstance(message, ToolMessage)]
    if len(results) == CALLS:
        return {"messages": [AIMessage(results[-1].content)]}
    call = {"name": "read", "args": {"text": MESSAGE}, "id": uuid.uuid4().hex}
    return {"messages": [AIMessage("", tool_calls=[call])]}


class Peer:
    def __init__(self, database_url: str) -> None:
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        self._pool = ConnectionPool(database_url, max_size=20, kwargs=options, open=True)
        saver = PostgresSaver(self._pool)
        saver.setup()
        graph = StateGraph(MessagesState).add_node("model", model).add_node("tools", ToolNode([read]))
        graph.add_edge(START, "model").add_edge("tools", "model")
        self._graph = graph.add_conditional_edges("model", tools_condition).compile(saver)

    def turn(self, session: str) -> str:
        thread = {"configurable": {"thread_id": session}}
        state = self._graph.invoke({"messages": [("user", MESSAGE)]}, thread, durability="sync")
        return state["messages"][-1].content

    def stored_messages(self, session: str) -> int:
        return len(self._graph.get_state({"configurable": {"thread_id": session}}).values["messages"])

    def close(self) -> None:
        self._pool.close()
