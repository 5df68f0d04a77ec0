"""Has the judge check each answer, and sends an evasive one back to the model, twice at most.

Teach the judge first. The rows are model-labelled.

    pilothouse judge teach --question question.json replies.jsonl
"""

import asyncio
import json
import sys
from pathlib import Path

from pilothouse import AsyncClient, Plugin, Refused, StepContext
from pilothouse.model import UserText

QUESTION = json.loads(Path(__file__).with_name("question.json").read_text("utf-8"))
TRY_AGAIN = "That does not answer the question. Give the answer itself, or say what you need to know."
RETRIES = 2
GOOD_ENOUGH = 0.5


class QualityCheck(Plugin):
    def __init__(self) -> None:
        # The client comes only once the runtime has started, and a turn may be going on by then.
        self.judge: asyncio.Future[AsyncClient] = asyncio.get_running_loop().create_future()

    async def turn_stopping(self, context: StepContext) -> str | None:
        # Counted from the conversation, so that the limit holds across a restart.
        said = [message.text for message in context.messages if isinstance(message, UserText)]
        if said[-RETRIES:] == [TRY_AGAIN] * RETRIES:
            return None
        try:
            answers = await (await self.judge).decide(context.messages[-1].text, {"good": QUESTION})
        except Refused:
            # An unchecked answer is better than a failed turn.
            return None
        return None if answers["good"]["noul"] >= GOOD_ENOUGH else TRY_AGAIN


async def main(prompt: str) -> None:
    check = QualityCheck()
    async with AsyncClient.embedded(plugins=[check]) as client:
        check.judge.set_result(client)
        turn = await client.run(prompt)
        print(turn.answer or f"The turn stopped: {turn.failure.message or turn.reason}")


asyncio.run(main(sys.argv[1]))
