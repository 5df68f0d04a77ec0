"""Stands in for the agent's chat model, and makes each attempt with the real one."""

import json
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, cast

from langchain.agents import middleware as built_in
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError, IncompleteStreamError
from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, SystemMessage
from langchain_core.messages.ai import UsageMetadata, add_ai_message_chunks
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import JsonValue

from pilothouse._common.text import compact_json, storable
from pilothouse._hosted.langchain.history import history_of
from pilothouse._hosted.langchain.messages import Json, calls_of, packed, reasoning_of, shape_of
from pilothouse._hosted.langchain.parts import is_function, name_of
from pilothouse._hosted.langchain.state import is_json
from pilothouse._hosted.messages import SendableMessages
from pilothouse._log.events import add_usage
from pilothouse.config import ModelConfig
from pilothouse.model import ModelRequest
from pilothouse.provider import Completion, ModelFailure, Provider, StreamItem
from pilothouse.v1 import events_pb2 as ev

Tool = BaseTool | Json

# Of a model's own parameters, those that go into its requests and hold no secret.
_LOGGED_PARAMETERS = (
    *("temperature", "top_p", "top_k", "seed", "stop", "presence_penalty", "frequency_penalty"),
    *("max_tokens", "max_completion_tokens", "reasoning", "reasoning_effort", "thinking", "verbosity"),
    *("output_config", "service_tier", "parallel_tool_calls"),
)
_SECRET_SETTINGS = ("header", "extra_query", "api_key", "auth", "secret", "password")
_PROVIDER_TOOLS = "provider_tools"
# The tag of a request that is logged, and so counted, as the step's own.
_LOGGED = "pilothouse:logged"
# Their whole streams end with a finish reason, which LangChain demands only at some addresses.
_GIVE_A_REASON = ("openai", "anthropic")
_TRUNCATED = ModelFailure(ev.FAILURE_KIND_TRUNCATED, "the stream ended before the answer did; try again")


def schema_of(tool: Tool) -> ev.ToolSchema:
    function = convert_to_openai_tool(tool).get("function") or {"name": getattr(tool, "name", "")}
    parameters = compact_json(function.get("parameters") or {"type": "object"}).encode()
    return ev.ToolSchema(
        name=function["name"], description=function.get("description", ""), parameters=parameters
    )


@dataclass(frozen=True)
class ModelCall:
    """A request as the framework would make it."""

    model: BaseChatModel
    system: SystemMessage | None
    messages: Sequence[BaseMessage]
    tools: Sequence[Tool] = ()
    # The other arguments of `bind_tools`.
    options: Mapping[str, Any] = field(default_factory=dict)
    config: RunnableConfig | None = None

    def functions(self) -> list[Tool]:
        return [tool for tool in self.tools if isinstance(tool, BaseTool) or is_function(tool)]

    def settings(self) -> dict[str, JsonValue]:
        own = self.model.asdict() if isinstance(self.model, BaseChatModel) else {}
        given = {key: own.get(key) for key in _LOGGED_PARAMETERS} | dict(self.options)
        given.pop("response_format", None)
        if given.get("tool_choice") == "any":
            given["tool_choice"] = "required"
        given[_PROVIDER_TOOLS] = self._provider_tools() or None
        return {
            key: value
            for key, value in given.items()
            if value is not None and is_json(value) and not any(word in key for word in _SECRET_SETTINGS)
        }

    def answer_schema(self) -> bytes:
        match self.options.get("response_format"):
            case {"json_schema": {"schema": schema}}:
                return compact_json(schema).encode()
        return b""

    def _provider_tools(self) -> list[Json]:
        return [tool for tool in self.tools if isinstance(tool, dict) and not is_function(tool)]

    def as_logged(self, request: ModelRequest) -> "ModelCall":
        """With what gates and plugins changed. The rest keeps what the log lacks, such as cache marks."""
        planned = self.settings()
        options = {k: v for k, v in self.options.items() if k in request.settings or k not in planned}
        options |= {k: v for k, v in request.settings.items() if planned.get(k) != v}
        options.pop(_PROVIDER_TOOLS, None)
        own = {_tool_name(tool): tool for tool in self.functions()}
        tools = [own.get(schema.name) or _described(schema) for schema in request.tools]
        tools += cast(list[Json], request.settings.get(_PROVIDER_TOOLS, []))
        return replace(self, system=_system(self.system, request.system), tools=tools, options=options)

    async def with_model(self, fallback: BaseChatModel) -> "ModelCall":
        """LangChain's middleware takes out what only the first model understands, such as cache marks."""
        seen: list[Any] = []

        async def fail_once(request: Any) -> Any:
            seen.append(request)
            if len(seen) == 1:
                raise ConnectionError

        first: Any = built_in.ModelRequest(
            model=self.model,
            system_message=self.system,
            messages=cast(Any, list(self.messages)),
            tools=list(self.tools),
            model_settings=dict(self.options),
        )
        await built_in.ModelFallbackMiddleware(fallback).awrap_model_call(first, fail_once)
        last = seen[-1]
        return ModelCall(
            fallback, last.system_message, last.messages, last.tools, last.model_settings, self.config
        )

    async def stream(self) -> AsyncGenerator[StreamItem, None]:
        model, options = self.model, dict(self.options)
        # Unasked, OpenAI reports no usage in a stream.
        if isinstance(model, BaseChatModel) and getattr(model, "stream_usage", False) is None:
            model = model.model_copy(update={"stream_usage": True})
        if self.tools or "response_format" in options:
            bound = model.bind_tools(self.tools, **options)
        else:
            options.pop("tool_choice", None)
            bound = model.bind(**options)
        messages = [self.system, *self.messages] if self.system else list(self.messages)
        config = merge_configs(self.config, {"tags": [_LOGGED]})
        parts: list[AIMessage] = []
        try:
            async with aclosing(_parts(model, bound, messages, config)) as stream:
                async for part in stream:
                    parts.append(part)
                    text, reasoning = storable(part.text), storable(reasoning_of(part))
                    if text or reasoning:
                        yield ev.AssistantChunk(text=text, reasoning=reasoning)
        except IncompleteStreamError:
            yield _TRUNCATED
        except ContextOverflowError as error:
            # An error with a status is read like that of any other model, which also finds the window.
            if hasattr(error, "status_code"):
                raise
            yield ModelFailure(ev.FAILURE_KIND_CONTEXT_OVERFLOW, "the request is too long for the model")
        else:
            yield _outcome(parts)


async def _parts(
    model: BaseChatModel, bound: Runnable[Any, AIMessage], messages: object, config: RunnableConfig
) -> AsyncGenerator[AIMessage, None]:
    cache = getattr(model, "cache", None)
    # `astream` would pass its cache by.
    if cache not in (None, False) or (cache is None and get_llm_cache() is not None):
        yield await bound.ainvoke(messages, config)
        return
    async with aclosing(cast(AsyncGenerator[AIMessage, None], bound.astream(messages, config))) as stream:
        async for part in stream:
            yield part


def _outcome(parts: Sequence[AIMessage]) -> Completion | ModelFailure:
    chunks = [part for part in parts if isinstance(part, AIMessageChunk)]
    whole = add_ai_message_chunks(*chunks) if chunks else parts[-1]
    if isinstance(whole.content, list):
        # Chunks of text and of blocks add up to a mixed list, whose empty strings a provider would refuse.
        blocks = ({"type": "text", "text": b} if isinstance(b, str) else b for b in whole.content if b)
        whole = whole.model_copy(update={"content": list(blocks)})
    calls = calls_of(whole)
    if isinstance(whole, AIMessageChunk) and whole.tool_call_chunks:
        # As the model wrote them. LangChain would complete `{"amount": 1` to a call that it never made.
        calls = [
            ev.ToolCall(
                name=each["name"] or "",
                arguments=storable(each["args"] or "").encode(),
                provider_id=each["id"] or "",
            )
            for each in whole.tool_call_chunks
        ]
    usage, metadata, reasoning = usage_of(whole.usage_metadata), whole.response_metadata, reasoning_of(whole)
    if not (calls or whole.text) and any(block["type"] == "refusal" for block in whole.content_blocks):
        return ModelFailure(
            ev.FAILURE_KIND_REFUSAL, "the model declined to answer; change the request", None, usage
        )
    reasons = (
        (metadata.get("incomplete_details") or {}).get("reason"),
        *map(metadata.get, ("finish_reason", "stop_reason", "done_reason", "status")),
    )
    finish_reason = str(next(filter(None, reasons), ""))
    if chunks and not finish_reason and metadata.get("model_provider") in _GIVE_A_REASON:
        return replace(_TRUNCATED, usage=usage)
    message = ev.AssistantMessage(
        text=storable(whole.text),
        reasoning=[ev.Reasoning(field="reasoning", text=storable(reasoning))] if reasoning else [],
        usage=usage,
        finish_reason=finish_reason,
        framework_data=packed({"shape": shape_of(whole, bool(reasoning))}),
    )
    return Completion(message, calls)


def usage_of(counted: UsageMetadata | None) -> ev.Usage | None:
    if not counted:
        return None
    given = cast(Json, counted.get("input_token_details", {}))
    written = cast(Json, counted.get("output_token_details", {}))

    def total(details: Json, *endings: str) -> int:
        """A service tier goes before the key."""
        return sum(count or 0 for key, count in details.items() if key.endswith(endings))

    return ev.Usage(
        input_tokens=counted["input_tokens"],
        output_tokens=counted["output_tokens"],
        # Some servers tell it only in an event that LangChain does not read.
        estimated=not counted["input_tokens"],
        cached_tokens=total(given, "cache_read"),
        cache_write_tokens=total(given, "cache_creation") or total(given, "m_input_tokens", "h_input_tokens"),
        reasoning_tokens=total(written, "reasoning"),
    )


class UsageCounter(BaseCallbackHandler):
    """Adds up what tools and middleware spend by asking models themselves."""

    # Or else each event of the graph would go through a thread.
    run_inline = True
    # Or else each request's whole history would be written out as text for it.
    ignore_chat_model = ignore_chain = True

    def __init__(self, total: ev.Usage) -> None:
        # Sync tools and hooks ask from threads.
        self._total, self._lock = total, threading.Lock()

    def on_llm_end(self, response: LLMResult, *, tags: list[str] | None = None, **others: Any) -> None:
        # Each of a request's choices repeats its usage.
        for first, *_ in filter(None, response.generations) if _LOGGED not in (tags or ()) else ():
            if isinstance(first, ChatGeneration) and (
                usage := getattr(first.message, "usage_metadata", None)
            ):
                with self._lock:
                    add_usage(self._total, usage_of(usage))


def _tool_name(tool: Tool) -> str:
    return tool.name if isinstance(tool, BaseTool) else tool.get("name") or schema_of(tool).name


def _described(schema: ev.ToolSchema) -> Json:
    parameters = json.loads(schema.parameters or '{"type": "object"}')
    function = {"name": schema.name, "description": schema.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _system(own: SystemMessage | None, text: str) -> SystemMessage | None:
    if own and own.text == text:
        return own
    if own and isinstance(own.content, list) and text.startswith(own.text):
        return SystemMessage([*own.content, {"type": "text", "text": text.removeprefix(own.text)}])
    return SystemMessage(text) if text else None


Answer = Callable[[Sequence[Tool], Json, list[BaseMessage], RunnableConfig], Awaitable[AIMessage]]


class StandIn(BaseChatModel):
    """The graph binds its tools to this and calls it. The name and the profile decide its output strategy."""

    model_name: str = ""
    answer: Answer

    @classmethod
    def of(cls, model: object, answer: Answer) -> "StandIn":
        if not isinstance(model, BaseChatModel):
            return cls.model_construct(answer=answer)
        return cls.model_construct(answer=answer, model_name=name_of(model), profile=model.profile)

    def bind_tools(self, tools: Any, **options: Any) -> Runnable[Any, AIMessage]:
        return _Bound(self.answer, tools, options)

    def bind(self, **options: Any) -> Any:
        return _Bound(self.answer, (), options)

    @property
    def _llm_type(self) -> str:
        return "pilothouse"

    def _generate(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("the graph binds a model before it calls it")


@dataclass
class _Bound(Runnable[Any, AIMessage]):
    answer: Answer
    tools: Sequence[Tool]
    options: Json

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> NoReturn:
        raise NotImplementedError("the graph runs asynchronously")

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AIMessage:
        return await self.answer(self.tools, self.options, input, ensure_config(config))


class OwnModel(Provider):
    """Asks one of the agent's models outside its graph, as for a summary."""

    def __init__(self, name: str, model: BaseChatModel) -> None:
        profile = getattr(model, "profile", None) or {}
        window = profile.get("max_input_tokens") or None
        super().__init__(ModelConfig(model=name, context_window=window))
        self._model = model

    def stream(self, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
        log = SendableMessages().of(request.messages)
        messages = list(history_of(log, {}).messages.values())
        schema = request.answer_schema and json.loads(request.answer_schema)
        options = ProviderStrategy(schema).to_model_kwargs() if schema else {}
        return ModelCall(self._model, None, messages, options=options).as_logged(request).stream()
