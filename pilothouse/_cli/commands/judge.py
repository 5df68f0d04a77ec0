"""`pilothouse judge`: asks, evaluates and teaches the judge, and chooses which of its heads serve."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pilothouse._cli.connection import judge_client
from pilothouse._cli.inputs import message_from
from pilothouse._cli.labelled_rows import Columns, read_question, read_rows
from pilothouse._cli.options import AsJson, Encoding, Target
from pilothouse._cli.render import plot as plots
from pilothouse._cli.render.listings import answerers, local_time
from pilothouse._cli.render.output import Output, ProgressLine
from pilothouse._common import system_one
from pilothouse._common.decoding import UTF8
from pilothouse.errors import invalid, one_line
from pilothouse.v1 import judge_pb2 as pb

_PANEL = "Rows"
_QUESTION = Option(
    "--question",
    metavar="FILE",
    help="A file that holds the question, as System One JSON.",
    show_default=False,
)
QuestionFile = Annotated[Path, _QUESTION]
OptionalQuestionFile = Annotated[Path | None, _QUESTION]
Key = Annotated[
    str,
    Option(
        "--key",
        metavar="KEY",
        help="The question's key from `judge heads`, instead of --question.",
        show_default=False,
    ),
]
Force = Annotated[
    bool, Option("--force", help="Serve the new head even if it is no better. Not for the guard's.")
]
RowsFile = Annotated[
    Path, Argument(metavar="ROWS", help="A JSONL or CSV file with a state and a label in each row.")
]
StateColumn = Annotated[
    str, Option(metavar="NAME", help="The column or key that has the state.", rich_help_panel=_PANEL)
]
LabelColumn = Annotated[
    str, Option(metavar="NAME", help="The column or key that has the label.", rich_help_panel=_PANEL)
]
_BAR_WIDTH = 40


async def ask(
    target: Target,
    state: Annotated[str, Argument(metavar="STATE", help="The text to judge, or - to read it from stdin.")],
    question: QuestionFile,
    json_state: Annotated[bool, Option("--json-state", help="Read the state as JSON, not as text.")] = False,
    encoding: Encoding = UTF8,
) -> None:
    """Ask a question about a text, and print the answer as System One JSON."""
    asked = read_question(question)
    text = await message_from(state, encoding)
    request = system_one.to_request(_parse_state(text) if json_state else text, {"question": asked})
    out = Output()
    async with judge_client(target) as client:
        await client.load_judge(asked, on_progress=ProgressLine(out))
        response = await client.decide_raw(request)
    out.json(system_one.to_answers(request, response)["question"])


async def load(target: Target) -> None:
    """Download the encoder and the reader now, so that no question waits for them."""
    out = Output()
    async with judge_client(target) as client:
        await client.load_judge(on_progress=ProgressLine(out))
    out.line("The judge is ready.")


def _parse_state(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid(
            f"the state is not valid JSON ({one_line(error)})", "correct it, or leave --json-state out"
        ) from None


async def evaluate(
    target: Target,
    rows: RowsFile,
    question: OptionalQuestionFile = None,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save the reliability diagram as SVG. PNG and PDF need the plot extra."),
    ] = None,
    state_column: StateColumn = "state",
    label_column: LabelColumn = "label",
    encoding: Encoding = UTF8,
    as_json: AsJson = False,
) -> None:
    """Measure the judge's accuracy and calibration on labelled rows.

    Without --question, each row must have its own question.
    """
    if plot:
        plots.check_destination(plot)
    asked = read_question(question) if question else None
    labelled = read_rows(rows, asked, Columns(state_column, label_column), encoding)
    out = Output()
    async with judge_client(target) as client:
        await client.load_judge(asked, on_progress=ProgressLine(out))
        evaluation = await client.evaluate(asked, labelled, on_progress=ProgressLine(out))
    if as_json:
        out.proto_json(evaluation)
    else:
        _write_evaluation(out, evaluation)
    if plot:
        plots.draw(evaluation, plot)
        out.notice(f"Drew {plot}.")


def _write_evaluation(out: Output, evaluation: pb.Evaluation) -> None:
    out.line(f"On {evaluation.quality.rows:,} rows:")
    _write_quality(out, {answerers(evaluation.answered_by): evaluation.quality})
    for reason, count in sorted(evaluation.unread.items()):
        out.line(f"{count:,} of them went unread, and the encoder answered alone: {reason}.")
    out.line("\nCoverage against error, if only answers of at least this probability are used:")
    rows = [
        (f"{each.threshold:.2f}", f"{each.coverage:.1%}", f"{each.error:.1%}" if each.coverage else "-")
        for each in evaluation.coverage
    ]
    out.table(("THRESHOLD", "COVERAGE", "ERROR"), rows)
    out.line("\nReliability. Where the judge is calibrated, the accuracy (#) ends at its probability (|):")
    bins = [
        (f"{each.low:.1f} to {each.high:.1f}", f"{each.rows:,}", f"{each.accuracy:.1%}", _bar(each))
        for each in evaluation.reliability
    ]
    out.table(("PROBABILITY", "ROWS", "ACCURACY", f"0{'1':>{_BAR_WIDTH - 1}}"), bins)


def _bar(each: pb.ReliabilityBin) -> str:
    bar = ("#" * round(each.accuracy * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
    mark = max(1, round(each.probability * _BAR_WIDTH))
    return f"{bar[: mark - 1]}|{bar[mark:]}"


async def teach(
    target: Target,
    rows: RowsFile,
    question: QuestionFile,
    force: Force = False,
    replace: Annotated[bool, Option("--replace", help="Drop the rows that were taught before.")] = False,
    state_column: StateColumn = "state",
    label_column: LabelColumn = "label",
    encoding: Encoding = UTF8,
    as_json: AsJson = False,
) -> None:
    """Add labelled rows to a question, and train a head (a small classifier) on all of its rows."""
    asked = read_question(question)
    labelled = read_rows(rows, asked, Columns(state_column, label_column), encoding)
    out = Output()
    async with judge_client(target) as client:
        lesson = await client.teach(
            asked, labelled, force=force, replace=replace, on_progress=ProgressLine(out)
        )
    _write_lesson(out, lesson, as_json)


async def learn(
    target: Target,
    question: OptionalQuestionFile = None,
    key: Key = "",
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Train a new head on the labels that a question has collected from feedback."""
    named = _named_question(question, key)
    out = Output()
    async with judge_client(target) as client:
        lesson = await client.learn(named, force=force, on_progress=ProgressLine(out))
    _write_lesson(out, lesson, as_json)


def _write_lesson(out: Output, lesson: pb.Lesson, as_json: bool) -> None:
    if as_json:
        out.proto_json(lesson)
        return
    out.line(f"Trained {lesson.version} of question {lesson.question_key} from {lesson.labels:,} labels.")
    if lesson.HasField("quality"):
        by_head = {lesson.version: lesson.quality}
        if lesson.HasField("previous_quality"):
            by_head[answerers([lesson.compared_with or lesson.previous_version])] = lesson.previous_quality
        out.line(f"On {lesson.quality.rows:,} held-out rows:")
        _write_quality(out, by_head)
    else:
        out.line("There are too few rows to hold any out, so its accuracy and calibration are unknown.")
    if lesson.promoted:
        out.line(f"Promoted {lesson.version}: {lesson.reason}.")
    else:
        out.line(f"Not promoted: {lesson.reason}.")
        out.line(f"To serve it: pilothouse judge promote {lesson.version} --key {lesson.question_key}")


def _write_quality(out: Output, by_head: Mapping[str, pb.Quality]) -> None:
    headings = ["HEAD", "ACCURACY", "MACRO-F1", "ECE", "BRIER", "LOG LOSS"]
    if any(quality.HasField("spearman") for quality in by_head.values()):
        headings.append("SPEARMAN")
    rows = []
    for head, quality in by_head.items():
        measures = [quality.macro_f1, quality.ece, quality.brier, quality.log_loss]
        measures += [quality.spearman] if quality.HasField("spearman") else []
        rows.append([head, f"{quality.accuracy:.1%}", *(f"{measure:.3f}" for measure in measures)])
    out.table(headings, rows)


async def heads(
    target: Target, question: OptionalQuestionFile = None, key: Key = "", as_json: AsJson = False
) -> None:
    """List the trained heads of one question or of all, and show which are serving."""
    named = _named_question(question, key) if question or key else None
    async with judge_client(target) as client:
        found = await client.heads(named)
    out = Output()
    if not found:
        out.notice("The judge has stored no question yet.")
    for index, one in enumerate(found):
        if as_json:
            out.proto_json(one)
            continue
        if index:
            out.line()
        out.line(f"{one.question_key}  {one.summary}", "bold")
        out.line(f"Serving {one.serving}. Labels: {one.labels:,}.")
        if one.heads:
            headings = ("", "HEAD", "TAUGHT BY", "TRAINED", "ROWS", "HELD OUT", "ACCURACY", "ECE")
            out.table(headings, (_head_cells(head, one.serving) for head in one.heads))


async def promote(
    target: Target,
    version: Annotated[
        str,
        Argument(
            metavar="VERSION",
            help="A version such as v3; untaught for no head; or shipped for the built-in one.",
        ),
    ],
    question: OptionalQuestionFile = None,
    key: Key = "",
) -> None:
    """Serve another version of a question's head."""
    named = _named_question(question, key)
    async with judge_client(target) as client:
        _say_what_serves(await client.promote(named, version))


async def rollback(target: Target, question: OptionalQuestionFile = None, key: Key = "") -> None:
    """Undo a question's last promotion."""
    named = _named_question(question, key)
    async with judge_client(target) as client:
        _say_what_serves(await client.rollback(named))


def _named_question(file: Path | None, key: str) -> dict[str, Any] | str:
    if bool(file) == bool(key):
        problem = "the question is named twice" if key else "no question is named"
        raise invalid(
            problem, "pass either --question FILE, or --key with a key from `pilothouse judge heads`"
        )
    return read_question(file) if file else key


def _say_what_serves(question: pb.QuestionHeads) -> None:
    Output().line(f"Question {question.question_key} is now served by {question.serving}.")


def _head_cells(head: pb.Head, serving: str) -> list[str]:
    mark = "*" if head.version == serving else ""
    cells = [
        mark,
        head.version,
        head.teacher,
        f"{local_time(head.create_time):%Y-%m-%d %H:%M}",
        f"{head.trained_rows:,}",
        f"{head.quality.rows:,}",
    ]
    if head.HasField("quality"):
        cells += [f"{head.quality.accuracy:.1%}", f"{head.quality.ece:.3f}"]
    return cells
