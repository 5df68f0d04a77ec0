import pytest

from tests.http.agui.conftest import store as store
from tests.http.agui.conftest import url as url
from tests.http.agui.front_end import front_end
from tests.http.vercel.page import DRIVER, Page
from tests.support.rig import KEYS


@pytest.fixture
def sdk():
    """The package. A test with the mark `BOTH` also runs on version 6."""
    return "ai-7"


@pytest.fixture
def api(url):
    return url.replace("/ag-ui", "/ai-sdk")


@pytest.fixture
async def page(api, sdk):
    async with front_end(Page, DRIVER) as made:
        made.version = sdk
        made.open(api, KEYS.user)
        yield made
