"""What a model's finish reason says about its answer."""

import functools
import re

from pilothouse.v1.events_pb2 import (
    CUT_REASON_CONTENT_FILTER,
    CUT_REASON_LENGTH,
    CUT_REASON_UNSPECIFIED,
    CutReason,
)

# Servers have many words for ending an answer before the model does.
_GAVE_UP = re.compile(r"error|abort|time_?d?_?out|fail|cancel|insufficient|malformed", re.IGNORECASE)
_AT_A_LIMIT = re.compile(r"length|max_\w*tokens|limit|context_window", re.IGNORECASE)
_FILTERED = re.compile(
    r"filter|safety|guardrail|refus|block|prohibit|recitation|sensitive|spii|moderat", re.IGNORECASE
)


def is_a_failure(finish_reason: str) -> bool:
    return bool(_GAVE_UP.search(finish_reason))


@functools.lru_cache(64)
def cut_by(finish_reason: str) -> CutReason.ValueType:
    if _AT_A_LIMIT.search(finish_reason):
        return CUT_REASON_LENGTH
    return CUT_REASON_CONTENT_FILTER if _FILTERED.search(finish_reason) else CUT_REASON_UNSPECIFIED
