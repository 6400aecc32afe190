"""Checkpoints with random weights at the shapes of published models, built without a network."""

import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from measure import DEVICE, release_memory
from peft import PeftModel
from safetensors.torch import save_file
from transformers import PreTrainedModel, ProcessorMixin

from fastmm import FastModel
from gpu_parts.context import Context
from support import tiny_models
from support.shapes import Shape, save_without_weights

SHARD_BYTES = 1 << 30


def model_name(context: Context, shape: Shape) -> str:
    if context.small:
        return f"tiny {shape.family}"
    return shape.name


def tiny_checkpoint(context: Context, family: str) -> Path:
    """The tests' own tiny model, whose weights are drawn so that its outputs depend on the images."""
    return _written_once(context.checkpoints / family, partial(tiny_models.build, family))


def random_checkpoint(context: Context, shape: Shape) -> Path:
    """The folder of that shape, written on first use. Each takes up to 19 GB, so only `--keep` holds several."""
    folder = context.checkpoints / "large" / model_name(context, shape).replace(" ", "-")
    if not folder.exists() and not context.is_kept:
        shutil.rmtree(folder.parent, ignore_errors=True)
    return _written_once(folder, partial(_write_random_checkpoint, shape, context.small))


def _written_once(folder: Path, write: Callable[[Path], object]) -> Path:
    """Fill `folder` unless it is there. Other processes wait, and a stopped one leaves no half-written checkpoint."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = Path(f"{folder}.partial")
            shutil.rmtree(draft, ignore_errors=True)
            write(draft)
            draft.rename(folder)
    return folder


def _write_random_checkpoint(shape: Shape, small: bool, folder: Path) -> None:
    model = save_without_weights(shape, folder, small)
    _write_random_weights(model, folder)
    release_memory()


def load_with_lora(folder: Path, bits: int | None, dtype: torch.dtype, **lora: Any) -> tuple[PeftModel, ProcessorMixin]:
    model, processor = FastModel.from_pretrained(folder, dtype=dtype, load_in_4bit=bits == 4, load_in_8bit=bits == 8)
    return FastModel.get_peft_model(model, **lora), processor


@torch.no_grad()
def randomize_adapter(model: PeftModel) -> None:
    """Move the adapter away from zero, as training would. In a fresh one, the A matrices have no effect."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn(weight.shape, generator=generator).to(weight.device)


def _write_random_weights(model: PreTrainedModel, folder: Path) -> None:
    """One shard at a time: an 8B model in 16 bits fits neither a T4 nor Colab's host memory."""
    torch.manual_seed(0)
    weight_map = {}
    for number, shard in enumerate(_random_shards(model)):
        file_name = f"model-{number:05}.safetensors"
        save_file(shard, folder / file_name, {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, file_name))
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _random_shards(model: PreTrainedModel) -> Iterator[dict[str, torch.Tensor]]:
    """The weights of a model on the meta device, drawn module by module as transformers initialises them."""
    stored = dict(model.named_parameters())  # without a tied head
    shard: dict[str, torch.Tensor] = {}
    shard_bytes = 0
    for prefix, module in model.named_modules():
        if not stored.keys() & dict(module.named_parameters(prefix, recurse=False)):
            continue
        if shard_bytes >= SHARD_BYTES:
            yield shard
            shard, shard_bytes = {}, 0
        module.to_empty(device=DEVICE, recurse=False)
        model._init_weights(module)
        for name, weight in module.named_parameters(prefix, recurse=False):
            shard[name] = weight.detach().cpu()
            shard_bytes += weight.nbytes
        module.to_empty(device="meta", recurse=False)
    yield shard
