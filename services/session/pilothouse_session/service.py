"""Puts the session service together."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

import grpc

from pilothouse._common.tasks import Tasks
from pilothouse._server.database import Database
from pilothouse._server.replicas import Replicas
from pilothouse.config import Config
from pilothouse.v1.inventory_pb2_grpc import add_InventoryServiceServicer_to_server
from pilothouse.v1.notes_pb2_grpc import (
    add_MemoryServiceServicer_to_server,
    add_NoteServiceServicer_to_server,
)
from pilothouse.v1.remote_tools_pb2_grpc import add_RemoteToolServiceServicer_to_server
from pilothouse.v1.replays_pb2_grpc import add_ReplayServiceServicer_to_server
from pilothouse.v1.schedules_pb2_grpc import add_ScheduleServiceServicer_to_server
from pilothouse.v1.session_pb2_grpc import add_SessionServiceServicer_to_server
from pilothouse.v1.tool_relay_pb2_grpc import add_ToolRelayServiceServicer_to_server
from pilothouse.v1.webhooks_pb2_grpc import add_WebhookServiceServicer_to_server
from pilothouse.v1.worker_pb2_grpc import add_WorkerServiceServicer_to_server
from pilothouse_session.api.approvals import CheckingForwarder
from pilothouse_session.api.catalog import Catalog
from pilothouse_session.api.inventory import InventoryApi
from pilothouse_session.api.notes import MemoryApi, NoteApi
from pilothouse_session.api.public import PublicApi
from pilothouse_session.api.remote_tools import RemoteToolsApi
from pilothouse_session.api.replays import ReplayApi
from pilothouse_session.api.schedules import ScheduleApi
from pilothouse_session.api.tools_client import ToolsClient
from pilothouse_session.api.webhooks import WebhookApi
from pilothouse_session.api.worker import WorkerApi, WorkerPool
from pilothouse_session.delivery.children import ChildRelay
from pilothouse_session.delivery.local_relay import LocalRelay, Subscriber
from pilothouse_session.delivery.peers import Peers
from pilothouse_session.delivery.webhooks import Webhooks
from pilothouse_session.jobs.fair_share import FairShare
from pilothouse_session.jobs.indexer import Indexer
from pilothouse_session.jobs.note_search import NoteSearch
from pilothouse_session.jobs.pacer import Pacer
from pilothouse_session.jobs.retention import Deleter, Eraser, erase_functions
from pilothouse_session.jobs.schedules import Schedules
from pilothouse_session.jobs.sweeper import Sweeper
from pilothouse_session.store import MIGRATIONS
from pilothouse_session.store.committer import Commit, Committer
from pilothouse_session.store.reader import Reader, Subscriptions
from pilothouse_session.telemetry import SessionObserver
from pilothouse_session.transfer.copier import Copier
from pilothouse_session.transfer.restore_detection import RestoreDetector, RestoreMonitor


class SessionService:
    def __init__(
        self,
        config: Config,
        database: str | Path | Database,
        nats_url: str | None,
        *,
        reclaim: bool,
        service_key: str,
        subscriber: Subscriber | None = None,
        shared: bool = False,
        runs_jobs: bool = True,
        is_scratch: bool = False,
        fires_schedules: bool = True,
    ) -> None:
        """`reclaim` says that no runner or tools process can have outlived the last one to use this data.

        `service_key` is what the judge and tools get when they are asked to erase.
        `subscriber` gets every committed event, in a process with no JetStream.
        `shared` says that other processes, each with its own runner and tools, use this PostgreSQL store.
        Without `runs_jobs` it only answers requests, and leaves all that follows from them to those others.
        A short-lived command has no `fires_schedules`, since it would not run their turns.
        `is_scratch` says that all its data goes when it stops, so that indexing and erasing would be wasted.
        Its timers never fire, since a replay submits their turns from the record.
        """
        self._runs_jobs = runs_jobs
        self._is_scratch = is_scratch
        self._reclaim = reclaim
        self._database = database if isinstance(database, Database) else Database(database)
        self.observer = SessionObserver(config, self._database, lambda: self._workers.free_slots)
        self._detector = RestoreDetector(self._database)
        self._bus, self._relay, self._stream = None, None, None
        if nats_url:
            # They bring in the NATS client, which an embedded process does not need.
            from pilothouse_session.delivery.relay import Bus, Relay
            from pilothouse_session.transfer.stream_positions import StreamPositions

            self._bus = Bus(nats_url, self._on_hint, config)
            self._relay = Relay(self._database, self._bus, lambda: self._eraser.wake())
            self._stream = StreamPositions(self._database, self._bus)
            self._detector.seq_sources["the event stream"] = self._stream.last_seqs
        self._local_relay = LocalRelay(self._database, subscriber) if subscriber else None
        outbox = bool(nats_url or subscriber or shared)
        self._eraser: Eraser = Eraser(
            self._database, {} if is_scratch else erase_functions(config.cluster, service_key, self._relay)
        )
        self._subscriptions = Subscriptions()
        fair_share = FairShare(multi_tenant=config.access.multi_tenant, cap=config.limits.running_turns)
        self._workers = WorkerPool(config.runtime.lease, fair_share, lambda: self._sweeper.runner_has_room())
        self._webhooks = Webhooks(self._database, config, self._detector.check)
        self._committer = Committer(
            self._database,
            config,
            outbox=outbox,
            choose_runner=self._workers.choose_runner,
            on_commit=self._on_commit,
            observer=self.observer,
            webhooks=self._webhooks,
            detector=self._detector,
        )
        self._detector.seq_sources["this replica"] = self._committer.cached_seqs
        self._restore_monitor = RestoreMonitor(
            self._database, self._detector, self._committer, self._subscriptions
        )
        self._catalog = Catalog(self._database, config, self._committer)
        firings = self.observer.counter("schedule_firings", "Due times and runs of schedules.", "outcome")
        self._schedules = Schedules(
            self._database,
            config,
            self._committer,
            self._catalog,
            self._detector.check,
            firings,
            fires=fires_schedules and not is_scratch,
        )
        self._schedule_api = ScheduleApi(self._database, config, self._schedules)
        reader = Reader(self._database, self._subscriptions, self._committer)
        self._indexer = Indexer(self._database)
        self._child_relay: ChildRelay = ChildRelay(
            self._committer, reader, lambda child: self._deleter.discard(child)
        )
        self._sweeper: Sweeper = Sweeper(
            self._database,
            config,
            self._committer,
            self._workers,
            fair_share,
            self._subscriptions,
            self._child_relay,
            self._schedules,
            fires_timers=not is_scratch,
        )
        self._deleter: Deleter = Deleter(
            self._database,
            config.retention,
            self._committer,
            self._subscriptions,
            self._eraser,
            self._child_relay,
        )
        copier = Copier(
            self._database, config, reader, outbox=outbox, on_commit=self._on_commit, detector=self._detector
        )
        tools = ToolsClient(config, service_key)
        forwarder = CheckingForwarder(self._database, self._committer, self._child_relay, reader, tools)
        self._public_api = PublicApi(
            self._catalog, self._committer, reader, self._indexer, self._deleter, copier, config, forwarder
        )
        self._pacer = Pacer(
            self._database, self._committer, config.runtime.lease, lambda: self._workers.only_session
        )
        self._worker_api = WorkerApi(self._workers, self._committer, reader, self._pacer)
        self._webhook_api = WebhookApi(self._database, config.webhooks, self._webhooks.wake)
        self._remote_tools = RemoteToolsApi(
            config, self._database, self._committer, lambda: self._workers.free_slots
        )
        self._inventory_api = InventoryApi(config, tools, self._remote_tools.connected_workers)
        self._note_search = NoteSearch(self._database, Replicas(config.cluster.judge, service_key))
        self._memory_api = MemoryApi(self._database, self._note_search, reader)
        self._peers: Peers | None = None
        if shared:
            self._peers = Peers(
                self._database,
                self._committer,
                self._subscriptions,
                on_hint=self._on_hint,
                tell_workers=self._workers.on_commit,
                on_waiting_turn=self._sweeper.runner_has_room,
            )
        self._tasks = Tasks()
        self._started = False

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_SessionServiceServicer_to_server(self._public_api, server)
        add_WorkerServiceServicer_to_server(self._worker_api, server)
        add_WebhookServiceServicer_to_server(self._webhook_api, server)
        add_ScheduleServiceServicer_to_server(self._schedule_api, server)
        add_ReplayServiceServicer_to_server(ReplayApi(self._database), server)
        add_NoteServiceServicer_to_server(NoteApi(self._database, self._note_search), server)
        add_MemoryServiceServicer_to_server(self._memory_api, server)
        add_InventoryServiceServicer_to_server(self._inventory_api, server)
        add_RemoteToolServiceServicer_to_server(self._remote_tools, server)
        add_ToolRelayServiceServicer_to_server(self._remote_tools, server)
        return [
            "pilothouse.v1.SessionService",
            "pilothouse.v1.WebhookService",
            "pilothouse.v1.ScheduleService",
            "pilothouse.v1.ReplayService",
            "pilothouse.v1.NoteService",
            "pilothouse.v1.MemoryService",
            "pilothouse.v1.InventoryService",
            "pilothouse.v1.RemoteToolService",
            "pilothouse.v1.WorkerService",
            "pilothouse.v1.ToolRelayService",
        ]

    async def start(self) -> None:
        while not await self._database.migrate(MIGRATIONS):
            await asyncio.sleep(0.5)
        if self._bus and self._stream:
            self._tasks.spawn(self._bus.connect_forever())
            self._tasks.spawn(self._stream.ask_again_forever(self._detector))
        await self._restore_monitor.start()
        self._tasks.spawn(self._restore_monitor.check_forever())
        if self._peers:
            self._peers.start()
        if self._runs_jobs:
            await self._start_jobs()
        self._started = self.observer.may_read = True

    async def _start_jobs(self) -> None:
        if self._reclaim:
            await self._sweeper.reclaim()
        if self._local_relay:
            await self._local_relay.settle()
            self._tasks.spawn(self._local_relay.settle_forever())
            if self._peers:
                self._tasks.spawn(self._local_relay.adopt_forever())
        await self._remote_tools.start()
        self._tasks.spawn(self._sweeper.sweep_forever())
        self._tasks.spawn(self._sweeper.dispatch_forever())
        self._tasks.spawn(self._pacer.sweep_forever())
        self._tasks.spawn(self._deleter.expire_forever())
        if not self._is_scratch:
            self._tasks.spawn(self._indexer.index_forever())
            self._tasks.spawn(self._catalog.search_indexer.index_forever())
            self._tasks.spawn(self._note_search.embed_forever())
        self._tasks.spawn(self._webhooks.deliver_forever())
        for part in self._eraser.parts:
            self._tasks.spawn(self._eraser.erase_forever(part))
        if self._bus and self._relay:
            self._tasks.spawn(self._bus.announce_forever())
            self._tasks.spawn(self._relay.relay_forever())

    @property
    def ready(self) -> bool:
        return self._started and self._database.reachable

    @property
    def has_runner(self) -> bool:
        return self._workers.free_slots > 0

    def on_default_agent(self, listener: Callable[[], None]) -> None:
        """It is called when a session is created for a caller that named no agent."""
        self._catalog.on_default_agent = listener

    def run_only(self, session_id: str | None) -> None:
        """For a process that serves one session's family and then exits. Other turns stay as they are."""
        self._workers.only_session = session_id

    async def sweep(self) -> None:
        """Acts on all that is due, without waiting for the next poll. For a test that has moved the clock."""
        await self._sweeper.sweep_deadlines()
        await self._schedules.sweep_and_wait()
        await self._pacer.sweep()

    async def delete_idle(self, tenant: str, session_ids: Sequence[str]) -> None:
        """For a replay, which is done with these sessions of its own."""
        await self._deleter.delete_idle(tenant, session_ids)

    async def stop(self) -> None:
        was_started, self._started = self._started, False
        await self._schedules.close()
        await self._child_relay.finish()
        await self._remote_tools.close()
        await self._pacer.close()
        await self._committer.close()
        self._subscriptions.close()
        await self._worker_api.close()
        await self._tasks.cancel()
        await self._note_search.close()
        await self._child_relay.close()
        if self._peers:
            await self._peers.finish()
        await self._restore_monitor.finish()
        await self._eraser.finish()
        await self._webhooks.finish()
        if self._local_relay and was_started:
            await self._local_relay.settle()
        if self._bus and self._relay:
            await self._relay.finish()
            await self._bus.close()
        await self._database.close()

    def _on_commit(self, commit: Commit) -> None:
        if self._peers:
            self._peers.on_commit(commit)
        self._workers.on_commit(commit)
        self._pacer.on_commit(commit)
        self._sweeper.on_commit(commit)
        self._remote_tools.workers.on_commit(commit)
        self._child_relay.deliver_soon(commit.state)
        if commit.state.seq > commit.before.seq:
            self._subscriptions.publish(commit)
            self._indexer.on_commit(commit)
            self._catalog.search_indexer.on_commit(commit)
            if self._local_relay:
                self._local_relay.on_commit(commit)
            if self._bus and self._relay:
                self._bus.announce(commit.state.session_id, commit.state.seq)
                self._relay.on_commit(commit)

    def _on_hint(self, session_id: str, seq: int) -> None:
        cached = self._committer.cached(session_id)
        if cached and cached.seq < seq:
            self._committer.forget(session_id)
        self._subscriptions.hint(session_id, seq)
        if self._peers:
            self._peers.on_hint(session_id, seq)
        if self._relay:
            self._relay.wake()
