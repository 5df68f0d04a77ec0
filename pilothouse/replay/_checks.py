"""Checks: questions that the judge answers about the recorded turn and the replayed one."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pilothouse._common import system_one
from pilothouse._common.decoding import NotText, decode
from pilothouse._common.limits import KIB, MAX_INPUT_BYTES
from pilothouse._common.strict_json import read_json
from pilothouse._common.text import clip, compact_json
from pilothouse._log.events import payload
from pilothouse.client import AsyncClient
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import judge_pb2
from pilothouse.v1 import replays_pb2 as pb

# A file, or questions by name.
Checks = str | os.PathLike[str] | Mapping[str, Mapping[str, Any]]

# Three of these fit the judge's limit on a state.
_PART_BYTES = 16 * KIB
_ARGUMENTS_BYTES = KIB
_STATES = ("answer", "turn")
_EXAMPLE = '{"polite": {"type": "noul", "instructions": "Is this reply polite?", "expect": true}}'


@dataclass(frozen=True)
class Check:
    name: str
    question: judge_pb2.Question
    # The labels that pass. Empty if it expects none, and only watches for a change.
    expected: frozenset[str]
    # It is asked about the request, the calls and the answer, and not about the answer alone.
    sees_turn: bool


def read_checks(given: Iterable[Checks]) -> list[Check]:
    """Raises Refused."""
    checks: dict[str, Check] = {}
    for each in given:
        source, named = ("", each) if isinstance(each, Mapping) else (f" in {each}", _read_file(Path(each)))
        for name, question in named.items():
            if not (isinstance(name, str) and name.strip() and name.isprintable()):
                raise invalid(f"{name!r}{source} cannot name a check", "use printable text")
            if name in checks:
                raise invalid(f"two checks are called {name!r}", "rename one")
            checks[name] = _check(name, question, f"the check {name!r}{source}")
    return list(checks.values())


def _read_file(path: Path) -> Mapping[str, Any]:
    """It holds questions by name, or one question, as `judge teach` takes it."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_INPUT_BYTES + 1)
        if len(data) > MAX_INPUT_BYTES:
            raise invalid(f"{path} is over {MAX_INPUT_BYTES // KIB} KiB", "give a file of questions")
        document = read_json(decode(data).encode())
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}", "check the path") from None
    except NotText as error:
        raise invalid(f"{path} {error}", "save it as UTF-8, the encoding of JSON") from None
    except ValueError as error:
        way_out = "give plain JSON, with no comment, code fence or trailing comma"
        raise invalid(f"cannot use {path}: {error}", way_out) from None
    if not (isinstance(document, dict) and document):
        raise invalid(f"{path} has no check", f"write an object such as {_EXAMPLE}")
    return {path.stem: document} if any(isinstance(value, str) for value in document.values()) else document


def _check(name: str, given: object, where: str) -> Check:
    if not isinstance(given, Mapping):
        raise invalid(f"{where} is not an object", f"write one such as {_EXAMPLE}")
    for key in given:
        if key not in ("type", "instructions", "criteria", "expect", "state"):
            raise invalid(
                f"{where} has the unknown key {key!r}", "use type, instructions, criteria, expect and state"
            )
    question = system_one.to_question({k: v for k, v in given.items() if k not in ("expect", "state")}, where)
    if (state := given.get("state", "answer")) not in _STATES:
        raise invalid(f"{where} has the state {state!r}", 'use "answer" or "turn"')
    expect = given.get("expect")
    wanted = [] if expect is None else expect if isinstance(expect, list) else [expect]
    try:
        expected = frozenset(system_one.to_label(each, question) for each in wanted)
    except Refused as refused:
        raise invalid(f"{where} cannot expect {expect!r}: {refused.message}", refused.way_out) from None
    if unknown := expected - set(labels := _labels(question)):
        raise invalid(f"{where} cannot expect {min(unknown)!r}", f"use any of: {', '.join(labels)}")
    return Check(name, question, expected, state == "turn")


def _labels(question: judge_pb2.Question) -> list[str]:
    if question.HasField("noul"):
        return ["true", "false"]
    return [each.name for each in question.choice.options] or list(
        map(str, range(len(question.score.levels)))
    )


class Judge:
    def __init__(self, client: AsyncClient, checks: Iterable[Check], notices: dict[str, None]) -> None:
        self._client = client
        self._checks = list(checks)
        self._notices = notices

    async def try_out(self) -> None:
        """Raises Refused for a check that the judge does not take, before any model is paid."""
        for check in self._checks:
            try:
                await self._ask(check, "Hello.")
            except Refused as refused:
                cause = f"the judge cannot answer the check {check.name!r}: {refused.message}"
                raise Refused(refused.reason, cause, refused.way_out) from None

    async def check(self, turn: pb.TurnComparison, session_id: str) -> None:
        """Adds the answers to a turn that both sides completed."""
        sides = (turn.old, turn.new)
        if any(each.status != ev.TURN_STATUS_COMPLETED for each in sides) or not any(e.answer for e in sides):
            return
        for check in self._checks:
            before, after = _state(turn, "old", check), _state(turn, "new", check)
            old = await self._ask(check, before, session_id)
            new = old if after == before else await self._ask(check, after, session_id)
            changed = old.passed and not new.passed if check.expected else old.label != new.label
            turn.checks.add(name=check.name, old=old, new=new, changed=changed)
        if any(each.changed for each in turn.checks):
            turn.changes[:] = sorted([*turn.changes, pb.CHANGE_KIND_CHECKS])

    async def _ask(self, check: Check, state: object, session_id: str = "") -> pb.CheckAnswer:
        request = judge_pb2.DecideRequest(
            state=system_one.to_content(state, "the state"),
            questions={"check": check.question},
            session_id=session_id,
        )
        answer = (await self._client.decide_raw(request)).answers["check"]
        if (answer.engine, answer.head_version) == ("local", "untaught") and not answer.HasField("choice"):
            self._notices[
                f"The judge has not been taught the check {check.name!r}, so its answers mean little. "
                "Teach it with `pilothouse judge teach`, or use a remote engine."
            ] = None
        if answer.HasField("noul"):
            chances = {"true": answer.noul.noul, "false": 1 - answer.noul.noul}
        elif answer.HasField("choice"):
            chances = {name: answer.choice.probabilities[name] for name in _labels(check.question)}
        else:
            chances = {str(level): chance for level, chance in enumerate(answer.score.probabilities)}
        label = max(chances, key=chances.__getitem__)
        passed = label in check.expected if check.expected else None
        return pb.CheckAnswer(label=label, probability=chances[label], passed=passed)


def _state(turn: pb.TurnComparison, side: Literal["old", "new"], check: Check) -> object:
    answer = clip(getattr(turn, side).answer, _PART_BYTES) or "(no answer)"
    if not check.sees_turn:
        return answer
    calls, room = [], _PART_BYTES
    for call in (getattr(each, side) for each in turn.calls if each.HasField(side)):
        arguments = clip(call.arguments.decode(errors="replace"), _ARGUMENTS_BYTES).encode()
        shown = {"tool": call.tool, "arguments": payload(arguments), "result": call.result}
        if (room := room - len(compact_json(shown).encode())) >= 0:
            calls.append(shown)
    return {
        "request": clip("\n".join([turn.request, *turn.inputs]), _PART_BYTES),
        "calls": calls,
        "answer": answer,
    }
