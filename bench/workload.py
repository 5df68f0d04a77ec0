"""What every system does in the reference turn. The peers import this, so it needs nothing installed.

Messages are numbered, and the reply to each is the next. So a turn's first message says what all six must be.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics

MESSAGE_BYTES = 1000
# The user's, then a call and its result twice, then the answer.
MESSAGES_PER_TURN = 6
MODEL_CALLS = 3
# A session's numbers start at a multiple of this, so a number also tells how many messages came before.
_NUMBERS_PER_SESSION = 10_000


class WrongResult(Exception):
    """A system skipped or garbled some of the work."""


@dataclass(frozen=True)
class Reply:
    text: str
    calls_tool: bool


def _prose() -> str:
    """The paragraphs of Python's language reference, each once: English that compresses as English does."""
    paragraphs = dict.fromkeys(each for topic in topics.values() for each in topic.split("\n\n"))
    kept = " ".join(each for each in paragraphs if each[:1].isalpha() and each.endswith("."))
    return " ".join(kept.encode("ascii", "ignore").decode().replace('"', "").split())


_PROSE = _prose()


def message(number: int) -> str:
    start = number * MESSAGE_BYTES % (len(_PROSE) - MESSAGE_BYTES)
    return f"{number} {_PROSE[start : start + MESSAGE_BYTES]}"[: MESSAGE_BYTES - 1] + "."


def opening() -> str:
    """The first message of a new session."""
    return message(random.randrange(10**9) * _NUMBERS_PER_SESSION)


def following(text: str) -> str:
    """What the tool returns for this text, and what a user says after this answer."""
    return message(_number(text) + 1)


def model_reply(messages_sent: int, last_text: str) -> Reply:
    number = _number(last_text)
    if messages_sent != (expected := number % _NUMBERS_PER_SESSION + 1):
        raise WrongResult(f"the model got {messages_sent} messages of {expected}")
    return Reply(message(number + 1), calls_tool=(expected + 1) % MESSAGES_PER_TURN != 0)


def check_answer(request: str, answer: str) -> None:
    if answer != message(_number(request) + MESSAGES_PER_TURN - 1):
        raise WrongResult(f"a turn answered {answer[:60]!r}")


def check_stored(request: str, texts: Sequence[str]) -> None:
    first = _number(request)
    if list(texts) != [message(first + offset) for offset in range(MESSAGES_PER_TURN)]:
        raise WrongResult(f"a turn was stored as {[text[:20] for text in texts]}")


def _number(text: str) -> int:
    digits = text.partition(" ")[0]
    if not digits.isdigit() or text != message(int(digits)):
        raise WrongResult(f"a message was changed to {text[:60]!r}")
    return int(digits)
