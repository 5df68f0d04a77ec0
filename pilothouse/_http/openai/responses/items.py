"""The items of a response or a conversation. The agent's own calls are shown as those of an MCP server."""

from collections.abc import Sequence
from typing import Any

from pilothouse._http.conversation.view import result_text
from pilothouse._http.openai.responses.ids import approval_id, item_id
from pilothouse._log.awaits import DECIDE, SLEEP, WAIT_FOR_INPUT
from pilothouse.v1 import events_pb2 as ev

Json = dict[str, Any]


def text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def reasoning_part(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def answer(name: str, content: Sequence[Json], status: str = "completed") -> Json:
    return {"id": name, "type": "message", "role": "assistant", "status": status, "content": content}


def reasoning(name: str, content: Sequence[Json], status: str = "completed") -> Json:
    return {"id": name, "type": "reasoning", "summary": [], "status": status, "content": content}


def said(name: str, role: str, text: str, images: Sequence[ev.Attachment] = ()) -> Json:
    if role == "assistant":
        return answer(name, [text_part(text)])
    content: list[Json] = [{"type": "input_text", "text": text}]
    for image in images:
        url = f"data:{image.media_type};base64,{image.data}"
        content.append({"type": "input_image", "detail": "auto", "image_url": url})
    return {"id": name, "type": "message", "role": role, "status": "completed", "content": content}


def function_call(session_id: str, seq: int, call: ev.ToolCall) -> Json:
    return {
        "id": item_id("fc", session_id, seq),
        "type": "function_call",
        "status": "completed",
        "call_id": item_id("call", session_id, seq),
        **_named(call),
    }


def function_output(session_id: str, seq: int, result: ev.ToolResult) -> Json:
    """`seq` is the call's."""
    return {
        "id": item_id("fco", session_id, seq),
        "type": "function_call_output",
        "status": "completed",
        "call_id": item_id("call", session_id, seq),
        "output": result_text(result),
    }


def is_shown(call: ev.ToolCall, result: ev.ToolResult) -> bool:
    """A parked call is shown when it is made at last."""
    is_tool = not call.internal and call.name not in (SLEEP, WAIT_FOR_INPUT, DECIDE)
    return is_tool and result.status != ev.RESULT_STATUS_PARKED


def agent_call(name: str, agent: str, call: ev.ToolCall, result: ev.ToolResult) -> Json:
    item: Json = {"id": name, "type": "mcp_call", "server_label": agent, **_named(call)}
    if result.status == ev.RESULT_STATUS_OK:
        return item | {"status": "completed", "output": result_text(result), "error": None}
    error = {"type": "mcp_tool_execution_error", "content": result_text(result)}
    return item | {"status": "failed", "output": None, "error": error}


def approval_request(name: str, agent: str, call: ev.ToolCall) -> Json:
    return {"id": name, "type": "mcp_approval_request", "server_label": agent, **_named(call)}


def approval_response(session_id: str, seq: int, decided: ev.ApprovalDecided) -> Json:
    """`seq` is the call's."""
    return {
        "id": item_id("mcpa", session_id, seq),
        "type": "mcp_approval_response",
        "approval_request_id": approval_id(session_id, seq, decided.request_id),
        "approve": decided.outcome == ev.APPROVAL_OUTCOME_ALLOWED,
        "reason": decided.reason or None,
    }


def _named(call: ev.ToolCall) -> Json:
    return {"name": call.name, "arguments": call.arguments.decode(errors="replace").strip() or "{}"}
