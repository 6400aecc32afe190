"""A scoring batch's forward on the shared path: one prefill for each prompt, then one pass over all completions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastmm.engine.attention_backend import AttentionDispatcher
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill import Prefix, prefill
from fastmm.engine.scoring.batch import BatchStates, ScoringBatch
from fastmm.engine.scoring.packed_forward import packed_forward
from fastmm.engine.scoring.prefix_grad import OpenPrefix
from fastmm.prompts.prompt import Prompt


@dataclass(frozen=True)
class _Row:
    prompt: Prompt
    length: int  # of its completion
    inputs: Tensor  # the part of its completion that goes through the decoder


@dataclass(frozen=True)
class _RowStates:
    hidden: Tensor  # (inputs, width)
    routers: tuple[Tensor, ...]  # (inputs, experts) for each mixture-of-experts layer


class SharedForward:
    """Runs scoring batches, and holds the prefills that outlast one batch."""

    def __init__(self, runner: ModelRunner, dispatcher: AttentionDispatcher) -> None:
        self._runner = runner
        self._dispatcher = dispatcher
        self.from_generation: dict[Prompt, Prefix] = {}  # with their graphs, for the next pass that has gradients
        self._open: dict[Prompt, OpenPrefix] = {}

    @property
    def kept(self) -> Collection[Prompt]:
        """The prompts that an earlier batch has left prefilled."""
        return self._open.keys()

    def run(self, batch: ScoringBatch, keep: Collection[Prompt], routers: bool) -> BatchStates:
        """Compute the states of a batch. The prompts in `keep` stay prefilled for a later one."""
        rows = _rows_to_compute(batch, routers)
        prefixes: dict[Prompt, Prefix] = {}
        for row in rows:
            if row.prompt not in prefixes:
                prefixes[row.prompt] = self._prefix(row.prompt, row.prompt in keep, routers)
        completions = self._run_completions(rows, prefixes, routers)

        predicting = []
        router_pieces = []
        for row, completion in zip(rows, completions, strict=True):
            prefix = prefixes[row.prompt]
            predicting.append(prefix.hidden[: row.length])  # the prompt's last state predicts the first token
            router_pieces.append(tuple(logits[0] for logits in prefix.routers))
            if completion is not None:
                predicting.append(completion.hidden[: row.length - 1])
                router_pieces.append(completion.routers)
        return BatchStates(predicting, router_pieces)

    def release_unused(self, keep: Collection[Prompt], logprobs: Tensor) -> Tensor:
        """Release the prompts that were kept earlier, but that this batch neither used nor keeps.

        Each is added to `logprobs` with a weight of 0, so that the next backward carries the gradient that it is owed.
        """
        for prompt in list(self._open):
            if prompt not in keep:
                prefix = self._open.pop(prompt).release()
                logprobs = logprobs + 0 * prefix.hidden[0, 0].to(logprobs.device)
        return logprobs

    def clear(self) -> None:
        """Drop every prefill."""
        self.from_generation.clear()
        self._open.clear()

    def _prefix(self, prompt: Prompt, keep: bool, routers: bool) -> Prefix:
        if torch.is_grad_enabled() and prompt in self.from_generation:
            self._open[prompt] = OpenPrefix(self.from_generation.pop(prompt))
        if prompt not in self._open:
            self._open[prompt] = OpenPrefix(prefill(self._runner, self._dispatcher, prompt, routers=routers))
        if keep:
            return self._open[prompt].borrow()
        return self._open.pop(prompt).release()

    def _run_completions(
        self, rows: Sequence[_Row], prefixes: Mapping[Prompt, Prefix], routers: bool
    ) -> list[_RowStates | None]:
        """Return each row's states, or None for a row that has no inputs.

        Short answers repeat within a group. Such rows are computed once, and autograd adds their gradients.
        """
        keys = []
        distinct = {}
        for row in rows:
            key = (row.prompt, str(row.inputs.tolist()))
            keys.append(key)
            if len(row.inputs):
                distinct[key] = (prefixes[row.prompt], row.inputs)

        states = {}
        if distinct:
            output = packed_forward(self._runner, self._dispatcher, list(distinct.values()), routers=routers)
            sizes = [len(inputs) for _, inputs in distinct.values()]
            split_tensors = [tensor[0].split(sizes) for tensor in (output.hidden, *output.routers)]
            for key, hidden, *router_logits in zip(distinct, *split_tensors, strict=True):
                states[key] = _RowStates(hidden, tuple(router_logits))
        return [states.get(key) for key in keys]


def _rows_to_compute(batch: ScoringBatch, routers: bool) -> list[_Row]:
    """A masked-out row, and each row's last token, predict nothing. Only the routers' loss needs them."""
    all_inputs = batch.decoder_inputs.cpu()  # one wait for a GPU, and not one for each row
    rows = []
    for prompt, inputs, length in zip(batch.prompts, all_inputs, batch.lengths, strict=True):
        if routers:
            rows.append(_Row(prompt, length, inputs[:length]))
        elif length:
            rows.append(_Row(prompt, length, inputs[: length - 1]))
    return rows
