"""The Python client. `Client` has the same methods as `AsyncClient`, and blocks."""

from pilothouse.client.asynchronous import AsyncClient
from pilothouse.client.blocking import Client
from pilothouse.client.contents import parse_answer

__all__ = ["AsyncClient", "Client", "parse_answer"]
