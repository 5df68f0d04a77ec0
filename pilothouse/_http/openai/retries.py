"""Tells whether a stored request can be the first attempt at one that an SDK marks as a retry.

OpenAI's SDKs send no idempotency key, but they say which attempt it is and how long each may wait. They try
again as soon as one fails. So an answer that has been ready for long was received, and an identical request
is a new one, whose own first attempt never arrived. Only the log's times are used, so that every replica
decides alike, also after a restart.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pilothouse._common.clock import now_ms

# How long an attempt may take to fail short of its timeout, with the pause after it. Proxies commonly give
# up on a silent server after a minute, and the SDKs pause for up to 8 s.
_FAILURE_MS = 70_000
_MOST_RETRIES = 100
_LONGEST_TIMEOUT_SECONDS = 86_400


@dataclass(frozen=True)
class Retry:
    # Of the attempts before this one.
    count: int
    # None if the client sets no limit.
    timeout_ms: int | None
    arrived_ms: int

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> Self | None:
        def whole(name: str, most: int) -> int | None:
            digits = headers.get(f"x-stainless-{name}", "").partition(".")[0]
            return min(int(digits[:9]), most) if digits.isdecimal() else None

        if not (count := whole("retry-count", _MOST_RETRIES)):
            return None
        # Python's name for it, and TypeScript's.
        given = (whole(name, _LONGEST_TIMEOUT_SECONDS) for name in ("read-timeout", "timeout"))
        return cls(count, next((each * 1000 for each in given if each is not None), None), now_ms())

    @property
    def earliest_ms(self) -> int:
        """A session that has been idle since before this has no attempt."""
        return self.arrived_ms - self.count * ((self.timeout_ms or 0) + _FAILURE_MS)

    def is_too_late_for(self, sent_ms: int) -> bool:
        """The client would have used up its attempts by now, even if that request is still at work."""
        return self.timeout_ms is not None and sent_ms < self.earliest_ms

    def may_follow(self, sent_ms: int, answered_ms: int | None) -> bool:
        """Whether the attempts can have begun with a request of this time. It may have no answer yet."""
        failed_by = self.arrived_ms if answered_ms is None else answered_ms
        # Any number of the attempts may have waited for their whole timeout.
        waits = (n * (self.timeout_ms or 0) for n in range(self.count + 1))
        return any(
            sent_ms - _FAILURE_MS <= self.arrived_ms - wait <= failed_by + self.count * _FAILURE_MS
            for wait in waits
        )
