"""One completion while it is being sampled, as the host knows it."""

import math
from collections import abc
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, StopStringCriteria

from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.types import FinishReason, Prefix
from fastmm.prompts.prompt import Continuation, Prompt


@dataclass(eq=False)
class Sequence:
    """A row has random numbers of its own, so its tokens depend neither on its slot nor on its neighbours."""

    turn: Continuation
    rng: np.random.Generator
    limit: float  # on its new tokens
    own_prefix: Prefix | None = None  # of the tokens that it has after its prompt, until it gets a slot
    tokens: list[int] = field(default_factory=list)
    frames: list[list[int]] = field(default_factory=list)  # each holds just the token, except in a `FrameModel`
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def length(self) -> int:
        """The tokens after its prompt that the model has read. The latest has yet to be fed."""
        return len(self.turn.tokens) + len(self.tokens) - 1

    @property
    def is_broken(self) -> bool:
        """Whether the logits behind the latest token held NaN or infinity."""
        return not math.isfinite(self.logprobs[-1])

    def append(self, frame: list[int], logprob: float, entropy: float) -> None:
        """Add a token."""
        self.tokens.append(frame[0])
        self.frames.append(frame)
        self.logprobs.append(logprob)
        self.entropies.append(entropy)


class StopChecker:
    """Checks each row's latest token, on the host."""

    def __init__(self, sampling: SamplingParams, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._end_tokens = frozenset(sampling.eos_token_id)
        self._strings: StopStringCriteria | None = None
        if sampling.stop_strings:
            if tokenizer is None:
                raise ValueError("stop_strings are found in the decoded text, so sampling needs the tokenizer.")
            self._strings = _stop_string_criteria(tokenizer, len(tokenizer), sampling.stop_strings)

    def have_stopped(
        self, prompts: abc.Sequence[Prompt | Continuation], completions: abc.Sequence[abc.Sequence[int]]
    ) -> list[bool]:
        """Say of each completion whether its last token ends it."""
        stopped = [tokens[-1] in self._end_tokens for tokens in completions]
        if self._strings is None or not completions:
            return stopped

        window = self._strings.maximum_token_len  # a stop string may begin in the prompt
        tails = []
        for prompt, tokens in zip(prompts, completions, strict=True):
            tails.append([*prompt.ids[-window:].tolist(), *tokens[-window:]][-window:])
        if len(set(map(len, tails))) > 1:  # some rows are shorter than the window
            return [self.have_stopped([prompt], [row])[0] for prompt, row in zip(prompts, completions, strict=True)]
        at_string = self._strings(torch.tensor(tails), None).tolist()
        return [at_token or found for at_token, found in zip(stopped, at_string, strict=True)]


@lru_cache(maxsize=1)
def _stop_string_criteria(
    tokenizer: PreTrainedTokenizerBase, vocab_size: int, strings: tuple[str, ...]
) -> StopStringCriteria:
    """Building it reads the whole vocabulary. `vocab_size` is here so that added tokens make it read again."""
    return StopStringCriteria(tokenizer, list(strings))
