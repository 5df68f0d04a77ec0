"""After a restore: cancels every unfinished turn of the key's tenant, and prints each for a person to review.

python examples/cancel_unfinished.py 127.0.0.1:7400
"""

import asyncio
import sys

from pilothouse import AsyncClient
from pilothouse.types import TurnStatus


async def main(server: str) -> None:
    async with AsyncClient(server) as client:
        async for session in client.list_sessions():
            is_unfinished = session.turn_id and not TurnStatus(session.turn_status).is_final
            current = [session.turn_id] if is_unfinished else []
            # The last first, so that none moves up and starts.
            for turn_id in dict.fromkeys(reversed([*current, *session.queued_turn_ids])):
                await client.cancel(session.session_id, turn_id, reason="restored from a backup")
                print(session.session_id, turn_id)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
