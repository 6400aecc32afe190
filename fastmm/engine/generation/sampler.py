"""How the next token is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.kernels.logit_tiles import FLOOR
from fastmm.prompts.prompt import Prompt


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the end token, if it came
    logprobs: list[float] | None  # the policy's, as `Engine.score` should find them again
    entropies: list[float] | None = None
    frames: list[list[int]] | None = None  # for a model that has them. Each begins with its token.


def policy_scores(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """`(rows, 2)`: each token's log-prob and its distribution's entropy, before any penalty or filter."""
    logprobs = (logits.float() / temperature).log_softmax(1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=FLOOR)).sum(1, keepdim=True)
    return torch.cat([logprobs.gather(1, tokens[:, None]), entropy], 1)


class Sampler:
    """Draws one token for each row, in the order of operations that transformers uses. It waits for no device."""

    def __init__(self, sampling: SamplingParams, size: int, device: torch.device, prompts: Sequence[Prompt]) -> None:
        self._sampling = sampling
        vocabulary = torch.arange(size, device=device)
        self._never = torch.isin(vocabulary, vocabulary.new_tensor(sampling.suppress_tokens))
        self._is_end = torch.isin(vocabulary, vocabulary.new_tensor(sampling.eos_token_id))
        self._seen: Tensor | None = None  # (rows, vocabulary)
        if sampling.repetition_penalty != 1.0:
            self._seen = torch.stack([torch.isin(vocabulary, prompt.ids.to(device)) for prompt in prompts])
        self._choose, self.for_the_rest = _Choice(sampling), _Choice(sampling.for_the_rest or sampling)

    def draw(self, logits: Tensor, uniform: Tensor, drawn: Tensor) -> Tensor:
        """`(rows, vocabulary)` logits and `(rows,)` numbers from 0 to 1 give `(rows,)` tokens, after `drawn` others."""
        logits = logits.float().nan_to_num(0.0, 0.0, -torch.inf)  # the caller finds NaN in the log-probs
        if self._seen is not None:
            penalty = self._sampling.repetition_penalty
            logits = torch.where(self._seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        banned = self._never | (self._is_end & (drawn < self._sampling.min_new_tokens))
        tokens = self._choose(logits.masked_fill_(banned, -torch.inf), uniform)
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, None], True)
        return tokens

    def state(self) -> list[Tensor]:
        return [] if self._seen is None else [self._seen]

    def keep(self, rows: Sequence[int]) -> None:
        if self._seen is not None:
            self._seen = self._seen[rows]


class _Choice:
    def __init__(self, sampling: SamplingParams) -> None:
        self._sampling = sampling
        self._filters: list[Any] = []
        if sampling.top_k > 0:
            self._filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1.0:
            self._filters.append(TopPLogitsWarper(sampling.top_p))
        if sampling.min_p:
            self._filters.append(MinPLogitsWarper(sampling.min_p))

    def __call__(self, logits: Tensor, uniform: Tensor) -> Tensor:
        if not self._sampling.do_sample:
            return logits.argmax(1)
        logits = logits.float() / self._sampling.temperature
        for narrow in self._filters:
            logits = narrow(None, logits)
        # In fp32, a sum near 1 would have no room for the rare tokens' shares.
        cumulative = logits.softmax(1).cumsum(1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, (uniform * cumulative[:, -1])[:, None], right=True)
        return tokens[:, 0].clamp(max=logits.shape[1] - 1)
