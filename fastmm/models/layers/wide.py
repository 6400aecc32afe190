"""Wide layers: products that run in fp16 and return fp32, since their result may pass 65,504.

Each row of the input is scaled down, and the row of the result is scaled back in fp32. `float16.py` chooses the layers.
All of this acts under fp16 autocast only.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fastmm.kernels.layer_ops import row_scales
from fastmm.models.layers.linear import LinearLayer, active_adapters, base_layer, biases
from fastmm.utils.scoped import Override, override_attrs

WIDE = "fastmm_wide"  # an attribute of a wide layer. It stays on the layer that PEFT wraps.
NARROW = "fastmm_narrow"  # an attribute of a norm that returns fp16, because only linear layers read it
IN_FP32 = "fastmm_in_fp32"  # an attribute of a small module that computes wholly in fp32, its linear layers too


def in_float16(x: Tensor) -> bool:
    """Whether autocast runs the products with `x` in fp16."""
    device = x.device.type
    return device != "meta" and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16


def is_wide(layer: LinearLayer) -> bool:
    """Whether a layer returns fp32 from a product in fp16."""
    return vars(base_layer(layer)).get(WIDE, False)


def norm_dtype(norm: nn.Module, x: Tensor) -> torch.dtype:
    """Return the dtype of a norm's result for this input."""
    return torch.float16 if NARROW in vars(norm) and in_float16(x) else x.dtype


class WideForward:
    """The `forward` of a wide layer of any kind: plain or quantised, trained or frozen, with any variant of LoRA."""

    def __init__(self, layer: LinearLayer, forward: Callable[..., Tensor]) -> None:
        self.layer = layer
        self.__wrapped__ = forward

    def __call__(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if not (in_float16(x) and is_wide(self.layer)):
            return self.__wrapped__(x, *args, **kwargs)
        own_biases = biases(self.layer)
        if any(bias.is_meta for bias in own_biases):  # offloaded, so only the layer's own call can read them
            return self.__wrapped__(x, *args, **kwargs).float()
        scales = row_scales(x)
        with override_attrs(self._bare_product()):
            output = self.__wrapped__((x / scales).half(), *args, **kwargs)
        output = output * scales.to(output.device)
        return sum(own_biases, output)

    def _bare_product(self) -> list[Override]:
        """Return overrides that remove the biases, which must not be scaled, and stop the base layer scaling again."""
        base = base_layer(self.layer)
        linears = [base]
        if isinstance(self.layer, LoraLayer) and not self.layer.merged:
            linears += [self.layer.lora_B[name] for name in active_adapters(self.layer)]
        overrides: list[Override] = [(base, WIDE, False)]
        for linear in linears:
            if getattr(linear, "bias", None) is not None:
                overrides.append((linear, "_parameters", {**linear._parameters, "bias": None}))
        return overrides


class WideExpertsForward:
    """The `forward` of fused experts. They get fp32, so that transformers also gates and sums in fp32."""

    def __init__(self, forward: Callable[..., Tensor]) -> None:
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if not args or not in_float16(args[0]):
            return self.__wrapped__(*args, **kwargs)
        from transformers.integrations import moe

        overrides: list[Override] = []
        for name in ("_grouped_linear", "_batched_linear"):
            product = getattr(moe, name, None)
            if product is not None and not hasattr(product, WIDE):
                overrides.append((moe, name, _widened(product)))
        with override_attrs(overrides):
            return self.__wrapped__(args[0].float(), *args[1:], **kwargs)


def _widened(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap one of transformers' products of `(tokens, inputs)` with the experts' weights."""

    @wraps(product)
    def wide_product(x: Tensor, *args: object, **kwargs: object) -> Tensor:
        scales = row_scales(x)
        call = inspect.signature(product).bind((x / scales).half(), *args, **kwargs)
        bias = call.arguments.pop("bias", None)
        output = product(*call.args, **call.kwargs) * scales
        return output if bias is None else output + bias

    setattr(wide_product, WIDE, True)
    return wide_product
