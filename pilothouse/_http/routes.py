"""The HTTP routes, as the `(http)` options in the protos give them."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property

from google.protobuf.descriptor import FieldDescriptor, MethodDescriptor
from starlette.requests import Request
from starlette.responses import Response

from pilothouse._common.limits import MAX_IMPORT_BYTES, MIB
from pilothouse.v1 import (
    access_pb2,
    agents_pb2,
    feedback_pb2,
    http_pb2,
    inventory_pb2,
    judge_pb2,
    notes_pb2,
    remote_tools_pb2,
    replays_pb2,
    schedules_pb2,
    session_pb2,
    webhooks_pb2,
)

Handler = Callable[[Request], Awaitable[Response]]
# By path and verb.
Handlers = dict[str, dict[str, Handler]]

API = "/api/v1"
# The largest text fits, even with every character written as \uXXXX.
MAX_BODY_BYTES = 4 * MIB
# That text and the largest images, in base64.
MAX_IMAGES_BODY_BYTES = 8 * MIB
MAX_ROWS_BODY_BYTES = 16 * MIB
NDJSON = "application/x-ndjson"

SESSION = session_pb2.DESCRIPTOR.services_by_name["SessionService"]
ACCESS = access_pb2.DESCRIPTOR.services_by_name["AccessService"]
# The public gRPC services, by the process that the gateway sends their calls to.
SESSION_SERVICES = (
    SESSION,
    inventory_pb2.DESCRIPTOR.services_by_name["InventoryService"],
    webhooks_pb2.DESCRIPTOR.services_by_name["WebhookService"],
    schedules_pb2.DESCRIPTOR.services_by_name["ScheduleService"],
    replays_pb2.DESCRIPTOR.services_by_name["ReplayService"],
    remote_tools_pb2.DESCRIPTOR.services_by_name["RemoteToolService"],
    notes_pb2.DESCRIPTOR.services_by_name["NoteService"],
    ACCESS,
)
JUDGE_SERVICES = (
    judge_pb2.DESCRIPTOR.services_by_name["JudgeService"],
    feedback_pb2.DESCRIPTOR.services_by_name["FeedbackService"],
    agents_pb2.DESCRIPTOR.services_by_name["AgentService"],
)


@dataclass(frozen=True)
class Route:
    """An RPC that has a route. HttpRoute in http.proto describes the option."""

    rpc: MethodDescriptor

    @cached_property
    def option(self) -> http_pb2.HttpRoute:
        return self.rpc.GetOptions().Extensions[http_pb2.http]

    @cached_property
    def verb(self) -> str:
        return (self.option.WhichOneof("pattern") or "").upper()

    @cached_property
    def path(self) -> str:
        return self.option.get or self.option.post or self.option.delete

    @cached_property
    def path_fields(self) -> list[FieldDescriptor]:
        fields = self.rpc.input_type.fields_by_camelcase_name
        return [fields[name] for name in re.findall(r"{(\w+)}", self.path)]

    @cached_property
    def has_body(self) -> bool:
        """Whether the request's other fields are in a JSON body. Otherwise they are in the query."""
        return self.verb == "POST" and not self.is_import

    @cached_property
    def takes_idempotency_key(self) -> bool:
        return "idempotency_key" in self.rpc.input_type.fields_by_name

    @cached_property
    def max_body_bytes(self) -> int:
        if self.rpc.client_streaming:
            return MAX_IMPORT_BYTES if self.is_import else MAX_ROWS_BODY_BYTES
        return MAX_IMAGES_BODY_BYTES if "images" in self.rpc.input_type.fields_by_name else MAX_BODY_BYTES

    @cached_property
    def is_watch(self) -> bool:
        return self.rpc is SESSION.methods_by_name["Watch"]

    @cached_property
    def is_export(self) -> bool:
        return self.rpc is SESSION.methods_by_name["ExportSession"]

    @cached_property
    def is_import(self) -> bool:
        return self.rpc is SESSION.methods_by_name["ImportSession"]


ROUTES = [
    Route(rpc)
    for service in (*SESSION_SERVICES, *JUDGE_SERVICES)
    for rpc in service.methods
    if rpc.GetOptions().HasExtension(http_pb2.http)
]
