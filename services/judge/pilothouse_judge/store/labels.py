"""Questions and their labels.

Each source keeps its latest label for a state, and that of the most trusted source is the one that counts.
"""

import json
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from pilothouse._common.clock import now_ms
from pilothouse._server.database import transaction
from pilothouse_judge.questions import (
    PEOPLE,
    READER,
    UPSTREAM,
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

_OF_PEOPLE = ("file", "feedback")
# The most trusted first. Release 0.1.0 also stored approvals, which are no labels and are never read.
SOURCES = (*_OF_PEOPLE, UPSTREAM, READER)


def sources_with(teacher: str) -> tuple[str, ...]:
    """What a head learns from. The reader's answers teach only the heads that stand in for the reader."""
    return (*_OF_PEOPLE, READER if teacher == READER else UPSTREAM)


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
            "time_ms": None if source in _OF_PEOPLE else now_ms(),
        }
        for state, example in latest.items()
    ]
    insert = upsert(connection, labels)
    keep_latest = insert.on_conflict_do_update(
        index_elements=list(labels.primary_key),
        set_={name: insert.excluded[name] for name in ("label", "session_id", "time_ms")},
    )
    with transaction(connection):
        if erased_among(connection, tenant, [session_id] if session_id else []):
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
    """Without the reader's answers."""
    states = sa.func.count(labels.c.state_digest.distinct())
    return connection.execute(
        sa.select(states).where(
            labels.c.tenant == tenant, labels.c.key == key, labels.c.source.in_(sources_with(PEOPLE))
        )
    ).scalar_one()


def examples(
    connection: sa.Connection,
    tenant: str,
    key: str,
    shipped: Sequence[Example],
    as_of: int | None = None,
    teacher: str = PEOPLE,
) -> list[Example]:
    """One for each state, in an order that depends only on the states. Stored labels override `shipped`.

    `as_of` leaves out those that came after that version was taught.
    """
    found = {state_digest(example.state): example for example in shipped}
    query = (
        sa.select(labels).filter_by(tenant=tenant, key=key).where(labels.c.source.in_(sources_with(teacher)))
    )
    rows = connection.execute(query if as_of is None else query.where(labels.c.first_head <= as_of))
    for row in sorted(rows, key=lambda row: -SOURCES.index(row.source)):
        whose = PEOPLE if row.source in _OF_PEOPLE else row.source
        found[row.state_digest] = Example(json.loads(row.state), row.label.decode(), whose)
    return [found[state] for state in sorted(found)]


def of_people(
    connection: sa.Connection, tenant: str, keys: Collection[str], state: Content
) -> dict[str, str]:
    """Their label of the state, for each of these questions that has one."""
    query = sa.select(*labels.c["key", "source", "label"]).filter_by(
        tenant=tenant, state_digest=state_digest(state)
    )
    rows = connection.execute(query.where(labels.c.key.in_(keys), labels.c.source.in_(_OF_PEOPLE)))
    return {row.key: row.label.decode() for row in sorted(rows, key=lambda row: -SOURCES.index(row.source))}


def state_digest(state: Content) -> str:
    return digest(json.dumps(state, sort_keys=True))
