"""The peers' client for the model behind HTTP: bare httpx and no streaming, which costs them the least."""

import ssl
from typing import Any

import httpx

Message = dict[str, Any]

_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
_FUNCTION = {"name": "read", "description": "Returns the next passage.", "parameters": _PARAMETERS}


class HttpModel:
    """Each request borrows a client, since one pool takes time quadratic in its connections."""

    def __init__(self, base_url: str) -> None:
        self._options = {
            "base_url": base_url,
            "timeout": 120,
            "limits": httpx.Limits(keepalive_expiry=30),
            # No certificates are loaded for a server that has none.
            "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        }
        self._idle: list[Any] = []

    def ask(self, model: str, messages: list[Message]) -> Message:
        client = self._borrow(httpx.Client)
        return self._reply(client, client.post("/chat/completions", json=_body(model, messages)))

    async def ask_async(self, model: str, messages: list[Message]) -> Message:
        client = self._borrow(httpx.AsyncClient)
        return self._reply(client, await client.post("/chat/completions", json=_body(model, messages)))

    def _borrow(self, kind: type) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            return kind(**self._options)

    def _reply(self, client: object, response: httpx.Response) -> Message:
        self._idle.append(client)
        return response.raise_for_status().json()["choices"][0]["message"]


def _body(model: str, messages: list[Message]) -> dict[str, Any]:
    return {"model": model, "messages": messages, "tools": [{"type": "function", "function": _FUNCTION}]}
