"""The scripted judge. It has the real one's gRPC interface, checks and formulas, and no encoder."""

import math
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import grpc

from pilothouse._gates import guard, selection
from pilothouse._server.grpc_server import Context
from pilothouse.config import ActionSpace, Config
from pilothouse.config._actions import NO_ACTION
from pilothouse.errors import Refused, invalid, unavailable
from pilothouse.provider import ModelFailure
from pilothouse.testing._failures import HarnessError, suggestion
from pilothouse.v1 import actions_pb2, actions_pb2_grpc, erasure_pb2, erasure_pb2_grpc, judge_pb2_grpc
from pilothouse.v1 import judge_pb2 as pb
from pilothouse_judge.questions import Choice, Noul, Question, outcome_names, question_key, to_answer
from pilothouse_judge.validation import MAX_JSON_DEPTH, read_question, read_request

_VERSION = "v1"
_GATES = {
    **{
        each["instructions"]: "guard"
        for each in (guard.SHELL_QUESTION, guard.DAMAGE_QUESTION, guard.CALL_QUESTION)
    },
    selection.question({})["instructions"]: "tool_selection",
}
_EXAMPLES = {Noul: "0.9", Choice: '"an option"'}


class Answers:
    """What the test has the judge say, by the name of the question. An answer stands until it is replaced."""

    def __init__(self, fail: Callable[[BaseException], None]) -> None:
        self._fail = fail
        self._given: dict[str, object] = {}
        self._unused: dict[str, None] = {}

    def update(self, answers: Mapping[str, object]) -> None:
        self._given |= answers
        self._unused |= dict.fromkeys(answers)

    def unused(self) -> list[str]:
        return list(self._unused)

    def answer(self, name: str, state: object, question: Question, *, is_needed: bool = True) -> pb.Answer:
        """Raises Refused."""
        if name not in self._given and not is_needed:
            raise unavailable(f"the test has no answer to {name}")
        self._unused.pop(name, None)
        try:
            if name not in self._given:
                example = _EXAMPLES.get(type(question), "1")
                options = (
                    f" Its options are {', '.join(question.options)}." if isinstance(question, Choice) else ""
                )
                raise HarnessError(
                    f"The judge was asked {name!r} about {state!r:.200}, and has no answer. "
                    f'Add judge={{"{name}": {example}}}.{options}'
                )
            given = self._given[name]
            given = given(state) if callable(given) else given
            if isinstance(given, ModelFailure):
                raise unavailable(given.message)
            answer = to_answer(question, _probabilities(name, given, question))
        except Refused:
            raise
        except Exception as error:
            self._fail(error)
            raise invalid(f"the test has no usable answer to {name}", "script one") from None
        answer.question_key, answer.engine, answer.head_version = question_key(question), "scripted", _VERSION
        return answer


def _probabilities(name: str, given: object, question: Question) -> list[float]:
    outcomes = outcome_names(question)
    shares: dict[str, Any]
    match given:
        case int() | float() if isinstance(question, Noul):
            shares = {"true": float(given)}
        case _ if isinstance(question, Noul):
            raise HarnessError(
                f"The judge's answer to {name!r} is {given!r:.80}; give a probability, or a bool."
            )
        case Mapping():
            shares = {str(outcome): share for outcome, share in given.items()}
        case list() | tuple():
            shares = {str(outcome): 1 / len(given) for outcome in given}
        case _:
            shares = {str(given): 1.0}
    for outcome in shares:
        if outcome not in outcomes:
            fix = suggestion(outcome, outcomes)
            raise HarnessError(f"The judge's answer to {name!r} has {outcome!r}, which is no outcome; {fix}")
    others = [outcome for outcome in outcomes if outcome not in shares]
    is_valid = all(isinstance(share, int | float) and 0 <= share <= 1 for share in shares.values())
    left = 1 - math.fsum(shares.values()) if is_valid else -1
    if left < -1e-9 or (left > 1e-9 and not others):
        raise HarnessError(
            f"The judge's answer to {name!r} is {given!r:.80}; give probabilities that sum to 1."
        )
    return [shares[outcome] if outcome in shares else max(0, left) / len(others) for outcome in outcomes]


class ScriptedJudge(
    judge_pb2_grpc.JudgeServiceServicer,
    actions_pb2_grpc.ChoiceServiceServicer,
    erasure_pb2_grpc.JudgeErasureServiceServicer,
):
    ready = True

    def __init__(self, config: Config, answers: Answers, agent_of: Callable[[str], str]) -> None:
        self._agents = config.agents
        self._answers = answers
        self._agent_of = agent_of

    def register(self, server: grpc.aio.Server) -> list[str]:
        judge_pb2_grpc.add_JudgeServiceServicer_to_server(self, server)
        actions_pb2_grpc.add_ChoiceServiceServicer_to_server(self, server)
        erasure_pb2_grpc.add_JudgeErasureServiceServicer_to_server(self, server)
        return [f"pilothouse.v1.{name}Service" for name in ("Judge", "Choice", "JudgeErasure")]

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        pass

    async def Decide(self, request: pb.DecideRequest, context: Context) -> pb.DecideResponse:
        state, questions = read_request(request, MAX_JSON_DEPTH)
        agent = self._agents.get(self._agent_of(request.session_id))
        answers = {}
        for name, question in questions.items():
            if name == "gate" and request.remember and agent:
                gate = _GATES.get(str(question.instructions), "router")
                # A gate in shadow mode changes nothing, so a test need not care about it.
                is_needed = getattr(agent, gate).mode != "shadow"
                answers[name] = self._answers.answer(gate, state, question, is_needed=is_needed)
            else:
                answers[name] = self._answers.answer(name, state, question)
        return pb.DecideResponse(answers=answers, model="scripted")

    async def Declare(
        self, request: actions_pb2.DeclareRequest, context: Context
    ) -> AsyncIterator[actions_pb2.DeclareResponse]:
        yield actions_pb2.DeclareResponse()

    async def Assign(
        self, request: actions_pb2.AssignRequest, context: Context
    ) -> actions_pb2.AssignResponse:
        space = self._space(request.agent).model_dump_json().encode()
        return actions_pb2.AssignResponse(version=_VERSION, space=space)

    async def Choose(
        self, request: actions_pb2.ChooseRequest, context: Context
    ) -> actions_pb2.ChooseResponse:
        space = self._space(request.agent)
        name = "action"
        question: Question = Choice(None, dict.fromkeys([*space.actions, NO_ACTION]))
        if request.HasField("question"):
            question = read_question(request.question, MAX_JSON_DEPTH)
            name = next(
                key
                for action in space.actions.values()
                for key, parameter in action.parameters.items()
                if str(question.instructions).endswith(f": {parameter.description or key}?")
            )
        answers = [self._answers.answer(name, text, question) for text in request.texts]
        return actions_pb2.ChooseResponse(answers=answers)

    async def ReadRequest(
        self, request: actions_pb2.ReadRequestRequest, context: Context
    ) -> actions_pb2.ReadRequestResponse:
        """The test's answer to `action` stands."""
        return actions_pb2.ReadRequestResponse()

    async def Settle(
        self, request: actions_pb2.SettleRequest, context: Context
    ) -> actions_pb2.SettleResponse:
        return actions_pb2.SettleResponse(choice=request.choice)

    def _space(self, agent: str) -> ActionSpace:
        space = self._agents[agent].kind.action_space
        assert space is not None
        return space

    async def EraseLabels(
        self, request: erasure_pb2.EraseLabelsRequest, context: Context
    ) -> erasure_pb2.EraseLabelsResponse:
        return erasure_pb2.EraseLabelsResponse()
