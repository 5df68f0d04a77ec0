"""What the runner and the tools service both do around a hosted agent: connect it, and give it a session."""

import asyncio
import copy
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import cast
from weakref import WeakKeyDictionary

from google.protobuf.json_format import ParseDict
from pydantic import JsonValue

from pilothouse._common.limits import KIB, MAX_STATE_BYTES
from pilothouse._common.redaction import redact, redact_record
from pilothouse._common.text import compact_json, storable
from pilothouse._hosted.base import CallLost, HostedAgent, Session
from pilothouse._hosted.deps import PREFIX, Dependencies, Made
from pilothouse._hosted.messages import SendableMessages
from pilothouse._log.history import History
from pilothouse.config import Config, Price, SessionContext
from pilothouse.model import Message
from pilothouse.v1 import events_pb2 as ev

log = logging.getLogger(__name__)
log.addFilter(redact_record)

_CLOSE_SECONDS = 5
_SENDABLE = "pilothouse.messages"
# Notes in the session's state that hold for one step: a call failed the turn, or another step must follow.
_STEP_PREFIX = "step."
FAILED, GOES_ON = "step.failed", "step.goes_on"


class StateNotKept(ValueError):
    pass


@dataclass
class OpenSession:
    session: Session
    _dependencies: Dependencies
    _made: Made
    _state_before: dict[str, JsonValue]
    _price: Price | None

    def spent(self) -> ev.Usage | None:
        """At the price of the agent's main model."""
        usage = self.session.spent
        if self._price:
            usage.cost = self._price.of(usage)
        return usage if usage.input_tokens or usage.output_tokens else None

    def note(self, key: str, **values: JsonValue) -> None:
        self.session.state[key] = {"turn": self.session.turn_id, "step": self.session.step, **values}

    async def state_change(self) -> bytes:
        """What has been changed in the framework's state and in the dependencies. Raises StateNotKept."""
        before, after = self._state_before, self.session.state
        changed = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
        changed |= await self._dependencies.changes(self._made)
        if not changed:
            return b""
        kept = {key: redacted_json(value) for key, value in changed.items()}
        # A later call would get the redacted value, and take it for the real one.
        if secret := next((key for key in kept if key.startswith(PREFIX) and kept[key] != changed[key]), ""):
            raise StateNotKept(
                f"its change to {secret} holds a secret, and cannot be kept; store the secret in your "
                "database, or have `deps` give it in a field that does not change"
            )
        encoded = storable(compact_json(kept)).encode()
        if len(encoded) > MAX_STATE_BYTES:
            largest = max(changed, key=lambda key: len(compact_json(changed[key])))
            raise StateNotKept(
                f"its change to {largest} passes {MAX_STATE_BYTES // KIB} KiB, and cannot be kept; "
                "store such data in your database"
            )
        return encoded


def note_of_last_step(history: History, key: str) -> dict[str, JsonValue] | None:
    note = history.hosted_state.get(key)
    is_current = isinstance(note, dict) and (note.get("turn"), note.get("step")) == (
        history.turn_id,
        history.steps,
    )
    return note if is_current and isinstance(note, dict) else None


def usage_beyond(total: ev.Usage, *counted: ev.Usage) -> ev.Usage:
    beyond = {
        field.name: max(0, count - sum(getattr(each, field.name) for each in counted))
        for field, count in total.ListFields()
    }
    return ParseDict(beyond, ev.Usage())


def redacted_json(value: JsonValue) -> JsonValue:
    """String by string, since a secret of digits may also match a number in the encoded text."""
    match value:
        case str():
            return redact(value)
        case list():
            return [redacted_json(each) for each in value]
        case dict():
            return {redact(key): redacted_json(each) for key, each in value.items()}
    return value


@contextmanager
def _naming_deps(deps: object) -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        if deps is None or error.obj is not deps:
            raise
        raise AttributeError(f"{error}, and is what the agent's `deps` function returned") from error


@dataclass
class _Connection:
    """One task enters and leaves it, as the cancel scopes of MCP's client demand."""

    hosts: set["Host"] = field(default_factory=set)
    task: asyncio.Task[None] | None = None
    ready: asyncio.Future[None] | None = None


# The services of one process share an agent, and so its connection.
_connections: WeakKeyDictionary[HostedAgent, dict[asyncio.AbstractEventLoop, _Connection]] = (
    WeakKeyDictionary()
)


class Host:
    """One service's hold on one hosted agent."""

    def __init__(self, config: Config, name: str) -> None:
        own = config.agents[name]
        self.agent = cast(HostedAgent, own.code.hosted)
        has_async_tools = any(tool.stoppable for tool in self.agent.tools)
        self._dependencies = Dependencies(own.code.deps, on_the_loop=has_async_tools)
        self._price = config.models[own.model].price if own.model in config.models else None

    @asynccontextmanager
    async def session(
        self,
        context: SessionContext,
        history: History,
        more: Sequence[Message] = (),
        *,
        repeatable: bool = False,
    ) -> AsyncIterator[OpenSession]:
        """`more` follows the history's messages."""
        conversation, logged = history.conversation, history.hosted_state
        cache = conversation.memo.hosted
        messages = cache.setdefault(_SENDABLE, SendableMessages()).of(conversation.messages, more)
        state = {key: value for key, value in logged.items() if not key.startswith((PREFIX, _STEP_PREFIX))}
        input_tokens, output_tokens = history.turn_tokens
        turn_start = min(conversation.asked.values(), default=0 if history.asked else len(history.messages))
        connection = await self._connect()
        try:
            async with self._dependencies.made(context, logged, cache) as made:
                session = Session(
                    session_id=context.session_id,
                    turn_id=history.turn_id,
                    user=context.user,
                    deps=made.deps,
                    messages=messages,
                    turn_start=turn_start,
                    step=max(1, history.steps),
                    usage=ev.Usage(input_tokens=input_tokens, output_tokens=output_tokens),
                    state=copy.deepcopy(state),
                    cache={} if more and not context.call_id else cache,
                    repeatable=repeatable,
                )
                with _naming_deps(made.deps):
                    yield OpenSession(session, self._dependencies, made, state, self._price)
        except CallLost as lost:
            if lost.reconnect:
                # The next use connects again.
                connection.cancel()
            raise

    async def _connect(self) -> asyncio.Task[None]:
        loop = asyncio.get_running_loop()
        connection = _connections.setdefault(self.agent, {}).setdefault(loop, _Connection())
        connection.hosts.add(self)
        if (task := connection.task) is None or task.done() or task.cancelling():
            connection.ready = loop.create_future()
            task = connection.task = asyncio.create_task(self._hold(connection.ready, task))
        assert connection.ready is not None
        await asyncio.shield(connection.ready)
        return task

    async def _hold(self, ready: asyncio.Future[None], earlier: asyncio.Task[None] | None) -> None:
        try:
            if earlier:
                await asyncio.wait([earlier], timeout=_CLOSE_SECONDS)
            async with self.agent.connect():
                ready.set_result(None)
                await asyncio.get_running_loop().create_future()
        except Exception as error:
            if ready.done():
                log.warning("a connection of the agent %s broke", self.agent.name, exc_info=error)
            else:
                ready.set_exception(error)
        finally:
            if not ready.done():
                ready.set_exception(ConnectionError("its connections were closed as they opened"))
            # Nobody may be waiting any more.
            ready.exception()

    async def close(self) -> None:
        loop, of_agent = asyncio.get_running_loop(), _connections.get(self.agent, {})
        if connection := of_agent.get(loop):
            connection.hosts.discard(self)
            if not connection.hosts and of_agent.pop(loop) and connection.task:
                connection.task.cancel()
                await asyncio.wait([connection.task], timeout=_CLOSE_SECONDS)
