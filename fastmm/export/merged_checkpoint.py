"""Writing a merged checkpoint that plain transformers loads: its weights, its config and its processor."""

import copy
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from fastmm.export.destination import write_mark
from fastmm.export.layout import NamedTensor, SourceLayout, write_shards
from fastmm.export.merge import MergedTensor, merged_tensors
from fastmm.export.processor import exported_processor
from fastmm.models.loading.source import Location, ModelSource
from fastmm.models.structure import ModelStructure
from fastmm.utils import hf_compat
from fastmm.utils.logging import warn_once
from fastmm.utils.scoped import evaluating

MIN_KEPT_SHARE = 0.75  # a merge that keeps less of the update than this gets a warning
# Files of the source that transformers does not save: an Omni model's voices, and the vocabulary that llama.cpp reads.
_COPIED = ("spk_dict.pt", "tokenizer.model")
_PROBE_TOKENS = 16
_SAFE_IN_FP16 = torch.finfo(torch.float16).max / 2  # a margin, since real inputs reach higher than the probe


def write_merged(model: nn.Module, processor: hf_compat.Processor, folder: Path, shard_bytes: int) -> None:
    """Write the checkpoint. Weights are stored in 16 bits. The config names the dtype to compute in."""
    structure = ModelStructure(model)
    base = structure.base
    method = getattr(getattr(base.config, "quantization_config", None), "quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise NotImplementedError(f"Weights quantised with {method} cannot be merged. Save the adapter with save_lora.")
    source = source_of(base)
    rounding = _Rounding(base.dtype)
    layout = SourceLayout(base, source)
    config = copy.deepcopy(base.config)

    # Each stage is lazy, so only the shard that is being filled is in memory.
    merged = _without_tied_repeats(base, layout, config)
    write_shards(layout.arrange(map(rounding.round, merged)), folder, shard_bytes)
    write_mark(folder, base.config)
    adapters = getattr(model, "peft_config", {}).values()  # PEFT puts these on the model that it wraps, too
    if adapters:
        rounding.check_update(biases_trained=any(getattr(adapter, "bias", "none") != "none" for adapter in adapters))

    if structure.frames:
        base.copy_published_files(folder)
        return
    _merged_config(config, structure, source).save_pretrained(folder)
    base.generation_config.to_json_file(folder / "generation_config.json")
    if hf_compat.is_remote_code(base):
        custom_object_save(base, folder)
    exported_processor(processor).save_pretrained(folder)
    added = hf_compat.tokenizer_of(processor).added_tokens_decoder  # llama.cpp finds the control tokens in this table
    add_tokenizer_settings(folder, added_tokens_decoder={number: added[number].__getstate__() for number in added})
    for name in _COPIED:
        original = source and source.weights.file(name)
        if original and not (folder / name).exists():
            shutil.copyfile(original, folder / name)


def add_tokenizer_settings(folder: Path, **settings: object) -> None:
    """Add entries to a saved tokenizer_config.json. transformers 5 omits some that llama.cpp and Ollama read."""
    file = folder / "tokenizer_config.json"
    text = json.dumps(json.loads(file.read_bytes()) | settings, indent=2, ensure_ascii=False)
    file.write_text(text + "\n", encoding="utf-8")


def source_of(base: PreTrainedModel) -> ModelSource | None:
    """Return the source that a model was loaded from, or None if it was built from a config."""
    if hasattr(base, "fastmm_source"):
        return base.fastmm_source
    if not base.name_or_path:
        return None
    return ModelSource(Location(base.name_or_path, {}), None, hf_compat.is_remote_code(base))


class _Rounding:
    """Rounds tensors to 16 bits, and measures how much of the training survives that."""

    def __init__(self, model_dtype: torch.dtype) -> None:
        # An fp32 model is stored in fp16, which keeps more of a small update than bf16 does.
        self._dtype = torch.bfloat16 if model_dtype == torch.bfloat16 else torch.float16
        self._changed = False
        self._squared_update = 0.0
        self._kept = 0.0  # the dot product of the update with the change in the stored weights

    def round(self, merged: MergedTensor) -> NamedTensor:
        """Return the tensor as it is to be stored."""
        value = merged.value
        if value.is_floating_point() and (value.ndim > 1 or value.dtype != torch.float32):  # fp32 vectors are small
            value = value.to(self._dtype)
            if value.ndim and not value.isfinite().all():  # a scalar may be a bound, as in Gemma 4's encoders
                raise ValueError(
                    f"{merged.name} is not finite in {self._dtype}. Export an earlier checkpoint, or load in bfloat16."
                )
        if merged.untrained is not None:
            update = merged.value.float() - merged.untrained
            stored_change = value.float() - merged.untrained.to(value.dtype)
            self._changed |= bool(stored_change.any())
            self._squared_update += float(update.square().sum())
            self._kept += float((update * stored_change).sum())
        return merged.name, value.cpu().contiguous()

    def check_update(self, biases_trained: bool) -> None:
        """Refuse a merge that changed no weight, and warn of one that rounding has largely undone."""
        if not self._changed and not biases_trained:
            raise ValueError(
                "Merging would change no weight: the adapter is untrained, or too small to show in 16 bits. "
                "Train first, or load a trained adapter with FastModel.from_pretrained(adapter_folder)."
            )
        if self._kept < MIN_KEPT_SHARE * self._squared_update:
            warn_once(
                f"The merged weights keep about {max(self._kept / self._squared_update, 0):.0%} of the training, whose "
                f"changes are mostly too small for {str(self._dtype).removeprefix('torch.')}. Save the adapter with "
                "save_lora and load it on its base, which keeps it all, or train longer or at a higher learning_rate."
            )


def _without_tied_repeats(
    base: PreTrainedModel, layout: SourceLayout, config: PretrainedConfig
) -> Iterator[MergedTensor]:
    """Yield the merged tensors, without a tied head unless the source stores it too.

    If training has made the head differ from the embeddings, it is kept, and untied in `config`.
    """
    tied_to = hf_compat.tied_weights(base)
    for merged in merged_tensors(base):
        if merged.name in tied_to:
            owner = tied_to[merged.name].rpartition(".")[0]
            other = next(merged_tensors(base.get_submodule(owner))).value
            if not torch.equal(other.float(), merged.value.float().to(other.device)):
                config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            elif layout.stored_name(merged.name) is None:
                continue
        yield merged


def _merged_config(config: PretrainedConfig, structure: ModelStructure, source: ModelSource | None) -> PretrainedConfig:
    """Finish a copy of the model's config for saving. A thinker's goes back inside its Omni model's."""
    vars(config).pop("quantization_config", None)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            vars(part).pop("_pre_quantization_dtype", None)
    setattr(config, hf_compat.dtype_keyword(), _dtype_for_config(structure))
    config.architectures = [type(structure.base).__name__]
    if source is None or not source.is_omni:
        return config
    omni_config = copy.deepcopy(source.stored_config)
    vars(omni_config).pop("quantization_config", None)
    omni_config.thinker_config = config
    return omni_config


def _dtype_for_config(structure: ModelStructure) -> torch.dtype:
    """Return the dtype that transformers and vLLM are to compute in: the model's own, or fp32 if fp16 overflows."""
    dtype = structure.base.dtype
    if dtype != torch.float16 or _largest_activation(structure) < _SAFE_IN_FP16:
        return dtype
    warn_once(
        "This model's activations are too large for float16 outside fastmm, so the merged model's config says float32. "
        "Its weights are stored in 16 bits. Load it in float32 or bfloat16."
    )
    return torch.float32


def _largest_activation(structure: ModelStructure) -> float:
    """Return the peak activation on a few tokens. Outliers peak at the first token, and hardly depend on the text."""
    peaks = [0.0]

    def measure(module: nn.Module, args: object, output: object) -> None:
        state = output[0] if isinstance(output, tuple) and output else output
        if isinstance(state, Tensor) and state.dtype == torch.float32 and state.numel():
            peaks.append(float(state.abs().max()))

    embeddings = structure.embedding_weight
    ids = torch.linspace(0, len(embeddings) // 2, _PROBE_TOKENS).long()
    ids[0] = getattr(structure.text_config, "bos_token_id", None) or 0
    with ExitStack() as stack, torch.no_grad(), evaluating(structure.decoder):
        for module in structure.decoder.modules():
            if not hasattr(module, "in_features"):  # a hook inside LoRA would send the layer through PEFT
                stack.enter_context(module.register_forward_hook(measure))
        structure.decoder(input_ids=ids[None].to(structure.placement.input), use_cache=False)
    return max(peaks)
