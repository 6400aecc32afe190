"""`sample` as one Triton kernel. Top-k and top-p find their threshold by bisection, so nothing is sorted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmm.kernels.sampling import SamplingMetadata
from fastmm.kernels.triton_common import FLOOR, warps_for
from fastmm.utils import gpu

MAX_BLOCK = 2048
ONE_AS_BITS = tl.constexpr(0x3F800000)  # floats from 0 to 1 have the order of their bits, read as integers


@triton.jit
def _kept(
    weights: tl.tensor, vocabulary: tl.tensor, threshold: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The sum of the weights from `threshold` up, or with `COUNT` their number."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocabulary, BLOCK):
        token = start + tl.arange(0, BLOCK)
        weight = tl.load(weights + token, mask=token < vocabulary, other=-1.0)
        total += tl.where(weight >= threshold, 1.0 if COUNT else weight, 0.0)
    return tl.sum(total)


@triton.jit
def _threshold(
    weights: tl.tensor, vocabulary: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The highest threshold at which `_kept` still reaches `wanted`."""
    low = tl.full((), 0, tl.int32)
    high = tl.full((), ONE_AS_BITS, tl.int32)
    while low < high:
        middle = high - (high - low) // 2
        is_enough = _kept(weights, vocabulary, middle.to(tl.float32, bitcast=True), COUNT, BLOCK) >= wanted
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _invert(weights: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The entry in which the running sum passes `share` of the total, and how far into that entry it does."""
    entry = tl.arange(0, weights.shape[0])
    precise = weights.to(tl.float64)
    cumulative = tl.cumsum(precise, 0)
    target = share * tl.sum(precise)
    last = tl.max(tl.where(weights > 0, entry, 0))
    index = tl.min(tl.where((cumulative > target) & (weights > 0), entry, last))
    weight = tl.sum(tl.where(entry == index, precise, 0.0))
    return index, 1.0 - (tl.sum(tl.where(entry == index, cumulative, 0.0)) - target) / weight


@triton.jit(do_not_specialize=["uniform", "lengths", "uniform_row"])
def sample_kernel(
    logits: tl.tensor,
    uniform: tl.tensor,
    allowed_from: tl.tensor,
    lengths: tl.tensor,
    seen: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    uniform_row: tl.int32,
    vocabulary: tl.int32,
    penalty: tl.float32,
    temperature: tl.float32,
    top_k: tl.float32,
    top_p: tl.float32,
    min_p: tl.float32,
    logprob_temperature: tl.float32,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One program for each row. It reads the logits once, and does the rest in `weights`, which is its scratch."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * vocabulary
    weights += row.to(tl.int64) * vocabulary
    lane = tl.arange(0, BLOCK)

    # The policy's online softmax, as in `logit_tiles`, and the penalty and the bans.
    peak = tl.full((), FLOOR, tl.float32)
    mass = tl.full((), 0.0, tl.float32)
    moment = tl.full((), 0.0, tl.float32)
    best = tl.full((), float("-inf"), tl.float32)
    chosen = tl.full((), 0, tl.int32)
    for start in range(0, vocabulary, BLOCK):
        token = start + lane
        inside = token < vocabulary
        logit = tl.load(logits + token, mask=inside, other=float("-inf")).to(tl.float32)
        policy = logit / logprob_temperature
        policy = tl.where(policy < FLOOR, FLOOR, policy)
        new_peak = tl.maximum(peak, tl.max(policy))
        drop = peak - new_peak
        weight = tl.where(inside, tl.exp(policy - new_peak), 0.0)
        moment = tl.exp(drop) * (moment + drop * mass) + tl.sum(weight * (policy - new_peak))
        mass = tl.exp(drop) * mass + tl.sum(weight)
        peak = new_peak

        logit = tl.maximum(tl.where(logit < float("inf"), logit, 0.0), FLOOR)
        if seen is not None:
            is_seen = tl.load(seen + row.to(tl.int64) * vocabulary + token, mask=inside, other=0)
            logit = tl.where(is_seen, tl.where(logit < 0, logit * penalty, logit / penalty), logit)
        if allowed_from is not None:
            logit = tl.where(tl.load(lengths + row) < tl.load(allowed_from + token, mask=inside, other=0), FLOOR, logit)
        tl.store(weights + token, logit, mask=inside)
        logit = tl.where(inside, logit, float("-inf"))
        highest = tl.max(logit)
        chosen = tl.where(highest > best, tl.min(tl.where(logit == highest, token, vocabulary)), chosen)
        best = tl.maximum(best, highest)

    if temperature > 0:
        tl.debug_barrier()
        for start in range(0, vocabulary, BLOCK):
            inside = start + lane < vocabulary
            logit = tl.load(weights + start + lane, mask=inside, other=FLOOR)
            tl.store(weights + start + lane, tl.exp((logit - best) / temperature), mask=inside)
        tl.debug_barrier()
        threshold = tl.full((), 0.0, tl.float32)
        if top_k > 0:
            threshold = _threshold(weights, vocabulary, top_k, True, BLOCK)
        if top_p < 1:
            wanted = top_p * _kept(weights, vocabulary, threshold, False, BLOCK)
            threshold = tl.maximum(threshold, _threshold(weights, vocabulary, wanted, False, BLOCK))
        threshold = tl.maximum(threshold, min_p)

        sums = tl.zeros((BLOCKS,), tl.float32)
        for start in range(0, vocabulary, BLOCK):
            weight = tl.load(weights + start + lane, mask=start + lane < vocabulary, other=0.0)
            total = tl.sum(tl.where(weight >= threshold, weight, 0.0))
            sums = tl.where(tl.arange(0, BLOCKS) == start // BLOCK, total, sums)
        block, share = _invert(sums, tl.load(uniform + row * uniform_row))
        weight = tl.load(weights + block * BLOCK + lane, mask=block * BLOCK + lane < vocabulary, other=0.0)
        place, _ = _invert(tl.where(weight >= threshold, weight, 0.0), share)
        chosen = block * BLOCK + place

    tl.store(tokens + row, chosen)
    tl.store(scores + 2 * row, tl.load(logits + chosen).to(tl.float32) / logprob_temperature - peak - tl.log(mass))
    tl.store(scores + 2 * row + 1, tl.log(mass) - moment / mass)


def sample(
    logits: Tensor, uniform: Tensor, metadata: SamplingMetadata, lengths: Tensor, seen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `(rows,)` tokens, and `(rows, 2)` log-probs and entropies."""
    rows, vocabulary = logits.shape
    weights = logits.new_empty(rows, vocabulary, dtype=torch.float32)
    tokens = logits.new_empty(rows, dtype=torch.long)
    scores = weights.new_empty(rows, 2)
    block = min(MAX_BLOCK, triton.next_power_of_2(vocabulary))
    blocks = triton.next_power_of_2(triton.cdiv(vocabulary, block))
    filters = metadata.top_k, metadata.top_p, metadata.min_p
    gpu.launch(
        sample_kernel,
        (rows,),
        *(logits.contiguous(), uniform, metadata.allowed_from, lengths, seen, weights, tokens, scores),
        *(uniform.stride(0), vocabulary),
        *map(float, (metadata.penalty, metadata.temperature, *filters, metadata.logprob_temperature)),
        *(block, blocks),
        num_warps=warps_for(2 * block),
    )
    return tokens, scores
