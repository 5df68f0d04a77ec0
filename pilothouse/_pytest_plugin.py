"""The fixtures `harness` and `async_harness`. Every pytest run loads this, so it imports nothing else."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pilothouse.testing import AsyncHarness, Harness

__tracebackhide__ = True

_PACKAGES = {"pilothouse", *(f"pilothouse_{name}" for name in ("session", "runner", "judge", "tools"))}


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """pytest would rewrite the assertions of all that a plugin's distribution has, which takes seconds."""
    marked = getattr(getattr(pluginmanager, "rewrite_hook", None), "_must_rewrite", None)
    if isinstance(marked, set):
        marked -= _PACKAGES


@pytest.fixture
def harness(request: pytest.FixtureRequest) -> Iterator[Callable[..., Harness]]:
    """Starts a `pilothouse.testing.Harness` with the arguments given, and closes it as the test ends."""
    from pilothouse.testing import Harness

    with ExitStack() as stack:
        _run_test_within(request, stack)
        yield lambda *args, **kwargs: stack.enter_context(Harness(*args, **kwargs))


@pytest.fixture
def async_harness(request: pytest.FixtureRequest) -> Callable[..., Awaitable[AsyncHarness]]:
    """The same for an `AsyncHarness`, on the test's own event loop: `h = await async_harness(agent)`."""
    from pilothouse.testing import AsyncHarness

    if not inspect.iscoroutinefunction(request.node.obj):
        pytest.fail("async_harness is for an async test; in this one, use harness", pytrace=False)
    stack = AsyncExitStack()
    _run_test_within(request, stack)
    return lambda *args, **kwargs: stack.enter_async_context(AsyncHarness(*args, **kwargs))


def _run_test_within(request: pytest.FixtureRequest, stack: ExitStack | AsyncExitStack) -> None:
    """At teardown, an unused reply would be an error after a pass, and the test's loop may be gone."""
    test = request.node.obj

    def run(*args: Any, **kwargs: Any) -> object:
        assert isinstance(stack, ExitStack)
        with stack:
            return test(*args, **kwargs)

    async def run_async(*args: Any, **kwargs: Any) -> object:
        async with AsyncExitStack() as outer:
            if isinstance(stack, ExitStack):
                outer.enter_context(stack)
            else:
                await outer.enter_async_context(stack)
            return await test(*args, **kwargs)

    request.node.obj = functools.wraps(test)(run_async if inspect.iscoroutinefunction(test) else run)
    request.addfinalizer(lambda: setattr(request.node, "obj", test))
