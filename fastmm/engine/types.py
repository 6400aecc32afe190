"""The values that scoring takes, hands from the decoder to the head, and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastmm.prompts.prompt import Prompt


@dataclass(frozen=True)
class ScoringBatch:
    """Completions to score, each with its prompt."""

    prompts: Sequence[Prompt]  # one for each row
    tokens: Tensor  # (rows, columns), padded on the right
    lengths: Sequence[int]  # 0 for a row that is masked out, which is then not computed
    candidates: Tensor | None = None  # (rows, columns, k): normalise over these ids alone, as vLLM did
    frames: Tensor | None = None  # (rows, columns, codes): what a `FrameModel` is fed in place of `tokens`
    # By row: a completion in which a tool returned images, as a prompt that holds those.
    segments: Mapping[int, Prompt] = field(default_factory=dict)

    def __getitem__(self, span: slice) -> "ScoringBatch":
        candidates = _rows_of(self.candidates, span)
        frames = _rows_of(self.frames, span)
        rows = range(len(self.prompts))[span]
        segments = {rows.index(row): segment for row, segment in self.segments.items() if row in rows}
        return ScoringBatch(self.prompts[span], self.tokens[span], self.lengths[span], candidates, frames, segments)

    @property
    def decoder_inputs(self) -> Tensor:
        """What the model is fed for each completion: its frames if it has them, and otherwise its tokens."""
        if self.frames is None:
            return self.tokens
        return self.frames


@dataclass(frozen=True)
class BatchStates:
    """What the model computed for a `ScoringBatch`, in pieces that follow the order of the rows."""

    # (tokens, width) pieces: the hidden state that predicts each completion token. Where the head's logits cannot be
    # reproduced, these are the model's own logits.
    predicting: list[Tensor]
    routers: list[tuple[Tensor, ...]]  # each piece has a (tokens, experts) tensor for each mixture-of-experts layer

    def router_logits(self, device: torch.device) -> tuple[Tensor, ...]:
        """Join the pieces into one `(tokens, experts)` tensor for each layer."""
        layers = []
        for pieces in zip(*self.routers, strict=True):
            layers.append(torch.cat([piece.to(device) for piece in pieces]))
        return tuple(layers)


@dataclass(frozen=True)
class Scores:
    """The result of scoring a `ScoringBatch`."""

    logprobs: Tensor  # (rows, columns), 0 on padding
    entropy: Tensor  # the same shape
    routers: tuple[Tensor, ...]  # (tokens, experts) for each mixture-of-experts layer: all rows' prompts and tokens


def _rows_of(tensor: Tensor | None, span: slice) -> Tensor | None:
    if tensor is None:
        return None
    return tensor[span]
