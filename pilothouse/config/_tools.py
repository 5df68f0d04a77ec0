"""[tools], [mcp.NAME] and [sandbox]."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from pilothouse._common.limits import KIB, MAX_RESULT_BYTES, TOOL_NAME
from pilothouse.config._section import HeaderName, HeaderValue, Seconds, Section, VariableName, checked_url


def _tool_name(name: str) -> str:
    if not TOOL_NAME.fullmatch(name):
        raise ValueError("a tool's name has 1 to 64 letters, digits, _ and -")
    return name


class ExternalToolConfig(Section):
    """A tool whose result your application supplies."""

    # For the model.
    description: str = ""
    # The JSON Schema of its arguments.
    parameters: dict[str, JsonValue] = {"type": "object", "properties": {}}
    # It changes nothing, so it needs no approval.
    read_only: bool = False
    # It may overlap other such calls of the same step.
    parallel_safe: bool = False
    # Words a request for the approver, with parameters in braces, such as `Refund {amount}`.
    summary: str | None = None
    # Its earlier names, so that it takes the calls that were logged under them.
    aliases: list[Annotated[str, AfterValidator(_tool_name)]] = []


class ToolsConfig(Section):
    # Modules or `.py` files whose `@tool` functions are registered.
    python: list[str] = []
    # Tools that your application runs in its own process, with `serve_tools`.
    remote: list[Annotated[str, AfterValidator(_tool_name)]] = []
    external: dict[Annotated[str, AfterValidator(_tool_name)], ExternalToolConfig] = {}
    # For one call.
    timeout: Seconds = 120
    # For each sync tool on a replica.
    max_threads: int = Field(default=256, gt=0)
    # A longer result is cut.
    max_result_bytes: int = Field(default=MAX_RESULT_BYTES, ge=KIB, le=MAX_RESULT_BYTES)
    # Environment variables that `bash` gets besides its short fixed list.
    pass_env: list[VariableName] = []
    # Patterns for files that are named as credentials are, but need no approval.
    not_credentials: list[str] = []


# Between a server's name and its tool's. No server's name has it, or ends in half of it.
SEPARATOR = "__"
SERVER_NAME = re.compile(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*")
MAX_SERVER_NAME = 32
_STDIO_KEYS = ("cwd", "env", "pass_env")
_HTTP_KEYS = ("api_key_env", "headers", "headers_env")


def _endpoint(url: str) -> str:
    """Unlike a base URL, it keeps a last slash."""
    return checked_url(url, "http://127.0.0.1:8000/mcp")


def _without_nul(word: str) -> str:
    if "\0" in word:
        raise ValueError("remove the NUL character")
    return word


_Word = Annotated[str, AfterValidator(_without_nul)]


class McpConfig(Section):
    """An MCP server. Give either `command` or `url`."""

    # The program and its arguments, with no shell.
    command: list[_Word] = []
    # Where it runs. By default, the workspace.
    cwd: _Word = ""
    # Its environment variables.
    env: dict[VariableName, _Word] = {}
    # Variables that it takes from the tools service.
    pass_env: list[VariableName] = []

    # Its HTTP endpoint.
    url: Annotated[str, AfterValidator(_endpoint)] | None = None
    # The variable that holds a bearer key.
    api_key_env: VariableName | None = None
    # Sent with each request.
    headers: dict[HeaderName, HeaderValue] = {}
    # Secret headers, each with the variable that holds its value.
    headers_env: dict[HeaderName, VariableName] = {}

    # Believe its hints that a tool is read-only or idempotent.
    trusted: bool = False
    # Accept that sessions which are otherwise kept apart, as tenants and users are, all use this one server.
    shared: bool = False
    # Skip `server/discover`, for a server that fails on it.
    legacy: bool = False
    # For one call. By default, `[tools] timeout`.
    timeout: Seconds | None = None
    # For connecting and listing the tools.
    connect_timeout: Seconds = 60
    # How long a step or a call waits for a server that is still connecting.
    start_wait: Seconds = 20

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('give it either command = ["program", "argument"] or url = "https://..."')
        if self.command and not self.command[0].strip():
            raise ValueError("start its command with a program")
        needed, foreign = ("url", _HTTP_KEYS) if self.command else ("command", _STDIO_KEYS)
        for key in foreign:
            if getattr(self, key):
                raise ValueError(f"remove {key}, which is for a server with a {needed}")
        for name in (*self.pass_env, *self.header_variables):
            if re.fullmatch(r"PILOTHOUSE_(API_KEY|SERVICE_KEY\w*|DATABASE_URL|NATS_URL)", name):
                raise ValueError(f"remove {name}, which holds a secret of Pilothouse's")
        return self

    @property
    def header_variables(self) -> list[str]:
        return [*self.headers_env.values(), *([self.api_key_env] if self.api_key_env else [])]


class SandboxConfig(Section):
    # Runs `bash` under bubblewrap.
    enabled: bool = False
    # What a sandboxed command may read besides the system's programs.
    read_only: list[str] = []
    # Gives each session a workspace of its own.
    workspace_per_session: bool = False
    # Holds each session's own files. Replicas must share it.
    sessions_folder: str | None = Field(default=None, min_length=1)
    # With several tenants, how many calls each may have under way on one tools replica.
    calls_per_tenant: int = Field(default=64, gt=0)
