"""Prompts that begin alike, such as several questions about one video: their beginning is prefilled once.

A beginning is a `Prompt` itself, and may have a beginning of its own. So the prompts of a step make a tree:

    system message --+-- video A --+-- question 1
                     |             +-- question 2
                     +-- video B, question 3

A prompt's media are never cut. A beginning has all of them, or none.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from weakref import WeakKeyDictionary

import torch

from fastmm.engine.attention.backend import AttentionDispatcher
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill.host_cache import digest
from fastmm.engine.prefill.prefill import prefill
from fastmm.engine.types import Prefix
from fastmm.prompts.prompt import Prompt

MIN_TEXT = 64  # tokens. Less than this would not repay a forward of its own.
MIN_REST = 2  # a recurrent layer would take a single token for decoding, which has no backward
# Each beginning holds a copy of the keys before it. Below this depth one must add a quarter to its parent's length, so
# that a chain of prompts which each extend the last takes a few times the memory of the longest, and not its square.
FREE_DEPTH = 4
_CLOSING_TOKENS = 2  # the most that close a medium. A beginning must have room for them: M-RoPE goes on from there.


@dataclass(frozen=True)
class _Path:
    """The places at which a prompt can be cut. Two prompts begin alike for as long as their `steps` agree."""

    prompt: Prompt
    steps: tuple[int, ...]  # one for each token of text, and one for all the media
    media: range  # the tokens of that step

    def tokens_in(self, steps: int) -> int:
        return steps + len(self.media) - 1 if self.media and steps > self.media.start else steps


_Branch = tuple[Sequence[_Path], Prompt | None]  # sorted paths, and the beginning that they all go on from


class PrefixTree:
    """Finds the beginnings, and prefills on top of them. `can_split` says if the model may be given a prompt so cut."""

    def __init__(
        self, runner: ModelRunner, dispatcher: AttentionDispatcher, can_split: Callable[[Prompt, int], bool]
    ) -> None:
        self._runner = runner
        self._dispatcher = dispatcher
        self._can_split = can_split
        self._beginning_of: WeakKeyDictionary[Prompt, Prompt | None] = WeakKeyDictionary()

    def find(self, prompts: Iterable[Prompt]) -> None:
        """Compare those of the prompts that are new. The result does not depend on their order."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._beginning_of]
        self._beginning_of.update(dict.fromkeys(new))
        new = [prompt for prompt in new if not prompt.media_in_completion]
        if len(new) > 1 and not self._runner.structure.frames:
            media_steps: dict[Hashable, int] = {}
            paths = [self._path(prompt, media_steps) for prompt in new]
            pending: list[_Branch] = [(sorted(paths, key=lambda path: path.steps), None)]
            while pending:
                pending += self._branch(*pending.pop())

    def ancestors(self, prompt: Prompt) -> list[Prompt]:
        """Return the prompt, its beginning, the beginning of that, and so on."""
        ancestors = [prompt]
        while (beginning := self._beginning_of.get(ancestors[-1])) is not None:
            ancestors.append(beginning)
        return ancestors

    def in_order(self, prompts: Iterable[Prompt]) -> list[Prompt]:
        """Return each prompt once. Those that share a beginning stand together, so that it need not be held long."""
        ranks: dict[Prompt, int] = {}
        places = {}
        for prompt in dict.fromkeys(prompts):
            places[prompt] = [ranks.setdefault(node, len(ranks)) for node in reversed(self.ancestors(prompt))]
        return sorted(places, key=places.__getitem__)

    def prefill(self, prompt: Prompt, prefix_of: Callable[[Prompt], Prefix], routers: bool = False) -> Prefix:
        """Prefill what follows the prompt's beginning, which `prefix_of` gives."""
        beginning = self._beginning_of.get(prompt)
        if beginning is None or not self._orders_backward() or not self._can_split(prompt, len(beginning)):
            return prefill(self._runner, self._dispatcher, prompt, routers=routers)
        earlier = prefix_of(beginning)
        _, rest = prompt.split(len(beginning), self._runner.structure.never_sampled)
        return prefill(self._runner, self._dispatcher, rest, [earlier], routers=routers).after(earlier)

    def _orders_backward(self) -> bool:
        """A beginning's backward must come last. Autograd keeps to that on one device, but has a thread for each."""
        weights = self._runner.structure.model.parameters()
        return not torch.is_grad_enabled() or len({weight.device for weight in weights}) == 1

    def _path(self, prompt: Prompt, media_steps: dict[Hashable, int]) -> _Path:
        ids = prompt.ids[:-MIN_REST].tolist()
        span = prompt.media_span(self._runner.structure.never_sampled)
        if not span:
            return _Path(prompt, tuple(ids), span)
        if span.stop + _CLOSING_TOKENS > len(ids):
            return _Path(prompt, tuple(ids[: span.start]), range(0))
        content = (digest(prompt.media), tuple(ids[span.start : span.stop]))
        step = media_steps.setdefault(content, -1 - len(media_steps))  # negative, so that it is no token
        return _Path(prompt, (*ids[: span.start], step, *ids[span.stop :]), span)

    def _branch(self, paths: Sequence[_Path], beginning: Prompt | None) -> list[_Branch]:
        """Give the paths what they have in common as a beginning, and return the branches into which they part."""
        first = paths[0]
        common = sum(takewhile(bool, map(operator.eq, first.steps, paths[-1].steps)))
        start, end = len(beginning or ()), first.tokens_in(common)
        is_deep = beginning is not None and len(self.ancestors(beginning)) >= FREE_DEPTH
        least = max(MIN_TEXT, start // 4) if is_deep else MIN_TEXT
        if end - start >= least or (first.media and start <= first.media.start < end and end - start >= MIN_REST):
            longer, _ = first.prompt.split(end, self._runner.structure.never_sampled)
            self._beginning_of[longer] = beginning
            beginning = longer
        for path in paths:
            self._beginning_of[path.prompt] = beginning
        branches: list[_Branch] = []
        for next_step, members in groupby(paths, lambda path: path.steps[common : common + 1]):
            branch = list(members)
            if next_step and len(branch) > 1:
                branches.append((branch, beginning))
        return branches
