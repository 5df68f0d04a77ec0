"""The reference turn on each framework: in its own run, which stores nothing, and hosted."""

import functools
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

from bench.model_server import model_server
from bench.report.markdown import Cell, table
from bench.workload import check_answer, following, opening
from pilothouse import Agent, AsyncClient
from pilothouse.config import ModelConfig

LONG_SESSION = 100
_SAMPLES = 9

# One conversation: it takes a request and gives the answer.
Talk = Callable[[str], Awaitable[str]]
# An agent, and what starts a conversation in its framework's own run.
Built = tuple[object, Callable[[], Talk] | None]


async def step(text: str) -> str:
    """Gives the next message."""
    return following(text)


def own_agent(url: str) -> Built:
    model = ModelConfig(model="http", base_url=url, protocol="openai", context_window=10_000_000)
    return Agent("own", model=model, tools=[step], allow=["step"]), None


def pydantic_ai(url: str) -> Built:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel("http", provider=OpenAIProvider(url, "unused")), tools=[step])

    def start() -> Talk:
        history: list[Any] = []

        async def talk(request: str) -> str:
            result = await agent.run(request, message_history=history)
            history.extend(result.new_messages())
            return result.output

        return talk

    return agent, start


def openai_agents(url: str) -> Built:
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("http", AsyncOpenAI(base_url=url, api_key="unused"))
    agent = Agent("agent", model=model, tools=[function_tool(step)])

    def start() -> Talk:
        history: list[Any] = []

        async def talk(request: str) -> str:
            result = await Runner.run(agent, [*history, {"role": "user", "content": request}])
            history[:] = result.to_input_list()
            return str(result.final_output)

        return talk

    return agent, start


def langchain(url: str) -> Built:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="http", base_url=url, api_key="unused"), [step])

    def start() -> Talk:
        history: list[Any] = []

        async def talk(request: str) -> str:
            history[:] = (await agent.ainvoke({"messages": [*history, ("user", request)]}))["messages"]
            return str(history[-1].text)

        return talk

    return agent, start


AGENTS = {
    "Pydantic AI": pydantic_ai,
    "OpenAI Agents SDK": openai_agents,
    "LangChain": langchain,
    "`pilothouse.Agent`": own_agent,
}


def conversation(client: AsyncClient) -> Talk:
    session_id = None

    async def talk(request: str) -> str:
        nonlocal session_id
        turn = await client.run(request, session_id=session_id)
        session_id = turn.session_id
        return turn.answer

    return talk


async def milliseconds_of_turns(talk: Talk, turns: int) -> list[float]:
    request, times = opening(), []
    for _ in range(turns):
        started = time.perf_counter()
        answer = await talk(request)
        times.append(1000 * (time.perf_counter() - started))
        check_answer(request, answer)
        request = following(answer)
    return times


async def _first_and_last(start: Callable[[], Talk]) -> tuple[float, float]:
    last = (await milliseconds_of_turns(start(), LONG_SESSION))[-_SAMPLES:]
    first = [(await milliseconds_of_turns(start(), 1))[0] for _ in range(_SAMPLES)]
    return statistics.median(first), statistics.median(last)


async def measure() -> str:
    rows: list[list[Cell]] = []
    with model_server() as (url, _):
        for title, build in AGENTS.items():
            agent, start = build(url)
            alone = await _first_and_last(start) if start else (None, None)
            async with AsyncClient.embedded(agents={"agent": agent}, data_dir=build.__name__) as client:
                hosted = await _first_and_last(functools.partial(conversation, client))
            rows.append([title, alone[0], hosted[0], alone[1], hosted[1]])
    return table(["p50 ms", "Turn 1, alone", "hosted", f"Turn {LONG_SESSION}, alone", "hosted"], rows)
