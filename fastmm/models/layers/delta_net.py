"""Keeping the backward of a gated delta net, the linear attention of Qwen3.5, in proportion to the length.

Without flash-linear-attention, transformers loops over chunks, and takes each by indexing the whole sequence. Autograd
answers each such index with a gradient of the whole sequence's size. So the rule is run a segment at a time instead,
and each segment starts from the state that the one before has left.
"""

import functools
import inspect
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.utils import gpu

SEGMENT = 512  # tokens: 8 chunks
DeltaRule = Callable[..., tuple[Tensor, Tensor]]  # returns the output and the final state


def avoid_quadratic_delta_rule(model: nn.Module) -> None:
    """Wrap the chunked rule that the model's delta nets call. It is safe to call again."""
    for module in model.modules():
        if not type(module).__name__.endswith("GatedDeltaNet"):
            continue
        owner: object = inspect.getmodule(type(module))
        name = "torch_chunk_gated_delta_rule"
        if hasattr(module, "chunk_gated_delta_rule"):  # early releases of transformers 5 keep it on the layer
            owner, name = module, "chunk_gated_delta_rule"
        rule = getattr(owner, name, None)
        if rule is not None and getattr(rule, "func", None) is not _in_segments:
            setattr(owner, name, functools.partial(_in_segments, rule))


def _in_segments(rule: DeltaRule, *tensors: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The query, key and value, and the options `g` and `beta`, are `(rows, tokens, ...)`."""
    is_long = len(tensors) == 3 and tensors[0].shape[1] > SEGMENT and torch.is_grad_enabled()
    if not is_long or options.get("cu_seqlens") is not None or (gpu.is_gpu(tensors[0].device) and find_spec("fla")):
        return rule(*tensors, **options)
    segments = [tensor.split(SEGMENT, 1) for tensor in (*tensors, options["g"], options["beta"])]
    state: Any = options.get("initial_state")
    outputs = []
    for query, key, value, decay, strength in zip(*segments, strict=True):
        options.update(g=decay, beta=strength, initial_state=state, output_final_state=True)
        output, state = rule(query, key, value, **options)
        outputs.append(output)
    return torch.cat(outputs, 1), state
