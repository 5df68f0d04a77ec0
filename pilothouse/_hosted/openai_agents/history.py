"""Rebuilds the SDK's input from the log's messages, through the filter of each handoff among them."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, assert_never, cast

from agents import (
    HandoffCallItem,
    HandoffInputData,
    HandoffOutputItem,
    ItemHelpers,
    MCPListToolsItem,
    MessageOutputItem,
    ReasoningItem,
    RunContextWrapper,
    RunItem,
    ToolCallItem,
    ToolCallOutputItem,
    ToolSearchCallItem,
    ToolSearchOutputItem,
    nest_handoff_history,
)
from agents.items import CompactionItem, TResponseOutputItem
from openai.types.responses import Response

from pilothouse._hosted.openai_agents.graph import (
    AgentGraph,
    AnyAgent,
    AnyHandoff,
    handoff_named,
    handoffs_of,
    resolved,
)
from pilothouse._hosted.openai_agents.items import (
    Item,
    data_of,
    messages_of,
    reply_items,
    result_output,
    user_item,
)
from pilothouse.model import AssistantReply, Message, ToolReply, UserText
from pilothouse.v1 import events_pb2 as ev

# Any other item that a model gives is a call.
_RUN_ITEMS: dict[str, Any] = {
    "message": MessageOutputItem,
    "reasoning": ReasoningItem,
    "mcp_list_tools": MCPListToolsItem,
    "tool_search_call": ToolSearchCallItem,
    "tool_search_output": ToolSearchOutputItem,
    "compaction": CompactionItem,
}


class Translator:
    """Takes a conversation's messages in order."""

    def __init__(self, *, text_only: bool = False) -> None:
        self._text_only = text_only
        self._ids: dict[str, str] = {}

    def items_of(self, message: Message) -> list[Item]:
        match message:
            case UserText():
                return [user_item(message, text_only=self._text_only)]
            case AssistantReply():
                return reply_items(message, [self._call(call) for call in message.calls])
            case ToolReply(result):
                output = result_output(result, text_only=self._text_only)
                return [
                    {"call_id": self._ids[result.call_id], "output": output, "type": "function_call_output"}
                ]
            case _:
                assert_never(message)

    def _call(self, call: ev.ToolCall) -> Item:
        wire_id = self._ids[call.call_id] = call.provider_id or call.call_id
        arguments = call.arguments.decode(errors="replace")
        return {"type": "function_call", "call_id": wire_id, "name": call.name, "arguments": arguments}


class History:
    """It is kept between steps, so that each translates only the messages that it has added."""

    def __init__(self, graph: AgentGraph) -> None:
        self._graph = graph
        self._translator = Translator()
        self._count = 0
        self.is_filtered = False
        self._filters = any(map(_has_filter, (h for a in graph.agents.values() for h in handoffs_of(a))))
        # All up to the latest user message, as a run's input, and what has come since.
        self._input: list[Item] = []
        self._generated: list[Item] = []
        # The second as a filter gets it. It stays empty if there is no filter.
        self._run_items: list[RunItem] = []

    @property
    def run_input(self) -> list[Item]:
        return list(self._input)

    @property
    def items(self) -> list[Item]:
        return self._input + self._generated

    def as_messages(self) -> list[Message]:
        return messages_of(self.items)

    async def catch_up(self, messages: Sequence[Message], context: RunContextWrapper[Any]) -> None:
        while self._count < len(messages):
            first = messages[self._count]
            size = 1 + len(first.calls) if isinstance(first, AssistantReply) else 1
            step = messages[self._count : self._count + size]
            self._count += size
            items = [item for message in step for item in self._translator.items_of(message)]
            if isinstance(first, UserText):
                self._input += self._generated + items
                self._generated, self._run_items = [], []
            elif self._filters:
                await self._add_filtered(step, items, context)
            else:
                self._generated += items

    async def _add_filtered(
        self, step: Sequence[Message], items: list[Item], context: RunContextWrapper[Any]
    ) -> None:
        source, transfer, target = handoff_in(step, self._graph)
        names = {each.tool_name for each in handoffs_of(source)}
        new = [_run_item(item, source, is_handoff=item.get("name") in names) for item in items]
        # The results come last, in both.
        for message, each in zip(reversed(step), reversed(new), strict=False):
            if isinstance(message, ToolReply) and isinstance(each, ToolCallOutputItem):
                each.custom_data = data_of(message.result).get("custom_data")
        if transfer and target:
            new[-1] = HandoffOutputItem(source, cast(Any, items[-1]), source, target)
        if not (transfer and _has_filter(transfer)):
            self._generated += items
            self._run_items += new
            return
        self.is_filtered = True
        # A run's input is usually one string, and filters are written for that.
        only = self._input[0].get("content") if len(self._input) == 1 else None
        history: Any = only if isinstance(only, str) else tuple(self._input)
        given = HandoffInputData(history, tuple(self._run_items), tuple(new), context)
        kept = await resolved((transfer.input_filter or nest_handoff_history)(given))
        history = kept.input_history if isinstance(kept.input_history, str) else list(kept.input_history)
        self._input = cast(list[Item], ItemHelpers.input_to_new_input_list(history))
        passed = kept.new_items if kept.input_items is None else kept.input_items
        self._run_items = [*kept.pre_handoff_items, *passed]
        generated = [cast(Item, each.to_input_item()) for each in self._run_items]
        # As in the SDK, a call goes when a filter has removed its result.
        answered = {item["call_id"] for item in generated if item.get("type") == "function_call_output"}
        self._generated = [
            i for i in generated if i.get("type") != "function_call" or i["call_id"] in answered
        ]


def last_step(messages: Sequence[Message]) -> Sequence[Message]:
    """The latest reply, and its results."""
    for position in reversed(range(len(messages))):
        if isinstance(reply := messages[position], AssistantReply):
            return messages[position : position + 1 + len(reply.calls)]
    return ()


def handoff_in(
    step: Sequence[Message], graph: AgentGraph
) -> tuple[AnyAgent, AnyHandoff | None, AnyAgent | None]:
    """The agent that took a step, and the handoff that it completed and to whom. That is its last call."""
    reply, last = step[0], step[-1]
    assert isinstance(reply, AssistantReply)
    outcome = data_of(last.result) if isinstance(last, ToolReply) else {}
    source = graph.agents.get(outcome.get("from") or data_of(reply).get("agent", ""), graph.root)
    if not isinstance(last, ToolReply) or last.result.status != ev.RESULT_STATUS_OK:
        return source, None, None
    if (transfer := handoff_named(source, reply.calls[-1].name)) is None:
        return source, None, None
    # A person who reconciles a lost call states its result, but not its target.
    return source, transfer, graph.agents.get(outcome.get("to", "")) or graph.target_of(transfer)


def typed(items: Sequence[Item]) -> list[TResponseOutputItem]:
    return Response.construct(output=deepcopy(list(items))).output


def _has_filter(transfer: AnyHandoff) -> bool:
    return bool(transfer.input_filter or transfer.nest_handoff_history)


def _run_item(item: Item, agent: AnyAgent, *, is_handoff: bool) -> RunItem:
    if item["type"] == "function_call_output":
        return ToolCallOutputItem(agent, cast(Any, item), item["output"])
    kind = _RUN_ITEMS.get(item["type"], HandoffCallItem if is_handoff else ToolCallItem)
    return cast(RunItem, kind(agent, typed([item])[0]))
