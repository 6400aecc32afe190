"""`rotate_and_store` as one Triton kernel, and `attend` as two.

The keys are cut into splits, so that a few rows still fill the GPU. The first kernel of `attend` gives each split's
result with the log-sum-exp of its scores, and the second merges those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmm.kernels.autotune import Unsupported
from fastmm.kernels.decode_attention import LayerKV, Rotation, SlotTable, SoftmaxParams
from fastmm.kernels.triton_common import FLOOR, INTERPRETED, dot, rounded, tanh
from fastmm.utils import gpu

SPLIT = 128  # keys, at least
MAX_SPLITS = 16  # of a prompt, and of a row's own keys
NO_WINDOW = 1 << 30
# Triton would compile again whenever one of these became 1 or a multiple of 16, or stopped being so.
_VARYING = [
    *("cells", "members", "prompt_lengths", "prompt_programs", "places", "longest", "capacity"),
    *("prompt_splits", "own_splits", "splits", "window"),
]


@triton.jit
def _rotated_head(
    head: tl.tensor,
    gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    offset: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load a head in fp32, normalise it unless `gain` is None, and rotate its first `ROTATED` channels."""
    channel = tl.arange(0, BLOCK)
    own = tl.load(head + channel, mask=channel < WIDTH, other=0.0).to(tl.float32)
    if ROTATED > 0:
        turns = channel < ROTATED
        is_first = channel < ROTATED // 2
        partner = tl.where(is_first, channel + ROTATED // 2, channel - ROTATED // 2)
        other = tl.load(head + partner, mask=turns, other=0.0).to(tl.float32)
        if gain is not None:
            inverse = tl.rsqrt(tl.sum(own * own) / WIDTH + epsilon)
            own *= inverse * (offset + tl.load(gain + channel, mask=channel < WIDTH, other=0.0).to(tl.float32))
            other *= inverse * (offset + tl.load(gain + partner, mask=turns, other=0.0).to(tl.float32))
        own *= tl.load(cos + channel, mask=turns, other=1.0).to(tl.float32)
        own += tl.where(is_first, -other, other) * tl.load(sin + channel, mask=turns, other=0.0).to(tl.float32)
    return own


@triton.jit(do_not_specialize=["capacity"])
def rotate_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    query_row: tl.int32,
    query_head: tl.int32,
    key_row: tl.int32,
    key_head: tl.int32,
    value_row: tl.int32,
    value_head: tl.int32,
    angle_row: tl.int32,
    capacity: tl.int32,
    offset: tl.float32,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each query head of a row, and then one for each key head. `*_row` and `*_head` are strides."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    channel = tl.arange(0, BLOCK)
    inside = channel < WIDTH
    if ROTATED > 0:
        cos += row * angle_row
        sin += row * angle_row
    if head < HEADS:
        query += row * query_row + head * query_head
        turned = _rotated_head(query, query_gain, cos, sin, offset, epsilon, WIDTH, ROTATED, BLOCK)
        tl.store(out + (row * HEADS + head) * WIDTH + channel, rounded(turned, out.dtype.element_ty), mask=inside)
    else:
        head -= HEADS
        key += row * key_row + head * key_head
        turned = _rotated_head(key, key_gain, cos, sin, offset, epsilon, WIDTH, ROTATED, BLOCK)
        new = tl.load(value + row * value_row + head * value_head + channel, mask=inside, other=0.0).to(tl.float32)
        position = (row * KEY_HEADS + head).to(tl.int64) * capacity + tl.load(lengths + row) % capacity
        tl.store(keys + position * WIDTH + channel, rounded(turned, keys.dtype.element_ty), mask=inside)
        tl.store(values + position * WIDTH + channel, rounded(new, values.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=_VARYING)
def split_kernel(
    query: tl.tensor,
    prompt_keys: tl.tensor,
    prompt_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    cells: tl.tensor,
    members: tl.tensor,
    prompt_lengths: tl.tensor,
    parts: tl.tensor,
    prompt_programs: tl.int32,
    places: tl.int32,
    longest: tl.int32,
    prompt_stride: tl.int32,
    capacity: tl.int32,
    prompt_splits: tl.int32,
    own_splits: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    softcap: tl.float32,
    CAPPED: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program for one split of one key head. `GROUP` query heads share a key head.

    The first `prompt_programs` take a split of a prompt, for `BLOCK_M` of its group's queries. Each of the others takes
    a split of one row's own keys. `parts` is `(rows, heads, splits, WIDTH + 1)`, with the log-sum-exp last.
    """
    program = tl.program_id(0)
    key_head = tl.program_id(1)
    key_heads = tl.num_programs(1)
    line = tl.arange(0, BLOCK_M)
    if program < prompt_programs:
        split = program % prompt_splits
        tiles = tl.cdiv(places * GROUP, BLOCK_M)
        prompt = program // prompt_splits // tiles
        line += program // prompt_splits % tiles * BLOCK_M
        row = tl.load(members + prompt * places + line // GROUP, mask=line < places * GROUP, other=-1).to(tl.int32)
        length = tl.load(lengths + row, mask=row >= 0, other=0).to(tl.int32)
        count = tl.minimum(tl.load(prompt_lengths + prompt).to(tl.int32), longest)
        first = (prompt * key_heads + key_head).to(tl.int64) * prompt_stride + (longest - count) * WIDTH
        keys = prompt_keys + first
        values = prompt_values + first
        newest = length + count  # the index that the query's own key would have
        ring = tl.full((), 1 << 30, tl.int32)
        size = tl.cdiv(tl.cdiv(count, prompt_splits), BLOCK_N) * BLOCK_N
        start = split * size
    else:
        own_row = (program - prompt_programs) // own_splits
        split = (program - prompt_programs) % own_splits
        row = tl.where((line < GROUP) & (tl.load(cells + own_row) >= 0), own_row, -1)
        own_length = tl.load(lengths + own_row).to(tl.int32)
        ring = tl.full((), 0, tl.int32) + capacity
        count = tl.minimum(own_length + 1, ring)
        first = (own_row * key_heads + key_head).to(tl.int64) * capacity * WIDTH
        keys += first
        values += first
        newest = tl.zeros((BLOCK_M,), tl.int32) + own_length
        size = tl.cdiv(tl.cdiv(count, own_splits), BLOCK_N) * BLOCK_N
        start = split * size
        split += prompt_splits

    is_query = row >= 0
    if tl.max(row) >= 0:
        channel = tl.arange(0, BLOCK_D)
        is_channel = (channel < WIDTH)[None, :]
        head = (row * key_heads + key_head) * GROUP + line % GROUP
        is_loaded = is_query[:, None] & is_channel
        queries = tl.load(query + head[:, None] * WIDTH + channel[None, :], mask=is_loaded, other=0.0)
        peak = tl.full((BLOCK_M,), FLOOR, tl.float32)
        mass = tl.zeros((BLOCK_M,), tl.float32)
        total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        for block in range(start, tl.minimum(start + size, count), BLOCK_N):
            index = block + tl.arange(0, BLOCK_N)
            at = index[:, None] * WIDTH + channel[None, :]
            inside = (index < count)[:, None] & is_channel
            scores = dot(queries, tl.trans(tl.load(keys + at, mask=inside, other=0.0))) * scale
            if CAPPED:
                scores = tanh(scores / softcap) * softcap
            is_seen = (index < count)[None, :] & ((newest[:, None] - index[None, :]) % ring < window)
            scores = tl.where(is_seen, scores, FLOOR)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.where(is_seen, tl.exp(scores - new_peak[:, None]), 0.0)
            rescale = tl.exp(peak - new_peak)
            mass = mass * rescale + tl.sum(weights, 1)
            seen = tl.load(values + at, mask=inside, other=0.0)
            total = total * rescale[:, None] + dot(rounded(weights, values.dtype.element_ty), seen)
            peak = new_peak
        mass = tl.where(mass == 0, 1.0, mass)
        part = parts + (head * (prompt_splits + own_splits) + split) * (WIDTH + 1)
        tl.store(part[:, None] + channel[None, :], total / mass[:, None], mask=is_loaded)
        tl.store(part + WIDTH, peak + tl.log(mass), mask=is_query)


@triton.jit(do_not_specialize=_VARYING)
def merge_kernel(
    parts: tl.tensor,
    cells: tl.tensor,
    sinks: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    gate_row: tl.int32,
    gate_head: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program for each head of a row. No program wrote an idle row's parts."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    query = row * tl.num_programs(1) + head
    split = tl.arange(0, BLOCK_S)
    channel = tl.arange(0, BLOCK_D)
    inside = channel < WIDTH
    is_written = (split < splits) & (tl.load(cells + row) >= 0)
    part = parts + (query * splits + split) * (WIDTH + 1)
    log_mass = tl.load(part + WIDTH, mask=is_written, other=FLOOR)
    peak = tl.max(log_mass)
    weights = tl.exp(log_mass - peak)
    mass = tl.sum(weights)
    if sinks is not None:
        mass += tl.exp(tl.load(sinks + head).to(tl.float32) - peak)
    results = tl.load(part[:, None] + channel[None, :], mask=is_written[:, None] & inside[None, :], other=0.0)
    merged = tl.sum(results * weights[:, None], 0) / mass
    if gate is not None:
        gate += row * gate_row + head * gate_head
        merged *= tl.sigmoid(tl.load(gate + channel, mask=inside, other=0.0).to(tl.float32))
    tl.store(out + query * WIDTH + channel, rounded(merged, out.dtype.element_ty), mask=inside)


def rotate_and_store(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation | None, keys: Tensor, values: Tensor, table: SlotTable
) -> Tensor:
    """Write each row's new key and value to its cache, and return the query."""
    count, heads, width = query.shape
    if values.shape != keys.shape or any(tensor.stride(2) != 1 for tensor in (query, key, value)):
        raise Unsupported
    cos = sin = query_gain = key_gain = None
    angle_row, rotated, offset, epsilon = 0, 0, 0.0, 0.0
    if rotation is not None:
        cos, sin = rotation.cos.contiguous(), rotation.sin.contiguous()
        angle_row, rotated = cos.stride(0), cos.shape[1]
        if rotation.query_norm is not None and rotation.key_norm is not None:
            query_gain, key_gain = rotation.query_norm.weight, rotation.key_norm.weight
            offset, epsilon = rotation.query_norm.offset, rotation.query_norm.epsilon

    out = keys.new_empty(count, heads, width)
    tensors = (query, key, value, cos, sin, query_gain, key_gain, keys, values, table.lengths, out)
    strides = (*query.stride()[:2], *key.stride()[:2], *value.stride()[:2], angle_row)
    constants = (heads, key.shape[1], width, rotated, triton.next_power_of_2(width))
    grid = (count, heads + key.shape[1])
    gpu.launch(rotate_kernel, grid, *tensors, *strides, keys.shape[2], offset, epsilon, *constants, num_warps=1)
    return out


def attend(query: Tensor, cache: LayerKV, table: SlotTable, softmax: SoftmaxParams, gate: Tensor | None) -> Tensor:
    """Attend from a `(rows, heads, width)` query whose key is in the cache."""
    count, heads, width = query.shape
    prompts, key_heads, longest, _ = cache.prompt_keys.shape
    capacity = cache.keys.shape[2]
    if cache.values.shape != cache.keys.shape or width > 256:
        raise Unsupported
    group = heads // key_heads
    places = table.members.shape[1]
    block_m = max(16, triton.next_power_of_2(group))
    block_d = max(16, triton.next_power_of_2(width))
    block_n = 128 if INTERPRETED else 16 if block_d * query.itemsize > 256 else 32
    prompt_splits, own_splits = (min(MAX_SPLITS, triton.cdiv(keys, SPLIT)) for keys in (longest, capacity))
    splits = prompt_splits + own_splits
    prompt_programs = prompts * triton.cdiv(places * group, block_m) * prompt_splits

    parts = query.new_empty(count, heads, splits, width + 1, dtype=torch.float32)
    gpu.launch(
        split_kernel,
        (prompt_programs + count * own_splits, key_heads),
        *(query.contiguous(), cache.prompt_keys, cache.prompt_values, cache.keys, cache.values),
        *(table.lengths, table.cells, table.members, table.prompt_lengths, parts),
        *(prompt_programs, places, longest, cache.prompt_keys.stride(1), capacity, prompt_splits, own_splits),
        *(softmax.window or NO_WINDOW, softmax.scale, softmax.softcap or 1.0),
        *(softmax.softcap is not None, group, width, block_m, block_n, block_d),
        num_warps=8,
        num_stages=1,
    )
    out = query.new_empty(count, heads, width)
    gate_strides = (0, 0) if gate is None else gate.stride()[:2]
    tensors = (parts, table.cells, softmax.sinks, gate, out)
    constants = (width, 2 * MAX_SPLITS, block_d)
    gpu.launch(merge_kernel, (count, heads), *tensors, splits, *gate_strides, *constants, num_warps=4)
    return out
