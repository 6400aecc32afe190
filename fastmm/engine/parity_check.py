"""Choosing the path on first use: does the shared path compute what the model's own forward does, in this dtype?"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.batch_shape import BatchShape
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill.packed_prefill import Segment, packed_prefill
from fastmm.engine.prefill.prefill import forward_segment, prefill
from fastmm.engine.scoring.lm_head import LMHead
from fastmm.engine.scoring.packed_forward import packed_forward
from fastmm.engine.types import MODEL_ERRORS, NotShareable, Prefix
from fastmm.prompts.prompt import Prompt
from fastmm.utils.logging import logger, warn_once
from fastmm.utils.random_state import get_random_state, keeping_random_state, set_random_state
from fastmm.utils.scoped import evaluating

CHECK_TOKENS = 4  # the length of the completion that is compared
LONG_PROMPT = 8192  # beyond this, a mask that the model built for itself could be too large
NO_HEAD = "its logits are more than a scaled or soft-capped linear layer, and so must be held whole"
OWN_HEAD = "its head is quantised, or has a variant of LoRA"


class PathSelector:
    """Chooses between the shared path and the transformers fallback for one model, and tells the user."""

    def __init__(self, runner: ModelRunner, role: str) -> None:
        self.path: str | None = None  # "shared" or "fallback", from first use on
        self._runner = runner
        self._role = role
        self._name = type(runner.structure.base).__name__
        self._fallback_reason = ""
        self._checked_media: set[frozenset[str]] = set()
        self._checked_splits: dict[tuple[frozenset[str], ...], bool] = {}  # by the media before and after the cut
        self._checked_packing: dict[frozenset[str], bool] = {}  # by the media

    @cached_property
    def head(self) -> LMHead | None:
        """The model's head, or None if its logits are more than that layer's, scaled or capped."""
        with self._without_side_effects():
            return LMHead.measure(self._runner)

    def announce(self, role: str) -> None:
        """Name the model by `role` from now on, and tell the user the path if it is already chosen."""
        self._role = role
        self._tell_path()

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Run the parity check on each new combination of media. A model that fails once stays on the fallback."""
        for prompt in prompts:
            if not self._is_due(prompt):
                continue
            reason = self._problem_with_head or self._failure(require_parity, prompt)
            if reason is None:
                self._choose_shared_path()
            else:
                self.choose_fallback(reason)
            self._checked_media.add(frozenset(prompt.media))  # not before, since the check may be interrupted

    def check_while_prefilling(self, prompt: Prompt) -> Prefix | None:
        """Run the parity check on a prefill in the caller's grad mode, and return that, which saves the caller its own.

        Return None if no check is due or this one fails, as it may under dropout. `check` then decides.
        """
        if not self._is_due(prompt) or self._problem_with_head:
            return None
        random_state = get_random_state()
        try:
            with self._runner.encoder_cache.as_if_frozen(prompt) as encoded:
                with _errors_as_not_shareable():
                    self._runner.dispatcher.require_shareable()
                    prefix = prefill(self._runner, encoded)
                with self._without_side_effects():
                    require_parity(self._runner, encoded, prefix)
        except NotShareable:
            set_random_state(random_state)
            return None
        self._checked_media.add(frozenset(prompt.media))
        self._choose_shared_path()
        return prefix

    def can_split(self, prompt: Prompt, index: int) -> bool:
        """Whether the tokens from `index` on may be read as a segment. Each arrangement of media is tried once."""
        if self.path == "fallback":
            return False
        parts = prompt.split(index, self._runner.structure.never_sampled)
        kind = tuple(frozenset(part.media) for part in parts)
        if kind not in self._checked_splits:
            reason = self._failure(partial(require_parity_in_segments, index=index), prompt)
            self._checked_splits[kind] = reason is None
            if reason is not None:
                warn_once(
                    f"The {self._role} ({self._name}) cannot read a prompt in segments, because {reason}. Prompts "
                    "that share a prefix, and conversations with such media, are read whole, which is slower."
                )
        return self._checked_splits[kind]

    def can_pack(self, prompt: Prompt) -> bool:
        """Whether a prompt may be prefilled in one pass with others. Each combination of media is tried once."""
        kind = frozenset(prompt.media)
        if self._runner.structure.frames or self.path == "fallback":
            return False
        if kind not in self._checked_packing:  # a failure needs no notice: it is still read once, in a pass of its own
            self._checked_packing[kind] = self._failure(require_parity_when_packed, prompt) is None
        return self._checked_packing[kind]

    @property
    def _problem_with_head(self) -> str | None:
        if self.head is None:
            return NO_HEAD
        return None if self.head.is_one_product else OWN_HEAD

    def _is_due(self, prompt: Prompt) -> bool:
        is_new = frozenset(prompt.media) not in self._checked_media
        return is_new and self.path != "fallback" and not prompt.media_in_completion

    def _failure(self, require: Callable[[ModelRunner, Prompt], None], prompt: Prompt) -> str | None:
        """Run a check on a prompt, and return why it failed, or None."""
        try:
            with self._without_side_effects(), self._runner.encoder_cache.as_if_frozen(prompt) as encoded:
                require(self._runner, encoded)
        except NotShareable as reason:
            return str(reason)
        return None

    def _choose_shared_path(self) -> None:
        if self.path is None:
            self.path = "shared"
            self._tell_path()

    def choose_fallback(self, reason: str) -> None:
        if self._runner.structure.frames:
            raise RuntimeError(f"{self._name} samples only on the shared path, but {reason}. Try dtype=torch.float32.")
        self.path, self._fallback_reason = "fallback", reason
        self._tell_path()

    def _tell_path(self) -> None:
        model = f"The {self._role} ({self._name})"
        if self.path == "fallback":
            logger.warning(f"{model} runs on the slower transformers fallback, because {self._fallback_reason}.")
        elif self.path == "shared" and self._role == "policy":
            logger.info(f"{model} runs on the shared path: each prompt is prefilled once for its group.")

    @contextmanager
    def _without_side_effects(self) -> Iterator[None]:
        """Let the model run with no effect on its gradients, or on the random numbers of the run."""
        try:
            with torch.no_grad(), evaluating(self._runner.structure.model), keeping_random_state():
                yield
        finally:
            torch.clear_autocast_cache()  # weights that were cast without a graph must not be reused with one


def require_parity(runner: ModelRunner, prompt: Prompt, prefix: Prefix | None = None) -> None:
    """Raise `NotShareable` unless scoring and decoding after this prompt both match the model's own forward."""
    placeholders = prompt.ids.new_tensor(runner.structure.never_sampled)
    text = prompt.ids[~torch.isin(prompt.ids, placeholders)]
    completion = text.repeat(CHECK_TOKENS)[-CHECK_TOKENS:].to(runner.device)

    whole_row = None
    if len(prompt) <= LONG_PROMPT:  # an error in the model's own forward is not the shared path's, and stays as it is
        whole_row = runner.forward_row(prompt, completion).hidden
    with _errors_as_not_shareable():
        runner.dispatcher.require_shareable()
        if whole_row is None:
            whole_row = forward_segment(runner, prompt.continued(completion.tolist())).hidden
        prefix = prefix or prefill(runner, prompt)
        rows = [(prefix, completion[1:]), (prefix, completion)]  # packed after another row, which it must not see
        scored = torch.cat([prefix.hidden, packed_forward(runner, rows).hidden[0, -CHECK_TOKENS:]])
        decoded = _decode(runner, prompt, prefix, completion)

    expected = whole_row[0, -CHECK_TOKENS - 1 :].float()
    if not expected.isfinite().all():
        raise bad_logits_error(runner, prompt, completion)
    _require_close(runner, "shared scoring", scored, expected)
    _require_close(runner, "shared sampling", decoded, expected)


def require_parity_in_segments(runner: ModelRunner, prompt: Prompt, index: int) -> None:
    """Raise `NotShareable` unless the prompt gives the same states when it is read in two parts."""
    first, rest = prompt.split(index, runner.structure.never_sampled)
    with _errors_as_not_shareable():
        whole = forward_segment(runner, prompt).hidden[0, index - 1 :]
        earlier = prefill(runner, first)
        later = forward_segment(runner, rest, [earlier]).hidden[0]
    _require_close(runner, "the first part", earlier.hidden, whole[:1].float())
    _require_close(runner, "the second part", later, whole[1:].float())


def require_parity_when_packed(runner: ModelRunner, prompt: Prompt) -> None:
    """Raise `NotShareable` unless the prompt gives the same states after another in one pass as it does alone.

    Its media and first tokens are enough, since a leak from the other prompt shows most there.
    """
    other = Prompt(torch.zeros(2, dtype=torch.long))
    never_sampled = runner.structure.never_sampled
    prompt, _ = prompt.split(prompt.media_span(never_sampled).stop + CHECK_TOKENS, never_sampled)
    with _errors_as_not_shareable():
        _, packed = packed_prefill(runner, [Segment(other), Segment(replace(prompt, is_scored=True))])
        alone = forward_segment(runner, prompt).hidden[0]
    _require_close(runner, "a packed prefill", packed.states, alone.float())


def _require_close(runner: ModelRunner, name: str, found: Tensor, expected: Tensor) -> None:
    difference, limit = float((found.float() - expected).norm() / expected.norm()), runner.tolerance
    if not difference <= limit:
        raise NotShareable(f"{name} differs from the model's own forward by {difference:.2g} (limit {limit:g})")


@contextmanager
def _errors_as_not_shareable() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except MODEL_ERRORS as error:
        raise NotShareable(f"it fails on the shared path ({type(error).__name__}: {error})") from error


def _decode(runner: ModelRunner, prompt: Prompt, prefix: Prefix, completion: Tensor) -> Tensor:
    """Return the hidden states from the prompt's last token on, as decoding computes them."""
    states = [prefix.hidden]
    cache = KVCache(runner, BatchShape.for_all({prompt: 1}, CHECK_TOKENS, 1, runner.device), prefix)
    cache.add(prompt, prefix, 1)
    with runner.dispatcher.dispatching(cache):
        for length, token in enumerate(completion):
            cache.prepare([length], 1, 1)
            states.append(cache.step(token[None])[1])
    return torch.cat(states)
