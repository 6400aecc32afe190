"""The sampler, which turns logits and random numbers into tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import LogitsProcessor, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.kernels.logit_tiles import FLOOR
from fastmm.prompts.prompt import Prompt


@dataclass(frozen=True)
class Completion:
    """What was sampled for one row."""

    tokens: list[int]  # with the end token, if it came
    logprobs: list[float] | None  # the policy's, as `Engine.score` should find them again
    entropies: list[float] | None = None
    frames: list[list[int]] | None = None  # from a `FrameModel`. Each begins with its token.


def policy_scores(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Return `(rows, 2)`: each token's log-prob and its distribution's entropy, before any penalty or filter."""
    logprobs = (logits.float() / temperature).log_softmax(1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=FLOOR)).sum(1, keepdim=True)
    return torch.cat([logprobs.gather(1, tokens[:, None]), entropy], 1)


class Sampler:
    """Samples one token for each row, in the order of operations that transformers uses. It waits for no device."""

    def __init__(
        self, sampling: SamplingParams, vocab_size: int, device: torch.device, prompts: Sequence[Prompt]
    ) -> None:
        self._sampling = sampling
        vocabulary = torch.arange(vocab_size, device=device)
        self._is_suppressed = torch.isin(vocabulary, vocabulary.new_tensor(sampling.suppress_tokens))
        self._is_end = torch.isin(vocabulary, vocabulary.new_tensor(sampling.eos_token_id))
        self._seen: Tensor | None = None  # (rows, vocabulary), for the repetition penalty
        if sampling.repetition_penalty != 1.0:
            self._seen = torch.stack([torch.isin(vocabulary, prompt.ids.to(device)) for prompt in prompts])
        self._choose = _TokenChooser(sampling)
        self.sample_other_code = _TokenChooser(sampling.other_codes or sampling)  # a frame's codes after the first

    def sample(self, logits: Tensor, uniform: Tensor, step_index: Tensor) -> Tensor:
        """Return `(rows,)` tokens, from `(rows, vocabulary)` logits and `(rows,)` random numbers between 0 and 1."""
        logits = logits.float().nan_to_num(0.0, 0.0, -torch.inf)  # the caller finds NaN in the log-probs
        if self._seen is not None:
            penalty = self._sampling.repetition_penalty
            penalized = torch.where(logits < 0, logits * penalty, logits / penalty)
            logits = torch.where(self._seen, penalized, logits)
        banned = self._is_suppressed | (self._is_end & (step_index < self._sampling.min_new_tokens))
        tokens = self._choose(logits.masked_fill_(banned, -torch.inf), uniform)
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, None], True)
        return tokens

    def state(self) -> list[Tensor]:
        """List the tensors that `sample` changes."""
        if self._seen is None:
            return []
        return [self._seen]

    def keep(self, rows: Sequence[int]) -> None:
        """Drop every other row from the batch."""
        if self._seen is not None:
            self._seen = self._seen[rows]


class _TokenChooser:
    """Applies the temperature and the filters, and then inverts the cumulative distribution."""

    def __init__(self, sampling: SamplingParams) -> None:
        self._sampling = sampling
        self._filters: list[LogitsProcessor] = []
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
        for logits_filter in self._filters:
            logits = logits_filter(None, logits)
        # In fp32, a sum near 1 would round the rare tokens' shares away.
        cumulative = logits.softmax(1).cumsum(1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, (uniform * cumulative[:, -1])[:, None], right=True)
        return tokens[:, 0].clamp(max=logits.shape[1] - 1)
