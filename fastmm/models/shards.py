"""A model that torch's `fully_shard` has split between processes: its shards, and making it look like a plain model."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fastmm.utils.dtensor import is_shard
from fastmm.utils.scoped import override_attr

Unit: TypeAlias = Any  # a module that is also an `FSDPModule`, for which there is no type

_FSDP = "torch.distributed.fsdp"
_MANAGED = "_is_fsdp_managed_module"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks")


@dataclass(frozen=True, eq=False)
class Slot:
    """The attribute of a module that holds a shard, or the whole weight while that is gathered."""

    module: nn.Module
    name: str
    shard: nn.Parameter

    @property
    def weight(self) -> nn.Parameter:
        return getattr(self.module, self.name)

    def restore_quant_state(self, whole: Tensor) -> None:
        """Give a gathered 4-bit weight its scales, which `fully_shard` drops and bitsandbytes keeps on the module."""
        if self.name == "weight" and getattr(self.module, "quant_state", None) is not None:
            vars(whole)["quant_state"] = self.module.quant_state


def fsdp_units(model: nn.Module) -> list[Unit]:
    """The modules that `fully_shard` was applied to, outermost first."""
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def slots_of(model: nn.Module) -> list[Slot]:
    """Each place that holds a shard now. A tied weight has several."""
    own = ((module, *entry) for module in model.modules() for entry in module.named_parameters(recurse=False))
    return [Slot(module, name, weight) for module, name, weight in own if is_shard(weight)]


@contextmanager
def without_fsdp_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within the block, calling these modules, their `generate` or their `state_dict` starts no collective."""
    with ExitStack() as stack:
        for module in modules:
            for name in _HOOK_TABLES:
                table = getattr(module, name)
                for key, hook in list(table.items()):
                    if (getattr(hook, "__module__", None) or "").startswith(_FSDP):
                        del table[key]
                        stack.callback(_put_back, table, key, hook, is_first=name == "_forward_pre_hooks")
            if vars(module).get(_MANAGED):  # `generate` would keep the processes in step, token by token
                stack.enter_context(override_attr(module, _MANAGED, False))
            generate = own = vars(module).get("generate")
            while isinstance(generate, MethodType) and generate.__func__.__globals__["__name__"].startswith(_FSDP):
                generate = generate.__wrapped__  # type: ignore[attr-defined]
            if generate is not own:
                stack.enter_context(override_attr(module, "generate", generate))
        yield


@contextmanager
def with_own_classes(units: Iterable[Unit]) -> Iterator[None]:
    """Within the block, these modules have the classes that they had before `fully_shard` gave each a subclass."""
    sharded = {unit: type(unit) for unit in units}
    try:
        for unit, subclass in sharded.items():
            unit.__class__ = next(owner for owner in subclass.__mro__ if not issubclass(owner, FSDPModule))
        yield
    finally:
        for unit, subclass in sharded.items():
            unit.__class__ = subclass


def _put_back(table: OrderedDict[int, object], key: int, hook: object, is_first: bool) -> None:
    table[key] = hook
    table.move_to_end(key, last=not is_first)
