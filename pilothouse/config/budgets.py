"""[agents.NAME.budget]"""

from typing import TYPE_CHECKING

from pydantic import Field

from pilothouse.config.delegation import descendants
from pilothouse.config.section import Section

if TYPE_CHECKING:
    from pilothouse.config.schema import Config


class AllowanceConfig(Section):
    steps: int | None = Field(default=None, gt=0, lt=2**63)
    tokens: int | None = Field(default=None, gt=0, lt=2**63)
    cost: float | None = Field(default=None, gt=0)
    seconds: float | None = Field(default=None, gt=0)


class BudgetConfig(Section):
    turn: AllowanceConfig = AllowanceConfig()
    session: AllowanceConfig = AllowanceConfig()


def check_budgets(config: "Config") -> None:
    """Raises ValueError for what only the whole config shows."""
    for name, agent in config.agents.items():
        for scope in ("turn", "session"):
            if getattr(agent.budget, scope).cost and (unpriced := unpriced_models(config, name)):
                raise ValueError(
                    f"agents.{name}.budget.{scope}.cost would not count the model {unpriced[0]}; "
                    f"give models.{unpriced[0]} a price, or limit tokens instead"
                )


def unpriced_models(config: "Config", agent: str) -> list[str]:
    """Of those that the agent and its descendants may ask."""
    asked = [m for name in (agent, *descendants(config.agents, agent)) for m in _models_of(config, name)]
    found = [name for name in dict.fromkeys(asked) if name in config.models]
    for name in found:
        if (fallback := config.models[name].fallback) in config.models and fallback not in found:
            found.append(fallback)
    return [name for name in found if config.models[name].price is None]


def _models_of(config: "Config", name: str) -> list[str]:
    agent, first = config.agents[name], next(iter(config.models), "")
    if agent.decision:
        return [model or first for model in agent.decision.models.values()]
    models = [agent.model or first, agent.compaction.model]
    if agent.router.mode == "enforce":
        models += agent.router.models or [each for each, model in config.models.items() if model.description]
    return models
