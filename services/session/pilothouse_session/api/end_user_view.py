"""What an end user may read: the conversation, and not how the application makes it happen.

It works from a list of what to keep, so a new event or field is hidden until it is added here. Each event and
entry is judged alone, so that a stream can start anywhere, and still fold to what a snapshot shows.
"""

from collections.abc import Callable, Container
from typing import Any

from google.protobuf.message import Message

from pilothouse._log.awaits import WAIT_FOR_INPUT, is_for_user
from pilothouse._log.timers import SET_FOLLOW_UP
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

_SHOWN_FIELDS: dict[type[Message], str] = {
    api.CreateSessionResponse: "session_id",
    api.GetSessionResponse: "session",
    api.ListSessionsResponse: "sessions next_page_token",
    api.ListAgentsResponse: "agents",
    api.RunResponse: "turn done",
    api.SubmitResponse: "turn_id run_id status input_seq held_turn_id held_turn_status timer_id due_time",
    api.SteerResponse: "input_seq",
    api.ResumeResponse: "run_id",
    api.RespondResponse: "turn_id status",
    api.ListInputsResponse: "inputs next_page_token",
    api.EditInputResponse: "input_seq",
    api.ListTimersResponse: "timers next_page_token",
    api.Timer: "timer_id session_id turn_id due_time set_time text by_agent from_user agent user",
    api.GetTurnResponse: "turn",
    api.AwaitResponse: "turn done",
    api.ListPendingResponse: "actions",
    api.GetTranscriptResponse: "entries watermark next_page_token",
    api.GetSnapshotResponse: "session watermark entries actions next_page_token",
    api.GetTurnEventsResponse: "events watermark next_page_token number previous_turn_id next_turn_id",
    api.FindInputsResponse: "inputs next_page_token",
    api.ReadEventsResponse: "events last_seq",
    api.WatchResponse: "events",
    api.AgentSummary: "name decides is_workflow answer_schema request_options",
    api.Session: """session_id name agent user phase create_time update_time last_seq title preview turn_id
        turn_status queued_turn_ids pending_actions wait wake_time timers next_timer_time match""",
    api.TextMatch: "seq text",
    api.Turn: """turn_id session_id status run_id steps failure source answer answer_seq answer_part_seqs
        answer_cut input_seq held_turn_id wait priority due_time trigger""",
    api.PendingAction: """request_id kind session_id turn_id call_id tool arguments expire_time background
        for_user summary""",
    api.QueuedInput: "input_seq turn_id input",
    api.Entry: "seq turn_id time input answer call hold end timer_set timer_end",
    api.InputEntry: "input state",
    api.AnswerEntry: "text state cut",
    api.CallEntry: "call dispatched approval result start_time wait",
    ev.Event: """session_id seq time turn_id run_id step ignorable inbox_spliced turn_start turn_hold
        turn_resume turn_end run_start run_end step_start step_end user_message assistant_chunk
        assistant_message llm_retry tool_call tool_dispatch tool_result tool_lost approval_asked
        approval_decided compaction_end session_restored timer_set timer_end""",
    ev.InboxSpliced: "accepted discarded_seqs released_seqs replaced_seq",
    ev.Input: """kind text request images client_tools message_id client_data from_user manual plugin
        goal_round compacts trigger answer_schema model_settings""",
    ev.ModelSettings: "max_tokens",
    ev.Trigger: "timer_id schedule due_time set_time by_agent",
    ev.TimerSet: "input turn_id",
    ev.TimerEnd: "timer_id turn_id due_time fired",
    ev.Attachment: "media_type data uri name",
    ev.ToolSchema: "name forced",
    ev.TurnStart: "agent",
    ev.TurnHold: "status failure source",
    ev.TurnEnd: "status source answer_cut",
    ev.RunEnd: "outcome wait",
    ev.ModelWait: "failure start_time retry_time deadline tools undeclared busy",
    ev.Failure: "kind",
    ev.StepEnd: "partial",
    ev.UserMessage: "input_seq",
    ev.AssistantChunk: "text",
    ev.AssistantMessage: "text is_part cut rejection",
    ev.ToolCall: "call_id name arguments parked_call_id await_number",
    ev.ToolDispatch: "call_id request_id client_tool read_only wait",
    ev.Wait: "for_input for_user duration_ms expire_time",
    ev.ToolResult: "call_id status text attachments structured unexpected",
    ev.ToolLost: "call_id",
    ev.ApprovalAsked: "request_id call_id expire_time background",
    ev.ApprovalDecided: "request_id call_id outcome arguments",
    # It settles an input, which a transcript must know.
    ev.CompactionEnd: "input_seq",
    ev.SessionRestored: "last_seq",
}
SHOWN = {kind: frozenset(names.split()) for kind, names in _SHOWN_FIELDS.items()}
_NONE = frozenset[str]()
_OF_THE_SENDER = ("client_data", "answer_schema", "model_settings")
_SAID = (ev.INPUT_KIND_REQUEST, ev.INPUT_KIND_STEER)


class EndUserView:
    def __init__(self, calling_tools: Container[str], session_id: str, name_suffix: str) -> None:
        """`calling_tools` are those that hand a task to another agent."""
        self._calling_tools = calling_tools
        self._session_id = session_id
        self._name_suffix = name_suffix

    def restrict(self, response: Message) -> None:
        """Changes it in place."""
        # A later version may have written them.
        response.DiscardUnknownFields()
        self._prune(response)

    def _prune(self, message: Message) -> None:
        kind = type(message)
        shown = SHOWN.get(kind, _NONE)
        if kind is not ev.Event and kind is not ev.AssistantChunk:
            shown = shown.difference(self._hidden_here(message))
        for field, value in message.ListFields():
            if field.name not in shown:
                message.ClearField(field.name)
            elif field.message_type and not field.name.endswith(("time", "deadline")):
                for part in value if field.is_repeated else (value,):
                    self._prune(part)
        if isinstance(message, ev.Event):
            # A hidden event keeps its seq, so that a reader can tell that it has missed nothing.
            if not message.WhichOneof("body"):
                message.ignorable = True
        elif isinstance(message, api.Session):
            message.name = message.name.removesuffix(self._name_suffix)
        elif isinstance(message, api.GetSnapshotResponse | api.GetTranscriptResponse):
            keep_only(message.entries, lambda entry: bool(entry.WhichOneof("item")))

    def _hidden_here(self, message: Message) -> tuple[str, ...]:
        """The fields that are shown only in some messages of their kind."""
        match message:
            case ev.Input() if (
                message.kind not in _SAID or message.plugin or message.goal_round or message.compacts
            ):
                return "text", "request", "images", *_OF_THE_SENDER
            # A timer's text is for the agent, unless the user wrote it.
            case ev.Input() if message.HasField("trigger") and not message.from_user:
                return "text", "request", "images", *_OF_THE_SENDER
            case ev.Input() if not message.from_user:
                return _OF_THE_SENDER
            case api.Timer() if not message.from_user:
                return ("text",)
            # The other texts are for the model, and may quote a policy, an approver or an exception.
            case ev.ToolResult() if (
                message.status != ev.RESULT_STATUS_OK or message.unexpected or message.internal
            ):
                return "text", "attachments", "structured"
            case ev.AssistantMessage() if message.rejection:
                # A transcript leaves it out by this field.
                message.rejection = "rejected"
                return ("text",)
            case ev.ToolCall() if message.name in self._calling_tools or message.internal:
                return ("arguments",)
            case ev.ToolCall() if message.name == SET_FOLLOW_UP:
                return ("arguments",)
            # A workflow's calls are the application's own code at work.
            case ev.ToolCall() if message.await_number and not is_for_user(message):
                return ("arguments",)
            case ev.ApprovalDecided() if message.internal:
                return ("arguments",)
            case api.PendingAction() if message.tool == WAIT_FOR_INPUT and message.for_user:
                return ("session_id",) if message.session_id != self._session_id else ()
            case api.PendingAction() if (
                message.tool in self._calling_tools or message.session_id != self._session_id
            ):
                return "arguments", "session_id", "summary"
            case api.PendingAction():
                return ("arguments", "summary") if message.internal else ("summary",)
            # It may be the start of the objective.
            case api.Session() if message.HasField("goal"):
                return ("title",)
        return ()


def keep_only(repeated: Any, wanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(repeated))):
        if not wanted(repeated[index]):
            del repeated[index]
