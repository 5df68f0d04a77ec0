"""How a gate asks the judge: within a time budget, and in shadow mode without holding up the turn."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from pilothouse._common import system_one
from pilothouse._common.limits import KIB, MAX_REASON_BYTES
from pilothouse._common.redaction import loggable, redact_record
from pilothouse._common.tasks import Tasks
from pilothouse._server.links import SessionLinks
from pilothouse._server.replicas import Replicas
from pilothouse.config import Config
from pilothouse.config._agents import GateConfig
from pilothouse.errors import Refused, one_line
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.judge_pb2 import Answer, DecideRequest, DecideResponse
from pilothouse.v1.judge_pb2_grpc import JudgeServiceStub

log = logging.getLogger(__name__)
log.addFilter(redact_record)

# Sends one request to the judge. Raises Refused.
Decide = Callable[[DecideRequest], Awaitable[DecideResponse]]
# Makes one gate's decision.
MakeDecision = Callable[[], Awaitable[ev.JudgeDecision]]
# A shadow decision is dropped if the session service stays away for longer.
_RECORD_SECONDS = 60

MAX_LOGGED_STATE_BYTES = 16 * KIB


class Judge(Replicas):
    """A worker's connection to the judge's replicas."""

    def __init__(self, config: Config, service_key: str, session: SessionLinks) -> None:
        super().__init__(config.cluster.judge, service_key)
        self._config = config
        self._session = session
        self._shadows = Tasks()

    def decider(self, tenant: str, session_id: str) -> Decide:
        async def decide(request: DecideRequest) -> DecideResponse:
            request.session_id = session_id
            return await self.call(
                tenant, lambda channel, metadata: JudgeServiceStub(channel).Decide(request, metadata=metadata)
            )

        return decide

    def shadow(self, session_id: str, turn_id: str, make_decision: MakeDecision) -> None:
        """Returns at once. The decision is logged when it comes."""

        async def record() -> None:
            with contextlib.suppress(Refused, TimeoutError):
                async with asyncio.timeout(_RECORD_SECONDS):
                    shadow = wk.RecordShadow(turn_id=turn_id, decision=await make_decision())
                    await self._session.call(wk.WorkerRequest(session_id=session_id, record_shadow=shadow))

        self._shadows.spawn(record())

    async def close(self) -> None:
        """Shadow decisions that are under way get their budget, and a moment to be logged."""
        gates = [g for a in self._config.agents.values() for g in (a.router, a.tool_selection, a.guard)]
        await self._shadows.wait(max(gate.budget for gate in gates) + 1)
        await self._shadows.cancel()
        await super().close()


async def within_budget(
    config: GateConfig, make_decision: MakeDecision, on_failure: ev.JudgeDecision
) -> ev.JudgeDecision:
    """Never raises. `on_failure` has the gate's identity, its thresholds and its verdict for that case."""
    started = time.monotonic()
    decision = ev.JudgeDecision(applied=False)
    decision.MergeFrom(on_failure)
    try:
        async with asyncio.timeout(config.budget):
            decision.MergeFrom(await make_decision())
    except TimeoutError:
        decision.failed, decision.reason = True, f"the judge took over {config.budget:g} s"
    except Exception as error:
        if not isinstance(error, Refused):
            log.exception("a gate failed")
        cause = error.message if isinstance(error, Refused) else one_line(error)
        decision.failed, decision.reason = True, f"the judge failed: {cause}"
    enforcing = config.mode == "enforce"
    decision.mode = ev.GATE_MODE_ENFORCE if enforcing else ev.GATE_MODE_SHADOW
    decision.applied = decision.applied and enforcing
    decision.reason = loggable(decision.reason, MAX_REASON_BYTES)
    decision.latency_ms = round((time.monotonic() - started) * 1000)
    return decision


async def ask(
    decide: Decide, state: object, question: dict[str, Any], reader_seconds: float = 0
) -> tuple[Answer, ev.JudgeDecision]:
    """The answer to one System One question, and a decision that records what was asked of whom.

    By default it does without the reader, which adds nothing to a ranking and is not trusted as a guard.
    """
    request = system_one.to_request(state, {"gate": question})
    request.remember, request.reader_seconds = True, reader_seconds
    answer = (await decide(request)).answers["gate"]
    logged = json.dumps(state, ensure_ascii=False).encode(errors="replace")
    return answer, ev.JudgeDecision(
        question_key=answer.question_key,
        engine=answer.engine,
        head_version=answer.head_version,
        state=logged if len(logged) <= MAX_LOGGED_STATE_BYTES else b"",
    )
