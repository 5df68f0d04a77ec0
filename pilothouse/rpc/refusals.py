"""Carries a Refused across gRPC, as a status code with a typed detail."""

import grpc
from google.protobuf.any_pb2 import Any
from google.rpc.status_pb2 import Status

from pilothouse.errors import Refused, one_line, unavailable
from pilothouse.v1 import errors_pb2 as pb

_DETAILS_KEY = "grpc-status-details-bin"
_KEPT_BYTES = 250
_TLS_FAULTS = {
    "hostname verification": "its certificate is for another name",
    "certificate_verify_failed": "its certificate is out of date, or from an authority that is not trusted",
    "wrong_version_number": "it does not speak TLS",
}

STATUS_CODES = {
    pb.REFUSAL_REASON_BAD_KEY: grpc.StatusCode.UNAUTHENTICATED,
    pb.REFUSAL_REASON_INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    pb.REFUSAL_REASON_TOO_LARGE: grpc.StatusCode.INVALID_ARGUMENT,
    pb.REFUSAL_REASON_UNKNOWN_AGENT: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_SESSION: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_TURN: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_REQUEST: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_INPUT: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_DELIVERY: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_OVER_BUDGET: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_KEY_CONFLICT: grpc.StatusCode.ALREADY_EXISTS,
    pb.REFUSAL_REASON_NAME_TAKEN: grpc.StatusCode.ALREADY_EXISTS,
    pb.REFUSAL_REASON_WRONG_STATUS: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_STALE_RUN: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_ACTIONS_PENDING: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_WRONG_ANSWER: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_BODY_RUNNING: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_INBOX_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.REFUSAL_REASON_OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.REFUSAL_REASON_RATE_LIMITED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.REFUSAL_REASON_FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    pb.REFUSAL_REASON_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    pb.REFUSAL_REASON_INTERNAL: grpc.StatusCode.INTERNAL,
}


def to_status(refused: Refused) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes]]]:
    """The arguments of `context.abort`."""
    refused = Refused(refused.reason, _shortened(refused.message), _shortened(refused.way_out))
    code = STATUS_CODES[refused.reason]
    detail = Any()
    detail.Pack(refused.to_proto())
    status = Status(code=code.value[0], message=str(refused), details=[detail])
    return code, str(refused), ((_DETAILS_KEY, status.SerializeToString()),)


def _shortened(text: str) -> str:
    """Trailers stop at 8 KiB and can take five bytes for each of these, which may quote the caller."""
    data = text.encode(errors="replace")
    if len(data) > 2 * _KEPT_BYTES:
        data = data[:_KEPT_BYTES] + b"..." + data[-_KEPT_BYTES:]
    return data.decode(errors="ignore")


def tls_fault(error: grpc.aio.AioRpcError) -> str:
    """What gRPC's account of a connection that failed says of TLS. Empty if nothing."""
    details = str(error.details()).lower() if error.code() is grpc.StatusCode.UNAVAILABLE else ""
    return next((fault for sign, fault in _TLS_FAULTS.items() if sign in details), "")


def from_rpc_error(error: grpc.aio.AioRpcError, address: str) -> Refused:
    """The server's refusal, or one that describes a failure of the transport."""
    packed = (error.trailing_metadata() or grpc.aio.Metadata()).get(_DETAILS_KEY)
    refusal = pb.Refusal()
    if isinstance(packed, bytes) and any(item.Unpack(refusal) for item in Status.FromString(packed).details):
        return Refused.from_proto(refusal)
    if fault := tls_fault(error):
        return unavailable(f"TLS with {address} failed: {fault}", "check the TLS settings of both sides")
    match error.code():
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED | grpc.StatusCode.DEADLINE_EXCEEDED:
            return unavailable(
                f"no server answers at {address}",
                "check the address, or start `pilothouse up`; for TLS, set the PILOTHOUSE_TLS variables",
            )
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Refused(pb.REFUSAL_REASON_TOO_LARGE, str(error.details()), "send less")
        case grpc.StatusCode.UNIMPLEMENTED:
            return Refused(pb.REFUSAL_REASON_INVALID, f"{address} is another service", "check the address")
    return Refused(
        pb.REFUSAL_REASON_INTERNAL, str(error.details() or one_line(error)), "see the server's log"
    )
