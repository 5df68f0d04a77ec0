"""The OpenAPI 3.1 document, made from the protos: their options, their messages and their comments."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from google.protobuf.descriptor import Descriptor, EnumDescriptor
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from pilothouse._common.limits import KIB, MAX_NAME_LENGTH, MIB
from pilothouse._http.decoding import INTEGER_RANGES, TEXT_OR_JSON, is_map, is_time, query_fields
from pilothouse._http.routes import API, NDJSON, ROUTES, Route
from pilothouse._log.events import event_type
from pilothouse._server.auth.rules import rule_of
from pilothouse.v1.errors_pb2 import Refusal
from pilothouse.v1.events_pb2 import Event

_ERRORS = {
    400: "The request is not valid.",
    401: "The key is missing or wrong.",
    403: "The caller's role, or a user token, does not allow this.",
    404: "Something that the request names is unknown.",
    409: "A precondition failed, or the idempotency key or the name belongs to something else.",
    413: "The body, or a field of it, is past its limit.",
    415: "The body is compressed.",
    429: "The tenant is past a limit, or too much is waiting already. Nothing was stored.",
    503: "A service is away. Repeat the request, with the same Idempotency-Key.",
}
_EVENT_STREAM = (
    "Server-sent events, each with the JSON of one {name} as its data. Comments are heartbeats. "
    "A stream that the server cuts short ends with `event: error`, whose data is an Error."
)

Schema = dict[str, Any]
_EXPORT: Schema = {NDJSON: {"schema": {"type": "string"}}}


@functools.cache
def document() -> dict[str, Any]:
    schemas = _Schemas()
    paths: dict[str, Schema] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.verb.lower()] = _operation(route, schemas)
    paths |= {f"{API}/sign-in": {"post": _sign_in()}, f"{API}/ag-ui": {"post": _ag_ui()}}
    paths |= _ai_sdk()
    cursor = _described({"type": "integer"}, "At the end of a stream of events: the last seq that was sent.")
    schemas.named["Error"] = {
        "type": "object",
        "properties": {"error": schemas.of_message(Refusal.DESCRIPTOR), "cursor": cursor},
        "required": ["error"],
    }
    schemas.named["Refusal"]["required"] = ["reason", "message", "wayOut"]
    services = dict.fromkeys(route.rpc.containing_service for route in ROUTES)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Pilothouse",
            "version": version("pilothouse"),
            "description": "Each route calls one RPC. A reply leaves out a field that is at its default.",
        },
        "tags": [_described({"name": service.name}, comment(service.full_name)) for service in services],
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            "schemas": dict(sorted(schemas.named.items())),
        },
    }


def _operation(route: Route, schemas: "_Schemas") -> Schema:
    rpc = route.rpc
    # In the protos, each of these starts a line.
    text = re.sub(r"\s+((?:Preconditions|Limits|Errors|Retry):)", r"\n\n\1", comment(rpc.full_name))
    rule = rule_of(rpc)
    callers = f"Role: {rule.role.label}." if rule.role else ""
    if rule.end_users:
        callers += " A user token may call it too."
    written: Schema = {
        "operationId": rpc.name,
        "tags": [rpc.containing_service.name],
        "description": f"{text}\n\n{callers}".strip(),
        "parameters": _parameters(route, schemas),
        "responses": {"200": _success(route, schemas), **_errors(*_ERRORS)},
    }
    if route.has_body:
        keys = [field for field in rpc.input_type.fields if field.name == "idempotency_key"]
        body = schemas.of_request(rpc.input_type, [*route.path_fields, *keys])
        rows = " It holds all the rows, and needs no rowCount." if rpc.client_streaming else ""
        written["requestBody"] = {
            "description": f"At most {route.max_body_bytes // KIB} KiB. None stands for `{{}}`.{rows}",
            "content": _json(body),
        }
    elif route.is_import:
        text = f"An export, as it was downloaded. At most {route.max_body_bytes // MIB} MiB."
        # Its Content-Type is not read, and few generated clients can send the proper one.
        as_a_file = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
        written["requestBody"] = {"description": text, "required": True, "content": _EXPORT | as_a_file}
    return written


def _parameters(route: Route, schemas: "_Schemas") -> list[Schema]:
    def parameter(place: str, name: str, schema: Schema, text: str) -> Schema:
        return _described({"name": name, "in": place, "required": place == "path", "schema": schema}, text)

    fields = [("path", field.json_name, field) for field in route.path_fields]
    fields += [("query", name, path[-1]) for name, path in query_fields(route).items()]
    # A generated client would otherwise spread an object over several parameters.
    json_text = {"type": "string", "contentMediaType": "application/json"}
    found = [
        parameter(
            place,
            name,
            json_text if field.type == Field.TYPE_BYTES else schemas.of_field(field),
            comment(field.full_name),
        )
        for place, name, field in fields
    ]
    if route.takes_idempotency_key:
        text = "The same key and body give the first answer again, and another body gives 409."
        schema: Schema = {"type": "string", "maxLength": MAX_NAME_LENGTH}
        found.append(parameter("header", "Idempotency-Key", schema, text))
    if route.is_watch:
        text = "The seq of the last event received. It overrides `after`."
        found.append(parameter("header", "Last-Event-ID", {"type": "integer", "minimum": 0}, text))
    return found


def _success(route: Route, schemas: "_Schemas") -> Schema:
    if route.is_watch:
        text = _EVENT_STREAM.format(name="Event") + " A message's id is its event's seq."
        return {"description": text, "content": _event_stream(schemas.of_message(Event.DESCRIPTOR))}
    if route.is_export:
        return {
            "description": "The file. If the server fails midway, it cuts the connection.",
            "content": _EXPORT,
        }
    reply = route.rpc.output_type
    if route.option.response_body:
        schema = schemas.of_field(reply.fields_by_name[route.option.response_body])
    else:
        schema = schemas.of_message(reply)
    if not route.rpc.server_streaming:
        return {"description": "Done.", "content": _json(schema)}
    text = _EVENT_STREAM.format(name=reply.name) + " With `Accept: application/json`, only the last one."
    return {"description": text, "content": _event_stream(schema) | _json(schema)}


def _sign_in() -> Schema:
    def holding(name: str) -> Schema:
        return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}

    return {
        "operationId": "SignIn",
        "description": "Gives the API key for the code in the link that `pilothouse up` prints.",
        "security": [],
        "requestBody": {
            "required": True,
            "content": _json(holding("code") | {"additionalProperties": False}),
        },
        "responses": {
            "200": {"description": "Done.", "content": _json(holding("key"))},
            **_errors(400, 401, 413, 415),
        },
    }


def _ag_ui() -> Schema:
    return {
        "operationId": "RunAgUi",
        "description": "Takes a RunAgentInput and streams events, both as the AG-UI protocol defines them.",
        "parameters": [{"name": "agent", "in": "query", "schema": {"type": "string"}}],
        "requestBody": {"required": True, "content": _json({"type": "object"})},
        "responses": {
            "200": {"description": "AG-UI events.", "content": _event_stream({"type": "object"})},
            **_errors(*_ERRORS),
        },
    }


def _ai_sdk() -> dict[str, Schema]:
    def operation(name: str, description: str, parameters: list[Schema], responses: Schema) -> Schema:
        return {
            "operationId": name,
            "description": description,
            "parameters": [parameter("agent", "query"), *parameters],
            "responses": responses | _errors(*_ERRORS),
        }

    def parameter(name: str, where: str, kind: str = "string") -> Schema:
        return {"name": name, "in": where, "required": where == "path", "schema": {"type": kind}}

    chat, reset = parameter("chatId", "path"), parameter("resetStep", "query", "boolean")
    stream = {"200": {"description": "A UI message stream.", "content": _event_stream({"type": "object"})}}
    messages = {"200": {"description": "UI messages.", "content": _json({"type": "array"})}}
    send = operation("SendUiMessage", "Takes what the Vercel AI SDK's `useChat` sends.", [reset], stream)
    resume = operation(
        "ResumeUiStream",
        "Replays the answers since the user's last message, or since a cursor, and follows them.",
        [chat, reset, parameter("Last-Event-ID", "header", "integer")],
        stream | {"204": {"description": "There is nothing new."}},
    )
    stop = operation(
        "StopUiChat",
        "Cancels the turn of a message, or else the chat's current turn.",
        [chat, parameter("messageId", "query")],
        {"204": {"description": "The turn is over."}},
    )
    return {
        f"{API}/ai-sdk": {
            "post": send | {"requestBody": {"required": True, "content": _json({"type": "object"})}}
        },
        f"{API}/ai-sdk/{{chatId}}/stream": {"get": resume},
        f"{API}/ai-sdk/{{chatId}}/messages": {
            "get": operation("ListUiMessages", "A chat's messages, for `useChat`.", [chat], messages)
        },
        f"{API}/ai-sdk/{{chatId}}/stop": {"post": stop},
    }


def _errors(*statuses: int) -> Schema:
    content = _json(_reference("Error"))
    return {str(status): {"description": _ERRORS[status], "content": content} for status in statuses}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _event_stream(data: Schema) -> Schema:
    """OpenAPI 3.1 has no word for a stream's items, so this is the schema of one message."""
    either = {"anyOf": [data, _reference("Error")]}
    properties = {
        "id": {"type": "string"},
        "event": {"type": "string"},
        "data": {"type": "string", "contentMediaType": "application/json", "contentSchema": either},
    }
    return {"text/event-stream": {"schema": {"type": "object", "properties": properties}}}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _described(schema: Schema, *texts: str) -> Schema:
    description = "\n\n".join(filter(None, texts))
    return schema | {"description": description} if description else schema


class _Schemas:
    """JSON Schemas of messages, as `readable` writes them and `fill` reads them.

    `named` gathers each message and enum that is referred to.
    """

    def __init__(self) -> None:
        self.named: dict[str, Schema] = {}

    def of_request(self, message: Descriptor, without: Collection[Field]) -> Schema:
        """It refuses unknown fields, whereas a reply may gain some."""
        self.named[message.name] = self._object(message, without) | {"additionalProperties": False}
        return _reference(message.name)

    def of_message(self, message: Descriptor) -> Schema:
        name = message.full_name.removeprefix(f"{message.file.package}.")
        if name not in self.named:
            # It may contain itself.
            self.named[name] = {}
            self.named[name] = self._object(message, ())
        return _reference(name)

    def of_field(self, field: Field) -> Schema:
        if field.message_type and is_map(field):
            values = self._value(field.message_type.fields_by_name["value"])
            return {"type": "object", "additionalProperties": values}
        return {"type": "array", "items": self._value(field)} if field.is_repeated else self._value(field)

    def _object(self, message: Descriptor, without: Collection[Field]) -> Schema:
        properties = {
            field.json_name: _described(self.of_field(field), comment(field.full_name), _any_json(field))
            for field in message.fields
            if field not in without
        }
        schema: Schema = {"type": "object", "properties": properties}
        choices = [[field.json_name for field in oneof.fields] for oneof in message.oneofs]
        if message is Event.DESCRIPTOR:
            properties["type"] = _described({"type": "string"}, f"One of {_event_types()}; more may come.")
            schema["required"] = ["seq", "type"]
        elif pairs := [pair for names in choices for pair in itertools.combinations(names, 2)]:
            schema["not"] = {"anyOf": [{"required": list(pair)} for pair in pairs]}
        notes = [f"It has at most one of: {', '.join(names)}." for names in choices if len(names) > 1]
        return _described(schema, comment(message.full_name), *notes)

    def _value(self, field: Field) -> Schema:
        if _any_json(field):
            return {}
        if is_time(field):
            return {"type": "string", "format": "date-time"}
        if field.message_type:
            return self.of_message(field.message_type)
        if field.enum_type:
            return self.of_enum(field.enum_type)
        if field.cpp_type in (Field.CPPTYPE_INT64, Field.CPPTYPE_UINT64):
            sign = "-?" if field.cpp_type == Field.CPPTYPE_INT64 else ""
            return {"type": "string", "pattern": f"^{sign}[0-9]{{1,20}}$"}
        if allowed := INTEGER_RANGES.get(field.cpp_type):
            return {"type": "integer", "minimum": allowed.start, "maximum": allowed.stop - 1}
        return {"type": {Field.TYPE_STRING: "string", Field.TYPE_BOOL: "boolean"}.get(field.type, "number")}

    def of_enum(self, enum: EnumDescriptor) -> Schema:
        names = [value.name for value in enum.values]
        notes = [f"`{name}`: {text}" for name in names if (text := comment(f"{enum.full_name}.{name}"))]
        self.named[enum.name] = _described({"type": "string", "enum": names}, comment(enum.full_name), *notes)
        return _reference(enum.name)


def _any_json(field: Field) -> str:
    if field.full_name in TEXT_OR_JSON:
        return "A string is passed on as it is, and any other JSON value is written out as text."
    return "The JSON itself, not base64." if field.type == Field.TYPE_BYTES else ""


def _event_types() -> str:
    bodies: list[dict[str, Any]] = [
        {body.name: {}} for body in Event.DESCRIPTOR.oneofs_by_name["body"].fields
    ]
    return ", ".join(f"`{event_type(Event(**body))}`" for body in bodies)


def comment(full_name: str) -> str:
    """The protos' comment on a service, RPC, message, field, enum or `ENUM.VALUE`. Empty if it has none."""
    return _comments().get(full_name, "")


@functools.cache
def _comments() -> dict[str, str]:
    """The stubs lack them, so they come from a descriptor set that is generated beside the stubs."""
    protos = FileDescriptorSet.FromString((files("pilothouse.v1") / "descriptors.binpb").read_bytes())
    return dict(pair for file in protos.file for pair in _comments_in(file))


def _comments_in(file: FileDescriptorProto) -> Iterator[tuple[str, str]]:
    for location in file.source_code_info.location:
        # A declaration's path is pairs of a field's number and an index, from the file down.
        if location.leading_comments and len(location.path) % 2 == 0:
            node: Any = file
            name = file.package
            for number, index in zip(location.path[::2], location.path[1::2], strict=True):
                node = getattr(node, node.DESCRIPTOR.fields_by_number[number].name)[index]
                name += f".{node.name}"
            yield name, "\n".join(line.strip() for line in location.leading_comments.strip().splitlines())
