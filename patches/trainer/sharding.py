"""What a trainer's step does differently under FSDP2 and DeepSpeed, and which other techniques rule the engine out."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainingArguments

from fastmm.patches.trainer.adapter import TrainerAdapter
from fastmm.training.engines import release_decoding_memory
from fastmm.training.policy import Policy
from fastmm.training.sharding import ShardedModel
from fastmm.training.weights import trainable_weights
from fastmm.utils.dtensor import is_shard
from fastmm.utils.hf_compat import checkpointing_field
from fastmm.utils.logging import logger
from fastmm.utils.scoped import override_attr

REMEDY = "launch with FSDP2, with DeepSpeed's ZeRO-2, or with plain DDP."


def unsupported_technique(args: TrainingArguments | None, model: nn.Module | str | None) -> str | None:
    """The technique, if the arguments or the launcher ask for one, whose collectives the engine cannot set aside."""
    if isinstance(model, nn.Module) and not _is_asked_for(args, "fsdp") and any(map(is_shard, model.parameters())):
        return "tensor parallelism, or on a model that was sharded as it loaded"
    sizes = getattr(args, "parallelism_config", None)
    for name in ("tp_size", "cp_size", "sp_size"):
        if int(getattr(sizes, name, None) or os.environ.get(f"PARALLELISM_CONFIG_{name.upper()}", 1)) > 1:
            return "tensor or context parallelism"
    if _is_asked_for(args, "fsdp"):
        config = getattr(args, "fsdp_config", None) or {}
        plugin = getattr(args, "fsdp_plugin_args", None) or {}
        given = plugin.get("fsdp_version") or os.environ.get("FSDP_VERSION") or config.get("version", 1)
        return None if int(given) == 2 and not config.get("xla") else "FSDP1"
    deepspeed = getattr(args, "deepspeed_plugin", None)
    if deepspeed is not None and deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 0) > 1:
        return "tensor parallelism"
    if deepspeed is not None and deepspeed.deepspeed_config.get("zero_optimization", {}).get("stage") == 3:
        return "DeepSpeed's ZeRO-3"
    return None


def is_asked_for(args: TrainingArguments) -> bool:
    """Whether FSDP or DeepSpeed will hold the weights, and so choose their precision."""
    return _is_asked_for(args, "fsdp") or _is_asked_for(args, "deepspeed")


def _is_asked_for(args: TrainingArguments | None, name: str) -> bool:
    return bool(getattr(args, name, None)) or os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true"


class Sharding(TrainerCallback):
    """The points of a step at which a technique has work to do. In one process and under DDP there is none."""

    has_own_gradients = True  # whether the weights hold their gradients when the optimizer steps

    def __init__(self, trl: TrainerAdapter) -> None:
        self._trl = trl

    @staticmethod
    def of(trl: TrainerAdapter) -> "Sharding":
        return {"FSDP": Fsdp2, "DeepSpeed": DeepSpeed, None: Sharding}[trl.sharding](trl)

    @property
    def has_plain_weights(self) -> bool:
        """Whether the models' weights may be read now."""
        return True

    def adopt(self, policy: Policy) -> None:
        """Called with the policy of the model that trains, when the trainer has been built."""

    def gather(self) -> None:
        """Make the models ready to run, until the end of the step or of the evaluation."""

    def release(self) -> None:
        """Undo `gather`, and free its memory."""

    def microbatch(self) -> AbstractContextManager[None]:
        """The block of one training micro-batch."""
        return nullcontext()

    def passes(self, policy: Policy) -> AbstractContextManager[None]:
        """A block that every process enters, and in which the number of forwards depends on its rows."""
        return nullcontext()

    def sampling(self, policy: Policy) -> AbstractContextManager[None]:
        """As `passes`, for a block that may last long, and that the stop button must be able to end."""
        return self._trl.stoppable()

    def count_as_used(self, weights: Iterable[Tensor]) -> bool:
        """Give these weights a gradient of at least 0 in this step, or return False to leave that to the caller."""
        return False


class Fsdp2(Sharding):
    """Gathers the weights of the policy, the reference model and the teachers once for each step."""

    def __init__(self, trl: TrainerAdapter) -> None:
        super().__init__(trl)
        self._policy: Policy | None = None
        self._models: list[ShardedModel] = []
        self._is_gathered = False
        plugin = trl.accelerator.state.fsdp_plugin
        if plugin.activation_checkpointing:  # its wrapper would recompute a layer without the prompt's keys
            logger.info("The model's own gradient checkpointing runs in place of FSDP's activation_checkpointing.")
            plugin.activation_checkpointing = False
            setattr(trl.args, checkpointing_field(trl.args), True)
        _protect_quantized_weights(trl.model, plugin)

    @property
    def has_plain_weights(self) -> bool:
        return self._is_gathered

    def adopt(self, policy: Policy) -> None:
        self._policy = policy
        policy.expect_sharding()

    def gather(self) -> None:
        trl = self._trl
        if self._is_gathered:
            return
        assert self._policy is not None
        found = [self._policy.shards, *map(ShardedModel.of, trl.other_models)]
        self._models = [model for model in found if model is not None]
        ShardedModel.choose_paths(self._models, trl.accelerator.mixed_precision != "no")
        self._is_gathered = True
        for model in self._models:
            model.gather()

    def release(self) -> None:
        self._release(frees_memory=True)
        release_decoding_memory()

    def on_evaluate(self, *args: object, **kwargs: object) -> None:
        self._release(frees_memory=not self._trl.is_in_train)

    on_predict = on_evaluate

    @contextmanager
    def microbatch(self) -> Iterator[None]:
        self.gather()
        is_last = self._trl.accelerator.sync_gradients
        with self._models[0].microbatch(is_last):
            yield
        if is_last:
            self._release(frees_memory=False)

    def passes(self, policy: Policy) -> AbstractContextManager[None]:
        lockstep = policy.shards and policy.shards.lockstep
        return lockstep.passes(self._trl.stop_if_asked) if lockstep else nullcontext()

    def sampling(self, policy: Policy) -> AbstractContextManager[None]:
        return self.passes(policy) if policy.shards and policy.shards.lockstep else super().sampling(policy)

    def count_as_used(self, weights: Iterable[Tensor]) -> bool:
        self._models[0].count_as_used(weights)
        return True

    def _release(self, frees_memory: bool) -> None:
        self._is_gathered = False
        for model in self._models:
            model.release(frees_memory)


def _protect_quantized_weights(model: nn.Module, plugin: Any) -> None:
    """Leave integer weights whole, since their scales would be lost, and refuse a cast of 4-bit ones."""
    layers = [module for module in model.modules() if isinstance(module, (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt))]
    as_integers = [layer for layer in layers if not layer.weight.is_floating_point()]
    if as_integers and getattr(plugin, "ignored_modules", ()) is None:
        plugin.ignored_modules = as_integers
    computed = getattr(plugin.mixed_precision_policy, "param_dtype", None)
    for layer in set(layers) - set(as_integers):
        if computed not in (None, layer.weight.dtype):
            raise ValueError(
                f"The 4-bit weights are stored as {layer.weight.dtype}, and FSDP would destroy them by casting them to "
                f"{computed}. Load the model with bnb_4bit_quant_storage={computed}."
            )


class DeepSpeed(Sharding):
    """ZeRO-1 and ZeRO-2, which keep the weights whole, and reduce the gradients in the order in which they arrive.

    That order would depend on a process's rows. So each loss also depends on all the weights through one node, which is
    older than any other and therefore runs last. Every gradient waits for it.
    """

    has_own_gradients = False

    def __init__(self, trl: TrainerAdapter) -> None:
        super().__init__(trl)
        self._anchor: Tensor | None = None

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        with torch.enable_grad():
            self._anchor = _Anchor.apply(*trainable_weights(self._trl.model.parameters()))

    def microbatch(self) -> AbstractContextManager[None]:
        accelerator = self._trl.accelerator
        own: Callable[..., None] = accelerator.backward
        return override_attr(accelerator, "backward", lambda loss, **options: own(loss + self._anchor, **options))

    def count_as_used(self, weights: Iterable[Tensor]) -> bool:
        return True


class _Anchor(torch.autograd.Function):
    """A zero that depends on each weight. It saves no tensor, so any number of backward passes may run through it."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.layouts = [(weight.new_zeros(()), weight.shape) for weight in weights]
        return torch.zeros((), device=weights[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(zero.expand(shape) for zero, shape in ctx.layouts)
