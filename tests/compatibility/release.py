"""What a release's folder holds. `make record-release` writes it, and nothing changes it afterwards."""

import json
from dataclasses import dataclass
from pathlib import Path

RELEASES = Path(__file__).parent / "releases"


@dataclass(frozen=True)
class Release:
    folder: Path

    @property
    def protos(self):
        """A buf image of all protos, with the stored internal ones."""
        return self.folder / "protos.binpb"

    @property
    def surface(self):
        return self.folder / "surface.json"

    @property
    def config(self):
        """The story's, less the addresses."""
        return self.folder / "pilothouse.toml"

    @property
    def data_folder(self):
        return self.folder / "sqlite"

    @property
    def dump(self):
        return self.folder / "postgres.sql"

    @property
    def export(self):
        return self.folder / "export.jsonl"

    @property
    def every_event(self):
        """An export's line for each type of event, with every field set."""
        return self.folder / "every_event.jsonl"

    def expected(self, store):
        """What the release itself read from that store."""
        return self.folder / f"{store}.json"


def recorded():
    return [Release(folder) for folder in sorted(RELEASES.glob("*/"))]


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def write_json(path, document):
    path.write_text(json.dumps(document, indent=1, ensure_ascii=False, sort_keys=True) + "\n", "utf-8")
