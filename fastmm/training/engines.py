"""The one engine of each model, which outlives calls, and the GPU memory that it holds between them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from threading import RLock
from weakref import WeakSet

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fastmm.engine.engine import Engine
from fastmm.models.layers.linear import is_plain_lora
from fastmm.models.structure import ModelStructure
from fastmm.utils.phases import PhaseTracker


class EngineSlot:
    """Holds a model's engine. It is an attribute of the model, so both are freed together."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._built_for: Hashable = None
        self._training_hook: RemovableHandle | None = None
        self._lock = RLock()
        self.phases = PhaseTracker()
        _slots.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy or a pickle of the model gets an engine of its own

    @classmethod
    def of(cls, model: nn.Module) -> "EngineSlot":
        base = ModelStructure(model).base
        if vars(base).get("fastmm_engine") is None:
            base.fastmm_engine = cls()
        return base.fastmm_engine

    def engine_for(self, model: nn.Module) -> Engine:
        """The engine, up to date with the model as it is now.

        It is rebuilt if modules were replaced, weights moved, cast or resized, or the head's adapter merged. Otherwise
        only the encoder cache can be stale, and that is emptied if an encoder's weights have changed.
        """
        self._remove_training_hook()
        weights = tuple((weight.shape, weight.dtype, weight.device) for weight in model.parameters())
        architecture = tuple(model.modules()), weights, is_plain_lora(ModelStructure(model).head)
        if self._engine is None or architecture != self._built_for:
            self._engine, self._built_for = Engine(model, "model", self.phases), architecture
        else:
            self._engine.runner.encoder_cache.refresh()
        return self._engine

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Reserve the engine for one call. A decoding batch that it keeps afterwards is freed when training begins."""
        with self._lock:
            try:
                yield
            finally:
                self._remove_training_hook()
                if self._engine is not None and self._engine.scheduler.batch is not None:
                    decoder = self._engine.runner.structure.decoder
                    self._training_hook = decoder.register_forward_pre_hook(_release_if_training)

    def release_decoding_batch(self) -> None:
        with self._lock:
            self._remove_training_hook()
            if self._engine is not None:
                self._engine.scheduler.release()

    def _remove_training_hook(self) -> None:
        if self._training_hook is not None:
            self._training_hook.remove()
            self._training_hook = None


_slots: WeakSet[EngineSlot] = WeakSet()


def release_decoding_memory() -> None:
    """Free every engine's KV cache, CUDA graphs and decoding weights. The next generation allocates them again."""
    for slot in list(_slots):
        slot.release_decoding_batch()


def _release_if_training(decoder: nn.Module, args: object) -> None:
    """A forward hook, for training that does not go through a `Policy` and so has not planned for that memory."""
    if torch.is_grad_enabled():
        release_decoding_memory()
