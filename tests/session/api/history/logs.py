"""Logs from the pure core, and a store that holds them as a release with no index would have."""

import itertools
import random

from pilothouse._common.ids import mint_session_id
from pilothouse._log.events import detached
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_session.core import queries
from pilothouse_session.core.fold import apply
from pilothouse_session.core.restores import Restored
from pilothouse_session.store import writes
from pilothouse_session.store.tables import batch_in, commit_row
from pilothouse_session.store.writes import write_of
from pilothouse_session.transfer.copy_builder import CopyBuilder
from pilothouse_session.v1.commands_pb2 import EditInputRequest
from pilothouse_session.v1.state_pb2 import State
from tests.session.core.fake_workers import FakeWorkers, result
from tests.session.core.world import World

_MOVES = {
    "work": 60,
    "submit": 3,
    "steer": 4,
    "inject": 3,
    "edit": 4,
    "remove": 1,
    "tell_the_time": 4,
    "compact": 4,
    "change_header": 4,
    "retry": 2,
    "answer": 8,
    "finish_a_tool": 4,
    "interrupt": 1,
    "resume": 5,
    "cancel": 1,
    "cancel_a_tool": 2,
    "lapse": 1,
    "shadow": 1,
    "set_budget": 1,
    "set_goal": 1,
    "start": 3,
}


class RandomLog:
    """Clients, a runner and tools that act at random. Every text differs, so none can pass for another."""

    def __init__(self, seed, restores=0):
        self.moves = _MOVES | {"restore": restores}
        self.dice = random.Random(seed)
        self.world = World(manual=seed % 4 == 3, background=seed % 4 == 1)
        if self.world.background:
            # A short queue, so that the turns of parked calls come up.
            self.moves |= {"submit": 1, "cancel": 3, "withdraw": 1}
        # The model checks the core, which has tests of its own, and knows only some of these moves.
        self.world.send = self._send
        self.workers = FakeWorkers(self.world)
        self.turns = []
        self._numbers = itertools.count()

    def _send(self, command):
        world = self.world
        try:
            decision = world.decide(command)
        except Exception as refused:
            assert hasattr(refused, "way_out")
            return refused
        world.state = decision.state
        for event in decision.batch.events:
            if event.HasField("tool_result") or event.HasField("assistant_message"):
                getattr(event, event.WhichOneof("body")).text += self.text()
            world.history.apply(event)
            world.log.append(event)
        world.model.epoch = world.state.epoch
        world.model.may_call = lambda name: True
        return decision.reply

    def tell(self, events):
        moves = iter(lambda: self.dice.choices(list(self.moves), list(self.moves.values()))[0], None)
        while len(self.world.log) < events:
            if not (self.world.state.turn.turn_id or any(i.turn_id for i in self.world.state.inbox)):
                self.submit()
            self.world.now_ms += 1
            getattr(self, next(moves))()
        return self.world.log

    def text(self):
        return f" text {next(self._numbers)} " + "." * self.dice.choice([0, 0, 0, 900])

    @property
    def turn_id(self):
        return self.world.state.turn.turn_id

    @property
    def is_asking(self):
        history = self.world.history
        return history.run_id and history.step and history.step.answer is None

    def work(self):
        tools = ["glance", "glance", "read", "write", "pay", "ask"]
        if self.world.background:
            tools = ["glance", "pay"]
        self.workers.work(self.dice.choices(tools, k=self.dice.choice([0, 1, 1, 1, 1, 3])))

    def submit(self):
        request = api.SubmitRequest(text=self.text(), message_id=f"m{self.dice.randrange(12)}")
        self.turns.append(self._send(request).turn_id)

    def steer(self):
        self._send(api.SteerRequest(turn_id=self.turn_id, text=self.text()))

    def inject(self):
        self._send(api.InjectRequest(text=self.text()))

    def edit(self):
        if inbox := self.world.history.inbox:
            seq = self.dice.choice(list(inbox))
            self._send(EditInputRequest(input_seq=seq, text=self.text(), original=inbox[seq][1]))

    def remove(self):
        if inbox := self.world.history.inbox:
            self._send(api.RemoveInputRequest(input_seq=self.dice.choice(list(inbox))))

    def tell_the_time(self):
        if self.world.history.run_id and not self.world.history.step:
            command = self.workers.plan()
            if command.HasField("begin_step"):
                command.begin_step.context.add(text=self.text(), plugin="Clock")
            self.workers.send(command)

    def compact(self):
        history = self.world.history
        cuts = history.conversation.cuts
        if cuts and history.run_id and (not history.step or (self.is_asking and not history.step.chunks)):
            through = self.dice.choice(cuts[-self.dice.choice([1, 3, 99]) :]).seq
            # Only an import could go back on an earlier summary, or cut inside a step.
            through = self.dice.choice([through] * 8 + [through - 2, through // 2])
            kept = [seq for seq in history.conversation.asked if self.dice.random() < 0.8]
            end = ev.CompactionEnd(through_seq=through, summary=self.text(), kept_seqs=kept)
            start = ev.CompactionStart(through_seq=through, model="main")
            self.workers.send(
                self.workers.append(ev.Event(compaction_start=start), ev.Event(compaction_end=end))
            )

    def change_header(self):
        history = self.world.history
        if self.is_asking and not history.step.chunks and history.header.tools:
            header = ev.RequestHeader(model="main", provider_model="scripted")
            header.excerpt_bytes = self.dice.choice([0, 512, 512])
            if self.dice.random() < 0.5:
                header.system = self.text()
            else:
                header.system_seq = history.header.system_seq
            if self.dice.random() < 0.2:
                header.tools.extend(history.header.tools)
                header.tools[0].description = self.text()
            else:
                header.tools_seq = history.header.tools_seq
            self.workers.send(self.workers.append(ev.Event(request_header=header)))

    def retry(self):
        if self.is_asking:
            retry = ev.LlmRetry(retry=1, fallback=self.dice.choice(["", "other"]))
            self.workers.send(self.workers.append(ev.Event(llm_retry=retry)))

    def answer(self):
        for call in queries.unanswered_calls(self.world.state)[-1:]:
            request_id, roll = call.request_id, self.dice.random()
            edit = b'{"edit":%d}' % next(self._numbers) if roll < 0.4 else b""
            self._send(api.RespondRequest(request_id=request_id, approved=roll < 0.8, arguments=edit))
            self._send(api.RespondRequest(request_id=request_id, result="Here."))
            self._send(api.ReconcileRequest(request_id=request_id, result="It ran.", reason="Seen."))

    def withdraw(self):
        if self.world.history.step and (parked := list(self.world.history.parked)):
            self.workers.withdraw(self.dice.choice(parked))

    def finish_a_tool(self):
        if running_tools := [
            attempt for attempt, claim in self.workers.running_tools.items() if claim.name != "glance"
        ]:
            del self.workers.running_tools[attempt_id := self.dice.choice(running_tools)]
            self._send(wk.FinishBody(attempt_id=attempt_id, result=result()))

    def interrupt(self):
        self._send(api.InterruptRequest(turn_id=self.turn_id))

    def resume(self):
        self._send(api.ResumeRequest(turn_id=self.turn_id))

    def cancel(self):
        self._send(api.CancelRequest(turn_id=self.turn_id))

    def cancel_a_tool(self):
        if any(call.name == "write" and call.HasField("dispatch") for call in self.world.state.calls):
            self.cancel()

    def lapse(self):
        self.world.lapse()

    def restore(self):
        self._send(Restored(self.world.state.generation + 1))

    def shadow(self):
        if self.turns:
            decision = ev.JudgeDecision(
                decision_id=self.text(), gate=ev.GATE_ROUTER, mode=ev.GATE_MODE_SHADOW
            )
            self._send(wk.RecordShadow(turn_id=self.dice.choice(self.turns), decision=decision))

    def set_budget(self):
        self._send(api.SetBudgetRequest(budget={"session": {"tokens": 10**9 + next(self._numbers)}}))

    def set_goal(self):
        self._send(
            self.dice.choice([api.SetGoalRequest(objective="Win.", max_rounds=1), api.ClearGoalRequest()])
        )

    def start(self):
        self._send(api.StartRequest())


def copied(log, *, imported):
    """What a fork or an import makes of it."""
    copy = CopyBuilder(State(session_id="ses_1"))
    for event in log:
        copy.add(detached(event))
    finished = copy.finish("ses_0", 2_000_000, imported=imported)
    batches = (ev.EventBatch.FromString(batch_in(row[-1])) for row in finished.history)
    return [*(event for batch in batches for event in batch.events), finished.mark]


async def store(database, log, events_per_commit=3):
    """Under a new id, which it writes into the events. Returns the session's state."""
    state = State(session_id=mint_session_id(), tenant="default", agent="assistant")
    turns = []
    for event in log:
        event.session_id = state.session_id
        apply(state, event)
        if event.HasField("turn_end"):
            turns.append((state.session_id, event.turn_id, state.ended_turn.SerializeToString()))
    write = write_of(state, version=-1)
    write.new, write.turns = ("default", "", ""), turns
    for start in range(0, len(log), events_per_commit):
        events = log[start : start + events_per_commit]
        batch = ev.EventBatch(events=events).SerializeToString()
        write.commits.append(commit_row(state.session_id, events[0].seq, events[-1].seq, batch))
    assert await writes.commit(database, [write], outbox=False)
    return state


def steady(steps, steps_a_turn, *, text="." * 100):
    """Turns of tool calls and an answer, named `turn_0` on. Then `turn_last`, one step after a summary."""
    log = []

    def add(turn_id, step=0, **body):
        log.append(ev.Event(seq=len(log) + 1, time={"seconds": 1}, turn_id=turn_id, step=step, **body))
        return len(log)

    def take_turn(turn_id, count):
        said = ev.Input(kind=ev.INPUT_KIND_REQUEST, text="Go.", message_id=turn_id)
        accepted = add(turn_id, inbox_spliced={"accepted": said})
        add(turn_id, turn_start={})
        add(turn_id, run_id="run_1", run_start={"epoch": 1})
        for step in range(1, count + 1):
            add(turn_id, step, step_start={})
            if step == 1:
                add(turn_id, step, user_message={"input_seq": accepted})
                add(turn_id, step, request_header={"model": "main"})
            add(turn_id, step, assistant_chunk={"text": text})
            add(turn_id, step, assistant_message={"text": text})
            if step < count:
                call_id = f"call_{len(log)}"
                add(turn_id, step, tool_call={"call_id": call_id, "name": "read", "arguments": b"{}"})
                add(turn_id, step, tool_dispatch={"call_id": call_id})
                add(turn_id, step, tool_result=result(call_id))
            ended = add(turn_id, step, step_end={})
        if turn_id == f"turn_{steps // steps_a_turn - 1}":
            add(turn_id, compaction_end={"through_seq": ended, "summary": "So far."})
        add(turn_id, run_end={"outcome": ev.RUN_OUTCOME_COMPLETED})
        add(turn_id, turn_end={"status": ev.TURN_STATUS_COMPLETED})

    for number in range(steps // steps_a_turn):
        take_turn(f"turn_{number}", steps_a_turn)
    take_turn("turn_last", 1)
    return log
