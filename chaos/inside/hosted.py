"""A Pydantic AI agent, with its own model and some tools of its own."""

import os

from openai import AsyncOpenAI
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from chaos.inside.effects import act
from chaos.outside import MODEL_URL_VARIABLE
from chaos.records import HOSTED
from pilothouse import SessionContext

_client = AsyncOpenAI(base_url=os.environ[MODEL_URL_VARIABLE], api_key="unused", max_retries=0)
agent = Agent(
    OpenAIChatModel(HOSTED, provider=OpenAIProvider(openai_client=_client)),
    deps_type=SessionContext,
    instructions="Serve.",
)


def deps(context: SessionContext) -> SessionContext:
    return context


@agent.tool
async def charge(ctx: RunContext[SessionContext], label: str, seconds: float) -> str:
    """Charges a card."""
    return await act("charge", label, seconds, ctx.deps)


@agent.tool
async def lookup(ctx: RunContext[SessionContext], label: str, seconds: float) -> str:
    """Reads an order."""
    return await act("lookup", label, seconds, ctx.deps)


@agent.tool(requires_approval=True)
async def refund(ctx: RunContext[SessionContext], label: str, seconds: float) -> str:
    """Refunds an order."""
    return await act("refund", label, seconds, ctx.deps)
