"""Follows docs/guides/decision-agents.md in an empty folder."""

import os
import re
import sys
from pathlib import Path

from tests.cli.harness import finish

GUIDE = Path(__file__).parents[2] / "docs/guides/decision-agents.md"


def as_pattern(shown):
    """A line of "…" stands for any lines. Ids and confidences vary."""
    pattern = re.escape(shown).replace("…\\\n", r"(?:.*\n)*").replace("…", ".*")
    return re.sub(r"\d+%", r"\\d+%", pattern)


async def test_its_commands_print_what_it_shows(cli):
    cli.config_file.unlink()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    commands = 0
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```$", GUIDE.read_text(), re.MULTILINE | re.DOTALL):
        if language in ("toml", "python"):
            (cli.folder / re.match(r"# (\S+)", block)[1]).write_text(block)
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
                ran = await finish(await cli.spawn(f"{command} 2>&1", program=("sh", "-c"), PATH=path))
                assert re.fullmatch(as_pattern(shown), ran.out), f"$ {command}\n{ran.out}"
                assert ran.code == (3 if "needs approval" in shown else 0)
                commands += 1
    assert commands == GUIDE.read_text().count("\n$ ") > 0
