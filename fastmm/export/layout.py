"""The weight files of a merged model: the names and shapes of its tensors, and its shards.

transformers renames, fuses and transposes tensors as it loads them, and cannot undo all of that. llama.cpp and vLLM
know only the published layout, so the names and shapes are taken from the files that the model was loaded from.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from fastmm.models.loading.source import ModelSource
from fastmm.utils import hf_compat

_NEVER_LOADED = re.compile(r"(talker|token2wav|code2wav|mtp)\.")
_QUANTIZATION_STATE = re.compile(r"\.(?:weight\.(?:\w*absmax|\w*quant_map|quant_state\..*)|SCB|weight_format)$")
NamedTensor = tuple[str, Tensor]


class SourceLayout:
    """The tensor names and shapes in a model's source files. Without such files, transformers' own names are used."""

    def __init__(self, base: PreTrainedModel, source: ModelSource | None) -> None:
        self._base = base
        self._files = source.weight_files() if source else []
        self._prefix = "thinker." if source and source.is_omni else ""
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._by_core: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in self._files:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    self._shapes[name] = tuple(file.get_slice(name).get_shape())
                    self._by_core[hf_compat.core_name(name.split("."))].append(name)

    def stored_name(self, name: str) -> str | None:
        """Return a tensor's name in the source, whose container modules may differ, or None if it is not there."""
        if name in self._shapes:
            return name
        matches = self._by_core.get(hf_compat.core_name(name.split(".")), [])
        return matches[0] if len(matches) == 1 else None

    def arrange(self, tensors: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        """Yield the model's tensors in the source's layout, and then the source's tensors that were never loaded."""
        written = set()
        for _, layer in groupby(tensors, _layer_of):  # a layer's tensors may be fused or split together
            own = dict(layer)
            closest = min(hf_compat.as_published(self._base, own), own, key=self._share_unknown)
            for name, value in closest.items():
                name = self._full_name(name)
                if value.ndim == 3 and value.shape != self._shapes.get(name) == value.mT.shape:  # fused experts
                    value = value.mT
                written.add(name)
                yield name, value.contiguous()
        yield from self._never_loaded(written)

    def _full_name(self, name: str) -> str:
        name = self._prefix + name.removeprefix(self._prefix)
        return self.stored_name(name) or name

    def _share_unknown(self, names: Iterable[str]) -> float:
        unknown = [self._full_name(name) not in self._shapes for name in names]
        return sum(unknown) / len(unknown)

    def _never_loaded(self, written: set[str]) -> Iterator[NamedTensor]:
        """Yield what else the source stores, such as an Omni model's talker or multi-token prediction layers.

        If a written tensor has a name that the source lacks, a leftover may be its untrained original. Then only the
        parts that are known to be never loaded are copied.
        """
        has_new_names = not written <= self._shapes.keys()
        layers = {name.rpartition(".")[0] for name in written}
        for path in self._files:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    layer, *quantization_state = _QUANTIZATION_STATE.split(name)
                    if name in written or (quantization_state and layer in layers):
                        continue
                    if has_new_names and (not _NEVER_LOADED.match(name) or hasattr(self._base, name.split(".")[0])):
                        continue
                    if quantization_state:
                        raise NotImplementedError(
                            f"{name} is quantised, but was never loaded. Train from the 16-bit checkpoint."
                        )
                    yield name, file.get_tensor(name)


def _layer_of(tensor: NamedTensor) -> str:
    name, _ = tensor
    numbered = re.match(r".*\.\d+\.", name)
    return numbered[0] if numbered else name


def write_shards(tensors: Iterable[NamedTensor], folder: Path, shard_bytes: int) -> None:
    """Write safetensors shards under transformers' file names, holding only one shard in memory."""
    names_by_shard: list[list[str]] = []
    total_bytes = 0
    for shard in _shards(tensors, shard_bytes):
        save_file(shard, folder / str(len(names_by_shard)), {"format": "pt"})  # its final name needs the count
        names_by_shard.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())

    if len(names_by_shard) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map = {}
    for number, names in enumerate(names_by_shard):
        file = f"model-{number + 1:05}-of-{len(names_by_shard):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map.update(dict.fromkeys(names, file))
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(tensors: Iterable[NamedTensor], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Yield each shard when it is full. The one dict is reused, so that a written shard is freed."""
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if shard and sum(other.nbytes for other in shard.values()) + tensor.nbytes > shard_bytes:
            yield shard
            shard.clear()
        is_repeat = any(other.data_ptr() == tensor.data_ptr() for other in shard.values())
        if is_repeat or tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = tensor.clone()  # safetensors refuses tensors that share memory
        shard[name] = tensor
    yield shard
