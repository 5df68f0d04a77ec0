import json
import os
import re
import signal

from tests.cli.harness import finish, read_until
from tests.clients.harness import CHECKOUT, KEY
from tests.support.model_server import say


def documented_commands():
    section = (CHECKOUT / "docs/guides/other-languages.md").read_text().partition("\n## grpcurl\n")[2]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


async def test_the_documented_commands_work_through_reflection(server, cli, model):
    model.script(say("Ahoy."))
    shell = await cli.spawn(
        "echo NEXT\n".join(documented_commands()),
        program=("bash", "-c"),
        server=server.address,
        PILOTHOUSE_API_KEY=KEY,
        PATH=f"{os.environ['PATH']}:{CHECKOUT / '.tools/grpcurl/bin'}",
    )
    try:
        printed = await read_until(shell.stdout, '"turn_end"') + await read_until(shell.stdout, "\n}\n")
    finally:
        # To the shell's own process group. Not SIGINT, which all that a background job starts ignores.
        os.killpg(shell.pid, signal.SIGTERM)
    refusal = (await finish(shell)).err
    described, receipt, _, watched = printed.split("NEXT\n")

    assert {"pilothouse.v1.SessionService", "pilothouse.v1.JudgeService"} <= set(described.splitlines())
    assert "rpc Submit ( .pilothouse.v1.SubmitRequest )" in described
    assert "string idempotency_key = 15;" in described
    assert '"status": "SERVING"' in described

    assert '"reason": "REFUSAL_REASON_UNKNOWN_AGENT"' in refusal
    assert '"way_out"' in refusal

    batches = json.loads("[" + watched.replace("\n}\n{", "\n},{") + "]")
    events = [event for batch in batches for event in batch["events"]]
    (log,) = cli.logs.values()
    assert [event["seq"] for event in events] == [event.seq for event in log]
    assert events[-1]["turn_id"] == json.loads(receipt)["turn_id"]
    answers = [event["assistant_message"]["text"] for event in events if "assistant_message" in event]
    assert answers == ["Ahoy."]
    assert cli.said_to_model() == ["Hello!"]
