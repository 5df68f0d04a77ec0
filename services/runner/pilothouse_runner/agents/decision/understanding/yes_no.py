"""Reads the reply to "Shall I go ahead?".

A yes is made of listed phrases and nothing else, so no model is asked and any other word spoils it.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from pydantic import JsonValue

from pilothouse.config._actions import ActionSpace

_LONGEST = 200


def _phrases(listed: str) -> frozenset[str]:
    return frozenset(" ".join(each.split()) for each in listed.split(","))


_YES = _phrases(
    """yes, y, yeah, yea, yep, yup, aye, confirm, confirmed, i confirm, correct, thats correct,
    that is correct, all correct, its correct, thats right, that is right, go ahead, go for it, do it,
    do that, please do, proceed, lets do it, absolutely, definitely, certainly, of course, i agree, agreed,
    affirmative, thats the one, i am sure, im sure, go ahead with it, go ahead with that, go right ahead,
    go ahead and do it, confirm it, everything is correct, \U0001f44d"""
) | {
    f"{subject}{verb} {praise}"
    for subject in ("", "that ", "it ", "that all ", "everything ")
    for verb in ("sounds", "looks")
    for praise in ("good", "great", "right", "correct", "perfect")
}
# With thanks, these may only be a way to end the conversation.
_MILD_YES = _phrases("ok, okay, sure, sure thing, alright, all right, all good")
_THANKS = _phrases(
    """thanks, thank you, and thanks, and thank you, thanks a lot, thank you very much, thank you so much,
    thanks so much, thanks very much, many thanks, thanks for your help, thank you for your help, thx,
    cheers"""
)
# These say nothing by themselves.
_BESIDE_YES = _phrases(
    """please, pls, plz, perfect, great, good, lovely, exactly, indeed, thats fine, thats it, that works, :),
    fine, excellent, wonderful, brilliant, awesome, for me, for us, works for me, works for us, i do, i would,
    you can, you may, id like that, id love that, thats what i want, lets, \U0001f642, \U0001f60a,
    \U0001f64f"""
) | {
    f"{subject} {praise}"
    for subject in ("thats", "that is", "its", "it is", "that would be", "thatd be")
    for praise in ("fine", "good", "great", "perfect", "lovely", "all fine", "all good")
}
_OBJECTS = ("it", "that", "them", "this")
_CALLS_OFF = _phrases("cancel, stop, abort, leave, skip, drop, forget, scrap, hold, pause, undo")
_ORDERS_TO_STOP = _phrases("stop, abort, cancel") | {
    f"{verb} {each}" for verb in _CALLS_OFF for each in _OBJECTS
}
_NO = _ORDERS_TO_STOP | _phrases(
    """no, n, nope, nah, no way, not now, not yet, not today, dont, do not, dont do it, dont do that,
    do not do it, do not do that, dont go ahead, do not go ahead, absolutely not, definitely not,
    certainly not, of course not, rather not, id rather not, \U0001f44e"""
)
# These answer a question of fact, but not a proposal.
_TRUE = _phrases("true, right, i do")
_FALSE = _phrases("false, not, i dont, i do not, please dont, please do not")
_UNSURE = re.compile(r"\A(?:i )?(?:no|not|dont|do not) (?:know|sure|idea)\b")
_BESIDE_NO = _THANKS | _phrases("please, pls, oh, sorry, actually, wait")

_OFFERS = re.compile(r"\b(?:(?:shall|should|can|may) (?:i|we)|(?:want|like) (?:me|us) to) (\w+)", re.I)
# What an action is done to, as in "Change the delivery address of an order".
_OBJECT = re.compile(r"\w+ (?:an?|the) (.+?)(?= (?:to|of|for|from|in|on|at|with|by|and|or) |[:(]|$)")
_HESITATES = re.compile(r"\A(?:\W*\b(?:actually|oh|sorry|wait|hm+|um+|on second thoughts?)\b){0,4}", re.I)
_TRAILS_OFF = re.compile(r"[.\u3002] ?[.\u3002]|\u2026")
_SEPARATORS = re.compile(r"[\s,.!\u00a1\u3001\u3002\u0964\u060c\u2013\u2014-]+")
# Apostrophes, and what only changes the look of an emoji.
_UNSEEN = re.compile("['\u2019\u02bc\ufe0f\U0001f3fb-\U0001f3ff]")


def is_yes(space: ActionSpace, action: str, text: str, values: Mapping[str, JsonValue]) -> bool:
    """`values` are those that were proposed."""
    clear = _YES | _own(space.yes) | _echoes(space, action)
    said = _split(text, clear | _MILD_YES | _THANKS | _BESIDE_YES | _code_echoes(space, action, values))
    if not said or _TRAILS_OFF.search(text):
        return False
    # "Cancel it" could mean the booking or the request.
    return bool(said & clear - _NO) or bool(said & _MILD_YES and not said & (_THANKS | _NO))


def is_no(space: ActionSpace, action: str, text: str) -> bool:
    clear = (_NO | _own(space.no)) - _echoes(space, action) - _verbs(space, action)
    return bool(_split(text, clear | _BESIDE_NO) & clear)


def own_word(space: ActionSpace, text: str) -> bool | None:
    """What the text means, if it has only the agent's own words for yes, or only those for no."""
    if _split(text, _own(space.no)):
        return False
    return True if _split(text, _own(space.yes)) else None


def as_boolean(text: str) -> bool | None:
    """For the answer to a yes-or-no parameter. Its opening decides, since it runs nothing by itself."""
    words = _plain(text[:_LONGEST])
    if _UNSURE.search(words):
        return None
    if _after(words, _NO - _ORDERS_TO_STOP | _FALSE) is not None:
        return False
    rest = _after(words, _YES | _MILD_YES | _TRUE)
    return None if rest is None or rest.split()[:1] == ["not"] else True


def after_yes(space: ActionSpace, text: str) -> str | None:
    """What follows a yes with which the text opens, or None if it has none."""
    return _after(text, _YES | _MILD_YES | _own(space.yes))


def after_no(space: ActionSpace, text: str) -> str | None:
    """The same for a no. In "no breakfast" there is none."""
    text = _HESITATES.sub("", text, count=1)
    return _after(
        text, {"no", "nope", "nah", *_own(space.no)}, r"(?=\s*[^\w\s]|\s*$|\s+(?:i|it|that|thanks?)\b)"
    )


def _after(text: str, phrases: Collection[str], boundary: str = r"\b") -> str | None:
    listed = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    opening = re.match(
        rf"\W*(?:{listed}){boundary}(?:\W+(?:please|thanks|thank you)\b)?[\s,.!\uff0c]*", text, re.I
    )
    return text[opening.end() :] if opening else None


def _verbs(space: ActionSpace, name: str) -> set[str]:
    """That of the action's description, and that of a question such as "Shall I send it there?"."""
    if (action := space.actions.get(name)) is None:
        return set()
    offered = _OFFERS.findall(action.confirm) if isinstance(action.confirm, str) else []
    return _own([*_plain(action.description).split()[:1], *offered[-1:]])


def _nouns(space: ActionSpace, name: str) -> list[str]:
    """A room booking is a booking, and an order item is no order."""
    named = _OBJECT.match(_plain(space.actions[name].description)) if name in space.actions else None
    words = named[1].split() if named else []
    return [" ".join(words[at:]) for at in range(len(words))]


def _orders(space: ActionSpace, action: str, objects: Collection[str]) -> set[str]:
    verbs = _verbs(space, action)
    return {f"{lead}{verb} {each}" for lead in ("", "go ahead and ") for verb in verbs for each in objects}


def _echoes(space: ActionSpace, action: str) -> set[str]:
    """Such as "book it" and "book the room", for an action that is described as "Book a room"."""
    nouns = _nouns(space, action)
    named = [f"{article} {each}" for each in nouns for article in ("the", "my", "our", "that", "this")]
    return _orders(space, action, [*_OBJECTS, *named])


def _code_echoes(space: ActionSpace, action: str, values: Mapping[str, JsonValue]) -> set[str]:
    """Such as "cancel booking H-4821", if that is the only code. Of two, it might swap them."""
    parameters = space.actions[action].parameters if action in space.actions else {}
    codes = _own(
        str(values[name])
        for name, each in parameters.items()
        if each.pattern and values.get(name) is not None
    )
    if len(codes) != 1:
        return set()
    (code,) = codes
    return _orders(space, action, [code, *(f"{each} {code}" for each in _nouns(space, action))]) | codes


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
