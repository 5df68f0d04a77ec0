"""Makes text from models, tools and plugins fit for the log."""

import json
import re

# JSON allows them in a string, but editors and `splitlines` take them for the end of a line.
_LINE_BREAKS = "\x85\u2028\u2029"
_CUT_MARKER = re.compile(r"\n\[\.\.\. cut: \d+ bytes in all, over the limit of (\d{1,12}) \.\.\.\]\n")


def storable(text: str) -> str:
    """Protobuf refuses half a surrogate pair. This joins whole pairs and turns a half into U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def clip(text: str, limit: int) -> str:
    """At most `limit` bytes of storable text: its start and its end, with a marker between them."""
    text = storable(text)
    if len(text) * 4 <= limit:
        return text
    data = text.encode()
    if len(data) <= limit:
        return text
    return join_ends(data, data, len(data), limit)


def join_ends(head: bytes, tail: bytes, total: int, limit: int) -> str:
    """Stands for `total` bytes of UTF-8, of which the first are in `head` and the last in `tail`."""
    marker = f"\n[... cut: {total} bytes in all, over the limit of {limit} ...]\n"
    half = max(1, (limit - len(marker)) // 2)
    return head[:half].decode(errors="ignore") + marker + tail[-half:].decode(errors="ignore")


def was_clipped(text: str) -> bool:
    """Whether it has the marker of `join_ends`, and about the length that the marker names."""
    return any(abs(byte_length(text) / max(1, int(limit)) - 1) < 0.1 for limit in _CUT_MARKER.findall(text))


def compact_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def json_line(value: object) -> str:
    """With nothing that any reader takes for the end of a line."""
    line = compact_json(value)
    for character in _LINE_BREAKS:
        line = line.replace(character, f"\\u{ord(character):04x}")
    return line


def checked_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError("write host:port, such as 127.0.0.1:7400")
    return address
