"""One small agent, written for each framework. Each is imported only by the test that uses it."""

from dataclasses import dataclass, field

INSTRUCTIONS = "You run a help desk."
MODEL = "desk-model"


@dataclass
class Deps:
    customer: str
    notes: list[str] = field(default_factory=list)


def make_deps(context):
    return Deps(context.user)


class Shop:
    def __init__(self):
        self.refunds = []

    def lookup(self, deps, order):
        deps.notes.append(order)
        return "x" * 3000 if order == "long" else f"{deps.customer} has looked at {' and '.join(deps.notes)}"

    def refund(self, deps, euros):
        self.refunds.append((deps.customer, euros))
        return "Refunded."

    async def pay(self, deps, euros):
        return self.refund(deps, euros)


def pydantic_ai(shop, url, output=None, *, asks=False):
    from openai import AsyncOpenAI
    from pydantic_ai import Agent, RunContext
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client = AsyncOpenAI(base_url=url, api_key="unused", max_retries=0)
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
    agent = Agent(model, name="desk", instructions=INSTRUCTIONS, deps_type=Deps, output_type=output or str)

    @agent.tool
    async def lookup(ctx: RunContext[Deps], order: str) -> str:
        """Finds an order."""
        return shop.lookup(ctx.deps, order)

    @agent.tool(requires_approval=asks)
    async def refund(ctx: RunContext[Deps], euros: int) -> str:
        """Pays money back."""
        return await shop.pay(ctx.deps, euros)

    return agent


def openai_agents(shop, url, output=None, *, asks=False):
    from agents import (
        Agent,
        OpenAIChatCompletionsModel,
        RunContextWrapper,
        function_tool,
        set_trace_processors,
    )
    from openai import AsyncOpenAI

    set_trace_processors([])

    @function_tool
    async def lookup(ctx: RunContextWrapper[Deps], order: str) -> str:
        """Finds an order."""
        return shop.lookup(ctx.context, order)

    @function_tool(needs_approval=asks)
    async def refund(ctx: RunContextWrapper[Deps], euros: int) -> str:
        """Pays money back."""
        return await shop.pay(ctx.context, euros)

    model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key="unused", max_retries=0))
    return Agent(
        name="desk", model=model, instructions=INSTRUCTIONS, tools=[lookup, refund], output_type=output
    )


def langchain(shop, url, output=None, *, asks=False):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain.tools import ToolRuntime, tool
    from langchain_openai import ChatOpenAI

    @tool
    async def lookup(order: str, runtime: ToolRuntime[Deps]) -> str:
        """Finds an order."""
        return shop.lookup(runtime.context, order)

    @tool
    async def refund(euros: int, runtime: ToolRuntime[Deps]) -> str:
        """Pays money back."""
        return await shop.pay(runtime.context, euros)

    model = ChatOpenAI(model=MODEL, base_url=url, api_key="unused", max_retries=0)
    return create_agent(
        model,
        [lookup, refund],
        system_prompt=INSTRUCTIONS,
        context_schema=Deps,
        name="desk",
        response_format=output,
        middleware=[HumanInTheLoopMiddleware({"refund": True})] if asks else [],
    )


FRAMEWORKS = {each.__name__: each for each in (pydantic_ai, openai_agents, langchain)}
