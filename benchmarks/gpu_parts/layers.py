"""The kernels of a quantised LoRA layer, timed beside bitsandbytes + PEFT."""

from collections.abc import Callable
from functools import partial

import bitsandbytes as bnb
import torch
import turns
from layer import LAYER_2B, layer_forward, one_layer_models
from measure import DEVICE, median_seconds
from torch import Tensor, nn

from fastmm.kernels.autotune import KERNELS
from fastmm.kernels.weights import dequantized
from fastmm.models.loading.quantization import stored_weight
from gpu_parts.context import Context, half_dtypes

TINY_LAYER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
MODULES = {"one projection": "mlp.up_proj", "gated MLP": "mlp", "RMS norm": "input_layernorm"}
REPEATS = 5


def run(context: Context) -> None:
    for bits in (4, 8):
        with context.attempt(f"{bits}-bit layer"), turns.alone():
            _time_layer(context, bits, half_dtypes()[-1])


def require_sound_kernels() -> None:
    """On a GPU, a kernel that fails its first-use check is replaced, and a figure would be the replacement's."""
    for kernel in KERNELS:
        for (candidate, _, dtype), problem in kernel.problems.items():
            raise RuntimeError(f"In {dtype}, the {candidate} {kernel.name} kernel {problem}.")


def _time_layer(context: Context, bits: int, dtype: torch.dtype) -> None:
    shape, tokens = (TINY_LAYER, 32) if context.small else (LAYER_2B, 2048)
    their_model, our_model = one_layer_models(shape, bits, dtype, torch.float32)

    def compare(name: str, theirs: Callable[[], Tensor], ours: Callable[[], Tensor]) -> None:
        what = f"{bits}-bit {name}, forward and backward"
        context.add_timing(
            what, "bitsandbytes + PEFT", _time_both_passes(theirs, dtype), _time_both_passes(ours, dtype)
        )

    compare("decoder layer", layer_forward(their_model, tokens, dtype), layer_forward(our_model, tokens, dtype))
    their_layer = their_model.get_base_model().model.layers[0]
    our_layer = our_model.get_base_model().model.layers[0]
    x = torch.randn(1, tokens, shape["hidden_size"], device=DEVICE, dtype=dtype, requires_grad=True)
    for name, path in MODULES.items():
        compare(name, partial(their_layer.get_submodule(path), x), partial(our_layer.get_submodule(path), x))

    base_layer = our_layer.mlp.up_proj.base_layer
    their_seconds = median_seconds(_bitsandbytes_dequantization(base_layer), REPEATS)
    our_dequantization = partial(dequantized, [stored_weight(base_layer)], dtype)
    our_seconds = median_seconds(our_dequantization, REPEATS)
    context.add_timing(f"{bits}-bit dequantisation", "bitsandbytes", their_seconds, our_seconds)
    require_sound_kernels()


def _time_both_passes(forward: Callable[[], Tensor], dtype: torch.dtype) -> float:
    with torch.autocast(DEVICE, dtype):
        return median_seconds(lambda: forward().sum().backward(), REPEATS)


def _bitsandbytes_dequantization(layer: nn.Linear) -> Callable[[], Tensor]:
    if isinstance(layer, bnb.nn.Linear4bit):
        return partial(bnb.functional.dequantize_4bit, layer.weight.data, layer.weight.quant_state)
    return partial(bnb.functional.int8_vectorwise_dequant, layer.weight.data, layer.weight.SCB)  # type: ignore[attr-defined]
