"""Where each row starts from, and what is kept so that a later turn reads only the tool's reply.

prompt        [ image image text ]                                  one `Prefix` for the group
row 1                             [ turn 1 ][ reply ][ turn 2 ]     a `_History` for each row
row 2                             [ turn 1 ][ reply ]
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from fastmm.data.columns import same
from fastmm.engine.attention.backend import AttentionDispatcher
from fastmm.engine.generation.sequence import Sequence
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill.prefill import prefill
from fastmm.engine.prefill.prefix_tree import PrefixTree
from fastmm.engine.types import KVState, Prefix
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.utils import memory
from fastmm.utils.logging import warn_once


@dataclass(frozen=True)
class _History:
    """What a row had read after its prompt when its turn ended."""

    tokens: list[int]
    images: list[object]
    context: KVState

    def begins(self, turn: Continuation) -> bool:
        """The tokens decide, so a template that has rewritten an earlier turn finds no history, and is read anew."""
        if len(self.tokens) >= len(turn.tokens) or self.tokens != list(turn.tokens[: len(self.tokens)]):
            return False
        return same(self.images, turn.images[: len(self.images)])  # two crops of one size have the same tokens


class PrefixCache:
    """Prefills for sampling. Whatever it does not hold, it reads again, so holding less is only slower."""

    def __init__(self, runner: ModelRunner, dispatcher: AttentionDispatcher, prefix_tree: PrefixTree) -> None:
        self._runner = runner
        self._dispatcher = dispatcher
        self._prefix_tree = prefix_tree
        self._prefilled: Mapping[Prompt, Prefix] = {}
        self.clear()

    def clear(self) -> None:
        """Drop everything, and keep no more until the next turn begins."""
        self.is_keeping = False
        self._ancestors: dict[Prompt, Prefix] = {}  # the beginnings of the latest prompt
        self._prompts: dict[Prompt, Prefix] = {}
        self._last_turn: dict[Prompt, list[_History]] = {}
        self._this_turn: defaultdict[Prompt, list[_History]] = defaultdict(list)
        self._room = 0.0  # bytes

    def begin_turn(self, prompts: list[Prompt], prefilled: Mapping[Prompt, Prefix], may_continue: bool) -> None:
        """Drop what belongs to other prompts. With `may_continue`, this turn is kept for the next one."""
        needed = set(prompts)
        self._prompts = {prompt: prefix for prompt, prefix in self._prompts.items() if prompt in needed}
        self._last_turn = {prompt: rows for prompt, rows in self._this_turn.items() if prompt in needed}
        self._this_turn = defaultdict(list)
        self._prefilled = prefilled
        self.is_keeping = may_continue
        self._room = memory.turn_budget(self._runner.device) if may_continue else 0.0

    def end_turn(self) -> None:
        """Drop what the next turn has no use for."""
        self._prefilled, self._ancestors, self._last_turn = {}, {}, {}
        if not self.is_keeping:
            self.clear()

    def of_prompt(self, prompt: Prompt) -> Prefix:
        """Return a prompt's prefix. Prompts that begin alike should come one after another."""
        prefix = self._prefilled.get(prompt) or self._prompts.get(prompt)
        if prefix is None:
            ancestors = self._prefix_tree.ancestors(prompt)
            self._ancestors = {node: held for node, held in self._ancestors.items() if node in ancestors}
            prefix = self._prefix_tree.prefill(prompt, self._of_beginning)
            if self._takes(prefix):
                self._prompts[prompt] = prefix
        return prefix

    def of_own_tokens(self, turn: Continuation, prefix: Prefix) -> Prefix:
        """Return the prefix of what a row has after its prompt, whose prefix is given."""
        histories = (history for history in self._last_turn.get(turn.prompt, ()) if history.begins(turn))
        known = max(histories, key=lambda history: len(history.tokens), default=None)
        if known is None:
            return prefill(self._runner, self._dispatcher, turn.segment(), [prefix])
        reply = turn.segment(len(known.tokens), len(known.images))
        return prefill(self._runner, self._dispatcher, reply, [prefix, known.context]).after(known.context)

    def keep(self, row: Sequence, context: KVState) -> None:
        """Keep what a row has read after its prompt, which is all but its last token."""
        if self._takes(context):
            tokens = [*row.turn.tokens, *row.tokens[:-1]]
            self._this_turn[row.turn.prompt].append(_History(tokens, row.turn.images, context))

    def _of_beginning(self, beginning: Prompt) -> Prefix:
        if beginning not in self._ancestors:
            known = self._prefilled.get(beginning)
            self._ancestors[beginning] = known or self._prefix_tree.prefill(beginning, self._of_beginning)
        return self._ancestors[beginning]

    def _takes(self, context: KVState) -> bool:
        if not self.is_keeping:
            return False
        self._room -= sum(tensor.nbytes for record in context.layers.values() for tensor in record.values())
        if self._room < 0:
            warn_once(
                "There is too little memory to keep every row's keys and values between turns, so some conversations "
                "are read again. Lower the number of rows in a rollout, or max_completion_length."
            )
        return self._room >= 0
