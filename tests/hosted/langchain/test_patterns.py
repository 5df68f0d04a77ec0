"""Patterns from LangChain's documentation: hosted, they send the same requests, and survive every kill."""

import json
import re
from dataclasses import dataclass

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    before_model,
    dynamic_prompt,
    wrap_model_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.messages import AIMessage, RemoveMessage, ToolMessage
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from pydantic import BaseModel, Field

from tests.hosted.harness import assert_agrees_and_survives
from tests.hosted.langchain.support import chat, pattern
from tests.support.model_server import Thought, call, say


@dataclass
class Customer:
    name: str


async def test_a_tool_with_context_a_store_and_a_dynamic_prompt(model):
    effects, store = [], InMemoryStore()

    @tool
    def remember(drink: str, runtime: ToolRuntime[Customer]) -> str:
        """Saves the customer's favourite drink."""
        runtime.store.put(("drinks",), runtime.context.name, {"drink": drink})
        effects.append((runtime.context.name, drink))
        return "Saved."

    @dynamic_prompt
    def prompt(request):
        return f"You serve {request.runtime.context.name}. Messages so far: {len(request.messages)}."

    graph = create_agent(
        chat(model, temperature=0.2), [remember], middleware=[prompt], context_schema=Customer, store=store
    )
    replies = [say(call("remember", {"drink": "tea"})), say("Noted", ", Ada.")]
    await assert_agrees_and_survives(
        model, pattern(graph, ["I like tea."], replies, effects, Customer("Ada"))
    )
    assert store.get(("drinks",), "Ada").value == {"drink": "tea"}


async def test_a_human_in_the_loop_with_signed_thinking(model):
    effects = []

    @tool
    async def refund(amount: int) -> str:
        """Refunds the order."""
        effects.append(amount)
        return f"Refunded {amount}."

    claude = chat(model, "anthropic", thinking={"type": "enabled", "budget_tokens": 1024}, max_tokens=2048)
    approvals = HumanInTheLoopMiddleware({"refund": True})
    graph = create_agent(claude, [refund], system_prompt="Be brief.", middleware=[approvals])
    replies = [say(Thought("It is late."), "One moment.", call("refund", {"amount": 20})), say("Done.")]
    await assert_agrees_and_survives(model, pattern(graph, ["Refund me."], replies, effects))


class Review(BaseModel):
    """A product review."""

    stars: int = Field(le=5)


async def test_structured_output_with_a_retry(model):
    graph = create_agent(chat(model), response_format=ToolStrategy(Review))
    replies = [say(call("Review", {"stars": 10})), say(call("Review", {"stars": 5}))]
    await assert_agrees_and_survives(model, pattern(graph, ["Ten out of ten!"], replies))


async def test_a_handoff_by_state_on_the_responses_api(model):
    effects = []

    class Support(AgentState):
        stage: str

    @tool
    async def record_warranty(runtime: ToolRuntime) -> Command:
        """Moves on to the repair."""
        told = ToolMessage("Recorded.", tool_call_id=runtime.tool_call_id)
        return Command(update={"stage": "repair", "messages": [told]})

    @tool(return_direct=True)
    async def book_repair(day: str) -> str:
        """Books the repair."""
        effects.append(day)
        return f"Booked for {day}."

    @wrap_model_call
    async def by_stage(request, handler):
        stage = request.state.get("stage", "triage")
        tools = [book_repair if stage == "repair" else record_warranty]
        return await handler(request.override(system_prompt=f"Stage: {stage}", tools=tools))

    graph = create_agent(
        chat(model, "responses"), [record_warranty, book_repair], state_schema=Support, middleware=[by_stage]
    )
    replies = [
        say(Thought("Check."), call("record_warranty", {})),
        say(call("book_repair", {"day": "Monday"})),
    ]
    found = pattern(graph, ["My kettle broke."], replies, effects, read_only=["record_warranty"])
    # The server numbers the items of each response anew.
    found.normal = lambda body: json.loads(re.sub(r'"((rs|fc)_\d+|[0-9a-f]{64})"', '""', json.dumps(body)))
    await assert_agrees_and_survives(model, found)


async def test_trimmed_messages_and_redacted_addresses(model):
    @before_model
    def keep_the_latest(state, runtime):
        return {"messages": [RemoveMessage(each.id) for each in state["messages"][1:-1]]}

    graph = create_agent(chat(model), middleware=[PIIMiddleware("email"), keep_the_latest])
    prompts = ["I am ada@example.com.", "Who am I?"]
    await assert_agrees_and_survives(model, pattern(graph, prompts, [say("Hello."), say("I cannot say.")]))


async def test_a_subagent_as_a_tool(model):
    effects = []

    @tool
    async def add_event(title: str) -> str:
        """Adds it to the calendar."""
        effects.append(title)
        return f"Added {title}."

    calendar = create_agent(Planner(), [add_event])

    @tool
    async def schedule(request: str) -> str:
        """Asks the calendar's agent."""
        return (await calendar.ainvoke({"messages": [("user", request)]}))["messages"][-1].text

    graph = create_agent(chat(model), [schedule], name="supervisor")
    replies = [say(call("schedule", {"request": "lunch"})), say("Lunch is booked.")]
    await assert_agrees_and_survives(model, pattern(graph, ["Book lunch."], replies, effects))


class Planner(BaseChatModel):
    """Calls its tool with the request, and then repeats the result."""

    _llm_type = "planner"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None):
        last = messages[-1]
        calls = (
            [{"name": "add_event", "args": {"title": last.text}, "id": "1"}] if last.type == "human" else []
        )
        return ChatResult(generations=[ChatGeneration(message=AIMessage(last.text, tool_calls=calls))])
