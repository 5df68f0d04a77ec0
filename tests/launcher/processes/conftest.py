import pytest

from tests.launcher.processes.deployments import Deployments
from tests.session.delivery.webhooks.conftest import receiver  # noqa: F401
from tests.support.outside import Outside


@pytest.fixture
async def apps(cli, database_url, monkeypatch):
    monkeypatch.delenv("PILOTHOUSE_DATABASE_URL", raising=False)
    async with Outside(cli.folder) as outside:
        made = Deployments(cli, database_url, outside)
        made.configure()
        yield made
        outside.finish_all()
        await made.close()
