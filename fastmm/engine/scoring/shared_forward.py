"""A scoring batch on the shared path: each prompt is prefilled once, and then its completions run packed."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fastmm.engine.attention.tiles import is_long
from fastmm.engine.memory.budgets import holding_together
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill.prefill import forward_segment
from fastmm.engine.prefill.prefix_tree import PrefixTree
from fastmm.engine.scoring.packed_forward import packed_forward
from fastmm.engine.scoring.prefix_grad import OpenPrefix
from fastmm.engine.types import BatchStates, Prefix, ScoringBatch
from fastmm.prompts.prompt import Prompt

# The longest prompt that is packed before its rewards are known. A group without an advantage needs no backward, but
# gets one in a pack, which for a longer prompt would cost more than packing saves.
MAX_PACKED_AHEAD = 256


@dataclass(frozen=True)
class _Row:
    index: int  # in its batch
    prompt: Prompt
    inputs: Tensor  # the part of its completion that goes through the decoder
    segment: Prompt | None  # the same with its media, if it has any


@dataclass(frozen=True)
class _RowStates:
    hidden: Tensor  # (inputs, width)
    routers: tuple[Tensor, ...]  # (inputs, experts) for each mixture-of-experts layer


class SharedForward:
    """Runs scoring batches, and holds the prefills that outlast one batch.

    With `defers_backward`, each batch may have a backward pass of its own, and the last goes through the prompt.
    """

    def __init__(self, runner: ModelRunner, prefix_tree: PrefixTree, defers_backward: bool = False) -> None:
        self._defers_backward = defers_backward
        self._runner = runner
        self._prefix_tree = prefix_tree
        self.ahead: dict[Prompt, OpenPrefix] = {}  # with their graphs, for the next pass that has gradients
        self._open: dict[Prompt, OpenPrefix] = {}
        self._adopted: Mapping[Prompt, Prefix] = {}

    @property
    def kept(self) -> Collection[Prompt]:
        """The prompts and shared prefixes that an earlier batch has left prefilled."""
        return self._open.keys()

    @property
    def prefixes(self) -> dict[Prompt, Prefix]:
        """Every prefill that is held."""
        return {prompt: opened.prefix for prompt, opened in (self.ahead | self._open).items()}

    @torch.enable_grad()
    def prefill_ahead(self, microbatches: Sequence[Sequence[Prompt]], first: Prefix | None) -> None:
        """Prefill prompts with their graphs, for sampling and the policy pass together. `first` may be the first's.

        The short prompts of one micro-batch are packed. Those that are not scored together after all are read again.
        """
        prompts = [prompt for together in microbatches for prompt in together]
        if first is not None and self._prefix_tree.ancestors(prompts[0]) == [prompts[0]]:
            self.ahead[prompts[0]] = OpenPrefix(first)
        for together in microbatches:
            short = [prompt for prompt in together if len(prompt) <= MAX_PACKED_AHEAD]
            self._open_all(together, short, self.ahead, routers=False)
        self.ahead = {prompt: self.ahead[prompt] for prompt in [*prompts, *self.ahead]}  # the order of scoring

    def prefill(self, prompts: Sequence[Prompt], keep: Collection[Prompt], routers: bool) -> set[Prompt]:
        """Prefill the prompts that are not yet, and return what must outlast their own rows.

        That is the prompts in `keep`, and every shared prefix. The others end with this batch, and so can be packed.
        """
        ancestors = self._prefix_tree.ancestors
        lasting = {node for prompt in prompts for node in ancestors(prompt)[1:]}
        lasting.update(node for prompt in keep for node in ancestors(prompt))
        if torch.is_grad_enabled():
            needed = {node for prompt in prompts for node in ancestors(prompt)} & self.ahead.keys()
            usable = [node for node in needed if not (node in lasting and self.ahead[node].pack)]
            self._open.update((node, self.ahead[node]) for node in usable)
            self._drop_ahead(needed)

        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._open]
        packable = [prompt for prompt in new if prompt not in lasting and prompt not in self._adopted]
        self._open_all(new, packable, self._open, routers)
        return lasting

    def adopt(self, prefixes: Mapping[Prompt, Prefix]) -> None:
        """Use another pass's prefills, in passes without gradients."""
        self._adopted = prefixes

    def run(self, batch: ScoringBatch, keep: Collection[Prompt]) -> BatchStates:
        """Compute the states of a batch. The prompts in `keep` stay prefilled for a later one."""
        routers = batch.with_aux_loss
        rows = _rows_to_compute(batch, routers)
        prompts = list(dict.fromkeys(row.prompt for row in rows))
        lasting = self.prefill(prompts, keep, routers)
        prefixes = {
            prompt: self._open[prompt].borrow() if prompt in lasting else self._release(prompt) for prompt in prompts
        }
        completions = self._run_completions(rows, prefixes, routers)

        predicting = []
        router_pieces = []
        for row, completion in zip(rows, completions, strict=True):
            prefix = prefixes[row.prompt]
            predicting += batch.predicting(row.index, prefix.states, None if completion is None else completion.hidden)
            router_pieces.append(prefix.routers)
            if completion is not None:
                router_pieces.append(completion.routers)
        return BatchStates(predicting, router_pieces)

    def release_unused(self, keep: Collection[Prompt], result: Tensor) -> Tensor:
        """Release what is still prefilled, apart from the prompts in `keep` and their shared prefixes.

        Each is added to `result` with a weight of 0, so that the next backward carries the gradient that it is owed.
        """
        needed = {node for prompt in keep for node in self._prefix_tree.ancestors(prompt)}
        for prompt in list(self._open):
            if prompt not in needed:
                result = result + 0 * self._release(prompt).hidden[0, 0].to(result)
        return result

    def clear(self) -> None:
        """Drop every prefill."""
        self.ahead.clear()
        self._open.clear()

    def _borrowed(self, held: dict[Prompt, OpenPrefix], routers: bool, prompt: Prompt) -> Prefix:
        return self._opened(prompt, held, routers).borrow()

    def _opened(self, prompt: Prompt, held: dict[Prompt, OpenPrefix], routers: bool) -> OpenPrefix:
        if prompt not in held:
            borrow = partial(self._borrowed, held, routers)
            prefix = self._adopted.get(prompt) or self._prefix_tree.prefill(prompt, borrow, routers)
            held[prompt] = OpenPrefix(prefix, self._defers_backward)
        return held[prompt]

    def _open_all(
        self, prompts: Sequence[Prompt], packable: Sequence[Prompt], held: dict[Prompt, OpenPrefix], routers: bool
    ) -> None:
        """Prefill prompts that will be held at once. If the device has no room for all their keys, none stay there."""
        nodes = {node for prompt in prompts for node in self._prefix_tree.ancestors(prompt)}
        with holding_together(self._runner, sum(map(len, nodes))) as offloads:
            if not offloads:
                self._open_together(packable, held, routers)
            for prompt in prompts:
                self._opened(prompt, held, routers)

    def _open_together(self, prompts: Sequence[Prompt], held: dict[Prompt, OpenPrefix], routers: bool) -> None:
        packed = self._prefix_tree.prefill_together(prompts, held, partial(self._borrowed, held, routers), routers)
        pack = tuple(packed)
        held.update((prompt, OpenPrefix(prefix, is_deferred=False, pack=pack)) for prompt, prefix in packed.items())

    def _drop_ahead(self, prompts: Collection[Prompt]) -> None:
        """Forget these prefills, and those that were packed with them, since a graph has only one backward."""
        dropped = {*prompts, *(other for prompt in prompts for other in self.ahead[prompt].pack)}
        self.ahead = {prompt: opened for prompt, opened in self.ahead.items() if prompt not in dropped}

    def _release(self, prompt: Prompt) -> Prefix:
        if torch.is_grad_enabled():  # a prompt that was prefilled on top of this one can no longer hand it a gradient
            self._drop_ahead([other for other in self.ahead if prompt in self._prefix_tree.ancestors(other)])
        return self._open.pop(prompt).release()

    def _run_completions(
        self, rows: Sequence[_Row], prefixes: Mapping[Prompt, Prefix], routers: bool
    ) -> list[_RowStates | None]:
        """Return each row's states, or None for a row that has no inputs.

        Short answers repeat within a group. Such rows are computed once, and autograd adds their gradients. A row with
        media runs alone, since the model places those itself. The others are packed.
        """
        keys = []
        distinct: dict[Hashable, tuple[Prefix, Tensor]] = {}
        states: dict[Hashable, _RowStates] = {}
        for row in rows:
            key = (row.segment or row.prompt, str(row.inputs.tolist()))
            keys.append(key)
            if row.segment is not None:
                after = [prefixes[row.prompt]]
                output = forward_segment(self._runner, row.segment, after, routers=routers)
                states[key] = _RowStates(output.hidden[0], output.routers)
            elif len(row.inputs):
                distinct[key] = (prefixes[row.prompt], row.inputs)

        for packed in _passes(distinct):
            output = packed_forward(self._runner, list(packed.values()), routers=routers)
            sizes = [len(inputs) for _, inputs in packed.values()]
            split_tensors = [tensor.split(sizes) for tensor in (output.hidden[0], *output.routers)]
            for key, hidden, *router_logits in zip(packed, *split_tensors, strict=True):
                states[key] = _RowStates(hidden, tuple(router_logits))
        return [states.get(key) for key in keys]


def _passes(rows: Mapping[Hashable, tuple[Prefix, Tensor]]) -> Iterator[dict[Hashable, tuple[Prefix, Tensor]]]:
    """Pack the rows in order, into passes that are not long. So a layer's memory does not grow with the batch."""
    packed: dict[Hashable, tuple[Prefix, Tensor]] = {}
    tokens = 0
    for key, (prefix, inputs) in rows.items():
        if packed and is_long(tokens + len(inputs)):
            yield packed
            packed, tokens = {}, 0
        packed[key] = prefix, inputs
        tokens += len(inputs)
    if packed:
        yield packed


def _rows_to_compute(batch: ScoringBatch, routers: bool) -> list[_Row]:
    """A masked-out row, and each row's last token, predict nothing. Only the routers' loss needs them."""
    fed = batch.tokens if batch.frames is None else batch.frames
    all_inputs = fed.cpu()  # one wait for a GPU, and not one for each row
    rows = []
    for index, (prompt, tokens, length) in enumerate(zip(batch.prompts, all_inputs, batch.lengths, strict=True)):
        if not length and not routers:
            continue
        completion = tokens[batch.completion_span(index)]
        inputs = completion if routers else completion[:-1]
        segment = None
        if index in batch.segments and length:
            inputs = completion  # a medium's last token may be the row's
            segment = replace(batch.segments[index], ids=inputs)
        rows.append(_Row(index, prompt, inputs, segment))
    return rows
