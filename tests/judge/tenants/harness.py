"""A real judge behind the real gate, with a key for each tenant."""

import tempfile
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path

import sqlalchemy as sa

from pilothouse import AsyncClient
from pilothouse._common.channels import bearer
from pilothouse._common.identity import TENANT_HEADER, Role
from pilothouse._server.auth.authenticator import Authenticator
from pilothouse._server.auth.key_store import KeyStore
from pilothouse._server.grpc_server import RpcServer
from pilothouse.config._root import Config
from pilothouse.v1.actions_pb2 import SettleRequest
from pilothouse.v1.erasure_pb2 import EraseLabelsRequest
from pilothouse.v1.erasure_pb2_grpc import JudgeErasureServiceStub
from pilothouse.v1.events_pb2 import ActionChoice, EventBatch
from pilothouse_judge.service import JudgeService
from tests.judge.harness import KEYS, Judge
from tests.judge.tickets import DESK, PARCEL
from tests.judge.versions.harness import AGENT, Replica


class Tenant(Replica):
    def __init__(self, name, key, service, client, authenticator):
        super().__init__(Judge(service, None, client))
        self.name, self.key, self.authenticator = name, key, authenticator
        self._metadata = (*bearer(KEYS.service), (TENANT_HEADER, name))

    def observe(self, events):
        self.service.observe(EventBatch(events=events, tenant=self.name))

    async def desk(self):
        return (await self.client.decide(PARCEL, {"q": DESK}))["q"]["choice"]

    async def settle_for(self, session_id, state_hash, text):
        choice = ActionChoice(version="v1", state_hash=state_hash, text=text)
        request = SettleRequest(agent=AGENT, choice=choice, session_id=session_id)
        return (await self._stub.Settle(request, metadata=self._metadata)).choice.text

    async def erase(self, session_id, retrain=False):
        stub = JudgeErasureServiceStub(self.client._connection.channel)
        request = EraseLabelsRequest(tenant=self.name, session_id=session_id, retrain=retrain)
        await stub.EraseLabels(request, metadata=bearer(KEYS.service))

    async def stored(self):
        """Every row of the judge's, of all tenants, as text."""
        await self.client.report()
        return repr(await self.service._database.read(all_rows))


def all_rows(connection):
    found = sa.MetaData()
    found.reflect(connection, only=lambda name, _: name.startswith("judge_") and name != "judge_schema")
    return {
        name: [dict(row) for row in connection.execute(sa.select(table)).mappings()]
        for name, table in found.tables.items()
    }


@asynccontextmanager
async def tenants(location, nats_url=None, **judge):
    """One replica, as acme and as globex see it."""
    config = Config(access={"multi_tenant": True}, judge=judge)
    async with AsyncExitStack() as stack:
        key_database = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "keys.db"
        async with aclosing(KeyStore(key_database)) as store:
            keys = {name: (await store.create("admin", name, Role.ADMIN))[1] for name in ("acme", "globex")}
        authenticator, service = (
            Authenticator(KEYS, config, key_database),
            JudgeService(config, location, nats_url),
        )
        stack.push_async_callback(authenticator.close)
        server = RpcServer(authenticator, "127.0.0.1", 0)
        stack.push_async_callback(server.stop)
        await server.start([service])
        stack.push_async_callback(service.stop)
        await service.start()
        made = []
        for name, key in keys.items():
            client = await stack.enter_async_context(
                AsyncClient(f"127.0.0.1:{server.port}", key, retry_for=0)
            )
            made.append(Tenant(name, key, service, client, authenticator))
        yield made
