"""The log's messages as a framework gets them: nothing in them makes a model's server refuse a request."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pilothouse._common.sendable import PORTABLE_ID, wire_arguments, wire_name, with_attachments
from pilothouse._log.events import detached
from pilothouse.model import AssistantReply, Message, ToolReply, UserText
from pilothouse.v1 import events_pb2 as ev


class SendableMessages:
    """For one conversation that only grows, so that each message is looked at once."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._ids = {""}

    def of(self, messages: Sequence[Message], more: Sequence[Message] = ()) -> tuple[Message, ...]:
        """`more` follow them, and are not remembered."""
        self._messages += [_sendable(each, self._ids) for each in messages[len(self._messages) :]]
        ids = set(self._ids) if more else self._ids
        return (*self._messages, *(_sendable(each, ids) for each in more))


def _sendable(message: Message, taken_ids: set[str]) -> Message:
    match message:
        case UserText(images=images) if images:
            text, shown = _with_images(message.text, images)
            return replace(message, text=text, images=shown)
        case AssistantReply(calls=calls) if calls:
            is_own = bool(message.framework_data)
            return replace(message, calls=tuple(_call(call, taken_ids, is_own=is_own) for call in calls))
        # The framework knows what to do with the files that its own tools return.
        case ToolReply(result) if result.attachments and not result.framework_data:
            result = detached(result)
            result.text, shown = _with_images(result.text, result.attachments)
            del result.attachments[:]
            result.attachments.extend(shown)
            return ToolReply(result)
    return message


def _call(logged: ev.ToolCall, taken_ids: set[str], *, is_own: bool) -> ev.ToolCall:
    call = detached(logged)
    if call.provider_id in taken_ids or not (is_own or PORTABLE_ID.fullmatch(call.provider_id)):
        call.provider_id = call.call_id
    taken_ids.add(call.provider_id)
    call.name, call.arguments = wire_name(call), wire_arguments(call).encode()
    return call


def _with_images(text: str, attachments: Iterable[ev.Attachment]) -> tuple[str, tuple[ev.Attachment, ...]]:
    text, images = with_attachments(text, attachments, text_only=False)
    return text, tuple(ev.Attachment(media_type=image.media_type, data=image.data) for image in images)
