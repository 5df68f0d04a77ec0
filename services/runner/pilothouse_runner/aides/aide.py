"""What the runner's own plugins are built on."""

from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.config import AgentConfig, Config
from pilothouse.plugin import Plugin, StepContext
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.journal import Journal
from pilothouse_runner.toolbox import Toolbox


@dataclass(frozen=True)
class Station:
    """What an aide has to work with."""

    config: Config
    agent: AgentConfig
    journal: Journal
    toolbox: Toolbox


class Aide(Plugin):
    """A plugin of one run, which may read and write its journal, and offer tools that run no body."""

    def __init__(self, station: Station) -> None:
        self.station = station
        self.history = station.journal.history

    @classmethod
    def serves(cls, station: Station) -> bool:
        """Whether this run has a use for it."""
        return station.agent.decision is None

    def tools(self) -> Sequence[ev.ToolSchema]:
        """Those that the next step shows. The agent's own tool of the same name comes first."""
        return ()

    async def answer(self, context: StepContext, call: ev.ToolCall) -> ev.ToolResult | None:
        """The result of a call to one of its tools, which an earlier step may have shown. Else None."""
        return None
