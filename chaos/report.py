"""Prints a run's verdict and figures, last as one line of JSON, and saves what explains a failure."""

import json
from collections import Counter
from pathlib import Path

from google.protobuf import text_format

from chaos.checker import check, coverage
from chaos.records import Records
from chaos.scenario import Settings

_SHOWN_PER_RULE = 5

# With fewer, luck decides whether one hits a given agent's turn.
_MANY_FAULTS = 50


def report(settings: Settings, records: Records, seconds: float) -> bool:
    """Whether the run passed."""
    violations = check(records)
    figures = coverage.measure(records)
    features = [fault.kind for fault in records.faults] + ["pooler"] * settings.pooler
    features += ["many-faults"] * (settings.faults >= _MANY_FAULTS)
    lacking = coverage.shortfalls(figures, turns=settings.turns, faults=settings.faults, features=features)
    for name, count in figures.items():
        print(f"{name.replace('_', ' '):30}{count:8,}")
    broken: Counter[str] = Counter()
    for violation in violations:
        broken[violation.rule] += 1
        if broken[violation.rule] <= _SHOWN_PER_RULE:
            print(f"VIOLATION of {violation.rule}: {violation.detail}")
    if lacking:
        print(f"NOT EXERCISED enough: {', '.join(lacking)}")
    passed = not violations and not lacking
    summary = {
        "passed": passed,
        "seed": settings.seed,
        "fencing": settings.fencing,
        "pooler": settings.pooler,
        "seconds": round(seconds),
        "violations": broken,
        "not_exercised": lacking,
        **figures,
        "fault_kinds": Counter(sorted(fault.kind for fault in records.faults)),
    }
    print(json.dumps(summary))
    return passed


def save(records: Records, folder: Path) -> None:
    """An event or a command a line, so that grep finds all there is on a session."""
    with (folder / "events.txt").open("w") as file:
        for log in records.logs.values():
            file.writelines(text_format.MessageToString(event, as_one_line=True) + "\n" for event in log)
    with (folder / "commands.txt").open("w") as file:
        file.writelines(" ".join(repr(command).split()) + "\n" for command in records.commands)
