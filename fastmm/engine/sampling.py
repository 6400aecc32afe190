"""How the next token is chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fastmm.prompts.prompt import Prompt

_IMMATERIAL = ("bos_token_id", "use_cache", "disable_compile", "max_batch_tokens", "num_blocks", "block_size")


@dataclass(frozen=True)
class Sampling:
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
    other: Mapping[str, Any] = field(default_factory=dict)  # what only transformers' `generate` implements

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], stop: Sequence[int], never: Sequence[int]) -> "Sampling":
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
        unused = ("other",) if self.do_sample else ("other", "temperature", "top_k", "top_p", "min_p")
        own = {name: value for name, value in vars(self).items() if name not in unused and value != ()}
        return {
            **self.other,
            **{name: list(value) if isinstance(value, tuple) else value for name, value in own.items()},
        }

    def until_stop(self, tokens: list[int]) -> list[int]:
        """`tokens` up to the first end token, which is included."""
        end = next((at for at, token in enumerate(tokens) if token in self.eos_token_id), len(tokens))
        return tokens[: end + 1]


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the end token, if it came
    logprobs: list[float] | None  # the policy's, as `Engine.score` should find them again


def policy_logprobs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """`(rows,)`, before any penalty or filter."""
    logits = logits.float() / temperature
    return logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(1)


class Sampler:
    """Draws one token for each row at each step, in the order of operations that transformers uses."""

    def __init__(self, sampling: Sampling, prompts: Sequence[Prompt], logits: Tensor) -> None:
        self._sampling = sampling
        vocabulary = torch.arange(logits.shape[1], device=logits.device)
        self._never = torch.isin(vocabulary, vocabulary.new_tensor(sampling.suppress_tokens))
        self.is_end = torch.isin(vocabulary, vocabulary.new_tensor(sampling.eos_token_id))
        self._seen: Tensor | None = None  # (rows, vocabulary)
        if sampling.repetition_penalty != 1.0:
            self._seen = torch.stack([torch.isin(vocabulary, prompt.ids.to(logits.device)) for prompt in prompts])
        self._filters = LogitsProcessorList()
        if sampling.top_k > 0:
            self._filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1.0:
            self._filters.append(TopPLogitsWarper(sampling.top_p))
        if sampling.min_p:
            self._filters.append(MinPLogitsWarper(sampling.min_p))

    def draw(self, logits: Tensor, step: int) -> Tensor:
        """`(rows, vocabulary)` to `(rows,)`."""
        sampling = self._sampling
        logits = logits.float().nan_to_num(0.0, 0.0, -torch.inf)  # the caller finds NaN; a GPU would abort on it here
        if self._seen is not None:
            penalty = sampling.repetition_penalty
            logits = torch.where(self._seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        banned = self._never | self.is_end if step < sampling.min_new_tokens else self._never
        logits = logits.masked_fill(banned, -torch.inf)
        if sampling.do_sample:
            logits /= sampling.temperature
            for narrow in self._filters:
                logits = narrow(None, logits)
            tokens = torch.multinomial(logits.softmax(1), 1)[:, 0]
        else:
            tokens = logits.argmax(1)
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, None], True)
        return tokens

    def keep(self, rows: Tensor) -> None:
        if self._seen is not None:
            self._seen = self._seen[rows]
