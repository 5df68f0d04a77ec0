"""What must hold after every integration test. It reads the database itself, not through a service."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import nats
import sqlalchemy as sa

from pilothouse._log.events import seq_before
from pilothouse._log.requests import model_requests
from pilothouse._log.transcript import transcript
from pilothouse.v1.events_pb2 import EventBatch
from pilothouse_runner.providers import request_body
from pilothouse_session.core.fold import apply
from pilothouse_session.store.tables import batch_in
from pilothouse_session.v1.state_pb2 import State


def query(database, statement):
    """`database` is a PostgreSQL URL, or the path of a SQLite file."""
    if isinstance(database, Path):
        url = sa.URL.create("sqlite", database=str(database))
    else:
        url = sa.make_url(database).set(drivername="postgresql+psycopg")
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.exec_driver_sql(statement).all()


def stored_logs(database):
    """By session id. Checks on the way that each stored state is the fold of its log."""
    logs = defaultdict(list)
    # One statement, so that it reads one moment.
    rows = query(
        database,
        "SELECT id, 0 AS last_seq, state FROM sessions"
        " UNION ALL SELECT session_id, last_seq, events FROM commits ORDER BY 1, 2",
    )
    for session_id, last_seq, data in rows:
        if last_seq:
            logs[session_id] += EventBatch.FromString(batch_in(data)).events
    for session_id, last_seq, data in rows:
        if not last_seq:
            assert_state_is_the_fold(State.FromString(data), logs[session_id])
    return dict(logs)


def assert_timers_are_indexed(database):
    """The table `timers` has a row for each timer in a state, and no other."""
    rows = query(
        database,
        "SELECT id, 0 AS seq, 0 AS due_ms, state FROM sessions"
        " UNION ALL SELECT session_id, seq, due_ms, timer FROM timers",
    )
    states = [State.FromString(data) for _, seq, _, data in rows if not seq]
    waiting = {(state.session_id, timer.seq, timer.due_ms) for state in states for timer in state.timers}
    assert {tuple(row[:3]) for row in rows if row[1]} == waiting


def assert_state_is_the_fold(stored, events):
    assert [*map(seq_before, events), stored.seq] == [0, *(event.seq for event in events)]
    folded = State(
        session_id=stored.session_id,
        tenant=stored.tenant,
        agent=stored.agent,
        name=stored.name,
        user=stored.user,
        metadata=stored.metadata,
        created_ms=stored.created_ms,
    )
    for event in events:
        apply(folded, event)
    stored.lease_until_ms = stored.appends = stored.updated_ms = stored.generation = 0
    stored.ClearField("agenda")
    stored.ClearField("attempt_usage")
    stored.parked = folded.parked = False
    for call in stored.calls:
        call.lease_until_ms = 0
        call.ClearField("suspect")
    stored.ClearField("suspect")
    assert folded == stored
    transcript(events)


def assert_requests_come_from_the_log(model, logs, *, every_answer_was_requested=True):
    """The model got no request that the log cannot rebuild, and each request that the log shows answered."""
    assert model.invalid == []
    received = Counter(_canonical(body) for body in model.requests)
    if not (received or every_answer_was_requested):
        return
    protocols = ["openai"]
    for path, protocol in (("/messages", "anthropic"), ("/responses", "openai-responses")):
        if any(target.partition("?")[0].endswith(path) for target in model.targets):
            protocols.append(protocol)
    allowed, answered = Counter(), Counter()
    for events in logs.values():
        for logged in own_requests(events):
            # The log does not say which protocol a model speaks.
            bodies = tuple(_canonical(request_body(logged.request, each)) for each in protocols)
            allowed.update(bodies)
            answered[bodies] += logged.answered
    assert not received - allowed, "the model got a request that the log does not account for"
    if every_answer_was_requested:
        unsent = [bodies for bodies, count in answered.items() if count > sum(received[b] for b in bodies)]
        assert not unsent, "the log shows an answer to a request that the model never got"


def own_requests(events):
    """Those before a session/copied were sent for the source."""
    copied_at = max((event.seq for event in events if event.HasField("session_copied")), default=0)
    return [logged for logged in model_requests(events) if logged.seq > copied_at]


def _canonical(body):
    return json.dumps(body, sort_keys=True)


async def relayed_events(nats_url, session_id, last_seq):
    """Reads a session's subject as a consumer would, ordering and deduplicating, until it has them all."""
    client = await nats.connect(nats_url)
    try:
        subscription = await client.jetstream().subscribe(
            f"pilothouse.events.{session_id}", ordered_consumer=True
        )
        events = {}
        while len(events) < last_seq:
            for event in EventBatch.FromString((await subscription.next_msg(timeout=30)).data).events:
                assert events.setdefault(event.seq, event) == event
        return [events[seq] for seq in sorted(events)]
    finally:
        await client.close()
