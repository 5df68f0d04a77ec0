"""The router: which model takes a turn."""

from typing import Any

from pilothouse._gates.judge_client import Decide, ask
from pilothouse.config import Config
from pilothouse.errors import ConfigError
from pilothouse.v1.events_pb2 import JudgeDecision


def question(config: Config, agent: str) -> dict[str, Any]:
    router = config.agents[agent].router
    names = router.models or [name for name, model in config.models.items() if model.description]
    for name in names:
        if name not in config.models or not config.models[name].description:
            raise ConfigError(
                f"agents.{agent}.router.models names {name!r}, which is not a described model; "
                f"give [models.{name}] a description of what it is good for"
            )
    if len(set(names)) < 2:
        raise ConfigError(
            f"agents.{agent}.router has nothing to choose between; give at least two models a description"
        )
    criteria = {name: config.models[name].description for name in names}
    return {"type": "choice", "instructions": router.instructions, "criteria": criteria}


def can_take(config: Config, model: str, tools: int) -> bool:
    if model not in config.models:
        return False
    limit = config.models[model].max_tools
    return limit is None or tools <= limit


async def route(decide: Decide, config: Config, agent: str, request: str, tools: int) -> JudgeDecision:
    """The verdict is left empty when the default model is to be used."""
    # The other half of the budget is for the encoder's answer, should the reader have none by then.
    reader_seconds = config.agents[agent].router.budget / 2
    answer, decision = await ask(decide, request, question(config, agent), reader_seconds)
    choice = answer.choice.choice
    decision.probabilities.update(answer.choice.probabilities)
    if answer.choice.probabilities[choice] < config.agents[agent].router.threshold:
        decision.reason = "low confidence"
    elif not can_take(config, choice, tools):
        decision.reason = f"{choice} cannot take {tools} tools"
    else:
        decision.verdict, decision.applied = choice, True
    if answer.unread:
        unread = f"the question was not read: {answer.unread}"
        decision.reason = f"{decision.reason}; {unread}" if decision.reason else unread
    return decision
