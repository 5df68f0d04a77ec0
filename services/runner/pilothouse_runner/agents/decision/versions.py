"""Declares an agent's actions to the judge, and finds the version of them that a session is assigned."""

import asyncio
import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pilothouse._gates.judge_client import Judge
from pilothouse._server.replicas import Metadata
from pilothouse.config._actions import ActionSpace
from pilothouse.errors import Refused
from pilothouse.v1 import actions_pb2 as pb
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.decision.clients import DecisionError, TimedJudge
from pilothouse_runner.stopping import failed

if TYPE_CHECKING:
    from pilothouse.v1.actions_pb2_grpc import ChoiceServiceAsyncStub

_PROGRESS_SECONDS = 0.5
_CONFIRMATION_KEYS = ("confirm_reply", "repeat_reply", "yes", "no", "confirm_expiry")
_BAD_REQUEST = (errors_pb2.REFUSAL_REASON_INVALID, errors_pb2.REFUSAL_REASON_TOO_LARGE)


@dataclass(frozen=True)
class Version:
    # Empty for the config's own space, which serves for the fallback while the judge is away.
    name: str
    space: ActionSpace


class VersionsByTenant:
    """One agent's versions. Another tenant's version of the same name is a different one."""

    def __init__(self, judge: Judge, agent: str, space: ActionSpace) -> None:
        self._create = functools.partial(Versions, judge, agent, space)
        self._versions: dict[str, Versions] = {}

    def of(self, tenant: str) -> "Versions":
        if tenant not in self._versions:
            self._versions[tenant] = self._create(tenant)
        return self._versions[tenant]

    async def close(self) -> None:
        await asyncio.gather(*(versions.close() for versions in self._versions.values()))


class Versions:
    """One agent's versions, for one tenant."""

    def __init__(self, judge: Judge, agent: str, space: ActionSpace, tenant: str) -> None:
        self.configured = Version("", space)
        self._judge = judge
        self._agent = agent
        self._tenant = tenant
        self._declaration: _Declaration | None = None
        self._known: dict[str, Version] = {}

    def timed_judge(self, space: ActionSpace) -> TimedJudge:
        return TimedJudge(self._judge, self._tenant, space.budget)

    async def for_choosing(
        self, session_id: str, name: str, judge: TimedJudge, report: Callable[[ev.JudgeProgress], None]
    ) -> Version:
        """The session's version, once the judge has learnt the agent. Raises Refused or DecisionError."""
        await self._declare(judge, report)
        try:
            return await self._assign(session_id, name, judge)
        except Refused as refused:
            if refused.reason not in (errors_pb2.REFUSAL_REASON_UNKNOWN_AGENT, *_BAD_REQUEST):
                raise
        # The judge has lost its data, so the session starts over on what is declared now.
        self.forget()
        await self._declare(judge, report)
        return await self._assign(session_id, "", judge)

    async def for_reply(self, session_id: str, name: str) -> Version:
        """An action that was taken is reported even if the judge has gone since."""
        if name:
            with suppress(Refused, DecisionError):
                return await self._assign(session_id, name, self.timed_judge(self.configured.space))
        return self.configured

    def forget(self) -> None:
        if self._declaration and self._declaration.task.done():
            self._declaration = None
        self._known = {}

    async def close(self) -> None:
        if self._declaration:
            self._declaration.task.cancel()
            await asyncio.gather(self._declaration.task, return_exceptions=True)

    async def _declare(self, judge: TimedJudge, report: Callable[[ev.JudgeProgress], None]) -> None:
        declaration = self._declaration
        if declaration is None or (declaration.task.done() and declaration.task.result()):
            space = self.configured.space
            self._declaration = declaration = _Declaration(self.timed_judge(space), self._agent, space)
        reported = None
        while not declaration.task.done():
            await asyncio.wait([declaration.task], timeout=_PROGRESS_SECONDS)
            if declaration.progress is not None and declaration.progress != reported:
                report(reported := declaration.progress)
        if refused := declaration.task.result():
            judge.retries += declaration.judge.retries
            if refused.reason in _BAD_REQUEST:
                raise failed(ev.FAILURE_KIND_CONFIG, f"{refused}, then resume")
            raise refused

    async def _assign(self, session_id: str, name: str, judge: TimedJudge) -> Version:
        if name not in self._known:
            request = pb.AssignRequest(agent=self._agent, session_id=session_id, version=name)
            assigned = await judge.call(lambda stub, metadata: stub.Assign(request, metadata=metadata))
            name = assigned.version
            if name not in self._known:
                space = ActionSpace.model_validate_json(assigned.space)
                self._known[name] = Version(name, _with_confirmations(space, self.configured.space))
        return self._known[name]


def _with_confirmations(stored: ActionSpace, configured: ActionSpace) -> ActionSpace:
    """A version that 0.1.0 stored says nothing of confirmations, so it follows the config in that."""
    if _CONFIRMATION_KEYS[0] in stored.model_fields_set:
        return stored
    actions = dict(stored.actions)
    for name, action in stored.actions.items():
        now = configured.actions.get(name)
        if now and (now.handler, now.arguments) == (action.handler, action.arguments):
            # A template for other parameters would not spell these out.
            fits = not isinstance(now.confirm, str) or now.parameters.keys() == action.parameters.keys()
            actions[name] = action.model_copy(update={"confirm": now.confirm if fits else True})
    keys = {key: getattr(configured, key) for key in _CONFIRMATION_KEYS}
    return stored.model_copy(update=keys | {"actions": actions})


class _Declaration:
    """One Declare call. It outlives the step that began it, and other steps wait for the same one."""

    def __init__(self, judge: TimedJudge, agent: str, space: ActionSpace) -> None:
        self._request = pb.DeclareRequest(agent=agent, space=space.model_dump_json().encode())
        self.progress: ev.JudgeProgress | None = None
        self.judge = judge
        self.task = asyncio.create_task(self._declare())

    async def _declare(self) -> Refused | None:
        try:
            await self.judge.call(self._follow, timed=False)
        except Refused as refused:
            return refused
        return None

    async def _follow(self, stub: "ChoiceServiceAsyncStub", metadata: Metadata) -> None:
        async for update in stub.Declare(self._request, metadata=metadata):
            self.progress = update.progress
