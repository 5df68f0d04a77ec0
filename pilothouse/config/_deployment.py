"""[runtime], [cluster], [http], [access], [tls], [limits], [retention], [telemetry] and [webhooks.NAME]."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from pilothouse._common.identity import checked_tenant
from pilothouse._common.limits import (
    DEFAULT_TIMERS,
    MAX_INPUT_BYTES,
    MAX_JSON_DEPTH,
    MAX_TIMERS,
    MAX_WAITING_INPUTS,
)
from pilothouse._common.text import checked_address
from pilothouse.config._section import Seconds, Section, VariableName, checked_url
from pilothouse.errors import ConfigError

DEFAULT_PORTS = {"session": 7400, "runner": 7410, "tools": 7420, "judge": 7430}
DEFAULT_HTTP_PORT = 7480
# Each overrides its key in [cluster].
_NATS_FILE_VARIABLES = {
    "nats_credentials": "PILOTHOUSE_NATS_CREDENTIALS_FILE",
    "nats_nkey": "PILOTHOUSE_NATS_NKEY_FILE",
    "nats_ca": "PILOTHOUSE_NATS_CA_FILE",
    "nats_cert": "PILOTHOUSE_NATS_CERT_FILE",
    "nats_key": "PILOTHOUSE_NATS_KEY_FILE",
}
_FILE_CONTENT = re.compile(r"-----BEGIN|S[A-Z2-7]{57}|eyJ[\w-]+\.eyJ")

Addresses = Annotated[list[Annotated[str, AfterValidator(checked_address)]], Field(min_length=1)]


class RuntimeConfig(Section):
    # How long a runner or a tools replica may be silent before its work is taken over.
    lease: Seconds = 10
    # How long running tools get to finish at shutdown.
    grace: Seconds = 20
    # Turns that one runner works on at once. Further turns wait.
    max_runs: int = Field(default=1000, gt=0)


class ClusterConfig(Section):
    """Only `serve` reads the lists of replicas, in which a DNS name stands for all its addresses."""

    # A PostgreSQL URL. Without it, SQLite in the data folder.
    database_url: str | None = None
    # Separate several with commas. Without it, or on SQLite outside `serve`, events are not published.
    nats_url: str | None = None
    # A file with a NATS user's JWT and seed.
    nats_credentials: Path | None = None
    # A file with a seed alone.
    nats_nkey: Path | None = None
    # A PEM file. With any of these three, NATS must speak TLS.
    nats_ca: Path | None = None
    # The certificate to present.
    nats_cert: Path | None = None
    # Its key.
    nats_key: Path | None = None
    # The session service's replicas.
    session: Addresses = [f"127.0.0.1:{DEFAULT_PORTS['session']}"]
    # The tools service's.
    tools: Addresses = [f"127.0.0.1:{DEFAULT_PORTS['tools']}"]
    # The judge's.
    judge: Addresses = [f"127.0.0.1:{DEFAULT_PORTS['judge']}"]

    def nats_files(self, folder: Path) -> dict[str, Path]:
        """Those that are set here or in the environment, by key. `folder` is the config's."""
        files = {}
        for key, variable in _NATS_FILE_VARIABLES.items():
            if given := os.environ.get(variable, "").strip():
                files[key] = Path(given).expanduser().absolute()
            elif path := getattr(self, key):
                files[key] = folder / path.expanduser()
            # An error about the path would quote it.
            if _FILE_CONTENT.search(str(files.get(key, ""))):
                raise ConfigError(f"{key} or {variable} holds a file's content; give the file's path")
        return files


_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _origin(given: str) -> str:
    """As a browser writes it, since they are compared as text."""
    origin = given.strip().rstrip("/").lower()
    if origin == "*":
        return origin
    parts = urlsplit(origin)
    is_plain = origin.isascii() and not set(origin) & set("*@ ,")
    if not (is_plain and parts.hostname and origin == f"{parts.scheme}://{parts.netloc}"):
        raise ValueError("write one origin in ASCII with no path or pattern, such as https://app.example.com")
    return origin.removesuffix(_DEFAULT_PORTS.get(parts.scheme, ""))


class HttpConfig(Section):
    # The other sites whose pages may call the API, such as `["https://app.example.com"]`.
    allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = []
    # The longest silence on a stream.
    heartbeat: Seconds = 15
    # How long a viewer may leave its stream unread before it is dropped.
    stall_timeout: float = Field(default=30, gt=0, le=60)


RoleName = Literal["viewer", "user", "approver", "admin"]
Text = Annotated[str, Field(min_length=1)]


def trusted_url(url: str) -> str:
    """Whoever could change what is fetched from it could sign tokens."""
    parts = urlsplit(url := url.strip())
    if not parts.hostname or not (
        parts.scheme == "https" or (parts.scheme == "http" and _is_loopback(parts.hostname))
    ):
        raise ValueError("write an https URL; http is for loopback only")
    return url


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(text: str) -> str:
    kind, _, digits = (text := text.strip().lower()).partition(":")
    if kind != "sha256" or len(digits) != 64 or digits.strip("0123456789abcdef"):
        raise ValueError("give the key's digest, as `pilothouse keys service` prints it, and not the key")
    return text


class OidcConfig(Section):
    """Accepts your identity provider's tokens. A claim may be a path with dots."""

    # Exactly as tokens state it.
    issuer: Annotated[str, AfterValidator(trusted_url)]
    # What a token's `aud` must hold.
    audience: Text
    # Names the caller in the log. Choose one that users cannot edit.
    name_claim: Text = "sub"
    # Gives the caller's role.
    role_claim: Text = "roles"
    # Gives the caller's tenant.
    tenant_claim: Text | None = None
    # The tenant of every token, in place of `tenant_claim`.
    tenant: Annotated[str, AfterValidator(checked_tenant)] | None = None
    # From the role claim's values to roles. Without it, the values are the roles' own names.
    roles: dict[str, RoleName] = {}
    # For a token whose claim gives no role. Without it, such a token is refused.
    default_role: RoleName | None = None
    # Names one of your application's users. A token with no value in `roles` then acts as their user token.
    user_claim: Text | None = None
    # The agents that such a token may start. Without any, only the default agent.
    user_agents: list[Text] = []

    @model_validator(mode="after")
    def _has_one_source_of_tenants(self) -> Self:
        if self.tenant and self.tenant_claim:
            raise ValueError("set tenant or tenant_claim, not both")
        return self

    @model_validator(mode="after")
    def _tells_users_from_staff(self) -> Self:
        if self.user_claim and self.default_role:
            raise ValueError("set user_claim or default_role, not both; list your staff's roles under roles")
        if self.user_agents and not self.user_claim:
            raise ValueError("user_agents needs user_claim")
        return self


class AccessConfig(Section):
    # Without it, only the tenant `default` exists.
    multi_tenant: bool = False
    oidc: OidcConfig | None = None
    # The digests of each calling service's own keys. Without them, all services share one key.
    services: dict[Literal["session", "runner", "tools"], list[Annotated[str, AfterValidator(_digest)]]] = {}

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.oidc and self.multi_tenant and not (self.oidc.tenant or self.oidc.tenant_claim):
            raise ValueError("with multi_tenant, set oidc.tenant_claim or oidc.tenant")
        digests = [digest for own in self.services.values() for digest in own]
        if self.services and sum(map(bool, self.services.values())) < 3:
            raise ValueError("services needs a digest for each of session, runner and tools")
        if len(set(digests)) < len(digests):
            raise ValueError("services lists a digest twice; give each service a key of its own")
        return self


class TlsConfig(Section):
    # A PEM file. A service also presents it when it calls another.
    cert: Path | None = None
    # Its key.
    key: Path | None = None
    # Signs the peers' certificates. Without it, the public authorities are trusted.
    ca: Path | None = None
    # Callers must present a certificate that `ca` signed.
    mutual: bool = False
    # The name in every peer's certificate. Without it, the host in `[cluster]` is expected.
    server_name: Text | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.cert or self.key or self.ca or self.mutual) and not (self.cert and self.key):
            raise ValueError("set both cert and key")
        if self.mutual and not self.ca:
            raise ValueError("mutual needs ca, the authority that signs the callers' certificates")
        return self


Days = Annotated[float, Field(gt=0, le=36_500)]


class LimitsConfig(Section):
    # For each tenant, on each replica.
    requests_per_second: float = Field(default=5000, gt=0)
    # Open streams and waits, for each tenant on each replica.
    watchers: int = Field(default=2000, gt=0)
    # For each user's tokens, on each replica, in bursts of ten times that. Never over half of the tenant's.
    user_requests_per_second: float = Field(default=50, gt=0)
    # Open streams and waits, for each user's tokens on each replica. Never over half of the tenant's.
    user_watchers: int = Field(default=20, gt=0)
    # Commands not yet committed, for each tenant on each replica.
    pending_commands: int = Field(default=10_000, gt=0)
    # For each tenant, on all replicas together.
    running_turns: int | None = Field(default=None, gt=0)
    # For each session, and each kind of input. Every commit rewrites them all.
    waiting_inputs: int = Field(default=MAX_WAITING_INPUTS, gt=0, le=4096)
    # That the application, and also the user, may have waiting in one session. Every commit rewrites them.
    timers: int = Field(default=DEFAULT_TIMERS, ge=0, le=MAX_TIMERS)
    # Of one text or result.
    input_bytes: int = Field(default=MAX_INPUT_BYTES, gt=0, le=MAX_INPUT_BYTES)
    # Of a request's JSON.
    json_depth: int = Field(default=64, ge=8, le=MAX_JSON_DEPTH)
    # For each tenant.
    schedules: int = Field(default=10_000, ge=0)
    # Lets a schedule's cron expression have a sixth field, in front, for the seconds.
    cron_seconds: bool = False


class RetentionConfig(Section):
    """By default no session is deleted."""

    # Deletes a session whose turns have all ended, this long after its last event.
    days: Days | None = None
    # The same for a session whose turn is held, or waits for `start`.
    held_days: Days | None = None
    # How long an idempotency key is remembered.
    receipt_days: Days = 30


class TelemetryConfig(Section):
    """Where traces go is set by OpenTelemetry's own variables."""

    # Of `up` and `serve`.
    log_format: Literal["text", "json"] = "text"
    # Likewise.
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    # Whether spans hold messages, tools' arguments and their results.
    capture_content: bool = False


WebhookEvent = Literal[
    "turn.completed", "turn.cancelled", "turn.rejected", "turn.failed", "turn.interrupted", "action.pending"
]
_HOUR = 3600


def _endpoint(url: str) -> str:
    """Unlike a base URL it keeps a trailing slash, since no redirect is followed."""
    return checked_url(url, "https://example.com/hooks/pilothouse")


class WebhookConfig(Section):
    """A filter that is left out lets everything through."""

    # Redirects are not followed.
    url: Annotated[str, AfterValidator(_endpoint)]
    # The variable with the signing secret: `whsec_`, then 24 to 64 bytes in base64.
    secret_env: VariableName
    # Only these kinds.
    events: Annotated[list[WebhookEvent], Field(min_length=1)] | None = None
    # Only these agents' sessions.
    agents: Annotated[list[str], Field(min_length=1)] | None = None
    # Only these tenants' sessions.
    tenants: Annotated[list[str], Field(min_length=1)] | None = None
    # For one attempt.
    timeout: float = Field(default=15, gt=0, le=120)
    # The waits between attempts.
    retry_delays: list[Seconds] = [5, 60, 300, 1800, 2 * _HOUR, 5 * _HOUR, 10 * _HOUR, 24 * _HOUR]

    def serves(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants

    def wants(self, event: str, agent: str, tenant: str) -> bool:
        return (
            self.serves(tenant)
            and (self.events is None or event in self.events)
            and (self.agents is None or agent in self.agents)
        )
