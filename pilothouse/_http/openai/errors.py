"""Errors in OpenAI's shape, from which its SDKs choose an exception and whether to retry."""

from typing import Any

from starlette.responses import JSONResponse

from pilothouse._http import errors
from pilothouse._http.conversation.changes import Failed
from pilothouse._log.events import enum_word
from pilothouse._server.http_bodies import HttpRefused
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2 as pb

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {
    pb.REFUSAL_REASON_BAD_KEY: "invalid_api_key",
    pb.REFUSAL_REASON_UNKNOWN_AGENT: "model_not_found",
    pb.REFUSAL_REASON_RATE_LIMITED: "rate_limit_exceeded",
}
# Any other failure is a 500, with its own name as the code.
_FAILURES = {
    "FAILURE_KIND_CONTEXT_OVERFLOW": (400, "context_length_exceeded"),
    "FAILURE_KIND_BUDGET": (429, "insufficient_quota"),
    "FAILURE_KIND_RATE_LIMIT": (429, "rate_limit_exceeded"),
    "FAILURE_KIND_REFUSAL": (400, "refusal"),
    "TURN_STATUS_REJECTED": (400, "rejected"),
    "STOP_SOURCE_RESTORE": (409, "restored"),
}


class ApiError(HttpRefused):
    """A refusal with OpenAI's own `code`, and the parameter at fault."""

    def __init__(
        self, status: int, message: str, way_out: str, *, code: str, param: str | None = None
    ) -> None:
        super().__init__(status, message, way_out)
        self.code = code
        self.param = param


def unsupported(param: str, why: str, way_out: str = "leave it out") -> ApiError:
    message = f"the parameter `{param}` is not supported: {why}"
    return ApiError(400, message, way_out, code="unsupported_parameter", param=param)


def bad_value(param: str, why: str, way_out: str = "correct it") -> ApiError:
    return ApiError(400, f"`{param}` is not valid: {why}", way_out, code="invalid_value", param=param)


def turn_error(failed: Failed) -> ApiError:
    status, code = _FAILURES.get(failed.code, (500, failed.code.removeprefix("FAILURE_KIND_").lower()))
    return ApiError(status, failed.message, "", code=code)


def error_body(refused: Refused) -> dict[str, Any]:
    status = errors.error_response(refused).status_code
    ours = errors.error_body(refused)["error"]
    code = _CODES.get(refused.reason) or enum_word(pb.RefusalReason, refused.reason)
    return {
        "error": {
            "message": "; ".join(filter(None, [ours["message"], ours["wayOut"]])),
            "type": "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error"),
            "param": refused.param if isinstance(refused, ApiError) else None,
            "code": refused.code if isinstance(refused, ApiError) else code,
        }
    }


def error_response(refused: Refused) -> JSONResponse:
    ours = errors.error_response(refused)
    headers = {name: value for name, value in ours.headers.items() if not name.startswith("content-")}
    # The SDKs would retry a 409, and a failed turn, which has had its own retries.
    if ours.status_code == 409 or isinstance(refused, ApiError):
        headers["x-should-retry"] = "false"
    return JSONResponse(error_body(refused), ours.status_code, headers)
