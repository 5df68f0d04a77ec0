"""A process of callers for one system. It takes an order a line, and replies to each with a line of JSON."""

import asyncio
import gc
import importlib
import json
import sys

import uvloop

from bench.callers.loops import Load, closed_loop


async def serve(module: str, options: dict[str, object]) -> None:
    async with importlib.import_module(module).started(**options) as system:
        # As in Pilothouse's services, so that every system has the same collector.
        gc.freeze()
        gc.set_threshold(20_000)
        unchecked: dict[str, str] = {}
        print("null", flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            match json.loads(line):
                case {"run": load}:
                    turns = await closed_loop(system, Load(**load))
                    await system.settle()
                    unchecked |= {turn.session: turn.request for turn in turns}
                    print(json.dumps([turn.seconds for turn in turns]), flush=True)
                case "check":
                    await system.check(unchecked)
                    unchecked = {}
                    print("null", flush=True)


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], json.loads(sys.argv[2])))
