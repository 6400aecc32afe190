"""`generate`: the model's replies to the rows that the trainer takes."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastmm.data.loading import load_data
from fastmm.data.messages import Row
from fastmm.data.rows import Rows, as_dataset, each_row
from fastmm.engine.engine import Engine
from fastmm.engine.generation.batch_shape import MAX_SLOTS
from fastmm.engine.generation.sampling_params import end_tokens, sampling_params
from fastmm.engine.types import Completion, FinishReason
from fastmm.models.modes import ready_to_generate
from fastmm.models.structure import ModelStructure
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.reader import RowReader, read_row
from fastmm.prompts.settings import InputSettings, recorded_inputs
from fastmm.utils import gpu
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import warn_once

# Rows go to the engine in chunks, which end at whichever of these comes first.
CHUNK_COMPLETIONS = 4 * MAX_SLOTS
CHUNK_BYTES = 1 << 29  # of processed media


@dataclass(frozen=True)
class Reply:
    """One completion of one row."""

    text: str  # without special tokens, and without the stop string that ended it
    token_ids: list[int]  # with the end token, if it came
    logprobs: list[float]  # of each token under the model itself, whatever the temperature and the filters
    finish_reason: FinishReason


@dataclass(frozen=True)
class RowOutput:
    """A row with its replies."""

    number: int
    row: Row  # with its media in its prompt, as a reward function gets it
    prompt: Prompt
    replies: list[Reply]


def generate(
    model: nn.Module,
    processor: Processor,
    rows: Rows,
    n: int = 1,
    max_new_tokens: int | None = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    stop: str | Sequence[str] | None = None,
    seed: int | None = None,
    **settings: Any,
) -> list[list[Reply]]:
    """Return `n` replies for each row. `rows` is anything that the trainer takes, or a data file's path.

    Temperature 0 is greedy. With `max_new_tokens=None`, only the context ends a reply. For `settings`, see `Generator`.
    """
    generator = Generator(model, processor, n, max_new_tokens, temperature, top_p, top_k, stop, seed, **settings)
    return [answered.replies for chunk in generator.answer(generator.rows(rows)) for answered in chunk]


class Generator:
    """A model, and how to sample from it.

    Prompts are built as the model was trained. `inputs` override that: the video settings, `use_vision`,
    `max_prompt_length` and `chat_template_kwargs`, as in `GRPOConfig`.
    """

    def __init__(
        self,
        model: nn.Module,
        processor: Processor,
        n: int = 1,
        max_new_tokens: int | None = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        *,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        min_new_tokens: int = 0,
        eos_token_id: Sequence[int] = (),
        progress: bool = True,
        **inputs: Any,
    ) -> None:
        check_sampling(n, max_new_tokens, temperature, top_p)
        unknown = inputs.keys() - {field.name for field in fields(InputSettings)}
        if unknown:
            raise TypeError(f"{sorted(unknown)} are no settings of generation. See docs/generation.md for those.")
        structure = ModelStructure(model)
        if structure.frames:
            raise ValueError("This model speaks. Use fastmm.speech.speak and fastmm.speech.evaluate.")
        self._model, self._n, self._seed, self._progress = model, n, seed, progress
        self._tokenizer = tokenizer_of(processor)
        trained = recorded_inputs(processor)
        if trained.max_completion_length is None:  # otherwise a prompt has the room that it had in training
            trained = replace(trained, max_completion_length=max_new_tokens or 1)
        trained = trained.overridden(max_seq_length=getattr(structure.base, "max_seq_length", None))
        self.reader = RowReader.of(structure.base.config, processor, trained.overridden(**inputs))
        settings = {
            "max_new_tokens": max_new_tokens,
            "pad_token_id": self._tokenizer.pad_token_id or 0,
            "do_sample": temperature > 0,
            "temperature": temperature or 1.0,
            "top_p": top_p,
            "top_k": max(top_k, 0),
            "min_p": min_p or None,
            "repetition_penalty": repetition_penalty,
            "min_new_tokens": min_new_tokens,
            "eos_token_id": eos_token_id,
            "stop_strings": stop,
        }
        self._sampling = sampling_params(model, settings, end_tokens(model, self._tokenizer))

    def rows(self, rows: Rows) -> Rows:
        """Return a dataset of the rows, which may be in a file."""
        if isinstance(rows, (str, os.PathLike)):
            return as_dataset(load_data(rows, raw_prompts=self.reader.settings.raw_prompts))
        if isinstance(rows, Mapping):
            raise TypeError(
                f"rows is a dict with the keys {list(rows)}. Give a list of rows, or one split of a dataset."
            )
        return as_dataset(list(rows) if isinstance(rows, Iterator) else rows)

    def answer(self, rows: Rows) -> Iterator[list[RowOutput]]:
        """Yield the rows with their replies, a chunk at a time, so that no more media than that are held."""
        engine = Engine(self._model, role="model")
        samples = self._n if self._sampling.do_sample else 1  # greedy replies are all the same
        total = len(rows) * samples if hasattr(rows, "__len__") else None
        with tqdm(desc="Generating", total=total, unit="reply", disable=not self._progress, leave=False) as bar:
            read = count(1)  # a whole batch of prompts is read before any reply ends
            engine.scheduler.on_prompt_read = lambda: bar.set_postfix_str(f"prompts read: {next(read)}")
            engine.scheduler.on_row_end = bar.update
            for index, chunk in enumerate(_in_chunks(self._prepared(rows), samples)):
                done = bar.n
                completions = self._sample(engine, [prompt for *_, prompt in chunk for _ in range(samples)], index)
                bar.update(done + len(completions) - bar.n)  # the fallback reports no row
                replies = [self._reply(completion) for completion in completions for _ in range(self._n // samples)]
                yield [RowOutput(*row, replies[place * self._n :][: self._n]) for place, row in enumerate(chunk)]

    def _prepared(self, rows: Rows) -> Iterator[tuple[int, Row, Prompt]]:
        for number, fetched in enumerate(each_row(rows)):
            if isinstance(fetched, RowError):
                raise fetched
            notes: dict[str, str] = {}
            try:
                row, prompt = read_row(self.reader, fetched, notes)
            except RowError as error:
                raise RowError(f"Row {number}: {error}") from error
            for topic, note in notes.items():
                warn_once(note, topic)
            yield number, row, prompt

    def _sample(self, engine: Engine, prompts: Sequence[Prompt], chunk: int) -> list[Completion]:
        """A seeded or a greedy call leaves the program's random numbers alone."""
        with ExitStack() as stack:
            stack.enter_context(ready_to_generate(engine.runner.structure.base))
            if self._seed is not None or not self._sampling.do_sample:
                stack.enter_context(gpu.keeping_random_state(engine.runner.device))
                torch.manual_seed(hash((self._seed or 0, chunk)))
            return engine.generate(prompts, self._sampling, self._tokenizer)

    def _reply(self, completion: Completion) -> Reply:
        text = self._tokenizer.decode(completion.tokens, skip_special_tokens=True)
        for stop in self._sampling.stop_strings:
            text = text.partition(stop)[0]
        return Reply(text, completion.tokens, completion.logprobs or [], completion.finish_reason or "length")


def check_sampling(
    n: int = 1, max_new_tokens: int | None = 1, temperature: float = 0.0, top_p: float = 1.0, **_: object
) -> None:
    """Refuse settings that no model can sample with."""
    for name, value in (("n", n), ("max_new_tokens", 1 if max_new_tokens is None else max_new_tokens)):
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name}={value!r} must be a whole number, from 1.")
    if not temperature >= 0:
        raise ValueError(f"temperature={temperature} must be above 0 to sample, or 0 for the likeliest tokens.")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p={top_p} must be above 0, and at most 1.")
    if n > 1 and temperature == 0:
        warn_once(f"At temperature=0 all n={n} replies of a row are the same. Set a temperature, such as 1.0.")


def _in_chunks(rows: Iterable[tuple[int, Row, Prompt]], samples: int) -> Iterator[list[tuple[int, Row, Prompt]]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += sum(value.nbytes for value in row[2].media.values() if isinstance(value, Tensor))
        if size >= CHUNK_BYTES or len(chunk) * samples >= CHUNK_COMPLETIONS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
