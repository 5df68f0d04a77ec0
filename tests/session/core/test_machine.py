"""Random clients, workers, crashes and time against the pure core. World and LogModel check each commit."""

import copy
import random
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from pilothouse._log.events import enum_word
from pilothouse._log.transcript import Transcript, transcript
from pilothouse.v1 import errors_pb2 as errors
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_session.core import queries, views
from pilothouse_session.core.change import timestamp
from pilothouse_session.core.recovery import Repair
from pilothouse_session.v1.commands_pb2 import EditInputRequest
from tests.session.core import unblocking
from tests.session.core.fake_workers import APPROVAL_TTL_MS, SHOWN, FakeWorkers, result
from tests.session.core.log_model import HELD, due_ms
from tests.session.core.world import LEASE_MS, World
from tests.support.audit import assert_state_is_the_fold

CALLS = st.lists(st.sampled_from([*SHOWN, "write", "hidden"]), max_size=3)
EDITS = st.sampled_from([b"", b"{ }", b'{"n": 1.0}', b'{"n": 7}'])
PICK = st.integers(0, 7)
DELAYS = st.sampled_from([0, 1, LEASE_MS, APPROVAL_TTL_MS])
RACES = ("steer", "inject", "interrupt", "cancel", "lapse")
TROUBLES = (
    *("lapse", "outage", "runner dies", "heartbeat", "result", "gave up", "overran"),
    *("interrupt", "cancel", "resume", "yes", "no"),
)

reached = Counter()
# The kinds of state from which both ways out have been walked.
escaped = set()


def in_a_run(machine):
    return bool(machine.world.model.run_id)


def pick(items, index):
    """Low indexes favour the latest."""
    return items[-1 - index % len(items)]


class Session(RuleBasedStateMachine):
    @initialize(
        manual=st.sampled_from([False, False, False, True]),
        background=st.sampled_from([False, False, True]),
        calls=CALLS,
        writes=st.integers(0, 7),
    )
    def begin(self, manual, background, calls, writes):
        self.world = World(manual=manual, background=background)
        self.workers = FakeWorkers(self.world)
        self.turns = [self.world.submit()]
        self.viewers = []
        self.work(calls, writes)

    def _turn(self, index):
        """Mostly the current one."""
        return self.world.model.turn_id if index < 5 else pick([*self.turns, "turn_none"], index)

    # Clients

    @rule(supersede=st.booleans(), calls=CALLS, writes=st.integers(0, 7))
    def submit(self, supersede, calls, writes):
        held = self.world.status in ("suspended", "interrupted", "failed") and self.world.model.turn_id
        self.turns.append(self.world.submit(supersede=supersede))
        if held:
            assert (held in self.world.model.ended) == supersede
            reached["superseded"] += supersede
        self.work(calls, writes)

    @rule(turn=PICK)
    def steer(self, turn=0):
        self._send_input(api.SteerRequest(turn_id=self._turn(turn), text="Rather this."))

    @rule()
    def inject(self):
        seq = self.world.model.seq
        self._send_input(api.InjectRequest(text="For reference."))
        assert not any(event.HasField("step_start") for event in self.world.log[seq:])

    @rule(which=PICK, edit=st.booleans())
    def change_an_input(self, which, edit):
        accepted = [event for event in self.world.log if event.inbox_spliced.HasField("accepted")]
        event = pick(accepted, which)
        if edit:
            original = event.inbox_spliced.accepted
            reply = self.world.send(EditInputRequest(input_seq=event.seq, text="Edited.", original=original))
            reached["edited"] += isinstance(reply, api.EditInputResponse)
        else:
            self.world.send(api.RemoveInputRequest(input_seq=event.seq))
            assert event.seq not in self.world.model.waiting

    def _send_input(self, command):
        if isinstance(receipt := self.world.send(command), api.SteerResponse | api.InjectResponse):
            assert receipt.input_seq in self.world.model.waiting

    @rule(turn=PICK, run=st.sampled_from(["any", "current", "stale"]))
    def interrupt(self, turn=0, run="any"):
        run_id = {"any": "", "current": self.world.model.run_id, "stale": "run_old"}[run]
        reply = self.world.send(api.InterruptRequest(turn_id=self._turn(turn), run_id=run_id))
        if isinstance(reply, api.InterruptResponse):
            assert self.world.status == "interrupted"
            if self.world.model.pending:
                self.resume(0, (), writes=0)

    @rule(turn=PICK)
    def cancel(self, turn=0):
        turn_id = self._turn(turn)
        if isinstance(self.world.send(api.CancelRequest(turn_id=turn_id)), api.CancelResponse):
            assert self.world.model.ended[turn_id] == ev.TURN_STATUS_CANCELLED

    @precondition(lambda self: self.world.model.turn_id)
    @rule(turn=PICK, calls=CALLS, writes=st.integers(0, 7))
    def resume(self, turn, calls, writes):
        self.world.send(api.ResumeRequest(turn_id=self._turn(turn)))
        self.work(calls, writes)

    @precondition(lambda self: self.world.manual)
    @rule()
    def start(self):
        model = self.world.model
        waiting = [turn_id for turn_id in model.queue if turn_id in model.unreleased.values()]
        assert self.world.send(api.StartRequest()).released_turn_ids == waiting

    @precondition(lambda self: self.world.model.unanswered)
    @rule(which=PICK, yes=st.booleans(), writes=st.integers(0, 3), arguments=EDITS)
    def answer(self, which, yes, writes, arguments=b""):
        request_id, call = pick(list(self.world.model.unanswered.items()), which)
        for wrong_kind in set(api.ActionKind.values()[1:]) - {call.needs}:
            self.world.send(_answer(wrong_kind, request_id, yes))
        reply = self.world.send(_answer(call.needs, request_id, yes, arguments))
        if call.later_call_id and isinstance(reply, api.RespondResponse):
            assert reply.turn_id == call.later_turn_id
            self.turns.append(reply.turn_id)
        self.work((), writes)

    @rule(
        arguments=EDITS,
        then=st.sampled_from(["work", "stale", "cannot run", "withdraw", "cancel"]),
        dice=st.integers(),
    )
    def approve_a_call_and_trouble_it(self, arguments, then, dice):
        model, workers = self.world.model, self.workers
        self._get_a_run()
        for _ in range(12):
            if not model.unanswered:
                workers.work(["pay", "pay"])
        if not model.unanswered:
            return
        self.answer(0, yes=True, writes=0, arguments=arguments)
        if then == "withdraw":
            self.withdraw(0)
        elif then == "cancel":
            self.cancel(5 + dice % 3)
        for _ in range(12):
            ready = [
                i for i, call in model.calls.items() if call.approved and call.may_run and not call.request_id
            ]
            if not (ready and model.run_id):
                workers.work()
            elif then == "cannot run":
                workers.cannot_run(ready[0])
                break
            elif then == "stale":
                # As the model made it, whatever has been approved since.
                claim = workers.claim(next(c for c in self.world.history.step.calls if c.call_id == ready[0]))
                claim.epoch = model.epoch
                reached["unedited dispatch"] += workers.send(claim).verdict == wk.VERDICT_WAIT
                break
        for trouble in random.Random(dice).choices(TROUBLES, k=2):
            self._happen(trouble)

    @precondition(lambda self: self.world.model.parked)
    @rule(which=PICK)
    def withdraw(self, which):
        model = self.world.model
        if others := [
            i for i, call in model.parked.items() if model.run_id and call.later_turn_id != model.turn_id
        ]:
            call = model.parked[call_id := pick(others, which)]
            self.workers.withdraw(call_id)
            assert (call_id in model.parked) != call.may_run
            if call.approved:
                assert model.ended[call.later_turn_id] == ev.TURN_STATUS_CANCELLED
                reached["withdrawn after its approval"] += 1

    @rule(which=PICK, kind=st.sampled_from(api.ActionKind.values()[1:]), yes=st.booleans())
    def answer_carelessly(self, which, kind, yes):
        settled = [decided.request_id for decided in self.world.logged("approval_decided")]
        self.world.send(_answer(kind, pick(["", *settled, *self.world.model.pending], which), yes))

    @rule()
    def open_a_viewer(self):
        stored = transcript(self.world.log)
        wire = api.GetSnapshotResponse(entries=stored.entries, watermark=stored.watermark).SerializeToString()
        snapshot = api.GetSnapshotResponse.FromString(wire)
        self.viewers.append(Transcript(snapshot.entries, snapshot.watermark))

    # The runner

    @precondition(in_a_run)
    @rule(calls=CALLS, writes=st.integers(1, 7))
    def work(self, calls, writes):
        for _ in range(writes):
            self.workers.work(calls)
            self.check_state()

    def _get_a_run(self):
        """Left to chance, most sessions would stay held or queued, and the deep states would be rare."""
        if not self.world.model.turn_id and not self.world.model.queue:
            self.turns.append(self.world.submit())
        if self.world.status in ("interrupted", "failed"):
            self.world.send(api.ResumeRequest(turn_id=self.world.model.turn_id))
        self.world.sweep()
        return in_a_run(self)

    @rule(race=st.sampled_from(RACES), at=st.sampled_from(["end_run", "begin_step", "now"]))
    def write_while_something_happens(self, race, at):
        """The write is planned first, and arrives second."""
        if not self._get_a_run():
            return
        command = self.workers.plan()
        while at != "now" and not (isinstance(command, wk.Append) and command.HasField(at)):
            self.workers.send(command)
            if not in_a_run(self):
                return
            command = self.workers.plan()
        self._happen(race)
        run_id = self.world.model.run_id
        self.workers.send(command)
        if race == "steer" and at == "end_run" and command.end_run.outcome == ev.RUN_OUTCOME_COMPLETED:
            assert self.world.model.run_id == run_id
            reached["steer at the end"] += 1
        if race in ("steer", "inject") and at == "begin_step":
            assert not self.world.model.in_step
            reached["input as a step begins"] += 1

    @rule(calls=CALLS, tool=st.sampled_from(["write", "read", "write", "glance"]), dice=st.integers())
    def start_a_tool_and_trouble_it(self, calls, tool, dice):
        self._get_a_run()
        for _ in range(12):
            if not self.world.model.tools_running:
                self.workers.work([*calls, tool])
        for trouble in random.Random(dice).choices(TROUBLES, k=5):
            self._happen(trouble)
            self.check_state()

    @rule(race=st.sampled_from(["retry", "interrupt", "cancel", "lapse", "steer"]))
    def trouble_an_answer(self, race):
        self._get_a_run()
        for _ in range(4):
            if not (self.world.history.step and self.world.history.step.chunks):
                self.workers.work()
        self._happen(race)

    @rule(calls=CALLS, ms=st.sampled_from([APPROVAL_TTL_MS, APPROVAL_TTL_MS - 1]), swept=st.booleans())
    def answer_an_approval_late(self, calls, ms, swept):
        self._get_a_run()
        for _ in range(12):
            if not self.world.model.unanswered:
                self.workers.work(["peek", *calls])
        self.pass_time(ms, runner_lives=True, tools_live=True, sweep="sweep" if swept else "none")
        self._happen("yes")

    def _happen(self, what):
        match what:
            case "retry":
                self.hook_or_failure(what)
            case "lapse" | "outage":
                self.world.lapse(outage=what == "outage")
            case "heartbeat":
                self.pass_time(1, runner_lives=False, tools_live=True, sweep="none")
            case "runner dies":
                self.pass_time(LEASE_MS + 1, runner_lives=False, tools_live=True, sweep="sweep")
            case "result" | "gave up" | "overran":
                if self._running_tools():
                    self.finish_a_tool(0, what)
            case "yes" | "no":
                if self.world.model.unanswered:
                    self.answer(0, what == "yes", writes=2)
            case "resume":
                self.resume(0, (), writes=1)
            case _:
                getattr(self, what)()

    @rule(how=st.sampled_from(["reject", "drain", "fail", "interrupt", "steer", "context", "retry"]))
    def hook_or_failure(self, how):
        if not self._get_a_run():
            return
        workers, history = self.workers, self.world.history
        added = [ev.Input(text="From a hook.", plugin="hook")]
        match how:
            case "drain":
                workers.end_run(ev.RUN_OUTCOME_DRAINED)
            case "fail":
                workers.end_run(ev.RUN_OUTCOME_FAILED, failure=ev.Failure(kind=ev.FAILURE_KIND_SERVER))
            case "interrupt":
                workers.end_run(ev.RUN_OUTCOME_INTERRUPTED, reason="Wait.")
            case "steer":
                workers.send(workers.append(steers=added))
            case _ if history.step:
                if history.step.answer is None and history.header_in_run:
                    workers.send(workers.append(ev.Event(llm_retry=ev.LlmRetry(retry=1))))
            case "context":
                command = workers.plan()
                if command.HasField("begin_step"):
                    command.begin_step.context.extend(added)
                workers.send(command)
            case _:
                workers.end_run(
                    ev.RUN_OUTCOME_REJECTED, reason="No.", rejected_seqs=history.next_step_inputs()
                )

    @precondition(lambda self: self.workers.sent)
    @rule(which=PICK)
    def repeat_a_write(self, which):
        command, seq = pick(self.workers.sent, which), self.world.model.seq
        self.world.send(command)
        if isinstance(command, wk.Append):
            assert self.world.model.seq == seq
            reached["repeated append"] += self.world.holds_lease(command.epoch)

    @precondition(lambda self: in_a_run(self) and self.world.model.epoch > 1)
    @rule()
    def wake_a_paused_runner(self):
        """It writes just what the present run would, under an old epoch."""
        step, workers = self.world.history.step, FakeWorkers(self.world)
        commands = [workers.append(end_run=wk.EndRun(outcome=ev.RUN_OUTCOME_DRAINED)), wk.RenewRun()]
        commands += [workers.claim(call) for call in step.open_calls] if step else []
        for command in commands:
            command.epoch = self.world.model.epoch - 1
            assert self.world.send(command).reason == errors.REFUSAL_REASON_STALE_RUN
            reached["stale dispatch"] += isinstance(command, wk.Dispatch)

    # Tools

    def _running_tools(self):
        return [attempt for attempt, claim in self.workers.running_tools.items() if claim.name != "glance"]

    @precondition(_running_tools)
    @rule(which=PICK, how=st.sampled_from(["result", "result", "gave up", "overran"]))
    def finish_a_tool(self, which, how):
        attempt_id = pick(self._running_tools(), which)
        finish = wk.FinishBody(attempt_id=attempt_id, still_running=how == "overran")
        if how == "result":
            finish.result.CopyFrom(result())
        if how != "overran":
            del self.workers.running_tools[attempt_id]
        self.workers.send(finish)

    @precondition(lambda self: in_a_run(self) and self.world.model.calls)
    @rule(which=PICK)
    def dispatch_on_another_replica(self, which):
        call = pick(self.world.history.step.open_calls, which)
        claim = self.workers.claim(call)
        claim.epoch = self.world.model.epoch
        if call.name != "glance":
            self.workers.send(claim)

    # Timers

    @rule(delays=st.lists(DELAYS, min_size=1, max_size=4), as_time=st.booleans())
    def set_timers(self, delays, as_time=False):
        world = self.world
        for ms in delays:
            # A time that has passed is due at once.
            when = {"at": timestamp(world.now_ms + (ms or -5))} if as_time else {"after": ms / 1000}
            receipt = world.send(api.SubmitRequest(text="Later.", **when))
            if isinstance(receipt, api.SubmitResponse):
                timer = world.model.timers[receipt.timer_id]
                assert (timer.turn_id, due_ms(timer)) == (receipt.turn_id, world.now_ms + ms)
                self.turns.append(receipt.turn_id)

    @rule(ms=DELAYS, cancels=st.lists(PICK, max_size=2))
    def follow_up(self, ms, cancels):
        world, workers = self.world, self.workers
        self._get_a_run()
        for _ in range(8):
            if not world.model.calls:
                workers.work(["glance"])
        if not (in_a_run(self) and world.model.calls):
            return
        trigger = ev.Trigger(timer_id=world.mint("timer"), due_time=timestamp(world.now_ms + ms))
        # The second time is the same call after a crash.
        for _ in range(2):
            workers.send(
                workers.append(ev.Event(timer_set={"input": {"text": "Check.", "trigger": trigger}}))
            )
        self.turns.append(world.model.timers[trigger.timer_id].turn_id)
        for which in cancels:
            timer_id, timer = pick(list(world.model.all_timers.items()), which)
            stays = timer_id in world.model.unstarted_timers and not timer.input.trigger.by_agent
            workers.send(workers.append(ev.Event(timer_end={"timer_id": timer_id})))
            assert (timer_id in world.model.unstarted_timers) == stays
            reached["an agent cancels a client's timer"] += stays

    @rule(ms=DELAYS, dice=st.integers())
    def fire_timers_while_something_happens(self, ms, dice):
        """Two replicas have read what is due. The race comes before their commits, or between them."""
        world, model, chance = self.world, self.world.model, random.Random(dice)
        self.set_timers([ms, ms])
        world.now_ms += ms
        fire, seq = world.read_due_timers(), model.seq
        if is_between := chance.random() < 0.5:
            world.send(fire)
        timer_id, timer = pick(list(model.all_timers.items()), chance.randrange(3))
        race = chance.choice(["cancel", "cancel", "cancel its turn", "set an earlier one"])
        if race == "set an earlier one":
            # On a replica whose clock is behind.
            world.now_ms -= 1
            count = len(model.timers)
            self.set_timers([0])
            world.now_ms += 1
            reached["timer set ahead of one that was read"] += len(model.timers) > count and not is_between
        elif race == "cancel its turn":
            world.send(api.CancelRequest(turn_id=timer.turn_id))
        elif isinstance(world.send(api.CancelTimerRequest(timer_id=timer_id)), api.CancelTimerResponse):
            assert model.ended[timer.turn_id] == ev.TURN_STATUS_CANCELLED
            if any(due.timer_id == timer_id for due in fire.timers):
                reached["timer cancelled in the queue" if is_between else "timer cancelled as it fires"] += 1
        world.send(fire)
        world.send(world.read_due_timers())
        assert not world.read_due_timers().timers
        if model.status in HELD and any(event.timer_end.fired for event in world.log[seq:]):
            reached["timer behind a held turn"] += 1

    # Time

    @rule(
        ms=st.sampled_from([1, LEASE_MS, LEASE_MS + 1, APPROVAL_TTL_MS]),
        runner_lives=st.booleans(),
        tools_live=st.booleans(),
        sweep=st.sampled_from(["sweep", "sweep", "outage", "none"]),
    )
    def pass_time(self, ms, runner_lives, tools_live, sweep):
        world = self.world
        world.now_ms += ms
        if runner_lives:
            world.send(wk.RenewRun(epoch=world.model.epoch))
        for attempt_id in self._running_tools() if tools_live else ():
            order = world.send(wk.RenewBody(attempt_id=attempt_id)).body_order
            reached[f"order {enum_word(wk.BodyOrderKind, order.kind)}"] += 1
        run_id = world.model.run_id
        if sweep != "none":
            world.sweep(outage=sweep == "outage")
            assert not world.read_due_timers().timers
        if runner_lives and run_id and world.status != "failed":
            assert world.model.run_id == run_id

    @precondition(in_a_run)
    @rule(times=st.integers(1, 3), writes=st.integers(0, 1))
    def crash(self, times, writes):
        for _ in range(times):
            for call_id in ("", *(call.call_id for call in self.world.state.calls)):
                self.world.isolate(call_id)
            self.world.lapse()
            self.check_state()
            self.work((), writes)

    @rule(runner=st.sampled_from(["runner-1", "runner-2", None]), sweep=st.booleans())
    def change_runners(self, runner, sweep):
        self.world.runner = runner
        if sweep:
            self.world.sweep()

    # Invariants

    @invariant()
    def check_state(self):
        self._views_agree_with_the_model()
        self._sweeps_see_what_is_due()
        model, state = self.world.model, self.world.state
        # The state does not grow with the log. It holds the calls of the open step and of one cancelled step.
        sizes = [call.ByteSize() for call in (*state.calls, *state.abandoned, *state.parked_calls)]
        assert len(state.calls) <= 4 and len(state.abandoned) <= 4 and max(sizes, default=0) < 300
        room = 450 + 25 * (len(model.waiting) + len(model.parked)) + 80 * len(model.unstarted_timers)
        # The current turn and the last one have their triggers too.
        assert state.ByteSize() - sum(sizes) < room + 160 * bool(model.all_timers)
        kind = (
            model.status,
            bool(model.run_id),
            state.step_stage,
            bool(model.unreleased),
            any(call.approved for call in model.parked.values()),
            frozenset((call.stage, bool(call.lease_until_ms)) for call in state.calls),
            max([state.crashes, *(call.suspect.suspicion.crashes for call in state.calls)]) >= 2,
        )
        if kind not in escaped:
            self._unblock_both_ways()
            escaped.add(kind)

    def _unblock_both_ways(self):
        unblocking.by_cancelling(self.world.copy())
        unblocking.by_answering(self.world.copy())

    def _views_agree_with_the_model(self):
        model, state = self.world.model, self.world.state
        session = views.session(state)
        assert {item.seq: item.turn_id for item in state.inbox} == model.waiting
        assert self.world.history.inbox.keys() == model.waiting.keys()
        assert (session.queued_turn_ids, session.last_seq) == (model.queue, model.seq)
        assert [(t.turn_id, t.due_ms) for t in state.timers] == [
            (t.turn_id, due_ms(t)) for t in model.timers_in_order
        ]
        follow_ups = {i for i, timer in model.unstarted_timers.items() if timer.input.trigger.by_agent}
        assert self.world.history.follow_ups.waiting.keys() == follow_ups
        actions = [views.pending_action(call, b"") for call in queries.unanswered_calls(state)]
        assert [(a.request_id, a.kind) for a in actions] == [
            (r, c.needs) for r, c in model.unanswered.items()
        ]
        assert (queries.waiting_since_ms(state) is not None) == bool(model.unanswered or model.status in HELD)
        for call in model.parked.values():
            assert call.request_id or call.later_turn_id in (*model.queue, model.turn_id), "it is stranded"
        if model.turn_id:
            assert (session.turn_id, session.turn_status) == (model.turn_id, model.status)
        between_runs = self.world.status == "running" and not model.run_id
        assert (session.phase == api.PHASE_RUNNING) == bool(model.run_id)
        assert (session.phase == api.PHASE_MAINTENANCE) == between_runs
        assert model.pending if self.world.status == "suspended" else not (between_runs and model.pending)
        if between_runs:
            reached["waits for a body" if model.tools_running else "waits for a runner"] += 1

    def _sweeps_see_what_is_due(self):
        model, state = self.world.model, self.world.state
        expiries = [call.expires_ms for call in model.unanswered.values() if call.expires_ms]
        deadline = queries.next_deadline_ms(state)
        expiries += map(due_ms, model.timers.values())
        if model.run_id or model.tools_running or expiries:
            assert deadline and deadline <= min(expiries, default=self.world.now_ms + LEASE_MS)
        else:
            assert deadline is None
        if model.turn_id:
            owed = self.world.status == "running" and not (model.run_id or model.tools_running)
        else:
            owed = bool(model.queue) and model.queue[0] not in model.unreleased.values()
        assert queries.wants_runner(state) == owed
        if not (self.world.runner and owed) and (deadline is None or deadline > self.world.now_ms):
            assert not self.world.decide(Repair(self.world.now_ms)).batch.events

    def teardown(self):
        if not hasattr(self, "world"):
            return
        log = self.world.log
        assert_state_is_the_fold(copy.copy(self.world.state), log)
        whole = transcript(log).entries
        for viewer in self.viewers:
            for event in log[viewer.watermark :]:
                viewer.apply(event)
            assert viewer.entries == whole
        self._unblock_both_ways()
        reached.update({_milestone(event) for event in log})
        reached.update({f"refused {enum_word(errors.RefusalReason, r)}" for r in self.world.refusals})


def _answer(kind, request_id, yes, arguments=b""):
    if kind == api.ACTION_KIND_APPROVAL:
        return api.RespondRequest(request_id=request_id, approved=yes, arguments=arguments if yes else b"")
    if kind == api.ACTION_KIND_EXTERNAL:
        return api.RespondRequest(request_id=request_id, result="Here.", is_error=not yes)
    outcome = {"run_again": True} if yes else {"result": "It ran."}
    return api.ReconcileRequest(request_id=request_id, reason="Checked.", **outcome)


def _milestone(event):
    match kind := event.WhichOneof("body"):
        case "run_end":
            return f"run {enum_word(ev.RunOutcome, event.run_end.outcome)}"
        case "turn_hold" if event.turn_hold.failure.kind == ev.FAILURE_KIND_CRASH_LOOP:
            return "crash loop"
        case "turn_hold" | "turn_end":
            return f"turn {enum_word(ev.TurnStatus, getattr(event, kind).status)}"
        case "approval_asked" if "cannot run" in event.approval_asked.reason:
            return "parked again" if event.approval_asked.background else "asked again"
        case "approval_decided" if event.approval_decided.arguments:
            return "arguments edited" if event.step else "parked arguments edited"
        case "tool_call" if event.tool_call.parked_call_id:
            return "parked call made"
        case "tool_result" if "already parked" in event.tool_result.text:
            return "parked already"
        case "inbox_spliced" if (note := event.inbox_spliced.accepted).HasField("approval"):
            return f"parked call {enum_word(ev.ApprovalOutcome, note.approval.outcome)}"
        case "approval_decided":
            return f"approval {enum_word(ev.ApprovalOutcome, event.approval_decided.outcome)}"
        case "tool_result":
            return f"result {enum_word(ev.ResultStatus, event.tool_result.status)}"
        case "tool_lost":
            return "lost unknown" if event.tool_lost.request_id else "lost repeatable"
        case "tool_reconciled":
            return "run again" if event.tool_reconciled.run_again else "reconciled"
        case "timer_end":
            return "timer fired" if event.timer_end.fired else "timer cancelled"
        case "step_end" if event.step_end.partial:
            return "partial text"
        case "inbox_spliced" if event.inbox_spliced.released_seqs:
            return "released"
    return kind


MUST_REACH = {
    *(f"run {outcome}" for outcome in ("completed", "waiting", "drained", "crashed", "outage")),
    *(f"turn {status}" for status in ("suspended", "interrupted", "failed", "cancelled", "rejected")),
    *(f"approval {outcome}" for outcome in ("allowed", "denied", "cancelled", "expired")),
    *(f"result {status}" for status in ("ok", "denied", "not_started", "aborted", "unknown", "not_visible")),
    *(f"order {kind}" for kind in ("continue", "report", "abort", "forget")),
    *(f"refused {reason}" for reason in ("wrong_status", "stale_run", "actions_pending", "wrong_answer")),
    *("lost unknown", "lost repeatable", "run again", "reconciled", "tool_late", "crash loop", "llm_retry"),
    *("edited", "partial text", "released", "superseded", "waits for a body", "waits for a runner"),
    *("steer at the end", "input as a step begins", "repeated append", "stale dispatch"),
    *(f"parked call {outcome}" for outcome in ("made", "denied", "expired", "cancelled")),
    *("arguments edited", "parked arguments edited", "unedited dispatch", "asked again", "parked again"),
    *("parked already", "approval withdrawn", "withdrawn after its approval"),
    *(f"timer {end}" for end in ("fired", "cancelled", "cancelled as it fires", "cancelled in the queue")),
    *("timer behind a held turn", "an agent cancels a client's timer", "refused inbox_full"),
    "timer set ahead of one that was read",
}


def test_a_parked_call_that_was_tried_and_reconciled_keeps_its_id():
    machine = Session()
    machine.begin(manual=False, background=True, calls=[], writes=0)
    machine.approve_a_call_and_trouble_it(arguments=b"", dice=72158413, then="work")
    machine.approve_a_call_and_trouble_it(arguments=b"", dice=0, then="cannot run")

    kinds = [event.WhichOneof("body") for event in machine.world.log]
    later = machine.world.log[kinds.index("tool_reconciled") :]
    asked = next(event.approval_asked for event in later if event.HasField("approval_asked"))
    assert (asked.call_id, asked.background) == (later[0].tool_reconciled.call_id, False)


@pytest.mark.slow
def test_no_sequence_of_commands_and_crashes_breaks_a_promise():
    reached.clear()
    escaped.clear()
    options = settings(
        max_examples=250,
        stateful_step_count=50,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    # After a change to the rules, one seed may no longer reach every case.
    for number in range(8):
        run_state_machine_as_test(seed(number)(Session), settings=options)
        if not (unreached := {name for name in MUST_REACH if not reached[name]}):
            break
    assert unreached == set()
