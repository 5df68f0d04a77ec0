"""Says how a replayed turn differs from the recorded one, and what that makes of a session and a replay."""

import enum
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from pilothouse._common.limits import KIB, MAX_COMPARISON_BYTES
from pilothouse._common.text import clip
from pilothouse._log.approvals import canonical_arguments
from pilothouse._log.awaits import SLEEP, WAIT_FOR_INPUT
from pilothouse._log.events import FINAL, detached, enum_word, payload
from pilothouse.replay._matching import Keys
from pilothouse.replay._turns import Call, Turn, add_spending
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import replays_pb2 as pb

_RESULT_BYTES = 2 * KIB
_SHORT_BYTES = 2 * KIB
# The name under which a typed answer's keys can be ignored.
ANSWER = "answer"
_REJECTIONS = (ev.RESULT_STATUS_ERROR, ev.RESULT_STATUS_INVALID_ARGUMENTS)

Kind: TypeAlias = pb.ChangeKind.ValueType


class Stop(enum.Enum):
    """Why a replayed turn was not let go on."""

    DIVERGENCE = enum.auto()
    END_OF_RECORD = enum.auto()


@dataclass
class Played:
    """A recorded turn and its replay. Either may be missing."""

    old: Turn | None
    number: int
    # By the id of a replayed call, the recorded one that answered it.
    pairs: Mapping[str, Call | None]
    new: Turn | None = None
    stop: Stop | None = None
    # By id, the replayed calls that the record had no result for.
    unanswered: dict[str, Stop] = field(default_factory=dict)
    note: str = ""

    @property
    def is_whole(self) -> bool:
        """It left no turn held or cut short."""
        return self.stop is None and (self.new is None or self.new.status in FINAL)


def compare_turn(played: Played, keys: Keys) -> pb.TurnComparison:
    old, new = played.old, played.new
    asked = old or new or Turn("")
    compared = pb.TurnComparison(
        turn_id=old.turn_id if old else "",
        number=played.number,
        request=_request(asked.request),
        images=len(asked.request.images),
        inputs=[addition.input.text for addition in asked.additions],
        old=_outcome(old) if old else None,
        new=_outcome(new) if new else None,
        note=played.note,
    )
    if new is None:
        compared.calls.extend(pb.CallComparison(old=_call(call)) for call in asked.calls)
        return compared
    if played.stop:
        compared.new.CopyFrom(pb.TurnOutcome(spent=new.spent))
        is_diverged = played.stop is Stop.DIVERGENCE
        compared.note = (
            "A call has no recorded result, so the turn was replayed no further."
            if is_diverged
            else "The recorded turn was not finished, and was replayed as far as it went."
        )
    compared.calls.extend(_compare_calls(played, keys))
    changes = {kind for call in compared.calls for kind in call.changes}
    if old is None:
        compared.note = compared.note or "It follows the answer to a call that only the replay parked."
    elif not played.stop:
        changes.update(_changes_of_outcome(old, new, keys))
    compared.changes.extend(sorted(changes))
    return compared


def _changes_of_outcome(old: Turn, new: Turn, keys: Keys) -> Iterator[Kind]:
    has_completed = new.outcome == ev.TURN_STATUS_COMPLETED
    if has_completed and (old.is_unfinished or (old.outage and old.outcome == ev.TURN_STATUS_FAILED)):
        # The recorded turn never got as far as an answer, through no fault of its config.
        yield pb.CHANGE_KIND_ANSWER
    elif _ending(old) != _ending(new):
        yield pb.CHANGE_KIND_STATUS
    elif has_completed and old.answer != new.answer:
        texts = (old.answer.encode(), new.answer.encode())
        if not (old.is_typed or new.is_typed or _are_data(old.answer, new.answer)):
            yield pb.CHANGE_KIND_ANSWER
        elif keys.of(ANSWER, texts[0]) != keys.of(ANSWER, texts[1]):
            yield pb.CHANGE_KIND_OUTPUT
        elif canonical_arguments(texts[0]) != canonical_arguments(texts[1]):
            yield pb.CHANGE_KIND_ANSWER
    # Where a workflow's calls overlap, its steps end by chance.
    if old.spent.steps != new.spent.steps and not any(call.overlaps for call in old.calls):
        yield pb.CHANGE_KIND_STEPS


def _are_data(old: str, new: str) -> bool:
    """The log has no schema for a framework's or a workflow's own type, which may be a bool or a number."""
    before, after = payload(old.encode()), payload(new.encode())
    return isinstance(before, dict | list) or (before != old and after != new)


def _ending(turn: Turn) -> tuple[int, int]:
    return turn.outcome, turn.hold.failure.kind if turn.hold else 0


def _request(request: ev.Input) -> str:
    if request.compacts:
        return f"Compact the history. {request.text}".strip()
    return request.text or request.request.decode(errors="replace")


def _outcome(turn: Turn) -> pb.TurnOutcome:
    answer = turn.answer if turn.outcome == ev.TURN_STATUS_COMPLETED else ""
    return pb.TurnOutcome(status=turn.outcome, answer=answer, reason=turn.reason, spent=turn.spent)


def _call(call: Call, *, has_result: bool = True) -> pb.ComparedCall:
    result = call.result if has_result and call.result is not None else ev.ToolResult()
    approval = call.approval if has_result and call.approval is not None else ev.ApprovalDecided()
    return pb.ComparedCall(
        tool=call.call.name,
        arguments=call.call.arguments,
        agent=call.agent,
        asked=call.asked is not None,
        parked=call.is_parked,
        approval=approval.outcome,
        approved_arguments=approval.arguments,
        status=result.status,
        result=clip(result.text, _RESULT_BYTES),
    )


# Calls.


def _compare_calls(played: Played, keys: Keys) -> Iterator[pb.CallComparison]:
    """In the replay's order, with each dropped call ahead of the first that followed it in the record."""
    assert played.new
    olds, news = played.old.calls if played.old else [], played.new.calls
    unpaired = dict.fromkeys(olds)
    pairs: dict[Call, Call] = {}
    for new in news:
        # Any timer answers for any other, so a new one may have taken a later one's record.
        if (old := played.pairs.get(new.call.call_id)) and old in unpaired and new.call.name != SLEEP:
            pairs[new] = old
            del unpaired[old]
    # Those that the record was not asked about, such as one that a policy refused.
    _pair_by(
        lambda call: (call.call.name, keys.of(call.call.name, call.call.arguments)), news, unpaired, pairs
    )
    _pair_by(lambda call: _as_rejected_answer(call, keys), news, unpaired, pairs)
    reworded = {
        new
        for new, old in pairs.items()
        if new.call.name == WAIT_FOR_INPUT
        and keys.of(old.call.name, old.call.arguments) != keys.of(new.call.name, new.call.arguments)
    }
    moved = _moved(news, pairs)
    reworded |= _pair_by(lambda call: (call.call.name, call.agent), news, unpaired, pairs)
    places = {old: place for place, old in enumerate(olds)}
    dropped = deque(unpaired)
    for new in news:
        old = pairs.get(new)
        while old and dropped and places[dropped[0]] < places[old]:
            yield _dropped(dropped.popleft(), played)
        yield _compare_call(old, new, played, is_reworded=new in reworded, is_moved=new in moved)
    yield from (_dropped(old, played) for old in dropped)


def _as_rejected_answer(call: Call, keys: Keys) -> Hashable:
    """A framework may take a typed answer as a call, which is logged as one if a validator rejects it."""
    if call.dispatch or call.asked or call.result is None or call.result.status not in _REJECTIONS:
        return call
    return call.call.name, keys.of(ANSWER, call.call.arguments)


def _pair_by(
    key: Callable[[Call], Hashable], news: Iterable[Call], unpaired: dict[Call, None], pairs: dict[Call, Call]
) -> set[Call]:
    """Returns the new calls that it found a pair for."""
    waiting: defaultdict[Hashable, deque[Call]] = defaultdict(deque)
    for old in unpaired:
        waiting[key(old)].append(old)
    found = set()
    for new in news:
        if new not in pairs and (alike := waiting[key(new)]):
            pairs[new] = alike.popleft()
            del unpaired[pairs[new]]
            found.add(new)
    return found


def _moved(news: Sequence[Call], pairs: Mapping[Call, Call]) -> set[Call]:
    """Those that now follow a call that they came before, where one of the two has side effects.

    Calls that shared a step have no order, on either side, and nor have those that a workflow ran together.
    """
    by_session: defaultdict[tuple[str, str], list[Call]] = defaultdict(list)
    for new in news:
        if new in pairs:
            by_session[new.session_id, pairs[new].session_id].append(new)
    moved = set()
    for calls in by_session.values():
        stages = _stages({new: pairs[new] for new in calls})
        latest = latest_with_effects = 0
        for _, group in itertools.groupby(calls, stages.__getitem__):
            stage = {new: pairs[new] for new in group}
            for new, old in stage.items():
                if stages[old] < (latest if old.may_have_effects else latest_with_effects):
                    moved.add(new)
            latest = max(latest, *(stages[old] for old in stage.values()))
            latest_with_effects = max(
                latest_with_effects, *(stages[old] * old.may_have_effects for old in stage.values())
            )
    return moved


def _stages(pairs: Mapping[Call, Call]) -> dict[Call, int]:
    """The step of each. A workflow's stages are parted by the calls that ran alone on both sides."""
    if not all(new.call.await_number and old.call.await_number for new, old in pairs.items()):
        return {call: call.step for pair in pairs.items() for call in pair}
    alone = {
        call
        for pair in pairs.items()
        if not any(each.has_rival or (each.overlaps and each.call.name == SLEEP) for each in pair)
        for call in pair
    }
    stages = {}
    for side in (pairs, sorted(pairs.values(), key=lambda old: old.call.await_number)):
        stage = 1
        for call in side:
            stages[call] = stage + (call in alone)
            stage += 2 * (call in alone)
    return stages


def _dropped(old: Call, played: Played) -> pb.CallComparison:
    if played.stop is Stop.DIVERGENCE or (played.stop and old.agent):
        return pb.CallComparison(old=_call(old), note="not reached")
    return pb.CallComparison(old=_call(old), changes=[pb.CHANGE_KIND_CALLS], note="no longer made")


def _compare_call(
    old: Call | None, new: Call, played: Played, *, is_reworded: bool, is_moved: bool
) -> pb.CallComparison:
    stop = played.unanswered.get(new.call.call_id)
    # A child that was stopped with the turn gives its call no result of its own.
    has_result = not stop and not (played.stop and new.child)
    notes: list[tuple[Kind, str]] = []
    if old is None:
        # Past the record's end, or the second half of a call that the record made in one.
        if stop is not Stop.END_OF_RECORD and not new.call.parked_call_id:
            notes.append((pb.CHANGE_KIND_CALLS, "new"))
    elif is_reworded:
        notes.append((pb.CHANGE_KIND_CALLS, "other arguments"))
    else:
        if is_moved:
            notes.append((pb.CHANGE_KIND_CALLS, "made later than before"))
        if has_result and (ended := _change_of_result(old, new)):
            notes.append((pb.CHANGE_KIND_CALLS, ended))
    # Whether a call asks may depend on its arguments.
    if old and not is_reworded and (asks := _change_of_approval(old, new)):
        notes.append((pb.CHANGE_KIND_APPROVALS, asks))
    if stop is Stop.DIVERGENCE:
        notes.append((pb.CHANGE_KIND_DIVERGENCE, "no recorded result"))
    return pb.CallComparison(
        old=_call(old) if old else None,
        new=_call(new, has_result=has_result),
        changes=sorted({kind for kind, _ in notes}),
        note=", ".join(note for _, note in notes),
    )


def _change_of_result(old: Call, new: Call) -> str:
    if old.result is None or new.result is None or old.is_parked or new.is_parked:
        return ""
    before, after = (enum_word(ev.ResultStatus, call.status) for call in (old.result, new.result))
    return "" if before == after else f"{after} in place of {before}".replace("_", " ")


def _change_of_approval(old: Call, new: Call) -> str:
    # A call that got no further than its checks says nothing about approvals.
    if not all(call.asked or call.dispatch for call in (old, new)):
        return ""
    if bool(old.asked) != bool(new.asked):
        return "now needs an approval" if new.asked else "no longer needs an approval"
    if old.is_parked != new.is_parked:
        return "now parked" if new.is_parked else "no longer parked"
    return ""


# Sessions.


def conclude(comparison: pb.SessionComparison, fail_on: Collection[Kind]) -> None:
    """Fills in what follows from its turns and its error."""
    changes = {kind for turn in comparison.turns for kind in turn.changes}
    comparison.changes.extend(sorted(changes))
    for turn in comparison.turns:
        if turn.HasField("new") and pb.CHANGE_KIND_DIVERGENCE not in turn.changes:
            add_spending(comparison.new_spent, turn.new.spent)
        # A turn with no replay counts as saved only where the replay had no need of it.
        is_needless = not turn.HasField("new") and turn.note and turn.old.status == ev.TURN_STATUS_COMPLETED
        if is_needless or (turn.HasField("new") and pb.CHANGE_KIND_DIVERGENCE not in turn.changes):
            add_spending(comparison.old_spent, turn.old.spent)
    if changes.intersection(fail_on):
        comparison.verdict = pb.REPLAY_VERDICT_CHANGED
    elif comparison.error:
        comparison.verdict = pb.REPLAY_VERDICT_ERROR
    elif not any(turn.HasField("new") for turn in comparison.turns):
        comparison.verdict = pb.REPLAY_VERDICT_SKIPPED
        comparison.error = comparison.turns[0].note if comparison.turns else "It has no turn."
    else:
        comparison.verdict = pb.REPLAY_VERDICT_SIMILAR if changes else pb.REPLAY_VERDICT_SAME


def within_limit(comparison: pb.SessionComparison) -> pb.SessionComparison:
    """As a server keeps it. Long texts are cut first, and then turns are left out, unchanged ones first."""
    if comparison.ByteSize() <= MAX_COMPARISON_BYTES:
        return comparison
    cut = detached(comparison)
    for turn in cut.turns:
        turn.request = clip(turn.request, _SHORT_BYTES)
        turn.inputs[:] = [clip(text, _SHORT_BYTES) for text in turn.inputs]
        for outcome in (getattr(turn, side) for side in ("old", "new") if turn.HasField(side)):
            outcome.answer = clip(outcome.answer, _SHORT_BYTES)
        for call in (getattr(c, side) for c in turn.calls for side in ("old", "new") if c.HasField(side)):
            for name in ("arguments", "approved_arguments"):
                setattr(call, name, clip(getattr(call, name).decode(errors="replace"), _SHORT_BYTES).encode())
    excess, omitted = cut.ByteSize() - MAX_COMPARISON_BYTES + KIB, []
    for place in sorted(range(len(cut.turns)), key=lambda place: (bool(cut.turns[place].changes), -place)):
        if excess > 0:
            excess -= cut.turns[place].ByteSize()
            omitted.append(place)
    for place in sorted(omitted, reverse=True):
        del cut.turns[place]
    cut.omitted_turns = len(omitted)
    return cut
