"""Reads a file that a person wrote for the model."""

import codecs
import os

from pilothouse.limits import KIB
from pilothouse.tools import ToolError
from pilothouse_tools.builtins.workspace import Workspace, os_errors_as_results


def read_text(workspace: Workspace, path: str, limit: int) -> str:
    """With plain line ends. Raises ToolError, which names the file and the cause."""
    with (
        os_errors_as_results("read", path),
        os.fdopen(workspace.open(workspace.resolve_file(path)), "rb") as file,
    ):
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ToolError(f"{path} is over the limit of {limit // KIB} KiB. Shorten it.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ToolError(f"{path} is not UTF-8 text, at line {line}. Save it as UTF-8.") from None
    if "\0" in text:
        raise ToolError(f"{path} holds NUL bytes. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_there(workspace: Workspace, path: str) -> bool:
    """A link counts wherever it leads, so that its refusal is reported."""
    return os.path.lexists(workspace.root / path)
