"""Running a model's own `forward`, but taking its hidden states before the head turns them into logits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.engine.encoder_cache import EncoderCache
from fastmm.models.structure import ModelStructure
from fastmm.prompts.prompt import Prompt
from fastmm.scoped import override_attr


@dataclass(frozen=True)
class Output:
    hidden: Tensor  # (rows, tokens, width): what the head was given
    logits: Tensor  # (rows, kept, vocabulary): the model's own, for the last tokens only
    positions: Tensor | None  # what the decoder was given: (rows, tokens), or (axes, rows, tokens) for M-RoPE
    routers: tuple[Tensor, ...]  # (rows, tokens, experts) for each mixture-of-experts layer, if asked for


class ModelRunner:
    """One model, and the ways that both paths call it."""

    def __init__(self, model: Any) -> None:
        self.structure = ModelStructure(model)
        self.encoder_cache = EncoderCache(self.structure)

    @property
    def device(self) -> torch.device:
        device = self.structure.base.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device  # accelerate loads offloaded weights itself

    def inputs(self, prompt: Prompt, completion: Tensor | None = None) -> dict[str, Any]:
        return prompt.inputs(self.device, self.structure.base.dtype, completion)

    def read(self, prompt: Prompt, completion: Tensor | None = None, *, keep: int = 1, routers: bool = False) -> Output:
        """Run one row, with its media."""
        with self.encoder_cache.remembering(prompt):
            return self.run(self.inputs(prompt, completion), keep=keep, routers=routers)

    def run(self, inputs: dict[str, Any], *, keep: int = 1, routers: bool = False) -> Output:
        """Run the model, letting only the last `keep` tokens through its head."""
        seen: dict[str, Any] = {}

        def before_decoder(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            seen["positions"] = kwargs.get("position_ids")

        def before_head(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            seen["hidden"] = args[0]
            return (args[0][:, args[0].shape[1] - keep :], *args[1:])

        # Without a mask, transformers would search the positions for packed sequences.
        everything = inputs["input_ids"].new_ones(inputs["input_ids"].shape[:2])
        with (
            self.structure.decoder.register_forward_pre_hook(before_decoder, with_kwargs=True),
            self.structure.head.register_forward_pre_hook(before_head),
            self._without_reentry(),
        ):
            output = self.structure.model(**{"attention_mask": everything, **inputs}, **self.options(routers))
        hidden = seen["hidden"]
        gates = (output.router_logits or ()) if routers else ()
        gates = tuple(gate.view(*hidden.shape[:2], -1) for gate in gates)
        return Output(hidden, output.logits, seen.get("positions"), gates)

    def options(self, routers: bool = False) -> dict[str, Any]:
        named = routers or getattr(self.structure.text_config, "output_router_logits", False)
        return {"use_cache": False, "return_dict": True, **({"output_router_logits": routers} if named else {})}

    def checkpointed(self) -> list[Any]:
        """The modules whose `_gradient_checkpointing_func` will run them again during the backward."""
        if not torch.is_grad_enabled():
            return []
        return [module for module in self._checkpointable if module.gradient_checkpointing]

    @cached_property
    def _checkpointable(self) -> list[Any]:
        return [module for module in self.structure.base.modules() if hasattr(module, "gradient_checkpointing")]

    @contextmanager
    def _without_reentry(self) -> Iterator[None]:
        """Reentrant checkpointing leaves recorded keys without a graph, and LoRA in a tower without a gradient."""
        with ExitStack() as stack:
            for module in self.checkpointed():
                checkpoint = partial(module._gradient_checkpointing_func, use_reentrant=False)
                stack.enter_context(override_attr(module, "_gradient_checkpointing_func", checkpoint))
            yield
