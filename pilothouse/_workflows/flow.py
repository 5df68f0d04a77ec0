"""`Flow`: all that a workflow's function may await. Each await becomes one call in the session's log."""

import dataclasses
import datetime
import functools
import json
import math
import random
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Protocol, TypeVar, overload

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter

from pilothouse._common import system_one
from pilothouse._common.limits import KIB, MAX_INPUT_BYTES
from pilothouse._common.redaction import redact_keys
from pilothouse._common.text import compact_json, storable
from pilothouse._log.awaits import DECIDE, SLEEP, WAIT_FOR_INPUT
from pilothouse._log.events import detached
from pilothouse._workflows.results import answer_of, text_of, value_of
from pilothouse.config import Agent, Config
from pilothouse.config._agents import DELEGATE
from pilothouse.config._declarations import declaration_of, schema_of_type
from pilothouse.errors import Refused
from pilothouse.plugin import StepContext
from pilothouse.tools import Tool
from pilothouse.tools._json import NotSerializable, to_json_data
from pilothouse.v1 import events_pb2 as ev

T = TypeVar("T")
_Awaited = Coroutine[Any, Any, T]
_Duration = float | datetime.timedelta

MAX_SECONDS = 100 * 365 * 86_400
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)


class Driver(Protocol):
    """The runner's side of a flow."""

    @property
    def now_ms(self) -> int: ...

    def call(self, name: str, arguments: bytes, read: Callable[[ev.ToolResult], T]) -> _Awaited[T]: ...


class Flow:
    """A workflow's first argument. Its awaits raise CallFailed if they have no value to give."""

    def __init__(self, driver: Driver, config: Config, step: StepContext, request: ev.Input) -> None:
        self._driver = driver
        self._agents = config.agents
        self._own = config.agents[step.agent]
        self.session_id = step.session_id
        self.turn_id = step.turn_id
        self.tenant = step.tenant
        # As the application gave them when it created the session.
        self.user = step.user
        self.metadata = step.metadata
        # The facts that came with the turn's request.
        self.context: Mapping[str, Any] = json.loads(request.context or b"{}")
        # The timer or the schedule that sent the request, if one did.
        self.trigger = detached(request.trigger) if request.HasField("trigger") else None
        # It gives the same values each time that the function runs for this turn. They are no secrets.
        self.random = random.Random(step.turn_id)

    @overload
    def ask(self, agent: object, request: object, *, output_type: type[T]) -> _Awaited[T]: ...
    @overload
    def ask(self, agent: object, request: object, *, output_type: object = None) -> _Awaited[Any]: ...
    def ask(self, agent: object, request: object, *, output_type: object = None) -> _Awaited[Any]:
        """Runs another agent, given as itself or by its name, in a child session, and gives its answer.

        `request` is text, or a JSON object such as a dict or a model. The answer is an `output_type`, or
        else of the agent's own output type, or else text.
        """
        name = self._name_of(agent)
        arguments: dict[str, object] = {"agent": name}
        if isinstance(request, str):
            arguments["task"] = request
        elif isinstance(data := _plain("the request", request), dict):
            arguments["request"] = data
        else:
            raise TypeError(
                f"the request is of the type {type(request).__name__}; give text, a dict or a model"
            )
        if output_type is str:
            return self._call(DELEGATE, arguments, lambda result: _text_answer(name, result))
        adapter = self._agents[name].code.output_type
        if output_type is not None:
            adapter, arguments["answer_schema"] = _output_type(output_type)
        return self._call(DELEGATE, arguments, lambda result: answer_of(name, result, adapter))

    @overload
    def call(self, tool: Callable[..., Awaitable[T]], /, *args: object, **kwargs: object) -> _Awaited[T]: ...
    @overload
    def call(self, tool: Callable[..., T], /, *args: object, **kwargs: object) -> _Awaited[T]: ...
    @overload
    def call(self, tool: Tool | str, /, *args: object, **kwargs: object) -> _Awaited[Any]: ...
    def call(self, tool: object, /, *args: object, **kwargs: object) -> _Awaited[Any]:
        """Calls one of the workflow's tools, given as itself or by its name, and gives what it returned."""
        name = tool if isinstance(tool, str) else getattr(tool, "name", getattr(tool, "__name__", None))
        if not isinstance(name, str) or isinstance(tool, Agent) or name in (SLEEP, WAIT_FOR_INPUT, DECIDE):
            raise TypeError(f"{tool!r:.80} is not a tool; give one of the workflow's tools, or use flow.ask")
        known = (
            tool
            if isinstance(tool, Tool)
            else next((t for t in self._own.code.tools if t.name == name), None)
        )
        names = list(known.parameters.get("properties", ())) if known else []
        if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
            raise TypeError(f"the arguments do not fit {name}; give each one once, by its name")
        function = getattr(known, "function", None)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        return self._call(name, arguments, lambda result: value_of(name, result, function))

    def decide(self, state: object, questions: Mapping[str, Any]) -> _Awaited[dict[str, Any]]:
        """Asks the judge, as `Client.decide` does."""
        arguments = _plain("the judgement", {"state": state, "questions": questions})
        try:
            system_one.to_request(arguments["state"], arguments["questions"])
        except Refused as refused:
            raise ValueError(str(refused)) from None
        return self._call(DECIDE, arguments, lambda result: json.loads(text_of(DECIDE, result)))

    def wait_for_input(
        self, prompt: str, *, timeout: _Duration | None = None, for_user: bool = False
    ) -> _Awaited[str]:
        """Suspends the turn until somebody responds, and gives their text. Raises TimeoutError.

        With `for_user`, the session's end user may read the question and answer it too.
        """
        if not (isinstance(prompt, str) and prompt.strip()):
            raise ValueError(f"the prompt is {prompt!r:.80}; give the question as text")
        arguments: dict[str, object] = {"prompt": prompt}
        if timeout is not None:
            arguments["timeout"] = max(0.001, seconds_of(timeout))
        if for_user:
            arguments["for_user"] = True
        return self._call(WAIT_FOR_INPUT, arguments, functools.partial(text_of, WAIT_FOR_INPUT))

    def sleep(self, seconds: _Duration) -> _Awaited[None]:
        """Waits at least this long, also through restarts."""

        def read(result: ev.ToolResult) -> None:
            text_of(SLEEP, result)

        return self._call(SLEEP, {"seconds": seconds_of(seconds)}, read)

    def now(self) -> datetime.datetime:
        """When the latest await ended, or else the turn began, by the log and in UTC."""
        return _EPOCH + datetime.timedelta(milliseconds=self._driver.now_ms)

    def uuid(self) -> uuid.UUID:
        """A new id, drawn from `random`."""
        return uuid.UUID(int=self.random.getrandbits(128), version=4)

    def _call(self, name: str, arguments: object, read: Callable[[ev.ToolResult], T]) -> _Awaited[T]:
        try:
            text = json.dumps(
                _plain("arguments", arguments), ensure_ascii=False, allow_nan=False, separators=(",", ":")
            )
        except ValueError as error:
            raise ValueError(f"the arguments of {name} are not JSON: {error}") from None
        encoded = storable(text).encode()
        if len(encoded) > MAX_INPUT_BYTES:
            raise ValueError(
                f"the arguments of {name} have {len(encoded)} bytes; "
                f"keep them within {MAX_INPUT_BYTES // KIB} KiB"
            )
        if redact_keys(text) != text:
            raise ValueError(
                f"the arguments of {name} hold a secret, and would be logged; let the tool read it"
            )
        return self._driver.call(name, encoded, read)

    def _name_of(self, agent: object) -> str:
        askable = self._own.subagents
        if isinstance(agent, str):
            if agent in askable:
                return agent
            fix = (
                "add it to its subagents"
                if agent in self._agents
                else "add it to the config or to agents=[...]"
            )
            raise ValueError(
                f"the workflow cannot ask {agent!r}; {fix}, or ask one of: {', '.join(askable) or 'none'}"
            )
        wanted = declaration_of(agent) if isinstance(agent, Agent) else agent
        for name in askable:
            if any(each is wanted for each in self._agents[name].code.sources):
                return name
        raise ValueError(
            f"the workflow cannot ask {agent!r:.80}, which the config lacks; "
            "list it in @workflow(subagents=[...])"
        )


def seconds_of(duration: object) -> float:
    """To the millisecond, and 0 for a time that has passed."""
    seconds = duration.total_seconds() if isinstance(duration, datetime.timedelta) else duration
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, int | float)
        or not -math.inf < seconds <= MAX_SECONDS
    ):
        raise ValueError(f"{duration!r:.80} is not a duration; give seconds or a timedelta, up to 100 years")
    rounded = round(max(0, seconds), 3)
    return int(rounded) if rounded == int(rounded) else rounded


def sleep_arguments(seconds: float) -> bytes:
    return compact_json({"seconds": seconds_of(seconds)}).encode()


def _plain(what: str, value: object) -> Any:
    try:
        data = to_json_data(value)
    except NotSerializable as error:
        raise TypeError(f"{what}{error.place} {error.problem}") from None
    _make_repeatable(what, value, data)
    return data


def _make_repeatable(place: str, value: Any, data: object, *, in_model: bool = False) -> None:
    """Sorts the sets in a value's JSON `data`, and refuses a part that would arrive as something else."""
    if isinstance(value, Secret | SecretStr | SecretBytes) and data == str(value) != "":
        raise TypeError(f"{place} is a secret, which would arrive as asterisks; let the tool read it")
    if isinstance(value, bytes | bytearray | memoryview) and not in_model:
        raise TypeError(f"{place} is bytes, which JSON lacks; give text, such as their base64")
    if isinstance(value, BaseModel):
        value, in_model = value.model_dump(by_alias=True, warnings=False), True
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        in_model = in_model or hasattr(value, "__pydantic_serializer__")
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(data, dict) and isinstance(value, Mapping) and len(data) == len(value):
        for (key, part), item in zip(data.items(), value.values(), strict=True):
            _make_repeatable(f"{place}[{key!r}]", item, part, in_model=in_model)
    elif isinstance(data, list) and isinstance(value, set | frozenset):
        # Their order differs in each process.
        data.sort(key=json.dumps)
    elif isinstance(data, list) and isinstance(value, list | tuple):
        for index, (part, item) in enumerate(zip(data, value, strict=False)):
            _make_repeatable(f"{place}[{index}]", item, part, in_model=in_model)


def _text_answer(agent: str, result: ev.ToolResult) -> Any:
    return text_of(agent, result) if result.structured else answer_of(agent, result, None)


def _output_type(given: Any) -> tuple[TypeAdapter[Any], object]:
    if isinstance(given, Mapping):
        raise TypeError("output_type takes a type, and not a JSON Schema")
    try:
        return _cached_output_type(given)
    except TypeError:
        # It cannot be hashed.
        return schema_of_type("output_type", given)


@functools.lru_cache(maxsize=256)
def _cached_output_type(given: Any) -> tuple[TypeAdapter[Any], object]:
    return schema_of_type("output_type", given)
