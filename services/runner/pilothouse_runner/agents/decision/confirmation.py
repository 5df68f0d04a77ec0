"""Keeps a decision agent from changing anything unless its user says yes or an operator approves.

A choice that needs a yes is logged with a `proposal`, which is the hash of its call, and the reply spells it
out. Only `answer` here makes a choice `confirmed`, and only for that same call. Any other call is marked
`unconfirmed`, so the tools service asks for an approval even if the policy has been relaxed since.
"""

import hashlib
import json
import re
from collections.abc import Mapping

from pydantic import JsonValue

from pilothouse._common.ids import mint
from pilothouse._log.dialogue import Dialogue
from pilothouse.config._actions import ACTION_FIELD, Action, ActionSpace
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import tools_pb2
from pilothouse_runner.agents.decision.understanding.choice import fall_back, restate
from pilothouse_runner.agents.decision.understanding.state import DialogueState
from pilothouse_runner.agents.decision.understanding.yes_no import is_no, is_yes
from pilothouse_runner.tools_client import Tools

_CALLS = (ev.ACTION_OUTCOME_ACT, ev.ACTION_OUTCOME_FALLBACK)
_AMENDS = re.compile(
    r"\b(?:make (?:it|that)|i meant?|actually|instead|rather|wait|oops|sorry|wrong|mistake|correction"
    r"|change (?:it|that)|should (?:be|have))\b",
    re.I,
)


def propose(
    space: ActionSpace, choice: ev.ActionChoice, tools: Tools, dialogue: Dialogue, message: str
) -> None:
    """Turns the choice into a question, if its call needs the user's yes."""
    action = space.actions.get(choice.action)
    if not (action and action.handler) or choice.confirmed:
        return
    oversight = _oversight(action, choice, tools)
    if choice.action in dialogue.done and oversight != tools_pb2.OVERSIGHT_READ_ONLY:
        question = dialogue.question
        amended = question is not None and question.action == choice.action and question.amends
        choice.amends = amended or (choice.action != space.fallback and bool(_AMENDS.search(message)))
    # An approver would see only a second call, and not that the user meant to change the first.
    by_default = oversight == tools_pb2.OVERSIGHT_UNSPECIFIED or choice.amends
    is_needed = by_default if action.confirm is None else action.confirm is not False
    if choice.outcome == ev.ACTION_OUTCOME_ACT and is_needed:
        choice.outcome = ev.ACTION_OUTCOME_CONFIRM
    if choice.outcome == ev.ACTION_OUTCOME_CONFIRM or (choice.outcome in _CALLS and is_needed):
        choice.proposal = _call_hash(action, choice)


def with_effects(space: ActionSpace, tools: Tools) -> frozenset[str]:
    """The actions whose handlers may change something."""
    return frozenset(
        name
        for name, action in space.actions.items()
        if _oversight(action, ev.ActionChoice(), tools) != tools_pb2.OVERSIGHT_READ_ONLY
    )


def _oversight(action: Action, choice: ev.ActionChoice, tools: Tools) -> tools_pb2.Oversight.ValueType:
    if (tool := tools.get(action.handler)) is None:
        # The call will be refused.
        return tools_pb2.OVERSIGHT_READ_ONLY
    named = _arguments(action, choice).get(ACTION_FIELD)
    return tool.oversight_by_action.get(named, tool.oversight) if isinstance(named, str) else tool.oversight


def answer(space: ActionSpace, state: DialogueState, dialogue: Dialogue) -> ev.ActionChoice | None:
    """The choice for a plain yes or no to the open proposal, or None for any other message."""
    question = state.question
    if not (question and question.proposal):
        return None
    name, action = question.action, space.actions.get(question.action)
    if is_no(space, name, state.message):
        choice = ev.ActionChoice(
            outcome=ev.ACTION_OUTCOME_DECLINED, action=name, parameters=b"{}", later=question.later
        )
    elif not is_yes(space, name, state.message, json.loads(question.parameters or b"{}")):
        return None
    elif action is None:
        choice = fall_back(space, state, ev.FALLBACK_REASON_UNKNOWN_ACTION)
    else:
        choice = restate(space, state, question)
        # The context or the day may have changed since, or the judge may have lost the session's version.
        is_same = (
            choice.outcome == ev.ACTION_OUTCOME_CONFIRM and _call_hash(action, choice) == question.proposal
        )
        if is_same and dialogue.answers_within(space.confirm_expiry):
            choice.outcome, choice.confirmed = ev.ACTION_OUTCOME_ACT, True
    choice.picked, choice.confidence = name, question.confidence
    return choice


def call_for(
    space: ActionSpace, choice: ev.ActionChoice, request: Mapping[str, JsonValue] | None
) -> ev.ToolCall | None:
    """`request` has the fields of a typed request."""
    action = space.actions.get(choice.action)
    if not (action and action.handler) or choice.outcome not in _CALLS or choice.proposal:
        return None
    is_explicit = request is not None and _is_explicit(action, choice, request)
    return ev.ToolCall(
        call_id=mint("call"),
        name=action.handler,
        arguments=json.dumps(_arguments(action, choice), ensure_ascii=False).encode(),
        yields_to_steers=not choice.after_failure,
        unconfirmed=not (choice.confirmed or action.confirm is False or is_explicit),
    )


def _is_explicit(action: Action, choice: ev.ActionChoice, request: Mapping[str, JsonValue]) -> bool:
    """Neither the action nor any value was read from words, so nothing can have been misread."""
    values = json.loads(choice.parameters or b"{}")
    return not choice.text and all(
        name in request or values.get(name) == parameter.default
        for name, parameter in action.parameters.items()
        if parameter.is_askable
    )


def _arguments(action: Action, choice: ev.ActionChoice) -> dict[str, JsonValue]:
    return dict(json.loads(choice.parameters or b"{}")) | action.arguments


def _call_hash(action: Action, choice: ev.ActionChoice) -> str:
    call = json.dumps([action.handler, _arguments(action, choice)], sort_keys=True)
    return hashlib.sha256(call.encode()).hexdigest()
