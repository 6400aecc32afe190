"""Attention for one new token in each row, over a prompt that a group of rows shares and over the row's own tokens.

The rows of a group take their prompt's keys as one matrix product, so those are read once. Scores and softmax are in
fp32: a bias can take scores into the hundreds, where 16 bits lose the differences.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fastmm.kernels.autotune import kernel
from fastmm.kernels.layer_ops import Norm, rms_norm
from fastmm.utils import gpu


@dataclass(frozen=True)
class SlotTable:
    """Each row's length and prompt at one decode step.

    The rows are laid out in a `(prompts, places)` grid, where `places` is the largest group, and each has one cell.
    """

    lengths: Tensor  # (rows,): a row's own tokens before the new one
    cells: Tensor  # (rows,): `prompt * places + place`, or -1 for an idle row, whose result is zero
    members: Tensor  # (prompts, places): the row in each cell, or -1
    prompt_lengths: Tensor  # (prompts,)
    # These spare the reference some work. `common_length` is set if the caller knows it to be every row's length, and
    # every prompt to fill its buffer. `masks` holds those that the layers of a step share.
    has_idle: bool = field(default=True, kw_only=True)
    common_length: int | None = field(default=None, kw_only=True)
    masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict, kw_only=True)

    def to(self, device: torch.device) -> "SlotTable":
        """Return a copy on a device, with no masks yet."""
        return replace(self, **{name: getattr(self, name).to(device) for name in self.__match_args__}, masks={})


@dataclass(frozen=True)
class LayerKV:
    """One attention layer's keys and values. Each has contiguous heads."""

    prompt_keys: Tensor  # (prompts, key heads, longest prompt, width), padded on the left
    prompt_values: Tensor
    keys: Tensor  # (rows, key heads, capacity, width): a ring buffer, which may wrap once it covers the layer's window
    values: Tensor


@dataclass(frozen=True)
class SoftmaxParams:
    """How an attention layer turns its scores into weights."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # (heads,) logits that take weight and give no value


@dataclass(frozen=True)
class Rotation:
    """What is done to each query and key head before attention: a norm, if any, and then the rotary embedding."""

    cos: Tensor  # (rows, rotated width), which may be less than a head's
    sin: Tensor
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@kernel("rotary and cache write", changes=["keys", "values"])
def rotate_and_store(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation | None, keys: Tensor, values: Tensor, table: SlotTable
) -> Tensor:
    """Write each row's new key and value to its cache, and return the query. All three are `(rows, heads, width)`."""
    if rotation is not None:
        if rotation.query_norm is not None and rotation.key_norm is not None:
            query = rms_norm.reference(query, rotation.query_norm)
            key = rms_norm.reference(key, rotation.key_norm)
        query, key = _rotated(torch.cat([query, key], 1), rotation).split([query.shape[1], key.shape[1]], 1)
    capacity = keys.shape[2]
    if table.common_length is not None:
        keys[:, :, table.common_length % capacity] = key
        values[:, :, table.common_length % capacity] = value
    else:
        position = (table.lengths % capacity)[:, None, None, None]
        for cache, new in ((keys, key[:, :, None]), (values, value[:, :, None])):
            cache.scatter_(2, position.expand_as(new), new.to(cache.dtype))
    return query.to(keys.dtype)


@kernel("decode attention")
def attend(query: Tensor, cache: LayerKV, table: SlotTable, softmax: SoftmaxParams, gate: Tensor | None) -> Tensor:
    """Attend from a `(rows, heads, width)` query whose key is in the cache. The result is times `sigmoid(gate)`."""
    count, heads, width = query.shape
    # The heads that share keys count as more queries: (rows, key heads, heads for each, width).
    grouped = query.float().reshape(count, cache.keys.shape[1], -1, width)
    is_plain = softmax.window is None and softmax.softcap is None and softmax.sinks is None
    is_fp32 = cache.keys.dtype == torch.float32 and cache.keys.shape == cache.values.shape
    if is_plain and is_fp32 and query.is_cpu and not gpu.is_gpu(query.device):
        output = _attend_in_two_parts(grouped, cache, table, softmax.scale)
    else:
        output = _attend_in_one_softmax(grouped, cache, table, softmax)
    output = output.reshape(count, heads, -1)
    if table.has_idle:
        output = output.masked_fill((table.cells < 0)[:, None, None], 0)
    return output if gate is None else output.mul_(gate.sigmoid())


def _attend_in_one_softmax(query: Tensor, cache: LayerKV, table: SlotTable, softmax: SoftmaxParams) -> Tensor:
    prompt_length = cache.prompt_keys.shape[2]
    query = query * softmax.scale
    with_prompt = _by_row(_by_prompt(query, table) @ cache.prompt_keys.float().mT, table)
    scores = torch.cat([with_prompt, query @ cache.keys.float().mT], 3)
    if softmax.softcap is not None:
        scores = scores.div_(softmax.softcap).tanh_().mul_(softmax.softcap)
    if table.common_length is None or softmax.window is not None:
        scores += _mask(table, prompt_length, cache.keys.shape[2], softmax.window)
    if softmax.sinks is None:
        weights = scores.softmax(3)
    else:
        sinks = softmax.sinks.float().view(query.shape[1], -1, 1).expand(len(query), -1, -1, -1)
        weights = torch.cat([scores, sinks], 3).softmax(3)[..., :-1]

    weights = weights.to(cache.values.dtype)
    from_prompt = _by_row(_by_prompt(weights[..., :prompt_length], table) @ cache.prompt_values, table)
    return (weights[..., prompt_length:] @ cache.values).add_(from_prompt)


def _attend_in_two_parts(query: Tensor, cache: LayerKV, table: SlotTable, scale: float) -> Tensor:
    """Attend to the prompt and to the row's own keys with the CPU's flash attention, and merge by log-sum-exp."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    prompt_mask = own_mask = None
    if table.common_length is None:
        prompt_length = cache.prompt_keys.shape[2]
        mask = _mask(table, prompt_length, cache.keys.shape[2], None)
        prompt_mask, own_mask = mask[table.members.amax(1), :, :, :prompt_length], mask[..., prompt_length:]
    own, own_log_mass = flash(query, cache.keys, cache.values, attn_mask=own_mask, scale=scale)
    queries = _by_prompt(query, table)
    shared, log_mass = flash(queries, cache.prompt_keys, cache.prompt_values, attn_mask=prompt_mask, scale=scale)
    share = (_by_row(log_mass[..., None], table) - own_log_mass[..., None]).sigmoid_()
    return own.lerp_(_by_row(shared, table), share)


def _rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    """Apply the rotary embedding, which pairs channel `i` with channel `i + width / 2`."""
    width = rotation.cos.shape[1]
    turning = heads if width == heads.shape[2] else heads[:, :, :width]
    first, second = turning.float().chunk(2, 2)
    turned = torch.cat([-second, first], 2).mul_(rotation.sin[:, None]).addcmul_(turning, rotation.cos[:, None])
    return turned if turning is heads else torch.cat([turned, heads[:, :, width:]], 2)


def _by_prompt(by_row: Tensor, table: SlotTable) -> Tensor:
    """Regroup `(rows, heads, m, n)` as `(prompts, heads, places * m, n)`. With one prompt, each row is a place."""
    grid = by_row[None] if len(table.members) == 1 else by_row[table.members]  # an empty cell's result is not taken
    return grid.transpose(1, 2).flatten(2, 3)


def _by_row(by_prompt: Tensor, table: SlotTable) -> Tensor:
    """Undo `_by_prompt`."""
    prompts, places = table.members.shape
    if prompts == 1:
        return by_prompt[0].unflatten(1, (table.lengths.shape[0], -1)).transpose(0, 1)
    return by_prompt.unflatten(2, (places, -1))[table.cells // places, :, table.cells % places]


def _mask(table: SlotTable, prompt_length: int, capacity: int, window: int | None) -> Tensor:
    """Return `(rows, 1, 1, prompt_length + capacity)`, with minus infinity at each key that the row must not see."""
    kind = (prompt_length, capacity, window)
    if kind not in table.masks:
        lengths = table.lengths[:, None]
        in_prompt = table.prompt_lengths[table.cells // table.members.shape[1]]
        offsets = torch.arange(-prompt_length, capacity, device=lengths.device)  # negative within the prompt
        unseen = (offsets > lengths) | (offsets < -in_prompt[:, None])
        if window is not None:
            distances = torch.where(offsets < 0, lengths - offsets, (lengths - offsets) % capacity)
            unseen |= distances >= window
        table.masks[kind] = torch.where(unseen, -torch.inf, 0.0)[:, None, None]
    return table.masks[kind]
