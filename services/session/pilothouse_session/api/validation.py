"""Checks on a client's request that need only the config, and so are made before it is queued."""

import json

from google.protobuf.message import Message

from pilothouse._common.dates import TIME_ZONE_KEY, ZONE_ADVICE, zone_in
from pilothouse._common.identity import current_principal
from pilothouse._common.ids import is_session_id
from pilothouse._common.limits import MAX_INPUT_BYTES
from pilothouse._server.auth.rules import not_for_end_users
from pilothouse._server.request_checks import check_fields
from pilothouse.config import AgentConfig, Config
from pilothouse.config._deployment import LimitsConfig
from pilothouse.config._root import unpriced_models
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE
from pilothouse.v1.events_pb2 import ModelSettings
from pilothouse_session.core.refusals import unknown_session

_DEFAULT_LIMITS = LimitsConfig()
_NOT_IN_PROTOCOL = {
    "openai-responses": ("seed", "frequency_penalty", "presence_penalty", "stop"),
    "anthropic": ("seed", "frequency_penalty", "presence_penalty", "reasoning_effort"),
}


def validate(request: Message, limits: LimitsConfig = _DEFAULT_LIMITS) -> None:
    if limits.input_bytes < MAX_INPUT_BYTES:
        _check_input_size(request, limits.input_bytes)
    check_fields(request)
    session_id = getattr(request, "session_id", None)
    if (
        session_id is not None
        and not is_session_id(session_id)
        and not isinstance(request, api.GetSessionRequest)
        and (session_id or not isinstance(request, api.ListTimersRequest))
    ):
        raise unknown_session(
            session_id, "give its id, not its name; getting the session by name tells you the id"
        )


def _check_input_size(request: Message, limit: int) -> None:
    for name in ("text", "result", "request"):
        value = getattr(request, name, "")
        if (size := len(value.encode() if isinstance(value, str) else value)) > limit:
            raise Refused(
                REFUSAL_REASON_TOO_LARGE,
                f"the {name} has {size} bytes",
                f"keep it within {limit} bytes, or raise [limits] input_bytes",
            )


def request_options(agent: AgentConfig, config: Config) -> list[str]:
    """What the caller may set, less what the protocol of the agent's model would leave out."""
    model = config.models.get(agent.kind.main_model(config.models))
    lacking = _NOT_IN_PROTOCOL.get(model.protocol, ()) if model else ()
    return [name for name in _allowed_options(agent) if name not in lacking]


def _allowed_options(agent: AgentConfig) -> list[str]:
    takes_settings = agent.kind.takes_settings
    if not current_principal().user:
        return ["answer_schema", *(ModelSettings.DESCRIPTOR.fields_by_name if takes_settings else ())]
    # How the agent samples, and any form or check of its answers, is for the application to choose.
    is_free = agent.answer_schema is None and not agent.code.checks_answers
    return [*["answer_schema"] * is_free, "max_tokens"] if takes_settings else []


def _restricted_options(request: api.SubmitRequest | api.RunRequest) -> list[str]:
    """Those that it sets, and that some agents would refuse."""
    names = ["answer_schema"] if request.answer_schema and current_principal().user else []
    if isinstance(request, api.SubmitRequest):
        names += [field.name for field, _ in request.model_settings.ListFields()]
    return names


def depends_on_agent(request: Message) -> bool:
    """False for a plain submit, which so costs no read."""
    if isinstance(request, api.SubmitRequest | api.RunRequest):
        forces = any(tool.forced for tool in request.client_tools)
        has_zone = TIME_ZONE_KEY.encode() in request.context
        return bool(request.request or request.images or forces or has_zone or _restricted_options(request))
    return isinstance(request, api.CompactRequest | api.SetGoalRequest | api.SetBudgetRequest)


async def check_for_agent(request: Message, name: str, config: Config, tenant: str) -> None:
    """An agent that the config lacks is refused elsewhere, or fails its turn."""
    if (agent := config.agents.get(name)) is None:
        return
    match request:
        case api.SubmitRequest() | api.RunRequest():
            await _check_input(request, name, agent, tenant)
        case api.CompactRequest() if not agent.kind.compacts:
            raise invalid(
                f"{name} is a {agent.kind.name} agent, which has no history to compact", "just go on"
            )
        case api.SetGoalRequest() if not agent.kind.pursues_goals:
            raise invalid(
                f"{name} is a {agent.kind.name} agent, which cannot pursue a goal",
                "use an agent with a model",
            )
        case api.SetBudgetRequest() if any(
            allowance.HasField("cost") for allowance in (request.budget.turn, request.budget.session)
        ):
            if unpriced := unpriced_models(config, name):
                raise invalid(
                    f"a limit on cost would not count the model {unpriced[0]}",
                    f"give models.{unpriced[0]} a price, or limit tokens instead",
                )


def check_time_zone(context: bytes) -> None:
    try:
        zone_in(json.loads(context), "UTC")
    except ValueError as error:
        raise invalid(str(error), ZONE_ADVICE) from None


async def _check_input(
    request: api.SubmitRequest | api.RunRequest, name: str, agent: AgentConfig, tenant: str
) -> None:
    for option in _restricted_options(request):
        if option in _allowed_options(agent):
            continue
        if current_principal().user:
            raise not_for_end_users(f"setting {option} for the agent {name}")
        raise invalid(f"{name} is a {agent.kind.name} agent, which takes no model_settings", "leave them out")
    if request.images and not agent.kind.sees_images:
        raise invalid(f"{name} is a {agent.kind.name} agent, which cannot see images", "leave them out")
    may_force = agent.takes_client_tools and agent.kind.takes_forced_tools
    if not may_force and any(tool.forced for tool in request.client_tools):
        raise invalid(
            f"the agent {name} cannot be made to call a client's tool",
            'leave `forced` unset, or in the OpenAI API send tool_choice="auto"',
        )
    if request.context and agent.decision and agent.decision.has_dates:
        check_time_zone(request.context)
    if request.request and agent.request_schema is not None:
        # Imported late, so that plain requests never load the validator.
        from pilothouse._common.schemas.checking import schema_of

        if problem := await schema_of(agent.request_schema).misfit(request.request, tenant):
            raise invalid(
                f"the request does not fit the request schema of {name}: {problem}",
                "correct it; the list of agents has the schema",
            )
