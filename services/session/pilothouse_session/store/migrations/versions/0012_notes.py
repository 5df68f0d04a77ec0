"""The notes about users, and their versions."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    waiting = sa.text("encoder = ''")
    op.create_table(
        "notes",
        *_shared_columns(is_versioned=False),
        sa.Column("digest", Id, nullable=False),
        sa.Column("terms", Id, nullable=False),
        sa.Column("encoder", Id, nullable=False),
        sa.Column("vector", Id, nullable=False),
        sa.Index("notes_user", "tenant", "user_id", "written_ms", "id"),
        sa.Index("notes_recent", "tenant", "written_ms", "id"),
        sa.Index("notes_digest", "tenant", "user_id", "digest"),
        sa.Index("notes_unembedded", "written_ms", postgresql_where=waiting, sqlite_where=waiting),
    )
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
        sa.Column("text", sa.LargeBinary, nullable=False),
    ]
