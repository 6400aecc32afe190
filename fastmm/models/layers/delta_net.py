"""Two corrections to transformers' PyTorch version of the gated delta rule, the linear attention of Qwen3.5.

- It loops over chunks, and indexes the whole sequence for each. The backward of each index allocates a gradient of the
  whole sequence, so the cost is quadratic. Here the rule runs in segments, each from the state of the one before.
- It upcasts its inputs to fp32, but autocast turns its products back into fp16, and some releases normalise the
  queries and keys before the upcast. Under fp16 autocast, the whole rule runs in fp32 here.
"""

import functools
import inspect
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.models.layers.wide import in_float16
from fastmm.utils import gpu
from fastmm.utils.patching import on_demand, patch

SEGMENT = 512  # tokens: 8 chunks
DeltaRule = Callable[..., tuple[Tensor, Tensor]]  # returns the output and the final state
_REASON = on_demand(
    "torch_chunk_gated_delta_rule, in the modeling file of a loaded hybrid model",
    "Run the delta rule in segments, so that its backward is not quadratic, and in fp32 under fp16 autocast.",
)


def avoid_quadratic_delta_rule(model: nn.Module) -> None:
    """Wrap the chunked rule that the model's delta nets call. It is safe to call again."""
    for module in model.modules():
        if not type(module).__name__.endswith("GatedDeltaNet"):
            continue
        rule = getattr(module, "chunk_gated_delta_rule", None)  # early releases of transformers 5 keep it on the layer
        if rule is None:
            modeling = inspect.getmodule(type(module))
            is_remote_code = not type(module).__module__.startswith("transformers.")
            patch(modeling, "torch_chunk_gated_delta_rule", _REASON, _in_segments, optional=is_remote_code)
        elif getattr(rule, "func", None) is not _in_segments:
            vars(module)["chunk_gated_delta_rule"] = functools.partial(_in_segments, rule)


def _in_segments(rule: DeltaRule, *tensors: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Run `rule`. The query, key and value, and the options `g` and `beta`, are `(rows, tokens, ...)`."""
    if len(tensors) != 3 or _is_fused_kernel(rule, tensors[0].device):
        return rule(*tensors, **options)
    if in_float16(tensors[0]):
        with torch.autocast(tensors[0].device.type, enabled=False):
            output, final_state = _in_segments(rule, *(tensor.float() for tensor in tensors), **options)
        return output.to(tensors[0].dtype), final_state
    if tensors[0].shape[1] <= SEGMENT or not torch.is_grad_enabled() or options.get("cu_seqlens") is not None:
        return rule(*tensors, **options)
    segments = [tensor.split(SEGMENT, 1) for tensor in (*tensors, options["g"], options["beta"])]
    state: Any = options.get("initial_state")
    outputs = []
    for query, key, value, decay, strength in zip(*segments, strict=True):
        options.update(g=decay, beta=strength, initial_state=state, output_final_state=True)
        output, state = rule(query, key, value, **options)
        outputs.append(output)
    return torch.cat(outputs, 1), state


def _is_fused_kernel(rule: DeltaRule, device: torch.device) -> bool:
    """Whether flash-linear-attention serves the rule, as a package or as a Hub kernel, which replaces `forward`."""
    return gpu.is_gpu(device) and (find_spec("fla") is not None or "forward" in vars(rule))
