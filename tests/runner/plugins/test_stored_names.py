"""Logs hold the name of the plugin that added an input, and the history reads it back."""

from pilothouse_runner.plugins.agent_code import AnswerValidator
from pilothouse_runner.plugins.builtin import CurrentTime, GoalTool, RepeatDetector


def test_the_built_in_plugins_keep_the_names_that_released_logs_have():
    names = [plugin.name for plugin in (RepeatDetector, CurrentTime, GoalTool, AnswerValidator)]
    assert names == ["RepeatWatch", "Clock", "GoalKeeper", "AnswerCheck"]
