"""Lets the model end the session's goal."""

from pilothouse_runner.aides.aide import Aide


class GoalKeeper(Aide):
    pass
