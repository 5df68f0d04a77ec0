"""Tells the model the time."""

from pilothouse_runner.aides.aide import Aide


class Clock(Aide):
    pass
