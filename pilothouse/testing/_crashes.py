"""Points at which the runtime is killed. Each is just before or just after a commit to the log."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from pilothouse._log.events import event_type
from pilothouse.testing._failures import HarnessError, suggestion
from pilothouse.v1.events_pb2 import Event

_EVENT_TYPES = [each.name.replace("_", "/") for each in Event.DESCRIPTOR.oneofs_by_name["body"].fields]


@dataclass(eq=False)
class Crash:
    """A point at which the runtime is killed, once. It then starts again on the same store."""

    # True for just after the commit, and False for just before it, so that the commit is lost.
    after: bool
    # Only commits with an event of this type count, such as "tool/result". Empty for all commits.
    event: str = ""
    # Only the events of this tool's calls count.
    tool: str = ""
    # Which of those commits, from 1.
    nth: int = 1
    # The types of the events in the commit, once the crash has happened.
    happened_at: Sequence[str] = field(default=(), init=False)
    _seen: int = field(default=0, init=False, repr=False)
    # One that `every_crash` makes may lie past the end of the scenario.
    _is_optional: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.event and self.event not in _EVENT_TYPES:
            raise ValueError(f"{self.event!r} is not a type of event; {suggestion(self.event, _EVENT_TYPES)}")
        if not (isinstance(self.nth, int) and self.nth > 0):
            raise ValueError(f"nth is {self.nth!r}; count from 1")

    def __str__(self) -> str:
        of_tool = f" of {self.tool}" if self.tool else ""
        commit = f"commit {self.nth}" + (
            f" with {self.event or 'an event'}{of_tool}" if self._filters else ""
        )
        held = f" ({', '.join(self.happened_at)})" if self.happened_at else ""
        return f"just {'after' if self.after else 'before'} {commit}{held}"

    @property
    def _filters(self) -> bool:
        return bool(self.event or self.tool)

    def _is_due(self, events: Sequence[Event], tool_of: Callable[[Event], str]) -> bool:
        """Call it once for each commit."""
        if self.happened_at or not any(
            self.event in ("", event_type(event)) and self.tool in ("", tool_of(event)) for event in events
        ):
            return False
        self._seen += 1
        if self._seen == self.nth:
            self.happened_at = list(dict.fromkeys(map(event_type, events)))
        return bool(self.happened_at)


def every_crash() -> Iterator[Crash]:
    """A crash just before and just after each commit. Give each to a new harness, and run one scenario.

    It ends after the first run that has too few commits to reach its crash, and so has none.
    """
    for nth, after in ((nth, after) for nth in itertools.count(1) for after in (False, True)):
        crash = Crash(after, nth=nth)
        crash._is_optional = True
        yield crash
        if not crash._seen:
            raise HarnessError(
                "every_crash() saw no commit; pass each crash on, as in Harness(agent, crash=crash), "
                "and run the scenario on that harness"
            )
        if not crash.happened_at:
            return
