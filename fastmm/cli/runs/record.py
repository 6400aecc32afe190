"""The record of what a run was trained with, which `fastmm train` keeps in each checkpoint."""

import ast
import inspect
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from fastmm import FastModel
from fastmm.cli.flags import LOADING, LORA, SELECTION
from fastmm.cli.runs import digests
from fastmm.cli.runs.config import RunConfig
from fastmm.prompts.settings import DEFAULT_MAX_SEQ_LENGTH, record_inputs, recorded_inputs
from fastmm.utils.hf_compat import Processor

RUN_RECORD = "fastmm_run.json"
FORMAT = 3  # format 2 has no number, and `older_runs.py` reads it

# Each value of the setting `precision`, and the flag that asks for it.
PRECISIONS = {"8-bit": "load_in_8bit", "16-bit": "load_in_16bit", "4-bit": "load_in_4bit"}
ADAPTIVE_SCHEDULES = ("reduce_lr_on_plateau", "greedy")  # a checkpoint's scheduler state holds their settings
STEP_OF_A_PROCESS = ("per_device_train_batch_size", "gradient_accumulation_steps")
DATA_SETTINGS = [name for name in SELECTION if name != "media_dir"]  # media are compared by content

# The settings that are not recorded, because they only affect a run's device, speed or logs.
_UNRECORDED = re.compile(
    r"output_dir|resume_from_checkpoint|report_to|run_name|project|debug|diagnose|on_bad_row|disable_tqdm|local_rank"
    r"|(log|logging|save|eval|hub|do|ddp|fsdp|trackio|include|skip|torch|vllm_server|use_transformers)(_.*)?"
    r"|.*(_eval|_eval_batch_size|_checkpointing|_checkpointing_kwargs|_token|_to_print|_to_hub.*|_eval_metrics)"
    r"|dataloader_(?!drop_last).*|use_cpu|use_cache|use_liger.*|accelerator_config|enable_jit_checkpoint|tf32"
    r"|load_best_model_at_end|metric_for_best_model|greater_is_better|prediction_loss_only|remove_unused_columns"
    r"|attn_implementation|device_map|trust_remote_code|load_in_.*|dataset_num_proc|teacher_model_name_or_path"
)


@dataclass(frozen=True)
class RunRecord:
    """The settings with which a run was trained. One that is absent is unknown, and is not compared."""

    settings: dict[str, Any]  # by the name of their flag, and a few that are derived from flags
    contents: dict[str, str] = field(default_factory=dict)  # the digests of the settings that name files
    given: list[str] = field(default_factory=list)  # the settings that its command named
    began_in_script: bool = False  # its adapter is then loaded from the checkpoint, since no flags describe it

    @property
    def processes(self) -> int:
        """How many processes the run has."""
        micro_batch, micro_batches = (self.settings[name] for name in STEP_OF_A_PROCESS)
        return self.settings["completions_per_step"] // (micro_batch * micro_batches)

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=2)
        (folder / RUN_RECORD).write_text(f"{text}\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "RunRecord | None":
        """The record in `folder`, or None if a script or an earlier release wrote that folder."""
        file = folder / RUN_RECORD
        if not file.exists():
            return None
        try:
            stored = {**json.loads(file.read_bytes())}
            version = stored.pop("format", None)
            if version is None:
                return None
            if version == FORMAT:
                return cls(**{**stored, "settings": {"method": "grpo", **stored["settings"]}})
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{file} is damaged ({error!r}). Copy it again, or delete it.") from error
        raise ValueError(f"{file} has format {version}, and this fastmm reads {FORMAT}. Upgrade fastmm.")

    def differences(self, other: "RunRecord") -> list[str]:
        """The names of the settings that both records have, with different values. Files are compared by digest."""
        by_content = self.contents.keys() & other.contents.keys()
        names = [name for name in self.settings if name in other.settings and name not in by_content]
        changed_files = [name for name in sorted(by_content) if self.contents[name] != other.contents[name]]
        return changed_files + [name for name in names if self.settings[name] != other.settings[name]]


class RecordCallback(TrainerCallback):
    """Writes the record into each checkpoint, before the checkpoint is marked complete."""

    def __init__(self, record: RunRecord, processor: Processor) -> None:
        self._record, self._processor = record, processor

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        """Store the wording of the prompts with the model. The trainer, which is given finished rows, cannot."""
        wording = {name: self._record.settings[name] for name in ("system", "template")}
        record_inputs(self._processor, replace(recorded_inputs(self._processor), **wording))

    def write_to(self, checkpoint: Path) -> None:
        self._record.write(checkpoint)  # in every process, since any may be the one that saves at a stop

    def resume_from(self, checkpoint: Path | None) -> None:
        """Nothing to restore: the command reads the record before the model loads."""


def digests_of(config: RunConfig, rows: Any, held_out: Any) -> dict[str, str]:
    """The digests of the files that a command reads. Held-out rows count only if a metric of them steers the run."""
    sources = config.flags["data"]
    contents = {"data": digests.of_data(rows, sources), "reward_code": digests.of_reward_code(config.rewards)}
    for name, model in {"model": config.model, "teacher": config.teacher}.items():
        if model and (of_model := digests.of_model(model)):
            contents[name] = of_model
    if held_out is not None and config.args.metric_for_best_model:
        contents["eval_data"] = digests.of_data(held_out, config.flags.get("eval_data") or sources)
    return contents


def record_of(config: RunConfig, row_count: int, contents: dict[str, str]) -> RunRecord:
    """A command's record, with the default of each flag that it leaves out."""
    args, flags = config.args, config.flags
    defaults = _defaults(FastModel.from_pretrained, LOADING) | {"max_seq_length": DEFAULT_MAX_SEQ_LENGTH}
    loading = defaults | config.loading
    adds_lora = not loading["full_finetuning"] and not Path(config.model, "adapter_config.json").exists()
    settings = {
        "method": config.method.name,
        "model": config.model,
        **({"teacher": config.teacher} if config.method.name == "distill" else {}),
        "data": ", ".join(Path(source).name for source in flags["data"]),
        **{name: flags.get(name) or None for name in DATA_SETTINGS},
        "rows": row_count,
        "reward": list(map(_canonical_reward, config.rewards)),
        "precision": _precision(loading),
        "chat_template_kwargs": flags.get("chat_template_kwargs"),
        **_learning_settings(loading | (lora_defaults() | config.lora if adds_lora else {})),
        **trainer_settings(args.to_dict(), args.world_size),
    }
    given = [name for name in settings if name in config.flags]
    if config.loading.keys() & {*PRECISIONS.values(), "full_finetuning"}:
        given.append("precision")
    return RunRecord(settings, contents, given)


def trainer_settings(arguments: Mapping[str, Any], processes: int) -> dict[str, Any]:
    """The recorded settings among the fields of a trainer's config, and those derived from them."""
    settings = _learning_settings(arguments)
    micro_batches = processes * settings["gradient_accumulation_steps"]
    settings["completions_per_step"] = micro_batches * settings["per_device_train_batch_size"]
    if settings["lr_scheduler_type"] in ADAPTIVE_SCHEDULES:
        settings["metric_for_best_model"] = arguments["metric_for_best_model"]
    return settings


def _learning_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that affect what is learned, in the types that they have after a round trip through JSON."""
    kept = {name: value for name, value in settings.items() if not _UNRECORDED.fullmatch(name)}
    return json.loads(json.dumps(kept, default=str))


def lora_defaults() -> dict[str, Any]:
    return {"use_dora": False} | _defaults(FastModel.get_peft_model, LORA)


def _defaults(function: Any, flags: Collection[str]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: parameters[name].default for name in flags if name in parameters}


def _precision(loading: Mapping[str, Any]) -> str:
    if loading["load_in_8bit"]:
        return "8-bit"
    is_unquantised = loading["load_in_16bit"] or loading["full_finetuning"] or loading["load_in_4bit"] is False
    return "16-bit" if is_unquantised else "4-bit"


def _canonical_reward(reward: str) -> str:
    """The canonical form of a `--reward`: a factory's call with standard spacing, or FILE:FUNCTION with no folder."""
    if "(" in reward and reward.partition("(")[0].strip().isidentifier():
        return ast.unparse(ast.parse(reward.strip())).removesuffix("()")
    return Path(reward).name
