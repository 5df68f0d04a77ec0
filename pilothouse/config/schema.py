"""What a config may say. Times are in seconds."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from pilothouse.config.access import AccessConfig, TlsConfig
from pilothouse.config.actions import ActionSpace
from pilothouse.config.budgets import BudgetConfig, check_budgets
from pilothouse.config.compaction import CompactionConfig, check_compaction
from pilothouse.config.context import ContextConfig, RepeatsConfig
from pilothouse.config.delegation import Delegation, check_delegation
from pilothouse.config.gates import GuardConfig, RouterConfig, ToolSelectionConfig
from pilothouse.config.http import HttpConfig
from pilothouse.config.imports import import_space
from pilothouse.config.judge import JudgeConfig
from pilothouse.config.limits import LimitsConfig, RetentionConfig
from pilothouse.config.mcp import McpConfig, check_mcp
from pilothouse.config.models import ModelConfig, check_models
from pilothouse.config.sandbox import SandboxConfig
from pilothouse.config.section import Seconds, Section, VariableName, checked_address
from pilothouse.config.telemetry import TelemetryConfig
from pilothouse.config.webhooks import WebhookConfig, check_webhooks
from pilothouse.limits import KIB, MAX_RESULT_BYTES

DEFAULT_AGENT = "assistant"
DEFAULT_PORTS = {"session": 7400, "runner": 7410, "tools": 7420, "judge": 7430}
DEFAULT_HTTP_PORT = 7480
TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def _tool_name(name: str) -> str:
    if not TOOL_NAME.fullmatch(name):
        raise ValueError("a tool's name has 1 to 64 letters, digits, _ and -")
    return name


Addresses = Annotated[list[Annotated[str, AfterValidator(checked_address)]], Field(min_length=1)]


class PluginConfig(Section):
    target: str = Field(alias="class")
    options: dict[str, JsonValue] = {}


PluginEntry = Annotated[
    PluginConfig, BeforeValidator(lambda value: {"class": value} if isinstance(value, str) else value)
]


class AgentConfig(Delegation):
    # Empty means the first model.
    model: str = ""
    instructions: str = ""
    # These four hold tool names or shell-style patterns.
    tools: list[str] = []
    allow: list[str] = []
    ask: list[str] = []
    deny: list[str] = []
    # Whether a request may bring tools of its own.
    client_tools: bool = True
    approval_expiry: Seconds | None = None
    max_steps: int = Field(default=50, gt=0)
    settings: dict[str, JsonValue] = {}
    plugins: list[PluginEntry] = []
    router: RouterConfig = RouterConfig()
    tool_selection: ToolSelectionConfig = ToolSelectionConfig()
    guard: GuardConfig = GuardConfig()
    budget: BudgetConfig = BudgetConfig()
    compaction: CompactionConfig = CompactionConfig()
    context: ContextConfig = ContextConfig()
    repeats: RepeatsConfig = RepeatsConfig()
    # Makes it a decision agent.
    decision: ActionSpace | None = None

    _decision_target: str = PrivateAttr("")

    @field_validator("decision", mode="before")
    @classmethod
    def _import_the_space(cls, given: object, info: ValidationInfo) -> object:
        return import_space(given, info.context or Path.cwd()) if isinstance(given, str) else given

    @model_validator(mode="wrap")
    @classmethod
    def _keep_the_target(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        agent = validate(given)
        if isinstance(given, dict) and isinstance(given.get("decision"), str):
            agent._decision_target = given["decision"]
        return agent

    @property
    def decision_target(self) -> str:
        """`module:name`, if the action space was given that way."""
        return self._decision_target

    @property
    def needs_model(self) -> bool:
        return self.decision is None or bool(self.decision.models)

    @property
    def needs_tools_service(self) -> bool:
        return bool(self.tools or self.decision or self.subagents or self.calls or self.context.skills)

    @property
    def takes_client_tools(self) -> bool:
        return self.client_tools and self.decision is None

    @property
    def tools_and_handlers(self) -> list[str]:
        actions = self.decision.actions.values() if self.decision else ()
        return [*self.tools, *(action.handler for action in actions if action.handler)]


class ExternalToolConfig(Section):
    description: str = ""
    parameters: dict[str, JsonValue] = {"type": "object", "properties": {}}
    read_only: bool = False
    parallel_safe: bool = False


class ToolsConfig(Section):
    # Modules or .py files whose @tool functions are registered.
    python: list[str] = []
    external: dict[Annotated[str, AfterValidator(_tool_name)], ExternalToolConfig] = {}
    timeout: Seconds = 120
    max_result_bytes: int = Field(default=MAX_RESULT_BYTES, ge=KIB, le=MAX_RESULT_BYTES)
    # Variables that bash gets besides its short fixed list.
    pass_env: list[VariableName] = []


class RuntimeConfig(Section):
    lease: Seconds = 10
    # How long running tools get to finish at shutdown.
    grace: Seconds = 20
    # For each runner.
    max_runs: int = Field(default=1000, gt=0)


class ClusterConfig(Section):
    database_url: str | None = None
    nats_url: str | None = None
    session: Addresses = [f"127.0.0.1:{DEFAULT_PORTS['session']}"]
    tools: Addresses = [f"127.0.0.1:{DEFAULT_PORTS['tools']}"]
    judge: Addresses = [f"127.0.0.1:{DEFAULT_PORTS['judge']}"]


class Config(Section):
    dispatch: Literal["auto", "manual"] = "auto"
    models: dict[str, ModelConfig] = {}
    agents: dict[str, AgentConfig] = Field(
        default={DEFAULT_AGENT: AgentConfig(instructions="You are a helpful assistant.", tools=["*"])},
        min_length=1,
    )
    tools: ToolsConfig = ToolsConfig()
    mcp: dict[str, McpConfig] = {}
    webhooks: dict[str, WebhookConfig] = {}
    judge: JudgeConfig = JudgeConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    http: HttpConfig = HttpConfig()
    cluster: ClusterConfig = ClusterConfig()
    access: AccessConfig = AccessConfig()
    sandbox: SandboxConfig = SandboxConfig()
    tls: TlsConfig = TlsConfig()
    limits: LimitsConfig = LimitsConfig()
    retention: RetentionConfig = RetentionConfig()
    telemetry: TelemetryConfig = TelemetryConfig()

    _path: Path | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _agents_name_known_models(self) -> Self:
        for name, agent in self.agents.items():
            if agent.model and agent.model not in self.models:
                others = f", or use one of: {', '.join(self.models)}" if self.models else ""
                raise ValueError(
                    f"agents.{name}.model names {agent.model!r}, which is not defined; "
                    f"add [models.{agent.model}]{others}"
                )
        return self

    @model_validator(mode="after")
    def _decision_agents_can_work(self) -> Self:
        for name, agent in self.agents.items():
            if agent.decision:
                # Only now, since it loads Jinja.
                from pilothouse.config.action_checks import check_space

                for key in (
                    "model",
                    "instructions",
                    "settings",
                    "router",
                    "tool_selection",
                    "compaction",
                    "context",
                    "repeats",
                ):
                    if getattr(agent, key) != AgentConfig.model_fields[key].default:
                        raise ValueError(f"agents.{name}.{key} has no effect on a decision agent; remove it")
                typed = agent.answer_schema is not None
                check_space(agent.decision, f"agents.{name}.decision", self.models, typed=typed)
        return self

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        for check in (
            check_models,
            check_mcp,
            check_delegation,
            check_budgets,
            check_compaction,
            check_webhooks,
        ):
            check(self)
        return self

    @property
    def needs_model(self) -> bool:
        return any(agent.needs_model for agent in self.agents.values())

    @property
    def path(self) -> Path | None:
        """The file that this was read from."""
        return self._path

    @property
    def folder(self) -> Path:
        """Where relative paths and module names are looked up."""
        return self._path.parent if self._path else Path.cwd()

    @property
    def default_agent(self) -> str:
        return next(iter(self.agents))
