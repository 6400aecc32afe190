"""What the engine may spend on keys and values, from the memory that its devices have free.

A prompt's keys stay on the GPU while they are small beside that memory, and otherwise wait on the host. A model on
several devices has its states where its layers are, so the device that would fill first sets each budget.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import torch

from fastmm.engine.memory.decode_budget import DecodeBudget
from fastmm.engine.memory.state_size import StateSize
from fastmm.engine.model_runner import ModelRunner, compute_dtype
from fastmm.engine.types import Prefix
from fastmm.utils import gpu, memory

# Of the free memory. In the backward, the keys, their gradient and its sum in fp32 take four times as much.
KEYS_SHARE = 1 / 8

_decided: ContextVar[bool | None] = ContextVar("offloads_keys", default=None)
_shares: WeakKeyDictionary[ModelRunner, dict[torch.device, float]] = WeakKeyDictionary()


def keys_fit(size: StateSize, tokens: int, free: float) -> bool:
    """Whether the keys of this many tokens of prompts stay on a device."""
    return size.per_token * tokens <= KEYS_SHARE * free


def offloads_keys(runner: ModelRunner, tokens: int) -> bool:
    """Whether a prompt of this many tokens is recorded on the host."""
    decided = _decided.get()
    if decided is not None:
        return decided
    card = _as_one_card(runner)
    return card is not None and not keys_fit(_state_size(runner), tokens, card.free)


@contextmanager
def holding_together(runner: ModelRunner, tokens: int) -> Iterator[bool]:
    """Decide once for the prompts that are prefilled in the block, from all their tokens, and yield the answer."""
    offloads = tokens > 0 and offloads_keys(runner, tokens)
    token = _decided.set(offloads)
    try:
        yield offloads
    finally:
        _decided.reset(token)


def decode_budget(runner: ModelRunner, example: Prefix) -> DecodeBudget:
    """Return the budget of a running batch that is allocated now. `example` is any prefix of the model."""
    size, card = _state_size(runner).as_in(example), _as_one_card(runner)
    if card is None:
        return DecodeBudget(size, _decode_bytes(runner), keepable=0)
    return DecodeBudget(size, _decode_bytes(runner), memory.keepable_bytes(card), state_copies=2)


def turn_budget(runner: ModelRunner) -> float:
    """Return the bytes of KV state that one turn may cache. The last turn's, this one's and the batch must all fit."""
    return _decode_bytes(runner) / 3


def may_keep(runner: ModelRunner, held: int) -> bool:
    """Whether a running batch of `held` bytes may stay allocated between calls, to save capturing its graphs again."""
    card = _as_one_card(runner)
    return card is not None and held <= memory.keepable_bytes(gpu.Memory(card.free + held, card.total))


def _state_size(runner: ModelRunner) -> StateSize:
    return StateSize.of_config(runner.structure.text_config, compute_dtype(runner.structure.embedding_weight))


def _decode_bytes(runner: ModelRunner) -> float:
    return min(memory.decode_budget(device) / share for device, share in _layer_shares(runner).items())


def _as_one_card(runner: ModelRunner) -> gpu.Memory | None:
    """Return the memory of the one card that would fill as soon as the first of the model's does, or None on a CPU."""
    cards = [(card, share) for device, share in _layer_shares(runner).items() if (card := gpu.memory(device))]
    if not cards:
        return None
    free, total = min(card.free / share for card, share in cards), min(card.total / share for card, share in cards)
    return gpu.Memory(int(free), int(total))


def _layer_shares(runner: ModelRunner) -> dict[torch.device, float]:
    """Return each device's share of the decoder's layers. A model that moves gets a new runner."""
    if runner not in _shares:
        devices = runner.structure.placement.layers or [runner.device]
        _shares[runner] = {device: count / len(devices) for device, count in Counter(devices).items()}
    return _shares[runner]
