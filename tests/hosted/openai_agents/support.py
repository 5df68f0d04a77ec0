from agents import Runner

from pilothouse.v1 import events_pb2 as ev


async def natively(agent, text, **options):
    run = Runner.run_streamed(agent, text, **options)
    async for _ in run.stream_events():
        pass
    return run


async def both_ways(model, client, agent, text, *replies, **options):
    """Runs the same script natively and hosted, and checks that the requests agree."""
    model.script(*replies)
    start = len(model.requests)
    run = await natively(agent, text, **options)
    middle = len(model.requests)
    model.script(*replies)
    turn = await client.run(text)
    assert turn.status == ev.TURN_STATUS_COMPLETED, turn
    # A hosted agent always asks for the usage.
    sent = [{k: v for k, v in each.items() if k != "stream_options"} for each in model.requests]
    assert sent[middle:] == sent[start:middle]
    return run, turn


async def logged(client, turn, kind):
    """The bodies of the session's events of one kind."""
    events = await client.events(turn.session_id)
    return [getattr(event, kind) for event in events if event.HasField(kind)]


def shown_tools(request):
    return [tool.get("function", tool).get("name", tool["type"]) for tool in request.get("tools", ())]


async def approve(client, turn, approved=True, **options):
    [action] = await client.pending(turn.session_id)
    await client.respond(turn.session_id, action.request_id, approved=approved, **options)
    return await client.wait(turn.session_id, turn.turn_id)


async def resumed(client, turn):
    await client.resume(turn.session_id, turn.turn_id)
    return await client.wait(turn.session_id, turn.turn_id)
