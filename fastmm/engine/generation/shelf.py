"""The prompts' share of the KV cache. Prompts of similar length lie on one shelf, so that little of it is padding."""

from torch import Tensor, nn

from fastmm.engine.prefill.prefill import Prefix
from fastmm.prompts.prompt import Prompt


class Shelf:
    """The keys and values of `count` prompts, padded on the left to `length`. `example` gives the other sizes."""

    def __init__(self, count: int, length: int, example: Prefix) -> None:
        self.length = length
        self.prompts: list[Prompt | None] = [None] * count
        self.prompt_lengths = [0] * count
        self.layers: dict[nn.Module, list[Tensor]] = {}  # keys and values: (prompts, key heads, length, width)
        for layer, record in example.layers.items():
            if "keys" in record:
                self.layers[layer] = [empty_cache(record[name], count, length) for name in ("keys", "values")]

    def store(self, index: int, prompt: Prompt, prefix: Prefix) -> None:
        """Put a prompt in one of the places."""
        self.prompts[index] = prompt
        for layer, tensors in self.layers.items():
            record = prefix.layers[layer]
            length = self.prompt_lengths[index] = record["keys"].shape[2]
            for held, name in zip(tensors, ("keys", "values"), strict=True):
                held[index, :, :-length] = 0
                held[index, :, -length:] = record[name][0]


def empty_cache(like: Tensor, count: int, positions: int) -> Tensor:
    """Return `(count, heads, positions, width)` zeros, for keys or values like these."""
    return like.new_zeros(count, like.shape[1], positions, like.shape[3])
