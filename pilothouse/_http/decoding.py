"""Builds an RPC's request from the path, the query, the headers and the JSON body of an HTTP request.

protobuf's `json_format.ParseDict` cannot do this. It reads `bytes` fields as base64, where this API has
plain JSON. It also lets through NaN, unknown enum numbers and a field given under both of its names, and
its errors say neither which item of a list is wrong nor what the field takes.
"""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.timestamp_pb2 import Timestamp
from starlette.requests import Request

from pilothouse._common.channels import pages
from pilothouse._common.limits import MAX_CONTEXT_DEPTH
from pilothouse._common.strict_json import nests_deeper
from pilothouse._common.text import compact_json
from pilothouse._http.routes import Route
from pilothouse.errors import Refused, invalid, one_line
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE

# From the request down to one of its fields, or to a field of one of its parts.
FieldPath = tuple[Field, ...]

_QUERY_NAMES = {"afterSeq": "after"}
_BOOLEANS = {"true": True, "false": False}
# Parsing takes time and memory by the value, far more than by the byte.
MAX_VALUES = 1_000_000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

INTEGER_RANGES = {
    Field.CPPTYPE_INT32: range(-(2**31), 2**31),
    Field.CPPTYPE_INT64: range(-(2**63), 2**63),
    Field.CPPTYPE_UINT32: range(2**32),
    Field.CPPTYPE_UINT64: range(2**64),
}
# These fields hold text for a model. Any other JSON value is written out as text.
TEXT_OR_JSON = {"pilothouse.v1.RespondRequest.result", "pilothouse.v1.ReconcileRequest.result"}
_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,2})?")


def to_messages(route: Route, request: Request, body: bytes, json_depth: int) -> list[Message]:
    """One message, or several for an RPC that takes its rows as a stream."""
    message: Any = GetMessageClass(route.rpc.input_type)()
    fill(message, parse_object(body, json_depth))
    _read_query(message, route, request)
    if route.path_fields:
        _check_path(request.scope.get("raw_path") or b"")
    for field in route.path_fields:
        _assign_once(message, field, unquote(request.path_params[field.json_name]), "the path")
    if route.takes_idempotency_key and (key := _header(request, "Idempotency-Key")):
        _assign_once(message, message.DESCRIPTOR.fields_by_name["idempotency_key"], key, "Idempotency-Key")
    # A browser reconnects to the URL that it began with, so the header is the newer of the two.
    if route.is_watch and (last := _header(request, "Last-Event-ID")):
        _assign(message, message.DESCRIPTOR.fields_by_name["after_seq"], last, "Last-Event-ID")
    if not route.rpc.client_streaming or route.is_import:
        return [message]
    rest = [type(message)(rows=page) for page in pages(message.rows)]
    message.row_count = message.row_count or len(message.rows)
    message.ClearField("rows")
    return [message, *rest]


def _check_path(raw: bytes) -> None:
    """With its bad bytes replaced, it would name somebody else."""
    try:
        unquote(raw, errors="strict")
    except UnicodeDecodeError:
        raise invalid("the path is not UTF-8", "escape each name as UTF-8") from None


@functools.cache
def query_fields(route: Route) -> dict[str, FieldPath]:
    """The fields that a query may set, by their names there, such as `pageSize` or `period.since`."""
    if route.has_body:
        return {}
    elsewhere = ("idempotency_key", "text") if route.is_import else ("idempotency_key",)
    named = {
        ".".join(field.json_name for field in path): path
        for path in _field_paths(route.rpc.input_type, 2)
        if path[0] not in route.path_fields and path[0].name not in elsewhere
    }
    return {_QUERY_NAMES.get(name, name): path for name, path in named.items()}


def _field_paths(message: Descriptor, depth: int) -> Iterator[FieldPath]:
    for field in message.fields:
        if field.is_repeated:
            continue
        if not field.message_type or is_time(field):
            yield (field,)
        elif depth > 1:
            yield from ((field, *rest) for rest in _field_paths(field.message_type, depth - 1))


def _read_query(message: Any, route: Route, request: Request) -> None:
    known = query_fields(route)
    for name, text in request.query_params.multi_items():
        path = known.get(_QUERY_NAMES.get(name, name))
        if path is None:
            others = "put it in the body" if route.has_body else "remove it"
            raise invalid(
                f"there is no query parameter {name!r}", f"use only: {', '.join(known)}" if known else others
            )
        if len(request.query_params.getlist(name)) > 1:
            raise invalid(f"the query gives {name} twice", "give it once")
        # A script whose variable is not set yet sends `after=`.
        if text:
            *parents, field = path
            part = functools.reduce(getattr, (parent.name for parent in parents), message)
            _assign(part, field, _from_query(field, text, name), name)
        elif name == "user":
            raise invalid("the query's user is empty", "name one, or leave it out to match every user")


def _from_query(field: Field, text: str, name: str) -> object:
    if field.type == field.TYPE_BYTES:
        try:
            return parse_object(text.encode(), MAX_CONTEXT_DEPTH)
        except Refused as refused:
            way_out = 'give a JSON object such as {"plan": "gold"}, escaped for a URL'
            raise invalid(refused.message.replace("the body", name, 1), way_out) from None
    if field.type == field.TYPE_BOOL:
        return _BOOLEANS.get(text.lower(), text)
    # The + of an offset that was not escaped arrives as a space.
    return text.replace(" ", "+") if is_time(field) else text


def _assign_once(message: Any, field: Field, text: str, source: str) -> None:
    """The body may give the field too, but only with the same value."""
    in_body = getattr(message, field.name)
    _assign(message, field, text, field.json_name)
    if in_body and in_body != getattr(message, field.name):
        raise invalid(f"{field.json_name} in the body differs from {source}", "leave it out of the body")


def _header(request: Request, name: str) -> str:
    values = set(request.headers.getlist(name))
    if len(values) > 1:
        raise invalid(f"there are two {name} headers", "send one")
    try:
        return "".join(values).encode("latin-1").decode()
    except UnicodeDecodeError:
        raise invalid(f"{name} is not UTF-8", "write it in ASCII") from None


def parse_object(body: bytes, max_depth: int) -> dict[str, Any]:
    """Reads JSON whatever the Content-Type, since curl sends a form's by default. An empty body is `{}`."""
    if _count_values(body) > MAX_VALUES and _count_values(_outside_strings(body)) > MAX_VALUES:
        raise Refused(
            REFUSAL_REASON_TOO_LARGE, f"the body has over {MAX_VALUES:,} values", "send fewer at once"
        )
    too_deep = invalid(f"the body is nested over {max_depth} deep", "flatten it")
    try:
        document = json.loads(body if body.strip() else b"{}", object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise invalid(f"the body is not UTF-8, at byte {error.start}", "send it as UTF-8") from None
    except ValueError as error:
        raise invalid(
            f"the body is not valid JSON ({one_line(error)})", "correct it, and check the shell's quoting"
        ) from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(document, dict):
        raise invalid("the body is not a JSON object", 'send one, such as {"text": "Hello"}')
    if nests_deeper(document, max_depth):
        raise too_deep
    # Python reads these two, though JSON has no such values.
    try:
        json.dumps(document, allow_nan=False, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise invalid("the body has half of a surrogate pair", "send whole characters") from None
    except ValueError:
        raise invalid("the body has a number that is not finite", "send a finite one") from None
    return document


def _count_values(data: bytes) -> int:
    """Each value but the first follows one of these marks."""
    return sum(data.count(mark) for mark in (b",", b"[", b"{"))


def _outside_strings(body: bytes) -> bytes:
    """Past one name and one string for each value that is allowed, there are too many anyway."""
    return _STRING.sub(b"", body, count=2 * MAX_VALUES)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise invalid(f"the body gives {name!r} twice", "give it once")
    return members


def fill(message: Any, document: object, parent: str = "") -> None:
    """The reverse of `readable`. A field goes by its camelCase or proto name. Null leaves it unset."""
    if not isinstance(document, Mapping):
        raise _wrong_value(parent, document, "an object")
    known = _fields_by_either_name(message.DESCRIPTOR)
    given: dict[str, str] = {}
    for name, value in document.items():
        where = f"{parent}.{name}" if parent else name
        field = known.get(name)
        if field is None:
            names = ", ".join(each.json_name for each in message.DESCRIPTOR.fields)
            raise invalid(f"there is no field {where!r}", f"use only: {names}" if names else "remove it")
        if value is None and not _null_is_a_value(field, document):
            continue
        slot = field.containing_oneof or field
        if (other := given.setdefault(slot.name, where)) != where:
            raise invalid(f"both {other} and {where} are given", "give one of them")
        _assign(message, field, value, where)


def _assign(message: Any, field: Field, value: object, where: str) -> None:
    target = getattr(message, field.name)
    if field.message_type and is_map(field):
        if not isinstance(value, Mapping):
            raise _wrong_value(where, value, "an object")
        inner = field.message_type.fields_by_name["value"]
        for key, item in value.items():
            if inner.message_type:
                _fill_part(target[key], item, f"{where}.{key}")
            else:
                target[key] = _scalar(inner, item, f"{where}.{key}")
    elif field.is_repeated:
        if not isinstance(value, list):
            raise _wrong_value(where, value, "a list")
        for index, item in enumerate(value):
            if field.message_type:
                _fill_part(target.add(), item, f"{where}[{index}]")
            else:
                target.append(_scalar(field, item, f"{where}[{index}]"))
    elif field.message_type:
        _fill_part(target, value, where)
    else:
        setattr(message, field.name, _scalar(field, value, where))


@functools.cache
def _fields_by_either_name(message: Descriptor) -> dict[str, Field]:
    return {name: field for field in message.fields for name in (field.json_name, field.name)}


def _null_is_a_value(field: Field, document: Mapping[str, object]) -> bool:
    """`{"result": null}` is what a tool returned, unless another answer stands beside it."""
    if field.full_name not in TEXT_OR_JSON or not field.containing_oneof:
        return False
    names = (name for each in field.containing_oneof.fields for name in (each.json_name, each.name))
    return all(document.get(name) is None for name in names)


def _fill_part(part: Message, value: object, where: str) -> None:
    part.SetInParent()
    if not isinstance(part, Timestamp):
        fill(part, value, where)
        return
    try:
        part.FromJsonString(value.upper() if isinstance(value, str) else "")
    except (ValueError, OverflowError):
        raise _wrong_value(where, value, "a time such as 2026-01-31T09:00:00Z") from None


def _scalar(field: Field, value: object, where: str) -> object:
    if field.type == Field.TYPE_BYTES:
        return compact_json(value).encode()
    if field.type == Field.TYPE_STRING:
        if isinstance(value, str):
            return value
        if field.full_name in TEXT_OR_JSON:
            return compact_json(value)
        raise _wrong_value(where, value, "a string")
    if field.type == Field.TYPE_BOOL:
        if isinstance(value, bool):
            return value
        raise _wrong_value(where, value, "true or false")
    if field.enum_type:
        for choice in field.enum_type.values:
            if value == choice.name or (type(value) is int and value == choice.number):
                return choice.number
        raise _wrong_value(where, value, "one of " + ", ".join(each.name for each in field.enum_type.values))
    return _number(field, value, where)


def _number(field: Field, value: object, where: str) -> int | float:
    """The protos' JSON form allows a number in quotes."""
    number = value
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        number = int(value) if value.lstrip("-").isdecimal() else float(value)
    allowed = INTEGER_RANGES.get(field.cpp_type)
    if isinstance(number, int | float) and not isinstance(number, bool) and abs(number) < 1e308:
        if allowed is None:
            return float(number)
        if number == int(number) and int(number) in allowed:
            return int(number)
    wanted = "a number" if allowed is None else f"a whole number from {allowed.start} to {allowed.stop - 1}"
    raise _wrong_value(where, value, wanted)


def _wrong_value(where: str, value: object, wanted: str) -> Refused:
    shown = compact_json(value)
    return invalid(f"{where} cannot be {shown[:60]}{'...' if len(shown) > 60 else ''}", f"give {wanted}")


@functools.cache
def is_map(field: Field) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def is_time(field: Field) -> bool:
    return field.message_type is Timestamp.DESCRIPTOR
