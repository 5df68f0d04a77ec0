"""Expands `moods.txt` into messages of many businesses, each labelled with its mood."""

import random
import re
from collections import defaultdict
from pathlib import Path

from pilothouse_judge.questions import Example

_ALTERNATIVES = re.compile(r"<([^<>]*)>")
_SLOTS = ("do", "done", "doing", "thing", "wanted")
# By mood. Requests are the most varied, and the costliest to miss.
_ROWS = {"request": 3200, "question": 1700, "condition": 1200, "report": 1400}
# Every mood gets the same surroundings and carelessness, so that these say nothing.
_EXPLAINED, _OPENED, _ENDED, _CARELESS = 0.25, 0.25, 0.15, 0.2
_JOINTS = (", so ", ", ", " and ", " so ", ". ")


def read_moods() -> list[Example]:
    """The same on every call."""
    sections = defaultdict[str, list[str]](list)
    name = ""
    for line in Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            name = line.strip("[]")
        elif line and not line.startswith("#"):
            sections[name].append(line)
    chance = random.Random(0)

    def one_of(section: str) -> str:
        return _ALTERNATIVES.sub(
            lambda found: chance.choice(found[1].split("|")), chance.choice(sections[section])
        )

    def message(mood: str) -> str:
        slots = dict(zip(_SLOTS, one_of("acts").split("|"), strict=True))
        text = one_of(mood).format(opening=one_of("openings"), ending=one_of("endings"), **slots)
        if chance.random() < _EXPLAINED:
            text = text if re.match(r"I\b|[A-Z]-", text) else text[0].lower() + text[1:]
            story = one_of("stories")
            text = story + chance.choice(_JOINTS) + text if chance.random() < 0.8 else f"{text}, {story}"
        text = text[0].upper() + text[1:]
        if chance.random() < _OPENED:
            text = f"{one_of('openings')} {text}"
        if chance.random() < _ENDED:
            text = f"{text}{'.' if text[-1].isalnum() else ''} {one_of('endings')}"
        return re.sub(r"[.,?!']", "", text.lower()) if chance.random() < _CARELESS else text

    moods = {message(mood): mood for mood, rows in _ROWS.items() for _ in range(rows)}
    return [Example(text, mood) for text, mood in moods.items()]
