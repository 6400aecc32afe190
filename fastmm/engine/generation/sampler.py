"""The sampler, which turns logits and random numbers into tokens without waiting for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.model_runner import ModelRunner
from fastmm.kernels.sampling import NEVER, SamplingMetadata, sample
from fastmm.models.structure import FrameModel


class Sampler:
    """Samples one frame for each row. A frame is a step's codes, and for text it is just the token."""

    codes = 1  # in a frame

    def __init__(self, sampling: SamplingParams, vocab_size: int, device: torch.device) -> None:
        self._vocabulary = torch.arange(vocab_size, device=device)
        self._metadata = _metadata(sampling, self._allowed_from(sampling))

    def seen(self, tokens: Tensor | Sequence[int], rows: int) -> Tensor | None:
        """Return a `(rows, vocabulary)` mask of these tokens for the repetition penalty, or None if there is none."""
        if self._metadata.penalty == 1.0:
            return None
        return self.token_mask(tokens).repeat(rows, 1)

    def token_mask(self, tokens: Tensor | Sequence[int]) -> Tensor:
        """Return a `(vocabulary,)` mask of these tokens."""
        return torch.isin(self._vocabulary, torch.as_tensor(tokens).to(self._vocabulary))

    def sample(
        self, logits: Tensor, hidden: Tensor, uniform: Tensor, lengths: Tensor, seen: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return `(rows, codes)` frames, and `(rows, 2)` log-probs and entropies. The new tokens are added to `seen`.

        `hidden` is the head's input, `uniform` holds a random number for each code, and `lengths` counts each row's
        tokens so far.
        """
        tokens, scores = sample(logits.to(lengths.device), uniform[:, 0], self._metadata, lengths, seen)
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        return tokens[:, None], scores

    def _allowed_from(self, sampling: SamplingParams) -> Tensor | None:
        if not sampling.suppress_tokens and not sampling.min_new_tokens:
            return None
        allowed_from = self.token_mask(sampling.eos_token_id) * sampling.min_new_tokens
        return allowed_from.masked_fill_(self.token_mask(sampling.suppress_tokens), NEVER)


class FrameSampler(Sampler):
    """Samples each frame's first code under the model's logit bias, and has the model fill in the other codes."""

    def __init__(self, sampling: SamplingParams, vocab_size: int, device: torch.device, model: FrameModel) -> None:
        super().__init__(sampling, vocab_size, device)
        self.codes = model.codes_per_frame
        self._model = model
        self._for_other_codes = _metadata(sampling.other_codes or sampling)
        self._early_bias, self._later_bias = (model.logit_bias(early).to(device) for early in (True, False))

    def sample(
        self, logits: Tensor, hidden: Tensor, uniform: Tensor, lengths: Tensor, seen: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        def sample_code(code: int, code_logits: Tensor) -> Tensor:
            return sample(code_logits.to(lengths.device), uniform[:, code], self._for_other_codes, lengths, None)[0]

        bias = torch.where(lengths[:, None] < self._model.early_steps, self._early_bias, self._later_bias)
        first, scores = super().sample(logits.to(bias.device) + bias, hidden, uniform, lengths, seen)
        return self._model.complete_frames(hidden.to(first.device), first[:, 0], sample_code), scores


def make_sampler(runner: ModelRunner, sampling: SamplingParams, vocab_size: int) -> Sampler:
    """Return the sampler for a model."""
    if runner.structure.frames:
        return FrameSampler(sampling, vocab_size, runner.device, runner.structure.frames)
    return Sampler(sampling, vocab_size, runner.device)


def _metadata(sampling: SamplingParams, allowed_from: Tensor | None = None) -> SamplingMetadata:
    temperature = sampling.temperature if sampling.do_sample else 0.0
    filters = sampling.top_k, sampling.top_p, sampling.min_p or 0.0
    penalty = sampling.repetition_penalty
    return SamplingMetadata(allowed_from, penalty, temperature, *filters, sampling.logprob_temperature)
