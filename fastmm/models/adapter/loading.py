"""Loading a stored adapter onto its base, after replaying the recorded changes to that base."""

from collections import defaultdict
from collections.abc import Iterable

import peft
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from fastmm.models.adapter.origin import Origin, change_file, first_spare_id, sizes
from fastmm.models.adapter.record import MERGE, RECORD_NAME, TOKENS, Change, resize_vocabulary
from fastmm.models.loading.source import Location, ModelSource
from fastmm.utils.hf_compat import HOLDERS, Processor, core_name, tokenizer_of
from fastmm.utils.logging import warn_once

_PREFIX = "base_model.model."  # of each key in an adapter's file


def restore_base(base: PreTrainedModel, processor: Processor, source: ModelSource) -> Origin:
    """Replay the changes in the adapter's record on a freshly loaded base, and return the base's `Origin`."""
    tokenizer = tokenizer_of(processor)
    origin = Origin(source.identity, processor, first_spare_id(base, len(tokenizer)), sizes(base, processor))
    origin.padding_side = tokenizer.padding_side
    if source.adapter is None:
        return origin
    if source.record is None:
        if source.adapter.file("tokenizer_config.json"):  # which may have added tokens
            origin.first_added_id, origin.stored_sizes = first_spare_id(base, tokenizer.vocab_size), None
        return origin

    changes = []
    for index, settings in enumerate(source.record.changes):
        path = source.adapter.file(change_file(index))
        if path is None:
            raise ValueError(
                f"{source.adapter.name} lacks {change_file(index)}, which holds the {settings['kind']} that "
                f"{RECORD_NAME} lists. Copy the adapter's whole folder."
            )
        change = Change(settings, load_file(path))
        change.apply(base)
        changes.append(change)
        if change.kind == TOKENS:
            origin.first_added_id, origin.stored_sizes = settings["first_id"], None
        elif change.kind == MERGE:
            origin.merges = list(changes)
    return origin


def load_adapter(base: PreTrainedModel, adapter: Location) -> PeftModel:
    """Load an adapter as trainable. Raise if one of its LoRA weights matches no layer."""
    config = PeftConfig.from_pretrained(adapter.name, **adapter.given_access)
    stored = peft.load_peft_weights(adapter.name, device="cpu", **adapter.given_access)
    renames = _find_renames(base, stored)
    weights = {_PREFIX + _renamed(key.removeprefix(_PREFIX), renames): value for key, value in stored.items()}
    key_mapping = None
    if renames:
        _rename_layers(config, weights, renames)
        key_mapping = {"^" + old.replace(".", r"\.") + r"\.": f"{new}." for old, new in renames.items()}
    _fit_vocabulary(base, weights)
    model = PeftModel.from_pretrained(
        base, adapter.name, is_trainable=True, config=config, key_mapping=key_mapping, **adapter.given_access
    )

    result = peft.set_peft_model_state_dict(model, weights)  # again, because only this call reports mismatches
    unused = [key.removeprefix(_PREFIX) for key in result.unexpected_keys if ".lora_" in key]
    if unused:
        raise ValueError(
            f"The adapter in {adapter.name} has {len(unused)} weight(s) that fit no layer of {base.name_or_path}, such "
            f"as {unused[0]}. Check base_model_name_or_path in its adapter_config.json, or use the versions of "
            "transformers and PEFT that trained it."
        )
    absent = [key.removeprefix(_PREFIX) for key in result.missing_keys if ".lora_" in key]
    if absent:
        warn_once(
            f"The adapter in {adapter.name} lacks {len(absent)} weight(s), such as {absent[0]}. They start untrained."
        )
    return model


def _find_renames(base: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """Return `{stored prefix: current prefix}` for layers that another release of transformers named differently."""
    by_core = defaultdict(list)
    for name, _ in base.named_modules():
        parts = name.split(".")
        if parts[-1] not in HOLDERS:
            by_core[core_name(parts)].append(parts)

    renames = {}
    for key in keys:
        old = key.removeprefix(_PREFIX).split(".")
        while old and core_name(old) not in by_core:
            old.pop()
        matches = by_core.get(core_name(old), [])
        if len(matches) != 1 or old in matches:
            continue
        new = list(matches[0])
        while len(old) > 1 and len(new) > 1 and old[-2:] == new[-2:]:
            del old[-1], new[-1]
        renames[".".join(old)] = ".".join(new)
    return renames


def _renamed(name: str, renames: dict[str, str]) -> str:
    for old, new in renames.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def _rename_layers(config: PeftConfig, weights: dict[str, Tensor], renames: dict[str, str]) -> None:
    """Rewrite the config's module names and patterns, which refer to the old layer names."""
    targets = {key.removeprefix(_PREFIX).partition(".lora_")[0] for key in weights if ".lora_" in key}
    if targets and not getattr(config, "target_parameters", None):
        config.target_modules = targets
    if getattr(config, "modules_to_save", None):
        config.modules_to_save = [_renamed(name, renames) for name in config.modules_to_save]
    for field in ("rank_pattern", "alpha_pattern"):
        pattern = getattr(config, field, None)
        if pattern:
            setattr(config, field, {_renamed(name, renames): value for name, value in pattern.items()})


def _fit_vocabulary(base: PreTrainedModel, weights: dict[str, Tensor]) -> None:
    """Resize the base's vocabulary to the embeddings in an adapter's file, for an adapter that has no record."""
    for name, module in base.named_modules():
        if module is base.get_input_embeddings():
            for key in (f"{_PREFIX}{name}.weight", f"{_PREFIX}{name}.base_layer.weight"):
                if key in weights:
                    resize_vocabulary(base, len(weights[key]))
