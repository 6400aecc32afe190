"""The record of what a run was trained with, which `fastmm train` keeps in each checkpoint."""

import ast
import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from fastmm import FastModel
from fastmm.cli.flags import Loading, Lora
from fastmm.cli.runs import digests
from fastmm.cli.runs.config import Command
from fastmm.prompts.settings import DEFAULT_MAX_SEQ_LENGTH

NAME = "fastmm_run.json"
FORMAT = 3  # format 2 has no number, and `older_runs.py` reads it

# Each value of the setting `precision`, and the flag that asks for it.
PRECISIONS = {"8-bit": "load_in_8bit", "16-bit": "load_in_16bit", "4-bit": "load_in_4bit"}
ADAPTIVE_SCHEDULES = ("reduce_lr_on_plateau", "greedy")  # whose settings are part of a checkpoint's state

# The settings that decide where and how fast a run goes, and what it reports. They are not recorded.
_NOT_OF_LEARNING = re.compile(
    r"output_dir|resume_from_checkpoint|report_to|run_name|project|debug|diagnose|on_bad_row|disable_tqdm|local_rank"
    r"|(log|logging|save|eval|hub|do|ddp|fsdp|trackio|include|skip|torch|vllm_server|use_transformers)(_.*)?"
    r"|.*(_eval|_eval_batch_size|_checkpointing|_checkpointing_kwargs|_token|_to_print|_to_hub.*|_eval_metrics)"
    r"|dataloader_(?!drop_last).*|use_cpu|use_cache|use_liger.*|accelerator_config|enable_jit_checkpoint|tf32"
    r"|load_best_model_at_end|metric_for_best_model|greater_is_better|prediction_loss_only|remove_unused_columns"
    r"|attn_implementation|device_map|trust_remote_code|load_in_.*"
)


@dataclass(frozen=True)
class RunRecord:
    """A run's settings. One that is absent is not known, and is not compared."""

    settings: dict[str, Any]  # by the name of their flag, and a few that are derived from flags
    contents: dict[str, str] = field(default_factory=dict)  # the digests of the settings that name files
    given: list[str] = field(default_factory=list)  # the settings that its command named
    began_in_script: bool = False  # its adapter is then loaded from the checkpoint, since no flags describe it

    def write(self, folder: Path) -> None:
        (folder / NAME).write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "RunRecord | None":
        """None for a folder of a script, or of an earlier release."""
        file = folder / NAME
        if not file.exists():
            return None
        try:
            stored = {**json.loads(file.read_bytes())}
            version = stored.pop("format", None)
            if version is None:
                return None
            if version == FORMAT:
                return cls(**stored)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} is damaged ({error!r}). Copy it again, or delete it.") from error
        raise ValueError(f"{file} has format {version}, and this fastmm reads {FORMAT}. Upgrade fastmm.")

    def differences(self, other: "RunRecord") -> list[str]:
        """The names of the settings that both know, and in which they differ. Files go by their content."""
        by_content = self.contents.keys() & other.contents.keys()
        names = [name for name in self.settings if name in other.settings and name not in by_content]
        changed_files = [name for name in sorted(by_content) if self.contents[name] != other.contents[name]]
        return changed_files + [name for name in names if self.settings[name] != other.settings[name]]


class RecordCallback(TrainerCallback):
    """Puts the record into each checkpoint, before that is published."""

    def __init__(self, record: RunRecord) -> None:
        self._record = record

    def write_to(self, checkpoint: Path) -> None:
        self._record.write(checkpoint)  # in every process, since any may be the one that saves at a stop

    def resume_from(self, checkpoint: Path | None) -> None:
        """The command has read the record already."""


def contents_of(command: Command, rows: Any, held_out: Any) -> dict[str, str]:
    """The digests of the files that a command reads. Held-out rows count only where they decide something."""
    job = command.job
    contents = {
        "model": digests.of_model(job.model),
        "data": digests.of_data(rows, job.data),
        "reward_code": digests.of_reward_code(job.reward),
    }
    if job.eval_data and command.args.metric_for_best_model:
        contents["eval_data"] = digests.of_data(held_out, job.eval_data)
    return {name: digest for name, digest in contents.items() if digest is not None}


def record_of(command: Command, row_count: int, contents: dict[str, str]) -> RunRecord:
    """A command's record, with the default of each flag that it leaves out."""
    job, args = command.job, command.args
    loading = (
        _defaults(FastModel.from_pretrained, Loading) | {"max_seq_length": DEFAULT_MAX_SEQ_LENGTH} | command.loading
    )
    adds_lora = not loading["full_finetuning"] and not Path(job.model, "adapter_config.json").exists()
    settings = {
        "model": job.model,
        "data": Path(job.data).name,
        "rows": row_count,
        "reward": list(map(_spelled, job.reward)),
        "precision": _precision(loading),
        **of_learning(loading | (lora_defaults() | command.lora if adds_lora else {})),
        **of_arguments(args.to_dict(), args.world_size),
    }
    given = [name for name in settings if name in command.flags]
    if command.loading.keys() & {*PRECISIONS.values(), "full_finetuning"}:
        given.append("precision")
    return RunRecord(settings, contents, given)


def of_arguments(arguments: Mapping[str, Any], processes: int) -> dict[str, Any]:
    """The settings to record of a `GRPOConfig`'s fields."""
    settings = of_learning(arguments)
    micro_batches = processes * settings["gradient_accumulation_steps"]
    settings["completions_per_step"] = micro_batches * settings["per_device_train_batch_size"]
    if settings["lr_scheduler_type"] in ADAPTIVE_SCHEDULES:
        settings["metric_for_best_model"] = arguments["metric_for_best_model"]
    return settings


def of_learning(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that bear on what is learned, as JSON holds them."""
    kept = {name: value for name, value in settings.items() if not _NOT_OF_LEARNING.fullmatch(name)}
    return json.loads(json.dumps(kept, default=str))


def lora_defaults() -> dict[str, Any]:
    return {"use_dora": False} | _defaults(FastModel.get_peft_model, Lora)


def _defaults(function: Any, flags: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: parameters[name].default for name in flags.__dataclass_fields__ if name in parameters}


def _precision(loading: Mapping[str, Any]) -> str:
    if loading["load_in_8bit"]:
        return "8-bit"
    is_unquantised = loading["load_in_16bit"] or loading["full_finetuning"] or loading["load_in_4bit"] is False
    return "16-bit" if is_unquantised else "4-bit"


def _spelled(reward: str) -> str:
    """One spelling of a `--reward`: a factory's call without its spacing, or a function without its file's folder."""
    if "(" in reward and reward.partition("(")[0].strip().isidentifier():
        return ast.unparse(ast.parse(reward.strip())).removesuffix("()")
    return Path(reward).name
