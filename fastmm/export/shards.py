"""Writing a stream of tensors as safetensors shards, while holding only one shard in memory."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

NamedTensor = tuple[str, Tensor]


def write_shards(tensors: Iterable[NamedTensor], folder: Path, shard_bytes: int) -> None:
    """Write the files under transformers' names, with an index if there are several."""
    shard: dict[str, Tensor] = {}
    names_by_shard: list[list[str]] = []
    total_bytes = 0
    held_bytes = 0

    def flush() -> None:
        save_file(shard, folder / str(len(names_by_shard)), {"format": "pt"})  # its final name needs the count
        names_by_shard.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and held_bytes + tensor.nbytes > shard_bytes:
            flush()
            held_bytes = 0
        is_repeat = any(other.data_ptr() == tensor.data_ptr() for other in shard.values())
        if is_repeat or tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = tensor.clone()  # safetensors refuses tensors that share memory
        shard[name] = tensor
        total_bytes += tensor.nbytes
        held_bytes += tensor.nbytes
    flush()
    _name_shards(folder, names_by_shard, total_bytes)


def _name_shards(folder: Path, names_by_shard: list[list[str]], total_bytes: int) -> None:
    count = len(names_by_shard)
    if count == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map = {}
    for number, names in enumerate(names_by_shard):
        file = f"model-{number + 1:05}-of-{count:05}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map.update(dict.fromkeys(names, file))
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
