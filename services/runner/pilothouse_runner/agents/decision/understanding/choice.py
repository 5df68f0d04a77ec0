"""Comes to a choice: act, ask for a parameter or a yes, accept that the user declines, or fall back."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from pydantic import JsonValue

from pilothouse.config._actions import ACTION_FIELD, NO_ACTION, TEXT_FIELD, Action, ActionSpace
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.decision.understanding import english
from pilothouse_runner.agents.decision.understanding.english import abridge, split_clauses
from pilothouse_runner.agents.decision.understanding.intents import (
    STATED,
    Intent,
    IntentParser,
    ParsedMessage,
    is_sure,
    mentions_action,
)
from pilothouse_runner.agents.decision.understanding.parameters import (
    Finding,
    answer_in,
    changes_in,
    extracted,
    find_in,
    gather,
    implied,
    is_free_text,
    is_no_answer,
    supplied_value,
)
from pilothouse_runner.agents.decision.understanding.requests import as_requested
from pilothouse_runner.agents.decision.understanding.state import Classifier, DialogueState
from pilothouse_runner.agents.decision.understanding.yes_no import after_no, after_yes, own_word

Fields = Mapping[str, JsonValue]

_ADDS = re.compile(r"(?:and|also|then|plus)\b(?: (?:also|then)\b)?\W*", re.I)
_FINDS_FAULT = re.compile(
    r"\b(?:wrong|incorrect|change|different|should be|mis\w+|(?:not|n.t) right)\b", re.I
)


async def choose(space: ActionSpace, state: DialogueState, classifier: Classifier) -> ev.ActionChoice:
    text = abridge(state.message).strip()
    question = state.question
    action = space.actions.get(question.action) if question else None
    if question and action and question.asked_for in action.parameters:
        return await _follow_up(space, state, classifier, question, text)
    if question and action and question.proposal:
        return await _reconsider(space, state, classifier, question, text)
    if not text:
        return fall_back(space, state, ev.FALLBACK_REASON_OFF_TOPIC)
    return await _start(space, state, classifier, await IntentParser(space, text, classifier).read())


async def _start(
    space: ActionSpace, state: DialogueState, classifier: Classifier, parsed: ParsedMessage
) -> ev.ActionChoice:
    if not parsed.requests:
        intent = next((each for each in parsed.declined if each.action != NO_ACTION), parsed.declined[0])
        action = "" if intent.action == NO_ACTION else intent.action
        return _with_intent(
            ev.ActionChoice(outcome=ev.ACTION_OUTCOME_DECLINED, action=action, parameters=b"{}"), intent
        )
    intent, *later = parsed.requests
    intent = await as_requested(space, intent, classifier, {each.action for each in parsed.declined})
    if intent.doubt and later:
        # As in "I booked it last week, and also when do you open?".
        return await _start(space, state, classifier, ParsedMessage(later, parsed.declined))
    if reason := _reason_to_fall_back(space, state, intent):
        return _with_intent(fall_back(space, state, reason), intent)
    findings = await find_in(space.actions[intent.action], intent.text, state, classifier)
    choice = _act_or_ask(space, state, intent.action, findings, intent.text, [each.text for each in later])
    return _with_intent(choice, intent)


async def _follow_up(
    space: ActionSpace, state: DialogueState, classifier: Classifier, question: ev.ActionChoice, text: str
) -> ev.ActionChoice:
    name, asked = question.action, question.asked_for
    action, later = space.actions[name], list(question.later)
    parameter = action.parameters[asked]
    same = Intent("", name, question.confidence)
    findings = answer_in(action, question, text, state)
    meant = own_word(space, text) if parameter.type == "boolean" else None
    if is_own_word := meant is not None:
        findings[asked] = Finding([meant])
    answered = asked in findings and not findings[asked].invalid
    is_bare_value = answered and not is_free_text(parameter) and len(text.split()) == 1
    is_yes_or_no = answered and parameter.type == "boolean" and english.REFUSAL.fullmatch(text)
    says_nothing = is_no_answer(text) or english.FILLER.fullmatch(text) or not any(map(str.isalpha, text))
    if not (is_bare_value or is_yes_or_no or is_own_word or says_nothing):
        if english.REFUSAL.fullmatch(text):
            return await _start(space, state, classifier, ParsedMessage([], [same]))
        parsed = await IntentParser(space, text, classifier).read()
        first = parsed.requests[0] if parsed.requests else None
        # A name or an address may be in any language.
        if first and first.doubt and not is_free_text(parameter):
            return await _start(space, state, classifier, parsed)
        calls_off = any(
            each.action == name or (each.action == NO_ACTION and not _outlives(text, answered))
            for each in parsed.declined
        )
        if first and first.action == name and not first.doubt:
            later = [each.text for each in parsed.requests[1:]] + later
            if parsed.declined or len(parsed.requests) > 1:
                findings = answer_in(action, question, first.text, state)
        elif calls_off:
            return await _start(space, state, classifier, ParsedMessage(parsed.requests, [same]))
        elif first and _changes_subject(space, first, findings, free_text=is_free_text(parameter)):
            if not (lead := _answer_before(space, state, question, text, first)):
                return await _start(space, state, classifier, parsed)
            findings, later = (
                answer_in(action, question, lead, state),
                [text[len(lead) :].strip(" ,.;"), *later],
            )
        elif parsed.declined and is_free_text(parameter):
            findings = {}
    if name in state.unavailable:
        return _with_intent(fall_back(space, state, ev.FALLBACK_REASON_UNKNOWN_ACTION), same)
    held = _held(action, question)
    unknown = {key: each for key, each in action.parameters.items() if key not in held}
    findings |= await extracted(unknown, text, state, classifier)
    if text and asked not in findings and (finding := await implied(text, asked, parameter, classifier)):
        findings[asked] = finding
    # What was open stays open: nothing remembered or default takes its place.
    still_open = {key: Finding(invalid=True) for key in question.invalid if key != asked}
    still_open[asked] = Finding(question.candidates if len(question.candidates) > 1 else ())
    choice = _act_or_ask(space, state, name, held | still_open | findings, text, later)
    if choice.asked_for == asked:
        choice.asked_before = question.asked_before + 1
        if choice.asked_before >= space.max_asks:
            choice = _give_up(space, state, choice.invalid)
    return _with_intent(choice, same)


def _held(action: Action, question: ev.ActionChoice) -> dict[str, Finding]:
    """The values so far, less the context's, which the application may have changed since."""
    values = json.loads(question.parameters or b"{}")
    return {key: Finding([values[key]]) for key in _fillable(action) & values.keys()}


async def _reconsider(
    space: ActionSpace, state: DialogueState, classifier: Classifier, question: ev.ActionChoice, text: str
) -> ev.ActionChoice:
    """For a reply to a proposal that is no plain yes or no. It never leads straight to the proposed call."""
    name, action = question.action, space.actions[question.action]
    same = Intent("", name, question.confidence)
    agreed, objected = after_yes(space, text), after_no(space, text)
    rest = text if agreed is None and objected is None else agreed or objected or ""
    if not any(map(str.isalnum, rest)) or is_no_answer(rest) or english.FILLER.fullmatch(rest):
        if objected is not None:
            return await _start(space, state, classifier, ParsedMessage([], [same]))
        return _with_intent(_ask_again(space, state, question), same)
    parsed = await IntentParser(space, rest, classifier).read()
    first = next((each for each in parsed.requests[:1] if is_sure(space, each)), None)
    if question.fallback_reason and agreed is None and (first or objected is None):
        # The user did not ask for it, and is trying again.
        return await _start(space, state, classifier, parsed)
    if first and agreed and (added := _ADDS.match(rest)) and (first.action != name or "also" in added[0]):
        # In "yes, and also cancel H-2", H-2 corrects nothing.
        choice = _ask_again(space, state, question)
        choice.later.append(rest[added.end() :])
        return _with_intent(choice, same)
    # In "don't cancel H-2", H-2 corrects nothing either.
    for declined in parsed.declined:
        rest = rest.replace(declined.text, "") if declined.action == name else rest
    changes = await _corrections(action, question, rest, state, classifier)
    # The judge may take the end of "yes mate" or "yes, it's all fine" for anything, such as a goodbye.
    is_aside = agreed is not None and (len(agreed.split()) < 3 or not _asks(space, agreed))
    if (
        first
        and first.action != name
        and not is_aside
        and _changes_subject(space, first, changes, free_text=False)
    ):
        return await _start(space, state, classifier, parsed)
    # "Yes, it's all fine" sounds to the judge like "leave it as it is".
    heeded = (name, NO_ACTION) if agreed is None or english.RETRACTION.fullmatch(agreed) else (name,)
    if changes:
        choice = restate(space, state, question, changes)
    elif objected is not None or any(each.action in heeded for each in parsed.declined):
        return await _start(space, state, classifier, ParsedMessage([], [same]))
    else:
        choice = _ask_again(space, state, question)
    if first and first.action == name:
        choice.later.extend(each.text for each in parsed.requests[1:])
    return _with_intent(choice, same)


async def _corrections(
    action: Action, question: ev.ActionChoice, text: str, state: DialogueState, classifier: Classifier
) -> dict[str, Finding]:
    held = json.loads(question.parameters or b"{}")
    by_model = {name: each.model_copy(update={"remember": False}) for name, each in action.parameters.items()}
    changes = changes_in(action, held, text, state) | {
        name: finding
        for name, finding in (await extracted(by_model, text, state, classifier)).items()
        if list(finding.values) != [held.get(name)]
    }
    if changes or not _FINDS_FAULT.search(text):
        return changes
    # As in "the date is wrong", after which the date is asked for.
    return {
        name: Finding()
        for name, parameter in action.parameters.items()
        if parameter.is_askable and re.search(rf"\b{re.escape(name.split('_')[0])}", text, re.I)
    }


def restate(
    space: ActionSpace,
    state: DialogueState,
    question: ev.ActionChoice,
    changes: Mapping[str, Finding] | None = None,
) -> ev.ActionChoice:
    """Proposes the action again, or asks for a value that it now lacks."""
    name = question.action
    if name in state.unavailable:
        return fall_back(space, state, ev.FALLBACK_REASON_UNKNOWN_ACTION)
    action = space.actions[name]
    # A value that was not shown is not looked for again.
    findings = dict.fromkeys(_fillable(action), Finding()) | _held(action, question) | dict(changes or {})
    choice = _act_or_ask(space, state, name, findings, "", question.later)
    if choice.outcome == ev.ACTION_OUTCOME_ACT:
        choice.outcome, choice.fallback_reason = ev.ACTION_OUTCOME_CONFIRM, question.fallback_reason
    return choice


def _ask_again(space: ActionSpace, state: DialogueState, question: ev.ActionChoice) -> ev.ActionChoice:
    if question.asked_before + 1 < space.max_asks:
        choice = restate(space, state, question)
        choice.asked_before = question.asked_before + 1
        return choice
    if question.action == space.fallback:
        return ev.ActionChoice(outcome=ev.ACTION_OUTCOME_DECLINED, action=question.action, parameters=b"{}")
    return fall_back(space, state, ev.FALLBACK_REASON_LOW_CONFIDENCE)


def _outlives(text: str, answered: bool) -> bool:
    """An answer stands beside "don't ring the bell", but not before "never mind"."""
    clauses = [clause for clause in split_clauses(text) if not clause.is_courtesy]
    return answered and len(clauses) > 1 and not any(clause.retracts for clause in clauses)


def _changes_subject(
    space: ActionSpace, intent: Intent, findings: Mapping[str, Finding], *, free_text: bool
) -> bool:
    if not is_sure(space, intent):
        return False
    if not findings or (free_text and all(each.invalid for each in findings.values())):
        return True
    # It could be an answer too, and "it's order 1234567890" sounds like a request to look that up.
    if _asks(space, intent.text):
        return intent.confidence >= STATED or mentions_action(space, intent.action, intent.text)
    needs_nothing = not any(each.is_askable for each in space.actions[intent.action].parameters.values())
    return (
        free_text and needs_nothing and intent.confidence >= STATED and not any(map(str.isdigit, intent.text))
    )


def _asks(space: ActionSpace, text: str) -> bool:
    labels = english.stems(" ".join(name for each in space.actions.values() for name in each.parameters))
    labels |= english.stems("number sure here")
    return any(clause.asks and english.stems(clause.words) - labels for clause in split_clauses(text))


def _answer_before(
    space: ActionSpace, state: DialogueState, question: ev.ActionChoice, text: str, request: Intent
) -> str:
    """The answer in "1234567890, and also get me a person"."""
    for before, clause in pairwise(split_clauses(text)):
        if english.ADDS.search(f"{clause.joint} {clause.words}") or english.AND.search(clause.joint):
            lead = text[: before.end]
            finding = answer_in(space.actions[question.action], question, lead, state).get(question.asked_for)
            return (
                lead
                if finding and finding.values and not mentions_action(space, request.action, lead)
                else ""
            )
    return ""


async def choose_typed(space: ActionSpace, state: DialogueState, classifier: Classifier) -> ev.ActionChoice:
    """Where a typed reply is owed. Nobody can be asked, so it acts or it gives up."""
    fields, text = state.request or {}, abridge(state.message).strip()
    if ACTION_FIELD in fields:
        if (name := fields[ACTION_FIELD]) not in _takeable(space):
            return fall_back(space, state, ev.FALLBACK_REASON_UNKNOWN_ACTION)
        intent = Intent("", str(name), 1)
    elif len(fitting := _fitting_actions(space, fields)) == 1:
        intent = Intent("", fitting[0], 1)
    elif text:
        parsed = await IntentParser(space, text, classifier).read()
        if len(parsed.requests) != 1:
            return fall_back(space, state, ev.FALLBACK_REASON_LOW_CONFIDENCE)
        intent = await as_requested(
            space, parsed.requests[0], classifier, {each.action for each in parsed.declined}
        )
        text = intent.text
    else:
        return fall_back(space, state, ev.FALLBACK_REASON_UNKNOWN_ACTION)
    if reason := _reason_to_fall_back(space, state, intent):
        return _with_intent(fall_back(space, state, reason), intent)
    action = space.actions[intent.action]
    findings = await _typed_findings(action, fields, text, state, classifier)
    if missing := gather(action, findings, state, text).missing:
        return _with_intent(_give_up(space, state, list(missing)), intent)
    return _with_intent(_act_or_ask(space, state, intent.action, findings, text, ()), intent)


def _takeable(space: ActionSpace) -> list[str]:
    return [name for name in space.actions if name != space.decline]


def _fitting_actions(space: ActionSpace, fields: Fields) -> list[str]:
    """The actions that take every field and need no other. The fallback has to be asked for."""
    names = [name for name in _takeable(space) if name != space.fallback]
    if TEXT_FIELD in fields:
        # Words may say not to do it, so the judge reads them unless they are a parameter's value.
        names = [name for name in names if TEXT_FIELD in _fillable(space.actions[name])]
    elif len(names) == 1:
        return names
    return [name for name in names if fields and _fits(space.actions[name], fields)]


def _fits(action: Action, fields: Fields) -> bool:
    fillable = _fillable(action)
    needed = {
        name
        for name in fillable
        if action.parameters[name].required and action.parameters[name].default is None
    }
    return needed <= fields.keys() <= fillable


def _fillable(action: Action) -> set[str]:
    """A request never gives what only the application's context may."""
    return {name for name, each in action.parameters.items() if each.source != "context"}


async def _typed_findings(
    action: Action, fields: Fields, text: str, state: DialogueState, classifier: Classifier
) -> dict[str, Finding]:
    given = {
        name: Finding.of(fields[name], action.parameters[name]) for name in _fillable(action) & {*fields}
    }
    if not text:
        return given
    rest = {name: each for name, each in action.parameters.items() if name not in given}
    return await find_in(action.model_copy(update={"parameters": rest}), text, state, classifier) | given


def fall_back(
    space: ActionSpace, state: DialogueState, reason: ev.FallbackReason.ValueType
) -> ev.ActionChoice:
    if state.request is not None:
        return ev.ActionChoice(outcome=ev.ACTION_OUTCOME_FALLBACK, parameters=b"{}", fallback_reason=reason)
    values = {}
    for name, parameter in space.actions[space.fallback].parameters.items():
        value = supplied_value(parameter, name, state)
        if value is not None or parameter.default is not None:
            values[name] = parameter.default if value is None else value
        elif parameter.source == "message" and not state.message.strip():
            values[name] = ""
    return ev.ActionChoice(
        outcome=ev.ACTION_OUTCOME_FALLBACK,
        action=space.fallback,
        parameters=_json(values),
        fallback_reason=reason,
    )


def _reason_to_fall_back(
    space: ActionSpace, state: DialogueState, intent: Intent
) -> ev.FallbackReason.ValueType | None:
    if intent.doubt:
        return intent.doubt
    if not intent.action:
        return ev.FALLBACK_REASON_EMPTY_ANSWER
    if intent.action == NO_ACTION:
        return ev.FALLBACK_REASON_OFF_TOPIC
    if intent.action == space.decline:
        return ev.FALLBACK_REASON_LOW_CONFIDENCE
    if intent.action not in space.actions or intent.action in state.unavailable:
        return ev.FALLBACK_REASON_UNKNOWN_ACTION
    return None if is_sure(space, intent) else ev.FALLBACK_REASON_LOW_CONFIDENCE


def _act_or_ask(
    space: ActionSpace,
    state: DialogueState,
    name: str,
    findings: Mapping[str, Finding],
    text: str,
    later: Sequence[str],
) -> ev.ActionChoice:
    action = space.actions[name]
    gathered = gather(action, findings, state, text)
    # No answer of the user's could supply these.
    if unaskable := [key for key in gathered.missing if not action.parameters[key].is_askable]:
        return _give_up(space, state, [*gathered.invalid, *unaskable])
    asked_for = next(iter(gathered.missing), "")
    return ev.ActionChoice(
        outcome=ev.ACTION_OUTCOME_ASK if asked_for else ev.ACTION_OUTCOME_ACT,
        action=name,
        parameters=_json(gathered.values),
        asked_for=asked_for,
        candidates=gathered.missing.get(asked_for),
        invalid=gathered.invalid,
        later=later,
    )


def _give_up(space: ActionSpace, state: DialogueState, invalid: Sequence[str]) -> ev.ActionChoice:
    choice = fall_back(space, state, ev.FALLBACK_REASON_INVALID_PARAMETERS)
    choice.invalid.extend(invalid)
    return choice


def _with_intent(choice: ev.ActionChoice, intent: Intent) -> ev.ActionChoice:
    choice.picked, choice.confidence, choice.text = intent.action, intent.confidence, intent.text
    return choice


def _json(values: Mapping[str, JsonValue]) -> bytes:
    return json.dumps(values, sort_keys=True).encode()
