"""What the callers need from a system under test."""

import random
from collections.abc import Mapping

from bench.workload import WrongResult

_READ_BACK = 10


class System:
    """A turn takes the kind of turn and the user's message, and returns its new session and the answer."""

    # Whether each caller is a thread that calls `turn`, or a task that awaits `turn_async`.
    threaded = False

    def turn(self, kind: str, request: str) -> tuple[str, str]:
        raise NotImplementedError

    async def turn_async(self, kind: str, request: str) -> tuple[str, str]:
        raise NotImplementedError

    async def settle(self) -> None:
        """Waits for work that the turns left behind. The clock is still running."""

    async def check(self, requests: Mapping[str, str]) -> None:
        """Raises WrongResult unless these sessions' turns were stored. The clock has stopped."""
        raise NotImplementedError


def to_read_back(requests: Mapping[str, str]) -> list[tuple[str, str]]:
    return random.sample(list(requests.items()), min(_READ_BACK, len(requests)))


def check_counts(requests: Mapping[str, str], counts: Mapping[str, int], expected: int, of: str) -> None:
    for session in requests:
        if (count := counts.get(session, 0)) != expected:
            raise WrongResult(f"session {session} has {count} {of}, not {expected}")
