"""The tables as the latest migration leaves them, and how events are packed into `commits`."""

from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from pilothouse._common.zstd import zstd
from pilothouse._server.database import Id
from pilothouse.v1.events_pb2 import Event, EventBatch

Row = tuple[Any, ...]

metadata = sa.MetaData()

sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("name", Id),
    sa.Column("create_key", Id),
    # Grows with every write. A write names the version that it was decided on.
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("seq", sa.BigInteger, nullable=False),
    # When a lease or an approval runs out, and the turn's place in the queue for a runner.
    sa.Column("due_ms", sa.BigInteger),
    sa.Column("ready_ms", sa.BigInteger),
    sa.Column("state", sa.LargeBinary, nullable=False),
    # Since when it has waited, without a break, for a person or an application.
    sa.Column("waiting_ms", sa.BigInteger),
    sa.Column("tenant", Id, nullable=False),
    # An Activity, and the time of the last event, or of the creation, or of the start of a run under way.
    sa.Column("activity", sa.BigInteger, nullable=False),
    sa.Column("active_ms", sa.BigInteger, nullable=False),
    # The session whose call this one answers.
    sa.Column("parent", Id),
    # The models or the remote tool for which its turn queues, and its place in that queue.
    sa.Column("model_queue", Id),
    sa.Column("model_rank", sa.BigInteger),
    # For listings: its user if it has one, its agent, and the TurnStatus of its current or last turn.
    sa.Column("user_id", Id),
    sa.Column("agent", Id),
    sa.Column("status", sa.BigInteger),
)
_root = sessions.c.parent.is_(None)
_of_a_user = _root & sessions.c.user_id.is_not(None)
# The last two columns let a filter pass over a session without reading its row.
sa.Index(
    "sessions_recent",
    *sessions.c["tenant", "active_ms", "id", "status", "agent"],
    postgresql_where=_root,
    sqlite_where=_root,
)
sa.Index(
    "sessions_user",
    *sessions.c["tenant", "user_id", "active_ms", "id"],
    postgresql_where=_of_a_user,
    sqlite_where=_of_a_user,
)
sa.Index("sessions_activity", sessions.c.activity, sessions.c.active_ms)


def _index_where_set(name: str, column: str, columns: list[str], *, unique: bool = False) -> None:
    """Partial, so that an idle session is in no sweep's index."""
    present = sessions.c[column].is_not(None)
    indexed = (sessions.c[each] for each in columns)
    sa.Index(name, *indexed, unique=unique, postgresql_where=present, sqlite_where=present)


_index_where_set("sessions_name", "name", ["tenant", "name"], unique=True)
_index_where_set("sessions_create_key", "create_key", ["tenant", "create_key"], unique=True)
_index_where_set("sessions_due_ms", "due_ms", ["due_ms"])
_index_where_set("sessions_ready_ms", "ready_ms", ["tenant", "ready_ms"])
_index_where_set("sessions_waiting", "waiting_ms", ["tenant", "waiting_ms", "id"])
_index_where_set("sessions_parent", "parent", ["parent", "id"])
_index_where_set("sessions_model_queue", "model_queue", ["model_queue", "tenant", "model_rank"])

# One row holds the events that a session committed together, as an EventBatch in a Zstandard frame.
commits = sa.Table(
    "commits",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("last_seq", sa.BigInteger, primary_key=True),
    sa.Column("first_seq", sa.BigInteger, nullable=False),
    # Of the events before compression.
    sa.Column("size", sa.Integer, nullable=False),
    sa.Column("events", sa.LargeBinary, nullable=False),
)

# Derived from the commits, some time after them. core/index_rows.py says what the rows mean.
log_index = sa.Table(
    "log_index",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("key", Id, primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("value", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
    sqlite_with_rowid=False,
)

# One row for each key of a session's metadata: a digest of the tenant, the key and its value.
session_metadata = sa.Table(
    "session_metadata",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("digest", Id, primary_key=True),
    sa.Index("session_metadata_digest", "digest", "session_id"),
    sqlite_with_rowid=False,
)

# Commits whose text and usage are not indexed yet.
search_queue = sa.Table(
    "search_queue",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("seq", sa.BigInteger, primary_key=True),
    sa.Column("tenant", Id, nullable=False),
    sqlite_with_rowid=False,
)

# How far each log is indexed, and what its SearchFold saved there.
search_cursors = sa.Table(
    "search_cursors",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("seq", sa.BigInteger, nullable=False),
    sa.Column("fold", sa.Text, nullable=False),
    sqlite_with_rowid=False,
)

# Each piece of a Text, as its terms. The migration adds the full-text index, which the stores declare
# differently: a GIN index on PostgreSQL, and on SQLite an FTS5 table whose rowids are in `fts_row`.
FULL_TEXT_INDEX = "search_fts"
search_texts = sa.Table(
    "search_texts",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("seq", sa.BigInteger, primary_key=True),
    sa.Column("piece", sa.BigInteger, primary_key=True),
    sa.Column("last_seq", sa.BigInteger, nullable=False),
    sa.Column("internal", sa.BigInteger, nullable=False),
    sa.Column("fts_row", sa.BigInteger),
    sa.Column("terms", Id, nullable=False),
)
_in_fts5 = search_texts.c.fts_row.is_not(None)
sa.Index(
    "search_texts_fts_row",
    *search_texts.c["fts_row", "session_id"],
    postgresql_where=_in_fts5,
    sqlite_where=_in_fts5,
)

# store/usage.py says what the levels are. Sums are doubles, which no provider's absurd count can overflow.
USAGE_SUMS = (
    *("requests", "input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"),
    *("cache_write_tokens", "cost", "estimated"),
)
usage_totals = sa.Table(
    "usage_totals",
    metadata,
    sa.Column("tenant", Id, primary_key=True),
    sa.Column("level", sa.BigInteger, primary_key=True),
    sa.Column("user_id", Id, primary_key=True),
    sa.Column("start_ms", sa.BigInteger, primary_key=True),
    sa.Column("agent", Id, primary_key=True),
    sa.Column("model", Id, primary_key=True),
    *(sa.Column(name, sa.Double, nullable=False) for name in USAGE_SUMS),
    sa.Index("usage_totals_time", "tenant", "level", "start_ms"),
    sqlite_with_rowid=False,
)

# Turns that have ended, each a Turn. Live ones are in the state.
turns = sa.Table(
    "turns",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("turn_id", Id, primary_key=True),
    sa.Column("turn", sa.LargeBinary, nullable=False),
)

# The timers that wait, for listing and firing them. The sweep finds them by their sessions' `due_ms`.
timers = sa.Table(
    "timers",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    # Of its timer/set.
    sa.Column("seq", sa.BigInteger, primary_key=True),
    sa.Column("tenant", Id, nullable=False),
    # Empty if its session has no user.
    sa.Column("user_id", Id, nullable=False),
    sa.Column("due_ms", sa.BigInteger, nullable=False),
    # 1 if it was due when a restore was noticed.
    sa.Column("restored", sa.BigInteger, nullable=False),
    # A TimerSet.
    sa.Column("timer", sa.LargeBinary, nullable=False),
    sa.Index("timers_tenant", "tenant", "due_ms", "session_id", "seq"),
    sa.Index("timers_user", "tenant", "user_id", "due_ms", "session_id", "seq"),
)

receipts = sa.Table(
    "receipts",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("key", Id, primary_key=True),
    sa.Column("digest", sa.LargeBinary, nullable=False),
    sa.Column("reply", sa.LargeBinary, nullable=False),
    sa.Column("stored_ms", sa.BigInteger, nullable=False),
    sa.Index("receipts_stored_ms", "stored_ms"),
)

# The receipts of deletes. They outlive their sessions, so each names its tenant.
tombstones = sa.Table(
    "tombstones",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("tenant", Id, nullable=False),
    sa.Column("key", Id, nullable=False),
    sa.Column("stored_ms", sa.BigInteger, nullable=False),
    sa.Index("tombstones_stored_ms", "stored_ms"),
)

# What is left to erase of deleted sessions and users. deletion.Part says what `session_id` holds.
erasures = sa.Table(
    "erasures",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("part", Id, primary_key=True),
    sa.Column("tenant", Id, nullable=False),
    sa.Column("due_ms", sa.BigInteger, nullable=False),
    # How many erasures are to follow the one that is due.
    sa.Column("repeats", sa.Integer, nullable=False),
    sa.Index("erasures_due", "part", "due_ms"),
)

# One message to one webhook. It commits with the events that it tells of.
deliveries = sa.Table(
    "deliveries",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("id", Id, primary_key=True),
    sa.Column("tenant", Id, nullable=False),
    sa.Column("webhook", Id, nullable=False),
    sa.Column("type", Id, nullable=False),
    sa.Column("turn_id", Id, nullable=False),
    sa.Column("body", sa.LargeBinary, nullable=False),
    sa.Column("created_ms", sa.BigInteger, nullable=False),
    # Set while it is pending. A sender claims it by moving this past the end of its attempt.
    sa.Column("due_ms", sa.BigInteger),
    # A DeliveryStatus, or -1 for a pending one that a sender has claimed.
    sa.Column("status", sa.Integer, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    # Its place in the schedule of retries, which Redeliver starts afresh.
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("error", sa.Text, nullable=False),
    sa.Index("deliveries_tenant", "tenant", "id"),
    sa.Index("deliveries_created_ms", "created_ms"),
)
_pending = deliveries.c.due_ms.is_not(None)
sa.Index(
    "deliveries_due",
    deliveries.c.webhook,
    deliveries.c.due_ms,
    postgresql_where=_pending,
    sqlite_where=_pending,
)

# What one replay made of one session. `summary` and `turns` are the two parts of a SessionComparison.
REPLAY_SUMS = {
    f"{side}_{measure}": (side, measure) for side in ("old", "new") for measure in ("steps", "tokens", "cost")
}
replay_comparisons = sa.Table(
    "replay_comparisons",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("replay_id", Id, primary_key=True),
    sa.Column("tenant", Id, nullable=False),
    sa.Column("verdict", sa.Integer, nullable=False),
    # The replay's own, in each of its rows.
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("sessions", sa.BigInteger, nullable=False),
    sa.Column("stored_ms", sa.BigInteger, nullable=False),
    *(sa.Column(name, sa.Double, nullable=False) for name in REPLAY_SUMS),
    sa.Column("summary", sa.LargeBinary, nullable=False),
    sa.Column("turns", sa.LargeBinary, nullable=False),
    sa.Index("replay_comparisons_replay", "tenant", "replay_id", "verdict", "session_id"),
)

# `record` is a StoredSchedule.
schedules = sa.Table(
    "schedules",
    metadata,
    sa.Column("tenant", Id, primary_key=True),
    sa.Column("name", Id, primary_key=True),
    # Random, and new with every write. A write names the version that it was decided on.
    sa.Column("version", Id, nullable=False),
    # When a sweep must look at it. The config's own are also looked at when that says so.
    sa.Column("due_ms", sa.BigInteger),
    # When the store was found to be restored, until the record has taken that in.
    sa.Column("restored_ms", sa.BigInteger),
    sa.Column("user_id", Id, nullable=False),
    sa.Column("from_config", sa.Boolean, nullable=False),
    sa.Column("record", sa.LargeBinary, nullable=False),
    sa.Index("schedules_due_ms", "due_ms"),
    sa.Index("schedules_user", "tenant", "user_id", "name"),
)


def _note_columns(*, is_versioned: bool) -> list[sa.Column[Any]]:
    return [
        sa.Column("tenant", Id, primary_key=True),
        sa.Column("id", Id, primary_key=True),
        sa.Column("user_id", Id, nullable=False),
        sa.Column("version", sa.BigInteger, primary_key=is_versioned, nullable=False),
        sa.Column("written_ms", sa.BigInteger, nullable=False),
        # Who wrote it: one of the two is set. The session may be gone.
        sa.Column("session_id", Id, nullable=False),
        sa.Column("changed_by", Id, nullable=False),
        # Whether the user's token may reach it. It never changes.
        sa.Column("shared", sa.Boolean, nullable=False),
        # In UTF-8, whatever the database's encoding.
        sa.Column("text", sa.LargeBinary, nullable=False),
    ]


# The latest version of each note that is not deleted.
_unembedded, _has_fts_row = sa.text("encoder = ''"), sa.text("fts_row IS NOT NULL")
notes = sa.Table(
    "notes",
    metadata,
    *_note_columns(is_versioned=False),
    # Of the text, to find a duplicate.
    sa.Column("digest", Id, nullable=False),
    sa.Column("terms", Id, nullable=False),
    # What the full-text index `search_fts_notes` has. On SQLite, triggers keep it up, under `fts_row`.
    sa.Column("checksums", Id, nullable=False),
    sa.Column("fts_row", sa.BigInteger),
    # A tag of the encoder that gave the vector, which core/note_ranking.py packs. Both are empty until then.
    sa.Column("encoder", Id, nullable=False),
    sa.Column("vector", Id, nullable=False),
    sa.Index("notes_user", "tenant", "user_id", "written_ms", "id"),
    sa.Index("notes_recent", "tenant", "written_ms", "id"),
    # Not by user first, or PostgreSQL may take it for reads that `notes_user` serves better.
    sa.Index("notes_digest", "digest", "tenant", "user_id"),
    sa.Index("notes_unembedded", "written_ms", postgresql_where=_unembedded, sqlite_where=_unembedded),
    sa.Index("notes_fts_row", "fts_row", postgresql_where=_has_fts_row, sqlite_where=_has_fts_row),
)

# Every version. Those of a deleted note have no text.
note_versions = sa.Table(
    "note_versions",
    metadata,
    *_note_columns(is_versioned=True),
    # From the call's id, or from an idempotency key.
    sa.Column("key", Id),
    sa.Column("deleted", sa.Boolean, nullable=False),
    sa.Index("note_versions_key", "tenant", "user_id", "key", unique=True),
)

# Commits that JetStream has not acknowledged.
outbox = sa.Table(
    "outbox",
    metadata,
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("last_seq", sa.BigInteger, primary_key=True),
)

# One row: the replica that relays.
relay_lease = sa.Table(
    "relay_lease",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("owner", Id, nullable=False),
    sa.Column("until_ms", sa.BigInteger, nullable=False),
)

# One row: a Paces, and a version as in `sessions`.
model_pacing = sa.Table(
    "model_pacing",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("paces", sa.LargeBinary, nullable=False),
)

# A tool worker that is connected to some replica, or that was the last to declare some tool.
tool_workers = sa.Table(
    "tool_workers",
    metadata,
    sa.Column("tenant", Id, primary_key=True),
    sa.Column("id", Id, primary_key=True),
    sa.Column("connected_ms", sa.BigInteger, nullable=False),
    # When its replica last said whether it is connected, and what it said.
    sa.Column("seen_ms", sa.BigInteger, nullable=False),
    sa.Column("connected", sa.Boolean, nullable=False),
    # A ServeToolsRequest.
    sa.Column("request", sa.LargeBinary, nullable=False),
)

# One row: where this store lives. A migration that rewrites it, or makes `sessions` anew, must empty `facts`.
store_identity = sa.Table(
    "store_identity",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    # 0 until a restore, and then the seq at which logs go on.
    sa.Column("generation", sa.BigInteger, nullable=False),
    # A JSON object of what a copy would not share.
    sa.Column("facts", sa.Text, nullable=False),
    # On SQLite, the count that the mark file follows.
    sa.Column("commits", sa.BigInteger, nullable=False),
    # Until every unfinished turn shows its hold.
    sa.Column("holding", sa.Boolean, nullable=False),
    # On PostgreSQL, the transaction that wrote this row.
    sa.Column("written_by", sa.BigInteger, nullable=False),
)

# One row, for what the store was last served with.
deployment = sa.Table(
    "pilothouse_deployment",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("description", sa.Text, nullable=False),
)

# Making one costs more than compressing a row. It takes one thread at a time.
_compressor = zstd.ZstdCompressor(level=1)


def commit_row(session_id: str, first_seq: int, last_seq: int, batch: bytes) -> Row:
    """`batch` is a serialized EventBatch."""
    return session_id, last_seq, first_seq, len(batch), _compressor.compress(batch, _compressor.FLUSH_FRAME)


def events_in(rows: Iterable[bytes]) -> Sequence[Event]:
    # Serialized messages, joined, parse as their merge.
    return EventBatch.FromString(b"".join(map(batch_in, rows))).events


def batch_in(stored: bytes) -> bytes:
    """The serialized EventBatch in the column `events`.

    Call it for many rows on the event loop: on another thread, each would wait its turn for the GIL.
    """
    return zstd.decompress(stored)
