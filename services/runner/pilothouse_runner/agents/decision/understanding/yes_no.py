"""Reads the reply to "Shall I go ahead?".

A yes is made of listed phrases and nothing else, so no model is asked and any other word spoils it.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable

from pilothouse.config._actions import ActionSpace

_LONGEST = 200


def _phrases(listed: str) -> frozenset[str]:
    return frozenset(" ".join(each.split()) for each in listed.split(","))


_YES = _phrases(
    """yes, y, yeah, yea, yep, yup, aye, confirm, confirmed, i confirm, correct, thats correct,
    that is correct, all correct, its correct, thats right, that is right, go ahead, go for it, do it,
    do that, please do, proceed, lets do it, absolutely, definitely, certainly, of course, i agree, agreed,
    affirmative, thats the one, i am sure, im sure, \U0001f44d"""
)
# With thanks, these may only be a way to end the conversation.
_MILD_YES = _phrases(
    """ok, okay, sure, alright, all right, sounds good, sounds great, sounds right, looks good, looks great,
    looks right, all good"""
)
_THANKS = _phrases(
    "thanks, thank you, and thanks, and thank you, thanks a lot, thank you very much, thx, cheers"
)
# These say nothing by themselves.
_BESIDE_YES = _phrases(
    """please, pls, plz, perfect, great, good, lovely, exactly, indeed, thats fine, thats it, that works, :),
    \U0001f642, \U0001f60a, \U0001f64f"""
)
_OBJECTS = ("it", "that", "them")
_CALLS_OFF = _phrases("cancel, stop, abort, leave, skip, drop, forget, scrap, hold, pause, undo")
_NO = _phrases(
    """no, n, nope, nah, no way, not now, not yet, not today, dont, do not, dont do it, dont do that,
    do not do it, do not do that, dont go ahead, do not go ahead, stop, abort, cancel, absolutely not,
    definitely not, certainly not, of course not, rather not, id rather not, \U0001f44e"""
) | {f"{verb} {each}" for verb in _CALLS_OFF for each in _OBJECTS}
_BESIDE_NO = _THANKS | _phrases("please, pls, oh, sorry, actually, wait")

_TRAILS_OFF = re.compile(r"[.\u3002] ?[.\u3002]|\u2026")
_SEPARATORS = re.compile(r"[\s,.!\u00a1\u3001\u3002\u0964\u060c\u2013\u2014-]+")
# Apostrophes, and what only changes the look of an emoji.
_UNSEEN = re.compile("['\u2019\u02bc\ufe0f\U0001f3fb-\U0001f3ff]")


def is_yes(space: ActionSpace, action: str, text: str) -> bool:
    clear = _YES | _own(space.yes) | _echoes(space, action)
    said = _split(text, clear | _MILD_YES | _THANKS | _BESIDE_YES)
    if not said or _TRAILS_OFF.search(text):
        return False
    # "Cancel it" could mean the booking or the request.
    return bool(said & clear - _NO) or bool(said & _MILD_YES and not said & (_THANKS | _NO))


def is_no(space: ActionSpace, action: str, text: str) -> bool:
    clear = (_NO | _own(space.no)) - _echoes(space, action) - {_verb(space, action)}
    return bool(_split(text, clear | _BESIDE_NO) & clear)


def own_word(space: ActionSpace, text: str) -> bool | None:
    """What the text means, if it has only the agent's own words for yes, or only those for no."""
    if _split(text, _own(space.no)):
        return False
    return True if _split(text, _own(space.yes)) else None


def after_yes(space: ActionSpace, text: str) -> str | None:
    """What follows a yes with which the text opens, or None if it has none."""
    return _after(text, _YES | _MILD_YES | _own(space.yes))


def after_no(space: ActionSpace, text: str) -> str | None:
    """The same for a no. In "no breakfast" there is none."""
    return _after(
        text, {"no", "nope", "nah", *_own(space.no)}, r"(?=\s*[^\w\s]|\s*$|\s+(?:i|it|that|thanks?)\b)"
    )


def _after(text: str, phrases: Collection[str], boundary: str = r"\b") -> str | None:
    listed = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    opening = re.match(
        rf"\W*(?:{listed}){boundary}(?:\W+(?:please|thanks|thank you)\b)?[\s,.!\uff0c]*", text, re.I
    )
    return text[opening.end() :] if opening else None


def _verb(space: ActionSpace, action: str) -> str:
    return _plain(space.actions[action].description).partition(" ")[0] if action in space.actions else ""


def _echoes(space: ActionSpace, action: str) -> set[str]:
    """Such as "book it" and "book the room", for an action that is described as "Book a room"."""
    if not (verb := _verb(space, action)):
        return set()
    words = _plain(space.actions[action].description).split()
    noun = words[2:3] if words[1:2] in (["a"], ["an"], ["the"]) else []
    objects = [*_OBJECTS, *(f"{article} {each}" for each in noun for article in ("the", "my"))]
    return {f"{lead}{verb} {each}" for lead in ("", "go ahead and ") for each in objects}


def _own(phrases: Iterable[str]) -> set[str]:
    return set(filter(None, map(_plain, phrases)))


def _plain(text: str) -> str:
    return _SEPARATORS.sub(" ", _UNSEEN.sub("", unicodedata.normalize("NFKC", text).casefold())).strip()


def _split(text: str, phrases: Collection[str]) -> set[str]:
    """The phrases that make up the whole text. Empty if anything is left over."""
    rest, said = _plain(text) if len(text) <= _LONGEST else "", set()
    while rest:
        fitting = [each for each in phrases if rest.startswith(each) and _ends_a_word(rest, len(each))]
        if not fitting:
            return set()
        said.add(phrase := max(fitting, key=len))
        rest = rest[len(phrase) :].lstrip()
    return said


def _ends_a_word(text: str, end: int) -> bool:
    """Chinese and Japanese, whose characters are wide, put no spaces between words."""
    return text[end : end + 1] in ("", " ") or unicodedata.east_asian_width(text[end - 1]) == "W"
