"""One session with no service around it: a clock, a log, and the checks that every commit must pass."""

import copy
import hashlib

from pilothouse._common.limits import ISOLATED_FROM_LEVEL
from pilothouse._log.history import History, history
from pilothouse.errors import Refused
from pilothouse.v1 import crashes_pb2 as cr
from pilothouse.v1 import errors_pb2 as errors
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_session.core import queries
from pilothouse_session.core.change import DecisionContext
from pilothouse_session.core.decide import decide
from pilothouse_session.core.recovery import Repair
from pilothouse_session.core.timers import DueTimer, Fire
from pilothouse_session.v1.state_pb2 import State
from tests.session.core.log_model import MAX_TIMERS, LogModel, due_ms

LEASE_MS = 10_000


class World:
    def __init__(self, *, manual=False, background=False, session_id="ses_1"):
        self.state = State(session_id=session_id, agent="assistant", created_ms=1)
        self.log = []
        self.history = History()
        self.model = LogModel()
        self.now_ms = 1_000_000
        self.runner = "runner-1"
        self.manual = manual
        self.background = background
        self.refusals = []
        self._minted = 0

    def copy(self):
        twin = copy.copy(self)
        twin.log, twin.refusals = list(self.log), []
        twin.history, twin.model = history(self.log), self.model.copy()
        return twin

    def mint(self, kind):
        self._minted += 1
        kind = "ses_1" if kind == "ses" else kind
        return f"{kind}{self.state.session_id[5:]}_{self._minted:06}"

    def decide(self, command):
        """What the command would do. Nothing is committed."""
        context = DecisionContext(
            self.now_ms, LEASE_MS, self.mint, lambda: self.runner, self.manual, max_timers=MAX_TIMERS
        )
        return decide(self.state, command, context)

    def send(self, command):
        """Commits a command, and returns its reply or its refusal."""
        state_before, command_before = self.state.SerializeToString(), copy.copy(command)
        expected = self.model.refusal_for(command, self.now_ms)
        try:
            decision = self.decide(command)
        except Refused as refused:
            assert refused.message and refused.way_out
            self._check_refusal(command, refused.reason, expected)
            self.refusals.append(refused.reason)
            return refused
        finally:
            assert (self.state.SerializeToString(), command) == (state_before, command_before)
        assert expected is None, f"{command} was let through"
        if isinstance(command, wk.Append | wk.RenewRun) or (
            isinstance(command, wk.Dispatch) and decision.batch.events
        ):
            assert self.holds_lease(command.epoch), "a write without the lease was let through"
        if isinstance(command, wk.Dispatch) and any(
            e.HasField("tool_dispatch") for e in decision.batch.events
        ):
            allowed = hashlib.sha256(self.model.calls[command.dispatch.call_id].arguments).hexdigest()
            assert command.arguments_hash == allowed, "dispatched with other arguments than were approved"
        self.state = decision.state
        for event in decision.batch.events:
            if (accepted := event.inbox_spliced.accepted).trigger.timer_id:
                assert accepted.manual == self.manual, "a timer's turn ignores manual dispatch"
            self.model.record(event)
            self.history.apply(event)
            self.log.append(event)
        return decision.reply

    def _check_refusal(self, command, reason, expected):
        if isinstance(command, wk.Append | wk.RenewRun | wk.Dispatch):
            assert (reason, self.holds_lease(command.epoch)) == (errors.REFUSAL_REASON_STALE_RUN, False)
        elif reason == errors.REFUSAL_REASON_BODY_RUNNING:
            assert self.model.pending[command.request_id].needs == api.ACTION_KIND_RECONCILE
        elif reason == errors.REFUSAL_REASON_OVER_BUDGET and expected is None:
            assert self.model.is_out_of_steps or self.model.budget.turn.HasField("seconds")
        else:
            assert reason == expected

    def holds_lease(self, epoch):
        return bool(self.model.run_id) and epoch == self.model.epoch

    def submit(self, text="Go.", **options):
        return self.send(api.SubmitRequest(text=text, **options)).turn_id

    def sweep(self, *, outage=False):
        """Like the service, it sees only what the store indexes, where a deadline of 0 means none."""
        deadline = queries.next_deadline_ms(self.state)
        if deadline and deadline <= self.now_ms:
            ends = {each.lease_until_ms for each in (self.state, *self.state.calls)}
            self.send(Repair(self.now_ms, excused_ms=ends if outage else set()))
            if (fire := self.read_due_timers()).timers:
                self.send(fire)
        if self.runner and queries.wants_runner(self.state):
            self.send(Repair())

    def read_due_timers(self):
        due = [timer.input for timer in self.model.timers_in_order if due_ms(timer) <= self.now_ms]
        return Fire([DueTimer(request.trigger.timer_id, request) for request in due])

    def lapse(self, *, outage=False):
        """Nobody heartbeats for a whole lease."""
        self.now_ms += LEASE_MS + 1
        self.sweep(outage=outage)

    def isolate(self, call_id="", stage=cr.ISOLATION_STAGE_ALONE):
        """Says what a worker would of the run or the call, if that is a suspect to retry apart."""
        suspect = (queries.find_call(self.state, call_id) or self.state).suspect
        if self.model.run_id and suspect.suspicion.level >= ISOLATED_FROM_LEVEL:
            self.send(cr.Isolate(epoch=self.model.epoch, call_id=call_id, stage=stage))

    def logged(self, kind):
        return [getattr(event, kind) for event in self.log if event.HasField(kind)]

    @property
    def status(self):
        return ev.TurnStatus.Name(self.model.status).removeprefix("TURN_STATUS_").lower()
