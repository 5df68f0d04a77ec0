"""Fills an action's parameters from the message, the conversation, the context and a model.

A Mention is a place in a text that gives a value, or tries to. A Finding is all that was said about one
parameter. Every value is validated, wherever it came from.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import islice

import regex
from pydantic import JsonValue

from pilothouse._common.dates import iso_date
from pilothouse.config._actions import Action, Parameter
from pilothouse.v1.events_pb2 import ActionChoice
from pilothouse_runner.agents.decision.understanding import dates, english
from pilothouse_runner.agents.decision.understanding.amounts import (
    ENDS,
    MAX_MENTIONS,
    STARTS,
    amounts,
    has_units,
    is_only_numbers,
)
from pilothouse_runner.agents.decision.understanding.english import MAX_READ_LENGTH, abridge
from pilothouse_runner.agents.decision.understanding.state import Classifier, DialogueState
from pilothouse_runner.agents.decision.understanding.yes_no import as_boolean

EARLIER_MESSAGES = 10
MAX_CANDIDATES = 10
# The least probability of a choice that the text does not spell out.
IMPLIED = 0.7
_NUMERIC = ("integer", "number")

# Punctuation between two word characters is inside a token.
_TOKEN = regex.compile(r"\w+(?:(?:[-.,/@+:_\u2010-\u2013]|\p{Cf}+)\w+)*")
_DIGITS = regex.compile(r"\d(?:[\d.,]*\d)?")
LONGEST_TOKEN = 80

_AUXILIARY = (
    r"(?:is|are|was|were|do|does|did|can|could|will|would|should|shall|may|have|has)(?:n['\u2019]?t)?"
)
_OPEN_QUESTION = regex.compile(
    r"(?:^|[.!?,;]\s)\W{0,3}(?:(?:and|but|so|well|ok|okay|hm+|um+|sorry|wait)\s+){0,3}"
    r"(?:(?:what|which|when|where|why|who|how)(?! about\b| if\b)"
    rf"(?:['\u2019]?s\b|(?: \w+){{0,2}} {_AUXILIARY}\b|\b[^.!?\n]{{0,200}}\?|\W*$)"
    r"|(?:please )?(?:(?:tell|show|give) me|list|explain) (?:what|which|how|why|(?:the|my|your) options)\b)",
    regex.I,
)
_QUESTION = regex.compile(
    rf"[?\uff1f\u061f](?!\w)|\u00bf|^\W*{_AUXILIARY} (?:i|we|you|there|(?<!do )(?:it|that|this))\b", regex.I
)
# "One more night" is not one night.
_BY_HOW_MUCH = regex.compile(r"\b(?:more|extra|another|additional|add|less|fewer|longer|shorter)\b", regex.I)
_CORRECTION = regex.compile(
    r"(?:\W*\b(?:no|nope|oh|oops|wait|sorry|actually|i meant?|make (?:it|that))\b){0,5}\W*", regex.I
)

# For one use of a user's pattern. Past it, TimeoutError ends the choice.
PATTERN_SECONDS = 0.25
NUMBER = re.compile(r"[-+]?(?:[0-9]{1,3}(?:,[0-9]{3}){1,5}|[0-9]{1,18})(?:\.[0-9]{1,18})?")


@dataclass(frozen=True)
class Mention:
    start: int
    end: int
    # None if it is not valid.
    value: JsonValue
    # It follows the parameter's name, as in "order 12".
    labelled: bool = False
    # It is not valid, and may be something else altogether, such as a postcode.
    weak: bool = False
    negated: bool = False


@dataclass(frozen=True)
class Finding:
    """What was said about one parameter."""

    # More than one is ambiguous.
    values: Sequence[JsonValue] = ()
    invalid: bool = False

    @classmethod
    def of(cls, value: JsonValue, parameter: Parameter) -> "Finding":
        valid = validated(value, parameter)
        return cls(invalid=True) if valid is None else cls([valid])

    @classmethod
    def among(cls, found: Sequence[Mention]) -> "Finding | None":
        """None if nothing was said. A value that is ruled out is something said."""
        if not found:
            return None
        meant = [each for each in found if not each.negated]
        values = list(dict.fromkeys(each.value for each in meant if each.value is not None))
        mistyped = [each for each in meant if each.value is None]
        if (
            values
            and any(each.labelled for each in mistyped)
            and not any(each.labelled for each in meant if each.value is not None)
        ):
            # In "order 123, call me on 5551234567", the valid one is something else.
            return cls(invalid=True)
        return cls(values[:MAX_CANDIDATES], invalid=bool(mistyped) and not values)


@dataclass
class Gathered:
    values: dict[str, JsonValue] = field(default_factory=dict)
    invalid: list[str] = field(default_factory=list)
    # Those to ask for, in order, each with its candidates.
    missing: dict[str, list[str]] = field(default_factory=dict)


async def find_in(
    action: Action, text: str, state: DialogueState, classifier: Classifier
) -> dict[str, Finding]:
    """What a new request says."""
    findings = {}
    for name, found in scan(action, text, state.today).items():
        parameter = action.parameters[name]
        if _is_a_wish(action, name):
            found = [
                replace(each, negated=True) if _is_background(text, each, parameter) else each
                for each in found
            ]
        if finding := Finding.among(found) or await implied(text, name, parameter, classifier):
            findings[name] = finding
    return findings | await extracted(action.parameters, text, state, classifier)


def _is_a_wish(action: Action, name: str) -> bool:
    """Whether its value is one that the user picks. Of two alike, one may be for how things are now."""
    parameter = action.parameters[name]
    alike = [
        each
        for each in _spoken(action, parameter.type).values()
        if set(each.choices) & set(parameter.choices) or each.type == "date"
    ]
    is_future = parameter.type == "date" and parameter.tense == "future"
    is_picked = bool(parameter.choices) or is_future or has_units(name, parameter)
    return is_picked and len(alike) <= 1 and not parameter.find


def _is_background(text: str, mention: Mention, parameter: Parameter) -> bool:
    """As the values of "I'm on basic", "I've used 20 GB" and "I can't come tomorrow" are."""
    before, after = text[max(0, mention.start - 60) : mention.start], text[mention.end : mention.end + 60]
    if parameter.choices and (
        english.LEAVES.search(before) or (english.FROM.search(before) and english.TO.match(after))
    ):
        return True
    return bool(english.BACKGROUND_BEFORE.search(before) or english.BACKGROUND_AFTER.match(after))


async def implied(text: str, name: str, parameter: Parameter, classifier: Classifier) -> Finding | None:
    if not parameter.choices:
        return None
    answer = await classifier.value(text, name, parameter)
    best = max(sorted(answer), key=answer.__getitem__, default="")
    return Finding.of(best, parameter) if best in parameter.choices and answer[best] >= IMPLIED else None


async def extracted(
    parameters: Mapping[str, Parameter], text: str, state: DialogueState, classifier: Classifier
) -> dict[str, Finding]:
    wanted = {name: each for name, each in parameters.items() if each.source == "model"}
    if not wanted:
        return {}
    earlier = state.earlier[-EARLIER_MESSAGES:] if any(each.remember for each in wanted.values()) else ()
    messages = [*map(abridge, earlier), text]
    values = await classifier.extract(messages, wanted)
    findings = {}
    for name, parameter in wanted.items():
        if values.get(name) not in (None, ""):
            findings[name] = Finding.of(values[name], parameter)
            if parameter.type == "date":
                # The model only copies the words, since it does not know the day.
                plain = parameter.model_copy(update={"find": []})
                words = _dates(abridge(str(values[name])), {"date": plain}, "date", state.today, {})["date"]
                findings[name] = Finding.among(words) or Finding(invalid=True)
        if parameter.pattern and parameter.type == "string":
            # A model may make up an identifier, trim a mistyped one, or reach back for an older one.
            plain = parameter.model_copy(update={"find": []})
            now = Finding.among([each for each in mentions(text, name, plain) if not each.weak])
            sources = messages if parameter.remember and now is None else [text]
            said = [each.value for one in sources for each in mentions(one, name, plain) if not each.negated]
            if name in findings and any(value not in said for value in findings[name].values):
                findings[name] = Finding(invalid=True)
    return findings


def gather(action: Action, findings: Mapping[str, Finding], state: DialogueState, text: str) -> Gathered:
    gathered = Gathered()
    for name, parameter in action.parameters.items():
        finding = findings.get(name)
        if finding is None and not parameter.is_askable:
            value = supplied_value(parameter, name, state)
            finding = None if value is None else Finding([value])
        elif finding is None and parameter.remember:
            finding = _recall(action, name, state, text)
        if finding and finding.values and parameter.type == "date" and parameter.is_askable:
            finding = _in_time(finding, parameter, state.today, is_new=name in findings)
        if finding and len(finding.values) == 1:
            gathered.values[name] = finding.values[0]
        elif finding and (finding.values or finding.invalid):
            gathered.missing[name] = [
                each if isinstance(each, str) else json.dumps(each) for each in finding.values
            ]
            gathered.invalid += [name] if finding.invalid else []
        elif finding is None and parameter.default is not None:
            gathered.values[name] = parameter.default
        elif parameter.required or parameter.default is not None:
            gathered.missing[name] = []
    first, last = dates.period(action.parameters) or ("", "")
    if {first, last} <= gathered.values.keys() and str(gathered.values[last]) < str(gathered.values[first]):
        del gathered.values[last]
        gathered.missing[last] = []
        gathered.invalid += [last] if last in findings else []
    # Only the first is asked for now. Nothing remembered or default may stand in for the others meanwhile.
    for name in list(gathered.missing)[1:]:
        if name in findings and name not in gathered.invalid and not _would_be_asked(action, name, state):
            gathered.invalid.append(name)
    return gathered


def _in_time(finding: Finding, parameter: Parameter, today: str, *, is_new: bool) -> Finding:
    """Without the dates that are on the wrong side of today."""
    days = [
        day
        for day in map(str, finding.values)
        if day == today or parameter.tense in ("any", "future" if day > today else "past")
    ]
    return Finding(days, invalid=is_new and not days)


def _would_be_asked(action: Action, name: str, state: DialogueState) -> bool:
    parameter = action.parameters[name]
    recalled = _recall(action, name, state, "") if parameter.remember else None
    return parameter.required and parameter.default is None and not (recalled and len(recalled.values) == 1)


def _recall(action: Action, name: str, state: DialogueState, text: str) -> Finding | None:
    parameter = action.parameters[name]
    another = rf"\b{english.ANOTHER}\s+(?:one|{re.escape(name.split('_')[0])})\b"
    # The part of a long message that was not read may have a newer value.
    if len(state.message) > MAX_READ_LENGTH or re.search(another, text, re.I):
        return None
    remembered = validated(state.remembered.get(name), parameter)
    # Only a value with a shape of its own can be told in words that were about something else. An
    # earlier "tomorrow" may be another day.
    if parameter.source == "text" and parameter.type != "date" and (parameter.pattern or parameter.find):
        for message in reversed([*state.earlier[-EARLIER_MESSAGES:], state.message]):
            found = [each for each in scan(action, abridge(message), state.today)[name] if not each.weak]
            if finding := Finding.among(found):
                return Finding([remembered] if remembered in finding.values else finding.values)
    if remembered is None:
        remembered = validated(state.context.get(parameter.key or name), parameter)
    return None if remembered is None else Finding([remembered])


def supplied_value(parameter: Parameter, name: str, state: DialogueState) -> JsonValue:
    """The value of a parameter that is not looked for in the user's words, or None."""
    if parameter.source == "message":
        return validated(state.message.strip()[: parameter.max_length], parameter)
    if parameter.source == "context":
        return validated(state.context.get(parameter.key or name), parameter)
    return None


def answer_in(action: Action, question: ActionChoice, text: str, state: DialogueState) -> dict[str, Finding]:
    """Reads a text as the answer to the open question: what it says of that parameter, and of the others."""
    asked, parameter = question.asked_for, action.parameters[question.asked_for]
    found = scan(action, text, state.today, asked, json.loads(question.parameters or b"{}"))
    own = Finding.among(found.pop(asked, []))
    findings = {}
    for name, said in found.items():
        # The telephone number in an address is not a new order number.
        if is_free_text(parameter):
            said = [each for each in said if each.labelled or each.end - each.start >= len(text) - 2]
        if finding := Finding.among([each for each in said if not each.weak]):
            findings[name] = finding
    if parameter.type == "boolean" and (meant := as_boolean(text)) is not None:
        own = Finding([meant])
    elif parameter.type == "date" and (named := _named_date(question.candidates, text)):
        own = Finding([named])
    elif question.candidates and (chosen := _candidate(question.candidates, text)):
        own = Finding.of(chosen, parameter) if own is None or own.invalid else own
    elif is_free_text(parameter) and _OPEN_QUESTION.search(text) and not parameter.accepts_questions:
        # Its `find` may match inside "what do I need to do?".
        statements = regex.sub(rf"(?:{_OPEN_QUESTION.pattern})[^.!?\n]*", "", text, flags=regex.I)
        own = Finding.among(mentions(statements, asked, parameter))
    elif own is None and not findings and parameter.source == "text" and is_free_text(parameter):
        own = _whole(text, parameter)
    return findings | ({asked: own} if own else {})


def changes_in(
    action: Action, held: Mapping[str, JsonValue], text: str, state: DialogueState
) -> dict[str, Finding]:
    """What a correction such as "make it 3 nights" changes. A finding with no value is to be asked for."""
    claims = scan(action, text, state.today, held=held)
    dated = _spoken(action, "date")
    # Each in turn is taken to be the one meant, to see whether the words fit several.
    claims |= {name: _dates(text, dated, name, state.today, held)[name] for name in dated}
    if is_only_numbers(text):
        counted = _spoken(action, *_NUMERIC)
        claims |= {name: mentions(text, name, each, asked=True) for name, each in counted.items()}
    claims = {name: [each for each in own if not each.weak] for name, own in claims.items()}
    changes = {}
    for name, own in claims.items():
        parameter = action.parameters[name]
        others = {
            each.start for other in claims if other != name for each in claims[other] if not each.negated
        }
        finding = Finding.among(own)
        if any(each.start in others and not each.negated for each in own) or (
            finding and parameter.type in _NUMERIC and _BY_HOW_MUCH.search(text)
        ):
            finding = Finding()
        elif finding is None and is_free_text(parameter) and parameter.pattern:
            # As "no, 14 Elm Street" is. Without a digit, it could be any refusal.
            whole = _whole(_CORRECTION.sub("", text, count=1), parameter)
            finding = whole if whole and whole.values and any(map(str.isdigit, text)) else None
        if finding and (name not in held or list(finding.values) != [held[name]]):
            changes[name] = finding
    return changes


def spell(value: JsonValue, parameter: Parameter) -> str:
    """A value as it is told to the user, so that it can be read in only one way."""
    if parameter.type == "date" and (day := iso_date(value)):
        return dates.in_words(day)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_question(text: str) -> bool:
    return bool(_QUESTION.search(text) or _OPEN_QUESTION.search(text))


def is_no_answer(text: str) -> bool:
    """As "hold on, let me look" and "I don't know" are."""
    said = [each for each in re.split(r"[,.!]\s+", text) if not english.FILLER.fullmatch(each)]
    return bool(said) and all(english.PAUSE.match(each) or english.NO_IDEA.match(each) for each in said)


def _whole(text: str, parameter: Parameter) -> Finding | None:
    if english.NO_IDEA.match(text) or is_no_answer(text):
        return None
    if is_question(text):
        return Finding.of(text, parameter) if parameter.accepts_questions else None
    value = english.SIGN_OFF.sub("", english.LEAD_IN.sub("", text, count=1), count=1)
    # With no pattern to check it, an answer must be something that the group of a `find` could hold.
    shapes = (
        f"(?i)(?(DEFINE){expression}{chr(10) * ('(?x' in expression)})(?1)" for expression in parameter.find
    )
    if parameter.find and not parameter.pattern and not any(_matches(shape, value) for shape in shapes):
        return Finding(invalid=True)
    return Finding.of(value, parameter)


def _named_date(candidates: Sequence[str], text: str) -> str | None:
    """As "March" is the answer to "12 March or 3 December?", and so is "not December"."""
    wanted, *rest = regex.split(r"(?i)\b(?:not|instead of|rather than)\b", text, maxsplit=1)
    named = dates.named_among(candidates, wanted)
    if not named and re.fullmatch(r"(?i)(?:the )?(?:1st|2nd)\W*", text):
        return _candidate(candidates, text)
    if rest and not any(map(str.isdigit, wanted)) and (ruled_out := dates.named_among(candidates, rest[0])):
        named = named or [each for each in candidates if each not in ruled_out and not wanted.strip()]
    return named[0] if len(named) == 1 and not _OPEN_QUESTION.search(text) else None


def _candidate(candidates: Sequence[str], text: str) -> str | None:
    """By its place, as in "the second one", or by its end, as in "the one ending in 890"."""
    meant = set()
    for word in re.finditer(r"\w+", text[:200].lower()):
        # "Wait a second" names no place.
        if english.NEGATES.search(text[: word.start()]) or re.search(
            r"(?i)\b(?:a|one) $", text[: word.start()]
        ):
            continue
        if (place := english.ORDINALS.get(word[0], len(candidates))) < len(candidates):
            if _is_a_place(text[: word.start()], text[word.end() : word.end() + 40]):
                meant.add(candidates[place])
        elif word[0].isdecimal() and re.search(r"\bend(?:s|ing)\b", text, re.I):
            meant.update(each for each in candidates if each.endswith(word[0]))
    return meant.pop() if len(meant) == 1 else None


def _is_a_place(before: str, after: str) -> bool:
    """Unlike the ordinals of "I'll ask my wife first", "first, what is the fee?" and "the last time"."""
    if re.match(r" (?:time|thing|day|night|week|month|year|minute|of all)\b", after, re.I):
        return False
    is_alone = _CORRECTION.fullmatch(before) or english.FILLER.fullmatch(before)
    return bool(
        re.search(r"\b(?:the|my|that) $", before, re.I)
        or re.match(r" (?:one|option|choice)\b", after, re.I)
        or (is_alone and re.fullmatch(r"(?: \w+)?(?:\W+(?:please|thanks|thank you))?\W*", after, re.I))
    )


def scan(
    action: Action, text: str, today: str, asked: str = "", held: Mapping[str, JsonValue] | None = None
) -> dict[str, list[Mention]]:
    """Words that one parameter has taken are not there for those with a looser shape."""
    spoken, dated = _spoken(action), _spoken(action, "date")
    found = _dates(text, dated, asked, today, held or {})
    for shape in ("find", "pattern", "choices", ""):
        peers = [
            name for name, each in spoken.items() if name not in found and (not shape or getattr(each, shape))
        ]
        found |= {name: mentions(text, name, spoken[name], asked=name == asked) for name in peers}
        _assign_overlaps({name: found[name] for name in peers}, asked)
        taken = [each for name in peers for each in found[name] if each.value is not None]
        for mention in taken + [each for name in dated for each in found[name]]:
            text = blank(text, mention.start, mention.end)
    return found


def _spoken(action: Action, *types: str) -> dict[str, Parameter]:
    """The parameters that are looked for in the user's words, of these types if any are given."""
    return {
        name: each
        for name, each in action.parameters.items()
        if each.source == "text" and (not types or each.type in types)
    }


def _assign_overlaps(found: Mapping[str, list[Mention]], asked: str) -> None:
    """Words that fit several parameters go to the one that is named or asked for, or else to the first."""
    claims: dict[int, list[tuple[str, Mention]]] = {}
    for name, own in found.items():
        for mention in own:
            claims.setdefault(mention.start, []).append((name, mention))
        own.clear()
    for claimants in claims.values():
        name, mention = max(
            claimants, key=lambda claim: (claim[1].labelled, claim[1].value is not None, claim[0] == asked)
        )
        found[name].append(mention)


def is_free_text(parameter: Parameter) -> bool:
    """Whether the answer to its question is taken whole, there being no shape to look for."""
    return (
        parameter.type == "string" and not parameter.choices and bool(parameter.find or not parameter.pattern)
    )


def mentions(text: str, name: str, parameter: Parameter, *, asked: bool = False) -> list[Mention]:
    return _as_meant(_raw_mentions(text, name, parameter, asked), text, name, parameter)


def _as_meant(raw: Iterable[Mention], text: str, name: str, parameter: Parameter) -> list[Mention]:
    """In order, without those that the text goes on to correct."""
    found = []
    for mention in sorted(raw, key=lambda each: each.start):
        before = text[max(0, mention.start - 60) : mention.start]
        is_word = parameter.choices or parameter.type == "boolean"
        negated = bool(english.NEGATES.search(before) or (is_word and english.NEGATES_WORD.search(before)))
        labelled = mention.labelled or (not has_units(name, parameter) and _is_labelled(before, name))
        if negated and parameter.type == "boolean" and not parameter.find:
            found.append(replace(mention, value=False))
        else:
            found.append(replace(mention, labelled=labelled, negated=negated or mention.negated))
    corrections = [each.end() for each in english.CORRECTS.finditer(text)]
    return [each for each in found if corrections and each.start >= corrections[-1]] or found


def _found_by(parameter: Parameter, text: str) -> list[tuple[int, int]]:
    """Where the first of its `find` expressions that matches has its value."""
    for expression in parameter.find:
        matches = regex.finditer(expression, text, timeout=PATTERN_SECONDS)
        spans = [match.span(1 if match.re.groups else 0) for match in matches]
        if spans := [(start, end) for start, end in spans if start < end]:
            return spans
    return []


def _raw_mentions(text: str, name: str, parameter: Parameter, asked: bool) -> Iterator[Mention]:
    if spans := _found_by(parameter, text):
        yield from (Mention(start, end, validated(text[start:end], parameter)) for start, end in spans)
        return
    if parameter.find and not asked:
        return
    if parameter.choices:
        yield from _choices(text, parameter)
    elif parameter.type == "boolean":
        yield from (Mention(*each.span(), True) for each in re.finditer(_spelled(name), text, re.I))
    elif parameter.pattern and not is_free_text(parameter):
        yield from _by_pattern(text, name, parameter)
    elif parameter.type != "string":
        yield from _numbers(text, name, parameter, asked)


def _spelled(name: str) -> str:
    # "Check-up" is also written "checkup" and "check up".
    words = (
        re.sub(r"(?<=[^\W\d])\\-(?=[^\W\d])", "[ -]?", re.escape(each)) for each in re.split(r"[\s_]+", name)
    )
    return r"(?<!\w)" + r"[\s_-]+".join(words) + r"(?!\w)"


def _is_labelled(before: str, name: str) -> bool:
    label = re.escape(name.split("_")[0])
    return bool(re.search(rf"\b{label}(?:[\s_]+(?:number|no\.?|id|is|was))*[\s:#=]*$", before, re.I))


def _choices(text: str, parameter: Parameter) -> Iterator[Mention]:
    # The longest first, so that "extra large" is not also "large".
    for choice in sorted(parameter.choices, key=len, reverse=True):
        # The size M is not in "I'm", nor the grade A in "a coat".
        spelled = r"(?<!\w['\u2019])" + _spelled(choice)
        flags = re.I if len(choice) > 2 or len(text.split()) == 1 else re.NOFLAG
        for match in re.finditer(spelled, text, flags):
            yield Mention(*match.span(), validated(choice, parameter))
        text = re.sub(spelled, lambda match: " " * len(match[0]), text, flags=flags)


def _numbers(text: str, name: str, parameter: Parameter, asked: bool) -> Iterator[Mention]:
    text = dates.without_dates(text)
    if (found := amounts(text, name, parameter, asked=asked)) is None:
        yield Mention(0, 0, None, negated=True)
        return
    for amount in found:
        yield Mention(amount.start, amount.end, validated(amount.value, parameter), labelled=amount.has_unit)
    if not has_units(name, parameter) or asked:
        odd = (
            each
            for each in _TOKEN.finditer(text)
            if each[0][0].isdecimal() and not _DIGITS.fullmatch(each[0])
        )
        for token in islice(odd, MAX_MENTIONS):
            labelled = _is_labelled(text[max(0, token.start() - 60) : token.start()], name)
            yield Mention(*token.span(), None, weak=not labelled)


def _dates(
    text: str, parameters: Mapping[str, Parameter], asked: str, today: str, held: Mapping[str, JsonValue]
) -> dict[str, list[Mention]]:
    """A date that could be for any of several parameters leaves them all to be asked for."""
    found: dict[str, list[Mention]] = {name: [] for name in parameters}
    first, last = dates.period(parameters) or ("", "")
    for name, parameter in parameters.items():
        near = iso_date(held.get(name))
        after = iso_date(held.get(first)) if name == last else None
        phrases = dates.find_dates(
            text, dates.Calendar(date.fromisoformat(today), parameter.tense, after, near=near)
        )
        spans = _found_by(parameter, text)
        owners = dates.owners(text, phrases, parameters, asked)
        for phrase, owner in zip(phrases, owners, strict=True):
            if spans or (parameter.find and name != asked):
                if not any(start < phrase.end and phrase.start < end for start, end in spans):
                    continue
                owner = name
            if owner == name and not phrase.is_vague:
                values = [validated(day.isoformat(), parameter) for day in phrase.days] or [None]
                found[name] += [Mention(phrase.start, phrase.end, value) for value in values]
            elif owner in (name, ""):
                found[name].append(Mention(phrase.start, phrase.end, None, negated=True))
        found[name] = _as_meant(found[name], text, name, parameter)
    return found


def _by_pattern(text: str, name: str, parameter: Parameter) -> Iterator[Mention]:
    # Anchors are about the value, which here is inside a text.
    flags, body = regex.findall(
        r"(?s)^(\(\?[a-zA-Z]+\))?(?:\^|\\A)?(.*?)(?:(?<!\\)\$|\\[Zz])?\Z", parameter.pattern
    )[0]
    rest = text
    for match in regex.finditer(f"{flags}{STARTS}(?:{body}){ENDS}", text, timeout=PATTERN_SECONDS):
        if match[0]:
            yield Mention(*match.span(), validated(match[0], parameter))
            rest = blank(rest, *match.span())
    for token in _TOKEN.finditer(rest):
        word, before = token[0][:LONGEST_TOKEN], text[max(0, token.start() - 60) : token.start()]
        has_digit = any(each.isdigit() for each in word)
        if not has_digit and "@" not in word:
            continue
        if (
            _is_labelled(before, name)
            or before.endswith("#")
            or regex.search(f"{flags}{body}", word, regex.I, timeout=PATTERN_SECONDS)
            or (
                len(word) > 4 and regex.fullmatch(f"{flags}(?:{body}){{e<=2}}", word, timeout=PATTERN_SECONDS)
            )
        ):
            yield Mention(*token.span(), None)
        elif not _is_quantity(word, before, text[token.end() : token.end() + 20]) and any(
            len(part) == 3
            and regex.fullmatch(f"{flags}{body}", part, regex.I, partial=True, timeout=PATTERN_SECONDS)
            for part in (word[:3], word[-3:])
        ):
            yield Mention(*token.span(), None, weak=len(word) < 7)


def _is_quantity(word: str, before: str, after: str) -> bool:
    return bool(
        before.endswith(("$", "£", "€"))
        or english.UNIT.match(after)
        or re.fullmatch(r"(?:19|20)\d\d(?:-\d\d-\d\d)?|\d\d?[/.]\d\d?[/.]\d{2,4}|\d{1,4}\.\d\d", word)
    )


def blank(text: str, start: int, end: int) -> str:
    return text[:start] + " " * (end - start) + text[end:]


def validated(value: JsonValue, parameter: Parameter) -> JsonValue:
    """The value in the parameter's type, or None if it is not valid."""
    typed = _typed(value, parameter)
    if typed is None or isinstance(typed, bool | list | dict):
        return typed
    if parameter.pattern and not _matches(parameter.pattern, str(typed)):
        return None
    if parameter.choices and str(typed) not in parameter.choices:
        return None
    if isinstance(typed, str):
        return typed if parameter.min_length <= len(typed) <= parameter.max_length else None
    low = -math.inf if parameter.minimum is None else parameter.minimum
    high = math.inf if parameter.maximum is None else parameter.maximum
    return typed if low <= typed <= high else None


def _typed(value: JsonValue, parameter: Parameter) -> JsonValue:
    if parameter.type in ("array", "object"):
        return value if isinstance(value, list if parameter.type == "array" else dict) else None
    if parameter.type == "date":
        return value if iso_date(value) else None
    if parameter.type == "boolean":
        return {"true": True, "yes": True, "false": False, "no": False}.get(str(value).lower())
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    if parameter.type == "string":
        text = str(value).strip()
        alike = (choice for choice in parameter.choices if choice.casefold() == text.casefold())
        return text if text in parameter.choices else next(alike, text)
    if isinstance(value, str):
        if not NUMBER.fullmatch(value.strip()):
            return None
        digits = value.replace(",", "")
        value = float(digits) if "." in digits else int(digits)
    if isinstance(value, int):
        return value
    if parameter.type == "integer":
        return int(value) if value.is_integer() else None
    return value if math.isfinite(value) else None


def _matches(pattern: str, text: str) -> bool:
    # Whoever writes \d means 0 to 9, but may well mean é by \w.
    if r"\d" in pattern and any(each.isdecimal() and not each.isascii() for each in text):
        return False
    return bool(regex.fullmatch(pattern, text, timeout=PATTERN_SECONDS))
