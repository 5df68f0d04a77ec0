"""A goal: the session submits turns to itself until it is met."""

from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core.draft import Draft


def pursue(draft: Draft) -> None:
    """Called whenever no run holds the lease, before the next turn is started."""


def set_goal(draft: Draft, request: api.SetGoalRequest) -> api.SetGoalResponse:
    raise NotImplementedError


def clear_goal(draft: Draft, request: api.ClearGoalRequest) -> api.ClearGoalResponse:
    raise NotImplementedError


def end_from_runner(draft: Draft, end: ev.GoalEnd) -> None:
    raise NotImplementedError
