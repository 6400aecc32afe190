"""`fastmm.check`, which reads every row as training would, before any weight is loaded."""

import os
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from datasets import IterableDataset
from tqdm.auto import tqdm

from fastmm.api.loader import FastModel
from fastmm.data.loading import load_data
from fastmm.data.messages import Row
from fastmm.data.rows import MIXED_FORMS, Rows, as_dataset, each_row, with_pictures
from fastmm.models.loading.source import Location, ModelSource
from fastmm.preflight import memory
from fastmm.preflight import preview as previews
from fastmm.preflight.findings import Findings
from fastmm.preflight.image_advice import ImageAdvice, with_image_size
from fastmm.preflight.trial import try_rewards
from fastmm.prompts.budget import OverBudget
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.reader import RowReader
from fastmm.prompts.settings import DEFAULT_MAX_SEQ_LENGTH, InputSettings, recorded_inputs, stored_inputs
from fastmm.rewards.comparison import check_reference
from fastmm.rewards.models import RewardSource
from fastmm.sft.collator import VisionDataCollator
from fastmm.sft.examples import RowCollator
from fastmm.sft.preferences import LabelCollator, PairCollator
from fastmm.training.memory.shapes import Lengths, ModelSize, RunShape
from fastmm.training.types import EncodedRow
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor

PREVIEW_ROWS, TRIAL_GROUPS = 4, 4
DEFAULT_COMPLETION_LENGTH = 512
_COLLATORS: dict[str, Callable[..., RowCollator]] = {
    "sft": VisionDataCollator,
    "dpo": partial(PairCollator, pad_to_multiple_of=None),
    "kto": partial(LabelCollator, with_kl=False),
}


@dataclass(frozen=True)
class Plan:
    """The run that the rows are checked for."""

    method: str = "grpo"  # as `fastmm train` names it
    loading: Mapping[str, Any] = field(default_factory=dict)  # for `from_pretrained`
    inputs: Mapping[str, Any] = field(default_factory=dict)  # for `Policy`
    rewards: Sequence[RewardSource] = ()
    num_generations: int = 8  # 0 for a method that has no groups, whose rewards only score held-out rows
    check_row: Callable[[Mapping[str, Any]], object] = len  # raises a `RowError` for a row that lacks a column
    shape: RunShape | None = None  # with one, the run's memory is planned
    processes: int = 1  # which share the host's memory
    processor: Processor | None = None  # in place of the checkpoint's own


def check(
    data: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    model: str | os.PathLike[str],
    *,
    reward: RewardSource | None = None,
    preview: str | os.PathLike[str] | None = None,
    max_pixels: int | None = None,
    min_pixels: int | None = None,
    num_generations: int = 8,
    load_in_4bit: bool | None = None,
    trust_remote_code: bool = False,
    processor: Processor | None = None,
    **inputs: Any,
) -> Findings:
    """Report unreadable files, placeholders that do not match, and tokens by medium against the budget.

    `data` is anything that `load_data` takes. `preview` names a PNG to draw. Only `reward` loads the weights, to
    sample a few groups. `processor` replaces the checkpoint's own. The other settings are named as in the loader and
    in `GRPOConfig`: `inputs` are the lengths, the video settings, `use_vision` and `chat_template_kwargs`. Those
    that are left out are as the model was trained.
    """
    loading = {"max_pixels": max_pixels, "min_pixels": min_pixels, "load_in_4bit": load_in_4bit}
    loading["trust_remote_code"] = trust_remote_code
    plan = Plan("grpo", loading, inputs, [] if reward is None else [reward], num_generations, processor=processor)
    checker = Checker(os.fspath(model), plan)
    settings = checker.reader.settings
    try:
        first = data[0] if isinstance(data, (list, tuple)) and data else data
        is_table = isinstance(first, (str, os.PathLike, pd.DataFrame))  # the trainer takes other rows as they are
        wording = settings.wording if is_table else {}
        rows = load_data(data, verify=False, raw_prompts=settings.raw_prompts or not is_table, **wording)
    except RowError as error:
        checker.findings.add_fault(str(error))
        return checker.findings
    return checker.check(rows, None, preview)


class Checker:
    """Reads rows by the calls that the plan's trainer makes, and gathers what it finds."""

    def __init__(self, model: str, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._source = source = self._find(model)
        if source.is_speech:
            raise ValueError(
                f"{model} is a speech model, whose rows this does not read. Try fastmm.speech.speak on a few."
            )
        trained = recorded_inputs(plan.processor) if plan.processor else stored_inputs(source.adapter or source.weights)
        least, most = plan.loading.get("min_pixels"), plan.loading.get("max_pixels")
        self._processor = with_image_size(plan.processor or source.load_processor(), least, most)
        settings = _with_default_lengths(trained).overridden(max_seq_length=plan.loading.get("max_seq_length"))
        settings = settings.overridden(**plan.inputs)
        self.reader = RowReader(source.config, self._processor, settings)
        self._collator = None
        if plan.method in _COLLATORS:
            self._collator = _COLLATORS[plan.method](
                source.skeleton(), self._processor, max_seq_length=settings.max_seq_length
            )
            self._collator.inherit_settings(settings, use_vision=settings.use_vision)
        builder = (self._collator.reader if self._collator else self.reader).builder
        self.findings, self._advice = Findings(builder.budget), ImageAdvice(builder, least)
        self._longest_answer = 0

    def check(
        self, rows: Rows, held_out: Rows | None, preview: str | os.PathLike[str] | None, gigabytes: float | None = None
    ) -> Findings:
        """Check every row. `gigabytes` is the memory of the card that the run should fit."""
        plan, findings = self._plan, self.findings
        drawn: list[tuple[int, Prompt]] = []
        tried: list[EncodedRow] = []
        generator = random.Random(0)
        for count, example in enumerate(self._examples(rows, is_held_out=False)):
            if preview is not None and example.prompt.parts and len(drawn) < PREVIEW_ROWS:
                drawn.append((example.number, example.prompt))
            if plan.rewards and plan.num_generations:
                _add_to_reservoir(tried, example, count, generator)
        if held_out is not None:
            deque(self._examples(held_out, is_held_out=True), maxlen=0)
            findings.remarks.append(f"{len(held_out)} of the rows are held out.")
        self._advice.add_to(findings)
        if plan.shape is not None and findings.tokens:
            findings.remarks.append(self._memory_verdict(plan.shape, gigabytes))
        if preview is not None:
            previews.draw(drawn, self._processor, Path(preview))
            findings.remarks.append(f"{preview} shows {len(drawn)} row(s) with media as the model gets them.")
        if tried:
            loaded, _ = FastModel.from_pretrained(self._model, **plan.loading)
            options = self.reader.settings.chat_template_kwargs
            try_rewards(plan.rewards, loaded, self._processor, tried, plan.num_generations, options, findings)
        return findings

    def _examples(self, rows: Rows, is_held_out: bool) -> Iterator[EncodedRow]:
        """The rows that can be used. Every row is added to the findings."""
        findings, forms, rows = self.findings, set(), as_dataset(rows)
        side = "Held out: " if is_held_out else ""
        total = None if isinstance(rows, IterableDataset) else len(rows)
        for number, fetched in enumerate(tqdm(each_row(rows), desc="Checking", total=total, unit="row")):
            findings.rows += 1
            if isinstance(fetched, RowError):
                findings.add_fault(f"{side}{fetched}")
                continue
            notes: dict[str, str] = {}
            try:
                row, prompt = self._read(fetched, is_held_out, notes)
            except RowError as error:
                findings.add_fault(f"{side}Row {number}: {error}")
                if isinstance(error, OverBudget):
                    findings.add_prompt(error.prompt)
                    self._advice.add_row(error.messages, error.prompt)
            else:
                forms.add(isinstance(row["prompt"], str))
                findings.add_prompt(prompt)
                self._advice.add_row(row["prompt"], prompt)
                yield EncodedRow(number, row, prompt)
            findings.add_notes(number, notes)
        if len(forms) > 1:
            findings.remarks.append(MIXED_FORMS)

    def _read(self, fetched: Mapping[str, Any], is_held_out: bool, notes: dict[str, str]) -> tuple[Row, Prompt]:
        """A row and its tokens. Where the answers are given, those count too."""
        plan = self._plan
        if plan.rewards and (plan.num_generations or is_held_out):
            check_reference(fetched, plan.rewards)
            return self.reader.read(fetched, notes)
        plan.check_row(fetched)
        if self._collator is None:
            return self.reader.read(fetched, notes)
        encoded = self._collator.encode(self._collator.decode(with_pictures(fetched)))
        longest = max(encoded.examples, key=len)
        self._longest_answer = max(self._longest_answer, len(longest.completion))
        return {"prompt": encoded.dialogue.conversation}, longest.prompt

    def _memory_verdict(self, shape: RunShape, gigabytes: float | None) -> str:
        tokens = {kind: largest for kind, (_, largest) in self.findings.tokens.items()}
        media = tokens["total"] - min(tokens["total"], tokens.get("text", 0))
        lengths = Lengths(tokens["total"] - media, media, self.findings.budget.completion + self._longest_answer)
        teacher = ModelSize.of(self._find(shape.teacher)) if shape.teacher else None
        machine = memory.Machine.of(gigabytes, self._plan.processes)
        return memory.verdict(ModelSize.of(self._source), teacher, shape, lengths, machine)

    def _find(self, name: str) -> ModelSource:
        loading = self._plan.loading
        access = {"revision": loading.get("revision")} if name == self._model else {}
        return ModelSource.find(Location(name, access), loading.get("trust_remote_code", False))


def _with_default_lengths(trained: InputSettings) -> InputSettings:
    return trained.overridden(
        max_seq_length=trained.max_seq_length or DEFAULT_MAX_SEQ_LENGTH,
        max_completion_length=trained.max_completion_length or DEFAULT_COMPLETION_LENGTH,
    )


def _add_to_reservoir(sample: list[EncodedRow], example: EncodedRow, seen: int, generator: random.Random) -> None:
    """Keep a uniform sample of the rows, and not the first few: files are often sorted by difficulty."""
    if seen < TRIAL_GROUPS:
        sample.append(example)
    elif (place := generator.randint(0, seen)) < TRIAL_GROUPS:
        sample[place] = example
