from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import openai
import pytest

from pilothouse import Config
from pilothouse._launcher.hosting import Host, Ports
from tests.support.rig import KEYS


@pytest.fixture
def store():
    """The routes see only the session service's API."""
    return "sqlite"


@pytest.fixture
def replica(rig):
    """Starts a gateway in front of the rig's session service, and gives the official client for it."""

    @asynccontextmanager
    async def start():
        async with AsyncExitStack() as stack:
            host = Host(stack, KEYS, Ports(http=0))
            host.listening = replace(host.listening, address=f"127.0.0.1:{rig.ports['session']}")
            await host.open([], gateway=Config())
            # Every body and event is checked against the SDK's types.
            async with openai.AsyncOpenAI(
                base_url=f"http://{host.listening.http_address}/v1",
                api_key=KEYS.user,
                max_retries=0,
                _strict_response_validation=True,
            ) as client:
                yield client

    return start


@pytest.fixture
async def ai(replica):
    async with replica() as client:
        yield client
