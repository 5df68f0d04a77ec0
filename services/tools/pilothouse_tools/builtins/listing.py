"""`list_files`: what a folder holds, or the files below it that match a glob."""

import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from pilothouse.tools import Tool, ToolContext, tool
from pilothouse_tools.builtins.workspace import FilePath, Workspace, errors_as_results


def list_tool(protected: Sequence[Path], limit: int) -> Tool:
    @tool(read_only=True, parallel_safe=True)
    def list_files(
        context: ToolContext,
        path: FilePath = ".",
        glob: Annotated[str, Field(description="Find files in all subfolders, such as *.py")] = "",
    ) -> str:
        """List the files in a folder."""
        workspace = Workspace(context.workspace, protected)
        listing = bytearray()
        with errors_as_results("list", path):
            folder = workspace.resolve(path)
            for found in workspace.files_under(folder, glob) if glob else workspace.children(folder):
                line = f"{workspace.shown(found.path)}{'/' if stat.S_ISDIR(found.mode) else ''}\n".encode()
                if len(listing) + len(line) > limit:
                    return f"{listing.decode()}[... cut: there are more; narrow the path or the glob ...]"
                listing += line
        return listing.decode() or "(no files)"

    return list_files
