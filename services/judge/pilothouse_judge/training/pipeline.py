"""One training run: hold out some examples, fit and calibrate a head on the rest, and measure it.

It blocks, and ends early when `progress` raises.
"""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from pilothouse.errors import invalid
from pilothouse.v1 import judge_pb2 as pb
from pilothouse_judge.engines.base import UNTAUGHT
from pilothouse_judge.engines.local.features import (
    Array,
    Vocabulary,
    are_commands,
    state_text,
    unit_rows,
    with_command_grams,
)
from pilothouse_judge.engines.local.head import Calibration, Ensemble, Head, UnusableHead, pack, unpack
from pilothouse_judge.engines.local.loaded import LoadedEngine
from pilothouse_judge.engines.local.untaught import Untaught
from pilothouse_judge.evaluation import quality, reliability
from pilothouse_judge.progress import Progress
from pilothouse_judge.questions import PEOPLE, READER, UPSTREAM, Example
from pilothouse_judge.training.fitting import (
    Table,
    calibrate_choice,
    calibrate_scale,
    fit_ensemble,
    gram_matrix,
)

# This share is held out, up to about this many rows, and nothing if it comes to fewer than the least.
HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 400
LEAST_HELD_OUT = 8
_HASHES = 2**32

# These bound a head's size and a run's memory.
MOST_NGRAM_WEIGHTS = 1_200_000
MOST_NGRAMS = 60_000
SCORED_AT_ONCE = 1000
FOLDS = 5
# With more rows than this, fewer folds calibrate as well.
MANY_ROWS = 4000
FOLDS_OF_MANY_ROWS = 3
# Beside a model's answers, a person's label counts for enough rows to match them all, within these bounds.
PEOPLES_WEIGHT = (4, 20)
# A head that is less sure of people's labels would leave their states to the model.
_SURE_LOG_LOSS = 0.1


@dataclass(frozen=True)
class TrainedHead:
    """A new head as `pack` gave it, and how good it is."""

    data: bytes
    trained_rows: int
    # Both are on held-out rows that neither head had seen, and None if there were too few to hold any out.
    quality: pb.Quality | None
    # Of the head that was passed as the current one, or else of the untaught answer.
    current_quality: pb.Quality | None
    # Of the new head, on those rows.
    reliability: Sequence[pb.ReliabilityBin] = ()
    # Those rows. They are only people's if there are enough of them.
    held_out: Sequence[Example] = ()
    # See `heads` in store/tables.py.
    teacher: str = PEOPLE
    # It learned from a model too, and does worse on people's labels than the current head.
    overrules_people: bool = False
    # The new head's pick for each of those rows.
    picks: Sequence[str] = ()
    # What `current_quality` is of, unless that is the current head: UNTAUGHT or READER.
    compared_with: str = ""
    # With the reader, whether the new head is right on each held-out row that the reader gets right.
    right_where_reader_is: Sequence[bool] = ()


@dataclass(frozen=True, order=True)
class Row:
    # Of the text alone, so a state falls on the same side in every run, whatever its label.
    hash: int
    text: str
    label: str
    teacher: str

    @staticmethod
    def of(example: Example, fields: Sequence[str]) -> "Row":
        text = state_text(example.state, fields)
        return Row(_hash(text), text, example.label, example.teacher)

    @property
    def may_be_held_out(self) -> bool:
        return self.hash < HELD_OUT_SHARE * _HASHES


@dataclass(frozen=True)
class Task:
    """A question, and the engine whose encoder it is trained on."""

    engine: LoadedEngine
    names: list[str]
    ordinal: bool
    untaught: Untaught


def train_head(
    task: Task,
    examples: Sequence[Example],
    current_data: bytes | None,
    fields: Sequence[str] | None,
    progress: Progress,
    measured: bool,
) -> TrainedHead:
    current, inherited = None, []
    if current_data:
        # A head that cannot serve is not compared with, but still says which fields to read.
        with suppress(UnusableHead):
            inherited = unpack(current_data).fields
            current = task.engine.open_head(current_data, task.names)
    fields = inherited if fields is None else list(fields)
    rows = to_rows(examples, task.names, fields)
    old_rows = _as_read_by(current, examples, fields)
    seen = set(current.seen.tolist()) if current else set()
    known = {row.hash for row in rows if old_rows.get(row.text, row).hash in seen}
    training, held = hold_out(rows, known) if measured else (rows, [])
    of_people = [row for row in held if row.teacher == PEOPLE]
    is_tested_by_people = len(of_people) >= LEAST_HELD_OUT
    # People's labels are the test if there are enough of them. The rest is worth more in training.
    tested = {row.hash for row in held if (row.teacher == PEOPLE) == is_tested_by_people}
    training = sorted([*training, *(row for row in held if row.hash not in tested)])
    held = [row for row in held if row.hash in tested]
    teacher = _teacher_of(rows, is_tested_by_people)
    # The other cores are for serving.
    with threadpool_limits(1):
        data = pack(_train(task, training, fields, progress))
    if not held:
        return TrainedHead(data, len(training), None, None, teacher=teacher)
    # Measured as it will be served, after rounding.
    head = unpack(data)

    def compare(some: Sequence[Row]) -> tuple[pb.Quality, pb.Quality, list[pb.ReliabilityBin], Array]:
        new = _answers(task, head, some, partial(progress, "measuring"))
        as_old = [replace(row, text=old_rows.get(row.text, row).text) for row in some]
        old = _answers(task, current, as_old, partial(progress, "comparing"))
        truth = [task.names.index(row.label) for row in some]
        measure = partial(quality, outcomes=truth, ordinal=task.ordinal)
        return measure(new), measure(old), reliability(new, truth), new.argmax(axis=1)

    overrules = False
    if current and teacher != PEOPLE and (corrections := [row for row in training if row.teacher == PEOPLE]):
        of_new, of_current, *_ = compare(corrections[:MOST_HELD_OUT])
        is_less_sure = of_new.log_loss > max(of_current.log_loss, _SURE_LOG_LOSS)
        overrules = of_new.accuracy < of_current.accuracy or is_less_sure
    states = {state_text(each.state, fields): each.state for each in examples}
    held_out = [Example(states[row.text], row.label, row.teacher) for row in held]
    of_new, of_current, bins, picked = compare(held)
    picks, rival = [task.names[at] for at in picked], "" if current else UNTAUGHT
    return TrainedHead(
        data, len(training), of_new, of_current, bins, held_out, teacher, overrules, picks, rival
    )


def _teacher_of(rows: Sequence[Row], is_tested_by_people: bool) -> str:
    teachers = {row.teacher for row in rows}
    if READER in teachers:
        return READER
    return UPSTREAM if UPSTREAM in teachers and not is_tested_by_people else PEOPLE


def _as_read_by(current: Head | None, examples: Sequence[Example], fields: list[str]) -> dict[str, Row]:
    """By the text that the new head reads. Empty unless the current head reads other fields."""
    if current is None or current.fields == fields:
        return {}
    return {state_text(each.state, fields): Row.of(each, current.fields) for each in examples}


def _train(task: Task, rows: Sequence[Row], fields: list[str], progress: Progress) -> Head:
    commands = are_commands([row.text for row in rows])
    table, vocabulary = _tabulate(task, rows, commands, progress)
    count = FOLDS if len(rows) <= MANY_ROWS else FOLDS_OF_MANY_ROWS
    # The outcomes' own texts end the table. They belong to no fold, and so are always trained on.
    folds = np.array([row.hash % count for row in rows] + [-1] * (len(table.labels) - len(rows)))

    def fit(part: Table, done: int) -> Ensemble:
        return fit_ensemble(part, task.ordinal, partial(progress, "training", done, count + 1))

    # All fitting comes before any scoring, so that the two never need their memory at once.
    ensemble = fit(table, 0)
    by_fold = {
        fold: fit(table.take(np.flatnonzero(folds != fold)), fold + 1)
        for fold in np.unique(folds[: len(rows)]).tolist()
    }
    calibration = _calibrate(
        task, _out_of_fold_scores(table, folds[: len(rows)], by_fold), table.labels[: len(rows)]
    )
    progress("training", count + 1, count + 1)
    return Head(
        encoder=task.engine.name,
        fingerprint=task.engine.fingerprint,
        names=task.names,
        fields=fields,
        counts=np.bincount(table.labels[: len(rows)], minlength=len(task.names)),
        seen=np.array([row.hash for row in rows if row.may_be_held_out], dtype=np.uint32),
        vocabulary=vocabulary,
        ensemble=ensemble,
        calibration=calibration,
        reads_commands=commands,
    )


def _tabulate(
    task: Task, rows: Sequence[Row], commands: bool, progress: Progress
) -> tuple[Table, Vocabulary]:
    texts = [row.text for row in rows] + list(task.untaught.outcomes.texts)
    embeddings = np.empty((len(texts), len(task.engine.fingerprint)), dtype=np.float32)
    priors = np.empty((len(texts), len(task.names)), dtype=np.float32)
    documents = []
    for at, text in enumerate(texts):
        features = task.engine.example_features(text)
        embeddings[at], priors[at] = unit_rows(features.windows.sum(axis=0)), task.untaught.logits(features)
        documents.append(with_command_grams(features.grams, text) if commands else features.grams)
        progress("reading", min(at + 1, len(rows)), len(rows))
    vocabulary = Vocabulary.of(documents, min(MOST_NGRAMS, MOST_NGRAM_WEIGHTS // len(task.names)))
    labels = np.array([*(task.names.index(row.label) for row in rows), *range(len(task.names))])
    weights = np.pad(_weights(rows), (0, len(task.names)), constant_values=1)
    return Table(embeddings, gram_matrix(documents, vocabulary), priors, labels, weights), vocabulary


def _weights(rows: Sequence[Row]) -> Array:
    of_people = np.array([row.teacher == PEOPLE for row in rows])
    weights = np.ones(len(rows), dtype=np.float32)
    if of_people.any() and not of_people.all():
        weights[of_people] = np.clip((~of_people).sum() / of_people.sum(), *PEOPLES_WEIGHT)
    return weights


def _out_of_fold_scores(table: Table, folds: Array, by_fold: Mapping[int, Ensemble]) -> Array:
    """For each row, the scores of the ensemble that was trained without its fold."""
    shape = table.take(np.arange(1)).scores(next(iter(by_fold.values()))).shape[1:]
    scores = np.empty((len(folds), *shape), dtype=np.float32)
    for fold, ensemble in by_fold.items():
        for rows in np.array_split(np.flatnonzero(folds == fold), len(folds) // SCORED_AT_ONCE + 1):
            scores[rows] = table.take(rows).scores(ensemble)
    return scores


def _calibrate(task: Task, scores: Array, labels: Array) -> Calibration:
    if task.ordinal:
        return calibrate_scale(scores, labels, len(task.names))
    return calibrate_choice(scores, labels, task.untaught.catch_all)


def _answers(
    task: Task, head: Head | None, rows: Sequence[Row], progress: Callable[[int, int], None]
) -> Array:
    answers = []
    for row in rows:
        features = task.engine.example_features(row.text)
        answers.append(
            head.probabilities(features, task.untaught, task.names)
            if head
            else task.untaught.probabilities(features)
        )
        progress(len(answers), len(rows))
    return np.array(answers)


def to_rows(examples: Sequence[Example], names: Collection[str], fields: Sequence[str]) -> list[Row]:
    """Sorted by hash. A repeated example counts once; a state with two labels keeps both.

    A model's answer is left out if a person labelled a state that reads the same.
    """
    labels = {example.label for example in examples}
    if unknown := sorted(labels.difference(names)):
        raise invalid(
            f"the label {unknown[0]!r} is not an outcome of the question", "correct it, or add the option"
        )
    if len(labels) < 2:
        found = f"every example is labelled {labels.pop()!r}" if labels else "there are no examples"
        raise invalid(found, "give examples of at least two outcomes")
    rows = {Row.of(example, fields) for example in examples}
    labelled = {row.hash for row in rows if row.teacher == PEOPLE}
    return sorted(row for row in rows if row.teacher == PEOPLE or row.hash not in labelled)


def hold_out(rows: Sequence[Row], seen: Collection[int]) -> tuple[list[Row], list[Row]]:
    """Rows to train on, and rows to hold out. None of the latter is among the hashes `seen`."""
    limit = min(HELD_OUT_SHARE, MOST_HELD_OUT / len(rows)) * _HASHES
    held = {row.hash for row in rows if row.hash < limit and row.hash not in seen}
    # An outcome's only examples are worth more in training.
    trained_labels = {row.label for row in rows if row.hash not in held}
    held -= {row.hash for row in rows if row.label not in trained_labels}
    if len(held) < LEAST_HELD_OUT:
        return list(rows), []
    return [row for row in rows if row.hash not in held], [row for row in rows if row.hash in held]


def _hash(text: str) -> int:
    """Salted, since rows may come from a split that was itself made by a plain hash of their text."""
    normal = " ".join(text.lower().split()).encode()
    return int.from_bytes(hashlib.blake2b(normal, digest_size=4, person=b"held-out").digest())
