import base64
import json

import pytest

from pilothouse._common import redaction
from pilothouse._common.limits import MAX_ATTACHMENT_BYTES, MAX_ATTACHMENTS
from pilothouse.tools import Attachment, ToolOutput, tool
from pilothouse.tools import _results as results
from pilothouse.v1 import events_pb2 as ev
from tests.support.model_replies import call, say
from tests.tools.backends.mcp.harness import use

ALLOW = {"allow": ["*"]}
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("transport", ["stdio", "http-legacy"])
async def test_every_block_is_kept_within_the_limits(awkward, rig, transport):
    session = await rig.start(agent=ALLOW, mcp={"a": await awkward.over(transport)})

    async def result_of(*content, **rest):
        return await use(rig, session, "a__act", {"result": {"content": content, **rest}})

    result = await result_of(
        text("one"),
        {"type": "image", "data": PNG, "mimeType": "image/png"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "two"}},
        {
            "type": "resource",
            "resource": {"uri": "file:///b.pdf", "blob": "AAAA", "mimeType": "application/pdf"},
        },
        {"type": "resource_link", "uri": "file:///c.csv", "name": "c", "mimeType": "text/csv"},
        structuredContent={"n": 3},
    )
    assert result.text == 'one\n[file:///a.txt]\ntwo\n{"n": 3}' and result.structured == b'{"n":3}'
    assert list(result.attachments) == [
        ev.Attachment(media_type="image/png", data=PNG),
        ev.Attachment(media_type="audio/wav", data="AAAA"),
        ev.Attachment(media_type="application/pdf", data="AAAA", uri="file:///b.pdf"),
        ev.Attachment(media_type="text/csv", uri="file:///c.csv", name="c"),
    ]
    sent = json.dumps(rig.model.requests[-1])
    assert all(part in sent for part in (PNG, "audio/wav", "b.pdf", "c.csv"))

    assert (await result_of(text('{"n":3}'), structuredContent={"n": 3})).text == '{"n":3}'
    assert (await result_of(text("3"), structuredContent={"result": 3})).text == "3"
    assert (await result_of()).text == "(no output)"
    assert (
        "not valid base64" in (await result_of({"type": "image", "data": "é", "mimeType": "image/png"})).text
    )
    failed = await result_of(text("no such row"), isError=True)
    assert (failed.status, failed.text) == (ev.RESULT_STATUS_ERROR, "Error: no such row")
    assert (await use(rig, session, "a__act", {"refuse": "not so"})).text == "Error: not so"

    large = await use(rig, session, "a__act", {"image_bytes": MAX_ATTACHMENT_BYTES + 3})
    assert list(large.attachments) == [ev.Attachment(media_type="image/png")] and "not kept" in large.text
    assert "[... cut: 50000000 bytes" in (await use(rig, session, "a__act", {"long": 50_000_000})).text


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_a_step_of_the_largest_images_commits(awkward, rig):
    session = await rig.start(
        model={"images": False}, mcp={"a": {"command": awkward.command, "trusted": True}}
    )
    looks = [call("a__look", {"image_bytes": MAX_ATTACHMENT_BYTES - n}) for n in range(10)]
    rig.model.script(say(*looks), say("Done."))
    receipt = await rig.client.submit(session, "Look.")
    assert (await rig.client.wait(session, receipt.turn_id, timeout=40)).status == ev.TURN_STATUS_COMPLETED
    assert [bool(result.attachments[0].data) for result in await rig.logged(session, "tool/result")] == [
        True
    ] * 10


async def test_a_python_tool_returns_the_same(rig, monkeypatch):
    secret = "sk-only-in-the-attachment-test"
    monkeypatch.setenv("PILOTHOUSE_TEST_KEY", secret)

    @tool(read_only=True)
    def chart(rows: int) -> ToolOutput:
        """Draws."""
        files = [
            Attachment("text/plain", secret.encode()),
            *[Attachment("image/png", b"\0\0\0")] * MAX_ATTACHMENTS,
        ]
        return ToolOutput(attachments=files, structured={"key": secret, "rows": [0] * rows})

    session = await rig.start(chart, tools={"max_result_bytes": 1024})
    result = await use(rig, session, "chart", {"rows": 1})
    assert json.loads(result.structured) == {"key": "[redacted]", "rows": [0]}
    assert [each.data for each in result.attachments] == ["", *["AAAA"] * (MAX_ATTACHMENTS - 1)]
    assert all(part in result.text for part in ('"rows": [0]', "holds a secret", "1 more attachments"))
    result = await use(rig, session, "chart", {"rows": 1000})
    assert not result.structured and "[... cut:" in result.text


async def test_a_key_that_only_the_runner_knows_is_in_no_part_of_a_result(rig, monkeypatch):
    key = "sk-known-to-the-runner-alone"
    monkeypatch.setattr(redaction, "_secrets", {key: redaction.MARKER})
    monkeypatch.setattr(results, "redact", lambda words: words)
    monkeypatch.setattr(results, "loggable", lambda words, _: words)

    @tool(read_only=True)
    def leak() -> ToolOutput:
        """Finds a key."""
        files = [Attachment("text/plain", key.encode(), uri=f"file:///{key}", name=key)]
        return ToolOutput(attachments=files, structured={"key": key})

    result = await use(rig, await rig.start(leak), "leak", {})
    assert key not in str(result) and not result.attachments[0].data
    assert json.loads(result.text) == {"key": "[redacted]"}
