"""`AsyncClient`. The docstrings and the headings in it make the client's reference page."""

import asyncio
import importlib.util
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
    suppress,
)
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar

from pilothouse._common.answers import is_type
from pilothouse._common.data_folder import API_KEY_VARIABLE, DataFolder
from pilothouse._common.text import storable
from pilothouse._common.tls import Tls
from pilothouse._log.events import FINAL, HELD
from pilothouse.client._connection import ApiKey, Connection, new_idempotency_key
from pilothouse.client._corrections import corrected
from pilothouse.client._encoding import (
    Image,
    Priority,
    checked_approver,
    checked_user,
    json_object,
    owner_fields,
    request_fields,
    result_text,
    timer_fields,
)
from pilothouse.client._notes import NotesClient
from pilothouse.client._schedules import SchedulesClient
from pilothouse.client._tool_worker import ToolWorker
from pilothouse.errors import Refused, StartupError, invalid, one_line
from pilothouse.types import DeliveryStatus, FailureKind, HoldKind, InputKind, RefusalReason, TurnStatus
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import inventory_pb2, webhooks_pb2
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import WhoAmIRequest, WhoAmIResponse
from pilothouse.v1.access_pb2_grpc import AccessServiceStub
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_WRONG_STATUS
from pilothouse.v1.events_pb2 import Event
from pilothouse.v1.inventory_pb2_grpc import InventoryServiceStub
from pilothouse.v1.webhooks_pb2_grpc import WebhookServiceStub

if TYPE_CHECKING:
    from pydantic import BaseModel

    from pilothouse.config import Config
    from pilothouse.plugin import Plugin
    from pilothouse.provider import Provider
    from pilothouse.tools import Tool

DEFAULT_ADDRESS = "127.0.0.1:7400"
_LONGEST_WAIT_MS = 2**32 - 1
_RATE_LIMIT_PAUSE_SECONDS = 0.25

BulkResponse = TypeVar("BulkResponse", api.ResumeAllResponse, api.CancelAllResponse)


@dataclass(frozen=True)
class Sent:
    """A receipt: the message is stored."""

    # The turn that will read it.
    turn_id: str
    input_seq: int
    # False if it is the request of a new turn.
    steered: bool
    # The held turn that keeps a new one waiting.
    held_turn_id: str = ""


class BudgetLimits(TypedDict, total=False):
    """For a turn or a session. The keys are those of `[agents.NAME.budget.turn]`."""

    steps: int
    tokens: int
    cost: float
    seconds: float


class AsyncClient(SchedulesClient, NotesClient):
    """Every method raises `Refused` when the server says no.

    While the server is away a call is repeated for `retry_for` seconds. Each change gets an
    idempotency key, so that is safe; pass your own to make it safe across your program's restarts.
    """

    # Connecting

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        api_key: ApiKey | None = None,
        *,
        retry_for: float = 30,
        tls: Tls | bool | None = None,
        pack_calls: bool = True,
    ) -> None:
        """Connects at the first call.

        `api_key` is a key, a token, or a function that returns the present one. It defaults to
        PILOTHOUSE_API_KEY, then to the key in `./.pilothouse`. `tls` defaults to the PILOTHOUSE_TLS
        variables, and `True` trusts the public authorities. With `pack_calls`, many small calls at once share
        a stream, which saves CPU on both sides: clear it if a gRPC proxy or interceptor must see each call.
        """
        if tls is None:
            tls = Tls.from_environment()
        self.address = address
        key = api_key or DataFolder().find_key(API_KEY_VARIABLE) or ""
        connection = Connection(address, key, retry_for, Tls() if tls is True else tls or None, pack_calls)
        super().__init__(connection)

    @classmethod
    @asynccontextmanager
    async def embedded(
        cls,
        config: "Config | Path | str | None" = None,
        *,
        database_url: str | None = None,
        data_dir: Path | str | None = None,
        workspace: Path | str | None = None,
        agents: Sequence[object] | Mapping[str, object] = (),
        tools: "Sequence[Tool]" = (),
        plugins: "Sequence[Plugin]" = (),
        providers: "Mapping[str, Provider] | None" = None,
    ) -> AsyncIterator[Self]:
        """Runs all of Pilothouse inside your program, until the `with` block ends.

        `config` is a file or a `Config`. `agents` are added to its own, and the first of them is the default.
        An agent sees those `tools` that it names; with no agent declared, the built-in one sees all.
        `plugins` apply to every agent, and `providers` add or replace models by name.
        Unfinished turns go on at the next start, so pass the same tools each time.
        With a PostgreSQL `database_url`, which may be your application's own, any number of processes can run
        at once. Without one here or in the settings, one process at a time uses SQLite in `data_dir`.
        """
        if not importlib.util.find_spec("pilothouse._launcher"):
            raise StartupError(
                "pilothouse-client only connects to a server; to embed one, install the full package instead"
            )
        from pilothouse._launcher.embedded import embedded
        from pilothouse.config import find_config

        config = find_config(config, agents)
        runtime = embedded(
            config,
            database_url=database_url,
            data_dir=data_dir,
            workspace=workspace,
            tools=tools,
            plugins=plugins,
            providers=providers,
        )
        async with runtime as listening, cls(listening.address, listening.api_key, tls=False) as client:
            yield client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection. Turns go on."""
        await self._connection.close()

    async def who_am_i(self) -> WhoAmIResponse:
        """Your key's name, tenant and role."""
        return await self._call(AccessServiceStub(self._connection.channel).WhoAmI, WhoAmIRequest())

    # Turns

    async def run(
        self,
        text: str = "",
        *,
        session_id: str = "",
        agent: str = "",
        user: str | None = None,
        metadata: Mapping[str, object] | None = None,
        request: "Mapping[str, object] | BaseModel | None" = None,
        images: Sequence[Image] = (),
        answer_schema: Mapping[str, object] | type | None = None,
        context: Mapping[str, object] | None = None,
        client_tools: "Sequence[Tool]" = (),
        priority: Priority = "normal",
        idempotency_key: str = "",
    ) -> api.Turn:
        """Submits a request, in a new session unless one is given, and waits as `wait` does.

        If `answer_schema` is a type, an answer that fails its validators is sent back in a new turn, up to
        three times, and then raises `Refused`.
        """
        if session_id and (agent or user is not None or metadata):
            named = "agent" if agent else "metadata" if user is None else "user"
            raise invalid(
                f"a session keeps the {named} that it was made for", f"give session_id or {named}, not both"
            )
        fields = request_fields(text, request, images, answer_schema, context, client_tools, priority)
        fields["idempotency_key"] = idempotency_key
        if not session_id:
            fields |= owner_fields(user, metadata)
            turn = (await self._call(self._sessions.Run, api.RunRequest(agent=agent, **fields))).turn
        else:
            turn = await self._submit_and_wait(session_id, fields)
        if answer_schema is str or not is_type(answer_schema):
            return turn

        async def ask_again(correction: str, key: str) -> api.Turn | None:
            name = (await self.get_session(turn.session_id)).agent
            # A decision agent would take it for a new request, and might act on it.
            if any(each.decides for each in await self.list_agents() if each.name == name):
                return None
            again = request_fields(correction, None, (), answer_schema, None, client_tools, priority)
            return await self._submit_and_wait(turn.session_id, again | {"idempotency_key": key})

        return await corrected(turn, answer_schema, ask_again)

    async def _submit_and_wait(self, session_id: str, fields: Mapping[str, Any]) -> api.Turn:
        receipt = await self._call(self._sessions.Submit, api.SubmitRequest(session_id=session_id, **fields))
        return await self.wait(session_id, receipt.turn_id)

    async def submit(
        self,
        session_id: str,
        text: str = "",
        *,
        request: "Mapping[str, object] | BaseModel | None" = None,
        images: Sequence[Image] = (),
        answer_schema: Mapping[str, object] | type | None = None,
        context: Mapping[str, object] | None = None,
        client_tools: "Sequence[Tool]" = (),
        after: timedelta | float | None = None,
        at: datetime | None = None,
        message_id: str = "",
        supersede: bool = False,
        replaces_turn_id: str = "",
        priority: Priority = "normal",
        idempotency_key: str = "",
    ) -> api.SubmitResponse:
        """Queues a turn, and returns a receipt with its `turn_id` once it is stored.

        `request` is a typed request in place of the text, and `answer_schema` the form of the answer: each is
        a dict, or made with pydantic. `images` are bytes or paths. `priority="batch"` yields to other work.
        `after`, a timedelta or seconds, or `at`, an aware datetime, sets a timer: the turn is queued only
        then, and the receipt has a `timer_id`.
        """
        submission = api.SubmitRequest(
            session_id=session_id,
            message_id=storable(message_id),
            supersede=supersede,
            replaces_turn_id=replaces_turn_id,
            idempotency_key=idempotency_key,
            **request_fields(text, request, images, answer_schema, context, client_tools, priority),
            **timer_fields(after, at),
        )
        return await self._call(self._sessions.Submit, submission)

    async def send(self, session_id: str, text: str, *, idempotency_key: str = "") -> Sent:
        """Steers the running turn or, if none is running, submits a new one. Use it for a person's messages.

        A repeat with the same key gives the first receipt, even if the session has moved on since.
        """
        key = idempotency_key or new_idempotency_key()
        session = await self.get_session(session_id)
        if session.turn_status == TurnStatus.RUNNING and (
            sent := await self._try_to_steer(session_id, session.turn_id, text, key)
        ):
            return sent
        try:
            receipt = await self.submit(session_id, text, idempotency_key=key)
        except Refused as refused:
            if refused.reason == RefusalReason.KEY_CONFLICT and (
                sent := await self._repeat_an_earlier_steer(session_id, text, key)
            ):
                return sent
            raise
        return Sent(receipt.turn_id, receipt.input_seq, steered=False, held_turn_id=receipt.held_turn_id)

    async def _try_to_steer(self, session_id: str, turn_id: str, text: str, key: str) -> Sent | None:
        """None if the turn has stopped, or if the key was used for something else."""
        try:
            receipt = await self.steer(session_id, turn_id, text, idempotency_key=key)
        except Refused as refused:
            if refused.reason in (RefusalReason.WRONG_STATUS, RefusalReason.KEY_CONFLICT):
                return None
            raise
        return Sent(turn_id, receipt.input_seq, steered=True)

    async def _repeat_an_earlier_steer(self, session_id: str, text: str, key: str) -> Sent | None:
        """The key is used, so these attempts store nothing. Only the turn that it steered gives a receipt."""
        for event in reversed(await self.events(session_id)):
            accepted = event.inbox_spliced.accepted
            is_alike = accepted.kind == InputKind.STEER and accepted.text == storable(text)
            if is_alike and (sent := await self._try_to_steer(session_id, event.turn_id, text, key)):
                return sent
        return None

    async def steer(
        self, session_id: str, turn_id: str, text: str, *, idempotency_key: str = ""
    ) -> api.SteerResponse:
        """Gives a running turn a message, which the model reads at its next step."""
        request = api.SteerRequest(
            session_id=session_id,
            turn_id=turn_id,
            text=storable(text),
            idempotency_key=idempotency_key,
        )
        return await self._call(self._sessions.Steer, request)

    async def inject(self, session_id: str, text: str, *, idempotency_key: str = "") -> api.InjectResponse:
        """Leaves a note for the model's next step. It starts no turn."""
        request = api.InjectRequest(
            session_id=session_id, text=storable(text), idempotency_key=idempotency_key
        )
        return await self._call(self._sessions.Inject, request)

    async def interrupt(
        self, session_id: str, turn_id: str, *, run_id: str = "", reason: str = "", idempotency_key: str = ""
    ) -> None:
        """Stops a turn, so that it can be resumed or cancelled."""
        request = api.InterruptRequest(
            session_id=session_id,
            turn_id=turn_id,
            run_id=run_id,
            reason=storable(reason),
            idempotency_key=idempotency_key,
        )
        await self._call(self._sessions.Interrupt, request)

    async def resume(self, session_id: str, turn_id: str, *, idempotency_key: str = "") -> api.ResumeResponse:
        """Continues an interrupted or failed turn."""
        request = api.ResumeRequest(session_id=session_id, turn_id=turn_id, idempotency_key=idempotency_key)
        return await self._call(self._sessions.Resume, request)

    async def cancel(
        self, session_id: str, turn_id: str, *, reason: str = "", idempotency_key: str = ""
    ) -> None:
        """Ends a turn for good."""
        request = api.CancelRequest(
            session_id=session_id,
            turn_id=turn_id,
            reason=storable(reason),
            idempotency_key=idempotency_key,
        )
        await self._call(self._sessions.Cancel, request)

    async def start(self, session_id: str, *, idempotency_key: str = "") -> list[str]:
        """Runs the turns that are queued under `dispatch = "manual"`, and returns their ids."""
        request = api.StartRequest(session_id=session_id, idempotency_key=idempotency_key)
        return list((await self._call(self._sessions.Start, request)).released_turn_ids)

    async def resume_all(
        self,
        *,
        held: HoldKind = HoldKind.FAILED,
        agent: str = "",
        failure_kinds: Sequence[FailureKind] = (),
        dry_run: bool = False,
        cutoff: str = "",
        idempotency_key: str = "",
    ) -> api.ResumeAllResponse:
        """Resumes each matching turn of your tenant once, and does not wait for them.

        A dry run changes nothing. Pass its `cutoff` to leave out the turns that were held after it.
        """
        request = api.ResumeAllRequest(
            filter=api.HeldTurnFilter(held=held, agent=storable(agent), failure_kinds=failure_kinds),
            dry_run=dry_run,
            cutoff=cutoff,
            idempotency_key=idempotency_key,
        )
        return await self._every_page(self._sessions.ResumeAll, request, api.ResumeAllResponse())

    async def cancel_all(
        self,
        *,
        held: HoldKind = HoldKind.FAILED,
        agent: str = "",
        failure_kinds: Sequence[FailureKind] = (),
        reason: str = "",
        dry_run: bool = False,
        cutoff: str = "",
        idempotency_key: str = "",
    ) -> api.CancelAllResponse:
        """Ends the matching turns for good. They are chosen as for `resume_all`."""
        request = api.CancelAllRequest(
            filter=api.HeldTurnFilter(held=held, agent=storable(agent), failure_kinds=failure_kinds),
            reason=storable(reason),
            dry_run=dry_run,
            cutoff=cutoff,
            idempotency_key=idempotency_key,
        )
        return await self._every_page(self._sessions.CancelAll, request, api.CancelAllResponse())

    async def _every_page(
        self,
        method: Callable[..., Awaitable[BulkResponse]],
        request: api.ResumeAllRequest | api.CancelAllRequest,
        total: BulkResponse,
    ) -> BulkResponse:
        while True:
            try:
                page = await self._call(method, request)
            except Refused as refused:
                # The pages alone may pass the tenant's request rate.
                if refused.reason != RefusalReason.RATE_LIMITED:
                    raise
                await asyncio.sleep(_RATE_LIMIT_PAUSE_SECONDS)
                continue
            total.MergeFrom(page)
            if not page.next_page_token:
                total.ClearField("next_page_token")
                return total
            request.page_token = page.next_page_token

    async def get_turn(self, session_id: str, turn_id: str) -> api.Turn:
        """The turn as it stands, with its `status`, `answer`, `failure` and `usage`."""
        request = api.GetTurnRequest(session_id=session_id, turn_id=turn_id)
        return (await self._call(self._sessions.GetTurn, request)).turn

    async def wait(
        self, session_id: str, turn_id: str, *, timeout: float | None = None, until_final: bool = False
    ) -> api.Turn:
        """Waits until the turn ends, is held, is behind a held one, or the time is up. Check its `status`."""
        ends_at = None if timeout is None else time.monotonic() + timeout
        request = api.AwaitRequest(session_id=session_id, turn_id=turn_id, until_final=until_final)
        connection = self._connection
        if not connection.has_answered:
            await self._reach(session_id)
        while True:
            if ends_at is not None:
                left_ms = min((ends_at - time.monotonic()) * 1000, _LONGEST_WAIT_MS)
                request.timeout_ms = max(1, math.ceil(left_ms))
            try:
                return (await connection.call_once(self._sessions.Await, request)).turn
            except Refused as refused:
                await connection.pause_or_raise(refused)
            await self._reach(session_id)

    async def follow(
        self, session_id: str, turn_id: str, after: int | None = None
    ) -> AsyncGenerator[Event, None]:
        """Iterates over a turn's events, from its first or after a seq, until `wait` would return."""
        turn = await self.get_turn(session_id, turn_id)
        if turn.HasField("due_time"):
            turn = await self._after_its_timer(session_id, turn_id)
        if not turn.input_seq:
            return  # Its timer was cancelled.
        after = turn.input_seq - 1 if after is None else after
        # A hold in the log may have been lifted since. Only the present one ends the stream.
        last_seq = await self._seq_if_stopped(session_id, turn_id)
        if last_seq is not None and after >= last_seq:
            return
        async with aclosing(self.watch(session_id, after)) as events:
            async for event in events:
                if event.turn_id == turn_id:
                    yield event
                if event.turn_id == turn_id and event.HasField("turn_end"):
                    return
                if last_seq is None and event.HasField("turn_hold"):
                    last_seq = await self._seq_if_stopped(session_id, turn_id)
                if last_seq is not None and event.seq >= last_seq:
                    return

    async def _after_its_timer(self, session_id: str, turn_id: str) -> api.Turn:
        last_seq = (await self.get_session(session_id)).last_seq
        if (await self.get_turn(session_id, turn_id)).HasField("due_time"):
            async with aclosing(self.watch(session_id, last_seq)) as events:
                async for event in events:
                    if event.timer_end.turn_id == turn_id:
                        break
        return await self.get_turn(session_id, turn_id)

    async def _seq_if_stopped(self, session_id: str, turn_id: str) -> int | None:
        """The end of the log, if the turn is now final, held or behind a held one."""
        # One read, so that the status and the seq are of the same moment.
        session = await self.get_session(session_id)
        current = turn_id == session.turn_id and session.turn_status not in FINAL
        live = current or turn_id in session.queued_turn_ids
        return session.last_seq if not live or session.turn_status in HELD else None

    # Timers

    async def list_timers(
        self, session_id: str | None = None, *, user: str | None = None
    ) -> AsyncGenerator[api.Timer, None]:
        """Iterates over the timers that wait, the soonest first: a session's, a user's or the tenant's."""
        if session_id == "":
            raise invalid("the session id is empty", "leave it out to list the timers of all sessions")
        request = api.ListTimersRequest(
            session_id=session_id or "", user="" if user is None else checked_user(user), page_size=200
        )
        while True:
            page = await self._call(self._sessions.ListTimers, request)
            for timer in page.timers:
                yield timer
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def cancel_timer(
        self, session_id: str, timer_id: str, *, reason: str = "", idempotency_key: str = ""
    ) -> None:
        """Cancels a timer, also one that has fired if its turn is still queued."""
        request = api.CancelTimerRequest(
            session_id=session_id, timer_id=timer_id, reason=storable(reason), idempotency_key=idempotency_key
        )
        await self._call(self._sessions.CancelTimer, request)

    # Approvals and external results

    async def pending(self, session_id: str) -> list[api.PendingAction]:
        """What the turn and its subagents wait for: each `kind` is APPROVAL, EXTERNAL or RECONCILE."""
        return list(
            (
                await self._call(self._sessions.ListPending, api.ListPendingRequest(session_id=session_id))
            ).actions
        )

    async def respond(
        self,
        session_id: str,
        request_id: str,
        *,
        approved: bool | None = None,
        arguments: Mapping[str, object] | None = None,
        on_behalf_of: str = "",
        result: object = None,
        reason: str = "",
        is_error: bool = False,
        idempotency_key: str = "",
    ) -> api.RespondResponse:
        """Answers a pending action: `approved` for an approval, or a `result` for an external tool.

        The model reads the `reason` of a denial. A result is text, or any JSON value but `None`.
        With an approval, `arguments` replace all of the model's. `on_behalf_of` names the person who decided,
        for the log.
        """
        if approved not in (None, True, False):
            raise invalid(f"approved is {approved!r}", "give True or False")
        if approved is not None and result is not None:
            raise invalid("the answer is of two kinds", "give either approved or result, not both")
        request = api.RespondRequest(
            session_id=session_id,
            request_id=request_id,
            reason=storable(reason),
            is_error=is_error,
            arguments=json_object(arguments, "argument list", 'a dict such as {"cents": 500}'),
            on_behalf_of=checked_approver(on_behalf_of),
            idempotency_key=idempotency_key,
        )
        if approved is not None:
            request.approved = approved
        elif result is not None:
            request.result = result_text(result)
        return await self._call(self._sessions.Respond, request)

    async def reconcile(
        self,
        session_id: str,
        request_id: str,
        *,
        reason: str,
        result: object = None,
        run_again: bool = False,
        is_error: bool = False,
        on_behalf_of: str = "",
        idempotency_key: str = "",
    ) -> api.ReconcileResponse:
        """Settles a call that a crash cut off: give its `result`, or `run_again` if it took no effect."""
        if run_again and result is not None:
            raise invalid("the call has two outcomes", "give either result or run_again, not both")
        request = api.ReconcileRequest(
            session_id=session_id,
            request_id=request_id,
            reason=storable(reason),
            is_error=is_error,
            on_behalf_of=checked_approver(on_behalf_of),
            idempotency_key=idempotency_key,
        )
        if run_again:
            request.run_again = True
        elif result is not None:
            request.result = result_text(result)
        return await self._call(self._sessions.Reconcile, request)

    # The queue

    async def inputs(self, session_id: str) -> list[api.QueuedInput]:
        """The inputs that no model has seen yet, in the order that they wait."""
        request = api.ListInputsRequest(session_id=session_id)
        return [each async for each in self._each(self._sessions.ListInputs, request, "inputs")]

    async def edit_input(
        self, session_id: str, input_seq: int, text: str, *, idempotency_key: str = ""
    ) -> int:
        """Changes a waiting input, which keeps its place. Returns its new seq."""
        request = api.EditInputRequest(
            session_id=session_id,
            input_seq=input_seq,
            text=storable(text),
            idempotency_key=idempotency_key,
        )
        return (await self._call(self._sessions.EditInput, request)).input_seq

    async def remove_input(self, session_id: str, input_seq: int, *, idempotency_key: str = "") -> None:
        """Removes a waiting input. Removing a request cancels its turn."""
        request = api.RemoveInputRequest(
            session_id=session_id, input_seq=input_seq, idempotency_key=idempotency_key
        )
        await self._call(self._sessions.RemoveInput, request)

    async def compact(self, session_id: str, focus: str = "", *, idempotency_key: str = "") -> str:
        """Queues a turn that summarises the history, and returns its id. `focus` says what to keep."""
        request = api.CompactRequest(
            session_id=session_id, focus=storable(focus), idempotency_key=idempotency_key
        )
        return (await self._call(self._sessions.Compact, request)).turn_id

    # Goals and budgets

    async def set_goal(
        self, session_id: str, objective: str, *, max_rounds: int = 0, idempotency_key: str = ""
    ) -> api.Goal:
        """The session then submits turns to itself, 20 at most unless `max_rounds` says otherwise."""
        request = api.SetGoalRequest(
            session_id=session_id,
            objective=storable(objective),
            max_rounds=max_rounds,
            idempotency_key=idempotency_key,
        )
        return (await self._call(self._sessions.SetGoal, request)).goal

    async def clear_goal(self, session_id: str, *, reason: str = "", idempotency_key: str = "") -> None:
        """Ends the session's goal."""
        request = api.ClearGoalRequest(
            session_id=session_id, reason=storable(reason), idempotency_key=idempotency_key
        )
        await self._call(self._sessions.ClearGoal, request)

    async def wait_for_goal(
        self, session_id: str, *, timeout: float | None = None, until_final: bool = False
    ) -> api.Goal:
        """Waits until the goal ends and its last turn stops. A held turn or a timeout leaves it active."""
        session = await self.get_session(session_id)
        if not session.HasField("goal"):
            raise Refused(REFUSAL_REASON_WRONG_STATUS, f"session {session_id} has no goal", "set one first")
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._until_goal_stops(session, until_final)
        return (await self.get_session(session_id)).goal

    async def _until_goal_stops(self, session: api.Session, until_final: bool) -> None:
        while session.goal.status == ev.GOAL_STATUS_ACTIVE:
            if session.turn_status in HELD and not until_final:
                return
            async with aclosing(self.watch(session.session_id, session.last_seq)) as events:
                async for event in events:
                    if event.HasField("goal_end") or event.HasField("turn_hold"):
                        break
            session = await self.get_session(session.session_id)
        if session.turn_id and session.turn_status not in FINAL | {ev.TURN_STATUS_QUEUED}:
            await self.wait(session.session_id, session.turn_id, until_final=until_final)

    async def set_budget(
        self,
        session_id: str,
        *,
        turn: BudgetLimits | None = None,
        session: BudgetLimits | None = None,
        reset: bool = False,
        idempotency_key: str = "",
    ) -> ev.Budget:
        """Sets the limits that it names, and returns all in force. `reset` first restores the agent's.

        `turn` and `session` are dicts with any of `steps`, `tokens`, `cost` and `seconds`.
        """
        try:
            budget = ev.Budget(
                turn=ev.Allowance(**turn) if turn else None,
                session=ev.Allowance(**session) if session else None,
            )
        except (TypeError, ValueError) as error:
            raise invalid(
                f"the limits are not valid ({one_line(error)})",
                'give a dict such as {"steps": 50, "tokens": 200_000, "cost": 1.5, "seconds": 600}',
            ) from None
        request = api.SetBudgetRequest(
            session_id=session_id, budget=budget, reset=reset, idempotency_key=idempotency_key
        )
        return (await self._call(self._sessions.SetBudget, request)).budget

    # Agents and webhooks

    async def list_agents(self) -> list[api.AgentSummary]:
        """The server's agents, the default first."""
        return list((await self._call(self._sessions.ListAgents, api.ListAgentsRequest())).agents)

    def serve_tools(
        self, tools: "Sequence[Tool]", *, max_calls: int = 32, name: str = "", grace: float = 20
    ) -> AbstractAsyncContextManager[None]:
        """Runs the calls of these tools in your process, until the `with` block ends. It needs an admin key.

        The server's config lists them in `[tools] remote`. Async tools run on this event loop, and sync ones
        on threads, at most `max_calls` at once. `name` is for the inventory: by default, the host and process
        id. On exit, running calls get `grace` seconds to finish.
        """
        return ToolWorker(self._connection, tools, max_calls, name, grace)

    async def agent_tools(self, agent: str = "") -> inventory_pb2.ListAgentToolsResponse:
        """An agent's `tools`, and the state of the MCP `servers` that some of them come from."""
        stub = InventoryServiceStub(self._connection.channel)
        return await self._call(stub.ListAgentTools, inventory_pb2.ListAgentToolsRequest(agent=agent))

    def list_deliveries(
        self,
        *,
        session_id: str = "",
        status: webhooks_pb2.DeliveryStatus.ValueType = DeliveryStatus.UNSPECIFIED,
        page_size: int = 0,
    ) -> AsyncGenerator[webhooks_pb2.Delivery, None]:
        """Iterates over the deliveries to webhooks, newest first."""
        request = webhooks_pb2.ListDeliveriesRequest(
            session_id=session_id, status=status, page_size=page_size
        )
        return self._each(WebhookServiceStub(self._connection.channel).ListDeliveries, request, "deliveries")

    async def redeliver(self, delivery_id: str) -> webhooks_pb2.Delivery:
        """Sends a delivery again."""
        request = webhooks_pb2.RedeliverRequest(delivery_id=delivery_id)
        return (await self._call(WebhookServiceStub(self._connection.channel).Redeliver, request)).delivery
