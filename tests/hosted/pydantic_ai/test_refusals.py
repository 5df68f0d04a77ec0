"""What cannot be kept is refused by name, and what can is described before the agent runs."""

import ast
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryImage,
    CallDeferred,
    ExternalToolset,
    FunctionToolset,
    Tool,
    ToolDefinition,
)
from pydantic_ai.agent import WrapperAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    BatchModelRequests,
    CapabilityState,
    CompactionThreshold,
    Hooks,
    NativeTool,
)
from pydantic_ai.models.test import TestModel
from pydantic_ai.native_tools import ImageGenerationTool, MCPServerTool

from pilothouse._hosted import pydantic_ai as package
from pilothouse._hosted.pydantic_ai import PydanticAIAgent
from pilothouse.errors import ConfigError
from pilothouse.testing import AsyncHarness, call
from pilothouse.types import FailureKind


class Counter(AbstractCapability):
    counts: ClassVar = CapabilityState(list)


class Copied(AbstractCapability):
    async def for_run(self, ctx):
        return Copied()


class Summariser(AbstractCapability):
    async def compact_history(self, ctx, request):
        return None


class Sandbox(AbstractCapability):
    def get_workspace(self, ctx, *, ref):
        return None


class Cart(FunctionToolset):
    async def for_run(self, ctx):
        return Cart()


class Logged(Agent):
    async def run(self, *arguments, **options):
        return await super().run(*arguments, **options)


class Opaque:
    pass


def opaque(name: str) -> Opaque:
    return Opaque()


def having(*capabilities):
    return lambda: Agent(TestModel(), capabilities=capabilities)


REFUSED = {
    "WrapperAgent.*the Agent that it wraps": lambda: WrapperAgent(Agent(TestModel())),
    "Logged.run would never be called": lambda: Logged(TestModel()),
    "BatchModelRequests.*priority": having(BatchModelRequests()),
    "CompactionThreshold.*Pilothouse compacts": having(CompactionThreshold(fraction=0.5)),
    "Summariser.*Pilothouse compacts": having(Summariser()),
    "Counter.*field of the deps": having(Counter()),
    "Copied.*field of the deps": having(Copied().prefix_tools("wrapped")),
    "Sandbox.*LocalWorkspace": having(Sandbox()),
    "MCPServerTool crm.*MCPToolset": having(NativeTool(MCPServerTool(id="crm", url="https://crm.invalid"))),
    "ImageGenerationTool.*in a tool": having(NativeTool(ImageGenerationTool())),
    r"ExternalToolset \(locate\).*client_tools": lambda: Agent(
        TestModel(), toolsets=[ExternalToolset([ToolDefinition(name="locate")]).prefixed("app")]
    ),
    "BinaryImage.*output_type": lambda: Agent(TestModel(), output_type=[str, BinaryImage]),
    "JSON.*Opaque.*Pydantic model": lambda: Agent(TestModel(), output_type=opaque),
    "openai_background": lambda: Agent(TestModel(), model_settings={"openai_background": True}),
    "openai_previous_response_id.*log": lambda: Agent(
        TestModel(settings={"openai_previous_response_id": "auto"})
    ),
    "Cart.*for_run.*field of the deps": lambda: Agent(TestModel(), toolsets=[Cart().prefixed("shop")]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_by_name_with_the_way_out(message):
    with pytest.raises(ValueError, match=message):
        PydanticAIAgent(REFUSED[message]())


async def test_the_refusal_stops_the_start():
    with pytest.raises(ConfigError, match=r"support.*Counter"):
        async with AsyncHarness({"support": having(Counter())()}):
            pass


async def test_what_shows_only_as_the_agent_runs_fails_the_turn_by_name():
    async with AsyncHarness({"agent": having(lambda ctx: Counter())()}) as harness:
        failure = (await harness.run("Hi.")).failure
    assert failure.kind == FailureKind.CONFIG and "Counter" in failure.message

    def export() -> str:
        raise CallDeferred

    async with AsyncHarness({"agent": Agent(TestModel(), tools=[export])}, [call("export")]) as harness:
        failure = (await harness.run("Export.")).failure
    assert failure.kind == FailureKind.CONFIG and "export raised CallDeferred" in failure.message


def test_each_argument_of_an_agent_has_been_considered():
    """A new one needs a test here, or a refusal."""
    considered = """self model output_type instructions system_prompt deps_type name description
        model_settings retries validation_context tools toolsets defer_model_check end_strategy metadata
        tool_timeout max_concurrency max_tool_concurrency capabilities"""
    assert set(inspect.signature(Agent.__init__).parameters) == set(considered.split())


def test_only_public_modules_of_the_framework_are_imported():
    trees = [ast.parse(file.read_text()) for file in Path(package.__file__).parent.glob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    names = [f"{node.module}.{name.name}" for node in imports for name in node.names]
    theirs = [name for name in names if name.startswith("pydantic_ai")]
    assert theirs and not [name for name in theirs if "._" in name]


def test_the_agent_is_described():
    @dataclass
    class Bank:
        name: str

    class Offer(BaseModel):
        euros: int

    def pay() -> str: ...

    async def look() -> str: ...

    toolset = FunctionToolset([look]).approval_required()
    given = Agent(
        TestModel(), deps_type=Bank, output_type=Offer, tools=[pay], toolsets=[toolset], tool_timeout=5
    )
    agent = PydanticAIAgent(given)
    assert [(tool.schema.name, tool.stoppable, tool.timeout) for tool in agent.tools] == [
        ("pay", False, 5),
        ("look", True, None),
    ]
    assert (agent.has_unlisted_tools, agent.needs_deps, [*agent.models]) == (False, "Bank", ["test"])
    assert agent.answer_schema == Offer.model_json_schema()


def test_tools_that_may_not_overlap_say_so():
    def pay() -> str: ...

    def look() -> str: ...

    tools = [Tool(pay, sequential=True), look]
    agents = (Agent(TestModel(), tools=tools, max_tool_concurrency=limit) for limit in (None, 2))
    assert [[tool.sequential for tool in PydanticAIAgent(each).tools] for each in agents] == [
        [True, False],
        [True, True],
    ]


def test_an_answer_streams_unless_the_agents_code_may_refuse_or_change_it():
    watched = Agent(TestModel(), capabilities=[Hooks(before_model_request=lambda ctx, request: request)])
    guarded = Agent(TestModel(), capabilities=[Hooks(after_run=lambda ctx, *, result: result)])
    validated = Agent(TestModel())
    validated.output_validator(lambda text: text)
    assert [PydanticAIAgent(each).checks_answers for each in (watched, guarded, validated)] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    "part",
    [
        "pydantic_ai.Agent._max_tool_concurrency",
        "pydantic_ai.Agent._output_validators",
        "pydantic_ai.models.fallback.FallbackModel._predicates",
        "pydantic_ai.capabilities.ModelFallback._predicates",
    ],
)
def test_a_release_that_has_changed_a_private_part_stops_the_start(monkeypatch, part):
    agent = Agent()
    monkeypatch.setattr(part, property(lambda _: [], lambda *_: None), raising=False)
    with pytest.raises(ValueError, match=r"has changed .*; .* install pydantic-ai-slim 2\.85"):
        PydanticAIAgent(agent)


def test_mcp_servers_in_an_extra_body_are_refused():
    with pytest.raises(ValueError, match="`extra_body` sets 'mcp_servers'"):
        PydanticAIAgent(Agent(model_settings={"extra_body": {"mcp_servers": [{"name": "shop"}]}}))
