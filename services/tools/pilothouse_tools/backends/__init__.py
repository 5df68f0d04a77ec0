"""The kinds of tool. A new kind is a subclass of `base.Backend` and an entry in this table."""

from pilothouse_tools.backends.base import Backend
from pilothouse_tools.backends.builtin import BuiltinBackend
from pilothouse_tools.backends.delegation import DelegationBackend
from pilothouse_tools.backends.hosted import HostedBackend
from pilothouse_tools.backends.mcp import McpBackend
from pilothouse_tools.backends.memory import MemoryBackend
from pilothouse_tools.backends.python import PythonBackend
from pilothouse_tools.backends.remote import RemoteBackend
from pilothouse_tools.backends.skills import SkillsBackend

# A model is shown their tools in this order.
BACKENDS: dict[str, type[Backend]] = {
    "builtin": BuiltinBackend,
    "python": PythonBackend,
    "hosted": HostedBackend,
    "remote": RemoteBackend,
    "delegation": DelegationBackend,
    "skills": SkillsBackend,
    "memory": MemoryBackend,
    "mcp": McpBackend,
}
