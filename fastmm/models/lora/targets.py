"""Choosing the layers that get LoRA."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch import nn
from transformers.pytorch_utils import Conv1D

from fastmm.models.layers.experts import fused_experts
from fastmm.models.structure import ModelStructure
from fastmm.utils.logging import warn_once

Patterns: TypeAlias = Sequence[str] | str  # name suffixes, or one suffix or regular expression

_ATTENTION = re.compile(r"attn|attention|mixer")
# Routers, and Gemma 3n's mixing coefficients, whose weights it reads directly in training.
_NOT_BY_DEFAULT = re.compile(r"\.(gate|router|router\.proj|shared_expert_gate|altup\.\w+)$")
# What the parts of a fused weight are called where each expert has layers of its own.
_UNFUSED_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


@dataclass(frozen=True)
class Layer:
    """A module that can take LoRA, or one fused weight of a mixture's experts."""

    name: str
    kind: Literal["linear", "experts", "other"]  # the others are convolutions and embeddings
    part: Literal["language", "vision", "audio"]
    aliases: tuple[str, ...] = ()

    def matches(self, patterns: Patterns) -> bool:
        """Whether one of its names is among `patterns`."""
        return any(_matches(name, patterns) for name in (self.name, *self.aliases))

    def number(self, stacks: Sequence[str] = ()) -> int | None:
        """Return the number of the block that holds it. With `stacks`, only a list of blocks so named counts."""
        stack = "|".join(stacks) or r"\w+"
        found = re.search(rf"(?:^|\.)(?:{stack})\.(\d+)\.", self.name)
        return int(found[1]) if found else None


@dataclass(frozen=True)
class Parts:
    """The `finetune_*` switches. A layer gets LoRA when both its part of the model and its kind are switched on."""

    vision: bool
    language: bool
    audio: bool
    attention: bool
    mlp: bool

    def include(self, layer: Layer) -> bool:
        """Whether a layer is switched on. A projector counts as its encoder's MLP."""
        if not getattr(self, layer.part):
            return False
        if layer.kind == "other":
            return True
        if _ATTENTION.search(layer.name):
            return self.attention
        return self.mlp


@dataclass(frozen=True)
class Limits:
    """The arguments that exclude layers. PEFT would not apply them to full names, or to experts."""

    exclude_modules: Patterns | None = None
    layers_to_transform: Sequence[int] | int | None = None
    layers_pattern: Sequence[str] | str | None = None
    last_n_layers: int | None = None  # of the decoder

    def allow(self, layer: Layer, depth: int) -> bool:
        """Whether a layer is not excluded, in a model whose decoder has `depth` blocks."""
        if layer.matches(self.exclude_modules or ()):
            return False
        if self.last_n_layers is not None and layer.part == "language":
            number = layer.number()
            if number is None or number < depth - self.last_n_layers:
                return False
        numbers = self.layers_to_transform
        if isinstance(numbers, int):
            numbers = [numbers]
        return not numbers or layer.number(as_list(self.layers_pattern)) in numbers


@dataclass(frozen=True)
class Targets:
    """The full names of what is to train."""

    modules: list[str]
    experts: list[str]  # parameters
    modules_to_save: list[str]  # an embedding or head that the user named as a target


def choose_targets(structure: ModelStructure, parts: Parts, patterns: Patterns | None, limits: Limits) -> Targets:
    """Choose what to train. `patterns` narrows the choice as PEFT's `target_modules` does."""
    layers = _adaptable_layers(structure)
    modules_to_save = []
    if patterns is None or patterns == "all-linear":
        named = [layer for layer in layers if layer.kind != "other" and not _NOT_BY_DEFAULT.search(layer.name)]
    elif isinstance(patterns, str) and _matches_whole_blocks(structure, patterns):
        named = [layer for layer in layers if layer.kind != "other" and layer.matches(patterns)]
    else:
        named = [layer for layer in layers if layer.matches(patterns)]
        tables = (structure.head, structure.base.get_input_embeddings())
        table_names = [name for name, module in structure.base.named_modules() if module in tables]
        modules_to_save = [name for name in table_names if _matches(name, patterns)]
    if modules_to_save:
        warn_once(f"target_modules names {modules_to_save}, which are trained in full, as modules_to_save.")

    depth = structure.decoder.config.get_text_config().num_hidden_layers
    chosen = [layer for layer in named if parts.include(layer) and limits.allow(layer, depth)]
    if chosen and patterns is not None and not isinstance(patterns, str):
        _warn_of_unused_names(patterns, layers, chosen, modules_to_save)
        _warn_of_unreached_parts(parts, layers, named)
    if parts.audio and not any(layer.part == "audio" for layer in layers):
        warn_once("finetune_audio_layers=True has no effect: the model has no audio encoder.")
    modules = [layer.name for layer in chosen if layer.kind != "experts"]
    experts = [layer.name for layer in chosen if layer.kind == "experts"]
    return Targets(modules, experts, modules_to_save)


def layer_names(structure: ModelStructure) -> list[str]:
    """List the name suffixes that `target_modules` can hold for this model."""
    return _suffixes(_adaptable_layers(structure))


def as_list(names: Sequence[str] | str | None) -> list[str]:
    """Return an argument that is one name, several or none as a list."""
    if isinstance(names, str):
        return [names]
    return list(names or ())


def is_audio(name: str) -> bool:
    """Whether the media module of this name is for sound. The others are for images and video."""
    return "audio" in name or "speech" in name


def _adaptable_layers(structure: ModelStructure) -> list[Layer]:
    """List what can take LoRA, but for the token embeddings and the head."""
    media_prefixes = tuple(f"{name}." for name in structure.media_modules)

    def part(name: str) -> Literal["language", "vision", "audio"]:
        if not f"{name}.".startswith(media_prefixes):
            return "language"
        return "audio" if is_audio(name) else "vision"

    excluded = {structure.head, structure.base.get_input_embeddings()}
    layers = []
    for name, module in structure.base.named_modules():  # a module comes before its children
        if isinstance(module, nn.MultiheadAttention):
            excluded.add(module.out_proj)  # its weight is read without a call, so an adapter would do nothing
        if module in excluded:
            continue
        if isinstance(module, (nn.Linear, Conv1D)):
            # In Gemma 4's encoders, `q_proj` and the others are thin wrappers around a layer called `linear`.
            layers.append(Layer(name, "linear", part(name), (name.removesuffix(".linear"),)))
        elif isinstance(module, (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)) and getattr(module, "groups", 1) == 1:
            layers.append(Layer(name, "other", part(name)))
    for name in fused_experts(structure.base):
        owner, _, own_name = name.rpartition(".")
        aliases = [f"{owner}.{alias}" for alias in _UNFUSED_NAMES.get(own_name, ())]
        layers.append(Layer(name, "experts", part(name), (*aliases, owner)))
    return layers


def _matches(name: str, patterns: Patterns) -> bool:
    if isinstance(patterns, str) and re.fullmatch(patterns, name):
        return True
    return f".{name}".endswith(tuple(f".{suffix}" for suffix in as_list(patterns)))


def _matches_whole_blocks(structure: ModelStructure, pattern: str) -> bool:
    """Whether a pattern such as `.*language_model.*` matches whole blocks. It then means their linear layers."""
    blocks = (name for name, module in structure.base.named_modules() if len(module._modules) > 1)
    return any(re.fullmatch(pattern, name) for name in blocks)


def _warn_of_unused_names(
    suffixes: Sequence[str], layers: Sequence[Layer], chosen: Sequence[Layer], modules_to_save: Sequence[str]
) -> None:
    used = [*(name for layer in chosen for name in (layer.name, *layer.aliases)), *modules_to_save]
    unused = [suffix for suffix in suffixes if not any(_matches(name, [suffix]) for name in used)]
    switched_off = [suffix for suffix in unused if any(layer.matches([suffix]) for layer in layers)]
    unknown = [suffix for suffix in unused if suffix not in switched_off]
    if unknown:
        warn_once(f"target_modules names {unknown}, but no such layer can take LoRA. These can: {_suffixes(layers)}.")
    if switched_off:
        warn_once(f"target_modules names {switched_off}, but finetune_* or another argument leaves those layers out.")


def _warn_of_unreached_parts(parts: Parts, layers: Sequence[Layer], named: Sequence[Layer]) -> None:
    for part in ("vision", "audio"):
        own = [layer for layer in layers if layer.part == part and layer.kind == "linear"]
        if own and getattr(parts, part) and not any(layer.part == part for layer in named):
            warn_once(
                f"The {part} encoder stays frozen, because target_modules names none of its layers, {_suffixes(own)}. "
                f"Add some of those, or pass finetune_{part}_layers=False."
            )


def _suffixes(layers: Iterable[Layer]) -> list[str]:
    return sorted({layer.name.removesuffix(".linear").rpartition(".")[2] for layer in layers})
