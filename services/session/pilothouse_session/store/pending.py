"""Reads a session's pending actions. The state has only their seqs, so the rest comes from the log."""

from collections.abc import Collection, Sequence

from pilothouse._common.limits import KIB, PAGE_BYTES
from pilothouse._common.text import byte_length, clip
from pilothouse._log.conversation import fair_share
from pilothouse._server.database import Database
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import queries, views
from pilothouse_session.core.queries import SAID_SINCE
from pilothouse_session.core.refusals import unknown_session
from pilothouse_session.store import reads
from pilothouse_session.v1.state_pb2 import CALL_STAGE_ASKED, OpenCall, State

_MESSAGE_BYTES = 2 * KIB
# What `clip` needs for its marker and some of the text.
_LEAST_BYTES = 128
_RESTORED = "the store was restored, so this call may have been approved and run already; "


async def read_pending(database: Database, state: State) -> list[api.PendingAction]:
    """Parked calls, then the turn's and its descendants', but for any settled since their last report."""
    listed = queries.pending_actions(state)
    askers = {state.session_id: state}
    if below := {action.session_id for action in listed} - askers.keys():
        askers |= await _states(database, below)
    found = {each.request_id: each for asker in askers.values() for each in await _own(database, asker)}
    order = [*(p.call.request_id for p in queries.unanswered_parked(state)), *(a.request_id for a in listed)]
    actions = [found[request_id] for request_id in order if request_id in found]
    if approvals := [action for action in actions if action.kind == api.ACTION_KIND_APPROVAL]:
        root_id = queries.root_id(state)
        if root_id not in askers:
            askers |= await _states(database, [root_id])
        await _add_said_since(_Messages(database), approvals, askers, root_id)
    return actions


async def logged_events(database: Database, state: State, seqs: list[int]) -> list[ev.Event]:
    found = await database.read(reads.events_at, state.session_id, seqs)
    if not found.keys() >= set(seqs):
        raise unknown_session(state.session_id)
    return [found[seq] for seq in seqs]


async def _states(database: Database, session_ids: Collection[str]) -> dict[str, State]:
    found, _ = await database.read(reads.load, session_ids)
    return {session_id: stored.state for session_id, stored in found.items()}


async def _own(database: Database, state: State) -> list[api.PendingAction]:
    if not (calls := queries.unanswered_calls(state)):
        return []
    seqs = [seq for call in calls for seq in (call.edited_seq or call.seq, _asked_seq(call)) if seq]
    events = {event.seq: event for event in await logged_events(database, state, seqs)}
    actions = []
    for call in calls:
        made = events[call.edited_seq].approval_decided if call.edited_seq else events[call.seq].tool_call
        asked = events[seq].approval_asked if (seq := _asked_seq(call)) else None
        actions.append(action := views.pending_action(call, made.arguments, state.session_id, asked))
        if (parked := queries.find_parked(state, call.call_id)) and parked.restored:
            action.reason = _RESTORED + action.reason
    if lost := [action for action in actions if action.kind == api.ACTION_KIND_RECONCILE]:
        await _describe_losses(database, state.session_id, lost, state.calls[0].seq)
    return actions


def _asked_seq(call: OpenCall) -> int:
    return call.asked_seq if call.stage == CALL_STAGE_ASKED else 0


async def _describe_losses(
    database: Database, session_id: str, lost: list[api.PendingAction], after: int
) -> None:
    """It reads no further than the last loss, which is within the calls' own step."""
    while lost and (events := await reads.events_after(database, session_id, after)):
        lost = [action for action in lost if not views.describe_loss(action, events)]
        after = events[-1].seq


# What the user has said that the model had not read when it made a call.


class _Messages:
    """Reads each input once, however many actions show it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        # With the time at which each was sent. The text is empty for a request to compact.
        self._read: dict[tuple[str, int], tuple[int, str]] = {}

    async def latest(self, state: State, applied: Sequence[int] = ()) -> list[tuple[int, str]]:
        """Of those that wait in the session's inbox, and these."""
        seqs = sorted([*applied, *(item.seq for item in state.inbox if queries.is_users_message(item))])
        said: list[tuple[int, str]] = []
        while seqs and (wanted := SAID_SINCE - len(said)):
            seqs, part = seqs[:-wanted], seqs[-wanted:]
            if unread := [seq for seq in part if (state.session_id, seq) not in self._read]:
                for event in await logged_events(self._database, state, unread):
                    text = _text(event.inbox_spliced.accepted)
                    self._read[state.session_id, event.seq] = (event.time.ToMilliseconds(), text)
            said[:0] = [message for seq in part if (message := self._read[state.session_id, seq])[1]]
        return said


def _text(sent: ev.Input) -> str:
    if sent.compacts:
        return ""
    return clip(sent.text or sent.request.decode(errors="replace") or "[image]", _MESSAGE_BYTES)


async def _add_said_since(
    messages: _Messages, approvals: Sequence[api.PendingAction], states: dict[str, State], root_id: str
) -> None:
    texts = []
    for action in approvals:
        asker = states[action.session_id]
        parked = queries.find_parked(asker, action.call_id)
        said = await messages.latest(asker, parked.said_seqs if parked else ())
        if asker.session_id != root_id and root_id in states:
            said = sorted([*said, *await messages.latest(states[root_id])], key=lambda each: each[0])
        texts.append([text for _, text in said[-SAID_SINCE:]])
    limit = max(_LEAST_BYTES, fair_share([byte_length(text) for each in texts for text in each], PAGE_BYTES))
    for action, each in zip(approvals, texts, strict=True):
        action.said_since.extend(clip(text, limit) for text in each)
