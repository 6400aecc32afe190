"""Sparing a long batch that is padded on the right its attention mask, whose size is the square of its length.

The engine pads nothing. This is for trainers that call the model themselves, as TRL's SFT on text does.
"""

from typing import Any

from torch import Tensor, nn

MAX_MASKED = 2048  # tokens in a row. Up to this, a batch keeps its mask


def drop_needless_masks(decoder: nn.Module) -> None:
    """Hook the decoder. It is safe to call again."""
    if _without_right_padding not in decoder._forward_pre_hooks.values():
        decoder.register_forward_pre_hook(_without_right_padding, with_kwargs=True)


def _without_right_padding(
    decoder: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]
) -> tuple[tuple[object, ...], dict[str, Any]]:
    """Under causal attention no token sees the padding that follows it, so only the padding's own states change."""
    mask = kwargs.get("attention_mask")
    if not (decoder.training and isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) > 1):
        return args, kwargs
    is_causal = not getattr(decoder.config, "use_bidirectional_attention", False)
    if is_causal and mask.shape[1] > MAX_MASKED and bool((mask[:, 1:] <= mask[:, :-1]).all()):
        return args, {**kwargs, "attention_mask": mask.new_ones(mask.shape)}
    return args, kwargs
