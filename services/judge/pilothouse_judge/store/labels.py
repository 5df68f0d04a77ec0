"""Questions and their labels.

Each source keeps its latest label for a state, and that of the most trusted source is the one that counts.
"""

import json
from collections.abc import Sequence

import sqlalchemy as sa

from pilothouse._server.database import transaction
from pilothouse_judge.questions import (
    Choice,
    Content,
    Example,
    Noul,
    Question,
    Score,
    digest,
    question_key,
    to_json,
)
from pilothouse_judge.store.tables import erased_among, heads, labels, questions, upsert

# The most trusted first.
SOURCES = ("file", "feedback", "upstream")
# Release 0.1.0 also stored approvals here. They are no labels: people approve calls that are not safe.
_IS_LABEL = labels.c.source.in_(SOURCES)


def add_question(connection: sa.Connection, tenant: str, question: Question) -> None:
    row = {
        "tenant": tenant,
        "key": question_key(question),
        "question": json.dumps(to_json(question)).encode(),
    }
    connection.execute(upsert(connection, questions).values(**row, served_before=[]).on_conflict_do_nothing())


def lock_question(connection: sa.Connection, tenant: str, key: str) -> None:
    """Until the transaction ends. SQLite's already excludes other writers."""
    connection.execute(sa.select(questions.c.key).filter_by(tenant=tenant, key=key).with_for_update())


def find_question(connection: sa.Connection, tenant: str, key: str) -> Question | None:
    stored = connection.scalar(sa.select(questions.c.question).filter_by(tenant=tenant, key=key))
    return None if stored is None else _parse(stored)


def question_keys(connection: sa.Connection, tenant: str) -> list[str]:
    return list(
        connection.scalars(sa.select(questions.c.key).filter_by(tenant=tenant).order_by(questions.c.key))
    )


def _parse(stored: bytes) -> Question:
    parts = json.loads(stored)
    instructions, criteria = parts.get("instructions"), parts.get("criteria", {})
    if parts["type"] == "noul":
        return Noul(instructions, criteria.get("true"), criteria.get("false"))
    return Choice(instructions, criteria) if parts["type"] == "choice" else Score(instructions, criteria)


def add(
    connection: sa.Connection,
    tenant: str,
    question: Question,
    examples: Sequence[Example],
    source: str,
    replace: bool,
    session_id: str | None,
) -> int:
    """All of them or none. `replace` drops the source's other labels. Returns how many states have one."""
    key = question_key(question)
    latest = {state_digest(example.state): example for example in examples}
    rows = [
        {
            "tenant": tenant,
            "key": key,
            "state_digest": state,
            "source": source,
            "session_id": session_id,
            "state": json.dumps(example.state).encode(),
            "label": example.label.encode(),
        }
        for state, example in latest.items()
    ]
    insert = upsert(connection, labels)
    keep_latest = insert.on_conflict_do_update(
        index_elements=list(labels.primary_key),
        set_={"label": insert.excluded.label, "session_id": insert.excluded.session_id},
    )
    with transaction(connection):
        if session_id and erased_among(connection, tenant, [session_id]):
            return count(connection, tenant, key)
        add_question(connection, tenant, question)
        lock_question(connection, tenant, key)
        if replace:
            connection.execute(labels.delete().filter_by(tenant=tenant, key=key, source=source))
        if rows:
            first_head = next_version(connection, tenant, key)
            connection.execute(keep_latest, [row | {"first_head": first_head} for row in rows])
    return count(connection, tenant, key)


def next_version(connection: sa.Connection, tenant: str, key: str) -> int:
    """Of the question's heads. Lock the question first."""
    latest = sa.select(sa.func.max(heads.c.version)).where(heads.c.tenant == tenant, heads.c.key == key)
    return int(connection.scalar(latest) or 0) + 1


def erasures(connection: sa.Connection, tenant: str, key: str) -> int:
    """Read it before the labels, to learn later whether any of them may have been erased."""
    return connection.scalar(sa.select(questions.c.erasures).filter_by(tenant=tenant, key=key)) or 0


def count(connection: sa.Connection, tenant: str, key: str) -> int:
    states = sa.func.count(labels.c.state_digest.distinct())
    return connection.execute(
        sa.select(states).where(labels.c.tenant == tenant, labels.c.key == key, _IS_LABEL)
    ).scalar_one()


def examples(
    connection: sa.Connection, tenant: str, key: str, shipped: Sequence[Example], as_of: int | None = None
) -> list[Example]:
    """One for each state, in an order that depends only on the states. Stored labels override `shipped`.

    `as_of` leaves out those that came after that version was taught.
    """
    found = {state_digest(example.state): example for example in shipped}
    query = sa.select(labels).where(labels.c.tenant == tenant, labels.c.key == key, _IS_LABEL)
    rows = connection.execute(query if as_of is None else query.where(labels.c.first_head <= as_of))
    for row in sorted(rows, key=lambda row: -SOURCES.index(row.source)):
        found[row.state_digest] = Example(json.loads(row.state), row.label.decode())
    return [found[state] for state in sorted(found)]


def state_digest(state: Content) -> str:
    return digest(json.dumps(state, sort_keys=True))
