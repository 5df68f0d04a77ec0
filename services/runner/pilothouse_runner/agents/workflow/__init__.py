"""The workflow kind of agent: a user's async function, whose awaits are the calls of its steps."""

from pilothouse_runner.agents.workflow.agent import WorkflowAgent

__all__ = ["WorkflowAgent"]
