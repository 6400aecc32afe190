"""Where the parts of a transformers model are, found by asking the model and not by knowing its family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel

from fastmm.modalities import MEDIA
from fastmm.stack import rope_settings


class FrameModel(Protocol):
    """A model whose tokens are frames of several codes, as in speech. The policy is each frame's first code.

    Its `input_ids` may be `(rows, tokens, codes_per_frame)`.
    """

    codes_per_frame: int
    early_steps: int

    @property
    def predictor(self) -> nn.Module:
        """What `other_codes` runs."""

    def logit_bias(self, early: bool) -> Tensor:
        """`(vocabulary,)`, for a completion's first `early_steps` tokens or for the others."""

    def other_codes(self, hidden: Tensor, first: Tensor, draw: Callable[[int, Tensor], Tensor]) -> Tensor:
        """`(rows, codes_per_frame - 1)`. `draw(n, logits)` samples code `n`."""


@dataclass(frozen=True, eq=False)
class ModelStructure:
    model: Any  # as the user holds it: a transformers model, or a PeftModel around one

    @cached_property
    def base(self) -> Any:
        """The transformers model."""
        model = getattr(self.model, "_orig_mod", self.model)  # torch.compile's wrapper
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @cached_property
    def decoder(self) -> Any:
        """The language model, without its head: the innermost model that holds the token embeddings."""
        table = self.base.get_input_embeddings()
        models = (module for module in self.base.modules() if isinstance(module, PreTrainedModel))
        return [model for model in models if table in model.modules()][-1]

    @cached_property
    def around_decoder(self) -> list[nn.Module]:
        """The modules that hold the decoder, and hand it its inputs."""
        outer = (module for module in self.base.modules() if module is not self.decoder)
        return [module for module in outer if self.decoder in module.modules()]

    @property
    def encoders(self) -> list[nn.Module]:
        """The media modules that are encoders of their own, which a projector is not."""
        modules = self.media_modules.items()
        return [module for name, module in modules if isinstance(module, PreTrainedModel) or name.endswith("_encoder")]

    @property
    def head(self) -> Any:
        return self.base.get_output_embeddings()

    @property
    def frames(self) -> FrameModel | None:
        return self.base if hasattr(self.base, "codes_per_frame") else None

    @cached_property
    def text_config(self) -> Any:
        return self.base.config.get_text_config()

    @cached_property
    def media_modules(self) -> dict[str, nn.Module]:
        """The towers and projectors, by name: the largest modules that hold neither the decoder nor the head."""
        language = (self.decoder, self.head, self.base.get_input_embeddings())
        found = {}

        def visit(name: str, module: nn.Module) -> None:
            if module in language:
                return
            if any(inner in language for inner in module.modules()):
                for child_name, child in module.named_children():
                    visit(f"{name}.{child_name}".lstrip("."), child)
            elif next(module.parameters(), None) is not None:
                found[name] = module

        if self.text_config is not self.base.config or hasattr(self.base.config, "vision_config"):
            visit("", self.base)
        return found

    @cached_property
    def placeholder_ids(self) -> dict[str, int]:
        return placeholder_ids(self.base.config)

    @cached_property
    def never_sampled(self) -> list[int]:
        """The placeholders, and the tokens after which Qwen's position code expects one."""
        openers = (getattr(self.base.config, f"{kind}_start_token_id", None) for kind in ("vision", "audio"))
        return [*self.placeholder_ids.values(), *(token for token in openers if token is not None)]


def placeholder_ids(config: Any) -> dict[str, int]:
    """The token that stands for each medium's features."""
    ids = {kind: getattr(config, f"{kind}_token_id", None) for kind in MEDIA}
    return {kind: token for kind, token in ids.items() if token is not None}


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes. Scaled position encodings reach beyond the trained length."""
    text = config.get_text_config()
    length, rope = getattr(text, "max_position_embeddings", None), rope_settings(text)
    if length and rope.get("rope_type") in ("yarn", "dynamic", "linear") and rope.get("factor"):
        return max(length, int(rope["factor"] * rope.get("original_max_position_embeddings", length)))
    return length
