"""Converts System One's JSON format, and labelled rows as people write them, to the judge's protos."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pilothouse._common.text import storable
from pilothouse.errors import Refused, invalid, one_line
from pilothouse.v1 import judge_pb2 as pb
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_INTERNAL

# What an answer's `unread` says when the reader was too slow.
NO_TIME_TO_READ = "there was no time for the reader"
_QUESTION_KEYS = ("type", "instructions", "criteria")


def to_request(state: object, questions: Mapping[str, Mapping[str, Any]]) -> pb.DecideRequest:
    """The request for a state (text or JSON) and named questions. Raises Refused if one is malformed."""
    if state is None:
        raise invalid("the state is missing", "give text, or a JSON object or array")
    if not isinstance(questions, Mapping):
        raise invalid("the questions are not an object", 'name each, as in {"urgent": {"type": "noul", ...}}')
    return pb.DecideRequest(
        state=to_content(state, "the state"),
        questions={
            _name(name, "a question"): to_question(question, f"question {name!r}")
            for name, question in questions.items()
        },
    )


def to_answers(request: pb.DecideRequest, response: pb.DecideResponse) -> dict[str, dict[str, Any]]:
    """The answers by question name. Probabilities keep the order of the options or levels."""
    answers = {}
    for name, question in sorted(request.questions.items()):
        answer = response.answers.get(name, pb.Answer())
        if not _fits(question, answer):
            raise Refused(
                REFUSAL_REASON_INTERNAL,
                f"the response does not answer question {name!r}",
                "pair a response with its own request",
            )
        answers[name] = _from_answer(question, answer) | ({"unread": answer.unread} if answer.unread else {})
    return answers


def to_question(question: object, where: str = "the question") -> pb.Question:
    if not isinstance(question, Mapping):
        raise invalid(
            f"{where} is not an object", 'write {"type": ..., "instructions": ..., "criteria": ...}'
        )
    for key in question:
        if key not in _QUESTION_KEYS:
            raise invalid(f"{where} has the unknown key {key!r}", "use type, instructions and criteria")
    instructions = to_content(question.get("instructions"), f"the instructions of {where}")
    criteria = question.get("criteria")
    match question.get("type"):
        case "noul":
            return pb.Question(instructions=instructions, noul=_to_noul(criteria, where))
        case "choice":
            return pb.Question(instructions=instructions, choice=_to_choice(criteria, where))
        case "score":
            return pb.Question(instructions=instructions, score=_to_score(criteria, where))
        case other:
            problem = "no type" if other is None else f"the unknown type {other!r}"
            raise invalid(f"{where} has {problem}", 'set type to "noul", "choice" or "score"')


def _to_noul(criteria: object, where: str) -> pb.Noul:
    if criteria is None:
        return pb.Noul()
    if not isinstance(criteria, Mapping) or not set(criteria) <= {"true", "false"}:
        raise invalid(
            f"the criteria of {where} do not fit a noul",
            'write {"true": ..., "false": ...} with the keys as text, or leave them out',
        )
    return pb.Noul(
        if_true=to_content(criteria.get("true"), f"criterion 'true' of {where}"),
        if_false=to_content(criteria.get("false"), f"criterion 'false' of {where}"),
    )


def _to_choice(criteria: object, where: str) -> pb.Choice:
    if not isinstance(criteria, Mapping):
        raise invalid(
            f"the criteria of {where} do not fit a choice",
            "map each option's name to its description, or to null",
        )
    return pb.Choice(
        options=[
            pb.Option(
                name=_name(name, f"an option of {where}"),
                description=to_content(description, f"option {name!r} of {where}"),
            )
            for name, description in criteria.items()
        ]
    )


def _to_score(criteria: object, where: str) -> pb.Score:
    if not isinstance(criteria, list | tuple):
        raise invalid(f"the criteria of {where} do not fit a score", "list the levels, lowest first")
    return pb.Score(
        levels=[
            to_content(level, f"level {index} of {where}") or pb.Content()
            for index, level in enumerate(criteria)
        ]
    )


def _name(name: object, owner: str) -> str:
    if not isinstance(name, str) or storable(name) != name:
        raise invalid(f"{owner} has the name {name!r}, which is not valid text", "name it with a string")
    return name


def to_content(value: object, where: str) -> pb.Content | None:
    if value is None:
        return None
    if isinstance(value, str):
        return pb.Content(text=storable(value))
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(
            f"{where} cannot be written as JSON ({one_line(error)})",
            "use text, finite numbers, booleans, None, lists and dicts",
        ) from None
    return pb.Content(json=storable(text).encode())


def _from_content(content: pb.Content) -> object:
    return json.loads(content.json) if content.HasField("json") else content.text


def _fits(question: pb.Question, answer: pb.Answer) -> bool:
    return (
        question.WhichOneof("kind") == answer.WhichOneof("kind")
        and {option.name for option in question.choice.options} == set(answer.choice.probabilities)
        and len(question.score.levels) == len(answer.score.probabilities)
    )


def _from_answer(question: pb.Question, answer: pb.Answer) -> dict[str, Any]:
    if answer.HasField("noul"):
        return {"type": "noul", "noul": answer.noul.noul}
    if answer.HasField("choice"):
        return {
            "type": "choice",
            "choice": answer.choice.choice,
            "probabilities": {
                option.name: answer.choice.probabilities[option.name] for option in question.choice.options
            },
            "confidence": answer.choice.confidence,
        }
    return {
        "type": "score",
        "score": answer.score.score,
        "probabilities": {str(index): p for index, p in enumerate(answer.score.probabilities)},
        "legend": {str(index): _from_content(level) for index, level in enumerate(question.score.levels)},
        "confidence": answer.score.confidence,
    }


_NOUL_WORDS = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}
# A spreadsheet may save 3 as 3.0 or 3,00. With three zeros it could be three thousand.
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(?:[.,]00?)?")


def to_row(row: Mapping[str, Any], question: pb.Question | None, origin: str) -> pb.Row:
    """Takes its `state` and `label`, and with no question given, its `question`. Nothing else is read."""
    try:
        if not isinstance(row, Mapping):
            raise invalid("it is not an object", 'write {"state": ..., "label": ...}')
        state, label = _required(row, "state"), _required(row, "label")
        own = None
        if question is None:
            if row.get("question") is None:
                raise invalid("it has no question", "give one for all the rows, or one in each")
            question = own = to_question(row["question"])
        return pb.Row(
            state=to_content(state, "the state"),
            label=to_label(label, question),
            origin=storable(origin),
            question=own,
        )
    except Refused as refused:
        raise Refused(refused.reason, f"{origin}: {refused.message}", refused.way_out) from None


def to_label(label: object, question: pb.Question) -> str:
    """The outcome that it stands for. One that stands for none is left for the judge to refuse."""
    if not isinstance(label, str | int | float):
        raise invalid("the label is not one value", "give text, a number, true or false")
    text = storable(str(label))
    match question.WhichOneof("kind"):
        case "noul":
            return _NOUL_WORDS.get(_plain(text), text)
        case "choice":
            names = [option.name for option in question.choice.options]
            alike = [] if text in names else [name for name in names if _plain(name) == _plain(text)]
            return alike[0] if len(alike) == 1 else text
    return _to_level(text, question.score) if isinstance(label, str) else _plain(text)


def _to_level(text: str, score: pb.Score) -> str:
    plain = _plain(text)
    by_number = {str(index) for index in range(len(score.levels))} & {plain}
    by_wording = {str(index) for index, level in enumerate(score.levels) if _plain(level.text) == plain}
    meanings = sorted(by_number | by_wording)
    if len(meanings) > 1:
        raise invalid(
            f"the label {text!r} could be level {' or '.join(meanings)}, counted from 0",
            "describe each level in words of its own, or give the label as a JSON number",
        )
    return meanings[0] if meanings else text


def _plain(text: str) -> str:
    text = " ".join(text.split()).casefold()
    number = _WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def _required(row: Mapping[str, Any], name: str) -> object:
    value = row.get(name)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise invalid(f"it has no {name}", "fill it in, or remove the row")
    return value
