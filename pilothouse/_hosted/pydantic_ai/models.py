"""Makes one request with the agent's own model, as the log describes that request."""

import asyncio
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, Literal, cast

from pydantic import JsonValue
from pydantic_ai import RunContext
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ModelEmptyResponseError, ModelRequestTimeout, RetryModelRequest, UserError
from pydantic_ai.messages import (
    InstructionPart,
    ModelMessage,
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    SystemPromptPart,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
)
from pydantic_ai.messages import ModelRequest as FrameworkRequest
from pydantic_ai.models import (
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    ModelResolutionContext,
    infer_model,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import AgentInfo, FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings
from pydantic_ai.tools import ToolDefinition
from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from pilothouse._hosted.base import Request, Send
from pilothouse._hosted.pydantic_ai.inspection import AnyAgent, capabilities_in, schema_of
from pilothouse._hosted.pydantic_ai.messages import History, completion_of
from pilothouse.config import ModelConfig
from pilothouse.model import ModelRequest
from pilothouse.provider import ModelFailure, Provider, StreamItem
from pilothouse.v1 import events_pb2 as ev

# They may hold credentials.
_UNLOGGED_SETTINGS = ("extra_headers", "extra_query")
# Among the logged settings, the tools that the provider runs itself.
_NATIVE_TOOLS = "native_tools"
_MAX_CONTINUATIONS = 10
# The model has begun a part that has no text to show, such as a call.
_BEGUN = ev.AssistantChunk()
DEADLINES: tuple[Literal["request_timeout", "first_event_timeout"], ...] = (
    "request_timeout",
    "first_event_timeout",
)


class _Missing(FunctionModel):
    """Lets the agent run with a model that the config gives it. It fails only if it is asked."""

    def __init__(self, name: str, cause: str) -> None:
        def fail(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
            raise UserError(cause)

        super().__init__(fail, model_name=name)


def _inferred(model: Model | str) -> Model:
    try:
        return infer_model(model)
    except UserError as error:
        return _Missing(str(model).rpartition(":")[2], error.message)


def _rules(fallback: FallbackModel | ModelFallback[Any], kind: str) -> list[object]:
    """What `fallback_on` was given. Nothing public tells."""
    handlers = getattr(fallback._predicates, kind)
    return [inspect.getclosurevars(h).nonlocals if inspect.isfunction(h) else h for h in handlers]


def _has_default_rules(fallback: FallbackModel | ModelFallback[Any]) -> bool:
    default = (FallbackModel if isinstance(fallback, FallbackModel) else ModelFallback)(_Missing("", ""))
    rules = [_rules(fallback, kind) for kind in ("exception_handlers", "response_handlers")]
    return rules == [_rules(default, "exception_handlers"), []]


def _ended_early(model: Model, response: ModelResponse) -> bool:
    """These protocols always say why an answer ends, but the framework takes a stream that does not."""
    protocols = ("pydantic_ai.models.openai", "pydantic_ai.models.anthropic")
    always_says = any(kind.__module__.startswith(protocols) for kind in type(first_choice(model)).__mro__)
    has_said = (
        "finish_reason" in (response.provider_details or {}) or response.finish_reason == "content_filter"
    )
    return always_says and not has_said and not isinstance(model, FallbackModel)


def first_choice(model: Model) -> Model:
    while isinstance(model, FallbackModel | WrapperModel):
        model = model.models[0] if isinstance(model, FallbackModel) else model.wrapped
    return model


def _can_stream(model: Model) -> bool:
    if type(model).request_stream is Model.request_stream:
        return False
    if isinstance(model, WrapperModel):
        # A wrapper that changes only `request` would be passed by.
        changes = type(model).request is not WrapperModel.request
        is_passed_by = changes and type(model).request_stream is WrapperModel.request_stream
        return not is_passed_by and _can_stream(model.wrapped)
    if isinstance(model, FallbackModel):
        return not _rules(model, "response_handlers") and all(map(_can_stream, model.models))
    return not isinstance(model, FunctionModel) or model.stream_function is not None


def _chunk_of(event: ModelResponseStreamEvent) -> ev.AssistantChunk | None:
    match event:
        case PartStartEvent(part=TextPart(text)) | PartDeltaEvent(delta=TextPartDelta(text)) if text:
            return ev.AssistantChunk(text=text)
        case PartStartEvent(part=ThinkingPart(text)) if text:
            return ev.AssistantChunk(reasoning=text)
        case PartDeltaEvent(delta=ThinkingPartDelta(content_delta=thought)) if thought:
            return ev.AssistantChunk(reasoning=thought)
    return None


def _chunks_of(response: ModelResponse) -> Iterator[ev.AssistantChunk]:
    return filter(None, (_chunk_of(PartStartEvent(index=0, part=part)) for part in response.parts))


def _failure(kind: ev.FailureKind.ValueType, model: Model, cause: str) -> ModelFailure:
    return ModelFailure(kind, f"{model.model_name}: {cause}; resume to try again")


def settings_of(request: ModelRequestContext) -> dict[str, Any]:
    return dict(merge_model_settings(first_choice(request.model).settings, request.model_settings) or {})


async def resolved_settings(context: RunContext[Any], model: Model) -> dict[str, Any]:
    assert context.root_capability is not None and context.agent is not None
    asking = ModelResolutionContext(agent=context.agent, deps=context.deps)
    return dict(await context.root_capability.resolve_model_settings(asking, model=model) or {})


async def _with_resolved_settings(
    context: RunContext[Any], request: ModelRequestContext
) -> ModelRequestContext:
    if not (added := await resolved_settings(context, request.model)):
        return request
    given: Any = request.model_settings or {}
    if headers := added.get("extra_headers"):
        both = (*given.get("extra_headers", {}).items(), *headers.items())
        added["extra_headers"] = dict({name.lower(): (name, value) for name, value in both}.values())
    return replace(request, model_settings=given | added)


async def _attempt(request: ModelRequestContext) -> AsyncGenerator[StreamItem, None]:
    """The request's messages are already prepared for its model."""
    # A FallbackModel times each of its models itself.
    settings = {} if isinstance(request.model, FallbackModel) else settings_of(request)
    names = DEADLINES if _can_stream(request.model) else DEADLINES[:1]
    limits = sorted((settings[name], name) for name in names if settings.get(name) is not None)
    began = asyncio.get_running_loop().time()
    async with aclosing(_stream(request)) as items:
        while True:
            try:
                async with asyncio.timeout_at(began + limits[0][0] if limits else None) as limit:
                    item = await anext(items, None)
            except TimeoutError as error:
                if not limit.expired():
                    raise
                seconds, name = limits[0]
                raise ModelRequestTimeout(request.model.model_name, seconds, setting=name) from error
            limits = [each for each in limits if each[1] != "first_event_timeout"]
            if item is None:
                return
            if item is not _BEGUN:
                yield item


async def _stream(request: ModelRequestContext) -> AsyncGenerator[StreamItem, None]:
    model, so_far = request.model, cast(ModelResponse | None, None)
    for _ in range(_MAX_CONTINUATIONS):
        messages = [*request.messages, so_far] if so_far else request.messages
        arguments = (messages, request.model_settings, request.model_request_parameters)
        if _can_stream(model):
            async with model.request_stream(*arguments) as stream:
                async for event in stream:
                    if chunk := _chunk_of(event):
                        yield chunk
                    elif isinstance(event, PartStartEvent):
                        yield _BEGUN
            response = stream.get()
            if _ended_early(model, response):
                yield _failure(ev.FAILURE_KIND_TRUNCATED, model, "its answer broke off")
                return
        else:
            response = await model.request(*arguments)
            for chunk in _chunks_of(response):
                yield chunk
        if so_far:
            parts, usage = [*so_far.parts, *response.parts], so_far.usage + response.usage
            response = replace(response, parts=parts, usage=usage)
        # A provider pauses an answer during a long use of its own tools.
        if response.state != "suspended":
            yield completion_of(response)
            return
        so_far = response
    raise RuntimeError(f"the provider paused its answer {_MAX_CONTINUATIONS} times")


def _standing_prompts(messages: list[ModelMessage]) -> list[str]:
    prompts = []
    for part in messages[0].parts if messages else ():
        if not isinstance(part, SystemPromptPart):
            break
        prompts.append(part.content)
    return prompts


def _logged_settings(settings: Mapping[str, object]) -> dict[str, JsonValue]:
    logged = {}
    for key, value in settings.items():
        # Such as an httpx.Timeout.
        with suppress(PydanticSerializationError):
            if key not in _UNLOGGED_SETTINGS:
                logged[key] = to_jsonable_python(value)
    return logged


def _definition(schema: ev.ToolSchema) -> ToolDefinition:
    return ToolDefinition(
        name=schema.name,
        description=schema.description or None,
        parameters_json_schema=from_json(schema.parameters or b'{"type":"object","properties":{}}'),
    )


def _describe(planned: ModelRequestContext) -> Request:
    model = first_choice(planned.model)
    _, parameters = model.prepare_request(planned.model_settings, planned.model_request_parameters)
    instructions = InstructionPart.join(parameters.instruction_parts or [])
    settings = _logged_settings(settings_of(planned))
    if parameters.native_tools:
        settings[_NATIVE_TOOLS] = [tool.kind for tool in parameters.native_tools]
    if parameters.output_tools and not parameters.allow_text_output:
        settings.setdefault("tool_choice", "required")
    tools = [tool for tool in parameters.function_tools if parameters.visibility_of(tool.name) != "withheld"]
    answer = parameters.output_object if parameters.output_mode == "native" else None
    outputs = [tool.name for tool in parameters.output_tools]
    return Request(
        model=model.model_name,
        system="\n\n".join(filter(None, [*_standing_prompts(planned.messages), instructions])),
        tools=[schema_of(tool) for tool in (*tools, *parameters.output_tools)],
        settings=settings,
        answer_schema=to_json(answer.json_schema) if answer else b"",
        control_tools=outputs,
        output_tools=outputs,
    )


def _as_logged(planned: ModelRequestContext, described: Request, logged: ModelRequest) -> ModelRequestContext:
    """With what the gates and the plugins have changed. The rest stays as the framework made it."""
    messages, parameters = planned.messages, planned.model_request_parameters
    if logged.system != described.system:
        if count := len(_standing_prompts(messages)):
            messages = [replace(cast(Any, messages[0]), parts=messages[0].parts[count:]), *messages[1:]]
        instructions = [InstructionPart(logged.system)] if logged.system else []
        parameters = replace(parameters, instruction_parts=instructions, prompted_output_template=False)
    if list(logged.tools) != list(described.tools):
        offered, shown = ({tool.name: tool for tool in each.tools} for each in (described, logged))
        kept = [tool for tool in parameters.function_tools if shown.get(tool.name) == offered.get(tool.name)]
        added = [_definition(tool) for name, tool in shown.items() if tool != offered.get(name)]
        outputs = [tool for tool in parameters.output_tools if shown.get(tool.name) == offered.get(tool.name)]
        parameters = replace(parameters, function_tools=[*kept, *added], output_tools=outputs)
    settings = {
        key: value
        for key, value in (planned.model_settings or {}).items()
        if key in logged.settings or key not in described.settings
    } | {key: value for key, value in logged.settings.items() if value != described.settings.get(key)}
    return replace(
        planned,
        messages=messages,
        model_request_parameters=parameters,
        model_settings=cast(ModelSettings, settings) or None,
    )


async def _with_error_hooks(
    context: RunContext[Any],
    planned: ModelRequestContext,
    unprepared: list[ModelMessage],
    attempt: Callable[[ModelRequestContext], AsyncGenerator[StreamItem, None]],
    *,
    has_chain: bool,
) -> AsyncGenerator[StreamItem, None]:
    """The agent's hooks get an error before Pilothouse does. They may answer, or ask for another attempt."""
    hooks = context.root_capability
    assert hooks is not None
    while True:
        has_streamed = False
        try:
            async with aclosing(attempt(planned)) as items:
                async for item in items:
                    has_streamed = True
                    yield item
            return
        except Exception as error:
            # Only Pilothouse's own retry takes back what has been shown.
            if has_streamed:
                raise
            planned = replace(planned, messages=[*unprepared])
            try:
                response = await hooks.on_model_request_error(context, request_context=planned, error=error)
            except RetryModelRequest as retry:
                if has_chain and retry.model is not None:
                    raise error from error.__cause__
                planned = await _next_attempt(context, planned, retry)
                continue
        for chunk in _chunks_of(response):
            yield chunk
        yield completion_of(response)
        return


async def _next_attempt(
    context: RunContext[Any], failed: ModelRequestContext, retry: RetryModelRequest
) -> ModelRequestContext:
    assert context.root_capability is not None
    planned = replace(failed, attempt=failed.attempt + 1)
    if retry.model is not None:
        name = retry.model if isinstance(retry.model, str) else None
        planned = replace(planned, model=infer_model(retry.model), model_id=name)
    try:
        planned = await context.root_capability.prepare_model_request(context, planned)
    except RetryModelRequest as again:
        return await _next_attempt(context, planned, again)
    prepared = planned.model.prepare_messages(planned.messages, planned.model_request_parameters)
    return replace(planned, messages=prepared)


class _OwnModel(Provider):
    """The agent's model without the agent, as for a summary."""

    def __init__(self, name: str, model: Model) -> None:
        window = {"context_window": model.context_window} if model.context_window else {}
        config = {"model": name, **window}
        super().__init__(ModelConfig.model_validate(config))
        self.model = model

    def stream(self, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
        history = History().read(request.messages)
        messages = [*history.messages, FrameworkRequest(history.parts)]
        parameters = ModelRequestParameters(
            function_tools=[_definition(tool) for tool in request.tools],
            instruction_parts=[InstructionPart(request.system)] if request.system else [],
        )
        settings = {key: value for key, value in request.settings.items() if key != _NATIVE_TOOLS}
        return _attempt(
            ModelRequestContext(
                model=self.model,
                messages=self.model.prepare_messages(messages, parameters),
                model_settings=cast(ModelSettings, settings) or None,
                model_request_parameters=parameters,
            )
        )


class Models:
    """The models that are known before the agent runs."""

    def __init__(self, agent: AnyAgent) -> None:
        root = agent.root_capability
        picked = root.get_model()
        given = picked if isinstance(picked, Model | str) else agent.model
        # What a run needs in place of a model that the agent lacks.
        self.stand_in: Model | None = None
        self._main: Model | None = None
        if given is None and picked is None:
            self.stand_in = _Missing("none", "the agent has no model of its own")
        elif given is None or (isinstance(given, str) and root.has_resolve_model_id):
            self._main = _Missing(str(given or "chosen").rpartition(":")[2], "the agent picks it as it runs")
        else:
            self._main = _inferred(given)
            self.stand_in = self._main if isinstance(self._main, _Missing) else None
        # Pilothouse follows a chain itself, so that it logs and prices the model that answers.
        # Other rules than the usual ones are left to the framework, within one attempt.
        chain = [self._main] if self._main else []
        if isinstance(self._main, FallbackModel) and _has_default_rules(self._main):
            chain = [*self._main.models]
        for each in capabilities_in(root):
            if isinstance(each, ModelFallback) and _has_default_rules(each) and not root.has_resolve_model_id:
                chain += [_inferred(model) for model in each.models if model is not given]
        self.providers: dict[str, _OwnModel] = {}
        for model in chain:
            name = first_choice(model).model_name
            name += f"-{len(self.providers) + 1}" * (name in self.providers)
            self.providers[name] = _OwnModel(name, model)

    def plan(
        self, context: RunContext[Any], planned: ModelRequestContext, unprepared: list[ModelMessage]
    ) -> tuple[Request, Send]:
        """`unprepared` are its messages before they were fitted to its model."""
        described, providers = _describe(planned), self.providers
        if len(providers) > 1 and described.model == next(iter(providers)):
            described = replace(described, fallbacks=[*providers][1:])

        async def attempt(
            logged: ModelRequest, planned: ModelRequestContext
        ) -> AsyncGenerator[StreamItem, None]:
            if described.fallbacks and (model := providers[logged.provider_model].model) is not planned.model:
                messages = model.prepare_messages(unprepared, planned.model_request_parameters)
                planned = replace(planned, model=model, messages=messages)
            request = await _with_resolved_settings(context, _as_logged(planned, described, logged))
            async with aclosing(_attempt(request)) as items:
                async for item in items:
                    yield item

        async def send(logged: ModelRequest) -> AsyncGenerator[StreamItem, None]:
            once, has_chain = functools.partial(attempt, logged), bool(described.fallbacks)
            try:
                async with aclosing(
                    _with_error_hooks(context, planned, unprepared, once, has_chain=has_chain)
                ) as items:
                    async for item in items:
                        yield item
            except ModelEmptyResponseError:
                yield _failure(ev.FAILURE_KIND_EMPTY, planned.model, "its answer was empty")

        return described, send
