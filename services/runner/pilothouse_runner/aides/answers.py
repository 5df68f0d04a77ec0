"""Holds a final answer to its schema."""

from pilothouse_runner.aides.aide import Aide


class AnswerCheck(Aide):
    pass
