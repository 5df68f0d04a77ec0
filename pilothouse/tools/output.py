"""A result that is more than text."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Attachment:
    """An image or a file, or with `uri` and no `data` a link to one."""

    media_type: str
    data: bytes = b""
    uri: str = ""
    name: str = ""


@dataclass(frozen=True)
class ToolOutput:
    text: str = ""
    attachments: Sequence[Attachment] = ()
    # Anything that can be JSON. It is logged for applications, and the model reads it if there is no text.
    structured: object = None
    is_error: bool = False
