"""What the latest process to serve the store was started with. The launcher says what the text means."""

import sqlalchemy as sa

from pilothouse_session.store.tables import deployment


def read(connection: sa.Connection) -> str:
    """Empty if no process has said."""
    return connection.scalar(sa.select(deployment.c.description).filter_by(id=1)) or ""


def write(connection: sa.Connection, description: str) -> None:
    connection.execute(deployment.update().filter_by(id=1).values(description=description))
