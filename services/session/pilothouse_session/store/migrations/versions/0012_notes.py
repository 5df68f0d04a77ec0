"""The notes about users, and their versions."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

_ADD = "INSERT INTO search_fts_notes (rowid, checksums) VALUES (new.fts_row, new.checksums);"
_REMOVE = (
    "INSERT INTO search_fts_notes (search_fts_notes, rowid, checksums)"
    " VALUES ('delete', old.fts_row, old.checksums);"
)
_FULL_TEXT_INDEX = {
    "sqlite": [
        "CREATE VIRTUAL TABLE search_fts_notes USING fts5(checksums, content='', detail=none)",
        f"CREATE TRIGGER notes_added AFTER INSERT ON notes BEGIN {_ADD} END",
        f"CREATE TRIGGER notes_changed AFTER UPDATE OF checksums ON notes BEGIN {_REMOVE} {_ADD} END",
        f"CREATE TRIGGER notes_removed AFTER DELETE ON notes BEGIN {_REMOVE} END",
    ],
    "postgresql": [
        # Otherwise each search would read a list of the latest writes, of every user.
        "CREATE INDEX search_fts_notes ON notes"
        " USING gin (string_to_array(checksums, ' ')) WITH (fastupdate = off)"
    ],
}


def upgrade() -> None:
    waiting, in_fts5 = sa.text("encoder = ''"), sa.text("fts_row IS NOT NULL")
    op.create_table(
        "notes",
        *_shared_columns(is_versioned=False),
        sa.Column("digest", Id, nullable=False),
        sa.Column("terms", Id, nullable=False),
        sa.Column("checksums", Id, nullable=False),
        sa.Column("fts_row", sa.BigInteger),
        sa.Column("encoder", Id, nullable=False),
        sa.Column("vector", Id, nullable=False),
        sa.Index("notes_user", "tenant", "user_id", "written_ms", "id"),
        sa.Index("notes_recent", "tenant", "written_ms", "id"),
        sa.Index("notes_digest", "digest", "tenant", "user_id"),
        sa.Index("notes_unembedded", "written_ms", postgresql_where=waiting, sqlite_where=waiting),
        sa.Index("notes_fts_row", "fts_row", postgresql_where=in_fts5, sqlite_where=in_fts5),
    )
    for statement in _FULL_TEXT_INDEX[op.get_bind().dialect.name]:
        op.execute(statement)
    op.create_table(
        "note_versions",
        *_shared_columns(is_versioned=True),
        sa.Column("key", Id),
        sa.Column("deleted", sa.Boolean, nullable=False),
        sa.Index("note_versions_key", "tenant", "user_id", "key", unique=True),
    )


def _shared_columns(*, is_versioned: bool) -> list[sa.schema.SchemaItem]:
    return [
        sa.Column("tenant", Id, primary_key=True),
        sa.Column("id", Id, primary_key=True),
        sa.Column("user_id", Id, nullable=False),
        sa.Column("version", sa.BigInteger, primary_key=is_versioned, nullable=False),
        sa.Column("written_ms", sa.BigInteger, nullable=False),
        sa.Column("session_id", Id, nullable=False),
        sa.Column("changed_by", Id, nullable=False),
        sa.Column("shared", sa.Boolean, nullable=False),
        sa.Column("text", sa.LargeBinary, nullable=False),
    ]
