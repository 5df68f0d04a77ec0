"""Sends a request's answers to what a response asked: function outputs, approvals, and a workflow's reply."""

from collections.abc import Sequence
from dataclasses import replace

from pilothouse._http.conversation.messages import Message
from pilothouse._http.openai.errors import ApiError, bad_value, unsupported
from pilothouse._http.openai.responses.ids import request_in
from pilothouse._http.openai.responses.reader import Reader
from pilothouse._http.openai.responses.request import Approval, Params, check_parts
from pilothouse._http.openai.settings import changed_param
from pilothouse._server.request_checks import check_fields
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2 as reasons
from pilothouse.v1 import session_pb2 as api


class Answers:
    def __init__(self, previous: Reader, params: Params) -> None:
        self._thread = previous.thread
        self._output = previous.output
        self._params = params
        self._results = {each.call_id: each for each in params.messages if each.role == "tool"}
        self._approvals = {request_in(each.approval_request_id): each for each in params.approvals}
        self.commands: list[api.RespondRequest] = []
        # The request ids of those that it leaves unanswered, by the ids that the client knows.
        self.missing: dict[str, str] = {}
        for name, action in self._output.asked.items():
            if action.kind == "result" and (result := self._results.get(name)):
                check_parts([result])
                self.commands.append(api.RespondRequest(request_id=action.request_id, result=result.text))
            elif action.kind == "approval" and (approval := self._approvals.pop(action.request_id, None)):
                self.commands.append(_decision(action.request_id, approval))
            elif action.kind != "question":
                self.missing[name] = action.request_id
        for command in self.commands:
            check_fields(command)
        if self.commands and self.missing:
            raise self.incomplete()

    def incomplete(self) -> ApiError:
        way_out = "send a function_call_output or an mcp_approval_response for each"
        return bad_value("input", f"it has no answer to {', '.join(self.missing)}", way_out)

    async def send(self) -> None:
        for command in self.commands:
            await self._respond(command)

    async def send_reply(self, said: Sequence[Message], key: str) -> bool:
        """False if no question waits for it."""
        question = next((each for each in self._output.asked.values() if each.kind == "question"), None)
        if not question:
            return False
        reply = Message(said[-1].id, "tool", [part for each in said for part in each.parts])
        check_parts([reply])
        return await self._respond(
            api.RespondRequest(request_id=question.request_id, result=reply.text, idempotency_key=key)
        )

    async def send_to_parked(self) -> list[int]:
        """A parked call may be answered in any later request. Returns the seqs of the turns that follow."""
        if not self._approvals:
            return []
        listed = await self._thread.call(api.ListPendingRequest(session_id=self._thread.session_id))
        for action in listed.actions:
            if approval := self._approvals.get(action.request_id):
                await self._respond(_decision(action.request_id, approval))
        return [
            event.seq
            async for event in self._thread.events(self._output.end_seq)
            if event.turn_id and event.inbox_spliced.accepted.approval.request_id in self._approvals
        ]

    @property
    def changed(self) -> str:
        """The parameter, if any, that the waiting turn cannot take. It keeps those that it began with."""
        tools, request = self._params.tools, self._output.request
        if tools is not None and {each.name for each in tools} != {
            each.name for each in request.client_tools
        }:
            return "tools"
        if any(each.forced for each in tools or ()):
            return "tool_choice"
        if changed := changed_param(self._params.settings, request.model_settings):
            return changed
        return "text.format" if self._params.answer_schema not in (b"", request.answer_schema) else ""

    async def as_messages(self, *, from_user: bool) -> list[Message]:
        """For a new turn that replaces the waiting one, and is told the results in a note."""
        waiting = {each.request_id for each in (await self._thread.status()).actions}
        results = {each.request_id for each in self.commands if each.HasField("result")}
        if not results <= waiting:
            raise answered_otherwise()
        if from_user or waiting != results or len(results) < len(self.commands):
            why = "it cannot change while this turn waits for its calls"
            raise unsupported(self.changed, why, "send the same as before")
        return [
            replace(result, parts=[f"{action.call.name} did run, and returned: {result.text}"])
            for name, action in self._output.asked.items()
            if (result := self._results.get(name))
        ]

    async def _respond(self, answer: api.RespondRequest) -> bool:
        """False if it waits no longer, as when someone else has answered it. The log then says what came."""
        answer.session_id = self._thread.session_id
        answer.idempotency_key = answer.idempotency_key or f"responses:{answer.request_id}"
        try:
            await self._thread.call(answer)
        except Refused as refused:
            if refused.reason == reasons.REFUSAL_REASON_KEY_CONFLICT:
                raise answered_otherwise() from None
            if refused.reason != reasons.REFUSAL_REASON_UNKNOWN_REQUEST:
                raise
            return False
        return True


def _decision(request_id: str, approval: Approval) -> api.RespondRequest:
    return api.RespondRequest(request_id=request_id, approved=approval.approve, reason=approval.reason or "")


def answered_otherwise() -> ApiError:
    message = "that response has had other answers, and a conversation cannot branch inside a step"
    return ApiError(409, message, "go on from the response before it", code="already_answered", param="input")
