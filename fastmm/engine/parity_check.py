"""Choosing the path on first use: does the shared path compute what the model's own forward does, in this dtype?"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from fastmm.engine.attention_backend import AttentionDispatcher
from fastmm.engine.errors import NotShareable
from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.precision import precision
from fastmm.engine.prefill import Prefix, forward_long_row, prefill
from fastmm.engine.scoring.lm_head import LMHead
from fastmm.engine.scoring.packed_forward import packed_forward
from fastmm.notices import logger
from fastmm.prompts.prompt import Prompt
from fastmm.scoped import evaluating

CHECK_TOKENS = 4  # the length of the completion that is compared
LONG_PROMPT = 8192  # beyond this, a mask that the model built for itself could be too large
# The relative difference in hidden states that rounding alone stays under.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.08}
INT8_TOLERANCE = 0.2  # its activations are quantised too, and which of them count as outliers depends on the batch


class PathSelector:
    """Chooses between the shared path and the transformers fallback for one model, and tells the user."""

    def __init__(
        self, runner: ModelRunner, dispatcher: AttentionDispatcher, temperature: float, head_in_fp32: bool, role: str
    ) -> None:
        self.path: str | None = None  # "shared" or "fallback", from first use on
        self._runner = runner
        self._dispatcher = dispatcher
        self._temperature = temperature
        self._head_in_fp32 = head_in_fp32
        self._role = role
        self._checked_media: set[frozenset[str]] = set()

    @cached_property
    def head(self) -> LMHead | None:
        """The model's head, or None if the log-prob kernel cannot reproduce its logits."""
        with self._without_side_effects():
            return LMHead.measure(self._runner, self._temperature, self._head_in_fp32)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Run the parity check on each new combination of media. A model that fails once stays on the fallback."""
        for prompt in prompts:
            media = frozenset(prompt.media)
            if self.path == "fallback" or media in self._checked_media or prompt.media_in_completion:
                continue
            self._checked_media.add(media)
            try:
                self._require_parity(prompt)
            except NotShareable as reason:
                self._choose_fallback(reason)
            else:
                self._choose_shared_path()

    def _require_parity(self, prompt: Prompt) -> None:
        if self.head is None:
            raise NotShareable(
                "its logits are more than a scaled or soft-capped linear layer, and so must be held whole"
            )
        with self._without_side_effects():
            require_parity(self._runner, self._dispatcher, prompt)

    def _choose_shared_path(self) -> None:
        if self.path is None and self._role == "policy":
            name = type(self._runner.structure.base).__name__
            logger.info(f"The policy ({name}) runs on the shared path: each prompt is prefilled once for its group.")
        self.path = "shared"

    def _choose_fallback(self, reason: NotShareable) -> None:
        name = type(self._runner.structure.base).__name__
        if self._runner.structure.frames:
            raise RuntimeError(f"{name} samples only on the shared path, but {reason}. Try dtype=torch.float32.")
        logger.warning(f"The {self._role} ({name}) runs on the slower transformers fallback, because {reason}.")
        self.path = "fallback"

    @contextmanager
    def _without_side_effects(self) -> Iterator[None]:
        """Let the model run with no effect on its gradients, or on the random numbers of the run."""
        device = self._runner.device
        gpus = [device] if device.type == "cuda" else []
        try:
            with torch.no_grad(), evaluating(self._runner.structure.model), torch.random.fork_rng(gpus):
                yield
        finally:
            torch.clear_autocast_cache()  # weights that were cast without a graph must not be reused with one


def require_parity(runner: ModelRunner, dispatcher: AttentionDispatcher, prompt: Prompt) -> None:
    """Raise `NotShareable` unless scoring and decoding after this prompt both match the model's own forward."""
    placeholders = prompt.ids.new_tensor(runner.structure.never_sampled)
    text = prompt.ids[~torch.isin(prompt.ids, placeholders)]
    completion = text.repeat(CHECK_TOKENS)[-CHECK_TOKENS:].to(runner.device)

    with runner.encoder_cache.as_if_frozen(prompt) as prompt:
        whole_row = None
        if (
            len(prompt) <= LONG_PROMPT
        ):  # an error in the model's own forward is not the shared path's, and stays as it is
            whole_row = runner.forward_row(prompt, completion).hidden
        with _errors_as_not_shareable():
            dispatcher.require_shareable()
            if whole_row is None:
                whole_row = forward_long_row(runner, dispatcher, prompt, completion)
            prefix = prefill(runner, dispatcher, prompt)
            scored = _score(runner, dispatcher, prefix, completion)
            decoded = _decode(runner, dispatcher, prefix, completion)

    expected = whole_row[0, -CHECK_TOKENS - 1 :].float()
    if not expected.isfinite().all():
        raise bad_logits_error(runner, prompt, completion)
    tolerance = TOLERANCE[precision(runner)]
    if getattr(runner.structure.base, "is_loaded_in_8bit", False):
        tolerance = INT8_TOLERANCE
    for task, found in (("scoring", scored), ("sampling", decoded)):
        difference = float((found.float() - expected).norm() / expected.norm())
        if not difference <= tolerance:
            raise NotShareable(
                f"shared {task} differs from the model's own forward by {difference:.2g} (limit {tolerance:g})"
            )


@contextmanager
def _errors_as_not_shareable() -> Iterator[None]:
    """A model of an unknown design may fail on the shared path in any of these ways."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise NotShareable(f"it fails on the shared path ({type(error).__name__}: {error})") from error


def _score(runner: ModelRunner, dispatcher: AttentionDispatcher, prefix: Prefix, completion: Tensor) -> Tensor:
    """Return the hidden states from the prompt's last token on, as scoring computes them."""
    rows = [(prefix, completion[1:]), (prefix, completion)]  # it is packed after another row, which it must not see
    hidden = packed_forward(runner, dispatcher, rows).hidden[0, -CHECK_TOKENS:]
    return torch.cat([prefix.hidden, hidden])


def _decode(runner: ModelRunner, dispatcher: AttentionDispatcher, prefix: Prefix, completion: Tensor) -> Tensor:
    """Return the same states as decoding computes them. This empties `prefix`."""
    states = [prefix.hidden]

    def before_head(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        states.append(args[0][0])

    cache = KVCache(runner, [(prefix, 1)])
    cache.reserve(CHECK_TOKENS)
    with dispatcher.dispatching(cache), runner.structure.head.register_forward_pre_hook(before_head):
        for token in completion:
            cache.step(token[None])
    return torch.cat(states)
