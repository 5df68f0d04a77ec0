"""`/v1/models`: the agents that the caller may use."""

import functools
from typing import Any
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from pilothouse._http.conversation.thread import Thread
from pilothouse._http.grpc_client import GrpcClient, bearer_key
from pilothouse._http.openai.errors import ApiError
from pilothouse._http.routes import Handlers
from pilothouse.config import Config
from pilothouse.v1 import session_pb2 as api


def routes(client: GrpcClient, config: Config) -> Handlers:
    return {
        "/v1/models": {"GET": functools.partial(_list, client)},
        "/v1/models/{model}": {"GET": functools.partial(_retrieve, client)},
    }


async def _list(client: GrpcClient, request: Request) -> Response:
    listed = await Thread(client, bearer_key(request)).call(api.ListAgentsRequest())
    return JSONResponse({"object": "list", "data": [_model(agent) for agent in listed.agents]})


async def _retrieve(client: GrpcClient, request: Request) -> Response:
    thread = Thread(client, bearer_key(request))
    return JSONResponse(_model(await find_agent(thread, unquote(request.path_params["model"]))))


async def find_agent(thread: Thread, model: str) -> api.AgentSummary:
    listed: api.ListAgentsResponse = await thread.call(api.ListAgentsRequest())
    agents = {agent.name: agent for agent in listed.agents}
    if model not in agents:
        way_out = f"name an agent as the model: {', '.join(agents)}"
        raise ApiError(404, f"there is no model {model!r}", way_out, code="model_not_found", param="model")
    return agents[model]


def _model(agent: api.AgentSummary) -> dict[str, Any]:
    # An agent has no date of creation, and the SDKs require the field.
    return {"id": agent.name, "object": "model", "created": 0, "owned_by": "pilothouse"}
