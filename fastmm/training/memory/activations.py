"""The bytes that one pass holds on a GPU at its peak. Every layer is checkpointed, so that is one layer's worth.

Each term counts tensors of one width for each token. The tests compare the sums with counted allocations.
"""

from dataclasses import dataclass

import torch

from fastmm.engine.attention.tiles import TILE, is_long
from fastmm.kernels.logprobs import MAX_TILE_COLUMNS, TILE_ELEMENTS
from fastmm.training.memory.shapes import ModelSize

FLOAT = 4  # bytes
# transformers' delta rule works in fp32, on this many tensors as wide as its values: without a graph, and with one.
_DELTA_RULE_TENSORS = {False: 14, True: 26}


@dataclass(frozen=True)
class Activations:
    """Those of one model, which computes in `dtype`."""

    model: ModelSize
    dtype: torch.dtype
    is_quantised: bool

    @property
    def number(self) -> int:
        """The bytes of one number in a product."""
        return self.dtype.itemsize

    @property
    def stream(self) -> int:
        """The bytes of one token of the residual stream, which an fp16 model holds in fp32."""
        return self.model.width * (FLOAT if self.dtype == torch.float16 else self.number)

    @property
    def state(self) -> int:
        """The bytes of one token's hidden state."""
        return self.model.width * self.number

    def forward(self, tokens: int, keys: int = 0) -> float:
        """A pass without a backward, in which attention also has copies of this many keys of prompts."""
        model, tile = self.model, TILE if is_long(tokens) else tokens
        around = tokens * (2 * self.stream + 2 * self.state)
        attention = tokens * self.number * 4 * (model.query_width + model.key_width) + keys * self._copied_key
        mlp = tokens * self.stream + tile * self.number * 3 * model.mlp_width + self._dequantised
        recurrence = tile * FLOAT * _DELTA_RULE_TENSORS[False] * model.recurrent_width
        return around + max(attention, mlp, recurrence)

    def backward(self, tokens: int, keys: int = 0) -> float:
        """A layer that is computed again with its graph, and the gradients within it."""
        model, tile = self.model, TILE if is_long(tokens) else tokens
        around = tokens * (3 * self.stream + self.state)
        queries = tokens * model.query_width
        saved_by_attention = self.number * (5 * queries + tokens * model.key_width) + keys * self._copied_key
        attention = saved_by_attention + (4 * self.number + FLOAT) * queries + keys * self._copied_key
        mlp = tokens * (self.stream + self.state) + tile * self.number * 6 * model.mlp_width + self._dequantised
        recurrence = tile * FLOAT * _DELTA_RULE_TENSORS[True] * model.recurrent_width
        saved_by_mixer = saved_by_attention if tile < tokens else max(saved_by_attention, recurrence)
        return around + max(attention, saved_by_mixer + mlp, recurrence)

    def logprobs(self, tokens: int, with_gradient: bool) -> float:
        """The final states, their joined copy and their gradient in fp32, and two tiles of logits."""
        tiles = 2 * self.number * min(TILE_ELEMENTS["gpu"], tokens * MAX_TILE_COLUMNS)
        return tokens * (2 * self.state + with_gradient * FLOAT * self.model.width) + tiles

    def features(self, media_tokens: int) -> float:
        """What the encoder hands to the decoder."""
        return media_tokens * self.model.encoder.outputs * self.state

    def beside_the_decoder(self, media_tokens: int) -> float:
        """The pixels and the copies of the features that a prompt's forward holds while its decoder runs."""
        encoder = self.model.encoder
        return self.features(media_tokens) + media_tokens * (
            encoder.patches * encoder.pixels * self.number + self.state
        )

    def encoder(self, media_tokens: int, with_gradient: bool) -> float:
        """A layer of the encoder, on all these media at once."""
        encoder = self.model.encoder
        widths = 14 * encoder.width + 2 * encoder.mlp_width
        if with_gradient:
            widths = 14 * encoder.width + 4 * encoder.mlp_width
        return media_tokens * encoder.patches * self.number * (encoder.pixels + widths)

    def layer_inputs(self, tokens: int, trained_media_tokens: int) -> float:
        """What checkpointing keeps until the backward: the input of each layer, and what is saved between them."""
        encoder = self.model.encoder
        in_layers = encoder.width * (encoder.layers + 1) * self.stream / self.model.width
        in_projectors = 4 * self.number * encoder.outputs * encoder.width
        in_encoder = encoder.patches * (self.number * encoder.pixels + in_layers + in_projectors)
        return tokens * self.stream * (self.model.config.num_hidden_layers + 1) + trained_media_tokens * in_encoder

    @property
    def _copied_key(self) -> int:
        """A prompt's key and value, joined to a row's own, and repeated for each query head."""
        return 2 * self.number * self.model.query_width

    @property
    def _dequantised(self) -> int:
        """The MLP's gate and up weights, which are the widest that are dequantised at once."""
        return self.is_quantised * 2 * self.model.mlp_width * self.state
