"""What every tool's body does, in the tools service or in a worker: it adds a line to the ledger."""

import asyncio
import os
import secrets
import signal

from chaos.outside import CALM, Outside
from pilothouse import SessionContext, ToolContext

outside = Outside.of_this_process()


async def act(name: str, label: str, seconds: float, context: ToolContext | SessionContext) -> str:
    await asyncio.sleep(seconds / 2)
    pass_point(f"{name}-before-effect", label, context)
    proof = secrets.token_hex(8)
    outside.effects.add(
        tool=name, label=label, call_id=context.call_id, proof=proof, tenant=context.tenant, user=context.user
    )
    pass_point(f"{name}-after-effect", label, context)
    await asyncio.sleep(seconds / 2)
    return proof


def pass_point(point: str, label: str, context: ToolContext | SessionContext) -> None:
    if CALM in label and (signal_number := outside.take_trap(point)):
        outside.sprung.add(
            point=point,
            pid=os.getpid(),
            session_id=context.session_id,
            id=context.call_id,
            signal=signal_number,
        )
        signal.raise_signal(signal_number)
