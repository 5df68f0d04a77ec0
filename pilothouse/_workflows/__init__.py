"""Workflows as their authors see them. The runner's `agents.workflow` runs them."""

from pilothouse._workflows.declaration import Workflow, workflow
from pilothouse._workflows.flow import Flow
from pilothouse._workflows.results import CallFailed

__all__ = ["CallFailed", "Flow", "Workflow", "workflow"]
