"""pilothouse.toml, and how it is read. Each table has a class, whose fields alone are public."""

from pilothouse.config._actions import Action, ActionSpace, Parameter, Wording
from pilothouse.config._agents import (
    AgentConfig,
    AllowanceConfig,
    BudgetConfig,
    CompactionConfig,
    ContextConfig,
    FollowUpsConfig,
    GuardConfig,
    PluginConfig,
    RepeatsConfig,
    RouterConfig,
    ToolSelectionConfig,
)
from pilothouse.config._code import ModelProvider
from pilothouse.config._declarations import Agent, hosted
from pilothouse.config._deployment import (
    AccessConfig,
    ClusterConfig,
    HttpConfig,
    LimitsConfig,
    OidcConfig,
    RetentionConfig,
    RuntimeConfig,
    TelemetryConfig,
    TlsConfig,
    WebhookConfig,
)
from pilothouse.config._hosted import SessionContext
from pilothouse.config._judge import CascadeConfig, JudgeConfig, LogprobsConfig, SystemOneConfig
from pilothouse.config._memory import MemoryConfig
from pilothouse.config._models import ModelConfig, Price
from pilothouse.config._root import Config, find_config, load_config
from pilothouse.config._schedules import ScheduleConfig
from pilothouse.config._tools import ExternalToolConfig, McpConfig, SandboxConfig, ToolsConfig

__all__ = [
    "AccessConfig",
    "Action",
    "ActionSpace",
    "Agent",
    "AgentConfig",
    "AllowanceConfig",
    "BudgetConfig",
    "CascadeConfig",
    "ClusterConfig",
    "CompactionConfig",
    "Config",
    "ContextConfig",
    "ExternalToolConfig",
    "FollowUpsConfig",
    "GuardConfig",
    "HttpConfig",
    "JudgeConfig",
    "LimitsConfig",
    "LogprobsConfig",
    "McpConfig",
    "MemoryConfig",
    "ModelConfig",
    "ModelProvider",
    "OidcConfig",
    "Parameter",
    "PluginConfig",
    "Price",
    "RepeatsConfig",
    "RetentionConfig",
    "RouterConfig",
    "RuntimeConfig",
    "SandboxConfig",
    "ScheduleConfig",
    "SessionContext",
    "SystemOneConfig",
    "TelemetryConfig",
    "TlsConfig",
    "ToolSelectionConfig",
    "ToolsConfig",
    "WebhookConfig",
    "Wording",
    "find_config",
    "hosted",
    "load_config",
]
