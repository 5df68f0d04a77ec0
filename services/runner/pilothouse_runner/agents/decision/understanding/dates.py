"""Finds the dates in a text, and says which parameter each is for.

dateutil reads a phrase and does the calendar's arithmetic. The phrases are picked out here, because the
libraries that search a text find dates in "may I", "a second" and H-4821. Nothing here reads the clock.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import cache, lru_cache
from itertools import islice, pairwise, zip_longest

import regex

from pilothouse._common.dates import zone_in
from pilothouse._log.dialogue import Dialogue
from pilothouse.config._actions import ActionSpace, Parameter
from pilothouse_runner.agents.decision.understanding.amounts import (
    COUNTS_NOTHING,
    ENDS,
    IN_WORDS,
    MAX_MENTIONS,
    STARTS,
    value_of,
)

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTHS = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October",
    "November", "December",
)  # fmt: skip
_FIRST_TO_NINTH = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth")
_ORDINALS = (
    *_FIRST_TO_NINTH, "tenth", "eleventh", "twelfth", "thirteenth", "fourteenth", "fifteenth", "sixteenth",
    "seventeenth", "eighteenth", "nineteenth", "twentieth", *(f"twenty {each}" for each in _FIRST_TO_NINTH),
    "thirtieth", "thirty first",
)  # fmt: skip
_DAYS_FROM_TODAY = {
    "day after tomorrow": 2, "day before yesterday": -2, "tomorrow": 1, "tmrw": 1, "yesterday": -1,
    "last night": -1, "today": 0, "tonight": 0, "this morning": 0, "this afternoon": 0, "this evening": 0,
}  # fmt: skip

# "2 may be enough" has no month.
_MONTH = (
    r"(?!may (?:i|we|be|have|not|need|do|come|want)\b)"
    rf"(?:{'|'.join(f'{each[:3]}(?:{each[3:]})?' for each in _MONTHS)}|sept)(?!\p{{L}})"
)
_NTH = r"\d\d?(?:st|nd|rd|th)"
_DAY = rf"(?:{_NTH}|\d\d?|{'|'.join(each.replace(' ', '[ -]') for each in _ORDINALS)})"
# In "June 2 adults" and "10 June 2000 dollars", the last number counts something.
_NO_PLURAL = (
    r"(?![ -](?:(?!(?:thank|work|suit|sound|look|seem|fit|i|a|wa|thi|pl|plu|onward)s\b)\p{L}+s"
    r"|people|children)\b)"
)
_UNCOUNTED = rf"(?:(?<=\p{{L}})|{_NO_PLURAL}(?![ -](?:night|day|week|adult|person|guest|child|room)\b))"
_YEAR = (
    rf"(?:(?:, ?| )(?<year>(?:19|20)\d\d){_NO_PLURAL}| ['\u2019](?<year>\d\d)"
    r"| (?<which>next|this|last) year)?"
)
_TO = r"(?: ?[-\u2013] ?| (?:to|till?|until|through|thru|and|or) )(?:the )?"
_SHORT_WEEKDAY = r"mon|tues?|wed|thu(?:rs?)?|fri|sat|sun"
_WEEKDAY = "|".join(_WEEKDAYS)
_ON = rf"(?:(?<weekday>{_WEEKDAY}|{_SHORT_WEEKDAY})\.?,? )?"
_COUNT = rf"(?<count>\d{{1,3}}|an?|{IN_WORDS}) (?<unit>day|week|fortnight|month|year)s?"
_CALENDAR = (
    r"(?<iso>\d{4}[-/.]\d\d?[-/.]\d\d?)(?:T[\d:.]+Z?)?",
    rf"{_ON}(?<digits>\d\d?(?<mark>[-/.])\d\d?)\g<mark>(?<year>\d{{4}}|\d\d)",
    rf"{_ON}(?!24/7\b)(?<digits>\d\d?/\d\d?)",
    # In "for 2 June 10", the day comes after the month.
    rf"{_ON}(?:the )?(?:(?<day>{_DAY}){_TO})?(?<day>{_DAY})(?: of |[ -])?(?<month>{_MONTH})"
    rf"(?! {_DAY}{ENDS}{_UNCOUNTED})(?:-(?<year>\d{{4}})|{_YEAR})",
    rf"{_ON}(?<month>{_MONTH})\.? ?(?:the )?(?<day>{_DAY}){_UNCOUNTED}"
    rf"(?:{_TO}(?<day>{_DAY})(?!(?: of)? {_MONTH}){COUNTS_NOTHING})?{_YEAR}",
    rf"{_ON}(?:the |(?<=day |^|on ))(?<day>{_NTH})(?! of){COUNTS_NOTHING}",
)
_RELATIVE = (
    rf"(?:the )?(?<named>{'|'.join(_DAYS_FROM_TODAY)})",
    rf"(?<!for ){_COUNT} (?:(?<ago>ago)|from (?:now|(?<named>today|tomorrow)))",
    rf"in {_COUNT}",
    rf"(?<which>next|this|last) week,? (?:on )?(?<weekday>{_WEEKDAY})(?<week>)",
    rf"(?<weekday>{_WEEKDAY}),? (?:of )?(?<which>next|this|last) week(?<week>)",
    # "I sat in the sun" has no day.
    rf"(?:(?<which>next|this|last|coming) )?(?<weekday>{_WEEKDAY}"
    rf"|(?<=^|\b(?:next|this|last|coming|on|from|until|till) )(?:{_SHORT_WEEKDAY}){COUNTS_NOTHING})",
    rf"(?<vague>(?:next|this|last|the) weekend|(?:next|last) (?:week|month|year)"
    rf"|(?:in|early|mid|late|of) {_MONTH}(?!\.? ?(?:the )?{_DAY}{ENDS}{_UNCOUNTED}))",
)
# Words that move a date to some other day, as in "the day before June 10" and "Friday week".
_MOVED_BEFORE = regex.compile(
    r"(?<=(?:\b(?:before|after|eve of|(?:week|month) of|every|good|easter|black|first|second|third|fourth)"
    r"|(?<!for \w+ )\b(?:weeks?|fortnight) (?:from|on)|(?<!for )\ba week) )",
    regex.I,
)
_MOVED_AFTER = regex.compile(
    r"(?:,? (?:of |the )?(?:week after|after next|(?:next|last) (?:month|year))| week"
    r"|(?<=weeks?|months?|years?) and \w+ (?:days?|weeks?|months?|half))\b",
    regex.I,
)
# Between two phrases that make one, as in "Friday in two weeks" and "the Friday after June 10".
_JOINS = regex.compile(r" (?:(?:on|after|before) )?", regex.I)

# Words that tell the start of a period from its end, in a parameter's name or before a date.
_SIDES = {
    "start": r"arriv\w*|check(?:ing)? ?in|start\w*|begin\w*|pick(?:ing)? ?up|from|since|between",
    "end": r"check(?:ing)? ?out|end(?:s|ing)?|until|till?|through|thru|return\w*|back|drop(?:ping)? ?off",
    # The end of a stay, but the start of a journey.
    "leave": r"leav\w*|depart\w*",
}
_ANY_SIDE = "|".join(f"(?<{side}>{words})" for side, words in _SIDES.items())
_SIDE_IN_NAME = regex.compile(rf"\b(?:{_ANY_SIDE}|(?<start>first|old|current)|(?<end>last|new|to))\b")
_SIDE_BEFORE = regex.compile(rf"(?r)\b(?:{_ANY_SIDE})\b(?=(?:[ :]+[\w']+){{0,3}}[ :]*$)")
_SIDE_AFTER = regex.compile(rf" (?:for |as )?(?:the )?(?:{_ANY_SIDE})(?= *(?:[,.;!]|$))")
_RANGE = regex.compile(r"\s*(?:[-\u2013]|to)\s*(?:the )?", regex.I)


@dataclass(frozen=True)
class DatePhrase:
    start: int
    end: int
    # Each day that it could mean. With none, it is no real day, or it is vague.
    days: Sequence[date] = ()
    # As "next week" is.
    is_vague: bool = False


@dataclass(frozen=True)
class Calendar:
    """What a phrase such as "Friday" or "the 12th" is counted from."""

    today: date
    tense: str = "future"
    # The other end of its period, or the date that it corrects.
    after: date | None = None
    before: date | None = None
    near: date | None = None


def today(space: ActionSpace, dialogue: Dialogue) -> str:
    """The day on which the latest message was logged, in the session's zone. Empty if nothing needs it."""
    if not space.has_dates:
        return ""
    zone = zone_in(dialogue.context, space.time_zone)
    return datetime.fromtimestamp(dialogue.said_ms // 1000, zone).date().isoformat()


def in_words(day: date) -> str:
    # strftime would follow the process's locale.
    return f"{_WEEKDAYS[day.weekday()]} {day.day} {_MONTHS[day.month - 1]} {day.year}"


@cache
def _phrases(*, relative: bool) -> "regex.Pattern[str]":
    forms = "|".join(_CALENDAR + _RELATIVE if relative else _CALENDAR)
    # A dash may join two dates, as in 12/06-14/06.
    starts = rf"(?:{STARTS}|(?<=(?:/\d+|day|{_MONTH}(?: {_DAY})?)[-\u2013]))"
    ends = rf"(?:{ENDS}|(?=[-\u2013](?:\d\d?/|{_MONTH}|{_DAY} {_MONTH}|{_WEEKDAY})))"
    return regex.compile(rf"\m{starts}(?:{forms}){ends}", regex.I)


# These two are asked for each of an action's parameters in turn.
@lru_cache(maxsize=2)
def _matches(text: str) -> "Sequence[regex.Match[str]]":
    return list(islice(_phrases(relative=True).finditer(text), MAX_MENTIONS + 1))


@lru_cache(maxsize=2)
def without_dates(text: str) -> str:
    """With spaces in place of each day of the calendar, so that its digits are not taken for a number."""
    return _phrases(relative=False).sub(lambda match: " " * len(match[0]), text)


def find_dates(text: str, calendar: Calendar) -> list[DatePhrase]:
    found: list[DatePhrase] = []
    text = regex.sub(r"\s", " ", text)
    matches = _matches(text)
    if len(matches) > MAX_MENTIONS:
        return [DatePhrase(*matches[0].span(), is_vague=True)]
    for match, following in zip_longest(matches, matches[1:]):
        # "June 10-12" is two phrases, each with its own part of the text.
        days = match.spans("day")
        parts = [(match.start(), days[0][1]), (days[1][0], match.end())] if days[1:] else [match.span()]
        is_moved = _MOVED_BEFORE.match(text, match.start()) or _MOVED_AFTER.match(text, match.end())
        for part, (start, end) in enumerate(parts):
            own = calendar
            if following and following["year"] and _RANGE.fullmatch(text, end, following.start()):
                # In "June 10 to June 12, 2028", the year is for both.
                own = replace(calendar, before=next(iter(_days(following, 0, calendar)), None))
            if found and len(found[-1].days) == 1 and _side(text, found[-1], start, end) in _ENDINGS:
                own = replace(calendar, after=found[-1].days[0])
            if match["vague"] or is_moved:
                found.append(DatePhrase(start, end, is_vague=True))
            else:
                found.append(DatePhrase(start, end, _days(match, part, own)))
    for at, (one, other) in enumerate(pairwise(list(found))):
        if _JOINS.fullmatch(text, one.end, other.start):
            both = [day for day in one.days if day in other.days]
            found[at : at + 2] = [replace(each, days=both, is_vague=not both) for each in (one, other)]
    return found


_ENDINGS = ("range", "end", "leave")


def _days(match: "regex.Match[str]", part: int, calendar: Calendar) -> list[date]:
    try:
        if match["iso"] or match["digits"] or match["day"]:
            days = set(_on_the_calendar(match, part, calendar))
            if match["weekday"] and not part:
                days = {day for day in days if day.weekday() == _weekday(match)}
        elif match["weekday"]:
            days = set(_on_a_weekday(match, calendar))
        else:
            days = {_from_today(match, calendar.today)}
    except (ValueError, OverflowError):
        return []
    return sorted(days)


def _weekday(match: "regex.Match[str]") -> int:
    return [each[:3] for each in _WEEKDAYS].index(match["weekday"][:3].title())


def _day_number(word: str) -> int:
    word = word.lower().replace("-", " ")
    return _ORDINALS.index(word) + 1 if word in _ORDINALS else int(word.rstrip("stndrh"))


def _on_the_calendar(match: "regex.Match[str]", part: int, calendar: Calendar) -> Iterator[date]:
    from dateutil.parser import parse

    if match["iso"]:
        yield date(*map(int, regex.split(r"\D", match["iso"])))
        return
    day = _day_number(match.captures("day")[part]) if match["day"] else 0
    if not (match["digits"] or match["month"]):
        yield from _on_a_day_of_the_month(day, calendar)
        return
    # A leap year is always given, or dateutil would take 31/06 for 2031, and ask the clock for the century.
    written = regex.sub(r"\D", "/", match["digits"]) + "/2000" if not day else f"{day} {match['month']} 2000"
    for day_first in (True, False):
        read = parse(written, dayfirst=day_first, default=datetime(2000, 1, 1)).date()
        if read.year != 2000:
            return
        if match["year"] or match["which"]:
            yield read.replace(year=_year(match, calendar))
        else:
            yield from _in_some_year(read, calendar)


def _year(match: "regex.Match[str]", calendar: Calendar) -> int:
    now = calendar.today.year
    if match["which"]:
        return now + _steps(match)
    if len(match["year"]) == 4:
        return int(match["year"])
    latest = now + {"past": 0, "any": 20, "future": 50}[calendar.tense]
    return latest - (latest - int(match["year"])) % 100


def _steps(match: "regex.Match[str]") -> int:
    return {"next": 1, "last": -1}.get((match["which"] or "").lower(), 0)


def _in_some_year(read: date, calendar: Calendar) -> Iterator[date]:
    from dateutil.relativedelta import relativedelta

    start, tense = calendar.today, calendar.tense
    if calendar.before:
        start, tense = calendar.before, "past"
    elif (known := calendar.after or calendar.near) and tense == "future":
        start = max(start, known - timedelta(180))
    # The 29th of February may be eight years away.
    days = [read + relativedelta(year=start.year + years) for years in range(-8, 9)]
    yield from _nearest([day for day in days if day.day == read.day], start, tense)


def _on_a_day_of_the_month(number: int, calendar: Calendar) -> Iterator[date]:
    from dateutil.relativedelta import relativedelta

    start, tense = calendar.today, calendar.tense
    if calendar.after:
        start, tense = calendar.after, "future"
    elif calendar.near:
        start, tense = calendar.near.replace(day=1), "future"
        start = max(start, calendar.today) if calendar.tense == "future" else start
    days = [start + relativedelta(months=months, day=number) for months in range(-2, 3)]
    yield from _nearest([day for day in days if day.day == number], start, tense)


def _nearest(days: Sequence[date], start: date, tense: str) -> Iterator[date]:
    if tense != "past":
        yield from [day for day in days if day >= start][:1]
    if tense != "future":
        yield from [day for day in days if day <= start][-1:]


def _on_a_weekday(match: "regex.Match[str]", calendar: Calendar) -> list[date]:
    from dateutil.relativedelta import MO, relativedelta

    now, weekday, which = calendar.today, _weekday(match), (match["which"] or "").lower()
    in_this_week = now + relativedelta(weekday=MO(-1)) + timedelta(weekday)
    coming, last = now + relativedelta(days=1, weekday=weekday), now + relativedelta(days=-7, weekday=weekday)
    if match["week"] is not None:
        return [in_this_week + timedelta(weeks=_steps(match))]
    if which == "next":
        # On a Monday, people disagree on whether "next Friday" is in this week.
        return [coming, in_this_week + timedelta(weeks=1)]
    if which:
        is_today = which == "this" and in_this_week == now
        is_past = which == "last" or (which == "this" and calendar.tense == "past")
        return [now if is_today else last if is_past else coming]
    if calendar.after:
        return [calendar.after + relativedelta(days=1, weekday=weekday)]
    if calendar.near and (close := calendar.near + relativedelta(days=-3, weekday=weekday)) > now:
        return [close]
    days = {"future": [coming], "past": [last], "any": [last, coming]}[calendar.tense]
    return [now, *days] if in_this_week == now else days


def _from_today(match: "regex.Match[str]", now: date) -> date:
    from dateutil.relativedelta import relativedelta

    start = now + timedelta(_DAYS_FROM_TODAY[(match["named"] or "today").lower()])
    if not match["count"]:
        return start
    steps = {
        "day": relativedelta(days=1),
        "week": relativedelta(weeks=1),
        "fortnight": relativedelta(weeks=2),
        "month": relativedelta(months=1),
        "year": relativedelta(years=1),
    }
    return start + steps[match["unit"].lower()] * int(value_of(match["count"])) * (-1 if match["ago"] else 1)


def named_among(candidates: Sequence[str], text: str) -> list[str]:
    """Those that an answer such as "March", "the 12th" or "3 December" fits. None if it has no such word."""
    days, text = [date.fromisoformat(each) for each in candidates], text[:200]
    if any(
        match["count"] or match["named"] or match["which"] for match in _phrases(relative=True).finditer(text)
    ):
        return []
    # "The 1st one" is a place in the list.
    text = regex.sub(rf"(?i){_NTH} (?:one|option)\b", "", text)
    numbers = {int(each) for each in regex.findall(r"(?i)(?<!\d)(\d{1,4})(?!\d)", text)}
    numbers |= {
        _day_number(each)
        for match in _phrases(relative=False).finditer(text)
        for each in match.captures("day")
    }
    months = {each[:3].title() for each in regex.findall(rf"(?i)\b{_MONTH}", text)}
    weekdays = {each.title() for each in regex.findall(rf"(?i)\b(?:{_WEEKDAY})\b", text)}
    return [
        day.isoformat()
        for day in days
        if (numbers or months or weekdays)
        and numbers <= {day.day, day.year}
        and months <= {_MONTHS[day.month - 1][:3]}
        and weekdays <= {_WEEKDAYS[day.weekday()]}
    ]


# Which parameter a date is for.


def period(parameters: Mapping[str, Parameter]) -> tuple[str, str] | None:
    """The two dates that start and end a period, such as `arrive` and `leave`, if their names tell."""
    names = [name for name, each in parameters.items() if each.type == "date"]
    sides = {_side_of(name, parameters[name]): name for name in names}
    order = [sides[side] for side in ("start", "leave", "end") if side in sides]
    is_move = any("new" in _words(name).split() for name in order)
    return (order[0], order[1]) if len(order) == 2 and not is_move else None


def owners(
    text: str, phrases: Sequence[DatePhrase], parameters: Mapping[str, Parameter], asked: str
) -> list[str]:
    """For each phrase, its parameter, or "" if it is for none of them or nothing tells."""
    sides = {name: _side_of(name, each) for name, each in parameters.items()}
    by_side = {side: name for name, side in reversed(sides.items())}
    start = by_side.get("start") or (by_side.get("leave") if "end" in by_side else None)
    end = by_side.get("end") or (by_side.get("leave") if "start" in by_side else None)
    is_stay = bool(start and regex.search(r"arriv|check", f"{start} {parameters[start].description}".lower()))
    for_side = {"start": start, "end": end, "range": end, "to": end if end and "new" in end else None}
    for_side["leave"] = by_side.get("leave") or (end if is_stay else None)
    said = [
        _side(text, phrases[at - 1] if at else None, each.start, each.end) for at, each in enumerate(phrases)
    ]
    usual = asked if asked in parameters else start or next(iter(parameters))
    found: list[str] = []
    for at, (phrase, side) in enumerate(zip(phrases, said, strict=True)):
        if side == "" and said[at + 1 : at + 2] == ["range"]:
            side = "start"
        before = _words(text[max(phrases[at - 1].end if at else 0, phrase.start - 30) : phrase.start])
        named = [name for name in parameters if _is_named(name, before, parameters)]
        if side == "or":
            found.append(found[-1])
        elif len(named) == 1 and not for_side.get(side):
            found.append(named[0])
        elif owner := for_side.get(side):
            found.append(owner)
        elif len(parameters) > 1:
            found.append(usual if side == "" or (side == "to" and asked in parameters) else "")
        else:
            is_for_the_other_side = (side == "start" and end and len(phrases) > 1) or (
                start and (side == "end" or (side == "leave" and is_stay))
            )
            found.append("" if is_for_the_other_side else usual)
    return found


def _words(text: str) -> str:
    return regex.sub(r"[-_\s]", " ", regex.sub(r"(?<=\p{Ll})(?=\p{Lu})", " ", text)).lower()


def _is_named(name: str, before: str, parameters: Mapping[str, Parameter]) -> bool:
    others = {word for other in parameters if other != name for word in _words(other).split()}
    own = [word for word in _words(name).split() if len(word) > 3 and word not in others]
    return bool(others) and any(regex.search(rf"\b{regex.escape(word[:5])}", before) for word in own)


def _side_of(name: str, parameter: Parameter) -> str:
    match = _SIDE_IN_NAME.search(_words(name)) or regex.search(
        rf"\b(?:{_ANY_SIDE})\b", _words(parameter.description)
    )
    return (match.lastgroup or "") if match else ""


def _side(text: str, previous: DatePhrase | None, start: int, end: int) -> str:
    """What the words around a date say of it: a key of `_SIDES`, "range", "or", "to" or nothing."""
    joint = text[max(previous.end if previous else 0, start - 60) : start]
    before = regex.sub(r"[-\s]", " ", joint).lower()
    if previous and _RANGE.fullmatch(joint):
        return "range"
    if previous and regex.fullmatch(r"[ ,]*or (?:maybe |on |the )*", before):
        return "or"
    if previous and before.split()[:1] == ["and"] and text[: previous.start].lower().endswith("between "):
        return "range"
    after = text[end : end + 40].replace("-", " ").lower()
    if match := _SIDE_AFTER.match(after) or _SIDE_BEFORE.search(before):
        return match.lastgroup or ""
    return "to" if before.split()[-1:] == ["to"] else ""
