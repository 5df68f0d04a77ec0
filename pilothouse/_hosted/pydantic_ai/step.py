"""Takes one step: runs the framework up to its model's reply, and through any output in that reply."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from pydantic import JsonValue
from pydantic_ai import CallToolsNode, ModelRequestNode, UserPromptNode
from pydantic_ai.messages import (
    CapabilityLoadDeltaPart,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_core import to_json

from pilothouse._hosted.base import Ask, Reply, Session, TurnFailed
from pilothouse._hosted.pydantic_ai import inspection, summaries, text_output
from pilothouse._hosted.pydantic_ai.asking import Asker
from pilothouse._hosted.pydantic_ai.calls import ANSWER, NEEDS_APPROVAL, refusal_of
from pilothouse._hosted.pydantic_ai.messages import (
    TEXT_OUTPUT,
    Data,
    add_data,
    completion_of,
    data_of,
    dump_parts,
    has_object_arguments,
    load_parts,
    request_data,
    result_of,
    text_for_model,
    text_of,
)
from pilothouse._hosted.pydantic_ai.models import Models
from pilothouse._hosted.pydantic_ai.run import (
    ENQUEUED,
    FIRST_TOOLS,
    LOADS,
    OFFERED_TOOLS,
    RETRY_WINS,
    SKIPPED_TOOL,
    SYSTEM_PROMPTS,
    TURN,
    Run,
    Runs,
    answer_text,
    last_parts,
    with_prompts,
)
from pilothouse.model import AssistantReply, ToolReply, UserText
from pilothouse.v1 import events_pb2 as ev

_STEERED = "Output not used as the final result - new messages arrived for you."
_HAS_RUN = (
    "The function has run, and returned {}. That is not the final result - new messages arrived for you."
)
# In the text of a result that passed the limit, and in an excerpt of one.
_CUT = "\n[... cut"

# Each call of a reply, with the notes in its result.
Notes = Sequence[tuple[ev.ToolCall, Data]]


class Step:
    _run: Run

    def __init__(
        self, runs: Runs, models: Models, session: Session, ask: Ask, answer_schema: Data | None
    ) -> None:
        self._runs, self._session, self._answer_schema = runs, session, answer_schema
        self._notes = _last_notes(session)
        self._took_text = _took_text(session)
        self._asker = Asker(models, session, ask)
        # The request that the step makes or completes, without the system prompts.
        self._parts: list[ModelRequestPart] = []
        self._response: ModelResponse | None = None
        # The results of calls that the log will not list.
        self._closing: list[ModelRequestPart] = []

    async def take(self) -> Reply:
        if reply := text_output.call_if_due(self._session) or await self._settled_by_calls():
            return reply
        self._asker.loads = self._take_loads()
        async with self._runs.open(self._session, self._asker) as run:
            self._run = run
            reply = await self._advance()
            self._keep_state()
        # Only now have the `after_run` hooks had their say.
        if reply is None:
            assert run.framework.result is not None
            is_typed = self._answer_schema is not None
            reply = self._reply([], answer_text(run.framework.result.output, is_typed=is_typed))
            if self._closing:
                add_data(reply.message, closing=dump_parts(self._closing))
        if data := request_data(self._parts, run.history.parts):
            add_data(reply.message, **data)
        summaries.keep(self._asker.rewrites, reply.message, self._session.state)
        return reply

    # What the last step's calls left to do

    def _is_steered(self) -> bool:
        return isinstance(self._session.messages[-1], UserText)

    async def _settled_by_calls(self) -> Reply | None:
        notes, message, last = self._notes, ev.AssistantMessage(), self._session.messages[-1]
        is_not_lent = isinstance(last, ToolReply) and last.result.status == ev.RESULT_STATUS_NOT_VISIBLE
        if self._took_text and is_not_lent:
            cause = "its output function is not among the tools that its caller lends"
            raise TurnFailed(ev.FAILURE_KIND_CONFIG, f'{cause}; give the caller lends = ["*"]')
        if waiting := [(call, data[NEEDS_APPROVAL]) for call, data in notes if NEEDS_APPROVAL in data]:
            calls = [ev.ToolCall(name=call.name, arguments=call.arguments) for call, _ in waiting]
            ids, reasons = [call.provider_id for call, _ in waiting], [reason for _, reason in waiting]
            add_data(message, repeats=ids, reasons=reasons)
            return Reply(message, calls)
        answered = next(((call, data) for call, data in notes if ANSWER in data), None)
        if answered is None or self._is_steered() or _has_retry(notes):
            return None
        call, data = answered
        message.text = data[ANSWER]
        if "text" not in data:
            await self._check_given_answer(call.name, message.text)
        add_data(message, repeats=[], **({TEXT_OUTPUT: True} if self._took_text else {}))
        return Reply(message)

    async def _check_given_answer(self, name: str, answer: str) -> None:
        """To ask the model for another would run the output function again."""
        # Imported late, so that other runs never load the validator.
        from pilothouse._common.schemas.checking import schema_of

        problem = "it is too long" if _CUT in answer else None
        if self._answer_schema is not None and not problem:
            problem = await schema_of(self._answer_schema).misfit(answer.encode(), "")
        if problem:
            cause = f"{name} has run, but its result cannot be the answer ({problem})"
            raise TurnFailed(ev.FAILURE_KIND_INVALID_ANSWER, f"{cause}; cancel the turn")

    def _take_loads(self) -> list[CapabilityLoadDeltaPart]:
        """As in the framework, an unload outlasts the turn, and a load that no request had does not."""
        state = self._session.state
        kept = [part for key in [*state] if key.startswith(LOADS) for part in load_parts(state.pop(key))]
        has_begun = state.get(TURN) == self._session.turn_id
        return [
            each
            for each in kept
            if isinstance(each, CapabilityLoadDeltaPart) and (has_begun or each.unloaded)
        ]

    # The run

    async def _advance(self) -> Reply | None:
        """None if the run has ended with an output."""
        run, framework = self._run, self._run.framework
        self._parts = [copy.copy(part) for part in run.history.parts]
        if framework.result is not None:
            return None
        has_begun = self._session.state.get(TURN) == self._session.turn_id
        prompts = run.system_prompts() if has_begun else await self._begin_turn()
        if framework.result is not None:
            return None
        request = run.restore(prompts, self._parts)
        if self._notes:
            if await self._settle_outputs():
                return None
            request = run.restore(prompts, self._parts)
        self._enqueue_again()
        self._asker.offered_tools = framework.ctx.deps.offered_tool_names
        logged = [*run.history.messages, ModelRequest(run.history.parts)]
        self._asker.logged, self._asker.calls = with_prompts(logged, prompts), run.history.calls
        node = await framework.next(ModelRequestNode(request))
        if self._asker.parts:
            self._parts = [part for part in self._asker.parts if part not in prompts]
            # The answer to an output tool ended the last turn's request.
            del self._parts[: len(last_parts(run.history.messages))]
        if isinstance(node, CallToolsNode):
            self._response = node.model_response
            return await self._handle(node)
        last = framework.all_messages()[-1]
        self._response = last if isinstance(last, ModelResponse) else ModelResponse([])
        return self._correction(node.request.parts) if isinstance(node, ModelRequestNode) else None

    async def _begin_turn(self) -> list[ModelRequestPart]:
        """Returns the system prompts, which the framework makes or renews."""
        run, state = self._run, self._session.state
        start = run.framework.next_node
        assert isinstance(start, UserPromptNode)
        prompts, history = run.system_prompts(), run.framework.ctx.state.message_history
        is_renewal = TURN in state and bool(run.earlier_turns)
        history[:] = with_prompts(run.earlier_turns, prompts) if is_renewal else []
        if history and isinstance(history[-1], ModelResponse) and history[-1].tool_calls:
            # The last turn ended before a request carried their results, so this turn's first has them.
            first = run.this_turn[0].parts if run.this_turn else run.history.parts
            history.append(ModelRequest([part for part in first if isinstance(part, ToolReturnPart)]))
        for key in [key for key in state if key.startswith(ENQUEUED)]:
            del state[key]
        node = await run.framework.next(start)
        if not isinstance(node, ModelRequestNode):
            return prompts
        parts = list(node.request.parts)
        if is_renewal:
            prompts = cast(Any, run.framework.all_messages()[0].parts[: len(prompts)])
        else:
            prompts = [part for part in parts if isinstance(part, SystemPromptPart)]
            parts = [part for part in parts if not isinstance(part, SystemPromptPart)]
        if given := prompts[len(start.system_prompts) :]:
            state[SYSTEM_PROMPTS] = [
                {k: v for k, v in p.items() if k != "timestamp"} for p in dump_parts(given)
            ]
        else:
            state.pop(SYSTEM_PROMPTS, None)
        # A hook may have changed the prompt, and a system prompt may be stated again before it.
        for at, asked in enumerate(self._parts):
            if isinstance(asked, UserPromptPart) and asked.content == run.context.prompt:
                same = (getattr(part, "content", None) == asked.content for part in parts)
                self._parts[at : at + 1] = [
                    asked if is_same else p for p, is_same in zip(parts, same, strict=True)
                ]
                break
        return prompts

    def _enqueue_again(self) -> None:
        state = self._session.state
        for key in [key for key in state if key.startswith(ENQUEUED)]:
            for kept in cast(list[Data], state.pop(key)):
                parts: Any = load_parts(kept["parts"])
                self._run.framework.enqueue(*parts, priority=kept["priority"], placement=kept["placement"])

    def _keep_state(self) -> None:
        state, deps = self._session.state, self._run.framework.ctx.deps
        state[TURN] = self._session.turn_id
        state[OFFERED_TOOLS] = cast(JsonValue, sorted(deps.offered_tool_names))
        if deps.established_tool_names is not None:
            state[FIRST_TOOLS] = cast(JsonValue, sorted(deps.established_tool_names))
        self._run.keep_enqueued("step")

    async def _process(
        self, response: ModelResponse, calls: Sequence[ToolCallPart]
    ) -> list[ModelRequestPart]:
        """Lets the framework take its output from the response, with only these of the calls."""
        others = [call for call in response.tool_calls if call not in calls]
        if others and not calls:
            return await self._run.handle(response.parts, {call.tool_call_id: "skip" for call in others})
        return await self._run.handle([part for part in response.parts if part not in others])

    async def _settle_outputs(self) -> bool:
        """An output that came beside other calls has waited for them. Returns whether it is final."""
        if self._took_text:
            answers = (data[ANSWER] for _, data in self._notes if ANSWER in data)
            self._parts[:0] = [UserPromptPart(_HAS_RUN.format(answer)) for answer in answers]
            return False
        returned = {part.tool_call_id: part for part in self._parts if isinstance(part, ToolReturnPart)}
        has_retry = _has_retry(self._notes)
        unused = RETRY_WINS if has_retry else _STEERED
        for call, data in self._notes:
            if ANSWER in data and call.provider_id in returned:
                returned[call.provider_id].content = unused if has_retry else _HAS_RUN.format(data[ANSWER])
        response = self._run.history.last_response
        waiting = [call for call in response.tool_calls if call.tool_call_id not in returned]
        if not waiting:
            return False
        if has_retry or self._is_steered():
            self._parts[:0] = [ToolReturnPart(call.tool_name, unused, call.tool_call_id) for call in waiting]
            return False
        self._parts += await self._process(response, waiting)
        return self._run.framework.result is not None

    async def _handle(self, node: CallToolsNode[Any, Any]) -> Reply | None:
        """Only an output is settled here. The calls of tools go to the log."""
        agent, framework, response = self._run.agent, self._run.framework, node.model_response
        tools = framework.ctx.deps.tool_manager
        kinds = {definition.name: definition.kind for definition in tools.tool_defs}
        # An output function may have effects, so it runs as a tool does.
        settled_here = () if inspection.has_output_functions(agent) else ("output",)
        outputs = [call for call in response.tool_calls if kinds.get(call.tool_name) in settled_here]
        calls = [call for call in response.tool_calls if kinds.get(call.tool_name) not in settled_here]
        is_early = agent.end_strategy == "early"
        if not outputs and (name := text_output.function_for(self._run, response)):
            return self._withheld(name, calls)
        parts: list[ModelRequestPart] = []
        if not calls or (is_early and (outputs or text_of(response))):
            parts = await self._process(response, outputs)
            if framework.result is not None:
                self._closing = [*parts, *_skipped(calls)]
                return None
            if not response.tool_calls:
                return self._correction(parts)
        returned = {part.tool_call_id: part for part in parts if isinstance(part, ToolReturnPart)}
        # The end strategy decides what an answer leaves out, so the calls that it may leave out come last.
        order = {
            "output": -1 if is_early else 0,
            "unapproved": int("output" in map(kinds.get, _names(calls))),
        }
        listed = [call for call in response.tool_calls if call.tool_call_id in returned or call in calls]
        listed.sort(key=lambda call: order.get(kinds.get(call.tool_name, ""), 0))
        reply = self._reply(listed)
        if functions := [at for at, call in enumerate(listed) if kinds.get(call.tool_name) == "output"]:
            add_data(reply.message, outputs=functions)
        results = {}
        for position, (part, call) in enumerate(zip(listed, reply.calls, strict=True)):
            if part.tool_call_id in returned:
                results[position] = result_of(returned[part.tool_call_id])
            elif refusal := await self._refusal(part, call, kinds.get(part.tool_name)):
                results[position] = refusal
        return replace(reply, results=results)

    async def _refusal(self, part: ToolCallPart, call: ev.ToolCall, kind: str | None) -> ev.ToolResult | None:
        """For the calls that Pilothouse would refuse in its own words before the framework saw them."""
        is_unknown = kind is None and self._asker.sent_only_its_tools
        is_unreadable = kind not in (None, "output") and not (has_object_arguments(call) or call.cut_off)
        if not (is_unknown or is_unreadable):
            return None
        validated = await self._run.framework.ctx.deps.tool_manager.validate_tool_call(part)
        if validated.args_valid:
            # A hook has repaired them.
            call.arguments = to_json(validated.validated_args, by_alias=True)
        return refusal_of(validated)

    # The reply

    def _reply(self, listed: Sequence[ToolCallPart], answer: str | None = None) -> Reply:
        if self._response is None and self._notes:
            message = ev.AssistantMessage(text=answer or "")
            add_data(message, repeats=[])
            return Reply(message)
        made = completion_of(self._response or ModelResponse([TextPart(answer or "")]), listed, answer)
        if (asked := self._asker.completion) and not data_of(asked.message):
            # Another model answered, and its provider wants these back.
            made.message.reasoning.extend(asked.message.reasoning)
            attached = {call.provider_id: call.provider_data for call in asked.calls}
            for call in made.calls:
                call.provider_data = attached.get(call.provider_id, b"")
        return Reply(made.message, made.calls)

    def _withheld(self, function: str, calls: Sequence[ToolCallPart]) -> Reply:
        """For a response whose text is no answer until the function has had it."""
        reply = self._reply([], "")
        add_data(reply.message, **{text_output.DUE: function})
        if calls:
            add_data(reply.message, closing=dump_parts(_skipped(calls)))
        return replace(reply, goes_on=True)

    def _correction(self, parts: Sequence[ModelRequestPart]) -> Reply:
        assert self._response is not None
        reply = self._reply([])
        add_data(reply.message, feedback=dump_parts(parts))
        return replace(reply, correction=text_for_model(parts) or "Go on.")


def _names(calls: Sequence[ToolCallPart]) -> list[str]:
    return [call.tool_name for call in calls]


def _skipped(calls: Sequence[ToolCallPart]) -> list[ModelRequestPart]:
    return [ToolReturnPart(c.tool_name, SKIPPED_TOOL, c.tool_call_id, outcome="skipped") for c in calls]


def _took_text(session: Session) -> bool:
    """Whether this turn's last reply called an output function with the model's text."""
    turn = reversed(session.messages[session.turn_start :])
    last = next((message for message in turn if isinstance(message, AssistantReply)), None)
    return last is not None and TEXT_OUTPUT in data_of(last)


def _last_notes(session: Session) -> Notes:
    """For the calls of this turn's last reply."""
    results: dict[str, ev.ToolResult] = {}
    for message in reversed(session.messages[session.turn_start :]):
        if isinstance(message, ToolReply):
            results[message.result.call_id] = message.result
        elif isinstance(message, AssistantReply):
            outputs, notes = data_of(message).get("outputs", ()), []
            for position, call in enumerate(message.calls):
                result = results[call.call_id]
                # A person, a plugin or a record has said what an output function returned.
                is_answer = position in outputs and result.status == ev.RESULT_STATUS_OK
                notes.append((call, data_of(result) or ({ANSWER: result.text} if is_answer else {})))
            return notes
    return []


def _has_retry(notes: Notes) -> bool:
    """Whether a tool that exists asked for one. The framework then sets an output of the same step aside."""
    retries = (data["parts"][0].get("retry") for _, data in notes if "parts" in data)
    return any(retry and retry["cause"] != "unknown_tool" for retry in retries)
