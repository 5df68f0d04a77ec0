"""A reader that is missing, stuck, dead or busy. A small model stands in for the default one."""

import asyncio
import contextlib
import json
import shutil

import psutil
import pytest

from pilothouse._common.system_one import to_request
from pilothouse.config import Config, JudgeConfig
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2
from tests.judge.harness import REFUND, SMALL_READER, TEAM, serving
from tests.judge.tickets import DESK, ROWS

pytestmark = pytest.mark.models(reader=SMALL_READER)


def using(reader, **more):
    return Config(judge=JudgeConfig(reader=str(reader), reader_threads=1, **more))


async def answer(judge, seconds=None, question=TEAM, state=REFUND):
    request = to_request(state, {"q": question})
    if seconds is not None:
        request.reader_seconds = seconds
    return (await judge.send(request)).answers["q"]


def workers():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [child] * any(part.endswith("reader.worker") for part in child.cmdline())
    return found


async def started(judge):
    """The reader's process, once it has answered."""
    before = workers()
    assert (await answer(judge)).engine == "reader"
    (worker,) = [each for each in workers() if each not in before]
    return worker


async def test_a_reader_that_cannot_load_is_refused_by_cause_and_tried_again(small_reader, tmp_path):
    folder = tmp_path / "reader"

    async def cause():
        with pytest.raises(Refused) as refusal:
            await answer(judge)
        assert refusal.value.reason == errors_pb2.REFUSAL_REASON_UNAVAILABLE
        assert "judge.reader" in refusal.value.way_out
        return refusal.value.message

    async with serving(using(folder)) as judge:
        assert f"there is no folder {folder}" in await cause()
        for_a_gate = await answer(judge, 60)
        assert (for_a_gate.engine, for_a_gate.choice.choice) == ("local", "billing")
        assert "cannot load the reader" in for_a_gate.unread
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
        assert "it is not built like Flan-T5" in await cause()
        shutil.copy(small_reader.config, folder)
        shutil.copy(small_reader.tokenizer, folder)
        assert "it has no model.safetensors" in await cause()
        (folder / "model.safetensors").write_text("cut short")
        assert "cannot load the reader" in await cause()


async def test_a_folder_is_converted_with_progress(small_reader, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    folder, seen = tmp_path / "reader", []
    folder.symlink_to(small_reader.config.parent)
    async with serving(using(folder)) as judge:
        await judge.client.load_judge(on_progress=seen.append)
        assert (await answer(judge)).engine == "reader"
    assert {each.stage for each in seen} == {"converting the model's weights"}
    assert seen[0].done < seen[-1].done == seen[-1].total


async def test_a_stuck_reader_holds_up_no_taught_answer_and_no_gate(small_reader):
    async with serving(using(SMALL_READER, max_waiting=4)) as judge:
        await judge.client.teach(DESK, ROWS)
        worker, expected = await started(judge), await answer(judge)
        worker.suspend()
        late = await answer(judge, 0.5, state="Where is my parcel?")
        assert (late.engine, late.unread) == ("local", "there was no time for the reader")

        # Three of the four places are the reader's.
        asking = [asyncio.create_task(answer(judge)) for _ in range(4)]
        (refused,), waiting = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
        assert refused.exception().reason == errors_pb2.REFUSAL_REASON_OVERLOADED
        assert (await answer(judge, question=DESK)).head_version == "v1"

        worker.resume()
        # None gets the answer that the gate gave up on.
        assert await asyncio.gather(*waiting) == [expected] * 3


async def test_a_reader_that_died_is_started_again_and_ends_with_the_judge(small_reader):
    async with serving(using(SMALL_READER)) as judge:
        (await started(judge)).kill()
        # This call may be the one that finds out.
        with contextlib.suppress(Refused):
            await answer(judge)
        assert (await answer(judge)).engine == "reader"
        running = workers()
    assert len(workers()) == len(running) - 1


async def test_a_taught_question_and_a_guard_never_load_it(tmp_path):
    async with serving(using(tmp_path / "missing")) as judge:
        await judge.client.teach(DESK, ROWS)
        await judge.client.load_judge(DESK)
        assert (await answer(judge, question=DESK)).unread == ""
        assert (await answer(judge, 0)).unread == "there was no time for the reader"


async def test_a_gate_does_not_wait_for_a_download():
    async with serving(using("nobody/not-downloaded")) as judge:
        assert (await answer(judge, 600)).unread == "the reader is not downloaded yet"


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
async def test_a_bad_time_limit_is_refused(judge, seconds):
    with pytest.raises(Refused, match="reader_seconds is"):
        await answer(judge, seconds)
