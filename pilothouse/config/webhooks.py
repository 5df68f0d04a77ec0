"""[webhooks.NAME]"""

import re
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, Field

from pilothouse.config.section import Seconds, Section, VariableName, checked_url

if TYPE_CHECKING:
    from pilothouse.config.schema import Config

WebhookEvent = Literal[
    "turn.completed", "turn.cancelled", "turn.rejected", "turn.failed", "turn.interrupted", "action.pending"
]
_HOUR = 3600


def _endpoint(url: str) -> str:
    """Unlike a base URL it keeps a trailing slash, since no redirect is followed."""
    return checked_url(url, "https://example.com/hooks/pilothouse")


class WebhookConfig(Section):
    url: Annotated[str, AfterValidator(_endpoint)]
    secret_env: VariableName
    # A filter that is left out lets everything through.
    events: Annotated[list[WebhookEvent], Field(min_length=1)] | None = None
    agents: Annotated[list[str], Field(min_length=1)] | None = None
    tenants: Annotated[list[str], Field(min_length=1)] | None = None
    # For one whole attempt.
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


def check_webhooks(config: "Config") -> None:
    for name, webhook in config.webhooks.items():
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise ValueError(f"the webhook {name!r} needs a name of 1 to 64 letters, digits, _ and -")
        for agent in webhook.agents or ():
            if agent not in config.agents:
                raise ValueError(
                    f"webhooks.{name}.agents names {agent!r}, which is not defined; "
                    f"use any of: {', '.join(config.agents)}"
                )
