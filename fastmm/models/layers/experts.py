"""Fused experts: a mixture's experts, held as `(experts, rows, columns)` parameters and not as linear layers.

PEFT adapts such a parameter by adding LoRA to the whole of it at each call. That reads and writes every expert for each
decoded token, and in 16 bits the sum rounds a small update away. Here each token goes through the two small matrices
of its own experts, as it would in a linear layer.
"""

import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils import CONFIG_NAME
from torch import Tensor, nn
from torch.nn.functional import pad

from fastmm.models.layers.linear import active_adapters
from fastmm.models.layers.wide import WideExpertsForward, in_float16
from fastmm.utils.logging import warn_once
from fastmm.utils.scoped import override_attr

_RANK_MULTIPLE = 8  # a grouped product needs rows that are a multiple of 16 bytes long


def fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the experts' fused weights, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts." in name}


def adapts_a_parameter(module: nn.Module) -> bool:
    """Whether a module is PEFT's wrapper for one of `target_parameters`."""
    return isinstance(module, LoraLayer) and hasattr(module, "parameter_name")


def install_expert_lora(model: nn.Module) -> None:
    """Apply LoRA token by token in the experts that run on transformers' grouped products. It is safe to call again."""
    wrappers: list[LoraLayer] = [module for module in model.modules() if adapts_a_parameter(module)]
    inner = {wrapper.base_layer for wrapper in wrappers}
    for wrapper in wrappers:
        if wrapper in inner or isinstance(wrapper.forward, _ExpertsForward):
            continue
        experts = wrapper.get_base_layer()
        has_implementations = hasattr(experts, "is_transposed")  # which transformers sets along with them
        if has_implementations and experts.config._experts_implementation in ("auto", "grouped_mm"):
            wrapper.forward = _ExpertsForward(wrapper)


def follow_stored_adapter(model: nn.Module, folder: str | Path) -> None:
    """Remove LoRA from the experts if the adapter in `folder`, which is about to be loaded, has none there."""
    if not isinstance(model, PeftModel) or len(model.peft_config) > 1 or not Path(folder, CONFIG_NAME).exists():
        return
    config = model.active_peft_config
    stored = json.loads(Path(folder, CONFIG_NAME).read_bytes())
    if stored.get("target_parameters") or not getattr(config, "target_parameters", None):
        return
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if adapts_a_parameter(child) and not adapts_a_parameter(parent):
                setattr(parent, name, child.get_base_layer())
    config.target_parameters = None
    warn_once(f"The adapter in {folder} has no LoRA on the experts, so the model goes on without any there.")


class _ExpertsForward:
    """The `forward` of adapted experts. It runs transformers' own, and adds LoRA to each grouped product."""

    def __init__(self, outermost: LoraLayer) -> None:
        self.outermost = outermost
        self.fallback = outermost.forward

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        if isinstance(self.fallback, WideExpertsForward):
            return WideExpertsForward(self._with_adapters)(*args, **kwargs)
        return self._with_adapters(*args, **kwargs)

    def _with_adapters(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        from transformers.integrations import moe

        wrappers = [self.outermost]
        while adapts_a_parameter(wrappers[-1].base_layer):  # PEFT nests a wrapper for each parameter that it adapts
            wrappers.append(wrappers[-1].base_layer)
        if kwargs or any(wrapper.merged for wrapper in wrappers):
            return self.fallback(*args, **kwargs)
        unapplied = {id(wrapper.get_param()): wrapper for wrapper in wrappers}
        with override_attr(moe, "_grouped_linear", partial(_adapted_product, moe._grouped_linear, unapplied)):
            output = moe.grouped_mm_experts_forward(self.outermost.get_base_layer(), *args)
        if unapplied:  # a weight bypassed the grouped product, so its adapter was not applied
            return self.fallback(*args)
        return output


def _adapted_product(
    product: Callable[..., Tensor],
    unapplied: dict[int, LoraLayer],
    x: Tensor,
    weight: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """Multiply `(tokens, inputs)`, sorted by expert, by the experts' weights and by the adapters of those weights."""
    output = product(x, weight, *args, **kwargs)
    wrapper = unapplied.pop(id(weight), None)
    if wrapper is None:
        return output
    offsets = inspect.signature(product).bind(x, weight, *args, **kwargs).arguments["offs"]
    for name in active_adapters(wrapper):
        down, up = _matrices(wrapper, name)
        low_rank = product(x if in_float16(x) else x.to(weight.dtype), down, offs=offsets)
        output = output + wrapper.scaling[name] * product(low_rank, up, offs=offsets)
    return output


def _matrices(wrapper: LoraLayer, name: str) -> tuple[Tensor, Tensor]:
    """Return an adapter's `(experts, rank, inputs)` and `(experts, outputs, rank)` matrices, in the experts' dtype."""
    weight = wrapper.get_param()
    down = wrapper.lora_A[name].weight.to(weight.dtype).unflatten(0, (len(weight), -1))
    up = wrapper.lora_B[name].weight.to(weight.dtype).unflatten(1, (-1, len(weight))).permute(2, 0, 1)
    if getattr(wrapper, "_did_swap_in_out_features", False) == wrapper.get_base_layer().is_transposed:
        down, up = up.mT, down.mT  # this release of PEFT swaps the input and output sizes
    padding = -up.shape[2] % _RANK_MULTIPLE
    if padding:
        down = pad(down, (0, 0, 0, padding))
        up = pad(up, (0, padding))
    return down.contiguous(), up.contiguous()
