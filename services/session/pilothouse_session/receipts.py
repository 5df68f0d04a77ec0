"""Idempotency: the first answer to a keyed request is stored with the events that it caused."""

import hashlib

from google.protobuf.message import Message

from pilothouse.v1 import session_pb2
from pilothouse_session.core.family import Forwarded
from pilothouse_session.core.refusals import key_conflict
from pilothouse_session.store.reads import Receipt

# The date of a receipt that came with its session's creation key, and so must last as long as that does.
NEVER_OLD_MS = 2**62


def request_of(command: object) -> Message | None:
    request = command.request if isinstance(command, Forwarded) else command
    return request if isinstance(request, Message) else None


def key_of(command: object) -> str:
    request = request_of(command)
    # Most commands have no such field, and `getattr` is slow to find that out.
    if request is None or "idempotency_key" not in request.DESCRIPTOR.fields_by_name:
        return ""
    return getattr(request, "idempotency_key", "")


def make_receipt(request: Message, reply: Message) -> Receipt:
    return Receipt(_digest(request), reply.SerializeToString())


def replay(receipt: Receipt, request: Message) -> Message:
    if receipt.digest != _digest(request):
        raise key_conflict()
    reply_type: type[Message] = getattr(session_pb2, type(request).__name__.replace("Request", "Response"))
    return reply_type.FromString(receipt.reply)


def _digest(request: Message) -> bytes:
    return hashlib.sha256(
        request.DESCRIPTOR.name.encode() + request.SerializeToString(deterministic=True)
    ).digest()[:16]
