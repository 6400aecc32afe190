"""The flags of `fastmm train`: parsing them, and sorting them into the arguments of the loader, LoRA and GRPO."""

import argparse
import dataclasses
import json
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import yaml
from transformers import integrations
from trl import GRPOConfig, TrlParser

from fastmm.cli.flags import DATA_HELP, KINDS, REWARD_HELP, Loading, Lora, names_of
from fastmm.data.parts import without_none

USAGE = "fastmm train --model NAME --data FILE --reward NAME --output_dir FOLDER [--config FILE.yaml] [settings]"

# These replace GRPOConfig's defaults, which suit full fine-tuning on large GPUs.
DEFAULTS = {
    "learning_rate": 5e-5,
    "warmup_steps": 5,
    "num_generations": 8,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "max_completion_length": 256,
    "num_train_epochs": 1.0,
    "logging_steps": 1,
    "log_completions": True,
    "num_completions_to_print": 0,
    "save_steps": 25,
    "save_total_limit": 2,
    "report_to": "none",
}
_UNSET = object()

Flags = Mapping[str, Any]  # the values that were given, on the command line or in the YAML file


@dataclasses.dataclass
class Job:
    """The flags that name a run's model, data and rewards."""

    model: str = dataclasses.field(metadata={"help": "A hub name, a folder, an adapter or another run."})
    data: str = dataclasses.field(metadata={"help": f"The rows, as {DATA_HELP}."})
    reward: list[str] = dataclasses.field(metadata={"help": f"One or more, each {REWARD_HELP}."})
    eval_data: str | None = dataclasses.field(
        default=None, metadata={"help": "Held-out rows, which are scored before and after training."}
    )


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The flags that were given, and the arguments that they stand for."""

    flags: Flags
    job: Job
    loading: dict[str, Any]  # for `from_pretrained`
    lora: dict[str, Any]  # for `get_peft_model`
    args: GRPOConfig

    @classmethod
    def from_flags(cls, flags: Flags) -> "RunConfig":
        job = Job(**_fields_of(Job, flags))
        if isinstance(job.reward, str):  # as YAML gives a single one
            job.reward = [job.reward]
        args = GRPOConfig(**DEFAULTS | _implied(flags) | _fields_of(GRPOConfig, flags))
        _check(job, args)
        return cls(flags, job, _arguments_of(Loading, flags), _arguments_of(Lora, flags), args)


def parse(arguments: Sequence[str], description: str) -> Flags:
    """Return the flags that were given. One on the command line overrides the file's."""
    # A flag can belong to one class only, and some releases of TRL have some of the loader's in GRPOConfig.
    taken = names_of(GRPOConfig)
    own = [(field.name, field.type, None) for field in dataclasses.fields(Loading) if field.name not in taken]
    classes = (Job, dataclasses.make_dataclass("Loading", own), Lora, GRPOConfig)
    parser = _Parser(classes, prog="fastmm train", description=description, allow_abbrev=False, usage=USAGE)
    parser.set_defaults(**DEFAULTS)  # for --help to show
    words = [
        word for given in arguments for word in (given.split("=", 1) if given.startswith("--config=") else [given])
    ]
    if words[-1:] == ["--config"] or words.count("--config") > 1:
        parser.error("--config needs the path of one YAML file")
    try:
        flags, unknown = parser.parse_args_and_config(words, return_remaining_strings=True)
    except yaml.YAMLError as error:
        raise ValueError(f"The --config file is not YAML: {error}") from None
    if unknown:
        close = get_close_matches(unknown[0], parser._option_string_actions, 1)
        guess = f" Did you mean {close[0]}?" if close else ""
        raise ValueError(f"{unknown[0]} is no setting.{guess} `fastmm train --help` lists the settings.")
    return flags


class _Extend(argparse.Action):
    """Like argparse's "extend", but the first use of the flag replaces the default list."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, option: object = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is self.default or earlier is _UNSET else earlier + values)


class _Parser(TrlParser):
    """TRL's parser, returning only the flags that were given. Its dataclasses would not tell those from defaults."""

    _in_file: Sequence[str] = ()

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if options.get("nargs") == "+":
            options["action"] = _Extend
        if options.get("type") is dict:  # `dict(text)` always fails
            options["type"] = json.loads
        if KINDS.get(names[0].removeprefix("--")) is bool:  # TRL requires a value where the default is None
            options |= {"nargs": "?", "const": True}
        if "--output_dir" in names:
            options["required"] = True
        if "--resume_from_checkpoint" in names:
            options |= {"nargs": "?", "const": "true", "help": "A checkpoint, or else the latest in --output_dir."}
        return super().add_argument(*names, **options)

    def set_defaults_with_config(self, **settings: Any) -> list[str]:
        self._in_file = list(settings)
        return super().set_defaults_with_config(**settings)

    def parse_args_into_dataclasses(self, args: list[str], **_: object) -> tuple[Flags, list[str]]:
        values, unknown = self.parse_known_args(args)
        on_line = vars(self.parse_known_args(args, argparse.Namespace(**dict.fromkeys(vars(values), _UNSET)))[0])
        given = [name for name, value in on_line.items() if value is not _UNSET or name in self._in_file]
        return {name: getattr(values, name) for name in given}, unknown


def _implied(flags: Flags) -> dict[str, Any]:
    """The further settings without which a given flag would have no effect, such as `eval_strategy`."""
    implied: dict[str, Any] = {}
    if flags.get("warmup_ratio"):  # where transformers still has it, warmup_steps would override it
        implied["warmup_steps"] = 0
    if flags.get("eval_steps"):
        implied["eval_strategy"] = "steps"
    if flags.get("load_best_model_at_end") or flags.get("save_strategy") == "best":
        strategy = flags.get("eval_strategy") or ("epoch" if flags.get("save_strategy") == "epoch" else "steps")
        interval = flags.get("eval_steps") or flags.get("save_steps") or DEFAULTS["save_steps"]
        implied["eval_strategy"] = implied["save_strategy"] = strategy
        implied["eval_steps"] = implied["save_steps"] = interval
    return implied


def _check(job: Job, args: GRPOConfig) -> None:
    """Raise the errors that the trainer would raise only after the model has loaded."""
    if (args.eval_strategy != "no" or args.eval_on_start) and not job.eval_data:
        raise ValueError(
            "Evaluating during training, and choosing the best model, need held-out rows. Add --eval_data."
        )
    if args.reward_weights is not None and len(args.reward_weights) != len(job.reward):
        raise ValueError(
            f"--reward_weights has {len(args.reward_weights)} values for {len(job.reward)} rewards. Give one for each."
        )
    installed = integrations.get_available_reporting_integrations()
    for name in args.report_to:
        (callback,) = integrations.get_reporting_integration_callbacks([name])
        try:
            if name not in installed:
                callback()  # its error says what to install
        except (ImportError, RuntimeError, ValueError) as error:
            raise ValueError(f"--report_to {name} cannot be used here: {error}") from None


def _fields_of(kind: Any, flags: Flags) -> dict[str, Any]:
    return {name: flags[name] for name in names_of(kind) if name in flags}


def _arguments_of(kind: Any, flags: Flags) -> dict[str, Any]:
    """The keyword arguments for the function that `kind` describes: the given flags over its defaults, without None."""
    return without_none(vars(kind(**_fields_of(kind, flags))))
