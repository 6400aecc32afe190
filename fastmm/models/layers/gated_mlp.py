"""Telling by experiment whether a module is a gated MLP, such as SwiGLU."""

from typing import Any

import torch
from torch import Tensor, nn

from fastmm.kernels.layer_ops import ACTIVATIONS
from fastmm.models.layers.stacked_projection import GATE_AND_UP
from fastmm.utils import gpu
from fastmm.utils.scoped import Override, override_attrs

MLP_LAYERS = (*GATE_AND_UP, "down_proj")


def gating(mlp: nn.Module) -> str | None:
    """Name the activation, if `mlp` is `down(activation(gate(x)) * up(x))` and nothing more."""
    layers: list[Any] = [mlp._modules.get(name) for name in MLP_LAYERS]
    gate, up, down = layers
    if not all(hasattr(layer, "in_features") for layer in layers) or down.weight.is_meta:
        return None
    device = down.weight.device
    gates = torch.linspace(-30, 30, down.in_features, device=device)[None, None] ** 3 / 900
    ups = 30 * gates.cos()
    overrides: list[Override] = [
        (gate, "forward", lambda x: gates * x.mean()),
        (up, "forward", lambda x: ups * x.mean()),
        (down, "forward", lambda x: x),
    ]
    overrides += [(module, "training", True) for module in mlp.modules()]  # so that dropout shows
    in_fp32 = torch.autocast(device.type, enabled=False)
    with override_attrs(overrides), torch.no_grad(), in_fp32, gpu.keeping_random_state(device):
        try:
            found = mlp.forward(torch.ones(1, 1, gate.in_features, device=device))
        except (RuntimeError, TypeError):  # it takes more arguments, or does more with its projections
            return None
    if not isinstance(found, Tensor) or found.shape != ups.shape:
        return None
    for name, activation in ACTIVATIONS.items():
        if torch.allclose(found, activation(gates) * ups, rtol=1e-5, atol=1e-4):
            return name
    return None
