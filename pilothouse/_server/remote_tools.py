"""What the session and tools services must agree on about remote tools."""

import hashlib
import re
from typing import NamedTuple, Self

from pilothouse.errors import invalid
from pilothouse.v1.remote_tools_pb2 import RemoteTool

NOT_STARTED_TEXT = "Not run: its worker lost touch with the server before it started. It may be made again."
_TICKET = re.compile(r"(\w{1,40})\.(\w{1,40})\.(\w{1,40})\.(\d{1,18})\.([01])", re.ASCII)


class Ticket(NamedTuple):
    """Names one offer of a call. It has all that is needed to go on if the replica that made it is gone."""

    replica_id: str
    session_id: str
    attempt_id: str
    # When the call times out, at the latest.
    deadline_ms: int
    # As in Execute.
    has_result_hooks: bool

    def __str__(self) -> str:
        return ".".join(map(str, (*self[:-1], int(self.has_result_hooks))))

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _TICKET.fullmatch(text)):
            raise invalid("the ticket is malformed", "send that of the offered call, unchanged")
        return cls(match[1], match[2], match[3], int(match[4]), match[5] == "1")


def version_of(tool: RemoteTool) -> str:
    """The same for workers that declare a tool alike."""
    return hashlib.sha256(tool.SerializeToString(deterministic=True)).hexdigest()[:32]
