"""Folds the inbox and the goal that feeds it."""

from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.v1.state_pb2 import State

PREVIEW_LENGTH = 120
_USER_MESSAGES = 4


def splice(state: State, event: ev.Event) -> None:
    spliced = event.inbox_spliced
    if spliced.HasField("accepted"):
        accepted = spliced.accepted
        state.inbox.add(
            seq=event.seq,
            kind=accepted.kind,
            turn_id=event.turn_id,
            manual=accepted.manual,
            from_plugin=bool(accepted.plugin),
        )
        if accepted.kind == ev.INPUT_KIND_REQUEST:
            state.preview = accepted.text[:PREVIEW_LENGTH]
            state.title = state.title or state.preview
    for seq in spliced.discarded_seqs:
        if event.turn_id != state.turn.turn_id:
            # A queued turn is being cancelled, and its request was all there was of it.
            state.ClearField("ended_turn")
            state.ended_turn.turn_id = event.turn_id
            state.ended_turn.input_seq = seq
        take_input(state, seq)
    for seq in spliced.released_seqs:
        next(item for item in state.inbox if item.seq == seq).manual = False


def apply_input(state: State, seq: int) -> None:
    if any(i.seq == seq and i.kind != ev.INPUT_KIND_INJECT and not i.from_plugin for i in state.inbox):
        state.user_seqs[:] = [*state.user_seqs, seq][-_USER_MESSAGES:]
    take_input(state, seq)


def take_input(state: State, seq: int) -> None:
    del state.inbox[[item.seq for item in state.inbox].index(seq)]


def apply_goal(state: State, event: ev.Event) -> None:
    """For goal/set and goal/end."""
