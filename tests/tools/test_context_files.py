"""AGENTS.md and SKILL.md as people write them, and the bounds of `read_skill`."""

import os

import pytest

from pilothouse.config.context import ContextConfig
from pilothouse.tools import ToolContext, ToolError
from pilothouse_tools.builtins.workspace import Workspace
from pilothouse_tools.context import read_context
from pilothouse_tools.context.skill_tool import skill_tool

CONFIG = ContextConfig(instructions=True, skills=True)
SKILL = "---\nname: {}\ndescription: Brews café.\n---\n\nBoil.\n\n---\n\nPour.\n"


def put(root, path, content):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_bytes(content.encode() if isinstance(content, str) else content)


def read(root, config=CONFIG, protected=()):
    return read_context(Workspace(root, protected), config)


async def load(root, limit=4096, protected=(), **arguments):
    body = skill_tool(CONFIG.skills, protected, limit).body
    return await body({"name": "brew", **arguments}, ToolContext("call", "ses", "agent", root))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(": ", ":\xa0"),
        lambda text: f"\n\n{text}\n\n",
        lambda text: text.replace("---\n", "--- \n", 2),
        lambda text: text.replace("Brews café.", ">\n  Brews\n  café.\nmetadata:\n  version: 1.0"),
    ],
)
async def test_however_they_are_saved_they_read_the_same(tmp_path, save):
    put(tmp_path, "AGENTS.md", save("Use tabs.\nNo café."))
    put(tmp_path, ".agents/skills/brew/SKILL.md", save(SKILL.format("brew")))
    found = read(tmp_path)
    assert found.instructions.endswith("AGENTS.md\n\nUse tabs.\nNo café.") and not found.problems
    assert [(skill.name, skill.description) for skill in found.skills] == [("brew", "Brews café.")]
    assert await load(tmp_path) == "Boil.\n\n---\n\nPour."


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# No front matter", "must start with YAML front matter"),
        ("---\nname: bad\n", "between two lines of ---"),
        ("---\n---\n", "needs a name"),
        ("---\nname: bad\ndescription: [a]\n---", "needs a description"),
        ("\n---\nname: bad\ndescription: Use when: always\n---", "not YAML at line 4"),
        ("---\nname: bad\ndescription: \x01\n---", "not YAML"),
        ("---\nname: " + "[" * 4000 + "\n---", "not YAML"),
        (SKILL.format("Bad"), "lower-case"),
        (SKILL.format("b--ad"), "single hyphens"),
        (SKILL.format("other"), "that of its folder"),
        (SKILL.format("bad").replace("café", "x" * 1024), "over 1024"),
        (SKILL.format("bad").encode("cp1252"), "not UTF-8 text, at line 3"),
        (SKILL.format("bad") + "x" * 256 * 1024, "limit of 256 KiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_malformed_skill_names_its_cause_and_spares_the_others(tmp_path, content, cause):
    put(tmp_path, "skills/bad/SKILL.md", content)
    put(tmp_path, "skills/2048/SKILL.md", SKILL.format(2048))
    put(tmp_path, "skills/README.md", "Not a skill.")
    found = read(tmp_path)
    [problem] = found.problems
    assert "skills/bad/SKILL.md" in problem and cause in problem
    assert [skill.name for skill in found.skills] == ["2048"]


def test_only_a_place_that_the_config_names_is_missed(tmp_path):
    assert read(tmp_path).ByteSize() == 0
    problems = read(tmp_path, ContextConfig(instructions=["RULES.md"], skills=["mine"])).problems
    assert [problem.partition(":")[0] for problem in problems] == ["Cannot read RULES.md", "Cannot list mine"]


def test_limits_and_a_name_that_is_taken(tmp_path):
    put(tmp_path, "AGENTS.md", "x" * (64 * 1024 + 1))
    for folder in (".agents/skills/s000", *(f"skills/s{n:03}" for n in range(100))):
        put(tmp_path, f"{folder}/SKILL.md", SKILL.format(folder[-4:]))
    found = read(tmp_path)
    assert (found.instructions, len(found.skills)) == ("", 99)
    for problem, cause in zip(found.problems, ["64 KiB", "s099 and later", "same name"], strict=True):
        assert cause in problem


async def test_nothing_outside_the_workspace_or_protected_is_read(tmp_path):
    root = tmp_path / "workspace"
    put(tmp_path, "away/SKILL.md", SKILL.format("away"))
    put(root, "skills/brew/SKILL.md", SKILL.format("brew"))
    put(root, "skills/brew/own.toml", "secret")
    (root / "skills/away").symlink_to(tmp_path / "away")
    (root / "AGENTS.md").symlink_to("skills/brew/own.toml")
    (root / "skills/pipe").mkdir()
    os.mkfifo(root / "skills/pipe/SKILL.md")
    protected = [root / "skills/brew/own.toml"]

    found = read(root, protected=protected)

    assert (found.instructions, [skill.name for skill in found.skills]) == ("", ["brew"])
    causes = ["own config or data", "outside the workspace", "not a regular file"]
    for problem, cause in zip(found.problems, causes, strict=True):
        assert cause in problem
    with pytest.raises(ToolError, match="own config or data"):
        await load(root, protected=protected, path="own.toml")


async def test_read_skill_lists_and_pages_the_skills_files_and_stays_among_them(tmp_path):
    put(tmp_path, "private.txt", "secret")
    put(tmp_path, "skills/brew/SKILL.md", SKILL.format("brew"))
    put(tmp_path, "skills/brew/references/heat.md", "one\ntwo\n")
    (tmp_path / "skills/brew/link").symlink_to(tmp_path / "private.txt")

    assert (await load(tmp_path)).endswith(
        "skills/brew in the workspace. Its other files: references/heat.md]"
    )
    assert "start_line=2" in await load(tmp_path, 5, path="references/heat.md")
    assert await load(tmp_path, 5, path="references/heat.md", start_line=2) == "two\n"
    for path in ("../../private.txt", "link", str(tmp_path / "private.txt")):
        with pytest.raises(ToolError, match="outside the skill's folder"):
            await load(tmp_path, path=path)
    with pytest.raises(ToolError, match="The skills are: brew"):
        await load(tmp_path, name="..")


@pytest.mark.parametrize(
    "given", [{"skills": ["../up"]}, {"instructions": ["/rules"]}, {"time_zone": "Mars/Olympus"}]
)
def test_a_bad_config_is_refused(given):
    with pytest.raises(ValueError, match=r"within the workspace|IANA"):
        ContextConfig(**given)
