"""Bringing the weights of a model that FSDP2 has sharded into the process that writes them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fastmm.models.adapter.record import token_tables
from fastmm.models.shards import fsdp_units, slots_of, with_own_classes, without_fsdp_hooks
from fastmm.models.structure import ModelStructure
from fastmm.utils import dtensor
from fastmm.utils.processes import together


@contextmanager
def gathered_for_writing(
    model: nn.Module, is_writer: bool | None = None, adapters_only: bool = False
) -> Iterator[bool]:
    """Yield whether this process writes. In one that does, the model is a plain one for the length of the block.

    For a sharded model, every process must enter this, and by default the first writes. The weights have the precision
    of their shards, and are gathered one at a time into host memory, unless they must lie beside quantised ones.
    """
    if not isinstance(getattr(model, "_orig_mod", model), FSDPModule):
        yield is_writer is not False
        return
    is_writer = dist.get_rank() == 0 if is_writer is None else is_writer
    base = ModelStructure(model).base
    if getattr(vars(base).get("fastmm_shards"), "is_gathered", False):
        raise RuntimeError("Under FSDP2 a model cannot be saved in the middle of a step. Save it in on_step_end.")
    units = fsdp_units(model)
    for unit in units:
        unit.reshard()
    needed = _stored_with_adapters(model) if adapters_only and isinstance(model, PeftModel) else None
    stays_on_device = getattr(base.config, "quantization_config", None) is not None

    with ExitStack() as stack:
        wholes: dict[Tensor, nn.Parameter | None] = {}
        for slot in slots_of(model):
            if needed is not None and slot.shard not in needed:
                continue
            if slot.shard not in wholes:
                value = dtensor.whole(slot.shard)
                wholes[slot.shard] = None
                if is_writer:
                    wholes[slot.shard] = nn.Parameter(
                        value if stays_on_device else value.cpu(), slot.shard.requires_grad
                    )
            if (whole := wholes[slot.shard]) is not None:
                slot.restore_quant_state(whole)
                slot.module._parameters[slot.name] = whole
                stack.callback(slot.module._parameters.__setitem__, slot.name, slot.shard)
        if is_writer and not stays_on_device:
            stack.enter_context(_buffers_on_host(model))
        stack.enter_context(without_fsdp_hooks(model.modules()))
        stack.enter_context(with_own_classes(units))
        with together():  # so that the files exist, or the error is known, in every process
            yield is_writer


def _stored_with_adapters(model: PeftModel) -> set[Tensor]:
    """The weights that saving an adapter may read: those of any adapter, those that train, and the token tables."""
    names = set(model.peft_config)
    own = (weight for name, weight in model.named_parameters() if weight.requires_grad or names & {*name.split(".")})
    return {*own, *token_tables(model.get_base_model()).values()}


@contextmanager
def _buffers_on_host(model: nn.Module) -> Iterator[None]:
    own = {module: dict(module._buffers) for module in model.modules()}
    try:
        for module, buffers in own.items():
            module._buffers.update({name: buffer.cpu() for name, buffer in buffers.items() if buffer is not None})
        yield
    finally:
        for module, buffers in own.items():
            module._buffers.update(buffers)
