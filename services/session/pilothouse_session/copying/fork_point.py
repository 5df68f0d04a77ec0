"""Finds how much of a log a fork takes."""

from collections.abc import Iterable

from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_WRONG_STATUS
from pilothouse.v1.events_pb2 import Event


class ForkPoint:
    """The step's end, and what followed from it before the next step: a compaction, or the turn's end.

    With no turn named, later turns that ended without a step come too, such as one that only compacted.
    """

    def __init__(self, turn_id: str, step: int) -> None:
        self._turn_id = turn_id
        self._step = step
        self._seq = 0
        self._finished_steps = 0
        # The turn of the step at `_seq`, until it ends.
        self._open_turn_id = ""
        self._between_steps = False
        self._running_turn_id = ""

    def scan(self, events: Iterable[Event]) -> None:
        for event in events:
            match event.WhichOneof("body"):
                case "turn_start":
                    self._running_turn_id = event.turn_id
                case "step_start":
                    self._between_steps = False
                case "step_end" if self._turn_id in ("", event.turn_id):
                    self._finished_steps = event.step
                    if self._step in (0, event.step):
                        self._seq, self._open_turn_id, self._between_steps = event.seq, event.turn_id, True
                case "turn_end" if self._between_steps and event.turn_id == self._running_turn_id:
                    if self._open_turn_id or not self._turn_id:
                        self._seq, self._open_turn_id = event.seq, ""
                case _ if self._between_steps and self._open_turn_id:
                    self._seq = event.seq

    @property
    def last_seq(self) -> int:
        if self._seq:
            return self._seq
        whose = f"turn {self._turn_id}" if self._turn_id else "the session"
        if self._finished_steps:
            fault = f"step {self._step} of {whose} has not finished"
            way_out = f"fork at a step from 1 to {self._finished_steps}"
        else:
            fault, way_out = f"{whose} has no finished step", "wait for one, or create a new session"
        raise Refused(REFUSAL_REASON_WRONG_STATUS, fault, way_out)
