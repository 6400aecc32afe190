"""The prefix tree: a prefix that prompts share, such as a video with several questions, is prefilled once.

A shared prefix is a `Prompt` itself, and may extend a shorter one, its parent. So the prompts of a step make a tree:

    system message --+-- video A --+-- question 1
                     |             +-- question 2
                     +-- video B, question 3

A prompt's media are never cut. A shared prefix has all of them, or none.
"""

import operator
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from weakref import WeakKeyDictionary, WeakSet

from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill.host_cache import digest
from fastmm.engine.prefill.packed_prefill import MAX_TOKENS, Segment, packed_prefill
from fastmm.engine.prefill.prefill import prefill
from fastmm.engine.types import NotShareable, Prefix
from fastmm.prompts.prompt import Prompt

MIN_TEXT = 64  # the fewest tokens of text that repay a forward of their own
MIN_SAVED = 512  # tokens in all, for a shorter text that is half of many prompts, such as a default system message
MIN_REST = 2  # tokens after a shared prefix. A recurrent layer would take one alone for decoding, with no backward
# Each node holds a copy of its ancestors' keys. Deeper than this, a node must add a quarter to its parent's length, so
# that a chain of prompts which each extend the last takes a few times the memory of the longest, and not its square.
FREE_DEPTH = 4
_CLOSING_TOKENS = 2  # the most that close a medium. A shared prefix must include them, as M-RoPE goes on from there


@dataclass(frozen=True)
class SharedPrefix(Prefix):
    """The prefill of a shared prefix. The backward of a longer prompt may fall in the same pass as its own."""


@dataclass(frozen=True)
class _Path:
    """A prompt as the steps between which it can be cut. Two prompts share a prefix for as long as those agree."""

    prompt: Prompt
    steps: tuple[int, ...]  # one for each token of text, and one for all the media
    media: range  # the tokens of that step

    def tokens_in(self, steps: int) -> int:
        return steps + len(self.media) - 1 if self.media and steps > self.media.start else steps


_Branch = tuple[Sequence[_Path], Prompt | None]  # sorted paths, and the shared prefix that they all extend


class PrefixTree:
    """Finds shared prefixes, and prefills on top of them.

    `can_split` says whether the model can read a prompt with such a cut, and `can_pack` whether beside others.
    """

    def __init__(
        self, runner: ModelRunner, can_split: Callable[[Prompt, int], bool], can_pack: Callable[[Prompt], bool]
    ) -> None:
        self._runner = runner
        self._can_split, self._can_pack = can_split, can_pack
        self._parent_of: WeakKeyDictionary[Prompt, Prompt | None] = WeakKeyDictionary()
        self._shared: WeakSet[Prompt] = WeakSet()

    def find(self, prompts: Iterable[Prompt]) -> None:
        """Find the shared prefixes of the prompts that are not in the tree yet. Their order makes no difference."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._parent_of]
        self._parent_of.update(dict.fromkeys(new))
        new = [prompt for prompt in new if not prompt.media_in_completion]
        if len(new) > 1 and not self._runner.structure.frames:
            media_steps: dict[Hashable, int] = {}
            paths = [self._path(prompt, media_steps) for prompt in new]
            pending: list[_Branch] = [(sorted(paths, key=lambda path: path.steps), None)]
            while pending:
                pending += self._branch(*pending.pop())

    def remove(self, prompt: Prompt) -> None:
        """Take a prompt out of the tree, so that `find` compares it with its next neighbours."""
        self._parent_of.pop(prompt, None)

    def ancestors(self, prompt: Prompt) -> list[Prompt]:
        """Return the prompt, and then its shared prefixes from the longest to the shortest."""
        ancestors = [prompt]
        while (parent := self._parent_of.get(ancestors[-1])) is not None:
            ancestors.append(parent)
        return ancestors

    def last_to_prefill(self, row: Prompt) -> Prompt:
        """Return a whole row's shared prefix if only text follows that, and otherwise the row itself.

        Such text can run as a completion, in one pass with that of the other rows.
        """
        parent = self._parent_of.get(row)
        return row if parent is None or (row.media and not parent.media) else parent

    def in_order(self, prompts: Iterable[Prompt]) -> list[Prompt]:
        """Return each prompt once. Those that share a prefix stand together, so that it need not be held long."""
        ranks: dict[Prompt, int] = {}
        places = {}
        for prompt in dict.fromkeys(prompts):
            places[prompt] = [ranks.setdefault(node, len(ranks)) for node in reversed(self.ancestors(prompt))]
        return sorted(places, key=places.__getitem__)

    def prefill(self, prompt: Prompt, prefix_of: Callable[[Prompt], Prefix], routers: bool = False) -> Prefix:
        """Prefill what follows the prompt's longest shared prefix, whose prefill `prefix_of` gives."""
        segment = self._segment(prompt, prefix_of)
        if segment.earlier is None:
            prefix = prefill(self._runner, prompt, routers=routers)
        else:
            prefix = prefill(self._runner, segment.prompt, [segment.earlier], routers=routers).after(segment.earlier)
        return SharedPrefix(**vars(prefix)) if prompt in self._shared else prefix

    def prefill_together(
        self, prompts: Sequence[Prompt], done: Container[Prompt], prefix_of: Callable[[Prompt], Prefix], routers: bool
    ) -> dict[Prompt, Prefix]:
        """Prefill those of the prompts that can share a pass, and leave the others out. One backward must serve all.

        Those that are `done` are only checked, so that the first-use checks all fall in the first step.
        """
        prefixes: dict[Prompt, Prefix] = {}
        for pack in self._packs(prompts):
            pack = [prompt for prompt in pack if len(pack) > 1 and self._can_pack(prompt) and prompt not in done]
            if len(pack) > 1:
                segments = [self._segment(prompt, prefix_of) for prompt in pack]
                with suppress(NotShareable):  # kinds of media that the model prepares differently
                    prefixes.update(zip(pack, packed_prefill(self._runner, segments, routers=routers), strict=True))
        return prefixes

    def _packs(self, prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
        pack: list[Prompt] = []
        tokens = 0
        for prompt in prompts:
            own = len(prompt) - len(self._parent_of.get(prompt) or ())
            if tokens + own > MAX_TOKENS:
                yield pack
                pack, tokens = [], 0
            pack.append(prompt)
            tokens += own
        yield pack

    def _segment(self, prompt: Prompt, prefix_of: Callable[[Prompt], Prefix]) -> Segment:
        parent = self._parent_of.get(prompt)
        if parent is None or not self._can_split(prompt, len(parent)):
            return Segment(prompt)
        _, rest = prompt.split(len(parent), self._runner.structure.never_sampled)
        return Segment(rest, prefix_of(parent))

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

    def _branch(self, paths: Sequence[_Path], parent: Prompt | None) -> list[_Branch]:
        """Make a shared prefix of what the paths have in common, and return the branches into which they part."""
        first = paths[0]
        common = sum(takewhile(bool, map(operator.eq, first.steps, paths[-1].steps)))
        start, end = len(parent or ()), first.tokens_in(common)
        is_deep = parent is not None and len(self.ancestors(parent)) >= FREE_DEPTH
        least = max(MIN_TEXT, start // 4) if is_deep else MIN_TEXT
        has_media = bool(first.media) and start <= first.media.start < end and end - start >= MIN_REST
        is_half = 2 * (end - start) >= max(len(path.prompt) for path in paths)
        is_widely_shared = is_half and (end - start) * (len(paths) - 1) >= MIN_SAVED
        if end - start >= least or has_media or is_widely_shared:
            longer, _ = first.prompt.split(end, self._runner.structure.never_sampled)
            longer = replace(longer, is_scored=any(path.prompt.is_scored for path in paths))
            self._parent_of[longer] = parent
            self._shared.add(longer)
            parent = longer
        for path in paths:
            self._parent_of[path.prompt] = parent
        branches: list[_Branch] = []
        for next_step, members in groupby(paths, lambda path: path.steps[common : common + 1]):
            branch = list(members)
            if next_step and len(branch) > 1:
                branches.append((branch, parent))
        return branches
