"""`pilothouse init`, which writes the project in ../project."""

import shlex
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated, ClassVar

from typer import Argument

from pilothouse._cli.render.output import Output
from pilothouse.errors import ConfigError

# These work only together.
_CODE = ("agent.py", "test_agent.py", "pilothouse.toml")
# A project may well have its own.
_OPTIONAL = ("README.md", ".gitignore")
_NEXT_STEPS = (
    ("python -m unittest", "needs no key"),
    ("export OPENAI_API_KEY=...", "or ANTHROPIC_API_KEY, or start Ollama"),
    ('pilothouse run "Refund 20 of order 1001"', ""),
    ("pilothouse up", "serves the API and the web console"),
)


@dataclass(frozen=True)
class Destination:
    folder: Annotated[
        Path,
        Argument(metavar="FOLDER", help="By default this one. It is created if need be.", show_default=False),
    ] = Path()
    verbose: ClassVar[bool] = False


async def init(destination: Destination) -> None:
    """Write a small project: an agent in Python, its tools, a config and a test. No file is overwritten."""
    folder = destination.folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder; name one, as in `pilothouse init shop`")
    there = [
        name for name in (*_CODE, *_OPTIONAL) if (folder / name).exists() or (folder / name).is_symlink()
    ]
    # Python would import a package of that name in place of agent.py.
    there += ["agent/"] * (folder / "agent/__init__.py").exists()
    if clashes := [name for name in there if name not in _OPTIONAL]:
        raise ConfigError(
            f"{folder.absolute()} already has {', '.join(clashes)}, so nothing was written; "
            "name a new folder, as in `pilothouse init shop`"
        )
    written = [name for name in (*_CODE, *_OPTIONAL) if name not in there]
    _write(folder, written)

    out = Output()
    out.line(f"Wrote {', '.join(written)} in {folder.absolute()}")
    for name in there:
        out.line(f"Kept your {name}.")
    out.line("\nNext:")
    if folder.resolve() != Path.cwd():
        out.line(f"  cd {shlex.quote(f'./{folder}' if str(folder).startswith('-') else str(folder))}")
    for command, comment in _NEXT_STEPS:
        out.line(f"  {command:<28}# {comment}" if comment else f"  {command}")


def _write(folder: Path, names: list[str]) -> None:
    """All of them or none, so that the command can be repeated after a failure."""
    folder.mkdir(parents=True, exist_ok=True)
    made = []
    try:
        for name in names:
            template = files("pilothouse._cli") / "project" / f"{name.lstrip('.')}.template"
            with (folder / name).open("xb") as file:
                made.append(folder / name)
                file.write(template.read_bytes())
    except OSError:
        for path in made:
            path.unlink()
        raise
