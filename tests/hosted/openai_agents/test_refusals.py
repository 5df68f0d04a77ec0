"""What cannot be kept is refused at the start, by name."""

import dataclasses
import re
from typing import Any

import agents
import pytest
from agents import Agent, ModelSettings, function_tool, handoff
from agents.mcp import MCPServerStdio
from agents.realtime import RealtimeAgent
from agents.sandbox import SandboxAgent
from agents.tracing.provider import DefaultTraceProvider, TraceProvider

import pilothouse
from pilothouse._hosted.openai_agents import OpenAIAgent
from pilothouse.errors import ConfigError
from pilothouse.testing import AsyncHarness
from pilothouse.types import FailureKind


@function_tool(needs_approval=True)
def refund() -> str:
    return "Refunded"


def remote(**config):
    return agents.HostedMCPTool({"type": "mcp", "server_label": "shop", **config})


class Prompted(Agent):
    async def get_prompt(self, run_context):
        return {"id": "pmpt_1"}


REFUSED = {
    "'third': `prompt`": {"handoffs": [Prompted("third")]},
    "`prompt`": {"prompt": {"id": "pmpt_1"}},
    "'files.read'": {"tools": [agents.FunctionTool("files.read", "", {}, print)]},
    "LocalShellTool": {"tools": [agents.LocalShellTool(print)]},
    "ShellTool": {"tools": [agents.ShellTool(print)]},
    "ApplyPatchTool": {"tools": [agents.ApplyPatchTool(None)]},
    "ComputerTool": {"tools": [agents.ComputerTool(None)]},
    "CustomTool": {"tools": [agents.CustomTool("raw", "", print)]},
    "ImageGenerationTool": {"tools": [agents.ImageGenerationTool({"type": "image_generation"})]},
    "ProgrammaticToolCallingTool": {"tools": [agents.ProgrammaticToolCallingTool()]},
    "ToolSearchTool": {"tools": [agents.ToolSearchTool(execution="client")]},
    "HostedMCPTool 'shop'": {"tools": [remote(require_approval="never")]},
    "'previous_response_id'": {"model_settings": ModelSettings(extra_args={"previous_response_id": "r"})},
    "persistent reasoning": {
        "model_settings": ModelSettings(reasoning={"experimental": {"persistent": {"deadline": "24h"}}})
    },
    "max_retry_attempts": {"mcp_servers": [MCPServerStdio({"command": "shop"}, max_retry_attempts=2)]},
    "leads to 'nobody'": {"handoffs": [agents.Handoff("route", "", {}, print, "nobody")]},
    "cannot pause for refund": {
        "tools": [Agent("outer", handoffs=[Agent("inner", tools=[refund])]).as_tool(None, None)]
    },
    "SandboxAgent": {"handoffs": [SandboxAgent(name="coder")]},
    "output_type": {"output_type": dict[str, int]},
}


@pytest.mark.parametrize("named", REFUSED)
def test_it_is_found_behind_a_handoff_and_named_with_a_way_out(named):
    with pytest.raises(ConfigError) as refused:
        pilothouse.hosted(Agent("first", handoffs=[handoff(Agent("second", **REFUSED[named]))]))
    assert re.search(f"{named}.*(; |, or )", str(refused.value))


def test_only_an_agent_is_hosted():
    with pytest.raises(ConfigError, match="a RealtimeAgent cannot be hosted"):
        pilothouse.hosted(RealtimeAgent("voice"))


def test_a_remote_server_that_only_reads_is_kept():
    reader = remote(require_approval="never", allowed_tools={"read_only": True})
    assert pilothouse.hosted(Agent("a", tools=[reader]))


class AddsATool(agents.AgentHooks):
    async def on_start(self, context, agent):
        agent.tools = [refund]


class MakesAShell(Agent):
    async def get_all_tools(self, run_context):
        return [agents.ShellTool(print)]


@pytest.mark.parametrize(
    ("agent", "named"),
    [(Agent("a", hooks=AddsATool()), "refund was added after the start"), (MakesAShell("a"), "ShellTool")],
)
async def test_what_shows_only_as_it_runs_fails_the_turn_before_any_request(agent, named):
    async with AsyncHarness(agent) as harness:
        failure = (await harness.run("Hello")).failure
    assert failure.kind == FailureKind.CONFIG and named in failure.message


def test_an_agent_that_names_its_contexts_type_needs_deps():
    with pytest.raises(ConfigError, match="needs dependencies of the type dict"):
        AsyncHarness(Agent[dict]("a"))
    assert AsyncHarness([Agent[None]("a"), Agent[Any]("b"), Agent[dict | None]("c")])


def test_the_sdk_has_no_argument_that_the_adapter_does_not_know():
    """After an upgrade, keep or refuse what is new, and then add it here."""
    assert {field.name for field in dataclasses.fields(Agent)} == {
        *("name", "handoff_description", "tools", "mcp_servers", "mcp_config", "instructions", "prompt"),
        *("handoffs", "model", "model_settings", "input_guardrails", "output_guardrails", "output_type"),
        *("hooks", "tool_use_behavior", "reset_tool_choice"),
    }
    assert {field.name for field in dataclasses.fields(agents.Handoff) if field.name[0] != "_"} == {
        *("tool_name", "tool_description", "input_json_schema", "on_invoke_handoff", "agent_name"),
        *("input_filter", "nest_handoff_history", "strict_json_schema", "is_enabled"),
        "failure_error_function",
    }
    assert {field.name for field in dataclasses.fields(agents.FunctionTool) if field.name[0] != "_"} == {
        *("name", "description", "params_json_schema", "on_invoke_tool", "strict_json_schema", "is_enabled"),
        *("tool_input_guardrails", "tool_output_guardrails", "needs_approval", "defer_loading"),
        *("timeout_seconds", "timeout_behavior", "timeout_error_function", "custom_data_extractor"),
        *("allowed_callers", "output_json_schema"),
    }


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (agents.Handoff, "_agent_ref"),
        (agents.FunctionTool, "_agent_instance"),
        (agents.OpenAIChatCompletionsModel, "_fetch_response"),
    ],
)
def test_a_release_that_has_changed_a_private_part_stops_the_start(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, property(lambda _: None, lambda *_: None), raising=False)
    if name == "_fetch_response":
        monkeypatch.delattr(owner, name)
    with pytest.raises(ValueError, match=f"has changed .*{name}; .* install openai-agents 0.30"):
        OpenAIAgent(Agent("a"))


def test_a_trace_provider_need_not_list_its_processors(monkeypatch):
    monkeypatch.setattr(DefaultTraceProvider, "get_processors", TraceProvider.get_processors)
    assert OpenAIAgent(Agent("a")).name == "a"
