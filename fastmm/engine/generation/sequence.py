"""The host's view of generation: the sequences, their groups, and the check for where each one ends."""

import math
from collections import abc
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, StopStringCriteria

from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.types import Completion, FinishReason, KVState, Prefix
from fastmm.prompts.prompt import Continuation, Prompt


class Sequence:
    """One completion while it is sampled.

    It has its own random numbers, so its tokens depend neither on its slot nor on its neighbours, and are the same
    after a restart.
    """

    def __init__(self, turn: Continuation, seed: tuple[int, int], limit: float) -> None:
        self.turn = turn
        self.limit = limit  # on its new tokens
        self.finish_reason: FinishReason | None = None
        self._seed = seed

    def restart(self) -> None:
        """Begin with no tokens. The scheduler calls this each time that it queues the sequence."""
        self.rng = np.random.default_rng(self._seed)
        self.turn_prefix: KVState | None = None  # of its earlier turns, or when swapped out, until it gets a slot
        self.tokens: list[int] = []
        self.frames: list[list[int]] = []  # each holds just the token, except in a `FrameModel`
        self.logprobs: list[float] = []
        self.entropies: list[float] = []

    @property
    def length(self) -> int:
        """The number of its tokens in the KV cache, without the prompt. The latest token has yet to be fed."""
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

    def completion(self) -> Completion:
        """Return the result of a finished sequence."""
        frames = self.frames if len(self.frames[0]) > 1 else None
        return Completion(self.tokens, self.logprobs, self.entropies, frames, self.finish_reason)


@dataclass
class SequenceGroup:
    """The sequences of one prompt that wait for slots."""

    prompt: Prompt
    sequences: list[Sequence]
    prefix: Prefix | None = None  # once the prompt is prefilled


class StopChecker:
    """Finds end tokens and stop strings, on the host."""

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
        """Return whether each completion ends at its last token."""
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
    """Return transformers' matcher, cached since it reads the whole vocabulary. Added tokens change `vocab_size`."""
    return StopStringCriteria(tokenizer, list(strings))
