"""Ids that say where in which log a response or an item is, so that any replica can find it."""

import re
from dataclasses import dataclass
from typing import Self

from pilothouse._common.ids import SESSION_PREFIX

_RESPONSE = re.compile(r"resp_([0-9a-f]{26})([0-9a-f]{8})([0-9a-f]{8})([0-7])([0-9a-f]{8}[0-7])?")
_ITEM = re.compile(r"[a-z]+_([0-9a-f]{26})([0-9a-f]{8})(?:_[0-9a-z]{1,20})?")


@dataclass(frozen=True)
class ResponseId:
    """The response is what follows `after`, until the request's turn ends or something holds it up.

    An id grants nothing: the log is read with the caller's own key.
    """

    session_id: str
    # The seq of the event that accepted the request.
    input_seq: int
    after: int
    background: bool = False
    store: bool = True
    # It was made for a caller who may approve calls.
    approves: bool = False
    # If `previous_response_id` named an earlier response to the same request: its `start`.
    follows: str = ""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if not (found := _RESPONSE.fullmatch(text)):
            return None
        background, store, approves = (bool(int(found[4]) & bit) for bit in (1, 2, 4))
        seqs = int(found[2], 16), int(found[3], 16)
        return cls(SESSION_PREFIX + found[1], *seqs, background, store, approves, found[5] or "")

    def __str__(self) -> str:
        return self._of_request + self.start + self.follows

    @property
    def previous(self) -> str | None:
        """Names the same response as the id that was sent, which may also have said what that followed."""
        return self._of_request + self.follows if self.follows else None

    @property
    def _of_request(self) -> str:
        return f"resp_{self.session_id.removeprefix(SESSION_PREFIX)}{self.input_seq:08x}"

    @property
    def start(self) -> str:
        """What tells it from the other responses to its request."""
        return f"{self.after:08x}{self.background + 2 * self.store + 4 * self.approves}"

    @property
    def continues(self) -> bool:
        """An earlier response began its turn."""
        return self.after >= self.input_seq


def item_id(kind: str, session_id: str, seq: int, suffix: str = "") -> str:
    """At most 64 characters, as OpenAI's are. The suffix tells apart the items of one event."""
    return f"{kind}_{session_id.removeprefix(SESSION_PREFIX)}{seq:08x}{suffix and '_'}{suffix}"


def place_of(item: str) -> tuple[str, int] | None:
    """The session and the seq in an item's id."""
    found = _ITEM.fullmatch(item)
    return (SESSION_PREFIX + found[1], int(found[2], 16)) if found else None


def approval_id(session_id: str, seq: int, request_id: str) -> str:
    return item_id("mcpr", session_id, seq, request_id.removeprefix("req_"))


def request_in(approval: str) -> str:
    return "req_" + approval.rpartition("_")[2]
