"""The top of the config, which holds every table. Times are in seconds."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from pilothouse.config.access import AccessConfig, TlsConfig
from pilothouse.config.agents import AgentConfig, check_agents
from pilothouse.config.budgets import check_budgets
from pilothouse.config.compaction import check_compaction
from pilothouse.config.delegation import check_delegation
from pilothouse.config.http import HttpConfig
from pilothouse.config.judge import JudgeConfig
from pilothouse.config.limits import LimitsConfig, RetentionConfig
from pilothouse.config.mcp import McpConfig, check_mcp
from pilothouse.config.models import ModelConfig, check_models
from pilothouse.config.runtime import ClusterConfig, RuntimeConfig
from pilothouse.config.sandbox import SandboxConfig
from pilothouse.config.section import Section
from pilothouse.config.telemetry import TelemetryConfig
from pilothouse.config.tools import ToolsConfig
from pilothouse.config.webhooks import WebhookConfig, check_webhooks

DEFAULT_AGENT = "assistant"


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
    def _tables_agree(self) -> Self:
        for check in (
            check_agents,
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
