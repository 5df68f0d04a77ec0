"""A workflow with one await of each kind."""

from pydantic import BaseModel

from pilothouse import Agent, tool, workflow

ODD = {"type": "noul", "instructions": "Is this invoice unusual?"}
loaded = []


class Invoice(BaseModel):
    total: int


@tool
async def load(total: int) -> str:
    """Books an invoice."""
    loaded.append(total)
    return f"Loaded {total}."


extractor = Agent("extractor", instructions="Extract the invoice.")


@workflow(tools=[load])
async def ingest(flow, text):
    fields = await flow.ask("extractor", text, output_type=Invoice)
    if (await flow.decide(text, {"odd": ODD}))["odd"]["noul"] > 0.8:
        await flow.wait_for_input("Is this invoice right?")
    await flow.sleep(60)
    return await flow.call(load, total=fields.total)
