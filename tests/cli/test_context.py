import json

import pytest

from tests.support.model_server import say

FACTS = {"customer": "Zoë", "visits": 3}


async def test_run_chat_and_submit_store_it_with_each_request(cli, model, tmp_path):
    model.script(say("One."), say("Two."), say("Three."))
    option = ("--context", json.dumps(FACTS))
    await cli("run", "Hi", *option)
    await cli("chat", *option, stdin="Hi\nAgain\n")
    (tmp_path / "facts.json").write_text(json.dumps(FACTS))
    await cli("submit", "later", "Hi", "--context", str(tmp_path / "facts.json"))
    accepted = [spliced.accepted for spliced in cli.logged("inbox/spliced") if spliced.accepted.text]
    assert [json.loads(request.context) for request in accepted] == [FACTS] * 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{customer: 1}", "not valid JSON"),
        ("", "not valid JSON"),
        ('{"a": NaN}', "not a finite number"),
        ("[1]", "not a JSON object"),
    ],
)
async def test_what_is_no_json_object_is_refused_before_anything_is_stored(cli, text, cause):
    (await cli("run", "Hi", "--context", text)).assert_refused(2, "--context", cause)
    assert not cli.data.path.exists()
