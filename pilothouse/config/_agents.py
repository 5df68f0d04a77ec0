"""[agents.NAME] and the tables within it."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from pilothouse._common.decoding import UTF8, UnknownEncoding, codec_name
from pilothouse._common.limits import (
    KIB,
    MAX_CALLS_PER_STEP,
    MAX_FOLLOW_UPS,
    MAX_RESULT_BYTES,
    MAX_TIMER_SECONDS,
)
from pilothouse.config._actions import ActionSpace
from pilothouse.config._code import AgentCode
from pilothouse.config._imports import import_space
from pilothouse.config._kinds import AgentKind, DecisionKind, HostedKind, ModelKind, WorkflowKind
from pilothouse.config._memory import MemoryConfig, MemoryEntry
from pilothouse.config._section import Probability, Seconds, Section, TimeZone


class CompactionConfig(Section):
    """Summarises a history that outgrows the model's window."""

    # With `false`, only `compact` summarises, and an overflow fails the turn.
    enabled: bool = True
    # The summariser. By default, the step's model.
    model: str = ""
    # The share of the window that a request may fill.
    threshold: float = Field(default=0.8, ge=0.1, le=1)
    # Added to the summariser's own.
    instructions: str = Field(default="", max_length=4 * KIB)
    # The longest tool result that the model gets whole.
    excerpt_bytes: int = Field(default=32 * KIB, ge=KIB, le=MAX_RESULT_BYTES)


USUAL_INSTRUCTIONS = ("AGENTS.md",)
USUAL_SKILLS = (".agents/skills", "skills")


def _in_workspace(path: str) -> str:
    if not path.strip() or path.startswith(("/", "~")) or ".." in PurePosixPath(path).parts:
        raise ValueError("give a path within the workspace, relative to it")
    return path


def _encoding(name: str) -> str:
    try:
        return codec_name(name)
    except UnknownEncoding:
        raise ValueError("give an encoding, such as cp1252") from None


def _or_switch(usual: tuple[str, ...]) -> BeforeValidator:
    return BeforeValidator(lambda given: list(usual) if given is True else [] if given is False else given)


Paths = Annotated[list[Annotated[str, AfterValidator(_in_workspace)]], Field(max_length=16)]


class ContextConfig(Section):
    """What the model is told besides its instructions."""

    # Files in the workspace. `true` means `AGENTS.md`.
    instructions: Annotated[Paths, _or_switch(USUAL_INSTRUCTIONS)] = []
    # Folders that hold a folder for each skill. `true` means `.agents/skills` and `skills`.
    skills: Annotated[Paths, _or_switch(USUAL_SKILLS)] = []
    # Of those files, unless they have a byte-order mark.
    encoding: Annotated[str, AfterValidator(_encoding)] = UTF8
    # Tells the model the time.
    time: bool = False
    # An IANA name.
    time_zone: TimeZone = "UTC"
    # Within a turn or a goal, the time is told again after this long.
    time_interval: Seconds = 900


class RepeatsConfig(Section):
    """Notices a model that makes the same call and gets the same result, step after step."""

    # Turns the check on.
    enabled: bool = True
    # The model is reminded after this many such steps.
    remind_after: int = Field(default=3, ge=2)
    # The turn is stopped after this many.
    stop_after: int = Field(default=8, ge=3)
    # Names or patterns of tools that may be repeated freely.
    ignore: list[str] = []

    @model_validator(mode="after")
    def _reminder_comes_first(self) -> Self:
        if self.stop_after <= self.remind_after:
            raise ValueError(f"stop_after is {self.stop_after}; make it more than remind_after")
        return self


class FollowUpsConfig(Section):
    """Lets the agent set timers for itself, and list and cancel them."""

    # How many it may have waiting in one session.
    max_waiting: int = Field(default=5, ge=1, le=MAX_FOLLOW_UPS)
    # The shortest delay, in seconds.
    min_delay: float = Field(default=60, ge=0)
    # The longest, in seconds.
    max_delay: float = Field(default=30 * 86_400, gt=0, le=MAX_TIMER_SECONDS)
    # How many times it may wake itself before a user, the application or a schedule next sends a request.
    max_in_a_row: int = Field(default=10, ge=1)

    @model_validator(mode="after")
    def _delays_are_in_order(self) -> Self:
        if self.min_delay > self.max_delay:
            raise ValueError("min_delay must not be above max_delay")
        return self


def _table_or_switch(given: object) -> object:
    return {} if given is True else None if given is False else given


class GateConfig(Section):
    # `"shadow"` only logs the judge's verdict, and `"enforce"` follows it.
    mode: Literal["off", "shadow", "enforce"] = "off"
    # The longest wait for the judge.
    budget: Seconds = 2


class RouterConfig(GateConfig):
    """Has the judge choose a model for each turn."""

    # The candidates. By default, every model that has a `description`.
    models: list[str] = []
    # The judge's question.
    instructions: str = "Which is the cheapest model that will handle this request well?"
    # The likeliest model is used if it has at least this probability.
    threshold: Probability = 0.6


class ToolSelectionConfig(GateConfig):
    """Has the judge choose which tools the model is shown."""

    # How many are shown.
    top_k: int = Field(default=8, gt=0, le=100)
    # Names or patterns of tools that are shown besides.
    always: list[str] = []
    # The top k are used if together they have at least this probability.
    threshold: Probability = 0.5


class GuardConfig(GateConfig):
    """Has the judge allow, deny or ask about each call."""

    # Names or patterns of the tools whose `command` argument is a shell command.
    shell_tools: list[str] = ["bash"]
    # The tools whose calls it judges. By default, `shell_tools`.
    tools: list[str] = Field(default_factory=lambda given: given.get("shell_tools", []))
    # A call is allowed if its probability of being safe is at least this.
    allow_above: Probability = 0.9
    # It is denied under this, and needs approval in between.
    deny_below: Probability = 0.005

    @model_validator(mode="after")
    def _thresholds_are_in_order(self) -> Self:
        if self.deny_below > self.allow_above:
            raise ValueError("deny_below must not be above allow_above")
        return self


DELEGATE = "delegate"
CALL_PREFIX = "call_"


class Delegation(Section):
    # What it is good for, as an agent that may call it is told.
    description: str = ""
    # The agents that it may give a task in words. For a workflow, by default all the others.
    subagents: list[str] = []
    # The agents that it may send a typed request.
    calls: list[str] = []
    # Tools that its subagents may use although it does not see them itself.
    lends: list[str] = []
    # How many generations of subagents may descend from it.
    max_depth: int = Field(default=3, ge=1, le=10)
    # How many subagents one of its sessions may have at once.
    max_children: int = Field(default=8, ge=1, le=MAX_CALLS_PER_STEP)
    # A JSON Schema that its typed requests must fit.
    request_schema: dict[str, JsonValue] | None = None
    # A JSON Schema that its answers must fit.
    answer_schema: dict[str, JsonValue] | None = None

    @property
    def callees(self) -> list[str]:
        return [*self.subagents, *self.calls]

    @property
    def calling_tools(self) -> list[str]:
        return [DELEGATE] * bool(self.subagents) + [CALL_PREFIX + callee for callee in self.calls]


def descendants(agents: Mapping[str, Delegation], agent: str) -> list[str]:
    """The agents that it may call, those that they may call, and so on."""
    found = list(dict.fromkeys(agents[agent].callees))
    for name in found:
        found += [callee for callee in dict.fromkeys(agents[name].callees) if callee not in found]
    return found


class AllowanceConfig(Section):
    """What may be spent."""

    # Steps begun. Unlike `max_steps`, a resume does not renew it.
    steps: int | None = Field(default=None, gt=0, lt=2**63)
    # Input and output.
    tokens: int | None = Field(default=None, gt=0, lt=2**63)
    # Those tokens at each model's `price`.
    cost: float | None = Field(default=None, gt=0)
    # Time at work, not time spent waiting for a person.
    seconds: float | None = Field(default=None, gt=0)


class BudgetConfig(Section):
    turn: AllowanceConfig = AllowanceConfig()
    session: AllowanceConfig = AllowanceConfig()


class PluginConfig(Section):
    """An entry is `"module:Class"`, or a table."""

    # As `"module:Class"`.
    target: str = Field(alias="class")
    # The class's keyword arguments.
    options: dict[str, JsonValue] = {}


PluginEntry = Annotated[
    PluginConfig, BeforeValidator(lambda value: {"class": value} if isinstance(value, str) else value)
]


# Holds the `AgentCode` in the input of an `AgentConfig`.
CODE_KEY = "_code"
_NO_CODE = AgentCode()


class AgentConfig(Delegation):
    """The first agent is the default one."""

    # A `pilothouse.Agent`, a workflow or another framework's agent, as `"app.py:agent"`. Keys beside it
    # replace the agent's own, but `ask`, `deny` and `plugins` add to them.
    python: str = ""
    # For a hosted agent: the function that makes its dependencies, as `"app.py:make_deps"`.
    deps: str = ""
    # For a hosted agent: names or patterns of tools that change nothing, and may run again after a crash.
    read_only: list[str] = []
    # The same for those that have effects, but are harmless to repeat.
    idempotent: list[str] = []
    # A name under `[models]`, or one such as `"openai:gpt-6-luna"`. By default, the first model.
    model: str = ""
    # The system prompt.
    instructions: str = ""
    # The tools that it sees: names, or patterns such as `"*"`.
    tools: list[str] = []
    # Tools that run without approval.
    allow: list[str] = []
    # Tools that need approval.
    ask: list[str] = []
    # Tools that never run.
    deny: list[str] = []
    # Whether a request may bring tools of its own.
    client_tools: bool = True
    # An approval that nobody answers in this time counts as denied.
    approval_expiry: Seconds | None = None
    # With `hold`, later messages wait until an approval is answered. With `background`, the call is parked
    # and the conversation goes on. A subagent's calls and a client's tools always hold.
    approvals: Literal["hold", "background"] = "hold"
    # The turn fails here. A resume allows as many again. For a workflow, by default 10,000.
    max_steps: int = Field(default=50, gt=0)
    # Sent with each model request, such as `{ temperature = 0 }`.
    settings: dict[str, JsonValue] = {}
    # Its plugins, each as `"module:Class"` or `{ class = "module:Class", options = {} }`.
    plugins: list[PluginEntry] = []
    # For one call of a plugin's hook, without the tool or the model that it wraps, or of the agent's own
    # `instructions` or `validate`, or of a hosted agent's or a workflow's code in one step.
    hook_timeout: Seconds = 120
    router: RouterConfig = RouterConfig()
    tool_selection: ToolSelectionConfig = ToolSelectionConfig()
    guard: GuardConfig = GuardConfig()
    budget: BudgetConfig = BudgetConfig()
    compaction: CompactionConfig = CompactionConfig()
    context: ContextConfig = ContextConfig()
    repeats: RepeatsConfig = RepeatsConfig()
    # `true`, or a table of limits, lets it set follow-ups for itself.
    follow_ups: Annotated[FollowUpsConfig | None, BeforeValidator(_table_or_switch)] = None
    memory: MemoryEntry = MemoryConfig()
    # An action space, which makes it a decision agent.
    decision: ActionSpace | None = None

    _decision_target: str = PrivateAttr("")
    _code: AgentCode | None = PrivateAttr(None)

    @field_validator("decision", mode="before")
    @classmethod
    def _import_the_space(cls, given: object, info: ValidationInfo) -> object:
        return import_space(given, info.context or Path.cwd()) if isinstance(given, str) else given

    @model_validator(mode="wrap")
    @classmethod
    def _keep_the_code(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        code = given[CODE_KEY] if isinstance(given.get(CODE_KEY), AgentCode) else None
        agent = validate({key: given[key] for key in given if key != CODE_KEY} if code else given)
        agent._code = code
        if isinstance(given.get("decision"), str):
            agent._decision_target = given["decision"]
        return agent

    # A private attribute is slow to read, and each step reads this.
    @functools.cached_property
    def code(self) -> AgentCode:
        return self._code or _NO_CODE

    def with_code(self, code: AgentCode) -> Self:
        """A copy. One by `model_copy` alone keeps the cached `code`."""
        agent = self.model_copy()
        agent._code = agent.code = code
        return agent

    @property
    def is_from_code(self) -> bool:
        return self._code is not None

    @property
    def imports(self) -> list[str]:
        """The `module:name` of each piece of the user's code that defines it."""
        return [*filter(None, [self.python]), *self.kind.imports]

    @property
    def kind(self) -> AgentKind:
        routed = self.router.models if self.router.mode == "enforce" else None
        if self.code.hosted:
            return HostedKind(self.model, self.compaction.model, routed, self.code, self.deps)
        if self.code.workflow:
            return WorkflowKind()
        if self.decision:
            listed = {tool: "subagents" if tool == DELEGATE else "calls" for tool in self.calling_tools}
            is_typed = self.answer_schema is not None
            return DecisionKind(self.decision, self._decision_target, listed, self.request_schema, is_typed)
        return ModelKind(self.model, self.compaction.model, routed)

    @property
    def needs_model(self) -> bool:
        return self.kind.needs_model

    @property
    def needs_tools_service(self) -> bool:
        has_tools = self.tools or self.memory.enabled or self.code.tools or self.code.hosted
        return bool(has_tools or self.subagents or self.calls or self.context.skills or self.kind.actions)

    @property
    def takes_client_tools(self) -> bool:
        return self.client_tools and self.kind.takes_client_tools

    @property
    def handlers(self) -> list[str]:
        return list(dict.fromkeys(action.handler for action in self.kind.actions.values() if action.handler))

    @property
    def tools_and_handlers(self) -> list[str]:
        return [*self.tools, *self.handlers]
