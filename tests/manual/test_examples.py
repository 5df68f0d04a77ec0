"""Every Python, shell and TOML block of the manual is run, unless its page's entry says why not."""

from importlib import import_module
from itertools import zip_longest
from pathlib import Path

import pytest

from pilothouse import ConfigError
from tests.cli.harness import Cli
from tests.judge.harness import READER
from tests.manual.reader import CODE, DATA, Page, reading
from tests.support.user_code import PAGES, ROOT, Block, blocks

ENTRIES = {
    name: page
    for file in sorted(Path(__file__).parent.glob("*_pages.py"))
    for name, page in import_module(f"tests.manual.{file.stem}").ENTRIES.items()
}
NAMES = [str(page.relative_to(ROOT)) for page in PAGES]


@pytest.fixture
def cli(tmp_path, model):
    return Cli(tmp_path, model)


def to_follow(name):
    page = ENTRIES.get(name, Page())
    left_out = page.run_by | page.not_run
    return [
        block
        for block in blocks(ROOT / name)
        if block.language == "toml" or not any(text in block.text for text in left_out)
    ]


def with_marks(name):
    reads = ENTRIES.get(name, Page()).variables.get("PILOTHOUSE_READER") == "true"
    return pytest.param(name, marks=[pytest.mark.models(reader=READER)] if reads else [])


@pytest.mark.parametrize(
    "name", [with_marks(name) for name in NAMES if any(b.language in CODE for b in to_follow(name))]
)
async def test_the_examples_of(name, cli, model):
    page, followed = ENTRIES.get(name, Page()), to_follow(name)
    model.script(*page.replies)

    async with reading(cli, with_model=bool(page.replies), **page.variables) as reader:
        for file, content in page.files.items():
            reader.save(file, content)
        for block, next_block in zip_longest(followed, followed[1:]):
            await reader.follow(block, next_block)

    assert (len(model.requests), model.invalid) == (len(page.replies), [])


@pytest.mark.parametrize("name", NAMES)
def test_no_block_escapes_by_its_language_or_as_a_module_that_nothing_uses(name):
    assert {block.language for block in blocks(ROOT / name)} <= CODE | DATA
    followed = to_follow(name)
    for module in (block for block in followed if block.language == "python" and block.file):
        assert any(Path(module.file).stem in block.text for block in followed if block != module), module.file
        assert any(block.language in CODE - {"toml"} and not block.file for block in followed), module.file


@pytest.mark.parametrize("name", ENTRIES)
def test_no_exception_is_stale(name):
    page = ENTRIES[name]
    for text in page.run_by | page.not_run:
        assert any(text in block.text for block in blocks(ROOT / name)), text
    for test in page.run_by.values():
        assert Path(name).name in (ROOT / test).read_text(), test


@pytest.mark.parametrize(
    ("wrong", "shown"),
    [
        (Block("sh", None, "false\ntrue\n"), None),
        (Block("console", None, "$ echo one\ntwo\n"), None),
        (Block("console", None, "$ false\n"), None),
        (Block("python", None, "raise SystemExit(1)\n"), None),
        (Block("python", None, "print(1)\n"), Block("text", None, "2\n")),
        (Block("toml", None, "[agents.a]\ntols = []\n"), None),
    ],
)
async def test_a_wrong_example_fails(cli, wrong, shown):
    async with reading(cli, with_model=False) as reader:
        with pytest.raises(ConfigError if wrong.language == "toml" else AssertionError):
            await reader.follow(wrong, shown)
