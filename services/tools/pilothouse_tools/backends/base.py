"""The interface between the tools service and a kind of tool."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pilothouse._common.schemas.checking import Schema, schema_of
from pilothouse._server.telemetry.observer import Observer
from pilothouse.config import Config
from pilothouse.errors import Refused
from pilothouse.tools import Tool, ToolContext
from pilothouse.tools._hooks import Review, review
from pilothouse.tools._results import result_of
from pilothouse.v1 import inventory_pb2 as pb
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNAVAILABLE
from pilothouse.v1.events_pb2 import ChildStart, ModelWait, ParentLinked, ToolCall, ToolResult
from pilothouse.v1.tools_pb2 import Execute


@dataclass(frozen=True)
class Setup:
    """What every backend is made with."""

    config: Config
    workspace: Path
    # The resolved files and folders that no tool may touch.
    protected: Sequence[Path]
    # The tools that the embedding program passed in.
    program_tools: Sequence[Tool]
    # The names of the tools that an agent sees, from all backends. Not for use in a constructor.
    visible: Callable[[str], Iterable[str]]
    # Call it when `agent_tools` has changed, or is about to.
    tools_changed: Callable[[], None]
    # Tells the operator about a problem, in one line.
    report: Callable[[str], None]
    # For calls to the other services.
    service_key: str = field(default="", repr=False)


class OutcomeUnknown(Exception):
    """The call may have been carried out, and no answer will come."""

    def __init__(self, cause: str, *, runs_again: bool = False) -> None:
        """With `runs_again`, a read-only or idempotent call is made again, where it would otherwise fail."""
        super().__init__(cause)
        self.runs_again = runs_again


class NoWorker(Refused):
    """Nothing can run the call now. It has not been dispatched, and its turn waits without a runner."""

    def __init__(self, wait: ModelWait) -> None:
        cause = f"no worker of {' or '.join(wait.tools)} is {'free' if wait.busy else 'connected'}"
        super().__init__(REFUSAL_REASON_UNAVAILABLE, cause, "start one, and try again")
        self.wait = wait


class Backend:
    """Lists tools, and runs one dispatched call. Every method has a default: override those you need.

    A backend decides nothing about permission. Validation, policy, the guard, approvals, timeouts and the
    fenced dispatch are the executor's, and are the same for all.
    """

    origin: pb.ToolOrigin.ValueType = pb.TOOL_ORIGIN_UNSPECIFIED
    # Its calls run in another process, so after a timeout nobody knows what they did.
    is_remote = False
    # Names of the form PREFIX__NAME are its own. The config may use them before they are listed.
    prefixes: Collection[str] = ()
    # Set it with `prefixes`: the config declares each as [TABLE.PREFIX], and error messages say so.
    prefix_table = ""
    # Its tools only read the project's files, so in a user's session they get the shared workspace.
    reads_project = False
    # Its shared tools are only names. `declared` and `open_call` say what they are for one tenant.
    varies_by_tenant = False
    # Its `review` validates the arguments, so they need only be a JSON object.
    validates_arguments = False
    # A read-only call may start before the log has its dispatch.
    starts_reads_early = True

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    # Listing tools.

    def shared_tools(self) -> Iterable[tuple[Tool, str]]:
        """The tools that an agent picks by name. Each comes with its source, such as "in shop.py".

        It is read once, at the start.
        """
        return ()

    def offers(self, agent: str, tool: Tool) -> bool:
        """False withholds a shared tool from an agent that picks it. It may raise ConfigError instead."""
        return True

    def agent_tools(self, agent: str) -> Iterable[Tool]:
        """The tools that this agent sees besides the shared ones. Read again after `tools_changed`."""
        return ()

    def has_unlisted_tools(self, agent: str) -> bool:
        """Whether the agent has tools that are known only as it runs, for which `placeholder` stands in."""
        return False

    def not_for_users(self, tool: Tool) -> str:
        """Why a session that has a user must not have the tool, then "; " and the way out. Or else ""."""
        return ""

    async def declared(self, tools: Collection[Tool], tenant: str) -> dict[str, Tool]:
        """With `varies_by_tenant`: what these tools of its own are, by name, less any not known yet."""
        return {}

    # Running a call.

    async def open_call(
        self, tools: Collection[Tool], request: Execute, attempt_id: str, cleanup: ExitStack
    ) -> Tool | None:
        """With `varies_by_tenant`: which of these takes the call, as declared. It may raise NoWorker."""
        return None

    async def reserve(self, tool: Tool, arguments: dict[str, Any], context: ToolContext) -> None:
        """Finds a place for a call that no rule denies, before its review. It may raise NoWorker."""

    async def review(
        self, tool: Tool, arguments: dict[str, Any], context: ToolContext, hooks: Collection[str]
    ) -> Review:
        """Checks the arguments' types, and runs these of `tool.hooks`, where the tool's code is.

        `hooks` is empty if only the types matter. The tool's timeout cancels the task. Raises Refused, as
        UNAVAILABLE, if that code cannot be reached.
        """
        return await review(tool, arguments, context, hooks)

    def runs(self, tool: Tool) -> bool:
        """False if a child session or the application gives the result, so that `run` is never called."""
        return True

    def is_workspace_shell(self, tool: Tool) -> bool:
        """Whether the tool's commands start in the workspace, so that the guard may look at its files."""
        return False

    async def run(self, tool: Tool, arguments: dict[str, Any], context: ToolContext) -> object:
        """Runs one call, whose arguments fit the schema. An interrupt or a timeout cancels the task.

        Returns a ToolOutput or any JSON value. Raises ToolError for the model to read, or OutcomeUnknown.
        """
        assert tool.body is not None
        return await tool.body(arguments, context)

    def result_of(self, value: object, limit: int) -> ToolResult:
        """For what `run` returned."""
        return result_of(value, limit)

    def child_session(
        self, agent: str, parent: ParentLinked, call: ToolCall, arguments: dict[str, Any]
    ) -> ChildStart | None:
        """The child session that a call starts, if any. Raises InvalidArguments or ToolError to refuse."""
        return None

    # For a backend that keeps connections, or learns of its tools after the start.

    def start(self) -> None:
        """Starts connecting, without waiting."""

    async def wait_until_listed(self, agent: str) -> None:
        """Waits a bounded time for the tools of an agent and of its descendants."""

    async def prepare_call(self, agent: str, name: str) -> None:
        """Comes before the checks of every call, to whichever backend's tool."""

    def placeholder(self, agent: str, name: str) -> Tool | None:
        """Stands for a tool that cannot be listed now, so that a call to it can fail with the cause."""
        return None

    def stop_waiting(self) -> None:
        """The service is draining, so the two waits above must return."""

    async def close(self) -> None:
        """It may be called twice, or without `start`."""

    # Reporting.

    def add_metrics(self, observer: Observer) -> None:
        """Adds its own to the service's."""

    async def describe(self, agent: str, inventory: pb.ListAgentToolsResponse) -> None:
        """Adds to an agent's inventory what is not about one tool."""

    def describe_tool(self, tool: Tool, summary: pb.ToolSummary) -> None:
        summary.origin = self.origin


def foreign_schema(tool: Tool) -> Schema:
    """The schema of a tool that is not in the config or the program, such as a client's or a server's."""
    return schema_of(tool.schema().parameters, "ignored")
