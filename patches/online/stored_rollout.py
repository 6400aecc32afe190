"""The format of `rollout_N.pt`, in which a checkpoint keeps process N's share of a partly used rollout.

The file holds only tensors and plain data, so loading it runs no code:

    format    `FORMAT`. A file without this entry is of format 1, which has the same entries and a few unused ones
    layout    the position and the batch sizes that the rollout was split for
    batches   TRL's micro-batches, without their samples
    prompts   each distinct prompt once, as its `_PROMPT_FIELDS`
    samples   for each row of each micro-batch: its prompt's index, its `_COMPLETION_FIELDS`, and, if a tool returned
              images in it, the index of the prompt that holds those
"""

import pickle
from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate.utils import send_to_device

from fastmm.patches.online.adapter import SAMPLES
from fastmm.patches.online.state import holds_samples
from fastmm.patches.trainer.adapter import Batch
from fastmm.prompts.prompt import Prompt
from fastmm.training.types import Completion, Sample

FORMAT = 2

# These are stored names. Renaming such a field needs a new format, and a migration in `load`.
_PROMPT_FIELDS = (
    *("ids", "media", "per_token_inputs", "per_token_fill"),
    *("tokens", "wanted_tokens", "notes", "media_in_completion"),
)
_COMPLETION_FIELDS = ("tokens", "logprobs", "entropies", "frames", "finish_reason")


def save(file: Path, layout: list[int], microbatches: Sequence[Batch]) -> None:
    indices: dict[Prompt, int] = {}
    batches, samples = [], []
    for batch in microbatches:
        rows = []
        for sample in batch.get(SAMPLES, ()):
            prompt, *segment = (indices.setdefault(segment, len(indices)) for segment in sample.segments)
            rows.append((prompt, _only(vars(sample.completion), _COMPLETION_FIELDS), *segment))
        batches.append({name: entry for name, entry in batch.items() if not holds_samples(entry)})
        samples.append(rows)
    prompts = [_only(vars(prompt), _PROMPT_FIELDS) for prompt in indices]
    torch.save({"format": FORMAT, "layout": layout, "batches": batches, "samples": samples, "prompts": prompts}, file)


def load(file: Path, layout: list[int], device: torch.device) -> list[Batch] | None:
    """The stored micro-batches, or None if the file is missing, damaged or made for another `layout`."""
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
        return None
    if stored.get("format", 1) > FORMAT:
        raise ValueError(
            f"{file} has format {stored['format']}, and this fastmm reads up to {FORMAT}. "
            "Resume with the release that wrote it: pip install --upgrade fastmm-trl"
        )
    if stored["layout"] != layout:
        return None

    prompts = [Prompt(**_only(fields, _PROMPT_FIELDS)) for fields in stored["prompts"]]
    microbatches = send_to_device(stored["batches"], device)
    for batch, rows in zip(microbatches, stored["samples"], strict=True):
        samples = []
        for prompt, fields, *segment in rows:
            completion = Completion(**_only(fields, _COMPLETION_FIELDS))
            samples.append(Sample(prompts[prompt], completion, None, *(prompts[index] for index in segment)))
        if samples:
            batch[SAMPLES] = samples
    return microbatches


def _only(fields: Batch, names: Sequence[str]) -> Batch:
    return {name: fields[name] for name in names}
