"""`fastmm.check`, which reads every row as training would, before any weight is loaded."""

import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from datasets import IterableDataset
from tqdm.auto import tqdm

from fastmm.api.loader import FastModel
from fastmm.data.loading import load_data
from fastmm.data.rows import MIXED_FORMS, Rows, as_dataset, each_row
from fastmm.models.loading.source import Location, ModelSource
from fastmm.preflight import preview as previews
from fastmm.preflight.findings import Findings
from fastmm.preflight.image_advice import ImageAdvice, with_image_size
from fastmm.preflight.trial import try_reward
from fastmm.prompts.budget import OverBudget
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.reader import RowReader
from fastmm.prompts.settings import DEFAULT_MAX_SEQ_LENGTH, InputSettings, recorded_inputs, stored_inputs
from fastmm.rewards.comparison import check_reference
from fastmm.training.types import EncodedRow
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor

PREVIEW_ROWS, TRIAL_GROUPS = 4, 4
DEFAULT_COMPLETION_LENGTH = 512


def check(
    data: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    model: str | os.PathLike[str],
    *,
    reward: Callable[..., object] | None = None,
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
    checkpoint = ModelSource.find(Location(os.fspath(model), {}), trust_remote_code)
    if checkpoint.is_speech:
        raise ValueError(f"{model} is a speech model, whose rows this does not read. Try fastmm.speech.speak on a few.")
    location = checkpoint.adapter or checkpoint.weights
    trained = stored_inputs(location) if processor is None else recorded_inputs(processor)
    processor = with_image_size(processor or checkpoint.load_processor(), min_pixels, max_pixels)
    reader = RowReader(checkpoint.config, processor, _with_default_lengths(trained).overridden(**inputs))
    findings = Findings(reader.builder.budget)
    try:
        is_table = isinstance(data, (str, os.PathLike, pd.DataFrame))  # the trainer takes other rows as they are
        rows = load_data(data, verify=False, raw_prompts=reader.settings.raw_prompts or not is_table)
    except RowError as error:
        findings.add_fault(str(error))
        return findings

    drawn: list[tuple[int, Prompt]] = []
    tried: list[EncodedRow] = []
    generator = random.Random(0)
    advice = ImageAdvice(reader.builder, min_pixels)
    for count, example in enumerate(_examples(as_dataset(rows), reader, reward, findings, advice)):
        if preview is not None and example.prompt.parts and len(drawn) < PREVIEW_ROWS:
            drawn.append((example.number, example.prompt))
        if reward is not None:
            _add_to_reservoir(tried, example, count, generator)
    advice.add_to(findings)
    if preview is not None:
        previews.draw(drawn, processor, Path(preview))
        findings.remarks.append(f"{preview} shows {len(drawn)} row(s) with media as the model gets them.")
    if reward is not None and tried:
        loaded, _ = FastModel.from_pretrained(model, load_in_4bit=load_in_4bit, trust_remote_code=trust_remote_code)
        try_reward(reward, loaded, processor, tried, num_generations, findings)
    return findings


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


def _examples(
    rows: Rows, reader: RowReader, reward: object, findings: Findings, advice: ImageAdvice
) -> Iterator[EncodedRow]:
    """The rows that can be trained on, read by the calls that the trainer makes. Every row is added to `findings`."""
    forms = set()
    total = None if isinstance(rows, IterableDataset) else len(rows)
    for number, fetched in enumerate(tqdm(each_row(rows), desc="Checking", total=total, unit="row")):
        findings.rows += 1
        if isinstance(fetched, RowError):
            findings.add_fault(str(fetched))
            continue
        notes: dict[str, str] = {}
        try:
            check_reference(fetched, [reward])
            row, prompt = reader.read(fetched, notes)
        except RowError as error:
            findings.add_fault(f"Row {number}: {error}")
            if isinstance(error, OverBudget):
                findings.add_prompt(error.prompt)
                advice.add_row(error.messages, error.prompt)
        else:
            forms.add(isinstance(row["prompt"], str))
            findings.add_prompt(prompt)
            advice.add_row(row["prompt"], prompt)
            yield EncodedRow(number, row, prompt)
        findings.add_notes(number, notes)
    if len(forms) > 1:
        findings.remarks.append(MIXED_FORMS)
