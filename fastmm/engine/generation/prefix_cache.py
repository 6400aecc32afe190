"""The prefix cache: prefills of prompts and of earlier turns, so that a later turn reads only the tool's reply.

prompt        [ image image text ]                                  one `Prefix` for the group
row 1                             [ turn 1 ][ reply ][ turn 2 ]     a `_CachedTurn` for each row
row 2                             [ turn 1 ][ reply ]
"""

from collections import abc, defaultdict
from dataclasses import dataclass

from fastmm.data.columns import same
from fastmm.engine.generation.sequence import Sequence
from fastmm.engine.memory.budgets import turn_budget
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill.prefill import prefill
from fastmm.engine.prefill.prefix_tree import PrefixTree
from fastmm.engine.types import KVState, Prefix
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.utils.logging import warn_once


@dataclass(frozen=True)
class _CachedTurn:
    """The tokens and images that a sequence had read after its prompt when its turn ended, and their KV state."""

    tokens: list[int]
    images: abc.Sequence[object]
    state: KVState

    def is_prefix_of(self, turn: Continuation) -> bool:
        """Whether `turn` continues this one. It does not if the chat template has rewritten an earlier turn."""
        if len(self.tokens) >= len(turn.tokens) or self.tokens != list(turn.tokens[: len(self.tokens)]):
            return False
        return same(self.images, turn.images[: len(self.images)])  # two crops of one size have the same tokens


class PrefixCache:
    """The prefills that generation starts from. A miss is prefilled again, so holding less is only slower."""

    def __init__(self, runner: ModelRunner, prefix_tree: PrefixTree) -> None:
        self._runner = runner
        self._prefix_tree = prefix_tree
        self._prefilled: abc.Mapping[Prompt, Prefix] = {}
        self.clear()

    def clear(self) -> None:
        """Drop everything, and keep no more until the next turn begins."""
        self.keeps_turns = False
        self._ancestors: dict[Prompt, Prefix] = {}  # the shared prefixes of the latest prompt
        self._prompts: dict[Prompt, Prefix] = {}
        self._last_turn: dict[Prompt, list[_CachedTurn]] = {}
        self._this_turn: defaultdict[Prompt, list[_CachedTurn]] = defaultdict(list)
        self._free_bytes = 0.0

    def begin_turn(self, prompts: list[Prompt], prefilled: abc.Mapping[Prompt, Prefix], may_continue: bool) -> None:
        """Drop what belongs to other prompts. With `may_continue`, this turn is kept for the next one."""
        needed = set(prompts)
        self._prompts = {prompt: prefix for prompt, prefix in self._prompts.items() if prompt in needed}
        self._last_turn = {prompt: rows for prompt, rows in self._this_turn.items() if prompt in needed}
        self._this_turn = defaultdict(list)
        self._prefilled = prefilled
        self.keeps_turns = may_continue
        self._free_bytes = turn_budget(self._runner) if may_continue else 0.0

    def end_turn(self) -> None:
        """Drop what the next turn has no use for."""
        self._prefilled, self._ancestors, self._last_turn = {}, {}, {}
        if not self.keeps_turns:
            self.clear()

    def held(self, prompt: Prompt) -> Prefix | None:
        """Return a prompt's prefix, if the caller or an earlier turn has prefilled it."""
        return self._prefilled.get(prompt) or self._prompts.get(prompt)

    def prefill(self, prompt: Prompt) -> Prefix:
        """Prefill a prompt. Prompts that share a prefix should come one after another."""
        self._keep_ancestors_of([prompt])
        prefix = self._prefix_tree.prefill(prompt, self._shared_prefix)
        if self._reserve(prefix):
            self._prompts[prompt] = prefix
        return prefix

    def prefill_together(self, prompts: abc.Sequence[Prompt]) -> dict[Prompt, Prefix]:
        """Prefill in one pass those of the prompts that are not held and can share it."""
        self._keep_ancestors_of(prompts)
        new = [prompt for prompt in prompts if self.held(prompt) is None]
        prefixes = self._prefix_tree.prefill_together(new, (), self._shared_prefix, routers=False)
        self._prompts.update({prompt: prefix for prompt, prefix in prefixes.items() if self._reserve(prefix)})
        return prefixes

    def turn_prefix(self, turn: Continuation, prefix: Prefix) -> Prefix:
        """Prefill the tokens of `turn` on top of its prompt's `prefix`, and skip those that the last turn read."""
        matches = (cached for cached in self._last_turn.get(turn.prompt, ()) if cached.is_prefix_of(turn))
        known = max(matches, key=lambda cached: len(cached.tokens), default=None)
        if known is None:
            return prefill(self._runner, turn.segment(), [prefix])
        reply = turn.segment(len(known.tokens), len(known.images))
        return prefill(self._runner, reply, [prefix, known.state]).after(known.state)

    def keep(self, sequence: Sequence, state: KVState) -> None:
        """Cache a finished sequence for its next turn. `state` covers all after its prompt but the last token."""
        if self._reserve(state):
            tokens = [*sequence.turn.tokens, *sequence.tokens[:-1]]
            self._this_turn[sequence.turn.prompt].append(_CachedTurn(tokens, sequence.turn.images, state))

    def _keep_ancestors_of(self, prompts: abc.Sequence[Prompt]) -> None:
        needed = {node for prompt in prompts for node in self._prefix_tree.ancestors(prompt)}
        self._ancestors = {node: held for node, held in self._ancestors.items() if node in needed}

    def _shared_prefix(self, node: Prompt) -> Prefix:
        if node not in self._ancestors:
            known = self._prefilled.get(node)
            self._ancestors[node] = known or self._prefix_tree.prefill(node, self._shared_prefix)
        return self._ancestors[node]

    def _reserve(self, state: KVState) -> bool:
        """Count `state` against the memory budget, and return whether it may be kept."""
        if not self.keeps_turns:
            return False
        self._free_bytes -= sum(tensor.nbytes for record in state.layers.values() for tensor in record.values())
        if self._free_bytes < 0:
            warn_once(
                "There is too little memory to keep every row's keys and values between turns, so some conversations "
                "are read again. Lower the number of rows in a rollout, or max_completion_length."
            )
        return self._free_bytes >= 0
