"""The size of what a model remembers of a sequence: keys and values for each token, and recurrent states."""

from dataclasses import dataclass, replace

import torch
from transformers import PretrainedConfig

from fastmm.engine.types import Prefix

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
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        in_a_layer = 2 * heads * width * dtype.itemsize
        value_heads = getattr(config, "linear_num_value_heads", 0)
        delta_state = value_heads and value_heads * config.linear_key_head_dim * config.linear_value_head_dim * 4
        return cls(
            per_token=in_a_layer * sum(kind not in _WITHOUT_KEYS for kind in kinds),
            per_row=delta_state * kinds.count("linear_attention"),
            vocabulary=config.vocab_size,
            in_windows=in_a_layer * kinds.count("sliding_attention"),
            window=getattr(config, "sliding_window", None) or 0,
        )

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
