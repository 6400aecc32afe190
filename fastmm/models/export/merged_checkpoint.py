"""Writing a merged checkpoint, one shard at a time, that plain transformers loads."""

import copy
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastmm import stack
from fastmm.models.checkpoint import Checkpoint, Location
from fastmm.models.export.merge import Merged, merged_tensors
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once

WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*")
LOST_SHARE = 0.25  # of the update: a larger rounding error is worth a word
_NEVER_LOADED = re.compile(r"(talker|token2wav|code2wav|mtp)\.")
_BESIDE_WEIGHTS = ("spk_dict.pt",)  # Qwen2.5-Omni's voices


def write_merged(model: Any, processor: Any, folder: Path, shard_bytes: int) -> None:
    """Weights are stored in 16 bits. The config keeps the dtype that the model computed in."""
    structure = ModelStructure(model)
    base = structure.base
    method = getattr(getattr(base.config, "quantization_config", None), "quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise NotImplementedError(f"Weights quantised with {method} cannot be merged. Save the adapter with save_lora.")
    source = source_of(base)
    tally, tying = _Tally(), _Tying(structure)
    # An fp32 model goes to fp16, whose finer steps keep more of a small update than bf16's.
    dtype = torch.bfloat16 if base.dtype == torch.bfloat16 else torch.float16
    own = (tally.rounded(merged, dtype) for merged in tying.without_repeats(merged_tensors(base)))
    prefix = "thinker." if source and source.is_omni else ""
    _write_shards(chain(_as_stored(base, own, prefix), _untrained(source, base)), folder, shard_bytes)
    if model is not base:
        tally.conclude(any(getattr(config, "bias", "none") != "none" for config in model.peft_config.values()))

    if structure.frames:
        base.copy_published_files(folder)
        return
    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    for part in (config, *(getattr(config, name, None) or config for name in config.sub_configs)):
        vars(part).pop("_pre_quantization_dtype", None)
    setattr(config, stack.dtype_keyword(), base.dtype)
    config.architectures = [type(base).__name__]
    if tying.broken:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if source and source.is_omni:
        thinker, config = config, copy.deepcopy(source.stored_config)
        vars(config).pop("quantization_config", None)
        config.thinker_config = thinker
    config.save_pretrained(folder)
    base.generation_config.to_json_file(folder / "generation_config.json")
    if stack.is_remote_code(base):
        transformers.dynamic_module_utils.custom_object_save(base, folder)
    processor.save_pretrained(folder)
    for path in filter(None, map(source.file, _BESIDE_WEIGHTS) if source else ()):
        shutil.copyfile(path, folder / path.name)


def source_of(base: Any) -> Checkpoint | None:
    if hasattr(base, "fastmm_source"):
        return base.fastmm_source
    return Checkpoint(Location(base.name_or_path, {}), None, stack.is_remote_code(base)) if base.name_or_path else None


@dataclass
class _Tally:
    """How much of the training survives rounding to 16 bits."""

    changed: bool = False
    update: float = 0.0
    error: float = 0.0

    def rounded(self, merged: Merged, dtype: torch.dtype) -> tuple[str, Tensor]:
        value = merged.value
        if value.is_floating_point() and (value.ndim > 1 or value.dtype != torch.float32):  # fp32 vectors are small
            value = value.to(dtype)
            if not value.isfinite().all():
                raise ValueError(
                    f"{merged.name} is not finite in {dtype}. Export an earlier checkpoint, or load in bfloat16."
                )
        if merged.before is not None:
            self.changed |= not torch.equal(value, merged.before.to(value.dtype))
            self.update += float((merged.value.float() - merged.before).square().sum())
            self.error += float((merged.value.float() - value).square().sum())
        return merged.name, value.cpu().contiguous()

    def conclude(self, biases_trained: bool) -> None:
        if not self.changed and not biases_trained:
            raise ValueError(
                "Merging would change no weight: the adapter is untrained, or too small to show in 16 bits. "
                "Train first, or load a trained adapter with FastModel.from_pretrained(adapter_folder)."
            )
        if self.update and (share := (self.error / self.update) ** 0.5) > LOST_SHARE:
            warn_once(
                f"Rounding to 16 bits adds an error {share:.0%} the size of the update. save_lora keeps it exactly."
            )


class _Tying:
    """A tied head is stored once, unless training has parted it from the embeddings."""

    def __init__(self, structure: ModelStructure) -> None:
        self.broken = False
        self._repeats = stack.tied_weights(structure.base)
        self._base = structure.base

    def without_repeats(self, tensors: Iterable[Merged]) -> Iterator[Merged]:
        for merged in tensors:
            if merged.name in self._repeats:
                owner = self._repeats[merged.name].rpartition(".")[0]
                first = next(merged_tensors(self._base.get_submodule(owner)))
                if torch.equal(first.value.float(), merged.value.float().to(first.value.device)):
                    continue
                self.broken = True
            yield merged


def _as_stored(base: Any, tensors: Iterable[tuple[str, Tensor]], prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Under the names and in the layout of the family's published files. A layer's tensors are converted together."""

    def layer_of(item: tuple[str, Tensor]) -> str:
        numbered = re.match(r".*\.\d+\.", item[0])
        return numbered[0] if numbered else item[0]

    for _, layer in groupby(tensors, layer_of):
        for name, value in stack.as_published(base, dict(layer)).items():
            yield prefix + name, value.contiguous()


def _untrained(source: Checkpoint | None, base: Any) -> Iterator[tuple[str, Tensor]]:
    """The parts of the checkpoint that were never loaded: an Omni model's speech, or multi-token prediction layers."""
    for path in source.weight_files() if source else ():
        with safe_open(path, "pt") as file:
            names = [
                name
                for name in file.offset_keys()
                if _NEVER_LOADED.match(name) and not hasattr(base, name.partition(".")[0])
            ]
            for name in names:
                if "quant_state" in name or name.endswith(".SCB"):
                    raise NotImplementedError(
                        f"{name} is quantised, but was never loaded. Train from the 16-bit checkpoint."
                    )
                yield name, file.get_tensor(name)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    shard: dict[str, Tensor] = {}
    shards: list[list[str]] = []
    total = held = 0

    def flush() -> None:
        save_file(shard, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and held + tensor.nbytes > shard_bytes:
            flush()
            held = 0
        is_view = tensor.untyped_storage().nbytes() != tensor.nbytes  # safetensors refuses tensors that share memory
        shard[name] = tensor.clone() if is_view else tensor
        total, held = total + tensor.nbytes, held + tensor.nbytes
    flush()

    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for number, file in enumerate(files if len(shards) > 1 else ["model.safetensors"]):
        (folder / str(number)).rename(folder / file)
    if len(shards) > 1:
        places = {name: file for names, file in zip(shards, files, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
