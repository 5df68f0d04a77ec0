"""Finds the recorded call that a replayed one repeats, and says what the record has for it."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from pilothouse._log.approvals import WITHDRAW_TOOL, canonical_arguments
from pilothouse._log.awaits import SLEEP, WAIT_FOR_INPUT
from pilothouse._log.conversation import READ_TOOL
from pilothouse._log.events import SEARCH_TOOL, payload
from pilothouse._log.timers import SET_FOLLOW_UP
from pilothouse.config._agents import DELEGATE
from pilothouse.replay._turns import Call, Turn
from pilothouse.tools._hooks import defaults_in
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.plugins.builtin import FINISH_TOOL

# Free text, and ids that differ from run to run.
_ALWAYS_IGNORED = (
    *(f"{DELEGATE}.task", f"{WITHDRAW_TOOL}.*", f"{READ_TOOL}.id"),
    *(f"{SEARCH_TOOL}.*", f"{FINISH_TOOL}.reason", f"{SET_FOLLOW_UP}.note"),
)
# Another duration or prompt is a change, but the record can still answer.
_ANSWERED_ANYWAY = (SLEEP, WAIT_FOR_INPUT)
_MISFIT = "Not run: Invalid arguments for "
_DENIALS = (ev.APPROVAL_OUTCOME_DENIED, ev.APPROVAL_OUTCOME_EXPIRED)


class Keys:
    """Says which arguments count as the same."""

    def __init__(self, ignored: Iterable[str]) -> None:
        """Each is `TOOL.KEY`, where both may be patterns, or a `KEY` of any tool."""
        self._ignored = [each if "." in each else f"*.{each}" for each in (*ignored, *_ALWAYS_IGNORED)]

    def of(self, tool: str, arguments: bytes, defaults: Mapping[str, object] | None = None) -> bytes:
        """Without spacing, order, ignored keys at any depth, and values that only repeat their default."""
        given = payload(arguments) if arguments.strip() else {}
        if not isinstance(given, dict | list):
            return canonical_arguments(arguments)
        if defaults and isinstance(given, dict):
            given = {
                key: value
                for key, value in given.items()
                if key not in defaults or _canonical(defaults[key]) != _canonical(value)
            }
        try:
            return _canonical(self._without_ignored(tool, given))
        except RecursionError:
            return canonical_arguments(arguments)

    def _without_ignored(self, tool: str, value: object) -> object:
        if isinstance(value, list):
            return [self._without_ignored(tool, item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            key: self._without_ignored(tool, item)
            for key, item in value.items()
            if not any(fnmatchcase(f"{tool}.{key}", pattern) for pattern in self._ignored)
        }


def _canonical(value: object) -> bytes:
    return canonical_arguments(json.dumps(value).encode())


class _Candidates:
    """Recorded calls that are alike, by the position of their turn."""

    def __init__(self) -> None:
        self.unused: defaultdict[int, deque[Call]] = defaultdict(deque)

    def take(self, position: int, used: set[Call]) -> Call | None:
        calls = self.unused.get(position)
        while calls:
            if (call := calls.popleft()) not in used:
                return call
        self.unused.pop(position, None)
        return None

    def take_nearest(self, position: int, used: set[Call]) -> Call | None:
        for other in sorted(self.unused, key=lambda other: abs(other - position)):
            if call := self.take(other, used):
                return call
        return None


class Matcher:
    """A recorded call answers one replayed call, unless it only read."""

    def __init__(self, turns: Sequence[Turn], keys: Keys) -> None:
        self._keys = keys
        self._by_tool: defaultdict[str, list[tuple[int, Call]]] = defaultdict(list)
        for position, turn in enumerate(turns):
            for call in turn.calls:
                if not call.call.parked_call_id:
                    self._by_tool[call.call.name].append((position, call))
        self._indexes: dict[tuple[str, ...], dict[tuple[object, ...], _Candidates]] = {}
        self._used: set[Call] = set()
        self._latest_reads: dict[tuple[object, ...], Call] = {}
        # By the replayed call's id. None if it has no record.
        self.pairs: dict[str, Call | None] = {}

    def start_over(self, done: Iterable[Turn]) -> None:
        """For a replay that goes on from the recorded history, which has the calls of these turns."""
        used = {call for turn in done for call in turn.calls}
        if not self._used <= used:
            # A later turn is to get back a call that was taken from it.
            self._indexes.clear()
        self._latest_reads.clear()
        self._used = used

    def pair(
        self, position: int, agent: str, call: ev.ToolCall, names: Sequence[str], schema: Mapping[str, object]
    ) -> Call | None:
        """`names` are the tool's own and its aliases. A call that is checked again keeps its pair."""
        if call.call_id not in self.pairs:
            parked = self.pairs.get(call.parked_call_id)
            self.pairs[call.call_id] = (
                parked and (parked.later or parked)
                if call.parked_call_id
                else self._find(position, agent, call, tuple(names), defaults_in(schema))
            )
        return self.pairs[call.call_id]

    def _find(
        self,
        position: int,
        agent: str,
        call: ev.ToolCall,
        names: tuple[str, ...],
        defaults: Mapping[str, object],
    ) -> Call | None:
        """In the same turn, the closest match; else a read that was just made; else one of another turn."""
        index = self._index(names, defaults)
        keys = self._keys_of(names[0], agent, call.arguments, defaults)
        alike = [index[key] for key in keys if key in index]
        found = next(filter(None, (each.take(position, self._used) for each in alike)), None)
        found = found or self._latest_reads.get(keys[-1])
        found = found or next(filter(None, (each.take_nearest(position, self._used) for each in alike)), None)
        if found:
            self._used.add(found)
            if found.dispatch and found.dispatch.read_only and call.name not in _ANSWERED_ANYWAY:
                self._latest_reads[keys[-1]] = found
        return found

    def _index(
        self, names: tuple[str, ...], defaults: Mapping[str, object]
    ) -> dict[tuple[object, ...], _Candidates]:
        # Two agents may have different tools of one name.
        tool = (*names, json.dumps(defaults))
        if tool not in self._indexes:
            index = self._indexes[tool] = defaultdict(_Candidates)
            for position, call in (each for name in names for each in self._by_tool.get(name, ())):
                edited = call.approval.arguments if call.approval else b""
                for arguments in (call.call.arguments, edited) if edited else (call.call.arguments,):
                    for key in self._keys_of(names[0], call.agent, arguments, defaults):
                        index[key].unused[position].append(call)
        return self._indexes[tool]

    def _keys_of(
        self, tool: str, agent: str, arguments: bytes, defaults: Mapping[str, object]
    ) -> list[tuple[object, ...]]:
        """The strictest first."""
        loose = b"" if tool in _ANSWERED_ANYWAY else self._keys.of(tool, arguments, defaults)
        return [(tool, canonical_arguments(arguments), agent, "exact"), (tool, loose, agent), (tool, loose)]

    def were_edited_to(self, recorded: Call, call: ev.ToolCall, schema: Mapping[str, object]) -> bool:
        """Whether the call has the arguments that the recorded one really ran with."""
        if not (recorded.approval and recorded.approval.arguments):
            return True
        ran, given = (
            self._keys.of(call.name, each, defaults_in(schema))
            for each in (recorded.approval.arguments, call.arguments)
        )
        return ran == given


def was_denied(recorded: Call) -> bool:
    return recorded.approval is not None and recorded.approval.outcome in _DENIALS


def early_result(recorded: Call, *, checks: bool, is_hosted: bool) -> ev.ToolResult | None:
    """The result that it got before any approval or dispatch, unless the config under test decides that."""
    result = recorded.result
    if result is None or recorded.asked or recorded.dispatch or recorded.is_denied_by_guard:
        return None
    match result.status:
        case ev.RESULT_STATUS_NOT_STARTED if recorded.is_withdrawn:
            return None
        case ev.RESULT_STATUS_NOT_VISIBLE | ev.RESULT_STATUS_PARKED:
            return None
        case ev.RESULT_STATUS_FORBIDDEN if not checks or result.text.startswith("Not run: policy forbids "):
            return None
        case ev.RESULT_STATUS_INVALID_ARGUMENTS if is_hosted or result.text.startswith(_MISFIT):
            # By the old schema. The new one has its own say.
            return None
        case ev.RESULT_STATUS_ERROR if is_hosted and result.unexpected:
            # The framework's review failed, as when its retries were used up, and it runs again.
            return None
    return result


def final_result(recorded: Call) -> ev.ToolResult | None:
    """What the model read of a call that was let through. None if it never was."""
    if recorded.is_parked:
        return final_result(recorded.later) if recorded.later else None
    is_let_through = recorded.dispatch or recorded.call.parked_call_id or recorded.asked
    return recorded.result if is_let_through and not was_denied(recorded) else None


def hook_verdict(recorded: Call | None) -> bool | None:
    """What the tool's `ask_if` must have said, going by the reason that the approver was given."""
    if recorded is None:
        return None
    reason = recorded.asked.reason if recorded.asked else ""
    if "is not read-only, and no rule allows it" in reason:
        return None
    return bool(reason) and not reason.startswith(("the agent's ask list has ", "the guard "))
