"""The engine's core types: what prefill, generation and scoring take and return."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor, nn

from fastmm.prompts.prompt import Prompt
from fastmm.utils.offload import to_device, to_host

# An attention layer's "keys" and "values", each (1, heads, tokens, width), or a recurrent layer's states.
LayerRecord = dict[str, Tensor]
# What scoring can find besides log-probs and entropies: whether a token is the likeliest, the mean of the logits, and
# the log of the sum of the squared probabilities. None has a gradient.
Statistic = Literal["is_top1", "mean_logits", "log_sum_sq_probs"]
FinishReason = Literal["stop", "length"]  # an end token or a stop string came, or else a limit was reached

# What a model of an unknown design may raise when it is run in a way that it does not expect.
MODEL_ERRORS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class NotShareable(Exception):
    """The model does something that the shared path does not reproduce. The message says what."""


@dataclass(frozen=True)
class KVState:
    """The keys, values and recurrent states of a run of tokens. A sliding-window layer may hold only its last keys."""

    layers: dict[nn.Module, LayerRecord]
    position: Tensor  # the last token's: (1, 1), or (axes, 1, 1) for M-RoPE
    length: int
    is_offloaded: bool = field(default=False, kw_only=True)  # its keys and values are on the host

    def keys_and_values(self, layer: nn.Module, device: torch.device) -> LayerRecord:
        """Return an attention layer's record on that layer's device."""
        record = self.layers[layer]
        if self.is_offloaded:
            return {name: to_device(tensor, device) for name, tensor in record.items()}
        return {name: _with_own_gradient(tensor) for name, tensor in record.items()}

    def recurrent_states(self, layer: nn.Module, rows: int = 1) -> LayerRecord:
        """Return a copy of a recurrent layer's states for each of `rows`, as one batch."""
        return {name: state.repeat_interleave(rows, 0) for name, state in self.layers[layer].items()}


@dataclass(frozen=True)
class Prefix(KVState):
    """The result of a prefill, which every completion of the prompt continues from."""

    states: Tensor  # (tokens, width): the head's input, for the last token, or for all if the prompt `is_scored`
    logits: Tensor  # (1, vocabulary): the last token's
    routers: tuple[Tensor, ...]  # (tokens, experts) for each mixture-of-experts layer, if asked for

    @property
    def hidden(self) -> Tensor:
        """The last token's `(1, width)` state, which predicts each completion's first."""
        return self.states[-1:]

    def tensors(self) -> list[Tensor]:
        """List every tensor through which a gradient can reach the prompt."""
        tensors = [self.states, *self.routers]
        for record in self.layers.values():
            tensors.extend(record.values())
        return tensors

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Prefix":
        """Return a copy that holds these tensors, which come in the order that `tensors()` lists them."""
        remaining = iter(tensors)
        states = next(remaining)
        routers = tuple(next(remaining) for _ in self.routers)
        layers = {}
        for layer, record in self.layers.items():
            layers[layer] = {name: next(remaining) for name in record}
        return replace(self, layers=layers, states=states, routers=routers)

    def after(self, earlier: KVState) -> "Prefix":
        """Join a segment's prefix to the state that it was prefilled on. A recurrent state covers both already."""
        is_offloaded = self.is_offloaded or earlier.is_offloaded

        def part(state: KVState, layer: nn.Module, name: str) -> Tensor:
            tensor = state.layers[layer][name]
            return tensor if state.is_offloaded == is_offloaded else to_host(tensor)

        layers = dict(self.layers)
        for layer, record in self.layers.items():
            if "keys" in record:
                layers[layer] = {
                    name: torch.cat([part(earlier, layer, name), part(self, layer, name)], 2) for name in record
                }
        routers, states = self.routers, self.states
        if routers and isinstance(earlier, Prefix):
            routers = tuple(torch.cat(pair) for pair in zip(earlier.routers, routers, strict=True))
        if len(states) > 1 and isinstance(earlier, Prefix):
            states = torch.cat([earlier.states, states])
        length = earlier.length + self.length
        return replace(self, layers=layers, length=length, states=states, routers=routers, is_offloaded=is_offloaded)


@dataclass(frozen=True)
class Completion:
    """The tokens that were sampled for one row."""

    tokens: list[int]  # with the end token, if it came
    logprobs: list[float] | None  # at `logprob_temperature` and before any filter, as scoring computes them
    entropies: list[float] | None = None
    frames: list[list[int]] | None = None  # from a `FrameModel`. Each begins with its token.
    finish_reason: FinishReason | None = None  # None if vLLM or a rollout function made the tokens


@dataclass(frozen=True)
class ScoringBatch:
    """Completions to score, each with its prompt.

    With a `loss_mask`, a row of `tokens` is a whole conversation from its second token on, so it begins with the rest
    of its prompt. Only the marked tokens are scored, and any within the prompt need one that `is_scored`.
    """

    prompts: Sequence[Prompt]  # one for each row
    tokens: Tensor  # (rows, columns), padded on the right
    lengths: Sequence[int]  # 0 for a row that is masked out, which is then not computed
    candidates: Tensor | None = None  # (rows, columns, k): normalise over these ids alone, as vLLM did
    frames: Tensor | None = None  # (rows, columns, codes): what a `FrameModel` is fed in place of `tokens`
    # By row: a completion in which a tool returned images, as a prompt that holds those.
    segments: Mapping[int, Prompt] = field(default_factory=dict)
    loss_mask: Tensor | None = None  # (rows, columns), on the host
    statistics: tuple[Statistic, ...] = ()
    temperature: float = 1.0  # divides the logits
    head_in_fp32: bool = False
    with_aux_loss: bool = False  # also compute the load-balancing loss of a mixture of experts

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, span: slice) -> "ScoringBatch":
        rows = range(len(self))[span]
        return replace(
            self,
            prompts=self.prompts[span],
            tokens=self.tokens[span],
            lengths=self.lengths[span],
            candidates=None if self.candidates is None else self.candidates[span],
            frames=None if self.frames is None else self.frames[span],
            loss_mask=None if self.loss_mask is None else self.loss_mask[span],
            segments={rows.index(row): segment for row, segment in self.segments.items() if row in rows},
        )

    def chunks(self, size: int) -> Iterator["ScoringBatch"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    @property
    def is_token(self) -> Tensor:
        """The `(rows, columns)` mask of the tokens that are scored. It is on the host."""
        if self.loss_mask is not None:
            return self.loss_mask
        return torch.arange(self.tokens.shape[1]) < torch.tensor(self.lengths)[:, None]

    def completion_span(self, row: int) -> slice:
        """The columns of a row that follow its prompt."""
        start = 0 if self.loss_mask is None else len(self.prompts[row]) - 1
        return slice(start, max(start, self.lengths[row]))

    def predicting(self, row: int, in_prompt: Tensor, in_completion: Tensor | None) -> list[Tensor]:
        """Pick the states that predict a row's scored tokens, from its prompt's last ones and its completion's."""
        if self.loss_mask is None:
            length = self.lengths[row]
            first = in_prompt[-1:][:length]
            return [first] if in_completion is None else [first, in_completion[: length - 1]]
        states = in_prompt if in_completion is None else torch.cat([in_prompt, in_completion])
        places = self.loss_mask[row].nonzero()[:, 0] - (len(self.prompts[row]) - len(in_prompt))
        return [states.index_select(0, places.to(states.device))]


@dataclass(frozen=True)
class BatchStates:
    """What the model computed for a `ScoringBatch`, in pieces that follow the order of the rows."""

    # (tokens, width) pieces: the hidden state that predicts each completion token. Where the head's logits cannot be
    # reproduced, these are the model's own logits.
    predicting: list[Tensor]
    routers: list[tuple[Tensor, ...]]  # each piece has a (tokens, experts) tensor for each mixture-of-experts layer


@dataclass(frozen=True)
class Scores:
    """The result of scoring a `ScoringBatch`."""

    logprobs: Tensor  # (rows, columns), 0 on padding
    entropy: Tensor  # the same shape
    aux_loss: Tensor | None = None
    statistics: Mapping[Statistic, Tensor] = field(default_factory=dict)  # each has the shape of `logprobs`

    @classmethod
    def joined(cls, chunks: Sequence["Scores"]) -> "Scores":
        """The scores of a batch, from those of its chunks. The auxiliary loss is their mean, as in TRL."""
        aux_losses = [chunk.aux_loss for chunk in chunks if chunk.aux_loss is not None]
        return cls(
            torch.cat([chunk.logprobs for chunk in chunks]),
            torch.cat([chunk.entropy for chunk in chunks]),
            torch.stack(aux_losses).mean() if aux_losses else None,
            {name: torch.cat([chunk.statistics[name] for chunk in chunks]) for name in chunks[0].statistics},
        )


def _with_own_gradient(tensor: Tensor) -> Tensor:
    """Return a view whose gradient is copied. As a slice of a whole row's, it would keep all of that alive."""
    view = tensor.view_as(tensor)
    if view.requires_grad and torch.is_grad_enabled():
        view.register_hook(torch.clone)
    return view
