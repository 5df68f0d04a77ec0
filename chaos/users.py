"""The load: two tenants' users, who submit turns, intervene in them, and answer whatever a turn waits for."""

import asyncio
import itertools
import json
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from chaos.clients import Api, Viewer
from chaos.outside import Outside
from chaos.processes import eventually
from chaos.records import HOSTED, PARKING, WORKFLOW, YES, Records, now_ms
from chaos.scenario import Script, Settings
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as pb

_RESUMABLE = (ev.TURN_STATUS_INTERRUPTED, ev.TURN_STATUS_FAILED)
# Of turns and of pending actions: the share that the other tenant asks about too.
_VISITED_SHARE = 0.3
# The rest of the sessions have no user.
_USERS_SHARE = 0.6
# Conversations take these in turn. The first is the default agent.
_AGENTS = ("", HOSTED, "", WORKFLOW, "")
_FOR_USERS = (pb.GetSessionRequest, pb.GetSnapshotRequest, pb.WatchRequest, pb.CancelRequest)


class Load:
    def __init__(
        self,
        settings: Settings,
        scripts: Sequence[Script],
        told: dict[str, Script],
        apis: Sequence[Api],
        tokens: Mapping[str, Api],
        outside: Outside,
        records: Records,
    ) -> None:
        """Each script goes into `told`, where the models look, before its turn is submitted.

        `tokens` has, by tenant, an end user who owns none of the sessions.
        """
        self.settings = settings
        self.told = told
        self.apis = apis
        self.tokens = tokens
        self.outside = outside
        self.records = records
        self.draw = random.Random(f"users {settings.seed}")
        self._scripts = scripts
        self._agents = itertools.cycle(_AGENTS)
        self._progress = asyncio.Condition()
        self._released = 0
        self._taken = 0
        # By session.
        self.viewers: dict[str, Viewer] = {}
        self.owners: dict[str, Api] = {}
        # Not counting the turns that a fault brings with it.
        self.submitted = 0
        self.in_flight = 0

    async def release(self, turns: int) -> None:
        """Lets the users go on until they have begun this many."""
        async with self._progress:
            self._released = turns
            self._progress.notify_all()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(self.settings.users):
                tasks.create_task(self._be_a_user())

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

    async def _be_a_user(self) -> None:
        while script := await self._take():
            async with self.conversation(next(self._agents)) as conversation:
                while script:
                    queued = self._take_if_released() if self.draw.random() < 0.2 else None
                    scripts = [script, queued] if queued else [script]
                    turns = [(await conversation.submit(each), each) for each in scripts if not each.parks]
                    self.submitted += len(scripts)
                    for turn_id, each in turns:
                        await conversation.attend(turn_id, each)
                    for each in (each for each in scripts if each.parks):
                        await self._park_and_answer(each)
                    script = await self._take() if self.draw.random() < 0.7 else None

    async def _park_and_answer(self, script: Script) -> None:
        """The conversation goes on for a turn before the parked call is answered."""
        async with self.conversation(PARKING) as conversation:
            for each in (script, Script(f"{script.label}next", [], script.seconds)):
                await conversation.attend(await conversation.submit(each), each)
            await conversation.answer_parked_calls(script)

    @asynccontextmanager
    async def conversation(self, agent: str = "", *, silence: float = 0) -> AsyncIterator["Conversation"]:
        """A new session of either tenant, with a viewer. `silence` is added to the patience."""
        api, stranger = self.draw.sample(self.apis, 2)
        # Both tenants have users of the same names.
        user = f"customer-{self.draw.randrange(20)}" if self.draw.random() < _USERS_SHARE else ""
        session_id = (await api.command(pb.CreateSessionRequest(agent=agent, user=user))).session_id
        self.owners[session_id] = api
        viewer = self.viewers[session_id] = Viewer(api, session_id, self.records, self.draw)
        async with asyncio.TaskGroup() as tasks:
            viewing = tasks.create_task(viewer.follow_forever())
            # A stuck session is left as it is, for the checker to find.
            with suppress(TimeoutError):
                yield Conversation(self, session_id, agent, stranger, self.settings.patience + silence)
            last_seq = (await api.read(pb.GetSessionRequest(session_id=session_id))).session.last_seq
            await eventually(lambda: viewer.seq >= last_seq, self.settings.patience)
            viewing.cancel()

    async def take_turn(self, agent: str, script: Script, *, silence: float = 0) -> None:
        """In a session of its own."""
        async with self.conversation(agent, silence=silence) as conversation:
            await conversation.attend(await conversation.submit(script), script)


class Conversation:
    """A user's side of one session."""

    def __init__(self, load: Load, session_id: str, agent: str, stranger: Api, patience: float) -> None:
        self._load = load
        self._id = session_id
        # A workflow takes neither steers nor injected notes.
        self._is_workflow = agent == WORKFLOW
        self._api = load.owners[session_id]
        self._viewer = load.viewers[session_id]
        self._stranger = stranger
        self._patience = patience

    async def submit(self, script: Script) -> str:
        """The turn's id, or nothing if its schema was refused."""
        self._load.told |= {member.label: member for member in script.family()}
        if script.injects and not self._is_workflow:
            await self._api.command(pb.InjectRequest(session_id=self._id, text=f"<{script.label}.note>"))
        text = f"Please {' and '.join(tool for step in script.steps for tool in step)} <{script.label}>"
        request = pb.SubmitRequest(session_id=self._id, text=text, answer_schema=script.answer_schema)
        if self._is_workflow:
            request.context = script.as_context()
        receipt = await self._api.command(request)
        return receipt.turn_id if receipt else ""

    async def set_timer(self, script: Script, seconds: float, cancels_after: float | None) -> None:
        """Returns when it is cancelled, or its turn has ended."""
        self._load.told[script.label] = script
        request = pb.SubmitRequest(session_id=self._id, text=f"Please remind me <{script.label}>")
        if self._load.draw.random() < 0.5:
            request.after = seconds
        else:
            request.at.FromMilliseconds(now_ms() + round(1000 * seconds))
        receipt = await self._api.command(request)
        if cancels_after is not None:
            await asyncio.sleep(cancels_after)
            cancel = pb.CancelTimerRequest(session_id=self._id, timer_id=receipt.timer_id)
            if await self._api.command(cancel) is not None:
                return
        waiting = pb.AwaitRequest(session_id=self._id, turn_id=receipt.turn_id, timeout_ms=1500)
        # One that never fires is the checker's to find.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while not (await self._api.read(waiting)).done:
                    await asyncio.sleep(script.seconds)

    async def attend(self, turn_id: str, script: Script) -> None:
        self._load.in_flight += 1
        try:
            async with asyncio.timeout(None) as giving_up, asyncio.TaskGroup() as tasks:
                watchdog = tasks.create_task(self._give_up_on_silence(giving_up))
                intervening = tasks.create_task(self._intervene(turn_id, script))
                if self._load.draw.random() < _VISITED_SHARE:
                    tasks.create_task(self._let_the_stranger_ask(turn_id))
                await self._see_through(turn_id, script)
                await intervening
                watchdog.cancel()
        finally:
            self._load.in_flight -= 1

    async def answer_parked_calls(self, script: Script) -> None:
        while actions := (await self._api.read(pb.ListPendingRequest(session_id=self._id))).actions:
            if receipt := await self._api.command(self._answer(actions[0], script)):
                await self.attend(receipt.turn_id, script)
            else:
                await asyncio.sleep(script.seconds)

    async def has_stopped(self, turn_id: str) -> bool:
        waiting = pb.AwaitRequest(session_id=self._id, turn_id=turn_id, timeout_ms=1500)
        reply = await self._api.read(waiting)
        return bool(reply.done or reply.turn.status in _RESUMABLE)

    async def cancel(self, turn_id: str) -> None:
        await self._api.command(pb.CancelRequest(session_id=self._id, turn_id=turn_id))

    async def _give_up_on_silence(self, giving_up: asyncio.Timeout) -> None:
        seq = -1
        while self._viewer.seq != seq:
            seq = self._viewer.seq
            await asyncio.sleep(self._patience)
        giving_up.reschedule(0)

    async def _intervene(self, turn_id: str, script: Script) -> None:
        if not script.intervention or (script.intervention == "steer" and self._is_workflow):
            return
        viewer = self._viewer
        await (viewer.delegated if script.intervenes_in_children else viewer.started)[turn_id].wait()
        await asyncio.sleep(script.seconds if script.intervenes_after is None else script.intervenes_after)
        request = {
            "steer": pb.SteerRequest(session_id=self._id, turn_id=turn_id, text=f"<{script.label}.steer>"),
            "interrupt": pb.InterruptRequest(session_id=self._id, turn_id=turn_id),
            "cancel": pb.CancelRequest(session_id=self._id, turn_id=turn_id),
        }[script.intervention]
        await self._api.command(request)
        script.intervened.set()

    async def _let_the_stranger_ask(self, turn_id: str) -> None:
        """The other tenant names this session, and lists what waits for it, while the turn is live."""
        session_id, stranger = self._id, self._stranger
        requests = [
            pb.GetSessionRequest(session_id=session_id),
            pb.GetSnapshotRequest(session_id=session_id),
            pb.ReadEventsRequest(session_id=session_id),
            pb.WatchRequest(session_id=session_id),
            pb.ExportSessionRequest(session_id=session_id),
            pb.ListPendingRequest(session_id=session_id),
            pb.AwaitRequest(session_id=session_id, turn_id=turn_id, timeout_ms=1),
            pb.InjectRequest(session_id=session_id, text="<stranger>"),
            pb.CancelRequest(session_id=session_id, turn_id=turn_id),
        ]
        await stranger.visit(self._load.draw.choice(requests))
        # So does another user of its own tenant.
        token = self._load.tokens[self._api.tenant]
        await token.visit(self._load.draw.choice([each for each in requests if isinstance(each, _FOR_USERS)]))
        for waiting in (await stranger.read(pb.ListWaitingRequest())).waiting:
            self._load.records.listed_for[waiting.session.session_id].add(stranger.tenant)

    async def _see_through(self, turn_id: str, script: Script) -> None:
        """It resumes only a held turn. One that is left running must go on by itself."""
        waiting = pb.AwaitRequest(session_id=self._id, turn_id=turn_id, timeout_ms=1500)
        while not (reply := await self._api.read(waiting)).done:
            await asyncio.sleep(script.seconds)
            if reply.turn.HasField("wait"):
                continue
            for action in (await self._api.read(pb.ListPendingRequest(session_id=self._id))).actions:
                if action.background:
                    continue
                if self._load.draw.random() < _VISITED_SHARE:
                    await self._stranger.visit(self._answer(action, script))
                await self._api.command(self._answer(action, script))
            if reply.turn.status in _RESUMABLE:
                await self._api.command(pb.ResumeRequest(session_id=self._id, turn_id=turn_id))

    def _answer(self, action: pb.PendingAction, script: Script) -> pb.RespondRequest | pb.ReconcileRequest:
        session_id, request_id = self._id, action.request_id
        if action.kind == pb.ACTION_KIND_APPROVAL:
            answer = pb.RespondRequest(session_id=session_id, request_id=request_id, approved=script.approves)
            if script.approves and script.edits and action.tool == "refund":
                asked = json.loads(action.arguments)
                answer.arguments = json.dumps(asked | {"label": f"{asked['label']}-edited"}).encode()
            return answer
        if action.kind == pb.ACTION_KIND_EXTERNAL:
            return pb.RespondRequest(session_id=session_id, request_id=request_id, result=YES + request_id)
        # As a person would, it looks at what really happened.
        for effect in self._load.outside.effects.rows():
            if effect["call_id"] == action.call_id:
                return pb.ReconcileRequest(
                    session_id=session_id, request_id=request_id, result=effect["proof"]
                )
        return pb.ReconcileRequest(session_id=session_id, request_id=request_id, run_again=True)
