"""The tool workers of all replicas. A row outlives its worker while it has some tool's last declaration."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from pilothouse._common.clock import now_ms
from pilothouse.v1.remote_tools_pb2 import RemoteTool, ServeToolsRequest
from pilothouse_session.store.reads import in_groups
from pilothouse_session.store.tables import tool_workers


class StoredWorker(NamedTuple):
    tenant: str
    id: str
    connected_ms: int
    request: ServeToolsRequest
    is_connected: bool = True


def read_workers(connection: sa.Connection, tenant: str, lease_ms: int) -> list[StoredWorker]:
    """Those that are connected, the latest to connect first, and then the others, the latest seen first."""
    recent_ms = now_ms() - lease_ms
    found = []
    for row in connection.execute(sa.select(tool_workers).filter_by(tenant=tenant)):
        # A replica that is killed cannot say that its workers have gone.
        connected = row.connected and row.seen_ms > recent_ms
        worker = StoredWorker(
            tenant, row.id, row.connected_ms, ServeToolsRequest.FromString(row.request), connected
        )
        found.append(((connected, row.connected_ms if connected else row.seen_ms, row.id), worker))
    return [worker for _, worker in sorted(found, key=lambda pair: pair[0], reverse=True)]


def declarations(workers: Sequence[StoredWorker]) -> list[tuple[str, RemoteTool]]:
    """Those that are in force, each with its worker's id. `workers` are in the order of `read_workers`."""
    found: list[tuple[str, RemoteTool]] = []
    names: set[str] = set()
    for worker in workers:
        tools = [
            tool for tool in worker.request.tools if worker.is_connected or tool.schema.name not in names
        ]
        found += ((worker.id, tool) for tool in tools)
        names.update(tool.schema.name for tool in tools)
    return found


def add_worker(connection: sa.Connection, worker: StoredWorker, lease_ms: int) -> None:
    """Also drops the tenant's rows that are of no more use."""
    _insert(connection, worker)
    workers = read_workers(connection, worker.tenant, lease_ms)
    needed = {worker_id for worker_id, _ in declarations(workers)}
    for ids in in_groups([each.id for each in workers if each.id not in needed]):
        connection.execute(
            tool_workers.delete().filter_by(tenant=worker.tenant).where(tool_workers.c.id.in_(ids))
        )


def mark_seen(connection: sa.Connection, workers: Sequence[StoredWorker], connected: bool) -> None:
    for group in in_groups(workers):
        rows = tool_workers.update().where(tool_workers.c.id.in_([worker.id for worker in group]))
        found = set(
            connection.scalars(
                rows.values(seen_ms=now_ms(), connected=connected).returning(tool_workers.c.id)
            )
        )
        for worker in group:
            if connected and worker.id not in found:
                # It was taken for gone while this replica or the store was away.
                _insert(connection, worker)


def mark_all_gone(connection: sa.Connection) -> None:
    connection.execute(tool_workers.update().filter_by(connected=True).values(connected=False))


def _insert(connection: sa.Connection, worker: StoredWorker) -> None:
    connection.execute(
        tool_workers.insert().values(
            tenant=worker.tenant,
            id=worker.id,
            connected_ms=worker.connected_ms,
            seen_ms=now_ms(),
            connected=True,
            request=worker.request.SerializeToString(),
        )
    )
