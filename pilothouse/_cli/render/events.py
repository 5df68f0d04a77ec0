"""Prints a session's events as they arrive: answers to stdout, and activity to stderr."""

from typing import assert_never

from pilothouse._cli.render import describe
from pilothouse._cli.render.listings import local_time, timer_cancelled, timer_set
from pilothouse._cli.render.output import Output, ProgressLine, brief
from pilothouse._log.awaits import SLEEP, WAIT_FOR_INPUT
from pilothouse._log.events import awaited, enum_word, is_stuck, readable, wait_in
from pilothouse._log.timers import trigger_name
from pilothouse.v1 import events_pb2 as ev

# A shorter wait for a retry or a timer is only a passing status, so that a turn that fails leaves one line.
_LONG_WAIT_MS = 15_000


class EventPrinter:
    """It needs all of a turn's events. Those up to `shown_seq` only give it context, and are not printed."""

    def __init__(self, out: Output, shown_seq: int, *, as_json: bool = False) -> None:
        self.seq = 0
        # Its request is not repeated to the person who has just typed it.
        self.own_turn_id = ""
        # Of the session's goal, if that is known.
        self.max_rounds = 0
        self._out = out
        self._shown_seq = shown_seq
        self._as_json = as_json
        self._progress = ProgressLine(out, "Teaching the agent from its examples, which is done once.")
        self._asks_a_model = False
        # A decision agent's latest choice asked whether to go ahead.
        self.awaits_yes = False
        self._tools: dict[str, str] = {}
        self._requests: dict[str, ev.Input] = {}
        # The agent of each child, by the id of the call that started it.
        self._children: dict[str, str] = {}
        self._steers: dict[int, str] = {}
        # The open attempt's text: what is on the screen, and what is not.
        self._written: list[str] = []
        self._unwritten: list[str] = []
        # A program that asked for JSON must get the final answer, and nothing else.
        self._is_typed = False
        self._withheld = ""
        self._compacted_in = ""
        self._omitted: list[ev.OmittedTool] = []
        # The start of the latest wait for a model that was announced.
        self._wait_ms = 0

    def show(self, event: ev.Event) -> None:
        self.seq = event.seq
        self._remember(event)
        if event.seq > self._shown_seq:
            if self._as_json:
                self._out.json(readable(event))
            else:
                self._show_answer(event)
                self._show_activity(event)
        if event.WhichOneof("body") in ("assistant_message", "llm_retry", "step_end", "run_end"):
            self._written.clear()
            self._unwritten.clear()

    def _remember(self, event: ev.Event) -> None:
        accepted = event.inbox_spliced.accepted
        if accepted.kind == ev.INPUT_KIND_REQUEST:
            self._requests[event.turn_id] = accepted
        elif accepted.kind == ev.INPUT_KIND_STEER:
            self._steers[event.seq] = brief(accepted.text)
        elif event.HasField("tool_call"):
            self._tools[event.tool_call.call_id] = event.tool_call.name
        elif event.HasField("request_header"):
            self._asks_a_model = bool(event.request_header.model)
            self._is_typed = bool(event.request_header.answer_schema) and not self._out.is_terminal
        elif event.HasField("assistant_message"):
            self._withheld = event.assistant_message.text if self._is_typed else ""
        elif event.HasField("child_start"):
            self._children[event.child_start.call_id] = event.child_start.agent
        elif event.judge_decision.HasField("choice"):
            self.awaits_yes = bool(event.judge_decision.choice.proposal)
        elif event.HasField("goal_set"):
            self.max_rounds = event.goal_set.max_rounds
        elif event.assistant_chunk.text:
            self._unwritten.append(event.assistant_chunk.text)

    def _show_answer(self, event: ev.Event) -> None:
        out = self._out
        match event.WhichOneof("body"):
            case "assistant_chunk" if out.is_terminal:
                out.stream("".join(self._unwritten))
                self._written += self._unwritten
                self._unwritten.clear()
            case "step_start" | "turn_end" if self._withheld:
                if event.turn_end.status == ev.TURN_STATUS_COMPLETED:
                    out.stream(self._withheld)
                    out.end_line()
                else:
                    out.notice(self._withheld)
                self._withheld = ""
            case "assistant_message" if event.assistant_message.rejection and not self._is_typed:
                self._retract("it was rejected")
                out.notice(f"An answer was rejected: {brief(event.assistant_message.rejection)}")
            case "assistant_message" if not self._is_typed:
                text, written = event.assistant_message.text, "".join(self._written)
                if not text.startswith(written):
                    self._retract("it was revised")
                out.stream(text.removeprefix(written))
                out.end_line()
            case "step_end" if event.step_end.partial and not self._is_typed:
                out.stream("".join(self._unwritten))
                out.end_line()
            case "llm_retry" | "step_end" | "run_end":
                self._retract("that attempt did not finish")

    def _retract(self, why: str) -> None:
        if self._written:
            self._out.notice(f"Disregard the text above: {why}.", "yellow")

    def _show_activity(self, event: ev.Event) -> None:
        out, kind = self._out, event.WhichOneof("body")
        match kind:
            case "turn_start":
                if event.turn_id != self.own_turn_id:
                    self._show_request(self._requests.get(event.turn_id, ev.Input()))
            case "turn_hold" | "turn_end":
                out.status("")
            case "user_message":
                if (seq := event.user_message.input_seq) in self._steers:
                    out.notice(f"Steer applied: {self._steers.pop(seq)}")
            case "inbox_spliced":
                for seq in event.inbox_spliced.discarded_seqs:
                    if seq in self._steers:
                        out.notice(f"Steer discarded: {self._steers.pop(seq)}", "yellow")
            case "step_start" | "request_header":
                if (omitted := list(event.request_header.omitted_tools)) and omitted != self._omitted:
                    self._omitted = omitted
                    out.notice(describe.omitted(omitted), "yellow")
                out.status("waiting for the model…" if self._asks_a_model else "working…")
            case "llm_request":
                out.status("waiting for the model…")
            case "assistant_chunk":
                if not self._written:
                    out.status("answering…" if event.assistant_chunk.text else "thinking…")
            case "assistant_message":
                if event.assistant_message.cut:
                    out.notice(describe.cut(event.assistant_message.cut), "yellow")
            case "llm_retry":
                self._show_retry(event.llm_retry)
            case "judge_progress":
                self._progress(event.judge_progress)
            case "judge_decision":
                self._show_decision(event.judge_decision)
            case "tool_call":
                # A wait is shown as it starts, and a question as a pending action.
                if event.tool_call.name not in (SLEEP, WAIT_FOR_INPUT):
                    out.notice(describe.call(event.tool_call), "cyan")
            case "tool_dispatch" if event.tool_dispatch.HasField("wait"):
                self._show_timer(event.tool_dispatch.wait)
            case "tool_dispatch":
                out.status(f"running {self._tools.get(event.tool_dispatch.call_id, 'a tool')}…")
            case "tool_result":
                result = event.tool_result
                tool = self._tools.get(result.call_id, "tool")
                as_meant = result.status == ev.RESULT_STATUS_OK or result.source == ev.STOP_SOURCE_WORKFLOW
                if not (tool == SLEEP and as_meant):
                    out.notice(describe.result(tool, result), "dim" if as_meant else "yellow")
            case "run_end":
                if event.run_end.outcome in describe.LOST_RUNS:
                    out.notice(f"The run was cut short ({enum_word(ev.RunOutcome, event.run_end.outcome)}).")
                if wait := wait_in(event):
                    self._show_wait(wait)
            case "compaction_start":
                out.status("compacting the history…")
            case "compaction_end":
                self._show_compaction(event.compaction_end, event.turn_id)
            case "child_start":
                start = event.child_start
                out.notice(f"↳ {brief(start.agent)} started, as {start.session_id}", "cyan")
            case "child_report":
                if wait := wait_in(event):
                    self._show_wait(wait)
                elif event.child_report.status == ev.TURN_STATUS_RUNNING:
                    agent = self._children.get(event.child_report.call_id, "a child")
                    out.status(f"{agent} is working: {describe.spending(event.child_report.spent)}…")
            case "child_end":
                end = event.child_end
                style = "dim" if end.status == ev.TURN_STATUS_COMPLETED else "yellow"
                out.notice(describe.child_end(self._children.get(end.call_id, "a child"), end), style)
            case "goal_set":
                out.notice(describe.goal_set(event.goal_set))
            case "goal_end":
                met = event.goal_end.status == ev.GOAL_STATUS_MET
                out.notice(describe.goal_status(event.goal_end), "green" if met else "yellow")
            case "timer_set":
                out.notice(timer_set(event.timer_set))
            case "timer_end":
                if not event.timer_end.fired:
                    out.notice(timer_cancelled(event.timer_end))
            case "approval_decided":
                if (decided := event.approval_decided).arguments:
                    out.notice(f"Approved by {describe.decider(decided)}{describe.edit(decided)}", "cyan")
            case "approval_asked" | "tool_lost" | "tool_reconciled":
                pass  # `ActionPrompt` and `next_steps` show pending actions.
            case "turn_resume" | "run_start" | "step_end" | "llm_answer" | "tool_late" | "child_late":
                pass
            case "parent_linked" | "budget_set" | "session_copied" | "session_restored" | None:
                pass
            case _:
                assert_never(kind)

    def _show_request(self, given: ev.Input) -> None:
        if given.goal_round:
            of_how_many = f" of {self.max_rounds}" if self.max_rounds else ""
            self._out.notice(f"Round {given.goal_round}{of_how_many}", "bold")
        elif given.HasField("approval"):
            outcome = enum_word(ev.ApprovalOutcome, given.approval.outcome)
            self._out.notice(f"The parked request {given.approval.request_id}: {outcome}.")
        elif given.HasField("trigger"):
            self._out.notice(f"{brief(trigger_name(given.trigger))}> {brief(describe.input_text(given))}")
        elif not given.compacts:
            self._out.notice(f"> {brief(describe.input_text(given))}")

    def _show_retry(self, retry: ev.LlmRetry) -> None:
        if retry.fallback:
            self._out.notice(describe.fallback(retry), "yellow")
        else:
            tell = self._out.notice if retry.delay_ms >= _LONG_WAIT_MS else self._out.status
            tell(f"retry {retry.retry} in {retry.delay_ms / 1000:.1f} s: {retry.failure.message}")

    def _show_decision(self, decision: ev.JudgeDecision) -> None:
        if decision.gate == ev.GATE_ACTION:
            fell_back = decision.choice.outcome == ev.ACTION_OUTCOME_FALLBACK
            self._out.notice(describe.choice(decision), "yellow" if fell_back else "dim")
        elif decision.gate == ev.GATE_ROUTER and decision.mode == ev.GATE_MODE_ENFORCE:
            why = f" ({decision.reason})" if decision.reason else ""
            self._out.notice(f"Model: {decision.verdict}{why}")

    def _show_wait(self, wait: ev.ModelWait) -> None:
        if is_stuck(wait) and self._wait_ms != wait.start_time.ToMilliseconds():
            self._wait_ms = wait.start_time.ToMilliseconds()
            self._out.notice(describe.wait(wait), "yellow")
        self._out.status(f"waiting {brief(awaited(wait), 400)}")

    def _show_timer(self, wait: ev.Wait) -> None:
        if not wait.for_input:
            tell = self._out.notice if wait.duration_ms >= _LONG_WAIT_MS else self._out.status
            tell(f"A timer runs until {local_time(wait.expire_time):%Y-%m-%d %H:%M:%S}.")

    def _show_compaction(self, end: ev.CompactionEnd, turn_id: str) -> None:
        failed = end.HasField("failure")
        # The last of several may find no more to do, which is not worth a line.
        if end.summary or failed or self._compacted_in != turn_id:
            self._out.notice(describe.compaction(end), "yellow" if failed else "dim")
        self._compacted_in = turn_id if end.summary else ""
