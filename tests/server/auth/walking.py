"""Finds every RPC and route of a running server, and says what each is expected to need and to take."""

import json
import re
from contextlib import aclosing
from importlib import import_module
from importlib.resources import files
from urllib.parse import quote

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from pilothouse._common.channels import from_rpc_error
from pilothouse._common.identity import Role
from pilothouse._http.decoding import fill
from pilothouse._http.routes import NDJSON, ROUTES
from pilothouse._log.events import readable
from pilothouse.v1.session_pb2 import SessionCallsRequest
from pilothouse.v1.session_pb2_grpc import SessionServiceStub
from tests.http.rest.harness import DESK_SPACE
from tests.judge.tickets import PARCEL, ROWS
from tests.server.auth.deployment import reason_of

VIEWER, USER, APPROVER, ADMIN = Role
STANDARD = {"grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}
QUESTION = {
    "instructions": {"text": "Which desk takes this?"},
    "choice": {"options": [{"name": "north"}, {"name": "south"}]},
}
LESSON = {
    "question": QUESTION,
    "rowCount": len(ROWS),
    "rows": [{**r, "state": {"text": r["state"]}} for r in ROWS],
}
SESSION = {"sessionId": "$session"}
TURN = SESSION | {"turnId": "$turn"}
ACTION = SESSION | {"requestId": "$request"}
INPUT = SESSION | {"inputSeq": "$input"}
REPLAY = {"replayId": f"rep_{'0' * 26}"}
# A ticket is good for a few seconds, so these get a real one in a test of their own.
TICKET = {"ticket": "none"}
NOTE = {"noteId": "$note"}
SCHEDULE = {"name": "digest"}
DESK = {"agent": "desk"}
BY_KEY = {"question": {"key": "$question"}}

# Written apart from the protos' options. Each request aims at another tenant's things, by the $names.
# Reads come first and creations last, so that a caller's answers do not depend on its own earlier calls.
PUBLIC = {
    "WhoAmI": (VIEWER, {}),
    "ListAgents": (VIEWER, {}),
    "ListSessions": (VIEWER, {}),
    "ListWaiting": (VIEWER, {}),
    "GetUsage": (VIEWER, {"groupBy": "user"}),
    "GetSession": (VIEWER, {"sessionId": "ledger"}),
    "GetTurn": (VIEWER, TURN),
    "Await": (VIEWER, TURN),
    "ListPending": (VIEWER, SESSION),
    "GetTranscript": (VIEWER, SESSION),
    "GetSnapshot": (VIEWER, SESSION),
    "GetModelRequest": (VIEWER, TURN | {"step": 1}),
    "GetTurnEvents": (VIEWER, TURN),
    "FindInputs": (VIEWER, SESSION),
    "ReadEvents": (VIEWER, SESSION),
    "Watch": (VIEWER, SESSION),
    "ListInputs": (VIEWER, SESSION),
    "ListTimers": (VIEWER, {}),
    "ExportSession": (VIEWER, SESSION),
    "ListAgentTools": (VIEWER, {"agent": "assistant"}),
    "ListDeliveries": (VIEWER, {}),
    "ListSchedules": (VIEWER, {}),
    "GetSchedule": (VIEWER, SCHEDULE),
    "ListReplays": (VIEWER, {}),
    "ListComparisons": (VIEWER, REPLAY),
    "GetComparison": (VIEWER, REPLAY | SESSION),
    "ListNotes": (VIEWER, {}),
    "ListNoteVersions": (VIEWER, NOTE),
    "ListHeads": (VIEWER, {}),
    "ListDecisions": (VIEWER, {}),
    "Report": (VIEWER, {}),
    "Reliability": (VIEWER, {"questionKey": "$question"}),
    "Sample": (VIEWER, {}),
    "ListVersions": (VIEWER, DESK),
    "ReportAgent": (VIEWER, DESK),
    "SampleDecisions": (VIEWER, DESK | {"size": 5}),
    "Submit": (USER, SESSION | {"text": "Mine now.", "supersede": True}),
    "Steer": (USER, TURN | {"text": "Mine now."}),
    "Inject": (USER, SESSION | {"text": "Mine now."}),
    "EditInput": (USER, INPUT | {"text": "Mine now."}),
    "RemoveInput": (USER, INPUT),
    "CancelTimer": (USER, SESSION | {"timerId": "$timer"}),
    "Compact": (USER, SESSION),
    "SetGoal": (USER, SESSION | {"objective": "Mine now."}),
    "ClearGoal": (USER, SESSION),
    "SetBudget": (APPROVER, SESSION | {"budget": {"turn": {"steps": 1}}}),
    "ForkSession": (USER, SESSION),
    "Redeliver": (ADMIN, {"deliveryId": "$delivery"}),
    "RunSchedule": (USER, SCHEDULE),
    "PauseSchedule": (APPROVER, SCHEDULE),
    "ResumeSchedule": (APPROVER, SCHEDULE),
    "UpdateSchedule": (ADMIN, SCHEDULE | {"text": "Mine now."}),
    "DeleteSchedule": (ADMIN, SCHEDULE),
    "Interrupt": (USER, TURN),
    "Resume": (USER, TURN),
    "Start": (USER, SESSION),
    "Respond": (USER, ACTION | {"approved": True}),
    "Reconcile": (APPROVER, ACTION | {"runAgain": True, "reason": "I say so."}),
    "Cancel": (USER, TURN),
    "ResumeAll": (USER, {}),
    "CancelAll": (USER, {"filter": {"held": "HOLD_KIND_SUSPENDED"}}),
    "SaveComparisons": (USER, REPLAY | {"comparisons": [SESSION | {"verdict": "REPLAY_VERDICT_SAME"}]}),
    "CorrectNote": (USER, NOTE | {"text": "Mine now."}),
    "DeleteNote": (USER, NOTE),
    "DeleteReplay": (ADMIN, REPLAY),
    "PreviewDeletion": (ADMIN, SESSION),
    "DeleteSession": (ADMIN, SESSION),
    "DeleteUser": (ADMIN, {"user": "ada"}),
    "CreateUserToken": (USER, {"user": "ada"}),
    "RenewToolCall": (ADMIN, TICKET),
    "ClaimToolCall": (ADMIN, TICKET),
    "FinishToolCall": (ADMIN, TICKET | {"result": {"status": "RESULT_STATUS_OK", "text": "Mine now."}}),
    "ServeTools": (ADMIN, {"tools": [{"schema": {"name": "refund", "parameters": {"type": "object"}}}]}),
    "Feedback": (APPROVER, {"decisionId": "$decision", "label": "address"}),
    "LoadJudge": (USER, {}),
    "Promote": (ADMIN, BY_KEY | {"version": "v1"}),
    "Rollback": (ADMIN, BY_KEY | {"fromVersion": "v1"}),
    "Learn": (ADMIN, BY_KEY),
    "SetShare": (ADMIN, DESK | {"version": "v1", "share": 1}),
    "RollbackAgent": (ADMIN, DESK | {"fromRevision": 1}),
    "LearnAgent": (ADMIN, DESK),
    "CompareVersions": (USER, DESK | {"first": "v1", "second": "v2"}),
    "Decide": (USER, {"state": {"text": PARCEL}, "questions": {"q": QUESTION}}),
    "Evaluate": (USER, LESSON),
    "Teach": (ADMIN, LESSON),
    "TeachAgent": (ADMIN, DESK | {"space": DESK_SPACE}),
    "AddNote": (USER, {"user": "grace", "text": "Likes tea.", "idempotencyKey": "same-note"}),
    "CreateSchedule": (ADMIN, SCHEDULE | {"cron": "@yearly", "text": "Mine now.", "session": "$session"}),
    "CreateSession": (USER, {"name": "ledger", "idempotencyKey": "same"}),
    "Run": (USER, {"text": "Hello.", "idempotencyKey": "same-run"}),
    "ImportSession": (ADMIN, {"text": "$export", "name": "copy", "idempotencyKey": "same-import"}),
}
# Any user may open these. test_packed_calls.py has what becomes of the calls that they carry.
CARRIERS = dict.fromkeys(("SessionCalls", "JudgeCalls"), (VIEWER, {}))
OF_USERS = PUBLIC | CARRIERS
# What a user token may call.
FOR_END_USERS = {
    *("WhoAmI", "ListAgents", "ListSessions", "GetSession", "CreateSession", "Run", "SessionCalls"),
    *("GetTurn", "Await", "ListPending", "GetTranscript", "GetSnapshot", "GetTurnEvents", "FindInputs"),
    *("ReadEvents", "Watch", "ListInputs", "EditInput", "RemoveInput", "ListTimers", "CancelTimer"),
    *("Submit", "Steer", "Interrupt", "Resume", "Respond", "Cancel"),
    *("ListNotes", "ListNoteVersions", "AddNote", "CorrectNote", "DeleteNote"),
}
# Which services may call what. Only Decide and its carrier are open to users as well.
OF_SERVICES = {
    "Decide": {"runner", "tools"},
    "JudgeCalls": {"runner", "tools"},
    "Attach": {"runner", "tools"},
    **{
        name: {"runner"}
        for name in ("Exchange", "Declare", "Assign", "Choose", "ReadRequest", "Settle", "GetRunner")
    },
    "EraseLabels": {"session"},
    "EraseFiles": {"session"},
    "ReadInventory": {"session"},
    "CheckCall": {"session"},
    "Relay": {"tools"},
    **{name: {"tools"} for name in ("Remember", "Recall", "Forget")},
    "ReadOpeningNotes": {"runner"},
    "Embed": {"session"},
}
# Further ways for a read to name another tenant's things.
FILTERS = {"ListSessions": {"parentSessionId": "$session"}, "ListDeliveries": SESSION, "ListTimers": SESSION}
ROUTE_OF = {route.rpc.name: route for route in ROUTES}


def every_rpc():
    """The descriptor of each RPC in the protos, served or not."""
    protos = FileDescriptorSet.FromString((files("pilothouse.v1") / "descriptors.binpb").read_bytes())
    stubs = [import_module(file.name.replace(".proto", "_pb2").replace("/", ".")) for file in protos.file]
    return [
        rpc for stub in stubs for each in stub.DESCRIPTOR.services_by_name.values() for rpc in each.methods
    ]


async def _reflect(channel, **question):
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    (answer,) = [
        a async for a in stub.ServerReflectionInfo([reflection_pb2.ServerReflectionRequest(**question)])
    ]
    return answer


async def reflected(channel):
    """Each RPC on a port by its name, besides health and reflection. It fails for one that is new."""
    names = {s.name for s in (await _reflect(channel, list_services="")).list_services_response.service}
    assert names > STANDARD
    found = {}
    for name in names - STANDARD:
        reply = (await _reflect(channel, file_containing_symbol=name)).file_descriptor_response
        file = FileDescriptorProto.FromString(reply.file_descriptor_proto[0])
        (service,) = [each for each in file.service if name == f"{file.package}.{each.name}"]
        for method in service.method:
            assert method.name in OF_USERS | OF_SERVICES and method.name not in found, (
                f"{name}.{method.name} is new: say here who may call it, and how to aim it at another tenant"
            )
            found[method.name] = descriptor_pool.Default().FindMethodByName(f"{name}.{method.name}")
    return found


async def over_grpc(channel, rpc, document, authorization, *metadata):
    """The answer or, for a watch or a link, the first one; or {"refused": REASON, "message": ...}."""
    fill(request := GetMessageClass(rpc.input_type)(), document)
    metadata += () if authorization is None else (("authorization", authorization),)
    # On the wire every kind of RPC is a stream.
    method = channel.unary_stream(f"/{rpc.containing_service.full_name}/{rpc.name}")
    call, last = method(request.SerializeToString(), metadata=metadata), b""
    try:
        while (data := await call.read()) is not grpc.aio.EOF:
            last = data
            if rpc.name in ("Watch", "Attach", "Exchange", "Relay", "ServeTools"):
                break
    except grpc.aio.AioRpcError as error:
        refused = from_rpc_error(error, "")
        return {"refused": reason_of(refused), "message": refused.message}
    finally:
        call.cancel()
    return readable(GetMessageClass(rpc.output_type).FromString(last))


def is_packable(rpc):
    return rpc.containing_service.name == "SessionService" and not (
        rpc.client_streaming or rpc.server_streaming
    )


async def over_packed(channel, rpc, document, authorization):
    """As `over_grpc`, but carried by SessionCalls."""
    fill(request := GetMessageClass(rpc.input_type)(), document)
    frame = SessionCallsRequest(calls=[{"id": 1, "method": rpc.name, "request": request.SerializeToString()}])
    frames = SessionServiceStub(channel).SessionCalls([frame], metadata=[("authorization", authorization)])
    [reply] = [reply async for frame in frames for reply in frame.replies]
    if reply.HasField("refusal"):
        return {"refused": reason_of(reply.refusal), "message": reply.refusal.message}
    return readable(GetMessageClass(rpc.output_type).FromString(reply.response))


async def over_http(http, name, document):
    route, rest = ROUTE_OF[name], dict(document)
    path = re.sub(r"{(\w+)}", lambda field: quote(str(rest.pop(field[1], 1)), safe=""), route.path)
    if route.is_import:
        text, key = rest.pop("text", ""), {"idempotency-key": rest.pop("idempotencyKey", "")}
        return await fetch(http, route.verb, path, key, content=text, params=rest)
    return await fetch(http, route.verb, path, **{"json" if route.has_body else "params": rest})


async def fetch(http, verb, path, headers=None, **options):
    """Answers as `over_grpc` does. Of a stream, it gives the first message."""
    headers = {"accept": "application/json", **(headers or {})}
    async with http.stream(verb, path, headers=headers, **options) as response:
        if response.headers["content-type"] == NDJSON:
            return {"text": (await response.aread()).decode()}
        if response.headers["content-type"].startswith("text/event-stream"):
            async with aclosing(response.aiter_lines()) as lines:
                async for line in lines:
                    if line.startswith("data:"):
                        return json.loads(line.removeprefix("data:"))
        body = json.loads(await response.aread())
    if response.is_success:
        return body if isinstance(body, dict) else {"items": body}
    # The judge's own port has errors in the System One format.
    by_status = {401: "BAD_KEY", 403: "FORBIDDEN"}.get(response.status_code)
    error = body.get("error") or {"reason": by_status or "OTHER", "message": body["detail"]}
    reason = error["reason"].removeprefix("REFUSAL_REASON_")
    assert by_status == (reason if reason in ("BAD_KEY", "FORBIDDEN") else None)
    return {"refused": reason, "message": error["message"]}


def verdict(answer):
    """What authentication made of a call: BAD_KEY, FORBIDDEN or admitted."""
    return answer["refused"] if answer.get("refused") in ("BAD_KEY", "FORBIDDEN") else "admitted"


def aimed(document, ids):
    return json.loads(re.sub(r"\$(\w+)", lambda name: json.dumps(ids[name[1]])[1:-1], json.dumps(document)))
