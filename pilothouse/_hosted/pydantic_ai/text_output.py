"""Makes a logged call of an output function that takes the model's text, so that it runs only once.

The step that gets the text withholds it, and the next one makes the call. The framework's messages show
neither the call nor its result, only what the model is told if the text is refused.
"""

from typing import Any, cast

from pydantic import ValidationError
from pydantic_ai.messages import ModelRequestPart, ModelResponse, NativeToolCallPart, TextPart
from pydantic_core import from_json, to_json

from pilothouse._hosted.base import Reply, Session
from pilothouse._hosted.pydantic_ai import inspection
from pilothouse._hosted.pydantic_ai.messages import TEXT_OUTPUT, add_data, data_of, response_of
from pilothouse._hosted.pydantic_ai.run import Run
from pilothouse.model import AssistantReply
from pilothouse.v1 import events_pb2 as ev

# In a reply's data: the name under which the next step is to call the function.
DUE = "output_due"
_DEFAULT_NAME = "final_result"
_PARAMETERS = to_json({"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]})


def _text_in(response: ModelResponse) -> str:
    """As in the framework, text before a native tool's call counts only if the response has nothing later."""
    texts = [""]
    for part in response.parts:
        if isinstance(part, NativeToolCallPart):
            texts.append("")
        elif isinstance(part, TextPart):
            texts[-1] += part.content
    return texts[-1] if response.tool_calls else next(filter(None, reversed(texts)), "")


def function_for(run: Run, response: ModelResponse) -> str:
    """The name of the call, if the framework may hand the response's text to a function."""
    deps = run.framework.ctx.deps
    schema = deps.output_schema
    processor: Any = schema.text_processor
    if processor is None or not processor.get_output_context(schema).has_function:
        return ""
    is_structured = processor.get_output_context(schema).object_def is not None
    may_win = not response.tool_calls or (is_structured and run.agent.end_strategy == "early")
    if not (may_win and (text := _text_in(response))):
        return ""
    if not is_structured:
        return _DEFAULT_NAME
    try:
        _, kind = processor.hook_validate(text, run_context=run.context)
    except ValidationError:
        # No function gets it, unless a hook repairs it.
        hooks = inspection.users_hooks(deps.root_capability)
        return _DEFAULT_NAME if any("output_validate" in hook for hook in hooks) else ""
    member = processor.processors[kind] if kind else processor
    if not (function := member.get_output_context(schema)).has_function:
        return ""
    # A model may answer in text though it was offered the function as a tool. The same rules must hold.
    tools = schema.toolset.processors if schema.toolset else {}
    same = (
        n
        for n, each in tools.items()
        if each.get_output_context(schema).function_name == function.function_name
    )
    return next(same, _DEFAULT_NAME)


def call_if_due(session: Session) -> Reply | None:
    """None also if a message has come since, so that the model is asked again."""
    last = session.messages[-1]
    if not isinstance(last, AssistantReply) or not (name := (data := data_of(last)).get(DUE)):
        return None
    message = ev.AssistantMessage()
    add_data(message, outputs=[0], **{TEXT_OUTPUT: True})
    call = ev.ToolCall(name=name, arguments=to_json({"text": _text_in(response_of(last, data))}))
    return Reply(message, [call], output_tools=[ev.ToolSchema(name=name, parameters=_PARAMETERS)])


def is_its_call(session: Session) -> bool:
    """For the session of a call."""
    return TEXT_OUTPUT in data_of(cast(AssistantReply, session.messages[-1]))


def text_in_call(call: ev.ToolCall) -> str | None:
    """An approver may have changed the arguments."""
    text = from_json(call.arguments or b"{}").get("text")
    return text if isinstance(text, str) else None


async def process(run: Run, call: ev.ToolCall) -> list[ModelRequestPart]:
    """Returns what the model is to be told, if the run does not end with an output."""
    run.restore(run.system_prompts())
    history = run.framework.ctx.state.message_history
    if not isinstance(history[-1], ModelResponse):
        history.append(ModelResponse([]))
    return await run.handle([TextPart(text_in_call(call) or "")])
