from tests.cli.conftest import cli  # noqa: F401
from tests.replay.conftest import desk  # noqa: F401
from tests.server.auth.conftest import deployment  # noqa: F401
from tests.session.delivery.webhooks.conftest import receiver  # noqa: F401
from tests.session.transfer.restores.conftest import restorer  # noqa: F401
