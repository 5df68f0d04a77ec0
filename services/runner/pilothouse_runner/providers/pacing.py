"""Gets permits for model requests from the session service, and tells it how they came out.

That service limits each model's concurrency across runners, and tracks its outages. A model with no
`max_concurrency` and no recent failure is not paced, and costs no round trip.
"""

import asyncio
import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pilothouse._common.clock import pause, pause_time
from pilothouse._common.limits import MAX_REASON_BYTES
from pilothouse._common.tasks import Tasks
from pilothouse._common.text import clip
from pilothouse._server.links import SessionLinks
from pilothouse.config import ModelConfig
from pilothouse.provider import Completion, ModelFailure, Provider
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.pacing_pb2 import AcquireModel, ModelPermit, ModelReport, ModelStanding

_OUTAGE_KINDS = {
    ev.FAILURE_KIND_RATE_LIMIT,
    ev.FAILURE_KIND_SERVER,
    ev.FAILURE_KIND_TRANSPORT,
    ev.FAILURE_KIND_TIMEOUT,
}
_TRANSIENT_KINDS = {*_OUTAGE_KINDS, ev.FAILURE_KIND_TRUNCATED, ev.FAILURE_KIND_EMPTY}
_POLL_SECONDS = 0.2
_LAST_REPORTS_SECONDS = 1


class Pacing:
    """What one runner knows of each model's pacing."""

    def __init__(self, providers: Mapping[str, Provider], session: SessionLinks) -> None:
        self._providers = providers
        self._session = session
        self._addresses = {name: _address(provider.config) for name, provider in providers.items()}
        # The models whose requests need a permit.
        self.paced = {name for name, provider in providers.items() if provider.config.max_concurrency}
        # The models that this runner has not yet reported as answering.
        self.unconfirmed = set(providers)
        # By model: the requests under way that were sent without a permit.
        self.unpermitted: Counter[str] = Counter()
        self._reports = Tasks()

    def config(self, model: str) -> ModelConfig:
        return self._providers[model].config

    def permit_message(self, model: str, epoch: int, number: int) -> ModelPermit:
        most, address = self.config(model).max_concurrency or 0, self._addresses[model]
        return ModelPermit(model=model, epoch=epoch, number=number, max_concurrency=most, address=address)

    async def acquire(self, session_id: str, request: AcquireModel) -> ModelStanding:
        return await self._ask(request.permit, wk.WorkerRequest(session_id=session_id, acquire_model=request))

    async def report(self, session_id: str, report: ModelReport) -> ModelStanding:
        return await self._ask(report.permit, wk.WorkerRequest(session_id=session_id, model_report=report))

    def report_later(self, session_id: str, report: ModelReport) -> None:
        async def send() -> None:
            await self.report(session_id, report)

        self._reports.spawn(send())

    async def _ask(self, permit: ModelPermit, request: wk.WorkerRequest) -> ModelStanding:
        standing = (await self._session.call(request)).model_standing
        if standing.paced:
            self.paced.add(permit.model)
        else:
            self.paced.discard(permit.model)
        return standing

    async def close(self) -> None:
        await self._reports.wait(_LAST_REPORTS_SECONDS)
        await self._reports.cancel()


class Permit:
    """Lets one request be sent. Only a paced model's has to be acquired from the session service."""

    def __init__(self, pacing: Pacing, session_id: str, model: str, epoch: int, number: int) -> None:
        self.model = model
        # The session service's view of the model, from its last reply about this request.
        self.standing: ModelStanding | None = None
        self._pacing = pacing
        self._session_id = session_id
        self._id = (model, epoch, number)
        self._is_permitted = self._is_probe = False
        self._sent_at = 0.0

    async def acquire(self, request: AcquireModel, timeout: float) -> bool:
        """Keeps its place in the queue for `timeout` seconds, less the time that the model has been down."""
        # A test's clock skips a wait that takes the place of retries, and not a request's own time limit.
        clock = asyncio.get_running_loop().time if request.ignores_outage else pause_time
        sleep = asyncio.sleep if request.ignores_outage else pause
        request.permit.CopyFrom(self._pacing.permit_message(*self._id))
        deadline = clock() + timeout
        while True:
            request.stays = clock() + _POLL_SECONDS < deadline
            self.standing = standing = await self._pacing.acquire(self._session_id, request)
            self._is_permitted, self._is_probe = standing.granted, standing.is_probe
            if standing.granted or not request.stays:
                return standing.granted
            if standing.down_ms and not request.ignores_outage:
                deadline = min(deadline, clock() + timeout - (standing.now_ms - standing.down_ms) / 1000)
            if clock() + _POLL_SECONDS < deadline:
                await sleep(_POLL_SECONDS)

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Goes around the request."""
        self._sent_at = asyncio.get_running_loop().time()
        count = not self._is_permitted
        self._pacing.unpermitted[self.model] += count
        try:
            yield
        finally:
            self._pacing.unpermitted[self.model] -= count

    def answer_began(self) -> None:
        """A probe tests whether an outage is over. Other requests need not wait for its whole answer."""
        if self._is_probe:
            self._is_probe = False
            self._pacing.report_later(self._session_id, self._report(answered=True, goes_on=True))

    async def settle(self, outcome: Completion | ModelFailure | None) -> None:
        """Reports how the request came out. `outcome` is the provider's own, whatever a hook made of it."""
        pacing, model = self._pacing, self.model
        if isinstance(outcome, ModelFailure) and may_be_outage(outcome):
            pacing.paced.add(model)
            self.standing = await pacing.report(self._session_id, self._failure_report(outcome))
            return
        answered = isinstance(outcome, Completion)
        if self._is_permitted or (answered and (model in pacing.paced or model in pacing.unconfirmed)):
            pacing.report_later(self._session_id, self._report(answered=answered))
        if answered:
            pacing.unconfirmed.discard(model)

    def _report(self, *, answered: bool = False, goes_on: bool = False) -> ModelReport:
        return ModelReport(permit=self._pacing.permit_message(*self._id), answered=answered, goes_on=goes_on)

    def _failure_report(self, failure: ModelFailure) -> ModelReport:
        config = self._pacing.config(self.model)
        least = max(config.first_retry_delay, min(failure.retry_after or 0, config.wait_limit))
        return ModelReport(
            permit=self._pacing.permit_message(*self._id),
            failure=ev.Failure(kind=failure.kind, message=clip(failure.message, MAX_REASON_BYTES)),
            may_be_outage=(failure.retry_after or 0) < config.wait_limit,
            age_ms=milliseconds(asyncio.get_running_loop().time() - self._sent_at),
            min_delay_ms=milliseconds(least),
            max_delay_ms=milliseconds(config.max_retry_delay),
            unpermitted=self._pacing.unpermitted[self.model],
        )


def is_transient(failure: ModelFailure) -> bool:
    return failure.kind in _TRANSIENT_KINDS


def may_be_outage(failure: ModelFailure) -> bool:
    """An attempt in which the model wrote something was paid for, so it is not repeated for an hour."""
    has_output = failure.usage is not None and failure.usage.output_tokens > 0
    return (
        failure.kind in _OUTAGE_KINDS
        and failure.retryable
        and failure.is_outage is not False
        and not has_output
    )


def milliseconds(seconds: float) -> int:
    return min(math.ceil(seconds * 1000), 2**32 - 1)


def _address(config: ModelConfig) -> str:
    """Not the URL itself, which may hold a password."""
    host = config.base_url.rpartition("@")[2].partition("?")[0]
    return hashlib.sha256(f"{config.protocol} {host}".encode()).hexdigest()[:16]
