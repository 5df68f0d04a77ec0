"""The reports of replays. A replay has no row of its own, so nothing of it outlives its sessions."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from pilothouse._log.events import detached
from pilothouse._server.database import transaction
from pilothouse.v1 import replays_pb2 as pb
from pilothouse_session.store import reads
from pilothouse_session.store.tables import REPLAY_SUMS, replay_comparisons, sessions

_column = replay_comparisons.c
_COUNTS = {
    "changed": pb.REPLAY_VERDICT_CHANGED,
    "errors": pb.REPLAY_VERDICT_ERROR,
    "similar": pb.REPLAY_VERDICT_SIMILAR,
    "same": pb.REPLAY_VERDICT_SAME,
    "skipped": pb.REPLAY_VERDICT_SKIPPED,
}
_MOST_COUNTED = 2**63


def save(connection: sa.Connection, tenant: str, request: pb.SaveComparisonsRequest, now_ms: int) -> int:
    """Returns how many of the comparisons have all their sessions still, and so were stored."""
    quoted = [{each.session_id, *each.child_session_ids} for each in request.comparisons]
    insert = postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert
    with transaction(connection):
        present: set[str] = set()
        # The lock makes a deletion wait, and then find these rows.
        for ids in reads.in_groups(sorted(set().union(*quoted))):
            query = sa.select(sessions.c.id).where(sessions.c.id.in_(ids), sessions.c.tenant == tenant)
            present.update(
                connection.scalars(query.order_by(sessions.c.id).with_for_update(read=True, key_share=True))
            )
        shared = {"replay_id": request.replay_id, "name": request.name, "sessions": request.sessions}
        rows = [
            _row(each) | shared | {"tenant": tenant, "stored_ms": now_ms}
            for each, ids in zip(request.comparisons, quoted, strict=True)
            if ids <= present
        ]
        if rows:
            connection.execute(insert(replay_comparisons).on_conflict_do_nothing(), rows)
    return len(rows)


def _row(comparison: pb.SessionComparison) -> dict[str, object]:
    summary = detached(comparison)
    del summary.turns[:], summary.child_session_ids[:]
    turns = pb.SessionComparison(turns=comparison.turns, child_session_ids=comparison.child_session_ids)
    return {
        "session_id": comparison.session_id,
        "verdict": comparison.verdict,
        "summary": summary.SerializeToString(),
        "turns": turns.SerializeToString(),
        **{
            name: float(getattr(getattr(comparison, f"{side}_spent"), measure))
            for name, (side, measure) in REPLAY_SUMS.items()
        },
    }


def newest(connection: sa.Connection, tenant: str, before_id: str, limit: int) -> list[pb.Replay]:
    ids = sa.select(_column.replay_id).distinct().where(_column.tenant == tenant)
    if before_id:
        ids = ids.where(_column.replay_id < before_id)
    return totals(
        connection, tenant, connection.scalars(ids.order_by(_column.replay_id.desc()).limit(limit)).all()
    )


def totals(connection: sa.Connection, tenant: str, replay_ids: Sequence[str]) -> list[pb.Replay]:
    query = (
        sa.select(
            _column.replay_id,
            sa.func.min(_column.name).label("name"),
            sa.func.max(_column.sessions).label("sessions"),
            sa.func.min(_column.stored_ms).label("stored_ms"),
            *(sa.func.count().filter(_column.verdict == each).label(name) for name, each in _COUNTS.items()),
            *(sa.func.sum(_column[name]).label(name) for name in REPLAY_SUMS),
        )
        .where(_column.tenant == tenant, _column.replay_id.in_(replay_ids))
        .group_by(_column.replay_id)
        .order_by(_column.replay_id.desc())
    )
    replays = []
    for row in connection.execute(query).mappings():
        replay = pb.Replay(**{name: row[name] for name in ("replay_id", "name", "sessions", *_COUNTS)})
        replay.create_time.FromMilliseconds(row["stored_ms"])
        for name, (side, measure) in REPLAY_SUMS.items():
            total = row[name] if measure == "cost" else min(int(row[name]), _MOST_COUNTED)
            setattr(getattr(replay, f"{side}_spent"), measure, total)
        replays.append(replay)
    return replays


def summaries(
    connection: sa.Connection,
    tenant: str,
    request: pb.ListComparisonsRequest,
    after: tuple[int, str],
    limit: int,
) -> list[pb.SessionComparison]:
    order = (_column.verdict, _column.session_id)
    query = sa.select(_column.summary).filter_by(tenant=tenant, replay_id=request.replay_id)
    if request.verdict:
        query = query.filter_by(verdict=request.verdict)
    query = query.where(sa.tuple_(*order) > after).order_by(*order).limit(limit)
    return [pb.SessionComparison.FromString(summary) for summary in connection.scalars(query)]


def comparison(
    connection: sa.Connection, tenant: str, replay_id: str, session_id: str
) -> pb.SessionComparison | None:
    query = sa.select(_column.summary, _column.turns)
    row = connection.execute(
        query.filter_by(tenant=tenant, replay_id=replay_id, session_id=session_id)
    ).first()
    # Serialized messages, joined, parse as their merge.
    return pb.SessionComparison.FromString(row.summary + row.turns) if row else None


def delete(connection: sa.Connection, tenant: str, replay_id: str) -> None:
    connection.execute(replay_comparisons.delete().filter_by(tenant=tenant, replay_id=replay_id))


def forget(connection: sa.Connection, session_ids: Collection[str]) -> None:
    """Before these sessions go. A child is quoted in the comparisons of its ancestors."""
    while session_ids:
        connection.execute(replay_comparisons.delete().where(_column.session_id.in_(session_ids)))
        parents = sa.select(sessions.c.parent).where(sessions.c.id.in_(session_ids))
        session_ids = set(filter(None, connection.scalars(parents)))
