"""What clients were told and shown, against the logs as they ended."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from chaos.checker.queries import (
    logged,
    may_have_counted,
    parents,
    place,
    scheduled_sessions,
    sent,
    timers_set,
)
from chaos.records import YES, Command, Records
from pilothouse.v1 import events_pb2 as ev

_INPUTS = {"Submit": ev.INPUT_KIND_REQUEST, "Steer": ev.INPUT_KIND_STEER, "Inject": ev.INPUT_KIND_INJECT}
_ANSWERS = {True: ev.APPROVAL_OUTCOME_ALLOWED, False: ev.APPROVAL_OUTCOME_DENIED}
# Pilothouse itself asks for an answer that fits its schema, and says what became of a parked call.
_OWN_INPUTS = ("AnswerCheck", "Approvals")
# A command as both its request and its event tell it: the session, the method and what it said.
_Mark = tuple[object, ...]


# Receipts.


def one_answer_per_key(records: Records) -> Iterator[str]:
    for command in records.commands:
        if any(receipt != command.receipts[0] for receipt in command.receipts):
            yield f"{command.method} {command.request.idempotency_key} was answered in two ways"


def sessions_match_receipts(records: Records) -> Iterator[str]:
    created = Counter(c.receipts[0].session_id for c in sent(records, "CreateSession") if c.receipts)
    stored = Counter(_attended(records))
    for session_id in created - stored:
        yield f"{session_id} was acknowledged and is missing"
    for session_id in stored - created:
        yield f"{session_id} is in no receipt"


def inputs_are_where_receipts_say(records: Records) -> Iterator[str]:
    events = {(event.session_id, event.seq): event for event in logged(records, "inbox_spliced")}
    for command in sent(records, *_INPUTS):
        request = command.request
        for receipt in command.receipts[:1]:
            if getattr(receipt, "timer_id", ""):
                continue
            event = events.get((request.session_id, receipt.input_seq), ev.Event())
            turn_id = getattr(receipt, "turn_id", getattr(request, "turn_id", event.turn_id))
            if (event.inbox_spliced.accepted.text, event.turn_id) != (request.text, turn_id):
                yield f"{request.session_id} seq {receipt.input_seq} is not the acknowledged {request.text!r}"


def commands_take_effect_once(records: Records) -> Iterator[str]:
    """Once if acknowledged, never if refused outright, and at most once if an attempt went unanswered."""
    # Timers have rules of their own.
    of_timers = {c.request.idempotency_key for c in (*timers_set(records), *sent(records, "CancelTimer"))}
    commands = [
        command
        for command in records.commands
        if command.method != "CreateSession" and command.request.idempotency_key not in of_timers
    ]
    least = Counter(_mark_of_command(command) for command in commands if command.receipts)
    most = Counter(_mark_of_command(command) for command in commands if may_have_counted(command))
    roots = {
        event.session_id: event.parent_linked.root_session_id for event in logged(records, "parent_linked")
    }
    found = Counter(
        mark
        for session_id, log in records.logs.items()
        for event in log
        # What is asked in a child is answered on its root.
        if (mark := _mark_of_event(event, roots.get(session_id, session_id)))
        and not (event.inbox_spliced.accepted.HasField("trigger") or event.turn_end.reason in of_timers)
    )
    tasks = Counter(
        (roots.get(e.session_id, e.session_id), ev.INPUT_KIND_REQUEST, e.child_start.input.text)
        for e in logged(records, "child_start")
    )
    least.update(tasks)
    most.update(tasks)
    for mark in least - found:
        yield f"{mark} was acknowledged {least[mark]} times and logged {found[mark]} times"
    for mark in found - most:
        yield f"{mark} was logged {found[mark]} times and asked for {most[mark]} times"


def inputs_reach_the_model(records: Records) -> Iterator[str]:
    """The model ends each answer with the inputs that it was sent since the turn's request."""
    for log in records.logs.values():
        taken = Counter(event.user_message.input_seq for event in log)
        taken.update(seq for event in log for seq in event.inbox_spliced.discarded_seqs)
        endings = {event.turn_id: event.turn_end.status for event in log if event.HasField("turn_end")}
        answers = defaultdict(
            str, {e.turn_id: e.assistant_message.text for e in log if e.assistant_message.text}
        )
        for event in log:
            accepted = event.inbox_spliced.accepted
            owed = accepted.kind in (ev.INPUT_KIND_REQUEST, ev.INPUT_KIND_STEER) and event.turn_id in endings
            if accepted.kind and not int(owed) <= taken[event.seq] <= 1:
                yield f"{place(event)} was applied or discarded {taken[event.seq]} times"
            elif (
                owed
                and not accepted.HasField("approval")
                and endings[event.turn_id] == ev.TURN_STATUS_COMPLETED
            ):
                heard = answers[event.turn_id].count(accepted.text.rpartition(" ")[2])
                if heard != 1:
                    yield f"{place(event)} reached the model's last request {heard} times"


def _mark_of_command(command: Command) -> _Mark:
    request, method = command.request, command.method
    said: _Mark
    if method in _INPUTS:
        return request.session_id, _INPUTS[method], request.text
    if method == "Respond" and request.result:
        said = (request.result,)
    elif method == "Respond":
        said = request.request_id, request.reason, _ANSWERS[request.approved]
    elif method == "Reconcile":
        said = request.request_id, request.reason, request.run_again
    elif method == "Resume":
        said = (request.turn_id,)
    else:
        said = request.turn_id, request.reason
    return request.session_id, method, *said


def _mark_of_event(event: ev.Event, session_id: str) -> _Mark | None:
    decided, reconciled = event.approval_decided, event.tool_reconciled
    if event.inbox_spliced.HasField("accepted") and event.inbox_spliced.accepted.plugin not in _OWN_INPUTS:
        return session_id, event.inbox_spliced.accepted.kind, event.inbox_spliced.accepted.text
    if decided.outcome in _ANSWERS.values():
        return session_id, "Respond", decided.request_id, decided.reason, decided.outcome
    if event.tool_result.text.startswith(YES):
        return session_id, "Respond", event.tool_result.text
    if event.HasField("tool_reconciled"):
        return session_id, "Reconcile", reconciled.request_id, reconciled.reason, reconciled.run_again
    if ev.STOP_SOURCE_PARENT in (event.turn_hold.source, event.turn_end.source):
        return None
    if event.turn_resume.renews_step_limit:
        return session_id, "Resume", event.turn_id
    if event.turn_hold.status == ev.TURN_STATUS_INTERRUPTED:
        return session_id, "Interrupt", event.turn_id, event.turn_hold.reason
    if event.turn_end.status == ev.TURN_STATUS_CANCELLED:
        return session_id, "Cancel", event.turn_id, event.turn_end.reason
    return None


# Viewers and the stream.


def viewers_saw_the_log(records: Records) -> Iterator[str]:
    """Each event once, in order and unchanged."""
    for session_id in _attended(records) | records.viewed.keys():
        pairs = itertools.zip_longest(records.viewed.get(session_id, []), records.logs.get(session_id, []))
        if wrong := next((n for n, (seen, stored) in enumerate(pairs, 1) if seen != stored), None):
            yield f"{session_id}: the viewer's event number {wrong} is not the log's"


def stream_holds_the_log(records: Records) -> Iterator[str]:
    """Each event at least once and unchanged, on its session's subject, in batches with no gap."""
    stored = {(f"pilothouse.events.{e.session_id}", e.seq): e for log in records.logs.values() for e in log}
    missing = dict(stored)
    for subject, batch in records.streamed:
        if any(later.seq != earlier.seq + 1 for earlier, later in itertools.pairwise(batch.events)):
            yield f"{subject} has a batch whose events are not consecutive"
        for event in batch.events:
            missing.pop((subject, event.seq), None)
            if event != stored.get((subject, event.seq)):
                yield f"{subject} has a seq {event.seq} that is not the log's"
    for event in missing.values():
        yield f"{place(event)} never reached the stream"


# What each tenant could see and do, against who created each session.


def tenants_see_only_their_own(records: Records) -> Iterator[str]:
    """Another tenant's session is in no listing, and is answered as one that does not exist."""
    owners = _owners(records)
    for session_id, tenants in records.listed_for.items():
        for tenant in tenants - {owners.get(session_id)}:
            yield f"{session_id} was listed for {tenant}, whose it is not"
    for visit in records.visits:
        if visit.code != "NOT_FOUND":
            caller = f"{visit.user} of {visit.tenant}" if visit.user else visit.tenant
            yield f"{visit.method} by {caller} on another's {visit.session_id} gave {visit.code}"


def work_carries_its_tenant(records: Records) -> Iterator[str]:
    """Tools and the stream's consumers keep tenants apart by the name that they are given."""
    owners = _owners(records)
    of_calls = {e.tool_call.call_id: owners.get(e.session_id) for e in logged(records, "tool_call")}
    for effect in records.effects:
        if effect.tenant != of_calls.get(effect.call_id, effect.tenant):
            yield f"{effect.tool} {effect.label} ran for {effect.tenant}, whose call it is not"
    for session_id, tenant in {(subject.rpartition(".")[2], b.tenant) for subject, b in records.streamed}:
        if tenant != owners.get(session_id):
            yield f"the stream gives {session_id} to {tenant!r}, whose it is not"


def work_carries_its_user(records: Records) -> Iterator[str]:
    """A tool is told the user that its session, or that session's root, was created for."""
    users = {c.receipts[0].session_id: c.request.user for c in sent(records, "CreateSession") if c.receipts}
    users |= {
        e.session_id: users.get(e.parent_linked.root_session_id) for e in logged(records, "parent_linked")
    }
    of_calls = {e.tool_call.call_id: users.get(e.session_id) for e in logged(records, "tool_call")}
    for effect in records.effects:
        if effect.user != of_calls.get(effect.call_id, effect.user):
            yield f"{effect.tool} {effect.label} ran for the user {effect.user!r}, whose call it is not"


def _attended(records: Records) -> set[str]:
    """The sessions that a client created and watched, unlike children and those of schedules."""
    return records.logs.keys() - parents(records).keys() - scheduled_sessions(records).keys()


def _owners(records: Records) -> dict[str, str]:
    """A child is its root's."""
    owners = {c.receipts[0].session_id: c.tenant for c in sent(records, "CreateSession") if c.receipts}
    owners |= scheduled_sessions(records)
    links = logged(records, "parent_linked")
    return owners | {e.session_id: owners.get(e.parent_linked.root_session_id, "") for e in links}
