"""`pilothouse serve session`, noting each write that it fences off. `--no-fencing` removes the fence."""

import sys
from unittest import mock

from chaos.outside import Outside
from pilothouse._cli import main
from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_STALE_RUN
from pilothouse.v1.worker_pb2 import Append, Dispatch
from pilothouse_session.core.change import Decision, DecisionContext
from pilothouse_session.core.decide import Command, decide
from pilothouse_session.v1.state_pb2 import State

_outside = Outside.of_this_process()


def _decide_and_note(state: State, command: Command, context: DecisionContext) -> Decision:
    # A later epoch than the state's means only that this replica's cache is behind.
    if not isinstance(command, Append | Dispatch) or command.epoch > state.epoch:
        return decide(state, command, context)
    write = str(command.number) if isinstance(command, Append) else command.dispatch.call_id
    row = {"session_id": state.session_id, "epoch": command.epoch, "write": write}
    if command.epoch < state.epoch:
        _outside.late.add(**row)
    try:
        if isinstance(command, Append) and command.epoch < state.epoch:
            return _decide_late_append(state, command, context)
        return decide(state, command, context)
    except Refused as refused:
        if refused.reason == REFUSAL_REASON_STALE_RUN:
            _outside.fenced.add(**row)
        raise


def _decide_late_append(state: State, append: Append, context: DecisionContext) -> Decision:
    """Each run numbers its own appends. Were this one to get past the fence, it might pass for a repeat of
    the successor's and be dropped, which would hide that."""
    numbered = Append()
    numbered.CopyFrom(append)
    numbered.number = state.appends + 1
    decision = decide(state, numbered, context)
    if decision.state.appends == numbered.number:
        decision.state.appends = state.appends
    return decision


def _any_epoch_holds_the_lease(state: State, epoch: int) -> bool:
    return bool(state.turn.run_id)


if __name__ == "__main__":
    mock.patch("pilothouse_session.store.committer.decide", _decide_and_note).start()
    if "--no-fencing" in sys.argv:
        sys.argv.remove("--no-fencing")
        mock.patch("pilothouse_session.core.queries.holds_lease", _any_epoch_holds_the_lease).start()
    main()
