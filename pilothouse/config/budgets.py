"""[agents.NAME.budget]"""

from typing import TYPE_CHECKING

from pydantic import Field

from pilothouse.config.section import Section

if TYPE_CHECKING:
    from pilothouse.config.schema import Config


class AllowanceConfig(Section):
    steps: int | None = Field(default=None, gt=0)
    tokens: int | None = Field(default=None, gt=0)
    cost: float | None = Field(default=None, gt=0)
    seconds: float | None = Field(default=None, gt=0)


class BudgetConfig(Section):
    turn: AllowanceConfig = AllowanceConfig()
    session: AllowanceConfig = AllowanceConfig()


def check_budgets(config: "Config") -> None:
    """Raises ValueError for what only the whole config shows."""
