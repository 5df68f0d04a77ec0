"""Says why a workflow's function failed its turn, and what will take the turn further."""

import logging
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from pilothouse._common.redaction import redact, redact_record
from pilothouse._common.text import clip
from pilothouse._log.awaits import Awaits
from pilothouse._workflows import CallFailed
from pilothouse.errors import one_line
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.workflow.event_loop import NotDurable
from pilothouse_runner.agents.workflow.execution import Execution, Mismatch
from pilothouse_runner.stopping import RunStopped, failed

log = logging.getLogger(__name__)
log.addFilter(redact_record)

_SHOWN_CHARACTERS = 400
# Of two long calls, this much of what they share is shown before the first difference.
_SHARED_CHARACTERS = 100
_ERROR_BYTES = 2048
# A child's failure ends with advice to resume it, which nobody can: only its parent is resumed.
_RESUME_ADVICE = re.compile(r"(?:, (?:then|and)| and|;(?: a)?) resume\b.*")


def workflow_failed(name: str, did: str, way_out: str = "fix it, then resume") -> RunStopped:
    return failed(ev.FAILURE_KIND_WORKFLOW, f"the workflow {name} {did}; {way_out}")


def failure_of(name: str, source_file: str, execution: Execution, awaits: Awaits) -> RunStopped:
    """For an execution that has a mismatch or an error."""
    error = execution.error
    if execution.mismatch:
        return failed(
            ev.FAILURE_KIND_WORKFLOW_CHANGED,
            f"the workflow {name} ran again and took another path: "
            f"{both_paths(execution.mismatch, error, source_file)}; put its code back and resume, or cancel "
            "the turn. If the code is the same, it reads something that varies, such as the time",
        )
    assert error is not None
    log.info("the workflow %s failed", name, exc_info=error)
    if isinstance(error, NotDurable):
        return workflow_failed(name, f"{error}{_place(error, source_file)}", f"{error.fix}, then resume")
    did = f"raised {_described(error, source_file)}"
    if not (calls := [each.call_id for each in _causes(error) if isinstance(each, CallFailed)]):
        return workflow_failed(name, did)
    if calls[0] not in (outcome.result.call_id for outcome in awaits.repeatable_failures()):
        return workflow_failed(
            name,
            did,
            "a resume does not repeat that call, since it or a later one may have taken effect, "
            "so catch CallFailed in the function and resume, or cancel the turn",
        )
    stop = workflow_failed(name, did, "resume to make that call again, or cancel the turn")
    stop.end.failure.call_id = calls[0]
    return stop


def both_paths(mismatch: Mismatch, error: BaseException | None, source_file: str) -> str:
    logged, asked = mismatch.logged, mismatch.asked
    old, new = (redact(each.arguments.decode(errors="replace")) if each else "" for each in (logged, asked))
    shared = next(
        (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new))
    )
    start = shared - _SHARED_CHARACTERS if shared > _SHOWN_CHARACTERS - _SHARED_CHARACTERS else 0
    if error:
        instead = f"raised {_described(error, source_file)}"
    else:
        instead = f"asks for {_shown(asked.name, new, start)}" if asked else "asks for nothing more"
    call = _shown(logged.name, old, start)
    return f"the log has {call} as its call {logged.await_number}, but the function {instead}"


def _shown(name: str, arguments: str, start: int) -> str:
    end = start + _SHOWN_CHARACTERS
    return f"{name}({'…' * bool(start)}{arguments[start:end]}{'…' * (len(arguments) > end)})"


def _described(error: BaseException, source_file: str) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    kind = (CallFailed if isinstance(error, CallFailed) else type(error)).__name__
    said = one_line(error) if str(error) else ""
    if isinstance(error, CallFailed) and error.text.startswith(f"The agent {error.name} "):
        lines = error.text.splitlines()
        said = ". ".join(_RESUME_ADVICE.sub("", line).rstrip(".") for line in lines)
    said = clip(redact(said), _ERROR_BYTES).rstrip(".")
    return f"{kind}{_place(error, source_file)}{': ' * bool(said)}{said}"


def _place(error: BaseException, source_file: str) -> str:
    """The innermost line in the function's own file."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == source_file]
    return f" at line {frames[-1].lineno} of {Path(source_file).name}" if frames else ""


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Itself, its members, and what it was raised from."""
    found = [error]
    for each in found:
        yield each
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        found += [other for other in (*members, each.__cause__) if other and other not in found]
