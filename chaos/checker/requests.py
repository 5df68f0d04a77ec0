"""What the model was sent, against a strict provider's rules and the logs."""

from collections.abc import Iterator

from chaos.checker.reading import place
from chaos.records import Records


def requests_are_valid(records: Records) -> Iterator[str]:
    yield from records.invalid_requests


def requests_come_from_the_log(records: Records) -> Iterator[str]:
    """The summariser's too."""
    for request, count in (records.requests - records.rebuilt).items():
        yield f"the model got the request {request[:12]} {count} times more than the logs rebuild it"
    for request in records.answered - records.requests:
        yield f"a log has an answer to the request {request[:12]}, which the model never got"


def summaries_move_forward(records: Records) -> Iterator[str]:
    """Each follows its own start, cuts at the end of a step, never goes back, and shrinks the history."""
    for log in records.logs.values():
        step_ends = {event.seq for event in log if event.HasField("step_end")}
        started = through = 0
        for event in log:
            started, end = event.compaction_start.through_seq or started, event.compaction_end
            if not end.summary:
                continue
            if end.through_seq != started or started not in step_ends or started < through:
                yield f"{place(event)} summarises up to {end.through_seq}, which it may not"
            if end.tokens_after >= end.tokens_before:
                yield f"{place(event)} does not shrink the history"
            started, through = 0, end.through_seq
