"""What was delivered while the run went on, against the logs as they ended."""

import itertools
from collections.abc import Iterator

from chaos.checker.reading import parents, place
from chaos.records import Records


def viewers_saw_the_log(records: Records) -> Iterator[str]:
    """Each event once, in order and unchanged. Children have no viewer."""
    for session_id in (records.logs.keys() - parents(records).keys()) | records.viewed.keys():
        pairs = itertools.zip_longest(records.viewed.get(session_id, []), records.logs.get(session_id, []))
        if wrong := next((n for n, (seen, stored) in enumerate(pairs, 1) if seen != stored), None):
            yield f"{session_id}: the viewer's event number {wrong} is not the log's"


def stream_holds_the_log(records: Records) -> Iterator[str]:
    """Each event at least once and unchanged, on its session's subject, in batches with no gap."""
    stored = {(f"pilothouse.events.{e.session_id}", e.seq): e for log in records.logs.values() for e in log}
    missing = dict(stored)
    for subject, batch in records.streamed:
        if any(later.seq != earlier.seq + 1 for earlier, later in itertools.pairwise(batch.events)):
            yield f"{subject} has a batch whose events are not consecutive"
        for event in batch.events:
            missing.pop((subject, event.seq), None)
            if event != stored.get((subject, event.seq)):
                yield f"{subject} has a seq {event.seq} that is not the log's"
    for event in missing.values():
        yield f"{place(event)} never reached the stream"
