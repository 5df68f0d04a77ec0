"""Plugins that signal their own runner at an exact point. For a runner in a process of its own."""

import signal

from pilothouse.plugin import Plugin


class DieBeforeRequest(Plugin):
    def llm_stream(self, context, request, proceed):
        signal.raise_signal(signal.SIGKILL)


class DieBeforeCall(Plugin):
    async def pre_execute(self, context, call):
        signal.raise_signal(signal.SIGKILL)


class DieHoldingResult(Plugin):
    redacts_results = False

    async def post_execute(self, context, call, result):
        signal.raise_signal(signal.SIGKILL)


class PauseBeforeCall(Plugin):
    async def pre_execute(self, context, call):
        signal.raise_signal(signal.SIGSTOP)
