"""What the config sets for each agent's sessions, in the form that the core takes."""

from pilothouse.config import Config
from pilothouse.v1.events_pb2 import Budget
from pilothouse_session.core.draft import NO_TERMS, Terms


class TermsByAgent:
    def __init__(self, config: Config) -> None:
        self._terms = {
            name: Terms(Budget(**agent.budget.model_dump(exclude_defaults=True)), agent.max_children)
            for name, agent in config.agents.items()
        }

    def __getitem__(self, agent: str) -> Terms:
        """A session may outlive its agent."""
        return self._terms.get(agent, NO_TERMS)
