"""Faults that stop a run: an error in any one process, non-finite gradients, and patches that were switched off."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TypeVar

from accelerate.utils import gather_object
from transformers import TrainerCallback

from fastmm.patches.trainer.adapter import TrainerAdapter
from fastmm.utils.finite import NotFinite, not_finite, require_finite_gradients
from fastmm.utils.logging import logger
from fastmm.utils.patching import require_patches
from fastmm.utils.scoped import override_attr

Error = TypeVar("Error", bound=BaseException)

_EVERYWHERE = "fastmm_in_every_process"
_REMEDY = "Use dtype=torch.bfloat16 with bf16=True, or on a T4 dtype=torch.float32 with fp16=False and bf16=False."


@contextmanager
def failing_together(kind: type[Exception]) -> Iterator[None]:
    """If the block raises `kind` in one process, it does in all. Every process must enter it."""
    fault = None
    try:
        yield
    except kind as error:
        fault = error
    for message in gather_object([fault and str(fault)]):
        if message is not None:
            raise in_every_process(fault or kind(message))


def in_every_process(error: Error) -> Error:
    """Mark an error that all processes raise at the same point, so that they can still save shards together."""
    vars(error)[_EVERYWHERE] = True
    return error


def is_in_every_process(error: BaseException) -> bool:
    return _EVERYWHERE in vars(error)


class RequirePatchesCallback(TrainerCallback):
    """Stops a trainer that was set up by the patches from running as half a stock one after `fastmm.unpatch()`."""

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        require_patches("A trainer that was made before fastmm.unpatch()")

    on_prediction_step = on_train_begin


class GradientCallback(TrainerCallback):
    """Raises `NotFinite` on a NaN or infinite gradient.

    Under fp16 the gradient scaler skips such a step and halves its scale, so this raises only once the scale is 1.
    """

    def __init__(self, trl: TrainerAdapter) -> None:
        self._trl = trl
        self._without_scaler = ExitStack()
        self._steps = self._skipped_steps = 0

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._without_scaler.close()
        self._steps = self._skipped_steps = 0

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        with failing_together(NotFinite) if self._trl.sharding else nullcontext():  # each process sees its own shards
            self._check_gradients()

    def _check_gradients(self) -> None:
        model, scaler = self._trl.model, self._trl.accelerator.scaler
        if scaler is None:
            require_finite_gradients(model)
            return

        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        scale = scaler.get_scale()
        if not gradients:  # as when only the encoder trains and the rows are text. The scaler refuses an empty step.
            scaler.update(scale)
            self._without_scaler.enter_context(override_attr(self._trl.optimizer, "scaler", None))
        elif scale <= 1 and (names := not_finite(gradients)):
            raise NotFinite(
                f"The gradient of {names[0]} is NaN or infinite in float16 even without scaling, and "
                f"{self._skipped_steps} of {self._steps} earlier steps were skipped for that. {_REMEDY}"
            )

    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self._without_scaler.close()
        self._steps += 1
        self._skipped_steps += self._trl.accelerator.optimizer_step_was_skipped

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        if self._steps and self._skipped_steps == self._steps:
            logger.warning(
                f"No weight has changed: the gradients of all {self._steps} step(s) overflowed in float16. The first "
                f"few of a run often do, so train for longer. If that does not help: {_REMEDY}"
            )
