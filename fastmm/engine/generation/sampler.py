"""The sampler, which turns logits and random numbers into tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.kernels.sampling import NEVER, SamplingMetadata, sample
from fastmm.models.structure import FrameModel


class Sampler:
    """Samples one frame for each row, and waits for no device. Except in a `FrameModel`, a frame is just a token."""

    def __init__(
        self,
        sampling: SamplingParams,
        vocab_size: int,
        device: torch.device,
        frames: FrameModel | None = None,
    ) -> None:
        self.codes = 1  # in a frame
        self._vocabulary = torch.arange(vocab_size, device=device)
        self._rules = _rules(sampling, self._allowed_from(sampling), sampling.repetition_penalty)
        self._frames = frames
        if frames is not None:
            self.codes = frames.codes_per_frame
            self._other_rules = _rules(sampling.other_codes or sampling)
            self._early_bias = frames.logit_bias(early=True).to(device)
            self._later_bias = frames.logit_bias(early=False).to(device)

    def seen(self, tokens: Tensor | Sequence[int], rows: int) -> Tensor | None:
        """Return `(rows, vocabulary)` marks on these tokens for the repetition penalty, or None if there is none."""
        if self._rules.penalty == 1.0:
            return None
        return self.is_among(tokens).repeat(rows, 1)

    def is_among(self, tokens: Tensor | Sequence[int]) -> Tensor:
        """Mark these tokens in the vocabulary."""
        return torch.isin(self._vocabulary, torch.as_tensor(tokens).to(self._vocabulary))

    def sample(
        self, logits: Tensor, hidden: Tensor, uniform: Tensor, lengths: Tensor, seen: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return `(rows, codes)` frames, and `(rows, 2)` log-probs and entropies. The new tokens are added to `seen`.

        `hidden` is what the head made `logits` from, `uniform` holds a random number for each code, and `lengths`
        counts each row's tokens so far.
        """
        logits = logits.to(lengths.device)
        if self._frames is not None:
            is_early = lengths[:, None] < self._frames.early_steps
            logits = logits + torch.where(is_early, self._early_bias, self._later_bias)
        tokens, scores = sample(logits, uniform[:, 0], self._rules, lengths, seen)
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        if self._frames is None:
            return tokens[:, None], scores

        def sample_code(code: int, code_logits: Tensor) -> Tensor:
            return sample(code_logits, uniform[:, code], self._other_rules, lengths, None)[0]

        return torch.cat([tokens[:, None], self._frames.other_codes(hidden, tokens, sample_code)], 1), scores

    def _allowed_from(self, sampling: SamplingParams) -> Tensor | None:
        if not sampling.suppress_tokens and not sampling.min_new_tokens:
            return None
        allowed_from = self.is_among(sampling.eos_token_id) * sampling.min_new_tokens
        return allowed_from.masked_fill_(self.is_among(sampling.suppress_tokens), NEVER)


def _rules(sampling: SamplingParams, allowed_from: Tensor | None = None, penalty: float = 1.0) -> SamplingMetadata:
    temperature = sampling.temperature if sampling.do_sample else 0.0
    filters = sampling.top_k, sampling.top_p, sampling.min_p or 0.0
    return SamplingMetadata(allowed_from, penalty, temperature, *filters, sampling.logprob_temperature)
