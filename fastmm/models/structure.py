"""Where the parts of a transformers model are, found by asking the model and not by knowing its family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Protocol

from peft import PeftModel
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from fastmm.media import MEDIA
from fastmm.models.devices import DevicePlacement
from fastmm.utils.hf_compat import rope_settings

# In place of a code, in a speech prompt: a position with text alone, and the one that takes the speaker's vector.
NO_CODE, SPEAKER = -1, -2


class FrameModel(Protocol):
    """A model whose tokens are frames of several codes, as in speech. The policy is each frame's first code.

    Its `input_ids` may be `(rows, tokens, codes_per_frame)`.
    """

    codes_per_frame: int
    early_steps: int
    end_code: int

    @property
    def predictor(self) -> nn.Module:
        """The module that `complete_frames` runs."""

    def logit_bias(self, early: bool) -> Tensor:
        """Return the `(vocabulary,)` bias for a completion's first `early_steps` tokens, or for the later ones."""

    def complete_frames(self, hidden: Tensor, first: Tensor, draw: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Return `(rows, codes_per_frame)` frames that begin with `first`. `draw(n, logits)` samples code `n`."""

    def split_settings(self, settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Turn `generate`'s settings into those for each frame's first code, and those for its other codes."""


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """The decoder, head and encoders of one model."""

    model: "PreTrainedModel | PeftModel"  # as the user holds it

    @cached_property
    def base(self) -> PreTrainedModel:
        """The transformers model, without PEFT's wrapper or torch.compile's."""
        model = getattr(self.model, "_orig_mod", self.model)
        if hasattr(model, "get_base_model"):
            return model.get_base_model()
        return model

    @cached_property
    def decoder(self) -> PreTrainedModel:
        """The language model without its head: the innermost model that holds the token embeddings."""
        embeddings = self.base.get_input_embeddings()
        decoder = self.base
        for module in self.base.modules():
            if isinstance(module, PreTrainedModel) and embeddings in module.modules():
                decoder = module
        return decoder

    @cached_property
    def around_decoder(self) -> list[nn.Module]:
        """The decoder's ancestors in the module tree, which prepare its inputs."""
        others = (module for module in self.base.modules() if module is not self.decoder)
        return [module for module in others if self.decoder in module.modules()]

    @property
    def head(self) -> nn.Linear:
        """The output layer. PEFT may have wrapped it."""
        return self.base.get_output_embeddings()

    @property
    def embedding_weight(self) -> Tensor:
        """The token embeddings as they were loaded. With trainable tokens, the module's `weight` is a fresh copy."""
        return next(self.base.get_input_embeddings().parameters())

    @property
    def placement(self) -> DevicePlacement:
        """The devices that the model computes on."""
        return DevicePlacement(self)

    @cached_property
    def text_config(self) -> PretrainedConfig:
        """The decoder's config."""
        return self.base.config.get_text_config()

    @property
    def frames(self) -> FrameModel | None:
        """The model itself if its tokens are frames, and otherwise None."""
        if hasattr(self.base, "codes_per_frame"):
            return self.base
        return None

    @cached_property
    def media_modules(self) -> dict[str, nn.Module]:
        """The encoders and projectors, by name: the largest modules that hold neither the decoder nor the head.

        Inside the decoder, where Phi-4-multimodal has them, they are the largest modules that hold one encoder.
        """
        language_parts = {self.decoder, self.head, self.base.get_input_embeddings()}
        found = {}

        def visit(name: str, module: nn.Module, in_decoder: bool) -> None:
            encoders = len(_outermost_models(module)) if in_decoder else 1
            if encoders > 1 or not language_parts.isdisjoint(module.modules()):
                if module is self.decoder or module not in language_parts:
                    for child_name, child in module.named_children():
                        visit(f"{name}.{child_name}".lstrip("."), child, in_decoder or module is self.decoder)
            elif encoders and next(module.parameters(), None) is not None:
                found[name] = module

        is_multimodal = self.text_config is not self.base.config or hasattr(self.base.config, "vision_config")
        if is_multimodal:
            visit("", self.base, in_decoder=False)
        return found

    @property
    def encoders(self) -> list[nn.Module]:
        """The encoders in the media modules, without their projectors."""
        encoders: list[nn.Module] = []
        for name, module in self.media_modules.items():
            encoders += [module] if name.endswith("_encoder") else _outermost_models(module)
        return encoders

    @property
    def decoder_modules(self) -> list[nn.Module]:
        """The decoder and each module in it, without any encoder or projector that it holds."""
        media = {module for part in self.media_modules.values() for module in part.modules()}
        return [module for module in self.decoder.modules() if module not in media]

    @cached_property
    def placeholder_ids(self) -> dict[str, int]:
        """The token that stands for each medium's features."""
        return placeholder_ids(self.base.config)

    @cached_property
    def never_sampled(self) -> list[int]:
        """The placeholders, and the tokens after which Qwen's position code expects one."""
        openers = [getattr(self.base.config, f"{kind}_start_token_id", None) for kind in ("vision", "audio")]
        return [*self.placeholder_ids.values(), *(token for token in openers if token is not None)]


def placeholder_ids(config: PretrainedConfig) -> dict[str, int]:
    """Return the token that stands for each medium's features."""
    owners = (config, getattr(config, "vision_config", None), getattr(config, "audio_config", None))
    ids: dict[str, int] = {}
    for kind, owner in product(MEDIA, owners):
        token = getattr(owner, f"{kind}_token_id", None)
        if token is not None:
            ids.setdefault(kind, token)
    return ids


def context_length(config: PretrainedConfig) -> int | None:
    """Return the most tokens that the model takes. Scaled position encodings reach beyond the trained length."""
    text_config = config.get_text_config()
    length = getattr(text_config, "max_position_embeddings", None)
    rope = rope_settings(text_config)
    if length and rope.get("rope_type") in ("yarn", "dynamic", "linear") and rope.get("factor"):
        trained_length = rope.get("original_max_position_embeddings", length)
        return max(length, int(rope["factor"] * trained_length))
    return length


def _outermost_models(module: nn.Module) -> list[nn.Module]:
    """List the outermost `PreTrainedModel`s in a module, which may be one itself."""
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]
