"""A user token as a credential: where it works, when it ends, and how much it may ask."""

import asyncio
import logging
import time
from contextlib import aclosing

import pytest
from pydantic import ValidationError

from pilothouse import AsyncClient, Refused
from pilothouse._common.identity import Role
from pilothouse._common.redaction import MARKER, redact
from pilothouse._server.auth import key_cache, key_store
from pilothouse._server.auth.authenticator import RateLimiter
from pilothouse._server.auth.key_store import KeyStore
from tests.http.rest.harness import SESSIONS, messages_in, ok
from tests.server.auth.deployment import TENANTS, reason_of, refusal
from tests.server.auth.issuer import running_issuer
from tests.server.auth.test_stored_keys import clock  # noqa: F401
from tests.server.auth.test_tokens import access, read
from tests.support import audit
from tests.support.model_server import Gate, say
from tests.support.servers import free_port

ENDED = ("BAD_KEY", "expired or was revoked")


async def test_a_token_works_on_every_replica_and_after_a_restart_in_its_own_tenant(rig):
    rig.configure(**TENANTS)
    first, judge = await rig.run("session"), await rig.run("judge")
    async with AsyncClient(first.address, await rig.key("acme", Role.USER)) as application:
        token = await application.user_token("ada")
        own = await application.create_session(user="ada")
    namesake = await rig.client.create_session(user="ada")
    await first.stop()
    second = await rig.run("session", port=free_port())

    async with AsyncClient(second.address, token) as ada, AsyncClient(judge.address, token) as judging:
        for caller in (await ada.who_am_i(), await judging.who_am_i()):
            assert (caller.name, caller.tenant, caller.user) == ("user:ada", "acme", "ada")
        assert [session.session_id async for session in ada.list_sessions()] == [own]
        await refusal(ada.snapshot(namesake), "UNKNOWN_SESSION")
        await refusal(ada.user_token("ada"), "FORBIDDEN", "a user token does not allow CreateUserToken")
    assert token[-64:] not in str(audit.query(rig.key_database, "SELECT * FROM access_user_tokens"))


async def test_deleting_a_user_ends_their_tokens_and_nobody_elses(rig, clock):  # noqa: F811
    rig.configure(**TENANTS)
    here = await rig.run("session")
    # Two session services cannot share a SQLite file.
    there = await rig.run("session", port=free_port()) if rig.database_url else here
    async with AsyncClient(here.address, await rig.key("acme", Role.USER)) as acme:
        others = [await acme.user_token("ada"), await rig.client.user_token("bob")]
    token = await rig.client.user_token("ada")
    async with AsyncClient(here.address, token) as near, AsyncClient(there.address, token) as far:
        await near.create_session()
        await far.who_am_i()

        assert await rig.client.delete_user("ada") == 1

        await refusal(near.who_am_i(), *ENDED)
        await refusal(far.create_session(), *ENDED)
    for other in (*others, await rig.client.user_token("ada")):
        async with AsyncClient(there.address, other) as client:
            assert (await client.who_am_i()).user


async def test_a_token_ends_with_the_key_that_made_it(rig, clock):  # noqa: F811
    rig.configure()
    host = await rig.run("session")
    async with aclosing(KeyStore(rig.key_database)) as store:
        stored, key = await store.create(
            "shop", "default", Role.USER, expires_ms := 1000 * int(time.time() + 60)
        )
        async with AsyncClient(host.address, key) as application:
            token = await application.user_token("ada")
        [holder] = (await store.find_tokens([key_cache.digest_of(token)])).values()
        assert holder.expiry == expires_ms / 1000
        async with AsyncClient(host.address, token) as ada:
            session = await ada.create_session()
            await ada.submit(session, "Seen.")
            watch = ada.watch(session)
            await anext(watch)

            await store.revoke(stored.id)
            clock.now += key_cache.TRUSTED_SECONDS
            await rig.client.submit(session, "Not seen.")

            await refusal(anext(watch), *ENDED)


async def test_silent_streams_and_waits_end_at_the_expiry(deployment, model, monkeypatch):
    await deployment.start()
    owner = deployment.client()
    session = await owner.create_session(user="ada")
    model.script(say(gate := Gate(), "Late."))
    turn = await owner.submit(session, "Hello.")
    token = await owner.user_token("ada", 2)
    ada = deployment.client(token)

    async def watch():
        return [event async for event in ada.watch(session)]

    # There are enough waits for some to be packed.
    streamed, *_ = await asyncio.gather(
        deployment.http(token).get(f"{SESSIONS}/{session}/events/stream"),
        refusal(watch(), *ENDED),
        *(refusal(ada.wait(session, turn.turn_id), *ENDED) for _ in range(8)),
    )

    assert messages_in(streamed)[-1].json()["error"]["reason"] == "REFUSAL_REASON_BAD_KEY"
    await refusal(ada.who_am_i(), *ENDED)
    gate.open()
    assert (await owner.wait(session, turn.turn_id)).answer == "Late."
    monkeypatch.setattr(key_store, "_PURGE_EVERY_MS", 0)
    await owner.user_token("bob")
    rows = audit.query(deployment.folder / "data" / "keys.db", "SELECT user_name FROM access_user_tokens")
    assert rows == [("bob",)]


async def test_a_bad_request_for_a_token_says_what_is_wrong_and_a_token_is_never_logged(deployment, caplog):
    caplog.set_level(logging.DEBUG, "pilothouse")
    await deployment.start()
    owner, http = deployment.client(), deployment.http(deployment.listening.api_key)

    await refusal(owner.user_token("ada", 86_401), "INVALID", "at most 86400")
    await refusal(owner.user_token("ada", agents=["dsk"]), "UNKNOWN_AGENT", "desk")
    await refusal(owner.user_token("a" * 201), "INVALID", "200")
    assert "blank" in (await http.post("/api/v1/user-tokens")).json()["error"]["message"]
    token = ok(await http.post("/api/v1/user-tokens", json={"user": "ada"}))["token"]
    await deployment.client(token).run("Hello.")

    assert token not in caplog.text
    assert redact(f"Bearer {token}.") == f"Bearer {MARKER}."


async def test_one_user_cannot_use_up_the_tenants_requests_or_watchers(deployment):
    await deployment.start(limits={"requests_per_second": 40, "watchers": 4})
    owner = deployment.client()
    sessions = {user: (await owner.run("Hello.", user=user)).session_id for user in ("ada", "bob")}
    ada, again, bob = [deployment.client(await owner.user_token(user)) for user in ("ada", "ada", "bob")]

    watches = [client.watch(sessions[user]) for client, user in ((ada, "ada"), (again, "ada"), (bob, "bob"))]
    for watch in watches:
        await anext(watch)
    await refusal(anext(ada.watch(sessions["ada"])), "RATE_LIMITED", "2 watchers", "user_watchers")
    answers = await asyncio.gather(*(ada.who_am_i() for _ in range(100)), return_exceptions=True)

    refused = [answer for answer in answers if isinstance(answer, Refused)]
    assert {reason_of(each) for each in refused} == {"RATE_LIMITED"}
    assert all("user_requests_per_second" in each.way_out for each in refused)
    assert (await bob.who_am_i()).user == "bob"
    for watch in watches:
        await watch.aclose()


def test_the_rates_of_users_who_have_left_are_forgotten():
    limiter = RateLimiter(1e9, 1, "the user", "user_requests_per_second")
    for user in range(5000):
        limiter.count(str(user))
    assert len(limiter._buckets) <= 1000


async def test_an_oidc_token_is_an_end_users_unless_it_has_a_listed_role(deployment):
    async with running_issuer() as issuer:
        settings = {"user_claim": "sub", "roles": {"support": "approver"}, "user_agents": ["assistant"]}
        await deployment.start(access=access(issuer, **settings))
        ada, bob = (
            deployment.client(issuer.token(sub=name, roles=["user", "admin"])) for name in ("ada", "bob")
        )
        staff = deployment.client(issuer.token(sub="eve", roles=["support"]))

        session = (await ada.run("Hello.")).session_id

        assert (await staff.get_session(session)).user == "ada"
        await refusal(bob.get_session(session), "UNKNOWN_SESSION")
        await refusal(ada.create_session("desk"), "FORBIDDEN", "user_agents")


def test_a_user_claim_never_falls_back_to_staff():
    assert read({"roles": ["admin"], "exp": 1}, user_claim="sub").user == "ada"
    assert read({"shop": {"id": 42}, "exp": 1}, user_claim="shop.id").user == "42"
    for value in (None, "", True, ["a"], "a\n", "a" * 201):
        with pytest.raises(Refused, match="no valid user"):
            read({"roles": ["user"], "customer": value}, user_claim="customer")
    with pytest.raises(ValidationError, match="user_claim or default_role"):
        read({}, user_claim="sub", default_role="viewer")
