"""The shop's web application. The customer's page talks to Pilothouse itself, under /agent."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import shop
from agent import help_desk
from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel, StrictBool

from pilothouse import AsyncClient, Refused, readable
from pilothouse.asgi import http_app


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    shop.set_up()
    async with AsyncClient.embedded(agents=[help_desk], database_url=shop.DATABASE_URL) as app.state.agent:
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/agent", http_app(lambda: app.state.agent))
app.mount("/console", http_app(lambda: app.state.agent, console=True))


@app.get("/")
def customers_page(_: shop.Customer) -> FileResponse:
    return FileResponse(Path(__file__).with_name("customer.html"))


@app.post("/token")
async def token(customer: shop.Customer) -> dict[str, str]:
    return {"token": await app.state.agent.user_token(customer)}


@app.get("/desk/")
def supervisors_page(_: shop.Supervisor) -> FileResponse:
    return FileResponse(Path(__file__).with_name("supervisor.html"))


@app.get("/desk/waiting")
async def waiting(_: shop.Supervisor) -> list[Any]:
    return [readable(each) async for each in app.state.agent.list_waiting()]


class Verdict(BaseModel):
    approved: StrictBool
    arguments: dict[str, Any] | None = None


@app.post("/desk/{session}/{request}", status_code=204)
async def decide(session: str, request: str, verdict: Verdict, supervisor: shop.Supervisor) -> None:
    await app.state.agent.respond(session, request, **verdict.model_dump(), on_behalf_of=supervisor)


@app.exception_handler(Refused)
def refused(_: Request, error: Refused) -> JSONResponse:
    return JSONResponse({"detail": error.message}, 409)
