"""Skills: folders with a SKILL.md, and the `read_skill` tool that loads one.

Many published skills break the Agent Skills specification and work in other agents, so whatever can be
understood is loaded.
"""

import contextlib
import io
import itertools
import os
import re
import stat
import unicodedata
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import Field

from pilothouse._common.decoding import GIVE_ENCODING
from pilothouse._common.limits import KIB
from pilothouse._common.text import storable
from pilothouse._gates.credential_files import UNWALKED
from pilothouse.config._agents import USUAL_SKILLS, ContextConfig
from pilothouse.tools import Tool, ToolContext, ToolError, tool
from pilothouse.v1.inventory_pb2 import TOOL_ORIGIN_BUILT_IN
from pilothouse_tools.backends.base import Backend, Setup
from pilothouse_tools.backends.builtin import page_limit
from pilothouse_tools.backends.builtin.files import page
from pilothouse_tools.backends.builtin.workspace import (
    Encoding,
    Workspace,
    approval_reason,
    errors_as_results,
)

_LISTED_FILES = 50

SKILL_FILE = "SKILL.md"
MAX_SKILL_BYTES = 256 * KIB
MAX_SKILLS = 100
# Collections sort their skills into folders by subject.
_MAX_DEPTH = 4
_MAX_FOLDERS = 2000
_MAX_NAME = 64
_MAX_DESCRIPTION = 1024
# The YAML parser is slow, and no more than the start of a longer value is used.
_MAX_ENTRY = 8 * KIB
_COMMENTS = re.compile(r"(?:\s*+<!--.*?-->)*+\s*+", re.DOTALL)
_FENCE = re.compile(r"^---+[^\S\n]*$", re.MULTILINE)
# A key, and all up to the next line that starts with a key or a comment.
_ENTRY = re.compile(r"""^["']?([\w-]+)["']?[ \t]*:(.*(?:\n(?!["']?[\w-]+["']?[ \t]*:|#).*)*)""", re.MULTILINE)


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    # Resolved.
    folder: Path
    body: str


@dataclass
class SkillCatalog:
    skills: dict[str, Skill] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def find(self, name: str) -> Skill | None:
        """Skills refer to each other by their folders too."""
        name = _normal_name(name)
        by_folder = (skill for skill in self.skills.values() if _normal_name(skill.folder.name) == name)
        return self.skills.get(name) or next(by_folder, None)


class SkillsBackend(Backend):
    origin = TOOL_ORIGIN_BUILT_IN
    reads_project = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        limit, not_credentials = page_limit(setup.config), setup.config.tools.not_credentials
        self._tools = {
            name: [skill_tool(agent.context, setup.protected, limit, not_credentials)]
            for name, agent in setup.config.agents.items()
            if agent.context.skills
        }

    def agent_tools(self, agent: str) -> list[Tool]:
        return self._tools.get(agent, [])


def skill_tool(
    config: ContextConfig, protected: Sequence[Path], limit: int, not_credentials: Sequence[str] = ()
) -> Tool:
    def find(context: ToolContext, name: str) -> tuple[Workspace, Skill]:
        workspace = Workspace(context.workspace, protected, not_credentials)
        catalog = find_skills(workspace, config)
        if skill := catalog.find(name):
            return workspace, skill
        known = f"No skill {name!r} can be loaded. The skills are: {', '.join(catalog.skills) or 'none'}."
        raise ToolError(" ".join([known, *catalog.problems]))

    @tool(read_only=True, parallel_safe=True)
    def read_skill(
        context: ToolContext,
        name: str,
        path: Annotated[str, Field(description="Relative to the skill's folder")] = SKILL_FILE,
        start_line: int = 1,
        encoding: Encoding = "",
    ) -> str:
        """Load a skill's instructions, or another file of that skill."""
        workspace, skill = find(context, name)
        if path in ("", SKILL_FILE):
            text = _instructions(workspace, skill)
        else:
            text = _SkillFolder(workspace, skill, protected).read_text(
                path,
                MAX_SKILL_BYTES,
                encoding or config.encoding,
                approved=context.approved,
                if_not_text=GIVE_ENCODING,
            )
        return page(io.StringIO(text), start_line, 0, limit)

    def reason(context: ToolContext, arguments: dict[str, Any]) -> str:
        if (path := arguments.get("path", "")) in ("", SKILL_FILE):
            return ""
        return approval_reason(
            lambda: _SkillFolder(*find(context, arguments["name"]), protected).resolve_file(path)
        )

    read_skill.ask_if = reason
    return read_skill


class _SkillFolder(Workspace):
    label = "the skill's folder"

    def __init__(self, workspace: Workspace, skill: Skill, protected: Sequence[Path]) -> None:
        super().__init__(skill.folder, protected)
        # A file's other names may be anywhere in the workspace.
        self.credentials = workspace.credentials


def _instructions(workspace: Workspace, skill: Skill) -> str:
    folder = workspace.shown(skill.folder)
    with errors_as_results("list", folder):
        found = (
            workspace.shown(entry.path).removeprefix(f"{folder}/")
            for entry in workspace.files_under(skill.folder, "*")
            if entry.real.is_relative_to(skill.folder)
        )
        others = (file for file in found if file.casefold() != SKILL_FILE.casefold())
        files = list(itertools.islice(others, _LISTED_FILES + 1))
    if not files:
        return skill.body
    listed = ", ".join(files[:_LISTED_FILES]) + (", and more" if files[_LISTED_FILES:] else "")
    return f"{skill.body}\n\n[This skill is in {folder} in the workspace. Its other files: {listed}]"


def find_skills(workspace: Workspace, config: ContextConfig) -> SkillCatalog:
    """Of two skills with one name, the one in the earlier place counts."""
    catalog = SkillCatalog()
    paths: list[PurePosixPath] = []
    for place in config.skills:
        if place in USUAL_SKILLS and not workspace.has(place):
            continue
        try:
            paths += _skill_files(workspace, PurePosixPath(place), catalog.problems)
        except ToolError as error:
            catalog.problems.append(str(error))
    if len(paths) > MAX_SKILLS:
        catalog.problems.append(
            f"Only {MAX_SKILLS} skills are read: {paths[MAX_SKILLS].parent} and later ones are not."
        )
    for path in paths[:MAX_SKILLS]:
        try:
            skill = _read_skill(workspace, path, config.encoding)
        except ToolError as error:
            catalog.problems.append(str(error))
            continue
        if (first := catalog.skills.setdefault(skill.name, skill)).folder != skill.folder:
            catalog.problems.append(
                f"{path.parent} has the same name as {workspace.shown(first.folder)}, which is used."
            )
    return catalog


def _skill_files(workspace: Workspace, place: PurePosixPath, problems: list[str]) -> Iterator[PurePosixPath]:
    """The shallowest first. A skill's own folders are not searched."""
    waiting = deque([(place, 0)])
    for _ in range(_MAX_FOLDERS):
        folder, depth = waiting.popleft()
        try:
            names, folders = _listing(workspace, folder)
        except ToolError:
            if not depth:
                raise
            # Reading it gives the cause.
            names, folders = [SKILL_FILE] if workspace.has(str(folder / SKILL_FILE)) else [], []
        own = [name for name in names if name.casefold() == SKILL_FILE.casefold()]
        if own:
            yield folder / own[0]
        if depth < _MAX_DEPTH and not (own and depth):
            waiting += ((folder / name, depth + 1) for name in folders if name not in UNWALKED)
        if not waiting:
            return
    problems.append(f"Only {_MAX_FOLDERS} folders of {place} are searched for skills.")


def _listing(workspace: Workspace, folder: PurePosixPath) -> tuple[list[str], list[str]]:
    """All names, and those that may be folders."""
    with errors_as_results("list", str(folder)), workspace.folder(workspace.resolve(str(folder))) as opened:
        names = sorted(os.listdir(opened))  # noqa: PTH208
        modes = (os.stat(name, dir_fd=opened, follow_symlinks=False).st_mode for name in names)
        return names, [
            name for name, mode in zip(names, modes, strict=True) if stat.S_ISDIR(mode) or stat.S_ISLNK(mode)
        ]


def _read_skill(workspace: Workspace, path: PurePosixPath, encoding: str) -> Skill:
    front, body = _split_front_matter(workspace.read_text(str(path), MAX_SKILL_BYTES, encoding), path)
    entries = {key.lower(): value for key, value in _ENTRY.findall(front.replace("\N{NO-BREAK SPACE}", " "))}
    folder = workspace.resolve(str(path.parent))
    name = _normal_name(_value(entries.get("name", ""))) or _normal_name(path.parent.name or folder.name)
    description = _value(entries.get("description", "")) or _one_line(body.partition("\n")[0].strip("# "))
    if not description:
        raise ToolError(f"{path} has no description and no text. Say what the skill is for.")
    if len(description) > _MAX_DESCRIPTION:
        description = description[: _MAX_DESCRIPTION - 1] + "…"
    return Skill(name, description, folder, body)


def _split_front_matter(text: str, path: PurePosixPath) -> tuple[str, str]:
    """The front matter, if there is any, and the body. A licence in a comment may come before both."""
    comments = _COMMENTS.match(text)
    text = text[comments.end() if comments else 0 :]
    if not _FENCE.match(text):
        return "", text.strip()
    _, front, *body = _FENCE.split(text, maxsplit=2)
    if not body:
        raise ToolError(f"{path}: its front matter has no end. Add a line of --- after it.")
    indent = re.match(r"\s*\n([ \t]*)", front)
    return front.replace(f"\n{indent[1] if indent else ''}", "\n"), body[0].strip()


def _value(entry: str) -> str:
    """Each is parsed alone, so that a mistake in another key does no harm.

    What YAML refuses or takes for a list, such as `Use when: asked` or `[Beta]`, is meant as it stands.
    """
    # Imported late, since most deployments have no skills.
    import yaml

    entry = entry[:_MAX_ENTRY].strip(" \t")
    # In unquoted text, YAML would drop all from a " #" on, as in "Fixes issue #12".
    if entry.lstrip().startswith(("'", '"', "|", ">")) or not re.search(r"\s#\S", entry):
        with contextlib.suppress(yaml.YAMLError, RecursionError, ValueError):
            # It builds only text, lists and maps: `name: 2048` stays text.
            if isinstance(value := yaml.load(f"key: {entry}", Loader=yaml.BaseLoader)["key"], str):
                return _one_line(value)
    text = _one_line(re.sub(r"\A[|>][+-]?[ \t]*\n", "", entry))
    return text[1:-1] if text[:1] in ("'", '"') and text[:1] == text[-1:] else text


def _one_line(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", storable(text)).split())


def _normal_name(name: str) -> str:
    """In the specification's form: `PDF Tools` is `pdf-tools`."""
    words = re.split(r"[\s!-/:-@\[-`{-~]+", _one_line(unicodedata.normalize("NFKC", name)).lower())
    return "-".join(filter(None, words))[:_MAX_NAME].rstrip("-")
