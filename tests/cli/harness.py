"""Runs `pilothouse` as a person would: in a process of its own, in a folder of its own."""

import asyncio
import json
import os
import shlex
import sys
import termios
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

import pexpect
import tomli_w
from pexpect.fdpexpect import fdspawn

from pilothouse import event_type
from pilothouse._common.data_folder import DataFolder
from tests.support import audit
from tests.support.servers import free_port

PROGRAM = (sys.executable, "-m", "pilothouse")


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def documents(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def offered(self, name):
        """The arguments of the first `pilothouse NAME …` that it printed."""
        line = next(line for line in (self.out + self.err).splitlines() if f"pilothouse {name} " in line)
        return shlex.split(line[line.index(f"pilothouse {name} ") :])[1:]

    def assert_refused(self, code, *phrases):
        assert (self.code, self.out) == (code, ""), self.err
        (line,) = self.err.splitlines()
        assert line.startswith("pilothouse: ")
        for phrase in phrases:
            assert str(phrase) in line


class Terminal:
    def __init__(self, process, descriptor):
        self.process = process
        self.screen = fdspawn(descriptor, encoding="utf-8", timeout=60)
        self.seen = ""

    async def expect(self, text):
        await asyncio.to_thread(self.screen.expect_exact, text)
        self.seen += self.screen.before + ("" if text is pexpect.EOF else text)

    def type(self, keys):
        self.screen.send(keys)

    async def exit_code(self):
        await self.expect(pexpect.EOF)
        return await self.process.wait()


class Cli:
    def __init__(self, folder, model):
        self.folder = folder
        self.model = model
        self.data = DataFolder(folder / ".pilothouse")
        self.config_file = folder / "pilothouse.toml"
        inherited = ("OPENAI_", "OLLAMA_", "PILOTHOUSE_", "FORCE_COLOR", "PYTHONDONTWRITEBYTECODE")
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(inherited)
        }
        self.environment |= {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "TERM": "xterm", "NO_COLOR": "1"}
        self.environment["PILOTHOUSE_READER"] = "false"
        self.deleted_logs = {}
        # Clear it when requests go somewhere other than the scripted model.
        self.every_answer_was_requested = True
        self._processes = []
        self._terminals = []

    def configure(self, agent=None, model=None, **sections):
        main = {"base_url": self.model.url, "model": "scripted", "first_retry_delay": 0.01, **(model or {})}
        document = {
            "models": {"main": main},
            "agents": {"assistant": {"instructions": "Be brief.", "tools": ["*"], **(agent or {})}},
            **sections,
        }
        self.config_file.write_text(tomli_w.dumps(document))

    async def spawn(self, *arguments, program=PROGRAM, stdin=DEVNULL, stdout=PIPE, **variables):
        process = await asyncio.create_subprocess_exec(
            *program,
            *map(str, arguments),
            stdin=stdin,
            stdout=stdout,
            stderr=PIPE,
            cwd=self.folder,
            env=self.environment | variables,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    async def __call__(self, *arguments, stdin="", **options):
        return await finish(await self.spawn(*arguments, stdin=PIPE, **options), stdin)

    async def in_terminal(self, *arguments):
        ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (40, 200))
        program = (sys.executable, Path(__file__).with_name("on_terminal.py"), os.ttyname(theirs))
        process = await self.spawn(*arguments, program=program)
        # Its pipe closes once it has the terminal open.
        await process.stdout.read()
        os.close(theirs)
        self._terminals.append(Terminal(process, ours))
        return self._terminals[-1]

    @property
    def logs(self):
        return audit.stored_logs(self.data.database) if self.data.database.exists() else {}

    def logged(self, kind):
        events = [event for log in self.logs.values() for event in log if event_type(event) == kind]
        return [getattr(event, event.WhichOneof("body")) for event in events]

    def said_to_model(self, request=-1):
        return [
            item["content"] for item in self.model.requests[request]["messages"] if item["role"] != "system"
        ]

    async def close(self):
        for process in self._processes:
            if process.returncode is None:
                process.kill()
            await process.wait()
        for terminal in self._terminals:
            terminal.screen.close()


async def finish(process, stdin=""):
    out, err = await process.communicate(stdin.encode() if process.stdin else None)
    return Ran(process.returncode, (out or b"").decode(), err.decode())


async def read_until(stream, text):
    return (await stream.readuntil(text.encode())).decode()


async def until(client, session_id, kind):
    async with aclosing(client.watch(session_id)) as events:
        return await anext(event async for event in events if event_type(event) == kind)
