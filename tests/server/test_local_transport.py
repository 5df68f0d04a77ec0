"""With no port, a client and the services behave as they do over gRPC."""

import asyncio
from contextlib import aclosing

import grpc
import pytest

from pilothouse import AsyncClient, Config, ModelConfig, Refused, event_type
from pilothouse._common.channels import MAX_MESSAGE_BYTES, bearer, dial
from pilothouse._launcher.embedded import embedded
from pilothouse._launcher.hosting import Ports
from pilothouse.types import RefusalReason
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.session_pb2_grpc import SessionServiceStub
from pilothouse.v1.tools_pb2_grpc import ToolsServiceStub
from tests.support.model_server import call, say


@pytest.mark.parametrize("port", [None, 0])
async def test_every_kind_of_call_and_of_failure(port, model, tmp_path):
    config = Config(
        models={"main": ModelConfig(model="scripted", base_url=model.url)}, limits={"watchers": 1}
    )
    model.script(say(call("list_files", {})), say("Done."))
    async with (
        embedded(config, data_dir=tmp_path / "data", workspace=tmp_path, ports=Ports(grpc=port)) as at,
        AsyncClient(at.address, at.api_key, tls=False) as client,
        dial(at.address, None) as channel,
    ):
        assert at.address.startswith("in-process/") == (port is None)
        turn = await client.run("Go.")
        assert turn.answer == "Done."
        # So many at once share a stream.
        assert len(set(await asyncio.gather(*(client.create_session() for _ in range(20))))) == 20
        await client.export_session(turn.session_id, tmp_path / "export")
        assert await client.import_session(tmp_path / "export") != turn.session_id
        with pytest.raises(Refused) as refused:
            await client.get_session("nobody")
        assert refused.value.reason == RefusalReason.UNKNOWN_SESSION

        stub, key = SessionServiceStub(channel), bearer(at.api_key)
        watch = api.WatchRequest(
            session_id=turn.session_id, after_seq=len(await client.events(turn.session_id))
        )
        for code, ask in [
            ("UNAUTHENTICATED", lambda: stub.ListAgents(api.ListAgentsRequest(), metadata=bearer("wrong"))),
            ("UNAUTHENTICATED", lambda: ToolsServiceStub(channel).Exchange(metadata=key).read()),
            (
                "RESOURCE_EXHAUSTED",
                lambda: stub.Run(api.RunRequest(text="a" * MAX_MESSAGE_BYTES), metadata=key),
            ),
            ("UNIMPLEMENTED", lambda: channel.unary_unary("/no.Such/Method", bytes, bytes)(b"")),
            ("DEADLINE_EXCEEDED", lambda: _read_all(stub.Watch(watch, metadata=key, timeout=0.02))),
        ]:
            with pytest.raises(grpc.aio.AioRpcError) as failed:
                await ask()
            assert failed.value.code().name == code

        # There is room for one watcher, so each must have ended on the server too.
        for _ in range(2):
            async with aclosing(client.watch(turn.session_id)) as events:
                assert event_type(await anext(events)) == "inbox/spliced"


async def _read_all(stream):
    return [each async for each in stream]


def test_an_address_that_nothing_serves_is_never_dialled():
    with pytest.raises(Refused, match="no server in this process"):
        dial("in-process/gone", None)
