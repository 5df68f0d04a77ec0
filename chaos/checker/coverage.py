"""What a run exercised. A clean run that met none of something shows nothing about it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from chaos.checker import containment
from chaos.checker.approvals import later_calls
from chaos.checker.effects import one_off_effects
from chaos.checker.queries import (
    calls_to,
    failures,
    logged,
    parents,
    sent,
    sessions_of,
    timers_set,
    triggered,
)
from chaos.records import (
    FRAGILE,
    HOSTED,
    PATIENT,
    REMOTE_TOOLS,
    SLEEP,
    TENANTS,
    TIMED,
    TYPED,
    WORKFLOW,
    Records,
)
from pilothouse.v1 import events_pb2 as ev

REQUIRED = (
    "turns_completed",
    "steers",
    "interrupts",
    "cancels",
    "approvals",
    "denials",
    "reconciliations",
    "effects",
    "faults_on_work_in_flight",
    "takeovers",
    "stale_writes_refused",
    "unknown_outcomes",
    "commands_retried",
    "viewer_reconnects",
    "model_retries",
    "judge_answers",
    "children_completed",
    "children_at_once",
    "children_nested",
    "children_cancelled",
    "approvals_in_children",
    "effects_in_children",
    "compactions_for_window",
    "compactions_for_overflow",
    "compactions_within_a_turn",
    "turns_of_the_smaller_tenant",
    "reads_across_tenants",
    "commands_across_tenants",
    "requests_across_users",
    "effects_for_users",
    "effects_in_workers",
    "effects_with_edits",
    "effects_of_parked_calls",
    "parked_calls_denied",
    "hosted_turns_completed",
    "hosted_effects",
    "workflow_turns_completed",
    "workflow_effects",
    "workflow_timers",
    "timers_fired",
    "timers_cancelled",
    "schedule_firings",
)
# Further, in a run that has this kind of fault or this part.
REQUIRED_WITH = {
    "crashing-tool": ("crash_loops", "bystanders_of_crashes"),
    "bad-schemas": ("schemas_refused", "schemas_failed", "turns_beside_bad_schemas", "slowest_health_ms"),
    "provider-outage": ("outage_429s", "outage_503s", "turns_that_waited", "turns_begun_in_outage"),
    "kill-worker-before-effect": ("workers_killed_in_a_call",),
    "kill-worker-after-effect": ("workers_killed_in_a_call",),
    "pause-worker-before-effect": ("workers_paused_in_a_call",),
    "pause-worker-after-effect": ("workers_paused_in_a_call",),
    "pause-worker-in-check": ("offers_left_in_paused_workers",),
    "many-faults": (
        *("hosted_takeovers", "hosted_unknown_outcomes", "workflow_takeovers", "workflow_children"),
        *("timers_fired_late", "schedule_firings_late"),
    ),
    "pooler": ("pooler_checks",),
}
_COMMANDS = ("Inject", "Cancel", "Respond", "Reconcile")


def measure(records: Records) -> dict[str, int]:
    def acknowledged(method: str) -> int:
        return sum(bool(command.receipts) for command in sent(records, method))

    children = parents(records)
    others = children.keys() | sessions_of(records, TIMED)
    endings = Counter(e.turn_end.status for e in logged(records, "turn_end") if e.session_id not in others)
    answers = Counter(event.approval_decided.outcome for event in logged(records, "approval_decided"))
    outcomes = {event.run_id: event.run_end.outcome for event in logged(records, "run_end")}
    lapsed = {
        (event.session_id, event.run_start.epoch)
        for event in logged(records, "run_start")
        if outcomes.get(event.run_id) in (ev.RUN_OUTCOME_CRASHED, ev.RUN_OUTCOME_OUTAGE)
    }
    later_runs = {(event.session_id, event.run_start.epoch - 1) for event in logged(records, "run_start")}
    judged = Counter(event.judge_decision.failed for event in logged(records, "judge_decision"))
    return {
        "sessions": len(records.logs),
        "turns": acknowledged("Submit") - sum(1 for _ in timers_set(records)),
        "turns_completed": endings[ev.TURN_STATUS_COMPLETED],
        "events": sum(map(len, records.logs.values())),
        "steers": acknowledged("Steer"),
        "injects": acknowledged("Inject"),
        "interrupts": acknowledged("Interrupt"),
        "cancels": acknowledged("Cancel"),
        "approvals": answers[ev.APPROVAL_OUTCOME_ALLOWED],
        "denials": answers[ev.APPROVAL_OUTCOME_DENIED],
        "reconciliations": acknowledged("Reconcile"),
        "effects": sum(map(len, one_off_effects(records).values())),
        "effects_repeated": sum(len(effects) - 1 for effects in one_off_effects(records).values()),
        "faults": len(records.faults),
        "faults_on_work_in_flight": sum(fault.turns_in_flight > 0 for fault in records.faults),
        "takeovers": len(lapsed & later_runs),
        "drained_runs": sum(outcome == ev.RUN_OUTCOME_DRAINED for outcome in outcomes.values()),
        # Only those of runs that lost their lease. An interrupt makes a write stale too, with no fault.
        "stale_writes_refused": sum((write.session_id, write.epoch) in lapsed for write in records.fenced),
        "unknown_outcomes": sum(bool(event.tool_lost.request_id) for event in logged(records, "tool_lost")),
        "commands": len(records.commands),
        "commands_retried": sum(command.unanswered > 0 for command in records.commands),
        "viewer_reconnects": records.viewer_reconnects,
        "stream_messages": len(records.streamed),
        "model_retries": sum(1 for _ in logged(records, "llm_retry")),
        "judge_answers": judged[False],
        "judge_fallbacks": judged[True],
        **_of_agent(records, HOSTED, lapsed & later_runs),
        **_of_agent(records, WORKFLOW, lapsed & later_runs),
        "workflow_timers": len(calls_to(records, SLEEP)),
        "timers_cancelled": acknowledged("CancelTimer"),
        **_of_firings(records),
        **_of_children(records),
        **_of_compactions(records),
        "model_requests": records.requests.total(),
        **_of_tenants(records),
        **_of_approvals(records),
        **_of_workers(records),
        **_of_containment(records),
        **_of_outages(records),
    }


def _of_agent(records: Records, agent: str, takeovers: set[tuple[str, int]]) -> dict[str, int]:
    sessions = sessions_of(records, agent)
    events = [event for session_id in sessions for event in records.logs.get(session_id, ())]
    calls = {event.tool_call.call_id for event in events if event.HasField("tool_call")}
    return {
        f"{agent}_turns_completed": sum(e.turn_end.status == ev.TURN_STATUS_COMPLETED for e in events),
        f"{agent}_effects": sum(
            e.call_id in calls for each in one_off_effects(records).values() for e in each
        ),
        f"{agent}_takeovers": sum(session_id in sessions for session_id, _ in takeovers),
        f"{agent}_unknown_outcomes": sum(bool(event.tool_lost.request_id) for event in events),
        f"{agent}_children": sum(event.HasField("child_start") for event in events),
    }


def _of_firings(records: Records) -> dict[str, int]:
    """Late is by over a second, as after a fault."""
    counts = dict.fromkeys(
        ("timers_fired", "timers_fired_late", "schedule_firings", "schedule_firings_late"), 0
    )
    for event in triggered(records):
        trigger = event.inbox_spliced.accepted.trigger
        name = "schedule_firings" if trigger.schedule else "timers_fired"
        counts[name] += 1
        counts[f"{name}_late"] += event.time.ToMilliseconds() - trigger.due_time.ToMilliseconds() > 1000
    return counts


def _of_tenants(records: Records) -> dict[str, int]:
    turns = Counter(command.tenant for command in sent(records, "Submit") if command.receipts)
    turns -= Counter(command.tenant for command in timers_set(records))
    visits = [visit for visit in records.visits if not visit.user]
    commands = sum(visit.method in _COMMANDS for visit in visits)
    return {
        "turns_of_the_smaller_tenant": min(turns[tenant] for tenant in TENANTS),
        "reads_across_tenants": len(visits) - commands,
        "commands_across_tenants": commands,
        "requests_across_users": len(records.visits) - len(visits),
        "effects_for_users": sum(bool(effect.user) for effect in records.effects),
    }


def _of_approvals(records: Records) -> dict[str, int]:
    later = later_calls(records)
    answers = [event.approval_decided for event in logged(records, "approval_decided")]
    edited = {later.get(answer.call_id, answer.call_id) for answer in answers if answer.arguments}
    carried_out = set(later.values())
    return {
        "effects_with_edits": sum(effect.call_id in edited for effect in records.effects),
        "effects_of_parked_calls": sum(effect.call_id in carried_out for effect in records.effects),
        "parked_calls_denied": sum(
            answer.call_id in later and answer.outcome == ev.APPROVAL_OUTCOME_DENIED for answer in answers
        ),
    }


def _of_workers(records: Records) -> dict[str, int]:
    """A trap has hit only if the log shows that its call was lost, or ran without it."""
    remote = calls_to(records, *REMOTE_TOOLS)
    losses = [event.tool_lost for event in logged(records, "tool_lost") if event.tool_lost.call_id in remote]
    unknown = {loss.call_id for loss in losses if loss.request_id}
    effects = [effect.call_id for effect in records.effects if effect.tool in REMOTE_TOOLS]

    def trapped(signal: str, place: str) -> set[str]:
        found = (
            ids for (name, point), ids in records.trapped.items() if name == signal and point.endswith(place)
        )
        return set[str]().union(*found)

    return {
        "effects_in_workers": len(effects),
        "waits_for_workers": sum(bool(event.run_end.wait.tools) for event in logged(records, "run_end")),
        "unknown_outcomes_in_workers": len(unknown),
        "calls_run_again_in_workers": sum(not loss.request_id for loss in losses),
        "workers_killed_in_a_call": len(trapped("SIGKILL", "effect") & unknown),
        "workers_paused_in_a_call": len(trapped("SIGSTOP", "effect") & unknown),
        "offers_left_in_paused_workers": len(trapped("SIGSTOP", "check").intersection(effects)),
    }


def _of_containment(records: Records) -> dict[str, int]:
    culprits = {event.session_id for event in containment.crashing_calls(records)}
    bystanders = sessions_of(records, FRAGILE) - culprits
    typed = containment.typed_submits(records)
    # From the first typed request that was stored to the last failure.
    times = [e.time.ToMilliseconds() for s in sessions_of(records, TYPED) for e in records.logs.get(s, ())]
    first, last = min(times, default=0), max(times, default=0)
    return {
        "tool_crashes": records.crashes.total(),
        "most_crashes_of_a_call": max(records.crashes.values(), default=0),
        "crash_loops": len(failures(records, ev.FAILURE_KIND_CRASH_LOOP)),
        "bystanders_of_crashes": len({e.session_id for e in logged(records, "tool_lost")} & bystanders),
        "schemas_refused": sum(not command.receipts for command in typed),
        "schemas_failed": len(failures(records, ev.FAILURE_KIND_INVALID_ANSWER)),
        "turns_beside_bad_schemas": sum(
            event.turn_end.status == ev.TURN_STATUS_COMPLETED and first < event.time.ToMilliseconds() < last
            for event in logged(records, "turn_end")
        ),
        "slowest_health_ms": math.ceil(1000 * max(records.slowest_health.values(), default=0)),
        "pooler_checks": records.pooler_checks,
    }


def _of_outages(records: Records) -> dict[str, int]:
    statuses = Counter(status for outage in records.outages for _, status in outage.refused)
    patient = sessions_of(records, PATIENT)
    returns = [ms for _, ms in containment.returns(records) if ms < math.inf]
    return {
        "outage_429s": statuses["429"],
        "outage_503s": statuses["503"],
        "outage_probes": sum(containment.probes(outage) for outage in records.outages),
        "turns_that_waited": len(
            {e.turn_id for e in logged(records, "run_end") if e.run_end.wait.HasField("failure")}
        ),
        "turns_begun_in_outage": sum(
            outage.start_ms < event.time.ToMilliseconds() < outage.end_ms
            for outage in records.outages
            for event in logged(records, "turn_start")
            if event.session_id in patient
        ),
        "slowest_return_ms": int(max([0, *returns])),
    }


def _of_children(records: Records) -> dict[str, int]:
    children = parents(records)
    events = [event for child in children for event in records.logs.get(child, ())]
    calls = {event.tool_call.call_id for event in events if event.HasField("tool_call")}
    endings = Counter(event.child_end.status for event in logged(records, "child_end"))
    at_work: Counter[str] = Counter()
    beside_another = 0
    for event in logged(records, "child_start", "child_end"):
        starts = event.HasField("child_start")
        beside_another += starts and at_work[event.session_id] > 0
        at_work[event.session_id] += 1 if starts else -1
    # Not those that their parent had already heard fail.
    cut_short = {
        e.child_end.session_id for e in logged(records, "child_end") if not e.child_end.HasField("failure")
    }
    return {
        "children": len(children),
        "children_completed": endings[ev.TURN_STATUS_COMPLETED],
        "children_failed": endings[ev.TURN_STATUS_FAILED],
        "children_at_once": beside_another,
        "children_nested": sum(parent in children for parent in children.values()),
        "children_cancelled": sum(
            event.turn_end.source == ev.STOP_SOURCE_PARENT and event.session_id in cut_short
            for event in events
        ),
        "approvals_in_children": sum(
            e.approval_decided.outcome == ev.APPROVAL_OUTCOME_ALLOWED for e in events
        ),
        "effects_in_children": sum(
            effect.call_id in calls for effects in one_off_effects(records).values() for effect in effects
        ),
    }


def _of_compactions(records: Records) -> dict[str, int]:
    causes: Counter[int] = Counter()
    within_a_turn = 0
    for log in records.logs.values():
        start = ev.CompactionStart()
        for event in log:
            start = event.compaction_start if event.HasField("compaction_start") else start
            if event.compaction_end.summary:
                causes[start.cause] += 1
                within_a_turn += bool(event.compaction_end.kept_seqs)
    return {
        "compactions_for_window": causes[ev.COMPACTION_CAUSE_WINDOW],
        "compactions_for_overflow": causes[ev.COMPACTION_CAUSE_OVERFLOW],
        "compactions_within_a_turn": within_a_turn,
    }


def shortfalls(
    figures: Mapping[str, int], *, turns: int, faults: int, features: Iterable[str] = ()
) -> list[str]:
    required = [*REQUIRED, *(name for feature in features for name in REQUIRED_WITH.get(feature, ()))]
    least = dict.fromkeys(required, 1) | {"turns": turns, "faults": faults}
    return [name for name, count in least.items() if figures[name] < count]
