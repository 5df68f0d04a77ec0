"""`read_skill`: a skill's instructions, or another of its files."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from pilothouse.tools import Tool, ToolContext, ToolError, tool
from pilothouse_tools.builtins.read import page
from pilothouse_tools.builtins.workspace import Workspace, os_errors_as_results
from pilothouse_tools.context.skills import MAX_SKILL_BYTES, SKILL_FILE, Skill, find_skills
from pilothouse_tools.context.texts import read_text

_LISTED_FILES = 50


def skill_tool(places: Sequence[str], protected: Sequence[Path], limit: int) -> Tool:
    @tool(read_only=True, parallel_safe=True)
    def read_skill(
        context: ToolContext,
        name: str,
        path: Annotated[str, Field(description="Relative to the skill's folder")] = SKILL_FILE,
        start_line: int = 1,
    ) -> str:
        """Load a skill's instructions, or another file of that skill."""
        workspace = Workspace(context.workspace, protected)
        skill = _find(workspace, places, name)
        if path in ("", SKILL_FILE):
            text = _instructions(workspace, skill)
        else:
            text = read_text(_SkillFolder(skill.folder, protected), path, MAX_SKILL_BYTES)
        return page(io.StringIO(text), start_line, 0, limit)

    return read_skill


class _SkillFolder(Workspace):
    called = "the skill's folder"


def _find(workspace: Workspace, places: Sequence[str], name: str) -> Skill:
    shelf = find_skills(workspace, places, only=name)
    if shelf.skills:
        return next(iter(shelf.skills.values()))
    names = ", ".join(find_skills(workspace, places).skills) or "none"
    raise ToolError(" ".join([f"No skill {name!r} can be loaded. The skills are: {names}.", *shelf.problems]))


def _instructions(workspace: Workspace, skill: Skill) -> str:
    folder = workspace.shown(skill.folder)
    with os_errors_as_results("list", folder):
        found = (
            workspace.shown(entry.path).removeprefix(f"{folder}/")
            for entry in workspace.files_under(skill.folder, "*")
            if entry.real.is_relative_to(skill.folder)
        )
        files = list(itertools.islice((file for file in found if file != SKILL_FILE), _LISTED_FILES + 1))
    if not files:
        return skill.body
    listed = ", ".join(files[:_LISTED_FILES]) + (", and more" if files[_LISTED_FILES:] else "")
    return f"{skill.body}\n\n[This skill is in {folder} in the workspace. Its other files: {listed}]"
