"""A Pilothouse session that takes one reference turn after another."""

import time
from dataclasses import dataclass, field

from bench.workload import check_answer, following, opening
from pilothouse import AsyncClient


@dataclass
class Conversation:
    client: AsyncClient
    # Empty until the first turn makes the session.
    session_id: str = ""
    request: str = field(default_factory=opening)

    async def take_turn(self) -> float:
        """Returns its milliseconds. The model refuses a request that lacks any earlier message."""
        started = time.perf_counter()
        where = {"session_id": self.session_id} if self.session_id else {"agent": "instant"}
        turn = await self.client.run(self.request, **where)
        elapsed = time.perf_counter() - started
        check_answer(self.request, turn.answer)
        self.session_id, self.request = turn.session_id, following(turn.answer)
        return elapsed * 1000
