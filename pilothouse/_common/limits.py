"""Sizes that the services agree on. Each keeps an event under JetStream's 1 MiB payload limit."""

import re

from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE

KIB = 1024
MIB = 1024 * KIB

MAX_INPUT_BYTES = 512 * KIB
MAX_CONTEXT_BYTES = 16 * KIB
MAX_CONTEXT_DEPTH = 16
MAX_METADATA_BYTES = 8 * KIB
MAX_CLIENT_DATA_BYTES = 64 * KIB
# The most that `[limits] json_depth` may be.
MAX_JSON_DEPTH = 100
# Of one input or result, together and before base64. An event with these may pass JetStream's limit.
MAX_ATTACHMENT_BYTES = 2 * MIB
MAX_ATTACHMENTS = 20
MAX_SCHEMA_BYTES = 64 * KIB
MAX_CLIENT_TOOLS = 128
# Of one request, together.
MAX_CLIENT_TOOL_BYTES = 128 * KIB
# What a decision agent's template or model may give, in characters.
MAX_REPLY_LENGTH = 32 * KIB
# With `none`, they fill one choice of the judge.
MAX_ACTIONS_PER_CHOICE = 254
MAX_SPACE_BYTES = 3 * MIB
MAX_REASON_BYTES = 4 * KIB
MAX_NAME_LENGTH = 200
MAX_WAITING_INPUTS = 256
# In one session: the most that `[limits] timers` may be, and the most that an agent may set itself.
MAX_TIMERS, MAX_FOLLOW_UPS = 1000, 100
DEFAULT_TIMERS = 100
# Ten years.
MAX_TIMER_SECONDS = 3653 * 86_400
# Of each kind, in one FindInputs.
MAX_INPUTS_SOUGHT = 200
# On one stream of calls.
MAX_PACKED_CALLS = 1000
# One model answer: its text, its reasoning and its calls' arguments together.
MAX_ANSWER_BYTES = 768 * KIB
MAX_CALLS_PER_STEP = 128
MAX_RESULT_BYTES = 256 * KIB
# What one step or call of a hosted agent changes in its state and its dependencies.
MAX_STATE_BYTES = 128 * KIB
MAX_EVENT_BYTES = 960 * KIB
# A whole export, as it is imported.
MAX_IMPORT_BYTES = 256 * MIB
# Pages and frames stop growing here, well under gRPC's default 4 MiB.
PAGE_BYTES = 1024 * KIB
# Of a replay's report, as it is saved.
MAX_COMPARISON_BYTES = 2048 * KIB
MAX_COMPARISONS_AT_ONCE = 200
MAX_NOTE_BYTES = 2 * KIB
# Of one user.
MAX_NOTES = 10_000
# Of the notes that a session starts with.
MAX_OPENING_TOKENS = 16_000
# After one crash its suspects all go on at once. After another they are retried apart.
ISOLATED_FROM_LEVEL = 2


def page_size(asked: int) -> int:
    """How many items a listing returns."""
    return min(asked or 50, 200)


TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_size(name: str, value: str | bytes, limit: int) -> None:
    if len(value) * 4 > limit and (size := len(value.encode() if isinstance(value, str) else value)) > limit:
        raise Refused(
            REFUSAL_REASON_TOO_LARGE, f"the {name} has {size} bytes", f"keep it within {limit // KIB} KiB"
        )
