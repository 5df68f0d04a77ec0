import asyncio
import io
import sys
import threading
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from pilothouse.config._judge import JudgeConfig
from pilothouse.errors import Refused
from pilothouse_judge.engines.base import ActiveHead, Source
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.engines.local.head import pack, unpack
from pilothouse_judge.engines.local.nli import hypotheses_of
from pilothouse_judge.questions import Choice, Example, Noul, Score, outcome_names, question_key
from pilothouse_judge.training.pipeline import hold_out, to_rows
from pilothouse_judge.training.trainer import Trainer

# The names say nothing, so only a head can tell them apart.
DESKS = Choice("Which desk?", {"a": None, "b": None, "c": None})
TOPICS = {
    "a": ["my invoice", "a double charge", "my refund", "the payment", "my last bill"],
    "b": ["my parcel", "a late delivery", "the courier", "a lost package", "the shipment"],
    "c": ["my password", "signing in", "a locked account", "the login code", "my username"],
}
FRAMES = ["Help with {}", "I have a problem with {}", "Who handles {}?", "Please check {}", "About {}"]
EXAMPLES = [
    Example(frame.format(topic), label) for label in TOPICS for topic in TOPICS[label] for frame in FRAMES
]
PARCEL = "The package was never delivered"
STRAY = "Jupiter has dozens of moons"


class Learner:
    """An engine that serves whatever it was taught last."""

    def __init__(self, folder):
        self.engine = LocalEngine(JudgeConfig(), folder, self)
        self.trainer = Trainer(self.engine)
        self.heads = {}

    async def active_head(self, key):
        return self.heads.get(key)

    def serve(self, question, data):
        self.heads[question_key(question)] = ActiveHead(f"v{hash(data)}", data)

    async def teach(self, question, examples, current=None, **options):
        trained = await self.trainer.train(question, examples, current, **options)
        self.serve(question, trained.data)
        return trained

    async def ask(self, state, question):
        probabilities = (await self.engine.judge(state, {"q": question})).probabilities["q"]
        assert sum(probabilities) == pytest.approx(1)
        return dict(zip(outcome_names(question), probabilities, strict=True))

    async def choose(self, state, question):
        answer = await self.ask(state, question)
        return max(answer, key=answer.get)


@pytest.fixture
async def learner(encoder_files, tmp_path):
    learner = Learner(tmp_path)
    yield learner
    await learner.engine.close()
    learner.trainer.close()


async def test_a_head_beats_the_untaught_answer_and_is_named_as_the_source(learner):
    trained = await learner.teach(DESKS, EXAMPLES)
    assert trained.trained_rows + trained.quality.rows == len(EXAMPLES)
    assert trained.quality.log_loss < trained.current_quality.log_loss / 2
    assert await learner.choose(PARCEL, DESKS) == "b"
    judgement = await learner.engine.judge(PARCEL, {"q": DESKS, "other": replace(DESKS, instructions="Who?")})
    version = learner.heads[question_key(DESKS)].version
    assert judgement.sources == {"q": Source("local", version), "other": Source("local", "untaught")}


async def test_the_order_of_options_does_not_matter(learner):
    await learner.teach(DESKS, EXAMPLES)
    shuffled = replace(DESKS, options=dict.fromkeys("bca"))
    assert await learner.ask(PARCEL, shuffled) == pytest.approx(await learner.ask(PARCEL, DESKS), abs=1e-5)


async def test_the_same_examples_in_any_order_or_number_teach_the_same_head(learner):
    first = await learner.teach(DESKS, EXAMPLES)
    second = await learner.teach(DESKS, EXAMPLES[::-1] * 2, first.data)
    assert second.trained_rows == first.trained_rows
    assert second.quality == second.current_quality == first.quality


async def test_rows_that_the_current_head_saw_are_not_held_out(learner):
    few = EXAMPLES[::4]
    first = await learner.teach(DESKS, few)
    assert first.quality is None
    _, held = hold_out(to_rows(EXAMPLES, "abc", []), set(unpack(first.data).seen.tolist()))
    assert held
    assert not {row.text for row in held} & {example.state for example in few}


async def test_an_option_without_examples_is_still_chosen(learner):
    question = replace(DESKS, options={**DESKS.options, "astronomy": "Planets, moons and stars"})
    await learner.teach(question, EXAMPLES)
    assert [await learner.choose(state, question) for state in (STRAY, PARCEL)] == ["astronomy", "b"]


@pytest.mark.parametrize("name", ["none", "out_of_scope"])
@pytest.mark.parametrize("examples", [[], EXAMPLES[::25], EXAMPLES], ids=["untaught", "one each", "many"])
async def test_a_catch_all_needs_no_examples(learner, name, examples):
    options = {"a": "Invoices and refunds", "b": "Parcels and delivery", name: None, "c": "Passwords"}
    question = replace(DESKS, options=options)
    if examples:
        await learner.teach(question, examples)
    assert [await learner.choose(state, question) for state in (STRAY, PARCEL)] == [name, "b"]


async def test_a_scale_is_learned_in_order(learner):
    question = Score("How good?", ["x", "y", "z"])
    words = [["awful", "terrible", "bad"], ["average", "okay", "ordinary"], ["great", "superb", "wonderful"]]
    things = ["meal", "room", "film", "trip", "book"]
    rows = [Example(f"The {t} was {w}", str(n)) for n in range(3) for t, w in product(things, words[n])]
    await learner.teach(question, rows)
    assert [await learner.choose(f"The show was {each[0]}", question) for each in words] == ["0", "1", "2"]


async def test_contradictory_examples_give_an_unsure_head(learner):
    question = Noul("Is it so?", None, None)
    await learner.teach(
        question, [replace(row, label=label) for row in EXAMPLES for label in ("true", "false")]
    )
    assert (await learner.ask(EXAMPLES[0].state, question))["true"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "no examples"),
        (EXAMPLES[:5], "every example is labelled 'a'"),
        ([Example("x", "d")], "'d' is not"),
    ],
)
async def test_examples_that_cannot_teach_are_refused(learner, examples, message):
    with pytest.raises(Refused, match=message):
        await learner.teach(DESKS, examples)


async def test_a_head_reads_only_its_fields_and_hands_them_on(learner):
    rows = [replace(row, state={"text": row.state, "aside": row.label}) for row in EXAMPLES]
    first = await learner.teach(DESKS, rows, fields=["text"])
    await learner.teach(DESKS, rows, first.data)
    assert await learner.ask({"text": PARCEL, "aside": "my invoice"}, DESKS) == await learner.ask(
        PARCEL, DESKS
    )


async def test_the_end_of_a_long_state_is_read(learner):
    await learner.teach(DESKS, EXAMPLES)
    filler = "Thank you for your time today. " * 60
    endings = {label: filler + ", ".join(topics) for label, topics in TOPICS.items()}
    answers = {label: await learner.ask(state, DESKS) for label, state in endings.items()}
    assert all(max(answers, key=lambda ending: answers[ending][label]) == label for label in TOPICS)


def _of_another_encoder(data):
    head = unpack(data)
    return pack(replace(head, encoder="other/model", fingerprint=head.fingerprint[::-1]))


def _pickled(_):
    buffer = io.BytesIO()
    np.savez(buffer, about=np.array([{}], dtype=object))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (_of_another_encoder, "another encoder, other/model"),
        (lambda data: data[:99], "damaged"),
        (_pickled, "damaged"),
    ],
)
async def test_an_unusable_head_is_passed_over_with_one_warning(learner, caplog, spoil, reason):
    untaught = await learner.ask(PARCEL, DESKS)
    spoiled = spoil((await learner.teach(DESKS, EXAMPLES)).data)
    learner.serve(DESKS, spoiled)
    assert [await learner.ask(PARCEL, DESKS) for _ in range(2)] == [untaught] * 2
    (warning,) = caplog.messages
    assert reason in warning
    assert "teach it again" in warning
    await learner.teach(DESKS, EXAMPLES, spoiled)
    assert await learner.choose(PARCEL, DESKS) == "b"


async def test_training_lets_answers_through_and_ends_when_cancelled(learner):
    entered, may_go_on, reports = threading.Event(), threading.Event(), []

    def progress(*report):
        reports.append(report)
        entered.set()
        may_go_on.wait()

    training = asyncio.create_task(learner.trainer.train(DESKS, EXAMPLES, None, progress))
    try:
        await asyncio.to_thread(entered.wait)
        assert set(await learner.ask(PARCEL, DESKS)) == set("abc")
        training.cancel()
        await asyncio.wait([training])
    finally:
        may_go_on.set()
    # This takes long enough for the cancelled run to report again, had it gone on.
    await learner.teach(DESKS, EXAMPLES)
    assert [report[:2] for report in reports] == [("reading", 1)]


async def test_a_question_that_needs_reasoning_comes_out_near_even(learner):
    answer = await learner.ask("Can a sloth outrun a cheetah?", Noul("Is the answer yes?", None, None))
    assert answer["true"] == pytest.approx(0.5, abs=0.1)


async def test_a_missing_nli_extra_is_one_clear_line(encoder_files, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    engine = LocalEngine(JudgeConfig(nli="some/model"), tmp_path)
    with pytest.raises(Refused, match="the nli extra is not installed"):
        await engine.warm()
    await engine.close()


def test_the_nli_model_takes_only_outcomes_that_are_statements():
    assert hypotheses_of(Score(None, ["Calm", "It is urgent."])) == ["This is calm.", "It is urgent."]
    assert hypotheses_of(Noul("Is it?", "It is.", None)) == hypotheses_of(DESKS) == []


async def test_a_head_for_commands_learns_that_an_argument_turns_a_listing_into_a_write(learner):
    question = Noul("Does it only read?", None, None)
    nouns = ["tag", "branch", "remote", "alias", "label", "hook", "volume", "zone"]
    names = iter(
        f"{first}{second}" for first, second in product("bcdfghjklm", ["ax", "ek", "im", "op", "uz"])
    )
    examples = [
        Example(f"vcs {noun} {flag} {name}".strip(), "false" if name else "true")
        for noun, flag in product(nouns, ["-q", "-v"])
        for name in ("", next(names))
    ]
    trained = await learner.teach(question, examples, measured=False)
    head = unpack(trained.data)
    sure = (await learner.ask("vcs widget -x", question))["true"]
    assert sure > 0.5 > (await learner.ask("vcs widget -x release", question))["true"]
    learner.serve(question, pack(replace(head, reads_commands=False)))
    assert (await learner.ask("vcs widget -x", question))["true"] < sure


async def test_prose_with_a_stray_flag_is_not_read_as_commands(learner):
    trained = await learner.teach(DESKS, [*EXAMPLES, Example("login -v fails", "c")], measured=False)
    assert not unpack(trained.data).reads_commands
