"""Finds skills: folders with a SKILL.md, as the Agent Skills specification has them."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pilothouse.config.context import USUAL_SKILLS
from pilothouse.errors import one_line
from pilothouse.limits import KIB
from pilothouse.text import storable
from pilothouse.tools import ToolError
from pilothouse_tools.builtins.workspace import Workspace, os_errors_as_results
from pilothouse_tools.context.texts import is_there, read_text

SKILL_FILE = "SKILL.md"
MAX_SKILL_BYTES = 256 * KIB
MAX_SKILLS = 100
_MAX_FRONT_MATTER = 8 * KIB
_MAX_NAME = 64
_MAX_DESCRIPTION = 1024
_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")
_FENCE = re.compile(r"^---[^\S\n]*$", re.MULTILINE)


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    # Resolved.
    folder: Path
    body: str


@dataclass
class Shelf:
    skills: dict[str, Skill] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def find_skills(workspace: Workspace, places: Sequence[str], only: str | None = None) -> Shelf:
    """Of two skills with one name, the one in the earlier place counts."""
    shelf, paths = Shelf(), []
    for place in places:
        try:
            paths += _skill_folders(workspace, place)
        except ToolError as error:
            shelf.problems.append(str(error))
    if len(paths) > MAX_SKILLS:
        shelf.problems.append(
            f"Only {MAX_SKILLS} skills are read: {paths[MAX_SKILLS]} and later ones are not."
        )
    for path in paths[:MAX_SKILLS]:
        if only is not None and _normal(path.name) != _normal(only):
            continue
        try:
            skill = _read_skill(workspace, path)
        except ToolError as error:
            shelf.problems.append(str(error))
            continue
        if (first := shelf.skills.setdefault(skill.name, skill)).folder != skill.folder:
            shelf.problems.append(
                f"{path} has the same name as {workspace.shown(first.folder)}, which is used."
            )
    return shelf


def _skill_folders(workspace: Workspace, place: str) -> list[PurePosixPath]:
    if place in USUAL_SKILLS and not is_there(workspace, place):
        return []
    with os_errors_as_results("list", place):
        folder = workspace.resolve(place)
        with workspace.folder(folder) as descriptor:
            names = sorted(os.listdir(descriptor))  # noqa: PTH208
    paths = (PurePosixPath(place, name) for name in names)
    # A file in lower case is looked for too, so that its author hears why it is not used.
    spellings = (SKILL_FILE, SKILL_FILE.lower(), SKILL_FILE.capitalize())
    return [path for path in paths if any(is_there(workspace, str(path / name)) for name in spellings)]


def _read_skill(workspace: Workspace, folder: PurePosixPath) -> Skill:
    path = str(folder / SKILL_FILE)
    text = read_text(workspace, path, MAX_SKILL_BYTES)
    try:
        front, body = _split(text)
        name, description = _fields(front, folder.name)
    except ValueError as error:
        raise ToolError(f"{path}: {error}.") from None
    return Skill(name, description, workspace.resolve(str(folder)), body.strip())


def _split(text: str) -> tuple[str, str]:
    parts = _FENCE.split(text, maxsplit=2)
    if len(parts) < 3 or parts[0].strip():
        raise ValueError("it must start with YAML front matter, between two lines of ---")
    if len(parts[1].encode()) > _MAX_FRONT_MATTER:
        raise ValueError(f"its front matter is over {_MAX_FRONT_MATTER // KIB} KiB")
    # The blank lines before it stay, so that an error gives the file's own line number.
    return "\n" * parts[0].count("\n") + parts[1], parts[2]


def _fields(front: str, folder_name: str) -> tuple[str, str]:
    # Imported late, since most deployments have no skills.
    import yaml

    try:
        # It builds only text, lists and maps: `name: 2048` stays text.
        fields = yaml.load(front.replace("\N{NO-BREAK SPACE}", " "), Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(
            f"its front matter is not YAML{where} ({error.problem}); quote any value that has a colon"
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"its front matter is not YAML ({one_line(error)})") from None
    for key in ("name", "description"):
        if not (isinstance(fields, dict) and isinstance(fields.get(key), str) and fields[key].strip()):
            raise ValueError(f"its front matter needs a {key}, as text")
    name, description = _normal(fields["name"]), " ".join(storable(fields["description"]).split())
    if len(name) > _MAX_NAME or not _NAME.fullmatch(name) or name != name.lower():
        raise ValueError(f"its name must be 1 to {_MAX_NAME} lower-case letters, digits and single hyphens")
    if name != _normal(folder_name):
        raise ValueError(f"its name, {name}, must be that of its folder")
    if len(description) > _MAX_DESCRIPTION:
        raise ValueError(f"its description has {len(description)} characters, over {_MAX_DESCRIPTION}")
    return name, description


def _normal(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip()
