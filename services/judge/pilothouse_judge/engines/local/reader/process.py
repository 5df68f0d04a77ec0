"""Starts the reader's process, and talks to it. `worker.py` is the other side."""

import asyncio
import contextlib
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pilothouse.errors import unavailable
from pilothouse_judge.progress import Progress

if TYPE_CHECKING:
    from pilothouse_judge.engines.local.reader.tokens import Inputs

_WORKER = "pilothouse_judge.engines.local.reader.worker"
_LINE_BYTES = 2**24
_EXIT_SECONDS = 2


class ReaderProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._process = process
        self._input, self._output = process.stdin, process.stdout
        self._unanswered = 0

    @classmethod
    async def start(cls, name: str, base: Path, threads: int) -> "ReaderProcess":
        # -P keeps the user's files off the import path. In a session of its own, it gets no Ctrl-C.
        command = [sys.executable, "-P", "-m", _WORKER, name, str(base), str(threads)]
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | {"HF_HUB_VERBOSITY": "error", "OPENBLAS_NUM_THREADS": "1"},
            limit=_LINE_BYTES,
            start_new_session=True,
        )
        return cls(process)

    @property
    def has_ended(self) -> bool:
        return self._process.returncode is not None or self._output.at_eof()

    async def loaded(self, progress: Progress) -> Path:
        """Waits until the model is open, and returns its tokenizer's file. Raises Refused."""
        while "progress" in (message := await self._receive()):
            progress(*message["progress"])
        if "refused" in message:
            raise unavailable(*message["refused"])
        return Path(message["tokenizer"])

    async def run(self, inputs: "Inputs") -> list[list[float]]:
        """One call at a time. It may be cancelled."""
        # Sending at once would let abandoned work pile up in the pipe.
        while self._unanswered:
            await self._answer()
        if not self._input.is_closing():
            self._input.write(json.dumps(asdict(inputs)).encode() + b"\n")
        self._unanswered += 1
        return await self._answer()

    async def close(self) -> None:
        self._input.close()
        with contextlib.suppress(ProcessLookupError):
            self._process.terminate()
            try:
                await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
            except TimeoutError:
                self._process.kill()
                await self._process.wait()

    async def _answer(self) -> list[list[float]]:
        rows: list[list[float]] = (await self._receive())["rows"]
        self._unanswered -= 1
        return rows

    async def _receive(self) -> dict[str, Any]:
        line = await self._output.readline()
        if not line.endswith(b"\n"):
            raise unavailable(
                f"the reader's process ended with status {await self._process.wait()}",
                "try again; if it ran out of memory, set judge.reader to a smaller model",
            )
        message: dict[str, Any] = json.loads(line)
        return message
