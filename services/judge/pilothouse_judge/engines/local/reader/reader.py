"""Answers one question at a time with the reader, within the caller's time."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from pilothouse._common.system_one import NO_TIME_TO_READ
from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_OVERLOADED
from pilothouse_judge.engines.base import UNTAUGHT, Judgement, Source, reader_deadline
from pilothouse_judge.engines.local.features import state_text
from pilothouse_judge.engines.local.reader.foreign import (
    is_for_encoder,
    is_foreign,
    tempered_for_script,
    tempered_if_foreign,
)
from pilothouse_judge.engines.local.reader.loading import LoadedReader, Loader
from pilothouse_judge.engines.local.reader.passages import Similarities, shorten, spelt_out
from pilothouse_judge.engines.local.reader.probe import probe_prompt
from pilothouse_judge.engines.local.reader.prompts import make_prompt, subject_of
from pilothouse_judge.engines.local.reader.tokens import Inputs
from pilothouse_judge.questions import READER, Content, Question
from pilothouse_judge.tenancy import FairSemaphore, current_tenant

# A model cannot be said to have read a text of which it lacks more letters than this.
MOST_UNKNOWN = 0.2
# Of the state and the instructions. Flan-T5 was trained on up to 2,048.
MOST_TOKENS = 1024
MOST_INSTRUCTION_CHARACTERS = 2000
# So much of a state tells its language.
_IDENTIFIED_CHARACTERS = 2000


class _Unreadable(Exception):
    """Says why this state or question is beyond the reader."""


class _UnknownScript(_Unreadable):
    pass


class Reader:
    def __init__(self, loader: Loader, name: str, max_waiting: int) -> None:
        self._loader = loader
        self._name = name
        self._max_waiting = max_waiting
        self._waiting = Counter[str]()
        self._slot = FairSemaphore(1)

    async def improve(
        self,
        encoded: Judgement,
        state: Content,
        questions: Mapping[str, Question],
        similarities: Similarities,
    ) -> Judgement:
        """Replaces the encoder's answers to these questions. Each one that stays says why it was not read.

        A caller with no deadline waits for the reader, and gets Refused if it cannot be loaded.
        """
        probabilities, sources, tokens = dict(encoded.probabilities), dict(encoded.sources), 0
        deadline = reader_deadline.get()
        for name, question in questions.items():
            try:
                if deadline is not None and deadline <= asyncio.get_running_loop().time():
                    raise TimeoutError
                async with asyncio.timeout_at(deadline):
                    with self._admit():
                        loaded = await (
                            self._loader.wait() if deadline is None else self._loader.wait_briefly()
                        )
                        if is_for_encoder(question, encoded.model) and await is_foreign(
                            state_text(state)[:_IDENTIFIED_CHARACTERS], loaded.tokens
                        ):
                            raise _Unreadable("the state is not in English")
                        answer = await self._answer(
                            loaded, state, question, probabilities[name], similarities
                        )
            except TimeoutError:
                sources[name] = replace(sources[name], unread=NO_TIME_TO_READ)
            except _Unreadable as reason:
                sources[name] = replace(sources[name], unread=str(reason))
                if isinstance(reason, _UnknownScript):
                    probabilities[name] = tempered_for_script(probabilities[name], encoded.model)
            except Refused as refused:
                if deadline is None:
                    raise
                sources[name] = replace(sources[name], unread=refused.message)
            else:
                probabilities[name], sources[name] = answer[0], Source(READER, UNTAUGHT)
                tokens += answer[1]
        model = f"{encoded.model}+{self._name}" if tokens else encoded.model
        return Judgement(probabilities, model, encoded.input_tokens + tokens, sources)

    @contextmanager
    def _admit(self) -> Iterator[None]:
        """Holds a place for one request, or raises Refused."""
        tenant = current_tenant()
        if self._waiting[tenant] >= self._max_waiting:
            raise Refused(
                REFUSAL_REASON_OVERLOADED,
                f"the reader is overloaded, with {self._waiting[tenant]} requests of yours waiting",
                "try again shortly, teach the question, add a replica, or raise judge.max_waiting",
            )
        self._waiting[tenant] += 1
        try:
            yield
        finally:
            self._waiting -= Counter([tenant])

    async def _answer(
        self,
        loaded: LoadedReader,
        state: Content,
        question: Question,
        encoded: Sequence[float],
        similarities: Similarities,
    ) -> tuple[list[float], int]:
        """The probabilities, and the tokens read. `encoded` is the encoder's answer."""
        subject = subject_of(question)
        if question.instructions and len(subject) > MOST_INSTRUCTION_CHARACTERS:
            raise _Unreadable(f"the instructions have over {MOST_INSTRUCTION_CHARACTERS:,} characters")
        subject = subject[:MOST_INSTRUCTION_CHARACTERS]
        text = await shorten(spelt_out(state), subject, similarities)
        for part, name, fault in ((text, "state", _UnknownScript), (subject, "question", _Unreadable)):
            if loaded.tokens.unknown_share(part) > MOST_UNKNOWN:
                raise fault(f"the reader does not know the script of the {name}")
        prompt = make_prompt(text, question, np.array(encoded))
        if not loaded.tokens.can_spell(prompt):
            raise _Unreadable("the reader cannot spell the options, or tell them apart")
        probed, tokens = None, 0
        if loaded.probe and (short := probe_prompt(text, question)):
            inputs = loaded.tokens.for_pooling(short.text, short.spans)
            probed = loaded.probe.answer(short, np.array(await self._run(loaded, inputs)))
            tokens = len(inputs.tokens)
            if probed.max() >= short.least_probability:
                return await tempered_if_foreign(probed.tolist(), text, loaded.tokens), tokens
        inputs, answers = await asyncio.to_thread(loaded.tokens.inputs, prompt)
        if len(inputs.tokens) > MOST_TOKENS:
            raise _Unreadable(f"the prompt has over {MOST_TOKENS:,} tokens")
        read = answers.log_probabilities(await self._run(loaded, inputs))
        answer = prompt.probabilities(read, np.array(encoded))
        if probed is not None:
            answer = np.sqrt(answer * probed)
            answer /= answer.sum()
        return await tempered_if_foreign(answer.tolist(), text, loaded.tokens), tokens + len(inputs.tokens)

    async def _run(self, loaded: LoadedReader, inputs: Inputs) -> list[list[float]]:
        async with self._slot.slot():
            return await loaded.process.run(inputs)
