"""What a user may import is complete in itself."""

import ast
import enum
import importlib
import inspect
import sys
import typing
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool
from pydantic import BaseModel

import pilothouse
from pilothouse import AsyncClient, Client, types
from pilothouse._log.events import FINAL, HELD

MODULES = [
    pilothouse,
    *(
        importlib.import_module(f"pilothouse.{name}")
        for name in ("asgi", "config", "model", "plugin", "provider", "testing", "tools", "types")
    ),
]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}


def hints(thing, home):
    """Names that are imported only for the type checker must be public too."""
    return typing.get_type_hints(
        thing, {"BaseModel": BaseModel, **PUBLIC, **vars(sys.modules[home])}
    ).values()


def annotations(thing):
    if inspect.isfunction(thing):
        yield from hints(thing, thing.__module__)
    elif not inspect.isclass(thing):
        yield thing
    elif issubclass(thing, BaseModel):
        yield from (field.annotation for field in thing.model_fields.values())
    else:
        for name, member in inspect.getmembers(thing, inspect.isroutine):
            function = inspect.unwrap(getattr(member, "__func__", member))
            is_ours = inspect.isfunction(function) and function.__module__.startswith("pilothouse")
            # Only the runner makes a Flow.
            is_constructor = name == "__init__" and thing is not pilothouse.Flow
            if is_ours and (is_constructor or not name.startswith("_")):
                yield from hints(function, function.__module__)


def classes(annotation):
    if inspect.isclass(annotation):
        yield annotation
    for part in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from classes(part)


def test_each_type_in_a_public_signature_is_public():
    mentioned = {kind for thing in PUBLIC.values() for hint in annotations(thing) for kind in classes(hint)}
    ours = {kind for kind in mentioned if kind.__module__.startswith("pilothouse")}

    assert {pilothouse.Sent, pilothouse.BudgetLimits, pilothouse.Tls, PUBLIC["Price"]} <= ours
    assert {kind for kind in ours if not kind.__module__.startswith("pilothouse.v1.")} <= {*PUBLIC.values()}


def test_a_type_checker_sees_the_names_that_are_imported_on_first_use():
    tree = ast.parse(Path(pilothouse.__file__).read_text())
    imported = [node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname]

    assert sorted(imported) == pilothouse.__all__


def test_the_blocking_client_has_every_method_of_the_async_one():
    def parameters(kind):
        public = [name for name in dir(kind) if not name.startswith("_")]
        return {name: inspect.signature(getattr(kind, name)).parameters for name in ("__init__", *public)}

    assert parameters(Client) == parameters(AsyncClient)


@pytest.mark.parametrize("name", [name for name in types.__all__ if issubclass(PUBLIC[name], enum.Enum)])
def test_an_enum_has_the_members_of_its_proto(name):
    members = descriptor_pool.Default().FindEnumTypeByName(f"pilothouse.v1.{name}").values
    prefix = members[0].name.removesuffix("UNSPECIFIED")

    assert {prefix + each.name: each for each in PUBLIC[name]} == {each.name: each.number for each in members}


def test_a_status_knows_whether_it_is_held_or_final():
    assert {status for status in types.TurnStatus if status.is_held} == HELD
    assert {status for status in types.TurnStatus if status.is_final} == FINAL


def test_the_examples_import_only_public_names():
    public = {f"{module.__name__}.{name}" for module in MODULES for name in module.__all__}
    imported = {
        f"{node.module}.{alias.name}"
        for file in (Path(__file__).parents[2] / "examples").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pilothouse")
        for alias in node.names
    }

    assert "pilothouse.AsyncClient" in imported
    assert {name for name in imported if not name.startswith("pilothouse.v1.")} <= public
