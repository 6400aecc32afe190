"""What a run's memory follows from: the sizes of its model, its settings, and the length of its rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from fastmm.engine.memory.state_size import attention_widths
from fastmm.models.loading.source import ModelSource
from fastmm.models.structure import ModelStructure
from fastmm.utils.hf_compat import layer_configs


@dataclass(frozen=True)
class RunShape:
    """The settings that decide the memory of one process."""

    bits: int | None = None  # None if no flag says, for the adapter's own precision or else 4
    dtype: torch.dtype | None = None  # None for the card's fastest
    rank: int | None = 16  # None in full fine-tuning
    trains_encoder: bool = False
    has_8bit_optimizer: bool = False
    has_reference: bool = False
    micro_batch: int = 4  # rows
    micro_batches: int = 4  # in a rollout, or in a step if nothing is sampled
    group: int = 1  # rows that share a prompt
    samples: bool = True
    cards: int = 1  # over which `device_map` spreads the layers
    shards: int = 1  # processes, over which FSDP shards the model
    teacher: str | None = None
    is_first_step: bool = False  # whose first prefill has no decoding batch beside it yet

    @classmethod
    def of(cls, args: Any, loading: Mapping[str, Any], lora: Mapping[str, Any], teacher: str | None) -> "RunShape":
        """The shape of a trainer's config, with the arguments of `from_pretrained` and `get_peft_model`."""
        is_full = bool(loading.get("full_finetuning"))
        asked = {8: loading.get("load_in_8bit"), 4: loading.get("load_in_4bit") and not loading.get("load_in_16bit")}
        asked[16] = is_full or loading.get("load_in_16bit") or loading.get("load_in_4bit") is False
        dtype = getattr(torch, str(loading.get("dtype")).removeprefix("torch."), None)
        is_paired = hasattr(args, "f_divergence_type")  # DPO
        return cls(
            bits=16 if is_full else next((bits for bits, is_asked in asked.items() if is_asked), None),
            dtype=dtype,
            rank=None if is_full else lora.get("r", cls.rank),
            trains_encoder=is_full or lora["finetune_vision_layers"],
            has_8bit_optimizer="8bit" in args.optim,
            has_reference=bool(getattr(args, "beta", 0)) and teacher is None,
            micro_batch=args.per_device_train_batch_size * (1 + is_paired),
            micro_batches=getattr(args, "steps_per_generation", None) or args.gradient_accumulation_steps,
            group=getattr(args, "num_generations", 1 + is_paired),
            samples=hasattr(args, "temperature"),
            teacher=teacher,
        )


@dataclass(frozen=True)
class Lengths:
    """The tokens of the longest row."""

    text: int
    media: int
    completion: int

    @property
    def prompt(self) -> int:
        return self.text + self.media


@dataclass(frozen=True)
class EncoderSize:
    """The sizes of a model's encoders and projectors. The widths are the vision encoder's."""

    lora_widths: int
    width: int
    mlp_width: int
    layers: int
    patches: int  # for each token that the decoder gets
    pixels: int  # numbers in a patch
    outputs: int  # for each such token. Qwen3-VL has further ones for deeper layers

    @classmethod
    def of(cls, structure: ModelStructure) -> "EncoderSize":
        whole = structure.base.config
        config = getattr(whole, "vision_config", None)
        modules = [module for part in structure.media_modules.values() for module in part.modules()]
        width = _first(config, "embed_dim", "hidden_size")
        side, patch = _first(config, "image_size"), _first(config, "patch_size")
        merged = _first(config, "spatial_merge_size", "pooling_kernel_size") or _first(whole, "scale_factor")
        pooled = _first(whole, "mm_tokens_per_image")
        return cls(
            lora_widths=_lora_widths(modules),
            width=width,
            mlp_width=_first(config, "intermediate_size") or 4 * width,
            layers=_first(config, "depth", "num_hidden_layers"),
            patches=merged**2 or (pooled and patch and (side // patch) ** 2 // pooled) or 1,
            pixels=3 * patch**2 * (_first(config, "temporal_patch_size") or 1),
            outputs=1 + len(getattr(config, "deepstack_visual_indexes", None) or ()),
        )


@dataclass(frozen=True)
class ModelSize:
    """The counts and widths of a model, which need no weights."""

    config: PretrainedConfig  # the decoder's
    quantisable: int  # weights
    others: int
    lora_widths: int  # the inputs and outputs of every linear layer of the decoder: LoRA's weights at rank 1
    width: int
    query_width: int  # of all the heads
    key_width: int
    mlp_width: int  # in a mixture, of all the experts that a token takes
    recurrent_width: int  # of the values of a linear-attention layer
    encoder: EncoderSize
    stored_bits: int | None  # of a checkpoint or an adapter that fixes them

    @classmethod
    def of(cls, source: ModelSource) -> "ModelSize":
        structure = ModelStructure(source.skeleton())
        structure.base.tie_weights()
        config, modules = structure.text_config, structure.decoder_modules
        quantisable = sum(module.weight.numel() for module in modules if isinstance(module, nn.Linear))
        layers = layer_configs(config)
        query_width, key_width = max(map(attention_widths, layers))
        mlp_width = max(_first(layer, "moe_intermediate_size", "intermediate_size") for layer in layers)
        stored = source.record.quantization if source.record else getattr(source.config, "quantization_config", None)
        stored = stored if stored is None or isinstance(stored, Mapping) else stored.to_dict()
        return cls(
            config=config,
            quantisable=quantisable,
            others=sum(weight.numel() for weight in structure.base.parameters()) - quantisable,
            lora_widths=_lora_widths(modules),
            width=config.hidden_size,
            query_width=query_width,
            key_width=key_width,
            mlp_width=(mlp_width or 4 * config.hidden_size) * (_first(config, "num_experts_per_tok") or 1),
            recurrent_width=_first(config, "linear_num_value_heads") * _first(config, "linear_value_head_dim"),
            encoder=EncoderSize.of(structure),
            stored_bits=8 if stored and stored.get("load_in_8bit") else 4 if stored else 16 if source.record else None,
        )

    def bits(self, shape: RunShape) -> int:
        """The bits of the decoder's weights in this run."""
        return shape.bits or self.stored_bits or 4


def _lora_widths(modules: list[nn.Module]) -> int:
    return sum(module.in_features + module.out_features for module in modules if isinstance(module, nn.Linear))


def _first(config: PretrainedConfig | None, *names: str) -> int:
    """Return the first of these sizes that the config has, or 0. Of one for each layer, that is the largest."""
    sizes = (getattr(config, name, None) for name in names)
    size = next(filter(None, sizes), 0)
    return max(size) if isinstance(size, (list, tuple)) else size
