"""Tells the operator's webhooks when a turn ends or needs a person.

A delivery commits with the events that it reports. It holds ids and outcomes, and none of the conversation.
"""

import asyncio
import contextlib
import json
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pilothouse._common.clock import now_ms
from pilothouse._common.limits import MAX_REASON_BYTES
from pilothouse._common.redaction import loggable
from pilothouse._log.events import enum_word, readable
from pilothouse._server.database import Database
from pilothouse.config import Config
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.events_pb2 import Event
from pilothouse.v1.session_pb2 import ActionKind
from pilothouse_session.core import queries, views
from pilothouse_session.core.change import timestamp
from pilothouse_session.store import webhook_deliveries
from pilothouse_session.store.tables import Row
from pilothouse_session.store.webhook_deliveries import mint_delivery_id
from pilothouse_session.v1.state_pb2 import OpenCall, State

if TYPE_CHECKING:
    from pilothouse_session.delivery.webhook_sender import Sender

KEEP_MS = 7 * 86_400_000
_EXPIRY_SECONDS = 600
_EXPIRED_AT_ONCE = 500


def require_secrets(config: Config) -> None:
    for name, webhook in config.webhooks.items():
        from pilothouse_session.delivery.webhook_sender import signers

        signers(name, webhook.secret_env)


class Webhooks:
    def __init__(
        self, database: Database, config: Config, check_store: Callable[[], Awaitable[object]]
    ) -> None:
        """`check_store` holds the pending deliveries if the store was restored."""
        self._database = database
        self._configs = config.webhooks
        self._senders: list[Sender] = []
        if config.webhooks:
            # Only now, since it loads an HTTP client.
            from pilothouse_session.delivery import webhook_sender

            # Without its secret, a webhook's deliveries are stored for a process that has it.
            self._senders = [
                webhook_sender.Sender(database, name, webhook, check_store)
                for name, webhook in config.webhooks.items()
                if os.environ.get(webhook.secret_env, "").strip()
            ]

    def deliveries(self, before: State, state: State, events: Sequence[Event]) -> list[Row]:
        """The rows that commit with these events."""
        if not self._configs:
            return []
        tenant = queries.tenant(state)
        return [
            webhook_deliveries.new(
                state.session_id,
                mint_delivery_id(),
                tenant,
                name,
                notice.type,
                notice.turn_id,
                _payload(notice, state, _trigger(notice.turn_id, before, events)),
                state.updated_ms,
            )
            for notice in _notices(before, state, events)
            for name, webhook in self._configs.items()
            if webhook.wants(notice.type, _root_agent(state), tenant)
        ]

    def wake(self) -> None:
        """Deliveries were committed."""
        for sender in self._senders:
            sender.wake()

    async def deliver_forever(self) -> None:
        """The senders outlive its cancellation, until `finish`."""
        for sender in self._senders:
            sender.start()
        while self._senders:
            with contextlib.suppress(Refused):
                while await self._database.write(
                    webhook_deliveries.expire, now_ms() - KEEP_MS, _EXPIRED_AT_ONCE
                ):
                    pass
            await asyncio.sleep(_EXPIRY_SECONDS)

    async def finish(self) -> None:
        """At shutdown."""
        await asyncio.gather(*(sender.finish() for sender in self._senders))


@dataclass(frozen=True, slots=True)
class Notice:
    type: str
    turn_id: str
    details: dict[str, Any]


def _notices(before: State, state: State, events: Sequence[ev.Event]) -> Iterator[Notice]:
    # How a child's turn came out is its parent's business. Only its pending actions need a person.
    if not state.parent.session_id:
        for event in events:
            if event.HasField("turn_end"):
                end = event.turn_end
                cut = {"answerCut": enum_word(ev.CutReason, end.answer_cut)} if end.answer_cut else {}
                yield _of_turn(event, end, {"usage": readable(end.usage), **cut})
            elif event.turn_hold.status == ev.TURN_STATUS_FAILED:
                failure = event.turn_hold.failure
                told = {"kind": enum_word(ev.FailureKind, failure.kind), "message": _text(failure.message)}
                yield _of_turn(event, event.turn_hold, {"failure": told})
            elif event.turn_hold.source in (ev.STOP_SOURCE_HOOK, ev.STOP_SOURCE_RESTORE):
                yield _of_turn(event, event.turn_hold, {})
    known = {call.request_id for call in queries.unanswered_calls(before)}
    for call in queries.unanswered_calls(state):
        if call.request_id not in known:
            parked = {"background": True} if queries.find_parked(state, call.call_id) else {}
            yield Notice("action.pending", call.turn_id, {"seq": state.seq, "action": _action(call) | parked})


def _root_agent(state: State) -> str:
    return state.parent.lineage[0] if state.parent.lineage else state.agent


def _trigger(turn_id: str, before: State, events: Sequence[ev.Event]) -> ev.Trigger | None:
    """A turn that these events tell of was live before them, or they accepted its request."""
    known = [
        (before.turn.turn_id, before.turn.trigger),
        *((item.turn_id, item.trigger) for item in before.inbox),
    ]
    known += [(event.turn_id, event.inbox_spliced.accepted.trigger) for event in events]
    return next((trigger for turn, trigger in known if turn == turn_id and trigger.ByteSize()), None)


def _payload(notice: Notice, state: State, trigger: ev.Trigger | None) -> bytes:
    data: dict[str, Any] = {
        "tenant": queries.tenant(state),
        "sessionId": state.session_id,
        "rootSessionId": state.parent.root_session_id or state.session_id,
        "agent": state.agent,
        "turnId": notice.turn_id,
    }
    if state.name:
        data["sessionName"] = state.name
    if trigger:
        data["trigger"] = readable(trigger)
    if state.HasField("goal"):
        data["goal"] = enum_word(ev.GoalStatus, state.goal.status)
    time = timestamp(state.updated_ms).ToJsonString()
    return json.dumps({"type": notice.type, "timestamp": time, "data": data | notice.details}).encode()


def _of_turn(event: ev.Event, stop: ev.TurnEnd | ev.TurnHold, details: dict[str, Any]) -> Notice:
    details["seq"] = event.seq
    if stop.source:
        details["source"] = enum_word(ev.StopSource, stop.source)
    if stop.reason:
        details["reason"] = _text(stop.reason)
    return Notice(f"turn.{enum_word(ev.TurnStatus, stop.status)}", event.turn_id, details)


def _action(call: OpenCall) -> dict[str, Any]:
    action = views.pending_action(call, b"")
    told = {
        "requestId": action.request_id,
        "kind": enum_word(ActionKind, action.kind),
        "callId": action.call_id,
        "tool": _text(action.tool),
    }
    if action.HasField("expire_time"):
        told["expireTime"] = action.expire_time.ToJsonString()
    return told


def _text(text: str) -> str:
    return loggable(text, MAX_REASON_BYTES)
