from contextlib import AsyncExitStack

import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.replay.desk import Desk
from tests.server.auth.conftest import deployment  # noqa: F401
from tests.session.delivery.webhooks.conftest import receiver  # noqa: F401
from tests.support import shared_setup
from tests.tools.backends.mcp.conftest import awkward  # noqa: F401


@pytest.fixture
async def desk(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared_setup.share_migrations(monkeypatch)
    async with AsyncExitStack() as stack:
        yield Desk(tmp_path, model, stack)
    assert (model.invalid, model.unscripted) == ([], 0)
