"""Reads and writes versions, training sets, settled choices and marks, on a database thread."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from pilothouse._common.clock import now_ms
from pilothouse._server.database import transaction
from pilothouse.config._actions import NO_ACTION
from pilothouse.v1 import events_pb2 as ev
from pilothouse_judge.store.decisions import note_feedback
from pilothouse_judge.store.heads import version_name
from pilothouse_judge.store.tables import (
    agent_heads,
    agents,
    erased,
    erased_among,
    marks,
    settled,
    training_sets,
    upsert,
    versions,
)
from pilothouse_judge.tenancy import SHARED
from pilothouse_judge.versions.declaration import TrainingSet, text_digest
from pilothouse_judge.versions.traffic import TrafficSplit


@dataclass(frozen=True)
class VersionRecord:
    """A row of `tables.versions`, without its number."""

    declaration: str
    space: bytes
    engine: bytes
    training_key: str
    training_owner: str
    learned_from: int | None = None


@dataclass(frozen=True)
class VersionSummary:
    """A version and its training set, without their bulky parts."""

    number: int
    declaration: str
    engine: bytes
    training_key: str
    training_owner: str
    learned_from: int | None
    created_ms: int
    unmarked_key: str
    examples: int
    marks: int


def traffic(connection: sa.Connection, tenant: str, agent: str, *, lock: bool = False) -> TrafficSplit | None:
    query = sa.select(agents).filter_by(tenant=tenant, name=agent)
    row = connection.execute(query.with_for_update() if lock else query).first()
    if row is None:
        return None
    history = tuple({int(number): share for number, share in shares.items()} for shares in row.history)
    return TrafficSplit(row.declared, row.rollout, row.revision, history)


def agent_names(connection: sa.Connection, tenant: str, limit: int) -> list[str]:
    return list(
        connection.scalars(
            sa.select(agents.c.name).filter_by(tenant=tenant).order_by(agents.c.name).limit(limit)
        )
    )


def summaries(connection: sa.Connection, tenant: str, agent: str) -> list[VersionSummary]:
    """Oldest first."""
    of_version = versions.c[
        "number", "declaration", "engine", "lesson", "lesson_owner", "learned_from", "created_ms"
    ]
    rows = connection.execute(
        sa.select(*of_version, *training_sets.c["unmarked_key", "examples", "marks"])
        .join_from(
            versions,
            training_sets,
            (versions.c.lesson_owner == training_sets.c.tenant) & (versions.c.lesson == training_sets.c.key),
        )
        .where(versions.c.tenant == tenant, versions.c.agent == agent)
        .order_by(versions.c.number)
    )
    return [VersionSummary(*row) for row in rows]


def record_of(connection: sa.Connection, tenant: str, agent: str, number: int) -> VersionRecord | None:
    columns = versions.c["declaration", "space", "engine", "lesson", "lesson_owner", "learned_from"]
    query = sa.select(*columns).where(
        versions.c.tenant == tenant, versions.c.agent == agent, versions.c.number == number
    )
    row = connection.execute(query).first()
    return None if row is None else VersionRecord(*row)


def add_version(
    connection: sa.Connection,
    tenant: str,
    agent: str,
    record: VersionRecord,
    roll_out: Callable[[TrafficSplit, int], TrafficSplit],
) -> int:
    """Returns its number, which is an old one if the agent has it already."""
    same = [
        versions.c.tenant == tenant,
        versions.c.agent == agent,
        versions.c.declaration == record.declaration,
    ]
    declared = record.learned_from is None
    same.append(versions.c.learned_from.is_(None) if declared else versions.c.lesson == record.training_key)
    with transaction(connection):
        blank = upsert(connection, agents).values(
            tenant=tenant, name=agent, declared=0, rollout=1, revision=0, history=[]
        )
        connection.execute(blank.on_conflict_do_nothing())
        before = traffic(connection, tenant, agent, lock=True)
        assert before is not None, "it was just inserted"
        number: int | None = connection.scalar(sa.select(sa.func.min(versions.c.number)).where(*same))
        if number is None:
            latest = sa.select(sa.func.max(versions.c.number)).where(
                versions.c.tenant == tenant, versions.c.agent == agent
            )
            number = (connection.scalar(latest) or 0) + 1
            connection.execute(
                versions.insert().values(
                    tenant=tenant,
                    agent=agent,
                    number=number,
                    created_ms=now_ms(),
                    declaration=record.declaration,
                    space=record.space,
                    engine=record.engine,
                    lesson=record.training_key,
                    lesson_owner=record.training_owner,
                    learned_from=record.learned_from,
                )
            )
        _set_traffic(connection, tenant, agent, roll_out(before, number))
    return number


def change_traffic(
    connection: sa.Connection, tenant: str, agent: str, change: Callable[[TrafficSplit], TrafficSplit | None]
) -> bool:
    """False if `change` gave None."""
    with transaction(connection):
        before = traffic(connection, tenant, agent, lock=True)
        if after := before and change(before):
            _set_traffic(connection, tenant, agent, after)
    return after is not None


def _set_traffic(connection: sa.Connection, tenant: str, agent: str, new: TrafficSplit) -> None:
    connection.execute(agents.update().filter_by(tenant=tenant, name=agent).values(**vars(new)))


def has_training_set(connection: sa.Connection, tenant: str, key: str) -> bool:
    return connection.scalar(sa.select(training_sets.c.key).filter_by(tenant=tenant, key=key)) is not None


def training_owner(connection: sa.Connection, tenant: str, key: str) -> str | None:
    """The tenant if it has that training set, or else SHARED if all have it."""
    return next((owner for owner in (tenant, SHARED) if has_training_set(connection, owner, key)), None)


def add_training_set(
    connection: sa.Connection, tenant: str, training_set: TrainingSet, heads: Mapping[str, bytes]
) -> None:
    """With all its heads or not at all. Of two replicas that trained it, the first wins."""
    new = upsert(connection, training_sets).values(
        tenant=tenant,
        key=training_set.key,
        unmarked_key=training_set.with_marks({}).key,
        examples=len(training_set.examples),
        marks=len(training_set.marks),
        syllabus=training_set.for_storing().model_dump_json().encode(),
    )
    rows = [
        {"tenant": tenant, "lesson": training_set.key, "question_key": key, "data": data}
        for key, data in heads.items()
    ]
    with transaction(connection):
        if connection.scalar(new.on_conflict_do_nothing().returning(training_sets.c.key)) and rows:
            connection.execute(agent_heads.insert(), rows)


def training_set_of(connection: sa.Connection, tenant: str, key: str) -> TrainingSet:
    """As `TrainingSet.for_storing` gave it."""
    stored = connection.execute(
        sa.select(training_sets.c.syllabus).filter_by(tenant=tenant, key=key)
    ).scalar_one()
    return TrainingSet.model_validate_json(stored)


def training_of(
    connection: sa.Connection, tenant: str, key: str
) -> tuple[TrainingSet, dict[str, bytes]] | None:
    """The training set, and its heads by question key. None if it has been replaced."""
    rows = connection.execute(
        sa.select(agent_heads.c.question_key, agent_heads.c.data).filter_by(tenant=tenant, lesson=key)
    )
    found = {row.question_key: row.data for row in rows}
    try:
        return training_set_of(connection, tenant, key), found
    except sa.exc.NoResultFound:
        return None


@dataclass(frozen=True)
class OutdatedTraining:
    """A training set with a mark that has been erased, and one of the versions that it serves."""

    agent: str
    number: int
    key: str
    # Without the erased marks.
    remaining: TrainingSet


def outdated_training(connection: sa.Connection, tenant: str) -> OutdatedTraining | None:
    with_marks = (
        sa.select(versions.c.agent, sa.func.max(versions.c.number), versions.c.lesson)
        .join(
            training_sets,
            (versions.c.lesson_owner == training_sets.c.tenant) & (versions.c.lesson == training_sets.c.key),
        )
        .where(versions.c.tenant == tenant, training_sets.c.marks > 0)
        .group_by(versions.c.agent, versions.c.lesson)
    )
    for agent, number, key in connection.execute(with_marks).all():
        of_agent = sa.select(marks.c.digest, marks.c.text).filter_by(tenant=tenant, agent=agent)
        texts = {row.digest: row.text.decode() for row in connection.execute(of_agent)}
        taught = training_set_of(connection, tenant, key)
        if any(digest not in texts for digest, _ in taught.marks):
            remaining = {texts[digest]: label for digest, label in taught.marks if digest in texts}
            return OutdatedTraining(agent, number, key, taught.with_marks(remaining))
    return None


def replace_training(
    connection: sa.Connection, tenant: str, outdated: OutdatedTraining, owner: str
) -> list[int]:
    """`owner` has the remaining training set. Returns the versions that it now serves."""
    taught_from_it = {"tenant": tenant, "lesson": outdated.key, "lesson_owner": tenant}
    change = versions.update().filter_by(**taught_from_it, agent=outdated.agent).returning(versions.c.number)
    with transaction(connection):
        numbers = list(connection.scalars(change.values(lesson=outdated.remaining.key, lesson_owner=owner)))
        if not connection.scalar(
            sa.select(sa.func.count()).select_from(versions).filter_by(**taught_from_it)
        ):
            connection.execute(agent_heads.delete().filter_by(tenant=tenant, lesson=outdated.key))
            connection.execute(training_sets.delete().filter_by(tenant=tenant, key=outdated.key))
    return numbers


def settle(
    connection: sa.Connection,
    tenant: str,
    session_id: str | None,
    agent: str,
    number: int,
    choice: ev.ActionChoice,
) -> ev.ActionChoice:
    """Stores the choice unless this version has one for the same state. Returns the one that is stored."""
    new = upsert(connection, settled).values(
        tenant=tenant,
        session_id=session_id,
        agent=agent,
        version=number,
        state_hash=choice.state_hash,
        time_ms=now_ms(),
        choice=choice.SerializeToString(),
    )
    # So that it is kept as long as the latest decision that used it.
    first = new.on_conflict_do_update(
        index_elements=list(settled.primary_key), set_={"time_ms": new.excluded.time_ms}
    )
    # In the same statement, since every step of a decision agent waits for it.
    is_erased = sa.select(erased.c.time_ms).filter_by(tenant=tenant, session_id=session_id).exists()
    stored, came_late = connection.execute(first.returning(settled.c.choice, is_erased)).one()
    if came_late:
        connection.execute(settled.delete().filter_by(tenant=tenant, session_id=session_id))
    return ev.ActionChoice.FromString(stored)


def has_pick(choice: ev.ActionChoice) -> bool:
    return bool(choice.text and choice.picked)


def action_names(connection: sa.Connection, tenant: str, agent: str, version: str = "") -> list[str]:
    """The actions of that version, the declared one and those that serve, and `none`."""
    split = traffic(connection, tenant, agent)
    current = {split.declared, *split.shares} if split else set()
    actions: set[str] = set()
    for summary in summaries(connection, tenant, agent):
        wanted = summary.number in current or version_name(summary.number) == version
        if wanted and (stored := record_of(connection, tenant, agent, summary.number)):
            actions.update(json.loads(stored.space)["actions"])
    return [*sorted(actions), NO_ACTION]


def add_mark(
    connection: sa.Connection, tenant: str, session_id: str, decision: ev.JudgeDecision, label: str
) -> int:
    """Returns how many the agent has. A text keeps its latest."""
    text = decision.choice.text
    mark = {"text": text.encode(), "label": label, "time_ms": now_ms(), "session_id": session_id}
    new = upsert(connection, marks).values(
        tenant=tenant, agent=decision.agent, digest=text_digest(text), **mark
    )
    with transaction(connection):
        if not erased_among(connection, tenant, [session_id]):
            connection.execute(new.on_conflict_do_update(index_elements=list(marks.primary_key), set_=mark))
            note_feedback(connection, tenant, decision.decision_id, label)
    return count_marks(connection, tenant, decision.agent)


def count_marks(connection: sa.Connection, tenant: str, agent: str) -> int:
    return connection.execute(
        sa.select(sa.func.count()).where(marks.c.tenant == tenant, marks.c.agent == agent)
    ).scalar_one()


def newest_marks(connection: sa.Connection, tenant: str, agent: str, limit: int) -> dict[str, str]:
    """Labels by text."""
    query = sa.select(marks.c.text, marks.c.label).where(marks.c.tenant == tenant, marks.c.agent == agent)
    rows = connection.execute(query.order_by(marks.c.time_ms.desc(), marks.c.digest).limit(limit))
    return {row.text.decode(): row.label for row in rows}
