"""From logits and a random number to a token, with that token's log-prob and the distribution's entropy.

The token is found by inverting the cumulative distribution on two levels: first its block of the vocabulary, and then
its place in that block. Only those two short sums need fp64, in which a rare token keeps its share of a sum near 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastmm.kernels.autotune import Arguments, is_close, kernel
from fastmm.kernels.logit_tiles import FLOOR
from fastmm.utils import gpu

BLOCK = 1024
NEVER = 1 << 62
CPU_LOGITS = 1 << 21  # sampled at a time. Larger temporaries cost more in page faults than in arithmetic.
_SLACK = 1e-3  # rounding may move a cumulative share by this much, when it moves a token across top-p's edge


@dataclass(frozen=True)
class SamplingMetadata:
    """What is done to the logits, in transformers' order: penalty, bans, temperature, top-k, top-p and min-p.

    A token that ties with the last one that top-k or top-p keeps is kept too.
    """

    allowed_from: Tensor | None = None  # (vocabulary,): the tokens that a row must have before it may sample each one
    penalty: float = 1.0
    temperature: float = 1.0  # 0 for greedy decoding
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logprob_temperature: float = 1.0  # the only setting that affects the reported log-prob and entropy


def _is_within_slack(args: Arguments, found: Sequence[Tensor]) -> bool:
    logits, uniform, metadata, lengths, seen = args
    tokens, scores = found
    lowest, _ = sample.reference(logits, (uniform - _SLACK).clamp(min=0), metadata, lengths, seen)
    highest, _ = sample.reference(logits, (uniform + _SLACK).clamp(max=1), metadata, lengths, seen)
    if not ((lowest <= tokens) & (tokens <= highest)).all():
        return False
    expected = policy_scores(logits, tokens, metadata.logprob_temperature)
    return is_close(scores - 1, expected - 1, 1e-4)  # both are 0 where the policy is certain


@kernel("sampler", verify=_is_within_slack)
def sample(
    logits: Tensor, uniform: Tensor, metadata: SamplingMetadata, lengths: Tensor, seen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `(rows,)` tokens and their `policy_scores`, from `(rows, vocabulary)` logits.

    Each row has an fp64 number in [0, 1), and its count of tokens so far. `seen` marks the tokens to be penalised.
    """
    rows = len(logits) if gpu.is_gpu(logits.device) else max(1, CPU_LOGITS // logits.shape[1])
    if rows >= len(logits):
        return _sample_rows(logits, uniform, metadata, lengths, seen)
    results = []
    for start in range(0, len(logits), rows):
        at = slice(start, start + rows)
        results.append(_sample_rows(logits[at], uniform[at], metadata, lengths[at], None if seen is None else seen[at]))
    tokens, scores = map(torch.cat, zip(*results, strict=True))
    return tokens, scores


def _sample_rows(
    logits: Tensor, uniform: Tensor, metadata: SamplingMetadata, lengths: Tensor, seen: Tensor | None
) -> tuple[Tensor, Tensor]:
    changed = logits.float().nan_to_num(0.0, 0.0, FLOOR)  # the caller finds NaN in the log-probs
    if seen is not None:
        penalized = torch.where(changed < 0, changed * metadata.penalty, changed / metadata.penalty)
        changed = torch.where(seen, penalized, changed)
    if metadata.allowed_from is not None:
        changed.masked_fill_(lengths[:, None] < metadata.allowed_from, FLOOR)
    tokens = _draw(_weights(changed, metadata), uniform) if metadata.temperature else changed.argmax(1)
    return tokens, policy_scores(logits, tokens, metadata.logprob_temperature)


def policy_scores(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Return `(rows, 2)`: each token's log-prob and its distribution's entropy, before any penalty or filter."""
    logprobs = (logits.float() / temperature).log_softmax(1)
    chosen = logprobs.gather(1, tokens[:, None])
    entropy = -logprobs.exp().mul_(logprobs.clamp_(min=FLOOR)).sum(1, keepdim=True)
    return torch.cat([chosen, entropy], 1)


def _weights(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """Return each token's probability over that of the likeliest, with 0 for those that a filter removes."""
    weights = logits.sub_(logits.amax(1, keepdim=True)).div_(metadata.temperature).exp_()
    if 0 < metadata.top_k < weights.shape[1]:
        weights *= weights >= weights.topk(metadata.top_k).values[:, -1:]
    if metadata.top_p < 1.0:
        ascending = weights.sort().values
        cumulative = ascending.cumsum(1)
        removed = (cumulative <= (1 - metadata.top_p) * cumulative[:, -1:]).sum(1, keepdim=True)
        weights *= weights >= ascending.gather(1, removed.clamp(max=weights.shape[1] - 1))
    if metadata.min_p:
        weights *= weights >= metadata.min_p
    return weights


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    rows, vocabulary = weights.shape
    if vocabulary % BLOCK:
        weights = pad(weights, (0, -vocabulary % BLOCK))
    blocks = weights.view(rows, -1, BLOCK)
    block, share = _invert(blocks.sum(2), uniform[:, None])
    place, _ = _invert(blocks.gather(1, block[:, :, None].expand(-1, -1, BLOCK))[:, 0], share)
    return (block * BLOCK + place)[:, 0]


def _invert(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry in which the running sum passes `share` of the total, and how far into that entry it does."""
    cumulative = weights.cumsum(1, dtype=torch.float64)
    target = share.clamp(0, 1 - 1e-12) * cumulative[:, -1:]
    index = (cumulative <= target).sum(1, keepdim=True)
    return index, 1 - (cumulative.gather(1, index) - target) / weights.gather(1, index)
