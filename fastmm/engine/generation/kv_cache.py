"""The KV cache for decoding: many rows attend to one copy of each prompt's keys and values, and to their own.

Prompts of similar length share a `PromptBuffer`, so that little of it is padding. Each row has a slot for its own
tokens, and the slots in use are always the first ones. `step` never waits for the device and changes tensors only in
place, so it can be captured as a CUDA graph. All else happens between steps. A layer's buffers are on its device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastmm.engine.attention.backend import AttentionParams, RecurrentForward
from fastmm.engine.attention.recurrent import StateCache
from fastmm.engine.generation.batch_shape import BatchShape
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.types import KVState, LayerRecord, Prefix
from fastmm.kernels.decode_attention import LayerKV, Rotation, SlotTable, SoftmaxParams, attend, rotate_and_store
from fastmm.models.devices import DevicePlacement
from fastmm.prompts.prompt import Prompt
from fastmm.utils import gpu
from fastmm.utils.offload import to_host

# A row's cache starts with this many positions, and doubles up to its shape's length. The scheduler grows it further.
FIRST_CAPACITY = 64
GPU_FIRST_CAPACITY = 512


class DecodeBackend:
    """The `AttentionBackend` for one new token in each row. Fused modules call its last two methods directly."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Attend for a layer that has rotated its own heads."""
        softmax = SoftmaxParams(params.scale, params.window, params.softcap, params.sinks)
        return self.attend_heads(layer, query[:, :, 0], key[:, :, 0], value[:, :, 0], softmax)[:, :, None]

    def recur(self, layer: nn.Module, forward: RecurrentForward, hidden: Tensor) -> Tensor:
        """Run a recurrent layer from each row's states, and then overwrite those in place."""
        states = self.states(layer)
        updated: LayerRecord = {}
        output = forward(hidden, StateCache(states, updated))
        for name, state in updated.items():
            states[name].copy_(state)
        return output

    def attend_heads(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        softmax: SoftmaxParams,
        rotation: Rotation | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Store each row's new key and value, and attend. Tensors are `(rows, heads, width)`."""
        raise NotImplementedError

    def states(self, layer: nn.Module) -> LayerRecord:
        """Return a recurrent layer's states, with a row for each row of the step."""
        raise NotImplementedError


class PromptBuffer:
    """The keys and values of `count` prompts, padded on the left to `length`. `example` gives the other sizes."""

    def __init__(self, count: int, length: int, example: Prefix, placement: DevicePlacement) -> None:
        self.length = length
        self.prompts: list[Prompt | None] = [None] * count
        self.prompt_lengths = [0] * count
        self.layers: dict[nn.Module, list[Tensor]] = {}  # keys and values: (prompts, key heads, length, width)
        for layer, record in example.layers.items():
            if "keys" in record:
                device = placement.of(layer)
                self.layers[layer] = [_zeros_like(record[name], count, length, device) for name in ("keys", "values")]

    def store(self, index: int, prompt: Prompt, prefix: KVState) -> None:
        """Copy a prompt's keys and values into entry `index`."""
        self.prompts[index] = prompt
        for layer, tensors in self.layers.items():
            record = prefix.layers[layer]
            length = self.prompt_lengths[index] = record["keys"].shape[2]
            for held, name in zip(tensors, ("keys", "values"), strict=True):
                held[index, :, :-length] = 0
                held[index, :, -length:] = record[name][0]


@dataclass(frozen=True)
class _PromptView:
    """The part of a `PromptBuffer` that a step reads. A row whose prompt is in another buffer counts as idle."""

    buffer: PromptBuffer
    prompts: slice
    longest: int
    table: SlotTable
    slots: Tensor | None = None  # of `table`, once the idle ones are left out

    def without_idle_rows(self) -> "_PromptView":
        """Leave the idle rows out, if they are the majority. Each would get a score for every key of a long prompt."""
        table = self.table
        is_own = table.cells >= 0
        slots = is_own.nonzero()[:, 0]
        if 2 * len(slots) > len(is_own):
            return self
        members = torch.where(table.members < 0, -1, (is_own.cumsum(0) - 1)[table.members])
        own = SlotTable(table.lengths[slots], table.cells[slots], members, table.prompt_lengths, has_idle=False)
        return replace(self, table=own, slots=slots)

    def attend(self, query: Tensor, cache: LayerKV, softmax: SoftmaxParams, gate: Tensor | None) -> Tensor:
        """Attend for the buffer's own rows. The result for any other is zero."""
        slots = self.slots
        if slots is None:
            return attend(query, cache, self.table, softmax, gate)
        cache = replace(cache, keys=cache.keys[slots], values=cache.values[slots])
        output = attend(query[slots], cache, self.table, softmax, None if gate is None else gate[slots])
        return output.new_zeros(len(query), *output.shape[1:]).index_copy_(0, slots, output)


class KVCache(DecodeBackend):
    """The keys, values and recurrent states of a batch. `example` is any prefix of the model, and gives the shapes."""

    def __init__(self, runner: ModelRunner, shape: BatchShape, example: Prefix) -> None:
        self.shape = shape
        self.allocations = 0  # a graph is valid for as long as this stays the same
        self._runner = runner
        self._options = runner.forward_options()
        self._is_static = gpu.is_gpu(runner.device)  # CUDA graphs need the same shapes in every step
        self._capacity = 0
        placement = runner.structure.placement
        self._buffers = [PromptBuffer(count, length, example, placement) for count, length in shape.buffers]
        self._attention: dict[nn.Module, LayerRecord] = {}  # the rows' own keys and values
        self._windows: dict[nn.Module, int | None] = {}
        self._recurrent: dict[nn.Module, LayerRecord] = {}
        slots = shape.slots
        for layer, record in example.layers.items():
            device = placement.of(layer)
            if "keys" in record:
                self._attention[layer] = {name: _zeros_like(one, slots, 0, device) for name, one in record.items()}
            else:
                self._recurrent[layer] = {
                    name: one.new_zeros(slots, *one.shape[1:], device=device) for name, one in record.items()
                }

        self._prompt_of_row: list[tuple[PromptBuffer, int]] = []
        self._positions = example.position.new_zeros(slots, 1, device=runner.device)  # plus a row's length: its next
        self._no_padding = torch.ones_like(self._positions, dtype=torch.bool)
        entries = (1 + len(self._buffers)) * slots + len(shape.prompt_lengths) * (shape.group_size + 1)
        self._table_storage = self._positions.new_zeros(entries, dtype=torch.long)  # one copy sends every `SlotTable`

    @property
    def lengths(self) -> Tensor:
        """The number of tokens that each row of the prepared step has been fed."""
        return self._views[0].table.lengths

    @property
    def nbytes(self) -> int:
        """The memory that the cache holds."""
        tensors = [tensor for buffer in self._buffers for pair in buffer.layers.values() for tensor in pair]
        for record in (*self._attention.values(), *self._recurrent.values()):
            tensors.extend(record.values())
        return sum(tensor.nbytes for tensor in tensors)

    def clear(self) -> None:
        """Forget every row and prompt, and keep the buffers."""
        for buffer in self._buffers:
            buffer.prompts = [None] * len(buffer.prompts)
        self._prompt_of_row = []

    def room_for(self, prompt: Prompt) -> int:
        """Return how many rows of this prompt can be added now."""
        if self._entry_for(prompt) is None:
            return 0
        return self.shape.slots - len(self._prompt_of_row)

    def add(self, prompt: Prompt, prefix: KVState, count: int) -> slice:
        """Start `count` rows after a prompt, and return their slots. Its keys are copied unless they are here."""
        entry = self._entry_for(prompt)
        assert entry is not None
        buffer, index = entry
        if buffer.prompts[index] is not prompt:
            buffer.store(index, prompt, prefix)
        slots = slice(len(self._prompt_of_row), len(self._prompt_of_row) + count)
        self._prompt_of_row += [entry] * count
        for cache in self._attention.values():
            cache["keys"][slots] = cache["values"][slots] = 0  # no mask would cancel an earlier row's NaN
        for layer, record in self._recurrent.items():
            for name, states in record.items():
                states[slots] = prefix.layers[layer][name]
        self._set_positions(slots, prefix.position + 1)
        return slots

    def load(self, slot: int, own: KVState) -> None:
        """Give a newly added row the state of its earlier turns, or the one that it was swapped out with."""
        self.reserve(own.length)
        for layer, cache in self._attention.items():
            for name, tensor in own.keys_and_values(layer, cache["keys"].device).items():
                held = cache[name]
                latest = tensor[0, :, -held.shape[2] :]
                held[slot][:, _ring(own.length, latest.shape[1], held)] = latest
        for layer, record in self._recurrent.items():
            for name, states in record.items():
                states[slot : slot + 1] = own.layers[layer][name]
        self._set_positions(slice(slot, slot + 1), own.position + 1 - own.length)

    def save(self, slot: int, length: int, offloaded: bool = False) -> KVState:
        """Return a copy of a row's state after its prompt, for a later `load`."""
        one = slice(slot, slot + 1)
        layers = {}
        for layer, cache in self._attention.items():
            positions = _ring(length, min(length, cache["keys"].shape[2]), cache["keys"])
            copies = {name: held[one, :, positions] for name, held in cache.items()}
            layers[layer] = {name: to_host(copy) for name, copy in copies.items()} if offloaded else copies
        for layer, record in self._recurrent.items():
            layers[layer] = {name: states[one].clone() for name, states in record.items()}
        return KVState(layers, self._positions[..., one, :] + length - 1, length, is_offloaded=offloaded)

    def remove(self, slot: int, length_of_last: int) -> None:
        """End a row. The last row, which has been fed this many tokens, moves into its slot."""
        last = len(self._prompt_of_row) - 1
        self._prompt_of_row[slot] = self._prompt_of_row[last]
        del self._prompt_of_row[last]
        if slot == last:
            return
        for cache in self._attention.values():
            for tensor in cache.values():
                tensor[slot, :, :length_of_last] = tensor[last, :, :length_of_last]
        for record in self._recurrent.values():
            for states in record.values():
                states[slot] = states[last]
        self._positions[..., slot, :] = self._positions[..., last, :]

    def reserve(self, positions: int) -> None:
        """Let each row hold this many positions. A layer that holds its whole window stops growing, and wraps."""
        if positions <= self._capacity:
            return
        doubled = 2 * self._capacity or (GPU_FIRST_CAPACITY if self._is_static else FIRST_CAPACITY)
        if positions <= self.shape.completion_length:
            doubled = min(doubled, self.shape.completion_length)
        self._reallocate(max(positions, doubled))

    def resize(self, shape: BatchShape) -> None:
        """Take a shape with other slots, no more than the cache began with, that hold the rows in use."""
        self.shape = shape
        self._reallocate(shape.completion_length)
        for record in self._recurrent.values():
            record.update({name: _with_rows(states, shape.slots) for name, states in record.items()})

    def _reallocate(self, capacity: int) -> None:
        """Copy each layer's keys and values in turn, so that only one layer is ever held twice."""
        self._capacity = capacity
        self.allocations += 1
        for layer, cache in self._attention.items():
            rows, _, held, _ = cache["keys"].shape
            length = min(held, capacity) if held >= (self._windows.get(layer) or capacity) else capacity
            if (rows, held) != (self.shape.slots, length):
                padding = (0, 0, 0, length - held, 0, 0, 0, self.shape.slots - rows)  # which crops where it is negative
                self._attention[layer] = {name: pad(tensor, padding) for name, tensor in cache.items()}

    def prepare(self, lengths: Sequence[int], steps: int, count: int) -> None:
        """Send the slot tables for some steps of the first `count` slots. `lengths` counts each row's cached tokens."""
        lengths = lengths[:count]
        used = max(lengths) + steps
        self.reserve(used)
        self._used = self._capacity if self._is_static else used
        extents = [(buffer, *extent) for buffer in self._buffers if (extent := self._extent(buffer))]
        parts = [[*lengths, *[0] * (count - len(lengths))]]
        for buffer, prompts, _ in extents:
            parts += self._grid(buffer, prompts, count)
        values = torch.tensor([value for part in parts for value in part])
        sent = iter(self._table_storage[: len(values)].copy_(values, non_blocking=True).split(list(map(len, parts))))

        # A CPU needs no mask for a single step in which all the prompts, and all the rows, have the same length.
        prompt_lengths = {buffer.prompt_lengths[index] for buffer, index in self._prompt_of_row}
        is_uniform = not self._is_static and steps == len(extents) == len(prompt_lengths) == len(set(lengths)) == 1
        sent_lengths, common_length = next(sent), lengths[0] if is_uniform else None
        has_idle = self._is_static or len(extents) > 1
        self._views = []
        for buffer, prompts, longest in extents:
            cells, members = next(sent), next(sent).view(-1, self.shape.group_size)
            table = SlotTable(sent_lengths, cells, members, next(sent), common_length=common_length, has_idle=has_idle)
            self._views.append(_PromptView(buffer, prompts, longest, table))

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Feed each row one token. Return the `(rows, vocabulary)` logits, and the states that the head was given."""
        count = len(tokens)
        structure = self._runner.structure
        self._by_device: dict[torch.device, list[_PromptView]] = {}
        hidden = []
        with structure.head.register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
            output = structure.model(
                input_ids=tokens[:, None],
                attention_mask=self._no_padding[:count],
                position_ids=self._positions[..., :count, :] + self.lengths[:, None],
                **self._options,
            )
        self.lengths.add_(1)
        return output.logits[:, -1], hidden[0][:, -1]

    def state(self) -> list[Tensor]:
        """List the tensors to restore to undo a step. Keys and values need not be: the next step overwrites them."""
        tensors = [self.lengths]
        for layer in self._recurrent:
            tensors.extend(self.states(layer).values())
        return tensors

    def attend_heads(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        softmax: SoftmaxParams,
        rotation: Rotation | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Store each row's new key and value, and attend to its prompt and to its own tokens in one softmax."""
        self._windows[layer] = softmax.window
        own = [tensor[: len(query), :, : self._used] for tensor in self._attention[layer].values()]
        views = self._views_on(query.device)
        query = rotate_and_store(query, key, value, rotation, own[0], own[1], views[-1].table)
        results = []
        for view in views:
            seen = min(view.longest, softmax.window or view.longest)
            shared = [tensor[view.prompts, :, -seen:] for tensor in view.buffer.layers[layer]]
            results.append(view.attend(query, LayerKV(*shared, *own), softmax, gate))
        return sum(results[1:], results[0])  # an idle row's result is zero

    def states(self, layer: nn.Module) -> LayerRecord:
        """Return a recurrent layer's states, with a row for each row of the step."""
        return {name: states[: len(self.lengths)] for name, states in self._recurrent[layer].items()}

    def _entry_for(self, prompt: Prompt) -> tuple[PromptBuffer, int] | None:
        """Return the buffer entry that holds this prompt, or else the shortest unused one that is long enough."""
        for buffer in self._buffers:
            if prompt in buffer.prompts:
                return buffer, buffer.prompts.index(prompt)
        needed = set(self._prompt_of_row)
        buffers = [buffer for buffer in reversed(self._buffers) if buffer.length >= len(prompt)]
        entries = ((buffer, index) for buffer in buffers for index in range(len(buffer.prompts)))
        return next((entry for entry in entries if entry not in needed), None)

    def _set_positions(self, slots: slice, position: Tensor) -> None:
        if position.ndim > self._positions.ndim:  # the first prompt with M-RoPE axes
            self._positions = self._positions.repeat(len(position), 1, 1)
            self.allocations += 1
        self._positions[..., slots, :] = position

    def _extent(self, buffer: PromptBuffer) -> tuple[slice, int] | None:
        """Return the prompts of a buffer that a step reads, and the length of the longest, or None if it reads none."""
        if self._is_static:
            return slice(0, len(buffer.prompts)), buffer.length
        indices = [index for own, index in self._prompt_of_row if own is buffer]
        if not indices:
            return None
        return slice(min(indices), max(indices) + 1), max(buffer.prompt_lengths[index] for index in indices)

    def _grid(self, buffer: PromptBuffer, prompts: slice, count: int) -> list[list[int]]:
        """Return the `cells`, `members` and `prompt_lengths` of `SlotTable`, for the first `count` slots."""
        group_size = self.shape.group_size
        prompt_lengths = buffer.prompt_lengths[prompts]
        members = [-1] * (len(prompt_lengths) * group_size)
        cells = [-1] * count
        for row, (own, index) in enumerate(self._prompt_of_row[:count]):
            if own is buffer:
                cells[row] = members.index(-1, (index - prompts.start) * group_size)
                members[cells[row]] = row
        return [cells, members, prompt_lengths]

    def _views_on(self, device: torch.device) -> list[_PromptView]:
        """Return the views with their tables on this device. The layers of one step share them, and their masks."""
        if device not in self._by_device:
            *longer, shortest = (replace(view, table=view.table.to(device)) for view in self._views)
            if not self._is_static:  # a GPU's kernel passes over idle rows by itself
                longer = [view.without_idle_rows() for view in longer]
            self._by_device[device] = [*longer, shortest]
        return self._by_device[device]


def _zeros_like(like: Tensor, count: int, positions: int, device: torch.device) -> Tensor:
    """Return `(count, heads, positions, width)` zeros, for keys or values like these."""
    return like.new_zeros(count, like.shape[1], positions, like.shape[3], device=device)


def _with_rows(states: Tensor, count: int) -> Tensor:
    """Return a copy with the first `count` rows, and zeros for any that it lacks."""
    return pad(states, (0, 0) * (states.ndim - 1) + (0, count - len(states)))


def _ring(length: int, count: int, held: Tensor) -> Tensor:
    """Return the cache positions of a row's last `count` tokens. A sliding-window layer's cache is a ring buffer."""
    return torch.arange(length - count, length, device=held.device) % held.shape[2]
