from contextlib import AsyncExitStack

import agents
import pytest
from openai import AsyncOpenAI

from pilothouse import AsyncClient
from tests.support import model_responses, model_server, shared_setup

# Otherwise a native run would upload its conversation to OpenAI.
agents.set_trace_processors([])


@pytest.fixture
async def openai_client(model):
    async with AsyncOpenAI(base_url=model.url, api_key="test") as client:
        yield client


@pytest.fixture
def chat(openai_client):
    return agents.OpenAIChatCompletionsModel("scripted", openai_client)


@pytest.fixture
def lenient(monkeypatch):
    """The SDK sends what OpenAI takes and stricter servers do not, such as results in another order."""
    monkeypatch.setattr(model_server, "assert_valid_request", lambda body: None)


@pytest.fixture
def responses(openai_client, monkeypatch):
    # Those rules include the habits of Pilothouse's own provider, such as `store=false`.
    monkeypatch.setattr(model_responses, "assert_valid_responses_request", lambda body: None)
    # So that a reply that is scripted twice has the same ids both times.
    stream, made = model_responses.stream, {}
    monkeypatch.setattr(
        model_responses,
        "stream",
        lambda said, usage: made.setdefault(id(said), (said, stream(said, usage)))[1],
    )
    return agents.OpenAIResponsesModel("scripted", openai_client)


@pytest.fixture
async def host(model, tmp_path, monkeypatch):
    """Starts Pilothouse with an agent. A second call restarts it on the same database."""
    monkeypatch.chdir(tmp_path)
    shared_setup.share_migrations(monkeypatch)
    async with AsyncExitStack() as running:

        async def start(agent, config=None, **options):
            await running.aclose()
            runtime = AsyncClient.embedded(
                config, agents={"support": agent}, data_dir=tmp_path / "data", **options
            )
            return await running.enter_async_context(runtime)

        yield start
    assert not model.invalid and not model.unscripted
