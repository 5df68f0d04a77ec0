"""Follows a page from top to bottom in an empty folder, as its reader would. See docs/development.md."""

import os
import re
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from pilothouse.config import load_config
from tests.support.servers import free_port
from tests.support.user_code import ROOT

CODE = {"python", "sh", "console", "toml"}
DATA = {"", "text", "json", "jsonl", "csv", "yaml", "markdown", "sql", "js"}

_DONE = "\n--- exit status "
_UP = re.compile(r"^(pilothouse up\b[^#&\n]*).*\n?", re.MULTILINE)


@dataclass
class Page:
    """What a page needs beyond its own blocks. Both tables go by a text that the blocks hold."""

    # What the model answers, in order. With none, there is no model.
    replies: list = field(default_factory=list)
    # Files that the page takes the reader to have, by name.
    files: dict = field(default_factory=dict)
    # Environment variables that it takes the reader to have set.
    variables: dict = field(default_factory=dict)
    # The test file that runs those blocks.
    run_by: dict = field(default_factory=dict)
    # Why those blocks cannot run here.
    not_run: dict = field(default_factory=dict)


def matches(shown, printed):
    """An ellipsis stands for any text, or for any lines. Percentages vary."""
    pattern = re.escape(shown.strip() + "\n").replace("…\\\n", r"…").replace("…", ".*")
    return re.fullmatch(re.sub(r"\d+%", r"\\d+%", pattern), printed.strip() + "\n", re.DOTALL)


class Reader:
    """One shell serves the whole page, so its variables and its server last from block to block."""

    def __init__(self, shell, folder, model_url):
        self._shell = shell
        self._folder = folder
        self._model_url = model_url
        self._port, self._http_port = free_port(), free_port()
        self._addresses = {
            "http://127.0.0.1:11434/v1": model_url,
            "127.0.0.1:7400": f"127.0.0.1:{self._port}",
            "127.0.0.1:7480": f"127.0.0.1:{self._http_port}",
        }

    async def follow(self, block, next_block):
        text = self._local(block.text)
        if block.file:
            self.save(block.file, text)
        if block.language == "toml":
            # A hosted agent makes its model's client as its module is imported.
            with mock.patch.dict(os.environ, OPENAI_BASE_URL=self._model_url):
                load_config(self.save(block.file or "example.toml", text))
        elif block.language == "python" and not block.file:
            printed = await self._succeed(f"python {self.save('example.py', text).name}")
            if next_block and (next_block.language, next_block.file) == ("text", None):
                assert matches(next_block.text, printed), f"{text}\nprinted:\n{printed}"
        elif block.language == "sh":
            # Splitting at the pattern's group gives each `pilothouse up` a part of its own.
            for commands in filter(str.strip, _UP.split(text)):
                await self._succeed(commands)
        elif block.language == "console":
            assert text.startswith("$ "), text
            for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                failed, printed = await self._run(command)
                assert matches(shown, printed) and (shown or not failed), f"$ {command}\n{printed}"

    def save(self, name, content):
        file = self._folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    def _local(self, text):
        for documented, ours in self._addresses.items():
            text = text.replace(documented, ours)
        return text

    async def _succeed(self, commands):
        failed, printed = await self._run(commands)
        assert not failed, f"{commands}\nprinted:\n{printed}"
        return printed

    async def _run(self, commands):
        """Whether any of them failed, and all that they printed."""
        if up := _UP.match(commands):
            # It stays in the background, and the last line of its banner says that it is ready.
            commands = (
                f"exec 3< <(exec {up[1]} --port {self._port} --http-port {self._http_port} 2>.up.log)\n"
                "sed /Console/q <&3 | grep -B99 Console || { cat .up.log; false; }"
            )
        script = f"failed=0; {{\n{commands}\n}} </dev/null 2>&1; echo '{_DONE}'$failed\n"
        self._shell.stdin.write(script.encode())
        printed = (await self._shell.stdout.readuntil(_DONE.encode())).decode().removesuffix(_DONE)
        return int(await self._shell.stdout.readline()), printed


@asynccontextmanager
async def reading(cli, *, with_model, **variables):
    cli.config_file.unlink(missing_ok=True)
    (cli.folder / "examples").symlink_to(ROOT / "examples")
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if with_model:
        variables["OPENAI_BASE_URL"] = cli.model.url
    shell = await cli.spawn(program=("bash", "-o", "pipefail"), stdin=PIPE, PYTHONUNBUFFERED="1", **variables)
    shell.stdin.write(b"trap 'failed=1' ERR\n")
    try:
        yield Reader(shell, cli.folder, cli.model.url)
    finally:
        # The shell leads a process group of its own, which holds whatever the page left running.
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        await shell.wait()
