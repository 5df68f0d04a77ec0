"""One attempt at an agent's model: a run of the SDK that is stopped as soon as the model has answered."""

import asyncio
import functools
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, fields, replace
from typing import Any, cast

import openai
from agents import (
    Agent,
    AgentOutputSchemaBase,
    FunctionTool,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelRetrySettings,
    ModelSettings,
    ModelTimeoutError,
    MultiProvider,
    RawResponsesStreamEvent,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    Tool,
    UserError,
)
from agents.models.default_models import get_default_model
from pydantic import JsonValue

from pilothouse._common.finish_reasons import cut_by
from pilothouse._common.limits import MAX_NAME_LENGTH
from pilothouse._common.sendable import is_json_object
from pilothouse._common.text import storable
from pilothouse._hosted.openai_agents.finish_reason import FinishWatcher
from pilothouse._hosted.openai_agents.graph import AnyAgent, AnyHandoff, function_tools
from pilothouse._hosted.openai_agents.history import Translator
from pilothouse._hosted.openai_agents.items import Item, completion_of, refusal_in
from pilothouse._hosted.openai_agents.usage import logged_usage
from pilothouse.config import ModelConfig
from pilothouse.errors import one_line
from pilothouse.model import ModelRequest
from pilothouse.provider import Completion, ModelFailure, Provider, StreamItem
from pilothouse.v1 import events_pb2 as ev

# The finish reason of a response that has no calls and is no answer either.
GOES_ON = "goes_on"
# The setting under which the log names the tools that the provider runs itself.
_PROVIDER_TOOLS = "provider_tools"
_SETTINGS = {each.name for each in fields(ModelSettings)}
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.error", "error")


@dataclass(frozen=True)
class Prepared:
    """What an agent would send, besides its instructions."""

    agent: AnyAgent
    input: list[Item]
    settings: ModelSettings
    tools: Sequence[Tool] = ()
    handoffs: Mapping[str, AnyHandoff] = field(default_factory=dict)
    output_schema: AgentOutputSchemaBase | None = None
    # The SDK derives its prompt cache key from this.
    group_id: str | None = None
    # An attempt that succeeds adds its own, for what the log does not keep of it, such as its id.
    responses: list[ModelResponse] = field(default_factory=list)

    @functools.cached_property
    def logged_settings(self) -> Mapping[str, JsonValue]:
        """Without the `extra_` ones, which may hold secrets."""
        logged = {key: value for key, value in self.settings.to_traceable_dict().items() if value is not None}
        if names := [tool.name for tool in self.tools if not isinstance(tool, FunctionTool)]:
            logged[_PROVIDER_TOOLS] = names
        return logged


def model_name(agent: AnyAgent) -> str:
    if agent.model is None or isinstance(agent.model, str):
        return agent.model or get_default_model()
    return str(getattr(agent.model, "model", type(agent.model).__name__))


class NamedModels(ModelProvider):
    """The SDK's default provider. That reads the `set_default_` settings once, so it is made when needed."""

    @functools.cached_property
    def _provider(self) -> MultiProvider:
        return MultiProvider()

    def get_model(self, model_name: str | None) -> Model:
        return self._provider.get_model(model_name)

    async def aclose(self) -> None:
        if provider := vars(self).pop("_provider", None):
            await provider.aclose()


class AgentModel(Provider):
    """An agent's model, asked with nothing else of the agent's but how to reach it."""

    def __init__(self, agent: AnyAgent, provider: ModelProvider) -> None:
        super().__init__(ModelConfig(model=model_name(agent)))
        self._agent, self._provider = agent, provider

    def stream(self, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
        translator = Translator(text_only=request.text_only)
        items = [item for message in request.messages for item in translator.items_of(message)]
        own = self._agent.model_settings
        settings = ModelSettings(
            store=own.store,
            extra_query=own.extra_query,
            extra_body=own.extra_body,
            extra_headers=own.extra_headers,
            extra_args=own.extra_args,
        )
        kept = Prepared(self._agent, items, settings)
        return attempt(
            kept, self._provider, replace(request, settings={**kept.logged_settings, **request.settings})
        )


async def attempt(
    prepared: Prepared, provider: ModelProvider, request: ModelRequest
) -> AsyncGenerator[StreamItem, None]:
    agent = _agent_for(prepared, request)
    settings, watcher = agent.model_settings, FinishWatcher(provider)
    if isinstance(agent.model, Model):
        agent.model = watcher.watched(agent.model)
    config = RunConfig(
        model_provider=watcher,
        tracing_disabled=True,
        tool_not_found_behavior="return_error_to_model",
        group_id=prepared.group_id,
        # A run would copy its input several times over, which the SDK does only once for all its steps.
        call_model_input_filter=lambda data: replace(
            data.model_data, input=cast(Any, [*map(dict, prepared.input)])
        ),
    )
    # Not given to the constructor, which would then evaluate all its type hints.
    config.model_settings = ModelSettings(
        # The client's hidden retries would delay ours. Budgets need the usage, which a stream must ask for.
        retry=settings.retry or ModelRetrySettings(max_retries=0),
        include_usage=settings.include_usage is not False,
    )
    stop = _StopAtResponse()
    final: Any = None
    try:
        try:
            async with aclosing(_events(agent, config, stop)) as events:
                async for event in events:
                    if event.type in _FINAL_EVENTS:
                        final = event
                        stop.all_read.set()
                    elif chunk := _chunk_of(event):
                        yield chunk
        except NotImplementedError:
            # A model of the user's own need not stream.
            stop.all_read.set()
            await Runner.run(agent, [], hooks=stop, run_config=config)
    except _Responded as responded:
        outcome = _outcome(responded.response, watcher.reason)
        if isinstance(outcome, Completion):
            prepared.responses.append(responded.response)
        yield outcome
    except ModelTimeoutError as error:
        yield ModelFailure(ev.FAILURE_KIND_TIMEOUT, f"{one_line(error)}; raise the agent's `timeout`")
    except ModelBehaviorError as error:
        yield _failure(error, final)
    except UserError as error:
        yield ModelFailure(ev.FAILURE_KIND_INVALID_REQUEST, one_line(error))
    except openai.OpenAIError as error:
        if type(error) is not openai.OpenAIError:
            raise
        # The client could not be made, for want of a key.
        yield ModelFailure(ev.FAILURE_KIND_AUTH, one_line(error))


class _StreamError(Exception):
    def __init__(self, body: object) -> None:
        """The runner reads `body` as it does that of an HTTP error."""
        super().__init__(body)
        self.body = body


class _Responded(Exception):
    def __init__(self, response: ModelResponse) -> None:
        self.response = response


class _StopAtResponse(RunHooks[Any]):
    """The SDK calls this hook before it acts on a response."""

    def __init__(self) -> None:
        self.all_read = asyncio.Event()

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: AnyAgent, response: ModelResponse
    ) -> None:
        # An exception makes the run drop the events that have not been read.
        await self.all_read.wait()
        raise _Responded(response)


async def _events(agent: AnyAgent, config: RunConfig, hooks: RunHooks[Any]) -> AsyncGenerator[Any, None]:
    run = Runner.run_streamed(agent, [], hooks=hooks, run_config=config)
    async with aclosing(cast(AsyncGenerator[Any, None], run.stream_events())) as events:
        try:
            async for event in events:
                if isinstance(event, RawResponsesStreamEvent):
                    yield event.data
        finally:
            run.cancel()


def _chunk_of(event: Any) -> ev.AssistantChunk | None:
    match event.type:
        case "response.output_text.delta" if event.delta:
            return ev.AssistantChunk(text=storable(event.delta))
        case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" if event.delta:
            return ev.AssistantChunk(reasoning=storable(event.delta))
        case "response.reasoning_summary_part.added" if event.summary_index:
            return ev.AssistantChunk(reasoning="\n\n")
    return None


class ResolvedAgent(Agent[Any]):
    """Stands in for the user's agent in a run, so that none of its code runs there."""

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        """Whether each is enabled has been asked already."""
        return list(self.tools)


def _agent_for(prepared: Prepared, request: ModelRequest) -> AnyAgent:
    own, handoffs = function_tools(prepared.tools), prepared.handoffs
    shown = {schema.name: schema for schema in request.tools}
    hidden = {id(tool) for name, tool in own.items() if name not in shown}
    tools = [tool for tool in prepared.tools if id(tool) not in hidden]
    tools += [
        _added_tool(schema) for name, schema in shown.items() if name not in own and name not in handoffs
    ]
    output = prepared.output_schema
    wanted = json.loads(request.answer_schema) if request.answer_schema else None
    if wanted and not (output and output.json_schema() == wanted):
        output = _GivenSchema(wanted)
    agent = ResolvedAgent(
        prepared.agent.name,
        instructions=request.system or None,
        model=prepared.agent.model,
        tools=tools,
        handoffs=[each for name, each in handoffs.items() if name in shown],
        output_type=output,
    )
    # The SDK adapts settings to the model only while they are its own defaults.
    if (settings := _changed_settings(prepared, request.settings)) != agent.model_settings:
        agent.model_settings = settings
    return agent


def _changed_settings(prepared: Prepared, wanted: Mapping[str, JsonValue]) -> ModelSettings:
    logged = prepared.logged_settings
    keys = (logged.keys() | wanted.keys()) - {_PROVIDER_TOOLS}
    changed: dict[str, Any] = {key: wanted.get(key) for key in keys if wanted.get(key) != logged.get(key)}
    if unknown := {key: changed.pop(key) for key in changed.keys() - _SETTINGS}:
        changed["extra_body"] = {**cast(Item, prepared.settings.extra_body or {}), **unknown}
    return replace(prepared.settings, **changed) if changed else prepared.settings


def _added_tool(schema: ev.ToolSchema) -> FunctionTool:
    async def never(*_: object) -> None:
        raise AssertionError(f"{schema.name} is run by the tools service")

    return FunctionTool(
        schema.name, schema.description, json.loads(schema.parameters), never, strict_json_schema=False
    )


class _GivenSchema(AgentOutputSchemaBase):
    """A request's own `answer_schema`, which the runner checks."""

    def __init__(self, schema: Item) -> None:
        self._schema = schema

    def is_plain_text(self) -> bool:
        return False

    def name(self) -> str:
        return "answer"

    def json_schema(self) -> Item:
        return self._schema

    def is_strict_json_schema(self) -> bool:
        return False

    def validate_json(self, json_str: str) -> Any:
        return json.loads(json_str)


def _outcome(response: ModelResponse, finish_reason: str | None) -> Completion | ModelFailure:
    # As in the SDK, since OpenAI refuses a null status.
    output = [
        {key: value for key, value in item.items() if (key, value) != ("status", None)}
        for item in response.to_input_items()
    ]
    usage = logged_usage(response.usage) if response.usage.total_tokens else None
    if reason := refusal_in(output):
        said = f"the model declined to answer ({' '.join(reason.split())}); rephrase the request"
        return ModelFailure(ev.FAILURE_KIND_REFUSAL, said, usage=usage)
    # The usage comes last.
    if finish_reason == "" and not usage:
        return ModelFailure(
            ev.FAILURE_KIND_TRUNCATED, "the answer ended before the model finished; try again"
        )
    completion = completion_of(output)
    message = completion.message
    if usage:
        message.usage.CopyFrom(usage)
    message.finish_reason = storable(finish_reason or "")[:MAX_NAME_LENGTH]
    if cut := cut_by(message.finish_reason):
        message.cut = cut
        for call in completion.calls[-1:]:
            call.cut_off = not is_json_object(call.arguments)
    kinds = {item.get("type") for item in output} - {"reasoning"}
    if not completion.calls and (response.end_turn is False or (kinds and "message" not in kinds)):
        message.finish_reason = GOES_ON
    return completion


def _failure(error: ModelBehaviorError, final: Any) -> ModelFailure:
    """`final` is the event that ended the stream, if one did."""
    response = getattr(final, "response", None)
    if final and final.type not in ("response.completed", "response.incomplete"):
        reported = (response.error if response else final) or final
        raise _StreamError(reported.to_dict())
    details = response.incomplete_details if response else None
    usage = logged_usage(response.usage) if response and response.usage else None
    if details and details.reason == "content_filter":
        said = "the provider's content filter stopped the answer; rephrase the request"
        return ModelFailure(ev.FAILURE_KIND_REFUSAL, said, usage=usage)
    if details or "finish_reason='length'" in error.message:
        said = "the tokens ran out before the answer was finished; raise the agent's max_tokens"
        return ModelFailure(ev.FAILURE_KIND_OVERSIZED, said, usage=usage, retryable=False)
    kind = ev.FAILURE_KIND_SERVER if final else ev.FAILURE_KIND_TRUNCATED
    return ModelFailure(kind, one_line(error), usage=usage, is_outage=False if final else None)
