"""Which layers get LoRA."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once

_ATTENTION = re.compile(r"attn|attention|mixer")
# Routers, and Gemma 3n's mixing coefficients, which it reads without calling when it trains.
_LEFT_ALONE = re.compile(r"\.(gate|router|shared_expert_gate|altup\.\w+)$")


@dataclass(frozen=True)
class Parts:
    """The `finetune_*` switches. A layer gets LoRA when both its place and its role are on."""

    vision: bool
    language: bool
    audio: bool
    attention: bool
    mlp: bool


@dataclass(frozen=True)
class Targets:
    adapted: list[str]  # full names of the layers that get LoRA
    trained_whole: list[str]  # an embedding or head named among the targets


def choose_targets(structure: ModelStructure, parts: Parts, patterns: Sequence[str] | str | None) -> Targets:
    """`patterns` narrows the choice as PEFT's `target_modules` does: name endings, or one regular expression."""
    layers = dict(_linear_layers(structure, parts))
    whole: list[str] = []
    if patterns is None or patterns == "all-linear":
        named = [name for name in layers if not _LEFT_ALONE.search(name)]
    elif isinstance(patterns, str):
        named = [name for name in layers if re.fullmatch(patterns, name) or _ends_with(name, patterns)]
    else:
        tables = (structure.head, structure.base.get_input_embeddings())
        table_names = [name for name, module in structure.base.named_modules() if module in tables]
        whole = [name for name in table_names if any(_ends_with(name, ending) for ending in patterns)]
        named = [name for name in layers if any(_ends_with(name, ending) for ending in patterns)]
        unknown = [ending for ending in patterns if not any(_ends_with(name, ending) for name in (*named, *whole))]
        if named and unknown:
            warn_once(f"target_modules names {unknown}, but the model has no such linear layer. {_choices(layers)}")
        if whole:
            warn_once(f"{whole} cannot take LoRA in GRPO, so they are trained in full, as modules_to_save.")

    adapted = [name for name in named if layers[name]]
    if not adapted:
        raise ValueError(
            f"No layer is left to train with target_modules={patterns!r} and {parts}. "
            f"Switch a finetune_* argument on, or name other layers. {_choices(layers)}"
        )
    return Targets(adapted, whole)


def _linear_layers(structure: ModelStructure, parts: Parts) -> Iterator[tuple[str, bool]]:
    """Each linear layer but the head, and whether `parts` wants it. A projector counts as its tower's MLP."""
    media = {inner for module in structure.media_modules.values() for inner in module.modules()}
    # nn.MultiheadAttention reads out_proj's weight without calling it, so an adapter there would do nothing.
    excluded = {module.out_proj for module in structure.base.modules() if isinstance(module, nn.MultiheadAttention)}
    excluded.add(structure.head)
    for name, module in structure.base.named_modules():
        if isinstance(module, (nn.Linear, Conv1D)) and module not in excluded:
            place = (parts.audio if is_audio(name) else parts.vision) if module in media else parts.language
            yield name, place and (parts.attention if _ATTENTION.search(name) else parts.mlp)


def is_audio(name: str) -> bool:
    """Of a media module. The others are for images and video."""
    return "audio" in name or "speech" in name


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _choices(layers: dict[str, bool]) -> str:
    return f"Its linear layers are called {sorted({name.rpartition('.')[2] for name in layers})}."


def changes_nothing(model: Any, adapter: str | None = None) -> bool:
    """Whether a PeftModel's adapter is plain LoRA that is still at zero, so that the model without it is the same."""
    adapter = adapter or model.active_adapter
    config = model.peft_config[adapter]
    if getattr(config, "init_lora_weights", None) not in (True, "gaussian") or config.bias != "none":
        return False
    own = {name: weight for name, weight in model.named_parameters() if f".{adapter}." in f"{name}."}
    return all(".lora_A." in name or (".lora_B." in name and not weight.any()) for name, weight in own.items())
