import pytest

from tests.end_to_end.approvals.shop import Shop
from tests.end_to_end.family.conftest import home  # noqa: F401
from tests.session.delivery.webhooks.conftest import receiver  # noqa: F401
from tests.session.transfer.restores.conftest import restorer  # noqa: F401


@pytest.fixture
def shop(rig):
    return Shop(rig)
