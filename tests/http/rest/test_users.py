"""Users, metadata, filters and edited arguments over HTTP."""

import json
from urllib.parse import quote

from pilothouse._http.openapi import document
from tests.http.rest.harness import SESSIONS, assert_error, ok
from tests.support.model_server import call


async def test_metadata_is_inline_json_and_the_query_filters_by_it(web):
    await web.start()
    gold = (await web.post(SESSIONS, user="a/b", metadata={"plan": "gold & more", "seats": 2}))["sessionId"]
    other = (await web.post("/api/v1/runs", text="Hello.", user="bob", metadata={"seats": 3}))["turn"][
        "sessionId"
    ]

    async def found(**query):
        return [each["sessionId"] for each in (await web.get(SESSIONS, **query))["sessions"]]

    assert (await web.get(f"{SESSIONS}/{gold}"))["session"]["metadata"] == {"plan": "gold & more", "seats": 2}
    assert await found(metadata=json.dumps({"plan": "gold & more"})) == await found(user="a/b") == [gold]
    assert await found(status="TURN_STATUS_COMPLETED", since="2020-01-01T00:00:00+01:00") == [other]
    assert await found(until="2020-01-01T00:00:00Z") == []
    assert_error(
        await web.http.get(f"{SESSIONS}?metadata=plan"), 400, "INVALID", "metadata is not valid JSON"
    )
    assert_error(await web.http.get(f"{SESSIONS}?user="), 400, "INVALID", "user is empty")
    parameters = {each["name"]: each["schema"] for each in document()["paths"][SESSIONS]["get"]["parameters"]}
    assert parameters["metadata"]["contentMediaType"] == "application/json"
    assert parameters["since"]["format"] == "date-time"


async def test_any_users_name_fits_in_a_path(web):
    await web.start()
    users = ["a/b", "a%2Fb", "a", "../a", "a/", "..", ".", "ada@example.com", "名 ?#"]
    for user in users:
        await web.post(SESSIONS, user=user)

    for user in users:
        # Clients drop a dot segment from a URL, so this goes as it is written.
        wire = await web.dial("DELETE", f"/api/v1/users/{quote(user, safe='')}")
        assert ok(await wire.response()) == {"sessions": 1}, user


async def test_edited_arguments_are_inline_json(web):
    await web.start()
    session = await web.session()
    turn = await web.submit(session, call("send", {"label": "much"}))
    await web.settled(turn)
    [action] = (await web.get(f"{session}/actions"))["actions"]

    await web.post(
        f"{session}/actions/{action['requestId']}",
        approved=True,
        arguments={"label": "less"},
        onBehalfOf="eve",
    )

    await web.get(f"{turn}/await", untilFinal=True)
    [entry] = [each["call"] for each in (await web.get(f"{session}/transcript"))["entries"] if "call" in each]
    assert (entry["approval"]["arguments"], entry["approval"]["onBehalfOf"]) == ({"label": "less"}, "eve")
    assert entry["result"]["text"] == "sent less"
