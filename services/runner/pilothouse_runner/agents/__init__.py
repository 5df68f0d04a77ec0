"""The kinds of agent. Each implements `Agent` from base.py, and has one entry here."""

from pkgutil import resolve_name

from pilothouse_runner.agents.base import Agent, AgentFactory, Resources

# By `AgentKind.name`. A kind is imported only if the config has an agent of it, so that nobody pays for the
# libraries of another.
KINDS = {
    "model": "pilothouse_runner.agents.model:ModelAgent",
    "hosted": "pilothouse_runner.agents.hosted:FrameworkAgent",
    "workflow": "pilothouse_runner.agents.workflow:WorkflowAgent",
    "decision": "pilothouse_runner.agents.decision:DecisionAgent",
}


def prepare_agents(resources: Resources) -> dict[str, AgentFactory]:
    """By agent name."""
    factories = {}
    for name, config in resources.config.agents.items():
        kind: type[Agent] = resolve_name(KINDS[config.kind.name])
        factories[name] = kind.prepare(resources, name)
    return factories
