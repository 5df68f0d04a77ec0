"""The log of a test as tool calls to assert on, and as lines for a failure's message."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pilothouse._common.text import clip
from pilothouse._log.events import enum_word, payload
from pilothouse.v1 import events_pb2 as ev

_SHOWN_LINES = 40


@dataclass
class Call:
    """A call that a model, a decision agent or a workflow asked for."""

    # Its name.
    tool: str
    # The approver's, if an approval changed them. Text if they are not JSON.
    arguments: Any
    # The agent that asked.
    agent: str
    # That agent's session, which is a child's for a subagent.
    session_id: str
    # As in the log, and in the tool's context.
    call_id: str
    # How often the tool was started: 0 if it was denied, say, and 2 if it ran again after a crash.
    runs: int = 0
    # `pending`, `unknown`, or a result's status in lower case, such as `ok`, `error` or `denied`.
    status: str = "pending"
    # What the model reads.
    result: str = ""

    def __str__(self) -> str:
        ran = {0: "did not run", 1: "ran once"}.get(self.runs, f"ran {self.runs} times")
        return f"{signature(self.tool, self.arguments)}: {ran}, {self.status}"

    def _has(self, arguments: Mapping[str, object], defaults: Mapping[str, object]) -> bool:
        own = {**defaults, **self.arguments} if isinstance(self.arguments, dict) else {}
        return all(key in own and value == own[key] for key, value in arguments.items())


def signature(tool: str, arguments: object) -> str:
    if isinstance(arguments, Mapping):
        arguments = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    return f"{tool}({clip(str(arguments), 300)})"


def _arguments(document: bytes) -> object:
    parsed = payload(document) if document.strip() else {}
    return parsed if isinstance(parsed, dict) else document.decode(errors="replace")


class Record:
    """Every event that the test's sessions committed, in order."""

    def __init__(self, agent_of: Callable[[str], str]) -> None:
        self._agent_of = agent_of
        self.events: list[ev.Event] = []
        # By call id. A parked call is also under the id that carries it out.
        self.calls: dict[str, Call] = {}
        # The tools that any model was shown, each with every schema that it had.
        self.shown_tools: dict[str, set[bytes]] = {}
        # By how many events came before.
        self._notes: dict[int, list[str]] = {}
        # Starts of a read-only tool may come before anything of its call is committed.
        self._early_runs = Counter[str]()
        self._dispatched: set[str] = set()

    def note(self, line: str) -> None:
        self._notes.setdefault(len(self.events), []).append(f"-- {line}")

    def count_run(self, call_id: str) -> None:
        if call := self.calls.get(call_id):
            call.runs += 1
        else:
            self._early_runs[call_id] += 1

    def tool_of(self, event: ev.Event) -> str:
        if event.HasField("tool_call"):
            return event.tool_call.name
        call = self._call_of(event)
        return call.tool if call else ""

    def _call_of(self, event: ev.Event) -> Call | None:
        return self.calls.get(getattr(getattr(event, event.WhichOneof("body") or ""), "call_id", ""))

    def add(self, event: ev.Event) -> None:
        self.events.append(event)
        kind = event.WhichOneof("body")
        if kind == "request_header":
            for tool in event.request_header.tools:
                self.shown_tools.setdefault(tool.name, set()).add(tool.parameters)
        elif kind == "tool_call":
            asked, session_id = event.tool_call, event.session_id
            self.calls[asked.call_id] = self.calls.get(asked.parked_call_id) or Call(
                asked.name,
                _arguments(asked.arguments),
                self._agent_of(session_id),
                session_id,
                asked.call_id,
                self._early_runs.pop(asked.call_id, 0),
            )
        elif call := self._call_of(event):
            self._apply(call, event)

    def _apply(self, call: Call, event: ev.Event) -> None:
        match event.WhichOneof("body"):
            case "approval_decided":
                decided = event.approval_decided
                if decided.arguments:
                    call.arguments = _arguments(decided.arguments)
                if call.status == "parked" and decided.outcome != ev.APPROVAL_OUTCOME_ALLOWED:
                    call.status = "denied"
            case "tool_dispatch":
                self._dispatched.add(call.call_id)
                # The application runs an external tool, and a workflow's wait runs nowhere.
                call.runs += bool(event.tool_dispatch.request_id) or event.tool_dispatch.HasField("wait")
            case "child_start":
                call.runs = 1
            case "tool_lost" if event.tool_lost.request_id:
                call.status = "unknown"
            case "tool_result":
                result = event.tool_result
                call.status, call.result = enum_word(ev.ResultStatus, result.status), result.text
                if call.status == "ok" and call.call_id not in self._dispatched:
                    # The runner answered it, as it does a handoff.
                    call.runs = call.runs or 1

    def listed_calls(self) -> list[Call]:
        return [call for call_id, call in self.calls.items() if call.call_id == call_id]

    def runs(self) -> list[str]:
        """A tool's name for each run, in the order of the calls. A parked one's place is where it ran."""
        places = {call.call_id: place for place, call in enumerate(self.calls.values())}
        calls = sorted(self.listed_calls(), key=lambda call: places[call.call_id])
        return [call.tool for call in calls for _ in range(call.runs)]

    def story(self) -> str:
        lines: list[str] = []
        is_one_session = len({event.session_id for event in self.events}) < 2
        for position, event in enumerate(self.events):
            lines += self._notes.get(position, ())
            if line := self._line(event):
                lines.append(line if is_one_session else f"[{self._agent_of(event.session_id)}] {line}")
        lines += self._notes.get(len(self.events), ())
        if len(lines) > _SHOWN_LINES:
            lines[: -_SHOWN_LINES + 1] = [f"({len(lines) - _SHOWN_LINES + 1} earlier lines)"]
        return indented("What happened:", lines or ["nothing"])

    def _line(self, event: ev.Event) -> str:
        tool = self.tool_of(event)
        match event.WhichOneof("body"):
            case "inbox_spliced" if (given := event.inbox_spliced.accepted).kind:
                return (
                    f"{enum_word(ev.InputKind, given.kind)}: {_quoted(given.text or given.request.decode())}"
                )
            case "assistant_message" if (message := event.assistant_message).text:
                rejection = f", rejected: {_quoted(message.rejection)}" if message.rejection else ""
                return f"reply: {_quoted(message.text)}{rejection}"
            case "tool_call":
                return f"call: {signature(tool, _arguments(event.tool_call.arguments))}"
            case "approval_asked":
                return f"{tool} needs approval"
            case "approval_decided":
                return f"{tool}: {enum_word(ev.ApprovalOutcome, event.approval_decided.outcome)}"
            case "tool_lost":
                return f"{tool}: {'outcome unknown' if event.tool_lost.request_id else 'cut off'}"
            case "tool_result":
                status = enum_word(ev.ResultStatus, event.tool_result.status)
                return f"result of {tool} ({status}): {_quoted(event.tool_result.text)}"
            case "llm_retry":
                return f"the model failed: {event.llm_retry.failure.message}"
            case "judge_decision":
                decision = event.judge_decision
                return f"judge ({enum_word(ev.Gate, decision.gate)}): {decision.verdict or decision.reason}"
            case "run_end" if event.run_end.HasField("wait"):
                return "the turn waits"
            case "turn_hold" | "turn_end":
                stop = event.turn_hold if event.HasField("turn_hold") else event.turn_end
                why = event.turn_hold.failure.message or stop.reason
                return f"turn {enum_word(ev.TurnStatus, stop.status)}" + (f": {why}" if why else "")
        return ""


def _quoted(text: str) -> str:
    return repr(clip(text, 200))


def indented(heading: str, lines: Sequence[object]) -> str:
    return "\n  ".join([heading, *map(str, lines)])
