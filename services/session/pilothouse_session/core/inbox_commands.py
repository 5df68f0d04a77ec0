"""A client's changes to what waits in the inbox."""

from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core.draft import Draft


def edit_input(draft: Draft, request: api.EditInputRequest) -> api.EditInputResponse:
    raise NotImplementedError


def remove_input(draft: Draft, request: api.RemoveInputRequest) -> api.RemoveInputResponse:
    raise NotImplementedError
