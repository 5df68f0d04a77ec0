"""Requests that a front end makes for itself, such as for a chat's title.

They quote the user's messages, so an agent that was given one might act on those a second time. None reaches
an agent. A title is the start of the quoted message, and front ends do without the rest.
"""

import json
import re
import textwrap
from collections.abc import Sequence

from pilothouse._http.conversation.messages import Message
from pilothouse._http.openai.errors import ApiError

_TITLE_LENGTH = 48
_OPEN_WEBUI_TASK = "### Task:\n"
_LIBRECHAT_TITLES = ("Provide a concise, 5-word-or-less title for the conversation",)
_QUOTED = re.compile(r"^user: (.+)", re.IGNORECASE | re.MULTILINE)


def background_answer(messages: Sequence[Message], task: str) -> str | None:
    """None for a user's own request. `task` is the front end's name for one of its own, if it gives any."""
    said = [each for each in messages if each.role != "system"]
    text = said[-1].text if len(said) == 1 else ""
    instructions, _, history = text.partition("<chat_history>")
    from_open_webui = text.startswith(_OPEN_WEBUI_TASK) and history and "<context>" not in instructions
    if text.startswith(_LIBRECHAT_TITLES):
        return _title(text)
    if task == "title_generation" or (from_open_webui and '"title"' in instructions):
        return json.dumps({"title": _title(history or text)}, ensure_ascii=False)
    if task or from_open_webui:
        raise ApiError(
            400,
            "this is a front end's background task, and an agent might act on the messages that it quotes",
            "give the front end a plain model for its tasks, or turn them off",
            code="background_task",
            param="messages",
        )
    return None


def _title(history: str) -> str:
    quoted = _QUOTED.search(history)
    lines = textwrap.wrap(quoted[1][: 2 * _TITLE_LENGTH], _TITLE_LENGTH) if quoted else []
    return lines[0] if lines else "Chat"
