"""The client's methods that make, find and delete sessions, and list what a deployment has."""

from collections.abc import AsyncGenerator

from pilothouse.client.methods import Methods, key_or_new
from pilothouse.types import DeliveryStatus
from pilothouse.v1 import inventory_pb2, webhooks_pb2
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import WhoAmIRequest, WhoAmIResponse
from pilothouse.v1.access_pb2_grpc import AccessServiceStub
from pilothouse.v1.inventory_pb2_grpc import InventoryServiceStub
from pilothouse.v1.webhooks_pb2_grpc import WebhookServiceStub


class SessionMethods(Methods):
    async def who_am_i(self) -> WhoAmIResponse:
        return await self._call(AccessServiceStub(self._connection.channel).WhoAmI, WhoAmIRequest())

    async def create_session(self, agent: str = "", *, name: str = "", idempotency_key: str = "") -> str:
        """Returns its id. Given a name that is in use, returns the id of that session."""
        request = api.CreateSessionRequest(
            agent=agent, name=name, idempotency_key=key_or_new(idempotency_key)
        )
        return (await self._call(self._sessions.CreateSession, request)).session_id

    async def get_session(self, id_or_name: str) -> api.Session:
        return (
            await self._call(self._sessions.GetSession, api.GetSessionRequest(session_id=id_or_name))
        ).session

    async def delete_session(self, session_id: str, *, idempotency_key: str = "") -> None:
        request = api.DeleteSessionRequest(session_id=session_id, idempotency_key=key_or_new(idempotency_key))
        await self._call(self._sessions.DeleteSession, request)

    def list_sessions(self, *, page_size: int = 0) -> AsyncGenerator[api.Session, None]:
        """Newest first, a page at a time. Children are left out."""
        return self._each(
            self._sessions.ListSessions, api.ListSessionsRequest(page_size=page_size), "sessions"
        )

    def list_children(self, session_id: str, *, page_size: int = 0) -> AsyncGenerator[api.Session, None]:
        """The sessions that this one started, finished or not, newest first."""
        request = api.ListSessionsRequest(parent_session_id=session_id, page_size=page_size)
        return self._each(self._sessions.ListSessions, request, "sessions")

    def list_waiting(self, *, page_size: int = 0) -> AsyncGenerator[api.Waiting, None]:
        """The sessions with a pending action or a held turn, the longest waiting first."""
        return self._each(self._sessions.ListWaiting, api.ListWaitingRequest(page_size=page_size), "waiting")

    async def list_agents(self) -> list[api.AgentSummary]:
        """The default first."""
        return list((await self._call(self._sessions.ListAgents, api.ListAgentsRequest())).agents)

    async def agent_tools(self, agent: str = "") -> inventory_pb2.ListAgentToolsResponse:
        """Its `tools`, and the state of the MCP `servers` that some of them come from."""
        stub = InventoryServiceStub(self._connection.channel)
        return await self._call(stub.ListAgentTools, inventory_pb2.ListAgentToolsRequest(agent=agent))

    def list_deliveries(
        self,
        *,
        session_id: str = "",
        status: webhooks_pb2.DeliveryStatus.ValueType = DeliveryStatus.UNSPECIFIED,
        page_size: int = 0,
    ) -> AsyncGenerator[webhooks_pb2.Delivery, None]:
        """To webhooks, newest first."""
        request = webhooks_pb2.ListDeliveriesRequest(
            session_id=session_id, status=status, page_size=page_size
        )
        return self._each(WebhookServiceStub(self._connection.channel).ListDeliveries, request, "deliveries")

    async def redeliver(self, delivery_id: str) -> webhooks_pb2.Delivery:
        request = webhooks_pb2.RedeliverRequest(delivery_id=delivery_id)
        return (await self._call(WebhookServiceStub(self._connection.channel).Redeliver, request)).delivery
