"""The Python client. `Client` has the same methods as `AsyncClient`, and blocks."""

from pilothouse.client.asynchronous import AsyncClient
from pilothouse.client.blocking import Client
from pilothouse.client.contents import parse_answer
from pilothouse.client.goals import BudgetLimits
from pilothouse.client.sending import Sent

__all__ = ["AsyncClient", "BudgetLimits", "Client", "Sent", "parse_answer"]
