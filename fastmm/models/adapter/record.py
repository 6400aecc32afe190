"""The record of what an adapter was trained on, which is stored beside it. PEFT ignores these files.

It names the base weights and their precision, and lists the changes that were made to them after loading (added
tokens and merged adapters), so that those can be replayed.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import peft
import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastmm.models.structure import ModelStructure

RECORD_NAME = "fastmm_adapter.json"
FORMAT = 1

Settings: TypeAlias = dict[str, Any]  # a JSON object
TOKENS = "added tokens"
MERGE = "merged adapter"


@dataclass(frozen=True)
class BaseWeights:
    """The identity of a base model's weights, which its name alone does not fix."""

    folder: str | None = None  # absolute, if they were on disk
    fingerprint: str | None = None  # of that folder's weights
    revision: str | None = None  # the commit, if they were on the hub
    subfolder: str | None = None  # of that repository


@dataclass(frozen=True)
class AdapterRecord:
    """What an adapter was trained on. Its processor lies beside it, in transformers' own files."""

    base_name: str | None  # as in adapter_config.json. If the user edits it there, `base` no longer applies
    base: BaseWeights
    quantization: Settings | None
    dtype: str | None = None  # only if the user chose one. Otherwise each machine uses its fastest
    config: Settings = field(default_factory=dict)  # the settings of the model's config that the user gave
    changes: list[Settings] = field(default_factory=list)  # made to the base after loading it, in order

    def write(self, folder: Path) -> None:
        """Write the record into an adapter's folder."""
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=2, default=_as_json)
        (folder / RECORD_NAME).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "AdapterRecord":
        """Read a record's file."""
        without = "Or delete that file, and pass the settings that the adapter was trained with."
        try:
            stored = {**json.loads(path.read_text(encoding="utf-8"))}
            version = stored.pop("format")
            if version == FORMAT:
                return cls(**{**stored, "base": BaseWeights(**stored["base"])})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error!r}). Copy it again. {without}") from error
        raise ValueError(f"{path} has format {version}, and this fastmm reads {FORMAT}. Upgrade fastmm. {without}")


def _as_json(value: object) -> object:
    if isinstance(value, set):  # PEFT's target_modules
        return sorted(value)
    return str(value)


@dataclass(frozen=True)
class Change:
    """One change to the base. Its settings go into the record, and its tensors into a file of their own."""

    settings: Settings
    tensors: dict[str, Tensor]

    @property
    def kind(self) -> str:
        """`TOKENS` or `MERGE`."""
        return self.settings["kind"]

    def apply(self, base: PreTrainedModel) -> None:
        """Replay the change on a model that has no adapter."""
        if self.kind == MERGE:
            model = peft.get_peft_model(base, PeftConfig.from_peft_type(**self.settings["adapter_config"]))
            peft.set_peft_model_state_dict(model, dict(self.tensors))  # a copy, since an older PEFT pops entries
            model.base_model.merge_and_unload()
            return
        resize_vocabulary(base, self.settings["vocab_size"])
        tables = token_tables(base)
        with torch.no_grad():
            for name, rows in self.tensors.items():
                tables[name][self.settings["first_id"] :] = rows


def added_tokens(base: PreTrainedModel, first_id: int) -> Change:
    """Return the change that restores the vocabulary's size and its rows from `first_id` on, before any training."""
    rows = {}
    for name, table in token_tables(base).items():
        if table.is_floating_point() and not table.is_meta:
            rows[name] = _copy_to_cpu(table[first_id:])
    return Change({"kind": TOKENS, "vocab_size": vocab_size(base), "first_id": first_id}, rows)


def merged_adapter(model: PeftModel, name: str) -> Change:
    """Return the change that replays merging the adapter `name`. Call it before the merge."""
    config = {**model.peft_config[name].to_dict(), "base_model_name_or_path": None}
    weights = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    copies = {key: _copy_to_cpu(weight) for key, weight in weights.items()}
    return Change({"kind": MERGE, "adapter_config": config}, copies)


def vocab_size(base: PreTrainedModel) -> int:
    """Return the number of rows in the input embeddings."""
    return len(_without_adapter(base.get_input_embeddings()).get_parameter("weight"))


def resize_vocabulary(base: PreTrainedModel, size: int) -> None:
    """Give the embeddings and the head `size` rows. The caller fills the new ones."""
    if size != vocab_size(base):
        base.resize_token_embeddings(size, mean_resizing=False)


def token_tables(base: PreTrainedModel) -> dict[str, Tensor]:
    """Return the base's own tensors that have a row for each token."""
    layers = {
        "input": base.get_input_embeddings(),
        "output": base.get_output_embeddings(),
        "per_layer": getattr(ModelStructure(base).decoder, "embed_tokens_per_layer", None),  # Gemma 3n and 4
    }
    tables: dict[str, Tensor] = {}
    for role, layer in layers.items():
        if layer is not None:
            for name, table in _without_adapter(layer).named_parameters(recurse=False):
                tables[f"{role}.{name}"] = table
    return tables


def _without_adapter(layer: nn.Module) -> nn.Module:
    if isinstance(layer, AuxiliaryTrainingWrapper):
        layer = layer.original_module
    if isinstance(layer, BaseTunerLayer):
        return layer.get_base_layer()
    return layer


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()
