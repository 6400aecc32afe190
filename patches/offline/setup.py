"""Building a trainer of given completions, and deciding what reads its rows and what runs its model."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from datasets import Dataset
from transformers import Trainer, TrainingArguments

from fastmm.data.rows import as_dataset
from fastmm.data.survey import media_in, undecoded_rows
from fastmm.models.adapter.origin import default_processor, follow_trainer
from fastmm.patches.offline import sft
from fastmm.patches.offline.adapter import OfflineAdapter
from fastmm.patches.offline.rows import DialogueLoader
from fastmm.patches.offline.state import OfflineRun
from fastmm.patches.trainer import building, sharding
from fastmm.patches.trainer.arguments import Keywords, with_settings
from fastmm.patches.trainer.rows import input_settings
from fastmm.prompts.settings import recorded_inputs
from fastmm.sft.collator import VisionDataCollator, record_sft_inputs
from fastmm.sft.examples import RowCollator
from fastmm.sft.preferences import LabelCollator, PairCollator
from fastmm.utils.logging import warn_once
from fastmm.utils.scoped import override_attr

DATASETS = ("train_dataset", "eval_dataset")

_READS_ROWS = "fastmm_reads_rows"
_READ_BY_TRL = ("input_ids", "text", "messages", "completion")
_NOT_ON_THE_ENGINE = {"use_liger_kernel": "fastmm's own chunked log-probs run instead"}
_NOT_WITH_MEDIA = {
    "packing": "no padding is computed, and each row stays whole",
    "padding_free": "no padding is computed",
    "precompute_ref_log_probs": "the reference reads each prompt once in its step, on the policy's encoded media",
}


def build(trainer: Trainer, init: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """Run TRL's `__init__` on translated arguments. SFT on text, or with the user's own collator, stays TRL's."""
    trl = OfflineAdapter(trainer)
    is_sft = trl.method == "SFT"
    given = _bound(trl, init, args, kwargs)
    collator = given.get("data_collator")
    processor = given["processing_class"] = default_processor(given["model"], given.get("processing_class"))
    reads_rows = type(collator) is VisionDataCollator or (collator is None and _needs_reading(given, is_sft))
    if not reads_rows:
        keeps_rows = isinstance(collator, RowCollator) or sft.skips_preparation(given.get("args"))
        given.update({name: _as_datasets(given[name], keeps_rows, collator) for name in DATASETS if name in given})
    if is_sft:
        sft.translate(trl.module, given, reads_rows)
    if reads_rows:
        _leave_rows_to_fastmm(trainer, trl, given)

    technique = sharding.unsupported_technique(given.get("args"), given["model"])
    on_the_engine = technique is None and (reads_rows or not is_sft)
    if on_the_engine:
        trainer.fastmm = None
        building.switch_off(given.get("args") if trl.is_edited else None, _NOT_ON_THE_ENGINE)
    elif reads_rows:
        warn_once(f"fastmm's engine cannot run under {technique}, so batches run padded, and a bad row stops the run.")

    with ExitStack() as stack:
        if reads_rows and hasattr(given["args"], "assistant_only_loss"):  # fastmm's collator needs no special template
            stack.enter_context(override_attr(given["args"], "assistant_only_loss", False))
        trainer.fastmm_is_given_a_reference = given.get("ref_model") is not None
        init(**given)
    if reads_rows:
        trainer.data_collator = collator or _collator(trainer, trl)
    if reads_rows and trl.method == "KTO":  # TRL shuffles as it tokenizes, and then needs that order for its KL rows
        trainer.args.train_sampling_strategy = "random"
    if is_sft:
        sft.finish(trainer, is_given_a_collator=collator is not None)
    if on_the_engine:
        attach(trainer)
        return
    if isinstance(collator := trainer.data_collator, RowCollator):
        processor = collator.processor
        collator.inherit_settings(recorded_inputs(processor), **input_settings(trl.args))
    record_sft_inputs(trainer, processor or trl.processor)
    follow_trainer(trainer, processor or trl.processor)


def read_rows_with_fastmm(args: TrainingArguments) -> None:
    """Have fastmm's collator read text too, as `generate` does. TRL would cut a long row, and needs its own layouts."""
    setattr(args, _READS_ROWS, True)


def attach(trainer: Trainer) -> None:
    """Prepare the trainer's model for the engine, and put an `OfflineRun` beside it, unless it has one."""
    if trainer.fastmm is not None:
        return
    trl = OfflineAdapter(trainer)
    technique = sharding.Sharding.of(trl)
    policy = building.make_policy(trainer, trl)
    loader = None
    if isinstance(trl.collator, RowCollator):
        loader = DialogueLoader(trl, trl.collator)
        trl.accelerator.dataloader_config.dispatch_batches = False  # each process reads its own rows of a stream
    building.attach(trainer, OfflineRun(trl=trl, policy=policy, sharding=technique, row_loader=loader))


def _bound(trl: OfflineAdapter, init: Callable[..., None], args: tuple[object, ...], kwargs: Keywords) -> Keywords:
    """Return the arguments by name. `tokenizer`, and those that are now in the config, go where they belong."""
    if "tokenizer" in kwargs:
        if kwargs.get("processing_class") is not None:
            raise TypeError("tokenizer is the older name of processing_class. Give one of them.")
        kwargs["processing_class"] = kwargs.pop("tokenizer")
    if trl.method == "SFT" and "max_seq_length" in kwargs:
        kwargs["max_length"] = kwargs.pop("max_seq_length")
    signature = inspect.signature(init)
    former = (kwargs.keys() - signature.parameters.keys()) & trl.config_class.__dataclass_fields__.keys()
    moved = {name: value for name in former if (value := kwargs.pop(name)) is not None}
    given = signature.bind(*args, **kwargs).arguments
    if moved:
        given["args"] = with_settings(trl.config_class, given.get("args"), moved)
    return given


def _needs_reading(given: Keywords, is_sft: bool) -> bool:
    """Whether fastmm's collator should read the rows: they have media, or a layout that TRL would not take."""
    first = next(undecoded_rows(given.get("train_dataset")), {})
    is_answered = "prompt" in first and "answer" in first and first.keys().isdisjoint(_READ_BY_TRL)
    if hasattr(given.get("args"), _READS_ROWS) or (is_sft and is_answered and not given.get("formatting_func")):
        return True
    processor, wants_text = given["processing_class"], getattr(given.get("args"), "use_vision", None) is False
    if is_sft and ("input_ids" in first or not (processor is None or hasattr(processor, "tokenizer") or wants_text)):
        return False
    if "image" in first or "images" in first:  # which TRL would not take for text, even if they are empty
        return True
    if is_sft and (given.get("formatting_func") or first.keys().isdisjoint(("messages", "conversations", "prompt"))):
        text = str(first.get(getattr(given.get("args"), "dataset_text_field", "text"), ""))
        placeholders = (getattr(processor, f"{kind}_token", None) for kind in ("image", "video", "audio"))
        if not any(str(token) in text for token in placeholders if token):
            return False
    return any(media_in(given.get(name)) for name in DATASETS)


def _leave_rows_to_fastmm(trainer: Trainer, trl: OfflineAdapter, given: Keywords) -> None:
    """Keep TRL from tokenizing the rows or dropping their columns. fastmm's collator needs the finished trainer."""
    settings: dict[str, Any] = {"remove_unused_columns": False}
    if getattr(given.get("args"), "ddp_find_unused_parameters", None) is None:  # a step may lack a medium
        settings["ddp_find_unused_parameters"] = True
    args = given["args"] = with_settings(trl.config_class, given.get("args"), settings)
    building.switch_off(args, _NOT_WITH_MEDIA)
    given.update({name: as_dataset(given[name]) for name in DATASETS if name in given})
    if given.get("data_collator") is None:
        given["data_collator"] = list
    trainer._prepare_dataset = lambda rows, *args, **kwargs: rows


def _collator(trainer: Trainer, trl: OfflineAdapter) -> RowCollator:
    args = trl.args
    length = None if hasattr(args, "max_length_is_default") else args.max_length
    if trl.method == "DPO":
        return PairCollator(trl.model, trl.processor, None, max_seq_length=length)
    if trl.method == "KTO":
        return LabelCollator(trl.model, trl.processor, trainer.calculate_KL, max_seq_length=length)
    return VisionDataCollator(
        trl.model,
        trl.processor,
        length,
        train_on_responses_only=args.assistant_only_loss,
        completion_only_loss=args.completion_only_loss is not False,
        dataset_text_field=args.dataset_text_field,
    )


def _as_datasets(rows: object, keeps_rows: bool, collator: object) -> object:
    """Let the datasets be plain lists. With `keeps_rows`, TRL does not tokenize them, and they stay as written."""
    if isinstance(rows, dict):
        return {name: _as_datasets(split, keeps_rows, collator) for name, split in rows.items()}
    if isinstance(rows, (list, tuple)):
        return as_dataset(rows) if keeps_rows else Dataset.from_list(list(rows))
    return as_dataset(rows) if isinstance(collator, RowCollator) else rows
