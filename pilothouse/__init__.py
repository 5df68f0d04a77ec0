"""Durable, steerable agent sessions.

The public names are these, and those in the `__all__` of `pilothouse.types`, `.tools`, `.plugin`,
`.provider`, `.model`, `.config`, `.asgi` and `.testing`. `pilothouse.v1` has the protos' stubs. All else is
internal.
"""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pilothouse._common.redaction import keep_secret as keep_secret
    from pilothouse._common.tls import Tls as Tls
    from pilothouse._log.events import UnreadableLog as UnreadableLog
    from pilothouse._log.events import event_type as event_type
    from pilothouse._log.events import readable as readable
    from pilothouse._log.transcript import Transcript as Transcript
    from pilothouse._workflows import CallFailed as CallFailed
    from pilothouse._workflows import Flow as Flow
    from pilothouse._workflows import Workflow as Workflow
    from pilothouse._workflows import workflow as workflow
    from pilothouse.client import AsyncClient as AsyncClient
    from pilothouse.client import BudgetLimits as BudgetLimits
    from pilothouse.client import Client as Client
    from pilothouse.client import Sent as Sent
    from pilothouse.client import parse_answer as parse_answer
    from pilothouse.config import Action as Action
    from pilothouse.config import ActionSpace as ActionSpace
    from pilothouse.config import Agent as Agent
    from pilothouse.config import AgentConfig as AgentConfig
    from pilothouse.config import Config as Config
    from pilothouse.config import ModelConfig as ModelConfig
    from pilothouse.config import Parameter as Parameter
    from pilothouse.config import SessionContext as SessionContext
    from pilothouse.config import Wording as Wording
    from pilothouse.config import hosted as hosted
    from pilothouse.errors import ConfigError as ConfigError
    from pilothouse.errors import PilothouseError as PilothouseError
    from pilothouse.errors import Refused as Refused
    from pilothouse.errors import StartupError as StartupError
    from pilothouse.plugin import Interrupt as Interrupt
    from pilothouse.plugin import Plugin as Plugin
    from pilothouse.plugin import Reject as Reject
    from pilothouse.plugin import RequestPlan as RequestPlan
    from pilothouse.plugin import StepContext as StepContext
    from pilothouse.provider import Completion as Completion
    from pilothouse.provider import ModelFailure as ModelFailure
    from pilothouse.provider import Provider as Provider
    from pilothouse.tools import ToolContext as ToolContext
    from pilothouse.tools import ToolError as ToolError
    from pilothouse.tools import external_tool as external_tool
    from pilothouse.tools import tool as tool

# Each is imported on first use, so that `pilothouse --help` loads none of them.
_EXPORTS = {
    "client": ["AsyncClient", "BudgetLimits", "Client", "Sent", "parse_answer"],
    "config": [
        "Action",
        "ActionSpace",
        "Agent",
        "AgentConfig",
        "Config",
        "ModelConfig",
        "Parameter",
        "SessionContext",
        "Wording",
        "hosted",
    ],
    "errors": ["ConfigError", "PilothouseError", "Refused", "StartupError"],
    "_log.events": ["UnreadableLog", "event_type", "readable"],
    "_log.transcript": ["Transcript"],
    "plugin": ["Interrupt", "Plugin", "Reject", "RequestPlan", "StepContext"],
    "provider": ["Completion", "ModelFailure", "Provider"],
    "_common.redaction": ["keep_secret"],
    "_common.tls": ["Tls"],
    "tools": ["ToolContext", "ToolError", "external_tool", "tool"],
    "_workflows": ["CallFailed", "Flow", "Workflow", "workflow"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
# The distribution `pilothouse-client` lacks these modules.
_ABSENT = (
    () if importlib.util.find_spec("pilothouse.config") else ("config", "plugin", "provider", "_workflows")
)

if not TYPE_CHECKING:
    __all__ = sorted(name for name, module in _HOMES.items() if module not in _ABSENT)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'pilothouse' has no attribute {name!r}")
        if _HOMES[name] in _ABSENT:
            raise ImportError(f"pilothouse-client has no {name}; install the full package instead")
        return getattr(importlib.import_module(f"pilothouse.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
