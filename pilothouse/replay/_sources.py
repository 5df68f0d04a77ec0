"""Where the recorded sessions come from: a deployment, or export files."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pilothouse._common.decoding import UTF8, NotText, text_stream
from pilothouse._common.ids import is_session_id
from pilothouse._common.limits import MAX_IMPORT_BYTES, MIB
from pilothouse.client import AsyncClient
from pilothouse.errors import Refused, invalid
from pilothouse.replay._turns import Logs, child_ids
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_SESSION
from pilothouse_session.transfer.export_format import Header
from pilothouse_session.transfer.importer import read_export

# An id or a name, an export or a folder of them, or what `list_sessions` gave.
Chosen = str | os.PathLike[str] | api.Session


@dataclass(frozen=True)
class Recording:
    header: Header
    events: Sequence[ev.Event]
    children: Logs


@dataclass(frozen=True)
class Source:
    """A session that is read only when its turn comes, so that memory does not grow with their number."""

    session_id: str
    agent: str
    read: Callable[[], Awaitable[Recording]]
    # It is in the client's deployment, and not in a file.
    is_stored: bool
    # Its name or its file, if it has one.
    label: str


def is_file(chosen: Chosen) -> bool:
    """A session's name may be any text, so a string means a file if there is one or it looks like one."""
    if isinstance(chosen, str):
        return chosen.endswith(".jsonl") or os.path.exists(chosen)  # noqa: PTH110
    return not isinstance(chosen, api.Session)


async def find_sources(chosen: Iterable[Chosen], client: AsyncClient | None) -> list[Source]:
    """Each session once, in the order given. Raises Refused."""
    sources: dict[str, Source] = {}
    paths: list[Path] = []
    for each in chosen:
        if not isinstance(each, api.Session) and is_file(each):
            paths += _files_in(Path(each).expanduser())
            continue
        if client is None:
            name = each.session_id if isinstance(each, api.Session) else each
            raise invalid(
                f"there is no file or folder {name}",
                "name an export, or pass the client that has that session",
            )
        session = each if isinstance(each, api.Session) else await _named(client, str(each))
        if root := session.parent.root_session_id:
            raise invalid(
                f"{session.session_id} is a subagent's session", f"replay {root}, which includes it"
            )
        read = functools.partial(_read_stored, client, session)
        sources[session.session_id] = Source(
            session.session_id, session.agent, read, is_stored=True, label=session.name
        )
    return [*sources.values(), *await asyncio.to_thread(_exports, paths, sources.keys())]


async def _named(client: AsyncClient, name: str) -> api.Session:
    try:
        return await client.get_session(name)
    except Refused as refused:
        if refused.reason != REFUSAL_REASON_UNKNOWN_SESSION:
            raise
        way_out = "check the path, or list the sessions with `pilothouse sessions`"
        raise Refused(refused.reason, f"there is no session, file or folder {name}", way_out) from None


async def _read_stored(client: AsyncClient, session: api.Session) -> Recording:
    events = await client.events(session.session_id)
    header = Header(session.session_id, session.agent, len(events), session.user, session.metadata)
    return Recording(header, events, await read_descendants(client, events))


async def read_descendants(client: AsyncClient, events: Sequence[ev.Event]) -> Logs:
    logs: dict[str, Sequence[ev.Event]] = {}
    wanted = child_ids(events)
    for session_id in wanted:
        try:
            logs[session_id] = await client.events(session_id)
        except Refused as refused:
            if refused.reason != REFUSAL_REASON_UNKNOWN_SESSION:
                raise
        else:
            wanted += child_ids(logs[session_id])
    return logs


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Not the `._` files that macOS leaves in archives.
    exports = (each for each in path.rglob("*") if each.suffix.lower() == ".jsonl")
    if found := sorted(each for each in exports if not each.name.startswith(".")):
        return found
    raise invalid(f"the folder {path} has no .jsonl file", "write some with `pilothouse export`")


def _exports(paths: Iterable[Path], taken: Iterable[str]) -> list[Source]:
    """Every file is checked whole before anything is spent. A child's is read with its parent's."""
    files: dict[str, Path] = {}
    headers: dict[str, Header] = {}
    parents: dict[str, str] = {}
    for path in paths:
        header, events = _read_file(path)
        # Of two exports of one session, the later one has more.
        if header.session_id not in headers or header.events > headers[header.session_id].events:
            files[header.session_id], headers[header.session_id] = path, header
        if (
            events
            and events[0].HasField("parent_linked")
            and not any(e.HasField("session_copied") for e in events)
        ):
            parents[header.session_id] = events[0].parent_linked.session_id
    for session_id, parent_id in parents.items():
        if parent_id not in files:
            parent = parent_id if is_session_id(parent_id) else "its parent"
            raise invalid(f"{files[session_id]} is a subagent's session", f"give the export of {parent} too")
    roots = files.keys() - parents.keys() - set(taken)
    return [
        Source(
            each,
            header.agent,
            functools.partial(asyncio.to_thread, _read_family, each, files),
            is_stored=False,
            label=str(files[each]),
        )
        for each, header in headers.items()
        if each in roots
    ]


def _read_family(session_id: str, files: Mapping[str, Path]) -> Recording:
    header, events = _read_file(files[session_id])
    logs: dict[str, Sequence[ev.Event]] = {}
    wanted = child_ids(events)
    for child_id in wanted:
        if child_id in files and child_id not in logs:
            logs[child_id] = _read_file(files[child_id])[1]
            wanted += child_ids(logs[child_id])
    return Recording(header, events, logs)


def _read_file(path: Path) -> tuple[Header, Sequence[ev.Event]]:
    try:
        if path.stat().st_size > MAX_IMPORT_BYTES:
            raise invalid(
                f"it is over {MAX_IMPORT_BYTES // MIB} MiB", "replay that session from its deployment"
            )
        with path.open("rb") as file:
            text = text_stream(file.read, UTF8, newline="")
            return read_export(iter(functools.partial(text.read, MIB), ""))
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}", "name a file that `export` wrote") from None
    except NotText as error:
        raise invalid(f"{path} {error}", "export the session again") from None
    except Refused as refused:
        raise Refused(refused.reason, f"{path}: {refused.message}", refused.way_out) from None
