import json

PAINT = {
    "type": "function",
    "name": "paint",
    "description": "Paints.",
    "parameters": {"type": "object", "properties": {"colour": {"type": "string"}}},
}
RETRY = {"x-stainless-retry-count": "1"}


async def ask(ai, input, previous=None, **more):
    if previous:
        more["previous_response_id"] = previous.id
    return await ai.responses.create(**{"model": "assistant", "input": input, **more})


def user(text):
    return {"role": "user", "content": text}


def output(call, text):
    return {"type": "function_call_output", "call_id": call.call_id, "output": text}


def approval(request, approve=True, **more):
    return {"type": "mcp_approval_response", "approval_request_id": request.id, "approve": approve, **more}


def resent(response):
    return [item.to_dict() for item in response.output]


def kinds(response):
    return [item.type for item in response.output]


def session(response):
    return response.pilothouse["session_id"]


def seen(model):
    """What the model's latest request had, without the agent's own instructions."""
    contents = (message["content"] for message in model.requests[-1]["messages"][1:])
    return [each if isinstance(each, str) else json.dumps(each) for each in contents if each]


async def events(stream):
    return [event.to_dict() async for event in await stream]


async def replayed(ai, response_id, **more):
    return await events(ai.responses.retrieve(response_id, stream=True, **more))


async def sessions(rig):
    return [each async for each in rig.client.list_sessions() if each.turn_id]
