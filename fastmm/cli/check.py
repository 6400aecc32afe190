"""`fastmm check`: read the rows as `fastmm train` would with the same flags, and say whether the run fits the card."""

from dataclasses import replace
from typing import Any

from fastmm.cli import train
from fastmm.cli.flags import PROMPTING, among
from fastmm.cli.parsing import Command

_COMMON = "model data preview reward method columns template system limit max_pixels gpu_memory config"

COMMAND = Command(
    "check",
    "Read every row as training would. It takes the flags of `fastmm train`.",
    "--model NAME --data SOURCE [settings]",
    common=_COMMON.split(),
    others=train.COMMAND.flags,
    required=["model"],
    positionals={"sources": "*"},  # in place of --data
    has_trainer_flags=True,
)


def run(sources: list[str] | None = None, **flags: Any) -> int:
    import torch

    from fastmm.cli.inputs import rewards_named
    from fastmm.cli.rows import training_rows
    from fastmm.cli.runs.job import check_teacher, config_of
    from fastmm.cli.runs.spreading import process_count
    from fastmm.preflight.check import Checker, Plan
    from fastmm.training.memory.shapes import RunShape
    from fastmm.utils.errors import RowError

    if not (sources or flags.get("data")):
        raise ValueError(f"It needs --data, as in: fastmm check {COMMAND.usage}")
    config = config_of({"output_dir": "run", **flags, "data": sources or flags["data"]})
    config.check(is_complete=False)
    rewards = rewards_named(config.rewards)
    try:
        rows, held_out = training_rows(config.flags, verify=False)
    except RowError as error:
        print(f"FAULT {error}")
        return 1
    if config.method.name == "distill":
        check_teacher(config, rows)

    processes = process_count(config.flags)
    shape = RunShape.of(config.args, config.loading, config.lora, config.teacher)
    is_split = config.loading.get("device_map") in ("auto", "balanced", "balanced_low_0", "sequential")
    cards = max(1, torch.cuda.device_count()) if is_split else 1
    plan = Plan(
        method=config.method.name,
        loading=config.loading,
        inputs={"max_completion_length": config.reply_length, **among(PROMPTING, flags)},
        rewards=rewards,
        num_generations=getattr(config.args, "num_generations", 0),
        check_row=config.check_row,
        shape=replace(shape, cards=cards, shards=processes if flags.get("fsdp") else 1),
        processes=processes,
    )
    findings = Checker(config.model, plan).check(rows, held_out, flags.get("preview"), flags.get("gpu_memory"))
    print(findings)
    return 0 if findings.ok else 1
