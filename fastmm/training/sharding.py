"""Running the engine on a model that FSDP2 has sharded.

The number of forwards in a process depends on its rows, so FSDP's hooks, which start a collective in each layer, would
hang. They are set aside for a step:

    gather -> [micro-batch -> reduce_gradients] for each -> release -> the optimizer steps on the shards

Between those calls the model is a plain one. FSDP still does all the gathering and reducing. Where the whole weights do
not fit, the decoder's layers stay under its hooks, and `lockstep.py` makes every process run them equally often.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from fastmm.models.shards import Slot, Unit, fsdp_units, slots_of, with_own_classes, without_fsdp_hooks
from fastmm.models.structure import ModelStructure
from fastmm.training import weights
from fastmm.training.lockstep import Lockstep, candidate_layers
from fastmm.utils import gpu
from fastmm.utils.scoped import override_attr

VARIABLE = "FASTMM_FSDP_GATHER"
ACTIVATIONS_SHARE = 0.25  # of a card, which gathering must leave free for activations and the KV cache
_SHARDED_BYTES = 4 + 8  # for a weight that trains: its fp32 gradient, and Adam's two moments
_EMPTY_FORWARD = "fastmm_empty_forward"


class ShardedModel:
    """The sharded weights of one model. Every process must call each method together."""

    def __init__(self, root: Unit) -> None:
        self.fallback_reason: str | None = None  # why the decoder's layers stay sharded
        self.lockstep: Lockstep | None = None
        self.is_gathered = False
        self._root = root
        self._structure = ModelStructure(root)
        self._units = fsdp_units(root)
        self._has_chosen = False
        self._gathered = ExitStack()
        self._own_classes = ExitStack()
        self._whole_units: list[Unit] = []  # those that are gathered
        self._whole_slots: list[Slot] = []
        self._wholes: dict[Tensor, Tensor] = {}  # FSDP's whole parameter for each shard, once it has been seen
        self._tracked: set[Tensor] = set()
        self._used: set[Tensor] = set()  # the shards whose weights have had a gradient here in this step
        self._swapped: Mapping[Tensor, Tensor] = {}

        with override_attr(root, _EMPTY_FORWARD, torch.clone):
            register_fsdp_forward_method(root, _EMPTY_FORWARD)
            self._empty_forward = getattr(root, _EMPTY_FORWARD)
        self._reshard(self._units)
        with torch.no_grad():
            self._empty_forward(torch.zeros(()))  # FSDP sets itself up in its root's first forward
        self._reshard(self._units)
        self._slots = slots_of(root)
        self.parameters = dict(root.named_parameters())  # as the optimizer has them
        self.device = torch.device(self._slots[0].shard.device_mesh.device_type)  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    @classmethod
    def of(cls, model: nn.Module) -> "ShardedModel | None":
        """The model's one instance, or None if it is not sharded."""
        base = ModelStructure(model).base
        if vars(base).get("fastmm_shards") is None and isinstance(model, FSDPModule):
            base.fastmm_shards = cls(model)
        return vars(base).get("fastmm_shards")

    @staticmethod
    def choose_paths(models: Sequence["ShardedModel"], is_mixed_precision: bool = False) -> None:
        """Decide once whether these models, which a step needs together, are gathered whole."""
        if all(model._has_chosen for model in models):
            return
        needed = sum(model._bytes_to_gather(is_mixed_precision) for model in models)
        reason = _reason_not_to_gather(needed, models[0].device)
        for model in models:
            if not model._has_chosen:
                model._has_chosen, model.fallback_reason = True, reason
                if reason is not None:
                    model._keep_layers_sharded()

    def gather(self) -> None:
        """Make the model a plain one until `release`, but for any layers that stay sharded."""
        if self.is_gathered:
            return
        self.choose_paths([self])
        layers = self.lockstep.layers if self.lockstep else []
        units = [unit for unit in self._units if unit not in layers]
        in_layers = {module for layer in layers for module in layer.modules()}
        self.is_gathered, stack = True, self._gathered
        stack.callback(self._root.set_requires_gradient_sync, True)
        stack.callback(self._reshard, layers)
        stack.callback(self._reshard_keeping_memory, units)
        for unit in units:
            unit.unshard()
            unit.set_reshard_after_backward(False, recurse=False)
            stack.callback(unit.set_reshard_after_backward, True, recurse=False)
        self._whole_slots = [slot for slot in self._slots if slot.module not in in_layers]
        self._whole_units = units
        self._note_wholes(self._whole_slots)
        stack.enter_context(without_fsdp_hooks(set(self._root.modules()) - in_layers))
        stack.enter_context(self._own_classes)
        self._sync_gathered_units(False)
        if self.lockstep:
            stack.enter_context(self.lockstep.installed())
            for layer in layers:
                stack.enter_context(self._watching(layer))

    def release(self, frees_memory: bool = False) -> None:
        """Put the shards back. Until `frees_memory`, the whole weights keep their addresses for the next step."""
        for whole in self._wholes.values():
            whole.grad = None  # of a step that was dropped
        self._gathered.close()
        self.is_gathered = False
        self._used.clear()
        if frees_memory:
            for whole in self._wholes.values():
                whole.untyped_storage().resize_(0)  # as FSDP does, which allocates it again when it gathers

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Gather the weights for the block, unless a step has."""
        if self.is_gathered:
            yield
            return
        try:
            self.gather()
            yield
        finally:
            self.release(frees_memory=True)

    @contextmanager
    def microbatch(self, is_last: bool) -> Iterator[None]:
        """The block of one forward and backward, after which the gradients are averaged into their shards."""
        self.gather()
        self._root.set_requires_gradient_sync(True)  # a trainer's `no_sync` would hold whole gradients
        self._sync_gathered_units(False)
        yield
        if self.lockstep:
            self.lockstep.backward()
        self._reduce_gradients()
        if is_last:
            self._settle_unused_weights()
            self.release()

    def count_as_used(self, weights: Iterable[Tensor]) -> None:
        """Give these weights, whole or sharded, a gradient of 0 in this step if they get no other."""
        given = set(weights)
        self._used.update(slot.shard for slot in self._slots if slot.weight in given)

    def from_first_process(self, values: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
        """Return whole values by their shards. The first process's count, since only it may have loaded the model."""
        by_shard: dict[Tensor, Tensor] = {}
        for name, value in values.items():
            shard = self.parameters[name]
            by_shard[shard] = torch.empty(value.shape, dtype=shard.dtype, device=self.device)
            if not value.is_meta:
                by_shard[shard].copy_(value)
            dist.broadcast(by_shard[shard], 0)
        return by_shard

    @contextmanager
    def swapped_in(self, values: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Within the block, the model computes with these whole values, which are listed by their shards."""
        with self.gathered(), override_attr(self, "_swapped", values), self._swapping(self._whole_slots):
            yield

    def _bytes_to_gather(self, is_mixed_precision: bool) -> int:
        total = 0
        for weight in {slot.shard for slot in self._slots}:
            size: float = min(2, weight.element_size()) if is_mixed_precision else weight.element_size()
            if weight.requires_grad:
                size += size + _SHARDED_BYTES / dist.get_world_size()
            total += int(size * weight.numel())
        return total

    def _keep_layers_sharded(self) -> None:
        self.lockstep = Lockstep(self._structure, candidate_layers(self._structure), self.device)
        with self.gathered():
            regular = self.lockstep.layers_of_every_pass()
        self.lockstep.layers = regular

    @contextmanager
    def _watching(self, layer: nn.Module) -> Iterator[None]:
        """Do for a sharded layer, each time that FSDP has gathered it, what is done for the rest once in a step."""
        modules = set(layer.modules())
        slots = [slot for slot in self._slots if slot.module in modules]
        swap = ExitStack()

        def before(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            self._note_wholes(slots)
            swap.enter_context(self._swapping(slots))
            hidden = args[0] if args else kwargs["hidden_states"]
            if isinstance(hidden, Tensor) and hidden.requires_grad:  # its gradient comes just before FSDP reduces
                hidden.register_hook(lambda _: self._fill_gradients(slots))

        with (
            swap,
            layer.register_forward_pre_hook(before, with_kwargs=True),
            layer.register_forward_hook(lambda *_: swap.close(), prepend=True),
        ):
            yield

    def _swapping(self, slots: Sequence[Slot]) -> AbstractContextManager[None]:
        values = {self._wholes[slot.shard]: self._swapped[slot.shard] for slot in slots if slot.shard in self._swapped}
        return weights.swapped_in(values) if values else nullcontext()

    def _note_wholes(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            whole = self._wholes[slot.shard] = slot.weight
            slot.restore_quant_state(whole)
            if whole.requires_grad and whole not in self._tracked:
                self._tracked.add(whole)
                whole.register_post_accumulate_grad_hook(partial(self._note_use, slot.shard))

    def _note_use(self, shard: Tensor, whole: Tensor) -> None:
        self._used.add(shard)

    def _fill_gradients(self, slots: Sequence[Slot]) -> None:
        """FSDP reduces the gradients that exist, so every process needs the same ones."""
        for whole in (self._wholes[slot.shard] for slot in slots):
            if whole.requires_grad and whole.grad is None:
                whole.grad = torch.zeros_like(whole)

    def _reduce_gradients(self) -> None:
        """At the end of any backward pass through its root, FSDP reduces each unit that it has not yet reduced."""
        self._fill_gradients(self._whole_slots)
        self._sync_gathered_units(True)
        with _keeping_memory(), torch.enable_grad():
            self._empty_forward(torch.zeros((), device=self.device, requires_grad=True)).backward()

    def _sync_gathered_units(self, is_on: bool) -> None:
        """Say whether a backward pass reduces them. Only the root is left with FSDP's class, for accelerate."""
        self._own_classes.close()
        for unit in self._whole_units:
            unit.set_requires_gradient_sync(is_on, recurse=False)
        self._own_classes.enter_context(with_own_classes(set(self._whole_units) - {self._root}))

    def _settle_unused_weights(self) -> None:
        """As in one process, a weight has a gradient if any row used it. Otherwise momentum and decay would move it."""
        trained = list(dict.fromkeys(slot.shard for slot in self._slots if slot.shard.requires_grad))
        uses = torch.tensor([shard in self._used for shard in trained], dtype=torch.int32, device=self.device)
        dist.all_reduce(uses)
        for shard, count in zip(trained, uses.tolist(), strict=True):
            if not count:
                shard.grad = None
            elif shard.grad is None:
                shard.grad = torch.zeros_like(shard)

    def _reshard_keeping_memory(self, units: Sequence[Unit]) -> None:
        with _keeping_memory():
            self._reshard(units)

    @staticmethod
    def _reshard(units: Sequence[Unit]) -> None:
        for unit in units:
            unit.reshard()


def _keeping_memory() -> AbstractContextManager[None]:
    """Within the block, resharding leaves the whole weights allocated. CUDA graphs read them by their addresses.

    FSDP has no setting for that. If it renames this function, the graphs are captured again in each step.
    """
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param")
    return nullcontext() if module is None else override_attr(module, "free_storage", lambda tensor: None)


def _reason_not_to_gather(needed: int, device: torch.device) -> str | None:
    """Why the weights must stay sharded, by the process that has the least memory, or None."""
    setting = os.environ.get(VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE}={setting} is not known. Use 1 to gather the weights for each step, or 0 not to.")
    if setting:
        return f"{VARIABLE}=0 keeps its layers sharded" if setting == "0" else None
    memory = gpu.memory(device)
    if memory is None:
        return None
    room = torch.tensor(int(memory.free - ACTIVATIONS_SHARE * memory.total), device=device)
    dist.all_reduce(room, dist.ReduceOp.MIN)
    if needed <= room:
        return None
    return (
        f"its layers stay sharded: gathering them for a step needs {needed / 2**30:.1f} GiB on each GPU, and "
        f"{max(0, int(room)) / 2**30:.1f} GiB can be spared. {VARIABLE}=1 gathers them all the same"
    )
