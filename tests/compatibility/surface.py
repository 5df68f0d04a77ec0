"""All that a program can rely on outside the protos, as lines that a later version may only add to."""

import enum
import inspect
import json
import re
import typing
from pathlib import Path

import pydantic
import typer

from pilothouse import Config
from pilothouse._cli.app import app
from pilothouse._cli.exits import Exit
from pilothouse._http.openapi import document
from pilothouse_judge.http_api import make_app
from tests.client.test_public_names import MODULES

CHECKOUT = Path(__file__).parents[2]
_DUNDERS = {"__init__", "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__"}
# Members of public classes that only the services use. The client's reference lists them.
_INTERNAL = {
    "Tls": {"pem", "context", "credentials"},
    "Refused": {"to_proto", "from_proto"},
    **dict.fromkeys(("Tool", "FunctionTool"), frozenset({"starts_child", "stoppable"})),
}


class Surface:
    def __init__(self):
        self._offers = set()
        # What a caller must give, by what takes it.
        self._requires = {}

    def document(self):
        requires = {taker: sorted(names) for taker, names in self._requires.items() if names}
        return {"offers": sorted(self._offers | self._requires.keys()), "requires": requires}

    def offer(self, *lines):
        self._offers.update(lines)

    def require(self, taker, names):
        self._requires.setdefault(taker, set()).update(names)

    def add_python(self, name, thing):
        self.offer(name)
        if inspect.isclass(thing):
            self._add_class(name, thing)
        elif inspect.isfunction(thing) or inspect.ismethod(thing):
            self._add_function(name, thing)

    def _add_class(self, name, cls):
        ours = [base for base in cls.__mro__ if _is_ours(base)]
        self.offer(
            *(f"{name} is a {base.__name__}" for base in cls.__mro__[1:] if issubclass(base, Exception))
        )
        self.require(name, getattr(cls, "__abstractmethods__", ()))
        for member in {
            member
            for base in ours
            for member in _members(base)
            if member not in _INTERNAL.get(base.__name__, ())
        }:
            if member in _DUNDERS or not member.startswith("_"):
                self.add_python(f"{name}.{member}", getattr(cls, member, None))

    def _add_function(self, name, function):
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        self.offer(f"{name} is {'async' if is_async else 'plain'}")
        given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
        internal = _INTERNAL.get(function.__qualname__.removesuffix(".__init__"), ())
        given = [each for each in given if not each.name.startswith("_") and each.name not in internal]
        named = [each for each in given if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.require(name, (each.name for each in named if each.default is each.empty))
        self.offer(
            *(f"{name} takes {each.kind.description} arguments" for each in given if each not in named)
        )
        for place, each in enumerate(named, 1):
            if each.kind is not each.POSITIONAL_ONLY:
                self.offer(f"{name} takes {each.name}=")
            if each.kind is not each.KEYWORD_ONLY:
                self.offer(f"{name} takes {each.name} in place {place}")

    def add_command(self, name, command):
        self.require(name, ())
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            if each in arguments:
                spellings = [f"argument {arguments.index(each) + 1}"]
            else:
                spellings = [
                    flag + ("" if each.is_flag else " VALUE") for flag in each.opts + each.secondary_opts
                ]
            if each.required:
                self.require(name, spellings[:1])
            for line in (f"{name} takes {spelling}" for spelling in spellings):
                self.offer(line, *(f"{line}: {choice}" for choice in _choices(each)))
                if each.multiple or each.nargs < 0:
                    self.offer(f"{line}, repeated")
        for word, subcommand in getattr(command, "commands", {}).items():
            self.add_command(f"{name} {word}", subcommand)

    def add_schema(self, name, schema, root):
        """A JSON Schema's keys, types and choices."""
        if "$ref" in schema:
            target = root
            for step in schema["$ref"].split("/")[1:]:
                target = target[step]
            self.add_schema(name, target, root)
        self.require(name, schema.get("required", ()))
        kinds = schema.get("type", [])
        self.offer(*(f"{name}: {kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds)))
        choices = [schema["const"]] if "const" in schema else schema.get("enum", ())
        self.offer(*(f"{name} = {json.dumps(choice)}" for choice in choices))
        parts = [(name, each) for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
        parts += [(f"{name}.{key}", each) for key, each in schema.get("properties", {}).items()]
        parts += [(f"{name}.*", schema.get("additionalProperties")), (f"{name}[]", schema.get("items"))]
        for path, part in parts:
            if isinstance(part, dict):
                self.add_schema(path, part, root)

    def add_routes(self, openapi):
        """The bodies are messages, whose fields `buf breaking` guards, so their names are enough."""
        for path, by_verb in openapi["paths"].items():
            for verb, operation in by_verb.items():
                name, parameters = f"http {verb.upper()} {path}", operation.get("parameters", ())
                self.require(name, (each["name"] for each in parameters if each.get("required")))
                self.offer(f"{name} calls {operation['operationId']}")
                self.offer(*(f"{name} takes {each['name']} in the {each['in']}" for each in parameters))
                for media, body in operation["responses"].get("200", {}).get("content", {}).items():
                    message = body["schema"].get("$ref", "").rpartition("/")[2]
                    self.offer(f"{name} answers {media} {message}".strip())


def _choices(parameter):
    kind = parameter.type_descriptor.annotation
    if isinstance(kind, enum.EnumType):
        return [member.value for member in kind]
    return typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()


def _is_ours(cls):
    return cls.__module__.startswith("pilothouse") and not cls.__module__.endswith("_pb2")


def _members(cls):
    """With the fields that only an annotation or `__init__` names."""
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    if issubclass(cls, pydantic.BaseModel):
        # Its other members are for the services.
        return list(cls.model_fields)
    assigned = re.findall(r"\bself\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(cls))
    return [*vars(cls), *inspect.get_annotations(cls), *assigned]


def current():
    surface = Surface()
    for module in MODULES:
        for name in module.__all__:
            surface.add_python(f"python {module.__name__}.{name}", getattr(module, name))
    surface.add_command("cli pilothouse", typer.main.get_command(app))
    surface.offer(*(f"cli exit code {code.value} is {code.name}" for code in Exit))
    config = Config.model_json_schema()
    surface.add_schema("config", config, config)
    chart = json.loads((CHECKOUT / "deploy/helm/pilothouse/values.schema.json").read_text("utf-8"))
    surface.add_schema("chart", chart, chart)
    surface.add_routes(document())
    for route in make_app(None, "key", "model").routes:
        surface.offer(*(f"judge-http {verb} {route.path}" for verb in route.methods))
    for file in (CHECKOUT / "pilothouse").rglob("*.py"):
        surface.offer(
            *(f"name {name}" for name in re.findall(r'"(PILOTHOUSE_\w+)"', file.read_text("utf-8")))
        )
    return surface.document()


def breaks(old, new):
    """What a program that was written against `old` would miss in `new`."""
    offered = set(old["offers"])
    return [f"gone: {line}" for line in sorted(offered - set(new["offers"]))] + [
        f"{taker} now requires {name}"
        for taker, names in new["requires"].items()
        for name in names
        if taker in offered and name not in old["requires"].get(taker, ())
    ]
