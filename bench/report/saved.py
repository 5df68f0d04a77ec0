"""Each part's latest figures, in a file of its own, so that one part can be run again alone."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[1] / "results"

# By part.
Results = dict[str, Any]


def save(folder: Path, part: str, figures: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{part}.json").write_text(json.dumps(figures, indent=2))


def load(folder: Path) -> Results:
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
