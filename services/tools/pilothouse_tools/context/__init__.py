"""What an agent takes from its workspace: instructions and skills."""

from collections.abc import Sequence
from pathlib import Path

from pilothouse.config import Config
from pilothouse.tools import Tool
from pilothouse.v1.tools_pb2 import ReadWorkspace, WorkspaceContext
from pilothouse_tools.folders import Folders
from pilothouse_tools.tenants import Tenants


class WorkspaceReader:
    def __init__(self, config: Config, folders: Folders, tenants: Tenants, protected: Sequence[Path]) -> None:
        self._config = config

    async def read(self, agent: str, request: ReadWorkspace) -> WorkspaceContext:
        raise NotImplementedError


def context_tools(config: Config, agent: str, protected: Sequence[Path]) -> list[Tool]:
    return []
