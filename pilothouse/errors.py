"""Every error that Pilothouse raises on purpose. Each reads as one line: the cause, then the fix."""

from pilothouse.v1 import errors_pb2
from pilothouse.v1.errors_pb2 import Refusal, RefusalReason


class PilothouseError(Exception):
    """The base of them all."""


class ConfigError(PilothouseError):
    """The config, or something that it names, cannot be used."""


class StartupError(PilothouseError):
    """A server cannot start, as when its port or its data folder is in use."""


class Refused(PilothouseError):
    """A service refused a request. `reason` equals a member of `pilothouse.types.RefusalReason`."""

    def __init__(self, reason: RefusalReason.ValueType, message: str, way_out: str) -> None:
        super().__init__(reason, message, way_out)
        self.reason = reason
        self.message = message
        self.way_out = way_out

    def __str__(self) -> str:
        return f"{self.message}; {self.way_out}"

    @property
    def retryable(self) -> bool:
        return self.reason == errors_pb2.REFUSAL_REASON_UNAVAILABLE

    def to_proto(self) -> Refusal:
        return Refusal(reason=self.reason, message=self.message, way_out=self.way_out)

    @classmethod
    def from_proto(cls, refusal: Refusal) -> "Refused":
        return cls(refusal.reason, refusal.message, refusal.way_out)


def invalid(message: str, way_out: str) -> Refused:
    return Refused(errors_pb2.REFUSAL_REASON_INVALID, message, way_out)


def unavailable(message: str, way_out: str = "try again, with the same idempotency key if any") -> Refused:
    return Refused(errors_pb2.REFUSAL_REASON_UNAVAILABLE, message, way_out)


def one_line(error: BaseException) -> str:
    """What a library's exception says, fit for the middle of a one-line message."""
    return " ".join(str(error).split()) or type(error).__name__
