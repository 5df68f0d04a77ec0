"""Reminds, then stops, a model that repeats a call."""

from pilothouse_runner.aides.aide import Aide


class RepeatWatch(Aide):
    pass
