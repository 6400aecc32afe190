"""The size of what a model remembers of a sequence: keys and values for each token, and recurrent states."""

from dataclasses import dataclass, replace

import torch
from transformers import PretrainedConfig

from fastmm.engine.types import Prefix
from fastmm.utils.hf_compat import layer_configs

_WITHOUT_KEYS = ("linear_attention", "conv", "mamba", "moe", "mlp")


@dataclass(frozen=True)
class StateSize:
    """Bytes, over all the layers."""

    per_token: float  # of keys and values
    per_row: float  # of recurrent states
    vocabulary: int
    in_windows: float = 0  # the part of `per_token` that is in sliding-window layers
    window: int = 0

    @classmethod
    def of_config(cls, config: PretrainedConfig, dtype: torch.dtype) -> "StateSize":
        """Predict the size from a decoder's config, for a model that computes in `dtype`."""
        layers = layer_configs(config)
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(layers)
        per_token = per_row = in_windows = window = 0
        for layer, kind in zip(layers, kinds, strict=False):
            if kind == "linear_attention" and hasattr(layer, "linear_num_value_heads"):  # a delta net's, in fp32
                per_row += 4 * layer.linear_num_value_heads * layer.linear_key_head_dim * layer.linear_value_head_dim
            elif kind not in _WITHOUT_KEYS:
                size = 2 * attention_widths(layer)[1] * dtype.itemsize
                per_token += size
                if kind == "sliding_attention":
                    in_windows, window = in_windows + size, layer.sliding_window
        return cls(per_token, per_row, config.vocab_size, in_windows, window)

    def as_in(self, prefix: Prefix) -> "StateSize":
        """Correct the prediction by the states of a real prefill, which show what a config may not."""
        per_token = per_row = 0.0
        for record in prefix.layers.values():
            for tensor in record.values():
                if "keys" in record:
                    per_token += tensor.nbytes / tensor.shape[2]
                else:
                    per_row += tensor.nbytes
        return replace(self, per_token=per_token, per_row=per_row, in_windows=min(self.in_windows, per_token))

    def share(self, fraction: float) -> "StateSize":
        """Return the size in this fraction of the layers."""
        per_token, per_row, in_windows = (fraction * size for size in (self.per_token, self.per_row, self.in_windows))
        return replace(self, per_token=per_token, per_row=per_row, in_windows=in_windows)

    def own_keys(self, tokens: int) -> float:
        """Return the bytes of a row's own keys and values. A sliding window's stop at the first size that holds it."""
        return (self.per_token - self.in_windows) * tokens + self.in_windows * min(tokens, 2 * self.window or tokens)


def attention_widths(layer: PretrainedConfig) -> tuple[int, int]:
    """Return the width of all a layer's query heads, and that of all its key heads. A model such as Mamba has none."""
    if not hasattr(layer, "num_attention_heads"):
        return 0, 0
    width = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    key_heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    return width * layer.num_attention_heads, width * key_heads
