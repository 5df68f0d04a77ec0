"""Code as a user would keep it: in a module beside the config, or copied from a page of the docs."""

import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


@dataclass(frozen=True)
class Block:
    language: str
    # The file that the reader is to save it as: a word after the language, or a first line such as "# a.py".
    file: str | None
    text: str


def write_module(monkeypatch, file, source):
    """Whatever importing it does to this process is undone after the test."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(source)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, file.stem, None)
    del sys.modules[file.stem]


@cache
def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    for token in parsed(page):
        if token.type in ("fence", "code_block"):
            language, _, file = token.info.partition(" ")
            if comment := re.match(r"(?:#|//) ([\w./-]+\.\w+)[,\n]", token.content):
                file = comment[1]
            yield Block(language, file or None, token.content)


def documented(page, language, containing):
    """The one code block of a page that holds this text."""
    [block] = [b for b in blocks(DOCS / page) if b.language == language and containing in b.text]
    return block.text
