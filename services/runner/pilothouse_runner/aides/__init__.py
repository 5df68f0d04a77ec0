"""The runner's own plugins. They run before the agent's."""

from pilothouse_runner.aides.aide import Aide, Station
from pilothouse_runner.aides.answers import AnswerCheck
from pilothouse_runner.aides.clock import Clock
from pilothouse_runner.aides.goal import GoalKeeper
from pilothouse_runner.aides.outputs import OutputReader
from pilothouse_runner.aides.repeats import RepeatWatch
from pilothouse_runner.aides.workspace import WorkspaceNotes

_AIDES = (RepeatWatch, WorkspaceNotes, Clock, GoalKeeper, OutputReader, AnswerCheck)


def aides_at(station: Station) -> list[Aide]:
    return [aide(station) for aide in _AIDES if aide.serves(station)]
