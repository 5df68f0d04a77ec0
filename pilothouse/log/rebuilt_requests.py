"""A model request that was rebuilt from the log, as JSON that names no provider's protocol."""

from typing import Any, assert_never

from pilothouse.log.history import LoggedRequest
from pilothouse.log.readable import readable
from pilothouse.model import AssistantReply, Message, ToolReply, UserText


def request_document(logged: LoggedRequest) -> dict[str, Any]:
    request = logged.request
    return {
        "turnId": logged.turn_id,
        "step": logged.step,
        "answered": logged.answered,
        **({"summarises": True} if logged.summarises else {}),
        "model": request.model,
        "providerModel": request.provider_model,
        "system": request.system,
        "settings": dict(request.settings),
        "tools": [readable(tool) for tool in request.tools],
        **({"answerSchema": request.answer_schema} if request.answer_schema else {}),
        **({"textOnly": True} if request.text_only else {}),
        "messages": [_message(message) for message in request.messages],
    }


def _message(message: Message) -> dict[str, Any]:
    match message:
        case UserText():
            images = {"images": [readable(image) for image in message.images]} if message.images else {}
            return {"role": "user", "text": message.text, **images}
        case AssistantReply():
            parts = {"calls": message.calls, "reasoning": message.reasoning}
            present = {name: [readable(item) for item in items] for name, items in parts.items() if items}
            return {"role": "assistant", "text": message.text, **present}
        case ToolReply():
            return {"role": "tool", **readable(message.result)}
        case _:
            assert_never(message)
