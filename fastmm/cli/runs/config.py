"""A run's flags, sorted into the arguments of the loader, LoRA and the trainer, and checked against one another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments, integrations

from fastmm.cli.flags import LOADING, LORA, Given, among
from fastmm.cli.runs.methods import MAX_COMPLETION_LENGTH, REFERENCE_WIDTH, Method, method_named
from fastmm.data.parts import given_columns, is_given
from fastmm.data.templates import filled
from fastmm.training.types import GenerationSettings
from fastmm.utils.errors import RowError

DEFAULT_LORA = {"finetune_vision_layers": False}  # with a frozen encoder, training is several times as fast


class TooFewRows(ValueError):
    """A step takes more rows than there are. `processes` is the most that the rows would do for, and may be 0."""

    def __init__(self, message: str, processes: int = 0) -> None:
        super().__init__(message)
        self.processes = processes


@dataclass(frozen=True)
class RunConfig:
    """The flags that were given, and the arguments that they stand for."""

    flags: Given
    method: Method
    loading: dict[str, Any]  # for `from_pretrained`
    lora: dict[str, Any]  # for `get_peft_model`
    args: TrainingArguments
    width: int  # the model's hidden size

    @classmethod
    def from_flags(cls, flags: Given, width: int = REFERENCE_WIDTH) -> "RunConfig":
        method = method_named(flags.get("method"))
        fields = method.config_class.__dataclass_fields__
        defaults = {name: value for name, value in method.defaults.items() if name in fields}
        given = {name: flags[name] for name in fields if name in flags}
        args = method.config_class(**defaults | _implied(flags, method, width) | given)
        config = cls(flags, method, among(LOADING, flags), DEFAULT_LORA | among(LORA, flags), args, width)
        GenerationSettings(max_new_tokens=config.reply_length)  # which checks it
        return config

    def with_flags(self, changes: Given) -> "RunConfig":
        return RunConfig.from_flags({**self.flags, **changes}, self.width) if changes else self

    @property
    def model(self) -> str:
        return self.flags["model"]

    @property
    def rewards(self) -> list[str]:
        return self.flags.get("reward") or []

    @property
    def teacher(self) -> str | None:
        return self.flags.get("teacher") or self.flags.get("teacher_model_name_or_path")

    @property
    def reply_length(self) -> int | None:
        """The most tokens in a reply, in training and when the held-out rows are scored."""
        return self.flags.get("max_completion_length", MAX_COMPLETION_LENGTH)

    @property
    def holds_out(self) -> bool:
        return any(map(self.flags.get, ("held_out", "eval_data", "eval_split")))

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Raise a `RowError` if the row lacks a column that the method trains on. No media are needed."""
        for names in self.method.columns:
            if not any(is_given(row.get(name)) for name in names):
                raise RowError(
                    f"--method {self.method.name} needs the column `{names[0]}`, and the row has only "
                    f"{given_columns(row)}. Fill it in, or say which column it is, as in --columns {names[0]}=NAME."
                )
        filled(self.flags.get("teacher_hint") or "", row)

    def check_count(self, rows: int) -> None:
        """Refuse fewer rows than one rollout samples for. TRL drops a partial rollout, and would train on nothing."""
        args = self.args
        micro_batches = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
        replies = args.per_device_train_batch_size * args.world_size * micro_batches
        prompts = replies // getattr(args, "num_generations", 1)
        if not self.method.samples or rows >= prompts:
            return
        where, sizes = "", "--gradient_accumulation_steps or --per_device_train_batch_size"
        if args.world_size > 1:
            where, sizes = f" in {args.world_size} processes", f"--processes, {sizes}"
        raise TooFewRows(
            f"A step of --method {self.method.name}{where} takes {prompts} rows, and there are {rows} to train on. "
            f"Give more, or lower {sizes}.",
            processes=args.world_size * rows // prompts,
        )

    def check(self, is_complete: bool = True) -> None:
        """Raise the errors that training would raise only after the model has loaded, or never.

        `fastmm check` may be run before a reward is chosen, and then the flags are not complete.
        """
        method, args = self.method, self.args
        if method.uses_rewards and not self.rewards and is_complete:
            raise ValueError(f"--method {method.name} needs --reward. To train on given answers, use --method sft.")
        if not method.uses_rewards and self.rewards and not self.holds_out:
            raise ValueError(f"--method {method.name} uses --reward only to score held-out rows. Add --held_out N.")
        if self.teacher and method.name != "distill":
            raise ValueError("--teacher is for distillation. Add --method distill.")
        if (args.eval_strategy != "no" or args.eval_on_start) and not self.holds_out:
            raise ValueError(
                "Evaluating during training, and choosing the best model, need held-out rows. "
                "Add --eval_data or --held_out."
            )
        weights = getattr(args, "reward_weights", None)
        if weights is not None and len(weights) != len(self.rewards):
            raise ValueError(
                f"--reward_weights has {len(weights)} values for {len(self.rewards)} rewards. Give one for each."
            )
        _check_trackers(args.report_to)


def _implied(flags: Given, method: Method, width: int) -> dict[str, Any]:
    """The defaults that follow from the model and the flags, such as the `eval_strategy` that `eval_steps` needs."""
    implied: dict[str, Any] = {"learning_rate": method.learning_rate(width)}
    if flags.get("full_finetuning"):  # the default rates are LoRA's, and would wreck whole weights
        implied["learning_rate"] = method.config_class.learning_rate
    if flags.get("warmup_ratio"):  # where transformers still has it, warmup_steps would override it
        implied["warmup_steps"] = 0
    if flags.get("eval_steps"):
        implied["eval_strategy"] = "steps"
    if flags.get("load_best_model_at_end") or flags.get("save_strategy") == "best":
        strategy = flags.get("eval_strategy") or ("epoch" if flags.get("save_strategy") == "epoch" else "steps")
        interval = flags.get("eval_steps") or flags.get("save_steps") or method.defaults["save_steps"]
        implied["eval_strategy"] = implied["save_strategy"] = strategy
        implied["eval_steps"] = implied["save_steps"] = interval
    return implied


def _check_trackers(names: list[str]) -> None:
    installed = integrations.get_available_reporting_integrations()
    for name in names:
        (callback,) = integrations.get_reporting_integration_callbacks([name])
        try:
            if name not in installed:
                callback()  # its error says what to install
        except (ImportError, RuntimeError, ValueError) as error:
            raise ValueError(f"--report_to {name} cannot be used here: {error}") from None
