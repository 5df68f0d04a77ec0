"""A hook or a provider that hangs fails its own turn, by name, and holds nothing else."""

import asyncio
import logging
import threading

import pytest

from pilothouse import Completion, Plugin, Provider, tool
from pilothouse.config import ModelConfig
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner import user_code
from pilothouse_runner.plugins import hooks
from pilothouse_runner.providers.attempt import provider_stream
from tests.support.model_server import call, say

pytestmark = pytest.mark.parametrize("store", ["sqlite"])

HOOKS = ("pre_step", "request", "llm_stream", "pre_execute", "execute", "post_execute", "turn_stopping")
LIMIT = 0.3


class Hanging(Plugin):
    """Hangs in one hook."""

    hook = ""


def _hanging(name):
    async def hook(self, *arguments):
        if name == self.hook:
            await asyncio.Event().wait()
        return await getattr(Plugin, name)(self, *arguments)

    async def stream(self, context, request, proceed):
        async for item in proceed():
            yield item
            if name == self.hook:
                await asyncio.Event().wait()

    return stream if name == "llm_stream" else hook


for _name in HOOKS:
    setattr(Hanging, _name, _hanging(_name))


async def start(rig, plugin, *tools):
    await rig.start(*tools, plugins=[plugin], agent={"hook_timeout": LIMIT})
    name = tools[0].name if tools else "list_files"
    rig.model.fallback = lambda request: (
        say("Done.") if request["messages"][-1]["role"] == "tool" else say(call(name, {}))
    )


async def failure_of(rig):
    turn = await rig.client.run("Go.")
    assert turn.failure.kind == ev.FAILURE_KIND_PLUGIN
    return turn.failure.message


async def test_each_hook_ends_by_name_and_its_turn_can_be_resumed(rig):
    await start(rig, plugin := Hanging())
    for hook in HOOKS:
        plugin.hook = hook
        turn = await rig.client.run("Go.")
        assert turn.failure.kind == ev.FAILURE_KIND_PLUGIN
        assert turn.failure.message.startswith(f"Hanging.{hook} ")
        assert turn.failure.message.endswith("0.3 s; fix it or raise hook_timeout, then resume")
        plugin.hook = ""
        await rig.client.resume(turn.session_id, turn.turn_id)
        assert (await rig.client.wait(turn.session_id, turn.turn_id)).answer == "Done."


async def test_the_time_of_what_a_hook_wraps_does_not_count(rig):
    @tool(read_only=True)
    async def slow() -> str:
        """Takes its time."""
        await asyncio.sleep(2 * LIMIT)
        return "ok"

    class SlowModel(Plugin):
        async def llm_stream(self, context, request, proceed):
            await asyncio.sleep(2 * LIMIT)
            async for item in proceed():
                yield item

    await start(rig, Hanging(), slow)
    patient = hooks.UserPlugin(SlowModel(), 60)
    rig.runner.service._resources.plugins["assistant"].append(patient)
    assert (await rig.client.run("Go.")).answer == "Done."


async def test_a_stream_that_adds_nothing_ends(rig):
    class Babbling(Plugin):
        async def llm_stream(self, context, request, proceed):
            while True:
                yield ev.AssistantChunk()

    await start(rig, Babbling())
    assert "Babbling.llm_stream added nothing to the answer for 0.3 s" in await failure_of(rig)


async def test_a_hook_that_ignores_its_cancellation_is_left_behind_and_runs_no_tool(rig, monkeypatch):
    monkeypatch.setattr(user_code, "_CLEAN_UP_SECONDS", 0.05)
    released, tried, ran = asyncio.Event(), asyncio.Event(), []

    @tool(read_only=True)
    async def watched() -> str:
        """Notes that it ran."""
        ran.append(True)
        return "ok"

    class Stubborn(Plugin):
        async def execute(self, context, call, proceed):
            while not released.is_set():
                try:
                    await released.wait()
                except asyncio.CancelledError:
                    continue
            try:
                return await proceed()
            finally:
                tried.set()

    await start(rig, Stubborn(), watched)
    try:
        assert "Stubborn.execute did not finish" in await failure_of(rig)
    finally:
        released.set()
    await tried.wait()
    assert not ran


async def test_plain_functions_hang_on_threads_of_which_there_are_only_so_many(rig, monkeypatch):
    monkeypatch.setattr(user_code, "_MAX_HUNG_THREADS", 2)
    released = threading.Event()

    class Plain(Plugin):
        def pre_step(self, context, inputs):
            released.wait()

    await start(rig, Plain())
    try:
        for _ in range(2):
            assert "Plain.pre_step did not finish" in await failure_of(rig)
        assert "2 calls of its plugin still hang" in await failure_of(rig)
    finally:
        released.set()
    for thread in threading.enumerate():
        if thread.name == "hook":
            thread.join()
    assert (await rig.client.run("Go.")).answer == "Done."


async def test_a_hook_that_blocks_the_event_loop_is_named_while_it_does(rig, monkeypatch):
    monkeypatch.setattr(user_code, "BLOCKED_SECONDS", 0.1)
    named, messages = threading.Event(), []

    def hear(record):
        messages.append(record.getMessage())
        named.set()

    class Blocking(Plugin):
        async def turn_stopping(self, context):
            named.wait(30)

    monkeypatch.setattr(logging.getLogger(user_code.__name__), "handle", hear)
    await start(rig, Blocking())
    assert (await rig.client.run("Go.")).answer == "Done."
    assert messages[0].startswith("Blocking.turn_stopping has blocked the event loop")
    assert __file__ in messages[0]


class NeverYields(Provider):
    async def stream(self, request):
        await asyncio.Event().wait()
        yield


class NeverRefreshes(Provider):
    async def refresh_server_limits(self):
        await asyncio.Event().wait()


class Steady(Provider):
    async def stream(self, request):
        for _ in range(10):
            await asyncio.sleep(LIMIT / 5)
            yield ev.AssistantChunk(text="a")
        yield Completion(ev.AssistantMessage(text="a" * 10))


async def test_a_provider_has_its_models_progress_timeout(rig):
    await rig.start(model={"progress_timeout": LIMIT})
    providers = rig.runner.service._resources.providers
    usual = providers["main"]
    for kind, method in ((NeverYields, "stream"), (NeverRefreshes, "refresh_server_limits")):
        providers["main"] = kind(usual.config)
        message = await failure_of(rig)
        assert message.startswith(f"{kind.__name__}.{method} ") and "raise progress_timeout" in message
    providers["main"] = usual
    *_, outcome = [item async for item in provider_stream(Steady(usual.config), None)]
    assert outcome.message.text == "a" * 10


async def test_what_a_users_provider_gives_at_once_shares_one_commit(store):
    class Instant(Provider):
        async def stream(self, request):
            yield ev.AssistantChunk(text="Hi.")
            yield Completion(ev.AssistantMessage(text="Hi."))

    # The journal commits as soon as the event loop gets a turn.
    order = []
    async for item in provider_stream(Instant(ModelConfig(model="instant")), None):
        order.append(type(item))
        asyncio.get_running_loop().call_soon(order.append, "commit")

    assert order == [ev.AssistantChunk, Completion]
