"""The dtype and the quantisation of a model's weights.

On loading, the user's arguments come first, then the adapter's record, then the defaults. Weights that train are held
in fp32 where possible.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import bitsandbytes as bnb
import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainingArguments
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from fastmm.models.adapter.record import Settings
from fastmm.models.loading import hardware
from fastmm.models.loading.quantization import choose_quantization
from fastmm.models.loading.source import Location, ModelSource
from fastmm.utils import gpu, hf_compat
from fastmm.utils.logging import warn_once

UNQUANTISED = 16
_HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Precision:
    """How a model's weights are held and computed with."""

    dtype: torch.dtype
    chosen_dtype: str | None  # None if neither the user nor the adapter chose one
    quantization: QuantizationConfigMixin | None  # to apply while loading


def choose_precision(
    source: ModelSource, dtype: torch.dtype | str | None, bits: int | None, config: QuantizationConfigMixin | None
) -> Precision:
    """Return the precision to load in. Each argument is None if the user did not give it."""
    trained = source.record.dtype if source.record else None
    chosen = trained if dtype in (None, "auto") else str(dtype).removeprefix("torch.")
    if trained not in (None, chosen):
        source.note_override(f"in {trained}", f"in {chosen}")
    compute_dtype = hardware.choose_dtype(chosen)
    return Precision(compute_dtype, chosen, _quantization(source, bits, config, compute_dtype))


def stored_precision(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the loader's arguments so that a model is read as it is stored, to be scored or exported.

    The loader's own defaults are for training: they quantise, and take the machine's fastest dtype.
    """
    location = Location(name, {"revision": given.get("revision")})
    source = ModelSource.find(location, bool(given.get("trust_remote_code")))
    if source.record is not None or source.is_quantized or given.get("load_in_4bit") or given.get("load_in_8bit"):
        return dict(given)
    if source.adapter is not None and not given.get("load_in_16bit"):
        warn_once(
            f"The adapter in {name} does not say how its base was quantised, so that is loaded unquantised. "
            "If it was trained over 4-bit or 8-bit weights, pass --load_in_4bit or --load_in_8bit."
        )
    stored = getattr(source.stored_config, hf_compat.dtype_keyword(), None)
    default_is_fp32 = hardware.choose_dtype(None) == torch.float32
    return {"dtype": None if default_is_fp32 else stored, **given, "load_in_16bit": True}


def set_compute_dtype(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Have a checkpoint that bitsandbytes quantised compute in `dtype`, not in that of the machine that wrote it."""
    config = getattr(model.config, "quantization_config", None)
    if not isinstance(config, BitsAndBytesConfig):
        return
    config.bnb_4bit_compute_dtype = dtype
    need_fp32: set[str] = set()
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.compute_dtype = module.weight.quant_state.dtype = dtype
        elif isinstance(module, PreTrainedModel):
            for listed in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
                need_fp32.update(getattr(module, listed, None) or ())

    # transformers 5 leaves some of the unquantised weights in the dtype that they were stored in.
    for name, weight in model.named_parameters():
        is_kept = weight.dtype == torch.float32 and any(part in name for part in need_fp32)
        if weight.is_floating_point() and not is_kept and not isinstance(weight, bnb.nn.Params4bit):
            weight.data = weight.data.to(dtype)


def describe_weights(quantization: Settings | None) -> str:
    """Describe a quantisation config, as in "4-bit NF4 weights"."""
    if quantization is None:
        return "unquantised weights"
    if quantization.get("load_in_8bit"):
        return "8-bit weights"
    if not quantization.get("load_in_4bit"):
        method = quantization["quant_method"]
        return f"{getattr(method, 'value', method)} weights"
    name = f"4-bit {quantization['bnb_4bit_quant_type'].upper()} weights"
    if quantization["bnb_4bit_use_double_quant"]:
        return name
    return f"{name} without double quantisation"


def _quantization(
    source: ModelSource, bits: int | None, config: QuantizationConfigMixin | None, dtype: torch.dtype
) -> QuantizationConfigMixin | None:
    """Return the quantisation to apply. Warn if it may differ from the one that an adapter was trained on."""
    record = None if source.is_quantized else source.record
    if config is None and record is not None and bits in (None, _bits_of(record.quantization)):
        if record.quantization is None:
            return None
        recorded = AutoQuantizationConfig.from_dict(dict(record.quantization))
        if isinstance(recorded, BitsAndBytesConfig):
            recorded.bnb_4bit_compute_dtype = dtype
        return recorded
    if config is None and bits is None and source.adapter is not None and not source.is_quantized:
        warn_once(
            f"The adapter in {source.adapter.name} does not say how its base was quantised, so that is loaded in "
            "4 bits. Pass load_in_16bit=True or load_in_8bit=True if it was trained so."
        )

    chosen = choose_quantization(source, config, None if bits == UNQUANTISED else bits or 4, dtype)
    if record is not None:
        _warn_if_different(source, record.quantization, chosen.to_dict() if chosen else None)
    return chosen


def _warn_if_different(source: ModelSource, trained: Settings | None, asked: Settings | None) -> None:
    if describe_weights(trained) != describe_weights(asked):
        source.note_override(f"on {describe_weights(trained)}", f"on {describe_weights(asked)}")
    elif trained and asked:
        before, now = (sorted(set(side.get("llm_int8_skip_modules") or ())) for side in (trained, asked))
        if before != now:
            source.note_override(f"with {before} left unquantised", f"with {now}")


def _bits_of(quantization: Settings | None) -> int | None:
    if quantization is None:
        return UNQUANTISED
    for bits in (4, 8):
        if quantization.get(f"load_in_{bits}bit"):
            return bits
    return None


def bytes_to_train_in_fp32(count: int, has_8bit_optimizer: bool, has_reference: bool) -> int:
    """Return what this many 16-bit weights need besides themselves: 2 bytes widen one, and 4 hold its gradient."""
    return count * (2 + 4 + (2 if has_8bit_optimizer else 8) + 4 * has_reference)


def upcast_trainable_weights(model: nn.Module, args: TrainingArguments) -> None:
    """Upcast trainable 16-bit weights to fp32, or warn why not. Autocast still multiplies them in 16 bits.

    bf16 has 8 bits of precision, and would round an update of 1e-6 away.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight.dtype in _HALF]
    if not weights:
        return
    count = sum(weight.numel() for weight in weights)
    rounded = f"{count:,} trainable weights are in 16 bits, where a step below 0.2% of a weight may be rounded away."
    if not (args.bf16 or args.fp16):
        warn_once(f"{rounded} With bf16=True or fp16=True they are held in float32.")
        return

    needed = bytes_to_train_in_fp32(count, "bit" in args.optim, bool(getattr(args, "beta", 0.0)))
    memory = gpu.memory(args.device)
    if args.bf16 and memory is not None and needed > memory.free:  # fp16's gradient scaler leaves no choice
        warn_once(
            f"{rounded} Training them in float32 needs {needed / 2**30:.0f} GiB more, and {memory.free / 2**30:.0f} "
            "GiB are free. Use LoRA, or optim='adamw_8bit'."
        )
        return
    for weight in weights:
        weight.data = weight.data.float()
