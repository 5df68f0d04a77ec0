"""The tools that every deployment has: five for files, and `bash`."""

import logging

from pilothouse._server.user_isolation import unsandboxed_bash
from pilothouse.config import Config
from pilothouse.config._secrets import is_secret_variable
from pilothouse.errors import ConfigError
from pilothouse.tools import Tool
from pilothouse.v1.inventory_pb2 import TOOL_ORIGIN_BUILT_IN
from pilothouse_tools.backends.base import Backend
from pilothouse_tools.backends.builtin.bash import Sandbox, bash_tool
from pilothouse_tools.backends.builtin.files import FileTools
from pilothouse_tools.backends.builtin.workspace import ImportedCode

log = logging.getLogger(__name__)

# Room for an exit code or a note on how to go on, so that the result is not cut a second time.
_NOTE_BYTES = 256


class BuiltinBackend(Backend):
    origin = TOOL_ORIGIN_BUILT_IN

    def shared_tools(self) -> list[tuple[Tool, str]]:
        config, protected = self.setup.config, self.setup.protected
        code, limit = ImportedCode(config), page_limit(config)
        sandbox = Sandbox(config, protected, code.places) if config.sandbox.enabled else None
        for name in config.tools.pass_env:
            if is_secret_variable(name, config):
                raise ConfigError(
                    f"tools.pass_env names {name}, which holds a secret of Pilothouse's; remove it"
                )
        files = FileTools(protected, config.tools.not_credentials, code, limit)
        bash = bash_tool(config.tools.pass_env, limit, sandbox)
        return [(tool, "among the built-ins") for tool in (*files.tools(), bash)]

    def offers(self, agent: str, tool: Tool) -> bool:
        """Outside the sandbox, one tenant's command could reach every other's files."""
        config = self.setup.config
        if tool.name != "bash" or config.sandbox.enabled or not config.access.multi_tenant:
            return True
        fix = "set [sandbox] enabled = true"
        if "bash" in config.agents[agent].tools_and_handlers:
            raise ConfigError(
                f"agents.{agent} names bash, which multi_tenant needs sandboxed; {fix}, or remove it"
            )
        log.warning("agents.%s is not offered bash, as multi_tenant is on; %s to offer it", agent, fix)
        return False

    def not_for_users(self, tool: Tool) -> str:
        return unsandboxed_bash(self.setup.config) if tool.name == "bash" else ""

    def is_workspace_shell(self, tool: Tool) -> bool:
        return tool.name == "bash"


def page_limit(config: Config) -> int:
    return config.tools.max_result_bytes - _NOTE_BYTES
