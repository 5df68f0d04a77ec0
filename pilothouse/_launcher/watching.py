"""Notices when a config's files change. It polls, which also works on mounted volumes and through links."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from pilothouse._common.tasks import Tasks
from pilothouse.config import Config
from pilothouse.config._root import DEFAULT_FILE
from pilothouse.config._sources import Sources, digest_of_file, sources_of

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# An editor or a deploy may write a file in pieces, or several files in turn.
_SETTLE_SECONDS = 0.2


def watched_for(config: Config) -> Sources:
    """With no config at all, a file that appears is a change."""
    has_none = not (config.path or config.model_fields_set or DEFAULT_FILE.exists())
    return sources_of(config) | ({DEFAULT_FILE.absolute(): ""} if has_none else {})


def read_all(files: Iterable[Path]) -> Sources:
    return {file: digest_of_file(file) for file in files}


async def next_change(seen: Sources, files: Callable[[], Iterable[Path]] = tuple) -> Sources:
    """Returns what the files hold, once that differs from `seen` and has settled. `files` gives others."""
    earlier = seen
    while True:
        await asyncio.sleep(_POLL_SECONDS if earlier == seen else _SETTLE_SECONDS)
        found = await asyncio.to_thread(lambda: read_all([*seen, *files()]))
        if found == earlier != seen:
            return found
        earlier = found


def differing(found: Sources, loaded: Sources) -> str:
    return ", ".join(sorted({file.name for file in found if found[file] != loaded.get(file, "")}))


@asynccontextmanager
async def warning_of_changes(config: Config, way_out: str) -> AsyncIterator[None]:
    """Enter it once the services are made, since they import the config's modules."""
    tasks = Tasks()
    tasks.spawn(_warn_forever(watched_for(config), way_out))
    try:
        yield
    finally:
        await tasks.cancel()


async def _warn_forever(loaded: Sources, way_out: str) -> None:
    seen = loaded
    while loaded:
        seen = await next_change(seen)
        if names := differing(seen, loaded):
            log.warning("%s changed, but this process still runs the earlier version; %s", names, way_out)
        else:
            log.info("the config's files are as this process loaded them again")
