"""Compares a run's records with each other. It knows the protos, and no code of the services."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from chaos.checker import approvals, clients, containment, effects, logs, timed, workflows
from chaos.records import Records

RULES: list[Callable[[Records], Iterator[str]]] = [
    clients.one_answer_per_key,
    clients.sessions_match_receipts,
    clients.inputs_are_where_receipts_say,
    clients.commands_take_effect_once,
    clients.inputs_reach_the_model,
    logs.logs_have_no_gap,
    logs.turns_keep_their_order,
    logs.runs_do_not_overlap,
    logs.only_the_lease_holder_writes,
    logs.calls_have_one_result,
    logs.no_session_is_stuck,
    logs.nothing_else_went_wrong,
    effects.no_effect_is_doubled,
    effects.effects_were_allowed,
    approvals.effects_have_the_approved_arguments,
    approvals.parked_calls_run_later_if_approved,
    effects.results_tell_the_truth,
    logs.calls_have_one_child,
    logs.children_are_reported_once,
    logs.no_orphan_runs,
    workflows.workflows_get_the_logged_results,
    workflows.timers_never_end_early,
    timed.timers_are_set_once,
    timed.timers_fire_once_unless_cancelled,
    timed.cancelled_timers_never_run,
    timed.nothing_fires_early,
    timed.schedules_fire_once_for_each_due_time,
    timed.schedules_do_not_overlap_by_default,
    effects.requests_are_valid,
    effects.requests_come_from_the_log,
    effects.summaries_move_forward,
    clients.viewers_saw_the_log,
    clients.stream_holds_the_log,
    clients.tenants_see_only_their_own,
    clients.work_carries_its_tenant,
    clients.work_carries_its_user,
    containment.only_the_crashing_turn_fails,
    containment.bad_schemas_harm_only_their_turn,
    containment.nothing_leaks_through_the_pooler,
    containment.outages_are_waited_out,
    containment.few_probes_arrive,
    containment.turns_return_after_an_outage,
]


@dataclass(frozen=True)
class Violation:
    rule: str
    detail: str


def check(records: Records) -> list[Violation]:
    return [Violation(rule.__name__, detail) for rule in RULES for detail in rule(records)]
