"""Every relative link of the manual, and every page that the source names, leads somewhere."""

import re
from functools import cache
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from tests.support.user_code import DOCS, PAGES, ROOT, parsed


@cache
def anchors(page):
    """As GitHub makes them from the headings."""
    headings = [text.content for token, text in pairwise(parsed(page)) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link and image."""
    for token in parsed(page):
        for child in token.children or ():
            target = urlsplit(child.attrs.get("href") or child.attrs.get("src") or "none:")
            if not target.scheme:
                yield (page.parent / target.path).resolve() if target.path else page, target.fragment


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_and_anchor_resolves(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_each_page_and_picture_is_linked_from_another_page():
    linked = {file for page in PAGES for file, _ in links(page) if file != page}
    assert {file for file in DOCS.rglob("*") if file.is_file()} <= linked


def test_each_page_that_the_source_names_exists():
    sources = [
        file for folder in ("pilothouse", "services", "chaos") for file in (ROOT / folder).rglob("*.py")
    ]
    named = {name for file in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert named and not [name for name in named if not (ROOT / name).exists()]
