import openai
import pytest

from pilothouse import tool
from tests.http.agui.conftest import store, url  # noqa: F401
from tests.support.rig import KEYS


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


class Chat:
    """A front end, which keeps the messages and resends them all."""

    def __init__(self, client, name="", **options):
        self.client = client
        self.messages = []
        self.headers = {"X-Conversation-Id": name} if name else {}
        self.options = {"model": "assistant", **options}

    async def send(self, *messages, headers=None, **options):
        self.messages += [user(each) if isinstance(each, str) else each for each in messages]
        raw = await self.client.chat.completions.with_raw_response.create(
            messages=self.messages, extra_headers=self.headers | (headers or {}), **self.options | options
        )
        self.session, self.completion = raw.headers.get("x-pilothouse-session"), raw.parse()
        self.messages.append(self.completion.choices[0].message)
        return self.messages[-1].content

    async def stream(self, text):
        self.messages.append(user(text))
        return await self.client.chat.completions.create(
            messages=self.messages, extra_headers=self.headers, stream=True, **self.options
        )

    async def regenerate(self, **options):
        self.messages.pop()
        return await self.send(**options)

    async def edit(self, index, text):
        del self.messages[index:]
        return await self.send(text)


@pytest.fixture
async def client(url):  # noqa: F811
    base_url = url.replace("/api/v1/ag-ui", "/v1")
    async with openai.AsyncOpenAI(
        base_url=base_url, api_key=KEYS.user, _strict_response_validation=True
    ) as made:
        yield made


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool
    def pay(amount: int) -> str:
        """Pays."""
        paid.append(amount)
        return f"receipt {amount}"

    return pay
