"""The settings that decide how completions are sampled, and the one place that fits them to a model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from fastmm.models.structure import FrameModel, ModelStructure, context_length
from fastmm.prompts.prompt import Continuation

# These settings of `generate` have no bearing on what is sampled.
_IGNORED = ("bos_token_id", "use_cache", "disable_compile", "max_batch_tokens", "num_blocks", "block_size")
_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class SamplingParams:
    """Sampling parameters, named as in transformers' `GenerationConfig`. A checkpoint's own defaults do not apply."""

    max_new_tokens: int | None
    eos_token_id: tuple[int, ...]
    pad_token_id: int
    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    suppress_tokens: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    logprob_temperature: float = 1.0  # divides the logits of the reported log-probs, and has no effect on the tokens
    other_codes: "SamplingParams | None" = None  # for each frame's codes after the first, in a `FrameModel`
    other: Mapping[str, Any] = field(default_factory=dict)  # what only transformers' `generate` implements

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], stop: Sequence[int], never: Sequence[int]) -> "SamplingParams":
        """Build from `generate`'s settings. `stop` adds to their end tokens, and `never` to their suppressed ones."""
        own: dict[str, Any] = {"max_new_tokens": None}
        other = {}
        for name, value in settings.items():
            if value is None or name in _IGNORED:
                continue
            if name in cls.__dataclass_fields__:
                own[name] = value
            else:
                other[name] = value
        own["eos_token_id"] = _union(own.get("eos_token_id", ()), stop)
        own["suppress_tokens"] = _union(own.get("suppress_tokens", ()), never)
        strings = own.get("stop_strings", ())
        own["stop_strings"] = (strings,) if isinstance(strings, str) else tuple(strings)
        sampling = cls(**own, other=other)
        if sampling.do_sample and sampling.temperature <= 0:
            raise ValueError(f"temperature={sampling.temperature} cannot be sampled from. Use a value above 0.")
        return sampling

    def for_generate(self) -> dict[str, Any]:
        """Return the settings as the arguments of a `GenerationConfig`."""
        left_out = {"other", "other_codes", "logprob_temperature"}
        if not self.do_sample:
            left_out.update(_ONLY_FOR_SAMPLING)
        settings = dict(self.other)
        for name, value in vars(self).items():
            if name not in left_out and value != ():
                settings[name] = list(value) if isinstance(value, tuple) else value
        return settings


def sampling_params(model: nn.Module, settings: Mapping[str, Any], eos_token_ids: Sequence[int] = ()) -> SamplingParams:
    """Fit `generate`'s settings to a model: add the tokens that end a row, and those that it must never sample."""
    structure = ModelStructure(model)
    if structure.frames:
        return _for_speech(structure.frames, settings)
    return SamplingParams.from_settings(settings, stop=eos_token_ids, never=structure.never_sampled)


def token_limit(structure: ModelStructure, sampling: SamplingParams, turn: Continuation) -> float:
    """Return a row's limit on new tokens: the lowest of the call's, its own, and what is left of the context."""
    room = max(1, (context_length(structure.base.config) or math.inf) - len(turn))
    return min(room, sampling.max_new_tokens or math.inf, turn.max_new_tokens or math.inf)


def end_tokens(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """List every token that ends a completion: the tokenizer's, and those in the checkpoint's generation config."""
    structure = ModelStructure(model)
    if structure.frames:
        return [structure.frames.end_code]
    from_config = structure.base.generation_config.eos_token_id
    if not isinstance(from_config, (list, tuple)):
        from_config = [from_config]
    tokens = dict.fromkeys([tokenizer.eos_token_id, *from_config])
    return [token for token in tokens if token is not None]


def _union(tokens: int | Sequence[int], more: Sequence[int]) -> tuple[int, ...]:
    if isinstance(tokens, int):
        tokens = [tokens]
    return tuple(sorted({*tokens, *more}))


def _for_speech(model: FrameModel, settings: Mapping[str, Any]) -> SamplingParams:
    params, other_codes = (SamplingParams.from_settings(own, (), ()) for own in model.split_settings(settings))
    if params.stop_strings:
        raise ValueError("Speech is sampled as codes and not as text, so stop_strings cannot be used.")
    if params.other:
        raise ValueError(f"Speech is sampled without transformers' generate, so {sorted(params.other)} cannot be used.")
    return replace(params, other_codes=other_codes)
