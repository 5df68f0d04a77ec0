"""The parts of an agent that are Python objects, and so have no key in the config."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic import TypeAdapter

from pilothouse.config._hosted import Adapter
from pilothouse.config._models import ModelConfig
from pilothouse.tools import Tool

_CONTEXT_NAMES = ("context", "ctx")
_CONTEXT_TYPE = re.compile(r"\b(Step|Tool|Run|Session)Context\b")
_ANSWER_NAMES = ("answer", "output", "result", "text")


class ModelProvider(Protocol):
    """The type of a `pilothouse.Provider` here, since its module imports this package."""

    config: ModelConfig


@dataclass(frozen=True)
class Callback:
    """A user's function, sync or async, which may leave the context out or take it in any place."""

    function: Callable[..., Any]
    # Where the context goes among the arguments, or its keyword. None if the function does not take it.
    context_at: int | str | None

    @classmethod
    def of(cls, function: object, values: int, usage: str) -> "Callback":
        """`values` counts its arguments besides the context. Raises ValueError, which ends in `usage`."""
        if not callable(function) or inspect.isclass(function):
            raise ValueError(f"is {function!r:.80}, not a function; {usage}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ValueError(f"is a generator; {usage}")
        try:
            signature = inspect.signature(function)
        except ValueError:
            # Some built-in functions do not tell theirs.
            return cls(function, None)
        parameters = list(signature.parameters.values())
        is_answer_first = parameters and parameters[0].name in _ANSWER_NAMES
        places: list[int | str | None] = [None, values if is_answer_first else 0]
        for index, parameter in enumerate(parameters):
            if parameter.name in _CONTEXT_NAMES or _CONTEXT_TYPE.search(str(parameter.annotation)):
                places = [parameter.name if parameter.kind is parameter.KEYWORD_ONLY else index]
                break
        for place in places:
            arguments, keywords = cls(function, place).arguments(None, [None] * values)
            try:
                signature.bind(*arguments, **keywords)
            except TypeError:
                continue
            return cls(function, place)
        raise ValueError(f"takes ({', '.join(each.name for each in parameters)}); {usage}")

    def arguments(self, context: object, values: Sequence[object]) -> tuple[list[object], dict[str, object]]:
        match self.context_at:
            case int(index) if index <= len(values):
                return [*values[:index], context, *values[index:]], {}
            case int(index):
                return list(values), {list(inspect.signature(self.function).parameters)[index]: context}
            case str(keyword):
                return list(values), {keyword: context}
        return list(values), {}


@dataclass(frozen=True)
class WorkflowCode:
    function: Callable[..., Awaitable[object]]
    takes_input: bool = True
    input_type: TypeAdapter[Any] | None = None
    # Its input is annotated as `str`, so it gets even a typed request as text.
    wants_text: bool = False


@dataclass(frozen=True)
class AgentCode:
    # Those that no other agent sees, unless it lists them too.
    tools: Sequence[Tool] = ()
    # Those that the config leaves to a worker. Only `pilothouse check` reads them.
    remote_tools: Sequence[Tool] = ()
    instructions: Callback | None = None
    output_type: TypeAdapter[Any] | None = None
    validate: Callback | None = None
    # Instances of `pilothouse.Plugin`.
    plugins: Sequence[Any] = ()
    # Serves the agent's `model`.
    provider: ModelProvider | None = None
    # An agent of another framework, the config's name for each of its models, and its dependencies' maker.
    hosted: Adapter | None = None
    own_models: Mapping[str, str] = field(default_factory=dict)
    deps: Callback | None = None
    workflow: WorkflowCode | None = None
    # The objects that stand for it in `flow.ask`.
    sources: tuple[object, ...] = ()
    # The keys that the config sets beside it.
    table: Mapping[str, Any] = field(default_factory=dict)

    @property
    def checks_answers(self) -> bool:
        if self.hosted:
            return self.hosted.checks_answers or self.hosted.answer_schema is not None
        return self.output_type is not None or self.validate is not None

    @property
    def tool_names(self) -> list[str]:
        """Of `tools`, and of those that a hosted agent's framework runs."""
        hosted = self.hosted.tools if self.hosted else ()
        return [*(tool.name for tool in self.tools), *(tool.schema.name for tool in hosted)]
