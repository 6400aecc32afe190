"""From hidden states to log-probs, through the chunked kernel."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.engine.model_runner import ModelRunner
from fastmm.kernels.logit_tiles import FLOOR, LogitTransform
from fastmm.kernels.logprobs import candidate_logprobs, token_logprobs
from fastmm.prompts.prompt import Prompt


@dataclass(frozen=True)
class LMHead:
    """A model's output layer, and what the model does to its result."""

    layer: Any
    transform: LogitTransform
    in_fp32: bool = False

    @classmethod
    def measure(cls, runner: ModelRunner, temperature: float, in_fp32: bool) -> "LMHead | None":
        """Learn the model's logit scale and soft cap by experiment, or return None if it does something else.

        Families name these settings differently, and a new one may not name them at all. So a known ramp is put in
        place of the layer's output, and the logits that come out are fitted.
        """
        layer = runner.structure.head
        inner = getattr(layer, "original_module", layer)  # PEFT's wrapper for modules_to_save
        if type(inner) is not nn.Linear or inner.weight.is_meta:
            return None
        tiny, huge = 2.0**-12, 2.0**40
        ramp = torch.linspace(-50, 50, inner.out_features, device=inner.weight.device)
        ramp[:2] = ramp.new_tensor([tiny, huge])
        with torch.no_grad(), layer.register_forward_hook(lambda *_: ramp.clone()[None, None]):
            logits = runner.read(Prompt(torch.zeros(2, dtype=torch.long))).logits[0, -1].float().to(ramp.device)

        scale, limit = float(logits[0]) / tiny, float(logits[1])
        transform = LogitTransform(scale, limit if limit < scale * huge / 2 else None)
        if logits.shape != ramp.shape or not torch.allclose(logits, transform(ramp), rtol=1e-5, atol=1e-5):
            return None
        return cls(layer, replace(transform, temperature=temperature), in_fp32)

    def logprobs(
        self, hidden: Tensor, targets: Tensor, candidates: Tensor | None, extra_bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`(tokens,)` log-probs and entropies from `(tokens, width)`."""
        weight, bias = self.layer.weight, self.layer.bias  # read now: PEFT swaps them for the reference pass
        if extra_bias is not None:
            bias = extra_bias if bias is None else bias + extra_bias
        dtype = torch.float32 if self.in_fp32 else compute_dtype(weight)
        hidden, targets = hidden.to(weight.device, dtype), targets.to(weight.device)
        logprobs, entropy = token_logprobs(hidden, weight, bias, targets, self.transform)
        if candidates is not None:
            logprobs = candidate_logprobs(hidden, weight, bias, targets, candidates.to(weight.device), self.transform)
        return logprobs, entropy


def logprobs_from_logits(
    logits: Tensor, targets: Tensor, candidates: Tensor | None, temperature: float
) -> tuple[Tensor, Tensor]:
    """The same as `Head.logprobs`, from `(tokens, vocabulary)` logits, for a model whose head cannot be measured."""
    everything = (logits.float() / temperature).clamp(min=FLOOR).log_softmax(1)
    logprobs = everything.gather(1, targets.to(logits.device)[:, None])[:, 0]
    if candidates is not None:
        candidates = candidates.to(logits.device)
        logprobs = logprobs - everything.gather(1, candidates.clamp(min=0)).masked_fill(
            candidates < 0, FLOOR
        ).logsumexp(1)
    return logprobs, -(everything.exp() * everything).sum(1)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product with `tensor` runs here."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def precision(runner: ModelRunner) -> torch.dtype:
    """The coarsest floating-point type that the model computes in, here. int8 counts as bf16, and TF32 as fp16."""
    base = runner.structure.base
    dtypes = {base.dtype, compute_dtype(base.get_input_embeddings().weight), torch.float32}
    if getattr(base, "is_loaded_in_4bit", False):
        dtypes.add(base.config.quantization_config.bnb_4bit_compute_dtype)
    if getattr(base, "is_loaded_in_8bit", False):
        dtypes.add(torch.bfloat16)
    matmul = torch.backends.cuda.matmul
    tf32 = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32  # torch < 2.9
    if runner.device.type == "cuda" and tf32:
        dtypes.add(torch.float16)
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
