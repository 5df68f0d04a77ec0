"""Finds numbers in a text, and tells by a number's unit whether it is a parameter's."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import regex

from pilothouse.config._actions import Parameter

# A text with more numbers or dates than this is not read for one, which is then asked for.
MAX_MENTIONS = 40

# Punctuation between two word characters is inside a token, so H-4821 and 12/03 hold no number.
STARTS = r"(?<!\w)(?<!\w[-./@+\u2010-\u2013\p{Cf}])(?<!\d[,:](?=\d))"
ENDS = r"(?!\w)(?![-./@+\u2010-\u2013\p{Cf}]\w)(?!(?<=\d)[,:]\d)"
# What comes next is not a thing that the number counts, as it is in "2 adults".
COUNTS_NOTHING = (
    r"(?!\s*%|\s{1,2}(?!(?:and|or|but|so|then|if|as|for|from|to|till?|until|through|thru|in|on|at|by|with"
    r"|of|after|before|not|no|i|we|it|the|an?|my|our|that|this|next|is|was|will|would|should|can|could|works"
    r"|sounds|suits|please|pls|thanks?|instead|only|total|actually|maybe|probably|though|now|ok|okay"
    r"|(?:start|arriv|leav|check|depart|return|stay)\w*)\b|\w+[:=])\p{L})"
)

_WORDS = {
    "zero": 0, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8,
    "nine": 9, "ten": 10, "eleven": 11, "twelve": 12, "thirteen": 13, "fourteen": 14, "fifteen": 15,
    "sixteen": 16, "seventeen": 17, "eighteen": 18, "nineteen": 19, "twenty": 20, "thirty": 30, "forty": 40,
    "fifty": 50, "sixty": 60, "seventy": 70, "eighty": 80, "ninety": 90,
}  # fmt: skip
IN_WORDS = rf"(?:(?:{'|'.join(list(_WORDS)[20:])})[ -](?:{'|'.join(list(_WORDS)[1:10])})|{'|'.join(_WORDS)})"
_SCALE = r"(?:hundred|thousand|million|billion|dozen)"
# "Two hundred and five" is matched whole, so that it is refused and not read as 2 or 5.
_NUMBER = (
    rf"(?:(?:an?|\d{{1,3}}|{IN_WORDS}) {_SCALE}(?: (?:and )?(?:{_SCALE}|{IN_WORDS})){{0,8}}"
    rf"|(?:-?\.?\d(?:[\d.,]*\d)?|{IN_WORDS})(?: and a half)?)"
)
_ALONE = regex.compile(rf"{STARTS}{_NUMBER}{ENDS}", regex.I)
_COUNTS_NOTHING = regex.compile(COUNTS_NOTHING, regex.I)
_COUNT_NAME = regex.compile(r"quantity|qty|(?<![a-z])count|amount|size|duration|length|total|price", regex.I)
# Each looks at the text just before a number.
_IS_CODE = regex.compile(
    r"(?<=#|\b[B-HJ-Z] (?=\d{3})|(?i:\b(?:booking|reservation|order|ref|reference|code) (?=\d{4})))"
    rf"(?i:\d+\b{COUNTS_NOTHING})"
)
_IS_PRICE_OR_TIME = regex.compile(r"(?<=\p{Sc} ?|\b(?:at|room|floor) )", regex.I)
_IS_PARTY = regex.compile(r"(?<=\b(?:for|(?:party|group|family) of|we are|we['\u2019]re) )", regex.I)
_IS_RATE = regex.compile(r"(?<=(?:\d|\b(?:dollars|euros|pounds|much|costs?|is it|once|twice)) )", regex.I)

_AROUND_A_NUMBER = {
    "no", "nope", "not", "oh", "oops", "wait", "sorry", "actually", "i", "mean", "meant", "make", "change",
    "it", "s", "that", "to", "should", "be", "just", "only", "please", "instead", "of", "then", "thanks",
    "yes", "but",
}  # fmt: skip
_PEOPLE = ("guest", "person", "passenger", "traveller", "traveler", "diner", "attendee", "visitor")
_CHILDREN = regex.compile(r"\b(?:child(?:ren)?|kids?|bab(?:y|ies)|infants?|toddlers?)\b", regex.I)
_SIGNS = {"dollar": "$", "euro": "€", "pound": "£"}
_IRREGULAR = {"person": "people", "child": "children", "foot": "feet"}
_DAYS_IN = {"week": 7, "weeks": 7, "fortnight": 14}


@dataclass(frozen=True)
class Amount:
    start: int
    end: int
    # Digits as they were written, which may not be a valid number.
    value: int | str
    has_unit: bool = False


def amounts(text: str, name: str, parameter: Parameter, *, asked: bool) -> list[Amount] | None:
    """None if it must be asked for. With units, a number without one counts only as an answer."""
    numbers = list(islice(_ALONE.finditer(text), MAX_MENTIONS + 1))
    units = _units(name, parameter)
    found = (
        list(islice(_with_units(text, units), MAX_MENTIONS + 1))
        if units and len(numbers) <= MAX_MENTIONS
        else []
    )
    if max(len(numbers), len(found)) > MAX_MENTIONS:
        return None
    if not parameter.units and "person" in units and "adult" in text.lower() and _CHILDREN.search(text):
        # "2 adults and a child" are not 2 guests.
        return None
    # Any other number may be the code itself, as `order` is in "order 4821".
    is_count = units or _COUNT_NAME.search(name)
    taken = {each.start for each in found}
    label = regex.compile(rf"(?<=\b{regex.escape(name).replace('_', '[ _]')}(?: is|\s?[:=])\s?)", regex.I)
    for match in numbers:
        start, end = match.span()
        is_labelled = bool(label.match(text, start))
        if start in taken or (is_count and _IS_CODE.match(text, start)):
            continue
        is_party = "person" in units and _IS_PARTY.match(text, start)
        if units:
            is_bare = _COUNTS_NOTHING.match(text, end) and not _IS_PRICE_OR_TIME.match(text, start)
            if not (is_bare and ((asked and not found) or is_labelled or is_party)):
                continue
        # "The blue one" is no amount.
        is_pronoun = match[0].lower() == "one" and not (is_labelled or is_party)
        if not is_pronoun or (asked and not regex.search(r"(?i)\b(?:the|that|this|which)\b", text)):
            found.append(Amount(start, end, value_of(match[0])))
    return found


def has_units(name: str, parameter: Parameter) -> bool:
    return parameter.type in ("integer", "number") and bool(_units(name, parameter))


def is_only_numbers(text: str) -> bool:
    """As "no, make it 3" is, and "yes, a room for 2" is not."""
    return set(regex.findall(r"\p{L}+", _ALONE.sub("", text).lower())) <= _AROUND_A_NUMBER


def value_of(number: str) -> int | str:
    words = regex.split(r"[ -]", number.lower())
    if words in (["a"], ["an"], ["a", "single"]):
        return 1
    return sum(_WORDS[word] for word in words) if all(word in _WORDS for word in words) else number


def _units(name: str, parameter: Parameter) -> set[str]:
    """In the singular. If none is set, the plural in a name such as `nights`, or in "how many nights"."""
    if parameter.units:
        return {_singular(unit.lower().strip()) for unit in parameter.units}
    described = regex.findall(r"\b(?:number of|how many) (\w+)", parameter.description.lower())
    words = [*regex.findall(r"\p{Lu}?\p{Ll}+", name), *described]
    unit = next((_singular(word) for word in map(str.lower, words) if _singular(word) != word), "")
    if unit in _PEOPLE:
        return {*_PEOPLE, "adult", "of us"}
    return {unit, _SIGNS.get(unit, "")} - {""}


def _singular(word: str) -> str:
    irregular = next((one for one, many in _IRREGULAR.items() if word == many), "")
    return irregular or regex.sub(
        r"(?<=\w\w)(?:(?<=x|ch|sh|ss)es|(?<![sui])s)$", "", regex.sub(r"(?<=\w{3})ies$", "y", word)
    )


def _plural(unit: str) -> str:
    """A regular expression."""
    if unit in _IRREGULAR:
        return f"{_IRREGULAR[unit]}|{unit}s"
    return regex.escape(unit) + "e?s" + (f"|{regex.escape(unit[:-1])}ies" if unit.endswith("y") else "")


def _with_units(text: str, units: set[str]) -> Iterator[Amount]:
    one, many = "|".join(map(regex.escape, sorted(units))), "|".join(map(_plural, sorted(units)))
    is_stay = bool(units & {"night", "day"})
    weeks = "|".join(_DAYS_IN) if is_stay else "(?!)"
    # As in "2 double rooms". It is no plural, as in "2 adults Friday night".
    adjective = rf"(?!{COUNTS_NOTHING}) (?!{IN_WORDS}\b|people|children)\p{{L}}+(?<!s)"
    counted = (
        rf"{STARTS}(?:(?<n>{_NUMBER}) or )?"
        rf"(?:(?<n>{_NUMBER})(?:[\s-]{{0,2}}(?:{many}|{one}|(?<weeks>{weeks}))|{adjective} (?:{many}))"
        rf"|(?<n>one|1){adjective} (?:{one}))(?!\w|[:=] ?\d)"
    )
    signs = "|".join(regex.escape(unit) for unit in sorted(units) if not unit[0].isalpha()) or "(?!)"
    matches = list(regex.finditer(rf"{counted}|(?:{signs}) ?(?<n>{_NUMBER}){ENDS}", text, regex.I))
    # Beside "3 nights", "a night" is a rate. A week adds to them, so it is asked about.
    between = "" if is_stay else f"(?:{adjective})?"
    article = rf"\b(?<n>a single|an?)(?:{between} (?:{one})| (?<weeks>{weeks}))\b"
    articles = [each for each in regex.finditer(article, text, regex.I) if each["weeks"] or not matches]
    for match in matches + [each for each in articles if not _IS_RATE.match(text, each.start())]:
        for start, end in match.spans("n"):
            value = value_of(text[start:end])
            if match["weeks"]:
                is_whole = str(value).isdecimal() and len(str(value)) < 6
                value = int(value) * _DAYS_IN[match["weeks"].lower()] if is_whole else match[0]
            yield Amount(start, end, value, has_unit=True)
