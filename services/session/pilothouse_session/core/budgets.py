"""What a turn and a session may spend."""

from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core.draft import Draft


def set_budget(draft: Draft, request: api.SetBudgetRequest) -> api.SetBudgetResponse:
    raise NotImplementedError


def require_some_left(draft: Draft) -> None:
    """Refuses a resume that would fail again at once."""
