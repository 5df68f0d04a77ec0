"""One run, from an empty database to its records."""

import asyncio
import base64
import json
import random
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from chaos.checker.queries import logged, triggered
from chaos.clients import Api, StreamReader, Viewer
from chaos.cluster import ROOT, Cluster
from chaos.faults import FaultContext, FaultScheduler
from chaos.processes import Stalled, eventually
from chaos.provider import Provider
from chaos.records import PATIENT, REMOTE_TOOLS, TENANTS, Effect, FencedWrite, Records
from chaos.scenario import Script, Settings, write_scripts
from chaos.servers import share_the_pooler
from chaos.timed import TimedLoad
from chaos.users import Load
from pilothouse.v1 import session_pb2 as pb
from pilothouse.v1.events_pb2 import EventBatch

_FINAL_READS = 3
# An end user who has no session.
_OTHER_USER = "passer-by"


async def run(settings: Settings, folder: Path) -> Records:
    records = Records()
    scripts = write_scripts(settings.seed, settings.turns)
    told: dict[str, Script] = {}
    # The first fails briefly and often, the second has the outage, and the third never fails.
    providers = {name: Provider(told, records) for name in ("flaky", PATIENT, "steady")}
    draw = random.Random(f"clients {settings.seed}")
    async with AsyncExitStack() as stack:
        model_urls = {}
        for name, provider in providers.items():
            model_server = await provider.listen()
            stack.callback(model_server.close)
            model_urls[name] = f"http://127.0.0.1:{model_server.sockets[0].getsockname()[1]}/v1"
        cluster = Cluster(settings, folder, model_urls)
        await cluster.start(stack)
        await cluster.start_workers(stack)
        addresses = [link.address for link in cluster.links["session"]]
        apis = [Api(addresses, tenant, await cluster.create_key(tenant), records, draw) for tenant in TENANTS]
        tokens = {
            api.tenant: Api(
                addresses, api.tenant, await api.user_token(_OTHER_USER), records, draw, _OTHER_USER
            )
            for api in apis
        }
        admins = [Api(addresses, name, cluster.admin_keys[name], records, draw) for name in TENANTS]
        for api in (*apis, *admins, *tokens.values()):
            stack.push_async_callback(api.close)
        stream = StreamReader(f"nats://{cluster.links['bus'][0].address}", records)
        load = Load(settings, scripts, told, apis, tokens, cluster.outside, records)
        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(stream.follow_forever()), tasks.create_task(_watch_over(cluster))]
            if settings.pooler:
                background.append(tasks.create_task(share_the_pooler(cluster.database_url, records)))
            users = tasks.create_task(load.run())
            timed = TimedLoad(load, admins)
            timers = tasks.create_task(timed.run())
            await FaultScheduler(FaultContext(settings, cluster, providers, load, records, draw)).run()
            timed.stop()
            # Users give a stuck turn up, but they repeat a request for ever.
            if not await eventually(lambda: users.done() and timers.done(), 4 * settings.patience):
                raise Stalled("the users did not finish after the last fault had healed")
            # A cancel reaches children after its receipt. One that it never reaches is the checker's to find.
            await eventually(partial(_unattended_turns_have_ended, apis, records), settings.patience)
            # A cancelled body may report after its turn has ended, and so after its log was read.
            for _ in range(_FINAL_READS):
                await _read_logs(apis, records)
                await _let_readers_catch_up(load.viewers, stream, records, settings.patience)
                if not _a_reader_is_ahead(load.viewers, stream, records):
                    break
            for task in background:
                task.cancel()
    records.effects = [Effect(**row) for row in cluster.outside.effects.rows()]
    records.offers = {
        (row["run_id"], row["call_id"]): row["ms"] for row in cluster.outside.offers.rows()[::-1]
    }
    records.fenced = {FencedWrite(**row) for row in cluster.outside.fenced.rows()}
    for row in cluster.outside.sprung.rows():
        if row["point"].startswith(REMOTE_TOOLS):
            records.trapped[signal.Signals(row["signal"]).name, row["point"]].add(row["id"])
    records.crashes.update(row["call_id"] for row in cluster.outside.crashes.rows())
    await _rebuild_requests(records)
    return records


async def _rebuild_requests(records: Records) -> None:
    """In a process of its own, since it takes the product's fold."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "chaos.inside.rebuilding", cwd=ROOT, stdin=pipe, stdout=pipe
    )
    logs = (base64.b64encode(EventBatch(events=log).SerializeToString()) for log in records.logs.values())
    output, _ = await process.communicate(b"\n".join(logs))
    if process.returncode:
        records.incidents.append("a log could not be folded into model requests")
    for request, answered in map(json.loads, output.splitlines()):
        records.rebuilt[request] += 1
        records.answered[request] += answered


async def _watch_over(cluster: Cluster) -> None:
    while True:
        await asyncio.sleep(0.2)
        for process in cluster.all_processes:
            if not process.lock.locked() and process.exit_code is not None:
                raise Stalled(f"{process.name} ended by itself with {process.exit_code}; see {process.log}")


async def _let_readers_catch_up(
    viewers: Mapping[str, Viewer], stream: StreamReader, records: Records, patience: float
) -> None:
    """A viewer that left before its session's last event comes back with its cursor."""
    ends = {session_id: len(log) for session_id, log in records.logs.items()}
    behind = {viewer: ends[name] for name, viewer in viewers.items() if viewer.seq < ends.get(name, 0)}
    async with asyncio.TaskGroup() as tasks:
        following = [tasks.create_task(viewer.follow_forever()) for viewer in behind]
        await eventually(
            lambda: (
                all(viewer.seq >= end for viewer, end in behind.items())
                and all(stream.reached[session_id] >= end for session_id, end in ends.items())
            ),
            patience,
        )
        for task in following:
            task.cancel()


def _a_reader_is_ahead(viewers: Mapping[str, Viewer], stream: StreamReader, records: Records) -> bool:
    return any(
        seq > len(records.logs.get(session_id, ()))
        for session_id, seq in [*stream.reached.items(), *((name, v.seq) for name, v in viewers.items())]
    )


async def _unattended_turns_have_ended(apis: Sequence[Api], records: Records) -> bool:
    """Those of children and of schedules."""
    await _read_logs(apis, records)
    started = {event.child_start.session_id for event in logged(records, "child_start")}
    fired, ends = {event.turn_id for event in triggered(records)}, list(logged(records, "turn_end"))
    return started <= {event.session_id for event in ends} and fired <= {event.turn_id for event in ends}


async def _read_logs(apis: Sequence[Api], records: Records) -> None:
    for api in apis:
        await _read_tenant(api, records)


async def _read_tenant(api: Api, records: Records) -> None:
    # Each session is asked for its children, so that one which its parent's log lacks is found too.
    parents = [""]
    for parent in parents:
        listing = pb.ListSessionsRequest(page_size=200, parent_session_id=parent)
        while True:
            page = await api.read(listing)
            records.sessions |= {session.session_id: session for session in page.sessions}
            parents += [session.session_id for session in page.sessions]
            if not page.next_page_token:
                break
            listing.page_token = page.next_page_token
    for session_id in parents[1:]:
        records.listed_for[session_id].add(api.tenant)
        log = records.logs[session_id] = []
        reading = pb.ReadEventsRequest(session_id=session_id)
        while True:
            page = await api.read(reading)
            log.extend(page.events)
            if not page.events or log[-1].seq >= page.last_seq:
                break
            reading.after_seq = log[-1].seq
