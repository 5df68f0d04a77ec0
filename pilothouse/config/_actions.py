"""A decision agent's action space. The same classes declare one in Python."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, PrivateAttr, model_validator

from pilothouse.config._section import Probability, Seconds, Section, TimeZone
from pilothouse.tools import Tool

# What the judge answers when no action fits.
NO_ACTION = "none"
# The fields of a typed request that name its action, and that hold words for the judge.
ACTION_FIELD = "action"
TEXT_FIELD = "text"


class Parameter(Section):
    """An argument of an action's handler."""

    # Read by the judge and any model, and used in the default question.
    description: str = ""
    # A date's value is written as `2027-06-10`. An array or an object can come only from the context or a
    # typed request.
    type: Literal["string", "integer", "number", "boolean", "date", "array", "object"] = "string"
    # Where its value comes from: the user's words (`"text"`), what `parameter_model` finds in them
    # (`"model"`), the application's `"context"`, the whole `"message"`, or a typed `"request"`. A typed
    # request's field comes first for any source but the context.
    source: Literal["text", "model", "context", "message", "request"] = "text"
    # Its key in the context. By default, its name.
    key: str = ""
    # A regular expression that the whole value matches. Without `find`, words that match are the value.
    pattern: str = ""
    # Regular expressions whose first group is the value.
    find: list[str] = []
    # A list of values, or a table of their descriptions.
    choices: list[str] | dict[str, str] = []
    # For a number: what it counts, as in `["night"]`. By default, the plural in a name such as `nights`.
    units: list[str] = []
    # For a date: whether it is today or later, today or earlier, or either.
    tense: Literal["future", "past", "any"] = "future"
    # For a plain string: a question is a valid answer, as it is to "What would you like to ask?".
    accepts_questions: bool = False
    # For a number.
    minimum: float | None = None
    # For a number.
    maximum: float | None = None
    # For a string.
    min_length: int = Field(default=1, ge=0)
    # For a string.
    max_length: int = Field(default=500, gt=0)
    # Whether the action cannot go without it.
    required: bool = True
    # Its value if none is found.
    default: JsonValue = None
    # A value from earlier in the conversation, or from the context, serves if the message has none.
    remember: bool = True
    # A template for the question. By default, one is made from `description`.
    ask: str = ""

    @property
    def is_askable(self) -> bool:
        return self.source in ("text", "model")


class Wording(Section):
    """A model that words an action's reply. It sees its prompt, the action and its result."""

    # By default, the first model.
    model: str = ""
    # Its system prompt.
    prompt: str = Field(min_length=1)
    # Sent with its request.
    settings: dict[str, JsonValue] = {}
    # The longest wait for it.
    timeout: Seconds = 30


class Action(Section):
    """One thing that a decision agent can do."""

    # What it does. The judge reads it.
    description: str = Field(min_length=1)
    # Messages that ask for it.
    examples: list[str] = []
    parameters: dict[str, Parameter] = {}
    # A tool's name, or in Python the tool. Without one, the action only replies.
    handler: str = ""
    # Fixed arguments, so that actions can share a handler.
    arguments: dict[str, JsonValue] = {}
    # A template that asks the user whether to go ahead, `true` for `confirm_reply`, or `false` to act at
    # once. By default, `true` if the handler could have effects without an operator's approval.
    confirm: str | bool | None = None
    # A template. With `wording`, it is used when the model fails.
    reply: str = ""
    # A template for a handler that raised `ToolError`. By default, the fallback is taken.
    error_reply: str = ""
    # A template, in place of the space's.
    denied_reply: str = ""
    wording: Wording | None = None
    # With an `answer_schema`, the reply as an object whose strings are templates. By default, the result.
    answer: dict[str, JsonValue] | str | None = None
    # The same for a `ToolError`. Without it, the turn fails.
    error_answer: dict[str, JsonValue] | str | None = None
    # The same for a refused call. Without it, the turn fails.
    denied_answer: dict[str, JsonValue] | str | None = None
    # A Jinja expression on `context`. The action is available only while it is true.
    when: str = ""
    # A name under `groups`.
    group: str = ""
    # In place of the space's. Raise it for an action that changes something.
    threshold: Probability | None = None

    _tool: Tool | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_the_tool(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        handler = given.get("handler") if isinstance(given, dict) else None
        if not isinstance(handler, Tool):
            if callable(handler):
                raise ValueError("its handler is a plain function; put @tool on it")
            return validate(given)
        action = validate(given | {"handler": handler.name})
        action._tool = handler
        return action

    @property
    def tool(self) -> Tool | None:
        """The handler, if it was given as a tool and not by name."""
        return self._tool


class ActionSpace(Section):
    """Makes a decision agent. `decision` may also name one in Python, as `"desk.py:space"`."""

    actions: dict[str, Action] = Field(min_length=1)
    # The action that is taken when no other can be. Required without an `answer_schema`.
    fallback: str = ""
    # An action whose examples are ways to say "don't". It is never taken: `declined_reply` is given.
    decline: str = ""
    # Messages that fit no action.
    off_topic: list[str] = []
    # Descriptions by name, for over 254 actions. The judge chooses a group and then an action.
    groups: dict[str, str] = {}
    # The least probability that an action must have. Lower it when there are dozens.
    threshold: Probability = 0.5
    # The longest wait for the judge, once it has been taught. The reader, which may have to start, gets half.
    budget: Seconds = 20
    # How often one question is asked before the fallback is taken.
    max_asks: int = Field(default=3, gt=0)
    # The IANA zone in which dates such as "tomorrow" are read, unless the context has a `time_zone`.
    time_zone: TimeZone = "UTC"
    # For parameters whose source is `"model"`. By default, the first model.
    parameter_model: str = ""
    # The longest wait for that model.
    parameter_timeout: Seconds = 30
    # Asks whether to go ahead with an action that has no `confirm` template.
    confirm_reply: str = "{{ summary }}. Shall I go ahead?{% if unclear %} Please say yes or no.{% endif %}"
    # Comes before that question if the session has done the same action before.
    repeat_reply: str = "Earlier I did this: {{ summary }}. What follows would be done as well, not instead."
    # Words that confirm an action, besides the English ones. The first also spells a true value.
    yes: list[str] = []
    # Words that turn it down. The first also spells a false value.
    no: list[str] = []
    # After a later yes than this, the question is asked again.
    confirm_expiry: Seconds = 1800
    # When the user says not to do something.
    declined_reply: str = "All right, I won't. What else can I do for you?"
    # When a person, the policy, the guard or a plugin refuses the call.
    denied_reply: str = "That was not approved, so I have not done it."
    # For `requests` that waited behind a question which the user did not answer.
    dropped_reply: str = (
        """I have set aside "{{ requests | join('" and "') }}". Ask again if you still want that."""
    )
    # When the fallback fails too.
    last_reply: str = "Sorry, something went wrong. Please try again later."
    # The share of new sessions that a new version takes.
    rollout: Probability = 1

    @property
    def has_dates(self) -> bool:
        return any(each.type == "date" for one in self.actions.values() for each in one.parameters.values())

    @property
    def models(self) -> dict[str, str]:
        """Those that it asks, by the key that names each."""
        models = {}
        for name, action in self.actions.items():
            if action.wording:
                models[f"actions.{name}.wording.model"] = action.wording.model
            if any(parameter.source == "model" for parameter in action.parameters.values()):
                models["parameter_model"] = self.parameter_model
        return models
