"""The engines and the HTTP API inside a running judge."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

import grpc
import httpx
import pytest
from starlette.responses import JSONResponse
from typesafe_sdk import AsyncTypeSafeClient, RetryPolicy

from pilothouse._common.system_one import to_request
from pilothouse.config._root import Config
from pilothouse_judge.http_api import make_app
from tests.judge.harness import REFUND, TEAM, serving
from tests.judge.remotes import KEY, RisingJudge, Scripted, listening, refusal
from tests.support.servers import free_port


@pytest.mark.usefixtures("encoder_files")
async def test_the_sdk_against_serve_judge(tmp_path: Path) -> None:
    port = free_port()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PILOTHOUSE_")}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "pilothouse", "serve", "judge", "--data-dir", tmp_path / "data"),
        *("--port", "0", "--http-port", str(port)),
        cwd=tmp_path,
        env=environment | {"PILOTHOUSE_API_KEY": KEY, "PILOTHOUSE_READER": "false"},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert await process.stdout.readline()
        url = f"http://127.0.0.1:{port}"
        async with AsyncTypeSafeClient(api_key=KEY, base_url=url, retry=RetryPolicy(max_retries=0)) as client:
            response = await client.system_one(REFUND * 30, {"team": TEAM}, timeout=60)
            assert "jev-latest" in [model.name for model in (await client.models.list()).models]
        assert response.choices["team"].choice == "billing"
        assert response.usage.input_tokens
        async with httpx.AsyncClient(base_url=url) as keyless:
            assert (await keyless.get("/readyz")).status_code == 200
            assert (await keyless.get("/v1/models")).status_code == 401
    finally:
        process.terminate()
        await process.communicate()
    assert process.returncode == 0


@pytest.mark.usefixtures("encoder_files")
async def test_a_cascade_asks_upstream_and_answers_locally_without_it(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setenv("UPSTREAM_KEY", KEY)
    upstream = RisingJudge()
    request = to_request(REFUND, {"q": TEAM})
    async with listening(make_app(upstream, KEY, "rising")) as url:
        server = {"base_url": url, "api_key_env": "UPSTREAM_KEY", "retries": 0}
        async with serving(Config(judge={"engine": "cascade", "system_one": server})) as judge:
            asked = (await judge.send(request)).answers["q"]
            described = await judge.service.registry.describe(asked.question_key)
            upstream.failures.append(RuntimeError("upstream broke"))
            alone = (await judge.send(request)).answers["q"]
    assert (asked.engine, asked.choice.choice) == ("system_one", "login")
    assert described.labels == 1
    assert (alone.engine, alone.head_version, alone.choice.choice) == ("local", "untaught", "billing")


async def test_overload_is_resource_exhausted_over_grpc() -> None:
    arrived, released = asyncio.Event(), asyncio.Event()

    async def slowly(_: Any) -> JSONResponse:
        arrived.set()
        await released.wait()
        return JSONResponse({"answers": {"q0": {"noul": 0.25}}})

    question = {"type": "noul", "instructions": "Is it urgent?"}
    async with listening(Scripted(slowly).app) as url:
        config = Config(judge={"engine": "system_one", "system_one": {"base_url": url}, "max_waiting": 1})
        async with serving(config) as judge:
            first = asyncio.create_task(judge.ask("x", question))
            await arrived.wait()
            second = asyncio.create_task(judge.ask("x", question))
            assert "overloaded" in await refusal(second, "OVERLOADED")
            assert second.exception().__cause__.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            released.set()
            assert (await first)["noul"] == 0.25
