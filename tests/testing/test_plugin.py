"""The fixtures, as a user's own pytest run has them."""

import subprocess
import sys
from importlib.metadata import entry_points

import pytest

TESTS = """
import sys

import pytest


def test_first_nothing_is_imported(request):
    loaded = {name for name in sys.modules if name.startswith(("pilothouse", "grpc", "sqlalchemy"))}
    assert loaded == {"pilothouse", "pilothouse._pytest_plugin"}


def agent():
    from pilothouse import Agent

    return Agent("a")


@pytest.fixture
def shop(harness):
    return harness(agent(), ["Hi."])


@pytest.fixture
def anyio_backend():
    return "asyncio"


def test_sync(shop):
    assert shop.run("Go.").answer == "Hi."
    assert type(sys.modules["pilothouse.testing"].__loader__).__name__ == "SourceFileLoader"


class TestInAClass:
    @pytest.mark.parametrize("marker", [pytest.param(1, marks=pytest.mark.asyncio)])
    async def test_asyncio(self, async_harness, shop, marker):
        h = await async_harness(agent(), ["Hi."])
        assert (await h.run("Go.")).answer == shop.run("Go.").answer


@pytest.mark.anyio
async def test_anyio(async_harness):
    h = await async_harness(agent(), ["Hi."])
    assert (await h.run("Go.")).answer == "Hi."


def test_unused(shop):
    pass


@pytest.mark.asyncio
async def test_wrong(async_harness):
    h = await async_harness(agent(), ["Hi.", "Unused."])
    assert (await h.run("Go.")).answer == "Bye."
"""


@pytest.mark.slow
@pytest.mark.cold_start
def test_a_users_run(tmp_path):
    (tmp_path / "test_shop.py").write_text(TESTS)
    installed = {plugin.name for plugin in entry_points(group="pytest11")}
    others = [f"-pno:{name}" for name in installed - {"pilothouse", "asyncio", "anyio"}]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-Werror",
        "-oasyncio_default_fixture_loop_scope=function",
        *others,
    ]

    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True).stdout

    assert printed.splitlines()[-1].startswith("2 failed, 4 passed in"), printed
    assert "HarnessError: The test ended, and these were never used:" in printed
    assert "request: 'Go.'" in printed
    assert "  'Unused.'" not in printed
