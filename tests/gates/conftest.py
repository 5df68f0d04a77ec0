import asyncio
import json

import pytest

from pilothouse._server.auth.authenticator import Authenticator
from pilothouse._server.grpc_server import RpcServer
from pilothouse.config import Config
from pilothouse.v1 import judge_pb2 as pb
from pilothouse.v1.judge_pb2_grpc import JudgeServiceServicer, add_JudgeServiceServicer_to_server
from tests.support.rig import KEYS


class ScriptedJudge(JudgeServiceServicer):
    """For exact probabilities, failures and delays. test_real_judge.py has the real one."""

    def __init__(self):
        # One for each request: P(yes), weights by option, or a Refused. The last one repeats.
        self.answers = []
        self.states = []
        self.options = []
        self.callers = []
        self.unread = ""
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    def register(self, server):
        add_JudgeServiceServicer_to_server(self, server)
        return ["pilothouse.v1.JudgeService"]

    async def Decide(self, request, context):
        self.callers.append((dict(context.invocation_metadata()), request.session_id))
        [(name, question)] = request.questions.items()
        self.states.append(json.loads(request.state.json) if request.state.json else request.state.text)
        self.options.append([option.name for option in question.choice.options])
        options = self.options[-1]
        scripted = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        await self.may_answer.wait()
        if isinstance(scripted, Exception):
            raise scripted
        answer = pb.Answer(question_key="key", engine="local", head_version="v7", unread=self.unread)
        if options:
            given = {option: scripted[option] for option in options if option in scripted}
            rest = (1 - sum(given.values())) / max(1, len(options) - len(given))
            probabilities = {option: given.get(option, rest) for option in options}
            answer.choice.probabilities.update(probabilities)
            answer.choice.choice = max(probabilities, key=probabilities.get)
        else:
            answer.noul.noul = scripted
        return pb.DecideResponse(answers={name: answer})


@pytest.fixture
async def judge(rig):
    scripted = ScriptedJudge()
    server = RpcServer(
        Authenticator(KEYS, Config(access={"multi_tenant": True})), "127.0.0.1", rig.ports["judge"]
    )
    await server.start([scripted])
    yield scripted
    scripted.may_answer.set()
    await server.stop()
