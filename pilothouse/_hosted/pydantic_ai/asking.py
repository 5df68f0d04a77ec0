"""Takes the place of the model in a run, and hands the framework's request to Pilothouse."""

import copy
import functools
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import RunContext
from pydantic_ai.capabilities import WrapModelRequestHandler
from pydantic_ai.messages import (
    CapabilityLoadDeltaPart,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolAvailabilityDeltaPart,
)
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from pilothouse._hosted.base import Ask, Session
from pilothouse._hosted.pydantic_ai import inspection, summaries
from pilothouse._hosted.pydantic_ai.messages import (
    data_of,
    logged_form,
    response_of,
)
from pilothouse._hosted.pydantic_ai.models import DEADLINES, Models, resolved_settings, settings_of
from pilothouse._hosted.pydantic_ai.run import (
    Innermost,
    last_parts,
    refuse_while_running,
)
from pilothouse.model import AssistantReply
from pilothouse.model import ModelRequest as LoggedRequest
from pilothouse.provider import Completion, StreamItem
from pilothouse.v1 import events_pb2 as ev


class _AskingModel(WrapperModel):
    def __init__(self, wrapped: Model, asker: "Asker") -> None:
        super().__init__(wrapped)
        self._asker = asker

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        planned = replace(
            self._asker.planned,
            model=self.wrapped,
            messages=messages,
            model_settings=model_settings,
            model_request_parameters=model_request_parameters,
        )
        return await self._asker.answer(planned)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        # The agent's listeners get only the attempt that succeeded.
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )


class Asker(Innermost):
    """Hands the framework's request to Pilothouse, and notes what the framework added to the history."""

    # As the agent's hooks left it, before it was fitted to the model.
    planned: ModelRequestContext

    def __init__(self, models: Models, session: Session, ask: Ask) -> None:
        super().__init__()
        self._models, self._session, self._ask = models, session, ask
        self.offered_tools: set[str] = set()
        # What the last step's code asked for. It takes effect with this request.
        self.loads: list[CapabilityLoadDeltaPart] = []
        # The messages as the log has them.
        self.logged: list[ModelMessage] = []
        self.calls: dict[str, tuple[str, str]] = {}
        self.rewrites: summaries.Rewrites = {}
        # The request's parts that last, which those of a history processor do not.
        self.parts: list[ModelRequestPart] = []
        self._processed: list[ModelRequestPart] = []
        self.completion: Completion | None = None
        self.sent_only_its_tools = False

    async def before_run(self, ctx: RunContext[Any]) -> None:
        await super().before_run(ctx)
        for change in self.loads:
            for name in ctx.capabilities.keys() & change.loaded:
                ctx.load_capability(name)
            for name in ctx.capabilities.keys() & change.unloaded:
                ctx.unload_capability(name, reloadable=change.reloadable is not False)

    def get_wrapper_model(self, model: Model) -> Model:
        return _AskingModel(model, self)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        due = (each for each in ctx.pending_messages or () if each.priority == "asap")
        enqueued = [part for each in due for part in last_parts(each.messages)]
        self.parts = [copy.copy(part) for part in (*last_parts(ctx.messages), *enqueued)]
        return await handler(request_context)

    async def process_history(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
        self._processed = last_parts(messages)
        return messages

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        native_tools = request_context.model_request_parameters.native_tools
        refuse_while_running(inspection.check_native_tools, native_tools)
        for messages in (request_context.messages, ctx.messages):
            self._forget_foreign_tools(cast(ModelRequest, messages[-1]))
        # The framework adds to the request before and after the processors have run.
        latest = last_parts(ctx.messages)
        if self.parts == self._processed:
            self.parts = latest
        else:
            self.parts = [*self.parts, *(part for part in latest if part not in self._processed)]
        self._processed = latest
        self.context, self.planned = ctx, replace(request_context, messages=[*request_context.messages])
        settings = settings_of(request_context)
        refuse_while_running(inspection.check_settings, settings)
        # They hold for each attempt. The framework would count Pilothouse's waits and retries too.
        if deadlines := {name: None for name in DEADLINES if name in settings}:
            without: Any = {**(request_context.model_settings or {}), **deadlines}
            return replace(request_context, model_settings=without)
        return request_context

    def _forget_foreign_tools(self, request: ModelRequest) -> None:
        """The framework would tell the model that a tool which Pilothouse added has been removed."""
        parts = []
        for part in request.parts:
            if isinstance(part, ToolAvailabilityDeltaPart):
                part.tools_removed[:] = [name for name in part.tools_removed if name in self.offered_tools]
                if not (part.tools_added or part.tools_removed):
                    continue
            parts.append(part)
        request.parts = parts

    async def answer(self, planned: ModelRequestContext) -> ModelResponse:
        unprepared = self.planned.messages
        # What is added for one model, such as its key, is never logged, and each attempt asks for its own.
        added = {*DEADLINES, *await resolved_settings(self.context, planned.model)}
        settings: Any = {k: v for k, v in (planned.model_settings or {}).items() if k not in added}
        settings |= {k: v for k, v in (self.planned.model_settings or {}).items() if k in added}
        planned = replace(planned, model_settings=settings or None)
        request, attempt = self._models.plan(self.context, planned, unprepared)
        if [each.parts for each in unprepared] != [each.parts for each in self.logged]:
            request = replace(request, messages=functools.partial(logged_form, unprepared))
            self.rewrites = summaries.rewrites_in(self._session.messages, unprepared, self.calls)

        def send(logged: LoggedRequest) -> AsyncGenerator[StreamItem, None]:
            self.sent_only_its_tools = list(logged.tools) == list(request.tools)
            return attempt(logged)

        with summaries.pending(self.rewrites):
            self.completion = await self._ask(request, send)
        message, calls = self.completion.message, self.completion.calls
        reply = AssistantReply(message.text, calls, message.reasoning)
        response = response_of(reply, data_of(message))
        if not data_of(message):
            used = message.usage
            response.usage = RequestUsage(input_tokens=used.input_tokens, output_tokens=used.output_tokens)
            response.finish_reason = "length" if message.cut == ev.CUT_REASON_LENGTH else None
        self.usage.incr(response.usage)
        return response
