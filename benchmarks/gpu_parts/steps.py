"""Whole GRPO steps beside stock TRL, with random weights at the shapes and settings that users run."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from measure import in_own_process, release_memory
from phases import StepResult
from step import Workload, save_adapter, train

from gpu_parts.checkpoints import QWEN3_5_9B, QWEN3_VL_2B, QWEN3_VL_8B, Shape, model_name, random_checkpoint
from gpu_parts.context import Context, format_precision, format_seconds, gpu_is_smaller_than, half_dtypes

PEER = "stock TRL"

# The settings of Unsloth's Qwen3-VL (8B) vision GRPO notebook, with completions as long as in its saved run on a T4.
T4_NOTEBOOK = Workload(
    images=1,
    image_side=512,
    group=2,
    batch=2,
    new_tokens=405,
    beta=0.0,
    four_bit=True,
    dtype=torch.float16,
    settings={
        "optim": "adamw_8bit",
        "loss_type": "dr_grpo",
        "importance_sampling_level": "sequence",
        "max_grad_norm": 0.1,
        "learning_rate": 5e-6,
    },
    memory_cap=15 * 10**9,
)
# The settings of a user's two-image run on an A40. The sizes of the model, images and completions are chosen here.
A40_REPORT = Workload(
    images=2,
    group=4,
    batch=1,
    new_tokens=256,
    beta=0.04,
    train_encoder=True,
    dtype=torch.bfloat16,
    settings={"optim": "adamw_8bit", "loss_type": "vespo", "importance_sampling_level": "sequence"},
    memory_cap=48 * 10**9,
)


def run_2b(context: Context) -> None:
    for dtype in (torch.float16, torch.bfloat16):
        _compare(context, QWEN3_VL_2B, Workload(four_bit=True, dtype=dtype))


def run_t4(context: Context) -> None:
    _compare(context, QWEN3_VL_8B, T4_NOTEBOOK)


def run_a40(context: Context) -> None:
    if not context.small and gpu_is_smaller_than(40e9):
        context.add_row(f"step of {QWEN3_5_9B.name}", outcome="skipped: it needs a GPU of 40 GB")
        return
    _compare(context, QWEN3_5_9B, A40_REPORT)


def _compare(context: Context, shape: Shape, workload: Workload) -> None:
    """fastmm runs first and has its row written, so that a slow or failing peer costs nothing of it."""
    precision = format_precision(4 if workload.four_bit else None, workload.dtype)
    what = f"step of {model_name(context, shape)}, {precision}"
    if workload.dtype not in half_dtypes():
        context.add_row(what, outcome="skipped: this GPU has no bf16")
        return
    workload = replace(workload, model=str(random_checkpoint(context, shape)))
    if context.small:
        workload = replace(workload, new_tokens=3)

    with context.attempt(what), tempfile.TemporaryDirectory() as folder:
        adapter = save_adapter(workload, Path(folder))
        release_memory()
        ours = in_own_process(train, "fastmm", workload, adapter, 1)
        context.add_row(f"{what}, by phase", ours=_format_phases(ours))
        context.add_row(f"{what}, fastmm alone", ours=_format_summary(ours))
        with context.attempt_peer(what, PEER):
            theirs = in_own_process(train, "stock", workload, adapter, 1)
            context.add_timing(what, PEER, theirs.step, ours.step)
            context.add_timing(f"first {what}", PEER, theirs.first, ours.first)
            share = f"{ours.peak / theirs.peak:.0%} of it"
            context.add_row(f"{what}, peak memory", PEER, _format_peak(theirs), _format_peak(ours), share)


def _format_peak(result: StepResult) -> str:
    return f"{result.peak / 1e9:.2f} GB"


def _format_summary(result: StepResult) -> str:
    return f"{format_seconds(result.step)}, the first {format_seconds(result.first)}, peak {_format_peak(result)}"


def _format_phases(result: StepResult) -> str:
    return ", ".join(f"{name} {seconds:.2f} s" for name, seconds in result.phases.items())
