"""Finds the mistakes in an action space that would otherwise show only in a conversation."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import regex
from pydantic import JsonValue

from pilothouse._common.dates import iso_date
from pilothouse._common.limits import MAX_ACTIONS_PER_CHOICE, MAX_NAME_LENGTH, MAX_SPACE_BYTES
from pilothouse._common.templates import VARIABLES, check_condition, check_template
from pilothouse.config._actions import NO_ACTION, Action, ActionSpace, Parameter

_RESERVED = ("parameters", "result", "context")
# With the variables that only it has.
_SPACE_REPLIES = {
    "confirm_reply": ["summary", "unclear"],
    "repeat_reply": ["summary"],
    "declined_reply": [],
    "denied_reply": [],
    "dropped_reply": ["requests"],
    "last_reply": [],
}
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "date": (str,),
    "array": (list,),
    "object": (dict,),
}


def check_space(space: ActionSpace, key: str, models: Collection[str], *, typed: bool = False) -> None:
    """Raises ValueError, which names the key and the fix. `typed` means that it never replies in words."""
    with _at(key):
        _check_size(space)
        with _at("fallback"):
            if space.fallback:
                _check_named(space.fallback, space.actions, "an action")
            elif not typed:
                raise _Mistake("is missing; name the action that is taken when no other can be")
        if space.decline:
            with _at("decline"):
                _check_named(space.decline, space.actions, "an action")
                if space.decline == space.fallback or space.actions[space.decline].handler:
                    raise _Mistake(
                        "is never taken; name an action that is not the fallback and has no handler"
                    )
        for name, action in space.actions.items():
            with _at(f"actions.{name if name.isprintable() else repr(name)}"):
                if name == NO_ACTION:
                    raise _Mistake("has the name for a message that fits no action; rename it")
                if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
                    raise _Mistake(f"needs a name of 1 to {MAX_NAME_LENGTH} printable characters; rename it")
                if typed and name not in (space.fallback, space.decline):
                    if action.answer is None and not action.handler:
                        raise _Mistake(
                            "has no typed reply to give; add an answer, or a handler that returns one"
                        )
                elif not (typed or action.reply.strip() or action.wording or name == space.decline):
                    raise _Mistake('has nothing to say; add a reply, such as "{{ result }}", or a wording')
                _check_action(action, space)
                if name == space.fallback:
                    _check_fallback(action)
        for model_key, model in space.models.items():
            with _at(model_key):
                if model:
                    _check_named(model, models, f"defined as [models.{model}]")
        _check_yes_and_no(space)
        for reply, own in _SPACE_REPLIES.items():
            with _at(reply):
                if not getattr(space, reply).strip():
                    raise _Mistake("is blank; write a reply, or remove the key")
                check_template(getattr(space, reply), [*VARIABLES, *own])


class _Mistake(ValueError):
    def __init__(self, problem: str, *keys: str) -> None:
        super().__init__(f"{'.'.join(keys)} {problem}")
        self.problem, self.keys = problem, keys


@contextmanager
def _at(key: str) -> Iterator[None]:
    try:
        yield
    except _Mistake as mistake:
        raise _Mistake(mistake.problem, key, *mistake.keys) from None
    except ValueError as error:
        raise _Mistake(str(error), key) from None


def _check_size(space: ActionSpace) -> None:
    members = Counter(action.group for action in space.actions.values())
    ungrouped = members.pop("", 0)
    limit = f"over the limit of {MAX_ACTIONS_PER_CHOICE}"
    if (options := ungrouped + len(members)) > MAX_ACTIONS_PER_CHOICE:
        unit = "groups and actions without one" if members else "actions"
        raise _Mistake(f"has {options} {unit}, {limit}; put the actions in up to that many groups")
    for group, count in members.items():
        if count > MAX_ACTIONS_PER_CHOICE:
            raise _Mistake(f"has {count} actions, {limit}; split it", f"groups.{group}")
    if (size := len(space.model_dump_json().encode())) > MAX_SPACE_BYTES:
        raise _Mistake(f"has {size} bytes as JSON, over the limit of {MAX_SPACE_BYTES}; give fewer examples")


def _check_yes_and_no(space: ActionSpace) -> None:
    for key, words in (("yes", space.yes), ("no", space.no)):
        if not all(word.strip() for word in words):
            raise _Mistake("has a blank one; remove it", key)
    if both := {word.casefold() for word in space.yes} & {word.casefold() for word in space.no}:
        raise _Mistake(f"has {min(both)!r}, which is also under no; remove one", "yes")


def _check_named(name: str, known: Collection[str], what: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        others = f"use one of: {', '.join(list(known)[:20])}" if known else "add it"
        raise _Mistake(
            f"names {name!r}, which is not {what}; {f'did you mean {close[0]}?' if close else others}"
        )


def _check_action(action: Action, space: ActionSpace) -> None:
    if action.group:
        with _at("group"):
            _check_named(action.group, space.groups, "under groups")
    if action.when:
        with _at("when"):
            check_condition(action.when)
    if action.arguments and not action.handler:
        raise _Mistake("are for a handler; add one, or remove them", "arguments")
    variables = [*action.parameters, *VARIABLES]
    if action.confirm and not action.handler:
        raise _Mistake("is for a handler; add one, or remove it", "confirm")
    if isinstance(action.confirm, str):
        with _at("confirm"):
            if action.confirm.strip().lower() in ("", "true", "false"):
                raise _Mistake("is no question; write one, or true or false without quotes")
            check_template(action.confirm, [*variables, *_SPACE_REPLIES["confirm_reply"]])
    for reply in ("reply", "error_reply", "denied_reply"):
        with _at(reply):
            check_template(getattr(action, reply), variables)
    for answer in ("answer", "error_answer", "denied_answer"):
        _check_answer(answer, getattr(action, answer), variables)
    for name, parameter in action.parameters.items():
        with _at(f"parameters.{name}"):
            if name in _RESERVED:
                raise _Mistake("has the name of a template's own variable; rename it")
            if name in action.arguments:
                raise _Mistake("is also among the fixed arguments; remove one")
            _check_parameter(parameter)
            with _at("ask"):
                check_template(parameter.ask, variables)


def _check_answer(key: str, template: JsonValue, variables: Collection[str]) -> None:
    with _at(key):
        if isinstance(template, str):
            check_template(template, variables)
        elif isinstance(template, dict | list):
            for name, part in template.items() if isinstance(template, dict) else enumerate(template):
                _check_answer(str(name), part, variables)


def _check_parameter(parameter: Parameter) -> None:
    if parameter.type in ("array", "object") and parameter.source not in ("request", "context"):
        raise _Mistake(f'is an {parameter.type}, which words cannot give; set its source to "request"')
    with _at("pattern"):
        _compiled(parameter.pattern)
    with _at("find"):
        if not all(_compiled(expression).groups for expression in parameter.find):
            raise _Mistake("has an expression with no group; put (parentheses) around the value")
    low, high = parameter.minimum, parameter.maximum
    if low is not None and high is not None and low > high:
        raise _Mistake("is over the maximum; correct one", "minimum")
    if (low, high) != (None, None) and parameter.type not in ("integer", "number"):
        raise _Mistake('has a minimum or a maximum; set its type to "integer" or "number"')
    if parameter.units and parameter.type not in ("integer", "number"):
        raise _Mistake('has units; set its type to "integer" or "number"')
    if not all(unit.strip() for unit in parameter.units):
        raise _Mistake("has a blank one; remove it", "units")
    if parameter.tense != "future" and parameter.type != "date":
        raise _Mistake('has a tense; set its type to "date"')
    if parameter.type == "date" and parameter.source == "message":
        raise _Mistake('is a date, which a whole message is not; set its source to "text"')
    if parameter.min_length > parameter.max_length:
        raise _Mistake("is over max_length; correct one", "min_length")
    if not all(choice.strip() for choice in parameter.choices):
        raise _Mistake("has a blank one; remove it", "choices")
    if (default := parameter.default) is not None:
        if type(default) not in _TYPES[parameter.type]:
            raise _Mistake(f"is not of the type {parameter.type}; correct one", "default")
        if parameter.type == "date" and iso_date(default) is None:
            raise _Mistake('is not a date; write it as "2027-06-10"', "default")
        if parameter.choices and str(default) not in parameter.choices:
            raise _Mistake("is not among the choices; correct one", "default")


def _compiled(expression: str) -> "regex.Pattern[str]":
    if "\b" in expression:
        raise _Mistake(
            "has a backspace where \\b was meant; put it in 'single quotes', or r\"...\" in Python"
        )
    try:
        return regex.compile(expression)
    except regex.error as error:
        raise _Mistake(f"is not a valid regular expression ({error}); correct it") from None


def _check_fallback(action: Action) -> None:
    if action.when:
        raise _Mistake("would leave the agent with no fallback; remove it", "when")
    for name, parameter in action.parameters.items():
        if parameter.required and parameter.default is None and parameter.is_askable:
            raise _Mistake(
                "is required, but a fallback cannot ask for it; give it a default, set required = false, "
                'or set source to "message" or "context"',
                f"parameters.{name}",
            )
