"""One completion while it is being sampled, as the host knows it."""

import math
from dataclasses import dataclass, field

import numpy as np

from fastmm.engine.generation.sampler import FinishReason
from fastmm.engine.prefill.prefill import Prefix
from fastmm.prompts.continuation import Continuation


@dataclass(eq=False)
class Row:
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
