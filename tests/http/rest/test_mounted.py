"""The API inside an application's own ASGI app, as docs/guides/users.md shows it."""

import asyncio
import os
import sys

import httpx
from fastapi import FastAPI
from playwright.async_api import expect
from starlette.responses import PlainTextResponse

from pilothouse import Client, Refused
from pilothouse._server.grpc_server import listen
from pilothouse.asgi import http_app
from tests.console.browser import chromium
from tests.http.rest.harness import SESSIONS, assert_error, ok
from tests.support.model_server import Gate, http_error, say
from tests.support.user_code import documented

# The sign-in and the page that the guide leaves to its reader.
SHOP = """
from starlette.authentication import SimpleUser
from starlette.responses import HTMLResponse, Response
from web import app

@app.middleware("http")
async def sign_in(request, call_next):
    request.scope["user"] = SimpleUser("ada")
    return await call_next(request)

@app.get("/chat.js")
def script():
    return Response(open("chat.js").read(), media_type="text/javascript")

@app.post("/remind")
async def remind():
    [session] = [each async for each in app.state.client.list_sessions(user="ada")]
    await app.state.client.submit(session.session_id, "Remind me.")

@app.get("/")
def page():
    return HTMLResponse('''<p></p><script type="module">
      import { chat } from "/chat.js";
      const getToken = async () => (await fetch("/token", { method: "POST" })).json();
      const words = (entry) => entry.input?.input.text ?? entry.answer?.text;
      const draw = ({ entries, session }) => {
        document.querySelector("p").textContent = entries.map(words).join("");
        document.title = session.turnStatus;
      };
      window.send = await chat("/agent/api/v1", getToken, draw);
    </script>''')
"""


async def test_the_guides_page_streams_from_the_guides_app_which_stops_when_told(tmp_path, model):
    (tmp_path / "web.py").write_text(documented("guides/users.md", "python", "app.mount"))
    (tmp_path / "chat.js").write_text(documented("guides/users.md", "js", "function chat"))
    (tmp_path / "shop.py").write_text(SHOP)
    model.script(say("Hel", first := Gate(), "lo", second := Gate(), "."), say("Reminded."))
    model.script(http_error(401, {"error": {"message": "No."}}), say("Back."))
    with listen("127.0.0.1", 0, "") as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "uvicorn", "shop:app", "--fd", str(listener.fileno())),
            cwd=tmp_path,
            env=os.environ | {"OPENAI_BASE_URL": model.url},
            pass_fds=[listener.fileno()],
            stderr=asyncio.subprocess.PIPE,
        )
    try:
        async with chromium() as browser:
            page = await browser.new_page()
            await page.goto(url, timeout=0)
            await page.wait_for_function("!!window.send")
            await page.evaluate("void send('Hi.')")
            for gate, shown in [(first, "Hi.Hel"), (second, "Hi.Hello")]:
                await expect(page.locator("p")).to_have_text(shown, timeout=30_000)
                gate.open()
            await page.request.post(f"{url}/remind")
            await expect(page.locator("p")).to_have_text("Hi.Hello.Remind me.Reminded.", timeout=30_000)
            await page.evaluate("void send('Fail.')")
            await expect(page).to_have_title("TURN_STATUS_FAILED", timeout=30_000)
            await page.evaluate("void send('Again.')")
            await expect(page.locator("p")).to_contain_text("Fail.Again.Back.", timeout=30_000)

            server.terminate()
            log = (await server.communicate())[1].decode()
    finally:
        if server.returncode is None:
            server.kill()
            await server.wait()

    assert "Application shutdown complete" in log and "Traceback" not in log, log


async def test_a_mount_has_only_the_end_users_routes_and_never_lends_its_clients_key(web):
    await web.start()
    blocking = await asyncio.to_thread(Client, web.listening.address, web.key)
    clients = [web.client]
    app = FastAPI(exception_handlers={Refused: lambda *_: PlainTextResponse("The application's own.")})
    app.mount("/my agent", http_app(lambda: clients[-1]))
    token = {"authorization": f"Bearer {await web.client.user_token('ada')}"}

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop/my agent") as http:
        for _ in range(2):
            session = ok(await http.post(SESSIONS, json={"name": "a/b"}, headers=token))["sessionId"]
            assert ok(await http.get(f"{SESSIONS}/a%2Fb", headers=token))["session"]["sessionId"] == session
            run = ok(await http.post("/api/v1/runs", json={"text": "Hello."}, headers=token))
            assert run["turn"]["answer"] == "Done."
            assert_error(await http.get(SESSIONS), 401, "BAD_KEY")
            for path in ("/", "/metrics", "/api/v1/usage", "/api/v1/sign-in"):
                assert (
                    await http.get(path, headers={"authorization": f"Bearer {web.key}"})
                ).status_code == 404
            clients.append(blocking)
        await asyncio.to_thread(blocking.close)
        assert_error(await http.get(SESSIONS, headers=token), 503, "UNAVAILABLE")
