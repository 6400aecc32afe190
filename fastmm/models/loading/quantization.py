"""4-bit and 8-bit loading through bitsandbytes."""

import copy
import functools

import bitsandbytes as bnb
import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.utils.quantization_config import QuantizationConfigMixin

from fastmm.kernels.weights import Dense, EightBit, FourBit, NestedScales, Weight
from fastmm.models.layers.experts import fused_experts
from fastmm.models.loading.source import ModelSource
from fastmm.models.structure import ModelStructure
from fastmm.utils.logging import warn_once


def choose_quantization(
    source: ModelSource, config: QuantizationConfigMixin | None, bits: int | None, dtype: torch.dtype
) -> QuantizationConfigMixin | None:
    """Return the quantisation to ask transformers for. The user's own `config` comes before `bits`."""
    if config is None and source.is_quantized:
        warn_once(f"{source.weights.name} is already quantised, and is loaded as it was saved.")
        return None
    if config is None and bits is not None:
        config = bitsandbytes_config(bits, dtype)
    if not isinstance(config, BitsAndBytesConfig):
        return config
    skeleton = source.skeleton()
    _warn_of_fused_experts(skeleton, dtype)

    # The encoders, the projector and the head are small, and suffer most from quantisation.
    structure = ModelStructure(skeleton)
    skipped = list(structure.media_modules)
    for name, module in skeleton.named_modules():
        if module is structure.head or name.endswith(".altup"):  # Gemma 3n reads its `altup` weights directly
            skipped.append(name)
    config = copy.deepcopy(config)
    config.llm_int8_skip_modules = [*skipped, *(config.llm_int8_skip_modules or [])]
    return config


def bitsandbytes_config(bits: int, dtype: torch.dtype) -> BitsAndBytesConfig:
    """Return the config for int8, or for NF4 with double quantisation."""
    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def _warn_of_fused_experts(skeleton: PreTrainedModel, dtype: torch.dtype) -> None:
    """Warn that fused experts stay unquantised. This runs before loading, since they may not fit."""
    count = sum(weight.numel() for weight in fused_experts(skeleton).values())
    if count:
        share = count / skeleton.num_parameters()
        warn_once(
            f"The experts, {share:.0%} of the weights, stay in {_dtype_name(dtype)} and take "
            f"{count * dtype.itemsize / 1e9:.3g} GB: they are fused, and transformers quantises only linear layers. "
            'If they do not fit, spread the model over several GPUs with device_map="auto", or choose a dense model.'
        )


def keep_weights_trainable(model: nn.Module) -> None:
    """Stop bitsandbytes from changing quantised weights in ways that break training.

    In eval mode, with AVX512-BF16, it repacks 4-bit weights for inference, after which their gradients are wrong. And
    it takes an 8-bit weight's scales away on first use, so they are lost when PEFT's DoRA copies that weight.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
        if isinstance(module, bnb.nn.Linear8bitLt):
            vars(module)["init_8bit_state"] = functools.partial(_share_scales, module)


def _share_scales(layer: bnb.nn.Linear8bitLt) -> None:
    scales = layer.weight.SCB
    type(layer).init_8bit_state(layer)
    layer.weight.SCB = scales


def describe_precision(model: nn.Module) -> str:
    """Describe how the weights are stored and computed with, as in "4-bit NF4 weights, float16 compute"."""
    structure = ModelStructure(model)
    base = structure.base
    dtype = _dtype_name(structure.embedding_weight.dtype)  # the embeddings are never quantised
    for module in base.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            compute = _dtype_name(module.compute_dtype or base.dtype)
            return f"4-bit {module.weight.quant_type.upper()} weights, {compute} compute"
        if isinstance(module, bnb.nn.Linear8bitLt):
            return f"8-bit weights, {dtype} compute"
    if getattr(base, "is_quantized", False):
        method = getattr(base.quantization_method, "value", base.quantization_method)
        return f"{method} weights, {dtype} compute"
    return dtype


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def stored_weight(layer: nn.Linear) -> Weight:
    """Return a plain or quantised layer's own tensors, as the kernels take them. Nothing is copied."""
    shape = layer.out_features, layer.in_features
    if type(layer) is nn.Linear:
        return Dense(shape, layer.weight.detach())
    if isinstance(layer, bnb.nn.Linear8bitLt):
        scales = layer.weight.SCB
        if scales is None:  # the layer's first forward moves them
            scales = layer.state.SCB
        return EightBit(shape, layer.weight.data, scales)
    state = vars(layer.weight)["quant_state"]
    if getattr(state, "packing_format_for_cpu", False):
        raise RuntimeError(
            "bitsandbytes has repacked these 4-bit weights for inference on this CPU, and they can no longer be "
            "trained or merged. Load the model with FastModel.from_pretrained, which prevents that."
        )
    nested = None
    if state.nested:
        nested = NestedScales(state.state2.code, state.state2.absmax, state.state2.blocksize, state.offset)
    packed = layer.weight.data.view(torch.uint8).view(-1)
    kind = state.quant_type
    return FourBit(shape, packed, _nibble_values(kind, packed.device), state.absmax, state.blocksize, nested, kind)


@functools.cache
def _nibble_values(kind: str, device: torch.device) -> torch.Tensor:
    """Return the value that bitsandbytes' kernel gives each nibble. The table that it stores lacks FP4's minus zero."""
    nibbles = torch.tensor([0x01 + 0x22 * pair for pair in range(8)] * 4, dtype=torch.uint8, device=device)
    scale = torch.ones(1, device=device)
    return torch.ops.bitsandbytes.dequantize_4bit(nibbles[:, None], scale, 64, kind, (1, 64), torch.float32)[0, :16]
