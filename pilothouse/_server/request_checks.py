"""Checks on the fields of a session command. They need no state, so the HTTP API can make them early."""

import math

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from pilothouse._common.ids import SESSION_PREFIX
from pilothouse._common.images import check_images
from pilothouse._common.limits import (
    MAX_CLIENT_DATA_BYTES,
    MAX_CONTEXT_BYTES,
    MAX_CONTEXT_DEPTH,
    MAX_INPUT_BYTES,
    MAX_JSON_DEPTH,
    MAX_METADATA_BYTES,
    MAX_NAME_LENGTH,
    MAX_REASON_BYTES,
    MAX_SCHEMA_BYTES,
    MAX_TIMER_SECONDS,
    check_size,
)
from pilothouse._common.strict_json import read_json, text_nests_deeper
from pilothouse._common.text import clip
from pilothouse._log import settings
from pilothouse._log.timers import is_timer
from pilothouse.errors import invalid
from pilothouse.tools._client_tools import check_client_tools
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.events_pb2 import Budget, Trigger

_MAX_ROUNDS = 10_000
_BYTE_LIMITS = {
    **dict.fromkeys(("text", "result", "request"), MAX_INPUT_BYTES),
    **dict.fromkeys(("reason", "focus", "objective"), MAX_REASON_BYTES),
    "context": MAX_CONTEXT_BYTES,
    "metadata": MAX_METADATA_BYTES,
    "client_data": MAX_CLIENT_DATA_BYTES,
    "arguments": MAX_INPUT_BYTES,
    "answer_schema": MAX_SCHEMA_BYTES,
}


def check_fields(request: Message) -> None:
    """All but what `check_documents` reads."""
    for field, value in request.ListFields():
        if field.name in _BYTE_LIMITS:
            check_size(field.name, value, _BYTE_LIMITS[field.name])
            if field.name in ("metadata", "client_data"):
                _check_object(field.name, value)
        elif field.name == "images":
            check_images(value)
        elif field.name == "trigger" and isinstance(request, api.SubmitRequest):
            _check_trigger(value)
        elif field.name == "model_settings":
            if fault := next(settings.faults(settings.given(value)), None):
                raise invalid(f"model_settings.{fault[0]} is out of bounds", fault[1])
        elif field.name == "budget":
            _check_budget(value)
        elif field.name == "client_tools":
            check_client_tools(value)
        elif field.name in ("idempotency_key", "name", "message_id", "user", "on_behalf_of") and (
            len(value) > MAX_NAME_LENGTH or not value.isprintable()
        ):
            raise invalid(
                f"the {field.name} is not valid", f"use at most {MAX_NAME_LENGTH} printable characters"
            )
    match request:
        case api.RunRequest() | api.SubmitRequest():
            _check_submission(request)
        case api.SteerRequest() | api.InjectRequest() | api.EditInputRequest() if not request.text.strip():
            raise invalid("the text is blank", "send some text")
        case api.SetGoalRequest() if not request.objective.strip():
            raise invalid("the objective is blank", "say what is to be achieved")
        case api.SetGoalRequest() if request.max_rounds > _MAX_ROUNDS:
            raise invalid(f"max_rounds is {request.max_rounds}", f"ask for at most {_MAX_ROUNDS}")
        case api.CreateSessionRequest() | api.ForkSessionRequest() if request.name.startswith(SESSION_PREFIX):
            raise invalid(f"only ids start with {SESSION_PREFIX}", "choose another name")
        case api.DeleteUserRequest() if not request.user:
            raise invalid("the user is blank", "name the user to delete")
        case api.RespondRequest() if request.arguments and not request.approved:
            raise invalid("only an approval can change a call's arguments", "approve it, or leave them out")
        case api.RespondRequest() if not request.WhichOneof("answer"):
            raise invalid("the response has no answer", "set either approved or result")
        case api.ReconcileRequest() if not (request.HasField("result") or request.run_again):
            raise invalid("the reconciliation has no outcome", "give the call's result, or have it run again")
        case api.ReconcileRequest() if not request.reason.strip():
            raise invalid("the reconciliation has no reason", "say how the outcome is known")


def _check_object(name: str, document: bytes) -> None:
    if text_nests_deeper(document, MAX_CONTEXT_DEPTH):
        raise invalid(f"the {name} is nested over {MAX_CONTEXT_DEPTH} deep", "flatten it")
    way_out = 'give a JSON object such as {"plan": "gold"}'
    try:
        parsed = read_json(document)
    except ValueError as error:
        raise invalid(f"the {name} is not valid JSON: {error}", way_out) from None
    if not isinstance(parsed, dict):
        raise invalid(f"the {name} is not an object", way_out)


def _check_timer(request: api.SubmitRequest) -> None:
    if request.HasField("after") and request.HasField("at"):
        raise invalid("the timer has both after and at", "give one of them")
    if not 0 <= request.after <= MAX_TIMER_SECONDS:
        raise invalid(f"after is {request.after:g} seconds", "give a delay from 0 to ten years")
    _check_time("at", request.at)
    if request.supersede or request.replaces_turn_id:
        raise invalid("a timer cannot supersede or replace a turn", "cancel the held turn by itself")
    if request.HasField("trigger"):
        raise invalid("a timer makes its own trigger", "leave that out")


def _check_trigger(trigger: Trigger) -> None:
    name = trigger.timer_id or trigger.schedule
    if bool(trigger.timer_id) == bool(trigger.schedule) or not trigger.HasField("due_time"):
        raise invalid("the trigger is not whole", "give a due_time, and either a timer_id or a schedule")
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise invalid(
            "the trigger's name is not valid", f"use at most {MAX_NAME_LENGTH} printable characters"
        )
    _check_time("the trigger's due_time", trigger.due_time)
    _check_time("the trigger's set_time", trigger.set_time)


def _check_time(name: str, time: Timestamp) -> None:
    try:
        time.ToJsonString()
    except ValueError:
        raise invalid(f"{name} is not a valid time", "give one between the years 1 and 9999") from None


def _check_submission(request: api.RunRequest | api.SubmitRequest) -> None:
    if isinstance(request, api.SubmitRequest) and is_timer(request):
        _check_timer(request)
    if request.priority not in ("", "normal", "batch"):
        raise invalid(f"the priority is {clip(request.priority, 40)!r}", "use normal or batch")
    if request.request and request.text:
        raise invalid("a typed request stands in for the text, and both are set", "send one of them")
    if not (request.text.strip() or request.request or request.images):
        raise invalid("the text is blank", "send some text")


async def check_documents(request: Message, tenant: str, json_depth: int = MAX_JSON_DEPTH) -> None:
    """The JSON that a request carries, once `check_fields` has passed its sizes."""
    if not isinstance(request, api.SubmitRequest | api.RunRequest) or not (
        request.context or request.request or request.answer_schema or request.client_tools
    ):
        return
    # Imported late, so that plain requests never load the validator.
    from pilothouse._common.isolation.pool import within_the_wait
    from pilothouse._common.schemas.checking import object_fault, schema_of
    from pilothouse._common.schemas.engine import Patterns

    if json_depth >= MAX_CONTEXT_DEPTH and text_nests_deeper(request.context, MAX_CONTEXT_DEPTH):
        raise invalid(f"the context is nested over {MAX_CONTEXT_DEPTH} deep", "flatten it")
    schemas: list[tuple[str, bytes, Patterns]] = [
        (f"the schema of tool {tool.name}", tool.parameters, "ignored") for tool in request.client_tools
    ]
    if request.answer_schema:
        schemas.append(("the answer_schema", request.answer_schema, "linear"))
    async with within_the_wait():
        for name, document in (("the context", request.context), ("the request", request.request)):
            if document and (fault := await object_fault(document, json_depth, tenant)):
                raise invalid(f"{name} {fault.cause}", fault.way_out)
        for name, source, patterns in schemas:
            if text_nests_deeper(source, json_depth):
                raise invalid(
                    f"{name} is nested over {json_depth} deep", "flatten it, or raise [limits] json_depth"
                )
            if fault := await schema_of(source, patterns).fault(tenant):
                raise invalid(f"{name} cannot be used: {fault.cause}", fault.way_out)


def _check_budget(budget: Budget) -> None:
    for scope, allowance in budget.ListFields():
        for measure, limit in allowance.ListFields():
            if not 0 <= limit < math.inf:
                raise invalid(
                    f"the {scope.name}'s limit on {measure.name} is {limit}",
                    "give a finite number, 0 or more",
                )
