"""The state that a recurrent layer, such as Qwen3.5's gated delta net, carries from a prompt to its completions."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class StateCache:
    """Answers a layer as transformers' cache would, but changes no tensor in place, so that gradients pass through."""

    before: Mapping[str, Tensor]  # empty at the start of a sequence
    after: MutableMapping[str, Tensor]

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """Given a state here, the layer would update it in place. Given none, it calls `update_conv_state`."""

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: Any
    ) -> Tensor:
        """Put the inputs that came before in front of `(rows, channels, tokens)`, and keep the last ones."""
        name = f"convolution {state_idx}"
        if name in self.before:
            inputs = torch.cat([self.before[name].to(inputs.dtype), inputs], 2)
        self.after[name] = pad(inputs, (conv_kernel_size - inputs.shape[2], 0))  # negative padding crops
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(f"recurrence {state_idx}")

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.after[f"recurrence {state_idx}"] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0
