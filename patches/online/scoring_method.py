"""`ScoringMethod`: how a release of TRL calls the method that computes log-probs, and what it expects back."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from fastmm.patches.online.edits import LOGPROBS
from fastmm.patches.rewriter.ast_edits import NoMatch
from fastmm.utils.patching import PatchError

_CARRIERS = ("pixel_values", "images")

# The parameters of TRL's scoring method: those that come first in every release, the options that fastmm implements,
# and those that describe the media, which the samples replace.
_SCORING_INPUTS = ("model", "input_ids", "attention_mask", "logits_to_keep")
_SCORING_OPTIONS = ("batch_size", "compute_entropy", "compute_aux_loss", "sampling_mask")
_SCORING_MEDIA = (
    *("image_grid_thw", "image_position_ids", "image_sizes", "mm_token_type_ids", "num_images", "num_tiles"),
    *("pixel_attention_mask", "pixel_position_ids", "spatial_shapes", "token_type_ids"),
)


def carrier_of(trainer_class: type) -> str:
    """Return the name under which TRL keeps a batch's images, and passes them to its scoring method."""
    signature = inspect.signature(getattr(trainer_class, LOGPROBS))
    for name in _CARRIERS:
        with suppress(TypeError):
            signature.bind_partial(**{name: None})
            return name
    raise NoMatch(f"it could not pass its samples to {LOGPROBS}, which takes neither {' nor '.join(_CARRIERS)}")


class ScoringMethod:
    """The parameters and the results of one trainer class's method."""

    def __init__(self, trainer_class: type) -> None:
        self.carrier = carrier_of(trainer_class)
        self._parameters = inspect.signature(getattr(trainer_class, LOGPROBS)).parameters

    def arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        """Return the arguments of a call of the scoring method, by name."""
        names = list(self._parameters)[1:]
        if "args" in names:  # the method only forwards them
            names = list(_SCORING_INPUTS)
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def request(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that fastmm implements. One that it does not know is refused if it is switched on."""
        request = {}
        for name, value in arguments.items():
            if name in (*_SCORING_INPUTS, *_SCORING_OPTIONS):
                request[name] = value
            elif name not in (self.carrier, *_SCORING_MEDIA) and value is not None and value is not False:
                raise PatchError(
                    f"fastmm cannot score with `{name}`, an argument of {LOGPROBS} that it does not know. "
                    "Switch off the setting that needs it, or pip install --upgrade fastmm-trl."
                )
        return request

    def results(self, logprobs: Tensor, entropies: Tensor | None, aux_loss: Tensor | None) -> tuple[Any, ...]:
        """Return what this release's scoring method returns."""
        if "compute_aux_loss" in self._parameters:
            return logprobs, entropies, aux_loss
        return logprobs, entropies
