"""Taking a call of an encoder apart into one call for each medium, and putting the results together again.

An encoder reads each image, tile or video by itself, so that changes nothing. Three ways of packing them are known. A
call with any other tensor, as for audio, stays whole.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from fastmm.engine.prefill.host_cache import digest, flatten, unflatten

_BESIDE_EACH_IMAGE = {"pixel_attention_mask", "image_position_ids", "image_sizes"}
_BEFORE_THE_PROJECTOR = ("last_hidden_state", "hidden_states", "attentions")


@dataclass(frozen=True)
class EncoderCall:
    """A method that encodes media, and its arguments by name."""

    name: str
    method: Callable[..., object]
    arguments: Mapping[str, Any]

    def __call__(self) -> object:
        return self.method(**self.arguments)

    @property
    def key(self) -> tuple[str, bytes]:
        """The cache key. It ignores the padding that an image with `image_sizes` gets to match its neighbours."""
        arguments = dict(self.arguments)
        if arguments.get("image_sizes") is not None and isinstance(arguments.get("pixel_values"), Tensor):
            arguments["pixel_values"] = _without_padding(arguments["pixel_values"])
        return self.name, digest(arguments)

    def for_each_medium(self) -> list["EncoderCall"]:
        """Return the calls whose results `joined` makes into this one's."""
        pieces = _pieces(self)
        if not pieces:
            return [self]
        by_medium = [dict(zip(pieces, values, strict=True)) for values in zip(*pieces.values(), strict=True)]
        return [EncoderCall(self.name, self.method, {**self.arguments, **own}) for own in by_medium]

    def for_decoder(self) -> object:
        """Make the call, and leave out the states of the encoder's own layers, which are many times as large."""
        result = self()
        is_projected = self.name in ("get_image_features", "get_video_features")
        if not is_projected or not isinstance(result, ModelOutput) or getattr(result, "pooler_output", None) is None:
            return result
        declared = {field.name for field in fields(result)}
        kept = {name: value for name, value in vars(result).items() if name not in _BEFORE_THE_PROJECTOR}
        if "last_hidden_state" in result:  # some classes of output require it
            kept["last_hidden_state"] = torch.empty(0)
        slim = type(result)(**{name: value for name, value in kept.items() if name in declared})
        vars(slim).update(kept)
        return slim


def can_join(results: Sequence[object]) -> bool:
    """Whether the results differ only in how long their tensors are."""
    shapes = [[leaf.shape for leaf in flatten(result)[0] if isinstance(leaf, Tensor)] for result in results]
    has_scalars = not all(map(len, shapes[0]))
    return len(results) == 1 or (not has_scalars and len({tuple(shape[1:] for shape in own) for own in shapes}) == 1)


def joined(results: Sequence[Any]) -> object:
    """Put each tensor of the results end to end. Features that come as a list, with one for each medium, stay one."""
    if len(results) == 1:
        return results[0]
    leaves, layouts = zip(*map(flatten, results), strict=True)
    features = getattr(results[0], "pooler_output", None)
    listed = features if isinstance(features, (list, tuple)) else ()

    def join(column: tuple[Any, ...]) -> object:
        is_joined = isinstance(column[0], Tensor) and not any(column[0] is one for one in listed)
        return torch.cat(column) if is_joined else column[0]

    whole = unflatten(map(join, zip(*leaves, strict=True)), layouts[0])
    if listed:
        whole.pooler_output = type(listed)(one for result in results for one in result.pooler_output)
    return whole


def _pieces(call: EncoderCall) -> dict[str, Sequence[Tensor]]:
    """Cut each tensor of a call into its media, or return nothing if the packing is not known."""
    tensors = {name: value for name, value in call.arguments.items() if _has_tensors(value)}
    if not tensors or not all(isinstance(value, Tensor) for value in tensors.values()):
        return {}
    grids = [name for name in tensors if name.endswith("grid_thw")]
    if len(grids) == 1 and len(tensors) == 2:  # Qwen: all patches end to end, and the shape of each medium
        (patches,) = tensors.keys() - grids
        grid = tensors[grids[0]]
        return {patches: tensors[patches].split(grid.prod(1).tolist()), grids[0]: grid.split(1)}
    if call.name != "get_image_features" or tensors.keys() - _BESIDE_EACH_IMAGE != {"pixel_values"}:
        return {}
    axes = tensors["pixel_values"].ndim
    if axes == 4 or tensors.keys() & {"image_sizes", "image_position_ids"}:  # one entry for each image
        axis = 0
    elif axes == 5 and "pixel_attention_mask" in tensors:  # SmolVLM: (1, images, ...)
        axis = 1
    else:
        return {}
    if len({tensor.shape[: axis + 1] for tensor in tensors.values()}) > 1:
        return {}
    return {name: tensor.split(1, axis) for name, tensor in tensors.items()}


def _has_tensors(value: object) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in flatten(value)[0])


def _without_padding(pixels: Tensor) -> Tensor:
    for axis in range(1, pixels.ndim):
        used = pixels.movedim(axis, 0).flatten(1).any(1).nonzero()
        pixels = pixels.narrow(axis, 0, int(used[-1]) + 1 if len(used) else 1)
    return pixels
