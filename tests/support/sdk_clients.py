"""Closes the HTTP clients of vendors' SDKs with the test that used them.

Such a client closes itself when it is collected. In a later test that fails, since its connections belong to
a closed event loop, and the later test finds the error in its log.
"""

from contextlib import asynccontextmanager, suppress
from unittest import mock

import httpx2


@asynccontextmanager
async def closing_sdk_clients():
    used, send = set(), httpx2.AsyncClient.send

    def noting(client, *arguments, **options):
        if hasattr(client, "__del__"):
            used.add(client)
        return send(client, *arguments, **options)

    try:
        with mock.patch.object(httpx2.AsyncClient, "send", noting):
            yield
    finally:
        for client in used:
            # It may have run on another loop. It counts as closed all the same.
            with suppress(RuntimeError):
                await client.aclose()
