"""pilothouse.toml: its schema, how it is read, and the Python objects that it names."""

from pilothouse.config.http import HttpConfig
from pilothouse.config.judge import JudgeConfig
from pilothouse.config.loading import find_config, load_config
from pilothouse.config.mcp import McpConfig
from pilothouse.config.models import ModelConfig
from pilothouse.config.schema import (
    AgentConfig,
    ClusterConfig,
    Config,
    ExternalToolConfig,
    PluginConfig,
    RuntimeConfig,
    ToolsConfig,
)

__all__ = [
    "AgentConfig",
    "ClusterConfig",
    "Config",
    "ExternalToolConfig",
    "HttpConfig",
    "JudgeConfig",
    "McpConfig",
    "ModelConfig",
    "PluginConfig",
    "RuntimeConfig",
    "ToolsConfig",
    "find_config",
    "load_config",
]
