"""Choosing the layers that get LoRA."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from peft import PeftModel
from torch import nn
from transformers.pytorch_utils import Conv1D

from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once

_ATTENTION = re.compile(r"attn|attention|mixer")
# Routers, and Gemma 3n's mixing coefficients, which it reads without calling when it trains.
_NOT_BY_DEFAULT = re.compile(r"\.(gate|router|shared_expert_gate|altup\.\w+)$")


@dataclass(frozen=True)
class Parts:
    """The `finetune_*` switches. A layer gets LoRA when both its part of the model and its kind are switched on."""

    vision: bool
    language: bool
    audio: bool
    attention: bool
    mlp: bool

    def include(self, name: str, in_media_module: bool) -> bool:
        """Say whether the linear layer of this name is switched on. A projector counts as its encoder's MLP."""
        if not in_media_module:
            part = self.language
        elif is_audio(name):
            part = self.audio
        else:
            part = self.vision
        if _ATTENTION.search(name):
            return part and self.attention
        return part and self.mlp


@dataclass(frozen=True)
class Targets:
    """The full names of the modules to train, under the names that `peft.LoraConfig` gives them."""

    target_modules: list[str]
    modules_to_save: list[str]  # an embedding or head that the user named as a target


def choose_targets(structure: ModelStructure, parts: Parts, patterns: Sequence[str] | str | None) -> Targets:
    """Choose what to train. `patterns` narrows the choice as PEFT's `target_modules` does.

    It is a list of name endings, or one ending or regular expression.
    """
    layers = _linear_layers(structure, parts)
    modules_to_save = []
    if patterns is None or patterns == "all-linear":
        named = [name for name in layers if not _NOT_BY_DEFAULT.search(name)]
    elif isinstance(patterns, str):
        named = [name for name in layers if re.fullmatch(patterns, name) or _ending_in([name], [patterns])]
    else:
        named = _ending_in(layers, patterns)
        modules_to_save = _ending_in(_embedding_and_head_names(structure), patterns)
        unknown = [ending for ending in patterns if not _ending_in(named + modules_to_save, [ending])]
        if named and unknown:
            warn_once(f"target_modules names {unknown}, but the model has no such linear layer. {_choices(layers)}")
        if modules_to_save:
            warn_once(f"{modules_to_save} cannot take LoRA in GRPO, so they are trained in full, as modules_to_save.")

    target_modules = [name for name in named if layers[name]]
    if not target_modules:
        raise ValueError(
            f"No layer is left to train with target_modules={patterns!r} and {parts}. "
            f"Switch a finetune_* argument on, or name other layers. {_choices(layers)}"
        )
    return Targets(target_modules, modules_to_save)


def is_audio(name: str) -> bool:
    """Say whether the media module of this name is for sound. The others are for images and video."""
    return "audio" in name or "speech" in name


def changes_nothing(model: PeftModel, adapter: str | None = None) -> bool:
    """Say whether an adapter is plain LoRA that is still at zero, so that the model without it is the same."""
    adapter = adapter or model.active_adapter
    config = model.peft_config[adapter]
    if getattr(config, "init_lora_weights", None) not in (True, "gaussian") or config.bias != "none":
        return False
    for name, weight in model.named_parameters():
        if f".{adapter}." not in f"{name}." or ".lora_A." in name:
            continue
        if ".lora_B." not in name or weight.any():
            return False
    return True


def _linear_layers(structure: ModelStructure, parts: Parts) -> dict[str, bool]:
    """Map the name of each linear layer but the head to whether `parts` includes it."""
    media_modules: set[nn.Module] = set()
    for module in structure.media_modules.values():
        media_modules.update(module.modules())
    excluded = {structure.head}
    layers = {}
    for name, module in structure.base.named_modules():  # a module comes before its children
        if isinstance(module, nn.MultiheadAttention):
            excluded.add(module.out_proj)  # its weight is read without a call, so an adapter would do nothing
        if isinstance(module, (nn.Linear, Conv1D)) and module not in excluded:
            layers[name] = parts.include(name, module in media_modules)
    return layers


def _embedding_and_head_names(structure: ModelStructure) -> list[str]:
    modules = (structure.head, structure.base.get_input_embeddings())
    return [name for name, module in structure.base.named_modules() if module in modules]


def _ending_in(names: Iterable[str], endings: Iterable[str]) -> list[str]:
    """Keep the names whose last dotted parts are one of `endings`."""
    suffixes = tuple(f".{ending}" for ending in endings)
    return [name for name in names if f".{name}".endswith(suffixes)]


def _choices(names: Iterable[str]) -> str:
    last_parts = {name.rpartition(".")[2] for name in names}
    return f"Its linear layers are called {sorted(last_parts)}."
