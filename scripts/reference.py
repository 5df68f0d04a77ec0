"""Writes the tables of the reference pages from the config classes, the CLI, the protos and the client.

Each page keeps what stands above its marker. `make docs` runs this, and a test checks that it has been run.
"""

import ast
import dataclasses
import inspect
import json
import re
import textwrap
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import typer
from google.protobuf.descriptor import MethodDescriptor
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from pilothouse import ActionSpace, AgentConfig, AsyncClient, Config, testing
from pilothouse._cli.app import app
from pilothouse._http.openapi import comment
from pilothouse._http.routes import API, JUDGE_SERVICES, ROUTES, SESSION_SERVICES
from pilothouse._server.auth.rules import rule_of
from pilothouse.client._async import DEFAULT_ADDRESS

REFERENCE = Path(__file__).parents[1] / "docs/reference"
MARKER = "<!-- `make docs` writes the rest of this page. -->\n"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


# The config. A key's meaning is the comment above its field, and a table's is its class's docstring.


def config_page() -> Iterator[str]:
    yield from config_tables(Config, "", {})


def config_tables(section: type[BaseModel], path: str, shown: dict[type, str]) -> Iterator[str]:
    yield f"## [{path}]\n" if path else "## Top level\n"
    if section in shown:
        yield f"The same keys as `[{shown[section]}]`.\n"
        return
    shown[section] = path
    if path and section.__doc__:
        yield one_line(section.__doc__) + "\n"
    comments = field_comments(section)
    rows, inner = [], []
    # An agent's model and tools come before the keys for subagents, which it inherits.
    first = inspect.get_annotations(AgentConfig) if section is AgentConfig else {}
    for name, field in sorted(section.model_fields.items(), key=lambda each: each[0] not in first):
        if found := inner_table(field.annotation):
            inner.append((found[0], f"{path}.{name}{found[1]}".lstrip(".")))
        elif name in comments:
            meaning = f"{comments[name]} {allowed_values(field, comments[name])}".strip()
            rows.append((f"`{field.alias or name}`", default(field), meaning))
        else:
            raise ValueError(f"{section.__name__}.{name} needs a comment above it, which documents the key")
    if rows:
        yield table(("Key", "Default", "Meaning"), rows)
    # Action spaces are long, and of interest to few.
    for each in sorted(inner, key=lambda each: each[0] is ActionSpace):
        yield from config_tables(*each, shown)


def inner_table(annotation: Any) -> tuple[type[BaseModel], str] | None:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    for kind in () if origin is list else (annotation, *arguments):
        if inspect.isclass(kind) and issubclass(kind, BaseModel):
            return kind, ".NAME" if origin is dict else ""
    return None


def field_comments(section: type) -> dict[str, str]:
    comments = {}
    for base in reversed([each for each in section.__mro__ if each not in BaseModel.__mro__]):
        source = inspect.getsource(base)
        lines = [line.strip() for line in source.splitlines()]
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                above = takewhile(lambda line: line.startswith("#"), reversed(lines[: node.lineno - 1]))
                if text := " ".join(reversed([line.removeprefix("# ") for line in above])):
                    comments[node.target.id] = text
    return comments


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "Required"
    if field.default_factory or field.default in (None, "", [], {}):
        return ""
    return f"`{json.dumps(field.default, separators=(', ', ' = '))}`"


def allowed_values(field: FieldInfo, meaning: str) -> str:
    def literals(annotation: Any) -> list[str]:
        if typing.get_origin(annotation) is typing.Literal:
            return [f'`"{value}"`' for value in typing.get_args(annotation)]
        return [value for part in typing.get_args(annotation) for value in literals(part)]

    values = literals(field.annotation)
    unnamed = [value for value in values if value not in meaning and value != default(field)]
    return f"Takes {', '.join(values)}." if unnamed else ""


# The command line.

_SHARED_BY = 3
_LISTED_COMMANDS = 16


def cli_page() -> Iterator[str]:
    commands = list(leaf_commands(typer.main.get_command(app)))
    uses = Counter(option for *_, command in commands for option in options(command))
    # One meaning for each name, so that a command which gives it another still says so.
    shared: dict[str, str] = {}
    for (name, meaning), count in uses.most_common():
        if count >= _SHARED_BY:
            shared.setdefault(name, meaning)

    def row(name: str, command: Any) -> tuple[str, str]:
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        names = [((each.metavar or each.name).upper().strip("[]"), each.required) for each in arguments]
        words = [word if required else f"[{word}]" for word, required in names]
        own = [f"{option} {meaning}" for option, meaning in options(command) if shared.get(option) != meaning]
        return f"`{' '.join([name, *words])}`", "<br>".join([one_line(command.help), *own])

    panels = list(dict.fromkeys(panel for panel, *_ in commands))
    for panel, group in groupby(
        sorted(commands, key=lambda each: panels.index(each[0])), lambda each: each[0]
    ):
        yield f"## {panel}\n"
        yield table(("Command", "Meaning and options"), (row(name, command) for _, name, command in group))
    yield "## Options that several commands have\n"

    def having(option: tuple[str, str]) -> str:
        names = [f"`{name}`" for _, name, command in commands if option in options(command)]
        return ", ".join(names) if len(names) <= _LISTED_COMMANDS else "Many; see `--help`"

    yield table(("Option", "Meaning", "Commands"), ((*option, having(option)) for option in shared.items()))


def leaf_commands(group: Any, prefix: str = "", panel: str = "") -> Iterator[tuple[str, str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from leaf_commands(command, f"{name} ", command.rich_help_panel)
        elif not command.hidden:
            yield panel or command.rich_help_panel, prefix + name, command


def options(command: Any) -> list[tuple[str, str]]:
    return [
        (f"`{max(each.opts, key=len)}`", one_line(each.help))
        for each in command.params
        if each.param_type_name == "option" and not each.hidden
    ]


# The RPCs.


def api_page() -> Iterator[str]:
    routes = {route.rpc: f"`{route.verb} {route.path.removeprefix(API)}`" for route in ROUTES}

    def row(rpc: MethodDescriptor) -> tuple[str, ...]:
        rule = rule_of(rpc)
        callers = (rule.role.label if rule.role else "") + (", or a user token" if rule.end_users else "")
        first_sentence = re.split(r"(?<=\.) ", one_line(comment(rpc.full_name)))[0]
        return rpc.name, routes.get(rpc, ""), callers, first_sentence

    for service in (*SESSION_SERVICES, *JUDGE_SERVICES):
        yield f"## [{service.name}](../../proto/{service.file.name})\n"
        yield table(("RPC", "HTTP", "Role", "Meaning"), map(row, service.methods))


# The client. A comment between its methods is a heading.


def client_page() -> Iterator[str]:
    yield from method_tables(AsyncClient.__mro__[:-1], AsyncClient, "Client")


def method_tables(kinds: Sequence[type], made: type, made_as: str) -> Iterator[str]:
    """Only the constructor of `made` is shown."""
    sections: dict[str, list[tuple[str, str, str]]] = {}
    for kind in kinds:
        for heading, name in re.findall(
            r"^    (?:# (.*)\n\n|(?:async )?def (\w+))", inspect.getsource(kind), re.M
        ):
            if heading:
                rows = sections.setdefault(heading, [])
            elif not name.startswith("_") or (name, kind) == ("__init__", made):
                rows.append(method_row(getattr(kind, name), made_as if name == "__init__" else name))
    for heading, rows in sections.items():
        yield f"## {heading}\n"
        yield table(("Method", "Returns", "Meaning"), rows)


def method_row(member: Callable[..., object] | property, name: str) -> tuple[str, str, str]:
    method: Any = member.fget if isinstance(member, property) else member
    if not method.__doc__:
        raise ValueError(f"{method.__qualname__} needs a docstring, which documents it")
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    assert isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef)
    taken = definition.args
    for argument in filter(
        None, (*taken.posonlyargs, *taken.args, taken.vararg, *taken.kwonlyargs, taken.kwarg)
    ):
        argument.annotation = None
    arguments = re.sub(r"^(self|cls)(, /)?(, )?|(\*, )?idempotency_key=''", "", ast.unparse(taken)).rstrip(
        ", "
    )
    arguments = arguments.replace("'", '"').replace("DEFAULT_ADDRESS", f'"{DEFAULT_ADDRESS}"')
    returned = re.sub(r"\w+\.|, None(?=])", "", ast.unparse(definition.returns or ast.Constant(None)))
    shown = (
        ""
        if returned in ("None", "object") or "Self" in returned
        else returned.replace("AsyncGenerator", "Iterator")
    )
    usage = name if isinstance(member, property) else f"{name}({arguments})"
    return f"`{usage}`", shown and f"`{shown}`", one_line(method.__doc__)


# pilothouse.testing.


def testing_page() -> Iterator[str]:
    base, harness = testing.AsyncHarness.__mro__[1::-1]
    yield from method_tables((base, harness), base, "Harness")
    public = {name: getattr(testing, name) for name in testing.__all__}
    yield "## Functions\n"
    functions = (method_row(each, name) for name, each in public.items() if inspect.isfunction(each))
    yield table(("Function", "Returns", "Meaning"), functions)
    for kind in (testing.Call, testing.Crash):
        comments = field_comments(kind)
        yield f"## {kind.__name__}\n\n{one_line(kind.__doc__)}\n"
        names = [each.name for each in dataclasses.fields(kind) if not each.name.startswith("_")]
        yield table(("Field", "Meaning"), ((f"`{name}`", comments[name]) for name in names))


PAGES = {
    "configuration.md": config_page,
    "cli.md": cli_page,
    "api.md": api_page,
    "client.md": client_page,
    "testing.md": testing_page,
}


def page(name: str) -> str:
    written, marker, _ = (REFERENCE / name).read_text().partition(MARKER)
    if not marker:
        raise ValueError(f"{name} lacks the line {MARKER}")
    return "\n".join([written + MARKER, *PAGES[name]()])


if __name__ == "__main__":
    for name in PAGES:
        (REFERENCE / name).write_text(page(name))
