"""Code as a user would keep it: in a module beside the config, or copied from a page of the docs."""

import re
import sys
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


@cache
def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def write_module(monkeypatch, file, source):
    """Whatever importing it does to this process is undone after the test."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(source)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, file.stem, None)
    del sys.modules[file.stem]


def documented(page, language, containing):
    """The one code block of a page that holds this text."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    [block] = [block for block in blocks if containing in block]
    return block
