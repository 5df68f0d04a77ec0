"""CPU time and memory of the benchmark's processes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil


def cpu_seconds(process_ids: Mapping[str, Sequence[int]]) -> dict[str, float]:
    return {
        part: sum(sum(psutil.Process(each).cpu_times()[:2]) for each in ids)
        for part, ids in process_ids.items()
    }


def server_cpu_seconds() -> dict[str, float]:
    """Servers in containers are not children of this process, and are left out."""
    spent: Counter[str] = Counter()
    for child in psutil.Process().children(recursive=True):
        # A PostgreSQL backend may end meanwhile. Its parent then has its time.
        with suppress(psutil.NoSuchProcess):
            if part := {"postgres": "PostgreSQL", "nats-server": "NATS"}.get(child.name()):
                spent[part] += sum(child.cpu_times()[:4])
    return dict(spent)


def resident_megabytes(process_ids: Mapping[str, Sequence[int]]) -> dict[str, float]:
    return {
        part: sum(psutil.Process(each).memory_info().rss for each in ids) / 1e6
        for part, ids in process_ids.items()
    }
