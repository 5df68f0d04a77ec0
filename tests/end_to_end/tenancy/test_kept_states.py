"""What the judge keeps of direct calls goes with their user. Its teacher is scripted."""

import json

import pytest
from starlette.responses import JSONResponse

from pilothouse import AsyncClient, Refused
from pilothouse._common.data_folder import API_KEY_VARIABLE, DataFolder
from pilothouse._common.system_one import to_request
from pilothouse._launcher.embedded import embedded
from pilothouse.config import Config
from pilothouse.v1.judge_pb2 import DecideRequest
from tests.end_to_end.tenancy.test_deletion import settled  # noqa: F401
from tests.judge.harness import TEAM
from tests.judge.remotes import Scripted, listening
from tests.support import audit


async def test_a_state_goes_with_its_user_and_one_that_may_be_anyones_with_any(tmp_path, model, settled):  # noqa: F811
    folder = DataFolder(tmp_path / "data")
    teacher = Scripted(lambda _: JSONResponse({"choices": [{"message": {"content": "billing"}}]}))

    def request(state, **origin):
        asked = to_request(state, {"q": TEAM})
        asked.MergeFrom(DecideRequest(**origin))
        return asked

    async def kept():
        # A listing waits for the answers that are being stored.
        await client.heads()
        return {
            json.loads(state)
            for (state,) in audit.query(folder.judge_database, "SELECT state FROM judge_labels")
        }

    async with listening(teacher.app) as url:
        config = Config(
            models={"main": {"base_url": model.url, "model": "scripted"}},
            judge={"engine": "cascade", "logprobs": {"base_url": url, "model": "chat"}},
        )
        async with (
            embedded(config, data_dir=folder.path, workspace=tmp_path) as server,
            AsyncClient(server.address, folder.key(API_KEY_VARIABLE)) as client,
        ):
            for state, user in (("Ann's", "ann"), ("Bo's", "bo"), ("Anyone's", "")):
                await client.decide(state, {"q": TEAM}, user=user)
            of_cy = await client.create_session(user="cy")
            await client.decide_raw(request("Cy's", session_id=of_cy))
            with pytest.raises(Refused, match="both a session and a user"):
                await client.decide_raw(request("Whose?", session_id=of_cy, user="ann"))
            await client.teach(TEAM, [{"state": name, "label": name} for name in ("login", "billing")])
            others = {"Bo's", "Cy's", "login", "billing"}
            assert await kept() == {"Ann's", "Anyone's", *others}

            await client.delete_user("ann")
            await settled("heads")

            assert await kept() == others
