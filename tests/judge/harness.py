"""A judge on a real gRPC port, and questions to ask it."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from pilothouse import AsyncClient
from pilothouse._common.channels import bearer, from_rpc_error, open_channel
from pilothouse._common.system_one import to_answers, to_request
from pilothouse._server.grpc_server import Keys, RpcServer
from pilothouse.config._judge import DEFAULT_READER
from pilothouse.config._root import Config
from pilothouse.v1 import judge_pb2 as pb
from pilothouse.v1.judge_pb2_grpc import JudgeServiceStub
from pilothouse_judge.service import JudgeService

KEYS = Keys(user="user-key", service="service-key")
READER = DEFAULT_READER
SMALL_READER = "google/flan-t5-small"

TEAM = {
    "type": "choice",
    "instructions": "Which team should take this?",
    "criteria": {
        "billing": "Charges, invoices and refunds",
        "shipping": "Parcels, couriers and delivery",
        "login": "Passwords and account access",
    },
}
REFUND = "I was charged twice on my last invoice and want a refund."


@dataclass
class Judge:
    service: JudgeService
    stub: Any
    client: AsyncClient

    async def send(self, request: pb.DecideRequest, key: str = KEYS.user) -> pb.DecideResponse:
        try:
            return await self.stub.Decide(request, metadata=bearer(key))
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error, "the judge") from error

    async def ask(self, state: object, question: dict[str, Any]) -> dict[str, Any]:
        request = to_request(state, {"q": question})
        return to_answers(request, await self.send(request))["q"]


@asynccontextmanager
async def serving(
    config: Config | None = None, database: str | Path | None = None, retry_for: float = 0
) -> AsyncIterator[Judge]:
    """On a new SQLite file, unless a database is given."""
    async with AsyncExitStack() as stack:
        database = database or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "judge.db"
        service = JudgeService(config or Config(), database)
        server = RpcServer(KEYS, "127.0.0.1", 0)
        stack.push_async_callback(server.stop)
        await server.start([service])
        stack.push_async_callback(service.stop)
        await service.start()
        address = f"127.0.0.1:{server.port}"
        channel = await stack.enter_async_context(open_channel(address))
        client = await stack.enter_async_context(AsyncClient(address, KEYS.user, retry_for=retry_for))
        yield Judge(service, JudgeServiceStub(channel), client)
