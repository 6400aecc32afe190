"""From hidden states to log-probs, through the chunked kernel that never holds all the logits."""

from dataclasses import dataclass, replace

import torch
from peft.tuners.lora import LoraLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from fastmm.engine.model_runner import ModelRunner, compute_dtype
from fastmm.engine.types import BatchStates, ScoringBatch
from fastmm.kernels.logit_tiles import FLOOR, LogitTransform
from fastmm.kernels.logprobs import candidate_logprobs, token_logprobs
from fastmm.models.layers.linear import LinearLayer, active_adapters, base_layer, is_plain_lora
from fastmm.models.structure import FrameModel
from fastmm.prompts.prompt import Prompt


@dataclass(frozen=True)
class LMHead:
    """A model's output layer, and what the model does to its result."""

    layer: nn.Linear  # or PEFT's wrapper around one
    transform: LogitTransform
    in_fp32: bool = False
    frames: FrameModel | None = None

    @classmethod
    def measure(cls, runner: ModelRunner) -> "LMHead | None":
        """Learn the model's logit scale and soft cap by experiment, or return None if it does something else.

        Families name these settings differently, and a new one may not name them at all. So a known ramp is put in
        place of the layer's output, and the logits that come out are fitted.
        """
        layer = runner.structure.head
        linear = base_layer(getattr(layer, "original_module", layer))  # for modules_to_save and trainable tokens
        if type(linear) is not nn.Linear or linear.weight.is_meta or not is_plain_lora(layer):
            return None
        tiny = 2.0**-12  # a soft cap leaves this unchanged, so it shows the scale
        huge = 2.0**40  # and this shows the cap
        ramp = torch.linspace(-50, 50, linear.out_features, device=linear.weight.device)
        ramp[:2] = ramp.new_tensor([tiny, huge])
        with torch.no_grad(), layer.register_forward_hook(lambda *_: ramp.clone()[None, None]):
            output = runner.forward_row(Prompt(torch.zeros(2, dtype=torch.long)))
        logits = output.logits[0, -1].float().to(ramp.device)

        scale = float(logits[0]) / tiny
        largest = float(logits[1])
        softcap = largest if largest < scale * huge / 2 else None
        transform = LogitTransform(scale, softcap)
        if logits.shape != ramp.shape or not torch.allclose(logits, transform(ramp), rtol=1e-5, atol=1e-5):
            return None
        return cls(layer, transform, frames=runner.structure.frames)

    def logprobs(
        self, hidden: Tensor, targets: Tensor, candidates: Tensor | None, columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `(tokens,)` log-probs and entropies. `columns` is each token's index within its completion."""
        if self.frames is None:
            return self._logprobs(hidden, targets, candidates)
        logprobs, entropy = self._logprobs(hidden, targets, None, self.frames.logit_bias(early=False))
        early = (columns < self.frames.early_steps).nonzero(as_tuple=True)
        early_bias = self.frames.logit_bias(early=True)
        early_logprobs, early_entropy = self._logprobs(hidden[early], targets[early], None, early_bias)
        return logprobs.index_put(early, early_logprobs), entropy.index_put(early, early_entropy)

    def _logprobs(
        self, hidden: Tensor, targets: Tensor, candidates: Tensor | None, extra_bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden, weight, bias = _as_one_product(self.layer, hidden)
        if bias is None:
            bias = extra_bias
        elif extra_bias is not None:
            bias = bias + extra_bias
        dtype = torch.float32 if self.in_fp32 else compute_dtype(weight)
        hidden = hidden.to(weight.device, dtype)
        targets = targets.to(weight.device)
        logprobs, entropy = token_logprobs(hidden, weight, bias, targets, self.transform)
        if candidates is not None:
            logprobs = candidate_logprobs(hidden, weight, bias, targets, candidates.to(weight.device), self.transform)
        return logprobs, entropy


def _as_one_product(layer: LinearLayer, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the input, weight and bias of the one linear map that the head is with its active adapters."""
    weight = layer.weight
    if isinstance(layer, TrainableTokensWrapper):
        return hidden, weight, layer.original_module.bias
    bias = layer.bias
    if not isinstance(layer, LoraLayer):
        return hidden, weight, bias
    inputs = [hidden]
    weights = [weight]
    for name in active_adapters(layer):  # LoRA's low-rank features are further inputs, and B holds their weights
        down, up = layer.lora_A[name], layer.lora_B[name]
        low_rank = down(layer.lora_dropout[name](hidden.to(down.weight)))
        inputs.append(layer.scaling[name] * low_rank.to(hidden))
        weights.append(up.weight.to(weight.dtype))
    return torch.cat(inputs, 1), torch.cat(weights, 1), bias


def batch_logprobs(head: LMHead | None, states: BatchStates, rows: ScoringBatch) -> tuple[Tensor, Tensor]:
    """Return `(rows, columns)` log-probs and entropies, with 0 on padding. Without a head, `states` holds logits."""
    is_token = rows.is_token
    zeros = torch.zeros(is_token.shape, device=rows.tokens.device)
    if not is_token.any():
        return zeros, zeros

    where = is_token.nonzero(as_tuple=True)
    predicting = torch.cat(states.predicting)
    targets = rows.tokens[where]
    candidates = None if rows.candidates is None else rows.candidates[where]
    if head is None:
        logprobs, entropy = _logprobs_from_logits(predicting, targets, candidates, rows.temperature)
    else:
        head = replace(head, transform=replace(head.transform, temperature=rows.temperature), in_fp32=rows.head_in_fp32)
        logprobs, entropy = head.logprobs(predicting, targets, candidates, columns=where[1])

    def padded(values: Tensor) -> Tensor:
        return zeros.to(values.dtype).index_put(where, values.to(zeros.device))

    return padded(logprobs), padded(entropy)


def _logprobs_from_logits(
    logits: Tensor, targets: Tensor, candidates: Tensor | None, temperature: float
) -> tuple[Tensor, Tensor]:
    """The same as `LMHead.logprobs`, from `(tokens, vocabulary)` logits."""
    distribution = (logits.float() / temperature).clamp(min=FLOOR).log_softmax(1)
    logprobs = distribution.gather(1, targets.to(logits.device)[:, None])[:, 0]
    if candidates is not None:
        candidates = candidates.to(logits.device)
        of_candidates = distribution.gather(1, candidates.clamp(min=0)).masked_fill(candidates < 0, FLOOR)
        logprobs = logprobs - of_candidates.logsumexp(1)
    entropy = -(distribution.exp() * distribution).sum(1)
    return logprobs, entropy
