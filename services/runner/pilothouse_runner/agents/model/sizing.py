"""How large a request is, how large it may be, and what a summary should replace. It does no I/O.

Rough tokens are counted from the length of a text. An estimate corrects them by the provider's own counts.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from pilothouse._common.limits import KIB
from pilothouse._log.conversation import (
    BYTES_PER_TOKEN,
    IMAGE_TOKENS,
    SUMMARY_NOTE,
    Conversation,
    Cut,
    count_images,
    rough_tokens,
)
from pilothouse._log.history import History, LearnedWindows
from pilothouse.config._agents import CompactionConfig
from pilothouse.model import Summary
from pilothouse.provider import Provider
from pilothouse_runner.providers.settings import declared_window, token_limit

# Tokens for each rough token that no provider has counted yet: 3 bytes a token, as in code.
_DEFAULT_RATIO = 4 / 3
# A count this far from the rough one says more about the server than about the text.
MAX_PLAUSIBLE_RATIO = 3
# In a smaller request, most of the count is the server's template.
_MIN_SAMPLE_TOKENS = 1000
_LEAST_WINDOW = 1024
_ANSWER_TOKENS = 4096
# What comes just before the limit in the overflows that providers/failures.py knows.
_STATED_LIMIT = re.compile(
    r"(?:(?:context|maximum prompt|model|allowed|allowed input) (?:length|size) (?:is|of|of only|\()"
    r"|(?:\d|tokens) >|tokens allowed \(|(?:configured|the) limit of|token limit:|limit is|\): limit"
    r"|must be <=|must have less than|for model with|max size:|should be \[1,)"
    r" ?(\d{1,3}(?:,\d{3}){1,2}|\d{3,8})\b",
    re.IGNORECASE,
)

# Shares of the room that the system prompt, the tools and the open step's input leave.
_REQUEST_SHARE = 0.5
# The least for steers, so that a long request is not kept without its corrections.
_STEER_SHARE = 0.1
# Shares of what is left after the request and the steers.
_RECENT_SHARE = 0.3
_LAST_STEP_SHARE = 0.6
_SUMMARY_SHARE = 0.2
_LONGEST_SUMMARY_SHARE = 0.5
_LEAST_SUMMARY, _MOST_SUMMARY = 64, 4096
# Less than this is no longer than the note on a summary and a sentence or two.
LEAST_GAIN = rough_tokens(Summary(SUMMARY_NOTE)) + 32


def effective_window(windows: LearnedWindows, name: str, provider: Provider) -> int:
    """The window that an overflow has shown, or else the declared one. 0 when it is not known."""
    known = declared_window(provider)
    return windows.learned.get((name, provider.config.model, known), known)


def estimate(history: History) -> int:
    """The open step's request in tokens: the provider's last count, and a guess at the change since."""
    measured, rough = history.measured, history.rough_tokens
    if (
        measured.model != history.header.model
        or measured.tokens * MAX_PLAUSIBLE_RATIO <= measured.rough_tokens
    ):
        return round(rough * _DEFAULT_RATIO)
    scale = measured.tokens / max(1, measured.rough_tokens)
    if rough <= measured.rough_tokens:
        return round(rough * scale)
    sampled = min(scale, MAX_PLAUSIBLE_RATIO) if measured.rough_tokens >= _MIN_SAMPLE_TOKENS else 0
    return measured.tokens + round((rough - measured.rough_tokens) * max(_DEFAULT_RATIO, sampled))


def token_ratio(history: History) -> float:
    return max(1, estimate(history)) / max(1, history.rough_tokens)


def answer_room(window: int, settings: Mapping[str, object]) -> int:
    if asked := token_limit(settings):
        return min(asked, window // 2)
    return min(_ANSWER_TOKENS, window // 8)


def request_limit(config: CompactionConfig, window: int, settings: Mapping[str, object]) -> int:
    return min(round(window * config.threshold), window - answer_room(window, settings))


def excerpt_bytes(config: CompactionConfig, window: int) -> int:
    """At most about a tenth of the window."""
    scaled = max(KIB, window * BYTES_PER_TOKEN // 10)
    return min(config.excerpt_bytes, scaled) if window else config.excerpt_bytes


def stated_limit(refusal: str) -> int:
    """The window that a provider's refusal names, or 0."""
    found = _STATED_LIMIT.search(refusal)
    return int(found[1].replace(",", "")) if found else 0


def window_after_overflow(history: History, window: int, stated: int) -> int:
    refused = estimate(history)
    if stated and refused + answer_room(stated, history.settings) > stated:
        shown = stated
    else:
        # The limit lies between the last request that fitted and this one, as we count them.
        fitted = history.measured.tokens if history.measured.model == history.header.model else 0
        shown = max(fitted if fitted < refused else 0, refused // 2, stated // 4, _LEAST_WINDOW)
    return min(limit for limit in (shown, stated, window) if limit)


@dataclass(frozen=True, slots=True)
class CompactionPlan:
    """Its sizes are in rough tokens."""

    # The summary replaces the history up to here, except for these inputs.
    through_seq: int
    kept_seqs: tuple[int, ...]
    # What to ask for, and what to accept.
    summary: int
    longest_summary: int
    least_gain: int


class RoughSizes:
    """The parts of a conversation, in rough tokens."""

    def __init__(self, conversation: Conversation, *, text_only: bool) -> None:
        self._conversation = conversation
        per_image = 0 if text_only else IMAGE_TOKENS
        self.each = [rough_tokens(m) + per_image * count_images(m) for m in conversation.messages]
        # By position: the sum of all earlier messages.
        self.before = list(accumulate(self.each, initial=0))
        # The finished steps, and the input of the open one.
        self.finished = self.before[conversation.cuts[-1].position] if conversation.cuts else 0
        self.open_input = self.before[-1] - self.finished

    def after(self, cut: Cut) -> int:
        return self.finished - self.before[cut.position]

    def replaced(self, through_seq: int, kept_seqs: tuple[int, ...]) -> int:
        end, asked = self._conversation.position(through_seq), self._conversation.asked
        return self.before[end] - sum(self.each[asked[seq]] for seq in kept_seqs if asked[seq] < end)

    def gains(self, plan: CompactionPlan) -> bool:
        """Whether it is worth a request. A summary of an acceptable summary gains nothing."""
        earlier = min(self.each[0], plan.longest_summary) if self._conversation.through_seq else 0
        return self.replaced(plan.through_seq, plan.kept_seqs) - earlier >= max(plan.least_gain, earlier // 2)


def plan_compaction(
    history: History, sizes: RoughSizes, limit: int, least_gain: int
) -> CompactionPlan | None:
    """Brings the request's rough tokens well under `limit`. None when there is too little to summarise."""
    conversation = history.conversation
    cuts = conversation.cuts
    if not cuts:
        return None
    room = limit - history.rough_header_tokens - sizes.open_input
    kept, left, for_steers = [], room * _REQUEST_SHARE, room * _STEER_SHARE
    # The request comes first, then the latest steers.
    asked = [(seq, at) for seq, at in conversation.asked.items() if at < cuts[-1].position]
    for seq, position in (*asked[:1], *reversed(asked[1:])):
        if sizes.each[position] <= left:
            kept.append(seq)
            left -= sizes.each[position]
            room -= sizes.each[position]
        if seq == asked[0][0]:
            left = max(left, for_steers)
    room = max(0, room)
    cut = next(cut for cut in cuts if sizes.after(cut) <= room * _RECENT_SHARE)
    # The model has not read the last step's results yet, so that step may take more.
    candidates = [c for c in cuts[-2:-1] if c.seq < cut.seq and sizes.after(c) <= room * _LAST_STEP_SHARE]
    summary = max(_LEAST_SUMMARY, min(round(room * _SUMMARY_SHARE), _MOST_SUMMARY))
    longest = max(round(room * _LONGEST_SUMMARY_SHARE), 4 * _LEAST_SUMMARY) + LEAST_GAIN
    plans = (
        CompactionPlan(through.seq, tuple(sorted(kept)), summary, longest, max(least_gain, LEAST_GAIN))
        for through in (*candidates, cut, cuts[-1])
    )
    return next(filter(sizes.gains, plans), None)
