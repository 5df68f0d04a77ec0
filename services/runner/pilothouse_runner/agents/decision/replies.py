"""What a decision agent says: in words from its templates, or as an object where a typed reply is owed."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pydantic import JsonValue

from pilothouse._common.limits import KIB, MAX_RESULT_BYTES
from pilothouse._common.schemas.checking import schema_of
from pilothouse._common.template_engine import variables_of
from pilothouse._common.templates import TemplateFailed, render, render_value
from pilothouse._common.text import clip, storable
from pilothouse._log.dialogue import TakenAction
from pilothouse._log.events import enum_word, payload
from pilothouse.config._actions import ACTION_FIELD, TEXT_FIELD, Action, ActionSpace, Parameter, Wording
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.decision.clients import DecisionError, ModelClient
from pilothouse_runner.agents.decision.understanding.parameters import spell
from pilothouse_runner.stopping import RunStopped, failed

_DENIALS = (ev.RESULT_STATUS_DENIED, ev.RESULT_STATUS_FORBIDDEN)
_FAILURES = {
    ev.RESULT_STATUS_NOT_VISIBLE: ev.FALLBACK_REASON_UNKNOWN_ACTION,
    ev.RESULT_STATUS_INVALID_ARGUMENTS: ev.FALLBACK_REASON_INVALID_PARAMETERS,
    ev.RESULT_STATUS_TIMED_OUT: ev.FALLBACK_REASON_TIMEOUT,
}

_ANY_OBJECT = b'{"type":"object"}'
_RULES = {"pattern", "choices", "minimum", "maximum", "min_length", "max_length", "tense"}


class ReplyRenderer:
    """Renders the replies to one choice. A template with no default raises DecisionError if it fails."""

    def __init__(
        self, space: ActionSpace, choice: ev.ActionChoice, context: Mapping[str, JsonValue], tenant: str
    ) -> None:
        self.tenant = tenant
        self._space = space
        self._choice = choice
        self._context = context
        action = space.actions.get(choice.action)
        self._parameters = dict.fromkeys(action.parameters if action else ()) | json.loads(
            choice.parameters or b"{}"
        )

    async def question(self) -> str:
        choice = self._choice
        parameter = self._action().parameters[choice.asked_for]
        candidates = [self._spell(each, parameter) for each in choice.candidates]
        invalid = choice.asked_for in choice.invalid
        if parameter.ask:
            return await self._render("ask", parameter.ask, candidates=candidates, invalid=invalid)
        what = parameter.description.rstrip(".") or f"the {choice.asked_for.replace('_', ' ')}"
        if candidates:
            subject = f" for {what}" if parameter.type == "date" else ""
            return f"Which do you mean{subject}: {' or '.join(candidates)}?"
        yes_no = [self._spell(each, parameter) for each in (True, False)]
        options = yes_no if parameter.type == "boolean" else parameter.choices
        hint = f" ({', '.join(options)})" if options else ""
        return f"{'That is not valid. ' if invalid else ''}Please tell me {what}{hint}."

    async def proposal(self, done: Mapping[str, JsonValue] | None) -> str:
        """Asks whether to go ahead. `done` has the parameters with which the action was done before."""
        own, summary = self._action().confirm, self._summary(self._parameters)
        variables = {"summary": summary, "unclear": self._choice.asked_before > 0}
        for template in (own, self._space.confirm_reply):
            if isinstance(template, str):
                with suppress(DecisionError):
                    question = await self._render("confirm", template, **variables) + self._left_out(template)
                    break
        else:
            question = await self._render_default("confirm_reply", **variables)
        if done is None or self._choice.action == self._space.fallback:
            return question
        return f"{await self._render_or_default('repeat_reply', summary=self._summary(done))}\n{question}"

    def _left_out(self, template: str) -> str:
        """Nobody can say yes to a value that they were not shown. A default cannot have been misread."""
        shown = variables_of(template)
        if not shown.isdisjoint(("summary", "parameters")):
            return ""
        return self._listed(
            {
                name: self._parameters[name]
                for name, each in self._action().parameters.items()
                if name not in shown and self._parameters[name] != each.default
            }
        )

    def _summary(self, values: Mapping[str, JsonValue]) -> str:
        return self._action().description.rstrip(".") + self._listed(values)

    def _listed(self, values: Mapping[str, JsonValue]) -> str:
        """Those that the user can change. The context is not theirs to see."""
        spelt = [
            f"{each.description.rstrip('.') or name.replace('_', ' ')}: {self._spell(values[name], each)}"
            for name, each in self._action().parameters.items()
            if each.is_askable and values.get(name) is not None
        ]
        return f" ({'; '.join(spelt)})" if spelt else ""

    def _spell(self, value: JsonValue, parameter: Parameter) -> str:
        if isinstance(value, bool):
            return [*self._space.yes, "yes"][0] if value else [*self._space.no, "no"][0]
        # Dates are spelt in English, and an agent with its own words for yes speaks another language.
        return str(value) if self._space.yes else spell(value, parameter)

    async def declined(self) -> str:
        return await self._render("declined_reply", self._space.declined_reply)

    async def dropped(self, requests: Sequence[str]) -> str:
        return await self._render_or_default("dropped_reply", requests=[clip(each, KIB) for each in requests])

    async def last_reply(self) -> str:
        return await self._render_or_default("last_reply")

    async def _render_or_default(self, key: str, **variables: object) -> str:
        """A template of the space, or its default if that fails."""
        try:
            return await self._render(key, getattr(self._space, key), **variables)
        except DecisionError:
            return await self._render_default(key, **variables)

    async def _render_default(self, key: str, **variables: object) -> str:
        return await self._render(key, ActionSpace.model_fields[key].default, **variables)

    async def outcome(self, taken: TakenAction, models: ModelClient) -> str:
        action, result = self._action(), taken.result
        if result is None or (result.status == ev.RESULT_STATUS_OK and not result.unexpected):
            return await self._success(action, _value(result), models)
        if result.status in _DENIALS:
            reason = _denial(taken, result)
            return await self._render(
                "denied_reply", action.denied_reply or self._space.denied_reply, reason=reason
            )
        if result.status == ev.RESULT_STATUS_ERROR and action.error_reply and not result.unexpected:
            return await self._render(
                "error_reply", action.error_reply, error=result.text.removeprefix("Error: ")
            )
        raise self._failure(result, result.text)

    async def answer(self, taken: TakenAction) -> JsonValue:
        """The outcome as a typed reply."""
        action, result = self._action(), taken.result
        if result is None or (result.status == ev.RESULT_STATUS_OK and not result.unexpected):
            value = _value(result)
            return (
                value
                if action.answer is None
                else await self._render_value("answer", action.answer, result=value)
            )
        if result.status in _DENIALS:
            reason = _denial(taken, result)
            if action.denied_answer is not None:
                return await self._render_value("denied_answer", action.denied_answer, reason=reason)
            refusal = f"{self._choice.action} was not allowed: {reason}".removesuffix(": ")
            raise DecisionError(ev.FALLBACK_REASON_FAILED, refusal)
        if (
            result.status == ev.RESULT_STATUS_ERROR
            and action.error_answer is not None
            and not result.unexpected
        ):
            return await self._render_value(
                "error_answer", action.error_answer, error=result.text.removeprefix("Error: ")
            )
        raise self._failure(result, "see its tool/result" if result.unexpected else result.text)

    def _failure(self, result: ev.ToolResult, detail: str) -> DecisionError:
        reason = _FAILURES.get(result.status, ev.FALLBACK_REASON_FAILED)
        return DecisionError(reason, f"the handler of {self._choice.action} failed: {detail}")

    async def _success(self, action: Action, result: JsonValue, models: ModelClient) -> str:
        if action.wording:
            try:
                return await self._by_model(action, action.wording, result, models)
            except DecisionError:
                if not action.reply:
                    raise
        return await self._render("reply", action.reply, result=result)

    async def _by_model(
        self, action: Action, wording: Wording, result: JsonValue, models: ModelClient
    ) -> str:
        # The user's whole message and the application's context are not its to see.
        shown = [name for name, each in action.parameters.items() if each.is_askable]
        facts = {
            "action": self._choice.action,
            "description": action.description,
            "parameters": {name: self._parameters[name] for name in shown},
            "result": result,
        }
        request = ev.LlmRequest(
            purpose="wording",
            model=wording.model,
            system=wording.prompt,
            text=json.dumps(facts, ensure_ascii=False),
        )
        return await models.ask(request, wording.settings, wording.timeout)

    def _action(self) -> Action:
        if self._choice.action not in self._space.actions:
            raise DecisionError(
                ev.FALLBACK_REASON_UNKNOWN_ACTION, f"there is no action {self._choice.action}"
            )
        return self._space.actions[self._choice.action]

    def _variables(self, extra: Mapping[str, object]) -> dict[str, object]:
        """A parameter hides a variable of its name, except in the template which that variable is for."""
        cause = self._choice.fallback_reason
        return {
            **dict.fromkeys(("result", "error", "reason")),
            "candidates": [],
            "invalid": False,
            "fallback_reason": enum_word(ev.FallbackReason, cause) if cause else "",
            **self._parameters,
            "parameters": self._parameters,
            "context": self._context,
            **extra,
        }

    async def _render_value(self, key: str, template: JsonValue, **variables: object) -> JsonValue:
        try:
            return await render_value(template, self._variables(variables), self.tenant)
        except TemplateFailed as error:
            problem = f"the {key} of {self._choice.action} failed: {error}"
            raise DecisionError(ev.FALLBACK_REASON_FAILED, problem) from None

    async def _render(self, key: str, template: str, **variables: object) -> str:
        where = f"the {key} of {self._choice.action or 'the agent'}"
        try:
            text = await render(template, self._variables(variables), self.tenant)
        except TemplateFailed as error:
            raise DecisionError(ev.FALLBACK_REASON_FAILED, f"{where} failed: {error}") from None
        if not text:
            raise DecisionError(ev.FALLBACK_REASON_EMPTY_ANSWER, f"{where} came out empty")
        return text


def _denial(taken: TakenAction, result: ev.ToolResult) -> str:
    by_person = result.status == ev.RESULT_STATUS_DENIED
    return taken.denial_reason if by_person else result.text.removeprefix("Not run: ")


def _value(result: ev.ToolResult | None) -> JsonValue:
    """What the handler returned. Text such as 1.50 is JSON too, but would not be worded as it was."""
    if result is None:
        return None
    text = result.structured.decode() or result.text
    value: JsonValue = payload(text.encode())
    is_same = (
        result.structured
        or isinstance(value, dict | list)
        or (not isinstance(value, str) and json.dumps(value) == text)
    )
    return value if is_same else text


class NoTypedReply(DecisionError):
    """The action gave no reply that can be sent."""

    def __init__(self, kind: ev.FailureKind.ValueType, error: DecisionError, *, ran: bool) -> None:
        warning = "; its handler has run, so do not send the request again" if ran else ""
        super().__init__(error.reason, f"{error}{warning}")
        self.kind = kind


def fields_of(request: ev.Input) -> dict[str, JsonValue]:
    """A null counts as left out, since strict models must give every field."""
    fields = json.loads(request.request) if request.request else {TEXT_FIELD: request.text}
    return {name: value for name, value in fields.items() if value is not None}


async def reply_to(taken: TakenAction, renderer: ReplyRenderer, schema: bytes) -> str:
    """Raises NoTypedReply."""
    ran = taken.result is not None and taken.result.status == ev.RESULT_STATUS_OK
    try:
        text = storable(json.dumps(await renderer.answer(taken), ensure_ascii=False))
    except DecisionError as error:
        kind = ev.FAILURE_KIND_ACTION_FAILED if taken.result and not ran else ev.FAILURE_KIND_INVALID_ANSWER
        raise NoTypedReply(kind, error, ran=ran) from None
    if len(document := text.encode()) > MAX_RESULT_BYTES:
        problem = f"is over the limit of {MAX_RESULT_BYTES} bytes"
    elif why := await schema_of(schema or _ANY_OBJECT).misfit(document, renderer.tenant):
        problem = f"does not fit its schema: {why}"
    else:
        return text
    unfit = DecisionError(ev.FALLBACK_REASON_FAILED, f"the answer of {taken.choice.action} {problem}")
    raise NoTypedReply(ev.FAILURE_KIND_INVALID_ANSWER, unfit, ran=ran)


def no_action(space: ActionSpace, decision: ev.JudgeDecision, fields: Mapping[str, JsonValue]) -> RunStopped:
    choice = decision.choice
    names = ", ".join(name for name in space.actions if name != space.decline)
    if decision.failed:
        why = decision.reason
    elif choice.invalid:
        parameters = space.actions[choice.picked].parameters
        needs = (_need(name, parameters[name], fields) for name in dict.fromkeys(choice.invalid))
        why = f"for {choice.picked}, {'; '.join(needs)}"
    elif choice.fallback_reason != ev.FALLBACK_REASON_UNKNOWN_ACTION:
        why = f"the text does not clearly ask for one action; set `{ACTION_FIELD}` to one of: {names}"
    elif choice.picked:
        why = f"{choice.picked} is not available here"
    else:
        why = f"the request names or implies no one action; set `{ACTION_FIELD}` to one of: {names}"
    return failed(ev.FAILURE_KIND_NO_ACTION, f"{enum_word(ev.FallbackReason, choice.fallback_reason)}: {why}")


def _need(name: str, parameter: Parameter, fields: Mapping[str, JsonValue]) -> str:
    if parameter.source == "context":
        return f"the application's context has no valid {parameter.key or name}"
    rules = {"type": parameter.type} | parameter.model_dump(include=_RULES, exclude_defaults=True)
    return f"{name} is {'not valid' if name in fields else 'missing'} {json.dumps(rules, ensure_ascii=False)}"
