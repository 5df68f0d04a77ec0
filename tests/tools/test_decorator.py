import asyncio
import enum
import functools
import inspect
import socket
import subprocess
import sys
import threading
from datetime import date
from typing import Annotated

import pytest
from pydantic import BaseModel, ConfigDict, Field

from pilothouse.errors import ConfigError
from pilothouse.tools import ToolContext, ToolError, external_tool, tool


class Cabin(enum.Enum):
    ECONOMY = "economy"
    BUSINESS = "business"


class Traveller(BaseModel):
    model_config = ConfigDict(strict=True)
    born: date


@tool
async def book(
    who: Traveller,
    context: "ToolContext",
    day: Annotated[date, Field(description="When to fly")],
    cabin: "Cabin" = Cabin.ECONOMY,
    bags: int = Field(default=1, ge=0),
):
    """Books a flight."""
    return who, context, day, cabin, bags


BOOKING = {"who": {"born": "1990-01-02"}, "day": "2030-05-06"}


def test_the_signature_is_the_schema():
    assert (book.name, book.description, book.stoppable) == ("book", "Books a flight.", True)
    assert list(book.parameters["properties"]) == ["who", "day", "cabin", "bags"]
    assert book.parameters["required"] == ["who", "day"]
    assert book.parameters["additionalProperties"] is False
    day = {"type": "string", "format": "date", "description": "When to fly"}
    assert book.parameters["properties"]["day"] == day


async def test_the_function_gets_typed_values(context):
    traveller = Traveller(born=date(1990, 1, 2))
    assert await book.body(BOOKING, context) == (traveller, context, date(2030, 5, 6), Cabin.ECONOMY, 1)
    assert (await book.body(BOOKING | {"cabin": "business"}, context))[3] is Cabin.BUSINESS


@pytest.mark.parametrize("wrong", [{"day": "tomorrow"}, {"seat": 1}, {"context": {}}, {"bags": -1}])
async def test_wrong_arguments_are_named(context, wrong):
    with pytest.raises(ToolError, match=next(iter(wrong))):
        await book.body(BOOKING | wrong, context)


async def test_options_and_plain_calls(context):
    @tool(name="plus", description="Adds.", read_only=True, idempotent=True, parallel_safe=True, timeout=3)
    async def add(json: int, model_config: int = 2) -> "OnlyForTypeCheckers":  # noqa: F821
        return json + model_config

    assert (add.name, add.description, add.timeout) == ("plus", "Adds.", 3)
    assert add.read_only and add.idempotent and add.parallel_safe and add.stoppable
    assert await add(1) == await add.body({"json": 1}, context) == 3
    assert list(inspect.signature(add).parameters) == ["json", "model_config"]


async def test_bound_methods_and_wrapped_functions(context):
    class Shop:
        async def stock(self) -> int:
            return 7

    @functools.wraps(Shop().stock)
    def logged(**arguments):
        return Shop().stock(**arguments)

    for made in (tool(Shop().stock), tool(logged)):
        assert made.parameters == {"type": "object", "properties": {}, "additionalProperties": False}
        assert await made.body({}, context) == 7
    assert not tool(logged).stoppable


def untyped(city): ...
def variadic(*cities: str): ...
def unresolved(city: "Nowhere"): ...  # noqa: F821
def not_json(connection: socket.socket): ...
def fine(city: str): ...
def generator(city: str):
    yield city


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: tool(untyped), "city has no type"),
        (lambda: tool(variadic), "cities is variadic"),
        (lambda: tool(unresolved), "Nowhere"),
        (lambda: tool(not_json), "socket"),
        (lambda: tool(generator), "generator"),
        (lambda: tool("weather"), "by keyword"),
        (lambda: tool(name="get.weather")(fine), "cannot name a tool"),
        (lambda: tool(timeout=0)(fine), "timeout"),
        (lambda: external_tool("ask", "", {"city": {"type": "string"}}), "describe an object"),
    ],
)
def test_a_bad_definition_fails_at_once(define, message):
    with pytest.raises(ConfigError, match=message) as raised:
        define()
    assert "\n" not in str(raised.value)


async def test_blocked_functions_starve_nothing(context):
    everyone = threading.Barrier(100)

    @tool
    def meet() -> int:
        return everyone.wait()

    assert sorted(await asyncio.gather(*(meet.body({}, context) for _ in range(100)))) == list(range(100))


@pytest.mark.parametrize("error", [SystemExit(2), StopIteration(), asyncio.CancelledError()])
async def test_control_flow_on_the_thread_is_an_ordinary_failure(context, error):
    @tool
    def fail() -> None:
        raise error

    with pytest.raises(RuntimeError, match=type(error).__name__):
        await fail.body({}, context)


async def test_exit_in_an_async_function_spares_the_loop(context):
    @tool
    async def leave() -> None:
        sys.exit(2)

    with pytest.raises(RuntimeError, match="SystemExit"):
        await leave.body({}, context)


def test_a_hung_function_does_not_block_exit():
    program = """
import asyncio, sys, threading
from pilothouse.tools import tool
assert "pydantic" not in sys.modules
started = threading.Event()

@tool
def hang() -> None:
    started.set()
    threading.Event().wait()

async def main():
    task = asyncio.create_task(hang.body({}, None))
    await asyncio.to_thread(started.wait)

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
