"""Lets the model read on in a long result."""

from pilothouse_runner.aides.aide import Aide


class OutputReader(Aide):
    pass
