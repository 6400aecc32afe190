"""Running a model's own `forward`, and taking its hidden states before the head turns them into logits."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.engine.attention.backend import AttentionDispatcher
from fastmm.engine.prefill.encoder_cache import EncoderCache
from fastmm.models.layers.gradient_checkpointing import CheckpointedLayers
from fastmm.models.layers.shared_kv import install_kv_sharing
from fastmm.models.structure import ModelStructure
from fastmm.prompts.prompt import Prompt
from fastmm.utils import gpu

Arguments = tuple[object, ...]
Options = dict[str, Any]

# The relative difference between two ways of running a model that rounding alone stays under.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.08}
INT8_TOLERANCE = 0.2  # its activations are quantised too, and which of them count as outliers depends on the batch


@dataclass(frozen=True)
class RunnerOutput:
    """What the forward of one row computed."""

    hidden: Tensor  # (1, tokens, width): what the head was given
    logits: Tensor  # (1, logits_to_keep, vocabulary): the model's own, for the last tokens only
    positions: Tensor | None  # what the decoder was given: (1, tokens), or (axes, 1, tokens) for M-RoPE
    routers: tuple[Tensor, ...]  # (tokens, experts) for each mixture-of-experts layer, if asked for


class _ReachedDecoder(Exception):
    """Ends a forward whose decoder is not to run."""


class ModelRunner:
    """A model with its encoder cache and its attention dispatcher. Both paths call the model through this."""

    def __init__(self, model: nn.Module) -> None:
        self.structure = ModelStructure(model)
        self.encoder_cache = EncoderCache(self.structure)
        self._checkpointed = CheckpointedLayers(self.structure.base.modules())
        install_kv_sharing(self.structure.decoder)
        self.structure.placement.move_inputs_between_devices()
        self.dispatcher = AttentionDispatcher(self.structure)

    @property
    def device(self) -> torch.device:
        """The device that the model's inputs go to."""
        return self.structure.placement.input

    @property
    def precision(self) -> torch.dtype:
        """The coarsest floating-point type that the model computes in. int8 counts as bf16, and TF32 as fp16."""
        base = self.structure.base
        dtypes = {base.dtype, compute_dtype(self.structure.embedding_weight), torch.float32}
        if getattr(base, "is_loaded_in_4bit", False):
            dtypes.add(base.config.quantization_config.bnb_4bit_compute_dtype)
        if getattr(base, "is_loaded_in_8bit", False):
            dtypes.add(torch.bfloat16)
        if gpu.is_gpu(self.device) and _uses_tf32():
            dtypes.add(torch.float16)
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    @property
    def tolerance(self) -> float:
        """The relative difference in this model's hidden states that rounding can explain."""
        if getattr(self.structure.base, "is_loaded_in_8bit", False):
            return INT8_TOLERANCE
        return TOLERANCE[self.precision]

    def row_inputs(self, prompt: Prompt, completion: Tensor | None = None) -> dict[str, Any]:
        """Return the model's arguments for one row, on its device."""
        return prompt.inputs(self.device, self.structure.base.dtype, completion)

    def forward_options(self, routers: bool = False) -> dict[str, bool]:
        """Return the arguments that every forward gets, whatever the model's config says."""
        options = {"use_cache": False, "return_dict": True}
        if routers or getattr(self.structure.text_config, "output_router_logits", False):
            options["output_router_logits"] = routers
        return options

    def forward_row(self, prompt: Prompt, completion: Tensor | None = None, **options: Any) -> RunnerOutput:
        """Run `forward` with these options on a row and its media, which go through the encoder cache."""
        inputs = self.row_inputs(prompt, completion)
        with self.encoder_cache.serving(prompt):
            return self.forward(inputs, **options)

    def decoder_inputs(self, prompt: Prompt, routers: bool = False) -> Options:
        """Run a row through the encoders and as far as the decoder, and return what that would have been given."""
        given: Options = {}

        def stop(module: nn.Module, args: Arguments, kwargs: Options) -> None:
            given.update(zip(inspect.signature(module.forward).parameters, args, strict=False), **kwargs)
            raise _ReachedDecoder

        with self.structure.decoder.register_forward_pre_hook(stop, with_kwargs=True), suppress(_ReachedDecoder):
            self.forward_row(prompt, routers=routers)
        return given

    def forward(
        self,
        inputs: Mapping[str, Any],
        *,
        logits_to_keep: int | Tensor = 1,
        routers: bool = False,
        start: Tensor | None = None,
        decoder_inputs: Options | None = None,
    ) -> RunnerOutput:
        """Run the model on one row. Only the last `logits_to_keep` tokens, or those at these indices, reach its head.

        With `start`, the model's own position ids are shifted to begin there. `decoder_inputs` replace all that it
        gives its decoder.
        """
        seen: dict[str, Any] = {}

        def before_decoder(module: nn.Module, args: Arguments, kwargs: Options) -> tuple[Arguments, Options]:
            if decoder_inputs is not None:
                args, kwargs = (), dict(decoder_inputs)
            if start is not None:
                moved = positions_from(start, kwargs.get("position_ids"), inputs["input_ids"].shape[1])
                kwargs = {**kwargs, "position_ids": moved}
            seen["positions"] = kwargs.get("position_ids")
            return args, kwargs

        def before_head(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            hidden, *others = args
            seen["hidden"] = hidden
            if isinstance(logits_to_keep, Tensor):
                return (hidden[:, logits_to_keep], *others)
            return (hidden[:, hidden.shape[1] - logits_to_keep :], *others)

        # Without a mask, transformers would search the positions for packed sequences.
        no_padding = inputs["input_ids"].new_ones(inputs["input_ids"].shape[:2])
        with (
            self.structure.decoder.register_forward_pre_hook(before_decoder, with_kwargs=True),
            self.structure.head.register_forward_pre_hook(before_head),
            self._checkpointed.non_reentrant(),
        ):
            output = self.structure.model(**{"attention_mask": no_padding, **inputs}, **self.forward_options(routers))

        hidden = seen["hidden"]
        router_logits = output.router_logits if routers else None
        by_token = tuple(logits.view(hidden.shape[1], -1) for logits in router_logits or ())
        return RunnerOutput(hidden, output.logits, seen.get("positions"), by_token)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product with `tensor` runs, under the current autocast setting."""
    device = (gpu.default_device() if tensor.is_meta else tensor.device).type  # an offloaded weight is fetched there
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def _uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):
        return matmul.fp32_precision == "tf32"
    return matmul.allow_tf32


def positions_from(start: Tensor, positions: Tensor | None, tokens: int) -> Tensor:
    """Return the positions that a model gave its decoder, shifted to begin at `start`."""
    if positions is None:  # the decoder would count them itself
        return start + torch.arange(tokens, device=start.device)
    return start + (positions - positions[..., :1]).to(start.device)
