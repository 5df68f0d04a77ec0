"""Gives the model the workspace's instructions and skills."""

from pilothouse_runner.aides.aide import Aide


class WorkspaceNotes(Aide):
    pass
