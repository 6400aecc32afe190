"""The settings that decide how completions are sampled, and the one place that fits them to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastmm.models.structure import ModelStructure

SPEECH_DEFAULTS = {"do_sample": True, "temperature": 0.9, "top_k": 50, "top_p": 1.0}  # as Qwen3-TTS is published
_IMMATERIAL = ("bos_token_id", "use_cache", "disable_compile", "max_batch_tokens", "num_blocks", "block_size")


@dataclass(frozen=True)
class SamplingParams:
    """The settings, named as in transformers' `GenerationConfig`. A checkpoint's own never enter."""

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
    for_the_rest: "SamplingParams | None" = None  # of each frame, in a model that has frames
    other: Mapping[str, Any] = field(default_factory=dict)  # what only transformers' `generate` implements

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], stop: Sequence[int], never: Sequence[int]) -> "SamplingParams":
        """`stop` and `never` add to the end tokens and the suppressed tokens that `settings` may name."""
        given = {name: value for name, value in settings.items() if value is not None and name not in _IMMATERIAL}
        own = {name: given.pop(name) for name in list(given) if name in cls.__dataclass_fields__}
        for name, added in (("eos_token_id", stop), ("suppress_tokens", never)):
            named = own.get(name, ())
            own[name] = tuple(sorted({*([named] if isinstance(named, int) else named), *added}))
        sampling = cls(own.pop("max_new_tokens", None), **own, other=given)
        if sampling.do_sample and sampling.temperature <= 0:
            raise ValueError(f"temperature={sampling.temperature} cannot be sampled from. Use a value above 0.")
        return sampling

    def for_generate(self) -> dict[str, Any]:
        unused = ("other", "for_the_rest", *(() if self.do_sample else ("temperature", "top_k", "top_p", "min_p")))
        own = {name: value for name, value in vars(self).items() if name not in unused and value != ()}
        return {
            **self.other,
            **{name: list(value) if isinstance(value, tuple) else value for name, value in own.items()},
        }

    def until_stop(self, tokens: list[int]) -> list[int]:
        """`tokens` up to the first end token, which is included."""
        end = next((at for at, token in enumerate(tokens) if token in self.eos_token_id), len(tokens))
        return tokens[: end + 1]


def sampling_params(model: nn.Module, settings: Mapping[str, Any], eos_token_ids: Sequence[int] = ()) -> SamplingParams:
    """`settings`, named as in transformers' `generate`, with the tokens that end a row and those never sampled."""
    structure = ModelStructure(model)
    if structure.frames:
        return _for_speech(structure.base, settings)
    return SamplingParams.from_settings(settings, stop=eos_token_ids, never=structure.never_sampled)


def end_tokens(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Every token that ends a completion: the tokenizer's, and those in the checkpoint's generation config."""
    structure = ModelStructure(model)
    if structure.frames:
        return [structure.base.end_code]
    configured = structure.base.generation_config.eos_token_id
    if not isinstance(configured, (list, tuple)):
        configured = [configured]
    tokens = dict.fromkeys([tokenizer.eos_token_id, *configured])
    return [token for token in tokens if token is not None]


def configured(model: PreTrainedModel, name: str, default: object) -> Any:
    """A value from the checkpoint's generation config."""
    value = getattr(model.generation_config, name, None)
    return default if value is None else value


def _for_speech(model: PreTrainedModel, settings: Mapping[str, Any]) -> SamplingParams:
    """`settings` alone decide how code 0 is drawn.

    The other codes are no part of the policy. They are drawn as the checkpoint asks, or as `subtalker_*` settings do.
    """
    settings = {"pad_token_id": model.end_code, **settings, "eos_token_id": model.end_code}
    for_predictor: dict[str, Any] = {"pad_token_id": 0}
    for name, default in SPEECH_DEFAULTS.items():
        key = f"subtalker_{name.replace('do_', 'do')}"
        for_predictor[name] = settings.pop(key, configured(model, key, default))
    params = SamplingParams.from_settings(settings, (), ())
    if params.other:
        raise ValueError(f"Speech is sampled without transformers' generate, so {sorted(params.other)} cannot be used.")
    return replace(params, for_the_rest=SamplingParams.from_settings(for_predictor, (), ()))
