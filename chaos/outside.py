"""A folder that stands for the world outside the cluster. All processes share it, and it outlives them."""

import json
import os
from pathlib import Path
from typing import Any

MODEL_URL_VARIABLE = "CHAOS_MODEL_URL"
FOLDER_VARIABLE = "CHAOS_OUTSIDE"
# In the label of a turn that its user leaves alone. Traps spring only there, so that no user ends the run.
CALM = "calm"
# That of a process which the crashing tool ended.
CRASH_EXIT_CODE = 70


class Ledger:
    """A file of JSON lines. Each is one append, so neither a kill nor another writer can tear it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: list[dict[str, Any]] = []
        self._read_bytes = 0

    def add(self, **row: object) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps(row).encode() + b"\n")

    def rows(self) -> list[dict[str, Any]]:
        with self._path.open("ab+") as file:
            file.seek(self._read_bytes)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._read_bytes += len(whole + newline)
        self._rows += map(json.loads, whole.splitlines())
        return self._rows


class Outside:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # What tools did.
        self.effects = Ledger(folder / "effects.jsonl")
        # Which run asked for which call.
        self.offers = Ledger(folder / "offers.jsonl")
        # The writes that reached a session replica after another run had taken over.
        self.late = Ledger(folder / "late.jsonl")
        # The writes that a session replica turned away because their run was over.
        self.fenced = Ledger(folder / "fenced.jsonl")
        # Each time that the crashing tool ended its process.
        self.crashes = Ledger(folder / "crashes.jsonl")
        self.sprung = Ledger(folder / "sprung.jsonl")

    @classmethod
    def of_this_process(cls) -> "Outside":
        return cls(Path(os.environ[FOLDER_VARIABLE]))

    def trap(self, point: str) -> Path:
        """While this file exists, the first process to reach the point takes it and signals itself."""
        return self.folder / f"trap-{point}"

    def arm(self, point: str, signal_number: int) -> None:
        draft = self.folder / "draft"
        draft.unlink(missing_ok=True)
        # A link appears with its content, in one step.
        draft.symlink_to(str(int(signal_number)))
        draft.rename(self.trap(point))

    def take_trap(self, point: str) -> int | None:
        """The signal, for the one caller that gets the trap."""
        try:
            signal_number = int(self.trap(point).readlink().name)
            self.trap(point).unlink()
        except FileNotFoundError:
            return None
        return signal_number

    def hold(self, session_id: str) -> Path:
        """While this file exists, the run that took over from a paused one waits where that one stopped."""
        return self.folder / f"hold-{session_id}"
