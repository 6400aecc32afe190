"""Keeping processes in step while the decoder's layers stay sharded, so that each starts the same collectives.

Before each pass through the decoder, the processes agree on whether there is one, and whether it has gradients. A
process that has no such pass runs two dummy tokens. Encoders are gathered, so any rows may hold media.

Each pass has its own backward, after the loss's. In one joint backward, autograd would hold every layer's whole
gradient until the last row, and a dummy pass would have none.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from transformers.utils import ModelOutput

from fastmm.models.shards import fsdp_units
from fastmm.models.structure import ModelStructure
from fastmm.utils.random_state import keeping_random_state
from fastmm.utils.scoped import override_attr

Cut = list[tuple[Tensor, Tensor]]  # each output of a pass, the hidden states first, and the leaf that stands for it


class Pass(IntEnum):
    """What a process wants to run next. The highest goes first."""

    NONE = 0
    WITH_GRADIENTS = 1
    WITHOUT_GRADIENTS = 2


def candidate_layers(structure: ModelStructure) -> list[nn.Module]:
    """The decoder's innermost FSDP units, without those whose weights are read from outside or that a router picks."""
    decoder = structure.decoder
    if structure.head in decoder.modules():
        raise NotImplementedError(
            f"{type(structure.base).__name__} has no decoder apart from its head, so its layers cannot stay sharded. "
            "Set FASTMM_FSDP_GATHER=1."
        )
    own = set(structure.decoder_modules) - {decoder}
    own &= set(fsdp_units(decoder))
    units = {name: unit for name, unit in decoder.named_modules() if unit in own}
    members = Counter(map(fully_shard.state, fsdp_units(structure.model)))  # type: ignore[attr-defined]
    return [
        unit
        for name, unit in units.items()
        if members[fully_shard.state(unit)] == len(fsdp_units(unit)) == 1  # type: ignore[attr-defined]
        and not any(isinstance(module, nn.Embedding) for module in unit.modules())
        and "experts" not in name
    ]


class Lockstep:
    """The passes through one decoder, of which `layers` are sharded."""

    def __init__(self, structure: ModelStructure, layers: list[nn.Module], device: torch.device) -> None:
        self.layers = layers
        self._decoder = structure.decoder
        self._device = device
        self._each_round: Callable[[], None] | None = None  # set within `passes`
        self._is_idling = False
        self._is_between_passes = False
        self._cuts: list[Cut] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._cuts.clear)
            stack.enter_context(self._decoder.register_forward_pre_hook(self._wait_for_turn, prepend=True))
            stack.enter_context(self._decoder.register_forward_hook(self._cut))
            for layer in self.layers:
                stack.enter_context(layer.register_forward_pre_hook(_require_grad, prepend=True, with_kwargs=True))
            yield

    @contextmanager
    def passes(self, each_round: Callable[[], None] = lambda: None) -> Iterator[None]:
        """A block that every process enters, runs any number of passes in, and starts no other collective in.

        All processes call `each_round` together, before they agree on a pass.
        """
        if self._each_round is not None:
            yield
            return
        with override_attr(self, "_each_round", each_round):
            self._is_between_passes = True
            try:
                yield
            except Exception:
                if self._is_between_passes:  # such as a bad row. The others still need this process's shards
                    self._idle_until(Pass.NONE)
                raise
            self._idle_until(Pass.NONE)

    def backward(self) -> None:
        """Carry the gradients that the loss has left at the decoder's outputs through each pass, the last one first."""
        while self._cuts:
            (hidden, leaf), *others = self._cuts.pop()
            reached = [(output, other.grad) for output, other in others if other.grad is not None]
            reached.append((hidden, torch.zeros_like(hidden) if leaf.grad is None else leaf.grad))
            outputs, gradients = zip(*reached, strict=True)
            torch.autograd.backward(outputs, gradients)

    def layers_of_every_pass(self) -> list[nn.Module]:
        """The layers that a row of text runs once. Others, such as cross-attention, run only for some rows."""
        calls: Counter[nn.Module] = Counter()
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.register_forward_pre_hook(lambda module, _: calls.update([module])))
            self._idle(Pass.WITHOUT_GRADIENTS)
        return [layer for layer in self.layers if calls[layer] == 1]

    def _wait_for_turn(self, decoder: nn.Module, args: object) -> None:
        if self._each_round is not None and not self._is_idling:
            self._idle_until(Pass.WITH_GRADIENTS if torch.is_grad_enabled() else Pass.WITHOUT_GRADIENTS)

    def _idle_until(self, wanted: Pass) -> None:
        assert self._each_round is not None
        self._is_between_passes = False
        while True:
            self._each_round()
            agreed = torch.tensor(int(wanted), device=self._device)
            dist.all_reduce(agreed, dist.ReduceOp.MAX)
            if (kind := Pass(int(agreed))) == wanted:
                return
            self._idle(kind)

    def _idle(self, kind: Pass) -> None:
        with (
            override_attr(self, "_is_idling", True),
            torch.set_grad_enabled(kind == Pass.WITH_GRADIENTS),
            keeping_random_state(),
        ):
            self._decoder(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self._device), use_cache=False)

    def _cut(self, decoder: nn.Module, args: object, output: ModelOutput) -> None:
        """End the loss's graph at the decoder's outputs."""
        self._is_between_passes = not self._is_idling
        if self._each_round is None or not torch.is_grad_enabled():
            return
        cut: Cut = []

        def as_leaf(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(as_leaf, value))
            if not isinstance(value, Tensor) or not value.requires_grad:
                return value
            cut.append((value, value.detach().requires_grad_()))
            return cut[-1][1].clone()  # which the model may change in place

        for name in list(output):
            output[name] = as_leaf(output[name])
        if cut:
            self._cuts.append(cut)


def _require_grad(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """FSDP reduces a layer when its input has a gradient, which must not depend on whether an encoder ran."""
    hidden = args[0] if args else kwargs["hidden_states"]
    if not torch.is_grad_enabled() or hidden.requires_grad:
        return None
    leaf = hidden.detach().requires_grad_()
    return ((leaf, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": leaf})
