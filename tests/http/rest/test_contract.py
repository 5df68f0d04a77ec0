"""The routes, the OpenAPI document and the server agree with the protos and with each other."""

import asyncio
import json
import sys

import pytest
import schemathesis
import tomli_w

from pilothouse._http.openapi import document
from pilothouse._http.routes import ROUTES
from tests.http.rest.harness import DESK_AGENT, id_of, ok
from tests.server.auth.walking import CARRIERS, every_rpc
from tests.support.model_server import call

# Only other services may call these.
INTERNAL = {
    "WorkerService",
    "RunnerService",
    "ToolsService",
    "ChoiceService",
    "JudgeErasureService",
    "ToolsErasureService",
    "ToolsInventoryService",
    "ToolRelayService",
    "MemoryService",
    "EncoderService",
}
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "ignored_auth",
]


def test_every_public_rpc_has_one_route():
    public = [
        rpc.full_name
        for rpc in every_rpc()
        if rpc.containing_service.name not in INTERNAL and rpc.name not in CARRIERS
    ]

    assert sorted(route.rpc.full_name for route in ROUTES) == sorted(public)
    assert len({(route.verb, route.path) for route in ROUTES}) == len(public)


def test_the_document_is_valid_and_has_the_protos_comments():
    schemathesis.openapi.from_dict(document()).validate()
    operations = {
        each["operationId"]: each for path in document()["paths"].values() for each in path.values()
    }
    schemas = document()["components"]["schemas"]

    assert all("Retry:" in operations[route.rpc.name]["description"] for route in ROUTES)
    assert operations["Submit"]["description"].startswith("Stores a request as a new turn.")
    assert [each["name"] for each in operations["Watch"]["parameters"]] == [
        "sessionId",
        "after",
        "Last-Event-ID",
    ]
    assert "Idempotency-Key" in [each["name"] for each in operations["Steer"]["parameters"]]
    assert schemas["SteerRequest"]["properties"] == {
        "text": {"type": "string", "description": "At most 512 KiB."}
    }
    assert "Answer with Reconcile." in schemas["ActionKind"]["description"]
    assert "`turn/start`" in schemas["Event"]["properties"]["type"]["description"]


def closed(served):
    """A client should allow a reply to have more fields than the document names. This test does not."""
    schemas = served["components"]["schemas"]
    for name, schema in schemas.items():
        if "properties" in schema:
            schemas[name] = schema | {"additionalProperties": False}
    return served


async def fuzz(web, *options):
    """Most requests name a real session, turn or agent, so that they get past the look-up."""
    session = await web.session()
    await web.settled(await web.submit(session, call("peek", {"label": "a"})))
    turn = await web.submit(session, call("send", {"label": "a"}))
    await web.settled(turn)
    (action,) = (await web.get(f"{session}/actions"))["actions"]
    known = {
        "sessionId": id_of(session),
        "turnId": id_of(turn),
        "requestId": action["requestId"],
        "agent": "desk",
    }
    settings = {
        "dictionaries": {name: {"values": [value]} for name, value in known.items()},
        "parameters": {f"path.{name}": {"dictionary": name, "probability": 0.8} for name in known},
        # These three would end the session for the rest, or never end themselves.
        "operations": [
            {
                "include-operation-id": "DeleteSession",
                "parameters": {"path.sessionId": id_of(await web.session())},
            },
            {"include-operation-id": "Await", "parameters": {"query.timeoutMs": 1}},
            {"include-operation-id": "Watch", "parameters": {"path.sessionId": "ses_unknown"}},
        ],
    }
    (web.folder / "schemathesis.toml").write_text(tomli_w.dumps(settings))
    served = ok(await web.stranger.get("/api/v1/openapi.json"))
    (web.folder / "openapi.json").write_text(json.dumps(closed(served)))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--no-color"),
        *("--url", f"http://{web.listening.http_address}", "--header", f"Authorization: Bearer {web.key}"),
        *("--checks", ",".join(CHECKS), "--suppress-health-check", "all", "--request-timeout", "60"),
        *("--generation-database", "none", *options),
        cwd=web.folder,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        report = (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()
    return process.returncode, report


@pytest.mark.timeout(400)
async def test_schemathesis_finds_no_server_error_and_no_reply_unlike_the_document(web):
    await web.start(agents=DESK_AGENT)
    ok(await web.http.post("/api/v1/runs", json={"agent": "desk", "text": "When do you open?"}))

    code, report = await fuzz(web, "--phases", "fuzzing", "--max-examples", "8", "--seed", "5")

    assert code == 0, report
    assert f"Tested: {sum(map(len, document()['paths'].values()))}" in report, report
