"""The dtype that a merged model's config names, which is the one that transformers and vLLM then compute in."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fastmm.models.structure import ModelStructure
from fastmm.utils.logging import warn_once
from fastmm.utils.scoped import evaluating

PROBE_TOKENS = 16
LIMIT = torch.finfo(torch.float16).max / 2  # other inputs will go higher than the probe's


def dtype_for_config(structure: ModelStructure) -> torch.dtype:
    """Return the model's dtype, or fp32 for an fp16 model that would overflow without `float16.py`."""
    dtype = structure.base.dtype
    if dtype != torch.float16 or _largest_activation(structure) < LIMIT:
        return dtype
    warn_once(
        "This model's activations are too large for float16 outside fastmm, so the merged model's config says float32. "
        "Its weights are stored in 16 bits. Load it in float32 or bfloat16."
    )
    return torch.float32


def _largest_activation(structure: ModelStructure) -> float:
    """Run the decoder on a few tokens. Outliers are largest at the first, and hardly depend on the text."""
    peaks = [0.0]

    def measure(module: nn.Module, args: object, output: object) -> None:
        state = output[0] if isinstance(output, tuple) and output else output
        if isinstance(state, Tensor) and state.dtype == torch.float32 and state.numel():
            peaks.append(float(state.abs().max()))

    embeddings = structure.embedding_weight
    ids = torch.linspace(0, len(embeddings) // 2, PROBE_TOKENS).long()
    ids[0] = getattr(structure.text_config, "bos_token_id", None) or 0
    with ExitStack() as stack, torch.no_grad(), evaluating(structure.decoder):
        for module in structure.decoder.modules():
            if not hasattr(module, "in_features"):  # a hook inside LoRA would send the layer through PEFT
                stack.enter_context(module.register_forward_hook(measure))
        structure.decoder(input_ids=ids[None].to(embeddings.device), use_cache=False)
    return max(peaks)
