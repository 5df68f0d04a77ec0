"""The runner's connection to the tools service."""

from collections.abc import Container, Mapping, MutableMapping

from cachetools import TTLCache

from pilothouse._server.links import Links, Peer
from pilothouse.config import Config
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import tools_pb2 as pb
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.tools_pb2_grpc import ToolsServiceStub
from pilothouse_runner.stopping import RunStopped

Tools = Mapping[str, pb.VisibleTool]

_DECLARED_SECONDS = 1


def waiting_for_worker(wait: ev.ModelWait) -> RunStopped:
    return RunStopped(wk.EndRun(outcome=ev.RUN_OUTCOME_WAITING, wait=wk.WaitForModel(wait=wait)))


class ToolsClient:
    def __init__(self, config: Config, service_key: str, worker_id: str) -> None:
        self.links: Links[pb.ToolsRequest, pb.ToolsReply] = Links(
            Peer(
                name="tools",
                targets=config.cluster.tools,
                key=service_key,
                worker_id=worker_id,
                method=lambda channel: ToolsServiceStub(channel).Exchange,
                pack=lambda items: pb.ExchangeRequest(items=items),
                on_notice=self._on_notice,
            )
        )
        self._varies_by_tenant = bool(config.tools.remote)
        # By agent and tenant. No notice comes of a worker that declares its tools at another process.
        self._visible: MutableMapping[tuple[str, str], tuple[int, dict[str, pb.VisibleTool]]] = (
            TTLCache(10_000, _DECLARED_SECONDS) if self._varies_by_tenant else {}
        )
        self._changes = 0

    @property
    def _generation(self) -> int:
        return self.links.generation + self._changes

    def _on_notice(self, notice: pb.ToolsReply, _address: str) -> None:
        self._changes += notice.tools_changed

    async def visible(self, agent: str, tenant: str = "", among: Container[str] | None = None) -> Tools:
        """Stops the run, to wait, if a worker has yet to declare one of them that is `among` those named."""
        key = (agent, tenant if self._varies_by_tenant else "")
        generation, tools = self._visible.get(key, (-1, {}))
        if generation != self._generation:
            # Read first: a replica that connects meanwhile may have other tools than the one that answers.
            generation = self._generation
            reply = await self.links.call(
                pb.ToolsRequest(agent=agent, list_tools=pb.ListTools(tenant=tenant))
            )
            tools = {tool.schema.name: tool for tool in reply.tools}
            if missing := [name for name in reply.undeclared if among is None or name in among]:
                raise waiting_for_worker(ev.ModelWait(tools=missing, undeclared=True))
            if not reply.undeclared:
                self._visible[key] = (generation, tools)
        return tools

    async def execute(self, agent: str, request: pb.Execute) -> pb.ToolsReply:
        sent = pb.ToolsRequest(agent=agent, execute=request)

        def count_break() -> None:
            sent.execute.breaks += 1

        return await self.links.call(sent, on_break=count_break)
