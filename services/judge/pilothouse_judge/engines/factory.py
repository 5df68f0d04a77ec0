"""Builds the engine that `[judge] engine` names, behind a limit on waiting work."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from pilothouse._common.limits import KIB
from pilothouse.config._judge import JudgeConfig
from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_OVERLOADED
from pilothouse_judge.engines.base import Engine, Judgement
from pilothouse_judge.engines.cascade import Cascade, Memory
from pilothouse_judge.questions import Content, Question
from pilothouse_judge.tenancy import current_tenant

# Shorter states count only as requests, so that a few long ones cannot shut them out.
LONG_STATE_BYTES = 4 * KIB
# Admitted work is never evicted, so a tenant that comes later may exceed the limit, up to this factor.
_OVERBOOKING = 2


def make_engine(
    judge: JudgeConfig, local: Engine, memory: Memory | None, remote: Engine | None = None
) -> Engine:
    """Closing the result closes `local` only if it answers through it. `remote` is an engine to reuse."""
    engine = local
    if judge.engine == "cascade":
        engine = Cascade(judge.cascade, local, remote or make_remote(judge), memory)
    elif judge.engine != "local":
        engine = remote or make_remote(judge)
    return _LoadShedder(engine, judge.max_waiting, judge.max_waiting_bytes)


def make_remote(judge: JudgeConfig) -> Engine:
    # Imported here, so that a local judge does not load an HTTP client.
    from pilothouse_judge.engines.logprobs import LogprobsEngine
    from pilothouse_judge.engines.system_one import SystemOneEngine

    if judge.system_one.base_url and judge.engine != "logprobs":
        return SystemOneEngine(judge.system_one)
    return LogprobsEngine(judge.logprobs)


class _LoadShedder:
    """Refuses work at once when too much is waiting, since a late answer is no use to a gate."""

    def __init__(self, engine: Engine, max_requests: int, max_bytes: int) -> None:
        self._engine = engine
        self._requests = _Quota(max_requests, "requests", "max_waiting")
        self._bytes = _Quota(max_bytes, "bytes of long states", "max_waiting_bytes")

    async def judge(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        tenant, size = current_tenant(), _long_size(state)
        with self._requests.reserve(tenant, 1), self._bytes.reserve(tenant, size) if size else nullcontext():
            return await self._engine.judge(state, questions)

    async def close(self) -> None:
        await self._engine.close()


class _Quota:
    """One tenant may use it all. Even then, a tenant that has less than an even share still gets in."""

    def __init__(self, limit: int, unit: str, setting: str) -> None:
        self._limit = limit
        self._unit = unit
        self._setting = setting
        self._held = Counter[str]()

    @contextmanager
    def reserve(self, tenant: str, amount: int) -> Iterator[None]:
        own, wanted = self._held[tenant], self._held.total() + amount
        share = self._limit / (len(self._held) + (not own))
        is_within_share = (not own or own + amount <= share) and wanted <= _OVERBOOKING * self._limit
        if self._held and wanted > self._limit and not is_within_share:
            raise Refused(
                REFUSAL_REASON_OVERLOADED,
                f"the judge is overloaded, with {own} {self._unit} of yours waiting",
                f"try again shortly, add a replica, or raise judge.{self._setting}",
            )
        self._held[tenant] += amount
        try:
            yield
        finally:
            self._held[tenant] -= amount
            if not self._held[tenant]:
                del self._held[tenant]


def _long_size(state: Content) -> int:
    text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False)
    size = len(text.encode(errors="replace"))
    return size if size > LONG_STATE_BYTES else 0
