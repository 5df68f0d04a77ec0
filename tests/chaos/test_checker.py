"""Each rule passes a sound record, and catches a doctored one."""

import copy
import dataclasses
from collections import Counter

import pytest

from chaos.checker import RULES, check, coverage
from chaos.records import Command, Effect, FencedWrite, Outage, Records, Schedule, Visit
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as pb

SESSION = {"session_id": "s"}
TURN = SESSION | {"turn_id": "t"}


def accepted(kind, text):
    return {"inbox_spliced": {"accepted": {"kind": kind, "text": text}}}


def first_commands():
    receipt = pb.SubmitResponse(turn_id="t", input_seq=1)
    return [
        Command("CreateSession", pb.CreateSessionRequest(), [pb.CreateSessionResponse(**SESSION)]),
        Command("Submit", pb.SubmitRequest(**SESSION, text="<t>"), [receipt]),
    ]


@pytest.fixture
def records():
    """A turn that is steered and taken over, and whose approved refund is lost and then run again."""
    bodies = [
        accepted(ev.INPUT_KIND_REQUEST, "Please refund <t>"),
        {"turn_start": {}},
        {"run_start": {"epoch": 1}, "run_id": "r1"},
        {"user_message": {"input_seq": 1}},
        accepted(ev.INPUT_KIND_STEER, "<t.steer>"),
        {"assistant_chunk": {"text": "[r1]On t."}},
        {"tool_call": {"call_id": "c", "name": "refund"}},
        {"approval_asked": {"call_id": "c", "request_id": "q1"}},
        {"approval_decided": {"request_id": "q1", "outcome": ev.APPROVAL_OUTCOME_ALLOWED, "reason": "yes"}},
        {"tool_dispatch": {"call_id": "c"}},
        {"run_end": {"outcome": ev.RUN_OUTCOME_CRASHED}, "run_id": "r1"},
        {"tool_lost": {"call_id": "c", "request_id": "q2"}},
        {"tool_reconciled": {"call_id": "c", "request_id": "q2", "run_again": True, "reason": "again"}},
        {"run_start": {"epoch": 2}, "run_id": "r2"},
        {"tool_dispatch": {"call_id": "c"}},
        {"tool_result": {"call_id": "c", "status": ev.RESULT_STATUS_OK, "text": "proof"}},
        {"user_message": {"input_seq": 5}},
        {"assistant_message": {"text": "[r2]Heard <t> <t.steer>"}},
        {"run_end": {"outcome": ev.RUN_OUTCOME_COMPLETED}, "run_id": "r2"},
        {"turn_end": {"status": ev.TURN_STATUS_COMPLETED}},
    ]
    log = [ev.Event(seq=seq, **TURN, **body) for seq, body in enumerate(bodies, 1)]
    receipt = pb.SubmitResponse(turn_id="t", input_seq=1)
    approval = pb.RespondRequest(**SESSION, request_id="q1", approved=True, reason="yes")
    consent = pb.ReconcileRequest(**SESSION, request_id="q2", run_again=True, reason="again")
    return Records(
        commands=[
            Command("CreateSession", pb.CreateSessionRequest(), [pb.CreateSessionResponse(**SESSION)]),
            Command("Submit", pb.SubmitRequest(**SESSION, text="Please refund <t>"), [receipt, receipt]),
            Command("Steer", pb.SteerRequest(**TURN, text="<t.steer>"), [pb.SteerResponse(input_seq=5)]),
            Command("Respond", approval, [pb.RespondResponse()]),
            Command("Reconcile", consent, [pb.ReconcileResponse()]),
        ],
        sessions={"s": pb.Session(phase=pb.PHASE_IDLE, last_seq=len(log))},
        logs={"s": log},
        viewed={"s": copy.deepcopy(log)},
        streamed=[("pilothouse.events.s", ev.EventBatch(events=part)) for part in (log[:9], log[5:])],
        effects=[Effect("refund", "t.0.0", "c", "proof")],
        offers={("r1", "c"): 0, ("r2", "c"): 0},
    )


@pytest.fixture
def family():
    """A turn with a compaction and two children: `a` answers after an approval, and `b` is cancelled."""

    def start(child):
        return [
            {"tool_call": {"call_id": f"c{child}", "name": "delegate"}},
            {"tool_dispatch": {"call_id": f"c{child}"}},
            {"child_start": {"call_id": f"c{child}", "session_id": child, "input": {"text": f"<{child}>"}}},
        ]

    def end(child, status, /, **result):
        return [
            {"child_end": {"call_id": f"c{child}", "session_id": child, "status": status}},
            {"tool_result": {"call_id": f"c{child}", **result}},
        ]

    def born(child):
        return [
            {"parent_linked": {"session_id": "s", "call_id": f"c{child}", "root_session_id": "s"}},
            accepted(ev.INPUT_KIND_REQUEST, f"<{child}>"),
            {"turn_start": {}},
            {"run_start": {"epoch": 1}, "run_id": "r"},
            {"user_message": {"input_seq": 2}},
        ]

    bodies = {
        "s": [
            accepted(ev.INPUT_KIND_REQUEST, "<t>"),
            {"turn_start": {}},
            {"run_start": {"epoch": 1}, "run_id": "r"},
            {"user_message": {"input_seq": 1}},
            {"step_end": {}},
            {"compaction_start": {"through_seq": 5, "cause": ev.COMPACTION_CAUSE_WINDOW}},
            {
                "compaction_end": {
                    "through_seq": 5,
                    "summary": "So far.",
                    "tokens_before": 9,
                    "kept_seqs": [1],
                }
            },
            *start("a"),
            *start("b"),
            {"child_report": {"call_id": "ca", "session_id": "a"}},
            *end("a", ev.TURN_STATUS_COMPLETED, status=ev.RESULT_STATUS_OK, text="[r]Heard <a>"),
            *end("b", ev.TURN_STATUS_CANCELLED, status=ev.RESULT_STATUS_ABORTED),
            {"turn_end": {"status": ev.TURN_STATUS_CANCELLED}},
        ],
        "a": [
            *born("a"),
            {"tool_call": {"call_id": "c", "name": "refund"}},
            {"approval_asked": {"call_id": "c", "request_id": "q"}},
            {"approval_decided": {"request_id": "q", "outcome": ev.APPROVAL_OUTCOME_ALLOWED}},
            {"tool_dispatch": {"call_id": "c"}},
            {"tool_result": {"call_id": "c", "status": ev.RESULT_STATUS_OK, "text": "proof"}},
            {"assistant_message": {"text": "[r]Heard <a>"}},
            {"turn_end": {"status": ev.TURN_STATUS_COMPLETED}},
        ],
        "b": [
            *born("b"),
            {"turn_end": {"status": ev.TURN_STATUS_CANCELLED, "source": ev.STOP_SOURCE_PARENT}},
        ],
    }
    logs = {
        name: [
            ev.Event(seq=seq, session_id=name, turn_id="t" if name == "s" else f"t{name}", **body)
            for seq, body in enumerate(log, 1)
        ]
        for name, log in bodies.items()
    }
    return Records(
        commands=[
            *first_commands(),
            Command(
                "Respond", pb.RespondRequest(**SESSION, request_id="q", approved=True), [pb.RespondResponse()]
            ),
            Command("Cancel", pb.CancelRequest(**TURN), [pb.CancelResponse()]),
        ],
        sessions={name: pb.Session(phase=pb.PHASE_IDLE, last_seq=len(log)) for name, log in logs.items()},
        logs=logs,
        viewed={"s": copy.deepcopy(logs["s"])},
        streamed=[(f"pilothouse.events.{name}", ev.EventBatch(events=log)) for name, log in logs.items()],
        effects=[Effect("refund", "a.0.0", "c", "proof")],
        offers={("r", call_id): 0 for call_id in ("c", "ca", "cb")},
        requests=Counter(first=1, second=1),
        rebuilt=Counter(first=2, second=1),
        answered=Counter(first=1),
    )


@pytest.fixture
def trials():
    """`s` waits out an outage, `c` crashes its tool, and `b` has a bad schema. Each is then cancelled."""

    def failure(kind, message=""):
        return {"turn_hold": {"status": ev.TURN_STATUS_FAILED, "failure": {"kind": kind, "message": message}}}

    def at(seconds):
        return {"time": {"seconds": seconds}}

    wait = {"outcome": ev.RUN_OUTCOME_WAITING, "wait": {"failure": {"kind": ev.FAILURE_KIND_SERVER}}}
    middles = {
        "s": [
            {"run_end": wait, "run_id": "r", **at(102)},
            {"run_start": {"epoch": 2}, "run_id": "r2", **at(230)},
            {"assistant_chunk": {"text": "[r2]Back."}, **at(231)},
        ],
        "c": [
            {"tool_call": {"call_id": "call7", "name": "scan"}},
            {"tool_result": {"call_id": "call7", "status": ev.RESULT_STATUS_ABORTED}},
            failure(ev.FAILURE_KIND_CRASH_LOOP, "the tool scan crashed in call7 of session c"),
        ],
        "b": [
            {"inbox_spliced": {"accepted": {"kind": ev.INPUT_KIND_STEER, "plugin": "AnswerCheck"}}},
            {"user_message": {"input_seq": 5}},
            failure(ev.FAILURE_KIND_INVALID_ANSWER),
        ],
    }
    records = Records(
        visits=[Visit("south", "Watch", "s", "NOT_FOUND"), Visit("north", "Cancel", "c", "NOT_FOUND")],
        crashes=Counter(call7=4),
        outages=[Outage(100_000, 220_000, [(ms, "503") for ms in range(101_000, 220_000, 10_000)])],
        slowest_health={"runner-1": 0.3},
    )
    for name, agent, tenant in (
        ("s", "patient", "north"),
        ("c", "fragile", "south"),
        ("b", "typed", "north"),
    ):
        turn = {"session_id": name, "turn_id": "t" if name == "s" else f"t{name}"}
        bodies = [
            accepted(ev.INPUT_KIND_REQUEST, "<t>"),
            {"turn_start": {}, **at(101)},
            {"run_start": {"epoch": 1}, "run_id": "r", **at(101)},
            {"user_message": {"input_seq": 1}},
            *middles[name],
            {"turn_end": {"status": ev.TURN_STATUS_CANCELLED}, **at(300)},
        ]
        log = records.logs[name] = [ev.Event(seq=seq, **turn, **body) for seq, body in enumerate(bodies, 1)]
        records.sessions[name] = pb.Session(agent=agent, phase=pb.PHASE_IDLE, last_seq=len(log))
        records.viewed[name] = copy.deepcopy(log)
        records.streamed.append((f"pilothouse.events.{name}", ev.EventBatch(events=log, tenant=tenant)))
        records.listed_for[name].add(tenant)
        submit = pb.SubmitRequest(session_id=name, text="<t>", answer_schema=b"{}" * (agent == "typed"))
        records.commands += [
            Command(method, request, [receipt], tenant=tenant)
            for method, request, receipt in (
                ("CreateSession", pb.CreateSessionRequest(), pb.CreateSessionResponse(session_id=name)),
                ("Submit", submit, pb.SubmitResponse(turn_id=turn["turn_id"], input_seq=1)),
                ("Cancel", pb.CancelRequest(**turn), pb.CancelResponse()),
            )
        ]
    return records


@pytest.fixture
def flow():
    """A workflow's turn: a timer, then a call that fails, then a question."""

    def call(name, number, **result):
        arguments = b'{"seconds":2,"label":"t.0.0"}'
        return [
            {"tool_call": {"call_id": name, "name": name, "await_number": number, "arguments": arguments}},
            {"tool_result": {"call_id": name, **result}, "time": {"seconds": 2}},
        ]

    bodies = [
        accepted(ev.INPUT_KIND_REQUEST, "<t>"),
        {"turn_start": {}},
        {"user_message": {"input_seq": 1}},
        *call("flow.sleep", 1, status=ev.RESULT_STATUS_OK),
        *call("charge", 2, status=ev.RESULT_STATUS_DENIED, text="No."),
        *call("flow.wait_for_input", 3, status=ev.RESULT_STATUS_OK, text="Yes to q"),
        {"assistant_message": {"text": '{"heard": "<t>", "results": [null, "Yes to q"]}'}},
        {"turn_end": {"status": ev.TURN_STATUS_COMPLETED}},
    ]
    log = [ev.Event(seq=seq, **TURN, **body) for seq, body in enumerate(bodies, 1)]
    return Records(
        commands=[
            *first_commands(),
            Command("Respond", pb.RespondRequest(**SESSION, result="Yes to q"), [pb.RespondResponse()]),
        ],
        sessions={"s": pb.Session(agent="workflow", phase=pb.PHASE_IDLE, last_seq=len(log))},
        logs={"s": log},
        viewed={"s": copy.deepcopy(log)},
        streamed=[("pilothouse.events.s", ev.EventBatch(events=log))],
    )


@pytest.fixture
def timed():
    """In `s` one timer fires and one is cancelled. A schedule fires in `a` and `b`, and is run in `c`."""

    def at(seconds, **body):
        return {"time": {"seconds": seconds}, **body}

    def request(text, due, **trigger):
        trigger["due_time"] = {"seconds": due}
        return {"kind": ev.INPUT_KIND_REQUEST, "text": text, "trigger": trigger}

    def turn(turn_id, seq, sent):
        seconds = sent["trigger"]["due_time"]["seconds"]
        bodies = [
            {"inbox_spliced": {"accepted": sent}},
            {"turn_start": {}},
            {"run_start": {"epoch": 1}, "run_id": "r"},
            {"user_message": {"input_seq": seq}},
            {"assistant_message": {"text": f"[r]Heard {sent['text']}"}},
            {"turn_end": {"status": ev.TURN_STATUS_COMPLETED}},
        ]
        return [at(seconds, turn_id=turn_id, **body) for body in bodies]

    def command(method, key, reply, **fields):
        return Command(
            method, getattr(pb, f"{method}Request")(idempotency_key=key, **SESSION, **fields), [reply]
        )

    soon, far = request("<soon>", 5, timer_id="soon"), request("<far>", 99, timer_id="far")
    bodies = {
        "s": [
            at(1, timer_set={"input": soon, "turn_id": "t"}),
            at(1, timer_set={"input": far, "turn_id": "u"}),
            at(2, timer_end={"timer_id": "far"}),
            *turn("t", 4, soon),
        ],
        **{
            name: turn(name, 1, request("<n>", due, schedule="n"))
            for name, due in (("a", 10), ("b", 20), ("c", 23))
        },
    }
    logs = {
        name: [ev.Event(session_id=name, seq=seq, **body) for seq, body in enumerate(log, 1)]
        for name, log in bodies.items()
    }
    return Records(
        commands=[
            first_commands()[0],
            command(
                "Submit",
                "1",
                pb.SubmitResponse(timer_id="soon", turn_id="t", input_seq=1),
                text="<soon>",
                after=4,
            ),
            command(
                "Submit",
                "2",
                pb.SubmitResponse(timer_id="far", turn_id="u", input_seq=2),
                text="<far>",
                after=98,
            ),
            command("CancelTimer", "3", pb.CancelTimerResponse(), timer_id="far"),
        ],
        sessions={name: pb.Session(phase=pb.PHASE_IDLE, last_seq=len(log)) for name, log in logs.items()},
        logs=logs,
        viewed={"s": copy.deepcopy(logs["s"])},
        streamed=[(f"pilothouse.events.{name}", ev.EventBatch(events=log)) for name, log in logs.items()],
        schedules={"n": Schedule("", 10_000, fires_all=True, first_ms=10_000, until_ms=25_000, runs=["c"])},
    )


def event(records, kind, index=0):
    return [item for log in records.logs.values() for item in log if item.HasField(kind)][index]


def command(records, method):
    return next(item for item in records.commands if item.method == method)


def change(kind, index=0, **fields):
    def doctor(records):
        body = getattr(event(records, kind, index), kind)
        body.MergeFrom(type(body)(**fields))

    return doctor


def drop(kind, index=0):
    def doctor(records):
        found = event(records, kind, index)
        records.logs[found.session_id].remove(found)

    return doctor


def repeat(kind, index=0):
    def doctor(records):
        found = event(records, kind, index)
        records.logs[found.session_id].append(found)

    return doctor


def add(**body):
    return lambda records: records.logs["s"].append(ev.Event(seq=21, **TURN, **body))


def refuse(method):
    return lambda records: command(records, method).receipts.clear()


def acknowledge(method, request):
    return lambda records: records.commands.append(Command(method, request, [object()]))


def happen(times=1, **changes):
    return lambda records: records.effects.extend(
        [dataclasses.replace(records.effects[0], **changes)] * times
    )


def both(*doctors):
    return lambda records: [doctor(records) for doctor in doctors]


def fail(kind):
    return add(turn_hold={"status": ev.TURN_STATUS_FAILED, "failure": {"kind": kind}})


def delay(kind, seconds):
    return lambda records: setattr(event(records, kind).time, "seconds", seconds)


def probe(times):
    return lambda records: records.outages[0].refused.extend((ms, "429") for ms in times)


def edit_to(label):
    return lambda records: setattr(
        command(records, "Respond").request, "arguments", b'{"label":"%s"}' % label
    )


PARK = add(approval_asked={"call_id": "p", "background": True, "later_call_id": "l"})
DOCTORED = {
    "effects_have_the_approved_arguments": [
        change("tool_call", arguments=b'{"label":"other"}'),
        both(change("approval_decided", call_id="c"), edit_to(b"edited")),
    ],
    "parked_calls_run_later_if_approved": [
        change("approval_asked", background=True, later_call_id="later"),
        both(PARK, add(approval_decided={"call_id": "p", "outcome": ev.APPROVAL_OUTCOME_ALLOWED})),
        both(PARK, add(tool_call={"call_id": "l", "parked_call_id": "p"})),
    ],
    "one_answer_per_key": [lambda r: command(r, "Submit").receipts.append(pb.SubmitResponse(turn_id="u"))],
    "sessions_match_receipts": [lambda r: r.logs.clear(), refuse("CreateSession")],
    "inputs_are_where_receipts_say": [
        drop("inbox_spliced"),
        change("inbox_spliced", 1, accepted={"text": "other"}),
        lambda r: setattr(event(r, "inbox_spliced"), "turn_id", "u"),
    ],
    "commands_take_effect_once": [
        repeat("inbox_spliced"),
        refuse("Steer"),
        drop("approval_decided"),
        change("approval_decided", outcome=ev.APPROVAL_OUTCOME_DENIED),
        repeat("tool_reconciled"),
        acknowledge("Interrupt", pb.InterruptRequest(**TURN)),
        acknowledge("Cancel", pb.CancelRequest(**TURN)),
        acknowledge("Resume", pb.ResumeRequest(**TURN)),
        add(turn_hold={"status": ev.TURN_STATUS_INTERRUPTED}),
        add(turn_resume={"renews_step_limit": True}),
        change("turn_end", status=ev.TURN_STATUS_CANCELLED),
    ],
    "inputs_reach_the_model": [
        drop("user_message", 1),
        repeat("user_message"),
        change("assistant_message", text="[r2]Heard <t>"),
    ],
    "logs_have_no_gap": [drop("tool_lost"), drop("turn_end"), lambda r: r.logs["s"].reverse()],
    "turns_keep_their_order": [
        repeat("turn_end"),
        repeat("turn_start"),
        lambda r: setattr(event(r, "turn_start"), "turn_id", "u"),
    ],
    "runs_do_not_overlap": [drop("run_end"), change("run_start", 1, epoch=1)],
    "only_the_lease_holder_writes": [
        change("assistant_message", text="[r1]Heard <t> <t.steer>"),
        repeat("assistant_chunk"),
        lambda r: r.offers.pop(("r2", "c")),
        lambda r: r.offers.update({("r2", "c"): 1}),
    ],
    "calls_have_one_result": [drop("tool_result"), repeat("tool_result"), drop("tool_call")],
    "no_session_is_stuck": [drop("turn_end"), lambda r: setattr(r.sessions["s"], "pending_actions", 1)],
    "nothing_else_went_wrong": [
        lambda r: r.incidents.append("Submit gave INTERNAL"),
        add(turn_hold={"status": ev.TURN_STATUS_FAILED, "failure": {"kind": ev.FAILURE_KIND_INTERNAL}}),
    ],
    "no_effect_is_doubled": [
        happen(2),
        both(happen(), refuse("Reconcile")),
        both(happen(call_id="other"), drop("tool_reconciled")),
    ],
    "effects_were_allowed": [
        happen(tool="charge", label="other", call_id="other"),
        lambda r: setattr(command(r, "Respond").request, "approved", False),
        drop("approval_asked"),
    ],
    "results_tell_the_truth": [
        lambda r: r.effects.clear(),
        both(change("tool_result", status=ev.RESULT_STATUS_NOT_STARTED), drop("tool_reconciled")),
    ],
    "viewers_saw_the_log": [
        lambda r: r.viewed["s"].pop(3),
        lambda r: r.viewed["s"].pop(),
        lambda r: r.viewed["s"].append(r.viewed["s"][-1]),
        lambda r: r.viewed["s"].reverse(),
        change("assistant_chunk", text="[r1]Rewritten."),
    ],
    "stream_holds_the_log": [
        lambda r: r.streamed.pop(),
        lambda r: r.streamed[0][1].events.reverse(),
        lambda r: r.streamed.append(("pilothouse.events.other", r.streamed[0][1])),
        change("assistant_chunk", text="[r1]Rewritten."),
    ],
}
DOCTORED_FAMILIES = {
    "sessions_match_receipts": [drop("child_start")],
    "commands_take_effect_once": [refuse("Respond"), repeat("inbox_spliced", 1), drop("inbox_spliced", 1)],
    "no_effect_is_doubled": [happen()],
    "tenants_see_only_their_own": [lambda r: r.listed_for["a"].add("south")],
    "work_carries_its_tenant": [happen(tenant="south")],
    "work_carries_its_user": [happen(user="customer-1")],
    "calls_have_one_child": [
        repeat("child_start"),
        drop("child_start"),
        drop("tool_dispatch"),
        drop("parent_linked"),
        change("child_start", 1, input={"text": "<a>"}),
        change("parent_linked", call_id="cb"),
    ],
    "children_are_reported_once": [
        drop("child_end"),
        repeat("child_end"),
        repeat("child_report"),
        change("tool_result", text="Something else."),
        change("tool_result", 1, status=ev.RESULT_STATUS_OK),
        change("turn_end", 1, status=ev.TURN_STATUS_CANCELLED),
    ],
    "no_orphan_runs": [
        drop("turn_end", 2),
        change("turn_end", 2, source=ev.STOP_SOURCE_USER),
        drop("child_end", 1),
        repeat("run_start", 2),
    ],
    "requests_are_valid": [lambda r: r.invalid_requests.append("message 3 answers no call")],
    "requests_come_from_the_log": [
        lambda r: r.requests.update(["second"]),
        lambda r: r.rebuilt.pop("first"),
        lambda r: r.requests.pop("first"),
    ],
    "summaries_move_forward": [
        drop("compaction_start"),
        repeat("compaction_end"),
        both(change("compaction_start", through_seq=4), change("compaction_end", through_seq=4)),
        change("compaction_end", tokens_after=9),
    ],
}
DOCTORED_TRIALS = {
    "tenants_see_only_their_own": [
        lambda r: r.listed_for["s"].add("south"),
        lambda r: r.visits.append(Visit("south", "ReadEvents", "s", "OK")),
        # This too would show that the session exists.
        lambda r: r.visits.append(Visit("south", "Cancel", "s", "FAILED_PRECONDITION")),
    ],
    "work_carries_its_tenant": [lambda r: setattr(r.streamed[0][1], "tenant", "south")],
    "sessions_match_receipts": [
        lambda r: setattr(command(r, "CreateSession").receipts[0], "session_id", "c")
    ],
    "only_the_crashing_turn_fails": [
        fail(ev.FAILURE_KIND_CRASH_LOOP),
        drop("turn_hold"),
        change("turn_hold", failure={"message": "the turn crashed 3 times"}),
        lambda r: r.crashes.update(call7=7),
    ],
    "bad_schemas_harm_only_their_turn": [
        drop("turn_hold", 1),
        fail(ev.FAILURE_KIND_INVALID_ANSWER),
        lambda r: r.slowest_health.update({"session-2": 45}),
    ],
    "nothing_leaks_through_the_pooler": [lambda r: r.pooler_leaks.add("the setting statement_timeout")],
    "outages_are_waited_out": [fail(ev.FAILURE_KIND_RATE_LIMIT), delay("run_end", 219)],
    "few_probes_arrive": [probe(range(111_000, 220_000, 4000)), probe([100_500] * 12)],
    "turns_return_after_an_outage": [
        delay("assistant_chunk", 281),
        both(drop("assistant_chunk"), drop("turn_end")),
    ],
}
DOCTORED_FLOWS = {
    "workflows_get_the_logged_results": [
        change("tool_result", 1, status=ev.RESULT_STATUS_OK),
        change("tool_call", 1, await_number=4),
    ],
    "timers_never_end_early": [delay("tool_result", 1)],
    "commands_take_effect_once": [refuse("Respond"), drop("tool_result", 2)],
}


def fire_again(session_id, **trigger):
    def doctor(records):
        log = records.logs[session_id]
        log.append(copy.deepcopy(next(each for each in log if each.HasField("inbox_spliced"))))
        log[-1].inbox_spliced.accepted.trigger.MergeFrom(ev.Trigger(**trigger))

    return doctor


def move(session_id, index, seconds):
    return lambda records: records.logs[session_id][index].time.FromSeconds(seconds)


def with_default_policies(records):
    records.schedules["n"].fires_all = False


def cancel_the_timer_that_ran(records):
    command(records, "CancelTimer").request.timer_id = "soon"


DOCTORED_TIMES = {
    "timers_are_set_once": [drop("timer_set"), repeat("timer_set")],
    "timers_fire_once_unless_cancelled": [
        fire_again("s"),
        fire_again("s", timer_id="nobodys"),
        drop("inbox_spliced"),
        drop("turn_start"),
        refuse("CancelTimer"),
    ],
    "cancelled_timers_never_run": [fire_again("s", timer_id="far"), cancel_the_timer_that_ran],
    "nothing_fires_early": [move("s", 3, 4), move("s", 0, 2), move("b", 0, 19)],
    "schedules_fire_once_for_each_due_time": [
        fire_again("a"),
        both(with_default_policies, fire_again("a")),
        fire_again("c"),
        fire_again("a", due_time={"seconds": 11}),
        fire_again("a", schedule="nobodys"),
        lambda records: records.logs.pop("b"),
        lambda records: records.logs.pop("c"),
        lambda records: [records.logs.pop(name) for name in "abc"],
    ],
    "schedules_do_not_overlap_by_default": [both(with_default_policies, move("a", -1, 21))],
}


@pytest.mark.parametrize(
    ("rule", "doctor"), [(rule, one) for rule, all_ in DOCTORED_TIMES.items() for one in all_]
)
def test_a_doctored_timer_or_schedule_breaks_its_rule(timed, rule, doctor):
    doctor(timed)

    assert rule in {violation.rule for violation in check(timed)}


def test_a_schedule_with_the_default_policies_may_skip_a_due_time(timed):
    with_default_policies(timed)
    timed.schedules["n"].until_ms = 45_000

    assert check(timed) == []


def test_a_sound_record_breaks_no_rule(records, family, trials, flow, timed):
    assert check(records) == check(family) == check(trials) == check(flow) == check(timed) == []


def test_every_rule_has_a_doctored_record():
    assert {*DOCTORED, *DOCTORED_FAMILIES, *DOCTORED_TRIALS, *DOCTORED_FLOWS, *DOCTORED_TIMES} == {
        rule.__name__ for rule in RULES
    }


@pytest.mark.parametrize(("rule", "doctor"), [(rule, one) for rule, all_ in DOCTORED.items() for one in all_])
def test_a_doctored_record_breaks_its_rule(records, rule, doctor):
    doctor(records)

    assert rule in {violation.rule for violation in check(records)}


@pytest.mark.parametrize(
    ("rule", "doctor"), [(rule, one) for rule, all_ in DOCTORED_FAMILIES.items() for one in all_]
)
def test_a_doctored_family_breaks_its_rule(family, rule, doctor):
    doctor(family)

    assert rule in {violation.rule for violation in check(family)}


@pytest.mark.parametrize(
    ("rule", "doctor"), [(rule, one) for rule, all_ in DOCTORED_TRIALS.items() for one in all_]
)
def test_a_doctored_trial_breaks_its_rule(trials, rule, doctor):
    doctor(trials)

    assert rule in {violation.rule for violation in check(trials)}


@pytest.mark.parametrize(
    ("rule", "doctor"), [(rule, one) for rule, all_ in DOCTORED_FLOWS.items() for one in all_]
)
def test_a_doctored_workflow_breaks_its_rule(flow, rule, doctor):
    doctor(flow)

    assert rule in {violation.rule for violation in check(flow)}


def test_coverage_asks_more_of_a_run_for_each_fault_that_it_has(trials):
    figures = coverage.measure(trials)

    def lacking(*features):
        return set(coverage.shortfalls(figures, turns=1, faults=0, features=features))

    assert not [name for name in lacking() if "tenant" in name]
    assert lacking(*coverage.REQUIRED_WITH) - lacking() == {
        "bystanders_of_crashes",
        "schemas_refused",
        "turns_beside_bad_schemas",
        "outage_429s",
        "workers_killed_in_a_call",
        "workers_paused_in_a_call",
        "offers_left_in_paused_workers",
        "pooler_checks",
        *coverage.REQUIRED_WITH["many-faults"],
    }
    assert (figures["outage_probes"], figures["slowest_return_ms"]) == (11, 11_000)


def test_coverage_names_what_a_family_did_not_do(family):
    lacking = coverage.shortfalls(coverage.measure(family), turns=1, faults=0)

    assert [name for name in lacking if "children" in name or "compactions" in name] == [
        "children_nested",
        "compactions_for_overflow",
    ]


def test_a_repeat_that_a_person_asked_for_is_counted_and_allowed(records):
    happen()(records)

    assert check(records) == []
    assert coverage.measure(records)["effects_repeated"] == 1


def test_a_command_that_went_unanswered_may_be_in_the_log_or_not(records):
    refuse("Steer")(records)
    command(records, "Steer").unanswered = 1
    records.commands.append(Command("Cancel", pb.CancelRequest(**TURN), unanswered=1))

    assert check(records) == []


def test_coverage_counts_a_trapped_worker_only_if_its_call_was_lost(records):
    records.trapped["SIGKILL", "ship-after-effect"] = {"c", "unharmed"}

    figures = coverage.measure(records)

    assert (figures["workers_killed_in_a_call"], figures["workers_paused_in_a_call"]) == (1, 0)


def test_coverage_counts_only_the_stale_writes_of_a_lapsed_run(records):
    records.fenced = {FencedWrite("s", 1, "c"), FencedWrite("s", 2, "4")}

    figures = coverage.measure(records)

    assert [figures[name] for name in ("takeovers", "stale_writes_refused", "unknown_outcomes")] == [1, 1, 1]


def test_a_run_that_exercised_nothing_breaks_no_rule_and_falls_short():
    assert check(Records()) == []
    lacking = coverage.shortfalls(coverage.measure(Records()), turns=1, faults=1)
    assert lacking == [*coverage.REQUIRED, "turns", "faults"]
