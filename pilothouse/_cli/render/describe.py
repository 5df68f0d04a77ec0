"""Puts calls, results, pending actions, goals and endings into words."""

import json
from collections.abc import Sequence

from pilothouse._cli.render.output import brief, escape_invisible
from pilothouse._log.awaits import WAIT_FOR_INPUT
from pilothouse._log.events import awaited, cut_cause, enum_word, omissions, payload
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

_NEEDS = {
    api.ACTION_KIND_APPROVAL: "needs approval",
    api.ACTION_KIND_EXTERNAL: "waits for its result",
    api.ACTION_KIND_RECONCILE: "was cut short, and may or may not have taken effect",
}
_FALLBACK_CAUSES = {
    ev.FALLBACK_REASON_LOW_CONFIDENCE: "low confidence",
    ev.FALLBACK_REASON_OFF_TOPIC: "no action fits",
    ev.FALLBACK_REASON_UNKNOWN_ACTION: "the action is not available",
    ev.FALLBACK_REASON_INVALID_PARAMETERS: "invalid parameters",
    ev.FALLBACK_REASON_EMPTY_ANSWER: "an empty answer",
    ev.FALLBACK_REASON_TIMEOUT: "a timeout",
    ev.FALLBACK_REASON_FAILED: "a failure",
    ev.FALLBACK_REASON_NO_REQUEST: "no request",
    ev.FALLBACK_REASON_UNTAUGHT_LANGUAGE: "untaught language",
}
# The outcomes of a run that ended through no choice of its turn.
LOST_RUNS = (ev.RUN_OUTCOME_CRASHED, ev.RUN_OUTCOME_DRAINED, ev.RUN_OUTCOME_OUTAGE)


def status(value: ev.TurnStatus.ValueType) -> str:
    return enum_word(ev.TurnStatus, value)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def amount(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.6f}".rstrip("0").rstrip(".")


def spending(spent: ev.Spending) -> str:
    cost = f", cost {amount(spent.cost)}" if spent.cost else ""
    return f"{count(spent.steps, 'step')}, {count(spent.tokens, 'token')}{cost}"


def limits(budget: ev.Budget) -> str:
    named = (
        f"{scope.name}-{measure.name}={amount(limit)}"
        for scope, allowance in budget.ListFields()
        for measure, limit in allowance.ListFields()
    )
    return " ".join(named)


def input_text(given: ev.Input) -> str:
    text = _as_json(payload(given.request)) if given.request else given.text
    return " ".join([text, *(f"[{image.name or image.media_type}]" for image in given.images)])


def goal(pursued: api.Goal) -> str:
    if not pursued.status:
        return "There is no goal."
    rounds = f"{pursued.rounds} of {count(pursued.max_rounds, 'round')}"
    return f"Goal: {pursued.objective}\n{goal_status(pursued)} It has had {rounds}."


def goal_set(given: ev.GoalSet) -> str:
    return f"Goal, for at most {count(given.max_rounds, 'round')}: {brief(given.objective, 400)}"


def goal_status(end: ev.GoalEnd | api.Goal) -> str:
    how = enum_word(ev.GoalStatus, end.status).replace("_", " ")
    return sentence(f"the goal is {how}" + (f": {brief(end.reason, 1000)}" if end.reason else ""))


def compaction(end: ev.CompactionEnd) -> str:
    if end.HasField("failure"):
        return f"A compaction failed: {brief(end.failure.message, 400)}"
    if not end.summary:
        return "There is nothing to compact."
    return f"Compacted the history from about {end.tokens_before:,} tokens to {end.tokens_after:,}."


def cut(reason: ev.CutReason.ValueType) -> str:
    return f"The answer is incomplete: it was cut short {cut_cause(reason)}."


def omitted(tools: Sequence[ev.OmittedTool]) -> str:
    return f"Not shown to the model: {brief(omissions(tools), 600)}"


def fallback(retry: ev.LlmRetry) -> str:
    return f"Falling back to the model {brief(retry.fallback)}: {brief(retry.failure.message, 400)}"


def wait(waiting: ev.ModelWait) -> str:
    return f"The turn waits {brief(awaited(waiting), 1000)}."


def child_end(agent: str, end: ev.ChildEnd) -> str:
    cause = f": {brief(end.failure.message, 200)}" if end.failure.message else ""
    return f"↳ {brief(agent)} {status(end.status)} ({spending(end.spent)}){cause}"


def call(made: ev.ToolCall) -> str:
    return f"→ {brief(made.name)} {brief(_as_json(payload(made.arguments)))}"


def result(tool: str, returned: ev.ToolResult) -> str:
    if returned.status == ev.RESULT_STATUS_OK:
        more = f" [{count(len(returned.attachments), 'attachment')}]" if returned.attachments else ""
        return f"✓ {brief(tool)}: {brief(returned.text) or 'done'}{more}"
    if returned.status == ev.RESULT_STATUS_PARKED:
        return f"… {brief(tool)} is parked until it is approved"
    if returned.source == ev.STOP_SOURCE_WORKFLOW:
        return f"… the workflow stopped waiting for {brief(tool)}"
    outcome = enum_word(ev.ResultStatus, returned.status).replace("_", " ")
    return f"✗ {brief(tool)} ({outcome}): {brief(returned.text, 200)}"


def choice(decision: ev.JudgeDecision) -> str:
    made = decision.choice
    chosen = f"{brief(made.action)} ({made.confidence:.0%})"
    match made.outcome:
        case ev.ACTION_OUTCOME_ASK:
            problem = "not valid" if made.asked_for in made.invalid else "missing"
            return f"Action: {chosen}; {brief(made.asked_for)} is {'unclear' if made.candidates else problem}"
        case ev.ACTION_OUTCOME_CONFIRM:
            return f"Action: {chosen}; waiting for a yes"
        case ev.ACTION_OUTCOME_ACT if made.confirmed:
            return f"Confirmed: {brief(made.action)}"
        case ev.ACTION_OUTCOME_DECLINED:
            return f"Declined: {chosen}"
        case ev.ACTION_OUTCOME_FALLBACK:
            cause = decision.reason or _FALLBACK_CAUSES.get(made.fallback_reason, "no reason given")
            if not made.action:
                return f"No action: {brief(cause, 1000)}"
            waits = "; waiting for a yes" if made.proposal else ""
            return f"Fallback: {brief(made.action)} ({brief(cause, 1000)}){waits}"
    return f"Action: {chosen}"


def action(pending: api.PendingAction, child_agent: str = "") -> str:
    """Shows all of its arguments. Each of their lines starts with a bar, so that none can fake a prompt."""
    is_question = pending.tool == WAIT_FOR_INPUT
    need = "The workflow asks" if is_question else f"{escape_invisible(pending.tool)} {_NEEDS[pending.kind]}"
    heading = f"{need} ({pending.request_id})"
    if child_agent:
        heading = f"{escape_invisible(child_agent)}, a child: {heading}"
    if pending.HasField("expire_time"):
        heading += f", until {pending.expire_time.ToJsonString()}"
    arguments = {} if is_question else payload(pending.arguments)
    lines: list[str] = []
    for name, value in arguments.items() if isinstance(arguments, dict) else [("arguments", arguments or {})]:
        if isinstance(value, str) and "\n" in value:
            lines += [f"{name}:", *(f"    {line}" for line in value.split("\n"))]
        else:
            lines.append(f"{name}: {value if isinstance(value, str) and value else _as_json(value)}")
    shown = [heading, *_quoted(pending.summary.splitlines()), *_quoted(lines)]
    if pending.said_since:
        shown += ["  The user has said since:", *_quoted("\n".join(pending.said_since).splitlines())]
    return "\n".join(shown)


def _quoted(lines: Sequence[str]) -> list[str]:
    return [f"  │ {escape_invisible(line)}" for line in lines]


def decider(decided: ev.ApprovalDecided | ev.ToolReconciled) -> str:
    name = brief(decided.decided_by)
    return f"{name} for {brief(decided.on_behalf_of)}" if decided.on_behalf_of else name


def edit(decided: ev.ApprovalDecided) -> str:
    return f", changed to {brief(_as_json(payload(decided.arguments)), 400)}" if decided.arguments else ""


def ending(stop: ev.TurnHold | ev.TurnEnd | api.Turn) -> str:
    if not isinstance(stop, ev.TurnEnd) and stop.HasField("failure"):
        return f"the turn failed: {stop.failure.message}"
    worth_naming = stop.source in (ev.STOP_SOURCE_HOOK, ev.STOP_SOURCE_PARENT)
    source = f" by a {enum_word(ev.StopSource, stop.source)}" if worth_naming else ""
    return f"the turn was {status(stop.status)}{source}" + (f": {stop.reason}" if stop.reason else "")


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
