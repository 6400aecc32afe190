"""The bytes that follow from a run's weights: the model, its gradients, the optimizer and the reference."""

from dataclasses import dataclass
from functools import cached_property

import torch

from fastmm.models.loading.precision import bytes_to_train_in_fp32
from fastmm.training.memory.activations import FLOAT
from fastmm.training.memory.shapes import ModelSize, RunShape

_BYTES_PER_WEIGHT = {4: 0.516, 8: 1.0}  # NF4 has a scale for each 64 weights
_LIBRARIES = 0.03e9  # cuBLAS's workspaces


@dataclass(frozen=True)
class Weights:
    """Those on one card of `card` bytes, in a run that computes in `dtype`."""

    model: ModelSize
    teacher: ModelSize | None
    shape: RunShape
    card: float
    dtype: torch.dtype

    @cached_property
    def resident(self) -> dict[str, float]:
        """What every phase holds, by its parts."""
        shape = self.shape
        frozen = [model for model in (self.teacher, None if shape.rank is None else self.model) if model]
        moments = 2 * self.trained * (1 if shape.has_8bit_optimizer else self.itemsize)
        parts = {
            "weights": sum(map(self._frozen_bytes, frozen)) + self._trained_bytes + _LIBRARIES,
            "optimizer": moments / shape.shards,
            "reference": shape.has_reference * self._trained_bytes,
        }
        return {name: size / shape.cards for name, size in parts.items() if size}

    @property
    def gradients(self) -> float:
        return self._trained_bytes / self.shape.cards

    @property
    def casts(self) -> float:
        """autocast's copies of a whole model that is held in a wider type than it is multiplied in."""
        is_cast = self.shape.rank is None and self.shape.shards == 1 and self.itemsize != self.dtype.itemsize
        return is_cast * self.trained * self.dtype.itemsize / self.shape.cards

    @property
    def trained(self) -> int:
        """The number of weights that train."""
        model, shape = self.model, self.shape
        if shape.rank is None:
            return model.quantisable + model.others
        return shape.rank * (model.lora_widths + shape.trains_encoder * model.encoder.lora_widths)

    @property
    def itemsize(self) -> int:
        """The bytes of one of those. They are held in fp32, except a whole bf16 model for which there is no room."""
        shape = self.shape
        if shape.rank is not None or shape.shards > 1 or self.dtype != torch.bfloat16:
            return FLOAT
        needed = bytes_to_train_in_fp32(self.trained, shape.has_8bit_optimizer, shape.has_reference)
        return FLOAT if needed <= self.card - self.trained * self.dtype.itemsize else self.dtype.itemsize

    @property
    def _trained_bytes(self) -> float:
        """Under FSDP2 a process holds its shards, and a gathered copy of the whole."""
        gathered = self.dtype.itemsize if self.shape.shards > 1 else 0
        return self.trained * (self.itemsize / self.shape.shards + gathered)

    def _frozen_bytes(self, model: ModelSize) -> float:
        dense = self.dtype.itemsize * (1 + 1 / self.shape.shards if self.shape.shards > 1 else 1)
        return model.quantisable * _BYTES_PER_WEIGHT.get(model.bits(self.shape), dense) + model.others * dense
