"""The load: users who submit turns, meddle with them, and answer whatever a turn waits for."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress

from chaos.api import Api
from chaos.outside import Outside
from chaos.records import Records
from chaos.scripts import Script
from chaos.settings import Settings
from chaos.viewers import Viewer
from chaos.waiting import eventually
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as pb

_RESUMABLE = (ev.TURN_STATUS_INTERRUPTED, ev.TURN_STATUS_FAILED)


class Load:
    def __init__(
        self, settings: Settings, scripts: Sequence[Script], api: Api, outside: Outside, records: Records
    ) -> None:
        self._settings = settings
        self._scripts = scripts
        self._api = api
        self._outside = outside
        self._records = records
        self._draw = random.Random(f"users {settings.seed}")
        self._progress = asyncio.Condition()
        self._released = 0
        self._taken = 0
        self.viewers: dict[str, Viewer] = {}
        self.submitted = 0
        self.in_flight = 0

    async def release(self, turns: int) -> None:
        """Lets the users go on until they have begun this many."""
        async with self._progress:
            self._released = turns
            self._progress.notify_all()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(self._settings.users):
                tasks.create_task(self._be_a_user(tasks))

    async def _take(self) -> Script | None:
        async with self._progress:
            await self._progress.wait_for(lambda: self._taken < self._released or not self._is_more())
            script = self._take_if_released()
            if not self._is_more():
                self._progress.notify_all()
            return script

    def _is_more(self) -> bool:
        return self._taken < len(self._scripts)

    def _take_if_released(self) -> Script | None:
        if self._taken >= self._released:
            return None
        self._taken += 1
        return self._scripts[self._taken - 1]

    async def _be_a_user(self, tasks: asyncio.TaskGroup) -> None:
        while script := await self._take():
            session_id = (await self._api.command(pb.CreateSessionRequest())).session_id
            viewer = self.viewers[session_id] = Viewer(self._api, session_id, self._records, self._draw)
            viewing = tasks.create_task(viewer.follow_forever())
            # A stuck session is left as it is, for the checker to find.
            with suppress(TimeoutError):
                while script:
                    queued = self._take_if_released() if self._draw.random() < 0.2 else None
                    await self._take_turns(session_id, [script, queued] if queued else [script], viewer)
                    script = await self._take() if self._draw.random() < 0.7 else None
            tasks.create_task(self._stop_viewing(session_id, viewer, viewing))

    async def _stop_viewing(self, session_id: str, viewer: Viewer, viewing: asyncio.Task[None]) -> None:
        last_seq = (await self._api.read(pb.GetSessionRequest(session_id=session_id))).session.last_seq
        await eventually(lambda: viewer.seq >= last_seq, self._settings.patience)
        viewing.cancel()

    async def _take_turns(self, session_id: str, scripts: list[Script], viewer: Viewer) -> None:
        turn_ids = []
        for script in scripts:
            if script.injects:
                await self._api.command(
                    pb.InjectRequest(session_id=session_id, text=f"<{script.label}.note>")
                )
            text = f"Please {' and '.join(tool for step in script.steps for tool in step)} <{script.label}>"
            turn_ids.append(
                (await self._api.command(pb.SubmitRequest(session_id=session_id, text=text))).turn_id
            )
            self.submitted += 1
        for script, turn_id in zip(scripts, turn_ids, strict=True):
            self.in_flight += 1
            try:
                async with asyncio.timeout(None) as giving_up, asyncio.TaskGroup() as tasks:
                    watchdog = tasks.create_task(self._give_up_on_silence(viewer, giving_up))
                    meddler = tasks.create_task(self._meddle(session_id, turn_id, script, viewer))
                    await self._see_through(session_id, turn_id, script)
                    await meddler
                    watchdog.cancel()
            finally:
                self.in_flight -= 1

    async def _give_up_on_silence(self, viewer: Viewer, giving_up: asyncio.Timeout) -> None:
        seq = -1
        while viewer.seq != seq:
            seq = viewer.seq
            await asyncio.sleep(self._settings.patience)
        giving_up.reschedule(0)

    async def _meddle(self, session_id: str, turn_id: str, script: Script, viewer: Viewer) -> None:
        if not script.meddling:
            return
        await (viewer.delegated if script.meddles_with_children else viewer.started)[turn_id].wait()
        await asyncio.sleep(script.seconds if script.meddles_after is None else script.meddles_after)
        request = {
            "steer": pb.SteerRequest(session_id=session_id, turn_id=turn_id, text=f"<{script.label}.steer>"),
            "interrupt": pb.InterruptRequest(session_id=session_id, turn_id=turn_id),
            "cancel": pb.CancelRequest(session_id=session_id, turn_id=turn_id),
        }[script.meddling]
        await self._api.command(request)
        script.meddled.set()

    async def _see_through(self, session_id: str, turn_id: str, script: Script) -> None:
        """It resumes only a held turn. One that is left running must go on by itself."""
        waiting = pb.AwaitRequest(session_id=session_id, turn_id=turn_id, timeout_ms=1500)
        while not (reply := await self._api.read(waiting)).done:
            await asyncio.sleep(script.seconds)
            for action in (await self._api.read(pb.ListPendingRequest(session_id=session_id))).actions:
                await self._api.command(self._answer(session_id, action, script))
            if reply.turn.status in _RESUMABLE:
                await self._api.command(pb.ResumeRequest(session_id=session_id, turn_id=turn_id))

    def _answer(
        self, session_id: str, action: pb.PendingAction, script: Script
    ) -> pb.RespondRequest | pb.ReconcileRequest:
        request_id = action.request_id
        if action.kind == pb.ACTION_KIND_APPROVAL:
            return pb.RespondRequest(session_id=session_id, request_id=request_id, approved=script.approves)
        # As a person would, it looks at what really happened.
        for effect in self._outside.effects.rows():
            if effect["call_id"] == action.call_id:
                return pb.ReconcileRequest(
                    session_id=session_id, request_id=request_id, result=effect["proof"]
                )
        return pb.ReconcileRequest(session_id=session_id, request_id=request_id, run_again=True)
