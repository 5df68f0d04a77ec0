"""AsyncClient for programs that have no event loop."""

import asyncio
import functools
import importlib.util
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Self, TypeVar

from pilothouse._common.tls import Tls
from pilothouse.client._async import DEFAULT_ADDRESS, AsyncClient
from pilothouse.client._connection import ApiKey

if TYPE_CHECKING:
    from pilothouse.config import Config
    from pilothouse.plugin import Plugin
    from pilothouse.provider import Provider
    from pilothouse.tools import Tool

P = ParamSpec("P")
T = TypeVar("T")

_THREAD_NAME = "pilothouse"
# `functools.cache` alone lets two threads that ask at once each start a loop.
_one_loop = threading.Lock()


@functools.cache
def _loop_of(process_id: int) -> asyncio.AbstractEventLoop:
    """One for all of a process's clients: gRPC's poller is shared, and loops would race for it."""
    # Embedded services run on it too. Only the full package has uvloop, which does not exist on Windows.
    library = importlib.import_module("uvloop") if importlib.util.find_spec("uvloop") else asyncio
    loop: asyncio.AbstractEventLoop = library.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    return loop


def _block_on(start: Callable[[], Awaitable[T]]) -> T:
    async def work() -> T:
        return await start()

    if threading.current_thread().name == _THREAD_NAME:
        raise RuntimeError(
            "Client would block the event loop that it runs on; "
            "in an async tool, plugin or provider, call it through asyncio.to_thread"
        )
    with _one_loop:
        loop = _loop_of(os.getpid())
    future = asyncio.run_coroutine_threadsafe(work(), loop)
    try:
        return future.result()
    finally:
        # After a Ctrl-C. It stops only the waiting.
        future.cancel()


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Awaitable[T]],
) -> "Callable[Concatenate[Client, P], T]":
    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _block_on(lambda: method(self._client, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[AsyncClient, P], AsyncGenerator[T, None]],
) -> "Callable[Concatenate[Client, P], Generator[T, None, None]]":
    @functools.wraps(method)
    def iterate(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        # The loop closes `items` when it is dropped.
        items = method(self._client, *args, **kwargs)
        while (item := _block_on(lambda: anext(items, None))) is not None:
            yield item

    return iterate


class Client:
    """Has the arguments and methods of `AsyncClient`, and blocks. Threads may share one."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        api_key: ApiKey | None = None,
        *,
        retry_for: float = 30,
        tls: Tls | bool | None = None,
        pack_calls: bool = True,
    ) -> None:
        async def connect() -> AsyncClient:
            return AsyncClient(address, api_key, retry_for=retry_for, tls=tls, pack_calls=pack_calls)

        self.address = address
        self._client = _block_on(connect)

    @classmethod
    @contextmanager
    def embedded(
        cls,
        config: "Config | Path | str | None" = None,
        *,
        database_url: str | None = None,
        data_dir: Path | str | None = None,
        workspace: Path | str | None = None,
        agents: Sequence[object] | Mapping[str, object] = (),
        tools: "Sequence[Tool]" = (),
        plugins: "Sequence[Plugin]" = (),
        providers: "Mapping[str, Provider] | None" = None,
    ) -> Iterator[Self]:
        """Runs all of Pilothouse on a background thread. Unfinished turns go on at the next start."""
        runtime = AsyncClient.embedded(
            config,
            database_url=database_url,
            data_dir=data_dir,
            workspace=workspace,
            agents=agents,
            tools=tools,
            plugins=plugins,
            providers=providers,
        )
        connected = _block_on(runtime.__aenter__)
        try:
            with cls(connected.address, connected._connection.api_key, tls=False) as client:
                yield client
        finally:
            _block_on(lambda: runtime.__aexit__(None, None, None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def serve_tools(
        self, tools: "Sequence[Tool]", *, max_calls: int = 32, name: str = "", grace: float = 20
    ) -> Iterator[None]:
        """Async tools run on the client's own event loop, not on yours."""
        worker = self._client.serve_tools(tools, max_calls=max_calls, name=name, grace=grace)
        _block_on(worker.__aenter__)
        try:
            yield
        finally:
            _block_on(lambda: worker.__aexit__(None, None, None))

    close = _blocking(AsyncClient.close)
    who_am_i = _blocking(AsyncClient.who_am_i)
    run = _blocking(AsyncClient.run)
    create_session = _blocking(AsyncClient.create_session)
    get_session = _blocking(AsyncClient.get_session)
    list_agents = _blocking(AsyncClient.list_agents)
    delete_session = _blocking(AsyncClient.delete_session)
    user_token = _blocking(AsyncClient.user_token)
    delete_user = _blocking(AsyncClient.delete_user)
    usage = _blocking(AsyncClient.usage)
    submit = _blocking(AsyncClient.submit)
    send = _blocking(AsyncClient.send)
    steer = _blocking(AsyncClient.steer)
    inject = _blocking(AsyncClient.inject)
    interrupt = _blocking(AsyncClient.interrupt)
    resume = _blocking(AsyncClient.resume)
    cancel = _blocking(AsyncClient.cancel)
    resume_all = _blocking(AsyncClient.resume_all)
    cancel_all = _blocking(AsyncClient.cancel_all)
    start = _blocking(AsyncClient.start)
    respond = _blocking(AsyncClient.respond)
    reconcile = _blocking(AsyncClient.reconcile)
    get_turn = _blocking(AsyncClient.get_turn)
    wait = _blocking(AsyncClient.wait)
    pending = _blocking(AsyncClient.pending)
    snapshot = _blocking(AsyncClient.snapshot)
    transcript = _blocking(AsyncClient.transcript)
    model_request = _blocking(AsyncClient.model_request)
    events = _blocking(AsyncClient.events)
    turn_events = _blocking(AsyncClient.turn_events)
    inputs = _blocking(AsyncClient.inputs)
    edit_input = _blocking(AsyncClient.edit_input)
    remove_input = _blocking(AsyncClient.remove_input)
    cancel_timer = _blocking(AsyncClient.cancel_timer)
    compact = _blocking(AsyncClient.compact)
    set_goal = _blocking(AsyncClient.set_goal)
    clear_goal = _blocking(AsyncClient.clear_goal)
    wait_for_goal = _blocking(AsyncClient.wait_for_goal)
    set_budget = _blocking(AsyncClient.set_budget)
    fork_session = _blocking(AsyncClient.fork_session)
    export_session = _blocking(AsyncClient.export_session)
    import_session = _blocking(AsyncClient.import_session)
    agent_tools = _blocking(AsyncClient.agent_tools)
    redeliver = _blocking(AsyncClient.redeliver)
    create_schedule = _blocking(AsyncClient.create_schedule)
    get_schedule = _blocking(AsyncClient.get_schedule)
    update_schedule = _blocking(AsyncClient.update_schedule)
    pause_schedule = _blocking(AsyncClient.pause_schedule)
    resume_schedule = _blocking(AsyncClient.resume_schedule)
    run_schedule = _blocking(AsyncClient.run_schedule)
    delete_schedule = _blocking(AsyncClient.delete_schedule)
    add_note = _blocking(AsyncClient.add_note)
    correct_note = _blocking(AsyncClient.correct_note)
    delete_note = _blocking(AsyncClient.delete_note)
    search_notes = _blocking(AsyncClient.search_notes)
    decide = _blocking(AsyncClient.decide)
    decide_raw = _blocking(AsyncClient.decide_raw)
    load_judge = _blocking(AsyncClient.load_judge)
    teach = _blocking(AsyncClient.teach)
    learn = _blocking(AsyncClient.learn)
    evaluate = _blocking(AsyncClient.evaluate)
    heads = _blocking(AsyncClient.heads)
    promote = _blocking(AsyncClient.promote)
    rollback = _blocking(AsyncClient.rollback)
    feedback = _blocking(AsyncClient.feedback)
    report = _blocking(AsyncClient.report)
    reliability = _blocking(AsyncClient.reliability)
    list_decisions = _iterating(AsyncClient.list_decisions)
    sample = _blocking(AsyncClient.sample)
    teach_agent = _blocking(AsyncClient.teach_agent)
    agent_versions = _blocking(AsyncClient.agent_versions)
    set_share = _blocking(AsyncClient.set_share)
    rollback_agent = _blocking(AsyncClient.rollback_agent)
    learn_agent = _blocking(AsyncClient.learn_agent)
    report_agent = _blocking(AsyncClient.report_agent)
    sample_decisions = _blocking(AsyncClient.sample_decisions)
    compare_versions = _blocking(AsyncClient.compare_versions)
    list_sessions = _iterating(AsyncClient.list_sessions)
    list_waiting = _iterating(AsyncClient.list_waiting)
    list_timers = _iterating(AsyncClient.list_timers)
    list_children = _iterating(AsyncClient.list_children)
    list_deliveries = _iterating(AsyncClient.list_deliveries)
    list_schedules = _iterating(AsyncClient.list_schedules)
    list_notes = _iterating(AsyncClient.list_notes)
    note_versions = _iterating(AsyncClient.note_versions)
    watch = _iterating(AsyncClient.watch)
    follow = _iterating(AsyncClient.follow)
