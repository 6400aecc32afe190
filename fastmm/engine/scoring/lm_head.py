"""From hidden states to log-probs, through the chunked kernel that never holds all the logits."""

from dataclasses import dataclass, replace

import torch
from peft.tuners.lora import LoraLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from fastmm.engine.attention.tiles import recomputed
from fastmm.engine.model_runner import ModelRunner, compute_dtype
from fastmm.engine.types import BatchStates, Scores, ScoringBatch
from fastmm.kernels.logit_tiles import FLOOR, LogitTransform
from fastmm.kernels.logprobs import TokenScores, candidate_logprobs, token_scores
from fastmm.models.layers.linear import LinearLayer, active_adapters, base_layer, is_plain_lora
from fastmm.models.structure import FrameModel
from fastmm.prompts.prompt import Prompt

OWN_FORWARD_TOKENS = 256  # whose logits are held at once, in a head that the kernel cannot stand in for


@dataclass(frozen=True)
class LMHead:
    """A model's output layer, and what the model does to its result."""

    layer: nn.Linear  # or PEFT's wrapper around one
    transform: LogitTransform
    in_fp32: bool = False
    frames: FrameModel | None = None
    is_one_product: bool = True  # and not quantised, or under DoRA. Then the kernel computes it
    with_mean: bool = False  # also find the mean of the logits

    @classmethod
    def measure(cls, runner: ModelRunner) -> "LMHead | None":
        """Learn the model's logit scale and soft cap by experiment, or return None if it does something else.

        Families name these settings differently, and a new one may not name them at all. So a known ramp is put in
        place of the layer's output, and the logits that come out are fitted.
        """
        layer = runner.structure.head
        linear = base_layer(getattr(layer, "original_module", layer))  # for modules_to_save and trainable tokens
        if not isinstance(linear, nn.Linear) or linear.weight.is_meta:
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
        is_one_product = type(linear) is nn.Linear and is_plain_lora(layer)
        return cls(layer, transform, frames=runner.structure.frames, is_one_product=is_one_product)

    def scores(self, hidden: Tensor, targets: Tensor, candidates: Tensor | None, columns: Tensor) -> TokenScores:
        """Score `(tokens,)` targets. `columns` is each token's index within its completion."""
        if not self.is_one_product:
            return self._scores_by_own_forward(hidden, targets, candidates)
        if self.frames is None:
            return self._scores(hidden, targets, candidates)
        scores = self._scores(hidden, targets, None, self.frames.logit_bias(early=False))
        early = (columns < self.frames.early_steps).nonzero(as_tuple=True)
        early_scores = self._scores(hidden[early], targets[early], None, self.frames.logit_bias(early=True))
        return TokenScores(*(later.index_put(early, own) for later, own in zip(scores, early_scores, strict=True)))

    def _scores_by_own_forward(self, hidden: Tensor, targets: Tensor, candidates: Tensor | None) -> TokenScores:
        def score(span: slice, states: Tensor) -> TokenScores:
            logits = self.transform(self.layer(states))
            return _scores_from_logits(logits, targets[span], None if candidates is None else candidates[span], 1.0)

        spans = (slice(start, start + OWN_FORWARD_TOKENS) for start in range(0, len(hidden), OWN_FORWARD_TOKENS))
        tiles = [recomputed(score, *tile) for tile in zip(spans, hidden.split(OWN_FORWARD_TOKENS), strict=True)]
        return TokenScores(*map(torch.cat, zip(*tiles, strict=True)))

    def _scores(
        self, hidden: Tensor, targets: Tensor, candidates: Tensor | None, extra_bias: Tensor | None = None
    ) -> TokenScores:
        hidden, weight, bias = _as_one_product(self.layer, hidden)
        if bias is None:
            bias = extra_bias
        elif extra_bias is not None:
            bias = bias + extra_bias
        dtype = torch.float32 if self.in_fp32 else compute_dtype(weight)
        hidden = hidden.to(weight.device, dtype)
        targets = targets.to(weight.device)
        scores = token_scores(hidden, weight, bias, targets, self.transform, self.with_mean)
        if candidates is None:
            return scores
        candidates = candidates.to(weight.device)
        return scores._replace(logprobs=candidate_logprobs(hidden, weight, bias, targets, candidates, self.transform))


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


def batch_scores(head: LMHead | None, states: BatchStates, rows: ScoringBatch) -> Scores:
    """Return a batch's scores, with 0 wherever no token is scored. Without a head, `states` holds logits."""
    is_token = rows.is_token
    zeros = torch.zeros(is_token.shape, device=rows.tokens.device)
    if not is_token.any():
        statistics = {name: zeros.bool() if name == "is_top1" else zeros for name in rows.statistics}
        return Scores(zeros, zeros, statistics=statistics)

    where = is_token.nonzero(as_tuple=True)
    predicting = torch.cat(states.predicting)
    targets = rows.tokens[where]
    candidates = None if rows.candidates is None else rows.candidates[where]

    def at(temperature: float) -> TokenScores:
        if head is None:
            return _scores_from_logits(predicting, targets, candidates, temperature)
        transform, with_mean = replace(head.transform, temperature=temperature), "mean_logits" in rows.statistics
        tempered = replace(head, transform=transform, in_fp32=rows.head_in_fp32, with_mean=with_mean)
        return tempered.scores(predicting, targets, candidates, columns=where[1])

    def padded(values: Tensor) -> Tensor:
        return zeros.to(values.dtype).index_put(where, values.to(zeros.device))

    scores = at(rows.temperature)
    found = scores._asdict()
    if "log_sum_sq_probs" in rows.statistics:
        with torch.no_grad():  # at half the temperature, a token's probability is its square over that sum
            found["log_sum_sq_probs"] = 2 * scores.logprobs - at(rows.temperature / 2).logprobs
    statistics = {name: padded(found[name]) for name in rows.statistics}
    return Scores(padded(scores.logprobs), padded(scores.entropy), statistics=statistics)


def _scores_from_logits(logits: Tensor, targets: Tensor, candidates: Tensor | None, temperature: float) -> TokenScores:
    """The same as `LMHead.scores`, from `(tokens, vocabulary)` logits."""
    logits, targets = logits.float() / temperature, targets.to(logits.device)
    distribution = logits.clamp(min=FLOOR).log_softmax(1)
    logprobs = distribution.gather(1, targets[:, None])[:, 0]
    if candidates is not None:
        candidates = candidates.to(logits.device)
        of_candidates = distribution.gather(1, candidates.clamp(min=0)).masked_fill(candidates < 0, FLOOR)
        logprobs = logprobs - of_candidates.logsumexp(1)
    entropy = -(distribution.exp() * distribution).sum(1)
    return TokenScores(logprobs, entropy, logits.argmax(1) == targets, logits.detach().mean(1))
