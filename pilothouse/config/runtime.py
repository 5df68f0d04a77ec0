"""The [runtime] and [cluster] tables."""

from typing import Annotated

from pydantic import (
    AfterValidator,
    Field,
)

from pilothouse.config.section import Seconds, Section, checked_address

DEFAULT_PORTS = {"session": 7400, "runner": 7410, "tools": 7420, "judge": 7430}
DEFAULT_HTTP_PORT = 7480

Addresses = Annotated[list[Annotated[str, AfterValidator(checked_address)]], Field(min_length=1)]


class RuntimeConfig(Section):
    lease: Seconds = 10
    # How long running tools get to finish at shutdown.
    grace: Seconds = 20
    # For each runner.
    max_runs: int = Field(default=1000, gt=0)


class ClusterConfig(Section):
    database_url: str | None = None
    nats_url: str | None = None
    session: Addresses = [f"127.0.0.1:{DEFAULT_PORTS['session']}"]
    tools: Addresses = [f"127.0.0.1:{DEFAULT_PORTS['tools']}"]
    judge: Addresses = [f"127.0.0.1:{DEFAULT_PORTS['judge']}"]
