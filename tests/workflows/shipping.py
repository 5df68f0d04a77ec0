"""Workflows for the tests that load them from a config file."""

import asyncio

from pydantic import BaseModel

from pilothouse import ToolError, tool, workflow

ODD = {"type": "noul", "instructions": "Is this invoice unusual?"}
AGENTS = {name: {"python": f"{__file__}:{name}"} for name in ("ship", "ingest", "confirm", "relay")}


class Invoice(BaseModel):
    total: int


@tool
async def load(total: int) -> str:
    """Books an invoice."""
    return f"Loaded {total}."


@tool(read_only=True)
def broken() -> str:
    raise ToolError("no such order")


@workflow(tools=[broken])
async def ship(flow, text):
    if text == "Sleep.":
        await flow.sleep(86_400)
    if text == "Fail.":
        await asyncio.gather(flow.wait_for_input("Well?"), flow.call(broken))
    async with asyncio.timeout(3600):
        carrier = await flow.wait_for_input("Who carries <b>it</b>?", timeout=600, for_user=True)
    if text == "Tomorrow.":
        await flow.sleep(86_400)
    return f"It goes with {carrier}."


@workflow(tools=[load])
async def ingest(flow, text):
    """It asks whatever an untaught judge says."""
    fields = await flow.ask("extractor", text, output_type=Invoice)
    if (await flow.decide(text, {"odd": ODD}))["odd"]["noul"] >= 0:
        await flow.wait_for_input("Is this invoice right?")
    await flow.sleep(0.01)
    return await flow.call(load, total=fields.total)


@workflow(tools=[load], allow=[load])
async def confirm(flow, text):
    await flow.call(load, total=987654321987654321)
    await asyncio.gather(flow.wait_for_input("INTERNAL?"), flow.wait_for_input("Sure?", for_user=True))
    if text == "Fail.":
        raise ValueError("INTERNAL")
    return "Confirmed."


@workflow
async def relay(flow, text):
    return await flow.ask(*text.split(" ", 1))


@workflow(tools=["stock"])
async def count(flow):
    return repr(await flow.call("stock"))
