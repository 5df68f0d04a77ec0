"""Workers with less than the full package: plain HTTP, and the thin client."""

import asyncio
import json
import shutil
import sys
import tomllib

import pytest
from httpx_sse import aconnect_sse

from tests.http.rest.harness import Web
from tests.support.model_server import call, say
from tests.support.rig import KEYS
from tests.support.user_code import ROOT

ROUTES = "/api/v1/remote-tools"
THIN_WORKER = """
import sys, pilothouse

@pilothouse.tool(check=lambda context, arguments: True)
def where() -> str:
    return pilothouse.__file__

with pilothouse.Client(*sys.argv[1:]) as client, client.serve_tools([where]):
    turn = client.run("Go.")
    pilothouse.Transcript().apply(client.events(turn.session_id)[0])
"""


async def test_a_worker_over_http(tmp_path, model):
    web = await Web(tmp_path, model).start(tools={"remote": ["lookup"]})
    declared = {"tools": [{"schema": {"name": "lookup", "parameters": {"type": "object"}}}]}
    try:
        async with aconnect_sse(web.http, "POST", f"{ROUTES}/serve", json=declared) as stream:
            messages = (json.loads(event.data) async for event in stream.aiter_sse() if event.data)
            assert await anext(messages) == {}
            model.script(say(call("lookup", {"order": 17})))
            running = asyncio.create_task(
                web.client.run("Go.", user="customer-42", metadata={"plan": "gold"})
            )
            offered = (await anext(messages))["call"]
            assert (await web.post(f"{ROUTES}/claim", ticket=offered["ticket"]))["granted"]
            result = {"text": "Shipped.", "structured": {"days": 2}}
            await web.post(f"{ROUTES}/finish", ticket=offered["ticket"], result=result)
            await running
        malformed = await web.http.post(f"{ROUTES}/renew", json={"ticket": "x"})
    finally:
        await web.close()
    told = [offered[field] for field in ("arguments", "user", "metadata")]
    assert told == [{"order": 17}, "customer-42", {"plan": "gold"}]
    assert (model.requests[-1]["messages"][-1]["content"], malformed.status_code) == ("Shipped.", 400)


@pytest.mark.cold_start
@pytest.mark.parametrize("store", ["sqlite"])
async def test_the_thin_clients_files_are_enough_for_a_worker(desk, drill, tmp_path):
    await desk.start("where")
    manifest = tomllib.loads((ROOT / "clients/python/pyproject.toml").read_text())
    for name in manifest["tool"]["hatch"]["build"]["hooks"]["custom"]["shared"]:
        source, copy = ROOT / "pilothouse" / name, tmp_path / "thin/pilothouse" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
    drill.model.script(say(call("where", {})))

    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", THIN_WORKER, drill.client.address, KEYS.user, cwd=tmp_path / "thin"
    )

    assert await process.wait() == 0
    assert drill.replies_seen() == [str(tmp_path / "thin/pilothouse/__init__.py")]
