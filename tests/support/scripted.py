"""`pilothouse.testing` for this project's own tests, with the audit that the rig makes."""

from dataclasses import replace

from pilothouse.testing import AsyncHarness
from tests.support import audit


class AuditedHarness(AsyncHarness):
    """On exit, each stored state is the fold of its log, and the log rebuilds each request."""

    async def __aexit__(self, kind, error, traceback):
        try:
            if error is None:
                self._audit()
        finally:
            await super().__aexit__(kind, error, traceback)

    def _audit(self):
        logs = audit.stored_logs(self._runtime.data.database)
        logged = [each for events in logs.values() for each in audit.own_requests(events)]
        rebuilt = [replace(each.request, messages=list(each.request.messages)) for each in logged]
        received = self.requests
        assert all(request in rebuilt for request in received), "the log does not account for a request"
        assert all(
            request in received for request, each in zip(rebuilt, logged, strict=True) if each.answered
        ), "the log shows an answer to a request that the model never got"
