"""What the config and the services need to know of a kind of agent. The runner has the code that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

from pydantic import JsonValue

from pilothouse.config._actions import Action, ActionSpace
from pilothouse.config._code import AgentCode
from pilothouse.config._models import ModelConfig
from pilothouse.config._vendors import VENDORS

# The keys that only a hosted agent has.
HOSTED_KEYS = ("deps", "read_only", "idempotent")


class AgentKind(ABC):
    """`AgentConfig.kind` picks one. Other code asks it what it can do, and never which it is."""

    name: ClassVar[str]
    # Keys of [agents.NAME] that would have no effect.
    unused_keys: ClassVar[tuple[str, ...]] = ()
    sees_images: ClassVar[bool] = True
    pursues_goals: ClassVar[bool] = True
    compacts: ClassVar[bool] = True
    takes_client_tools: ClassVar[bool] = True
    takes_forced_tools: ClassVar[bool] = False
    takes_steers: ClassVar[bool] = True
    # A request may bring settings for the model.
    takes_settings: ClassVar[bool] = False

    @property
    def needs_model(self) -> bool:
        return True

    @property
    def actions(self) -> Mapping[str, Action]:
        """What it chooses among. Their handlers are tools that it calls without listing them in `tools`."""
        return MappingProxyType({})

    @property
    def action_space(self) -> ActionSpace | None:
        """What the judge must be taught before it can run."""
        return None

    @property
    def imports(self) -> list[str]:
        """The `module:name` of each piece of the user's code that defines it."""
        return []

    @abstractmethod
    def main_model(self, models: Mapping[str, ModelConfig]) -> str:
        """The model that takes its steps, if one does."""

    @abstractmethod
    def models_asked(self, models: Mapping[str, ModelConfig]) -> list[str]:
        """Every model that it may ask, apart from their fallbacks."""

    @abstractmethod
    def check(self, key: str, models: Mapping[str, ModelConfig]) -> None:
        """Raises ValueError, which names the key and the fix."""


@dataclass(slots=True)
class ModelKind(AgentKind):
    """A model takes each step."""

    name = "model"
    takes_forced_tools = True
    unused_keys: ClassVar[tuple[str, ...]] = HOSTED_KEYS
    takes_settings: ClassVar[bool] = True

    model: str
    summary_model: str
    # What an enforcing router chooses among. Empty means each model with a description.
    routed_models: Sequence[str] | None

    def main_model(self, models: Mapping[str, ModelConfig]) -> str:
        return self.model or next(iter(models), "")

    def models_asked(self, models: Mapping[str, ModelConfig]) -> list[str]:
        asked = [self.main_model(models), self.summary_model]
        if self.routed_models is not None:
            asked += self.routed_models or [name for name, model in models.items() if model.description]
        return asked

    def check(self, key: str, models: Mapping[str, ModelConfig]) -> None:
        if self.model and self.model not in models:
            others = f", or use one of: {', '.join(models)}" if models else ""
            others += f", or put its vendor first ({', '.join(f'{vendor}:' for vendor in VENDORS)})"
            raise ValueError(
                f"{key}.model names {self.model!r}, which is not defined; add [models.{self.model}]{others}"
            )
        if self.summary_model and self.summary_model not in models:
            raise ValueError(
                f"{key}.compaction.model names {self.summary_model!r}, which is not defined; "
                f"add [models.{self.summary_model}], or remove the key to use the agent's own model"
            )


@dataclass(slots=True)
class HostedKind(ModelKind):
    """An agent of another framework takes each step, with its own model unless `model` names another."""

    name = "hosted"
    takes_forced_tools = False
    unused_keys = ("decision",)
    takes_settings = False

    code: AgentCode
    # `module:name`, if its dependencies' function was given that way.
    deps_target: str

    @property
    def imports(self) -> list[str]:
        return [self.deps_target] if self.deps_target else []

    def models_asked(self, models: Mapping[str, ModelConfig]) -> list[str]:
        own = list(self.code.own_models.values())
        return [*ModelKind.models_asked(self, models), *(own if self.model in own else ())]

    def check(self, key: str, models: Mapping[str, ModelConfig]) -> None:
        ModelKind.check(self, key, models)
        assert self.code.hosted is not None
        if (needed := self.code.hosted.needs_deps) and self.code.deps is None:
            raise ValueError(
                f"{key} needs dependencies of the type {needed}; write a function of (context) that makes "
                'them, and give it as deps = "app.py:make_deps", or with hosted(agent, deps=make_deps)'
            )


class WorkflowKind(AgentKind):
    """An async function takes each step."""

    name = "workflow"
    unused_keys = (
        *("model", "instructions", "settings", "router", "tool_selection", "decision"),
        *("compaction", "context", "repeats", "approvals", "follow_ups", "memory", "validate"),
        *HOSTED_KEYS,
    )
    sees_images = pursues_goals = compacts = takes_client_tools = takes_steers = False

    @property
    def needs_model(self) -> bool:
        return False

    def main_model(self, models: Mapping[str, ModelConfig]) -> str:
        return ""

    def models_asked(self, models: Mapping[str, ModelConfig]) -> list[str]:
        return []

    def check(self, key: str, models: Mapping[str, ModelConfig]) -> None:
        pass


@dataclass(slots=True)
class DecisionKind(AgentKind):
    """The judge picks one of its actions for each message."""

    name = "decision"
    unused_keys = (
        *("model", "instructions", "settings", "router", "tool_selection"),
        *("compaction", "context", "repeats", "approvals", "follow_ups", "memory", "output_type", "validate"),
        *HOSTED_KEYS,
    )
    sees_images = pursues_goals = compacts = takes_client_tools = False

    space: ActionSpace
    # `module:name`, if the space was given that way.
    target: str
    # Its tools that call other agents, each with the key that lists those.
    calling_tools: Mapping[str, str]
    request_schema: Mapping[str, JsonValue] | None
    is_typed: bool

    @property
    def needs_model(self) -> bool:
        return bool(self.space.models)

    @property
    def actions(self) -> Mapping[str, Action]:
        return self.space.actions

    @property
    def action_space(self) -> ActionSpace:
        return self.space

    @property
    def imports(self) -> list[str]:
        return [self.target] if self.target else []

    def main_model(self, models: Mapping[str, ModelConfig]) -> str:
        return ""

    def models_asked(self, models: Mapping[str, ModelConfig]) -> list[str]:
        return [model or next(iter(models), "") for model in self.space.models.values()]

    def check(self, key: str, models: Mapping[str, ModelConfig]) -> None:
        # Only now, since it loads Jinja.
        from pilothouse.config._action_checks import check_space

        check_space(self.space, f"{key}.decision", models, typed=self.is_typed)
        for tool, listed in self.calling_tools.items():
            if not any(action.handler == tool for action in self.actions.values()):
                raise ValueError(
                    f"{key} has {tool}, but no action uses it; make it an action's handler, or remove the "
                    f"agent from {listed}"
                )
        match self.request_schema:
            case {"properties": {"action": {"enum": list(named)}}}:
                for action in named:
                    if action is not None and action not in list(self.actions):
                        raise ValueError(
                            f"{key}.request_schema allows the action {action!r}, which the agent lacks; "
                            f"use some of: {', '.join(self.actions)}"
                        )
