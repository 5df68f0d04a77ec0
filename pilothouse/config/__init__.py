"""pilothouse.toml, and how it is read. Each table has a class, whose fields alone are public."""

from pilothouse.config.access import AccessConfig, OidcConfig, TlsConfig
from pilothouse.config.actions import Action, ActionSpace, Parameter, Wording
from pilothouse.config.agents import AgentConfig, PluginConfig
from pilothouse.config.budgets import AllowanceConfig, BudgetConfig
from pilothouse.config.compaction import CompactionConfig
from pilothouse.config.context import ContextConfig, RepeatsConfig
from pilothouse.config.gates import GuardConfig, RouterConfig, ToolSelectionConfig
from pilothouse.config.http import HttpConfig
from pilothouse.config.judge import CascadeConfig, JudgeConfig, LogprobsConfig, SystemOneConfig
from pilothouse.config.limits import LimitsConfig, RetentionConfig
from pilothouse.config.loading import find_config, load_config
from pilothouse.config.mcp import McpConfig
from pilothouse.config.models import ModelConfig, Price
from pilothouse.config.runtime import ClusterConfig, RuntimeConfig
from pilothouse.config.sandbox import SandboxConfig
from pilothouse.config.schema import Config
from pilothouse.config.telemetry import TelemetryConfig
from pilothouse.config.tools import ExternalToolConfig, ToolsConfig
from pilothouse.config.webhooks import WebhookConfig

__all__ = [
    "AccessConfig",
    "Action",
    "ActionSpace",
    "AgentConfig",
    "AllowanceConfig",
    "BudgetConfig",
    "CascadeConfig",
    "ClusterConfig",
    "CompactionConfig",
    "Config",
    "ContextConfig",
    "ExternalToolConfig",
    "GuardConfig",
    "HttpConfig",
    "JudgeConfig",
    "LimitsConfig",
    "LogprobsConfig",
    "McpConfig",
    "ModelConfig",
    "OidcConfig",
    "Parameter",
    "PluginConfig",
    "Price",
    "RepeatsConfig",
    "RetentionConfig",
    "RouterConfig",
    "RuntimeConfig",
    "SandboxConfig",
    "SystemOneConfig",
    "TelemetryConfig",
    "TlsConfig",
    "ToolSelectionConfig",
    "ToolsConfig",
    "WebhookConfig",
    "Wording",
    "find_config",
    "load_config",
]
