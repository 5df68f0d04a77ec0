"""The file tools: `read_file`, `write_file`, `edit_file`, `list_files` and `search_files`."""

import contextlib
import errno
import io
import json
import os
import secrets
import signal
import stat
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Annotated, Any, TextIO
from weakref import WeakValueDictionary

import webencodings
from pydantic import Field

from pilothouse._common import decoding
from pilothouse._common.decoding import (
    UTF8,
    NotText,
    codec_name,
    decode,
    encode_like,
    plain_line_ends,
    text_stream,
)
from pilothouse._common.limits import KIB
from pilothouse._common.redaction import MARKER
from pilothouse._common.tasks import on_daemon_thread
from pilothouse.tools import Tool, ToolContext, ToolError, tool
from pilothouse_tools.backends.builtin import nofollow, search_process
from pilothouse_tools.backends.builtin.process import run_process
from pilothouse_tools.backends.builtin.workspace import (
    Encoding,
    Entry,
    FilePath,
    ImportedCode,
    Workspace,
    approval_reason,
    errors_as_results,
)

MAX_EDIT_BYTES = 8 * KIB * KIB
_TOO_LARGE = f"edit_file handles files of up to {MAX_EDIT_BYTES} bytes, before and after the edit."
LF, CR, CRLF = "\n", "\r", "\r\n"

SEARCH_SECONDS = 20
# What Python may need to start, and to read file names as this process does.
_SEARCH_ENVIRONMENT = ("LD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE")
_SEARCH_MODULES = (nofollow.__file__, decoding.__file__, str(Path(webencodings.__file__).parents[1]))

_locks: WeakValueDictionary[Path, threading.Lock] = WeakValueDictionary()
_locks_guard = threading.Lock()


class FileTools:
    """The model reads each tool method's docstring and signature, as the tool's description and schema."""

    def __init__(
        self, protected: Sequence[Path], not_credentials: Sequence[str], code: ImportedCode, limit: int
    ) -> None:
        self._protected = protected
        self._not_credentials = not_credentials
        self._code = code
        self._limit = limit

    def tools(self) -> list[Tool]:
        reading = tool(read_only=True, parallel_safe=True)
        return [
            self._guard_credentials(reading(self.read_file)),
            # Not idempotent: a second run after a crash could overwrite what someone wrote in between.
            self._guard_credentials(tool(self.write_file)),
            self._guard_credentials(tool(self.edit_file)),
            reading(self.list_files),
            self._guard_credentials(reading(self.search_files)),
        ]

    def read_file(
        self,
        context: ToolContext,
        path: FilePath,
        start_line: int = 1,
        end_line: Annotated[int, Field(description="0 reads to the end")] = 0,
        encoding: Encoding = "",
    ) -> str:
        """Read a text file."""
        if start_line < 0 or 0 < end_line < start_line:
            raise ToolError("Lines count from 1, and end_line cannot come before start_line.")
        with errors_as_results("read", path):
            workspace = self._workspace(context)
            real = workspace.resolve_file(path, approved=context.approved)
            with os.fdopen(workspace.open(real), "rb", buffering=0) as file:
                return page(text_stream(file.read, encoding or UTF8), start_line, end_line, self._limit)

    def write_file(self, context: ToolContext, path: FilePath, content: str, encoding: Encoding = "") -> str:
        """Create or overwrite a text file."""
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder. Name a file; its folders are created with it.")
        with errors_as_results("write", path):
            workspace = self._workspace(context)
            real = workspace.resolve_file(path, approved=context.approved)
            self._code.refuse_change(real, workspace)
            with _lock_for(real):
                old_start = b""
                # One that cannot be read has not been read with a secret hidden, either.
                with (
                    contextlib.suppress(FileNotFoundError, PermissionError),
                    os.fdopen(workspace.open(real), "rb") as old,
                ):
                    old_start = old.peek()
                    _keep_secrets(text_stream(old.read, encoding or UTF8), content, path)
                data = content.encode(codec_name(encoding)) if encoding else encode_like(old_start, content)
                with workspace.folder(real.parent, create=True) as folder:
                    _replace_file(folder, real.name, data)
        note = f" It holds the word {MARKER}, not any secret that this stood for." * (MARKER in content)
        return f"Wrote {len(data)} bytes to {path}.{note}"

    def edit_file(
        self,
        context: ToolContext,
        path: FilePath,
        old_text: str,
        new_text: str,
        replace_all: bool = False,
        encoding: Encoding = "",
    ) -> str:
        """Replace exact text in a file. old_text must occur once, unless replace_all is true."""
        if not old_text:
            raise ToolError("old_text is empty. Give the text to replace, or use write_file.")
        encoding = encoding or UTF8
        with errors_as_results("edit", path):
            workspace = self._workspace(context)
            real = workspace.resolve_file(path, approved=context.approved)
            self._code.refuse_change(real, workspace)
            with _lock_for(real):
                with os.fdopen(workspace.open(real), "rb") as file:
                    data = file.read(MAX_EDIT_BYTES + 1)
                text, count = _edit(_editable(data, encoding), old_text, new_text, replace_all)
                if len(edited := encode_like(data, text, encoding)) > MAX_EDIT_BYTES:
                    raise ToolError(_TOO_LARGE)
                with workspace.folder(real.parent) as folder:
                    _replace_file(folder, real.name, edited)
        return f"Replaced {count} occurrence{'' if count == 1 else 's'} in {path}."

    def list_files(
        self,
        context: ToolContext,
        path: FilePath = ".",
        glob: Annotated[str, Field(description="Find files in all subfolders, such as *.py")] = "",
    ) -> str:
        """List the files in a folder."""
        workspace = self._workspace(context)
        listing = bytearray()
        with errors_as_results("list", path):
            folder = workspace.resolve(path)
            for found in workspace.files_under(folder, glob) if glob else workspace.children(folder):
                line = f"{workspace.shown(found.path)}{'/' if stat.S_ISDIR(found.mode) else ''}\n".encode()
                if len(listing) + len(line) > self._limit:
                    return f"{listing.decode()}[... cut: there are more; narrow the path or the glob ...]"
                listing += line
        return listing.decode() or "(no files)"

    async def search_files(
        self,
        context: ToolContext,
        pattern: Annotated[str, Field(description="A regular expression")],
        path: FilePath = ".",
        glob: Annotated[str, Field(description="Only these files, such as *.py")] = "",
        encoding: Encoding = "",
    ) -> str:
        """Search the text of files. Returns path:line:text for each match."""

        def write_job(job: IO[str]) -> None:
            workspace = self._workspace(context)
            start = workspace.resolve(path)
            only = Entry(start, start, workspace.mode(start))
            if is_one_file := stat.S_ISREG(only.mode):
                workspace.resolve_file(path, approved=context.approved)
            search = {
                "pattern": pattern,
                "encoding": decoding.codec_name(encoding or decoding.UTF8),
                "is_one_file": is_one_file,
                "limit": self._limit,
                "seconds": SEARCH_SECONDS,
                "root": str(workspace.root),
            }
            print(json.dumps(search), file=job)
            for file in [only] if is_one_file else workspace.files_under(start, glob or "*"):
                is_skipped = not is_one_file and workspace.credentials.includes(file.path, file.real)
                parts = None if is_skipped else workspace.parts(file.real)
                print(json.dumps([parts, workspace.shown(file.path)]), file=job)
            job.seek(0)

        # On cancellation the file closes, which ends the walk at its next write.
        with errors_as_results("search", path), tempfile.TemporaryFile("w+") as job:
            await on_daemon_thread(lambda: write_job(job), "search-walk")
            # In a child process, as a backtracking pattern holds the GIL and cannot be interrupted.
            command = [sys.executable, "-I", "-S", "-W", "ignore", search_process.__file__, *_SEARCH_MODULES]
            environment = {name: os.environ[name] for name in _SEARCH_ENVIRONMENT if name in os.environ}
            code, output = await run_process(command, context, environment, self._limit, stdin=job)
        if code == -signal.SIGALRM:
            raise ToolError(
                f"The search stopped after {SEARCH_SECONDS:g} s. "
                f"Simplify the pattern or narrow the path.\n{output}"
            )
        if code:
            raise ToolError(output or f"The search failed with code {code}.")
        return output

    def _workspace(self, context: ToolContext) -> Workspace:
        return Workspace(context.workspace, self._protected, self._not_credentials)

    def _guard_credentials(self, file_tool: Tool) -> Tool:
        """Makes a call need an approval if its `path` leads to a credential file."""

        def reason(context: ToolContext, arguments: dict[str, Any]) -> str:
            workspace = self._workspace(context)
            return approval_reason(lambda: workspace.resolve_file(arguments.get("path", ".")))

        file_tool.ask_if = reason
        return file_tool


def page(file: TextIO, start_line: int, end_line: int, limit: int) -> str:
    taken = bytearray()
    number = 0
    for number, line in enumerate(_line_starts(file, limit + 1), 1):
        if number < start_line:
            continue
        data = line.encode()
        if len(taken) + len(data) > limit:
            if taken:
                return f"{taken.decode()}[... cut: read on with start_line={number} ...]"
            start = data[:limit].decode(errors="ignore")
            return f"{start}\n[... cut: line {number} is too long; read on with start_line={number + 1} ...]"
        taken += data
        if number == end_line:
            break
    if start_line > max(number, 1):
        raise ToolError(f"start_line is {start_line}, but the file ends at line {number}.")
    return taken.decode() or "(empty file)"


def _line_starts(file: TextIO, length: int) -> Iterator[str]:
    """Up to `length` characters of each line, so that one endless line cannot fill memory."""
    last = "\n"
    while piece := file.readline(length):
        # The length may fall within a CRLF.
        if last == "\n" or (last == "\r" and piece != "\n"):
            yield piece
        last = piece[-1]


def _keep_secrets(old: TextIO, content: str, path: str) -> None:
    """Each line with the marker must be in the file already.

    Comparing with the known secrets would not do: the runner and plugins hide others.
    """
    if MARKER not in content:
        return
    new = Counter(line for line in plain_line_ends(content).split("\n") if MARKER in line)
    with contextlib.suppress(NotText):
        while piece := old.readline(len(content) + 2):
            if (line := piece.rstrip("\r\n")) in new:
                new[line] -= 1
    if any(count > 0 for count in new.values()):
        raise ToolError(
            f"Not written: {MARKER} stands for a secret in {path}, which this would destroy. "
            "Change the other parts with edit_file."
        )


def _editable(data: bytes, encoding: str) -> str:
    if len(data) > MAX_EDIT_BYTES:
        raise ToolError(_TOO_LARGE)
    text = decode(data, encoding)
    # Some encodings have two spellings of one character.
    if encode_like(data, text, encoding) != data:
        raise ToolError(f"Saving the file as {encoding} would change other parts of it. Check the encoding.")
    return text


def _edit(data: str, old: str, new: str, replace_all: bool) -> tuple[str, int]:
    """The new text, and how often it replaced. All that it does not replace stays as it was."""
    # Models write LF whatever the file has, so matching ignores the difference.
    flat, old, new = map(plain_line_ends, (data, old, new))
    count = flat.count(old)
    if not count and MARKER in old:
        raise ToolError(f"old_text is not in the file, where {MARKER} stands for a secret. Edit around it.")
    if not count:
        raise ToolError("old_text is not in the file. Read the file and copy the text exactly, spaces too.")
    if not replace_all and flat.find(old) != flat.rfind(old):
        raise ToolError("old_text occurs more than once. Include the text around it, or set replace_all.")
    if len(data) + count * (len(new) - len(old)) > MAX_EDIT_BYTES:
        raise ToolError(_TOO_LARGE)

    usual_ending = _usual_ending(data)
    source, edited = io.StringIO(data, newline=""), io.StringIO(newline=LF)
    for kept in flat.split(old)[:-1]:
        edited.write(_read_original(source, kept))
        replaced = _read_original(source, old)
        edited.write(new.replace(LF, _usual_ending(replaced) if LF in old else usual_ending))
    return edited.getvalue() + source.read(), count


def _read_original(source: io.StringIO, flat: str) -> str:
    """Reads the text that `flat` stands for, with the line endings that it really has."""
    return "".join(islice(source, flat.count(LF))) + source.read(len(flat.rpartition(LF)[2]))


def _usual_ending(text: str) -> str:
    pairs = text.count(CRLF)
    counts = {LF: text.count(LF) - pairs, CRLF: pairs, CR: text.count(CR) - pairs}
    return max(counts, key=counts.__getitem__)


def _lock_for(path: Path) -> threading.Lock:
    """Sessions share a workspace, and two edits of one file at once would lose one."""
    with _locks_guard:
        return _locks.setdefault(path, threading.Lock())


def _replace_file(folder: int, name: str, data: bytes) -> None:
    """A reader, or a crash, finds the old content or the new and never a mix."""
    old = None
    with contextlib.suppress(FileNotFoundError):
        old = os.stat(name, dir_fd=folder, follow_symlinks=False)
    # A rename asks only for the folder's permission.
    if old and not os.access(name, os.W_OK, dir_fd=folder):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = f".pilothouse-{secrets.token_hex(8)}.tmp"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if old:
                with contextlib.suppress(OSError):  # Only root may give a file away.
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            os.fsync(descriptor)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
        raise
