"""Patterns from Pydantic AI's documentation: native, hosted, and hosted with a crash at every commit."""

from dataclasses import dataclass

from pydantic import BaseModel, Field
from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, ModelRetry, RunContext
from pydantic_ai.models.test import TestModel

from tests.hosted.harness import assert_agrees_and_survives
from tests.hosted.pydantic_ai.support import llm, pattern
from tests.support.model_server import call, say


async def test_bank_support_with_deps_instructions_and_a_typed_output(model):
    @dataclass
    class Deps:
        customer: int

    class Advice(BaseModel):
        advice: str
        risk: int = Field(ge=0, le=10)

    agent = Agent(llm(model), deps_type=Deps, output_type=Advice, instructions="You work for a bank.")
    effects = []

    @agent.instructions
    async def name_the_customer(ctx: RunContext[Deps]):
        return f"This is customer {ctx.deps.customer}."

    @agent.tool
    async def block_card(ctx: RunContext[Deps], last_digits: str) -> dict:
        """Blocks a card.

        Args:
            last_digits: The last four.
        """
        effects.append((ctx.deps.customer, last_digits))
        return {"blocked": True, "replacement": None}

    replies = [
        say(call("block_card", {"last_digits": "1234"})),
        say(call("final_result", {"advice": "It is blocked.", "risk": 11})),
        say(call("final_result", {"advice": "It is blocked.", "risk": 8})),
    ]
    given = pattern(agent, ["I lost my card."], replies, effects, deps=lambda: Deps(7))
    await assert_agrees_and_survives(model, given)


async def test_approvals_by_flag_and_from_within_a_tool(model):
    agent, effects = Agent(llm(model), output_type=[str, DeferredToolRequests]), []

    @agent.tool
    async def write_file(ctx: RunContext, path: str) -> str:
        if path == ".env" and not ctx.tool_call_approved:
            raise ApprovalRequired(metadata={"reason": "protected"})
        effects.append(("write", path))
        return "Written."

    @agent.tool_plain(requires_approval=True)
    async def delete_file(path: str) -> str:
        effects.append(("delete", path))
        return "Deleted."

    replies = [
        say(call("delete_file", {"path": "old"})),
        say(call("write_file", {"path": ".env"})),
        say("Done."),
    ]
    await assert_agrees_and_survives(model, pattern(agent, ["Tidy up."], replies, effects))


async def test_sql_generation_with_an_output_validator(model):
    agent = Agent(llm(model, "anthropic"), instructions="Write SQL.")

    @agent.output_validator
    def only_reads(sql: str) -> str:
        if not sql.startswith("SELECT"):
            raise ModelRetry("Write a SELECT.")
        return sql

    replies = [say("DELETE FROM logs"), say("SELECT * FROM logs")]
    await assert_agrees_and_survives(model, pattern(agent, ["Show the logs."], replies))


async def test_an_output_function_with_an_effect(model):
    effects = []

    async def place_order(item: str) -> list[str]:
        """Orders the item."""
        if item != "kettle":
            raise ModelRetry("We sell only kettles.")
        effects.append(item)
        return [item, "order-1"]

    agent = Agent(llm(model), output_type=place_order)
    replies = [say(call("final_result", {"item": "kettle"}))]
    await assert_agrees_and_survives(model, pattern(agent, ["A kettle, please."], replies, effects))


async def test_delegation_to_another_agent_inside_a_tool(model):
    writer = Agent(TestModel(custom_output_text="A pun."))
    agent, effects = Agent(llm(model, "responses"), instructions="Pick a joke."), []

    @agent.tool
    async def write_joke(ctx: RunContext, topic: str) -> str:
        effects.append(topic)
        return (await writer.run(f"A joke about {topic}.", usage=ctx.usage)).output

    replies = [say(call("write_joke", {"topic": "tea"})), say("A pun.")]
    await assert_agrees_and_survives(model, pattern(agent, ["Tell a joke."], replies, effects))


async def test_a_conversation_with_dynamic_system_prompts(model):
    agent, effects = Agent(llm(model), system_prompt="You run a dice game."), []

    @agent.system_prompt(dynamic=True)
    def state_the_bet(ctx: RunContext):
        return f"The player last said: {ctx.prompt}"

    @agent.tool
    async def roll(ctx: RunContext, sides: int) -> int:
        effects.append(sides)
        return 4

    replies = [
        say("Place a bet."),
        say(call("roll", {"sides": 6})),
        say("You win."),
    ]
    await assert_agrees_and_survives(model, pattern(agent, ["Hello.", "I bet on 4."], replies, effects))
