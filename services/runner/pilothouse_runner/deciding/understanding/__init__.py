"""From a message to a choice: which action, with which parameters. It does no I/O but ask the advisers."""

from pilothouse_runner.deciding.understanding.choosing import choose, fall_back
from pilothouse_runner.deciding.understanding.typed import choose_typed

__all__ = ["choose", "choose_typed", "fall_back"]
