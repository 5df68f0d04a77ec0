"""Sends back an answer that fits its schema but fails the validators of its type, which no server has."""

import asyncio
from collections.abc import Awaitable, Callable

from pilothouse._common.answers import CORRECTION, MAX_CORRECTIONS, adapter_for, problem_in
from pilothouse.errors import invalid
from pilothouse.tools import ToolError
from pilothouse.v1.events_pb2 import TURN_STATUS_COMPLETED
from pilothouse.v1.session_pb2 import Turn


async def corrected(
    turn: Turn, answer_type: object, ask_again: Callable[[str, str], Awaitable[Turn | None]]
) -> Turn:
    """The first turn that has a valid answer or has not completed.

    `ask_again` takes a message and an idempotency key, and gives None if the agent cannot be corrected.
    """
    corrections = 0
    while turn.status == TURN_STATUS_COMPLETED:
        # The loop may be serving an embedded runtime.
        if not (problem := await asyncio.to_thread(_problem, turn.answer, answer_type)):
            break
        following = None
        if corrections < MAX_CORRECTIONS:
            # With this key, a repeat of the whole `run` adds no turn.
            following = await ask_again(CORRECTION.format(problem), f"correct-{turn.turn_id}")
        if following is None:
            raise invalid(
                f"the answer of turn {turn.turn_id} in {turn.session_id} is not valid after {corrections} "
                f"corrections: {problem}",
                "change the request, the validator or the model",
            )
        turn, corrections = following, corrections + 1
    return turn


def _problem(answer: str, answer_type: object) -> str:
    try:
        adapter_for(answer_type).validate_json(answer)
    except (ValueError, ToolError) as error:
        return problem_in(error)
    except Exception:
        # A fault in a validator, and not in the answer. `parse_answer` raises it on the caller's own thread.
        return ""
    return ""
