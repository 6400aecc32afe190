"""What a model in memory was made from, and storing that beside its adapters.

Every way to save an adapter ends in `PeftModel.save_pretrained`, whoever made the `PeftModel`, so that method is
wrapped. It does more only for a model that fastmm has loaded or trained.
"""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel, Trainer

from fastmm.models.adapter.record import (
    AdapterRecord,
    BaseWeights,
    Change,
    Settings,
    added_tokens,
    merged_adapter,
    token_tables,
    vocab_size,
)
from fastmm.models.structure import ModelStructure
from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import warn_once
from fastmm.utils.patching import on_demand, patch, put

_SAVING = on_demand(
    "peft.PeftModel.save_pretrained", "Save the processor and a record of the base model beside a fastmm adapter."
)
_MERGING = on_demand(
    "peft.PeftModel.merge_and_unload and unload", "Note what is merged into a fastmm base model, for later adapters."
)


@dataclass
class Origin:
    """What a base model was loaded from and with, and what has been merged into it since."""

    weights: BaseWeights
    processor: Processor  # the user's own object, so that what they set on it later is saved too
    first_added_id: int  # the checkpoint has the rows of the tokens before this one
    stored_sizes: tuple[int, int] | None  # of the checkpoint's embeddings and tokenizer, while these may be unchanged
    padding_side: str | None = None  # the checkpoint's own, where the loader has replaced it
    dtype: str | None = None
    config: Settings = field(default_factory=dict)
    merges: list[Change] = field(default_factory=list)  # and the tokens that were added before each

    def changes(self, base: PreTrainedModel) -> list[Change]:
        """Return the merges and added tokens that turn the checkpoint into `base`, in order."""
        if sizes(base, self.processor) == self.stored_sizes:
            return list(self.merges)
        return [*self.merges, added_tokens(base, self.first_added_id)]


def sizes(base: PreTrainedModel, processor: Processor) -> tuple[int, int]:
    """Return the lengths of the embeddings and of the tokenizer. The first often has spare rows."""
    return vocab_size(base), len(tokenizer_of(processor))


def first_spare_id(base: PreTrainedModel, tokens: int) -> int:
    """Return the first id that is past these many tokens, or past the end of one of the model's tables."""
    return min(tokens, *map(len, token_tables(base).values()))


def origin_of(model: nn.Module) -> Origin | None:
    """Return the origin of a model that fastmm has loaded or trained."""
    return getattr(ModelStructure(model).base, "fastmm_origin", None)


def set_origin(base: PreTrainedModel, origin: Origin) -> None:
    """From now on, store `origin` beside each adapter of `base`."""
    base.fastmm_origin = origin
    patch(PeftModel, "save_pretrained", _SAVING, _save_with_record)
    put(PeftModel, "merge_and_unload", _MERGING, merge_and_unload)  # PEFT has these two only by way of `__getattr__`
    put(PeftModel, "unload", _MERGING, unload)


def default_processor(model: nn.Module | str, given: Processor | None) -> Processor | None:
    """Return `given`, or else the loader's processor. A trainer would load a fresh one, without the user's settings."""
    if given is not None or isinstance(model, str):
        return given
    origin = origin_of(model)
    return origin.processor if origin else None


def follow_trainer(trainer: Trainer, processor: Processor) -> None:
    """Note the processor that a trainer's model learns with, which need not be the one that it was loaded with."""
    base = ModelStructure(trainer.model).base
    origin = origin_of(base)
    if origin is None and not isinstance(trainer.model, PeftModel):
        return
    if origin is None:  # any token that is not of the tokenizer's own vocabulary may be the user's
        first_added_id = first_spare_id(base, tokenizer_of(processor).vocab_size)
        weights = BaseWeights(revision=getattr(base.config, "_commit_hash", None))
        if base.name_or_path and Path(base.name_or_path).is_dir():
            weights = BaseWeights(folder=str(Path(base.name_or_path).resolve()))
        set_origin(base, Origin(weights, processor, first_added_id, stored_sizes=None))
    elif processor is not tokenizer_of(origin.processor):
        origin.processor = processor

    # During a run, the trainer uploads `output_dir`, into which it copies only PEFT's own files from each checkpoint.
    if trainer.args.push_to_hub and trainer.args.should_save and isinstance(trainer.model, PeftModel):
        write_record(trainer.model, trainer.model.active_adapter, Path(trainer.args.output_dir))


def change_file(index: int) -> str:
    """Return the name of the file with a change's tensors. A trainer would take a subfolder for another adapter."""
    return f"fastmm_base_change_{index}.safetensors"


def write_record(model: PeftModel, adapter: str, folder: Path) -> None:
    """Write the record, the changes to the base and the processor into an adapter's folder."""
    origin = origin_of(model)
    if origin is None:
        return
    base = model.get_base_model()
    changes = origin.changes(base)
    _note_what_needs_a_merge(base, model.peft_config[adapter], origin)
    folder.mkdir(parents=True, exist_ok=True)
    for index, change in enumerate(changes):
        save_file(change.tensors, folder / change_file(index))
    origin.processor.save_pretrained(folder)
    AdapterRecord(
        base_name=model.peft_config[adapter].base_model_name_or_path,
        base=origin.weights,
        quantization=quantization_of(base),
        dtype=origin.dtype,
        config=origin.config,
        changes=[change.settings for change in changes],
    ).write(folder)


def quantization_of(base: PreTrainedModel) -> Settings | None:
    """Return the settings that the model's weights were quantised with."""
    config = getattr(base.config, "quantization_config", None)
    if config is None or isinstance(config, dict):
        return config
    return json.loads(config.to_json_string(use_diff=False))


def merge_and_unload(
    model: PeftModel, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
) -> nn.Module:
    """Merge adapters into the base, and return that, as PEFT does. A later adapter's folder will hold them too."""
    names = model.active_adapters if adapter_names is None else adapter_names
    return _noting_merges(
        model, names, lambda: model.base_model.merge_and_unload(progressbar, safe_merge, adapter_names)
    )


def unload(model: PeftModel) -> nn.Module:
    """Return the base without its adapters, as PEFT does. Those that are already merged stay in its weights."""
    return _noting_merges(model, [], model.base_model.unload)


def _noting_merges(model: PeftModel, to_merge: list[str], remove_adapters: Callable[[], nn.Module]) -> nn.Module:
    origin = origin_of(model)
    if origin is None:
        return remove_adapters()
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    merged = [name for layer in layers for name in layer.merged_adapters]
    names = dict.fromkeys([*merged, *to_merge])
    if not names:
        return remove_adapters()

    changes = origin.changes(model.get_base_model()) + [merged_adapter(model, name) for name in names]
    base = remove_adapters()
    origin.merges = changes
    if quantization_of(base) is not None:
        warn_once("Merging into quantised weights rounds much of the training away. save_pretrained_merged keeps it.")
    return base


def _note_what_needs_a_merge(base: PreTrainedModel, config: PeftConfig, origin: Origin) -> None:
    """Warn of changes to the base's weights that loading the adapter's folder may not reproduce."""
    if origin.merges:
        warn_once(
            "This adapter was trained after another was merged into its base. That one is saved with it, and "
            "FastModel.from_pretrained merges it again. Plain PEFT does not: use save_pretrained_merged for that."
        )
    if getattr(base, "fastmm_full_finetuning", False):
        warn_once(
            "This adapter's base was loaded with full_finetuning=True, and what that has learned is not in the "
            "adapter's folder. Use save_pretrained_merged."
        )
    start = getattr(config, "init_lora_weights", None)
    if str(start).startswith("pissa_niter"):
        warn_once(
            f"init_lora_weights={start!r} changes the base at random, and does so differently when this adapter is "
            "loaded. Keep this run with save_pretrained_merged, and use 'pissa' for adapters that come back exactly."
        )


def _save_with_record(model: PeftModel, save: Callable[..., None], *args: object, **kwargs: object) -> None:
    save(*args, **kwargs)
    given = inspect.signature(save).bind(*args, **kwargs).arguments
    if not given.get("is_main_process", True):
        return
    top = Path(given["save_directory"])
    for name in given.get("selected_adapters") or model.peft_config:
        write_record(model, name, top if name == "default" else top / name)
