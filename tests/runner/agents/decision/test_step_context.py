"""The application's context, whatever the agent."""

import pytest

from pilothouse import Refused
from pilothouse.v1.session_pb2 import RunRequest, SubmitRequest
from tests.support.checks import check_request
from tests.support.model_server import say


async def test_a_model_reads_it_before_the_text_and_it_is_part_of_a_keyed_request(rig, model):
    await rig.start()
    model.script(say("Hello, Zoë."))
    turn = await rig.client.run("Hi", context={"name": "Zoë"}, idempotency_key="k")
    assert (
        model.requests[0]["messages"][-1]["content"] == '[Context from the application: {"name":"Zoë"}]\n\nHi'
    )
    (entry, *_) = await rig.client.transcript(turn.session_id)
    assert (entry.input.input.text, entry.input.input.context.decode()) == ("Hi", '{"name":"Zoë"}')
    with pytest.raises(Refused, match="key"):
        await rig.client.run("Hi", context={"name": "Ada"}, idempotency_key="k")
    for context in ({"n": float("nan")}, {"s": object()}, ["a"]):
        with pytest.raises(Refused, match="not a JSON object"):
            await rig.client.submit(turn.session_id, "Hi", context=context)


@pytest.mark.parametrize("kind", [RunRequest, SubmitRequest])
@pytest.mark.parametrize(
    ("context", "message"),
    [
        *(
            (bad, "not a JSON object")
            for bad in (b"[]", b"{", b'{"a": NaN}', b'{"a": "\xff"}', b'{"a": "\\ud800"}')
        ),
        (b'{"a":' + b"[" * 16 + b"]" * 16 + b"}", "nested over 16"),
        (b'{"a":"' + b"x" * 16384 + b'"}', "within 16 KiB"),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_a_bad_context_is_refused(kind, context, message):
    session = {"session_id": "ses_" + "0" * 26} if kind is SubmitRequest else {}
    with pytest.raises(Refused, match=message):
        await check_request(kind(text="Hi", context=context, **session))
