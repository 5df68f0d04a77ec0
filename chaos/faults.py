"""The kinds of fault, and when each strikes.

A fault is a context manager that strikes on entry, and on exit lasts a while and heals.
"""

import asyncio
import dataclasses
import itertools
import json
import random
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from chaos.checker.containment import MOST_CRASHES
from chaos.cluster import SERVICES, Cluster, is_ready
from chaos.outside import CRASH_EXIT_CODE
from chaos.processes import Process, eventually
from chaos.provider import Failing, Provider
from chaos.records import CRASHING_TOOL, FRAGILE, PATIENT, TYPED, Fault, Outage, Records, now_ms
from chaos.scenario import Script, Settings, calm_script, write_scripts
from chaos.users import Load
from pilothouse.v1.session_pb2 import ReadEventsRequest

_BYSTANDERS = 8
_BYSTANDER_SECONDS = 1.5
_TRAP_TURN_SECONDS = 0.1
# The turns that meet the outage: one for each ten of the load, and at least this many.
_LEAST_PATIENT_TURNS = 24
# Keeps the labels of one fault's turns apart from another's.
_numbers = itertools.count()

# The processes that run the product.
_OURS = (*SERVICES, "worker")
_FAULTS_AT_ONCE = 3
# These take long, so they come only in the first round.
_ONCE = ("provider-outage", "bad-schemas")


@dataclass(frozen=True)
class FaultContext:
    settings: Settings
    cluster: Cluster
    providers: Mapping[str, Provider]
    load: Load
    records: Records
    # This fault's own.
    draw: random.Random


@dataclass(frozen=True)
class Plan:
    """A fault with its target chosen."""

    # Nothing else strikes these until it has healed.
    locks: list[asyncio.Lock]
    # Gives the name of what it struck, or None if a trap did not spring.
    strike: AbstractAsyncContextManager[str | None]
    # A trap is set before its share of the load, and not in the middle of it.
    is_trap: bool = False


def _restart(name: str, signal_number: signal.Signals, context: FaultContext) -> Plan:
    process = context.draw.choice(context.cluster.processes[name])

    @asynccontextmanager
    async def strike() -> AsyncIterator[str]:
        process.send(signal_number)
        yield process.name
        code = await process.exited()
        if name in _OURS and code != (0 if signal_number == signal.SIGTERM else -signal_number):
            context.records.incidents.append(f"{process.name} ended with {code} on {signal_number.name}")
        await asyncio.sleep(context.draw.uniform(0, context.settings.lease))
        await process.start()

    return Plan([process.lock], strike())


def _pause(name: str, context: FaultContext) -> Plan:
    process = context.draw.choice(context.cluster.processes[name])

    @asynccontextmanager
    async def strike() -> AsyncIterator[str]:
        process.send(signal.SIGSTOP)
        yield process.name
        await asyncio.sleep(context.settings.lease * context.draw.uniform(1.5, 2.5))
        process.send(signal.SIGCONT)

    return Plan([process.lock], strike())


def _cut(name: str, context: FaultContext) -> Plan:
    index, link = context.draw.choice(list(enumerate(context.cluster.links[name])))

    @asynccontextmanager
    async def strike() -> AsyncIterator[str]:
        link.hold_replies()
        yield f"link {index + 1} to {name}"
        await asyncio.sleep(context.draw.uniform(0.2, 1))
        link.cut()
        await asyncio.sleep(context.settings.lease * context.draw.uniform(0.1, 1.5))
        link.mend()

    return Plan([link.lock], strike())


def _fail_provider(failing: Failing, context: FaultContext) -> Plan:
    provider = context.providers["flaky"]

    @asynccontextmanager
    async def strike() -> AsyncIterator[str]:
        before, provider.failing = provider.failures, failing
        yield "provider"
        await eventually(lambda: provider.failures > before, 5 * context.settings.lease)
        await asyncio.sleep(context.draw.uniform(0.2, 1.5))
        provider.failing = None

    return Plan([provider.lock], strike())


def _trap(name: str, point: str, signal_number: signal.Signals, context: FaultContext) -> Plan:
    """The replica that next reaches the point signals itself there. Its twin is kept well, to take over."""
    replicas, outside = context.cluster.processes[name], context.cluster.outside

    @asynccontextmanager
    async def strike() -> AsyncIterator[str | None]:
        before = len(outside.sprung.rows())

        def sprung() -> list[dict[str, Any]]:
            return [row for row in outside.sprung.rows()[before:] if row["point"] == point]

        outside.arm(point, signal_number)
        # The load's turns may all be for agents that never reach the point, as a workflow asks no model.
        own_turn = None
        if not await eventually(sprung, context.settings.lease):
            script = calm_script(f"trap{next(_numbers)}", _TRAP_TURN_SECONDS)
            own_turn = asyncio.create_task(context.load.take_turn("", script))
        if not await eventually(sprung, context.settings.patience) and outside.take_trap(point):
            yield None
        else:
            async with caught_in(sprung) as name:
                yield name
        if own_turn:
            await own_turn

    @asynccontextmanager
    async def caught_in(sprung: Callable[[], list[dict[str, Any]]]) -> AsyncIterator[str]:
        await eventually(sprung, context.settings.patience)
        [caught] = sprung()
        [process] = [replica for replica in replicas if replica.pid == int(caught["pid"])]
        yield process.name
        if signal_number == signal.SIGKILL:
            await process.exited()
            await process.start()
        else:
            await _wake_once_replaced(context, process, caught)

    return Plan([replica.lock for replica in replicas], strike(), is_trap=True)


async def _wake_once_replaced(context: FaultContext, process: Process, caught: dict[str, Any]) -> None:
    """The id in `caught` is that of the run or the call that the process was paused with."""
    session_id, held_id, point, outside = (
        caught["session_id"],
        caught["id"],
        caught["point"],
        context.cluster.outside,
    )

    # A paused body wakes once its call is lost, or only after a person has said what it did.
    awaited = context.draw.choice(["tool_lost", "tool_reconciled"])
    if point.endswith("check"):
        # It has not claimed the call, so another worker runs that.
        awaited = "tool_result"

    async def is_replaced() -> bool:
        events = (await context.load.owners[session_id].read(ReadEventsRequest(session_id=session_id))).events
        runs = [event.run_id for event in events if event.HasField("run_start")]
        return held_id in runs[:-1] or any(getattr(event, awaited).call_id == held_id for event in events)

    def has_written() -> bool:
        return (session_id, caught["epoch"]) in (
            (row["session_id"], row["epoch"]) for row in outside.late.rows()
        )

    await eventually(is_replaced, context.settings.patience)
    await asyncio.sleep(context.draw.uniform(0, 1))
    process.send(signal.SIGCONT)
    # Its successor waits meanwhile, so that nothing but the fence is in the way of what it sends.
    if "epoch" in caught:
        # Another fault may lose the write.
        await eventually(has_written, 5 * context.settings.lease)
    await asyncio.sleep(context.settings.lease)
    outside.hold(session_id).unlink(missing_ok=True)


OF_INFRASTRUCTURE: dict[str, Callable[[FaultContext], Plan]] = {
    **{f"kill-{name}": partial(_restart, name, signal.SIGKILL) for name in (*_OURS, "bus", "pooler")},
    **{f"drain-{name}": partial(_restart, name, signal.SIGTERM) for name in _OURS},
    **{f"pause-{name}": partial(_pause, name) for name in _OURS},
    **{f"cut-{name}": partial(_cut, name) for name in ("session", "tools", "judge", "database", "bus")},
    "pause-runner-with-call": partial(_trap, "runner", "call", signal.SIGSTOP),
    "pause-runner-in-answer": partial(_trap, "runner", "answer", signal.SIGSTOP),
    **{
        f"{verb}-{name}-{point}": partial(_trap, name, f"{tool}-{point}", signal_number)
        for verb, signal_number in (("kill", signal.SIGKILL), ("pause", signal.SIGSTOP))
        for name, tool in (("tools", "charge"), ("worker", "ship"))
        for point in ("before-effect", "after-effect")
    },
    "pause-worker-in-check": partial(_trap, "worker", "ship-check", signal.SIGSTOP),
    # PostgreSQL's fast and immediate shutdowns. After the second it recovers from its write-ahead log.
    "restart-database": partial(_restart, "database", signal.SIGINT),
    "crash-database": partial(_restart, "database", signal.SIGQUIT),
    "restart-bus": partial(_restart, "bus", signal.SIGINT),
    "restart-pooler": partial(_restart, "pooler", signal.SIGINT),
    "provider-500": partial(_fail_provider, "500"),
    "provider-429": partial(_fail_provider, "429"),
    "provider-truncated": partial(_fail_provider, "truncated"),
}


# Faults that bring turns of their own: a crashing tool, bad schemas and a provider's outage.


def _crashing_tool(context: FaultContext) -> Plan:
    """The tool is called while other sessions' reads are under way on both replicas."""
    replicas, load, name = context.cluster.processes["tools"], context.load, f"crash{next(_numbers)}"
    crashes = context.cluster.outside.crashes

    async def be_the_culprit() -> None:
        before = len(crashes.rows())
        async with load.conversation(FRAGILE) as conversation:
            turn_id = await conversation.submit(Script(name, [[CRASHING_TOOL]], _BYSTANDER_SECONDS))

            async def is_over() -> bool:
                return len(crashes.rows()) - before > MOST_CRASHES or await conversation.has_stopped(turn_id)

            await eventually(is_over, 2 * context.settings.patience)
            await conversation.cancel(turn_id)

    @asynccontextmanager
    async def strike() -> AsyncIterator[str]:
        yield "tools"
        stopping = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for replica in replicas:
                tasks.create_task(_restart_after_crashes(context, replica, stopping))
            scripts = [
                Script(f"{name}by{number}", [["lookup"], ["upsert"], ["lookup"]], _BYSTANDER_SECONDS)
                for number in range(_BYSTANDERS)
            ]
            bystanders = [tasks.create_task(load.take_turn(FRAGILE, script)) for script in scripts]
            await asyncio.sleep(_BYSTANDER_SECONDS / 2)
            await be_the_culprit()
            await asyncio.wait(bystanders)
            stopping.set()

    return Plan([replica.lock for replica in replicas], strike())


async def _restart_after_crashes(context: FaultContext, process: Process, stopping: asyncio.Event) -> None:
    """As a supervisor would."""
    while not stopping.is_set() or process.exit_code is not None:
        if process.exit_code is None:
            await asyncio.sleep(0.1)
            continue
        if process.exit_code != CRASH_EXIT_CODE:
            context.records.incidents.append(f"{process.name} ended with {process.exit_code}")
        await process.start(may_end_with=CRASH_EXIT_CODE)


def bad_schemas(prefix: str) -> list[Script]:
    """No answer here fits its schema, so each turn must be refused or fail."""

    def typed(name: str, schema: object, answer: object = None) -> Script:
        written = json.dumps(schema, separators=(",", ":")).encode()
        return Script(f"{prefix}{name}", [], 0, answer_schema=written, answer=json.dumps(answer))

    # Only the last object repeats another, so comparing pairs finds it last.
    objects = [{"id": number} for number in (*range(4999), 4998)]
    # Each level doubles the work.
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    branching = {"$defs": {**levels, "40": {"required": ["b"]}}, "$ref": "#/$defs/0"}
    # Thousands of mistakes each, and no two alike, so that no cache answers for another.
    invalid = [{"anyOf": [{"type": f"{prefix}{n}"}] * 2500} for n in range(6)]
    return [
        typed("unique", {"type": "array", "uniqueItems": True}, objects),
        typed("branching", branching, {"a": 1}),
        typed("unevaluated", {**branching, "unevaluatedProperties": False}, {"a": 1}),
        *(typed(f"invalid{number}", schema) for number, schema in enumerate(invalid)),
    ]


def _bad_schemas(context: FaultContext) -> Plan:
    """No service is struck meanwhile, so that one which is slow to answer can only be held by a schema."""
    load, ports, name = context.load, context.cluster.service_ports, f"bad{next(_numbers)}"
    over = asyncio.Event()

    async def submit(script: Script) -> None:
        async with load.conversation(TYPED) as conversation:
            if turn_id := await conversation.submit(script):
                await eventually(lambda: conversation.has_stopped(turn_id), 2 * context.settings.patience)
                await conversation.cancel(turn_id)

    async def go_on_beside() -> None:
        for number in itertools.count():
            await load.take_turn(FRAGILE, Script(f"{name}by{number}", [["lookup"]], 0.02))
            if over.is_set():
                return

    async def has_answered(process: Process) -> bool:
        """It need not be ready, since its database or its bus may be away."""
        await is_ready(ports[process])
        return True

    async def check_health(process: Process) -> None:
        slowest = context.records.slowest_health
        while not over.is_set():
            began = time.monotonic()
            await eventually(partial(has_answered, process), context.settings.patience)
            slowest[process.name] = max(slowest.get(process.name, 0), time.monotonic() - began)
            await asyncio.sleep(0.5)

    @asynccontextmanager
    async def strike() -> AsyncIterator[str]:
        yield "session and runner"
        async with asyncio.TaskGroup() as tasks:
            for process in ports:
                tasks.create_task(check_health(process))
            tasks.create_task(go_on_beside())
            await asyncio.gather(*map(submit, bad_schemas(name)))
            over.set()

    return Plan([process.lock for process in ports], strike())


def _provider_outage(context: FaultContext) -> Plan:
    """Half of its turns are under way when it begins, and the rest arrive while it lasts."""
    provider, settings = context.providers[PATIENT], context.settings
    count = max(settings.turns // 10, _LEAST_PATIENT_TURNS)
    scripts = write_scripts(settings.seed, count, prefix=f"outage{next(_numbers)}")

    @asynccontextmanager
    async def strike() -> AsyncIterator[str]:
        yield "provider"
        async with asyncio.TaskGroup() as tasks:

            def begin(script: Script) -> None:
                tasks.create_task(context.load.take_turn(PATIENT, script, silence=settings.outage))

            answers = provider.answers
            for script in scripts[: count // 2]:
                begin(script)
            # A model that has never answered is taken to be misconfigured, and is not waited for.
            await eventually(lambda: provider.answers > answers, settings.patience)
            outage = provider.outage = Outage(now_ms(), 0)
            for script in (later := scripts[count // 2 :]):
                begin(script)
                await asyncio.sleep(settings.outage / len(later))
            outage.end_ms, provider.outage = now_ms(), None
            context.records.outages.append(outage)

    return Plan([provider.lock], strike())


WITH_OWN_TURNS: dict[str, Callable[[FaultContext], Plan]] = {
    "crashing-tool": _crashing_tool,
    "bad-schemas": _bad_schemas,
    "provider-outage": _provider_outage,
}


# Each fault gets an equal share of the turns, and strikes while they run.

KINDS = OF_INFRASTRUCTURE | WITH_OWN_TURNS


def deal(settings: Settings) -> list[str]:
    """Every kind comes once before any comes again."""
    draw = random.Random(f"faults {settings.seed}")
    dealt: list[str] = []
    kinds = settings.kinds
    while len(dealt) < settings.faults:
        dealt += draw.sample(kinds, len(kinds))
        kinds = [kind for kind in kinds if kind not in _ONCE] or kinds
    return dealt[: settings.faults]


class FaultScheduler:
    def __init__(self, context: FaultContext) -> None:
        self._context = context
        self._load = context.load
        self._room = asyncio.Semaphore(_FAULTS_AT_ONCE)
        self._began = time.monotonic()

    async def run(self) -> None:
        """Returns with all the load released and every fault healed."""
        settings = self._context.settings
        async with asyncio.TaskGroup() as healing:
            for number, kind in enumerate(deal(settings)):
                draw = random.Random(f"fault {settings.seed} {number}")
                plan = KINDS[kind](dataclasses.replace(self._context, draw=draw))
                first, last = (settings.turns * n // settings.faults for n in (number, number + 1))
                fault = AsyncExitStack()
                for lock in (self._room, *plan.locks):
                    await fault.enter_async_context(lock)
                await self._load.release(last)
                if not plan.is_trap:
                    await self._until_submitted(draw.randint(first + 1, last))
                await self._strike(kind, plan, fault)
                healing.create_task(fault.aclose())
        await self._load.release(settings.turns)

    async def _until_submitted(self, turns: int) -> None:
        load = self._load
        await eventually(lambda: load.submitted >= turns, self._context.settings.patience)

    async def _strike(self, kind: str, plan: Plan, fault: AsyncExitStack) -> None:
        if target := await fault.enter_async_context(plan.strike):
            struck = Fault(kind, target, round(time.monotonic() - self._began, 1), self._load.in_flight)
            self._context.records.faults.append(struck)
            print(
                f"{struck.second:6} s  {kind}: {target}, {struck.turns_in_flight} turns in flight",
                file=sys.stderr,
            )
